//! The memory that the streamer reads into: an MLX array's own bytes.
#![allow(unsafe_code, reason = "MLX's arrays are immutable, and we refill this one")]

use std::ffi::c_void;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use mlx_rs::{Array, Dtype};

use super::ops::{Ops, dims};
use super::queue::Progress;
use crate::mlx::error::Result;
use queuellm_base::disk::ALIGNMENT;
use queuellm_base::error::failed;
use queuellm_base::memory::{Bytes, Region, system};

/// Metal takes our pages as they are. Elsewhere MLX allocates its own, at any address.
const SLACK: usize = if cfg!(target_os = "macos") { 0 } else { ALIGNMENT };

pub struct Buffer {
    /// Rows of [`ALIGNMENT`] bytes, since a dimension has only 31 bits.
    array: Array,
    /// The first aligned byte, and its index in the array.
    start: NonNull<u8>,
    skipped: usize,
    len: usize,
    /// The last batch that reads it, or zero.
    last_use: AtomicU64,
    progress: Arc<Progress>,
}

// SAFETY: `start` points into the array, which the buffer keeps alive.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer is only read. Its array was complete when it was made, so MLX never
// changes it, and its reference count is atomic.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// What a buffer takes beyond [`Region::footprint`]: the slack, and the page of malloc's header.
    pub const PADDING: u64 = 2 * SLACK as u64;

    /// It needs no stream, so any thread may call it.
    pub fn new(len: usize, progress: &Arc<Progress>) -> Result<Self> {
        unsafe extern "C" fn unmap(region: *mut c_void) {
            // SAFETY: MLX gives back the box below once, when it has done with the pages.
            drop(unsafe { Box::from_raw(region.cast::<Region>()) });
        }
        let whole_pages = (len.max(1) + SLACK).next_multiple_of(system::page_bytes());
        let mut region = Box::new(Region::new(whole_pages)?);
        let (pages, shape) = (region.as_mut_ptr(), dims(&[region.len() / ALIGNMENT, ALIGNMENT]));
        // SAFETY: the pages are as large as the shape, and MLX owns them from here on.
        let (array, first) = unsafe {
            let handle = mlx_sys::mlx_array_new_data_managed_payload(
                pages.cast(),
                shape.as_ptr(),
                2,
                Dtype::Uint8.into(),
                Box::into_raw(region).cast(),
                Some(unmap),
            );
            (Array::from_ptr(handle), mlx_sys::mlx_array_data_uint8(handle).cast_mut())
        };
        let skipped = first.align_offset(ALIGNMENT);
        let first = NonNull::new(first).filter(|_| skipped + len <= whole_pages);
        let first = first.ok_or_else(|| failed!("MLX cannot allocate {}", Bytes(len as u64)))?;
        // SAFETY: that is within the array.
        let start = unsafe { first.add(skipped) };
        let (last_use, progress) = (AtomicU64::new(0), Arc::clone(progress));
        Ok(Self { array, start, skipped, len, last_use, progress })
    }

    /// Some of the bytes as a vector of `dtype`. It is a view, unless they begin at an address that
    /// is no multiple of the type's size: then the device copies them.
    pub fn view(&self, bytes: Range<usize>, dtype: Dtype) -> Result<Array> {
        assert!(bytes.end <= self.len);
        let (first, end) = (self.skipped + bytes.start, self.skipped + bytes.end);
        let (pages, within) = (first / ALIGNMENT..end.div_ceil(ALIGNMENT), first % ALIGNMENT);
        let flat = self.array.cut(0, pages.clone())?.shaped(&[pages.len() * ALIGNMENT])?;
        let view = flat.cut(0, within..within + bytes.len())?;
        let size = match dtype {
            Dtype::Uint8 => return Ok(view),
            Dtype::Uint16 | Dtype::Float16 | Dtype::Bfloat16 => 2,
            _ => 4,
        };
        let aligned = if bytes.start.is_multiple_of(size) { view } else { view.xor(0)? };
        Ok(aligned.view_dtype(dtype)?)
    }

    /// Keeps the buffer from being refilled or freed until a batch is done.
    pub fn hold_for(&self, batch: u64) {
        self.last_use.store(batch, Relaxed);
    }

    fn wait_until_unused(&mut self) {
        let batch = std::mem::take(self.last_use.get_mut());
        if batch > 0 {
            self.progress.wait_for(batch);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and the device only reads them.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.wait_until_unused();
        // SAFETY: the borrow is exclusive, and the device has finished with the bytes.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    /// The ledger takes the memory for free as soon as this returns.
    fn drop(&mut self) {
        self.wait_until_unused();
    }
}
