//! A model's layers, in groups that cache alike, and the bytes that a sequence takes in them.

use std::ops::Range;
use std::sync::Arc;

use super::reader;
use super::resume_points::PAGES_AFTER_POINT;
use super::sectors::SectorLayout;
use queuellm_backend::{
    AttentionShape, Backend, CacheSpec, EntryPurpose, EntryShape, PAGE_SLOTS, SPAN_PAGES,
};
use queuellm_base::disk::ALIGNMENT;

/// The most pages, and about the most bytes, in one read.
const SHARD_PAGES: usize = 32;
const SHARD_BYTES: usize = 4 << 20;
/// Reads of entries are smaller, since their sectors lie apart and many must be under way at once.
const SECTOR_READ_BYTES: usize = 256 << 10;
/// A page in the prefix index with its tokens, and a block in the block table and in a pass's lists.
const NODE_BYTES: usize = 448 + 4 * PAGE_SLOTS;
const ENTRY_BYTES: usize = 320;

/// Layers whose pages have one size and one lifetime. A *block* is one page of each of them.
#[derive(Debug, Clone, Copy)]
pub struct Group {
    /// That of its first layer.
    pub spec: CacheSpec,
    pub layers: usize,
    /// A block in memory.
    pub block_bytes: u64,
    /// One layer's page on disk, padded for direct I/O.
    pub saved_bytes: usize,
}

impl Group {
    pub fn is_recurrent(&self) -> bool {
        matches!(self.spec, CacheSpec::Recurrent(_))
    }

    pub fn window(&self) -> Option<usize> {
        match self.spec {
            CacheSpec::Attention(shape) => shape.window,
            CacheSpec::Entries(shape) => shape.window,
            CacheSpec::Recurrent(_) => None,
        }
    }

    /// It needs every page of a sequence.
    pub fn is_full(&self) -> bool {
        !self.is_recurrent() && self.window().is_none()
    }

    /// The first page that attention reads from this position on.
    pub(crate) fn first_page(&self, position: usize) -> usize {
        let first = self.window().map_or(0, |window| (position + 1).saturating_sub(window));
        first / (SPAN_PAGES * PAGE_SLOTS) * SPAN_PAGES
    }

    /// The full pages that a sequence of this length still reads.
    pub(crate) fn sealed_pages(&self, len: usize) -> Range<usize> {
        let end = len / PAGE_SLOTS;
        if self.is_recurrent() { end..end } else { self.first_page(len).min(end)..end }
    }

    /// The most blocks that a sequence holds on its way to so many slots, a token at a time.
    fn most_blocks(&self, slots: usize) -> usize {
        let reach = |window: usize| window.saturating_add(SPAN_PAGES * PAGE_SLOTS - 1);
        match self.is_recurrent() {
            true => slots.min(1),
            false => KvLayout::pages(self.window().map_or(slots, reach).min(slots)),
        }
    }

    pub(crate) fn saved_block_bytes(&self) -> u64 {
        self.saved_bytes as u64 * self.layers as u64
    }

    /// The bytes of a saved page that one checksum covers: the least that is ever read of it.
    pub(crate) fn checked_bytes(&self) -> usize {
        if self.spec.entries().is_some() { ALIGNMENT } else { self.saved_bytes }
    }

    /// Those of a saved block.
    pub(crate) fn checksums(&self) -> usize {
        self.layers * (self.saved_bytes / self.checked_bytes())
    }

    /// A shard is what one read fetches: this many pages of one layer, from a multiple of it.
    pub(crate) fn shard_pages(&self) -> usize {
        (SHARD_BYTES / self.saved_bytes).clamp(1, SHARD_PAGES).next_multiple_of(SPAN_PAGES)
    }

    fn takes(&self, spec: CacheSpec) -> bool {
        match (self.spec, spec) {
            (CacheSpec::Attention(own), CacheSpec::Attention(other)) => {
                own == AttentionShape { heads: own.heads, scale: own.scale, ..other }
            }
            (own, other) => own == other,
        }
    }
}

#[derive(Debug, Clone)]
pub struct KvLayout {
    /// Full attention first, then windows from the longest, and then recurrent state.
    groups: Arc<[Group]>,
    /// Each cache's group, and its place in that, in the order in which a pass uses them.
    caches: Arc<[(usize, usize)]>,
    /// For each cache of pooled entries, one that has a slot for every node of a draft tree. Several nodes
    /// can end the same pool, and their entries wait there until one path is accepted.
    draft_caches: Arc<[Option<(usize, usize)>]>,
    /// Each layer's first cache. Empty if every layer has just one.
    first_caches: Arc<[usize]>,
    /// What the recurrent layers log of one draft token.
    node_bytes: u64,
}

