//! How a page of entries lies on the disk, where it is read and checked a *sector* at a time.

use std::ops::Range;

use queuellm_backend::EntryShape;
use queuellm_base::disk::ALIGNMENT;

/// The least that direct I/O reads.
pub const SECTOR_BYTES: usize = ALIGNMENT;

/// An entry that crosses from one sector into the next takes two reads. So where entries are selected,
/// each sector ends with its last whole one, unless that leaves more than a quarter of it empty.
#[derive(Clone, Copy)]
pub struct SectorLayout {
    shape: EntryShape,
    per_sector: Option<usize>,
}

impl SectorLayout {
    pub fn of(shape: EntryShape) -> Self {
        let whole = SECTOR_BYTES / shape.entry_bytes();
        let is_dense = 4 * whole * shape.entry_bytes() >= 3 * SECTOR_BYTES;
        Self { shape, per_sector: (shape.is_selected() && is_dense).then_some(whole) }
    }

    /// Where the page's entry of this index is saved.
    pub fn bytes(self, index: usize) -> Range<usize> {
        let len = self.shape.entry_bytes();
        let start =
            self.per_sector.map_or(index * len, |n| index / n * SECTOR_BYTES + index % n * len);
        start..start + len
    }

    pub fn saved_bytes(self) -> usize {
        self.bytes(self.shape.per_page() - 1).end.next_multiple_of(SECTOR_BYTES)
    }

    /// Takes a page from its form in memory to its saved form.
    pub fn spread(self, page: &mut [u8]) {
        let mut end = page.len();
        for index in (0..self.shape.per_page()).rev() {
            let saved = self.bytes(index);
            page.copy_within(self.shape.locate(index).1, saved.start);
            page[saved.end..end].fill(0);
            end = saved.start;
        }
    }

    /// Undoes [`SectorLayout::spread`].
    pub fn close_up(self, page: &mut [u8]) {
        for index in 0..self.shape.per_page() {
            page.copy_within(self.bytes(index), self.shape.locate(index).1.start);
        }
    }
}
