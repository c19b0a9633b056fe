//! Keeps the disks' queues supplied with the weights that compute needs next, across layers and passes.

mod device_tier;
mod head;
mod reads;

use std::collections::BTreeMap;
use std::ops::{DerefMut, Range};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::checksums::Checksums;
use super::experts::{Demand, ExpertCache, ExpertTraffic, Footprints, Guess, needs_prefaulting};
use super::memory_split::{MemorySplit, Shares};
use super::queue::{Load, MOST_READS, READER_STACK_BYTES, ReaderThreads};
use super::weight_cache::{RESERVED_RING, Slot, WeightCache, ring_limit};
use super::{Allocator, BandSource, DeviceMemory, HeldBand, LoadStats, ReadPlan, WeightFiles};
use device_tier::DeviceTier;
use head::Sharing;
pub use head::{HeadBands, HeadPlan};
use queuellm_base::disk::DiskId;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{Ledger, Region, SpareUser};

/// The reads that each copy of a model may have under way, and so its threads. The bands of experts are
/// often small, and it takes more of them to keep a disk busy.
fn most_reads(plan: &ReadPlan) -> usize {
    if plan.mixtures.is_empty() { MOST_READS * 2 / 3 } else { MOST_READS }
}

pub struct StreamerSettings<Buffer> {
    pub allocator: Allocator<Buffer>,
    /// The most bytes to hold ahead of compute.
    pub read_ahead: Option<u64>,
    pub device: Option<DeviceMemory<Buffer>>,
    /// Whether every read of a band is compared with its first.
    pub checks_reads: bool,
}

struct Reading {
    read_ahead: Option<u64>,
    most_reads: usize,
    is_checked: bool,
}

pub struct Streamer<Buffer> {
    plan: Arc<ReadPlan>,
    split: MemorySplit,
    /// The most bands of experts to read ahead: in an ordinary pass, and in a wide one.
    windows: [usize; 2],
    most_reads: usize,
    files: Arc<WeightFiles>,
    checksums: Option<Checksums>,
    ledger: Arc<Ledger>,
    allocator: Allocator<Buffer>,
    state: Mutex<State<Buffer>>,
    /// Set if a device has memory of its own.
    tier: OnceLock<Arc<DeviceTier<Buffer>>>,
    /// For the reads that it submits.
    this: Weak<Self>,
    /// Signalled when a read ends, and when compute is done with a band.
    progress: Condvar,
    prefault_wanted: Condvar,
}

type Guard<'a, Buffer> = MutexGuard<'a, State<Buffer>>;
type Visit<'a, Buffer> = dyn FnMut(&Buffer, usize) -> Result<()> + 'a;

struct State<Buffer> {
    weight_cache: WeightCache<Buffer>,
    experts: ExpertCache<Buffer>,
    /// Whether the pass is [wide](ReadPlan::is_wide), and whether the one before was. They differ only
    /// while memory changes hands between the dense weights and the experts.
    is_wide: [bool; 2],
    stats: LoadStats,
    /// The reads that are queued, under way or being checked, and those of them that each disk still has.
    reads: usize,
    loads: BTreeMap<DiskId, Load>,
    /// `None` once the streamer is closed.
    threads: Option<ReaderThreads>,
    sharing: Sharing<Buffer>,
}

