//! One sequence's cache: full pages that it shares through the pool, and then its open ones.

use std::cell::RefCell;
use std::rc::Rc;

use super::block_table::BlockId;
use super::index::Key;
use super::pool::{Afterwards, Held, Reach};
use super::prefix_store::Purpose;
use super::resume_points::{ResumePoints, pages_at_end, prompt_end};
use super::scores::{Score, Scores};
use super::{KvLayout, LEAST_SHARED_TOKENS, OpenPages, Pool, Slots};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::error::Result;
use queuellm_text::TokenId;

/// The fewest tokens that reuse alone sends to the disk.
const LEAST_STORED_TOKENS: usize = 128;
const CHECKPOINT_SHARE: usize = 32;

/// What a prompt that is being scored needs of the pages that it adopts.
#[derive(Debug, Clone, Copy)]
pub struct Scoring {
    /// Entries for each position.
    pub width: usize,
    /// The first position that has not been reported.
    pub from: usize,
}

/// What may outlast a sequence.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Retention {
    /// Nothing, in memory or on the disk.
    Private,
    /// Whatever the pool finds worth its space.
    #[default]
    Shared,
    /// Its prompt goes to the disk when it ends or is preempted.
    KeepPrompt,
}

pub struct KvCache<B: Backend> {
    pool: Rc<RefCell<Pool<B>>>,
    number: u64,
    root: Key,
    prompt_len: usize,
    retention: Retention,
    /// Its full pages.
    pub(crate) sealed: Vec<Key>,
    /// For each attention group, the first of those pages whose block it reads.
    first_read: Vec<usize>,
    /// Blocks that it holds for others: behind a window, or snapshots of its state.
    retained: Vec<BlockId>,
    pub(crate) open: OpenPages<B>,
    /// From the start of the first open page, or of a later one if the index has those before it.
    scores: Scores,
    first_scored_page: usize,
    /// The tokens that a later request may begin with. An unfinished answer is not among them.
    lasting: usize,
    resume_points: ResumePoints,
    /// The pages up to its last checkpoint, and up to a snapshot that the last pass took.
    checkpointed: usize,
    fresh_snapshot: Option<usize>,
}

/// Keeps what the pool has of some tokens from being forgotten, until it is dropped.
pub struct Hold<B: Backend> {
    pool: Rc<RefCell<Pool<B>>>,
    held: Held,
}

impl<B: Backend> Hold<B> {
    pub fn new(pool: &Rc<RefCell<Pool<B>>>, tokens: &[TokenId]) -> Self {
        let mut shared = pool.borrow_mut();
        let found = shared.find(tokens, 0);
        let limit = found.tokens.min(tokens.len().saturating_sub(1));
        let (_, blocks) = shared.hold_to_resume(&found.pages, tokens, Reach::up_to(limit));
        Self { pool: Rc::clone(pool), held: Held { pages: found.pages, blocks } }
    }
}

impl<B: Backend> Drop for Hold<B> {
    fn drop(&mut self) {
        self.pool.borrow_mut().release_all(&self.held);
    }
}

