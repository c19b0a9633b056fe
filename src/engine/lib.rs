//! The engine: a queue whose requests share each pass over the weights.
//!
//! Callers' threads validate and queue. One worker thread owns the backend, and runs passes.

mod activity;
mod api_error;
mod calls;
mod channel;
mod choice;
mod constraint;
mod conversation;
mod cost_model;
mod costs;
mod defaults;
mod device;
pub mod estimate;
mod event;
#[cfg(test)]
mod faults;
mod grammars;
mod lookahead;
mod monitor;
mod observe;
mod output;
mod params;
mod profile;
mod prompt;
mod queue;
mod replay;
mod request;
mod sampling;
mod scheduler;
mod scoring;
mod sequence;
mod settings;
mod shared;
mod speculation;
mod startup;
mod steering;
mod tools;
mod tracker;
mod validate;
mod worker;

use std::sync::Arc;
use std::thread::JoinHandle;

pub use activity::{Activity, QueueCause, is_disk_bound};
pub use api_error::{GRAMMAR_DEAD_END, INVALID_GRAMMAR};
pub use calls::ToolCallDelta;
pub use channel::{EventSender, RequestHandle};
pub use choice::examine_gpu;
pub use event::*;
pub use grammars::{GrammarSource, LoadedGrammar};
pub use lookahead::{
    Branches, Candidates, MAX_CANDIDATES, RankOptions, Ranked, Ranking, SharedContext, TermPart,
};
pub use params::{ChatRequest, Params, SamplingOptions, changed_members};
pub use queue::QueueLimits;
pub use replay::{OutputRules, Replay, ResolvedParams, SampledToken};
pub use request::*;
pub use settings::*;
pub use steering::{MAX_BIASES, MAX_STOP_TOKENS};
pub use tools::{MAX_CALLS, MAX_TOOLS, MAX_VARIABLES, ToolChoice};
pub use tracker::{RequestLabel, RequestState, Stage, Tracked};
pub use validate::{DEFAULT_MAX_TOKENS, MAX_MESSAGES, MAX_STOPS, RESERVED_TOKENS};

use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, system};
use queuellm_grammar::{Format, GrammarError};
use queuellm_telemetry::metrics::RequestMetrics;
use queuellm_text::date::Date;
use queuellm_text::{TokenId, Tokenizer};
use shared::{Mode, Shared};

/// A running engine. Dropping it stops its threads.
pub struct Engine {
    shared: Arc<Shared>,
    worker: Option<JoinHandle<()>>,
    metrics: RequestMetrics,
    tracker: Arc<tracker::Tracker>,
}

impl Engine {
    /// Opens the model, plans the memory and starts reading. Blocks while a draft model loads.
    pub fn start(settings: EngineSettings) -> Result<Self> {
        Self::launch(settings, None)
    }

    /// As [`Engine::start`], for one request. A budget that is too small is refused with the
    /// smallest that this request needs.
    pub fn start_for(mut settings: EngineSettings, request: &Request) -> Result<Self> {
        (settings.limits.max_batch, settings.kv.has_one_request) = (1, true);
        Self::launch(settings, Some(request.clone()))
    }

    fn launch(settings: EngineSettings, request: Option<Request>) -> Result<Self> {
        let (shared, worker) = startup::spawn(settings, request)?;
        let metrics = RequestMetrics::new(&shared.info.name);
        Ok(Self { shared, worker: Some(worker), metrics, tracker: Arc::default() })
    }

    pub fn info(&self) -> &ModelInfo {
        &self.shared.info
    }

