//! Anonymous memory that goes back to the system the moment it is dropped.

use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;

use super::Bytes;
use super::arena::Pages;
use super::system::{PAGE_ENTRY_BYTES, page_bytes};
use crate::error::{Result, failed};

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Zeroed, page-aligned bytes, on huge pages where the system has them.
pub struct Region(pub(super) Backing);

pub(super) enum Backing {
    /// The bytes outside the range are never touched, so they are never resident.
    Mapping(MmapMut, Range<usize>),
    Arena(Pages),
}

impl Region {
    pub fn new(len: usize) -> Result<Self> {
        map_aligned(len).map(|(mapping, range)| Self(Backing::Mapping(mapping, range)))
    }

    /// What a region of `len` bytes adds to the resident set once it is filled.
    pub fn footprint(len: usize) -> u64 {
        (len.div_ceil(page_bytes()) * (page_bytes() + PAGE_ENTRY_BYTES)) as u64
    }
}

/// A mapping, and `len` bytes of it that begin on a huge page if they can fill one.
pub(super) fn map_aligned(len: usize) -> Result<(MmapMut, Range<usize>)> {
    let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
    let mapping = MmapMut::map_anon(len.saturating_add(slack))
        .map_err(|cause| failed!("cannot allocate {}: {cause}", Bytes(len as u64)))?;
    let start = if slack > 0 { mapping.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
    // Only whole huge pages are asked for: a partly used one would be resident in full.
    // A kernel without huge pages refuses the advice, which costs speed and nothing else.
    #[cfg(target_os = "linux")]
    {
        let _ = mapping.advise(memmap2::Advice::NoHugePage);
        if slack > 0 {
            let _ = mapping.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE);
        }
    }
    Ok((mapping, start..start + len))
}

impl Deref for Region {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Backing::Mapping(mapping, range) => &mapping[range.clone()],
            Backing::Arena(pages) => pages.bytes(),
        }
    }
}

impl DerefMut for Region {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Backing::Mapping(mapping, range) => &mut mapping[range.clone()],
            Backing::Arena(pages) => pages.bytes_mut(),
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// The flags that the kernel lists for the mapping at an address.
    fn flags_at(byte: &u8) -> String {
        let holds = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|edge| usize::from_str_radix(edge, 16).ok());
            Some((start?..end?).contains(&std::ptr::from_ref(byte).addr()))
        };
        let listing = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let mut lines = listing.lines().skip_while(|line| holds(line) != Some(true));
        lines.find(|line| line.starts_with("VmFlags")).unwrap().to_owned()
    }

    #[test]
    fn only_the_huge_pages_that_a_region_fills_are_asked_for() {
        let (large, small) = (Region::new(2 * HUGE_PAGE + 1).unwrap(), Region::new(1).unwrap());
        assert!(large.as_ptr().addr().is_multiple_of(HUGE_PAGE));
        assert_eq!((large.len(), small.len()), (2 * HUGE_PAGE + 1, 1));
        if std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists() {
            let places = [&large[0], &large[2 * HUGE_PAGE - 1], &large[2 * HUGE_PAGE], &small[0]];
            for (byte, advice) in places.into_iter().zip([" hg", " hg", " nh", " nh"]) {
                assert!(flags_at(byte).contains(advice), "{}", flags_at(byte));
            }
        }
    }
}
