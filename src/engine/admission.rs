//! Decides when a request starts to ride: from the queue, after a leader, or after being set aside.

use std::sync::Arc;

use super::costs::RequestCosts;
use super::grammars::matcher_bytes;
use super::lock::Lock;
use super::sequence::Sequence;
use super::shared::Waiting;
use super::validate::Job;
use super::worker::Worker;
use super::{Failure, Refusal};
use queuellm_backend::{Backend, PAGE_SLOTS};
use queuellm_base::memory::Reservation;
use queuellm_cache::{Hold, KvCache, KvLayout, LEAST_SHARED_TOKENS, common_prefix};
use queuellm_grammar::{Grammar, GrammarError};
use queuellm_models::Capacity;
use queuellm_text::TokenId;

/// Rows that admission leaves room for, so that a crowd does not squeeze prefill to a crawl.
const CROWD_ROWS: usize = 32;
/// The share of the budget that a crowd leaves for the queue and for loading grammars.
pub const CROWD_HEADROOM_SHARE: u64 = 16;
/// So long a prefix is waited for even when computing it twice would seem free.
const ALWAYS_AWAITED_TOKENS: usize = 256;

/// The workspace with one more request than `riders` in it.
pub fn seats_beside(riders: usize) -> Capacity {
    Capacity { rows: if riders == 0 { 0 } else { CROWD_ROWS }, logit_rows: 0 }.plus(riders + 1)
}

/// Whether reading a newcomer's KV in each pass costs clearly less than its share of that pass saves.
pub fn is_worth_spilling(riders: usize, kv_bytes: u64, pass_bytes: u64) -> bool {
    2 * riders as u64 * kv_bytes <= pass_bytes
}

/// A request that was admitted, and does not ride for now.
pub struct Parked<B: Backend> {
    pub sequence: Sequence<B>,
    /// It waits until fewer requests than this ride.
    pub crowd: usize,
}

/// What admission weighs of a request.
#[derive(Clone, Copy)]
struct Outline<'a> {
    tokens: &'a [TokenId],
    slots: usize,
    /// The scores that it needs of a prefix that it shares.
    score_width: usize,
}

impl<'a> Outline<'a> {
    fn of(job: &Job, tokens: &'a [TokenId]) -> Self {
        Self { tokens, slots: RequestCosts::kv_slots(job), score_width: job.score_width() }
    }

    /// The whole pages of tokens that it could take from another request.
    fn shared_with<B: Backend>(&self, other: &Sequence<B>) -> usize {
        let usable = &self.tokens[..self.tokens.len() - 1];
        let has_scores = other.job.score_width() >= self.score_width;
        if has_scores { common_prefix(usable, &other.tokens) / PAGE_SLOTS } else { 0 }
    }
}

impl<B: Backend> Worker<B> {
    /// Starts requests in turn for as long as the next one is worth its memory.
    pub fn admit(&mut self) {
        self.lower_floor();
        if self.resume_parked() {
            while self.admitted() < self.settings.limits.max_batch && self.admit_next() {}
        }
        self.publish_running();
    }

    pub fn admitted(&self) -> usize {
        self.running.len() + self.parked.len()
    }

    /// False if one is left that waits for memory, which the queue must not take first.
    fn resume_parked(&mut self) -> bool {
        let mut index = 0;
        while let Some(Parked { sequence, crowd }) = self.parked.get(index) {
            let outline = Outline::of(&sequence.job, &sequence.tokens);
            if self.coming_tokens(outline) > 0 {
                index += 1;
                continue;
            }
            let has_its_turn = self.running.len() < *crowd && self.is_worth_starting(outline);
            if !(self.running.is_empty() || has_its_turn && self.make_seat(0, 0)) {
                return false;
            }
            let parked = self.parked.remove(index);
            self.board(parked.sequence, false);
        }
        true
    }

