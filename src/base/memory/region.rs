//! Anonymous memory that goes back to the system the moment it is dropped.
#![allow(unsafe_code, reason = "no safe wrapper can unmap a part of a mapping")]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use parking_lot::Mutex;

use super::Bytes;
use super::system::{PAGE_ENTRY_BYTES, page_bytes};
use crate::error::{Result, failed};

const HUGE_PAGE: usize = 2 << 20;
/// An arena maps this much at a time.
const ARENA_STEP: usize = 64 * HUGE_PAGE;

/// Zeroed, page-aligned bytes, on huge pages where the system has them.
pub struct Region {
    start: NonNull<u8>,
    len: usize,
    /// The whole pages from `start` on that this region, and no other, has mapped.
    mapped: usize,
}

// SAFETY: a region owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Region {}
// SAFETY: a shared region gives out only shared slices.
unsafe impl Sync for Region {}

impl Region {
    pub fn new(len: usize) -> Result<Self> {
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let mut whole = Self::map(len.max(1).saturating_add(slack))
            .map_err(|cause| failed!("cannot allocate {}: {cause}", Bytes(len as u64)))?;
        if slack > 0 {
            drop(whole.take_front(whole.start.align_offset(HUGE_PAGE)));
        }
        let region = whole.take_front(len);
        // Only whole huge pages are asked for: a partly used one would be resident in full.
        #[cfg(target_os = "linux")]
        for (len, advice) in
            [(region.mapped, libc::MADV_NOHUGEPAGE), (len - len % HUGE_PAGE, libc::MADV_HUGEPAGE)]
        {
            if len > 0 {
                // SAFETY: the range is the region's, and this advice changes none of its bytes.
                // A kernel without huge pages refuses it, which costs speed and nothing else.
                unsafe { libc::madvise(region.start.as_ptr().cast(), len, advice) };
            }
        }
        Ok(region)
    }

    /// What a region of `len` bytes adds to the resident set once it is filled.
    pub fn footprint(len: usize) -> u64 {
        (len.div_ceil(page_bytes()) * (page_bytes() + PAGE_ENTRY_BYTES)) as u64
    }

    fn map(len: usize) -> std::io::Result<Self> {
        let mapped = len.checked_next_multiple_of(page_bytes());
        let mapped = mapped.ok_or(std::io::ErrorKind::OutOfMemory)?;
        let start = map_pages(mapped).ok_or_else(std::io::Error::last_os_error)?;
        Ok(Self { start, len: mapped, mapped })
    }

    /// Splits off the first `len` bytes, with the rest of their last page.
    fn take_front(&mut self, len: usize) -> Self {
        let front = Self { start: self.start, len, mapped: len.next_multiple_of(page_bytes()) };
        self.mapped =
            self.mapped.checked_sub(front.mapped).expect("the front is within the region");
        // SAFETY: that is within the mapping, or at its end.
        (self.start, self.len) = (unsafe { self.start.add(front.mapped) }, self.mapped);
        front
    }
}

/// New pages of zeros, for the caller to unmap.
pub(super) fn map_pages(len: usize) -> Option<NonNull<u8>> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new anonymous mapping, at an address of the system's choice, aliases nothing.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, kind, -1, 0) };
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.mapped > 0 {
            // SAFETY: the pages are this region's alone, and no borrow of them outlives it.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.mapped) };
        }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and are borrowed with the region.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// Cuts regions one after another from huge pages, so that one of any length lies wholly on them.
/// A direct read pays for each scattered page: a virtual disk fills small ones five times slower.
#[derive(Default)]
pub struct Arena {
    rest: Mutex<Option<Region>>,
}

impl Arena {
    /// The most that is resident beyond its regions: the rest of the last one's huge page.
    pub const OVERHEAD_BYTES: u64 = HUGE_PAGE as u64;

    pub fn region(&self, len: usize) -> Result<Region> {
        if len > ARENA_STEP / 4 {
            return Region::new(len);
        }
        let mut rest = self.rest.lock();
        let fitting = rest.take().filter(|rest| rest.mapped >= len);
        Ok(rest.insert(fitting.map_or_else(|| Region::new(ARENA_STEP), Ok)?).take_front(len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_in_an_arena_are_zeroed_aligned_and_freed_alone() {
        let (arena, mut kept) = (Arena::default(), Vec::new());
        let lens = [0, 1, 4097, 3_000_001, ARENA_STEP / 4, ARENA_STEP / 4 + 1];
        for (mark, len) in (1..=31).zip(lens.into_iter().cycle()) {
            let mut region = arena.region(len).unwrap();
            assert!(region.len() == len && region.as_ptr().addr().is_multiple_of(page_bytes()));
            for end in [0, len.saturating_sub(1)].into_iter().take(len.min(2)) {
                assert_eq!(std::mem::replace(&mut region[end], mark), 0);
            }
            if mark % 5 < 3 {
                kept.push((mark, region));
            }
        }
        drop(arena);
        for (mark, region) in kept.iter().filter(|(_, region)| !region.is_empty()) {
            assert_eq!([region[0], region[region.len() - 1]], [*mark; 2]);
        }
        assert!(Region::new(usize::MAX).is_err());
    }
}
