//! Chooses the next read, and takes in those that end.
//!
//! A read cannot be taken back, so the streamer commits to only as many as keep each disk busy. Next is an
//! expert that a router has chosen, or else a dense band, or else an expert that is only predicted.

use std::ops::{DerefMut, Range};
use std::sync::Arc;
use std::time::Instant;

use super::{State, Streamer};
use crate::checksums::Checksums;
use crate::copies::Route;
use crate::memory_split::Shares;
use crate::queue::{Priority, ReadRequest};
use crate::weight_cache::{BandRead, Slot};
use queuellm_base::disk::DiskId;
use queuellm_base::error::Result;
use queuellm_base::machine;

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> Streamer<Buffer> {
    /// Call this after anything that may make another read possible.
    pub(super) fn submit_reads(&self, state: &mut State<Buffer>) {
        while let Some((read, priority)) = self.next_read(state) {
            let (band, bytes) = (read.band, self.plan.bands[read.band].bytes());
            let Route { copy, disk } = self.route(band);
            state.reads += 1;
            state.loads.entry(disk).or_default().add(bytes);
            let reader = self.this.upgrade().expect("a streamer lives in an Arc");
            let receiver = Arc::clone(&reader);
            self.files.queues().submit(
                ReadRequest { disk, priority, bytes },
                move || reader.read(read, copy),
                move |outcome, time| receiver.finish_read((band, disk), outcome, time),
            );
        }
        if state.experts.wants_prefaulting() {
            self.prefault_wanted.notify_one();
        }
    }

    #[cfg(test)]
    pub fn reads_under_way(&self) -> usize {
        self.state.lock().reads
    }

    fn route(&self, band: usize) -> Route {
        let extents = self.plan.bands[band];
        self.files.route(extents.file(), extents.bytes())
    }

    fn next_read(&self, state: &mut State<Buffer>) -> Option<(BandRead<Buffer>, Priority)> {
        if state.reads >= self.most_reads || state.is_closed() {
            return None;
        }
        let Shares { dense, experts: spare } = self.shares(state);
        let State { experts, weight_cache, loads, .. } = state;
        let is_under = |band: usize, share: f32| {
            let Route { disk, .. } = self.route(band);
            loads.get(&disk).is_none_or(|it| it.is_under(self.files.queues().depth(disk), share))
        };
        let can_take = |band| is_under(band, 1.0);
        if let Some(read) = experts.next_requested(spare, can_take) {
            return Some((read, Priority::Needed));
        }
        if let Some(read) = weight_cache.next_read(dense, can_take) {
            let is_next = read.band == weight_cache.cursor;
            return Some((read, if is_next { Priority::Needed } else { Priority::ReadAhead }));
        }
        // A wrong guess delays the reads behind it, so a doubtful one waits until the disk is nearly idle.
        let guess = experts.next_predicted(spare, |band, chance| is_under(band, chance.powi(4)));
        Some((guess.or_else(|| experts.next_to_warm_up(spare, can_take))?, Priority::Predicted))
    }

    /// Returns the buffer, and the copy that filled it.
    fn read(&self, read: BandRead<Buffer>, copy: usize) -> Result<(Buffer, usize)> {
        let mut buffer = read.buffer.map_or_else(|| (self.allocator)(read.buffer_len), Ok)?;
        let copy =
            self.files.read_band_from(copy, self.plan.bands[read.band], &mut buffer, false)?;
        Ok((buffer, copy))
    }

    fn finish_read(
        &self,
        (band, disk): (usize, DiskId),
        outcome: Result<(Buffer, usize)>,
        time: Range<Instant>,
    ) {
        let (mut state, extents) = (self.state.lock(), self.plan.bands[band]);
        state.loads.entry(disk).or_default().remove(extents.bytes());
        // The disk gets its next read before this one is checked.
        if self.checksums.is_some() {
            self.submit_reads(&mut state);
        }
        drop(state);
        let outcome = outcome.and_then(|(mut buffer, copy)| {
            let check = |it: &Checksums| it.check(&self.files, (band, extents), copy, &mut buffer);
            self.checksums.iter().try_for_each(check).map(|()| buffer)
        });

        let mut state = self.state.lock();
        state.reads -= 1;
        if band >= self.plan.first_expert_band() {
            state.experts.finish(band, outcome, time);
        } else {
            state.weight_cache.slots[band] = match outcome {
                Ok(buffer) => Slot::Ready { buffer: Arc::new(buffer), unused_read: Some(time) },
                Err(error) => Slot::Failed(error),
            };
        }
        self.submit_reads(&mut state);
        self.progress.notify_all();
    }

    /// Touches the buffers by which the cache of experts grows, until the streamer is closed.
    pub(super) fn prefault(&self) {
        machine::run_only_when_idle();
        let mut state = self.state.lock();
        while !state.is_closed() {
            let spare = self.shares(&state).experts;
            let Some(len) = state.experts.next_to_prefault(spare) else {
                self.prefault_wanted.wait(&mut state);
                continue;
            };
            drop(state);
            let mut buffer = (self.allocator)(len).ok();
            let pages = buffer.iter_mut().flat_map(|buffer| buffer.iter_mut().step_by(4096));
            pages.for_each(|byte| *byte = 1);
            self.state.lock().experts.add_prefaulted(len, buffer);
            // With the lock let go: whoever wakes takes this thread's core, perhaps for long.
            self.progress.notify_all();
            state = self.state.lock();
        }
    }
}
