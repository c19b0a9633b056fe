//! Takes launches from the engine's thread to the GPU, in order, and says how far it has come.
//!
//! One thread gives MLX whatever has been submitted, so a launch never waits for a flush, and those that
//! arrive while the GPU is busy share a command buffer. Another thread waits for each batch.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mlx_rs::Array;
use parking_lot::{Condvar, Mutex};

use super::dispatch::Dispatcher;
use super::error::MlxError;
use super::launch::Launch;
use queuellm_base::error::{Error, Result, failed};

/// The GPU has the next batches while it works on one.
const BATCHES_UNDER_WAY: usize = 3;
/// A reader waits for the whole batch that its buffer is in.
const BATCH_LAUNCHES: usize = 32;
/// What a launch takes beside its table: its node, and MLX's copy of the kernel's text.
const LAUNCH_BYTES: usize = 16 << 10;

/// What the engine's thread, the readers and our two threads share.
#[derive(Default)]
pub struct Progress {
    state: Mutex<State>,
    advanced: Condvar,
    has_work: Condvar,
    /// The memory that Metal has a buffer for, by id.
    pub arrays: Mutex<BTreeMap<u64, Array>>,
    #[cfg(test)]
    pub compiled: Mutex<std::collections::HashSet<super::kernel::Kernel>>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Launch>,
    /// Launches count from one.
    submitted: u64,
    finished: u64,
    /// How many a caller wants to know have not failed, and how many are known not to have.
    to_confirm: u64,
    confirmed: u64,
    /// Of those that are submitted and not finished.
    bytes: usize,
    batches: usize,
    busy: Duration,
    failure: Option<Error>,
    is_closed: bool,
}

enum Task {
    Send(Vec<Launch>),
    /// Find out whether any of the first so many launches has failed.
    Confirm(u64),
}

struct Batch {
    /// It is ready when the batch is. None if the batch was not sent.
    marker: Option<Array>,
    sent: Instant,
    launches: usize,
    bytes: usize,
}

/// The table is in our memory and then in MLX's.
fn bytes_of(launch: &Launch) -> usize {
    LAUNCH_BYTES + 2 * size_of_val(&launch.table[..])
}

impl Progress {
    pub fn wait_for(&self, launch: u64) {
        self.advanced.wait_while(&mut self.state.lock(), |state| state.finished < launch);
    }

    /// Waits for all the work so far, and for its failures. MLX cuts a batch into several command buffers,
    /// and may learn that one of them failed only after the batch's marker is ready.
    pub fn drain(&self) -> Result<()> {
        let last = self.state.lock().submitted;
        self.wait_for(last);
        let mut state = self.state.lock();
        state.to_confirm = state.to_confirm.max(last);
        self.has_work.notify_one();
        self.advanced.wait_while(&mut state, |state| state.confirmed < last);
        drop(state);
        self.health()
    }

    /// Has later launches go in another batch than those so far.
    pub fn end_batch(&self) {
        self.state.lock().waiting.back_mut().into_iter().for_each(|last| last.ends_batch = true);
    }

    /// After a failure nothing on the device can be trusted, so the first one stays.
    pub fn fail(&self, error: impl Into<Error>) {
        self.state.lock().failure.get_or_insert(error.into());
    }

