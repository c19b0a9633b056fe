//! Every block that will not change again: where it is, who uses it, and its turn to be evicted.
//!
//! A block is *busy* while it has a user, and then *idle* until it is used again or forgotten.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::file::DiskLocation;
use super::index::Key;
use super::sectors::SectorLayout;
use super::{Block, Group, KvLayout};
use queuellm_backend::{Backend, EntryShape};
use queuellm_base::error::Result;
use queuellm_io::WeightFiles;

/// One group's keys and values for a page of tokens, or the recurrent state after them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockId {
    pub key: Key,
    pub group: usize,
}

/// When an idle block is due to go, and then its turn among those that are due together: a sequence's
/// pages go from the last to the first, so that what is left is still a prefix.
pub type Rank = (u64, Reverse<usize>);

pub struct BlockEntry<B: Backend> {
    /// Which page of its sequences it is.
    pub page: usize,
    pub block: Option<Block<B>>,
    pub location: Option<DiskLocation>,
    /// Counts the sequences, up to the one that computed it.
    pub maker: u64,
    pub users: u32,
    /// The users that attend to it in every pass.
    pub readers: u32,
    pub was_reused: bool,
    /// Of meaning while it is idle.
    pub rank: Rank,
}

impl<B: Backend> BlockEntry<B> {
    /// One with one user, that is nowhere yet.
    pub fn new(page: usize, maker: u64) -> Self {
        let rank = Rank::default();
        Self {
            page,
            block: None,
            location: None,
            maker,
            users: 1,
            readers: 0,
            was_reused: false,
            rank,
        }
    }

    /// Its only copy was damaged.
    pub fn is_lost(&self) -> bool {
        self.block.is_none() && self.location.is_none()
    }

    /// Fills `buffer` with one layer's page as it is saved. False if there is no sound copy.
    pub fn save(
        &self,
        backend: &B,
        group: &Group,
        layer: usize,
        meter: &WeightFiles,
        buffer: &mut [u8],
    ) -> Result<bool> {
        let Some(block) = &self.block else {
            let read = |location: &DiskLocation| {
                meter.metered(buffer.len(), true, || location.read(group, layer, buffer))
            };
            return Ok(self.location.as_ref().is_some_and(read));
        };
        let (page, padding) = buffer.split_at_mut(backend.saved_page_bytes(group.spec));
        padding.fill(0);
        backend.save_page(&block[layer], page)?;
        group.spec.entries().into_iter().for_each(|shape| SectorLayout::of(shape).spread(buffer));
        Ok(true)
    }

    /// Busy blocks leave memory in this order: those that need no write; those that no pass reads; those
    /// of which a pass reads only a selection; those that one sequence reads; full attention's before a
    /// window's, which will soon be freed anyway; and then the youngest sequence's, from its start, so
    /// that reads are long.
    fn spill_turn(&self, id: BlockId, group: &Group) -> SpillTurn {
        let is_read_whole = !group.spec.entries().is_some_and(EntryShape::is_selected);
        let (is_read, is_shared) = (self.readers > 0, self.readers > 1);
        let costs = [self.location.is_none(), is_read, is_read_whole, is_shared, !group.is_full()];
        (costs, Reverse(self.maker), self.page, id)
    }
}

type SpillTurn = ([bool; 5], Reverse<u64>, usize, BlockId);

/// The bytes of the blocks in each state: of memory, unless it says otherwise.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub busy_resident: u64,
    /// Of those, the ones that are on the disk too.
    pub busy_saved: u64,
    /// Not resident though they have readers, so that every pass reads them.
    pub streamed: u64,
    pub streamed_on_disk: u64,
    pub idle_resident: u64,
    pub idle_spilled_on_disk: u64,
}

