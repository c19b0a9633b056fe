//! Small things on their way to the device, such as embeddings and page tables. They go in the order of
//! the compute stream, and the host does not wait for them.

use std::sync::Arc;

use super::buffer::HostMemory;
use super::device::{Device, Scratch};
use super::driver::Address;
use queuellm_base::error::Result;
use queuellm_base::memory::Region;

/// The host can be this many messages ahead.
const BUFFERS: usize = 16;
const BUFFER_WORDS: usize = 32 << 10;
/// The host memory that the buffers take.
pub const STAGING_BYTES: u64 = (4 * BUFFERS * BUFFER_WORDS) as u64;

pub struct Staging {
    device: Arc<Device>,
    buffers: Vec<(HostMemory, Address)>,
    next: usize,
    table: Scratch,
}

impl Staging {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let new_buffer = |_| {
            let memory = HostMemory::new(device, Region::new(4 * BUFFER_WORDS)?)?;
            memory.address().map(|address| (memory, address))
        };
        let buffers = (0..BUFFERS).map(new_buffer).collect::<Result<_>>()?;
        Ok(Self { device: Arc::clone(device), buffers, next: 0, table: Scratch::default() })
    }

    pub fn send<Word: Copy>(
        &mut self,
        words: &[Word],
        to_bytes: impl Fn(Word) -> [u8; 4],
        to: Address,
    ) -> Result<()> {
        for (words, to) in words.chunks(BUFFER_WORDS).zip((to..).step_by(4 * BUFFER_WORDS)) {
            let (memory, from) = &mut self.buffers[self.next];
            self.next = (self.next + 1) % BUFFERS;
            for (bytes, &word) in memory.as_chunks_mut().0.iter_mut().zip(words) {
                *bytes = to_bytes(word);
            }
            self.device.copy(*from, to, 4 * words.len())?;
            memory.hold_for_compute()?;
        }
        Ok(())
    }

    /// Where a table of so many words goes.
    pub fn table_address(&mut self, words: usize) -> Result<Address> {
        self.table.at_least(&self.device, 4 * words)
    }
}

/// An address as two words of a table.
pub fn address_words(address: Address) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}
