//! The engine: a queue whose requests share each pass over the weights.

mod event;
mod request;
mod settings;

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

pub use event::*;
pub use request::*;
pub use settings::*;

use crate::error::Result;
use crate::grammar::{Format, Grammar, GrammarError};
use crate::memory::Ledger;
use crate::text::{TokenId, Tokenizer};

/// A running engine. Dropping it stops its threads.
pub struct Engine {}

impl Engine {
    /// Opens the model, plans the memory and starts reading. Blocks while a draft model loads.
    pub fn start(settings: &EngineSettings) -> Result<Self> {
        todo!()
    }
    pub fn info(&self) -> &ModelInfo {
        todo!()
    }
    /// Never waits for a pass.
    pub fn status(&self) -> Status {
        todo!()
    }
    pub fn ledger(&self) -> &Arc<Ledger> {
        todo!()
    }
    pub fn tokenizer(&self) -> &Tokenizer {
        todo!()
    }
    /// Compiles on the calling thread.
    pub fn compile_grammar(
        &self,
        format: Format,
        source: &str,
    ) -> Result<Arc<Grammar>, GrammarError> {
        todo!()
    }
    /// Validates, tokenizes and queues, on the calling thread.
    pub fn submit(&self, request: Request) -> Result<Ticket, Refusal> {
        todo!()
    }
    /// Refuses new requests from now on. Those already accepted go on.
    pub fn drain(&self) {
        todo!()
    }
    /// Fails every request with [`Failure::Stopped`], and ends the pass within a layer.
    pub fn stop(&self) {
        todo!()
    }
}

/// A caller's hold on an accepted request. Dropping it cancels the request.
pub struct Ticket {}

impl Ticket {
    pub fn prompt_tokens(&self) -> &[TokenId] {
        todo!()
    }
    pub fn seed(&self) -> u64 {
        todo!()
    }
    /// The limit in force, with the default resolved.
    pub fn max_tokens(&self) -> usize {
        todo!()
    }
    pub fn progress(&self) -> Progress {
        todo!()
    }
    /// The next event, or `None` if none came in time.
    pub fn wait(&self, patience: Duration) -> Option<Event> {
        todo!()
    }
    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Event> {
        todo!()
    }
}
