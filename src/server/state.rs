//! What all calls share, at either front end, and where the server is in its life.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, watch};

use super::access::Access;
use super::capacity::{CALL_BYTES, Capacity, Slots};
use super::memory::ServerMemory;
use super::names::check_name;
use super::registry::Registry;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::Reservation;
use queuellm_config::ServerSettings;
use queuellm_engine::{Engine, GrammarSource};
use queuellm_jobs::Workers;
use queuellm_jobs::durable::DurableRequests;
use queuellm_jobs::hosted::Hosted;

/// More than one, so that a long prompt does not hold up short ones.
const TOKENIZING_THREADS: usize = 4;
/// The bounds of `Retry-After`. OpenAI's older clients ignore a value above a minute.
const SOONEST_RETRY: Duration = Duration::from_secs(5);
const LATEST_RETRY: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lifecycle {
    Starting,
    Ready,
    Unhealthy,
    Draining,
}

impl Lifecycle {
    /// As the Health RPC spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "STATE_STARTING",
            Self::Ready => "STATE_READY",
            Self::Unhealthy => "STATE_UNHEALTHY",
            Self::Draining => "STATE_DRAINING",
        }
    }
}

/// The parts that take time to start.
pub struct Loaded {
    pub engine: Arc<Engine>,
    pub grammars: Arc<Registry>,
    pub durables: Arc<DurableRequests>,
    pub hosted: Arc<Hosted>,
    pub capacity: Capacity,
}

impl Loaded {
    /// An `id` that is not empty insists on the grammar's content.
    pub fn grammar(&self, name: &str, id: &str) -> Result<Arc<GrammarSource>, ApiError> {
        check_name("grammar_id", id)?;
        let entry = self.grammars.get(name).ok_or_else(|| {
            Kind::Precondition.error(format!(
                "no grammar named {name:?} is loaded: call LoadGrammar first, or preload it"
            ))
        })?;
        let source = Arc::clone(&entry.loaded.source);
        if !id.is_empty() && id != source.id() {
            return Err(Kind::Precondition.error(format!(
                "grammar_id is {id:?}, but the grammar named {name:?} has the id {:?}",
                source.id()
            )));
        }
        Ok(source)
    }
}

/// The slot and the memory that an open call holds.
pub struct CallPermit {
    _slot: Option<OwnedSemaphorePermit>,
    _memory: Reservation,
}

pub struct State {
    pub settings: ServerSettings,
    pub access: Access,
    pub server_memory: ServerMemory,
    pub tokenizing: Workers,
    /// One at a time, so that changes reach the disk and the registry in the same order.
    pub compiling: Workers,
    /// One at a time, so that only one text of the metrics is ever without a reservation.
    pub scraping: Workers,
    pub opened: Instant,
    /// The limits until the engine has started.
    pub starting: Capacity,
    pub connections: Slots,
    calls: Slots,
    loaded: OnceLock<Arc<Loaded>>,
    draining: AtomicBool,
    /// Has a receiver for each call that a drain waits for.
    work: watch::Sender<()>,
}

impl State {
    pub fn new(settings: ServerSettings, access: Access, starting: Capacity) -> Self {
        Self {
            settings,
            access,
            server_memory: ServerMemory::new(),
            tokenizing: Workers::new(TOKENIZING_THREADS),
            compiling: Workers::new(1),
            scraping: Workers::new(1),
            opened: Instant::now(),
            starting,
            connections: Slots::new(starting.connections),
            calls: Slots::new(starting.calls),
            loaded: OnceLock::new(),
            draining: AtomicBool::new(false),
            work: watch::Sender::new(()),
        }
    }

    pub fn become_ready(&self, loaded: Arc<Loaded>) {
        self.server_memory.extend_into(loaded.engine.ledger());
        self.connections.raise_to(loaded.capacity.connections);
        self.calls.raise_to(loaded.capacity.calls);
        self.loaded.get_or_init(|| loaded);
    }

    pub fn begin_drain(&self) {
        self.draining.store(true, Ordering::SeqCst);
    }

    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.get().map(Arc::as_ref)
    }

    pub fn engine(&self) -> Option<&Engine> {
        self.loaded().map(|loaded| &*loaded.engine)
    }

    /// Refuses while starting or draining. An unhealthy engine decides for itself.
    pub fn accepting(&self) -> Result<Arc<Loaded>, ApiError> {
        if self.draining.load(Ordering::SeqCst) {
            return Err(Kind::Unavailable.error("the server is shutting down"));
        }
        self.started()
    }

    /// For an operator's calls, which are answered during a drain too.
    pub fn started(&self) -> Result<Arc<Loaded>, ApiError> {
        self.loaded.get().cloned().ok_or_else(starting)
    }

    /// For a gRPC call. A connection can open thousands at once, so they cannot wait for memory.
    pub async fn try_permit(&self, bytes: u64) -> Result<CallPermit, ApiError> {
        let _slot = Some(self.call_slot()?);
        Ok(CallPermit { _slot, _memory: self.server_memory.reserve_now(bytes, "the call").await? })
    }

    /// For an HTTP request, which waits within its connection's memory.
    pub async fn await_permit(&self) -> Result<CallPermit, ApiError> {
        let _slot = Some(self.call_slot()?);
        Ok(CallPermit { _slot, _memory: self.server_memory.reserve(CALL_BYTES, "the call").await? })
    }

    /// For a health check that got no other permit.
    pub fn permit_for_health(&self) -> Option<CallPermit> {
        Some(CallPermit {
            _slot: None,
            _memory: self.server_memory.reserve_for_health(CALL_BYTES)?,
        })
    }

    fn call_slot(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        self.calls
            .take()
            .map_err(|most| Kind::Busy.error(format!("{most} calls are open, which is the limit")))
    }

    /// When a refused request should come again: the longer the queue takes, the later.
    pub fn retry_after(&self) -> Duration {
        let wait = self.engine().and_then(Engine::queue_wait).unwrap_or_default();
        wait.clamp(SOONEST_RETRY, LATEST_RETRY)
    }

    pub fn health(&self) -> Lifecycle {
        match self.engine() {
            _ if self.draining.load(Ordering::SeqCst) => Lifecycle::Draining,
            None => Lifecycle::Starting,
            Some(engine) if engine.status().fault.is_some() => Lifecycle::Unhealthy,
            Some(_) => Lifecycle::Ready,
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

pub fn starting() -> ApiError {
    Kind::Unavailable.error("the server is still starting")
}
