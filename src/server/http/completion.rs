//! A request for completions: from its body to the queue, and from its events to the response.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::HeaderMap;
use hyper::header::HeaderValue;
use tokio::time::{sleep, timeout};

use super::body::Upload;
use super::idempotency::Key;
use super::reply::{self, BodySender, CallGuard, Response};
use super::wait::Wait;
use super::{FrontEnd, check_model};
use crate::call::{Call, PROGRESS_EVERY};
use crate::names::{check_name, grammar_name, random_id};
use crate::policy;
use crate::state::{Loaded, State};
use queuellm_base::api_error::ApiError;
use queuellm_base::memory::Reservation;
use queuellm_config::ServerSettings;
use queuellm_engine::{GrammarSource, Phase, Progress};
use queuellm_openai::{Answer, Api, CompletionRequest, Endpoint, EventStream, GrammarChoice, Json};

/// Lets an error's text leave before its connection is broken off.
const ERROR_FLUSH_TIME: Duration = Duration::from_millis(100);

pub async fn answer(
    front_end: &Arc<FrontEnd>,
    api: Api,
    (headers, upload): (&HeaderMap, &mut Upload),
    loaded: Arc<Loaded>,
    model: String,
    guard: CallGuard,
    wait: &Wait,
) -> Result<Response, ApiError> {
    // A ranking has no journal, and a repeat gets the same one anyway.
    let key = Key::of(headers)?.filter(|_| api != Api::Completions(Endpoint::Rank));
    let (mut completion, memory) = receive(&front_end.state, api, upload).await?;
    key.iter().try_for_each(|key| key.check(&completion))?;
    completion
        .model
        .as_deref()
        .map_or(Ok(()), |asked| check_model(asked, &front_end.state.settings, &loaded))?;
    check_name("user", &completion.request.caller)?;
    let (choices, depth) = (completion.choices(), loaded.capacity.queue.depth);
    if choices > depth {
        let problem =
            format!("times the prompts must be at most {depth} (queue_depth), but is {choices}");
        return Err(ApiError::invalid("n", problem));
    }
    let call = Arc::clone(&guard.call);
    call.name_caller(&mut completion.request);
    let (completion, grammar, memory) =
        find_grammar(front_end, completion, memory, &loaded).await?;
    let id = key.as_ref().map_or_else(random_id, Key::response_id);
    let mut answer = Answer::new(completion, &id, &model, &loaded.engine, call.arrival.clone());
    answer.constrain(grammar);
    let mut relay = Relay { answer, _memory: memory, call, loaded };
    let mut is_repeat = false;
    if let Some(key) = key {
        let attached = key.attach(&mut relay.answer, &front_end.state, &relay.loaded).await;
        is_repeat = attached.inspect_err(|error| relay.end(Err(error)))?;
    }
    // A turn for each choice, so that many long prompts do not hold up other callers.
    while !relay.answer.is_submitted() {
        relay = front_end.state.tokenizing.run(move || relay.submit_next()).await??;
    }

    // An error has a status of its own only for as long as nothing has been sent.
    let is_stream = relay.answer.completion.stream;
    let updated = match timeout(wait.max_wait(is_stream), relay.first_output()).await {
        Ok(updated) => updated?,
        Err(_) => None,
    };
    wait.begin_body();
    let content_type = if is_stream { reply::EVENTS } else { reply::JSON };
    let (sender, mut response) = reply::streamed(content_type, relay.answer.id(), guard);
    if is_repeat {
        response.headers_mut().insert("idempotent-replayed", HeaderValue::from_static("true"));
    }
    tokio::spawn(async move {
        tokio::select! {
            _ = relay.send(&sender, updated) => {}
            () = sender.closed() => {}
        }
    });
    Ok(response)
}

