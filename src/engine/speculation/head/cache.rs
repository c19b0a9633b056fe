//! What a draft head has of one request: its KV, and the target's states that it has yet to read.
//!
//! States exist only for the rows that this process has computed, and only the latest are kept. The
//! head reads on as if the missing tokens were not there, which can only make its guesses worse.

use std::rc::Rc;
use std::sync::Arc;

use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_cache::{KvLayout, OpenPages, Slots};
use queuellm_text::TokenId;

use super::states::StateList;
use crate::speculation::proposer::ModelCache;

/// A context's first tokens are attention sinks, so they are the last to be dropped.
const OPENING_TOKENS: usize = 4;

/// How many of the first tokens a request keeps, among `most` unread ones.
pub fn opening_tokens(most: usize) -> usize {
    OPENING_TOKENS.min(most / 4)
}

pub struct HeadCache<B: Backend> {
    pub kv: OpenPages<B>,
    /// The parents of the tree slots that it has read since the root.
    pub parents: Vec<u32>,
    /// The unread tokens, each with the target's state before it. Once the root has been read, the
    /// head's own state after the root and after each tree slot.
    pub states: StateList,
    pub has_read_root: bool,
    /// The position of the first row of the target whose state it has not had.
    pub next_position: usize,
    kv_memory: Reservation,
}

impl<B: Backend> ModelCache for HeadCache<B> {
    fn bytes(&self) -> u64 {
        self.kv_memory.bytes() + self.states.held_bytes()
    }
}

impl<B: Backend> HeadCache<B> {
    /// States are on the host, and KV is in the `working` account.
    pub fn new(
        backend: &Rc<B>,
        layout: &KvLayout,
        state_width: usize,
        [host, working]: [&Arc<Ledger>; 2],
    ) -> Self {
        Self {
            kv: OpenPages::new(Rc::clone(backend), layout.clone()),
            parents: Vec::new(),
            states: StateList::new(state_width, host.empty()),
            has_read_root: false,
            next_position: 0,
            kv_memory: working.empty(),
        }
    }

    /// Keeps the target's state at a position, with the token that follows it. Older ones make way
    /// beyond `most` of them, or beyond the budget.
    pub fn keep(&mut self, position: usize, next: TokenId, state: &[f32], most: usize) {
        if !crate::scoring::all_finite(state) {
            return;
        }
        let len = self.states.len();
        if len >= most || !self.states.reserve(len + 1) {
            if len == 0 {
                return;
            }
            let opening = if self.kv.len() == 0 { opening_tokens(len) } else { 0 };
            self.states.remove(opening..opening + len.div_ceil(4));
        }
        self.states.push(next, state);
        self.next_position = position + 1;
    }

    /// Makes room to read so many more nodes of a tree, or else its root. False if the budget has none.
    pub fn grow(&mut self, nodes: usize) -> Result<bool> {
        let nodes = if self.has_read_root { self.parents.len() + nodes } else { 0 };
        let unread = if self.has_read_root { 0 } else { self.states.len() };
        let slots = Slots { end: self.kv.len() + unread + nodes, nodes };
        let has_room = self.states.reserve(nodes + 1)
            && self.kv_memory.resize(self.kv.bytes_after_growing(Some(slots))).is_ok();
        if has_room { self.kv.grow(slots).map(|()| true) } else { Ok(false) }
    }

    /// Starts again from the unread tokens. The states behind its KV are gone, so none of it can move.
    pub fn forget(&mut self, backend: &Rc<B>, layout: &KvLayout) {
        self.kv = OpenPages::new(Rc::clone(backend), layout.clone());
        self.kv_memory.shrink(0);
    }

    /// Drops the tree, confirmed or not: the target's own states are better than the head's.
    pub fn drop_tree(&mut self) {
        if std::mem::take(&mut self.has_read_root) {
            self.states.clear();
            self.kv.commit_path([]);
            let nodes = std::mem::take(&mut self.parents).len();
            self.kv.shrink(Slots { end: self.kv.len() + nodes, nodes });
            self.kv_memory.shrink(self.kv.bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_backend::cpu::Cpu;

    /// The tokens that are left of 100, of which `most` may be kept in a budget of so many bytes.
    fn kept(most: usize, budget: u64) -> Vec<TokenId> {
        const WIDTH: usize = 8190;
        let (cpu, ledger) = (Rc::new(Cpu::new(1, None).unwrap()), Ledger::new(budget));
        let mut cache = HeadCache::new(&cpu, &KvLayout::of_groups(&[]), WIDTH, [&ledger; 2]);
        for token in 0..100 {
            cache.keep(token as usize, token, &[token as f32 - 0.5; WIDTH], most);
            cache.keep(token as usize, 999, &[f32::NAN; WIDTH], most);
        }
        assert_eq!(ledger.promised(), cache.bytes());
        let read = |index| {
            let mut state = Vec::new();
            let token = cache.states.read(index, &mut state);
            assert_eq!(state, [token as f32 - 0.5; WIDTH]);
            token
        };
        (0..cache.states.len()).map(read).collect()
    }

    #[test]
    fn the_opening_and_the_latest_states_stay_within_the_limit_and_the_budget() {
        assert_eq!(kept(128, 1 << 30), Vec::from_iter(0..100));
        assert_eq!(kept(16, 1 << 30), Vec::from_iter((0..4).chain(88..100)));
        assert_eq!(kept(128, 100 << 10), [0, 97, 98, 99]);
        assert_eq!(kept(128, 100), [0; 0]);
    }
}
