//! Keys, values and recurrent state, in pages that are shared between sequences and that move between
//! memory and disk.
//!
//! `docs/kv-cache.md` describes the policy and the stored format.

#![allow(clippy::len_without_is_empty, reason = "a length here is the next position")]

mod attention;
mod block_table;
mod cache;
mod file;
mod index;
mod layer;
mod layout;
mod open;
mod pool;
mod prefix_store;
mod read_plan;
mod reader;
mod recurrent;
mod resume_points;
mod scores;
mod sealed_pages;
mod sectors;
mod sparse;
mod spill;
#[cfg(test)]
mod tests;
mod tile;

use std::path::PathBuf;
use std::time::Duration;

pub use cache::{Hold, KvCache, Retention, Scoring};
pub use index::common_prefix;
pub use layer::LayerCaches;
pub use layout::{Group, KvLayout};
pub use open::{OpenPages, Slots};
pub use pool::{EvictionCosts, Pool, Usage};
pub use read_plan::KvReadPlan;
pub use scores::Score;
pub use sparse::{Candidates, Selector, SparseKeys, SparseScratch, SparseSizes};
pub use tile::Tile;

use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::disk;
use queuellm_base::memory::GIB;

/// A sequence shorter than this is not worth sharing.
pub const LEAST_SHARED_TOKENS: usize = 2 * PAGE_SLOTS;
const DEFAULT_PREFIX_QUOTA: u64 = 32 * GIB;
const DEFAULT_PREFIX_EXPIRY: Duration = Duration::from_secs(24 * 3600);

/// One page of every layer of a [`Group`].
type Block<B> = std::rc::Rc<[<B as Backend>::Page]>;

#[derive(Debug, Clone, Default)]
pub struct KvSettings {
    /// Without one, nothing goes to the disk.
    pub state_dir: Option<PathBuf>,
    /// Where KV is spilled, if not in the state directory.
    pub spill_dir: Option<PathBuf>,
    pub spill_quota: Option<u64>,
    pub prefix_quota: Option<u64>,
    /// How long a prefix that nobody asked to keep stays on the disk after its last use.
    pub prefix_expiry: Option<Duration>,
    pub no_prefix_reuse: bool,
    /// The process ends with its first request, so nothing stays in memory for a later one.
    pub has_one_request: bool,
}

impl KvSettings {
    /// The most bytes of spill: by default, half of what the disk has free.
    pub fn spill_quota(&self) -> u64 {
        let Some(folder) = self.spill_folder() else { return 0 };
        let free = || folder.ancestors().chain([".".as_ref()]).find_map(disk::free_bytes);
        self.spill_quota.unwrap_or_else(|| free().unwrap_or(0) / 2)
    }

    /// A folder of our own, since unfinished files in it are removed.
    fn spill_folder(&self) -> Option<PathBuf> {
        let own = self.spill_dir.as_ref().map(|folder| folder.join("queuellm-spill"));
        own.or_else(|| Some(self.state_dir.as_ref()?.join("kv")))
    }

    pub fn prefix_expiry(&self) -> Duration {
        self.prefix_expiry.unwrap_or(DEFAULT_PREFIX_EXPIRY)
    }

    pub fn stores_prefixes(&self) -> bool {
        self.state_dir.is_some() && self.prefix_quota() > 0
    }

    fn prefix_quota(&self) -> u64 {
        if self.no_prefix_reuse { 0 } else { self.prefix_quota.unwrap_or(DEFAULT_PREFIX_QUOTA) }
    }
}
