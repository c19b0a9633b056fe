//! The requests that have been admitted.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use queuellm_backend::Backend;
use queuellm_cache::Pool;

use crate::sequence::{Ending, Sequence};
use crate::shared::Shared;

/// A sequence that is in no pass for now: it was preempted, or it awaits another's prefix.
pub struct Paused<B: Backend> {
    pub sequence: Sequence<B>,
    /// It waits until the batch is smaller than this.
    pub batch_size: usize,
}

pub struct Requests<B: Backend> {
    shared: Arc<Shared>,
    pool: Rc<RefCell<Pool<B>>>,
    /// Oldest first, except during admission.
    pub running: Vec<Sequence<B>>,
    pub paused: Vec<Paused<B>>,
}

impl<B: Backend> Requests<B> {
    pub fn new(shared: Arc<Shared>, pool: Rc<RefCell<Pool<B>>>) -> Self {
        Self { shared, pool, running: Vec::new(), paused: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.running.len() + self.paused.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &Sequence<B>> {
        self.running.iter().chain(self.paused.iter().map(|paused| &paused.sequence))
    }

    /// Drops those whose callers have gone.
    pub fn drop_cancelled(&mut self) {
        self.running.retain_mut(Sequence::stays);
        self.paused.retain_mut(|paused| paused.sequence.stays());
    }

    /// Puts the oldest first.
    pub fn sort(&mut self) {
        // These keys are cached so that the sequences move once, and no copy of them is made.
        self.running.sort_by_cached_key(|sequence| sequence.kv.number());
        self.paused.sort_by_cached_key(|paused| paused.sequence.kv.number());
    }

    /// Its blocks go idle, so it computes again only those that others have needed the memory of.
    pub fn preempt_youngest(&mut self) {
        let Some(mut sequence) = self.running.pop() else { return };
        tracing::debug!("a request is preempted until there is memory for it");
        sequence.kv.close(&sequence.tokens);
        sequence.forget_search_rows();
        self.paused.push(Paused { sequence, batch_size: self.running.len() });
    }

    /// If blocks were found damaged, says for each sequence whether it went back, and how it ended.
    pub fn rewind_losses(&mut self) -> Option<Vec<Option<Option<Ending>>>> {
        let has_losses = self.pool.borrow_mut().take_losses();
        has_losses.then(|| self.running.iter_mut().map(Sequence::rewind_to_loss).collect())
    }

    /// Updates what Health reports.
    pub fn publish(&self) {
        let (pool, mut gauges) = (self.pool.borrow(), self.shared.gauges.lock());
        gauges.running = self.len();
        (gauges.kv_resident_bytes, gauges.kv_spilled_bytes) =
            (pool.resident_bytes(), pool.spilled_bytes());
    }
}
