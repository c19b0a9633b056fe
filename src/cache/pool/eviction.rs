//! Which blocks stay in memory, which go to the disk, and which are forgotten.

use super::Pool;
use crate::Group;
use crate::block_table::BlockId;
use crate::file::DiskLocation;
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;

/// Idle pages that are remembered, in memory or spilled.
const MOST_IDLE_PAGES: usize = 4096;
/// The same with a window or a state, where a sequence that loses its last page is lost whole.
const MOST_IDLE_PAGES_OF_WHOLE_SEQUENCES: usize = 1 << 16;
/// The latest idle blocks keep this share of the budget whatever they cost, so that a change in the
/// requests can show that keeping blocks has begun to pay.
const IDLE_SHARE: u64 = 16;

/// What memory and compute are worth at present.
#[derive(Debug, Clone, Copy, Default)]
pub struct EvictionCosts {
    /// What holding a byte adds to a pass, through the resident weights that it displaces.
    pub byte_seconds: f64,
    /// Computing one token of a prompt.
    pub row_seconds: f64,
}

/// An idle block stays until the cost of its memory adds up to the compute that it can be expected to save.
pub struct EvictionPolicy {
    costs: EvictionCosts,
    /// What holding one byte has cost since the start.
    held_seconds: f64,
    /// Recent idle blocks that were reused, and that were forgotten unused.
    outcomes: [f64; 2],
    exempt_bytes: u64,
}

impl EvictionPolicy {
    pub fn new(budget: u64) -> Self {
        Self {
            costs: EvictionCosts::default(),
            held_seconds: 0.0,
            outcomes: [32.0; 2],
            exempt_bytes: budget / IDLE_SHARE,
        }
    }

    pub fn note(&mut self, was_reused: bool) {
        self.outcomes = self.outcomes.map(|count| count * 0.999);
        self.outcomes[usize::from(!was_reused)] += 1.0;
    }

    /// Floats that are not negative are ordered as their bits are.
    pub fn now(&self) -> u64 {
        self.held_seconds.to_bits()
    }

    /// When a block that goes idle now is due to leave memory.
    pub fn due(&self, was_reused: bool, bytes_per_token: f64) -> u64 {
        let [reused, wasted] = self.outcomes;
        let chance = if was_reused { 1.0 } else { reused / (reused + wasted) };
        (self.held_seconds + chance * self.costs.row_seconds / bytes_per_token).to_bits()
    }
}

impl<B: Backend> Pool<B> {
    /// Keeps this much memory promised from now on. False, with no change, if it is not free.
    pub fn set_floor(&mut self, bytes: u64) -> bool {
        let old = std::mem::replace(&mut self.floor_bytes, bytes);
        let is_set = self.account(0);
        if !is_set {
            self.floor_bytes = old;
        }
        is_set
    }

    /// Frees what it must and can, so that the budget holds `kv_bytes` more blocks and `other_bytes`.
    pub fn make_room(&mut self, kv_bytes: u64, other_bytes: u64) {
        self.evict_for(kv_bytes, other_bytes, Self::evict_any);
        self.account(0);
    }

    /// As [`Pool::make_room`], at the cost of idle blocks alone.
    pub fn drop_idle_for(&mut self, other_bytes: u64) {
        self.evict_for(0, other_bytes, Self::evict_idle);
        self.account(0);
    }

    /// Counts more open memory. False if nothing can make way for it.
    pub(crate) fn add_open(&mut self, bytes: u64) -> bool {
        self.evict_for(bytes, 0, Self::evict_any);
        let fits = self.account(bytes);
        self.open_bytes += if fits { bytes } else { 0 };
        fits
    }

    /// As [`Pool::add_open`], if idle blocks alone can make way for it and for `headroom`.
    pub(crate) fn add_open_if_free(&mut self, bytes: u64, headroom: u64) -> bool {
        let busy = self.resident_bytes() - self.blocks.totals().idle_resident;
        if (busy + bytes).max(self.floor_bytes) + headroom > self.block_memory.ceiling() {
            return false;
        }
        self.evict_for(bytes, headroom, Self::evict_idle);
        self.add_open(bytes)
    }

    pub(crate) fn remove_open(&mut self, bytes: u64) {
        self.open_bytes -= bytes;
    }

    /// Charges idle blocks for a pass, and lets go of those that are due.
    pub fn age_idle_pages(&mut self, costs: EvictionCosts) {
        self.policy.costs = costs;
        self.policy.held_seconds += costs.byte_seconds;
        while self.blocks.totals().idle_resident > self.policy.exempt_bytes
            && let Some(id) = self.blocks.first_idle(|entry| entry.block.is_some())
            && self.blocks[id].rank.0 <= self.policy.now()
        {
            self.drop_block(id);
        }
        self.tidy();
    }

    /// Brings the ledger up to date with the sequences that have ended.
    pub fn tidy(&mut self) {
        // A block that is in a stored file frees its space in the spill file.
        if self.spill.used_bytes() > 0 {
            self.finish_writes()
        } else {
            self.collect_written()
        };
        let is_full = self.layout.groups().iter().all(Group::is_full);
        let most = if is_full { MOST_IDLE_PAGES } else { MOST_IDLE_PAGES_OF_WHOLE_SEQUENCES };
        loop {
            let idle = self.index.idle_pages();
            let bytes = self.layout.bookkeeping_bytes(idle * PAGE_SLOTS) + self.index.score_bytes();
            if idle <= most && self.index_memory.resize(bytes).is_ok() {
                break;
            }
            let Some(id) = self.blocks.first_idle(|_| true) else { break };
            self.forget(id);
        }
        self.spill.punch_holes();
        if self.blocks.totals().streamed == 0 {
            self.reader = None;
            self.buffer_memory.claim(self.staging.len() as u64);
        }
        self.account(0);
    }

