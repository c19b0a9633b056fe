//! What a pass can still write to of one sequence: its last page, those of a draft tree, and its
//! recurrent state.

use std::rc::Rc;

use super::recurrent::RecurrentState;
use super::sparse::Selection;
use super::{Block, KvLayout};
use queuellm_backend::{Backend, CacheSpec, PAGE_SLOTS};
use queuellm_base::error::Result;

/// What a pass needs of a sequence's cache.
#[derive(Debug, Clone, Copy, Default)]
pub struct Slots {
    /// How many slots the sequence will have filled.
    pub end: usize,
    /// How many of those hold draft tokens.
    pub nodes: usize,
}

impl Slots {
    pub fn plain(end: usize) -> Self {
        Self { end, nodes: 0 }
    }
}

/// Its owner accounts for its memory.
pub struct OpenPages<B: Backend> {
    backend: Rc<B>,
    pub(crate) layout: KvLayout,
    /// How many of the sequence's pages come before these, and how many these are.
    first_page: usize,
    count: usize,
    /// By attention group, layer and page.
    groups: Vec<Vec<Vec<B::Page>>>,
    pub(crate) state: Option<RecurrentState<B>>,
    /// What the latest indexer selected for the rows of this pass, by slot from `len` on.
    pub(crate) selections: Vec<Selection>,
    /// Likewise, the blocks of keys that later indexers select within.
    pub(crate) candidate_blocks: Vec<Selection>,
    /// Positions that are stored for good. Slots beyond them hold drafts.
    len: usize,
}

impl<B: Backend> OpenPages<B> {
    pub fn new(backend: Rc<B>, layout: KvLayout) -> Self {
        let layers = |count| (0..count).map(|_| Vec::new()).collect();
        let groups = layout.attention_groups().iter().map(|group| layers(group.layers)).collect();
        let state = layout.state_group().map(|group| RecurrentState::new(&layout.groups()[group]));
        Self {
            backend,
            layout,
            first_page: 0,
            count: 0,
            groups,
            state,
            selections: Vec::new(),
            candidate_blocks: Vec::new(),
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> u64 {
        self.bytes_after_growing(None)
    }

    /// The memory that it would hold after [`OpenPages::shrink`] and [`OpenPages::grow`].
    pub fn bytes_for(&self, slots: Slots) -> u64 {
        let (layout, has_state) = (&self.layout, slots.end.max(self.len) > 0);
        self.pages_for(slots) as u64 * layout.page_bytes()
            + u64::from(has_state) * layout.state_bytes()
            + slots.nodes as u64 * layout.node_bytes()
    }

    /// The memory that it would hold after [`OpenPages::grow`] alone.
    pub fn bytes_after_growing(&self, slots: Option<Slots>) -> u64 {
        let pages = slots.map_or(0, |slots| self.pages_for(slots)).max(self.count);
        let Slots { end, nodes } = slots.unwrap_or_default();
        let state = self.state.as_ref().map_or(0, |state| {
            let states = usize::from(end > 0 || !state.live.is_empty()) + state.snapshots.len();
            states as u64 * self.layout.state_bytes()
                + state.logged_nodes().max(nodes) as u64 * self.layout.node_bytes()
        });
        pages as u64 * self.layout.page_bytes() + state
    }

    fn pages_for(&self, slots: Slots) -> usize {
        KvLayout::pages(slots.end.max(self.len)) - self.first_page
    }

    pub fn grow(&mut self, slots: Slots) -> Result<()> {
        while self.count < self.pages_for(slots) {
            let groups = self.layout.attention_groups().iter();
            let blocks = groups.map(|group| self.backend.new_pages(group.spec, group.layers));
            self.push(blocks.collect::<Result<_>>()?);
        }
        let state = self.state.as_mut().filter(|_| slots.end > 0);
        state.map_or(Ok(()), |state| state.grow(&self.backend, slots.nodes))
    }

    /// Frees what neither `slots` nor the stored positions need.
    pub fn shrink(&mut self, slots: Slots) {
        (self.selections, self.candidate_blocks) = Default::default();
        self.count = self.count.min(self.pages_for(slots));
        self.groups.iter_mut().flatten().for_each(|pages| pages.truncate(self.count));
        self.state.iter_mut().for_each(|state| state.shrink(slots.nodes));
    }

    /// Keeps the next `count` slots, which already lie where their positions belong.
    pub fn commit(&mut self, count: usize) {
        self.len += count;
        (self.selections, self.candidate_blocks) = Default::default();
    }

    /// Keeps a path through a draft tree, given as ascending slots, as the next positions.
    pub fn commit_path(&mut self, slots: impl IntoIterator<Item = usize>) {
        let (slots, base) = (Vec::from_iter(slots), self.first_page * PAGE_SLOTS);
        if let Some(state) = &mut self.state {
            state.commit_path(&self.backend, self.len, &slots);
        }
        let moves = slots.iter().map(|slot| slot - base).zip(self.len - base..);
        let moves = Vec::from_iter(moves.filter(|(from, to)| from != to));
        self.commit(slots.len());
        for (index, &(group, layer)) in
            self.layout.caches().iter().enumerate().filter(|_| !moves.is_empty())
        {
            match self.layout.groups()[group].spec {
                CacheSpec::Attention(shape) => {
                    self.backend.move_slots(shape, &mut self.groups[group][layer], &moves)
                }
                CacheSpec::Entries(shape) => {
                    let ends_pool =
                        |&&(_, to): &&(usize, usize)| (base + to + 1).is_multiple_of(shape.pool);
                    let moves =
                        moves.iter().filter(ends_pool).map(|&(from, to)| (from, shape.place(to)));
                    let mut pages = std::mem::take(&mut self.groups[group][layer]);
                    let drafts = self
                        .layout
                        .draft_cache(index)
                        .map(|(group, layer)| &self.groups[group][layer][..]);
                    self.backend.copy_entries(shape, drafts, &Vec::from_iter(moves), &mut pages);
                    self.groups[group][layer] = pages;
                }
                CacheSpec::Recurrent(_) => {}
            }
        }
    }

    /// As [`OpenPages::pages`], to read.
    pub(crate) fn held_pages(&self, (group, layer): (usize, usize)) -> (usize, &[B::Page]) {
        (self.first_page, &self.groups[group][layer])
    }

    /// The index of the first page, and one layer's pages.
    pub(crate) fn pages(&mut self, (group, layer): (usize, usize)) -> (usize, &mut [B::Page]) {
        (self.first_page, &mut self.groups[group][layer])
    }

    /// Frees everything, and goes on after so many full pages that are held elsewhere.
    pub(crate) fn restart_after(&mut self, pages: usize) {
        *self = Self::new(Rc::clone(&self.backend), self.layout.clone());
        (self.first_page, self.len) = (pages, pages * PAGE_SLOTS);
    }

    /// Adds a page, as a block for each attention group.
    pub(crate) fn push(&mut self, blocks: Vec<Vec<B::Page>>) {
        let layers = self.groups.iter_mut().flatten();
        layers.zip(blocks.into_iter().flatten()).for_each(|(pages, page)| pages.push(page));
        self.count += 1;
    }

    /// Hands over the first page, as a block for each attention group.
    pub(crate) fn take_first(&mut self) -> Vec<Block<B>> {
        (self.first_page, self.count) = (self.first_page + 1, self.count - 1);
        let first = |layers: &mut Vec<Vec<_>>| layers.iter_mut().map(|it| it.remove(0)).collect();
        self.groups.iter_mut().map(first).collect()
    }
}
