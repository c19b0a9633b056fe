//! Regions that share huge pages, and are still unmapped one by one.
#![allow(unsafe_code, reason = "memmap2 cannot unmap a part of a mapping")]

use std::mem::ManuallyDrop;

use parking_lot::Mutex;

use super::region::{Backing, HUGE_PAGE, Region, map_aligned};
use super::system::page_bytes;
use crate::error::Result;

/// An arena maps this much at a time.
const ARENA_STEP: usize = 64 * HUGE_PAGE;

/// Cuts regions one after another from huge pages, so that one of any length lies wholly on them.
/// A direct read pays for each scattered page: a virtual disk fills small ones five times slower.
#[derive(Default)]
pub struct Arena {
    rest: Mutex<Option<Pages>>,
}

impl Arena {
    /// The most that is resident beyond its regions: the rest of the last one's huge page.
    pub const OVERHEAD_BYTES: u64 = HUGE_PAGE as u64;

    pub fn region(&self, len: usize) -> Result<Region> {
        if len > ARENA_STEP / 4 {
            return Region::new(len);
        }
        let mut rest = self.rest.lock();
        let fitting = rest.take().filter(|rest| rest.len >= len);
        let pages = rest.insert(fitting.map_or_else(Pages::map_step, Ok)?).take_front(len);
        Ok(Region(Backing::Arena(pages)))
    }
}

/// The sole owner of `len` mapped bytes, and of the rest of their last page.
pub(super) struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Pages {}
// SAFETY: a shared reference gives out only shared slices.
unsafe impl Sync for Pages {}

impl Pages {
    fn map_step() -> Result<Self> {
        let (mapping, range) = map_aligned(ARENA_STEP)?;
        let mut mapping = ManuallyDrop::new(mapping);
        let mut whole = Self { len: mapping.len(), start: mapping.as_mut_ptr() };
        drop(whole.take_front(range.start));
        Ok(whole.take_front(range.len()))
    }

    fn take_front(&mut self, len: usize) -> Self {
        let (start, taken) = (self.start, len.next_multiple_of(page_bytes()));
        self.len = self.len.checked_sub(taken).expect("the front is within the pages");
        self.start = start.wrapping_add(taken);
        Self { start, len }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and are borrowed with their owner.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the pages have no other owner, and no borrow of them outlives this one.
            unsafe { libc::munmap(self.start.cast(), self.len.next_multiple_of(page_bytes())) };
        }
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
