//! Cuts blocks of one size from large allocations. The driver keeps host memory for each allocation, takes
//! long over it, and stops the device to free one.
//!
//! A block may move, so that scattered survivors never hold on to more than [`SPARE_BYTES`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::device::{Device, GRANULE, Memory};
use super::driver::Address;
use queuellm_base::error::Result;
use queuellm_base::memory::{MIB, Reservation};

/// The least that an allocation holds.
const CHUNK_BYTES: u64 = if cfg!(test) { GRANULE } else { 16 * MIB };
/// How many sizes of block may have chunks. Each can be left with one that is nearly empty.
const MOST_SIZES: usize = 5;
/// The most that free slots take.
pub const SPARE_BYTES: u64 = MOST_SIZES as u64 * CHUNK_BYTES;

/// Where a block is now.
type Place = Arc<AtomicU64>;

struct Chunk {
    /// Its blocks have the reservations.
    _memory: Memory,
    blocks: HashMap<Address, Place>,
    free: Vec<Address>,
}

/// The blocks of one size.
#[derive(Default)]
struct Class {
    /// Those that are allocations of their own.
    alone: usize,
    chunks: BTreeMap<Address, Chunk>,
    /// The chunks that have a free slot, and the number of those slots.
    open: BTreeSet<Address>,
    free: usize,
}

fn slots_in_chunk(len: usize) -> usize {
    let bytes = Memory::footprint(len);
    (if bytes < GRANULE { CHUNK_BYTES / bytes } else { CHUNK_BYTES.div_ceil(bytes) }) as usize
}

impl Class {
    fn add_chunk(&mut self, device: &Arc<Device>, len: usize) -> Result<()> {
        let (slots, stride) = (slots_in_chunk(len), len.next_multiple_of(256));
        let memory = Memory::fresh(device, slots * stride)?;
        let free = (0..slots).rev().map(|slot| memory.at(slot * stride)).collect();
        self.open.insert(memory.address);
        self.chunks.insert(memory.address, Chunk { _memory: memory, blocks: HashMap::new(), free });
        self.free += slots;
        Ok(())
    }

    fn occupy(&mut self, place: &Place) {
        let start = *self.open.first().expect("a slot is free");
        let chunk = self.chunks.get_mut(&start).expect("an open chunk exists");
        let slot = chunk.free.pop().expect("an open chunk has a free slot");
        place.store(slot, Relaxed);
        chunk.blocks.insert(slot, Arc::clone(place));
        if chunk.free.is_empty() {
            self.open.remove(&start);
        }
        self.free -= 1;
    }

    fn vacate(&mut self, slot: Address) {
        let (&start, chunk) = self.chunks.range_mut(..=slot).next_back().expect("it is in a chunk");
        chunk.blocks.remove(&slot);
        chunk.free.push(slot);
        self.open.insert(start);
        self.free += 1;
    }

    /// Moves the blocks of the emptiest chunk into the others, which must have room, and frees it.
    fn compact(&mut self, device: &Device, len: usize) {
        let emptiest = self.open.iter().copied().min_by_key(|it| self.chunks[it].blocks.len());
        let Some(start) = emptiest else { return };
        self.open.remove(&start);
        let chunk = self.chunks.remove(&start).expect("an open chunk exists");
        self.free -= chunk.free.len();
        for (&from, place) in &chunk.blocks {
            self.occupy(place);
            // A failure shows at the next download.
            let _ = device.attempt(|| device.copy(from, place.load(Relaxed), len));
        }
    }
}

pub struct Pool {
    device: Arc<Device>,
    by_len: Mutex<HashMap<usize, Class>>,
}

impl Pool {
    pub fn new(device: &Arc<Device>) -> Arc<Self> {
        Arc::new(Self { device: Arc::clone(device), by_len: Mutex::default() })
    }

