//! The engine's thread: admit, plan, run a pass, and again.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admission::Parked;
use super::pace::Pace;
use super::queue::Queue;
use super::scratch::Scratch;
use super::sequence::{Ending, Sequence};
use super::shared::{Mode, Shared, Waiting};
use super::speculation::Speculator;
use super::{EngineSettings, Failure};
use queuellm_backend::Backend;
use queuellm_base::error::{Error, Result};
use queuellm_base::machine::Awake;
use queuellm_base::memory::{Bytes, Reservation, system};
use queuellm_cache::Pool;
use queuellm_io::Streamer;
use queuellm_models::{Capacity, Model};

/// How long an idle engine waits for the memory that its next request needs: before it takes that
/// from the end of the queue, and before it gives up.
const SHEDDING_PATIENCE: Duration = Duration::from_secs(1);
const MEMORY_PATIENCE: Duration = Duration::from_secs(10);

pub struct Worker<B: Backend> {
    pub shared: Arc<Shared>,
    pub settings: EngineSettings,
    /// Oldest first, as `parked` is.
    pub running: Vec<Sequence<B>>,
    pub parked: Vec<Parked<B>>,
    pub pool: Rc<RefCell<Pool<B>>>,
    pub model: Model<B>,
    pub streamer: Arc<Streamer<B::Buffer>>,
    /// What a pass would read with no spare host memory.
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
        let (mut starved_since, mut awake) = (None, None);
        while self.await_work(&mut awake) {
            self.running.retain_mut(Sequence::stays);
            self.parked.retain_mut(|parked| parked.sequence.stays());
            self.admit();
            if self.running.is_empty() {
                self.starve(&mut starved_since);
                continue;
            }
            starved_since = None;
            if let Err(error) = self.step() {
                if self.shared.mode() == Mode::Stopped {
                    break;
                }
                tracing::warn!("a pass failed: {error}");
                let failure = match error {
                    // The monitor reports it, and sees it end.
                    Error::Storage(cause) => Failure::Storage(cause),
                    other => {
                        self.shared.gauges.lock().fault = Some(other.to_string());
                        Failure::Engine(other.to_string())
                    }
                };
                self.fail_running(&failure);
            }
        }
        self.running.extend(self.parked.drain(..).map(|parked| parked.sequence));
        self.fail_running(&Failure::Stopped);
    }

    fn step(&mut self) -> Result<()> {
        self.cycle_bytes = self.streamer.host_cycle_bytes();
        self.pool.borrow_mut().expire();
        self.tend_pages()?;
        if let Some(endings) = self.rewind_losses() {
            self.retire(endings.into_iter().map(Option::flatten));
        }
        self.extend_outputs();
        self.secure_seats()?;
        if self.running.is_empty() { Ok(()) } else { self.pass() }
    }

    /// If pages were found damaged, says for each request whether it went back, and how it ended.
    pub fn rewind_losses(&mut self) -> Option<Vec<Option<Option<Ending>>>> {
        let has_losses = self.pool.borrow_mut().take_losses();
        has_losses.then(|| self.running.iter_mut().map(Sequence::rewind_to_loss).collect())
    }

    /// Waits until there is a request, and lets the machine sleep only meanwhile. False once the
    /// engine is stopped.
    fn await_work(&mut self, awake: &mut Option<Awake>) -> bool {
        while self.admitted() == 0 {
            self.rest();
            // A request that just misses a pass waits for all of it, so a burst gets a moment to land.
            let gathering = Duration::from_secs_f64((self.pass_seconds(1) / 50.0).min(1.0));
            let Shared { queue, arrived, ledger, .. } = &*self.shared;
            let live = || self.shared.mode() != Mode::Stopped;
            let owes_memory = || self.idle_kv_bytes() > 0 && ledger.has_waiters();
            if queue.lock().is_empty() {
                *awake = None;
            }
            let expiry_check = self.pool.borrow_mut().expire();
            let mut queue = queue.lock();
            let is_idle = |queue: &mut Queue<_>| queue.is_empty() && live() && !owes_memory();
            arrived.wait_while_for(&mut queue, is_idle, expiry_check);
            if !queue.is_empty() || !live() {
                let is_short = |queue: &mut Queue<_>| queue.len() < self.settings.limits.max_batch;
                arrived.wait_while_for(&mut queue, |queue| is_short(queue) && live(), gathering);
                break;
            }
        }
        awake.get_or_insert_with(|| Awake::keep("QueueLLM is answering requests"));
        self.shared.mode() != Mode::Stopped
    }

    /// What an idle engine's pages hold of the budget.
    fn idle_kv_bytes(&self) -> u64 {
        if self.shared.device.is_some() { 0 } else { self.pool.borrow().held_bytes() }
    }

    /// Gives back what passes took.
    fn rest(&mut self) {
        self.scratch.keep_seats(0);
        self.scratch.fit(Capacity::default(), 0);
        self.speculator.iter_mut().for_each(Speculator::rest);
        self.lower_floor();
        let mut pool = self.pool.borrow_mut();
        pool.clear_fault();
        pool.make_room(0, self.intake_bytes());
        pool.tidy();
        drop(pool);
        self.shared.ledger.set_yielding(self.idle_kv_bytes());
        self.publish_running();
        system::release_free_pages();
    }

    /// Nothing runs, and the next request does not fit. One that never will is refused at once.
    /// Otherwise it is not the one to suffer for the memory that those behind it hold.
    fn starve(&self, since: &mut Option<(u64, Instant)>) {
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
            (costs.admission(job) + grammar, ledger.available() + self.idle_kv_bytes());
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
                    .for_each(|it| it.outbox.fail(Failure::Memory(cause.into())));
                arrived.wait_for(&mut queue, Duration::from_millis(50));
                return;
            }
        };
        *since = None;
        queue.remove(id).into_iter().for_each(|waiting| waiting.outbox.fail(failure.clone()));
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
        if !last_words.is_empty() {
            self.pool.borrow_mut().clear_fault();
            self.lower_floor();
        }
        self.publish_running();
        last_words.into_iter().for_each(|(outbox, event)| outbox.post(event));
    }

    fn fail_running(&mut self, failure: &Failure) {
        self.retire(std::iter::repeat_with(|| Some(Err(failure.clone()))));
    }

    pub fn publish_running(&self) {
        let (pool, mut gauges) = (self.pool.borrow(), self.shared.gauges.lock());
        gauges.running = self.admitted();
        (gauges.kv_resident_bytes, gauges.kv_spilled_bytes) =
            (pool.resident_bytes(), pool.spilled_bytes());
    }
}
