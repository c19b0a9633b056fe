//! What all threads share of the GPU: its streams, its memory, and whether it has failed.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::driver::{Address, Context, Grid, Stream};
use super::kernels::{Kernels, Product, RowOp, Words};
use super::launches::{Access, Pending};
use super::product_group::{ProductGroup, Shared};
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::memory::{Bytes, Ledger, MIB, Reservation, Shortfall};

/// Freed memory that is kept, because trees take pages and drop them in every pass, and the driver
/// stops the device to free anything.
pub const RECYCLED_BYTES: u64 = 32 * MIB;
/// The driver hands out memory in pieces of this size, and packs allocations of half or less into them.
pub const GRANULE: u64 = 2 * MIB;

pub struct Device {
    pub context: Arc<Context>,
    /// Every kernel runs here, and it follows each copy before anything else is queued.
    compute: Stream,
    kernels: Arc<Kernels>,
    pending: Mutex<Pending>,
    /// Brings weights and saved pages.
    pub bus: Stream,
    /// The account of `--gpu-memory`. Resident weights borrow what nothing else has reserved here.
    pub ledger: Arc<Ledger>,
    /// What the driver reported as free and then would not give.
    lost: Mutex<Reservation>,
    recycled: Mutex<Recycled>,
    fault: OnceLock<Error>,
}

#[derive(Default)]
struct Recycled {
    by_len: HashMap<usize, Vec<Address>>,
    bytes: u64,
}

impl Device {
    pub fn new(context: Arc<Context>, kernels: Arc<Kernels>, budget: u64) -> Result<Arc<Self>> {
        let ledger = Ledger::new(budget);
        Ok(Arc::new(Self {
            compute: Stream::new(&context)?,
            bus: Stream::new(&context)?,
            kernels,
            pending: Mutex::default(),
            lost: Mutex::new(ledger.empty()),
            recycled: Mutex::default(),
            fault: OnceLock::new(),
            context,
            ledger,
        }))
    }

    /// The stream of the kernels, with all that was pending queued on it.
    pub fn compute(&self) -> Result<&Stream> {
        self.pending.lock().launch(&self.kernels, &self.compute).map(|()| &self.compute)
    }

    pub fn queue_row_op(&self, op: RowOp, words: &[u32], accesses: &[Access]) -> Result<()> {
        let mut pending = self.pending.lock();
        if !pending.can_take(&op, words, accesses) {
            pending.launch(&self.kernels, &self.compute)?;
        }
        pending.add(op, words, accesses);
        Ok(())
    }

    pub fn queue_product(&self, shared: Shared, product: Product) -> Result<()> {
        let mut pending = self.pending.lock();
        if !pending.products.as_ref().is_some_and(|group| group.can_take(shared, &product)) {
            pending.launch(&self.kernels, &self.compute)?;
        }
        pending.products.get_or_insert_with(|| ProductGroup::new(shared)).add(product);
        Ok(())
    }

    /// Copies whole words by a kernel.
    pub fn copy(&self, from: Address, to: Address, len: usize) -> Result<()> {
        let words = Words { from, to, count: (len / 4) as u32 };
        self.kernels.copy_words.launch(self, Grid::each_item(len / 4), words)
    }

    /// Runs `work` unless the device has failed. A failure lasts: work that was left out has spoilt
    /// state that later requests would use.
    pub fn attempt<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.health()?;
        work().map_err(|error| {
            let lasting = || failed!("{error}; it will not be used again before a restart");
            self.fault.get_or_init(lasting).clone()
        })
    }

    pub fn health(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    /// False if there was nothing to free.
    fn free_recycled(&self) -> bool {
        let recycled = std::mem::take(&mut *self.recycled.lock());
        recycled.by_len.into_values().flatten().for_each(|address| self.free(address));
        recycled.bytes > 0
    }

    /// Waits for all queued work. A failure shows at the next download.
    pub fn settle(&self) {
        let _ = self.attempt(|| self.compute());
        let finished = self.compute.finish();
        let _ = self.attempt(|| Ok(finished?));
    }

    fn free(&self, address: Address) {
        self.settle();
        self.context.free(address);
    }

    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        // What was lost may have come back, and only the driver can tell.
        let again = |shortfall: Shortfall| {
            let mut lost = self.lost.lock();
            let rest = lost.bytes().saturating_sub(bytes - shortfall.available);
            lost.shrink(rest);
            self.ledger.reserve(bytes)
        };
        self.ledger.reserve(bytes).or_else(again).map_err(|_| {
            let (wanted, limit) = (Bytes(bytes), Bytes(self.ledger.limit()));
            failed!("the GPU is out of memory: {wanted} more does not fit in --gpu-memory {limit}")
        })
    }

    /// Shrinks the budget, which drops resident weights. False if nothing is spare.
    fn give_up(&self, bytes: u64) -> bool {
        let mut lost = self.lost.lock();
        // In growing steps, since spare memory that no weight holds yet frees nothing.
        let more = bytes.max(lost.bytes() / 4).min(self.ledger.available());
        let total = lost.bytes() + more;
        more > 0 && lost.resize(total).is_ok()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.free_recycled();
    }
}