    pub fn health(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// How long the device has worked since the last call.
    pub fn take_busy(&self) -> Duration {
        std::mem::take(&mut self.state.lock().busy)
    }

    /// None once the queue is closed and empty.
    fn next_task(&self) -> Option<Task> {
        let mut state = self.state.lock();
        self.has_work.wait_while(&mut state, |state| match state.waiting.is_empty() {
            _ if state.confirmed < state.to_confirm => false,
            true => !state.is_closed,
            false => state.batches == BATCHES_UNDER_WAY,
        });
        if state.confirmed < state.to_confirm {
            return Some(Task::Confirm(state.to_confirm));
        }
        state.batches += 1;
        let end = state.waiting.iter().take(BATCH_LAUNCHES).position(|launch| launch.ends_batch);
        let count = end.map_or(state.waiting.len().min(BATCH_LAUNCHES), |last| last + 1);
        (count > 0).then(|| Task::Send(state.waiting.drain(..count).collect()))
    }

    fn send_all(&self, most_arrays: usize, batches: mpsc::Sender<Batch>) {
        let mut dispatcher = Dispatcher::new(&self.arrays, most_arrays);
        while let Some(task) = self.next_task() {
            let launches = match task {
                Task::Send(launches) => launches,
                Task::Confirm(launches) => {
                    dispatcher.synchronize().unwrap_or_else(|error| self.fail(error));
                    self.state.lock().confirmed = launches;
                    self.advanced.notify_all();
                    continue;
                }
            };
            let (count, bytes) = (launches.len(), launches.iter().map(bytes_of).sum());
            // A thread that died here would leave every other one waiting.
            let send = std::panic::AssertUnwindSafe(|| dispatcher.send(launches));
            let outcome = self.health().and_then(|()| match std::panic::catch_unwind(send) {
                Ok(outcome) => Ok(outcome?),
                Err(_) => Err(failed!("MLX failed: a launch could not be built")),
            });
            let marker = outcome.map_err(|error| self.fail(error)).ok();
            let _ = batches.send(Batch { marker, sent: Instant::now(), launches: count, bytes });
        }
    }

    /// No other thread has the markers, which MLX changes when they are waited for.
    fn watch(&self, batches: mpsc::Receiver<Batch>) {
        let mut idle_since = Instant::now();
        for Batch { marker, sent, launches, bytes } in batches {
            if let Some(Err(exception)) = marker.map(|marker| marker.eval()) {
                self.fail(MlxError::from(exception));
            }
            let began = sent.max(std::mem::replace(&mut idle_since, Instant::now()));
            let mut state = self.state.lock();
            state.finished += launches as u64;
            state.bytes -= bytes;
            state.batches -= 1;
            state.busy += idle_since - began;
            self.advanced.notify_all();
            self.has_work.notify_one();
        }
    }
}

pub struct Queue {
    progress: Arc<Progress>,
    threads: Vec<JoinHandle<()>>,
    window_bytes: usize,
}

impl Queue {
    /// Launches under way take at most `window_bytes`, or are one alone.
    pub fn new(progress: &Arc<Progress>, window_bytes: usize, most_arrays: usize) -> Result<Self> {
        let mut queue = Self { progress: Arc::clone(progress), threads: Vec::new(), window_bytes };
        let (batches, arrivals) = mpsc::channel();
        queue.spawn("mlx-send", move |progress| progress.send_all(most_arrays, batches))?;
        queue.spawn("mlx-watch", move |progress| progress.watch(arrivals))?;
        Ok(queue)
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce(&Progress) + Send + 'static) -> Result<()> {
        let progress = Arc::clone(&self.progress);
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || work(&progress));
        self.threads
            .push(thread.map_err(|cause| failed!("cannot start a thread for MLX: {cause}"))?);
        Ok(())
    }

    pub fn submit(&self, mut launch: Launch) {
        launch.seal();
        #[cfg(test)]
        self.progress.compiled.lock().insert(launch.kernel.clone());
        let (bytes, mut state) = (bytes_of(&launch), self.progress.state.lock());
        let is_full =
            |state: &mut State| state.bytes > 0 && state.bytes + bytes > self.window_bytes;
        self.progress.advanced.wait_while(&mut state, is_full);
        state.submitted += 1;
        state.bytes += bytes;
        launch.buffers.iter().for_each(|buffer| buffer.last_use.store(state.submitted, Relaxed));
        state.waiting.push_back(launch);
        self.progress.has_work.notify_one();
    }
}

impl Drop for Queue {
    /// What was submitted is done first.
    fn drop(&mut self) {
        self.progress.state.lock().is_closed = true;
        self.progress.has_work.notify_one();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
