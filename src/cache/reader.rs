//! Reads saved pages ahead of attention, through their disk's queue, and checks them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use super::KvLayout;
use super::file::{DiskLocation, checksum};
use queuellm_backend::Backend;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::Region;
use queuellm_io::{Priority, READER_STACK_BYTES, ReadRequest, ReaderThreads, WeightFiles};

/// The most reads that are queued, under way or waiting to be used.
const BUFFERS: usize = 4;

/// Pages of one shard, each with its position in the buffer, ascending.
pub type Shard = Arc<[(usize, DiskLocation)]>;

/// A buffer, and which of its shard's pages could not be trusted. Those are zeros.
pub struct Fetched<Buffer> {
    pub buffer: Buffer,
    pub damaged: Vec<usize>,
}

/// Reads are received in the order in which they were made.
pub struct Reader<B: Backend> {
    files: Arc<WeightFiles>,
    pending: VecDeque<Receiver<Fetched<B::Buffer>>>,
    spare: Vec<B::Buffer>,
    _threads: ReaderThreads,
}

pub fn memory_bytes(layout: &KvLayout) -> u64 {
    BUFFERS as u64 * Region::footprint(layout.shard_bytes() + READER_STACK_BYTES)
}

impl<B: Backend> Reader<B> {
    /// Reads share the queues of `files`, and count against its cap and in its total.
    pub fn start(backend: &B, layout: &KvLayout, files: &Arc<WeightFiles>) -> Result<Self> {
        let allocate = |_| backend.buffer_allocator()(layout.shard_bytes());
        Ok(Self {
            files: Arc::clone(files),
            pending: VecDeque::new(),
            spare: (0..BUFFERS).map(allocate).collect::<Result<_>>()?,
            _threads: files.queues().add_threads(BUFFERS)?,
        })
    }

    /// Starts a read. False if every buffer is in use.
    pub fn order(&mut self, shard: &Shard, layer: usize, page_bytes: usize) -> bool {
        let Some(mut buffer) = self.spare.pop() else { return false };
        let (files, shard) = (Arc::clone(&self.files), Arc::clone(shard));
        let disk = shard.first().map(|(_, location)| location.file.file.disk()).unwrap_or_default();
        let request = ReadRequest { disk, priority: Priority::Kv, bytes: shard.len() * page_bytes };
        let read = move || {
            let damaged = fetch(&files, page_bytes, &shard, layer, &mut buffer);
            let fetched = Fetched { buffer, damaged };
            if fetched.damaged.is_empty() { Ok(fetched) } else { Err(fetched) }
        };
        let (sender, receiver) = sync_channel(1);
        self.pending.push_back(receiver);
        self.files.queues().submit(request, read, move |(Ok(fetched) | Err(fetched)), _| {
            let _ = sender.send(fetched);
        });
        true
    }

    /// Waits for the oldest read.
    pub fn receive(&mut self) -> Result<Fetched<B::Buffer>> {
        let oldest = self.pending.pop_front().expect("a shard is ordered before it is awaited");
        oldest.recv().map_err(|_| failed!("a thread that reads the KV cache has died"))
    }

    pub fn recycle(&mut self, buffer: B::Buffer) {
        self.spare.push(buffer);
    }

    /// Waits for the reads that nobody wants any more.
    pub fn drain(&mut self) {
        while !self.pending.is_empty() {
            let fetched = self.receive();
            self.spare.extend(fetched.map(|fetched| fetched.buffer));
        }
    }

    /// False if a failed pass lost a buffer.
    pub fn is_whole(&self) -> bool {
        self.spare.len() == BUFFERS
    }
}

fn fetch(
    files: &WeightFiles,
    page_bytes: usize,
    shard: &[(usize, DiskLocation)],
    layer: usize,
    buffer: &mut [u8],
) -> Vec<usize> {
    let mut damaged = Vec::new();
    for run in shard.chunk_by(|a, b| a.0 + 1 == b.0 && a.1.adjoins(&b.1, page_bytes)) {
        let (first, location) = &run[0];
        let bytes = &mut buffer[first * page_bytes..][..run.len() * page_bytes];
        let read = files
            .metered(bytes.len(), false, || location.file.read(location.offset_of(layer), bytes));
        for ((position, location), page) in run.iter().zip(bytes.chunks_mut(page_bytes)) {
            if read.is_err() || checksum(page) != location.checksums[layer] {
                page.fill(0);
                damaged.push(*position);
            }
        }
    }
    damaged
}
