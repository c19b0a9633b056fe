//! Writes entries, scores them for an indexer, and pools them.

use std::ops::Range;

use super::Cpu;
use super::attention::{MAX_HEAD_DIM, transpose};
use super::pool::Pool;
use super::simd::{MAX_LANES, Simd, with_count};
use super::slab::Page;
use super::storage::{Rows, as_bytes};
use crate::{EntryRef, EntryShape, KvType, PAGE_SLOTS, PoolShape};

/// The heads whose sums are under way together.
const HEADS: usize = 6;
/// The rows that share the transposition of some keys. Their queries stay in the second-level cache.
const ROWS: usize = 16;

/// Two copies of a page's worth of keys.
pub fn scratch_bytes(shape: EntryShape) -> usize {
    4 * PAGE_SLOTS * shape.width.min(MAX_HEAD_DIM).next_multiple_of(MAX_LANES)
}

#[inline(always)]
pub fn bytes_of(shape: EntryShape, entry: EntryRef<'_, Cpu>) -> &[u8] {
    match entry {
        EntryRef::Held { page, start } => page.get(start..start + shape.entry_bytes()),
        EntryRef::Read { buffer, start } => &buffer[start..][..shape.entry_bytes()],
    }
}

pub fn write(
    pool: &Pool,
    shape: EntryShape,
    parts: &[&Rows],
    writes: &[(usize, usize)],
    pages: &mut [Page],
) {
    assert!(writes.is_sorted_by(|a, b| a.1 < b.1), "places must ascend");
    let pages = &*pages;
    pool.run(writes.len(), 4 * writes.len() * shape.width, &|index, _| {
        let (row, (page, bytes)) = (writes[index].0, shape.locate(writes[index].1));
        let values = Vec::from_iter(parts.iter().map(|part| part.row(row))).concat();
        // SAFETY: the pages are borrowed exclusively, and each unit has a place of its own.
        shape.encode(&values, unsafe { pages[page].part(bytes) });
    });
}

pub fn copy(
    shape: EntryShape,
    from: Option<&[Page]>,
    moves: &[(usize, usize)],
    pages: &mut [Page],
) {
    let source = if from.is_some() { EntryShape { pool: 1, ..shape } } else { shape };
    for &(old, new) in moves {
        let (page, bytes) = source.locate(old);
        let entry = from.unwrap_or(pages)[page].get(bytes).to_vec();
        let (page, bytes) = shape.locate(new);
        pages[page].bytes_mut()[bytes].copy_from_slice(&entry);
    }
}

