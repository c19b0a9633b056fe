//! How many bytes of reads a disk is given at once.
//!
//! Too few leave it waiting, and too many delay an urgent read that comes later. So now and then the
//! disk is timed at twice or half the depth, which moves to the least that gives its full rate.

use std::ops::RangeInclusive;
use std::time::Duration;

pub const FIRST_DEPTH: usize = 16_000_000;
const DEPTHS: RangeInclusive<usize> = FIRST_DEPTH / 2..=FIRST_DEPTH * 4;
/// A rate is measured over this much time spent reading.
const PERIOD: Duration = Duration::from_millis(100);
/// The periods between two trials double up to this many, while the trials lose.
const LONGEST_WAIT: u32 = 64;
/// What half the depth may lose, and what twice the depth must gain, as the logarithm of a ratio.
const LEAST_GAINS: [f64; 2] = [-0.02, 0.04];
/// The sum of the gains beyond those at which the depth moves, and the most that one trial adds.
/// A disk's rate varies by more from one period to the next than the depth changes it.
const PROOF: f64 = 0.4;
const LARGEST_GAIN: f64 = 0.15;

pub struct Depth {
    settled: usize,
    /// Of the period under way.
    bytes: usize,
    busy: Duration,
    /// The rate in the period before, if this one is a trial.
    baseline: Option<f64>,
    /// Whether the trial, or the next one, is of twice the depth.
    is_deeper: bool,
    evidence: f64,
    wait: u32,
    waited: u32,
}

impl Default for Depth {
    fn default() -> Self {
        Self {
            settled: FIRST_DEPTH,
            bytes: 0,
            busy: Duration::ZERO,
            baseline: None,
            is_deeper: true,
            evidence: 0.0,
            wait: 1,
            waited: 0,
        }
    }
}

impl Depth {
    pub fn bytes(&self) -> usize {
        if self.baseline.is_some() { self.on_trial() } else { self.settled }
    }

    fn on_trial(&self) -> usize {
        if self.is_deeper { self.settled * 2 } else { self.settled / 2 }
    }

    /// Takes in a read that has ended, and the time that it added to the disk's.
    pub fn record(&mut self, bytes: usize, busy: Duration) {
        (self.bytes, self.busy) = (self.bytes + bytes, self.busy + busy);
        if self.busy < PERIOD {
            return;
        }
        let rate = self.bytes as f64 / self.busy.as_secs_f64();
        (self.bytes, self.busy) = (0, Duration::ZERO);
        if let Some(baseline) = self.baseline.take() {
            return self.judge((rate / baseline).ln());
        }
        self.waited += 1;
        if self.waited >= self.wait {
            self.is_deeper ^= !DEPTHS.contains(&self.on_trial());
            (self.baseline, self.waited) = (Some(rate), 0);
        }
    }

    fn judge(&mut self, gain: f64) {
        self.evidence += (gain - LEAST_GAINS[usize::from(self.is_deeper)]).min(LARGEST_GAIN);
        if self.evidence >= PROOF {
            (self.settled, self.evidence, self.wait) = (self.on_trial(), 0.0, 1);
        } else if self.evidence <= 0.0 {
            (self.is_deeper, self.evidence) = (!self.is_deeper, 0.0);
            self.wait = LONGEST_WAIT.min(2 * self.wait);
        }
    }
}

#[test]
fn the_depth_settles_at_the_least_that_gives_the_full_rate() {
    for needed in [FIRST_DEPTH / 8, FIRST_DEPTH, 4 * FIRST_DEPTH, 64 * FIRST_DEPTH] {
        let (mut depth, mut recent) = (Depth::default(), Vec::new());
        for period in 0..2000 {
            let share = (depth.bytes() as f64 / needed as f64).min(1.0);
            recent.extend((period >= 1000).then_some(depth.bytes()));
            depth.record((2e8 * share.sqrt()) as usize, PERIOD);
        }
        let best = needed.clamp(*DEPTHS.start(), *DEPTHS.end());
        assert!(recent.iter().filter(|&&bytes| bytes == best).count() > 970, "{needed}");
    }
}
