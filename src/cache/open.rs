//! The pages of a sequence that can still be written to: its last one, and those of a draft tree.

use std::rc::Rc;

use super::{Block, KvLayout};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;

/// Its owner accounts for its memory.
pub struct OpenPages<B: Backend> {
    backend: Rc<B>,
    layout: KvLayout,
    /// How many of the sequence's pages come before these.
    first_page: usize,
    layers: Vec<Vec<B::Page>>,
    /// Positions that are stored for good. Slots beyond them hold drafts.
    len: usize,
}

impl<B: Backend> OpenPages<B> {
    pub fn new(backend: Rc<B>, layout: KvLayout) -> Self {
        let layers = (0..layout.layers).map(|_| Vec::new()).collect();
        Self { backend, layout, first_page: 0, layers, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The pages that each layer has.
    pub fn pages(&self) -> usize {
        self.layers[0].len()
    }

    /// The pages that it takes to hold the sequence's first `slots`.
    pub fn pages_for(&self, slots: usize) -> usize {
        KvLayout::pages(slots.max(self.len)) - self.first_page
    }

    pub fn grow(&mut self, slots: usize) -> Result<()> {
        while self.pages() < self.pages_for(slots) {
            self.push(new_block(&*self.backend, self.layout)?);
        }
        Ok(())
    }

    /// Frees the pages that neither `slots` nor the stored positions need.
    pub fn shrink(&mut self, slots: usize) {
        let count = self.pages_for(slots);
        self.layers.iter_mut().for_each(|pages| pages.truncate(count));
    }

    /// Keeps the next `count` slots, which already lie where their positions belong.
    pub fn commit(&mut self, count: usize) {
        self.len += count;
    }

    /// Keeps a path through a draft tree, given as ascending slots, as the next positions.
    pub fn commit_path(&mut self, slots: impl IntoIterator<Item = usize>) {
        let base = self.first_page * PAGE_SLOTS;
        let slots = slots.into_iter().map(|slot| slot - base);
        let mut moves: Vec<_> = slots.zip(self.len - base..).collect();
        self.len += moves.len();
        moves.retain(|(from, to)| from != to);
        if !moves.is_empty() {
            for pages in &mut self.layers {
                self.backend.move_slots(self.layout.shape, pages, &moves);
            }
        }
    }

    /// The index of the first page, and the pages.
    pub(crate) fn layer(&mut self, layer: usize) -> (usize, &mut [B::Page]) {
        (self.first_page, &mut self.layers[layer])
    }

    /// Frees every page, and goes on after so many full pages that are held elsewhere.
    pub(crate) fn restart_after(&mut self, pages: usize) {
        self.layers.iter_mut().for_each(Vec::clear);
        (self.first_page, self.len) = (pages, pages * PAGE_SLOTS);
    }

    pub(crate) fn push(&mut self, block: Vec<B::Page>) {
        self.layers.iter_mut().zip(block).for_each(|(pages, page)| pages.push(page));
    }

    /// Hands over the first page of every layer.
    pub(crate) fn take_first(&mut self) -> Block<B> {
        self.first_page += 1;
        self.layers.iter_mut().map(|pages| pages.remove(0)).collect()
    }
}

pub fn new_block<B: Backend>(backend: &B, layout: KvLayout) -> Result<Vec<B::Page>> {
    (0..layout.layers).map(|_| backend.new_page(layout.shape)).collect()
}
