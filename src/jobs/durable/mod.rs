//! Requests that outlive their call and the process.
//!
//! The engine's events go to a request's journal (`active`, `rounds`), and callers get only what that has synced
//! (`follow`). So a first call, a later one and one after a restart all take the same path.
//! [`DurableRequests`] owns them all, and `state` lists what can become of one.

mod active;
mod folder;
mod follow;
mod inspect;
mod mirror;
mod resume;
mod rounds;
mod state;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use self::active::{ACTIVE_BYTES, ActiveRequest};
use self::folder::Folder;
pub use self::follow::Attachment;
pub use self::inspect::{Listing, Pause, StoredRequest};
use self::rounds::Rounds;
use self::state::{Halt, Table};
use crate::Workers;
use crate::journal::{self, GrammarUse, Journal, Opening, Summary};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::{Constraint, Engine, GrammarSource, Request, RequestHandle};
use queuellm_telemetry::observer::durable_span;

/// How often requests that wait for the queue, for memory or for the disk are tried again.
const RETRY_EVERY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Expired journals are looked for this many times in the retention time, and at least hourly.
const SWEEPS: u32 = 4;
const LONGEST_SWEEP: Duration = Duration::from_secs(3600);

type Result<T> = std::result::Result<T, ApiError>;
/// Finds a grammar that is already loaded, by its id.
type FindGrammar = dyn Fn(&str) -> Option<Arc<GrammarSource>> + Send + Sync;

/// What a call says about its durable request, beside the request itself.
pub struct DurableCall {
    pub id: String,
    /// Of all in the call's message that decides the answer.
    pub request_hash: String,
    pub resume_from: u32,
    pub grammar: Option<RequestedGrammar>,
}

pub struct RequestedGrammar {
    /// An error counts only if the request is new, since an older one has its own copy.
    pub loaded: Result<Arc<GrammarSource>>,
    /// Empty unless the caller insists on one.
    pub id: String,
    pub thinking_budget: u32,
}

pub struct Cancelled {
    pub was_unfinished: bool,
    pub output_tokens: usize,
}

pub struct DurableRequests {
    engine: Arc<Engine>,
    find_grammar: Box<FindGrammar>,
    folder: Folder,
    retention: Duration,
    table: Mutex<Table<Arc<ActiveRequest>>>,
    /// Opens and creates journals one at a time, so that an id never has two.
    opening: Workers,
    rounds: Rounds,
    opened: Instant,
    sweeping: Workers,
    reading: Workers,
    reserving: Workers,
}

