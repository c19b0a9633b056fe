//! Hands MLX's lazy graphs to the device in batches, and bounds the memory of those under way.
//!
//! Work says what it will allocate before it is built. The engine's thread waits only when that would
//! overfill the window, and then only for the oldest batch, so the device always has the next one.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mlx_rs::Array;
use parking_lot::{Condvar, Mutex};

use super::ops::marker_after;
use crate::mlx::error::{MlxError, Result};
use queuellm_base::error::{Error, failed};

/// The window holds this many steps of the largest size that we choose.
pub const WINDOW_STEPS: usize = 4;
/// More than the nodes of a step's graph, its constants, and the rounding of its arrays.
const GRAPH_BYTES: usize = 128 << 10;

/// An array that is ready when its batch is, and when that was started.
type Marker = (Array, Instant);

/// How far the device has come. Any thread may wait on it.
#[derive(Default)]
pub struct Progress {
    state: Mutex<State>,
    advanced: Condvar,
}

#[derive(Default)]
struct State {
    /// Batches count from one.
    finished: u64,
    busy: Duration,
    failure: Option<Error>,
}

impl Progress {
    pub fn wait_for(&self, batch: u64) {
        self.advanced.wait_while(&mut self.state.lock(), |state| state.finished < batch);
    }

    /// After a failure nothing on the device can be trusted, so the first one stays.
    pub fn fail(&self, error: Error) {
        self.state.lock().failure.get_or_insert(error);
    }

    pub fn health(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), |error| Err(error.into()))
    }

    /// How long the device has worked since the last call.
    pub fn take_busy(&self) -> Duration {
        std::mem::take(&mut self.state.lock().busy)
    }

    /// Waits for each batch's marker in turn. No other thread has those arrays.
    fn watch(&self, markers: mpsc::Receiver<Marker>) {
        let mut idle_since = Instant::now();
        for (marker, sent) in markers {
            if let Err(exception) = marker.eval() {
                self.fail(MlxError::from(exception).into());
            }
            let began = sent.max(std::mem::replace(&mut idle_since, Instant::now()));
            let mut state = self.state.lock();
            state.finished += 1;
            state.busy += idle_since - began;
            self.advanced.notify_all();
        }
    }
}

pub struct Queue {
    progress: Arc<Progress>,
    watcher: Option<(mpsc::Sender<Marker>, JoinHandle<()>)>,
    step_bytes: usize,
    /// The results of the next batch, and what it will allocate.
    results: Vec<Array>,
    bytes: usize,
    sent: u64,
    /// What the latest batches allocate, the oldest first.
    under_way: VecDeque<usize>,
    #[cfg(test)]
    pub reserved: usize,
}

impl Queue {
    pub fn new(progress: &Arc<Progress>, step_bytes: usize) -> Result<Self> {
        let ((markers, arrivals), watched) = (mpsc::channel(), Arc::clone(progress));
        let thread = std::thread::Builder::new().name("mlx".into());
        let thread = thread.spawn(move || watched.watch(arrivals));
        let thread = thread.map_err(|cause| failed!("cannot start a thread for MLX: {cause}"))?;
        Ok(Self {
            progress: Arc::clone(progress),
            watcher: Some((markers, thread)),
            step_bytes,
            results: Vec::new(),
            bytes: 0,
            sent: 0,
            under_way: VecDeque::new(),
            #[cfg(test)]
            reserved: 0,
        })
    }

    /// Waits until a step can allocate `bytes`. One that is larger than the window runs alone.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        #[cfg(test)]
        (self.reserved += bytes);
        let bytes = bytes + GRAPH_BYTES;
        if self.bytes + bytes > self.step_bytes {
            self.send()?;
        }
        let available = (WINDOW_STEPS * self.step_bytes).saturating_sub(self.bytes + bytes);
        while self.under_way.iter().sum::<usize>() > available {
            self.under_way.pop_front();
            self.progress.wait_for(self.sent - self.under_way.len() as u64);
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Has the next batch compute an array.
    pub fn compute(&mut self, result: Array) -> Array {
        self.results.push(result.clone());
        result
    }

    /// Starts all the work so far, and returns the batch with which it will be done.
    pub fn send(&mut self) -> Result<u64> {
        if !self.results.is_empty() {
            // Once these handles are gone, MLX may reuse a result's memory for the next one.
            let marker = marker_after(&std::mem::take(&mut self.results))?;
            let began = Instant::now();
            mlx_rs::transforms::async_eval([&marker])?;
            let watcher = self.watcher.as_ref().map(|(markers, _)| markers.send((marker, began)));
            watcher.and_then(Result::ok).ok_or_else(|| failed!("MLX's thread has died"))?;
            self.sent += 1;
            self.under_way.push_back(std::mem::take(&mut self.bytes));
        }
        Ok(self.sent)
    }

    /// The latest batch that was started.
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Waits for all the work so far.
    pub fn drain(&mut self) -> Result<()> {
        let last = self.send()?;
        self.progress.wait_for(last);
        self.under_way.clear();
        self.progress.health()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some((markers, thread)) = self.watcher.take() {
            drop(markers);
            let _ = thread.join();
        }
    }
}
