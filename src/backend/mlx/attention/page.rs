//! A page of the KV cache: a row of 16-bit words for each slot, which holds its keys and then its values.
//!
//! Attention gives an unseen slot no weight, but zero times NaN is NaN. So a slot with any value out
//! of range is stored as keys of NaN, which spoil just the rows that see it, and values of zero.

use std::collections::BTreeMap;
use std::ops::Range;

use mlx_rs::ops::select;
use mlx_rs::{Array, Dtype};

use crate::mlx::Tiling;
use crate::mlx::error::Result;
use crate::mlx::ops::{Ops, dims, join, runs, zeros};
use crate::mlx::queue::Queue;
use crate::mlx::rows::Rows;
use crate::{AttentionShape, KvType, PAGE_SLOTS, Q8_GROUP, Segment};

/// The largest f16 that stays finite when its 8-bit scale is rounded up.
const LARGEST: f32 = 65_472.0;

pub struct Page(pub(in crate::mlx) Array);

/// The heads of keys and of values that a slot holds.
pub fn stored_heads(shape: AttentionShape) -> usize {
    shape.kv_heads * if shape.latent.is_some() { 1 } else { 2 }
}

fn groups(shape: AttentionShape) -> usize {
    stored_heads(shape) * shape.head_dim.div_ceil(Q8_GROUP)
}

pub fn slot_words(shape: AttentionShape) -> usize {
    match shape.kv_type {
        KvType::F16 => stored_heads(shape) * shape.head_dim,
        KvType::Q8 => groups(shape) * (Q8_GROUP / 2 + 1),
    }
}

impl Page {
    pub fn len(shape: AttentionShape) -> usize {
        2 * PAGE_SLOTS * slot_words(shape)
    }

    pub fn new(len: usize) -> Result<Self> {
        zeros(&[PAGE_SLOTS, len / (2 * PAGE_SLOTS)], Dtype::Uint16).map(Self)
    }

    pub fn save(&self, queue: &mut Queue, out: &mut [u8]) -> Result<()> {
        queue.reserve(out.len())?;
        let bytes = queue.compute(self.0.contiguous()?.view_dtype(Dtype::Uint8)?);
        queue.drain()?;
        out.copy_from_slice(bytes.as_slice());
        Ok(())
    }

    pub fn load(&mut self, queue: &mut Queue, saved: &[u8]) -> Result<()> {
        queue.reserve(saved.len())?;
        let bytes = Array::from_slice(saved, &dims(&[PAGE_SLOTS, saved.len() / PAGE_SLOTS]));
        self.0 = queue.compute(bytes.view_dtype(self.0.dtype())?);
        Ok(())
    }

    pub fn write(&mut self, queue: &mut Queue, slots: &[usize], words: &Array) -> Result<()> {
        queue.reserve(self.0.nbytes() + words.nbytes())?;
        self.0 = queue.compute(self.0.put(slots, words)?);
        Ok(())
    }
}

/// A row of words for each of some rows of the pass.
fn encode(shape: AttentionShape, kv: [&Rows; 2], run: Range<usize>) -> Result<Array> {
    let (rows, dim) = (run.len(), shape.head_dim);
    let parts = kv[..stored_heads(shape) / shape.kv_heads].iter();
    let parts = parts.map(|part| part.values.cut(0, run.clone())).collect::<Result<Vec<_>>>()?;
    let x = join(&parts, 1)?.shaped(&[rows, parts.len(), kv[0].cols])?;
    let is_sound = x.abs()?.le(Array::from_f32(LARGEST))?.all_axes(&[1, 2], true)?;
    let spoiled = Array::from_slice(&[f32::NAN, 0.0][..parts.len()], &dims(&[parts.len(), 1]));
    let x = select(is_sound, x, spoiled)?;
    let words = |array: Array| {
        array.shaped(&[rows, array.size() / rows])?.view_dtype(Dtype::Uint16).map_err(Into::into)
    };
    if shape.kv_type == KvType::F16 {
        return words(x.as_dtype(Dtype::Float16)?);
    }
    let x = x.shaped(&[rows, stored_heads(shape), dim])?;
    let x =
        x.padded(2, dim.next_multiple_of(Q8_GROUP))?.shaped(&[rows, groups(shape), Q8_GROUP])?;
    let scales = x.abs()?.max_axis(2, true)?.divide(Array::from_f32(127.0))?;
    let scales = scales.as_dtype(Dtype::Float16)?;
    let (divisors, zero) = (scales.floats()?, Array::from_f32(0.0));
    let codes = mlx_rs::ops::clip(x.divide(&divisors)?.round(0)?, (-127.0, 127.0))?;
    let codes = select(divisors.gt(&zero)?, codes, zero)?.as_dtype(Dtype::Int8)?;
    join(&[words(codes)?, words(scales)?], 1)
}

