//! Requests that outlive their call and the process.
//!
//! The engine's events go to a request's journal (`live`), and callers get only what that has synced
//! (`follow`). So a first call, a later one and one after a restart are all the same thing.

mod folder;
mod follow;
mod live;
mod resume;

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Code, Status};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use self::folder::Folder;
pub use self::follow::Attachment;
use self::live::{Halt, Live};
use super::state::Loaded;
use super::workers::Workers;
use super::{proto, status};
use queuellm_engine::{Constraint, GrammarSource, Request, RequestHandle};
use queuellm_journal::{self as journal, Ending, GrammarUse, Journal, Opening, Record, Summary};

/// How often requests that wait for room or for the disk are tried again.
const RETRY_EVERY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Expired journals are looked for this many times in the retention time, and at least hourly.
const SWEEPS: u32 = 4;
const LONGEST_SWEEP: Duration = Duration::from_secs(3600);

/// What makes a call's request durable.
pub struct Claim {
    /// Of all in the call's message that decides the answer.
    pub request_hash: String,
    pub resume_from: u32,
    /// Under Constrain. It is needed only if the request is new.
    pub grammar: Option<Wanted>,
}

pub struct Wanted {
    pub loaded: Result<Arc<GrammarSource>, Status>,
    /// Empty unless the caller insists on one.
    pub id: String,
    pub thinking_budget: u32,
}

pub struct Durables {
    folder: Folder,
    retention: Duration,
    /// Those that the engine holds.
    running: Mutex<HashMap<String, Arc<Live>>>,
    /// Those to try again, in turn.
    waiting: Mutex<VecDeque<String>>,
    /// Opens and creates journals one at a time, so that an id never has two.
    writer: Workers,
    writing: Workers,
    reading: Workers,
}

impl Durables {
    /// Notes the unfinished requests of this model. [`tend`] resumes them.
    pub fn open(state_dir: &Path, retention: Duration, fingerprint: &str) -> Self {
        let (folder, mut waiting) = (Folder::new(state_dir), VecDeque::new());
        for path in folder.all_unfinished() {
            match journal::read_opening(&path) {
                Ok(opening) if opening.fingerprint == fingerprint => {
                    waiting.push_back(opening.request_id);
                }
                Ok(opening) => tracing::info!(
                    request_id = ?opening.request_id,
                    "an unfinished request is another model's, and is left for that"
                ),
                Err(error) => {
                    tracing::warn!(problem = ?error.to_string(), "a journal is left as it is");
                }
            }
        }
        Self {
            folder,
            retention,
            running: Mutex::default(),
            waiting: Mutex::new(waiting),
            writer: Workers::new(1),
            writing: Workers::new(4),
            reading: Workers::new(2),
        }
    }

    /// Those that run, or wait to be tried again.
    pub fn count(&self) -> usize {
        let waiting = self.waiting.lock().len();
        waiting + self.running.lock().len()
    }

    fn get(&self, id: &str) -> Option<Arc<Live>> {
        self.running.lock().get(id).cloned()
    }

    fn retry_later(&self, id: &str) {
        let mut waiting = self.waiting.lock();
        if !waiting.iter().any(|other| other == id) {
            waiting.push_back(id.to_owned());
        }
    }

    /// Whether it was waiting.
    fn stop_waiting(&self, id: &str) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.iter().position(|other| other == id).and_then(|at| waiting.remove(at)).is_some()
    }

    fn file_as_ended(&self, journal: &mut Journal) {
        let place = self.folder.ended(&journal.summary().opening.request_id);
        if journal.path() != place
            && let Err(error) = journal.move_to(&place)
        {
            // It is found where it is, and the next start moves it.
            tracing::warn!(problem = ?error.to_string(), "cannot move a journal that has ended");
        }
    }

    /// The journal of a request that is not running, in the folder where it belongs.
    fn open_journal(&self, id: &str) -> journal::Result<Option<Journal>> {
        let Some(mut journal) = self.folder.open(id)? else { return Ok(None) };
        if journal.summary().has_ended {
            self.file_as_ended(&mut journal);
        } else if journal.path() != self.folder.unfinished(id) {
            journal.move_to(&self.folder.unfinished(id))?;
        }
        Ok(Some(journal))
    }
}

/// A request's passes go under a span of its own, since its call may end long before it does.
fn span(id: &str, call: Option<&Span>) -> Span {
    let span = tracing::info_span!(parent: None, "durable request");
    if let Some(call) = call {
        // It fails only where there is no exporter to care.
        let _ = span.set_parent(call.context());
    }
    span.set_attribute("gen_ai.response.id", id.to_owned());
    span
}

