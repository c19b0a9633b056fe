//! Submits a request, and relays its events to the caller.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::call::Call;
use super::durable::{self, Attachment, Claim};
use super::message::MessageMemory;
use super::proto::generate_response::Event as WireEvent;
use super::record::Record;
use super::state::Loaded;
use super::workers::Workers;
use super::{replies, status};
use queuellm_engine::{Event, Failure, Request, RequestHandle};

/// The first comes soon, so that a caller who must wait learns why.
pub const FIRST_PROGRESS_AFTER: Duration = Duration::from_secs(1);
pub const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub type Events<R> = ReceiverStream<Result<R, Status>>;
pub type Outlet<R> = mpsc::Sender<Result<R, Status>>;

/// A request as a handler passes it on.
pub struct Order {
    pub id: String,
    pub request: Request,
    /// Set if the request is durable.
    pub claim: Option<Claim>,
    /// The path to the request's fields in the caller's message.
    pub prefix: &'static str,
    pub memory: MessageMemory,
}

/// Where a call's events come from.
enum Source {
    Engine(RequestHandle),
    Journal(Box<Attachment>),
}

pub async fn start<R: From<WireEvent> + Send + 'static>(
    order: Order,
    call: Arc<Call>,
    loaded: Arc<Loaded>,
    tokenizing: &Workers,
) -> Result<Events<R>, Status> {
    let Order { id, mut request, claim, prefix, memory } = order;
    call.adopt(&mut request);
    let mut record = Record::begin(&id, &request, &call, &loaded);
    let grammar_id =
        request.constraint.as_ref().map(|constraint| constraint.grammar.id().to_owned());

    let owner = Arc::clone(&loaded);
    let submit = move |request| {
        tokenizing.run(move || {
            let _memory = memory;
            owner.engine.submit(request).map_err(|refusal| status::of_refusal(&refusal, prefix))
        })
    };
    let source = match claim {
        Some(claim) => {
            let attached = durable::attach(id.clone(), claim, request, &loaded, submit).await;
            attached.map(|attachment| Source::Journal(Box::new(attachment)))
        }
        None => submit(request).await.flatten().map(Source::Engine),
    };
    let source = source.inspect_err(|status| call.end_with(status.code()))?;
    let (params, accepted) = match &source {
        Source::Engine(handle) => {
            (handle.resolved(), replies::accepted(id, handle, grammar_id, loaded.engine.info()))
        }
        Source::Journal(attachment) => {
            (&attachment.summary.opening.resolved, attachment.accepted())
        }
    };
    record.accepted(params, accepted.prompt_tokens as usize);
    if !accepted.grammar_id.is_empty() {
        record.constrained_by(&accepted.grammar_id);
    }

    // A task of its own, because nothing polls the stream of a client that has stopped reading, and
    // the deadline must still free its request.
    let (outlet, events) = mpsc::channel(1);
    tokio::spawn(async move {
        let relaying = async {
            send(&outlet, [WireEvent::Accepted(accepted)]).await?;
            match source {
                Source::Engine(handle) => relay(handle, &outlet, &loaded, &mut record).await,
                Source::Journal(attachment) => {
                    attachment.relay(&outlet, &loaded, &mut record).await
                }
            }
        };
        let result = tokio::select! {
            result = call.before_deadline(relaying) => result,
            () = outlet.closed() => return,
        };
        call.end_with(result.as_ref().map_or_else(Status::code, |()| Code::Ok));
        drop((record, loaded));
        if let Err(status) = result {
            let _ = outlet.send(Err(status)).await;
        }
    });
    Ok(ReceiverStream::new(events))
}

/// Takes an event only when the last one has gone out, so a backlog stays with the engine, which
/// has reserved memory for it. Dropping this future cancels the request.
async fn relay<R: From<WireEvent>>(
    handle: RequestHandle,
    outlet: &Outlet<R>,
    loaded: &Loaded,
    record: &mut Record,
) -> Result<(), Status> {
    let tokenizer = loaded.engine.tokenizer();
    let mut progress_due = Instant::now() + FIRST_PROGRESS_AFTER;
    loop {
        match timeout_at(progress_due, poll_fn(|context| handle.poll(context))).await {
            Err(_) => {
                let progress = replies::progress(handle.progress(), handle.prompt_tokens().len());
                send(outlet, [progress]).await?;
            }
            Ok(Event::PromptScores { offset, scores }) => {
                send(outlet, replies::prompt_scores(offset, &scores, tokenizer)).await?;
                continue;
            }
            Ok(Event::Delta(delta)) => {
                record.output(delta.tokens.len());
                send(outlet, replies::deltas(delta, tokenizer)).await?;
            }
            Ok(Event::Finished(finished)) => {
                drop(handle);
                record.finished(&finished);
                return send(outlet, [replies::finished(&finished)]).await;
            }
            Ok(Event::Failed(failure)) => {
                if let Failure::Engine(cause) | Failure::Storage(cause) = &failure {
                    record.failed(cause);
                }
                return Err(status::of_failure(&failure));
            }
        }
        progress_due = Instant::now() + PROGRESS_EVERY;
    }
}

pub async fn send<R: From<WireEvent>>(
    outlet: &Outlet<R>,
    events: impl IntoIterator<Item = WireEvent>,
) -> Result<(), Status> {
    for event in events {
        outlet.send(Ok(event.into())).await.map_err(|_| Status::cancelled("the caller left"))?;
    }
    Ok(())
}
