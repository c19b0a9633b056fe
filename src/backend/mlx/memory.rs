//! Pages that the host and the GPU share. They are ours, so they go back to the system when dropped.
#![allow(unsafe_code, reason = "the GPU reads and writes these pages too")]

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::queue::Progress;
use queuellm_base::error::Result;
use queuellm_base::memory::{Region, system};

/// Metal runs its completion handlers, which let go of a launch's buffers, just after the launch is
/// seen to be done. After a failure they may never run.
const RELEASE_WAIT: Duration = Duration::from_millis(100);

/// The pages themselves, which a launch and MLX's array keep alive.
pub struct Mapping {
    pub id: u64,
    pub start: NonNull<u8>,
    /// Whole pages, as Metal requires.
    pub len: usize,
    /// The number of the last launch that uses them, or zero.
    pub last_use: AtomicU64,
    _region: Region,
}

// SAFETY: `start` points into the region, which is `Send`.
unsafe impl Send for Mapping {}
// SAFETY: the host reaches the bytes only through the one `Memory`, under its borrows.
unsafe impl Sync for Mapping {}

/// Zeroed bytes. Any thread may make or drop one.
pub struct Memory {
    mapping: Arc<Mapping>,
    len: usize,
    progress: Arc<Progress>,
}

impl Memory {
    pub fn new(len: usize, progress: &Arc<Progress>) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let mut region = Region::new(len.max(1).next_multiple_of(system::page_bytes()))?;
        let mapping = Mapping {
            id: MADE.fetch_add(1, Relaxed),
            len: region.len(),
            start: NonNull::from(&mut *region).cast(),
            last_use: AtomicU64::new(0),
            _region: region,
        };
        Ok(Self { mapping: Arc::new(mapping), len, progress: Arc::clone(progress) })
    }

    pub fn all(&self) -> View<'_> {
        View { mapping: &self.mapping, start: 0, len: self.len, stride: 0, count: 1 }
    }

    /// The bytes, once the GPU has finished with them.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.progress.wait_for(self.mapping.last_use.load(Relaxed));
        // SAFETY: they are mapped and initialised, and no launch can be given them during this borrow.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.start.as_ptr(), self.len) }
    }

    pub fn floats(&mut self) -> &mut [f32] {
        // SAFETY: any bits are a float. The bytes begin on a page, so none is left out at the front.
        unsafe { self.bytes().align_to_mut() }.1
    }
}

impl Drop for Memory {
    /// The ledger takes the memory for free as soon as this returns.
    fn drop(&mut self) {
        self.progress.wait_for(self.mapping.last_use.load(Relaxed));
        self.progress.arrays.lock().remove(&self.mapping.id);
        let began = Instant::now();
        while Arc::strong_count(&self.mapping) > 1 && began.elapsed() < RELEASE_WAIT {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// The memory that the streamer reads into. The GPU only reads it.
pub struct Buffer(pub(super) Memory);

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and no launch writes to a buffer.
        unsafe { std::slice::from_raw_parts(self.0.mapping.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes()
    }
}

/// What a launch is given of some memory: `count` runs of `len` bytes, which begin `stride` apart.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub mapping: &'a Arc<Mapping>,
    pub start: usize,
    pub len: usize,
    pub stride: usize,
    pub count: usize,
}

impl View<'_> {
    /// Some bytes of each run.
    pub fn part(self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len, "{bytes:?} of {}", self.len);
        Self { start: self.start + bytes.start, len: bytes.len(), ..self }
    }

    /// The same, counted in floats.
    pub fn floats(self, floats: Range<usize>) -> Self {
        self.part(4 * floats.start..4 * floats.end)
    }

    /// Some bytes of a single run, and as many again at each stride.
    pub fn repeated(self, first: Range<usize>, stride: usize, count: usize) -> Self {
        assert!(self.count == 1 && (count == 0 || first.end + (count - 1) * stride <= self.len));
        Self { start: self.start + first.start, len: first.len(), stride, count, ..self }
    }
}
