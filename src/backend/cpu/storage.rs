//! Memory that the units of a job fill side by side, and the matrix of activations built on it.

use std::ops::Range;
use std::ptr::NonNull;

use queuellm_base::error::{Result, failed};
use queuellm_base::memory::Region;

/// # Safety
/// Any bits are a valid value, there is no padding, and the alignment is at most a page.
pub unsafe trait Plain: Copy {}
// SAFETY: a primitive number.
unsafe impl Plain for u8 {}
// SAFETY: a primitive number.
unsafe impl Plain for u16 {}
// SAFETY: a primitive number.
unsafe impl Plain for u32 {}
// SAFETY: a primitive number.
unsafe impl Plain for f32 {}
// SAFETY: an array has no padding of its own.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline(always)]
pub fn as_bytes<T: Plain>(items: &[T]) -> &[u8] {
    // SAFETY: a plain type has no padding.
    unsafe { std::slice::from_raw_parts(items.as_ptr().cast(), size_of_val(items)) }
}

/// A [`Region`] that is seen as an array of any plain type.
pub struct Storage {
    base: NonNull<u8>,
    len: usize,
    _region: Region,
}

// SAFETY: `base` points into the region, which the storage owns and which never moves.
unsafe impl Send for Storage {}
// SAFETY: the only way to write through a shared reference is `part`, whose callers rule out races.
unsafe impl Sync for Storage {}

impl Storage {
    /// Memory for `count` items of `size` bytes.
    pub fn new(count: usize, size: usize) -> Result<Self> {
        let len = count
            .checked_mul(size)
            .filter(|&len| isize::try_from(len).is_ok())
            .ok_or_else(|| failed!("cannot allocate {count} times {size} bytes"))?;
        let mut region = Region::new(len)?;
        Ok(Self { base: NonNull::from(&mut *region).cast(), len, _region: region })
    }

    #[inline(always)]
    fn locate<T: Plain>(&self, items: &Range<usize>) -> *mut T {
        assert!(
            items.start <= items.end && items.end <= self.len / size_of::<T>(),
            "over capacity"
        );
        self.base.cast::<T>().as_ptr().wrapping_add(items.start)
    }

    #[inline(always)]
    pub fn get<T: Plain>(&self, items: Range<usize>) -> &[T] {
        // SAFETY: the items are in bounds, aligned and initialised.
        unsafe { std::slice::from_raw_parts(self.locate(&items), items.len()) }
    }

    pub fn get_mut<T: Plain>(&mut self, items: Range<usize>) -> &mut [T] {
        // SAFETY: the whole storage is borrowed.
        unsafe { self.part(items) }
    }

    /// One `A`, and then `count` of `B`.
    pub fn split<A: Plain, B: Plain>(&mut self, count: usize) -> (&mut A, &mut [B]) {
        let (first, rest) = self.split_at(1, count);
        (&mut first[0], rest)
    }

    /// So many of `A`, and then so many of `B`.
    pub fn split_at<A: Plain, B: Plain>(&mut self, a: usize, b: usize) -> (&mut [A], &mut [B]) {
        let start = (a * size_of::<A>()).div_ceil(size_of::<B>());
        // SAFETY: the whole storage is borrowed, and the parts do not overlap.
        unsafe { (self.part(0..a), self.part(start..start + b)) }
    }

    /// # Safety
    /// Nothing else reads or writes these items while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "threads fill disjoint parts")]
    pub unsafe fn part<T: Plain>(&self, items: Range<usize>) -> &mut [T] {
        // SAFETY: the items are in bounds, aligned and initialised, and the caller's alone.
        unsafe { std::slice::from_raw_parts_mut(self.locate(&items), items.len()) }
    }
}

/// A row-major matrix of f32.
pub struct Rows {
    storage: Storage,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

impl Rows {
    pub(super) fn new(capacity: usize) -> Result<Self> {
        Ok(Self { storage: Storage::new(capacity, size_of::<f32>())?, rows: 0, cols: 0 })
    }

    /// Sets the shape, and returns the values as they happen to be.
    pub(super) fn reshape(&mut self, rows: usize, cols: usize) -> &mut [f32] {
        (self.rows, self.cols) = (rows, cols);
        self.storage.get_mut(0..rows * cols)
    }

    pub(super) fn values(&self) -> &[f32] {
        self.storage.get(0..self.rows * self.cols)
    }

    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &[f32] {
        assert!(row < self.rows);
        self.storage.get(row * self.cols..(row + 1) * self.cols)
    }

    /// # Safety
    /// Nothing else reads or writes these columns of the row while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "threads fill disjoint parts")]
    pub(super) unsafe fn part(&self, row: usize, cols: Range<usize>) -> &mut [f32] {
        assert!(row < self.rows && cols.end <= self.cols);
        let start = row * self.cols;
        // SAFETY: the caller has these values to itself.
        unsafe { self.storage.part(start + cols.start..start + cols.end) }
    }
}
