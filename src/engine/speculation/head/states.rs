//! The states that a draft head takes in, stored on the host within the budget.

use std::ops::Range;

use queuellm_base::memory::{Region, Reservation};
use queuellm_text::TokenId;

/// The states that a list has room for at least, and keeps room for when it is empty.
pub const LEAST_STATES: usize = 4;

/// Tokens, each with a state in BF16, which is how the models were trained.
pub struct StateList {
    width: usize,
    len: usize,
    /// A mapping, so that what the ledger gets back is free at once.
    region: Option<Region>,
    memory: Reservation,
}

impl StateList {
    pub fn new(width: usize, memory: Reservation) -> Self {
        Self { width, len: 0, region: None, memory }
    }

    pub fn entry_bytes(width: usize) -> usize {
        size_of::<TokenId>() + 2 * width
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn held_bytes(&self) -> u64 {
        self.memory.bytes()
    }

    fn capacity(&self) -> usize {
        self.region.as_ref().map_or(0, |region| region.len() / Self::entry_bytes(self.width))
    }

    fn bytes(&self, entries: Range<usize>) -> Range<usize> {
        let each = Self::entry_bytes(self.width);
        entries.start * each..entries.end * each
    }

    /// Makes room for so many entries in all. False if the budget has none.
    pub fn reserve(&mut self, entries: usize) -> bool {
        if entries <= self.capacity() {
            return true;
        }
        let len = self.bytes(0..entries.max(LEAST_STATES).next_power_of_two()).end;
        let (held, needed) = (self.memory.bytes(), Region::footprint(len));
        let grown = self.memory.resize(held + needed).ok().and_then(|()| Region::new(len).ok());
        let Some(mut grown) = grown else {
            self.memory.shrink(held);
            return false;
        };
        if let Some(old) = self.region.take() {
            let used = self.bytes(0..self.len);
            grown[used.clone()].copy_from_slice(&old[used]);
        }
        self.region = Some(grown);
        self.memory.shrink(needed);
        true
    }

    /// There must be room for it.
    pub fn push(&mut self, token: TokenId, state: &[f32]) {
        let place = self.bytes(self.len..self.len + 1);
        let entry = &mut self.region.as_mut().expect("room was reserved")[place];
        let (id, values) = entry.split_at_mut(size_of::<TokenId>());
        id.copy_from_slice(&token.to_ne_bytes());
        for (stored, value) in values.as_chunks_mut().0.iter_mut().zip(state) {
            *stored = ((value.to_bits().saturating_add(1 << 15) >> 16) as u16).to_ne_bytes();
        }
        self.len += 1;
    }

    /// Appends an entry's state to `out`, and returns its token.
    pub fn read(&self, index: usize, out: &mut Vec<f32>) -> TokenId {
        let entry = &self.region.as_deref().unwrap_or_default()[self.bytes(index..index + 1)];
        let (id, values) = entry.split_first_chunk().expect("an entry begins with its token");
        let widen = |&stored| f32::from_bits(u32::from(u16::from_ne_bytes(stored)) << 16);
        out.extend(values.as_chunks().0.iter().map(widen));
        TokenId::from_ne_bytes(*id)
    }

    pub fn remove(&mut self, entries: Range<usize>) {
        let (later, to) = (self.bytes(entries.end..self.len), self.bytes(entries.clone()).start);
        self.region.iter_mut().for_each(|region| region.copy_within(later.clone(), to));
        self.len -= entries.len();
    }

    pub fn clear(&mut self) {
        self.len = 0;
        if self.capacity() > LEAST_STATES {
            self.region = None;
            self.memory.shrink(0);
        }
    }
}
