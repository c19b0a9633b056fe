//! Where streamed bytes land on the device: a ring, so that the bus runs ahead of the kernels.
//!
//! The host waits only when the ring is full, for the oldest of the work that reads it. So a copy is
//! never queued before its place is free, and a host buffer is held for no longer than the bus needs.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::BAND_BYTES;
use super::device::{Device, Scratch};
use super::driver::{Address, Event};
use queuellm_base::error::Result;

/// The ring holds this many of the largest arrivals: one in use, one on the bus, one queued, and the
/// gap where it wraps.
const DEPTH: usize = 4;
/// How far the ring grows for the sake of depth: that many bands, with their padding.
pub const RING_BYTES: usize = DEPTH * BAND_BYTES + (2 << 20);
const MOST_IN_FLIGHT: usize = 64;

/// Queued work, and the part of the ring that it reads.
struct Use {
    bytes: Range<usize>,
    began: Event,
    ended: Event,
}

pub struct DeviceRing {
    device: Arc<Device>,
    ring: Scratch,
    next: usize,
    in_flight: VecDeque<Use>,
    idle: Vec<Use>,
    busy: Duration,
}

impl DeviceRing {
    pub fn new(device: &Arc<Device>) -> Self {
        Self {
            device: Arc::clone(device),
            ring: Scratch::default(),
            next: 0,
            in_flight: VecDeque::new(),
            idle: Vec::new(),
            busy: Duration::ZERO,
        }
    }

    /// Finds `len` free bytes. `send` queues copies to them, and then `work` queues what reads them.
    pub fn receive<T>(
        &mut self,
        len: usize,
        send: impl FnOnce(Address) -> Result<T>,
        work: impl FnOnce(T) -> Result<()>,
    ) -> Result<()> {
        // A pass that streams nothing never waits for the disk, so it needs no timing.
        if len == 0 && self.in_flight.is_empty() {
            return work(send(0)?);
        }
        let wanted = (DEPTH * len).min(RING_BYTES).max(len);
        if wanted > self.ring.len() {
            self.drain()?;
        }
        let ring = self.ring.at_least(&self.device, wanted)?;
        let start = if self.next + len <= self.ring.len() { self.next } else { 0 };
        let bytes = start..start + len;
        let overlaps = |other: &Use| other.bytes.start.max(start) < other.bytes.end.min(bytes.end);
        while self.in_flight.len() == MOST_IN_FLIGHT || self.in_flight.iter().any(overlaps) {
            self.retire_oldest()?;
        }
        self.next = bytes.end;

        let (device, context) = (&self.device, &self.device.context);
        let own = match self.idle.pop() {
            Some(idle) => Use { bytes, ..idle },
            None => Use { bytes, began: Event::timed(context)?, ended: Event::timed(context)? },
        };
        let sent = send(ring + start as u64)?;
        device.compute()?.record(&own.began)?;
        work(sent)?;
        device.compute()?.record(&own.ended)?;
        self.in_flight.push_back(own);
        Ok(())
    }

    /// Waits for all the work that reads the ring.
    fn drain(&mut self) -> Result<()> {
        while !self.in_flight.is_empty() {
            self.retire_oldest()?;
        }
        Ok(())
    }

    /// Waits for that work, and says how long it has kept the device busy since the last call.
    pub fn take_busy(&mut self) -> Result<Duration> {
        self.drain().map(|()| std::mem::take(&mut self.busy))
    }

    fn retire_oldest(&mut self) -> Result<()> {
        let Some(oldest) = self.in_flight.pop_front() else { return Ok(()) };
        oldest.ended.wait()?;
        self.busy += oldest.ended.since(&oldest.began)?;
        self.idle.push(oldest);
        Ok(())
    }
}
