//! Moves requests into the batch, from the queue or after a pause, when the scheduler says so.

use std::sync::Arc;
use std::time::{Duration, Instant};

use queuellm_backend::Backend;
use queuellm_base::memory::{Bytes, Reservation};
use queuellm_cache::{Hold, KvCache, Retention};
use queuellm_grammar::{Grammar, GrammarError};

use super::Worker;
use super::memory::Slack;
use super::requests::Paused;
use crate::constraint::GrammarConstraint;
use crate::costs::RequestCosts;
use crate::scheduler::{
    BatchTotals, Candidate, Leader, PassTimes, RunningPrompts, SequenceState, Snapshot, Width,
    should_await_prefix,
};
use crate::sequence::Sequence;
use crate::shared::{Shared, Waiting};
use crate::validate::Job;
use crate::{Failure, QueueCause, Refusal};

/// How long an idle engine waits for the memory that its next request needs: before it takes that
/// from the end of the queue, and before it gives up.
const SHEDDING_PATIENCE: Duration = Duration::from_secs(1);
const MEMORY_PATIENCE: Duration = Duration::from_secs(10);

/// What is worked out once for all the requests that are admitted before a pass.
struct Round {
    width: Width,
    totals: BatchTotals,
    /// Unset if prefixes are not shared.
    prompts: Option<RunningPrompts>,
    slack: Slack,
}

impl Round {
    fn add<B: Backend>(&mut self, sequence: &Sequence<B>, costs: &RequestCosts) {
        let (state, job) = (sequence.state(), &sequence.job);
        if let Some(prompts) = &mut self.prompts {
            // Pages whose scores it adopted are there for others too, though it repeats their last rows.
            let scored = if job.score_width() > 0 { sequence.scored } else { 0 };
            let known = SequenceState { computed: state.computed.max(scored), ..state };
            prompts.add(self.totals.sequences, &job.prompt, job.score_width(), &known);
        }
        self.totals.add(&costs.kv, &state);
    }

    /// One with so many tokens that has nothing to reserve, and who is computing its prefix.
    fn candidate(&self, job: &Job, length: usize) -> (Candidate, Option<Leader>) {
        let found = self.prompts.as_ref().map(|it| it.find(&job.prompt, job.score_width()));
        let ((shared_pages, leader), final_slots) =
            (found.unwrap_or_default(), RequestCosts::kv_slots(job));
        (Candidate { length, final_slots, shared_pages, host_bytes: 0, least_kv_bytes: 0 }, leader)
    }
}

impl<B: Backend> Worker<B> {
    /// Starts requests in turn for as long as the next one is worth its memory.
    pub(super) fn admit(&mut self) {
        self.memory.set_floor(self.requests.all());
        self.runner.refresh_expert_traffic();
        let (queued, max_batch) = (self.shared.queue.lock().len(), self.policy.max_batch);
        let (wanted, mut cause) = (self.requests.len() + queued, QueueCause::MaxBatch);
        if !self.requests.paused.is_empty() || queued > 0 && self.requests.len() < max_batch {
            self.requests.sort();
            let round = &mut self.begin_round(wanted);
            // Those that wait for a prefix will run beside the others.
            let most = round.width.at_a_cost.max(round.width.for_free);
            if self.resume_paused(round) {
                while self.requests.len() < most
                    && (self.policy.fills_max_batch || round.totals.has_rows_for_a_prompt())
                    && self.admit_next(round)
                {}
            }
            self.requests.sort();
            cause = match self.requests.len() {
                admitted if admitted >= max_batch => QueueCause::MaxBatch,
                admitted if admitted >= round.width.at_a_cost => QueueCause::Width,
                _ if !self.policy.fills_max_batch && !round.totals.has_rows_for_a_prompt() => {
                    QueueCause::Prompts
                }
                _ => QueueCause::Memory,
            };
        }
        self.shared.gauges.lock().queue_cause = (self.requests.len() < wanted).then_some(cause);
        self.requests.publish();
    }

    fn begin_round(&self, requests: usize) -> Round {
        let (running, cost_model) = (&self.requests.running, &self.runner.cost_model);
        let read_bytes = self.memory.read_bytes();
        let times = PassTimes {
            compute: &|rows| cost_model.compute.seconds(rows),
            total: &|rows| cost_model.seconds(rows, read_bytes),
        };
        let decoding = running.iter().filter(|sequence| sequence.is_at_its_tip()).count();
        let mut round = Round {
            width: self.policy.width(requests, &times),
            totals: BatchTotals::new(self.prompt_rows(decoding)),
            prompts: self.memory.pool.borrow().shares_prefixes().then(RunningPrompts::default),
            slack: Slack::of(running),
        };
        running.iter().for_each(|sequence| round.add(sequence, &self.shared.costs));
        round
    }

