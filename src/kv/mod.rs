//! One sequence's keys and values: pages for each layer, allocated as they fill.

mod attending;

use std::rc::Rc;
use std::sync::Arc;

use crate::backend::{AttentionShape, Backend, PAGE_SLOTS};
use crate::error::Result;
use crate::memory::{Ledger, Reservation, Shortfall};
pub use attending::Attending;

/// The size of a model's cache.
#[derive(Debug, Clone, Copy)]
pub struct KvLayout {
    pub shape: AttentionShape,
    layers: usize,
    /// One page in every layer.
    page_bytes: u64,
}

impl KvLayout {
    pub fn new(backend: &impl Backend, shape: AttentionShape, layers: usize) -> Self {
        Self { shape, layers, page_bytes: backend.page_bytes(shape) * layers as u64 }
    }

    pub fn bytes(self, slots: usize) -> u64 {
        slots.div_ceil(PAGE_SLOTS) as u64 * self.page_bytes
    }

    pub fn bytes_per_slot(self) -> u64 {
        self.page_bytes / PAGE_SLOTS as u64
    }
}

pub struct KvCache<B: Backend> {
    backend: Rc<B>,
    layout: KvLayout,
    layers: Vec<Vec<B::Page>>,
    /// Positions that are stored for good. Slots beyond them hold drafts.
    len: usize,
    /// Pages up to this size were promised, so they cannot be refused.
    promised: Reservation,
    beyond_promise: Reservation,
}

impl<B: Backend> KvCache<B> {
    /// An empty cache that is sure to be able to grow to `slots`.
    pub fn new(
        backend: Rc<B>,
        layout: KvLayout,
        ledger: &Arc<Ledger>,
        slots: usize,
    ) -> Result<Self, Shortfall> {
        Ok(Self {
            backend,
            layout,
            layers: (0..layout.layers).map(|_| Vec::new()).collect(),
            len: 0,
            promised: ledger.promise(layout.bytes(slots))?,
            beyond_promise: ledger.empty(),
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn slots(&self) -> usize {
        self.layers[0].len() * PAGE_SLOTS
    }

    pub fn pages(&mut self, layer: usize) -> &mut [B::Page] {
        &mut self.layers[layer]
    }

    /// Promised slots that no position fills yet, after the next.
    pub fn unfilled_promise(&self) -> usize {
        let promised = (self.promised.bytes() / self.layout.page_bytes) as usize * PAGE_SLOTS;
        promised.saturating_sub(self.len + 1)
    }

    /// What holding `slots` takes from the budget, on top of the promise.
    pub fn bytes_beyond_promise(&self, slots: usize) -> u64 {
        self.layout.bytes(slots).saturating_sub(self.promised.bytes())
    }

    /// Makes room for `slots`. False if that is beyond the promise and the budget has no room.
    pub fn grow(&mut self, slots: usize) -> Result<bool> {
        if slots <= self.slots() {
            return Ok(true);
        }
        if self.beyond_promise.resize(self.bytes_beyond_promise(slots)).is_err() {
            return Ok(false);
        }
        self.promised.claim(self.layout.bytes(slots));
        for pages in &mut self.layers {
            while pages.len() * PAGE_SLOTS < slots {
                pages.push(self.backend.new_page(self.layout.shape)?);
            }
        }
        Ok(true)
    }

    /// Frees the pages that neither `slots` nor the stored positions need.
    pub fn shrink(&mut self, slots: usize) {
        let slots = slots.max(self.len);
        if slots >= self.slots() {
            return;
        }
        self.layers.iter_mut().for_each(|pages| pages.truncate(slots.div_ceil(PAGE_SLOTS)));
        self.promised.claim(self.layout.bytes(slots));
        self.beyond_promise.shrink(self.bytes_beyond_promise(slots));
    }

    /// Keeps the next `count` slots, which already lie where their positions belong.
    pub fn commit(&mut self, count: usize) {
        self.len += count;
    }

    /// Keeps a path through a draft tree, given as ascending slots, as the next positions.
    pub fn commit_path(&mut self, slots: impl IntoIterator<Item = usize>) {
        let mut moves: Vec<_> = slots.into_iter().zip(self.len..).collect();
        self.len += moves.len();
        moves.retain(|(from, to)| from != to);
        if !moves.is_empty() {
            for pages in &mut self.layers {
                self.backend.move_slots(self.layout.shape, pages, &moves);
            }
        }
    }
}
