//! Threads that fetch saved pages ahead of attention, and check them.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::KvLayout;
use super::file::{Place, checksum};
use queuellm_backend::Backend;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::Region;
use queuellm_io::WeightFiles;

/// Each is a thread with a buffer. They take the reads in turn.
pub const LANES: usize = 4;
const STACK_BYTES: usize = 128 << 10;

/// Pages of one shard, each with its position in the buffer, ascending.
pub type Shard = Arc<[(usize, Place)]>;

/// A buffer, and which of its shard's pages could not be trusted. Those are zeros.
pub struct Fetched<Buffer> {
    pub buffer: Buffer,
    pub damaged: Vec<usize>,
}

struct Lane<Buffer> {
    orders: Sender<(Buffer, Shard, usize, usize)>,
    fetched: Receiver<Fetched<Buffer>>,
}

/// Its threads end when it is dropped.
pub struct Reader<B: Backend> {
    lanes: Vec<Lane<B::Buffer>>,
    spare: Vec<B::Buffer>,
    ordered: usize,
    received: usize,
}

pub fn memory_bytes(layout: &KvLayout) -> u64 {
    LANES as u64 * Region::footprint(layout.shard_bytes() + STACK_BYTES)
}

impl<B: Backend> Reader<B> {
    /// Reads count against the cap of `meter`, and in its total.
    pub fn start(backend: &B, layout: &KvLayout, meter: &Arc<WeightFiles>) -> Result<Self> {
        let mut reader = Self { lanes: Vec::new(), spare: Vec::new(), ordered: 0, received: 0 };
        for _ in 0..LANES {
            let ((orders, inbox), (outbox, fetched)) = (channel(), channel());
            let meter = Arc::clone(meter);
            let serve = move || {
                for order in inbox {
                    let (mut buffer, shard, layer, page_bytes): (B::Buffer, Shard, usize, usize) =
                        order;
                    let damaged = fetch(&meter, page_bytes, &shard, layer, &mut buffer);
                    drop(shard);
                    let _ = outbox.send(Fetched { buffer, damaged });
                }
            };
            let thread = std::thread::Builder::new().name("kv reader".into());
            (thread.stack_size(STACK_BYTES).spawn(serve))
                .map_err(|cause| failed!("cannot start a reader thread: {cause}"))?;
            reader.lanes.push(Lane { orders, fetched });
            let len = layout.shard_bytes();
            reader.spare.push(backend.buffer_allocator()(len)?);
        }
        Ok(reader)
    }

    /// Starts a read. False if every buffer is in use.
    pub fn order(&mut self, shard: &Shard, layer: usize, page_bytes: usize) -> bool {
        let Some(buffer) = self.spare.pop() else { return false };
        // A lane that has died shows when its turn to deliver comes.
        let _ = self.lanes[self.ordered % LANES].orders.send((
            buffer,
            Arc::clone(shard),
            layer,
            page_bytes,
        ));
        self.ordered += 1;
        true
    }

    /// Waits for the oldest read.
    pub fn receive(&mut self) -> Result<Fetched<B::Buffer>> {
        assert!(self.received < self.ordered, "a shard is ordered before it is awaited");
        let lane = &self.lanes[self.received % LANES];
        self.received += 1;
        lane.fetched.recv().map_err(|_| failed!("a thread that reads the KV cache has died"))
    }

    pub fn recycle(&mut self, buffer: B::Buffer) {
        self.spare.push(buffer);
    }

    /// Waits for the reads that nobody wants any more.
    pub fn drain(&mut self) {
        while self.received < self.ordered {
            let fetched = self.receive();
            self.spare.extend(fetched.map(|fetched| fetched.buffer));
        }
    }

    /// False if a failed pass lost a buffer.
    pub fn is_whole(&self) -> bool {
        self.spare.len() == LANES
    }
}

fn fetch(
    meter: &WeightFiles,
    page_bytes: usize,
    shard: &[(usize, Place)],
    layer: usize,
    buffer: &mut [u8],
) -> Vec<usize> {
    let mut damaged = Vec::new();
    for run in shard.chunk_by(|a, b| a.0 + 1 == b.0 && a.1.adjoins(&b.1, page_bytes)) {
        let (first, place) = &run[0];
        let bytes = &mut buffer[first * page_bytes..][..run.len() * page_bytes];
        let read =
            meter.metered(bytes.len(), false, || place.file.read(place.offset_of(layer), bytes));
        for ((position, place), page) in run.iter().zip(bytes.chunks_mut(page_bytes)) {
            if read.is_err() || checksum(page) != place.checksums[layer] {
                page.fill(0);
                damaged.push(*position);
            }
        }
    }
    damaged
}
