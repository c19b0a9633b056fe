//! A running request: its tokens, its caches, and how a row of logits becomes its next token.

use std::sync::Arc;
use std::time::Instant;

use super::channel::EventSender;
use super::constraint::{GrammarConstraint, removed_share};
use super::costs::RequestCosts;
use super::lookahead::Lookahead;
use super::output::Output;
use super::sampling::Occurrences;
use super::scheduler::SequenceState;
use super::scoring::{all_finite, score};
use super::speculation::{Draft, DraftState, Tree};
use super::validate::Job;
use super::{
    Event, Failure, FinishReason, Finished, Phase, Ranking, SampledToken, Stats, TermPart,
};
use queuellm_backend::Backend;
use queuellm_base::memory::Reservation;
use queuellm_cache::{KvCache, LEAST_SHARED_TOKENS, Slots};
use queuellm_grammar::{END_OF_TERM, GrammarError};
use queuellm_models::Batch;
use queuellm_text::calls::Answer;
use queuellm_text::{TokenId, Tokenizer};

/// A disk that damages pages this often will not get better.
const MOST_REWINDS: usize = 8;

/// How a request ended, short of being cancelled.
pub type Ending = Result<FinishReason, Failure>;

pub struct Sequence<B: Backend> {
    pub job: Job,
    pub sender: EventSender,
    /// The prompt, and then the output.
    pub tokens: Vec<TokenId>,
    pub kv: KvCache<B>,
    pub seen: Occurrences,
    pub constraint: Option<GrammarConstraint>,
    pub drafting: DraftState,
    /// How many of its pending tokens are in the current pass.
    pub rows: usize,
    /// The draft tokens that are scheduled after them.
    pub tree: Tree,
    /// A search that decides its next tokens, in place of sampling and of drafts.
    pub lookahead: Option<Box<Lookahead>>,
    /// A search has found no term, so the mask alone decides its next token.
    pub masks_once: bool,
    /// What its journal has of a term that is being chosen again.
    pub begun_term: Vec<SampledToken>,
    pub ranking: Option<Arc<Ranking>>,
    pub stats: Stats,
    /// The first token of its prompt whose score is yet to be reported, or else the prompt's length.
    pub scored: usize,
    pub cached_tokens: usize,
    /// How often its KV has come back damaged.
    pub rewinds: usize,
    pub was_resumed: bool,
    pub output: Output,
    cut_by_stop_string: bool,
    /// When the current phase, prefill or decoding, began.
    phase_began: Instant,
    /// For [`super::costs::RequestCosts::running`].
    pub memory: Reservation,
}

impl<B: Backend> Sequence<B> {
    pub fn new(
        job: Job,
        sender: EventSender,
        kv: KvCache<B>,
        constraint: Option<GrammarConstraint>,
        memory: Reservation,
        tokenizer: &Tokenizer,
    ) -> Self {
        sender.set_phase(Phase::Prefill { done: 0 });
        let penalized = job.prompt.iter().filter(|_| job.sampler.penalizes());
        Self {
            tokens: job.prompt.to_vec(),
            seen: penalized.map(|&token| (token, 0)).collect(),
            output: Output::new(&job, constraint.as_ref().and_then(|it| it.reply()), tokenizer),
            scored: if job.params.prompt_logprobs { 1 } else { job.prompt.len() },
            cached_tokens: 0,
            rewinds: 0,
            was_resumed: false,
            job,
            sender,
            kv,
            constraint,
            drafting: DraftState::default(),
            rows: 0,
            tree: Tree::default(),
            lookahead: None,
            masks_once: false,
            begun_term: Vec::new(),
            ranking: None,
            stats: Stats::default(),
            cut_by_stop_string: false,
            phase_began: Instant::now(),
            memory,
        }
    }

    /// What the scheduler needs to know of it.
    pub fn state(&self) -> SequenceState {
        SequenceState {
            length: self.tokens.len(),
            computed: self.kv.len(),
            final_slots: RequestCosts::kv_slots(&self.job),
            is_decoding: self.is_at_its_tip(),
            is_scoring: self.is_scoring(),
        }
    }

