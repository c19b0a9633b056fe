//! What reading has cost: bytes, waits and the disk's rate.

use std::ops::Range;
use std::time::{Duration, Instant};

/// The read rate is averaged over about this much time spent reading.
const RATE_WINDOW: Duration = Duration::from_secs(4);

/// What it took to load some bands.
#[derive(Debug, Clone, Default)]
pub struct LoadStats {
    pub read_bytes: u64,
    /// The part of `read_bytes` that was routed experts, and the part of that which went unused.
    pub expert_bytes: u64,
    pub wasted_bytes: u64,
    /// The routed experts that were computed with, whether read or cached.
    pub used_expert_bytes: u64,
    /// The part of `read_bytes` that was rows of a [`Table`](super::Table).
    pub table_bytes: u64,
    /// Bytes that were in memory from an earlier pass.
    pub resident_bytes: u64,
    /// Time that compute waited.
    pub stall: Duration,
    /// From the start of the first read to the end of the last.
    pub reading: Option<Range<Instant>>,
}

impl LoadStats {
    /// Counts bytes that were read at that time, or else were in memory.
    pub(crate) fn count(&mut self, bytes: usize, read: Option<Range<Instant>>) {
        let sum = if read.is_some() { &mut self.read_bytes } else { &mut self.resident_bytes };
        *sum += bytes as u64;
        self.cover(read);
    }

    pub(crate) fn join(mut self, other: Self) -> Self {
        self.read_bytes += other.read_bytes;
        self.expert_bytes += other.expert_bytes;
        self.wasted_bytes += other.wasted_bytes;
        self.used_expert_bytes += other.used_expert_bytes;
        self.table_bytes += other.table_bytes;
        self.resident_bytes += other.resident_bytes;
        self.stall += other.stall;
        self.cover(other.reading);
        self
    }

    fn cover(&mut self, read: Option<Range<Instant>>) {
        let reads = self.reading.take().into_iter().chain(read);
        self.reading = reads.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    }
}

/// Bytes over the time in which at least one read was under way.
#[derive(Default)]
pub struct RateMeter {
    bytes: f64,
    busy: Duration,
    /// The end of the last read, or the start of the first that is under way if that is later.
    pub counted_until: Option<Instant>,
    /// All such time so far.
    pub total: Duration,
}

impl RateMeter {
    /// Passes over the time until now, in which the disk was idle or a read failed.
    pub fn skip_to(&mut self, now: Instant) {
        self.counted_until = Some(now);
    }

    /// A read ends. Returns the time that it added.
    pub fn record(&mut self, now: Instant, bytes: usize) -> Duration {
        let added = now.saturating_duration_since(self.counted_until.replace(now).unwrap_or(now));
        (self.busy, self.total) = (self.busy + added, self.total + added);
        self.bytes += bytes as f64;
        if self.busy > RATE_WINDOW {
            self.busy /= 2;
            self.bytes /= 2.0;
        }
        added
    }

    pub fn rate(&self) -> Option<f64> {
        (!self.busy.is_zero()).then(|| self.bytes / self.busy.as_secs_f64())
    }
}

#[test]
fn a_read_that_overtakes_another_hides_none_of_its_time() {
    let (mut meter, start) = (RateMeter::default(), Instant::now());
    let at = |ms| start + Duration::from_millis(ms);
    meter.skip_to(at(0));
    [600, 1000].into_iter().for_each(|end| _ = meter.record(at(end), 500));
    meter.skip_to(at(5000));
    meter.record(at(6000), 1000);
    assert_eq!((meter.total, meter.rate()), (Duration::from_secs(2), Some(1000.0)));
}