    fn admit_next(&mut self) -> bool {
        let shared = Arc::clone(&self.shared);
        let queue = shared.queue.lock();
        let Some((id, Waiting { job, .. })) = queue.front() else { return false };
        let (costs, prompt) = (shared.costs, Arc::clone(&job.prompt));
        let outline = Outline::of(job, &prompt);
        let (own, output, floor) = (costs.running(job), costs.output(job), costs.least_kv(job));
        let source = job.constraint.as_ref().map(|rule| Arc::clone(&rule.grammar));
        // Claiming memory can wait for a read, and callers must not wait for that.
        drop(queue);

        if !self.is_worth_starting(outline) {
            return false;
        }
        let _prefix = Hold::new(&self.pool, &prompt);
        let (grammar_bytes, _compiled) = source.as_ref().map_or((0, None), |it| it.need_now());
        let bytes = own + output + grammar_bytes;
        if !self.make_seat(bytes, floor) || bytes > shared.ledger.available() {
            return false;
        }
        let compile = |source| (source, shared.grammars.compile(source, &shared.intake.tokenizer));
        let grammar = match source.as_deref().map(compile) {
            None => None,
            Some((_, Ok(grammar))) => Some(grammar),
            // If it has turned out to need more, that is worth another try.
            Some((source, Err(GrammarError::Memory(_)))) => {
                return source.need_now().0 > grammar_bytes;
            }
            Some((source, Err(error))) => {
                let refusal = Refusal::Grammar(source.format(), error.to_string());
                let removed = shared.queue.lock().remove(id);
                removed
                    .into_iter()
                    .for_each(|it| it.outbox.fail(Failure::Refused(refusal.clone())));
                return true;
            }
        };
        let needs = [own + grammar.as_deref().map_or(0, matcher_bytes), output];
        let [Ok(own), Ok(output)] = needs.map(|bytes| shared.ledger.reserve(bytes)) else {
            return false;
        };

        let mut queue = shared.queue.lock();
        let Some(waiting) = queue.serve(id) else { return true };
        shared.gauges.lock().running = self.admitted() + 1;
        drop(queue);
        match self.open(waiting, grammar, own, output) {
            Some(sequence) if self.should_follow(outline) => {
                self.parked.push(Parked { sequence, crowd: usize::MAX });
            }
            Some(sequence) => self.board(sequence, true),
            None => {}
        }
        true
    }

    fn open(
        &mut self,
        waiting: Waiting,
        grammar: Option<Arc<Grammar>>,
        own: Reservation,
        mut output: Reservation,
    ) -> Option<Sequence<B>> {
        let Waiting { job, outbox, since, memory: mut queued } = waiting;
        // The prompt stays with the ticket, however long its caller keeps that. A past turns into
        // output, which is paid for.
        queued.shrink(self.shared.costs.queued(&job));
        output.absorb(queued);
        outbox.pay_with(output);
        let tokenizer = &self.shared.intake.tokenizer;
        let lock = grammar.map(|grammar| Lock::new(grammar, &job, tokenizer));
        let mut kv = KvCache::new(&self.pool, job.prompt.len());
        kv.is_private = job.is_private;
        let mut sequence = Sequence::new(job, outbox, kv, lock, own, tokenizer);
        sequence.stats.queue_seconds = since.elapsed().as_secs_f64();
        let Some(ending) = sequence.relive(tokenizer).transpose() else { return Some(sequence) };
        let (outbox, event) = sequence.end(ending);
        outbox.post(event);
        None
    }

    /// Requests that arrive together, such as one line's choices, are no sign that their prefix will
    /// come again. So only one that did not wait `may_keep` it on the disk. Nor is finding one's own
    /// checkpoint.
    fn board(&mut self, mut sequence: Sequence<B>, may_keep: bool) {
        match sequence.adopt_prefix(may_keep && !sequence.was_resumed) {
            Ok(()) => {
                let place = self.running.partition_point(|other| other.is_older_than(&sequence));
                self.running.insert(place, sequence);
            }
            Err(error) => sequence.outbox.fail(Failure::Engine(error.to_string())),
        }
    }

    /// How many of a request's first tokens another is about to compute.
    fn coming_tokens(&self, outline: Outline<'_>) -> usize {
        let leaders = self.running.iter().filter(|leader| leader.pending() > 1);
        let coming = leaders
            .filter(|_| self.pool.borrow().shares_prefixes())
            .map(|leader| outline.shared_with(leader).saturating_sub(leader.kv.len() / PAGE_SLOTS));
        coming.max().unwrap_or(0) * PAGE_SLOTS
    }

