//! ListRequests, GetRequest and Cancel, for the requests of every front end, durable or not.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;

use super::generation::{Events, Sender, send};
use super::proto::generate_response::Event as WireEvent;
use super::proto::get_request_response::Part;
use super::proto::{self, RequestState as WireState};
use super::replies::{self, count};
use super::status;
use crate::call::{Call, PROGRESS_EVERY};
use crate::names::check_name;
use crate::state::{Loaded, State};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::{Event, Phase, RequestState, Stage, Tracked};
use queuellm_jobs::durable::{Attachment, Pause, StoredRequest};
use queuellm_text::{TextStream, TokenId, Tokenizer};

/// Keeps an event small, so that a stalled stream buffers little.
const TOKENS_PER_EVENT: usize = 128;

type Result<T> = std::result::Result<T, ApiError>;

impl From<WireEvent> for proto::GetRequestResponse {
    fn from(event: WireEvent) -> Self {
        Self { part: Some(Part::Output(event.into())) }
    }
}

fn check_id(id: &str) -> Result<()> {
    check_name("request_id", id)?;
    match id.is_empty() {
        true => Err(ApiError::invalid("request_id", "must name a request, but is empty")),
        false => Ok(()),
    }
}

pub async fn cancel(state: &State, asked: proto::CancelRequest) -> Result<proto::CancelResponse> {
    let proto::CancelRequest { request_id, forget } = asked;
    check_id(&request_id)?;
    let Loaded { engine, durables, .. } = &*state.started()?;
    let (durable, plain): (Vec<_>, Vec<_>) =
        engine.find_requests(&request_id).into_iter().partition(|it| it.label.is_durable);
    let tokens = |state: Option<RequestState>| state.map_or(0, |state| state.output_tokens);
    let end = |request: Arc<Tracked>| (engine.cancel(&request), tokens(engine.state_of(&request)));
    let mut outcomes = Vec::from_iter(plain.into_iter().map(end));

    let mut ids = Vec::from_iter(durable.into_iter().map(|request| request.label.id.clone()));
    if ids.is_empty() {
        ids.push(request_id.clone());
    }
    for id in ids {
        match durables.cancel(id, forget).await {
            Ok(ended) => outcomes.push((ended.was_unfinished, ended.output_tokens)),
            Err(error) if error.kind != Kind::NotFound => return Err(error),
            Err(_) if !outcomes.is_empty() => {}
            Err(error) => {
                outcomes.push((false, engine.find_ended(&request_id).ok_or(error)?.output_tokens));
            }
        }
    }
    let cancelled = outcomes.iter().filter(|(was_unfinished, _)| *was_unfinished).count();
    if cancelled > 0 {
        tracing::info!(?request_id, requests = cancelled, "cancelled a request");
    }
    Ok(proto::CancelResponse {
        was_unfinished: cancelled > 0,
        output_tokens: count(outcomes.iter().map(|(_, tokens)| tokens).sum()),
        cancelled_requests: count(cancelled),
    })
}

pub fn list(
    state: &State,
    proto::ListRequestsRequest { include_ended, caller }: proto::ListRequestsRequest,
    call: Arc<Call>,
) -> Result<Events<proto::ListRequestsResponse>> {
    check_name("caller", &caller)?;
    let loaded = state.started()?;
    Ok(stream(call, move |sender| async move {
        let Loaded { engine, durables, .. } = &*loaded;
        let offer = |state: &RequestState, pause| {
            let is_wanted = (include_ended || state.ended.is_none())
                && (caller.is_empty() || caller == state.label.caller);
            let message = proto::ListRequestsResponse { request: Some(info(state, pause)) };
            let sender = &sender;
            async move { if is_wanted { put(sender, message).await } else { Ok(()) } }
        };
        for state in engine.requests() {
            // The journal speaks for a durable request that has left the engine.
            if !(state.label.is_durable && state.ended.is_some()) {
                offer(&state, None).await?;
            }
        }
        let mut rest = Some(durables.listing(include_ended));
        while let Some(listing) = rest {
            let page;
            (page, rest) = durables.next_page(listing).await?;
            for StoredRequest { state, pause } in page {
                offer(&state, pause).await?;
            }
        }
        for state in engine.ended_requests() {
            offer(&state, None).await?;
        }
        Ok(())
    }))
}

