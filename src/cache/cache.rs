//! One sequence's keys and values: full pages that it shares through the pool, and then its open ones.

use std::cell::RefCell;
use std::rc::Rc;

use super::catalog::Key;
use super::kept::Purpose;
use super::pool::Sealed;
use super::scores::{Score, Scores};
use super::{KvLayout, LEAST_SHARED_TOKENS, OpenPages, Pool};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_text::TokenId;

/// The fewest tokens that reuse alone sends to the disk.
const LEAST_KEPT_TOKENS: usize = 128;
const CHECKPOINT_SHARE: usize = 32;

/// What a prompt that is being scored needs of the pages that it adopts.
#[derive(Debug, Clone, Copy)]
pub struct Scoring {
    /// Entries for each position.
    pub width: usize,
    /// The first position that has not been reported.
    pub from: usize,
}

pub struct KvCache<B: Backend> {
    pool: Rc<RefCell<Pool<B>>>,
    number: u64,
    root: Key,
    pub(crate) sealed: Vec<Key>,
    pub(crate) open: OpenPages<B>,
    /// From the start of the first open page.
    scores: Scores,
    /// The tokens that a later request may begin with. An unfinished answer is not among them.
    lasting: usize,
    /// The pages up to its last checkpoint.
    checkpointed: usize,
    /// Nothing of it goes to a kept file, or outlasts it in memory.
    pub is_private: bool,
}

/// Keeps pages from being forgotten until it is dropped.
pub struct Hold<B: Backend> {
    pool: Rc<RefCell<Pool<B>>>,
    keys: Vec<Key>,
}

impl<B: Backend> Hold<B> {
    /// Holds whatever the pool has of `tokens`.
    pub fn new(pool: &Rc<RefCell<Pool<B>>>, tokens: &[TokenId]) -> Self {
        Self { pool: Rc::clone(pool), keys: pool.borrow_mut().find(tokens, 0).keys }
    }
}

impl<B: Backend> Drop for Hold<B> {
    fn drop(&mut self) {
        self.pool.borrow_mut().release(&self.keys, true);
    }
}

impl<B: Backend> KvCache<B> {
    pub fn new(pool: &Rc<RefCell<Pool<B>>>, prompt_len: usize) -> Self {
        let mut shared = pool.borrow_mut();
        let (number, root) = shared.enrol();
        Self {
            pool: Rc::clone(pool),
            number,
            root,
            sealed: Vec::new(),
            open: OpenPages::new(Rc::clone(&shared.backend), shared.layout),
            scores: Scores::default(),
            lasting: prompt_len,
            checkpointed: 0,
            is_private: false,
        }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// Counts the caches that were made, up to this one.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn open_blocks(&self) -> usize {
        self.open.pages()
    }

    /// The open blocks that holding `slots` takes.
    pub fn blocks_for(&self, slots: usize) -> usize {
        self.open.pages_for(slots)
    }

    /// Makes room for `slots`, which may spill any sequence's pages. False if there is none.
    pub fn grow(&mut self, slots: usize) -> Result<bool> {
        let wanted = self.blocks_for(slots);
        let more = wanted.saturating_sub(self.open.pages());
        if more == 0 || !self.pool.borrow_mut().add_open(more) {
            return Ok(more == 0);
        }
        let grown = self.open.grow(slots);
        self.pool.borrow_mut().remove_open(wanted - self.open.pages());
        grown.map(|()| true)
    }

    /// Frees the pages that neither `slots` nor the stored positions need.
    pub fn shrink(&mut self, slots: usize) {
        let before = self.open.pages();
        self.open.shrink(slots);
        self.pool.borrow_mut().remove_open(before - self.open.pages());
    }

    /// Keeps the next `count` slots, which already lie where their positions belong.
    pub fn commit(&mut self, count: usize) {
        self.open.commit(count);
    }

    /// Keeps a path through a draft tree, given as ascending slots, as the next positions.
    pub fn commit_path(&mut self, slots: impl IntoIterator<Item = usize>) {
        self.open.commit_path(slots);
    }

    /// Remembers a prompt token's score, unless one before it in its page is unknown.
    pub fn note_score(&mut self, position: usize, entries: &[Score]) {
        let scores = &mut self.scores;
        if scores.entries.is_empty() {
            scores.width = entries.len();
            // The first token has no score.
            scores.entries.resize(usize::from(position == 1) * scores.width, (0, 0.0));
        }
        if position == self.sealed.len() * PAGE_SLOTS + scores.positions() {
            scores.entries.extend(entries);
        }
    }

    /// Hands the pages that have filled to the pool.
    pub fn seal(&mut self, tokens: &[TokenId]) {
        self.seal_pages(tokens, self.len() / PAGE_SLOTS);
    }

    /// Leaves all that it holds for later sequences to find, and is empty again. With `keep`, so many
    /// of its first tokens are kept on the disk too.
    pub fn close(&mut self, tokens: &[TokenId], keep: Option<usize>) {
        self.seal_pages(tokens, KvLayout::pages(self.len()));
        if let Some(count) = keep {
            let tokens = &tokens[..count.min(self.len())];
            self.pool.borrow_mut().keep(tokens, Purpose::Prefix, PAGE_SLOTS);
        }
        self.lasting = self.lasting.max(self.len());
        self.truncate(0);
    }