/// Bytes on the device, aligned to at least 16.
pub struct Memory {
    pub device: Arc<Device>,
    pub address: Address,
    pub len: usize,
    reservation: Option<Reservation>,
}

impl Memory {
    /// What `len` bytes take of the device.
    pub fn footprint(len: usize) -> u64 {
        let len = (len.max(1) as u64).next_multiple_of(512);
        if len > GRANULE / 2 { len.next_multiple_of(GRANULE) } else { GRANULE / (GRANULE / len) }
    }

    /// Memory for the compute stream, which may still be at work on it for its last owner.
    pub fn new(device: &Arc<Device>, len: usize) -> Result<Self> {
        let reservation = device.reserve(Self::footprint(len))?;
        let mut recycled = device.recycled.lock();
        let Some(address) = recycled.by_len.get_mut(&len).and_then(Vec::pop) else {
            drop(recycled);
            let mut memory = Self::fresh(device, len)?;
            memory.reservation = Some(reservation);
            return Ok(memory);
        };
        recycled.bytes -= reservation.bytes();
        Ok(Self { device: Arc::clone(device), address, len, reservation: Some(reservation) })
    }

    /// Memory that no queued work uses, and that the caller has reserved. If the driver has less than
    /// the ledger says, resident weights make way.
    pub fn fresh(device: &Arc<Device>, len: usize) -> Result<Self> {
        let bytes = Self::footprint(len);
        loop {
            if let Some(memory) = Self::borrowed(device, len)? {
                return Ok(memory);
            }
            if !device.free_recycled() && !device.give_up(bytes.max(GRANULE)) {
                device.lost.lock().shrink(0);
                let (wanted, limit) = (Bytes(bytes), Bytes(device.ledger.limit()));
                return Err(failed!(
                    "the GPU is out of memory: its driver has no {wanted} more to give, \
                     though --gpu-memory is {limit}; is another program using it?"
                ));
            }
        }
    }

    /// Memory that no queued work uses, out of what the ledger has spare. None if the driver has none.
    pub fn borrowed(device: &Arc<Device>, len: usize) -> Result<Option<Self>> {
        let owned = |address| Self { device: Arc::clone(device), address, len, reservation: None };
        device.attempt(|| match device.context.allocate(len.max(1)) {
            Err(refusal) if refusal.is_out_of_memory() => Ok(None),
            outcome => Ok(Some(owned(outcome?))),
        })
    }

    pub fn at(&self, offset: usize) -> Address {
        assert!(offset <= self.len, "beyond the end of device memory");
        self.address + offset as u64
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (device, bytes) = (&self.device, Self::footprint(self.len));
        if self.reservation.is_none() || bytes >= GRANULE {
            return device.free(self.address);
        }
        // All of it, or sizes that are no longer asked for would crowd out the rest.
        if device.recycled.lock().bytes + bytes > RECYCLED_BYTES {
            device.free_recycled();
        }
        let mut recycled = device.recycled.lock();
        recycled.bytes += bytes;
        recycled.by_len.entry(self.len).or_default().push(self.address);
    }
}

/// The backend's own memory for one purpose, which grows as it is needed. It is all reserved at the start.
#[derive(Default)]
pub struct Scratch(Option<Memory>);

impl Scratch {
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |memory| memory.len)
    }

    /// At least `len` bytes. Growing loses the contents.
    pub fn at_least(&mut self, device: &Arc<Device>, len: usize) -> Result<Address> {
        if let Some(memory) = self.0.as_ref().filter(|memory| memory.len >= len) {
            return Ok(memory.address);
        }
        self.0 = None;
        let len = len.next_power_of_two().min(len.next_multiple_of(GRANULE as usize));
        Ok(self.0.insert(Memory::fresh(device, len)?).address)
    }
}
