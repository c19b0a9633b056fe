//! The streamer's buffers: host memory that the device copies from, and copies that stay on the device.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Once};

use super::device::{Device, Memory};
use super::driver::{Address, Event};
use queuellm_base::error::Result;
use queuellm_base::memory::{MIB, Region};
use queuellm_io::Placing;

/// Each part of a copy begins at a multiple of this.
const PART_ALIGNMENT: usize = 256;
/// Kernels load whole words around a block, and so a few bytes beyond the last one.
const OVERREAD: usize = 16;
/// Packed bands share allocations of up to this size.
const STRETCH_BYTES: u64 = 256 * MIB;

/// What a part of `len` bytes takes on the device.
pub fn padded(len: usize) -> usize {
    if len == 0 { 0 } else { (len + OVERREAD).next_multiple_of(PART_ALIGNMENT) }
}

/// Huge pages of our own, which direct reads can fill, locked for the device. Changing or dropping
/// them waits for the work that was last queued on them, so no caller can do it too early.
pub struct HostMemory {
    device: Arc<Device>,
    region: Region,
    is_locked: bool,
    last_use: Event,
}

impl HostMemory {
    pub fn new(device: &Arc<Device>, mut region: Region) -> Result<Self> {
        let last_use = device.attempt(|| Ok(Event::new(&device.context)?))?;
        // SAFETY: `drop` unlocks the region before it is unmapped.
        let locked = (!region.is_empty()).then(|| unsafe { device.context.lock(&mut region) });
        if let Some(Err(refusal)) = locked {
            static WARNED: Once = Once::new();
            let warn = || tracing::warn!("copies to the GPU will be slower: {refusal}");
            WARNED.call_once(warn);
        }
        Ok(Self { device: Arc::clone(device), region, is_locked: locked == Some(Ok(())), last_use })
    }

    /// Copies parts over the bus, each to its address, ahead of all compute that is queued later.
    pub fn send(&self, parts: impl IntoIterator<Item = (Range<usize>, Address)>) -> Result<()> {
        let (bus, compute) = (&self.device.bus, self.device.compute()?);
        let mut parts = parts.into_iter().filter(|(part, _)| !part.is_empty());
        // SAFETY: `last_use` is recorded below, and the region changes or goes only after it.
        let queued =
            parts.try_for_each(|(part, to)| unsafe { bus.copy_in(&self.region[part], to) });
        bus.record(&self.last_use).and(queued)?;
        Ok(compute.follow(&self.last_use)?)
    }

    /// Where a kernel can read the memory. Call [`HostMemory::hold_for_compute`] after such kernels.
    pub fn address(&self) -> Result<Address> {
        Ok(self.device.context.address_of(&self.region)?)
    }

    pub fn hold_for_compute(&self) -> Result<()> {
        Ok(self.device.compute()?.record(&self.last_use)?)
    }

    /// The bytes, whatever is queued on them.
    #[cfg(test)]
    pub fn without_waiting(&mut self) -> &mut [u8] {
        &mut self.region
    }

    fn wait(&self) {
        // A failure shows at the next download.
        let waited = self.last_use.wait();
        let _ = self.device.attempt(|| Ok(waited?));
    }
}

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.region
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.wait();
        &mut self.region
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        self.wait();
        if self.is_locked {
            self.device.context.unlock(&mut self.region);
        }
    }
}

/// Parts of a host buffer, kept on the device under the offsets that they had there.
pub struct ResidentBand {
    parts: Vec<(Range<usize>, Address)>,
    memory: Arc<Memory>,
    /// Where it ends in that memory.
    end: usize,
}

pub fn padded_sum(parts: &[Range<usize>]) -> usize {
    parts.iter().map(|part| padded(part.len())).sum()
}

impl ResidentBand {
    pub fn footprint(parts: &[Range<usize>]) -> u64 {
        Memory::footprint(padded_sum(parts))
    }

    /// See [`queuellm_io::DeviceMemory::copy`].
    pub fn copy(
        buffer: &Buffer,
        parts: &[Range<usize>],
        placing: Placing<'_, Buffer>,
    ) -> Result<Option<(Buffer, u64)>> {
        let (Buffer::Host(host), len) = (buffer, padded_sum(parts)) else { return Ok(None) };
        let allocate = |len| Memory::borrowed(&host.device, len).map(|memory| memory.map(Arc::new));
        let (memory, start) = match placing {
            Placing::Alone => (allocate(len)?, 0),
            Placing::Over(Buffer::Device(old)) => {
                // Queued kernels may still read it.
                host.device.settle();
                (Some(Arc::clone(&old.memory)), old.end - len)
            }
            Placing::Over(Buffer::Host(_)) => return Ok(None),
            Placing::Packed { after: Some(Buffer::Device(last)), .. }
                if last.end + len <= last.memory.len =>
            {
                (Some(Arc::clone(&last.memory)), last.end)
            }
            Placing::Packed { free_bytes, .. } if free_bytes < Memory::footprint(len) => {
                return Ok(None);
            }
            Placing::Packed { free_bytes, .. } => {
                let stretch = 1 << free_bytes.min(STRETCH_BYTES).ilog2();
                (allocate(len.max(stretch))?, 0)
            }
        };
        let Some(memory) = memory else { return Ok(None) };
        let mut parts = lay_out(parts, memory.at(start));
        parts.retain(|(part, _)| !part.is_empty());
        host.device.attempt(|| host.send(parts.iter().cloned()))?;
        let bytes = if start == 0 { Memory::footprint(memory.len) } else { 0 };
        Ok(Some((Buffer::Device(Self { parts, memory, end: start + len }), bytes)))
    }

    pub fn address(&self, bytes: &Range<usize>) -> Address {
        if bytes.is_empty() {
            return 0;
        }
        let (part, address) =
            &self.parts[self.parts.partition_point(|(part, _)| part.end < bytes.end)];
        assert!(part.start <= bytes.start, "those bytes are not resident");
        address + (bytes.start - part.start) as u64
    }
}

impl Drop for ResidentBand {
    /// The bus may fill its place next.
    fn drop(&mut self) {
        self.memory.device.settle();
    }
}

/// Gives parts their addresses, one after another from `start` on.
pub fn lay_out(parts: &[Range<usize>], mut start: Address) -> Vec<(Range<usize>, Address)> {
    let place = |part: &Range<usize>| {
        let end = start + padded(part.len()) as u64;
        (part.clone(), std::mem::replace(&mut start, end))
    };
    parts.iter().map(place).collect()
}

pub enum Buffer {
    Host(HostMemory),
    /// The host sees no bytes of it.
    Device(ResidentBand),
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Host(memory) => memory,
            Self::Device(_) => &[],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Host(memory) => memory,
            Self::Device(_) => &mut [],
        }
    }
}