async fn receive(
    state: &State,
    api: Api,
    upload: &mut Upload,
) -> Result<(CompletionRequest, Reservation), ApiError> {
    let parse = move |text: &str| api.parse(text);
    let (completion, mut parsing) = upload.parse(state, parse).await?;
    // Each choice takes a copy of its prompt to the tokenizer.
    parsing.shrink(2 * completion.memory_bytes());
    if parsing.bytes() < 2 * completion.memory_bytes() {
        parsing = state.server_memory.reserve(2 * completion.memory_bytes(), "the request").await?;
    }
    Ok((completion, parsing))
}

/// The request and its memory move to another thread, which goes on even if the caller leaves.
async fn find_grammar(
    front_end: &Arc<FrontEnd>,
    completion: CompletionRequest,
    memory: Reservation,
    loaded: &Arc<Loaded>,
) -> Result<(CompletionRequest, Option<Arc<GrammarSource>>, Reservation), ApiError> {
    let named = loaded_grammar(&front_end.state.settings, loaded, &completion)?;
    if named.is_some() || completion.grammar.is_none() {
        return Ok((completion, named, memory));
    }
    let loaded = Arc::clone(loaded);
    let read =
        move || completion.own_grammar(&loaded.engine).map(|grammar| (completion, grammar, memory));
    front_end.state.tokenizing.run(read).await?
}

/// The grammar that a request names, if it names one and the server's policy allows the request.
pub fn loaded_grammar(
    settings: &ServerSettings,
    loaded: &Loaded,
    completion: &CompletionRequest,
) -> Result<Option<Arc<GrammarSource>>, ApiError> {
    let Some(GrammarChoice::Loaded { name, id }) = &completion.grammar else {
        let checked = policy::check_unconstrained(settings, "give grammar_name");
        return checked
            .map(|()| None)
            .map_err(|e| e.coded("grammar_required").about("grammar_name"));
    };
    let extras = (completion.echo, completion.thinking_budget.unwrap_or(0));
    policy::check_extras(settings, &completion.request, extras).map_err(|error| {
        let param = error.param.clone().unwrap_or_default();
        error.coded("grammar_required").about(completion.parameter(&param))
    })?;
    let grammar = loaded.grammar(&grammar_name("grammar_name", name.clone())?, id);
    grammar.map(Some).map_err(|error| error.coded("grammar_not_found").about("grammar_name"))
}

/// Dropping it cancels the request, unless that is durable.
struct Relay {
    answer: Answer,
    _memory: Reservation,
    call: Arc<Call>,
    loaded: Arc<Loaded>,
}

/// The client has gone.
struct Gone;

impl Relay {
    fn submit_next(mut self) -> Result<Self, ApiError> {
        let submitted = self.answer.submit_next(&self.loaded.engine).map(drop);
        submitted.inspect_err(|error| self.end(Err(error)))?;
        Ok(self)
    }

    fn end(&mut self, outcome: Result<(), &ApiError>) {
        self.answer.end(outcome);
        outcome.map_or_else(|error| self.call.refuse(error), |()| self.call.end_with(Ok(())));
    }

    /// The index of a choice that has something to write, or `None` at the end.
    async fn next(&mut self) -> Result<Option<usize>, ApiError> {
        let updated = poll_fn(|context| self.answer.poll(context)).await;
        updated.inspect_err(|error| self.end(Err(error)))
    }

    async fn gather(&mut self) -> Result<(), ApiError> {
        while self.next().await?.is_some() {}
        Ok(())
    }

    /// Waits until there is something to send: a stream's first output, or a whole answer.
    async fn first_output(&mut self) -> Result<Option<usize>, ApiError> {
        if self.answer.completion.stream {
            self.next().await
        } else {
            self.gather().await.map(|()| None)
        }
    }