impl<Buffer> State<Buffer> {
    fn is_closed(&self) -> bool {
        self.threads.is_none()
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> Streamer<Buffer> {
    /// The memory to reserve for a streamer. Anything more, it borrows from what is spare.
    pub fn reserved_bytes(plan: &ReadPlan, copies: usize) -> u64 {
        let threads = copies * most_reads(plan) + usize::from(needs_prefaulting(plan));
        let bookkeeping = 256 * plan.bands.len() + threads * READER_STACK_BYTES;
        RESERVED_RING as u64 * Region::footprint(plan.buffer_len())
            + Footprints::of(plan).reserved
            + bookkeeping as u64
    }

    /// Starts reading at once. It goes on until [`Streamer::close`].
    pub fn start(
        plan: ReadPlan,
        files: Arc<WeightFiles>,
        ledger: Arc<Ledger>,
        settings: StreamerSettings<Buffer>,
    ) -> Result<Arc<Self>> {
        let StreamerSettings { allocator, read_ahead, device, checks_reads } = settings;
        let most_reads = files.copies().all.len() * most_reads(&plan);
        let reading = Reading { read_ahead, most_reads, is_checked: checks_reads };
        let streamer = Self::new(Arc::new(plan), files, ledger, allocator, reading)?;
        streamer.ledger.lend_spare_to(Arc::downgrade(&streamer) as _);
        if let Some(device) = device {
            streamer.add_tier(device);
        }
        streamer.submit_reads(&mut streamer.state.lock());
        Ok(streamer)
    }

    fn new(
        plan: Arc<ReadPlan>,
        files: Arc<WeightFiles>,
        ledger: Arc<Ledger>,
        allocator: Allocator<Buffer>,
        Reading { read_ahead, most_reads, is_checked }: Reading,
    ) -> Result<Arc<Self>> {
        let ring = ring_limit(&plan, read_ahead);
        let footprints = Footprints::of(&plan);
        let windows = [footprints.window(&plan, ring), footprints.wide_window(&plan, ring)];
        let split = MemorySplit::new(&plan, ring);
        let mut weight_cache = WeightCache::new(&plan, ring);
        weight_cache.disk_changes =
            plan.disk_changes(|file| files.copies().all[0].files[file].disk);
        let state = State {
            weight_cache,
            experts: ExpertCache::new(Arc::clone(&plan), windows[0]),
            is_wide: [false; 2],
            stats: LoadStats::default(),
            reads: 0,
            loads: BTreeMap::new(),
            threads: Some(files.queues().add_threads(most_reads)?),
            sharing: Sharing::Alone,
        };
        let streamer = Arc::new_cyclic(|this| Self {
            checksums: is_checked.then(|| Checksums::new(plan.bands.len())),
            most_reads,
            plan,
            split,
            windows,
            files,
            ledger,
            allocator,
            state: Mutex::new(state),
            tier: OnceLock::new(),
            this: this.clone(),
            progress: Condvar::new(),
            prefault_wanted: Condvar::new(),
        });
        if needs_prefaulting(&streamer.plan) {
            let (own, thread) = (Arc::clone(&streamer), std::thread::Builder::new());
            let thread = thread.name("prefault".into()).stack_size(READER_STACK_BYTES);
            (thread.spawn(move || own.prefault()))
                .map_err(|cause| failed!("cannot start the prefault thread: {cause}"))?;
        }
        Ok(streamer)
    }

    pub fn close(&self) {
        self.head().iter().for_each(|head| head.close());
        self.state.lock().threads = None;
        self.progress.notify_all();
        self.prefault_wanted.notify_all();
    }

    /// Each expert's share of the rows, for [`Streamer::restore_popularity`] in a later run.
    pub fn popularity(&self) -> Option<Vec<f32>> {
        self.state.lock().experts.lasting_shares().map(|(shares, _)| shares)
    }

    /// With `warms_up`, the most popular experts are read until the first pass begins.
    pub fn restore_popularity(&self, shares: &[f32], warms_up: bool) {
        let mut state = self.state.lock();
        state.experts.restore(shares, warms_up);
        self.submit_reads(&mut state);
    }

    /// Divides the spare memory for a pass of so many rows.
    pub fn expect_rows(&self, rows: usize) {
        let is_wide = self.plan.is_wide(rows);
        self.state.lock().experts.end_warm_up();
        self.rank_device_experts();
        if std::mem::replace(&mut self.state.lock().is_wide[0], is_wide) != is_wide {
            self.fit_spare();
            let mut state = self.state.lock();
            state.is_wide[1] = is_wide;
            state.experts.set_window(self.windows[usize::from(is_wide)], is_wide);
        }
    }

    /// Points read-ahead at the start of a pass, after one that ended early or skipped the head.
    pub fn rewind(&self) {
        let mut state = self.state.lock();
        state.weight_cache.cursor = 0;
        state.experts.cancel();
        self.submit_reads(&mut state);
    }

    /// What it took to load the bands used since the last call.
    pub fn take_stats(&self) -> LoadStats {
        let mut state = self.state.lock();
        std::mem::take(&mut state.stats).join(state.experts.take_stats())
    }

    /// Resident weights, and the experts that are in memory.
    pub fn resident_bytes(&self) -> u64 {
        let elsewhere = self.device_bytes() + self.head().map_or(0, |head| head.resident_bytes());
        let state = self.state.lock();
        state.weight_cache.resident_bytes() + state.experts.held_bytes() + elsewhere
    }

    /// See [`WeightFiles::read_rate`].
    pub fn read_rate(&self) -> f64 {
        self.files.read_rate()
    }

    pub fn expert_traffic(&self) -> ExpertTraffic {
        self.state.lock().experts.traffic()
    }

    /// Waits for a read to end, and counts the time as a stall.
    fn stall(&self, state: &mut Guard<'_, Buffer>) -> Result<()> {
        if state.is_closed() {
            return Err(failed!("the engine was stopped"));
        }
        let since = Instant::now();
        self.progress.wait(state);
        state.stats.stall += since.elapsed();
        Ok(())
    }

    /// Unless `held` takes it, a buffer is let go before its band is, so that it can be refilled.
    fn visit_on_host(
        &self,
        band: usize,
        visit: &mut Visit<'_, Buffer>,
        held: Option<&mut Option<HeldBand<Buffer>>>,
    ) -> Result<()> {
        let start = self.plan.bands[band].start();
        let visit = |buffer: Arc<Buffer>| {
            visit(&buffer, start)?;
            if let Some(held) = held {
                *held = Some((buffer, start));
            }
            Ok(())
        };
        if band >= self.plan.first_expert_band() {
            return self.visit_expert(band, visit);
        }
        let outcome = { visit }(self.acquire(band)?);
        self.release(band);
        outcome
    }

    fn visit_expert(
        &self,
        band: usize,
        visit: impl FnOnce(Arc<Buffer>) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if state.experts.begin_use(band) {
            self.submit_reads(&mut state);
        }
        // As in `acquire`, the read may have failed before this pass.
        let mut retried = false;
        let buffer = loop {
            match state.experts.poll() {
                Some(Err(_)) if !std::mem::replace(&mut retried, true) => {
                    state.experts.begin_use(band);
                    self.submit_reads(&mut state);
                }
                Some(outcome) => break outcome,
                None => {}
            }
            if let Err(stopped) = self.stall(&mut state) {
                break Err(stopped);
            }
        };
        let outcome = MutexGuard::unlocked(&mut state, || visit(buffer?));
        state.experts.end_use();
        if state.experts.has_reads() {
            self.submit_reads(&mut state);
        }
        self.progress.notify_all();
        outcome
    }

    fn acquire(&self, band: usize) -> Result<Arc<Buffer>> {
        let mut guard = self.state.lock();
        guard.weight_cache.cursor = band;
        // A failure found waiting may be hours old, so the band gets one more try.
        let mut retried = false;
        loop {
            let State { weight_cache, stats, .. } = &mut *guard;
            match &mut weight_cache.slots[band] {
                Slot::Ready { buffer, unused_read } => {
                    stats.count(self.plan.bands[band].bytes(), unused_read.take());
                    weight_cache.in_use = true;
                    return Ok(Arc::clone(buffer));
                }
                Slot::Failed(error) if retried => return Err(error.clone()),
                Slot::Failed(_) => {
                    retried = true;
                    weight_cache.evict(band);
                }
                Slot::Absent | Slot::Reading => {}
            }
            if matches!(weight_cache.slots[band], Slot::Absent) {
                self.submit_reads(&mut guard);
            }
            self.stall(&mut guard)?;
        }
    }

    fn release(&self, band: usize) {
        let mut state = self.state.lock();
        state.weight_cache.in_use = false;
        state.weight_cache.cursor = (band + 1) % self.plan.cycle;
        if state.weight_cache.has_absent() {
            self.submit_reads(&mut state);
        }
        self.progress.notify_all();
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> BandSource<Buffer>
    for Arc<Streamer<Buffer>>
{
    fn visit(&self, band: usize, visit: &mut Visit<'_, Buffer>) -> Result<()> {
        self.visit_through(band, visit, None)
    }

    fn visit_and_hold(
        &self,
        band: usize,
        visit: &mut Visit<'_, Buffer>,
    ) -> Result<Option<HeldBand<Buffer>>> {
        let mut held = None;
        self.visit_through(band, visit, Some(&mut held))?;
        Ok(held.filter(|_| self.on_device(band).is_none()))
    }

    fn peek(&self, band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let whole = self.plan.bands[band];
        let mut state = self.state.lock();
        // A table's band is read only to stay, and waiting for it spares a read of each row.
        while band >= self.plan.cycle && matches!(state.weight_cache.slots[band], Slot::Reading) {
            self.stall(&mut state)?;
        }
        if let Slot::Ready { buffer, .. } = &state.weight_cache.slots[band] {
            visit(&buffer[whole.start()..][bytes]);
            return Ok(());
        }
        drop(state);
        let part = whole.locate(bytes);
        let started = Instant::now();
        self.files.read_now(part, visit)?;
        let stats = &mut self.state.lock().stats;
        stats.stall += started.elapsed();
        stats.count(part.buffer_len(), Some(started..Instant::now()));
        Ok(())
    }

    fn count_reads(&self, reads: LoadStats) {
        let stats = &mut self.state.lock().stats;
        *stats = std::mem::take(stats).join(reads);
    }

    fn visit_if_loaded(&self, band: usize, visit: &mut Visit<'_, Buffer>) -> Result<bool> {
        if let Some((buffer, start)) = self.on_device(band) {
            return visit(&buffer, start).map(|()| true);
        }
        let mut state = self.state.lock();
        let Slot::Ready { buffer, .. } = &state.weight_cache.slots[band] else { return Ok(false) };
        let (buffer, start) = (Arc::clone(buffer), self.plan.bands[band].start());
        state.weight_cache.used_out_of_turn = Some(band);
        let outcome = MutexGuard::unlocked(&mut state, || visit(&buffer, start));
        drop(buffer);
        state.weight_cache.used_out_of_turn = None;
        self.progress.notify_all();
        outcome.map(|()| true)
    }

    fn request_experts(&self, mixture: usize, rows: usize, demands: &[Demand]) {
        let mut state = self.state.lock();
        state.experts.request(mixture, rows, demands);
        if state.experts.has_reads() {
            self.submit_reads(&mut state);
        }
    }

    fn expect_experts(&self, guesses: &[Guess]) {
        let mut state = self.state.lock();
        state.experts.expect(guesses);
        if state.experts.has_reads() {
            self.submit_reads(&mut state);
        }
    }

    fn has_expert(&self, mixture: usize, expert: usize) -> bool {
        self.state.lock().experts.has(mixture, expert)
    }

    fn lacks_experts(&self, mixture: usize) -> bool {
        self.state.lock().experts.lacks_any(mixture)
    }
}

impl<Buffer> Streamer<Buffer> {
    fn shares(&self, state: &State<Buffer>) -> Shares {
        let split = self.split.without_offloaded(state.weight_cache.offloaded_bytes);
        let spare = state.sharing.own_part(self.split, self.ledger.spare());
        let [new, old] = state.is_wide.map(|is_wide| split.of(spare, is_wide));
        Shares { dense: new.dense.min(old.dense), experts: new.experts.min(old.experts) }
    }
}

impl<Buffer: DerefMut<Target = [u8]> + Send + Sync + 'static> SpareUser for Streamer<Buffer> {
    fn fit_spare(&self) {
        self.head().iter().for_each(|head| head.fit_spare());
        let mut state = self.state.lock();
        loop {
            let shares = self.shares(&state);
            let fit = [
                state.experts.shrink_to(shares.experts),
                state.weight_cache.shrink_to(shares.dense),
            ];
            if fit == [true; 2] || state.is_closed() {
                break;
            }
            self.progress.wait(&mut state);
        }
        // Compute may be waiting for a band that was just evicted.
        self.submit_reads(&mut state);
    }
}