    fn memory_in(&self, round: &Round) -> Snapshot<'_> {
        Snapshot { draft_held_bytes: round.slack.draft_bytes, ..self.memory.snapshot(&[]) }
    }

    /// False if one is left that waits for memory, which the queue must not take first.
    fn resume_paused(&mut self, round: &mut Round) -> bool {
        let mut rest = std::mem::take(&mut self.requests.paused).into_iter();
        while let Some(paused) = rest.next() {
            let Paused { sequence, batch_size } = &paused;
            let (next, leader) = round.candidate(&sequence.job, sequence.tokens.len());
            if let Some(leader) = leader {
                self.follow(leader, &sequence.job);
                self.requests.paused.push(paused);
                continue;
            }
            let (memory, Round { totals, width, .. }) = (self.memory_in(round), &*round);
            // It was within the width when it was admitted.
            let width = Width { at_a_cost: width.at_a_cost.max(totals.sequences + 1), ..*width };
            let has_its_turn = totals.sequences < *batch_size
                && memory.is_worth_admitting(totals, width, &next)
                && memory.has_memory_for(totals, &next);
            let _prefix = has_its_turn.then(|| Hold::new(&self.memory.pool, &sequence.tokens));
            let (running, slack) = (&mut self.requests.running, &mut round.slack);
            if !(running.is_empty()
                || has_its_turn && self.memory.add_batch_slot(running, &next, slack))
            {
                self.requests.paused.extend([paused].into_iter().chain(rest));
                return false;
            }
            self.start(paused.sequence, false, round);
        }
        true
    }

    /// False if the queue is empty, or its first must wait.
    fn admit_next(&mut self, round: &mut Round) -> bool {
        let shared = Arc::clone(&self.shared);
        let queue = shared.queue.lock();
        let Some((id, Waiting { job, .. })) = queue.front() else { return false };
        let (costs, prompt) = (&shared.costs, Arc::clone(&job.prompt));
        let (own, output) = (costs.running(job), costs.output(job));
        let source = job.constraint.as_ref().map(|rule| Arc::clone(&rule.grammar));
        let (grammar_bytes, _compiled) = source.as_ref().map_or((0, None), |it| it.need_now());
        let (host_bytes, least_kv_bytes) = (own + output + grammar_bytes, costs.least_kv(job));
        let (next, leader) = round.candidate(job, prompt.len());
        let next = Candidate { host_bytes, least_kv_bytes, ..next };
        // Claiming memory can wait for a read, and callers must not wait for that.
        drop(queue);

        if !self.memory_in(round).is_worth_admitting(&round.totals, round.width, &next) {
            return false;
        }
        // Making room must not evict the prefix that it is about to use.
        let _prefix = Hold::new(&self.memory.pool, &prompt);
        let has_memory = self.memory_in(round).has_memory_for(&round.totals, &next)
            && self.memory.add_batch_slot(&mut self.requests.running, &next, &mut round.slack)
            && host_bytes <= shared.ledger.available();
        if !has_memory {
            return false;
        }
        let compile =
            |source| (source, shared.grammars.compile(source, &shared.processor.tokenizer));
        let grammar = match source.as_deref().map(compile) {
            None => None,
            Some((_, Ok(grammar))) => Some(grammar),
            // If it has turned out to need more, that is worth another try.
            Some((source, Err(GrammarError::Memory(_)))) => {
                return source.need_now().0 > grammar_bytes;
            }
            Some((source, Err(error))) => {
                let failure =
                    Failure::Refused(Refusal::Grammar(source.format(), error.to_string()));
                let removed = shared.queue.lock().remove(id);
                removed.into_iter().for_each(|waiting| waiting.sender.fail(failure.clone()));
                return true;
            }
        };
        let needs = [own + grammar.as_deref().map_or(0, Grammar::matcher_bytes), output];
        let [Ok(own), Ok(output)] = needs.map(|bytes| shared.ledger.reserve(bytes)) else {
            return false;
        };

        let mut queue = shared.queue.lock();
        let Some(waiting) = queue.serve(id) else { return true };
        shared.gauges.lock().running = self.requests.len() + 1;
        drop(queue);
        let Some(sequence) = self.open(waiting, grammar, own, output) else { return true };
        let seconds = |rows| self.pass_seconds(rows);
        match leader.filter(|&leader| should_await_prefix(leader, &round.totals, seconds)) {
            Some(leader) => {
                self.follow(leader, &sequence.job);
                self.requests.paused.push(Paused { sequence, batch_size: usize::MAX });
            }
            None => self.start(sequence, true, round),
        }
        true
    }

    /// A scored prompt goes on from the row before its first own token, which gives that token's score.
    fn follow(&mut self, Leader { place, end, .. }: Leader, job: &Job) {
        self.requests.running[place].kv.expect_follower(end - usize::from(job.score_width() > 0));
    }

    /// `None` if replaying its saved tokens has ended it.
    fn open(
        &mut self,
        waiting: Waiting,
        grammar: Option<Arc<Grammar>>,
        own: Reservation,
        mut output: Reservation,
    ) -> Option<Sequence<B>> {
        let Waiting { job, sender, since, memory: mut queued } = waiting;
        // The prompt stays with the request handle, however long its caller keeps that. A resumed request's
        // saved tokens count against its output reservation.
        queued.shrink(self.shared.costs.queued(&job));
        output.absorb(queued);
        sender.pay_with(output);
        let tokenizer = &self.shared.processor.tokenizer;
        let constraint = grammar.map(|grammar| GrammarConstraint::new(grammar, &job, tokenizer));
        let retention = match (job.is_private, job.keep_prefix) {
            (true, _) => Retention::Private,
            (false, true) => Retention::KeepPrompt,
            (false, false) => Retention::Shared,
        };
        let kv = KvCache::new(&self.memory.pool, job.prompt.len(), retention);
        let mut sequence = Sequence::new(job, sender, kv, constraint, own, tokenizer);
        sequence.stats.queue_seconds = since.elapsed().as_secs_f64();
        let Some(ending) = sequence.replay(tokenizer).transpose() else { return Some(sequence) };
        let (sender, event) = sequence.end(ending);
        sender.post(event);
        None
    }

    /// Requests that arrive together, such as one line's choices, are no sign that their prefix will
    /// come again. So only one that did not wait `may_keep` it on the disk. Nor is finding one's own
    /// checkpoint.
    fn start(&mut self, mut sequence: Sequence<B>, may_keep: bool, round: &mut Round) {
        match sequence.adopt_prefix(may_keep && !sequence.was_resumed) {
            Ok(()) => {
                round.add(&sequence, &self.shared.costs);
                self.requests.running.push(sequence);
            }
            Err(error) => sequence.sender.fail(Failure::Engine(error.to_string())),
        }
    }

    /// Nothing runs, and the next request does not fit. One that never will is refused at once.
    /// Otherwise it is not the one to suffer for the memory that those behind it hold.
    pub(super) fn starve(&self, since: &mut Option<(u64, Instant)>) {
        let Shared { ledger, costs, arrived, .. } = &*self.shared;
        let mut queue = self.shared.queue.lock();
        let Some((id, Waiting { job, .. })) = queue.front() else {
            *since = None;
            return;
        };
        since.take_if(|(starved, _)| *starved != id);
        let waited = since.get_or_insert_with(|| (id, Instant::now())).1.elapsed();
        let grammar = job.constraint.as_ref().map_or(0, |rule| rule.grammar.need_now().0);
        let (needed, free) =
            (costs.admission(job) + grammar, ledger.available() + self.memory.idle_kv_bytes());
        let failure = match self.shared.check_job_fits(job) {
            Err(refusal) => Failure::Refused(refusal),
            Ok(()) if waited >= MEMORY_PATIENCE => Failure::Memory(format!(
                "the request needs {}, but other requests leave only {} of the {} memory budget",
                Bytes(needed),
                Bytes(free),
                Bytes(ledger.limit()),
            )),
            Ok(()) => {
                let lacking =
                    if waited < SHEDDING_PATIENCE { 0 } else { needed.saturating_sub(free) };
                let cause = "it gave up its memory to the request that is first in the queue";
                queue
                    .shed(lacking)
                    .iter()
                    .for_each(|it| it.sender.fail(Failure::Memory(cause.into())));
                arrived.wait_for(&mut queue, Duration::from_millis(50));
                return;
            }
        };
        *since = None;
        queue.remove(id).into_iter().for_each(|waiting| waiting.sender.fail(failure.clone()));
    }
}
