//! Moves requests into the batch, from the queue or after a pause, when the scheduler says so.

use std::sync::Arc;
use std::time::{Duration, Instant};

use queuellm_backend::Backend;
use queuellm_base::memory::{Bytes, Reservation};
use queuellm_cache::{Hold, KvCache, Retention};
use queuellm_grammar::{Grammar, GrammarError};
use queuellm_text::TokenId;

use super::Worker;
use super::requests::Paused;
use crate::constraint::GrammarConstraint;
use crate::costs::RequestCosts;
use crate::scheduler::Candidate;
use crate::sequence::Sequence;
use crate::shared::{Shared, Waiting};
use crate::validate::Job;
use crate::{Failure, Refusal};

/// How long an idle engine waits for the memory that its next request needs: before it takes that
/// from the end of the queue, and before it gives up.
const SHEDDING_PATIENCE: Duration = Duration::from_secs(1);
const MEMORY_PATIENCE: Duration = Duration::from_secs(10);

/// One that has nothing to reserve.
fn candidate<'a>(job: &Job, tokens: &'a [TokenId]) -> Candidate<'a> {
    Candidate {
        shareable: tokens,
        length: tokens.len(),
        final_slots: RequestCosts::kv_slots(job),
        score_width: job.score_width(),
        host_bytes: 0,
        least_kv_bytes: 0,
    }
}

impl<B: Backend> Worker<B> {
    /// Starts requests in turn for as long as the next one is worth its memory.
    pub(super) fn admit(&mut self) {
        self.memory.set_floor(self.requests.all());
        if self.resume_paused() {
            while self.requests.len() < self.settings.limits.max_batch && self.admit_next() {}
        }
        self.requests.publish();
    }

    /// False if one is left that waits for memory, which the queue must not take first.
    fn resume_paused(&mut self) -> bool {
        let mut index = 0;
        while let Some(Paused { sequence, batch_size }) = self.requests.paused.get(index) {
            let running = &mut self.requests.running;
            let (next, snapshot) =
                (candidate(&sequence.job, &sequence.tokens), self.memory.snapshot(running));
            if let Some((leader, tokens)) = snapshot.leader_of(&next) {
                running[leader].kv.expect_follower(tokens);
                index += 1;
                continue;
            }
            let has_its_turn = running.len() < *batch_size
                && snapshot.is_worth_admitting(&next)
                && snapshot.has_memory_for(&next);
            let _prefix = has_its_turn.then(|| Hold::new(&self.memory.pool, &sequence.tokens));
            if !(running.is_empty() || has_its_turn && self.memory.add_batch_slot(running, &next)) {
                return false;
            }
            let paused = self.requests.paused.remove(index);
            self.start(paused.sequence, false);
        }
        true
    }

    /// False if the queue is empty, or its first must wait.
    fn admit_next(&mut self) -> bool {
        let shared = Arc::clone(&self.shared);
        let queue = shared.queue.lock();
        let Some((id, Waiting { job, .. })) = queue.front() else { return false };
        let (costs, prompt) = (&shared.costs, Arc::clone(&job.prompt));
        let (own, output) = (costs.running(job), costs.output(job));
        let source = job.constraint.as_ref().map(|rule| Arc::clone(&rule.grammar));
        let (grammar_bytes, _compiled) = source.as_ref().map_or((0, None), |it| it.need_now());
        let (host_bytes, least_kv_bytes) = (own + output + grammar_bytes, costs.least_kv(job));
        let next = Candidate { host_bytes, least_kv_bytes, ..candidate(job, &prompt) };
        // Claiming memory can wait for a read, and callers must not wait for that.
        drop(queue);

        let running = &mut self.requests.running;
        if !self.memory.snapshot(running).is_worth_admitting(&next) {
            return false;
        }
        // Making room must not evict the prefix that it is about to use.
        let _prefix = Hold::new(&self.memory.pool, &prompt);
        let has_memory = self.memory.snapshot(running).has_memory_for(&next)
            && self.memory.add_batch_slot(running, &next)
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
        let snapshot = self.memory.snapshot(&self.requests.running);
        let awaits = snapshot.should_await_prefix(&next, |rows| self.pass_seconds(rows));
        match snapshot.leader_of(&next).filter(|_| awaits) {
            Some((leader, tokens)) => {
                self.requests.running[leader].kv.expect_follower(tokens);
                self.requests.paused.push(Paused { sequence, batch_size: usize::MAX });
            }
            None => self.start(sequence, true),
        }
        true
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
    fn start(&mut self, mut sequence: Sequence<B>, may_keep: bool) {
        match sequence.adopt_prefix(may_keep && !sequence.was_resumed) {
            Ok(()) => self.requests.add_to_batch(sequence),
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
