//! Shares the work on a tile of logits among threads.

use std::sync::Arc;

use parking_lot::Mutex;
use queuellm_base::memory::{Ledger, Reservation};

use crate::profile::SAMPLING_BYTES;

/// Fewer logits than this take about as long as starting a thread for them.
const LOGITS_EACH: usize = 1 << 20;
const STACK_BYTES: usize = 2 << 20;

/// The worker's thread, and for one pass as many more as its rows are worth and the budget has room for.
pub struct SamplingThreads<'a> {
    /// The worker's row to work on.
    scratch: &'a mut [f32],
    others: usize,
    _memory: Option<Reservation>,
}

impl<'a> SamplingThreads<'a> {
    /// For tiles of so many rows, each as long as `scratch`.
    pub fn new(scratch: &'a mut [f32], rows: usize, most: usize, ledger: &Arc<Ledger>) -> Self {
        let others = (rows * scratch.len() / LOGITS_EACH).clamp(1, most) - 1;
        let bytes = others as u64 * (SAMPLING_BYTES * scratch.len() as u64 + STACK_BYTES as u64);
        let memory = (others > 0).then(|| ledger.reserve(bytes).ok()).flatten();
        Self { scratch, others: if memory.is_some() { others } else { 0 }, _memory: memory }
    }

    /// The results, in the order of the tasks. `work` gets a row of its own to overwrite.
    pub fn map<Task: Send, Out: Send>(
        &mut self,
        tasks: Vec<Task>,
        work: impl Fn(Task, &mut [f32]) -> Out + Sync,
    ) -> Vec<Out> {
        let vocab = self.scratch.len();
        let others = (tasks.len() * vocab / LOGITS_EACH).saturating_sub(1).min(self.others);
        let mut results = Vec::from_iter(tasks.iter().map(|_| None));
        let queue = Mutex::new(tasks.into_iter().zip(&mut results));
        let drain = |scratch: &mut [f32]| {
            for (task, result) in std::iter::from_fn(|| queue.lock().next()) {
                *result = Some(work(task, scratch));
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..others {
                let thread = std::thread::Builder::new().name("sampling".into());
                // One that cannot start leaves its share to the rest.
                let _ = (thread.stack_size(STACK_BYTES))
                    .spawn_scoped(scope, || drain(&mut vec![0.0; vocab]));
            }
            drain(self.scratch);
        });
        drop(queue);
        results.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn threads_come_out_of_the_budget_and_keep_the_order() {
        let (scratch, ledger) = (&mut vec![0.0; LOGITS_EACH], Ledger::new(1 << 30));
        let (mut threads, all) = (SamplingThreads::new(scratch, 9, 3, &ledger), Barrier::new(3));
        assert!(ledger.available() < (1 << 30) - 2 * SAMPLING_BYTES * LOGITS_EACH as u64);
        let doubled = threads.map(Vec::from_iter(0..9), |task, _| (all.wait(), 2 * task).1);
        assert_eq!(doubled, Vec::from_iter((0..18).step_by(2)));
        drop(threads);
        assert_eq!(SamplingThreads::new(scratch, 9, 3, &Ledger::new(1 << 20)).others, 0);
    }
}