    /// Waiting for another request's pages costs a pass, which is more than free rows do.
    fn should_follow(&self, outline: Outline<'_>) -> bool {
        let coming = self.coming_tokens(outline);
        let rows: usize = self.running.iter().map(Sequence::pending).sum();
        let rows_are_free = self.pass_seconds(rows + coming) < 1.1 * self.pass_seconds(rows);
        coming >= ALWAYS_AWAITED_TOKENS || coming >= LEAST_SHARED_TOKENS && !rows_are_free
    }

    /// Yes if everyone's KV will fit in memory. Otherwise only if there is room for its prompt, and
    /// its KV is worth spilling.
    fn is_worth_starting(&self, outline: Outline<'_>) -> bool {
        if self.running.is_empty() {
            return true;
        }
        let (pool, riders) = (self.pool.borrow(), self.running.len());
        let (usage, stack_bytes) = (pool.usage(), self.model.kv.stack_bytes());
        let shared = self.running.iter().map(|other| outline.shared_with(other)).max();
        let shared = shared.filter(|_| pool.shares_prefixes()).unwrap_or(0);
        let own = |slots: usize| KvLayout::pages(slots) - shared;
        let free = self.flexible_bytes().saturating_sub(self.scratch.bytes(seats_beside(riders)));
        let memory = (free / stack_bytes) as usize;

        let at_the_end = self.stacks_to_come(|sequence| RequestCosts::kv_slots(&sequence.job));
        if usage.resident + at_the_end + own(outline.slots) <= memory {
            return true;
        }
        let soon = self.stacks_to_come(|sequence| sequence.tokens.len() + PAGE_SLOTS)
            + own(outline.tokens.len() + PAGE_SLOTS);
        let has_room = usage.resident + soon <= memory + usage.spill_room && 2 * riders < memory;
        let pass_bytes = self.cycle_bytes + pool.streamed_bytes();
        has_room && is_worth_spilling(riders, own(outline.slots) as u64 * stack_bytes, pass_bytes)
    }

    /// Secures a row of the workspace for one more request, has `floor` promised to KV, and frees
    /// `bytes` beside that if it can.
    fn make_seat(&mut self, bytes: u64, floor: u64) -> bool {
        let (seats, riders) = (seats_beside(self.running.len()), self.running.len());
        let (mut bytes, mut headroom) = (bytes, self.shared.ledger.limit() / CROWD_HEADROOM_SHARE);
        // Neither of those is a device's concern.
        if self.shared.device.is_some() {
            let on_host = std::mem::take(&mut bytes) + std::mem::take(&mut headroom);
            if riders > 0 && !self.scratch.suits_host(seats, on_host) {
                return false;
            }
            if on_host > self.shared.ledger.available() {
                self.scratch.fit(seats, 0);
            }
        }
        let (usage, held) = (self.pool.borrow().usage(), self.pool.borrow().held_bytes());
        let floor = floor.max(self.pool.borrow().floor_bytes());
        let staying = (usage.resident - usage.spillable + riders + 1) as u64;
        let kv_bytes = floor.max(staying * self.model.kv.stack_bytes());
        let drafts: u64 = self.running.iter().map(|sequence| sequence.drafting.cache_bytes()).sum();
        let wanted = self.scratch.bytes(seats) + bytes;
        if riders > 0 && wanted + kv_bytes + headroom > self.flexible_bytes() + drafts {
            return false;
        }
        // A request goes before the others' speculation.
        let is_short =
            |worker: &Self| wanted + floor.saturating_sub(held) > worker.scratch.ceiling();
        if is_short(self) {
            self.running.iter_mut().for_each(|sequence| sequence.kv.shrink(sequence.kv.len() + 1));
            self.scratch.fit(seats, 0);
            self.pool.borrow_mut().make_room(0, wanted.saturating_sub(self.scratch.held_bytes()));
        }
        for index in (0..riders).rev() {
            if is_short(self) {
                self.running[index].drafting.drop_cache();
            }
        }
        let limit = self.scratch.ceiling().saturating_sub(bytes + floor.saturating_sub(held));
        self.scratch.fit(seats, limit) && self.pool.borrow_mut().set_floor(floor)
    }

    /// Keeps promised only what the most demanding request needs to finish alone.
    pub fn lower_floor(&mut self) {
        let admitted = self.running.iter().chain(self.parked.iter().map(|parked| &parked.sequence));
        let floor = admitted.map(|sequence| self.shared.costs.least_kv(&sequence.job)).max();
        self.pool.borrow_mut().set_floor(floor.unwrap_or(0));
    }
}
