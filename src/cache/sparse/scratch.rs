//! The memory that sparse attention needs in a pass, which does not grow with the context.

use super::Selection;
use crate::reader::SECTOR_READS;
use queuellm_backend::{AttentionShape, Backend, CacheSpec, EntryPurpose, PAGE_SLOTS, SPAN_PAGES};
use queuellm_base::error::Result;
use queuellm_base::memory::Region;

/// The keys that are scored at once.
pub const SCORED_KEYS: usize = 1024;
/// The entries that are looked up at once for attention.
pub const VISITED_ENTRIES: usize = 4096;
const ENTRY_REF_BYTES: usize = 3 * size_of::<usize>();
/// Enough for one row's selection of the usual size.
const LEAST_PAGES: usize = 64;
/// A row needs a block's pages, and a quarter of a pass's rows can have them at once. So where entries
/// are on the disk, a prompt's pass reads them at most four times.
const ROWS_PER_BLOCK: usize = 4;

/// What a model's sparse layers need, as a dry run found it.
#[derive(Debug, Clone, Copy, Default)]
pub struct SparseSizes {
    /// The most keys that a row selects.
    pub keep: usize,
    /// The most blocks of keys that it chooses for later selections.
    pub blocks: usize,
    /// Of the pages that entries are gathered into.
    attention: Option<AttentionShape>,
}

impl SparseSizes {
    /// Takes in one of the model's caches. All that are attended to must have pages of one shape.
    pub fn add(&mut self, spec: CacheSpec) {
        if let Some(EntryPurpose::Attended { shape, .. }) = spec.entries().map(|it| it.purpose) {
            let known = *self.attention.get_or_insert(shape);
            let same = AttentionShape { heads: known.heads, scale: known.scale, ..shape };
            assert_eq!(same, known, "sparse layers differ in their keys");
        }
    }

    fn pages(rows: usize) -> usize {
        (rows.div_ceil(ROWS_PER_BLOCK) * SPAN_PAGES).max(LEAST_PAGES)
    }

    fn scores(self, rows: usize) -> usize {
        if self.keep > 0 { rows * SCORED_KEYS } else { 0 }
    }

    /// That of a [`SparseScratch`].
    pub fn scratch_bytes(self, backend: &impl Backend, rows: usize) -> u64 {
        let pages = |shape| backend.slab_bytes(CacheSpec::Attention(shape), Self::pages(rows));
        let scores = if self.keep > 0 { backend.rows_bytes(self.scores(rows)) } else { 0 };
        self.attention.filter(|_| rows > 0).map_or(0, pages) + scores
    }

    /// What the host needs: the best keys so far and lists of entries for the rows that go through a layer
    /// together, and a selection for each row of the pass.
    pub fn list_bytes(self, rows: usize, pass_rows: usize) -> u64 {
        if self.attention.is_none() || rows == 0 {
            return 0;
        }
        let lists = [self.keep, self.blocks].into_iter().filter(|&len| len > 0);
        let best: usize = lists.map(|len| (len + SCORED_KEYS) * size_of::<u64>()).sum();
        let visited = VISITED_ENTRIES * (2 * size_of::<usize>() * SECTOR_READS + ENTRY_REF_BYTES);
        let gathered = Self::pages(rows) * PAGE_SLOTS * ENTRY_REF_BYTES;
        let selection = 2 * size_of::<Selection>() + (self.keep + self.blocks) * size_of::<u32>();
        (rows * best + visited + 2 * gathered + pass_rows * selection) as u64
    }

    /// The buffer that a device's scores come back to, which grows by doubling.
    pub fn download_bytes(self, rows: usize) -> u64 {
        if self.keep > 0 { Region::footprint(4 * self.scores(rows)) } else { 0 }
    }
}

pub struct SparseScratch<B: Backend> {
    scores: Option<B::Rows>,
    pub(super) pages: Vec<B::Page>,
}

impl<B: Backend> SparseScratch<B> {
    pub fn new(backend: &B, sizes: SparseSizes, rows: usize) -> Result<Self> {
        let pages =
            |shape| backend.new_pages(CacheSpec::Attention(shape), SparseSizes::pages(rows));
        Ok(Self {
            scores: (sizes.keep > 0).then(|| backend.new_rows(sizes.scores(rows))).transpose()?,
            pages: sizes.attention.filter(|_| rows > 0).map(pages).transpose()?.unwrap_or_default(),
        })
    }

    pub(super) fn scores(&mut self) -> &mut B::Rows {
        self.scores.as_mut().expect("the dry run found an indexer")
    }
}
