//! How many connections, calls and waiting requests the server takes.
//!
//! By default these follow from the free memory and the limit on open files. The queue is the first
//! to fill, so that a caller with few requests can still arrive and displace one of a flood.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::admission::REFUSAL_SLOTS;
use super::memory::POOL_BYTES;
use queuellm_base::memory::{KIB, MIB};
use queuellm_config::Settings;
use queuellm_engine::QueueLimits;

/// Frame buffers and header tables.
pub const CONNECTION_BYTES: u64 = 48 * KIB;
/// A call's tasks, headers and codec buffers, and the few events that are on their way out.
pub const CALL_BYTES: u64 = 32 * KIB;
/// A client with one short request in the queue.
const CLIENT_BYTES: u64 = CONNECTION_BYTES + CALL_BYTES + 8 * KIB;
/// The shares of the free memory that clients may take, and the queue's entries with their tokens.
/// The rest is for the requests that run, without which the queue would never move.
const CLIENT_SHARE: u64 = 2;
const QUEUE_SHARE: u64 = 10;
/// The share of the open files that is left for the model, KV files and journals.
const OTHER_FILES_SHARE: usize = 4;
/// However small the budget, only an actual lack of memory refuses so few.
const LEAST_CONNECTIONS: usize = 512;
const LEAST_CALLS: usize = 2048;
const LEAST_STREAMS: usize = 1024;
const LEAST_DEPTH: usize = 256;
const LEAST_QUEUE_BYTES: u64 = 4 * MIB;

#[derive(Debug, Clone, Copy)]
pub struct Capacity {
    /// Accepted connections, with those that wait for admission or are being refused.
    pub sockets: usize,
    pub connections: usize,
    pub calls: usize,
    /// Calls on one connection.
    pub streams: usize,
    pub queue: QueueLimits,
}

impl Capacity {
    /// `free_bytes` is what the idle engine leaves of the budget, and `files` the limit on open files.
    pub fn of(settings: &Settings, free_bytes: u64, files: usize) -> Self {
        let sockets = files - files / OTHER_FILES_SHARE;
        let by_files = sockets - REFUSAL_SLOTS.min(sockets / 2);
        let by_memory = ((POOL_BYTES + free_bytes / CLIENT_SHARE) / CLIENT_BYTES) as usize;
        let connections =
            settings.server.max_connections.unwrap_or(by_memory.max(LEAST_CONNECTIONS));

        // How many requests run is the engine's choice, so those that wait get what is left.
        let clients = by_memory.min(by_files);
        let (depth, requests) = match settings.queue_depth {
            Some(depth) => (depth, usize::MAX),
            None => (LEAST_DEPTH.max(clients - clients / 16), clients - clients / 16),
        };
        let calls = LEAST_CALLS.max(depth + depth / 16 + settings.limits().max_batch);
        Self {
            sockets,
            connections: connections.min(by_files),
            calls,
            streams: LEAST_STREAMS.max(by_memory.min(calls)),
            queue: QueueLimits {
                depth,
                requests,
                least_depth: LEAST_DEPTH,
                bytes: LEAST_QUEUE_BYTES.max(free_bytes / QUEUE_SHARE),
                client_bytes: CALL_BYTES,
            },
        }
    }
}

/// A limit on a count, which rises once the engine has started.
pub struct Slots {
    free: Arc<Semaphore>,
    most: AtomicUsize,
}

impl Slots {
    pub fn new(most: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(most)), most: AtomicUsize::new(most) }
    }

    pub fn raise_to(&self, most: usize) {
        self.free.add_permits(most.saturating_sub(self.most.fetch_max(most, Relaxed)));
    }

    /// The error is the limit, which has been reached.
    pub fn take(&self) -> Result<OwnedSemaphorePermit, usize> {
        Arc::clone(&self.free).try_acquire_owned().map_err(|_| self.most.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_base::memory::GIB;

    #[test]
    fn limits_grow_with_memory_stop_at_the_open_files_and_obey_settings() {
        let mut settings = Settings::default();
        let ample = Capacity::of(&settings, 4 * GIB, 65_536);
        assert!((20_000..ample.connections.min(ample.calls) - 64).contains(&ample.queue.depth));
        assert!(ample.streams > ample.queue.depth && ample.queue.requests == ample.queue.depth);
        assert!(ample.connections as u64 * CLIENT_BYTES < 3 * GIB);
        let few_files = Capacity::of(&settings, 4 * GIB, 1024);
        assert!(few_files.queue.depth > 500 && few_files.connections < few_files.sockets);
        assert!(few_files.sockets < 800);
        assert_eq!(Capacity::of(&settings, 0, 1024).queue.depth, 256);

        (settings.queue_depth, settings.server.max_connections) = (Some(3), Some(5));
        let set = Capacity::of(&settings, 4 * GIB, 1024);
        assert_eq!((set.queue.depth, set.connections), (3, 5));
    }
}
