//! One queue of reads for each disk, which weights and spilled KV share.
//!
//! A queue starts its most urgent read whenever the disk has less to do than its [`Depth`]. The threads
//! serve all the queues.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::depth::Depth;
use super::stats::RateMeter;
use queuellm_base::disk::DiskId;
use queuellm_base::error::{Result, failed};

/// Whatever their size, a disk gets at least this many reads at once, and at most this many.
const FEWEST_READS: usize = 2;
pub const MOST_READS: usize = 12;
/// A disk that has had no read for this long may have become faster.
const RATE_LIFETIME: Duration = Duration::from_secs(10);
pub const READER_STACK_BYTES: usize = 128 << 10;

/// From the most urgent to the least. Reads of one priority start in the order of their submission.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// The band that compute needs next, or an expert that a router has chosen.
    Needed,
    /// Spilled KV. It has fewer buffers than the weights do, so compute would wait for it sooner.
    Kv,
    /// Dense weights for later in the pass.
    ReadAhead,
    /// An expert that a router may choose.
    Predicted,
}

const PRIORITIES: usize = Priority::Predicted as usize + 1;

/// What a queue needs to know about a read.
#[derive(Debug, Clone, Copy)]
pub struct ReadRequest {
    pub disk: DiskId,
    pub priority: Priority,
    pub bytes: usize,
}

struct QueuedRead {
    bytes: usize,
    run: Box<dyn FnOnce(&DiskQueues) + Send>,
}

/// Some reads of one disk.
#[derive(Clone, Copy, Default)]
pub struct Load {
    reads: usize,
    bytes: usize,
}

impl Load {
    pub fn add(&mut self, bytes: usize) {
        (self.reads, self.bytes) = (self.reads + 1, self.bytes + bytes);
    }

    pub fn remove(&mut self, bytes: usize) {
        (self.reads, self.bytes) = (self.reads - 1, self.bytes - bytes);
    }

    /// Whether another read may start, if it is to wait until the load is under a `share` of the depth.
    pub fn is_under(self, depth: usize, share: f32) -> bool {
        let is_under = |amount: usize, limit: usize| (amount as f32) < share * limit as f32;
        is_under(self.reads, FEWEST_READS)
            || is_under(self.reads, MOST_READS) && is_under(self.bytes, depth)
    }
}

#[derive(Default)]
struct Queue {
    waiting: [VecDeque<QueuedRead>; PRIORITIES],
    waiting_bytes: usize,
    under_way: Load,
    meter: RateMeter,
    depth: Depth,
}

impl Queue {
    fn can_start(&self) -> bool {
        self.under_way.is_under(self.depth.bytes(), 1.0)
            && self.waiting.iter().any(|reads| !reads.is_empty())
    }

    fn push(&mut self, priority: Priority, read: QueuedRead) {
        self.waiting_bytes += read.bytes;
        self.waiting[priority as usize].push_back(read);
    }

    fn start(&mut self) -> Option<QueuedRead> {
        let read = self.waiting.iter_mut().find_map(VecDeque::pop_front)?;
        self.waiting_bytes -= read.bytes;
        if self.under_way.reads == 0 {
            self.meter.skip_to(Instant::now());
        }
        self.under_way.add(read.bytes);
        Some(read)
    }
}

#[derive(Default)]
pub struct DiskQueues {
    queues: Mutex<BTreeMap<DiskId, Queue>>,
    /// Idle threads wait here.
    startable: Condvar,
}

impl DiskQueues {
    /// Adds threads, each with a stack of [`READER_STACK_BYTES`]. Whoever submits reads adds as many
    /// as it has reads outstanding, and reserves their memory.
    pub fn add_threads(self: &Arc<Self>, count: usize) -> Result<ReaderThreads> {
        let threads = ReaderThreads { queues: Arc::clone(self), is_dropped: Arc::default() };
        for _ in 0..count {
            let (queues, is_dropped) = (Arc::clone(self), Arc::clone(&threads.is_dropped));
            let thread = std::thread::Builder::new().name("reader".into());
            (thread.stack_size(READER_STACK_BYTES).spawn(move || queues.serve(&is_dropped)))
                .map_err(|cause| failed!("cannot start a reader thread: {cause}"))?;
        }
        Ok(threads)
    }