/// Attaches a call to the request with this id, which `submit` starts if it is new.
pub async fn attach<Submitted: Future<Output = Result<Result<RequestHandle, Status>, Status>>>(
    id: String,
    claim: Claim,
    mut request: Request,
    loaded: &Arc<Loaded>,
    submit: impl FnOnce(Request) -> Submitted,
) -> Result<Attachment, Status> {
    let (from, owner, claim) = (claim.resume_from as usize, Arc::clone(loaded), Arc::new(claim));
    let durables = &loaded.durables;
    let mut begun = None;
    // A new request never waits on the writer for its tokenizing, nor one that runs at all.
    if let Some(live) = durables.get(&id) {
        let attach = move || {
            check(live.journal.lock().summary(), &claim, &owner)?;
            Ok(Attachment::new(live, from, true))
        };
        return durables.reading.run(attach).await.flatten();
    } else if from == 0 && !durables.folder.has(&id) {
        let source = claim.grammar.as_ref().map(|wanted| wanted.loaded.clone()).transpose()?;
        request.constraint = source.as_ref().zip(claim.grammar.as_ref()).map(|(entry, wanted)| {
            Constraint { grammar: Arc::clone(entry), thinking_budget: wanted.thinking_budget }
        });
        (request.durable, request.span) = (true, span(&id, Some(&request.span)));
        let (caller, priority) = (request.caller.clone(), request.priority);
        let handle = submit(request).await??;
        let grammar = source.as_ref().zip(claim.grammar.as_ref()).map(|(entry, wanted)| {
            GrammarUse { id: entry.id().into(), thinking_budget: wanted.thinking_budget }
        });
        let opening = Opening::of(&handle, loaded.engine.info(), &id, &claim.request_hash);
        begun = Some((handle, Opening { caller, priority, grammar, ..opening }, source));
    }
    let attach = move || {
        if let Some((handle, opening, source)) = begun
            && let Some(live) = begin(handle, opening, source, &owner)?
        {
            return Ok(Attachment::new(live, from, false));
        }
        let live = take_up(&id, &owner, |summary| check(summary, &claim, &owner))?;
        Ok(Attachment::new(live.ok_or_else(|| not_found(&id, &owner))?, from, true))
    };
    durables.writer.run(attach).await.flatten()
}

/// Journals a new request. `None` if another call has just taken its id.
fn begin(
    handle: RequestHandle,
    opening: Opening,
    grammar: Option<Arc<GrammarSource>>,
    loaded: &Arc<Loaded>,
) -> Result<Option<Arc<Live>>, Status> {
    let folder = &loaded.durables.folder;
    let _lock = folder.lock().map_err(|error| status::of_journal(&error))?;
    if folder.has(&opening.request_id) {
        return Ok(None);
    }
    if let Some(grammar) = &grammar
        && !folder.grammars.path_of(grammar.id()).exists()
    {
        let written = folder.grammars.write(grammar.id(), grammar.format(), grammar.text());
        written.map_err(|error| status::of_registry(&error.into()))?;
    }
    let path = folder.unfinished(&opening.request_id);
    let journal = Journal::create(&path, opening, handle.prompt_tokens());
    let live = Live::new(journal.map_err(|error| status::of_journal(&error))?);
    live.run(handle, loaded);
    Ok(Some(live))
}

/// The request with this id, running if it has not ended and can run.
fn take_up(
    id: &str,
    loaded: &Arc<Loaded>,
    check: impl FnOnce(&Summary) -> Result<(), Status>,
) -> Result<Option<Arc<Live>>, Status> {
    let durables = &loaded.durables;
    if let Some(live) = durables.get(id) {
        check(live.journal.lock().summary())?;
        return Ok(Some(live));
    }
    let was_waiting = durables.stop_waiting(id);
    let keep_waiting = || was_waiting.then(|| durables.retry_later(id));
    let journal = durables.open_journal(id).map_err(|error| {
        let Halt { status, will_pass } = error.into();
        will_pass.then(keep_waiting);
        status
    });
    let Some(mut journal) = journal? else { return Ok(None) };
    check(journal.summary()).inspect_err(|_| _ = keep_waiting())?;
    if journal.summary().has_ended {
        return Ok(Some(Live::new(journal)));
    }
    let resumed = resume::resume(&mut journal, loaded);
    let (tokens, live) = (journal.summary().tokens, Live::new(journal));
    match resumed {
        Ok(handle) => {
            tracing::info!(request_id = ?id, tokens, "resumed a durable request");
            live.run(handle, loaded);
        }
        Err(halt) => live.close(&mut live.journal.lock(), Some(halt), durables),
    }
    Ok(Some(live))
}

fn check_model(opening: &Opening, loaded: &Loaded) -> Result<(), Status> {
    let (own, other) = (&loaded.engine.info().fingerprint, &opening.fingerprint);
    if own == other {
        return Ok(());
    }
    let message = format!(
        "the request {:?} began on the model with the fingerprint {other:?}, and this one's is {own:?}",
        opening.request_id
    );
    Err(status::status(Code::FailedPrecondition, message))
}

