//! Threads that share the units of one job at a time with the thread that brings it.
//!
//! Each thread has a run of neighbouring units, so that it can prefetch for the next, and helps with
//! the others' runs when its own is done. A job ends with its last unit: a worker that is asleep or
//! preempted, and holds no unit, is never waited for.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::storage::Storage;
use queuellm_base::error::{Result, failed};

/// Long enough to bridge the gaps within a pass, and short beside a wait for the disk.
const SPIN: Duration = Duration::from_micros(150);
/// A job of fewer cycles than this is over before another thread could be of use.
const WORTH_SHARING: usize = 8_000;

/// The memory that each thread has for tiles. Only the part that is used becomes resident.
pub const SCRATCH_BYTES: usize = 1 << 20;

/// Does one unit of a job, with its thread's scratch memory.
pub type Work<'a> = dyn Fn(usize, &mut Storage) + Sync + 'a;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The caller's. Whoever has borrowed it has the pool to itself.
    scratch: RefCell<Storage>,
    /// How many workers a job wakes.
    woken: Cell<usize>,
}

struct Job<'a> {
    units: usize,
    work: &'a Work<'a>,
    caller: Thread,
}

/// Keeps a counter off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

#[derive(Default)]
struct Shared {
    /// Valid for as long as a unit of it is unfinished.
    job: AtomicPtr<Job<'static>>,
    /// How many units are left in each thread's run.
    unclaimed: Vec<Counter>,
    unfinished: Counter,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closing: AtomicBool,
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        let unclaimed = (0..threads.max(1)).map(|_| Counter::default()).collect();
        let shared = Arc::new(Shared { unclaimed, ..Shared::default() });
        let scratch = RefCell::new(Storage::new(SCRATCH_BYTES, 1)?);
        let mut pool = Self { shared, workers: Vec::new(), scratch, woken: Cell::new(usize::MAX) };
        for index in 1..threads {
            let (shared, scratch) = (Arc::clone(&pool.shared), Storage::new(SCRATCH_BYTES, 1)?);
            let worker = thread::Builder::new()
                .name(format!("compute-{index}"))
                .spawn(move || shared.serve(index, scratch))
                .map_err(|cause| failed!("cannot start {threads} compute threads: {cause}"))?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn wake_at_most(&self, workers: usize) {
        self.woken.set(workers);
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work` once for each of `0..units`, which take roughly `cycles` in all.
    pub fn run(&self, units: usize, cycles: usize, work: &Work) {
        let scratch = &mut *self.scratch.borrow_mut();
        if units < 2 || cycles < WORTH_SHARING || self.workers.is_empty() {
            return (0..units).for_each(|unit| work(unit, scratch));
        }
        let shared = &*self.shared;
        let job = Job { units, work, caller: thread::current() };
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(units, Relaxed);
        for (run, left) in shared.unclaimed.iter().enumerate() {
            left.0.store(shared.start(run + 1, units) - shared.start(run, units), Release);
        }
        self.workers
            .iter()
            .take(self.woken.get().min(units - 1))
            .for_each(|worker| worker.thread().unpark());
        shared.drain(0, scratch);
        wait_until(|| shared.unfinished.0.load(Acquire) == 0);
        if let Some(panic) = shared.panic.lock().take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker hands its panics to the caller, so it has none to report here.
            let _ = worker.join();
        }
    }
}

impl Shared {
    /// The first unit of a run.
    fn start(&self, run: usize, units: usize) -> usize {
        let threads = self.unclaimed.len();
        run * (units / threads) + run.min(units % threads)
    }

    fn serve(&self, own: usize, mut scratch: Storage) {
        while !self.closing.load(Acquire) {
            self.drain(own, &mut scratch);
            wait_until(|| self.unclaimed[own].0.load(Relaxed) > 0 || self.closing.load(Acquire));
        }
    }

    /// Works until no unit is left to claim.
    fn drain(&self, own: usize, scratch: &mut Storage) {
        let (mut finished, mut caller) = (0, None);
        for run in (own..self.unclaimed.len()).chain(0..own) {
            let claim =
                || self.unclaimed[run].0.fetch_update(Acquire, Relaxed, |n| n.checked_sub(1));
            while let Ok(left) = claim() {
                // SAFETY: `Pool::run` stores the job before it offers units, and keeps it alive
                // until all of them, so this one too, are counted as finished below.
                let job = unsafe { &*self.job.load(Relaxed) };
                let unit = self.start(run + 1, job.units) - left;
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.work)(unit, scratch))) {
                    *self.panic.lock() = Some(panic);
                }
                if own != 0 {
                    caller.get_or_insert_with(|| job.caller.clone());
                }
                finished += 1;
            }
        }
        if finished > 0
            && self.unfinished.0.fetch_sub(finished, AcqRel) == finished
            && let Some(caller) = caller
        {
            caller.unpark();
        }
    }
}

/// Spins, then sleeps. Whoever makes `ready` true unparks this thread afterwards.
fn wait_until(ready: impl Fn() -> bool) {
    let mut since = None;
    loop {
        for _ in 0..64 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > SPIN {
            thread::park();
            since = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_unit_runs_once() {
        for threads in [1, 2, 5] {
            let pool = Pool::new(threads).unwrap();
            for units in (0..40).cycle().take(400) {
                let calls: Vec<_> = (0..units).map(|_| AtomicUsize::new(0)).collect();
                pool.run(units, usize::MAX, &|unit, _| _ = calls[unit].fetch_add(1, Relaxed));
                assert!(calls.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_sleeping_worker_wakes_and_its_panic_reaches_the_caller() {
        let pool = Pool::new(2).unwrap();
        thread::sleep(20 * SPIN);
        let (caller, both) = (thread::current().id(), Barrier::new(2));
        let work = |_, _: &mut Storage| {
            both.wait();
            assert!(thread::current().id() == caller, "from the worker");
        };
        let panic = catch_unwind(AssertUnwindSafe(|| pool.run(2, usize::MAX, &work))).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"from the worker"));
        pool.run(2, usize::MAX, &|_, _| _ = both.wait());
    }
}