    /// Queues a read. A reader thread calls `read`, and then `done` with the outcome and the time
    /// that it took. Only a read that succeeds counts in the disk's rate. `done` may submit more.
    pub fn submit<T, E>(
        &self,
        ReadRequest { disk, priority, bytes }: ReadRequest,
        read: impl FnOnce() -> Result<T, E> + Send + 'static,
        done: impl FnOnce(Result<T, E>, Range<Instant>) + Send + 'static,
    ) {
        let run = Box::new(move |queues: &Self| {
            let (started, outcome) = (Instant::now(), read());
            let time = started..Instant::now();
            queues.end_read(disk, bytes, outcome.is_ok());
            done(outcome, time);
        });
        let mut queues = self.queues.lock();
        let queue = queues.entry(disk).or_default();
        let could_start = queue.can_start();
        queue.push(priority, QueuedRead { bytes, run });
        // Each thread that wakes wakes the next, which keeps those system calls off the compute thread.
        if !could_start && queue.can_start() {
            self.startable.notify_one();
        }
    }

    fn end_read(&self, disk: DiskId, bytes: usize, is_whole: bool) {
        let mut queues = self.queues.lock();
        let queue = queues.entry(disk).or_default();
        queue.under_way.remove(bytes);
        match is_whole {
            true => queue.depth.record(bytes, queue.meter.record(Instant::now(), bytes)),
            false => queue.meter.skip_to(Instant::now()),
        }
        // This thread still has the read's `done` to call.
        if queue.can_start() {
            self.startable.notify_one();
        }
    }

    /// The bytes of reads that keep a disk busy.
    pub fn depth(&self, disk: DiskId) -> usize {
        self.queues.lock().entry(disk).or_default().depth.bytes()
    }

    /// When a read that is submitted now would end. A disk of unknown speed is taken for a fast one,
    /// so that it is tried.
    pub fn seconds_to_read(&self, disk: DiskId, bytes: usize) -> f64 {
        const FAST: f64 = 1e11;
        let mut queues = self.queues.lock();
        let Queue { waiting_bytes, under_way, meter, .. } = queues.entry(disk).or_default();
        let before = *waiting_bytes + under_way.bytes;
        let is_stale = meter.counted_until.is_some_and(|last| last.elapsed() > RATE_LIFETIME);
        (before + bytes) as f64 / meter.rate().filter(|_| before > 0 || !is_stale).unwrap_or(FAST)
    }

    /// How long a disk has had reads under way, in all.
    pub fn busy_time(&self, disk: DiskId) -> Duration {
        self.queues.lock().get(&disk).map_or(Duration::ZERO, |queue| queue.meter.total)
    }

    /// A disk's bytes a second while it had reads under way. `None` until one has ended.
    pub fn read_rate(&self, disk: DiskId) -> Option<f64> {
        self.queues.lock().get(&disk)?.meter.rate()
    }

    fn serve(&self, is_dropped: &AtomicBool) {
        super::scheduling::wake_promptly();
        let mut queues = self.queues.lock();
        loop {
            match queues.values_mut().find(|queue| queue.can_start()).and_then(Queue::start) {
                Some(QueuedRead { run, .. }) => {
                    if queues.values().any(Queue::can_start) {
                        self.startable.notify_one();
                    }
                    MutexGuard::unlocked(&mut queues, || run(self));
                }
                None if is_dropped.load(Relaxed) => return,
                None => self.startable.wait(&mut queues),
            }
        }
    }
}

/// Once this is dropped, its threads end when they find nothing to read. Nobody waits for them, since
/// a failing disk may hold one for ever.
pub struct ReaderThreads {
    queues: Arc<DiskQueues>,
    is_dropped: Arc<AtomicBool>,
}

