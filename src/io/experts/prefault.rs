//! The buffers by which a large cache grows. No threads: only the decisions.
//!
//! The first touch of fresh memory can take several times as long as reading into it, as on a virtual
//! machine. So reads refill old buffers, while a thread that runs only on idle cores touches new ones.

use std::collections::VecDeque;

use super::Footprints;
use super::footprints::footprint;
use crate::ReadPlan;

/// A smaller cache takes fresh memory as it reads.
pub const SMALL_CACHE: u64 = 256 << 20;
/// The most buffers that are wanted, and that are ready.
const STOCK: usize = 16;
/// After so many reads with no new buffer, one takes fresh memory, so that a busy machine's cache grows too.
const PATIENCE: usize = 128;

pub fn needs_prefaulting(plan: &ReadPlan) -> bool {
    Footprints::of(plan).total > SMALL_CACHE
}

pub struct Prefaulted<Buffer> {
    /// The lengths of the latest reads.
    wanted: VecDeque<usize>,
    ready: Vec<(usize, Buffer)>,
    /// The memory of those, and of the one that is being touched.
    bytes: u64,
    reads_since_last: usize,
}

impl<Buffer> Default for Prefaulted<Buffer> {
    fn default() -> Self {
        Self { wanted: VecDeque::new(), ready: Vec::new(), bytes: 0, reads_since_last: 0 }
    }
}

impl<Buffer> Prefaulted<Buffer> {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// Whether a buffer is being touched.
    pub fn is_busy(&self) -> bool {
        self.bytes > self.ready.iter().map(|&(len, _)| footprint(len)).sum()
    }

    /// Notes a read for which the cache could have grown. False if it should wait no longer to do so.
    pub fn want(&mut self, len: usize) -> bool {
        self.wanted.truncate(STOCK - 1);
        self.wanted.push_front(len);
        self.reads_since_last = (self.reads_since_last + 1) % PATIENCE;
        self.reads_since_last > 0
    }

    /// The length of the next buffer to touch, if `free` bytes hold it.
    pub fn begin(&mut self, free: u64) -> Option<usize> {
        let fits = |&len: &usize| footprint(len) <= free && self.ready.len() < STOCK;
        let Some(len) = self.wanted.pop_front().filter(fits) else {
            self.wanted.clear();
            return None;
        };
        self.bytes += footprint(len);
        Some(len)
    }

    /// `buffer` is none if it could not be allocated.
    pub fn finish(&mut self, len: usize, buffer: Option<Buffer>) {
        match buffer {
            Some(buffer) => self.ready.push((len, buffer)),
            None => self.bytes -= footprint(len),
        }
        self.reads_since_last = 0;
    }

    /// The shortest buffer that has `len` bytes, and not many more. Zero takes any.
    pub fn take(&mut self, len: usize) -> Option<(usize, Buffer)> {
        let fits = |own: usize| len == 0 || (len..=len + len / 16).contains(&own);
        let fitting = (0..self.ready.len()).filter(|&index| fits(self.ready[index].0));
        let taken = self.ready.swap_remove(fitting.min_by_key(|&index| self.ready[index].0)?);
        self.bytes -= footprint(taken.0);
        Some(taken)
    }
}