pub async fn get(
    state: &State,
    asked: proto::GetRequestRequest,
    call: Arc<Call>,
) -> Result<Events<proto::GetRequestResponse>> {
    check_id(&asked.request_id)?;
    let loaded = state.started()?;
    let engine = &loaded.engine;
    let held = engine.find_requests(&asked.request_id).pop();
    let plain = match held.as_ref().filter(|request| !request.label.is_durable) {
        Some(request) => engine.state_of(request),
        None => {
            let id = held.as_ref().map_or(&asked.request_id, |request| &request.label.id).clone();
            match loaded.durables.fetch(id, asked.resume_from, asked.follow).await {
                Ok((stored, attachment)) => {
                    return get_durable(loaded, stored, attachment, &asked, call);
                }
                Err(error) if error.kind != Kind::NotFound => return Err(error),
                Err(error) => Some(engine.find_ended(&asked.request_id).ok_or(error)?),
            }
        }
    };
    let now = plain.ok_or_else(|| Kind::Internal.error("a listed request has no state"))?;
    if asked.follow {
        let message = "follow needs a durable request, since another's answer is not kept";
        return Err(Kind::Precondition.error(message).about("follow"));
    }
    check_choice(asked.choice, &now)?;
    let bytes = (now.output_tokens * size_of::<TokenId>()) as u64;
    let memory = state.server_memory.reserve(bytes, "the output").await?;
    let tokens = held.map(|it| it.output(asked.choice as usize, now.output_tokens));
    let (tokens, from) = (tokens.unwrap_or_default(), asked.resume_from as usize);
    Ok(stream(call, move |sender| async move {
        let _memory = memory;
        put(&sender, described(info(&now, None))).await?;
        send(&sender, spelled(&tokens, from, loaded.engine.tokenizer())).await
    }))
}

fn check_choice(choice: u32, request: &RequestState) -> Result<()> {
    if (choice as usize) < request.sequences {
        return Ok(());
    }
    let problem =
        format!("must be below {}, the request's choices, but is {choice}", request.sequences);
    Err(ApiError::invalid("choice", problem))
}

fn get_durable(
    loaded: Arc<Loaded>,
    stored: StoredRequest,
    attachment: Attachment,
    asked: &proto::GetRequestRequest,
    call: Arc<Call>,
) -> Result<Events<proto::GetRequestResponse>> {
    check_choice(asked.choice, &stored.state)?;
    let held = loaded.engine.find_requests(&stored.state.label.id);
    let running =
        held.iter().filter(|it| it.label.is_durable).filter_map(|it| loaded.engine.state_of(it));
    let info = match running.into_iter().find(|now| now.ended.is_none() && stored.pause.is_some()) {
        Some(now) => info(&RequestState { arrived: stored.state.arrived, ..now }, None),
        // Its last tokens have left the engine, and are on their way to the journal.
        None if attachment.progress().is_some() && stored.pause.is_some() => {
            info(&RequestState { stage: Stage::Active(Phase::Decode), ..stored.state }, None)
        }
        None => info(&stored.state, stored.pause),
    };
    let (from, follows) = (asked.resume_from as usize, asked.follow);
    drop(held);
    Ok(stream(call, move |sender| async move {
        put(&sender, described(info)).await?;
        send(&sender, [WireEvent::Accepted(replies::attached(&attachment))]).await?;
        read_journal(attachment, from, follows, &sender, loaded.engine.tokenizer()).await
    }))
}

/// Unless it `follows`, it stops at what the journal had at the start, and the request's own failure is
/// not the call's.
async fn read_journal(
    mut attachment: Attachment,
    mut next: usize,
    follows: bool,
    sender: &Sender<proto::GetRequestResponse>,
    tokenizer: &Tokenizer,
) -> Result<()> {
    let summary = &attachment.summary;
    let (total, has_ended) = (summary.tokens, summary.has_ended);
    let prompt_tokens = summary.opening.prompt_tokens as usize;
    let patience = if follows { PROGRESS_EVERY } else { Duration::ZERO };
    while follows || has_ended || next < total {
        match attachment.next(Instant::now() + patience, replies::tokens_per_event).await {
            Ok(Some(Event::PromptScores { offset, scores })) => {
                send(sender, replies::prompt_scores(offset, &scores, tokenizer)).await?;
            }
            Ok(Some(Event::Delta(delta))) => {
                next = delta.offset + delta.tokens.len();
                send(sender, replies::deltas(delta, tokenizer)).await?;
            }
            Ok(Some(Event::Finished(end))) => return send(sender, [replies::finished(&end)]).await,
            Ok(_) if follows => {
                let progress = attachment.progress();
                send(sender, progress.map(|now| replies::progress(now, prompt_tokens))).await?;
            }
            Err(error) if follows || next != total => return Err(error),
            Ok(_) | Err(_) => break,
        }
    }
    Ok(())
}