    /// `len` bytes, a multiple of four. They take [`Memory::footprint`] of the budget.
    pub fn block(self: &Arc<Self>, len: usize) -> Result<Block> {
        let (mut by_len, slots) = (self.by_len.lock(), slots_in_chunk(len));
        let chunked = by_len.values().filter(|class| !class.chunks.is_empty()).count();
        let class = by_len.entry(len).or_default();
        // A size gets chunks once it would have filled one, so that a small job takes little memory.
        let earns_chunks = slots > 1 && class.alone >= slots && chunked < MOST_SIZES;
        if class.chunks.is_empty() && !earns_chunks {
            let memory = Memory::new(&self.device, len)?;
            class.alone += 1;
            return Ok(Block { pool: Arc::clone(self), len, home: Home::Alone(memory) });
        }
        let (is_full, place) = (class.free == 0, Place::default());
        let reservation = self.device.reserve(Memory::footprint(len))?;
        if is_full {
            self.trim(&mut by_len, SPARE_BYTES - CHUNK_BYTES);
            by_len.entry(len).or_default().add_chunk(&self.device, len)?;
        }
        by_len.entry(len).or_default().occupy(&place);
        let home = Home::Slot { place, _reservation: reservation };
        Ok(Block { pool: Arc::clone(self), len, home })
    }

    fn trim(&self, by_len: &mut HashMap<usize, Class>, most_bytes: u64) {
        let free_bytes =
            |(&len, class): (&usize, &Class)| class.free as u64 * Memory::footprint(len);
        while by_len.iter().map(free_bytes).sum::<u64>() > most_bytes {
            let loose = by_len.iter_mut().find(|(len, class)| class.free >= slots_in_chunk(**len));
            let Some((&len, class)) = loose else { return };
            class.compact(&self.device, len);
        }
    }
}

enum Home {
    Alone(Memory),
    Slot { place: Place, _reservation: Reservation },
}

pub struct Block {
    pool: Arc<Pool>,
    len: usize,
    home: Home,
}

impl Block {
    /// It holds until a block is next made or dropped.
    pub fn address(&self) -> Address {
        match &self.home {
            Home::Alone(memory) => memory.address,
            Home::Slot { place, .. } => place.load(Relaxed),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut by_len = self.pool.by_len.lock();
        let class = by_len.entry(self.len).or_default();
        match self.home {
            Home::Alone(_) => class.alone -= 1,
            Home::Slot { .. } => class.vacate(self.address()),
        }
        if class.alone == 0 && class.chunks.is_empty() {
            by_len.remove(&self.len);
        }
        self.pool.trim(&mut by_len, SPARE_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::Random;
    use crate::cuda::tests::open;

    #[test]
    #[ignore = "needs g++ or a GPU"]
    fn blocks_keep_their_bytes_while_free_slots_stay_bounded() {
        let (cuda, random) = (open(), &mut Random::new(1));
        let (pool, stream) = (&cuda.pool, || cuda.device.compute().unwrap());
        let ends = |block: &Block| [block.address(), block.address() + block.len as u64 - 4];
        let mut blocks = Vec::from_iter((0..400u32).map(|tag| {
            let block = pool.block([64 << 10, 200 << 10][tag as usize % 2]).unwrap();
            ends(&block).iter().for_each(|&at| stream().write(&tag.to_ne_bytes(), at).unwrap());
            (tag, block.address(), block)
        }));
        let chunks = || pool.by_len.lock().values().map(|it| it.chunks.len() as u64).sum::<u64>();
        assert!((20..28).contains(&chunks()), "{}", chunks());
        while blocks.len() > 60 {
            blocks.swap_remove(random.below(blocks.len()));
            let reserved = cuda.device.ledger.promised();
            assert!(chunks() * CHUNK_BYTES <= reserved + SPARE_BYTES + MIB / 64);
        }
        assert!(blocks.iter().any(|(_, first, block)| *first != block.address()), "none moved");
        for (tag, _, block) in &blocks {
            for at in ends(block) {
                let mut bytes = [0; 4];
                stream().read(at, &mut bytes).unwrap();
                assert_eq!(u32::from_ne_bytes(bytes), *tag);
            }
        }
    }
}
