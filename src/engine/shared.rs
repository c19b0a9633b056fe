//! What callers' threads and the worker have in common.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::costs::RequestCosts;
use super::device::DevicePlan;
use super::mailbox::{Outbox, Ticket};
use super::monitor::Monitor;
use super::queue::{Claim, Queue};
use super::validate::{Intake, Job};
use super::{Failure, ModelInfo, Refusal, Request};
use crate::memory::{Bytes, Ledger, Reservation};
use crate::stream::WeightFiles;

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
}

/// A request in the queue.
pub struct Waiting {
    pub job: Job,
    pub outbox: Outbox,
    pub since: Instant,
    pub memory: Reservation,
}

pub struct Shared {
    pub info: ModelInfo,
    pub intake: Intake,
    pub costs: RequestCosts,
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
    pub fn submit(self: &Arc<Self>, mut request: Request) -> Result<Ticket, Refusal> {
        self.check_open()?;
        let claim =
            Claim { caller: std::mem::take(&mut request.caller), priority: request.priority };
        let checked = self.intake.check(request)?;
        let busy =
            |cause| Refusal::Busy(format!("there is no memory to queue the request: {cause}"));

        let intake_bytes = self.intake.working_bytes(&checked);
        self.check_fits(intake_bytes, "tokenizing this prompt")?;
        let mut memory = self.ledger.reserve_soon(intake_bytes).map_err(busy)?;
        let job = self.intake.tokenize(checked)?;

        self.check_fits(self.costs.total(&job), &self.costs.describe(&job))?;
        if let Some(shortfall) = self.costs.device_shortfall(&job) {
            return Err(Refusal::TooLarge(shortfall));
        }
        let queued = self.costs.waiting(&job);
        memory.shrink(queued);
        memory.absorb(self.ledger.reserve_soon(queued - memory.bytes()).map_err(busy)?);

        let mut queue = self.queue.lock();
        self.check_open()?;
        let id = queue.next_id();
        let (outbox, ticket) = Outbox::open(self, id, &job);
        match queue.push(claim, Waiting { job, outbox, since: Instant::now(), memory }) {
            Ok(None) => {}
            Ok(Some(displaced)) => displaced.outbox.fail(Failure::Displaced),
            Err(_) => {
                let depth = queue.len();
                // The ticket takes this lock as it drops.
                drop(queue);
                return Err(Refusal::Busy(format!(
                    "the queue is full: {depth} requests are waiting"
                )));
            }
        }
        self.arrived.notify_one();
        Ok(ticket)
    }

    fn check_fits(&self, bytes: u64, work: &str) -> Result<(), Refusal> {
        if self.costs.fixed + bytes <= self.ledger.limit() {
            return Ok(());
        }
        Err(Refusal::TooLarge(format!(
            "the memory budget of {} is too small for {work}; the smallest that works is {}",
            Bytes(self.ledger.limit()),
            self.costs.smallest_budget(bytes),
        )))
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
