//! Keys and values, in pages that are shared between sequences and that move between memory and disk.
//!
//! `docs/kv-cache.md` describes the policy and the stored format.

#![allow(clippy::len_without_is_empty, reason = "a length here is the next position")]

mod attending;
mod cache;
mod catalog;
mod file;
mod kept;
mod open;
mod pool;
mod read_plan;
mod reader;
mod scores;
mod spill;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

pub use attending::Attending;
pub use cache::{Hold, KvCache, Scoring};
pub use catalog::common_prefix;
pub use open::OpenPages;
pub use pool::{EvictionCosts, Pool, Usage};
pub use read_plan::KvReadPlan;
pub use scores::Score;

use queuellm_backend::{AttentionShape, Backend, PAGE_SLOTS, SPAN_PAGES};
use queuellm_base::disk::{self, ALIGNMENT};
use queuellm_base::memory::GIB;

/// A sequence shorter than this is not worth sharing.
pub const LEAST_SHARED_TOKENS: usize = 2 * PAGE_SLOTS;
/// The most pages, and about the most bytes, in one read.
const SHARD_PAGES: usize = 32;
const SHARD_BYTES: usize = 4 << 20;
const DEFAULT_PREFIX_QUOTA: u64 = 32 * GIB;
const DEFAULT_PREFIX_EXPIRY: Duration = Duration::from_secs(24 * 3600);

/// One page's slots in every layer.
type Block<B> = std::rc::Rc<[<B as Backend>::Page]>;

/// The size of a model's cache.
#[derive(Debug, Clone, Copy)]
pub struct KvLayout {
    /// That of the layer which sees furthest. The others have the same pages.
    pub shape: AttentionShape,
    layers: usize,
    /// One page of every layer, in memory.
    block_bytes: u64,
    /// One page of one layer on disk, padded for direct I/O.
    saved_bytes: usize,
}

impl KvLayout {
    pub fn new(backend: &impl Backend, shape: AttentionShape, layers: usize) -> Self {
        let block_bytes = backend.page_bytes(shape) * layers as u64;
        let saved_bytes = backend.saved_page_bytes(shape).next_multiple_of(ALIGNMENT);
        Self { shape, layers, block_bytes, saved_bytes }
    }

    /// For layers that differ in their windows and scales, and in nothing that a page depends on.
    pub fn of_layers(backend: &impl Backend, shapes: &[AttentionShape]) -> Self {
        let reach = |shape: &&AttentionShape| shape.window.unwrap_or(usize::MAX);
        let furthest = *shapes.iter().max_by_key(reach).expect("a model has a layer");
        let page = |it: &AttentionShape| (it.kv_heads, it.head_dim, it.latent, it.kv_type);
        assert!(shapes.iter().all(|shape| page(shape) == page(&furthest)), "pages differ");
        Self::new(backend, furthest, shapes.len())
    }

    /// The pages of one layer that so many slots fill.
    pub fn pages(slots: usize) -> usize {
        slots.div_ceil(PAGE_SLOTS)
    }

    pub fn bytes(self, slots: usize) -> u64 {
        Self::pages(slots) as u64 * self.block_bytes
    }

    pub fn block_bytes(self) -> u64 {
        self.block_bytes
    }

    pub fn bytes_per_slot(self) -> u64 {
        self.block_bytes / PAGE_SLOTS as u64
    }

    /// What a sequence of so many slots must hold in memory, if it has the spill quota to itself.
    pub fn least_resident_bytes(self, slots: usize, spill_quota: u64) -> u64 {
        let spilled = (spill_quota / self.saved_block_bytes()) as usize;
        Self::pages(slots).saturating_sub(spilled).max(1) as u64 * self.block_bytes
    }

    /// What it takes to know where so many slots are, apart from their prompt scores.
    pub fn bookkeeping_bytes(self, slots: usize) -> u64 {
        Self::pages(slots) as u64 * catalog::entry_bytes(self.layers)
    }

    /// The buffers through which pages go to the disk and come back.
    pub fn buffer_bytes(self) -> u64 {
        reader::memory_bytes(self) + self.saved_bytes as u64
    }

    fn saved_block_bytes(self) -> u64 {
        self.saved_bytes as u64 * self.layers as u64
    }

    /// A shard is what one read fetches: this many pages of one layer, from a multiple of it.
    fn shard_pages(self) -> usize {
        (SHARD_BYTES / self.saved_bytes).clamp(1, SHARD_PAGES).next_multiple_of(SPAN_PAGES)
    }
}

#[derive(Debug, Clone, Default)]
pub struct KvSettings {
    /// Without one, nothing goes to the disk.
    pub state_dir: Option<PathBuf>,
    pub spill_quota: Option<u64>,
    pub prefix_quota: Option<u64>,
    /// How long a prefix that nobody asked to keep stays on the disk after its last use.
    pub prefix_expiry: Option<Duration>,
    pub no_prefix_reuse: bool,
}

impl KvSettings {
    /// The most bytes of spill: by default, half of what the disk has free.
    pub fn spill_quota(&self) -> u64 {
        let Some(folder) = &self.state_dir else { return 0 };
        let free = || folder.ancestors().chain([".".as_ref()]).find_map(disk::free_bytes);
        self.spill_quota.unwrap_or_else(|| free().unwrap_or(0) / 2)
    }

    pub fn prefix_expiry(&self) -> Duration {
        self.prefix_expiry.unwrap_or(DEFAULT_PREFIX_EXPIRY)
    }

    fn prefix_quota(&self) -> u64 {
        if self.no_prefix_reuse { 0 } else { self.prefix_quota.unwrap_or(DEFAULT_PREFIX_QUOTA) }
    }
}
