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
    counted_until: Option<Instant>,
}

impl RateMeter {
    pub fn record(&mut self, reading: &Range<Instant>, bytes: usize) {
        let from = self.counted_until.map_or(reading.start, |until| until.max(reading.start));
        self.busy += reading.end.saturating_duration_since(from);
        self.counted_until = Some(from.max(reading.end));
        self.bytes += bytes as f64;
        if self.busy > RATE_WINDOW {
            self.busy /= 2;
            self.bytes /= 2.0;
        }
    }

    pub fn rate(&self) -> Option<f64> {
        (!self.busy.is_zero()).then(|| self.bytes / self.busy.as_secs_f64())
    }
}
