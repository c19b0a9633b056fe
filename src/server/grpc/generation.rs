//! Submits a request, and relays its events to the caller.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::message::MessageMemory;
use super::proto::generate_response::Event as WireEvent;
use super::{replies, status};
use crate::call::{Call, PROGRESS_EVERY};
use crate::state::Loaded;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::{Event, Progress, Request, RequestHandle};
use queuellm_jobs::Workers;
use queuellm_jobs::durable::{Attachment, DurableCall};
use queuellm_telemetry::observer::RequestObserver;
use queuellm_text::Tokenizer;

/// The first comes soon, so that a caller who must wait learns why.
const FIRST_PROGRESS_AFTER: Duration = Duration::from_secs(1);

pub type Events<R> = ReceiverStream<Result<R, Status>>;
pub type Sender<R> = mpsc::Sender<Result<R, Status>>;

/// A request as a handler passes it on.
pub struct Submission {
    pub id: String,
    pub request: Request,
    pub durable: Option<DurableCall>,
    /// The path to the request's fields in the caller's message.
    pub prefix: &'static str,
    pub memory: MessageMemory,
}

/// Dropping it cancels the request, unless that is durable.
enum EventSource {
    Engine(RequestHandle),
    Journal(Box<Attachment>),
}

impl EventSource {
    /// `None` if no event comes before the deadline.
    async fn next(&mut self, deadline: Instant) -> Result<Option<Event>, ApiError> {
        match self {
            Self::Engine(handle) => {
                Ok(timeout_at(deadline, poll_fn(|context| handle.poll(context))).await.ok())
            }
            Self::Journal(attachment) => attachment.next(deadline, replies::tokens_per_event).await,
        }
    }

    fn progress(&self) -> Option<Progress> {
        match self {
            Self::Engine(handle) => Some(handle.progress()),
            Self::Journal(attachment) => attachment.progress(),
        }
    }
}

pub async fn start<R: From<WireEvent> + Send + 'static>(
    submission: Submission,
    call: Arc<Call>,
    loaded: Arc<Loaded>,
    tokenizing: &Workers,
) -> Result<Events<R>, ApiError> {
    let Submission { id, mut request, durable, prefix, memory } = submission;
    call.name_caller(&mut request);
    let mut observer = loaded.engine.observe(&id, &mut request, call.arrival.clone());
    let grammar_id =
        request.constraint.as_ref().map(|constraint| constraint.grammar.id().to_owned());

    let engine = Arc::clone(&loaded.engine);
    let submit = |request| async move {
        let submitted = tokenizing.run(move || {
            let _memory = memory;
            engine.submit(request)
        });
        submitted.await?.map_err(|refusal| with_prefix(refusal.into(), prefix))
    };
    let source = match durable {
        Some(durable) => {
            let attached = loaded.durables.attach(durable, request, submit).await;
            attached.map(|attachment| EventSource::Journal(Box::new(attachment)))
        }
        None => submit(request).await.map(EventSource::Engine),
    };
    let source = source.inspect_err(|error| observer.failed(error))?;
    let (resolved, accepted) = match &source {
        EventSource::Engine(handle) => {
            (handle.resolved(), replies::accepted(id, handle, grammar_id, loaded.engine.info()))
        }
        EventSource::Journal(attachment) => {
            (&attachment.summary.opening.resolved, replies::attached(attachment))
        }
    };
    let prompt_tokens = accepted.prompt_tokens as usize;
    let grammar_id = Some(accepted.grammar_id.as_str()).filter(|id| !id.is_empty());
    observer.accepted(&resolved.accepted(prompt_tokens, grammar_id));

    // A task of its own, because nothing polls the stream of a client that has stopped reading, and
    // the deadline must still free its request.
    let (sender, events) = mpsc::channel(1);
    tokio::spawn(async move {
        let relaying = async {
            send(&sender, [WireEvent::Accepted(accepted)]).await?;
            relay(source, prompt_tokens, &sender, loaded.engine.tokenizer(), &mut observer).await
        };
        let result = tokio::select! {
            result = call.before_deadline(relaying) => result,
            () = sender.closed() => return,
        };
        let result = result.inspect_err(|error| observer.failed(error));
        result.as_ref().map_or_else(|error| call.refuse(error), |()| call.end_with(Ok(())));
        drop((observer, loaded));
        if let Err(error) = result {
            let _ = sender.send(Err(status::of(error))).await;
        }
    });
    Ok(ReceiverStream::new(events))
}

/// Names the field at fault by its path in the caller's message.
fn with_prefix(error: ApiError, prefix: &str) -> ApiError {
    error.rename_param(|field| match field {
        // These are not fields of GenerateRequest.
        "thinking_budget" | "gbnf" | "json_schema" => field.to_owned(),
        _ => format!("{prefix}{field}"),
    })
}

/// Takes an event only when the last one has gone out, so a backlog stays in the journal, or with the
/// engine, which has reserved memory for it.
async fn relay<R: From<WireEvent>>(
    mut source: EventSource,
    prompt_tokens: usize,
    sender: &Sender<R>,
    tokenizer: &Tokenizer,
    observer: &mut RequestObserver,
) -> Result<(), ApiError> {
    let mut progress_due = Instant::now() + FIRST_PROGRESS_AFTER;
    loop {
        match source.next(progress_due).await? {
            None => {
                let progress = source.progress().map(|now| replies::progress(now, prompt_tokens));
                send(sender, progress).await?;
            }
            Some(Event::PromptScores { offset, scores }) => {
                send(sender, replies::prompt_scores(offset, &scores, tokenizer)).await?;
                continue;
            }
            Some(Event::Delta(delta)) => {
                observer.output(delta.tokens.len());
                send(sender, replies::deltas(delta, tokenizer)).await?;
            }
            Some(Event::Finished(finished)) => {
                drop(source);
                observer.completed(&finished);
                return send(sender, [replies::finished(&finished)]).await;
            }
            Some(Event::Failed(failure)) => return Err(failure.into()),
        }
        progress_due = Instant::now() + PROGRESS_EVERY;
    }
}

pub async fn send<R: From<WireEvent>>(
    sender: &Sender<R>,
    events: impl IntoIterator<Item = WireEvent>,
) -> Result<(), ApiError> {
    for event in events {
        sender
            .send(Ok(event.into()))
            .await
            .map_err(|_| Kind::Cancelled.error("the caller left"))?;
    }
    Ok(())
}
