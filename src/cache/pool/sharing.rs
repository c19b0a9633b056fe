//! Finds the pages that a sequence begins with, and counts who holds each block.

use std::cmp::Reverse;
use std::ops::Range;

use super::Pool;
use crate::block_table::{BlockEntry, BlockId};
use crate::index::Key;
use crate::scores::Scores;
use crate::{Block, Group, KvLayout};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_text::TokenId;

/// The pages that hold the start of some tokens. The last may hold other tokens too.
#[derive(Default)]
pub struct Match {
    pub pages: Vec<Key>,
    pub tokens: usize,
    /// How many of those have the scores that were asked for.
    pub scored: usize,
}

/// Pages and blocks that stay until [`Pool::release_all`].
#[derive(Default)]
pub struct Held {
    pub pages: Vec<Key>,
    pub blocks: Vec<BlockId>,
}

/// What becomes of a block when its last user lets go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Afterwards {
    /// It is forgotten, unless it has been reused before.
    Forget,
    /// It stays only in the share of the budget that idle blocks have for nothing.
    Spare,
    /// It stays for as long as it is worth its memory.
    Remember,
}

/// The lengths that a sequence may go on from.
#[derive(Clone, Copy)]
pub struct Reach {
    pub limit: usize,
    /// They are multiples of this.
    pub step: usize,
    /// A windowed layer must have the blocks behind its window too.
    pub has_whole_windows: bool,
}

impl Reach {
    pub fn up_to(limit: usize) -> Self {
        Self { limit, step: 1, has_whole_windows: false }
    }

    fn pages(self, group: &Group, len: usize) -> Range<usize> {
        let needed = pages_to_resume(group, len);
        if self.has_whole_windows { 0..needed.end } else { needed }
    }
}

/// The pages whose blocks an attention group needs, to go on from a length.
pub(super) fn pages_to_resume(group: &Group, len: usize) -> Range<usize> {
    group.sealed_pages(len).start..KvLayout::pages(len)
}

impl<B: Backend> Pool<B> {
    pub fn shares_prefixes(&self) -> bool {
        self.root.is_some()
    }

    pub(crate) fn stores_prefixes(&self) -> bool {
        self.shares_prefixes() && self.store.quota > 0
    }

    /// Whether a request that has not arrived yet could use what is in memory.
    pub(crate) fn is_reused_later(&self) -> bool {
        self.shares_prefixes() && !self.has_one_request
    }

    /// Holds a page, which it enters if it is new. Better scores replace poorer, if memory allows.
    pub(crate) fn enter_page(
        &mut self,
        parent: Key,
        tokens: &[TokenId],
        scores: Scores,
        is_private: bool,
    ) -> Key {
        let key = self.index.enter(parent, tokens, is_private);
        let known = &self.index[key].scores;
        let is_better = self.root.is_some() && scores.covers(known) && !known.covers(&scores);
        let bytes = self.index_memory.bytes() + scores.bytes();
        if is_better && self.index_memory.resize(bytes).is_ok() {
            self.index.set_scores(key, scores);
        }
        key
    }

    /// Holds a block, which it enters if it is new.
    pub(super) fn enter_block(&mut self, id: BlockId, page: usize, maker: u64) {
        if self.blocks.get(id).is_some() {
            return self.update(id, |entry| entry.users += 1);
        }
        self.index.add_block(id.key);
        self.blocks.insert(id, Box::new(BlockEntry::new(page, maker)));
    }

    /// Takes over an open block, and holds it for its sequence, which reads it unless it is a state.
    pub(crate) fn seal(&mut self, id: BlockId, page: usize, block: Block<B>, maker: u64) {
        let group = self.layout.groups()[id.group];
        self.open_bytes -= group.block_bytes;
        self.enter_block(id, page, maker);
        // Where two sequences computed one block, their bits are the same.
        self.update(id, |entry| {
            entry.block = entry.block.take().or(Some(block));
            entry.readers += u32::from(!group.is_recurrent());
        });
    }

    /// Holds a block for a sequence that attends to it.
    pub(crate) fn start_reading(&mut self, id: BlockId) {
        self.update(id, |entry| {
            (entry.users, entry.readers) = (entry.users + 1, entry.readers + 1)
        });
    }

    /// The block is still held.
    pub(crate) fn stop_reading(&mut self, id: BlockId) {
        self.update(id, |entry| entry.readers -= 1);
    }

    /// Holds the pages that the index has of `tokens`, but not their blocks.
    pub(crate) fn find(&mut self, tokens: &[TokenId], score_width: usize) -> Match {
        let mut found = Match::default();
        let Some(mut parent) = self.root else { return found };
        for page in tokens.chunks(PAGE_SLOTS) {
            let Some((key, count)) = self.index.closest_child(parent, page) else { break };
            if found.scored == found.tokens {
                found.scored += self.index[key].scores.positions_with(score_width).min(count);
            }
            self.index.hold(key);
            found.pages.push(key);
            found.tokens += count;
            if count < PAGE_SLOTS {
                break;
            }
            parent = key;
        }
        found
    }

    /// The block of the state after the first `len` tokens. It is named by those tokens alone, which
    /// the last of `pages` may go beyond.
    pub(super) fn state_id(
        &self,
        pages: &[Key],
        tokens: &[TokenId],
        len: usize,
    ) -> Option<BlockId> {
        let (group, page) = (self.layout.state_group()?, len.checked_sub(1)? / PAGE_SLOTS);
        let key = self.index[pages[page]].parent.then(&tokens[page * PAGE_SLOTS..len]);
        Some(BlockId { key, group })
    }

