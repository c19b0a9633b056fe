//! How fast the engine has been going, and what holds it back.

use std::time::Duration;

/// A pass counts for less by a factor of e with every so many seconds of later passes.
const MEMORY_SECONDS: f64 = 30.0;
/// A pass in which compute works for less of the time than this is limited by the disk.
const BUSY_SHARE: f64 = 0.8;

pub fn is_disk_bound(compute_share: f64) -> bool {
    compute_share < BUSY_SHARE
}

/// Why the last admission left requests waiting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QueueCause {
    MaxBatch,
    /// A wider pass would not raise throughput.
    Width,
    /// The prompts that were admitted already fill the next pass.
    Prompts,
    Memory,
}

/// Sums over recent passes. Idle time is left out, so the rates are those of an engine at work.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Activity {
    /// Since the start: prompt tokens that were computed, and output tokens.
    pub tokens: [u64; 2],
    tokens_before_pass: [u64; 2],
    recent_tokens: [f64; 2],
    passes: f64,
    seconds: f64,
    compute_seconds: f64,
}

impl Activity {
    /// The pass's tokens have been added to `tokens`.
    pub(crate) fn end_pass(&mut self, took: Duration, compute_share: f64) {
        let seconds = took.as_secs_f64();
        let fade = |sum: f64, more: f64| sum * (-seconds / MEMORY_SECONDS).exp() + more;
        let new = |kind: usize| (self.tokens[kind] - self.tokens_before_pass[kind]) as f64;
        *self = Self {
            tokens: self.tokens,
            tokens_before_pass: self.tokens,
            recent_tokens: [0, 1].map(|kind| fade(self.recent_tokens[kind], new(kind))),
            passes: fade(self.passes, 1.0),
            seconds: fade(self.seconds, seconds),
            compute_seconds: fade(self.compute_seconds, seconds * compute_share),
        };
    }

    /// Of prompts, and of output.
    pub fn tokens_per_second(&self) -> [f64; 2] {
        self.recent_tokens.map(|tokens| self.per_second(tokens).unwrap_or(0.0))
    }

    pub fn seconds_per_pass(&self) -> f64 {
        self.per_second(self.passes).map_or(0.0, f64::recip)
    }

    /// The share of the time for which compute was not held back by the disk.
    pub fn compute_share(&self) -> Option<f64> {
        self.per_second(self.compute_seconds)
    }

    fn per_second(&self, sum: f64) -> Option<f64> {
        (self.seconds > 0.0).then(|| sum / self.seconds)
    }
}

#[test]
fn rates_follow_the_recent_passes() {
    let mut activity = Activity::default();
    assert_eq!((activity.tokens_per_second(), activity.compute_share()), ([0.0; 2], None));
    let mut run = |passes: usize, seconds: u64, [prompt, output]: [u64; 2], share: f64| {
        for _ in 0..passes {
            activity.tokens = [activity.tokens[0] + prompt, activity.tokens[1] + output];
            activity.end_pass(Duration::from_secs(seconds), share);
        }
        let [prompt, output] = activity.tokens_per_second();
        [prompt, output, activity.seconds_per_pass(), activity.compute_share().unwrap()]
            .map(|figure| (100.0 * figure).round() / 100.0)
    };
    assert_eq!(run(3, 2, [100, 0], 1.0), [50.0, 0.0, 2.0, 1.0]);
    assert_eq!(run(100, 4, [0, 8], 0.25), [0.0, 2.0, 4.0, 0.25]);
    assert_eq!(activity.tokens, [300, 800]);
}
