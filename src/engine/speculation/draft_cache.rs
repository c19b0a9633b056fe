//! What the draft model has read of one request: its opening, and a window up to its end.

use std::rc::Rc;
use std::sync::Arc;

use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_cache::{KvLayout, OpenPages, Slots};
use queuellm_text::TokenId;

use super::proposer::ModelCache;

/// A context's first tokens are attention sinks, so they are never skipped.
const OPENING_TOKENS: usize = 4;

pub struct DraftCache<B: Backend> {
    pub kv: OpenPages<B>,
    /// The parents of the tree slots that it has read since the root.
    pub parents: Vec<u32>,
    /// The tokens between the opening and the window. The draft reads on as if they were not there.
    pub skipped: usize,
    memory: Reservation,
}

impl<B: Backend> ModelCache for DraftCache<B> {
    fn bytes(&self) -> u64 {
        self.memory.bytes()
    }
}

impl<B: Backend> DraftCache<B> {
    pub fn new(backend: &Rc<B>, layout: &KvLayout, ledger: &Arc<Ledger>, skipped: usize) -> Self {
        let kv = OpenPages::new(Rc::clone(backend), layout.clone());
        Self { kv, parents: Vec::new(), skipped, memory: ledger.empty() }
    }

    /// How many of a request's tokens it sees.
    pub fn seen(&self, tokens: &[TokenId]) -> usize {
        tokens.len() - self.skipped
    }

    /// The tokens that it sees and has not read.
    pub fn unread<'a>(&self, tokens: &'a [TokenId]) -> impl Iterator<Item = TokenId> + use<'a, B> {
        let skipped = self.skipped;
        let token = move |at: usize| tokens[if at < OPENING_TOKENS { at } else { at + skipped }];
        (self.kv.len()..self.seen(tokens)).map(token)
    }

    /// Grows to hold `slots`. False if the budget has no memory for that.
    pub fn grow(&mut self, slots: Slots) -> Result<bool> {
        if self.memory.resize(self.kv.bytes_after_growing(Some(slots))).is_err() {
            return Ok(false);
        }
        self.kv.grow(slots).map(|()| true)
    }

    pub fn shrink(&mut self, slots: Slots) {
        self.kv.shrink(slots);
        self.memory.shrink(self.kv.bytes());
    }
}
