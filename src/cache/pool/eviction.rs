//! Which pages stay in memory, which go to the disk, and which are forgotten.

use super::Pool;
use crate::catalog::{Key, entry_bytes};
use crate::file::Place;
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;

/// Idle pages that are remembered, in memory or spilled.
const MOST_IDLE_PAGES: usize = 4096;
/// The latest idle pages keep this share of the budget whatever they cost, so that a change in the
/// requests can show that keeping pages has begun to pay.
const IDLE_SHARE: u64 = 16;

/// What memory and compute are worth at present.
#[derive(Debug, Clone, Copy, Default)]
pub struct EvictionCosts {
    /// What holding a byte adds to a pass, through the resident weights that it displaces.
    pub byte_seconds: f64,
    /// Computing one token of a prompt.
    pub row_seconds: f64,
}

/// An idle page stays until the cost of its memory adds up to the compute that it can be expected to save.
pub struct EvictionPolicy {
    costs: EvictionCosts,
    /// What holding one block has cost since the start.
    held_seconds: f64,
    /// Recent idle pages that were reused, and that were forgotten unused.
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

    /// When a page that goes idle now is due to leave memory.
    pub fn due(&self, was_reused: bool) -> u64 {
        let [reused, wasted] = self.outcomes;
        let chance = if was_reused { 1.0 } else { reused / (reused + wasted) };
        nanoseconds(self.held_seconds + chance * PAGE_SLOTS as f64 * self.costs.row_seconds)
    }
}

fn nanoseconds(seconds: f64) -> u64 {
    (seconds * 1e9) as u64
}

impl<B: Backend> Pool<B> {
    /// Keeps this much memory promised from now on. False, with no change, if there is no room.
    pub fn set_floor(&mut self, bytes: u64) -> bool {
        let floor = (bytes / self.layout.block_bytes) as usize;
        let old = std::mem::replace(&mut self.floor, floor);
        let is_set = self.account(0);
        if !is_set {
            self.floor = old;
        }
        is_set
    }

    /// Frees what it must and can, so that the budget has room for `blocks` more and for `bytes`.
    pub fn make_room(&mut self, blocks: usize, bytes: u64) {
        self.evict_for(blocks, bytes, Self::evict_any);
        self.account(0);
    }

    /// As [`Pool::make_room`], at the cost of idle pages alone.
    pub fn drop_idle_for(&mut self, bytes: u64) {
        self.evict_for(0, bytes, Self::evict_idle);
        self.account(0);
    }

    /// Counts more open blocks. False if there is no room for them.
    pub(crate) fn add_open(&mut self, blocks: usize) -> bool {
        self.evict_for(blocks, 0, Self::evict_any);
        let has_room = self.account(blocks);
        self.open += if has_room { blocks } else { 0 };
        has_room
    }

    pub(crate) fn remove_open(&mut self, blocks: usize) {
        self.open -= blocks;
    }

    /// Charges idle pages for a pass, and lets go of those that are due.
    pub fn age_idle_pages(&mut self, costs: EvictionCosts) {
        let (policy, block_bytes) = (&mut self.policy, self.layout.block_bytes);
        policy.costs = costs;
        policy.held_seconds += costs.byte_seconds * block_bytes as f64;
        let (now, free) = (nanoseconds(policy.held_seconds), policy.exempt_bytes / block_bytes);
        while self.catalog.census().idle_resident as u64 > free
            && let Some(key) = self.catalog.first_idle(|entry| entry.block.is_some())
            && self.catalog[key].rank.0 <= now
        {
            self.drop_block(key);
        }
        self.tidy();
    }

    /// Brings the books up to date with the sequences that have ended.
    pub fn tidy(&mut self) {
        loop {
            let census = self.catalog.census();
            let bytes =
                census.idle as u64 * entry_bytes(self.layout.layers) + census.score_bytes as u64;
            if census.idle <= MOST_IDLE_PAGES && self.catalog_memory.resize(bytes).is_ok() {
                break;
            }
            let Some(key) = self.catalog.first_idle(|_| true) else { break };
            self.forget(key);
        }
        self.spill.punch_holes();
        if self.catalog.census().streamed == 0 {
            self.reader = None;
            self.buffer_memory.claim(self.layout.saved_bytes as u64);
        }
        self.account(0);
    }

