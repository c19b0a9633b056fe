//! One queue of reads for each disk, which weights and spilled KV share.
//!
//! A queue starts its most urgent read whenever the disk has too little to do. The threads serve all
//! the queues, so their number, and their memory, does not depend on how many disks there are.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::stats::RateMeter;
use queuellm_base::disk::DiskId;
use queuellm_base::error::{Result, failed};

/// A disk always gets this many reads at once, if there are so many.
pub const LARGE_READS: usize = 4;
/// Small reads go on up to this many, or until [`BUSY_BYTES`] are under way.
pub const SMALL_READS: usize = 12;
/// Enough to keep a disk busy. More would only delay an urgent read that comes later.
pub const BUSY_BYTES: usize = 8_000_000;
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

#[derive(Default)]
struct Queue {
    waiting: [VecDeque<QueuedRead>; PRIORITIES],
    /// The reads under way, and their bytes.
    reads: usize,
    bytes: usize,
    meter: RateMeter,
}

impl Queue {
    fn can_start(&self) -> bool {
        let has_capacity =
            self.reads < LARGE_READS || (self.reads < SMALL_READS && self.bytes < BUSY_BYTES);
        has_capacity && self.waiting.iter().any(|reads| !reads.is_empty())
    }

    fn start(&mut self) -> Option<QueuedRead> {
        let read = self.waiting.iter_mut().find_map(VecDeque::pop_front)?;
        (self.reads, self.bytes) = (self.reads + 1, self.bytes + read.bytes);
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
            if outcome.is_ok() {
                queues.queues.lock().entry(disk).or_default().meter.record(&time, bytes);
            }
            done(outcome, time);
        });
        let mut queues = self.queues.lock();
        let queue = queues.entry(disk).or_default();
        let could_start = queue.can_start();
        queue.waiting[priority as usize].push_back(QueuedRead { bytes, run });
        // Each thread that wakes wakes the next, which keeps those system calls off the compute thread.
        if !could_start && queue.can_start() {
            self.startable.notify_one();
        }
    }

    /// A disk's bytes a second while it had reads under way. `None` until one has ended.
    pub fn read_rate(&self, disk: DiskId) -> Option<f64> {
        self.queues.lock().get(&disk)?.meter.rate()
    }

    fn serve(&self, is_dropped: &AtomicBool) {
        let mut queues = self.queues.lock();
        loop {
            let startable = queues.iter_mut().find(|(_, queue)| queue.can_start());
            match startable.and_then(|(&disk, queue)| Some((disk, queue.start()?))) {
                Some((disk, QueuedRead { bytes, run })) => {
                    if queues.values().any(Queue::can_start) {
                        self.startable.notify_one();
                    }
                    MutexGuard::unlocked(&mut queues, || run(self));
                    let queue = queues.entry(disk).or_default();
                    (queue.reads, queue.bytes) = (queue.reads - 1, queue.bytes - bytes);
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

    const LARGE: usize = BUSY_BYTES / 2;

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
        for (bytes, expected) in [(8 * LARGE, LARGE_READS), (LARGE / 4, 8), (4096, SMALL_READS)] {
            let mut queue = Queue::default();
            queue.waiting[0].extend((0..20).map(|_| QueuedRead { bytes, run: Box::new(|_| {}) }));
            while queue.can_start() {
                queue.start();
            }
            assert_eq!(queue.reads, expected);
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