impl Drop for ReaderThreads {
    fn drop(&mut self) {
        // Under the lock, or a thread that is about to wait could miss it.
        let _queues = self.queues.queues.lock();
        self.is_dropped.store(true, Relaxed);
        self.queues.startable.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use super::*;

    use crate::depth::FIRST_DEPTH;

    const LARGE_READS: usize = 4;
    const LARGE: usize = FIRST_DEPTH / LARGE_READS;

    /// Queues whose reads say when they start, and end when the test lets them.
    struct Rig {
        queues: Arc<DiskQueues>,
        starts: (Sender<usize>, Receiver<usize>),
        /// Dropping one ends that read.
        holds: Vec<Option<Sender<()>>>,
    }

    impl Rig {
        fn new() -> Self {
            Self { queues: Arc::default(), starts: channel(), holds: Vec::new() }
        }

        /// Returns the read's number.
        fn submit(&mut self, disk: u64, priority: Priority, bytes: usize) -> usize {
            let ((hold, held), starts, number) =
                (channel(), self.starts.0.clone(), self.holds.len());
            self.holds.push(Some(hold));
            // It fails, so that its time does not move the depth.
            let read = move || {
                let _ = starts.send(number);
                held.recv()
            };
            self.queues.submit(
                ReadRequest { disk: DiskId(disk), priority, bytes },
                read,
                |_, _| {},
            );
            number
        }

        fn next_start(&self) -> usize {
            self.starts.1.recv().unwrap()
        }
    }

    #[test]
    fn a_busy_disk_takes_the_most_urgent_read_next_and_holds_up_no_other_disk() {
        use Priority::*;
        let mut rig = Rig::new();
        let _threads = rig.queues.add_threads(2 * LARGE_READS).unwrap();
        for _ in 0..LARGE_READS {
            assert_eq!(rig.submit(0, Predicted, LARGE), rig.next_start());
        }
        let waiting = [Predicted, ReadAhead, Kv, ReadAhead, Needed, Kv]
            .map(|priority| rig.submit(0, priority, LARGE));
        assert_eq!(rig.submit(1, Predicted, LARGE), rig.next_start());

        let mut ending = 0;
        for expected in [4, 2, 5, 1, 3, 0] {
            rig.holds[ending] = None;
            ending = rig.next_start();
            assert_eq!(ending, waiting[expected]);
        }
    }

    #[test]
    fn a_disk_gets_more_small_reads_at_once_than_large_ones() {
        for (bytes, expected) in [(8 * LARGE, FEWEST_READS), (LARGE / 2, 8), (4096, MOST_READS)] {
            let mut queue = Queue::default();
            for _ in 0..20 {
                queue.push(Priority::Needed, QueuedRead { bytes, run: Box::new(|_| {}) });
            }
            while queue.can_start() {
                queue.start();
            }
            assert_eq!(queue.under_way.reads, expected);
        }
    }

    #[test]
    fn threads_finish_what_is_queued_before_they_end_and_failures_are_not_metered() {
        let (queues, (sender, outcomes)) = (Arc::<DiskQueues>::default(), channel());
        for index in 0..100 {
            let request = ReadRequest { disk: DiskId(index % 2), priority: Priority::Kv, bytes: 9 };
            let read = move || {
                std::thread::sleep(std::time::Duration::from_micros(10));
                if index % 2 == 0 { Ok(index) } else { Err(index) }
            };
            let sender = sender.clone();
            queues.submit(request, read, move |outcome, _| sender.send(outcome).unwrap());
        }
        drop((queues.add_threads(3).unwrap(), sender));
        assert_eq!(outcomes.iter().count(), 100);
        assert!(queues.read_rate(DiskId(0)).is_some() && queues.read_rate(DiskId(1)).is_none());
        while Arc::strong_count(&queues) > 1 {
            std::thread::yield_now();
        }
    }
}