    /// Takes up to `bytes` of the blocks that every pass reads back into memory.
    pub fn reload(&mut self, mut bytes: u64) -> Result<()> {
        let smallest = self.layout.groups().iter().map(|group| group.block_bytes).min();
        if self.blocks.totals().streamed == 0 || Some(bytes) < smallest {
            return Ok(());
        }
        let entries = self.blocks.entries();
        let streamed = entries.filter(|(_, entry)| entry.readers > 0 && entry.block.is_none());
        let mut streamed: Vec<_> = streamed.map(|(id, entry)| (entry.page, id)).collect();
        streamed.sort_unstable();
        for &(_, id) in streamed.iter().rev() {
            let block_bytes = self.layout.groups()[id.group].block_bytes;
            let Some(left) = bytes.checked_sub(block_bytes) else { break };
            bytes = left;
            if self.account(block_bytes)
                && let Some(block) = self.copy_of(id)?
            {
                self.update(id, |entry| entry.block = Some(block.into()));
            }
        }
        self.account(0);
        Ok(())
    }

    pub(super) fn forget(&mut self, id: BlockId) {
        if self.blocks[id].block.is_some() {
            self.drop_block(id);
        }
        if self.blocks.get(id).is_some() {
            self.set_location(id, None);
        }
    }

    fn drop_block(&mut self, id: BlockId) {
        let was_wasted = self.update(id, |entry| {
            entry.block = None;
            entry.users == 0 && !entry.was_reused
        });
        if was_wasted && id.group == 0 {
            self.policy.note(false);
        }
    }

    fn promise_for(&self, more: u64) -> u64 {
        (self.resident_bytes() + more).max(self.floor_bytes)
    }

    /// Sizes the reservation for the blocks that there are, and `more`. Shrinking never fails.
    fn account(&mut self, more: u64) -> bool {
        let fits = self.block_memory.repromise(self.promise_for(more)).is_ok();
        self.block_memory.claim(self.resident_bytes() + if fits { more } else { 0 });
        fits
    }

    /// What it frees stays reserved meanwhile, so that no other thread takes it.
    fn evict_for(&mut self, kv_bytes: u64, other_bytes: u64, evict: fn(&mut Self) -> bool) {
        while self.promise_for(kv_bytes) + other_bytes > self.block_memory.ceiling()
            && self.resident_bytes() + kv_bytes > self.floor_bytes
            && evict(self)
        {}
    }

    fn evict_idle(&mut self) -> bool {
        let first = || self.blocks.first_idle(|entry| entry.block.is_some());
        let id = (self.blocks.totals().idle_resident > 0).then(first).flatten();
        id.map(|id| self.drop_block(id)).is_some()
    }

    fn evict_any(&mut self) -> bool {
        // A file that is written frees its memory, and its blocks need not be spilled.
        if self.evict_idle() || self.finish_writes() {
            return true;
        }
        let Some(id) = self.blocks.next_to_spill(self.free_spill_bytes()) else { return false };
        let is_saved = self.blocks[id].location.is_some() || self.spill(id);
        is_saved.then(|| self.drop_block(id)).is_some()
    }

    /// What the spill quota could still take, once it has lost the idle blocks.
    pub(super) fn free_spill_bytes(&self) -> u64 {
        match self.spill.fault {
            Some(_) => 0,
            None => self.spill.free_bytes() + self.blocks.totals().idle_spilled_on_disk,
        }
    }

    /// Writes a block to its spill file. Idle blocks give up their space in the quota and on the disk.
    fn spill(&mut self, id: BlockId) -> bool {
        let bytes = self.layout.groups()[id.group].saved_block_bytes();
        while self.spill.free_bytes() < bytes && self.unspill_idle() {}
        let mut written = self.write_to_spill(id);
        if written.is_err() && self.blocks.totals().idle_spilled_on_disk > 0 {
            while self.unspill_idle() {}
            written = self.write_to_spill(id);
        }
        match written {
            Ok(location) => self.set_location(id, Some(location)),
            Err(error) => {
                tracing::warn!("{error}");
                self.spill.fault = Some(error);
            }
        }
        self.spill.fault.is_none()
    }

    fn write_to_spill(&mut self, id: BlockId) -> Result<DiskLocation> {
        let Self { backend, layout, index, blocks, spill, meter, staging, .. } = self;
        let (entry, group) = (&blocks[id], &layout.groups()[id.group]);
        let previous = blocks.get(BlockId { key: index[id.key].parent, ..id });
        let previous = previous.and_then(|previous| previous.location.as_ref());
        let buffer = &mut staging[..group.saved_bytes];
        spill.write((id.group, entry.page), previous, buffer, |layer, buffer| {
            entry.save(&**backend, group, layer, meter, buffer).map(drop)
        })
    }

    fn unspill_idle(&mut self) -> bool {
        let id = self.blocks.first_idle(|entry| entry.location.is_some());
        id.map(|id| self.set_location(id, None)).is_some()
    }
}
