//! The engine's thread: admit, plan, run a pass, and again.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::costs::RequestCosts;
use super::lock::Lock;
use super::pace::Pace;
use super::scratch::Scratch;
use super::sequence::{Ending, Sequence};
use super::shared::{Mode, Shared, Waiting};
use super::speculation::Speculator;
use super::{EngineSettings, Failure};
use crate::backend::Backend;
use crate::kv::KvCache;
use crate::memory::{Bytes, Reservation, system};
use crate::model::{Capacity, Model};
use crate::stream::Streamer;

/// Rows that admission leaves room for, so that a crowd does not squeeze prefill to a crawl.
const CROWD_ROWS: usize = 32;
/// The share of the budget that a crowd leaves for the queue and for loading grammars.
const CROWD_HEADROOM_SHARE: u64 = 16;
/// How long an idle engine waits for the memory that its next request needs.
const MEMORY_PATIENCE: Duration = Duration::from_secs(10);

pub struct Worker<B: Backend> {
    pub shared: Arc<Shared>,
    pub settings: EngineSettings,
    pub running: Vec<Sequence<B>>,
    pub model: Model<B>,
    pub streamer: Arc<Streamer<B::Buffer>>,
    /// What a pass would read with no spare memory.
    pub cycle_bytes: u64,
    pub scratch: Scratch<B>,
    pub pace: Pace,
    pub speculator: Option<Speculator<B>>,
    /// One row of logits, for sampling to work on.
    pub sampling_row: Vec<f32>,
    pub _fixed_memory: Reservation,
}

impl<B: Backend> Worker<B> {
    pub fn run(&mut self) {
        let mut starved_since = None;
        while self.await_work() {
            self.running.retain(|sequence| !sequence.outbox.is_abandoned());
            self.admit();
            if self.running.is_empty() {
                self.starve(&mut starved_since);
                continue;
            }
            starved_since = None;
            if let Err(error) = self.pass() {
                if self.shared.mode() == Mode::Stopped {
                    break;
                }
                tracing::warn!("a pass failed: {error}");
                self.shared.gauges.lock().fault = Some(error.to_string());
                self.fail_running(&Failure::Engine(error.to_string()));
            }
        }
        self.fail_running(&Failure::Stopped);
    }

    /// Waits until there is a request. False once the engine is stopped.
    fn await_work(&mut self) -> bool {
        if self.running.is_empty() {
            self.rest();
            // A request that just misses a pass waits for all of it, so a burst gets a moment to land.
            let gathering = Duration::from_secs_f64((self.pass_seconds(1) / 50.0).min(1.0));
            let Shared { queue, arrived, .. } = &*self.shared;
            let live = || self.shared.mode() != Mode::Stopped;
            let mut queue = queue.lock();
            arrived.wait_while(&mut queue, |queue| queue.is_empty() && live());
            let batch = self.settings.limits.max_batch;
            arrived.wait_while_for(&mut queue, |queue| queue.len() < batch && live(), gathering);
        }
        self.shared.mode() != Mode::Stopped
    }

    /// Gives back what passes took.
    fn rest(&mut self) {
        self.publish_running();
        self.scratch.keep_seats(0);
        self.scratch.fit(Capacity::default(), 0);
        self.speculator.iter_mut().for_each(Speculator::rest);
        self.shared.ledger.set_yielding(0);
        system::release_free_pages();
    }

    /// Takes requests in turn for as long as the next one's memory can be promised.
    fn admit(&mut self) {
        let shared = Arc::clone(&self.shared);
        while self.running.len() < self.settings.limits.max_batch {
            let mut queue = shared.queue.lock();
            let Some((id, next)) = queue.front() else { break };
            let costs = shared.costs;
            let needs = [costs.running(&next.job), costs.output(&next.job)];
            let (total, slots) = (costs.admission(&next.job), RequestCosts::kv_slots(&next.job));
            // Claiming memory can wait for a read, and callers must not wait for that.
            let Some(memory) = parking_lot::MutexGuard::unlocked(&mut queue, || {
                self.make_room(total).then(|| self.reserve(slots, needs)).flatten()
            }) else {
                break;
            };
            if let Some(waiting) = queue.serve(id) {
                shared.gauges.lock().running = self.running.len() + 1;
                drop(queue);
                self.start(waiting, memory);
            }
        }
        self.publish_running();
    }