    /// Never waits for a pass.
    pub fn status(&self) -> Status {
        let Shared { ledger, files, queue, gauges, .. } = &*self.shared;
        let queued = queue.lock().len();
        let gauges = gauges.lock().clone();
        Status {
            fault: gauges.fault.or_else(|| self.shared.monitor.fault()),
            queued,
            running: gauges.running,
            memory_budget: ledger.limit(),
            memory_resident: system::resident_bytes(),
            memory_reserved: ledger.promised(),
            pinned_bytes: gauges.pinned_bytes,
            kv_resident_bytes: gauges.kv_resident_bytes,
            kv_spilled_bytes: gauges.kv_spilled_bytes,
            passes: gauges.passes,
            bytes_read: files.bytes_read(),
            read_rate: gauges.read_rate,
            compute_share: gauges.compute_share,
            widest_pass: gauges.widest_pass,
            layer: gauges.layer,
            activity: gauges.activity,
            queue_cause: gauges.queue_cause.filter(|_| queued > 0),
            since_last_layer: gauges.last_layer.map(|finished| finished.elapsed()),
        }
    }

    /// Requests that wait for a place in a pass.
    pub fn queued(&self) -> usize {
        self.shared.queue.lock().len()
    }

    /// Whether a new request would find a place in the queue without displacing one.
    pub fn has_queue_space(&self) -> bool {
        !self.shared.queue_for_arrival().is_full()
    }

    /// For a server, whose limits follow from the memory that the engine has left.
    pub fn limit_queue(&self, limits: QueueLimits) {
        self.shared.queue.lock().limits = limits;
    }

    /// How long the request that is next in the queue has waited.
    pub fn queue_wait(&self) -> Option<std::time::Duration> {
        self.shared.queue.lock().front().map(|(_, next)| next.since.elapsed())
    }

    /// What chat templates take for today, if that is fixed.
    pub fn date(&self) -> Option<Date> {
        self.shared.processor.date
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.shared.ledger
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.shared.processor.tokenizer
    }

    /// A grammar for requests to bring. It is compiled only while one of them runs.
    pub fn grammar_source(
        &self,
        format: Format,
        text: &str,
    ) -> Result<Arc<GrammarSource>, Refusal> {
        self.shared.grammar_source(format, text)
    }

    /// The same, for the strings that a regular expression matches.
    pub fn regex_source(&self, pattern: &str) -> Result<Arc<GrammarSource>, Refusal> {
        self.shared.regex_source(pattern)
    }

    /// Compiles a grammar on the calling thread. It stays compiled for as long as the result is held.
    pub fn load_grammar(
        &self,
        format: Format,
        text: &str,
    ) -> Result<Arc<LoadedGrammar>, GrammarError> {
        let Shared { grammars, ledger, costs, .. } = &*self.shared;
        let most = ledger.limit().saturating_sub(costs.fixed + grammars.loaded_bytes());
        grammars.load(grammars.source(format, text)?, self.tokenizer(), most)
    }

    /// Validates, tokenizes and queues, on the calling thread.
    pub fn submit(&self, mut request: Request) -> Result<RequestHandle, Refusal> {
        let tracked = request.tracked.take();
        self.shared.submit(request).map(|handle| handle.tracked_as(tracked))
    }

    /// The prompt that a request would run with. It validates and tokenizes, on the calling thread.
    pub fn prompt_tokens(&self, request: Request) -> Result<Vec<TokenId>, Refusal> {
        let (checked, _memory) = self.shared.check(request)?;
        self.shared.processor.prompt_tokens(checked)
    }

    /// Keeps an idle engine from starting a pass until the result is dropped, so that all that is
    /// submitted meanwhile can share the first one.
    pub fn hold(&self) -> Hold<'_> {
        self.shared.queue.lock().is_held = true;
        Hold(&self.shared)
    }

    /// Refuses new requests from now on. Those already accepted go on.
    pub fn drain(&self) {
        self.shared.advance_to(Mode::Draining);
    }

    /// Fails every request with [`Failure::Stopped`], and ends the pass within a layer.
    pub fn stop(&self) {
        self.shared.advance_to(Mode::Stopped);
    }
}

/// See [`Engine::hold`].
pub struct Hold<'a>(&'a Shared);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.queue.lock().is_held = false;
        self.0.arrived.notify_one();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
        if let Some(worker) = self.worker.take() {
            // The worker reports its own panics.
            let _ = worker.join();
        }
    }
}