    /// What speculation may see of it. The tree goes with the draft.
    pub fn draft(&mut self) -> Draft<'_> {
        Draft {
            is_decoding: self.is_at_its_tip() && self.lookahead.is_none(),
            job: &self.job,
            sender: &self.sender,
            tokens: &self.tokens,
            seen: &self.seen,
            constraint: self.constraint.as_mut(),
            state: &mut self.drafting,
            tree: std::mem::take(&mut self.tree),
        }
    }

    /// Tokens that have not been through the model.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.kv.len()
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.job.prompt.len()
    }

    /// False if its caller has let go of it. One that is cancelled for good gives up its checkpoints.
    pub fn stays(&mut self) -> bool {
        if !self.sender.is_abandoned() {
            return true;
        }
        if self.sender.is_renounced() {
            self.discard_checkpoints();
        }
        false
    }

    fn discard_checkpoints(&mut self) {
        if self.was_resumed || self.kv.has_checkpointed() {
            self.kv.discard_checkpoints(&self.tokens);
        }
    }

    /// Goes back to before any page that was found damaged. `None` if there is none, and an error
    /// inside if that has happened too often.
    pub fn rewind_to_loss(&mut self) -> Option<Option<Ending>> {
        self.kv.rewind_to_loss(&self.tokens).then(|| {
            self.cached_tokens = self.cached_tokens.min(self.kv.len());
            self.drafting.drop_cache();
            self.forget_search_rows();
            self.rewinds += 1;
            let cause =
                format!("the KV cache keeps coming back damaged from {}", self.kv.last_loss());
            (self.rewinds > MOST_REWINDS).then_some(Err(Failure::Storage(cause)))
        })
    }

    pub fn is_decoding(&self) -> bool {
        self.generated() > 0
    }

    /// It is decoding, and has no lost KV to compute again.
    pub fn is_at_its_tip(&self) -> bool {
        self.is_decoding() && self.pending() == 1
    }

    /// The KV slots that its rows fill.
    pub fn slots(&self) -> Slots {
        let searched = self.lookahead.as_ref().map_or(0, |search| search.rows.computed());
        let nodes = self.tree.scheduled() + searched + self.search_rows();
        Slots { end: self.kv.len() + self.plain_rows() + nodes, nodes }
    }

    /// What one more token fills.
    pub fn next_slot(&self) -> Slots {
        let search = self.lookahead.as_ref().filter(|_| self.pending() == 1);
        let nodes = search.map_or(0, |search| search.rows.computed() + 1);
        Slots { end: self.kv.len() + nodes.max(1), nodes }
    }

    /// Whether the logits after the token at this position are needed.
    pub fn wants_logits(&self, position: usize) -> bool {
        let is_last = position + 1 == self.tokens.len();
        let is_scored = (self.scored..self.job.prompt.len()).contains(&(position + 1));
        if is_last { self.job.max_tokens > 0 } else { is_scored }
    }

    pub fn add_to_batch(&self, batch: &mut Batch) {
        let stored = &self.tokens[..self.kv.len()];
        let positions = stored.len()..stored.len() + self.plain_rows();
        let plain = positions.map(|position| (self.tokens[position], self.wants_logits(position)));
        if let Some(search) = &self.lookahead {
            return search.rows.add_to_batch(batch, stored, plain);
        }
        batch.begin_sequence(stored.len());
        batch.recall(stored, &[]);
        plain.for_each(|(token, wants_logits)| batch.push_token(token, wants_logits));
        self.tree.add_to_batch(batch, self.tokens.len() - 1);
    }

    /// What it takes to sample its next token.
    pub fn next_draw(&mut self) -> Draw<'_> {
        Draw {
            index: self.generated(),
            job: &self.job,
            seen: &self.seen,
            constraint: self.constraint.as_mut(),
        }
    }

    pub fn accept(
        &mut self,
        sampled: SampledToken,
        tokenizer: &Tokenizer,
    ) -> Result<Option<FinishReason>, Failure> {
        if !self.is_decoding() {
            self.close_phase();
            self.sender.set_phase(Phase::Decode);
        }
        let token = sampled.token;
        self.tokens.push(token);
        self.masks_once = false;
        if self.job.sampler.penalizes() {
            *self.seen.entry(token).or_default() += 1;
        }
        let ends = tokenizer.end_tokens().contains(&token);
        // As with stop strings, a tool call is never cut.
        let is_stop_token =
            self.job.params.stop_token_ids.contains(&token) && !self.output.has_calls();
        if let Some(constraint) = &mut self.constraint {
            constraint.note_removed(sampled.removed);
            if !ends && !is_stop_token {
                constraint.commit(token)?;
                if sampled.term == Some(TermPart::Last) {
                    constraint.commit(END_OF_TERM)?;
                }
            }
        }
        if is_stop_token {
            self.output.push_unspelled(sampled);
            return Ok(Some(FinishReason::Stop));
        }
        self.output.heed_stop_strings(self.generated() > self.job.params.min_tokens as usize);
        self.cut_by_stop_string = self.output.push(sampled, tokenizer);
        // Under a grammar an end token is final: nothing may follow it.
        let stops = self.cut_by_stop_string
            || ends && (!self.job.params.ignore_eos || self.constraint.is_some());
        let is_full = self.generated() == self.job.max_tokens;
        Ok(if stops { Some(FinishReason::Stop) } else { is_full.then_some(FinishReason::Length) })
    }

    fn close_phase(&mut self) {
        let seconds =
            std::mem::replace(&mut self.phase_began, Instant::now()).elapsed().as_secs_f64();
        if !self.is_decoding() {
            self.stats.prefill_seconds = seconds;
        } else if self.stats.decode_passes > 0 {
            self.stats.decode_seconds = seconds;
        }
    }

    pub fn post_output(&mut self) {
        if let Some(delta) = self.output.take() {
            self.sender.post(Event::Delta(delta));
        }
    }

    /// Whether its prompt may go to the disk, because it asked for that or was not the first to send it.
    pub fn may_store_prompt(&self) -> bool {
        self.job.keep_prefix || self.cached_tokens > 0
    }

    /// Frees the request, and returns its last event. That is posted once the ledger is up to date,
    /// so that a caller who has seen it also sees its memory back.
    pub fn end(mut self, ending: Ending) -> (EventSender, Event) {
        self.close_phase();
        let Job { ref prompt, keep_prefix, .. } = self.job;
        let is_reply = self.job.rules.is_reply;
        // An answer comes back as part of a later prompt in a chat, but hardly after a few raw words.
        if ending.is_ok() && (is_reply || keep_prefix || prompt.len() >= LEAST_SHARED_TOKENS) {
            self.kv.close(&self.tokens);
        }
        if matches!(ending, Ok(_) | Err(Failure::Grammar(_))) {
            self.discard_checkpoints();
        }
        let mut grammar = self.constraint.as_mut().map(GrammarConstraint::outcome);
        if let Some(outcome) = &mut grammar {
            outcome.complete &= !self.cut_by_stop_string;
        }
        // What is held back may yet become a stop string, in a request that is resumed.
        if !self.cut_by_stop_string && (ending.is_ok() || !self.job.durable) {
            self.output.finish(grammar.is_some_and(|outcome| !outcome.complete));
        }
        self.post_output();
        let has_called = self.output.has_calls() && grammar.is_some_and(|it| it.complete);
        // The outcome is that of a grammar that the caller gave.
        let reply = self.constraint.as_ref().and_then(GrammarConstraint::reply);
        grammar.take_if(|_| reply.is_some_and(|reply| reply.answer != Answer::Json));
        let event = ending.map_or_else(Event::Failed, |reason| {
            Event::Finished(Finished {
                reason: match reason {
                    FinishReason::Stop if has_called => FinishReason::ToolCalls,
                    reason => reason,
                },
                prompt_tokens: self.job.prompt.len(),
                cached_tokens: self.cached_tokens,
                output_tokens: self.generated(),
                reasoning_tokens: self.output.reasoning_tokens,
                stop_string: self.output.stop_string().filter(|_| self.cut_by_stop_string),
                grammar,
                ranking: self.ranking.take(),
                stats: self.stats,
            })
        });
        (self.sender, event)
    }
}

