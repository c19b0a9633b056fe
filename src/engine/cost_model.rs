//! How long a pass will take, learnt from the passes so far.

use queuellm_io::ExpertTraffic;

/// Rows that a pass costs even when it is empty, assumed where nothing was measured nearby.
const OVERHEAD_ROWS: f64 = 3.0;
/// A point that has not been measured for this many passes is forgotten, so that one slow pass does
/// not rule out its size for ever.
const POINT_LIFETIME: u64 = 48;
/// Reading and compute overlap well but not perfectly: when equal, they take 2^(1/8) times either.
const OVERLAP: i32 = 8;

#[derive(Debug, Clone, Copy)]
struct Point {
    rows: f64,
    seconds: f64,
    measured: u64,
}

/// Seconds of compute against rows: straight lines between measured points.
#[derive(Debug, Clone)]
pub struct Curve {
    /// Ascending by rows, and never empty.
    points: Vec<Point>,
    passes: u64,
}

impl Curve {
    /// Starts from a guess at one row's time, which the first measurement replaces.
    pub fn guess(seconds: f64) -> Self {
        Self { points: vec![Point { rows: 1.0, seconds, measured: 0 }], passes: 0 }
    }

    /// Joins pairs of rows and seconds, which ascend by rows.
    pub fn through(points: impl IntoIterator<Item = (usize, f64)>) -> Self {
        let point = |(rows, seconds)| Point { rows: rows as f64, seconds, measured: 1 };
        Self { points: points.into_iter().map(point).collect(), passes: 1 }
    }

    pub fn record(&mut self, rows: usize, seconds: f64) {
        let (rows, mut seconds) = (rows as f64, seconds);
        self.passes += 1;
        let is_near = |point: &Point| (0.8..1.25).contains(&(point.rows / rows));
        if self.passes > 1 && self.points.iter().any(is_near) {
            // Interference only ever slows a pass, so a fast one is believed sooner.
            let expected = self.at(rows);
            seconds = expected + (seconds - expected) * if seconds < expected { 0.6 } else { 0.25 };
        }
        // The widest point is kept whatever its age: it alone knows the cost of an extra row.
        let widest = self.points[self.points.len() - 1].rows;
        let now = self.passes;
        self.points.retain(|point| {
            let is_current = now - point.measured < POINT_LIFETIME || point.rows == widest;
            // More rows never take less time, nor more than their share. The newer figure wins.
            let (time, size) = (point.seconds / seconds, point.rows / rows);
            let agrees =
                if size > 1.0 { (1.0..=size * 1.1).contains(&time) } else { time >= size * 0.9 };
            point.measured > 0 && is_current && agrees && !is_near(point)
        });
        for point in self.points.iter_mut().filter(|point| point.rows < rows) {
            point.seconds = point.seconds.min(seconds);
        }
        let at = self.points.partition_point(|point| point.rows < rows);
        self.points.insert(at, Point { rows, seconds, measured: now });
    }

    pub fn seconds(&self, rows: usize) -> f64 {
        self.at(rows as f64)
    }

    pub fn at(&self, rows: f64) -> f64 {
        let above = self.points.partition_point(|point| point.rows < rows);
        let scaled =
            |point: &Point| point.seconds * (rows + OVERHEAD_ROWS) / (point.rows + OVERHEAD_ROWS);
        match (above.checked_sub(1).map(|below| &self.points[below]), self.points.get(above)) {
            (Some(low), Some(high)) => {
                let along = (rows - low.rows) / (high.rows - low.rows);
                low.seconds + (high.seconds - low.seconds) * along
            }
            (Some(nearest), None) | (None, Some(nearest)) => scaled(nearest),
            (None, None) => 0.0,
        }
    }
}

/// What one pass took.
pub struct Timing {
    pub rows: usize,
    pub seconds: f64,
    pub stall_seconds: f64,
    /// The share of the backend's speed that it used.
    pub thread_share: f64,
    /// Bytes that the disk delivered meanwhile, and their rate while it was busy.
    pub bytes: u64,
    pub busy_rate: f64,
    /// The part of those bytes that was routed experts.
    pub expert_bytes: u64,
}