impl KvLayout {
    /// There is a spec for every cache. Recurrent ones must all be alike.
    pub fn new(backend: &impl Backend, specs: &[CacheSpec]) -> Self {
        let mut groups: Vec<Group> = Vec::new();
        let draft_spec = |spec: &CacheSpec| {
            let shape = spec.entries().filter(|shape| shape.pool > 1)?;
            let purpose = EntryPurpose::Staged;
            Some(CacheSpec::Entries(EntryShape { pool: 1, window: Some(1), purpose, ..shape }))
        };
        for spec in specs.iter().copied().chain(specs.iter().filter_map(draft_spec)) {
            if !groups.iter().any(|group| group.takes(spec)) {
                let saved_bytes = match spec {
                    CacheSpec::Entries(shape) => SectorLayout::of(shape).saved_bytes(),
                    _ => backend.saved_page_bytes(spec).next_multiple_of(ALIGNMENT),
                };
                groups.push(Group { spec, layers: 0, block_bytes: 0, saved_bytes });
            }
        }
        groups.sort_by_key(|group| (group.is_recurrent(), group.window().map(std::cmp::Reverse)));
        assert!(groups.iter().filter(|it| it.is_recurrent()).count() < 2, "states differ");
        let mut place = |spec: CacheSpec| {
            let group = groups.iter().position(|group| group.takes(spec)).expect("it was added");
            groups[group].layers += 1;
            (group, groups[group].layers - 1)
        };
        let caches = specs.iter().copied().map(&mut place).collect();
        let draft_caches = specs.iter().map(|spec| draft_spec(spec).map(&mut place)).collect();
        let mut node_bytes = 0;
        for group in &mut groups {
            group.block_bytes = backend.slab_bytes(group.spec, group.layers);
            if let CacheSpec::Recurrent(shape) = group.spec {
                node_bytes = group.layers as u64 * backend.rows_bytes(shape.input_width());
            }
        }
        Self {
            groups: groups.into(),
            caches,
            draft_caches,
            first_caches: Arc::default(),
            node_bytes,
        }
    }

    /// For a model whose layers have any number of caches, given the first of each.
    pub fn with_first_caches(self, first_caches: &[usize]) -> Self {
        Self { first_caches: first_caches.into(), ..self }
    }