/// The f32 values of `count` slots, by slot, head and dimension.
pub fn decode(shape: AttentionShape, words: &Array, count: usize) -> Result<Array> {
    let (heads, dim, groups) = (stored_heads(shape), shape.head_dim, groups(shape));
    let halves = words.view_dtype(Dtype::Float16)?;
    if shape.kv_type == KvType::F16 {
        return halves.floats()?.shaped(&[count, heads, dim]);
    }
    let codes = words.view_dtype(Dtype::Int8)?.cut(1, 0..groups * Q8_GROUP)?.floats()?;
    let scales = halves.cut(1, groups * Q8_GROUP / 2..slot_words(shape))?.floats()?;
    let values = codes.shaped(&[count, groups, Q8_GROUP])?.multiply(scales.expand_dims(2)?)?;
    let values = values.as_dtype(Dtype::Float16)?.floats()?;
    values.shaped(&[count, heads, dim.next_multiple_of(Q8_GROUP)])?.cut(2, 0..dim)
}

pub fn store(
    queue: &mut Queue,
    tiling: Tiling,
    shape: AttentionShape,
    kv: [&Rows; 2],
    sequences: &mut [(&Segment, usize, &mut [Page])],
) -> Result<()> {
    /// How many arrays of the rows' size encoding makes, at most.
    const ARRAYS: usize = 11;
    let (rows, row_bytes) = (kv[0].rows, ARRAYS * 4 * groups(shape) * Q8_GROUP);
    let mut words = Vec::new();
    for run in runs(0..rows, (tiling.step_bytes / row_bytes).max(1)) {
        queue.reserve(run.len() * row_bytes)?;
        words.push(queue.compute(encode(shape, kv, run)?));
    }
    queue.reserve(2 * rows * slot_words(shape))?;
    let words = join(&words, 0)?;
    for (segment, first_page, pages) in sequences {
        let slots = Vec::from_iter(segment.first_slot..segment.first_slot + segment.rows.len());
        for run in slots.chunk_by(|a, b| a / PAGE_SLOTS == b / PAGE_SLOTS) {
            let row = segment.rows.start + run[0] - segment.first_slot;
            let within = Vec::from_iter(run.iter().map(|slot| slot % PAGE_SLOTS));
            let page = &mut pages[run[0] / PAGE_SLOTS - *first_page];
            page.write(queue, &within, &words.cut(0, row..row + run.len())?)?;
        }
    }
    Ok(())
}

pub fn move_slots(queue: &mut Queue, pages: &mut [Page], moves: &[(usize, usize)]) -> Result<()> {
    // Where each slot's last contents were before any move.
    let mut origins = BTreeMap::new();
    for &(from, to) in moves {
        origins.insert(to, origins.get(&from).copied().unwrap_or(from));
    }
    let moves = Vec::from_iter(origins.into_iter().filter(|(to, from)| to != from));
    let slot = |at: usize| pages[at / PAGE_SLOTS].0.cut(0, at % PAGE_SLOTS..at % PAGE_SLOTS + 1);
    let mut writes = Vec::new();
    for run in moves.chunk_by(|(a, _), (b, _)| a / PAGE_SLOTS == b / PAGE_SLOTS) {
        let words = run.iter().map(|&(_, from)| slot(from)).collect::<Result<Vec<_>>>()?;
        let within = Vec::from_iter(run.iter().map(|(to, _)| to % PAGE_SLOTS));
        writes.push((run[0].0 / PAGE_SLOTS, within, join(&words, 0)?));
    }
    writes.into_iter().try_for_each(|(page, slots, words)| pages[page].write(queue, &slots, &words))
}