pub struct CostModel {
    pub compute: Curve,
    /// What rows add to a pass's bytes. The methods' `bytes` are what it reads in any case.
    pub experts: ExpertTraffic,
    /// Bytes a second when the disk is the limit.
    read_rate: Option<f64>,
    rate_cap: f64,
}

impl CostModel {
    pub fn new(weight_bytes: u64, rate_cap: Option<u64>) -> Self {
        let rate_cap = rate_cap.map_or(f64::INFINITY, |rate| rate as f64);
        let compute = Curve::guess(memory_scan_seconds(weight_bytes));
        Self { compute, experts: ExpertTraffic::default(), read_rate: None, rate_cap }
    }

    /// For a disk that was measured beforehand.
    pub fn reading_at(read_rate: f64, experts: ExpertTraffic) -> Self {
        Self { read_rate: Some(read_rate), experts, ..Self::new(0, None) }
    }

    pub fn record(&mut self, timing: &Timing) {
        let compute = timing.seconds - timing.stall_seconds;
        self.compute.record(timing.rows, compute * timing.thread_share);
        if timing.bytes == 0 {
            return;
        }
        let exposed = self.exposed(compute, timing.bytes.saturating_sub(timing.expert_bytes));
        let (compute, seconds) = (compute - exposed, timing.seconds - exposed);
        // The read time that, overlapped with this much compute, gives the time that was taken.
        // A disk that is kept waiting looks slower than it is, so its busy rate is only a start.
        let share = (1.0 - (compute / seconds).powi(OVERLAP)).max(0.0);
        let reading = seconds * share.powf(1.0 / f64::from(OVERLAP)).max(0.7);
        let implied = timing.bytes as f64 / reading;
        let known = self.read_rate.unwrap_or(timing.busy_rate);
        let was_the_limit = timing.stall_seconds > 0.04 * timing.seconds;
        let rate = if was_the_limit { (known + implied) / 2.0 } else { known.max(implied) };
        self.read_rate = Some(rate);
    }

    pub fn read_seconds(&self, bytes: u64) -> f64 {
        const TYPICAL_SSD: f64 = 2e9;
        bytes as f64 / self.read_rate.unwrap_or(TYPICAL_SSD).min(self.rate_cap)
    }

    /// The share of the backend's speed that keeps such a pass well ahead of its reads. On a small or
    /// virtual machine, threads that have little to do slow the disk.
    pub fn thread_share(&self, rows: usize, bytes: u64) -> f64 {
        const MARGIN: f64 = 2.0;
        let compute = MARGIN * self.compute.seconds(rows);
        if self.read_rate.is_none() || bytes == 0 || self.exposed(compute, bytes) > 0.0 {
            return 1.0;
        }
        (compute / self.read_seconds(bytes + self.experts.bytes(rows))).min(1.0)
    }

    /// The compute that no read hides. Experts cannot be read until their router has run, so the
    /// work that leads up to it overlaps only with the other reads.
    fn exposed(&self, compute: f64, bytes: u64) -> f64 {
        if self.experts.absent_bytes == 0.0 {
            return 0.0;
        }
        ((1.0 - self.experts.routed_share) * compute - self.read_seconds(bytes)).max(0.0)
    }

    /// What each pass would save if one more byte of memory went to weights.
    pub fn byte_seconds(&self, rows: usize, dense_is_resident: bool) -> f64 {
        let ExpertTraffic { absent_bytes, .. } = self.experts;
        let read_share = if dense_is_resident {
            self.experts.bytes(rows) as f64 / absent_bytes.max(1.0)
        } else {
            1.0
        };
        read_share * self.read_seconds(1)
    }

    /// The time of a pass with this many rows that reads this many bytes, and their experts.
    pub fn seconds(&self, rows: usize, bytes: u64) -> f64 {
        self.seconds_with(rows, bytes, self.experts.bytes(rows))
    }

