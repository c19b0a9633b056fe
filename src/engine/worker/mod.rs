//! The engine's thread: admit, plan, run a pass, and again.
//!
//! The [scheduler](crate::scheduler) decides, the [`MemoryManager`] applies that, and the [`Runner`]
//! runs the pass.

mod admission;
mod logits;
mod memory;
mod planner;
mod requests;
mod runner;
mod sampling_threads;
mod searches;
mod workspace;

use std::sync::Arc;
use std::time::{Duration, Instant};

use queuellm_backend::Backend;
use queuellm_base::error::{Error, Result};
use queuellm_base::machine::Awake;
use queuellm_base::memory::Reservation;

pub use self::memory::MemoryManager;
use self::requests::Requests;
pub use self::runner::Runner;
pub use self::workspace::{SMALLEST, Scratch};
use crate::queue::Queue;
use crate::scheduler::Policy;
use crate::sequence::{Ending, Sequence};
use crate::shared::{Mode, Shared};
use crate::speculation::Speculator;
use crate::{EngineSettings, Failure};

pub struct Worker<B: Backend> {
    shared: Arc<Shared>,
    settings: EngineSettings,
    policy: Policy,
    requests: Requests<B>,
    memory: MemoryManager<B>,
    runner: Runner<B>,
    speculator: Option<Speculator>,
    _fixed_memory: Reservation,
}

impl<B: Backend> Worker<B> {
    pub fn new(
        (shared, settings, policy): (Arc<Shared>, EngineSettings, Policy),
        memory: MemoryManager<B>,
        runner: Runner<B>,
        speculator: Option<Speculator>,
        fixed_memory: Reservation,
    ) -> Self {
        let requests = Requests::new(Arc::clone(&shared), memory.pool.clone());
        Self {
            shared,
            settings,
            policy,
            requests,
            memory,
            runner,
            speculator,
            _fixed_memory: fixed_memory,
        }
    }

    pub fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    pub fn run(&mut self) {
        let (mut starved_since, mut awake) = (None, None);
        while self.await_work(&mut awake) {
            self.requests.drop_cancelled();
            self.admit();
            if self.requests.running.is_empty() {
                if !self.shared.queue.lock().is_empty() {
                    self.speculator.iter_mut().for_each(Speculator::release);
                }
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
        let Requests { running, paused, .. } = &mut self.requests;
        running.extend(paused.drain(..).map(|paused| paused.sequence));
        self.fail_running(&Failure::Stopped);
        self.runner.store_popularity();
    }

    fn step(&mut self) -> Result<()> {
        let began = Instant::now();
        self.memory.weight_bytes = self.runner.weight_bytes();
        let headroom = self.snapshot().headroom();
        self.memory.rebalance(&self.runner.cost_model, headroom)?;
        if let Some(endings) = self.requests.rewind_losses() {
            self.retire(endings.into_iter().map(Option::flatten));
        }
        self.extend_outputs();
        self.requests.running.iter_mut().for_each(|it| it.look_ahead(&self.shared.processor));
        self.secure_one_row_each()?;
        if self.requests.running.is_empty() {
            return Ok(());
        }
        let span = runner::pass_span(&self.requests.running);
        let _entered = span.enter();
        self.plan()?;
        let endings = self.runner.run(
            &mut self.requests,
            &mut self.memory,
            self.speculator.as_mut(),
            &span,
        )?;
        self.shared.gauges.lock().end_pass(began.elapsed());
        self.retire(endings);
        self.checkpoint();
        Ok(())
    }

    /// Waits until there is a request, and lets the machine sleep only meanwhile. False once the
    /// engine is stopped.
    fn await_work(&mut self, awake: &mut Option<Awake>) -> bool {
        while self.requests.len() == 0 {
            let is_awaited = self.shared.ledger.has_waiters();
            let free = if is_awaited { Speculator::release } else { Speculator::rest };
            self.speculator.iter_mut().for_each(free);
            self.memory.release();
            self.requests.publish();
            // A request that just misses a pass waits for all of it, so a burst gets a moment to arrive.
            let gathering = Duration::from_secs_f64((self.pass_seconds(1) / 50.0).min(1.0));
            let Shared { queue, arrived, ledger, .. } = &*self.shared;
            let live = || self.shared.mode() != Mode::Stopped;
            let drafting = self.speculator.as_ref().map_or(0, Speculator::optional_bytes);
            let owes_memory = || self.memory.idle_kv_bytes() + drafting > 0 && ledger.has_waiters();
            if queue.lock().is_empty() {
                *awake = None;
            }
            let expiry_check = self.memory.pool.borrow_mut().expire();
            let mut queue = queue.lock();
            let is_idle = |queue: &mut Queue<_>| queue.is_empty() && live() && !owes_memory();
            arrived.wait_while_for(&mut queue, is_idle, expiry_check);
            if !queue.is_empty() || !live() {
                arrived.wait_while(&mut queue, |queue| queue.is_held && live());
                let is_short = |queue: &mut Queue<_>| queue.len() < self.settings.limits.max_batch;
                arrived.wait_while_for(&mut queue, |queue| is_short(queue) && live(), gathering);
                break;
            }
        }
        awake.get_or_insert_with(|| Awake::keep("QueueLLM is answering requests"));
        self.shared.mode() != Mode::Stopped
    }

    fn pass_seconds(&self, rows: usize) -> f64 {
        self.runner.cost_model.seconds(rows, self.memory.read_bytes())
    }

    /// Saves the KV of durable requests, where it would be slow to compute again. So quick work never
    /// wears the disk.
    fn checkpoint(&mut self) {
        // After a restart they would all catch up in the same passes.
        let batch_size = self.requests.running.len();
        let worth = f64::from(self.settings.checkpoint_seconds) * batch_size as f64;
        for Sequence { kv, tokens, .. } in
            self.requests.running.iter_mut().filter(|it| it.job.durable)
        {
            let unsaved = kv.unsaved_tokens();
            if unsaved > 0
                && self.runner.cost_model.prompt_seconds(batch_size * unsaved, 0) >= worth
            {
                kv.checkpoint(tokens);
            }
        }
    }

    /// Removes the running sequences that have an ending, and tells their callers.
    fn retire(&mut self, endings: impl IntoIterator<Item = Option<Ending>>) {
        let mut last_events = Vec::new();
        for (sequence, ending) in
            std::mem::take(&mut self.requests.running).into_iter().zip(endings)
        {
            match ending {
                Some(ending) => {
                    last_events.push((sequence.may_store_prompt(), sequence.end(ending)))
                }
                None => self.requests.running.push(sequence),
            }
        }
        if !last_events.is_empty() {
            self.memory.pool.borrow_mut().clear_fault();
            self.memory.set_floor(self.requests.all());
        }
        self.requests.publish();
        for (may_store, (sender, event)) in last_events {
            // Its caller may count on the file as soon as the request has ended.
            match may_store {
                true => self.memory.pool.borrow_mut().after_writes(move || sender.post(event)),
                false => sender.post(event),
            }
        }
    }

    fn fail_running(&mut self, failure: &Failure) {
        self.retire(std::iter::repeat_with(|| Some(Err(failure.clone()))));
    }
}
