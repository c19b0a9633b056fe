//! Reads saved pages, or sectors of them, through their disk's queue, and checks them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use super::KvLayout;
use super::file::{DiskLocation, PageFile, checksum};
use super::sectors::SECTOR_BYTES;
use queuellm_backend::Backend;
use queuellm_base::disk::DiskId;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::Region;
use queuellm_io::{Priority, READER_STACK_BYTES, ReadRequest, ReaderThreads, WeightFiles};

/// The most reads of shards that are queued, under way or waiting to be used.
const SHARD_READS: usize = 4;
/// The same for reads of sectors: as many as a disk's queue keeps under way.
pub const SECTOR_READS: usize = 12;

/// The pages of one read, each with its position in the buffer, ascending.
pub type Shard = Arc<[(usize, DiskLocation)]>;

/// Where a sector is, and its checksum.
pub struct Sector {
    pub file: Arc<PageFile>,
    pub offset: u64,
    pub checksum: u64,
}

/// A buffer, and which of its pages or sectors could not be trusted. Those are zeros.
pub struct Fetched<Buffer> {
    pub buffer: Buffer,
    pub damaged: Vec<usize>,
}

/// Shards are read layers ahead, and sectors when a layer has chosen them, so each kind has its own buffers.
pub struct Reader<B: Backend> {
    pub shards: Reads<B>,
    pub sectors: Reads<B>,
    _threads: ReaderThreads,
}

/// Reads are received in the order in which they were made.
pub struct Reads<B: Backend> {
    files: Arc<WeightFiles>,
    pending: VecDeque<Receiver<Fetched<B::Buffer>>>,
    spare: Vec<B::Buffer>,
    buffers: usize,
}

/// The number and the length of the buffers for shards, and for sectors.
fn buffers(layout: &KvLayout) -> [(usize, usize); 2] {
    [(SHARD_READS, layout.shard_bytes()), (SECTOR_READS, layout.sector_read_bytes())]
        .map(|(count, len)| (if len > 0 { count } else { 0 }, len))
}

pub fn memory_bytes(layout: &KvLayout) -> u64 {
    let bytes = |(count, len)| count as u64 * Region::footprint(len + READER_STACK_BYTES);
    buffers(layout).map(bytes).iter().sum()
}

impl<B: Backend> Reader<B> {
    /// Reads share the queues of `files`, and count against its cap and in its total.
    pub fn start(backend: &B, layout: &KvLayout, files: &Arc<WeightFiles>) -> Result<Self> {
        let [shards, sectors] = buffers(layout).map(|(buffers, len)| {
            let spare =
                (0..buffers).map(|_| backend.buffer_allocator()(len)).collect::<Result<_>>();
            spare.map(|spare| Reads {
                files: Arc::clone(files),
                pending: VecDeque::new(),
                spare,
                buffers,
            })
        });
        let (shards, sectors) = (shards?, sectors?);
        let threads = files.queues().add_threads(shards.buffers + sectors.buffers)?;
        Ok(Self { shards, sectors, _threads: threads })
    }

    /// Waits for the reads that nobody wants any more.
    pub fn drain(&mut self) {
        self.shards.drain();
        self.sectors.drain();
    }

    /// False if a failed pass lost a buffer.
    pub fn is_whole(&self) -> bool {
        [&self.shards, &self.sectors].iter().all(|reads| reads.spare.len() == reads.buffers)
    }
}

impl<B: Backend> Reads<B> {
    /// Starts a read. False if every buffer is in use.
    pub fn order_shard(&mut self, shard: &Shard, layer: usize, page_bytes: usize) -> bool {
        let disk = shard.first().map(|(_, location)| location.file.file.disk()).unwrap_or_default();
        let (bytes, shard) = (shard.len() * page_bytes, Arc::clone(shard));
        self.order(disk, bytes, move |files, buffer| {
            fetch(files, page_bytes, &shard, layer, buffer)
        })
    }

    /// Starts to fill a buffer with sectors, one after another. One that is lost becomes zeros.
    pub fn order_sectors(&mut self, sectors: Vec<Option<Sector>>) -> bool {
        let disk =
            sectors.iter().flatten().next().map(|it| it.file.file.disk()).unwrap_or_default();
        let bytes = sectors.len() * SECTOR_BYTES;
        self.order(disk, bytes, move |files, buffer| fetch_sectors(files, &sectors, buffer))
    }

    fn order(
        &mut self,
        disk: DiskId,
        bytes: usize,
        fill: impl FnOnce(&WeightFiles, &mut [u8]) -> Vec<usize> + Send + 'static,
    ) -> bool {
        let Some(mut buffer) = self.spare.pop() else { return false };
        let (files, request) =
            (Arc::clone(&self.files), ReadRequest { disk, priority: Priority::Kv, bytes });
        let read = move || {
            let damaged = fill(&files, &mut buffer);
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
        let oldest = self.pending.pop_front().expect("a read is ordered before it is awaited");
        oldest.recv().map_err(|_| failed!("a thread that reads the KV cache has died"))
    }

    pub fn recycle(&mut self, buffer: B::Buffer) {
        self.spare.push(buffer);
    }

    fn drain(&mut self) {
        while !self.pending.is_empty() {
            let fetched = self.receive();
            self.spare.extend(fetched.map(|fetched| fetched.buffer));
        }
    }
}

fn fetch_sectors(files: &WeightFiles, sectors: &[Option<Sector>], buffer: &mut [u8]) -> Vec<usize> {
    let adjoin = |a: &Option<Sector>, b: &Option<Sector>| {
        let both = a.as_ref().zip(b.as_ref());
        both.is_some_and(|(a, b)| {
            Arc::ptr_eq(&a.file, &b.file) && a.offset + SECTOR_BYTES as u64 == b.offset
        })
    };
    let (mut damaged, mut first) = (Vec::new(), 0);
    for run in sectors.chunk_by(adjoin) {
        let bytes = &mut buffer[first * SECTOR_BYTES..][..run.len() * SECTOR_BYTES];
        let is_read = run[0].as_ref().is_some_and(|Sector { file, offset, .. }| {
            files.metered(bytes.len(), false, || file.read(*offset, bytes)).is_ok()
        });
        for (index, (sector, bytes)) in
            (first..).zip(run.iter().zip(bytes.chunks_mut(SECTOR_BYTES)))
        {
            if !is_read || sector.as_ref().is_none_or(|sector| checksum(bytes) != sector.checksum) {
                bytes.fill(0);
                damaged.push(index);
            }
        }
        first += run.len();
    }
    damaged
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