/// The part of a sequence that sampling needs, which any thread may have.
pub struct Draw<'a> {
    job: &'a Job,
    seen: &'a Occurrences,
    constraint: Option<&'a mut GrammarConstraint>,
    /// Of the token in the output.
    index: usize,
}

impl<'a> Draw<'a> {
    /// For the first token of an output that has no grammar.
    pub fn first(job: &'a Job, seen: &'a Occurrences) -> Self {
        Self { job, seen, constraint: None, index: 0 }
    }

    /// `scratch` is as long as `logits`.
    pub fn sample(
        self,
        logits: &[f32],
        scratch: &mut [f32],
        tokenizer: &Tokenizer,
    ) -> Result<SampledToken, Failure> {
        let Self { job, seen, constraint, index } = self;
        check_finite(logits)?;
        scratch.copy_from_slice(logits);
        let mut removed = 0.0;
        if let Some(constraint) = constraint {
            constraint.restrict(constraint.place(), scratch, tokenizer.end_tokens())?;
            removed = removed_share(logits, scratch);
        }
        job.steer(scratch, index, tokenizer.end_tokens());
        job.sampler.penalize(scratch, seen, &[]);
        let dead_end = || Failure::Grammar("the grammar allows no token that the model has".into());
        let token = job.sampler.draw(scratch, index).ok_or_else(dead_end)?;
        let scored = job.params.logprobs.then(|| score(logits, token, job.top_logprobs()));
        Ok(SampledToken { token, scored, removed, term: None })
    }
}

pub fn check_finite(logits: &[f32]) -> Result<(), Failure> {
    let damaged = "the model produced a logit that is not a number; are its weights damaged?";
    if all_finite(logits) { Ok(()) } else { Err(Failure::Engine(damaged.into())) }
}

impl From<GrammarError> for Failure {
    fn from(error: GrammarError) -> Self {
        match error {
            GrammarError::Memory(_) => Self::Memory(error.to_string()),
            _ => Self::Grammar(error.to_string()),
        }
    }
}
