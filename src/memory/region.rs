//! Anonymous memory that goes back to the system the moment it is dropped.

use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;

use super::Bytes;
use crate::error::{Result, failed};

const HUGE_PAGE: usize = 2 << 20;
/// The largest base page among supported systems (Apple Silicon's).
const BASE_PAGE: usize = if cfg!(target_os = "macos") { 16 << 10 } else { 4 << 10 };

/// Zeroed, page-aligned bytes, on huge pages where the system has them.
pub struct Region {
    map: MmapMut,
    used: Range<usize>,
}

impl Region {
    pub fn new(len: usize) -> Result<Self> {
        // The slack that aligns the start is never touched, so it never becomes resident.
        let slack = if len >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let map = MmapMut::map_anon(len.max(1) + slack)
            .map_err(|cause| failed!("cannot allocate {}: {cause}", Bytes(len as u64)))?;
        let start = if slack == 0 { 0 } else { map.as_ptr().align_offset(HUGE_PAGE) };
        #[cfg(target_os = "linux")]
        {
            // Only whole huge pages are asked for: a partly used one would be resident in full.
            // A kernel without them refuses the advice, which costs speed and nothing else.
            let _ = map.advise(memmap2::Advice::NoHugePage);
            if slack > 0 {
                let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE);
            }
        }
        Ok(Self { map, used: start..start + len })
    }

    /// What a region of `len` bytes adds to the resident set once it is filled.
    pub fn footprint(len: usize) -> u64 {
        len.next_multiple_of(BASE_PAGE) as u64
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.used.clone()]
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.used.clone()]
    }
}
