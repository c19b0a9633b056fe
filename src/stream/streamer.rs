//! Reader threads that run ahead of compute, across layers and across passes.

use std::ops::{DerefMut, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::shelf::{FIRM_RING, Order, Shelf, Slot};
use super::{Allocator, BandSource, ReadPlan, Supply, WeightFiles};
use crate::error::{Result, failed};
use crate::memory::{Ledger, Region, SpareUser};

const READERS: usize = 4;
const READER_STACK: usize = 128 << 10;
const DEFAULT_RING: usize = 12;
const LARGEST_RING: usize = 1024;
/// The read rate is averaged over about this much time spent reading.
const RATE_WINDOW: Duration = Duration::from_secs(4);

pub struct StreamerSettings<Buffer> {
    pub allocator: Allocator<Buffer>,
    /// The most bytes to hold ahead of compute.
    pub read_ahead: Option<u64>,
}

pub struct Streamer<Buffer> {
    plan: ReadPlan,
    files: Arc<WeightFiles>,
    ledger: Arc<Ledger>,
    allocator: Allocator<Buffer>,
    state: Mutex<State<Buffer>>,
    /// Readers wait here for something to read.
    wanted: Condvar,
    /// Others wait here for a read to end, or for compute to let go of a band.
    settled: Condvar,
}

struct State<Buffer> {
    shelf: Shelf<Buffer>,
    /// What routed experts are read into.
    on_demand: Option<Buffer>,
    supply: Supply,
    meter: RateMeter,
    closed: bool,
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> Streamer<Buffer> {
    /// The memory to reserve for a streamer. Anything more, it borrows from what is spare.
    pub fn firm_bytes(plan: &ReadPlan) -> u64 {
        let bookkeeping = 240 * plan.bands.len() + READERS * READER_STACK;
        (FIRM_RING as u64 + 1) * Region::footprint(plan.buffer_len()) + bookkeeping as u64
    }

    /// Starts reading at once. The readers run until [`Streamer::close`].
    pub fn start(
        plan: ReadPlan,
        files: Arc<WeightFiles>,
        ledger: Arc<Ledger>,
        settings: StreamerSettings<Buffer>,
    ) -> Result<Arc<Self>> {
        let ring = settings.read_ahead.map_or(DEFAULT_RING, |bytes| {
            (bytes / plan.buffer_len() as u64).min(LARGEST_RING as u64) as usize + 1
        });
        let state = State {
            shelf: Shelf::new(&plan, ring),
            on_demand: None,
            supply: Supply::default(),
            meter: RateMeter::default(),
            closed: false,
        };
        let streamer = Arc::new(Self {
            plan,
            files,
            ledger,
            allocator: settings.allocator,
            state: Mutex::new(state),
            wanted: Condvar::new(),
            settled: Condvar::new(),
        });
        streamer.ledger.lend_spare_to(Arc::downgrade(&streamer) as _);
        for _ in 0..READERS {
            let reader = Arc::clone(&streamer);
            let thread = std::thread::Builder::new().name("reader".into()).stack_size(READER_STACK);
            if let Err(cause) = thread.spawn(move || reader.read_until_closed()) {
                streamer.close();
                return Err(failed!("cannot start a reader thread: {cause}"));
            }
        }
        Ok(streamer)
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.wanted.notify_all();
        self.settled.notify_all();
    }

    /// Points read-ahead at the start of a pass, after one that ended early or skipped the head.
    pub fn rewind(&self) {
        self.state.lock().shelf.cursor = 0;
        self.wanted.notify_all();
    }

    /// What it took to supply the bands used since the last call.
    pub fn take_supply(&self) -> Supply {
        std::mem::take(&mut self.state.lock().supply)
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.state.lock().shelf.pinned_bytes()
    }

    /// Bytes a second while reads were under way. Zero before the first has ended.
    pub fn read_rate(&self) -> f64 {
        self.state.lock().meter.rate()
    }

    fn read_until_closed(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            let Some(order) = state.shelf.next_order(self.ledger.spare()) else {
                self.wanted.wait(&mut state);
                continue;
            };
            // There may be more to read than this thread can take.
            self.wanted.notify_one();
            let (band, started) = (order.band, Instant::now());
            let outcome = MutexGuard::unlocked(&mut state, || self.read(order));
            let reading = started..Instant::now();
            state.shelf.slots[band] = match outcome {
                Ok(buffer) => {
                    state.meter.record(&reading, self.plan.bands[band].bytes());
                    Slot::Ready { buffer: Arc::new(buffer), fresh: Some(reading) }
                }
                Err(error) => Slot::Failed(error),
            };
            self.settled.notify_all();
        }
    }

    fn read(&self, order: Order<Buffer>) -> Result<Buffer> {
        let mut buffer = order.buffer.map_or_else(|| (self.allocator)(order.buffer_len), Ok)?;
        self.files.read_band(self.plan.bands[order.band], &mut buffer, false)?;
        Ok(buffer)
    }

    fn acquire(&self, band: usize) -> Result<Arc<Buffer>> {
        let mut guard = self.state.lock();
        guard.shelf.cursor = band;
        // A failure found waiting may be hours old, so the band gets one more try.
        let mut retried = false;
        loop {
            let State { shelf, supply, closed, .. } = &mut *guard;
            match &mut shelf.slots[band] {
                Slot::Ready { buffer, fresh } => {
                    supply.count(self.plan.bands[band].bytes(), fresh.take());
                    shelf.in_use = true;
                    return Ok(Arc::clone(buffer));
                }
                Slot::Failed(error) if retried => return Err(error.clone()),
                Slot::Failed(_) => {
                    retried = true;
                    shelf.evict(band);
                }
                _ if *closed => return Err(failed!("the engine was stopped")),
                Slot::Absent | Slot::Reading => {}
            }
            if matches!(shelf.slots[band], Slot::Absent) {
                self.wanted.notify_one();
            }
            let since = Instant::now();
            self.settled.wait(&mut guard);
            guard.supply.stall += since.elapsed();
        }
    }

    /// Serves a band outside the cycle: from its pin if it has one, and otherwise by reading it now.
    fn visit_on_demand(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>,
    ) -> Result<()> {
        let extents = self.plan.bands[band];
        let mut state = self.state.lock();
        let State { shelf, supply, on_demand, .. } = &mut *state;
        if let Slot::Ready { buffer, fresh } = &mut shelf.slots[band] {
            supply.count(extents.bytes(), fresh.take());
            return visit(buffer, extents.start());
        }
        let mut buffer =
            on_demand.take().map_or_else(|| (self.allocator)(self.plan.buffer_len()), Ok)?;
        drop(state);
        let started = Instant::now();
        self.files.read_band(extents, &mut buffer, true)?;
        let reading = started..Instant::now();
        let outcome = visit(&buffer, extents.start());
        let mut state = self.state.lock();
        state.supply.stall += reading.end - started;
        state.supply.count(extents.bytes(), Some(reading));
        state.on_demand = Some(buffer);
        outcome
    }

    fn release(&self, band: usize) {
        let mut state = self.state.lock();
        state.shelf.in_use = false;
        state.shelf.cursor = (band + 1) % self.plan.cycle;
        if state.shelf.has_absent() {
            self.wanted.notify_one();
        }
        self.settled.notify_all();
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> BandSource<Buffer>
    for Arc<Streamer<Buffer>>
{
    fn visit(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>,
    ) -> Result<()> {
        if band >= self.plan.cycle {
            return self.visit_on_demand(band, visit);
        }
        let buffer = self.acquire(band)?;
        let outcome = visit(&buffer, self.plan.bands[band].start());
        drop(buffer);
        self.release(band);
        outcome
    }

    fn peek(&self, band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let whole = self.plan.bands[band];
        if let Slot::Ready { buffer, .. } = &self.state.lock().shelf.slots[band] {
            visit(&buffer[whole.start()..][bytes]);
            return Ok(());
        }
        let part = whole.locate(bytes);
        let started = Instant::now();
        self.files.read_now(part, visit)?;
        let supply = &mut self.state.lock().supply;
        supply.stall += started.elapsed();
        supply.count(part.buffer_len(), Some(started..Instant::now()));
        Ok(())
    }
}

impl<Buffer: Send + Sync> SpareUser for Streamer<Buffer> {
    fn fit_spare(&self) {
        let mut state = self.state.lock();
        while !state.shelf.shrink_to(self.ledger.spare()) && !state.closed {
            self.settled.wait(&mut state);
        }
        // Compute may be waiting for a band that was just evicted.
        self.wanted.notify_one();
    }
}

impl Supply {
    fn count(&mut self, bytes: usize, read: Option<Range<Instant>>) {
        let Some(read) = read else {
            self.pinned_bytes += bytes as u64;
            return;
        };
        self.read_bytes += bytes as u64;
        self.reading = Some(match self.reading.take() {
            Some(so_far) => so_far.start.min(read.start)..so_far.end.max(read.end),
            None => read,
        });
    }
}

/// Bytes over the time in which at least one read was under way.
#[derive(Default)]
struct RateMeter {
    bytes: f64,
    busy: Duration,
    counted_until: Option<Instant>,
}

impl RateMeter {
    fn record(&mut self, reading: &Range<Instant>, bytes: usize) {
        let from = self.counted_until.map_or(reading.start, |until| until.max(reading.start));
        self.busy += reading.end.saturating_duration_since(from);
        self.counted_until = Some(reading.end);
        self.bytes += bytes as f64;
        if self.busy > RATE_WINDOW {
            self.busy /= 2;
            self.bytes /= 2.0;
        }
    }

    fn rate(&self) -> f64 {
        if self.busy.is_zero() { 0.0 } else { self.bytes / self.busy.as_secs_f64() }
    }
}
