//! How many requests a batch keeps in the engine's queue.
//!
//! The first pass should find as many as it can use. After that a longer queue than the engine takes
//! from in a pass or two would only keep memory from the weights.

use std::collections::VecDeque;

use queuellm_base::memory::MIB;
use queuellm_engine::Limits;

/// The share of the free memory that waiting lines may hold. With more, the first of them might never fit.
const MEMORY_SHARE: u64 = 16;
/// They may also hold this share of what is free beyond so much, so that they can fill the widest pass.
const AMPLE_SHARE: u64 = 8;
const AMPLE_BYTES: u64 = 512 * MIB;
/// Enough for a narrow batch to widen quickly, and for lines that share a prefix to meet.
const LEAST_REQUESTS: usize = 1024;

pub struct Backlog {
    limits: Limits,
    most_bytes: u64,
    /// What each request that may still be in the queue holds, oldest first, and the sum of that.
    waiting: VecDeque<u64>,
    bytes: u64,
    /// The most requests that have run at once. Unset until the engine has taken one.
    widest: Option<usize>,
}

impl Backlog {
    pub fn new(limits: Limits, free_bytes: u64) -> Self {
        let most_bytes =
            free_bytes / MEMORY_SHARE + free_bytes.saturating_sub(AMPLE_BYTES) / AMPLE_SHARE;
        Self { limits, most_bytes, waiting: VecDeque::new(), bytes: 0, widest: None }
    }

    pub fn add(&mut self, bytes: u64) {
        self.waiting.push_back(bytes);
        self.bytes += bytes;
    }

    /// Of the requests that have been submitted and not seen to end, `queued` still wait.
    pub fn wants_more(&mut self, under_way: usize, queued: usize) -> bool {
        self.bytes -= self.waiting.drain(..self.waiting.len().saturating_sub(queued)).sum::<u64>();
        self.widest = self.widest.max(under_way.checked_sub(queued).filter(|&count| count > 0));
        let Limits { queue_depth, max_batch, .. } = self.limits;
        // A whole pass may finish at once, and the next be admitted before the runner wakes.
        let wanted = self.widest.map_or(max_batch, |widest| 2 * widest).max(LEAST_REQUESTS);
        queued == 0
            || queued < wanted.min(2 * max_batch).min(queue_depth) && self.bytes < self.most_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn depth(backlog: &mut Backlog, running: usize) -> usize {
        let mut queued = 0;
        while backlog.wants_more(running + queued, queued) {
            backlog.add(100);
            queued += 1;
        }
        queued
    }

    #[test]
    fn the_queue_starts_as_long_as_a_pass_may_be_and_then_follows_the_engine() {
        let limits = Limits { max_batch: 20_000, ..Limits::default() };
        let mut backlog = Backlog::new(limits, u64::MAX);
        let depths = [0, 8, 3000, 10].map(|running| depth(&mut backlog, running));
        assert_eq!(depths, [20_000, LEAST_REQUESTS, 6000, 6000]);
        for (limits, free_bytes, expected) in [
            (limits, MEMORY_SHARE * 100 * 70, 70),
            (limits, 0, 1),
            (Limits { queue_depth: 5, ..limits }, u64::MAX, 5),
            (Limits { max_batch: 3, ..limits }, u64::MAX, 6),
        ] {
            assert_eq!(depth(&mut Backlog::new(limits, free_bytes), 0), expected);
        }
    }
}
