//! How a page holds keys and values, as f16.
//!
//! Each KV head has its keys and then its values. Keys are transposed, a slot to a lane, so that a
//! score is the same sum over the head whichever slot its key is in. Values are a slot to a row.

use std::ops::Range;

use crate::backend::cpu::pool::Pool;
use crate::backend::cpu::simd::{MAX_LANES, Simd};
use crate::backend::cpu::storage::Storage;
use crate::backend::{AttentionShape, PAGE_SLOTS};
use crate::error::{Result, bad_input};

/// A tile of larger heads would not fit a thread's scratch memory.
pub const MAX_HEAD_DIM: usize = 8192;

pub struct Page(Storage);

/// The length of a row of values, which zeros fill up to whole vectors.
#[inline(always)]
pub fn value_width(shape: AttentionShape) -> usize {
    shape.head_dim.next_multiple_of(MAX_LANES)
}

/// Where a KV head's keys and its values are.
#[inline(always)]
fn locate(shape: AttentionShape, head: usize) -> [Range<usize>; 2] {
    let (keys, values) = (PAGE_SLOTS * shape.head_dim, PAGE_SLOTS * value_width(shape));
    let start = head * (keys + values);
    [start..start + keys, start + keys..start + keys + values]
}

impl Page {
    pub fn new(shape: AttentionShape) -> Result<Self> {
        if shape.head_dim > MAX_HEAD_DIM {
            return Err(bad_input!("head_dim is {}; the most is {MAX_HEAD_DIM}", shape.head_dim));
        }
        Storage::new(Self::bytes(shape), 1).map(Self)
    }

    pub fn bytes(shape: AttentionShape) -> usize {
        shape.kv_heads * PAGE_SLOTS * (shape.head_dim + value_width(shape)) * size_of::<u16>()
    }

    /// For each dimension of the head, every slot's key.
    #[inline(always)]
    pub(super) fn keys(&self, shape: AttentionShape, head: usize) -> &[[u16; PAGE_SLOTS]] {
        let [keys, _] = locate(shape, head);
        self.0.get(keys).as_chunks().0
    }

    #[inline(always)]
    pub(super) fn values(&self, shape: AttentionShape, head: usize) -> &[u16] {
        let [_, values] = locate(shape, head);
        self.0.get(values)
    }

    /// # Safety
    /// Nothing else uses this head of the page meanwhile.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd>(
        &self,
        s: S,
        shape: AttentionShape,
        head: usize,
        slot: usize,
        [key, value]: [&[f32]; 2],
    ) {
        let [keys, values] = locate(shape, head);
        // SAFETY: the caller has the head to itself.
        let (keys, values) = unsafe { (self.0.part::<u16>(keys), self.0.part::<u16>(values)) };
        let keys = keys.as_chunks_mut::<PAGE_SLOTS>().0;
        for (dims, key) in keys.chunks_mut(S::LANES).zip(key.chunks(S::LANES)) {
            let mut rounded = [0; MAX_LANES];
            s.store_f16(s.load_some(key), &mut rounded);
            for (slots, rounded) in dims.iter_mut().zip(rounded) {
                slots[slot] = rounded;
            }
        }
        let row = &mut values[slot * value_width(shape)..];
        for (out, value) in row.chunks_mut(S::LANES).zip(value.chunks(S::LANES)) {
            s.store_f16(s.load_some(value), out);
        }
    }
}

pub fn move_slots(
    pool: &Pool,
    shape: AttentionShape,
    pages: &mut [Page],
    moves: &[(usize, usize)],
) {
    let (pages, width) = (&*pages, value_width(shape));
    pool.run(shape.kv_heads, 8 * moves.len() * shape.kv_heads * shape.head_dim, &|head, _| {
        let [keys, values] = locate(shape, head);
        for &(from, to) in moves.iter().filter(|(from, to)| from != to) {
            let (source, target) = (&pages[from / PAGE_SLOTS].0, &pages[to / PAGE_SLOTS].0);
            let copy = |from: usize, to: usize, len: usize| {
                // SAFETY: the pages are borrowed exclusively, each unit has a head of its own, and
                // different slots do not overlap.
                unsafe { target.part::<u16>(to..to + len) }
                    .copy_from_slice(source.get(from..from + len));
            };
            let (from, to) = (from % PAGE_SLOTS, to % PAGE_SLOTS);
            keys.clone().step_by(PAGE_SLOTS).for_each(|dim| copy(dim + from, dim + to, 1));
            copy(values.start + from * width, values.start + to * width, width);
        }
    });
}