    /// For a simulation, with groups in the order that [`KvLayout::new`] gives.
    pub fn of_groups(groups: &[Group]) -> Self {
        let places = |(index, group): (usize, &Group)| (0..group.layers).map(move |at| (index, at));
        let caches = groups.iter().enumerate().flat_map(places).collect();
        let (draft_caches, first_caches) = Default::default();
        Self { groups: groups.into(), caches, draft_caches, first_caches, node_bytes: 0 }
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The first groups: all but that of recurrent state.
    pub(crate) fn attention_groups(&self) -> &[Group] {
        &self.groups[..self.state_group().unwrap_or(self.groups.len())]
    }

    pub(crate) fn state_group(&self) -> Option<usize> {
        self.groups.iter().position(Group::is_recurrent)
    }

    pub(crate) fn caches(&self) -> &[(usize, usize)] {
        &self.caches
    }

    pub(crate) fn draft_cache(&self, cache: usize) -> Option<(usize, usize)> {
        self.draft_caches[cache]
    }

    /// Past the last layer, this is the number of caches.
    pub(crate) fn first_cache(&self, layer: usize) -> usize {
        match self.first_caches.is_empty() {
            true => layer,
            false => self.first_caches.get(layer).copied().unwrap_or(self.caches.len()),
        }
    }

    /// The pages of one layer that so many slots fill.
    pub fn pages(slots: usize) -> usize {
        slots.div_ceil(PAGE_SLOTS)
    }

    fn sum(&self, blocks: impl Fn(&Group) -> usize) -> u64 {
        self.groups.iter().map(|group| blocks(group) as u64 * group.block_bytes).sum()
    }

    /// The most that a sequence holds on its way to so many slots, a token at a time.
    pub fn bytes(&self, slots: usize) -> u64 {
        self.sum(|group| group.most_blocks(slots))
    }

    /// What a sequence of this length holds in full pages, which can be shared and spilled.
    pub fn sealed_bytes(&self, len: usize) -> u64 {
        self.sum(|group| group.sealed_pages(len).len())
    }

    /// The most that a sequence of length `len` adds to [`KvLayout::sealed_bytes`] on its way to so many
    /// slots, if others go on holding all that its windows move past.
    pub fn growth_bytes(&self, len: usize, slots: usize) -> u64 {
        let pages = Self::pages(slots) - len / PAGE_SLOTS;
        self.sum(|group| if group.is_recurrent() { 1 } else { group.most_blocks(slots).min(pages) })
    }

    /// What a pass writes to, if it takes a sequence of length `len` to so many slots.
    pub fn open_bytes(&self, len: usize, slots: usize) -> u64 {
        let slots = slots.max(len);
        let pages = Self::pages(slots) - len / PAGE_SLOTS;
        pages as u64 * self.page_bytes() + u64::from(slots > 0) * self.state_bytes()
    }

    /// What any sequence needs in memory for one more token.
    pub fn least_open_bytes(&self) -> u64 {
        self.page_bytes() + self.state_bytes()
    }

    /// One page of every layer that attends.
    pub fn page_bytes(&self) -> u64 {
        self.sum(|group| usize::from(!group.is_recurrent()))
    }

    /// One page of every layer that sees the whole context: how a long sequence grows.
    pub fn full_page_bytes(&self) -> u64 {
        self.sum(|group| usize::from(group.is_full()))
    }

    pub fn state_bytes(&self) -> u64 {
        self.sum(|group| usize::from(group.is_recurrent()))
    }

    /// Whether a kept prompt has its windows' pages throughout, and not only at its end. With pools,
    /// those pages are many times the size of the entries that they lead to.
    pub(crate) fn keeps_whole_windows(&self) -> bool {
        self.groups.iter().all(|group| group.spec.entries().is_none_or(|shape| shape.pool == 1))
    }

    /// The most pages that a window keeps of a prompt so long.
    pub(crate) fn kept_window_pages(&self, group: &Group, prompt: usize) -> usize {
        match self.keeps_whole_windows() {
            true => Self::pages(prompt),
            false => (group.most_blocks(prompt) + PAGES_AFTER_POINT).min(Self::pages(prompt)),
        }
    }

    /// What a draft token takes beside its slots.
    pub fn node_bytes(&self) -> u64 {
        self.node_bytes
    }

    /// What a token takes in a pass.
    pub fn bytes_per_slot(&self) -> u64 {
        self.page_bytes() / PAGE_SLOTS as u64
    }

    /// The memory that writing so many bytes of spill is sure to free.
    pub fn freed_by_spilling(&self, disk_bytes: u64) -> u64 {
        let groups = self.attention_groups();
        // Blocks of several sizes can leave a gap that the next one does not fit.
        let largest =
            groups.iter().map(Group::saved_block_bytes).max().filter(|_| self.groups.len() > 1);
        let usable = disk_bytes.saturating_sub(largest.unwrap_or(0));
        let freed =
            |group: &Group| (usable / group.saved_block_bytes()).saturating_mul(group.block_bytes);
        groups.iter().map(freed).min().unwrap_or(0)
    }

    /// What a sequence of so many slots must hold in memory, if it has the spill quota to itself.
    /// Windows hold on to the first `retained` slots.
    pub fn least_resident_bytes(&self, slots: usize, retained: usize, spill_quota: u64) -> u64 {
        let blocks = |group: &Group| match group.is_recurrent() {
            true => 1,
            false => (group.most_blocks(slots) + self.kept_window_pages(group, retained))
                .min(Self::pages(slots)),
        };
        let bytes = self.sum(blocks).saturating_sub(self.freed_by_spilling(spill_quota));
        bytes.max(self.least_open_bytes())
    }

    /// What it takes to know where so many slots are, apart from their prompt scores.
    pub fn bookkeeping_bytes(&self, slots: usize) -> u64 {
        let checksums = size_of::<u64>() * self.groups.iter().map(Group::checksums).sum::<usize>();
        (Self::pages(slots) * (NODE_BYTES + ENTRY_BYTES * self.groups.len() + checksums)) as u64
    }

    /// The buffers through which pages go to the disk and come back.
    pub fn buffer_bytes(&self) -> u64 {
        reader::memory_bytes(self) + self.staging_bytes() as u64
    }

    /// The largest saved page.
    pub(crate) fn staging_bytes(&self) -> usize {
        self.groups.iter().map(|group| group.saved_bytes).fold(0, usize::max)
    }

    /// The largest read of whole pages.
    pub(crate) fn shard_bytes(&self) -> usize {
        let groups = self.groups.iter().filter(|group| group.spec.attention().is_some());
        groups.map(|group| group.shard_pages() * group.saved_bytes).fold(0, usize::max)
    }

    /// The largest read of entries. It holds a page, or all the inputs of a pool.
    pub(crate) fn sector_read_bytes(&self) -> usize {
        let bytes = |group: &Group| {
            let reach = group.window().filter(|_| {
                group.spec.entries().is_some_and(|it| it.purpose == EntryPurpose::Staged)
            });
            let pages = Self::pages(reach.unwrap_or(0)) + 1;
            (pages * group.saved_bytes)
                .max((SHARD_PAGES * group.saved_bytes).min(SECTOR_READ_BYTES))
        };
        self.groups
            .iter()
            .filter(|group| group.spec.entries().is_some())
            .map(bytes)
            .fold(0, usize::max)
    }
}