    /// Secures a row of the workspace for one more request, and frees `bytes` beside it if it can.
    fn make_room(&mut self, bytes: u64) -> bool {
        let headroom = self.shared.ledger.limit() / CROWD_HEADROOM_SHARE;
        let (crowd, bytes) =
            if self.running.is_empty() { (0, bytes) } else { (CROWD_ROWS, bytes + headroom) };
        let seats = Capacity { rows: crowd, logit_rows: 0 }.plus(self.running.len() + 1);
        let wanted = self.scratch.bytes(seats) + bytes;
        let drafts: u64 = self.running.iter().map(|sequence| sequence.drafting.cache_bytes()).sum();
        if wanted > self.scratch.ceiling() + self.tree_page_bytes() + drafts {
            return false;
        }
        // A request goes before the others' speculation.
        if wanted > self.scratch.ceiling() {
            self.running.iter_mut().for_each(|sequence| sequence.kv.shrink(0));
        }
        for sequence in &mut self.running {
            if wanted > self.scratch.ceiling() {
                sequence.drafting.drop_cache();
            }
        }
        let limit = self.scratch.ceiling().saturating_sub(bytes);
        self.scratch.fit(seats, limit)
    }

    fn reserve(&self, slots: usize, needs: [u64; 2]) -> Option<(KvCache<B>, [Reservation; 2])> {
        let ledger = &self.shared.ledger;
        let kv =
            KvCache::new(Rc::clone(self.model.backend()), self.model.kv, ledger, slots).ok()?;
        Some((kv, [ledger.reserve(needs[0]).ok()?, ledger.reserve(needs[1]).ok()?]))
    }

    fn start(&mut self, waiting: Waiting, (kv, [own, mut output]): (KvCache<B>, [Reservation; 2])) {
        let Waiting { job, outbox, since, memory: queued } = waiting;
        // The prompt stays with the ticket, however long its caller keeps that.
        output.absorb(queued);
        outbox.pay_with(output);
        let tokenizer = &self.shared.intake.tokenizer;
        let lock = job.constraint.as_ref().map(|rule| Lock::new(rule, tokenizer, job.ignore_eos));
        match lock.transpose() {
            Ok(lock) => {
                let mut sequence = Sequence::new(job, outbox, kv, lock, own, tokenizer);
                sequence.stats.queue_seconds = since.elapsed().as_secs_f64();
                self.running.push(sequence);
            }
            Err(error) => outbox.fail(error.into()),
        }
    }

    /// Nothing runs, and the next request does not fit beside grammars and the queue. Waits a
    /// little, and in the end refuses it rather than let it block the queue for ever.
    fn starve(&self, since: &mut Option<Instant>) {
        let mut queue = self.shared.queue.lock();
        let Some((id, next)) = queue.front() else {
            *since = None;
            return;
        };
        if since.get_or_insert_with(Instant::now).elapsed() < MEMORY_PATIENCE {
            self.shared.arrived.wait_for(&mut queue, Duration::from_millis(20));
            return;
        }
        let ledger = &self.shared.ledger;
        let message = format!(
            "the request needs {}, but grammars and other requests leave only {} of the {} memory budget",
            Bytes(self.shared.costs.admission(&next.job)),
            Bytes(ledger.available()),
            Bytes(ledger.limit()),
        );
        *since = None;
        if let Some(waiting) = queue.remove(id) {
            waiting.outbox.fail(Failure::Memory(message));
        }
    }

    /// Removes the requests that have an ending, and tells their callers.
    pub fn retire(&mut self, endings: impl IntoIterator<Item = Option<Ending>>) {
        let mut last_words = Vec::new();
        for (sequence, ending) in std::mem::take(&mut self.running).into_iter().zip(endings) {
            match ending {
                Some(ending) => last_words.push(sequence.end(ending)),
                None => self.running.push(sequence),
            }
        }
        self.publish_running();
        last_words.into_iter().for_each(|(outbox, event)| outbox.post(event));
    }

    fn fail_running(&mut self, failure: &Failure) {
        self.retire(std::iter::repeat_with(|| Some(Err(failure.clone()))));
    }

    pub fn publish_running(&self) {
        self.shared.gauges.lock().running = self.running.len();
    }
}
