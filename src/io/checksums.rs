//! Each band's checksum from its first read, which every later read of it must have.
//!
//! A run of days reads the same bytes thousands of times, and a disk may change one without an error.
//! Whether the first read was right is for `doctor --model` to say.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use twox_hash::XxHash3_64;

use super::copies::MAX_MIRRORS;
use super::{Extents, WeightFiles};
use queuellm_base::error::Result;

/// The bits of an entry that say which copies have given those bytes. An entry of zero is unset.
const COPIES: u64 = (2 << MAX_MIRRORS) - 1;

pub struct Checksums(Box<[AtomicU64]>);

impl Checksums {
    pub fn new(bands: usize) -> Self {
        Self((0..bands).map(|_| AtomicU64::new(0)).collect())
    }

    /// Checks a band that was just read from `copy`, and reads it again if it differs.
    pub fn check(
        &self,
        files: &WeightFiles,
        (band, extents): (usize, Extents),
        copy: usize,
        buffer: &mut [u8],
    ) -> Result<()> {
        let entry = &self.0[band];
        let agrees = |copy: usize, buffer: &[u8]| {
            let found = checksum(extents, buffer);
            let add = |old| (old == 0 || old & !COPIES == found).then_some(old | found | 1 << copy);
            entry.fetch_update(Relaxed, Relaxed, add).is_ok()
        };
        if agrees(copy, buffer) {
            return Ok(());
        }
        let path = |copy: usize| files.copies().all[copy].files[extents.file()].path.display();
        let offset = extents.locate(0..0).offset;
        let changed =
            |copy| format!("{} gave other bytes at offset {offset} than it did before", path(copy));

        let copy = files.read_band_from(copy, extents, buffer, true)?;
        if agrees(copy, buffer) {
            tracing::warn!(
                "a read of {} at offset {offset} was wrong, and was repeated",
                path(copy)
            );
            return Ok(());
        }
        // Only a copy that contradicts itself is known to be the damaged one.
        let witnesses = entry.load(Relaxed) & COPIES;
        let has_changed = witnesses & 1 << copy != 0;
        if has_changed && files.copies().drop_copy(copy, changed(copy)) {
            let other = files.read_band_from(copy, extents, buffer, true)?;
            return self.check(files, (band, extents), other, buffer);
        }
        let first = path(witnesses.trailing_zeros() as usize);
        let cause = match has_changed {
            true => changed(copy),
            false => format!("{} and {first} differ after offset {offset}", path(copy)),
        };
        Err(files
            .record_fault(format!("{cause}; `queuellm doctor --model` checks the files"), None))
    }
}

fn checksum(extents: Extents, buffer: &[u8]) -> u64 {
    let band = &buffer[extents.start()..];
    let add = |sum, part| XxHash3_64::oneshot_with_seed(sum, &band[part]);
    extents.parts().into_iter().fold(0, add) & !COPIES
}