impl<B: Backend> KvCache<B> {
    pub fn new(pool: &Rc<RefCell<Pool<B>>>, prompt_len: usize, mut retention: Retention) -> Self {
        let mut shared = pool.borrow_mut();
        let (number, root) = shared.enrol();
        let mut resume_points = ResumePoints::default();
        if retention == Retention::KeepPrompt && !shared.stores_prefixes() {
            retention = Retention::Shared;
        }
        match retention {
            Retention::KeepPrompt => resume_points.add(prompt_end(prompt_len), true),
            Retention::Shared if shared.is_reused_later() && prompt_len >= LEAST_SHARED_TOKENS => {
                resume_points.add(prompt_end(prompt_len), false);
            }
            _ => {}
        }
        Self {
            pool: Rc::clone(pool),
            number,
            root,
            prompt_len,
            retention,
            sealed: Vec::new(),
            first_read: vec![0; shared.layout.attention_groups().len()],
            retained: Vec::new(),
            open: OpenPages::new(Rc::clone(&shared.backend), shared.layout.clone()),
            scores: Scores::default(),
            first_scored_page: 0,
            lasting: prompt_len,
            resume_points,
            checkpointed: 0,
            fresh_snapshot: None,
        }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// Counts the caches that were made, up to this one.
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn open(&self) -> &OpenPages<B> {
        &self.open
    }

    /// For a pass, which only writes to them.
    pub fn open_mut(&mut self) -> &mut OpenPages<B> {
        &mut self.open
    }

    /// Allocates for `slots`, which may spill any sequence's pages. False if there is no memory.
    pub fn grow(&mut self, slots: Slots) -> Result<bool> {
        let wanted = self.open.bytes_after_growing(Some(slots));
        let more = wanted - self.open.bytes();
        if more > 0 && !self.pool.borrow_mut().add_open(more) {
            return Ok(false);
        }
        let grown = self.open.grow(slots);
        self.pool.borrow_mut().remove_open(wanted - self.open.bytes());
        grown.map(|()| true)
    }

    /// Frees what neither `slots` nor the stored positions need.
    pub fn shrink(&mut self, slots: Slots) {
        let before = self.open.bytes();
        self.open.shrink(slots);
        self.pool.borrow_mut().remove_open(before - self.open.bytes());
    }

    /// Lets go of what it holds only for the requests that wait for it.
    pub fn release_followers(&mut self) {
        if self.retention == Retention::Private {
            let pool = &mut *self.pool.borrow_mut();
            self.retained.drain(..).for_each(|id| pool.release(id, Afterwards::Forget, 0));
        }
    }

    /// Another request waits to begin with so many of its tokens.
    pub fn expect_follower(&mut self, tokens: usize) {
        self.resume_points.add(tokens, true);
    }

    /// Allocates for the snapshots of its state that a pass with these slots can take. Those that
    /// nobody waits for get only memory that is free beyond `headroom`.
    pub fn prepare_snapshots(&mut self, slots: Slots, headroom: u64) -> Result<()> {
        let (len, bytes) = (self.len(), self.open.layout.state_bytes());
        let Some(state) = &mut self.open.state else { return Ok(()) };
        let pool = &mut *self.pool.borrow_mut();
        for (at, is_required) in self.resume_points.in_pass(len, slots) {
            if if is_required {
                pool.add_open(bytes)
            } else {
                pool.add_open_if_free(bytes, headroom)
            } {
                let pages =
                    state.new_pages(&pool.backend).inspect_err(|_| pool.remove_open(bytes))?;
                state.snapshots.push((at, pages));
            }
        }
        Ok(())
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
        if position
            == self.sealed.len().max(self.first_scored_page) * PAGE_SLOTS + scores.positions()
        {
            scores.entries.extend(entries);
        }
    }

    /// Hands the pages that have filled and the snapshots that were taken to the pool, and lets go of
    /// the blocks that windows have moved past.
    pub fn seal(&mut self, tokens: &[TokenId]) {
        self.seal_pages(tokens, self.len() / PAGE_SLOTS);
        self.seal_snapshots();
        self.slide_windows();
    }

    /// Leaves all that it holds for later sequences to find, and is empty again.
    pub fn close(&mut self, tokens: &[TokenId]) {
        self.seal_pages(tokens, KvLayout::pages(self.len()));
        let live = self.open.state.as_mut().map(|state| std::mem::take(&mut state.live));
        if let Some(live) = live.filter(|live| !live.is_empty()) {
            match self.sealed.is_empty() {
                true => self.pool.borrow_mut().remove_open(self.open.layout.state_bytes()),
                false => {
                    let snapshot = self.seal_state(self.sealed.len(), live);
                    self.retained.push(snapshot);
                }
            }
        }
        if self.retention == Retention::KeepPrompt && self.len() >= self.prompt_len {
            self.pool.borrow_mut().store(&tokens[..self.prompt_len], Purpose::Prefix, PAGE_SLOTS);
            self.retention = Retention::Shared;
        }
        self.lasting = self.lasting.max(self.len());
        self.clear();
    }

    /// What a checkpoint would add now. That is nothing until it is a share of the last one, so that a
    /// long sequence does not take thousands of files.
    pub fn unsaved_tokens(&self) -> usize {
        let pages = self.sealed.len().saturating_sub(self.checkpointed);
        let is_due = pages * CHECKPOINT_SHARE > self.checkpointed;
        if is_due && self.retention != Retention::Private { pages * PAGE_SLOTS } else { 0 }
    }

    /// Stores its full pages on the disk, where a later process finds them. Recurrent state is known
    /// only at a snapshot, so without a fresh one this asks for the next.
    pub fn checkpoint(&mut self, tokens: &[TokenId]) {
        let mut pool = self.pool.borrow_mut();
        let pages =
            if self.open.state.is_some() { self.fresh_snapshot } else { Some(self.sealed.len()) };
        self.resume_points.awaits_checkpoint = pages.is_none() && pool.stores_prefixes();
        let Some(pages) = pages else { return };
        let is_stored = pool.store(&tokens[..pages * PAGE_SLOTS], Purpose::Checkpoint, PAGE_SLOTS);
        let earlier = std::mem::replace(&mut self.checkpointed, pages);
        if is_stored && (1..pages).contains(&earlier) {
            pool.discard_state_checkpoint(self.sealed[earlier - 1]);
        }
        // No other request begins with a part of this answer.
        if let Some(group) = self.open.layout.state_group()
            && pages * PAGE_SLOTS > self.prompt_len
        {
            pool.forget_if_idle(BlockId { key: self.sealed[pages - 1], group });
        }
    }

    pub fn has_checkpointed(&self) -> bool {
        self.checkpointed > 0
    }

    /// Empties it, and removes the checkpoints of its tokens.
    pub fn discard_checkpoints(&mut self, tokens: &[TokenId]) {
        self.clear();
        self.pool.borrow_mut().discard_checkpoints(tokens);
    }

    /// Fills an empty cache with what is known of `tokens`, short of the last, whose logits are
    /// needed. Reports the scores that are known. What it finds goes to the disk if it `may_store`.
    pub fn adopt(
        &mut self,
        tokens: &[TokenId],
        scoring: Option<Scoring>,
        may_store: bool,
        mut report: impl FnMut(&[Score]),
    ) -> Result<()> {
        let shared = Rc::clone(&self.pool);
        let pool = &mut *shared.borrow_mut();
        let on_disk = pool.find_stored(tokens, Purpose::Checkpoint).held;
        let found = pool.find(tokens, scoring.map_or(0, |scoring| scoring.width));
        // A token's score comes from the row before it.
        let computed = scoring.map_or(tokens.len(), |scoring| scoring.from.max(found.scored));
        let limit = found.tokens.min(computed - 1);
        let is_private = self.retention == Retention::Private;
        if may_store && !is_private {
            pool.store(&tokens[..limit], Purpose::Reused, LEAST_STORED_TOKENS);
        }
        let resumed = self.resume(pool, &found.pages, tokens, self.reach(limit, 1));
        if let Some(Scoring { width, from }) = scoring {
            let score = |position: usize| {
                let page = &pool.index[found.pages[position / PAGE_SLOTS]];
                &page.scores.at(position % PAGE_SLOTS)[..width]
            };
            (from..found.scored).for_each(|position| report(score(position)));
            self.first_scored_page = self.sealed.len().max(found.scored / PAGE_SLOTS);
            let open = (self.first_scored_page * PAGE_SLOTS..found.scored).flat_map(score);
            self.scores = Scores { width, entries: open.copied().collect() };
        }
        // Two prompts part here, so a third may.
        if !is_private && limit >= self.len() + LEAST_SHARED_TOKENS {
            self.resume_points.add(limit, false);
        }
        if !is_private {
            self.sealed.iter().for_each(|&key| pool.index.make_public(key));
        }
        pool.mark_reused(self.blocks_read().map(|(id, _)| id));
        pool.release_all(&Held { pages: found.pages, blocks: Vec::new() });
        pool.release_all(&on_disk);
        resumed
    }

    /// Goes back to before the first page that was found damaged. False if there is none.
    pub fn rewind_to_loss(&mut self, tokens: &[TokenId]) -> bool {
        let shared = Rc::clone(&self.pool);
        let mut pool = shared.borrow_mut();
        let lost = self.blocks_read().filter(|&(id, _)| pool.blocks[id].is_lost());
        let Some(limit) = lost.map(|(_, page)| page * PAGE_SLOTS).min() else { return false };
        let pages = self.sealed[..limit / PAGE_SLOTS].to_vec();
        pages.iter().for_each(|&key| pool.index.hold(key));
        let reach = self.reach(limit, PAGE_SLOTS);
        let (_, blocks) = pool.hold_to_resume(&pages, tokens, reach);
        drop(pool);
        self.clear();
        let pool = &mut *shared.borrow_mut();
        // If the state cannot be copied, it starts from its first token.
        let _ = self.resume(pool, &pages, tokens, reach);
        pool.release_all(&Held { pages, blocks });
        true
    }

    /// The file and offset of the last page that was found damaged.
    pub fn last_loss(&self) -> String {
        self.pool.borrow().last_loss.clone()
    }

    /// A prompt that is to be kept must pass its snapshot, and have every block of its windows.
    fn reach(&self, limit: usize, step: usize) -> Reach {
        let keeps = self.retention == Retention::KeepPrompt;
        let snapshot = (keeps && self.open.state.is_some()).then(|| prompt_end(self.prompt_len));
        let has_whole_windows = keeps && self.open.layout.keeps_whole_windows();
        Reach { limit: limit.min(snapshot.unwrap_or(limit)), step, has_whole_windows }
    }

    /// Makes an empty cache as long as the pool can.
    fn resume(
        &mut self,
        pool: &mut Pool<B>,
        pages: &[Key],
        tokens: &[TokenId],
        mut reach: Reach,
    ) -> Result<()> {
        loop {
            let (len, mut blocks) = pool.hold_to_resume(pages, tokens, reach);
            let (whole, layout) = (len / PAGE_SLOTS, pool.layout.clone());
            let is_written_to = |id: &BlockId| {
                layout.groups()[id.group].is_recurrent() || pool.blocks[*id].page == whole
            };
            let copied = Vec::from_iter(blocks.iter().copied().filter(is_written_to));
            let copies = pool.reopen(&copied);
            let was_damaged = blocks.iter().any(|&id| pool.blocks[id].is_lost());
            if let Ok(Some(_)) = copies {
                self.sealed = pages[..whole].to_vec();
                self.sealed.iter().for_each(|&key| pool.index.hold(key));
                let groups = layout.attention_groups().iter();
                self.first_read = groups.map(|group| group.sealed_pages(len).start).collect();
                self.blocks_read().for_each(|(id, _)| pool.start_reading(id));
                pool.mark_reused(copied.iter().copied());
                let retains_state = self.retains_snapshot(len);
                let is_retained = |id: &mut BlockId| match self.first_read.get(id.group) {
                    Some(&first_read) => pool.blocks[*id].page < first_read,
                    None => retains_state,
                };
                self.retained.extend(blocks.extract_if(.., is_retained));
            }
            blocks.iter().for_each(|&id| pool.release(id, Afterwards::Remember, whole));
            match copies? {
                Some(mut copies) => {
                    self.open.restart_after(whole);
                    if let Some(state) = &mut self.open.state {
                        state.live = copies.pop().unwrap_or_default();
                    }
                    if len % PAGE_SLOTS > 0 {
                        self.open.push(copies);
                        self.open.commit(len % PAGE_SLOTS);
                    }
                    return Ok(());
                }
                None if was_damaged => {}
                // There is no memory for copies, and whole pages of KV need none.
                None => {
                    reach.limit = if self.open.state.is_some() { 0 } else { whole * PAGE_SLOTS }
                }
            }
        }
    }

    /// The sealed blocks that its passes attend to, each with its page.
    fn blocks_read(&self) -> impl Iterator<Item = (BlockId, usize)> {
        self.first_read.iter().enumerate().flat_map(move |(group, &first)| {
            (first..self.sealed.len())
                .map(move |page| (BlockId { key: self.sealed[page], group }, page))
        })
    }

    fn seal_pages(&mut self, tokens: &[TokenId], pages: usize) {
        let pool = &mut *self.pool.borrow_mut();
        let pages = tokens[..self.open.len()].chunks(PAGE_SLOTS).enumerate().take(pages);
        for (page, tokens) in pages.skip(self.sealed.len()) {
            let parent = self.sealed.last().copied().unwrap_or(self.root);
            let is_private = self.retention == Retention::Private;
            let scores =
                self.scores.take(if page < self.first_scored_page { 0 } else { tokens.len() });
            let key = pool.enter_page(parent, tokens, scores, is_private);
            if !is_private {
                pool.index.make_public(key);
            }
            for (group, block) in self.open.take_first().into_iter().enumerate() {
                pool.seal(BlockId { key, group }, page, block, self.number);
            }
            self.sealed.push(key);
        }
    }

    /// Hands over the state after so many pages, and holds it.
    fn seal_state(&self, pages: usize, state: Vec<B::Page>) -> BlockId {
        let group = self.open.layout.state_group().expect("it has a state");
        let id = BlockId { key: self.sealed[pages - 1], group };
        self.pool.borrow_mut().seal(id, pages - 1, state.into(), self.number);
        id
    }

    fn seal_snapshots(&mut self) {
        self.fresh_snapshot = None;
        let snapshots = self.open.state.as_mut().map(|state| std::mem::take(&mut state.snapshots));
        for (at, state) in snapshots.into_iter().flatten() {
            if at > self.len() {
                drop(state);
                self.pool.borrow_mut().remove_open(self.open.layout.state_bytes());
                continue;
            }
            let id = self.seal_state(at / PAGE_SLOTS, state);
            self.fresh_snapshot = Some(at / PAGE_SLOTS);
            match self.retains_snapshot(at) {
                true => self.retained.push(id),
                false => self.pool.borrow_mut().release(id, Afterwards::Remember, at / PAGE_SLOTS),
            }
        }
    }

    /// An idle block can be evicted at any time, and a private one is at once.
    fn retains_snapshot(&self, at: usize) -> bool {
        match self.retention {
            Retention::Private => self.resume_points.is_required(at),
            Retention::Shared => false,
            Retention::KeepPrompt => at == prompt_end(self.prompt_len),
        }
    }

    fn slide_windows(&mut self) {
        let pool = &mut *self.pool.borrow_mut();
        for (index, group) in self.open.layout.attention_groups().iter().enumerate() {
            let first = group.sealed_pages(self.open.len()).start;
            for page in std::mem::replace(&mut self.first_read[index], first)..first {
                let id = BlockId { key: self.sealed[page], group: index };
                let is_in_prompt = page < KvLayout::pages(self.prompt_len);
                // A checkpoint of the snapshot needs the window as it was there.
                let sees = |pages: usize| group.sealed_pages(pages * PAGE_SLOTS).contains(&page);
                let at_snapshot = self.fresh_snapshot.is_some_and(sees).then_some(false);
                let point = self.resume_points.needing(group, page).or(at_snapshot);
                let is_retained = match self.retention {
                    Retention::KeepPrompt if self.open.layout.keeps_whole_windows() => is_in_prompt,
                    Retention::KeepPrompt
                        if pages_at_end(group, self.prompt_len).contains(&page) =>
                    {
                        true
                    }
                    Retention::Private | Retention::KeepPrompt => point == Some(true),
                    Retention::Shared => false,
                };
                pool.stop_reading(id);
                match point {
                    _ if is_retained => self.retained.push(id),
                    Some(_) => pool.release(id, Afterwards::Remember, first),
                    None if is_in_prompt && pool.is_reused_later() => {
                        pool.release(id, Afterwards::Spare, first)
                    }
                    None => pool.release(id, Afterwards::Forget, first),
                }
            }
        }
    }

    fn clear(&mut self) {
        let pool = &mut *self.pool.borrow_mut();
        let lasting = if self.lasting < LEAST_SHARED_TOKENS { 0 } else { self.lasting };
        let pages = KvLayout::pages(lasting);
        let afterwards = |page: usize| match page < pages {
            true => Afterwards::Remember,
            false => Afterwards::Forget,
        };
        for (id, page) in self.blocks_read() {
            pool.stop_reading(id);
            pool.release(id, afterwards(page), pages);
        }
        self.retained
            .drain(..)
            .for_each(|id| pool.release(id, afterwards(pool.blocks[id].page), pages));
        self.sealed.drain(..).rev().for_each(|key| pool.index.release(key));
        self.first_read.fill(0);
        pool.remove_open(self.open.bytes());
        self.open.restart_after(0);
        (self.scores, self.first_scored_page, self.fresh_snapshot) = (Scores::default(), 0, None);
    }
}

impl<B: Backend> Drop for KvCache<B> {
    fn drop(&mut self) {
        self.clear();
    }
}