    /// The greatest length within `reach` from which every layer can go on, with the blocks
    /// that `has` accepts for their pages. Less than a page is not worth it, and gives zero.
    pub(super) fn resumable_len(
        &self,
        (pages, tokens): (&[Key], &[TokenId]),
        reach: Reach,
        has: impl Fn(BlockId, usize) -> bool,
    ) -> usize {
        // For each attention group and page, where the run of present blocks that ends with it begins.
        let run_starts = |group: usize| {
            let mut start = 0;
            Vec::from_iter(pages.iter().enumerate().map(|(page, &key)| {
                start = if has(BlockId { key, group }, page) { start } else { page + 1 };
                start
            }))
        };
        let groups = self.layout.attention_groups();
        let run_starts = Vec::from_iter((0..groups.len()).map(run_starts));
        let can_resume = |&len: &usize| {
            let last = (len - 1) / PAGE_SLOTS;
            let is_whole =
                |(group, starts): (_, &Vec<_>)| starts[last] <= reach.pages(group, len).start;
            groups.iter().zip(&run_starts).all(is_whole)
                && self.state_id(pages, tokens, len).is_none_or(|id| has(id, last))
        };
        let lengths = (0..KvLayout::pages(reach.limit)).rev().flat_map(|page| {
            // A state lies within a page only where a sequence ended, and naming each takes a hash.
            let is_by_page = self.layout.state_group().is_some()
                && !self.index.has_partial_child(self.index[pages[page]].parent);
            let step = if is_by_page { PAGE_SLOTS } else { reach.step };
            let end = reach.limit.min((page + 1) * PAGE_SLOTS) / step * step;
            (PAGE_SLOTS.max(page * PAGE_SLOTS + 1)..=end).rev().step_by(step)
        });
        lengths.into_iter().find(can_resume).unwrap_or(0)
    }

    /// Finds [`Pool::resumable_len`], and holds the blocks that it takes, in the order of their groups.
    pub(crate) fn hold_to_resume(
        &mut self,
        pages: &[Key],
        tokens: &[TokenId],
        reach: Reach,
    ) -> (usize, Vec<BlockId>) {
        let len = self.resumable_len((pages, tokens), reach, |id, _| self.blocks.has(id));
        let mut blocks = Vec::new();
        for (group, sizes) in self.layout.attention_groups().iter().enumerate() {
            blocks.extend(pages[reach.pages(sizes, len)].iter().map(|&key| BlockId { key, group }));
        }
        blocks.extend(self.state_id(pages, tokens, len));
        blocks.iter().for_each(|&id| self.update(id, |entry| entry.users += 1));
        (len, blocks)
    }

    /// Notes that a sequence was spared the computing of these blocks.
    pub(crate) fn mark_reused(&mut self, ids: impl Iterator<Item = BlockId>) {
        for id in ids {
            let was_reused =
                self.update(id, |entry| std::mem::replace(&mut entry.was_reused, true));
            if !was_reused && id.group == 0 {
                self.policy.note(true);
            }
        }
    }

    /// Open blocks that begin as copies of these. `None` if there is no memory, or one was damaged.
    pub(crate) fn reopen(&mut self, ids: &[BlockId]) -> Result<Option<Vec<Vec<B::Page>>>> {
        let bytes = ids.iter().map(|id| self.layout.groups()[id.group].block_bytes).sum();
        if bytes > 0 && !self.add_open(bytes) {
            return Ok(None);
        }
        let copies: Result<Option<Vec<_>>> = ids.iter().map(|&id| self.copy_of(id)).collect();
        self.open_bytes -= if matches!(copies, Ok(Some(_))) { 0 } else { bytes };
        copies
    }

    /// The block is of a sequence of so many pages.
    pub(crate) fn release(&mut self, id: BlockId, afterwards: Afterwards, pages: usize) {
        let BlockEntry { was_reused, page, .. } = self.blocks[id];
        let may_stay = self.root.is_some() && !self.index[id.key].is_private;
        let due = match afterwards {
            Afterwards::Spare if !was_reused => self.policy.now(),
            _ => self.policy.due(was_reused, self.bytes_per_token(pages)),
        };
        self.update(id, |entry| {
            (entry.users, entry.rank) = (entry.users - 1, (due, Reverse(page)));
            // A stored prefix is found again by its name, and its file must not stay open meanwhile.
            entry.location.take_if(|location| entry.users == 0 && !location.is_spill());
        });
        let is_idle = self.blocks.get(id).is_some_and(|entry| entry.users == 0);
        if is_idle && !(may_stay && (afterwards != Afterwards::Forget || was_reused)) {
            self.forget(id);
        }
    }

    pub(crate) fn release_all(&mut self, held: &Held) {
        let pages = held.blocks.iter().map(|&id| self.blocks[id].page + 1).fold(0, usize::max);
        held.blocks.iter().for_each(|&id| self.release(id, Afterwards::Remember, pages));
        held.pages.iter().rev().for_each(|&key| self.index.release(key));
    }

    pub(crate) fn forget_if_idle(&mut self, id: BlockId) {
        if self.blocks.get(id).is_some_and(|entry| entry.users == 0) {
            self.forget(id);
        }
    }

    /// The memory that sparing a token takes. A sequence's KV and its state are useless without each
    /// other, so they have one cost, and are due together.
    fn bytes_per_token(&self, pages: usize) -> f64 {
        let state = self.layout.state_bytes() / pages.max(1) as u64;
        (self.layout.page_bytes() + state) as f64 / PAGE_SLOTS as f64
    }
}