    /// `updated` is from [`Relay::first_news`].
    async fn send(mut self, sender: &BodySender, updated: Option<usize>) -> Result<(), Gone> {
        let CompletionRequest { api, stream: is_stream, .. } = self.answer.completion;
        let mut events = EventStream::of(api).filter(|_| is_stream);
        let outcome = match is_stream {
            true => self.send_chunks(sender, updated, &mut events).await?,
            false => self.send_whole(sender).await?,
        };
        let Err(error) = outcome else {
            self.end(Ok(()));
            return Ok(());
        };
        if let Some(events) = &mut events {
            return write(sender, events.failure(&self.answer, &self.loaded.engine, &error)).await;
        }
        drop(self);
        let body = Json::of(api.error_body(&error));
        if is_stream {
            return write(sender, event(body)).await;
        }
        // The status has said that all is well, so only a broken transfer tells a client otherwise.
        write(sender, body.between("", "\n")).await?;
        sleep(ERROR_FLUSH_TIME).await;
        sender.send(Err(io::Error::other(error))).await.map_err(|_| Gone)
    }

    /// JSON may begin with white space, which keeps the connection alive.
    async fn send_whole(&mut self, sender: &BodySender) -> Result<Result<(), ApiError>, Gone> {
        let mut max_wait = Duration::ZERO;
        let outcome = loop {
            match timeout(max_wait, self.gather()).await {
                Ok(outcome) => break outcome,
                Err(_) => send_text(sender, "\n".into()).await?,
            }
            max_wait = PROGRESS_EVERY;
        };
        if outcome.is_ok() {
            write(sender, self.answer.whole(&self.loaded.engine).between("", "\n")).await?;
        }
        Ok(outcome)
    }

    /// Takes an event only when the last one has gone out, so a backlog stays with the engine.
    async fn send_chunks(
        &mut self,
        sender: &BodySender,
        mut updated: Option<usize>,
        events: &mut Option<EventStream>,
    ) -> Result<Result<(), ApiError>, Gone> {
        let mut max_wait = Duration::ZERO;
        loop {
            if let Some(events) = events {
                write(sender, events.news(&self.answer, &self.loaded.engine)).await?;
            }
            let next = match updated.take() {
                Some(index) => Ok(Ok(Some(index))),
                None => timeout(max_wait, self.next()).await,
            };
            max_wait = PROGRESS_EVERY;
            match next {
                Ok(Ok(Some(_))) if events.is_some() => {}
                Ok(Ok(None)) if events.is_some() => return Ok(Ok(())),
                Ok(Ok(Some(index))) => {
                    write(sender, event(self.answer.chunk(&self.loaded.engine, index))).await?;
                    self.answer.mark_written(&self.loaded.engine, index);
                }
                Ok(Ok(None)) => break,
                Ok(Err(error)) => return Ok(Err(error)),
                Err(_) => {
                    let progress =
                        self.answer.under_way().next().map(|(handle, _)| handle.progress());
                    send_text(
                        sender,
                        format!(": {}\n\n", progress.map(describe).unwrap_or_default()),
                    )
                    .await?;
                }
            }
        }
        if self.answer.completion.stream_usage {
            write(sender, event(self.answer.usage_chunk(&self.loaded.engine))).await?;
        }
        send_text(sender, "data: [DONE]\n\n".into()).await.map(Ok)
    }
}

fn event(data: Json<'_>) -> Json<'_> {
    data.between("data: ", "\n\n")
}

fn describe(Progress { phase, layer, layers }: Progress) -> String {
    match phase {
        Phase::Queued { place } => format!("queued, in place {}", place + 1),
        Phase::Prefill { done } => format!("prompt, {done} tokens done, layer {layer} of {layers}"),
        Phase::Decode => format!("decoding, layer {layer} of {layers}"),
    }
}

async fn write(sender: &BodySender, json: Json<'_>) -> Result<(), Gone> {
    for block in json.blocks() {
        send_text(sender, block).await?;
    }
    Ok(())
}

async fn send_text(sender: &BodySender, text: String) -> Result<(), Gone> {
    sender.send(Ok(text)).await.map_err(|_| Gone)
}