/// A key to a lane, so that a score is the same sum wherever its key is in the list.
pub fn score<S: Simd>(
    s: S,
    pool: &Pool,
    shape: EntryShape,
    (q, weights): (&Rows, Option<&Rows>),
    rows: Range<usize>,
    keys: &[EntryRef<'_, Cpu>],
    out: &mut Rows,
) {
    assert!(shape.kv_type == KvType::F16 && q.cols.is_multiple_of(shape.width));
    out.reshape(rows.len(), keys.len());
    let (out, blocks, dim) = (&*out, keys.len().div_ceil(PAGE_SLOTS), shape.width);
    let cycles = rows.len() * keys.len() * q.cols / 8;
    pool.run(blocks * rows.len().div_ceil(ROWS), cycles, &|unit, scratch| {
        let (first_row, first_key) = (unit / blocks * ROWS, unit % blocks * PAGE_SLOTS);
        let cols = first_key..keys.len().min(first_key + PAGE_SLOTS);
        let halves = PAGE_SLOTS * dim.next_multiple_of(MAX_LANES);
        let (by_key, by_dimension) = scratch.split_at::<u8, u16>(2 * halves, halves);
        for (&key, row) in keys[cols.clone()].iter().zip(by_key.chunks_mut(2 * halves / PAGE_SLOTS))
        {
            row[..2 * dim].copy_from_slice(&bytes_of(shape, key)[..2 * dim]);
        }
        transpose(s, by_key, by_dimension);
        let keys = &as_bytes(by_dimension).as_chunks().0[..dim];
        for index in first_row..rows.len().min(first_row + ROWS) {
            let (row, mut totals) = (rows.start + index, [0.0; PAGE_SLOTS]);
            for (at, heads) in q.row(row).chunks(HEADS * dim).enumerate() {
                let count = heads.len() / dim;
                let weights = weights.map_or(&[1.0; HEADS][..], |it| &it.row(row)[at * HEADS..]);
                with_count!(
                    COUNT = count,
                    HEADS,
                    add_heads::<S, COUNT>(s, heads, weights, keys, &mut totals)
                );
            }
            // SAFETY: `out` is borrowed exclusively, and each unit has rows and columns of its own.
            unsafe { out.part(index, cols.clone()) }.copy_from_slice(&totals[..cols.len()]);
        }
    });
}

#[inline(never)]
fn add_heads<S: Simd, const COUNT: usize>(
    s: S,
    heads: &[f32],
    weights: &[f32],
    keys: &[[u8; 2 * PAGE_SLOTS]],
    totals: &mut [f32; PAGE_SLOTS],
) {
    let dim = keys.len();
    let heads: [&[f32]; COUNT] = std::array::from_fn(|head| &heads[head * dim..][..dim]);
    s.enter(
        #[inline(always)]
        || {
            for first in (0..PAGE_SLOTS).step_by(2 * S::LANES) {
                let (zero, slots) = (s.splat(0.0), [first, first + S::LANES]);
                let mut sums = [[zero; 2]; COUNT];
                for d in 0..dim {
                    let loaded = [
                        s.load_f16(&keys[d][2 * slots[0]..]),
                        s.load_f16(&keys[d][2 * slots[1]..]),
                    ];
                    for i in 0..COUNT {
                        let factor = s.splat(heads[i][d]);
                        for j in 0..2 {
                            sums[i][j] = s.mul_add(factor, loaded[j], sums[i][j]);
                        }
                    }
                }
                for j in 0..2 {
                    let mut total = s.load(&totals[slots[j]..]);
                    for i in 0..COUNT {
                        total = s.mul_add(s.splat(weights[i]), s.max(sums[i][j], zero), total);
                    }
                    s.store(total, &mut totals[slots[j]..]);
                }
            }
        },
    );
}

pub fn pool<S: Simd>(
    s: S,
    pool: &Pool,
    shape: PoolShape,
    bias: Option<&Rows>,
    pools: &[(usize, &[EntryRef<'_, Cpu>])],
    (rows, out): (usize, &mut Rows),
) {
    assert!(pools.is_sorted_by(|a, b| a.0 < b.0), "rows must ascend");
    out.reshape(rows, shape.width);
    let (out, stored) = (&*out, shape.inputs());
    pool.run(pools.len(), 4 * pools.len() * shape.reach() * shape.width, &|index, _| {
        let (row, inputs) = pools[index];
        // SAFETY: `out` is borrowed exclusively, and each unit has a row of its own.
        let out = unsafe { out.part(row, 0..shape.width) };
        s.enter(
            #[inline(always)]
            || {
                for (vector, out) in out.chunks_mut(S::LANES).enumerate() {
                    let mut greatest = s.splat(f32::NEG_INFINITY);
                    let [mut total, mut sum] = [s.splat(0.0); 2];
                    // The first round finds the greatest gate.
                    for is_summing in [false, true] {
                        for (at, &input) in inputs.iter().enumerate() {
                            let channel = shape.first_channel(at, inputs.len()) + vector * S::LANES;
                            let (halves, mut gate) = (bytes_of(stored, input), s.splat(0.0));
                            if shape.is_gated {
                                gate = load_halves(
                                    s,
                                    halves,
                                    shape.input_width() + channel,
                                    out.len(),
                                );
                            }
                            if let Some(bias) = bias {
                                let bias = &bias.row(at % shape.tokens)[channel..][..out.len()];
                                gate = s.add(gate, s.load_some(bias));
                            }
                            if is_summing {
                                let weight = s.exp(s.sub(gate, greatest));
                                total = s.add(total, weight);
                                sum = s.mul_add(
                                    weight,
                                    load_halves(s, halves, channel, out.len()),
                                    sum,
                                );
                            } else {
                                greatest = s.max(gate, greatest);
                            }
                        }
                    }
                    s.store_some(s.div(sum, total), out);
                }
            },
        );
    });
}

/// So many f16 from `first` on, and zeros after them.
#[inline(always)]
fn load_halves<S: Simd>(s: S, bytes: &[u8], first: usize, count: usize) -> S::Floats {
    let mut padded = [0; 2 * MAX_LANES];
    padded[..2 * count].copy_from_slice(&bytes[2 * first..][..2 * count]);
    s.load_f16(&padded)
}