impl Totals {
    fn count<B: Backend>(&mut self, entry: &BlockEntry<B>, group: &Group, sign: i64) {
        let (is_busy, is_resident) = (entry.users > 0, entry.block.is_some());
        let is_spilled = entry.location.as_ref().is_some_and(DiskLocation::is_spill);
        let is_streamed = entry.readers > 0 && !is_resident;
        let (memory, disk) = (group.block_bytes, group.saved_block_bytes());
        for (sum, counts, bytes) in [
            (&mut self.busy_resident, is_busy && is_resident, memory),
            (&mut self.busy_saved, is_busy && is_resident && entry.location.is_some(), memory),
            (&mut self.streamed, is_streamed, memory),
            (&mut self.streamed_on_disk, is_streamed, disk),
            (&mut self.idle_resident, !is_busy && is_resident, memory),
            (&mut self.idle_spilled_on_disk, !is_busy && is_spilled, disk),
        ] {
            *sum = sum.wrapping_add_signed(sign * i64::from(counts) * bytes as i64);
        }
    }
}

pub struct BlockTable<B: Backend> {
    layout: KvLayout,
    entries: BTreeMap<BlockId, Box<BlockEntry<B>>>,
    idle: BTreeSet<(Rank, BlockId)>,
    busy_resident: BTreeSet<SpillTurn>,
    totals: Totals,
}

impl<B: Backend> BlockTable<B> {
    pub fn new(layout: KvLayout) -> Self {
        let (entries, idle, busy_resident, totals) = Default::default();
        Self { layout, entries, idle, busy_resident, totals }
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn get(&self, id: BlockId) -> Option<&BlockEntry<B>> {
        self.entries.get(&id).map(Box::as_ref)
    }

    /// It is in memory or on the disk.
    pub fn has(&self, id: BlockId) -> bool {
        self.get(id).is_some_and(|entry| !entry.is_lost())
    }

    pub fn entries(&self) -> impl Iterator<Item = (BlockId, &BlockEntry<B>)> {
        self.entries.iter().map(|(&id, entry)| (id, &**entry))
    }

    pub fn take(&mut self, id: BlockId) -> Box<BlockEntry<B>> {
        let entry = self.entries.remove(&id).expect("a block that is named is in the table");
        let group = &self.layout.groups()[id.group];
        self.totals.count(&entry, group, -1);
        self.idle.remove(&(entry.rank, id));
        self.busy_resident.remove(&entry.spill_turn(id, group));
        entry
    }

    pub fn insert(&mut self, id: BlockId, entry: Box<BlockEntry<B>>) {
        let group = &self.layout.groups()[id.group];
        self.totals.count(&entry, group, 1);
        if entry.users == 0 {
            self.idle.insert((entry.rank, id));
        } else if entry.block.is_some() {
            self.busy_resident.insert(entry.spill_turn(id, group));
        }
        self.entries.insert(id, entry);
    }

    /// The idle block that is due first, among those that `is_wanted` accepts.
    pub fn first_idle(&self, is_wanted: impl Fn(&BlockEntry<B>) -> bool) -> Option<BlockId> {
        self.idle.iter().map(|&(_, id)| id).find(|&id| is_wanted(&self[id]))
    }

    /// Passes over blocks that would need more than `disk_bytes` written.
    pub fn next_to_spill(&self, disk_bytes: u64) -> Option<BlockId> {
        let groups = self.layout.groups();
        let fits = |group: &Group| group.saved_block_bytes() <= disk_bytes;
        let may_write = groups.iter().any(fits);
        let turns = self.busy_resident.iter().map(|&([needs_write, ..], .., id)| (needs_write, id));
        let mut turns = turns.take_while(|&(needs_write, _)| may_write || !needs_write);
        turns.find(|&(needs_write, id)| !needs_write || fits(&groups[id.group])).map(|(_, id)| id)
    }
}

impl<B: Backend> std::ops::Index<BlockId> for BlockTable<B> {
    type Output = BlockEntry<B>;

    fn index(&self, id: BlockId) -> &BlockEntry<B> {
        &self.entries[&id]
    }
}