    /// What a checkpoint would add now. That is nothing until it is a share of the last one, so that a
    /// long sequence does not take thousands of files.
    pub fn unsaved_tokens(&self) -> usize {
        let pages = self.sealed.len().saturating_sub(self.checkpointed);
        let is_due = !self.is_private && pages * CHECKPOINT_SHARE > self.checkpointed;
        if is_due { pages * PAGE_SLOTS } else { 0 }
    }

    /// Keeps its full pages on the disk, where a later process finds them.
    pub fn checkpoint(&mut self, tokens: &[TokenId]) {
        self.checkpointed = self.sealed.len();
        let tokens = &tokens[..self.checkpointed * PAGE_SLOTS];
        self.pool.borrow_mut().keep(tokens, Purpose::Checkpoint, PAGE_SLOTS);
    }

    pub fn has_checkpointed(&self) -> bool {
        self.checkpointed > 0
    }

    /// Empties it, and removes the checkpoints of its tokens.
    pub fn discard_checkpoints(&mut self, tokens: &[TokenId]) {
        self.truncate(0);
        self.pool.borrow_mut().discard_checkpoints(tokens);
    }

    /// Fills an empty cache with what is known of `tokens`, short of the last, whose logits are
    /// needed. Reports the scores that are known. What it finds goes to the disk if it `may_keep`.
    pub fn adopt(
        &mut self,
        tokens: &[TokenId],
        scoring: Option<Scoring>,
        may_keep: bool,
        mut report: impl FnMut(&[Score]),
    ) -> Result<()> {
        let pool = &mut *self.pool.borrow_mut();
        let on_disk = pool.find_kept(tokens, Purpose::Checkpoint);
        let found = pool.find(tokens, scoring.map_or(0, |scoring| scoring.width));
        // A token's score comes from the row before it.
        let computed = scoring.map_or(tokens.len(), |scoring| scoring.from.max(found.scored));
        let reused = Some(found.tokens.min(computed - 1)).filter(|&count| count >= PAGE_SLOTS);
        let reused = reused.unwrap_or(0);
        if may_keep && !self.is_private {
            pool.keep(&tokens[..reused], Purpose::Reused, LEAST_KEPT_TOKENS);
        }
        let (whole, rest) = found.keys.split_at(reused / PAGE_SLOTS);
        if let Some(Scoring { width, from }) = scoring {
            let score = |position: usize| {
                let page = &pool.catalog[found.keys[position / PAGE_SLOTS]];
                &page.scores.at(position % PAGE_SLOTS)[..width]
            };
            (from..found.scored).for_each(|position| report(score(position)));
            let open = (whole.len() * PAGE_SLOTS..found.scored).flat_map(score);
            self.scores = Scores { width, entries: open.copied().collect() };
        }
        pool.mark_reused(whole, self.is_private);
        self.sealed = whole.to_vec();
        self.open.restart_after(whole.len());
        let partial = reused % PAGE_SLOTS;
        let copy = if partial > 0 { pool.reopen(rest[0]) } else { Ok(None) };
        pool.release(rest, true);
        pool.release(&on_disk.keys, true);
        if let Some(block) = copy? {
            self.open.push(block);
            self.open.commit(partial);
        }
        Ok(())
    }

    /// Goes back to before the first page that was found damaged. False if there is none.
    pub fn rewind_to_loss(&mut self) -> bool {
        let pool = self.pool.borrow();
        let lost = self.sealed.iter().position(|&key| pool.catalog[key].is_lost());
        drop(pool);
        lost.map(|pages| self.truncate(pages)).is_some()
    }

    /// The file and offset of the last page that was found damaged.
    pub fn last_loss(&self) -> String {
        self.pool.borrow().last_loss.clone()
    }

    fn seal_pages(&mut self, tokens: &[TokenId], pages: usize) {
        let pages = tokens[..self.len()].chunks(PAGE_SLOTS).enumerate().take(pages);
        for (index, tokens) in pages.skip(self.sealed.len()) {
            let key = self.pool.borrow_mut().seal(Sealed {
                parent: self.sealed.last().copied().unwrap_or(self.root),
                index,
                tokens,
                scores: self.scores.take(tokens.len()),
                block: self.open.take_first(),
                maker: self.number,
                is_private: self.is_private,
            });
            self.sealed.push(key);
        }
    }

    fn truncate(&mut self, pages: usize) {
        let mut pool = self.pool.borrow_mut();
        let lasting = if self.lasting < LEAST_SHARED_TOKENS { 0 } else { self.lasting };
        let lasting = KvLayout::pages(lasting).clamp(pages, self.sealed.len());
        pool.release(&self.sealed[pages..lasting], true);
        pool.release(&self.sealed[lasting..], false);
        pool.remove_open(self.open.pages());
        self.sealed.truncate(pages);
        self.open.restart_after(pages);
        self.scores = Scores::default();
    }
}

impl<B: Backend> Drop for KvCache<B> {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
