//! What callers' threads and the worker have in common.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::channel::{EventSender, RequestHandle};
use super::costs::{RequestCosts, advice};
use super::device::DevicePlan;
use super::grammars::{GrammarSource, Grammars, Need};
use super::monitor::Monitor;
use super::queue::{Claim, Queue};
use super::validate::{Checked, InputProcessor, Job};
use super::{Activity, Constraint, Failure, ModelInfo, QueueCause, Refusal, Request};
use queuellm_base::memory::{Bytes, Ledger, Reservation, Shortfall};
use queuellm_grammar::{self as grammar, Format, Grammar, GrammarError};
use queuellm_io::WeightFiles;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Open,
    Draining,
    Stopped,
}

#[derive(Clone, Default)]
pub struct Gauges {
    pub fault: Option<String>,
    pub running: usize,
    pub passes: u64,
    /// Layers finished in the current pass.
    pub layer: usize,
    pub last_layer: Option<Instant>,
    pub pinned_bytes: u64,
    pub kv_resident_bytes: u64,
    pub kv_spilled_bytes: u64,
    pub read_rate: f64,
    pub compute_share: Option<f64>,
    pub widest_pass: usize,
    pub activity: Activity,
    pub queue_cause: Option<QueueCause>,
}

impl Gauges {
    pub fn end_pass(&mut self, took: Duration) {
        self.activity.end_pass(took, self.compute_share.unwrap_or(1.0));
    }
}

/// A request in the queue.
pub struct Waiting {
    pub job: Job,
    pub sender: EventSender,
    pub since: Instant,
    pub memory: Reservation,
}

pub struct Shared {
    pub info: ModelInfo,
    pub processor: InputProcessor,
    pub costs: RequestCosts,
    pub grammars: Grammars,
    pub ledger: Arc<Ledger>,
    /// The division of a device's own memory, if it has that.
    pub device: Option<DevicePlan>,
    pub files: Arc<WeightFiles>,
    pub monitor: Monitor,
    pub queue: Mutex<Queue<Waiting>>,
    /// Wakes the worker, which waits on the queue's lock.
    pub arrived: Condvar,
    /// Changes only under the queue's lock, so that no request is queued after the last is failed.
    pub mode: Mutex<Mode>,
    pub gauges: Mutex<Gauges>,
    /// Ends the worker's wait for a read.
    pub interrupt: Box<dyn Fn() + Send + Sync>,
}

impl Shared {
    pub fn submit(self: &Arc<Self>, mut request: Request) -> Result<RequestHandle, Refusal> {
        self.check_open()?;
        let claim =
            Claim { caller: std::mem::take(&mut request.caller), priority: request.priority };
        let source = request.constraint.as_ref().map(|rule| Arc::clone(&rule.grammar));
        let rank = request.rank.clone().map(|options| (options, source));
        let (checked, mut memory) = self.check(request)?;
        let mut job = self.processor.tokenize(checked)?;
        if let Some(source) = job.call_grammar.take().filter(|_| rank.is_none()) {
            let thinking_budget = job.constraint.as_ref().map_or(0, |own| own.thinking_budget);
            let grammar = self.grammar_source(Format::Tools, &source)?;
            job.constraint = Some(Constraint { grammar, thinking_budget });
        }
        memory.shrink(self.costs.waiting(&job));

        self.prepare_grammar(&mut job)?;
        if let Some((options, source)) = rank {
            self.prepare_ranking(options, source, &mut job)?;
        }
        self.check_job_fits(&job)?;
        if let Some(shortfall) = self.costs.device_shortfall(&job) {
            return Err(Refusal::TooLarge(shortfall));
        }
        let queued = self.costs.waiting(&job);
        memory.absorb(self.ledger.reserve_soon(queued - memory.bytes()).map_err(busy)?);

        // A source counts against the queue's share only for the request that brought it.
        let source = job.constraint.as_ref().map(|rule| &rule.grammar);
        let queued = queued + source.map_or(0, |source| source.charge_once());

        let mut queue = self.queue_for_arrival();
        self.check_open()?;
        let id = queue.next_id();
        let (sender, handle) = EventSender::open(self, id, &job);
        match queue.push(claim, queued, Waiting { job, sender, since: Instant::now(), memory }) {
            Ok(None) => {}
            Ok(Some(displaced)) => displaced.sender.fail(Failure::Displaced),
            Err(_) => {
                let depth = queue.len();
                // The request handle takes this lock as it drops.
                drop(queue);
                return Err(Refusal::Busy(format!(
                    "the queue is full: {depth} requests are waiting"
                )));
            }
        }
        if !queue.is_held {
            self.arrived.notify_one();
        }
        Ok(handle)
    }

    /// Also gives the memory for tokenizing it.
    pub fn check(&self, request: Request) -> Result<(Checked, Reservation), Refusal> {
        let checked = self.processor.check(request)?;
        let processing_bytes = self.processor.working_bytes(&checked);
        self.check_fits(processing_bytes, || "tokenizing this prompt".into())?;
        let memory = self.ledger.reserve_soon(processing_bytes).map_err(busy)?;
        Ok((checked, memory))
    }