    /// As [`CostModel::seconds`], if every expert is read. A few rows of a prompt already need most of
    /// them, so a prompt that was cut small to spare those reads would repeat them many times.
    pub fn prompt_seconds(&self, rows: usize, bytes: u64) -> f64 {
        self.seconds_with(rows, bytes, self.experts.absent_bytes as u64)
    }

    fn seconds_with(&self, rows: usize, bytes: u64, expert_bytes: u64) -> f64 {
        self.overlap(self.compute.seconds(rows), bytes, expert_bytes)
    }

    /// The time of a pass with so many seconds of compute beside its reads.
    pub fn overlap(&self, compute: f64, bytes: u64, expert_bytes: u64) -> f64 {
        let exposed = self.exposed(compute, bytes);
        let parts = [compute - exposed, self.read_seconds(bytes + expert_bytes)];
        let powers = parts.map(|seconds| seconds.powi(OVERLAP));
        exposed + powers.iter().sum::<f64>().powf(1.0 / f64::from(OVERLAP))
    }
}

/// A first guess at one row's compute, which is bound by memory bandwidth.
pub fn memory_scan_seconds(bytes: u64) -> f64 {
    bytes as f64 / 30e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_interpolates_and_recovers_from_a_slow_pass() {
        let mut curve = Curve::guess(99.0);
        curve.record(101, 11.0);
        curve.record(1, 1.0);
        assert!((curve.seconds(51) - 6.0).abs() < 1e-9);
        curve.record(8, 7.0);
        assert!(curve.seconds(8) > 6.0);
        (0..POINT_LIFETIME).for_each(|_| curve.record(1, 1.0));
        assert!((curve.seconds(8) - 1.7).abs() < 1e-9);
    }

    #[test]
    fn rows_are_free_until_compute_takes_as_long_as_the_read() {
        let mut cost_model = CostModel::new(0, None);
        let (bytes, busy_rate) = (1_000_000_000, 1e8);
        cost_model.record(&Timing {
            rows: 97,
            seconds: 10.0,
            stall_seconds: 9.0,
            thread_share: 1.0,
            bytes,
            busy_rate,
            expert_bytes: 0,
        });
        assert!((cost_model.thread_share(97, bytes) - 0.2).abs() < 1e-3);
        assert_eq!([cost_model.thread_share(997, bytes), cost_model.thread_share(1, 0)], [1.0; 2]);
        let seconds = [1, 500, 997, 2997].map(|rows| cost_model.seconds(rows, bytes));
        for (seconds, expected) in seconds.into_iter().zip([10.0, 10.0, 10.9, 30.0]) {
            assert!((seconds - expected).abs() < 0.05, "{seconds} for {expected}");
        }
    }

    #[test]
    fn a_row_pays_for_the_experts_that_it_brings() {
        let mut cost_model = CostModel::new(0, None);
        cost_model.experts =
            ExpertTraffic { absent_bytes: 16e8, row_bytes: 1e8, routed_share: 0.6 };
        // A second of reading, and a tenth of compute of which the dense part is not hidden.
        let (bytes, busy_rate, thread_share) = (100_000_000, 1e8, 1.0);
        let (seconds, stall_seconds) = (1.04, 0.94);
        let expert_bytes = bytes;
        cost_model.record(&Timing {
            rows: 1,
            seconds,
            stall_seconds,
            thread_share,
            bytes,
            busy_rate,
            expert_bytes,
        });
        let seconds = [1, 2, 97].map(|rows| cost_model.seconds(rows, 0));
        for (seconds, expected) in seconds.into_iter().zip([1.04, 1.99, 16.97]) {
            assert!((seconds - expected).abs() < 0.01, "{seconds} for {expected}");
        }
        assert!(cost_model.prompt_seconds(97, 0) < 1.1 * cost_model.prompt_seconds(1, 0));
        assert_eq!(cost_model.thread_share(1, 1000), 1.0, "compute holds up the disk");
        assert!(cost_model.thread_share(1, bytes) < 0.11);
        let ratio = cost_model.byte_seconds(1, true) / cost_model.byte_seconds(1, false);
        assert!((ratio - 1.0 / 16.0).abs() < 1e-6);
    }
}