/// Whether a call repeats the journal's request.
fn check(Summary { opening, .. }: &Summary, claim: &Claim, loaded: &Loaded) -> Result<(), Status> {
    let id = &opening.request_id;
    if opening.request_hash != claim.request_hash {
        return Err(Status::already_exists(format!(
            "request_id {id:?} belongs to a different request: send the same body, or another id"
        )));
    }
    check_model(opening, loaded)?;
    if let Some((wanted, own)) = claim.grammar.as_ref().zip(opening.grammar.as_ref())
        && !wanted.id.is_empty()
        && wanted.id != own.id
    {
        let message = format!("grammar_id is {:?}, but {id:?} began with {:?}", wanted.id, own.id);
        return Err(status::status(Code::FailedPrecondition, message));
    }
    let (limit, from) = (opening.resolved.max_tokens(), claim.resume_from);
    if from > limit {
        return Err(Status::out_of_range(format!(
            "resume_from must be at most {limit}, the request's max_tokens, but is {from}"
        )));
    }
    Ok(())
}

fn not_found(id: &str, loaded: &Loaded) -> Status {
    let seconds = loaded.durables.retention.as_secs();
    Status::not_found(format!(
        "there is no durable request {id:?}; one is kept for {seconds} s after its end"
    ))
}

/// Ends a request, whichever model's it is. With `forget`, removes its journal too.
pub async fn cancel(
    id: String,
    forget: bool,
    loaded: &Arc<Loaded>,
) -> Result<proto::CancelResponse, Status> {
    let owner = Arc::clone(loaded);
    let cancel = move || {
        let (durables, last) = (&owner.durables, Record::Ended(Ending::Cancelled));
        let end = |live: Arc<Live>| live.interrupt(&last, None, durables).map(|did| (live, did));
        // One that halts at this moment is found again, by its file.
        let ended = durables.get(&id).map(end).transpose()?.filter(|(_, did)| *did);
        let (live, was_unfinished) = match ended {
            Some(ended) => ended,
            None => {
                let journal = durables.open_journal(&id).map_err(|e| status::of_journal(&e))?;
                let ended = end(Live::new(journal.ok_or_else(|| not_found(&id, &owner))?))?;
                durables.stop_waiting(&id);
                ended
            }
        };
        let journal = live.journal.lock();
        if forget {
            let removed = journal::at(journal.path(), std::fs::remove_file(journal.path()));
            removed.map_err(|error| status::of_journal(&error))?;
        }
        let output_tokens = super::replies::count(journal.summary().tokens);
        Ok(proto::CancelResponse { was_unfinished, output_tokens })
    };
    loaded.durables.writer.run(cancel).await.flatten()
}

/// Resumes what waits and removes what has expired, for as long as it is polled.
pub async fn tend(loaded: &Arc<Loaded>) -> ! {
    let durables = &loaded.durables;
    let (mut sweep_due, mut pause) = (Instant::now(), RETRY_EVERY);
    loop {
        let is_healthy = loaded.engine.status().fault.is_none();
        let turns = if is_healthy { durables.waiting.lock().len() } else { 0 };
        for _ in 0..turns {
            let owner = Arc::clone(loaded);
            let _ = durables.writer.run(move || resume_next(&owner)).await;
        }
        if Instant::now() >= sweep_due {
            let owner = Arc::clone(loaded);
            let _ = durables.writing.run(move || sweep(&owner)).await;
            sweep_due = Instant::now() + LONGEST_SWEEP.min(durables.retention / SWEEPS);
        }
        // Each try writes to the journals, so those that keep failing are tried less and less.
        let is_stuck = turns > 0 && durables.waiting.lock().len() >= turns;
        pause = if is_stuck { LONGEST_RETRY.min(2 * pause) } else { RETRY_EVERY };
        tokio::time::sleep(pause).await;
    }
}

fn resume_next(loaded: &Arc<Loaded>) {
    let Some(id) = loaded.durables.waiting.lock().front().cloned() else { return };
    if !loaded.engine.has_room() {
        return;
    }
    let taken = take_up(&id, loaded, |summary| check_model(&summary.opening, loaded));
    if let Some(status) = taken.err().filter(|status| status.code() != Code::Unavailable) {
        tracing::warn!(request_id = ?id, cause = ?status.message(), "a request was not resumed");
    } else if loaded.durables.get(&id).is_some() {
        loaded.durables.waiting.lock().retain(|other| *other != id);
    }
}

fn sweep(loaded: &Loaded) {
    let Loaded { engine, durables, .. } = loaded;
    durables.folder.sweep(durables.retention, |Opening { request_id: id, fingerprint, .. }| {
        *fingerprint == engine.info().fingerprint && !durables.waiting.lock().contains(id)
    });
}

/// Notes in the journals that the server stops of its own accord, and ends the calls on them.
pub async fn pause_all(loaded: &Arc<Loaded>) {
    let owner = Arc::clone(loaded);
    let pause = move || {
        let running: Vec<_> = owner.durables.running.lock().values().cloned().collect();
        for live in running {
            let halt = Halt::passing("the server is shutting down");
            // A failure has been logged, and costs the request only a mark against it.
            let _ = live.interrupt(&Record::Paused, Some(halt), &owner.durables);
        }
    };
    let _ = loaded.durables.writer.run(pause).await;
}