    /// The queue, which then knows whether it is full.
    pub fn queue_for_arrival(&self) -> MutexGuard<'_, Queue<Waiting>> {
        let mut queue = self.queue.lock();
        queue.running = self.gauges.lock().running;
        queue
    }

    pub fn grammar_source(
        &self,
        format: Format,
        text: &str,
    ) -> Result<Arc<GrammarSource>, Refusal> {
        self.grammars.source(format, text).or_else(|shortfall| {
            self.check_fits(shortfall.wanted, || "reading this grammar".into())?;
            Err(busy(shortfall))
        })
    }

    pub fn regex_source(&self, pattern: &str) -> Result<Arc<GrammarSource>, Refusal> {
        // Translating never waits for memory, and asks for it in steps.
        const MOST_WAITS: usize = 32;
        let mut waits = 0;
        loop {
            match grammar::regex_as_gbnf(pattern, &self.ledger) {
                Ok((text, _memory)) => return self.grammar_source(Format::Gbnf, &text),
                Err(GrammarError::Memory(lack)) if waits == MOST_WAITS => return Err(busy(lack)),
                Err(GrammarError::Memory(Shortfall { wanted, .. })) => {
                    self.check_fits(wanted, || "compiling this pattern".into())?;
                    drop(self.ledger.reserve_soon(wanted).map_err(busy)?);
                    waits += 1;
                }
                Err(error) => return Err(Refusal::Grammar(Format::Gbnf, error.to_string())),
            }
        }
    }

    /// Waits a moment for memory that a caller's thread needs for `work`.
    pub fn reserve_for(&self, work: &str, bytes: u64) -> Result<Reservation, Refusal> {
        self.check_fits(bytes, || work.into())?;
        self.ledger.reserve_soon(bytes).map_err(busy)
    }

    /// Compiles on the calling thread, unless the grammar is compiled already.
    pub fn compile_soon(&self, source: &GrammarSource) -> Result<Arc<Grammar>, Refusal> {
        self.grammars.compile(source, &self.processor.tokenizer).or_else(|error| match error {
            GrammarError::Memory(shortfall) => {
                self.check_fits(shortfall.wanted, || "compiling this grammar".into())?;
                Err(busy(shortfall))
            }
            error => Err(Refusal::Grammar(source.format(), error.to_string())),
        })
    }

    fn prepare_grammar(&self, job: &mut Job) -> Result<(), Refusal> {
        let Some(source) = job.constraint.as_mut().map(|rule| &mut rule.grammar) else {
            return Ok(());
        };
        let format = source.format();
        if format == Format::JsonSchema && !job.rules.fixes_json_spacing {
            *source =
                self.grammar_source(format, &grammar::with_flexible_whitespace(source.text()))?;
        }
        let checked = self.grammars.check(source, &self.processor.tokenizer);
        checked.map_err(|error| Refusal::Grammar(format, error.to_string()))
    }

    /// Refuses a job that could not run even with nothing beside it but the loaded grammars.
    pub fn check_job_fits(&self, job: &Job) -> Result<(), Refusal> {
        let (own, work) = (self.costs.total(job), || self.costs.describe(job));
        let Some(source) = job.constraint.as_ref().map(|rule| &rule.grammar) else {
            return self.check_fits(own, work);
        };
        let (own, mut need) = (own + source.text().len() as u64, source.need_alone());
        if self.fits(own + need.bytes) {
            return Ok(());
        }
        if need.is_lower_bound
            && let Some(bytes) = self.grammars.bound(source, &self.processor.tokenizer)
        {
            need = Need { bytes, is_lower_bound: false };
        }
        let work = format!("{}, under this grammar", work());
        Err(self.too_large(Need { bytes: own + need.bytes, ..need }, &work))
    }

    pub fn check_fits(&self, bytes: u64, work: impl FnOnce() -> String) -> Result<(), Refusal> {
        let need = Need { bytes, is_lower_bound: false };
        if self.fits(bytes) { Ok(()) } else { Err(self.too_large(need, &work())) }
    }

    fn fits(&self, bytes: u64) -> bool {
        self.costs.fixed + self.grammars.loaded_bytes() + bytes <= self.ledger.limit()
    }

    fn too_large(&self, need: Need, work: &str) -> Refusal {
        let (budget, loaded) = (Bytes(self.ledger.limit()), self.grammars.loaded_bytes());
        let beside = format!(", beside {} for loaded grammars", Bytes(loaded));
        let beside = if loaded > 0 { &beside } else { "" };
        let advice = advice(self.costs.smallest_budget(loaded + need.bytes), need.is_lower_bound);
        Refusal::TooLarge(format!(
            "the memory budget of {budget} is too small for {work}{beside}; {advice}"
        ))
    }

    fn check_open(&self) -> Result<(), Refusal> {
        let state = match self.mode() {
            Mode::Open => return Ok(()),
            Mode::Draining => "is shutting down",
            Mode::Stopped => "has stopped",
        };
        Err(Refusal::Unavailable(format!("the engine {state}")))
    }

    pub fn mode(&self) -> Mode {
        *self.mode.lock()
    }

    /// The account of the workspace and of KV.
    pub fn working(&self) -> &Arc<Ledger> {
        self.device.as_ref().map_or(&self.ledger, |device| &device.working)
    }

    /// Has an idle worker look at the ledger.
    pub fn wake_worker(&self) {
        // With the lock, the worker is either waiting or has yet to look.
        drop(self.queue.lock());
        self.arrived.notify_one();
    }

    pub fn advance_to(&self, mode: Mode) {
        let queue = self.queue.lock();
        let reached = mode.max(self.mode());
        *self.mode.lock() = reached;
        drop(queue);
        self.arrived.notify_one();
        if mode == Mode::Stopped {
            (self.interrupt)();
        }
    }
}

fn busy(cause: Shortfall) -> Refusal {
    Refusal::Busy(format!("there is no memory to queue the request: {cause}"))
}