/// The output from token `from`, with the text that the tokens spell. Control tokens spell none.
fn spelled(
    tokens: &[TokenId],
    from: usize,
    tokenizer: &Tokenizer,
) -> impl Iterator<Item = WireEvent> {
    let mut text = TextStream::new(&[]);
    let pieces = tokens.get(from..).unwrap_or_default().chunks(TOKENS_PER_EVENT);
    pieces.enumerate().map(move |(index, piece)| {
        let offset = count(from + index * TOKENS_PER_EVENT);
        let mut delta = proto::Delta { offset, token_ids: piece.to_vec(), ..Default::default() };
        for &token in piece.iter().filter(|&&token| !tokenizer.is_control(token)) {
            text.push(tokenizer.token_bytes(token), &mut delta.text);
        }
        WireEvent::Delta(delta)
    })
}

fn described(info: proto::RequestInfo) -> proto::GetRequestResponse {
    proto::GetRequestResponse { part: Some(Part::Request(info)) }
}

fn info(now: &RequestState, pause: Option<Pause>) -> proto::RequestInfo {
    let (state, detail) = match (pause, now.stage) {
        (Some(Pause::Waiting), _) => (WireState::Paused, "the server will resume it"),
        (Some(Pause::Failed), _) => (WireState::Halted, "a call or a restart will resume it"),
        (Some(Pause::Quarantined), _) => (WireState::Halted, "it is quarantined"),
        (Some(Pause::OtherModel), _) => (WireState::Halted, "it is another model's"),
        (None, Stage::Active(Phase::Queued { .. })) => (WireState::Queued, ""),
        (None, Stage::Active(Phase::Prefill { .. })) => (WireState::Prefill, ""),
        (None, Stage::Active(Phase::Decode)) => (WireState::Decode, ""),
        (None, Stage::Ended(Ok(reason))) => (WireState::Finished, reason.name()),
        (None, Stage::Ended(Err(Kind::Cancelled))) => (WireState::Cancelled, ""),
        (None, Stage::Ended(Err(kind))) => (WireState::Failed, kind.name()),
    };
    let (queue_position, done) = match now.stage {
        Stage::Active(Phase::Queued { place }) => (place + 1, 0),
        Stage::Active(Phase::Prefill { done }) => (0, done),
        Stage::Active(Phase::Decode) | Stage::Ended(_) => (0, 0),
    };
    let since = |time: SystemTime| time.elapsed().unwrap_or_default().as_secs_f64();
    let label = &now.label;
    proto::RequestInfo {
        request_id: label.id.clone(),
        x_request_id: label.origin.request_id.as_deref().unwrap_or_default().to_owned(),
        route: label.origin.route.to_string(),
        caller: label.caller.clone(),
        priority: label.priority,
        durable: label.is_durable,
        state: state.into(),
        detail: detail.to_owned(),
        queue_position: count(queue_position),
        choices: count(now.sequences),
        prompt_tokens: count(now.prompt_tokens),
        prompt_tokens_done: count(done),
        output_tokens: count(now.output_tokens),
        max_tokens: count(now.max_tokens),
        seconds_since_arrival: since(now.arrived),
        seconds_since_end: now.ended.map(since),
    }
}

/// Runs `work` on a task of its own, so that the deadline ends it even if its client stops reading.
fn stream<R: Send + 'static, Work: Future<Output = Result<()>> + Send + 'static>(
    call: Arc<Call>,
    work: impl FnOnce(Sender<R>) -> Work,
) -> Events<R> {
    let (sender, messages) = mpsc::channel(1);
    let work = work(sender.clone());
    tokio::spawn(async move {
        tokio::select! {
            outcome = call.before_deadline(work) => if let Err(error) = outcome {
                let _ = sender.send(Err(status::of(error))).await;
            },
            () = sender.closed() => {}
        }
    });
    ReceiverStream::new(messages)
}

async fn put<R>(sender: &Sender<R>, message: R) -> Result<()> {
    sender.send(Ok(message)).await.map_err(|_| Kind::Cancelled.error("the caller left"))
}