    /// Takes up to `bytes` of the pages that every pass reads back into memory.
    pub fn reload(&mut self, bytes: u64) -> Result<()> {
        let count = self.catalog.census().streamed.min((bytes / self.layout.block_bytes) as usize);
        if count == 0 {
            return Ok(());
        }
        let entries = self.catalog.entries();
        let streamed = entries.filter(|(_, entry)| entry.users > 0 && entry.block.is_none());
        let mut streamed: Vec<_> = streamed.map(|(key, entry)| (entry.index, key)).collect();
        streamed.sort_unstable();
        for &(_, key) in streamed.iter().rev().take(count) {
            if self.account(1)
                && let Some(block) = self.copy_of(key)?
            {
                self.catalog.update(key, |entry| entry.block = Some(block.into()));
            }
        }
        self.account(0);
        Ok(())
    }

    pub(super) fn forget(&mut self, key: Key) {
        if self.catalog[key].block.is_some() {
            self.drop_block(key);
        }
        if self.catalog.get(key).is_some() {
            self.set_place(key, None);
        }
    }

    fn drop_block(&mut self, key: Key) {
        let was_wasted = self.catalog.update(key, |entry| {
            entry.block = None;
            entry.users == 0 && !entry.was_reused
        });
        if was_wasted {
            self.policy.note(false);
        }
    }

    fn promise_for(&self, more_blocks: usize) -> u64 {
        (self.live_blocks() + more_blocks).max(self.floor) as u64 * self.layout.block_bytes
    }

    /// Sizes the reservation for the blocks that there are, and some more. Shrinking never fails.
    fn account(&mut self, more_blocks: usize) -> bool {
        let has_room = self.block_memory.repromise(self.promise_for(more_blocks)).is_ok();
        let blocks = self.live_blocks() + if has_room { more_blocks } else { 0 };
        self.block_memory.claim(blocks as u64 * self.layout.block_bytes);
        has_room
    }

    /// What it frees stays reserved meanwhile, so that no other thread takes it.
    fn evict_for(&mut self, blocks: usize, bytes: u64, evict: fn(&mut Self) -> bool) {
        while self.promise_for(blocks) + bytes > self.block_memory.ceiling()
            && self.live_blocks() + blocks > self.floor
            && evict(self)
        {}
    }

    fn evict_idle(&mut self) -> bool {
        let first = || self.catalog.first_idle(|entry| entry.block.is_some());
        let key = (self.catalog.census().idle_resident > 0).then(first).flatten();
        key.map(|key| self.drop_block(key)).is_some()
    }

    fn evict_any(&mut self) -> bool {
        if self.evict_idle() {
            return true;
        }
        let Some(key) = self.catalog.next_to_spill() else { return false };
        let is_saved = self.catalog[key].place.is_some() || self.spill(key);
        is_saved.then(|| self.drop_block(key)).is_some()
    }

    /// Writes a page to the spill file. Idle pages give up their room in the quota and on the disk.
    fn spill(&mut self, key: Key) -> bool {
        if self.spill.fault.is_some() || self.spill.room() == 0 && !self.unspill_idle() {
            return false;
        }
        let mut written = self.write_to_spill(key);
        if written.is_err() && self.catalog.census().idle_spilled > 0 {
            while self.unspill_idle() {}
            written = self.write_to_spill(key);
        }
        match written {
            Ok(place) => self.set_place(key, Some(place)),
            Err(error) => {
                tracing::warn!("{error}");
                self.spill.fault = Some(error);
            }
        }
        self.spill.fault.is_none()
    }

    fn write_to_spill(&mut self, key: Key) -> Result<Place> {
        let Self { backend, layout, catalog, spill, meter, staging, .. } = self;
        let entry = &catalog[key];
        let previous = catalog.get(entry.parent).and_then(|parent| parent.place.as_ref());
        spill.write(entry.index, previous, staging, |layer, buffer| {
            entry.save(&**backend, layout.shape, layer, meter, buffer).map(drop)
        })
    }

    fn unspill_idle(&mut self) -> bool {
        let key = self.catalog.first_idle(|entry| entry.place.is_some());
        key.map(|key| self.set_place(key, None)).is_some()
    }
}