impl DurableRequests {
    /// Notes the unfinished requests of the engine's model. [`Self::maintain`] resumes them.
    pub fn open(
        engine: Arc<Engine>,
        find_grammar: Box<FindGrammar>,
        state_dir: &Path,
        retention: Duration,
    ) -> Arc<Self> {
        let (folder, mut table) = (Folder::new(state_dir), Table::new());
        for path in folder.all_unfinished() {
            match journal::read_opening(&path) {
                Ok(opening) if opening.fingerprint == engine.info().fingerprint => {
                    table.set_waiting(&opening.request_id);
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
        Arc::new(Self {
            engine,
            find_grammar,
            folder,
            retention,
            table: Mutex::new(table),
            opening: Workers::new(1),
            rounds: Rounds::new(),
            opened: Instant::now(),
            sweeping: Workers::new(1),
            reading: Workers::new(2),
            reserving: Workers::new(2),
        })
    }

    /// Those that run, or wait to be tried again.
    pub fn count(&self) -> usize {
        self.table.lock().len()
    }

    fn running(&self, id: &str) -> Option<Arc<ActiveRequest>> {
        self.table.lock().running(id)
    }

    /// Attaches a call to the request with its id, which `submit` starts if it is new.
    pub async fn attach<Submitted: Future<Output = Result<RequestHandle>>>(
        self: &Arc<Self>,
        call: DurableCall,
        mut request: Request,
        submit: impl FnOnce(Request) -> Submitted,
    ) -> Result<Attachment> {
        let (from, owner) = (call.resume_from, Arc::clone(self));
        // Neither a running request nor a new one's tokenizing waits for other journals to open.
        if let Some(active) = self.running(&call.id) {
            let attach = move || {
                owner.check_repeats(active.journal.lock().summary(), &call)?;
                Ok(Attachment::new(active, from, true, owner))
            };
            return self.reading.run(attach).await.flatten();
        }
        let mut submitted = None;
        if from == 0 && !self.folder.has(&call.id) {
            if let Some(RequestedGrammar { loaded, thinking_budget, .. }) = &call.grammar {
                let (grammar, thinking_budget) = (loaded.clone()?, *thinking_budget);
                request.constraint = Some(Constraint { grammar, thinking_budget });
            }
            (request.durable, request.span) = (true, durable_span(&call.id, Some(&request.span)));
            self.engine.track_durable(&call.id, 0, &mut request);
            let (caller, priority) = (request.caller.clone(), request.priority);
            let constraint = request.constraint.clone();
            let handle = submit(request).await?;
            let opening = Opening::of(&handle, self.engine.info(), &call.id, &call.request_hash);
            submitted = Some((handle, Opening { caller, priority, ..opening }, constraint));
        }
        let attach = move || {
            if let Some((handle, opening, constraint)) = submitted
                && let Some(active) = owner.create(handle, opening, constraint)?
            {
                return Ok(Attachment::new(active, from, false, owner));
            }
            let found = owner.find(&call.id, |summary| owner.check_repeats(summary, &call))?;
            Ok(Attachment::new(found.ok_or_else(|| owner.not_found(&call.id))?, from, true, owner))
        };
        self.opening.run(attach).await.flatten()
    }

    /// Journals a new request. `None` if another call has just taken its id.
    fn create(
        self: &Arc<Self>,
        handle: RequestHandle,
        mut opening: Opening,
        constraint: Option<Constraint>,
    ) -> Result<Option<Arc<ActiveRequest>>> {
        let memory = self.engine.ledger().reserve_soon(ACTIVE_BYTES).map_err(|shortfall| {
            Kind::Busy.error(format_args!("there is no memory for the journal: {shortfall}"))
        })?;
        let folder = &self.folder;
        let _lock = folder.lock()?;
        if folder.has(&opening.request_id) {
            return Ok(None);
        }
        let (own, derived) = (constraint.as_ref(), handle.derived_constraint());
        if let Some(Constraint { grammar, .. }) = derived.or(own)
            && !folder.grammars.path_of(grammar.id()).exists()
        {
            folder.grammars.write(grammar.id(), grammar.format(), grammar.text())?;
        }
        let usage = |it: &Constraint| GrammarUse {
            id: it.grammar.id().into(),
            thinking_budget: it.thinking_budget,
        };
        (opening.grammar, opening.derived_grammar) = (own.map(usage), derived.map(usage));
        let path = folder.unfinished(&opening.request_id);
        let active = ActiveRequest::new(Journal::create(&path, opening, handle.prompt_tokens())?);
        active.run(handle, memory, self);
        Ok(Some(active))
    }

    /// The request with this id, if it passes `check`. One that is unfinished is resumed if it can be.
    fn find(
        self: &Arc<Self>,
        id: &str,
        check: impl FnOnce(&Summary) -> Result<()>,
    ) -> Result<Option<Arc<ActiveRequest>>> {
        if let Some(active) = self.running(id) {
            check(active.journal.lock().summary())?;
            return Ok(Some(active));
        }
        let was_waiting = self.table.lock().is_waiting(id);
        let not_resumed = |is_retried: bool| match was_waiting && is_retried {
            true => self.table.lock().set_waiting(id),
            false => self.table.lock().remove(id),
        };
        let opened = self.folder.open(id).map_err(Halt::from);
        let opened = opened.inspect_err(|halt| not_resumed(halt.is_temporary));
        let Some(mut journal) = opened.map_err(|halt| halt.error)? else {
            not_resumed(false);
            return Ok(None);
        };
        check(journal.summary()).inspect_err(|_| not_resumed(true))?;
        if journal.summary().has_ended {
            not_resumed(false);
            return Ok(Some(ActiveRequest::new(journal)));
        }
        let resumed = resume::resume(&mut journal, self);
        let (tokens, active) = (journal.summary().tokens, ActiveRequest::new(journal));
        match resumed {
            Ok((handle, memory)) => {
                tracing::info!(request_id = ?id, tokens, "resumed a durable request");
                active.run(handle, memory, self);
            }
            Err(halt) => active.close(&mut active.journal.lock(), Some(halt), self),
        }
        Ok(Some(active))
    }

    fn check_model(&self, opening: &Opening) -> Result<()> {
        let (own, other) = (&self.engine.info().fingerprint, &opening.fingerprint);
        if own == other {
            return Ok(());
        }
        Err(Kind::Precondition.error(format_args!(
            "the request {:?} began on the model with the fingerprint {other:?}, and this one's is {own:?}",
            opening.request_id
        )))
    }

    /// Refuses a call that does not repeat the journal's request.
    fn check_repeats(&self, Summary { opening, .. }: &Summary, call: &DurableCall) -> Result<()> {
        let id = &opening.request_id;
        if opening.request_hash != call.request_hash {
            return Err(Kind::Conflict.error(format_args!(
                "request_id {id:?} belongs to a different request: send the same body, or another id"
            )));
        }
        self.check_model(opening)?;
        if let Some((wanted, own)) = call.grammar.as_ref().zip(opening.grammar.as_ref())
            && !wanted.id.is_empty()
            && wanted.id != own.id
        {
            let message =
                format!("grammar_id is {:?}, but {id:?} began with {:?}", wanted.id, own.id);
            return Err(Kind::Precondition.error(message));
        }
        let (limit, from) = (opening.resolved.max_tokens(), call.resume_from);
        if from > limit {
            return Err(Kind::OutOfRange.error(format_args!(
                "resume_from must be at most {limit}, the request's max_tokens, but is {from}"
            )));
        }
        Ok(())
    }

    fn not_found(&self, id: &str) -> ApiError {
        let seconds = self.retention.as_secs();
        Kind::NotFound.error(format_args!(
            "there is no request {id:?}; a durable one is kept for {seconds} s after its end"
        ))
    }

    /// Ends a request, whichever model's it is. With `forget`, removes its journal too.
    pub async fn cancel(self: &Arc<Self>, id: String, forget: bool) -> Result<Cancelled> {
        let owner = Arc::clone(self);
        let cancel = move || {
            let end =
                |active: Arc<ActiveRequest>| active.cancel(&owner).map(|did_end| (active, did_end));
            // One that halts at this moment is found again, by its file.
            let ended = owner.running(&id).map(end).transpose()?.filter(|(_, did_end)| *did_end);
            let (active, was_unfinished) = match ended {
                Some(ended) => ended,
                None => {
                    let journal = owner.folder.open(&id)?.ok_or_else(|| owner.not_found(&id))?;
                    let ended = end(ActiveRequest::new(journal))?;
                    owner.table.lock().remove(&id);
                    ended
                }
            };
            let journal = active.journal.lock();
            if forget {
                journal::at(journal.path(), std::fs::remove_file(journal.path()))?;
            }
            Ok(Cancelled { was_unfinished, output_tokens: journal.summary().tokens })
        };
        self.opening.run(cancel).await.flatten()
    }

    /// Resumes what waits and removes what has expired, for as long as it is polled.
    pub async fn maintain(self: &Arc<Self>) -> ! {
        let (mut sweep_due, mut pause) = (Instant::now(), RETRY_EVERY);
        loop {
            let is_healthy = self.engine.status().fault.is_none();
            let turns = if is_healthy { self.table.lock().waiting() } else { 0 };
            for _ in 0..turns {
                let owner = Arc::clone(self);
                let _ = self.opening.run(move || owner.resume_next()).await;
            }
            if Instant::now() >= sweep_due {
                let owner = Arc::clone(self);
                let _ = self.sweeping.run(move || owner.remove_expired()).await;
                sweep_due = Instant::now() + LONGEST_SWEEP.min(self.retention / SWEEPS);
            }
            // Each try writes to the journals, so those that keep failing are tried less and less.
            let is_stuck = turns > 0 && self.table.lock().waiting() >= turns;
            pause = if is_stuck { LONGEST_RETRY.min(2 * pause) } else { RETRY_EVERY };
            tokio::time::sleep(pause).await;
        }
    }

    fn resume_next(self: &Arc<Self>) {
        let Some(id) = self.table.lock().next_waiting() else { return };
        if !self.engine.has_queue_space() {
            return;
        }
        let found = self.find(&id, |summary| self.check_model(&summary.opening));
        if let Some(error) = found.err().filter(|error| error.kind != Kind::Unavailable) {
            tracing::warn!(request_id = ?id, cause = ?error.message, "a request was not resumed");
        }
    }

    fn remove_expired(&self) {
        self.folder.sweep(self.retention, |Opening { request_id: id, fingerprint, .. }| {
            *fingerprint == self.engine.info().fingerprint && !self.table.lock().is_waiting(id)
        });
    }

    /// Notes in the journals that the server is stopping, not crashing, and ends the calls on them.
    pub async fn pause_all(self: &Arc<Self>) {
        // A request that is being opened is running by the time that this has its turn.
        let _ = self.opening.run(|| ()).await;
        rounds::pause_all(self).await;
    }
}
