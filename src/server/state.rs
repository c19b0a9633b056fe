//! What all calls share, and where the server is in its life.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::watch;
use tonic::Status;

use super::allowance::Allowance;
use super::proto;
use super::registry::Registry;
use crate::config::ServerSettings;
use crate::engine::Engine;
use crate::telemetry::metrics::RequestMetrics;

/// The parts that take time to start.
pub struct Loaded {
    pub engine: Engine,
    pub grammars: Registry,
    pub metrics: RequestMetrics,
}

pub struct State {
    pub settings: ServerSettings,
    pub allowance: Allowance,
    loaded: OnceLock<Arc<Loaded>>,
    draining: AtomicBool,
    /// Has a receiver for each call that a drain waits for.
    work: watch::Sender<()>,
}

impl State {
    pub fn new(settings: ServerSettings) -> Self {
        Self {
            settings,
            allowance: Allowance::new(),
            loaded: OnceLock::new(),
            draining: AtomicBool::new(false),
            work: watch::Sender::new(()),
        }
    }

    pub fn become_ready(&self, loaded: Arc<Loaded>) {
        self.allowance.extend_into(loaded.engine.ledger());
        self.loaded.get_or_init(|| loaded);
    }

    pub fn begin_drain(&self) {
        self.draining.store(true, Ordering::SeqCst);
    }

    pub fn engine(&self) -> Option<&Engine> {
        self.loaded.get().map(|loaded| &loaded.engine)
    }

    /// Refuses while starting or draining. An unhealthy engine decides for itself.
    pub fn accepting(&self) -> Result<Arc<Loaded>, Status> {
        if self.draining.load(Ordering::SeqCst) {
            return Err(Status::unavailable("the server is shutting down"));
        }
        self.loaded.get().cloned().ok_or_else(starting)
    }

    pub fn health(&self) -> proto::State {
        match self.engine() {
            _ if self.draining.load(Ordering::SeqCst) => proto::State::Draining,
            None => proto::State::Starting,
            Some(engine) if engine.status().fault.is_some() => proto::State::Unhealthy,
            Some(_) => proto::State::Ready,
        }
    }

    /// Keeps [`State::idle`] waiting for as long as it is held.
    pub fn work_guard(&self) -> watch::Receiver<()> {
        self.work.subscribe()
    }

    pub async fn idle(&self) {
        self.work.closed().await;
    }
}

pub fn starting() -> Status {
    Status::unavailable("the server is still starting")
}
