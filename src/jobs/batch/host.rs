//! What is different for a batch inside a server, where other callers share the engine.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::{Engine, Failure, GrammarSource};
use queuellm_openai::CompletionRequest;
use queuellm_text::date::Date;

/// How long a lack of memory is waited out while the engine is idle. Bodies and unread answers hold some.
const IDLE_PATIENCE: Duration = Duration::from_secs(60);
/// A line that runs out of memory this often is then tried with no other line of its batch.
const MOST_SHORTAGES: u32 = 3;

/// Applies the server's policy to a line, and finds the loaded grammar that it names.
pub type Admit =
    dyn Fn(&CompletionRequest) -> Result<Option<Arc<GrammarSource>>, ApiError> + Send + Sync;

pub struct Host {
    pub(super) admit: Arc<Admit>,
    /// The whole batch takes one caller's turns in the queue.
    pub(super) caller: String,
    pub(super) date: Date,
    /// The lines that lost their place to other callers, and go next.
    pub(super) requeued: BTreeSet<u64>,
    /// Since when there has been no room, although the engine has no work.
    pub(super) short_since: Option<Instant>,
    /// The batch's own requests in the queue. Counting other callers' would let them shut it out.
    pub(super) queued: usize,
    /// Its share of the queue's places.
    most_queued: Box<dyn Fn() -> usize>,
}

impl Host {
    pub fn new(
        admit: Arc<Admit>,
        caller: String,
        date: Date,
        most_queued: Box<dyn Fn() -> usize>,
    ) -> Self {
        Self {
            admit,
            caller,
            date,
            requeued: BTreeSet::new(),
            short_since: None,
            queued: 0,
            most_queued,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.queued == 0 || self.queued < (self.most_queued)()
    }

    pub(super) fn prepare(&self, completion: &mut CompletionRequest) {
        completion.request.caller.clone_from(&self.caller);
        completion.request.params.date.get_or_insert(self.date);
    }

    /// Whether a line was refused for lack of room that other callers will give back.
    pub(super) fn can_wait_out(&mut self, error: &ApiError, engine: &Engine) -> bool {
        let status = engine.status();
        self.short_since.take_if(|_| status.queued + status.running > 0);
        error.kind == Kind::Busy
            && self.short_since.get_or_insert_with(Instant::now).elapsed() < IDLE_PATIENCE
    }

    /// Whether a line that has failed goes into the queue again. `shortages` is the line's own count.
    pub(super) fn requeues(&mut self, line: u64, error: &ApiError, shortages: &mut u32) -> bool {
        *shortages += u32::from(*error != Failure::Displaced.into());
        let is_requeued = error.kind == Kind::Busy && *shortages <= MOST_SHORTAGES;
        self.requeued.extend(is_requeued.then_some(line));
        is_requeued
    }

    /// The first requeued line that still `waits` to be submitted.
    pub(super) fn next_requeued(&mut self, waits: impl Fn(&u64) -> bool) -> Option<u64> {
        while !waits(self.requeued.first()?) {
            self.requeued.pop_first();
        }
        self.requeued.first().copied()
    }
}
