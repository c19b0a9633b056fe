//! The engine: a queue whose requests share each pass over the weights.
//!
//! Callers' threads validate and queue. One worker thread owns the backend, and runs passes.

mod admission;
mod checkpoint;
mod choice;
mod costs;
mod device;
pub mod estimate;
mod event;
#[cfg(test)]
mod faults;
mod lock;
mod mailbox;
mod monitor;
mod output;
mod pace;
mod pass;
mod past;
mod planner;
mod prompt;
mod queue;
mod request;
mod room;
mod sampling;
mod scheduler;
mod scoring;
mod scratch;
mod sequence;
mod settings;
mod shared;
mod speculation;
mod startup;
mod survey;
mod validate;
mod worker;

use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;

pub use event::*;
pub use mailbox::Ticket;
pub use past::{Drawn, Past, Terms};
pub use request::*;
pub use settings::*;
pub use validate::{MAX_MESSAGES, MAX_STOPS};

use crate::error::Result;
use crate::grammar::{Format, Grammar, GrammarError, Vocabulary};
use crate::memory::{Ledger, system};
use crate::text::Tokenizer;
use shared::{Mode, Shared};

/// A running engine. Dropping it stops its threads.
pub struct Engine {
    shared: Arc<Shared>,
    worker: Option<JoinHandle<()>>,
    vocabulary: Mutex<Option<Arc<Vocabulary>>>,
}

impl Engine {
    /// Opens the model, plans the memory and starts reading. Blocks while a draft model loads.
    pub fn start(settings: &EngineSettings) -> Result<Self> {
        Self::launch(settings, None)
    }

    /// As [`Engine::start`], for one request. A budget that is too small is refused with the
    /// smallest that this request needs.
    pub fn start_for(settings: &EngineSettings, request: &Request) -> Result<Self> {
        let limits = Limits { max_batch: 1, ..settings.limits };
        Self::launch(&EngineSettings { limits, ..settings.clone() }, Some(request.clone()))
    }

    fn launch(settings: &EngineSettings, request: Option<Request>) -> Result<Self> {
        let (shared, worker) = startup::spawn(settings.clone(), request)?;
        Ok(Self { shared, worker: Some(worker), vocabulary: Mutex::new(None) })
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
            since_last_layer: gauges.last_layer.map(|finished| finished.elapsed()),
        }
    }

    /// Requests that wait for a place in a pass.
    pub fn queued(&self) -> usize {
        self.shared.queue.lock().len()
    }

    /// Whether a new request would find a place in the queue without displacing one.
    pub fn has_room(&self) -> bool {
        self.queued() < self.shared.intake.limits.queue_depth
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.shared.ledger
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.shared.intake.tokenizer
    }

    /// Compiles on the calling thread.
    pub fn compile_grammar(
        &self,
        format: Format,
        source: &str,
    ) -> Result<Arc<Grammar>, GrammarError> {
        let vocabulary = match &mut *self.vocabulary.lock() {
            Some(built) => Arc::clone(built),
            unbuilt => unbuilt.insert(Vocabulary::new(self.tokenizer(), self.ledger())?).clone(),
        };
        let compiled = Grammar::compile(format, source, &vocabulary, self.ledger());
        crate::memory::system::release_free_pages();
        compiled
    }

    /// Validates, tokenizes and queues, on the calling thread.
    pub fn submit(&self, request: Request) -> Result<Ticket, Refusal> {
        self.shared.submit(request)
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

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
        if let Some(worker) = self.worker.take() {
            // The worker reports its own panics.
            let _ = worker.join();
        }
    }
}
