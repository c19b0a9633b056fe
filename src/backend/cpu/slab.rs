//! The pages of like layers, cut from one allocation.

use std::ops::Range;
use std::sync::Arc;

use super::storage::{Plain, Storage};
use queuellm_base::error::Result;

/// The sole owner of its bytes of a slab, which is freed with its last page.
pub struct Page {
    slab: Arc<Storage>,
    start: usize,
    len: usize,
}

impl Page {
    /// `len` is a multiple of a cache line.
    pub fn slab(len: usize, count: usize) -> Result<Vec<Self>> {
        let slab = Arc::new(Storage::new(count, len)?);
        Ok((0..count)
            .map(|index| Self { slab: Arc::clone(&slab), start: index * len, len })
            .collect())
    }

    #[inline(always)]
    fn locate<T>(&self, items: Range<usize>) -> Range<usize> {
        assert!(items.end <= self.len / size_of::<T>(), "beyond the page");
        let first = self.start / size_of::<T>();
        first + items.start..first + items.end
    }

    #[inline(always)]
    pub(super) fn get(&self, bytes: Range<usize>) -> &[u8] {
        self.slab.get(self.locate::<u8>(bytes))
    }

    /// # Safety
    /// Nothing else reads or writes these items while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "threads fill disjoint parts")]
    pub(super) unsafe fn part<T: Plain>(&self, items: Range<usize>) -> &mut [T] {
        // SAFETY: no other page has these items, and the caller vouches for this one.
        unsafe { self.slab.part(self.locate::<T>(items)) }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.get(0..self.len)
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the whole page is borrowed.
        unsafe { self.part(0..self.len) }
    }
}
