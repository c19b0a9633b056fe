//! The cap on the read rate.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Spaces reads as a disk of the given speed would. Idle time earns no burst.
pub struct Throttle {
    bytes_per_second: f64,
    busy_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        Self {
            bytes_per_second: bytes_per_second.max(1) as f64,
            busy_until: Mutex::new(Instant::now()),
        }
    }

    /// Books a read that starts `now`, and returns when it may end. An urgent read ends ahead of
    /// those already booked, and delays later ones instead.
    pub fn book(&self, now: Instant, bytes: usize, urgent: bool) -> Instant {
        let duration = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        let mut busy_until = self.busy_until.lock();
        *busy_until = now.max(*busy_until) + duration;
        if urgent { now + duration } else { *busy_until }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_queue_up_and_urgent_ones_go_first() {
        let throttle = Throttle::new(1000);
        let now = Instant::now() + Duration::from_secs(60);
        let ends = [(2000, false), (1000, true), (1000, false)]
            .map(|(bytes, urgent)| (throttle.book(now, bytes, urgent) - now).as_secs());
        assert_eq!(ends, [2, 1, 4]);
    }
}
