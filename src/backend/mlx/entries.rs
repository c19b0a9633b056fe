//! The operations on entries. Their pages are arrays of bytes, which the host reads and writes: picking
//! from a thousand pages would take MLX a thousand operations, and the memory is the same.

use std::ops::Range;

use half::f16;
use mlx_rs::Array;
use mlx_rs::ops::maximum;

use super::Mlx;
use super::attention::page::Page;
use super::ops::{Ops, dims, join};
use super::queue::Queue;
use super::rows::Rows;
use crate::mlx::error::Result;
use crate::{EntryRef, EntryShape, Gather, PAGE_SLOTS, PoolShape};
use queuellm_base::error::failed;

/// The keys of every product, so that its kernel never changes.
const SCORED_KEYS: usize = 256;

pub fn page_of(bytes: &[u8]) -> Page {
    Page(Array::from_slice(bytes, &dims(&[PAGE_SLOTS, bytes.len() / PAGE_SLOTS])))
}

/// The queue must have been drained.
fn bytes_of(page: &Page) -> Result<&[u8]> {
    Ok(page.0.try_as_slice().map_err(|cause| failed!("MLX failed: {cause}"))?)
}

fn decode(shape: EntryShape, entry: EntryRef<'_, Mlx>) -> Result<impl Iterator<Item = f16>> {
    Ok(shape.decode(match entry {
        EntryRef::Held { page, start } => &bytes_of(page)?[start..],
        EntryRef::Read { buffer, start } => &buffer[start..],
    }))
}

/// A row of f32 for each entry, and then zeros up to so many rows.
fn floats(shape: EntryShape, entries: &[EntryRef<'_, Mlx>], rows: usize) -> Result<Array> {
    let mut values = Vec::with_capacity(rows * shape.width);
    for &entry in entries {
        values.extend(decode(shape, entry)?.map(f16::to_f32));
    }
    values.resize(rows * shape.width, 0.0);
    Ok(Array::from_slice(&values, &dims(&[rows, shape.width])))
}

pub fn write(
    queue: &mut Queue,
    shape: EntryShape,
    parts: &[&Rows],
    writes: &[(usize, usize)],
    pages: &mut [Page],
) -> Result<()> {
    queue.drain()?;
    for run in writes.chunk_by(|a, b| a.1 / shape.per_page() == b.1 / shape.per_page()) {
        let page = &mut pages[run[0].1 / shape.per_page()];
        let mut bytes = bytes_of(page)?.to_vec();
        for &(row, place) in run {
            let mut values = Vec::with_capacity(shape.width);
            for part in parts {
                let all: &[f32] =
                    part.values.try_as_slice().map_err(|cause| failed!("MLX failed: {cause}"))?;
                values.extend_from_slice(&all[row * part.cols..][..part.cols]);
            }
            shape.encode(&values, &mut bytes[shape.locate(place).1]);
        }
        *page = page_of(&bytes);
    }
    Ok(())
}

pub fn copy(
    queue: &mut Queue,
    shape: EntryShape,
    from: Option<&[Page]>,
    moves: &[(usize, usize)],
    pages: &mut [Page],
) -> Result<()> {
    queue.drain()?;
    let source = if from.is_some() { EntryShape { pool: 1, ..shape } } else { shape };
    for &(old, new) in moves {
        let ((old_page, old), (new_page, new)) = (source.locate(old), shape.locate(new));
        let mut bytes = bytes_of(&pages[new_page])?.to_vec();
        bytes[new].copy_from_slice(&bytes_of(&from.unwrap_or(pages)[old_page])?[old]);
        pages[new_page] = page_of(&bytes);
    }
    Ok(())
}

pub fn gather(queue: &mut Queue, shape: EntryShape, gathers: &mut [Gather<'_, Mlx>]) -> Result<()> {
    let attention = shape.attention().expect("only entries for attention are gathered");
    queue.drain()?;
    for Gather { entries, first_slot, pages } in gathers {
        let slots = Vec::from_iter(*first_slot..*first_slot + entries.len());
        for run in slots.chunk_by(|a, b| a / PAGE_SLOTS == b / PAGE_SLOTS) {
            let mut halves = Vec::with_capacity(run.len() * shape.width);
            for &entry in &entries[run[0] - *first_slot..][..run.len()] {
                let start = halves.len();
                halves.extend(decode(shape, entry)?);
                // A slot that is not finite has keys of NaN and values of zero, as in any page.
                if !halves[start..].iter().all(|half| half.is_finite()) {
                    halves[start..].fill(f16::ZERO);
                    halves[start..][..attention.kv_heads * attention.head_dim].fill(f16::NAN);
                }
            }
            let words = Array::from_iter(
                halves.into_iter().map(f16::to_bits),
                &dims(&[run.len(), shape.width]),
            );
            let within = Vec::from_iter(run.iter().map(|slot| slot % PAGE_SLOTS));
            pages[run[0] / PAGE_SLOTS].write(queue, &within, &words)?;
        }
    }
    Ok(())
}

pub fn score(
    queue: &mut Queue,
    shape: EntryShape,
    (q, weights): (&Rows, Option<&Rows>),
    rows: Range<usize>,
    keys: &[EntryRef<'_, Mlx>],
    out: &mut Rows,
) -> Result<()> {
    let (heads, zero) = (q.cols / shape.width, Array::from_f32(0.0));
    queue.drain()?;
    let mut columns = Vec::new();
    for keys in keys.chunks(SCORED_KEYS) {
        queue.reserve(8 * SCORED_KEYS * shape.width)?;
        let block = queue.compute(floats(shape, keys, SCORED_KEYS)?.swap_axes(0, 1)?.contiguous()?);
        let mut totals = Vec::new();
        for row in rows.clone() {
            queue.reserve(4 * (q.cols + (3 * heads + 1) * SCORED_KEYS))?;
            let queries = q.values.cut(0, row..row + 1)?.shaped(&[heads, shape.width])?;
            let mut scores = maximum(queries.matmul(&block)?, &zero)?;
            if let Some(weights) = weights {
                scores =
                    scores.multiply(weights.values.cut(0, row..row + 1)?.shaped(&[heads, 1])?)?;
            }
            totals.push(queue.compute(scores.sum_axis(0, true)?));
        }
        queue.reserve(4 * rows.len() * SCORED_KEYS)?;
        columns.push(queue.compute(join(&totals, 0)?.cut(1, 0..keys.len())?));
    }
    out.begin(queue, [rows.len(), keys.len()], 1)?;
    out.set(queue, join(&columns, 1)?)
}

pub fn pool(
    queue: &mut Queue,
    shape: PoolShape,
    bias: Option<&Rows>,
    pools: &[(usize, &[EntryRef<'_, Mlx>])],
    (rows, out): (usize, &mut Rows),
) -> Result<()> {
    /// How many arrays of the inputs' size a pool makes, at most.
    const ARRAYS: usize = 8;
    let (width, input_width) = (shape.width, shape.input_width());
    queue.drain()?;
    let mut results = Vec::new();
    for &(_, inputs) in pools {
        queue.reserve(ARRAYS * 4 * inputs.len() * shape.inputs().width)?;
        let (mut values, mut gates) = (Vec::new(), Vec::new());
        for (run, tokens) in inputs.chunks(shape.tokens).enumerate() {
            let first = shape.first_channel(run * shape.tokens, inputs.len());
            let stored = floats(shape.inputs(), tokens, tokens.len())?;
            values.push(stored.cut(1, first..first + width)?);
            let own = match shape.is_gated {
                true => stored.cut(1, input_width + first..input_width + first + width)?,
                false => super::ops::zeros(&[tokens.len(), width], stored.dtype())?,
            };
            gates.push(match bias {
                Some(bias) => own.add(bias.values.cut(1, first..first + width)?)?,
                None => own,
            });
        }
        let gates = join(&gates, 0)?;
        let weights = gates.subtract(gates.max_axis(0, true)?)?.exp()?;
        let sums = weights.multiply(join(&values, 0)?)?.sum_axis(0, true)?;
        results.push(queue.compute(sums.divide(weights.sum_axis(0, true)?)?));
    }
    out.begin(queue, [rows, width], 2)?;
    let rows = Vec::from_iter(pools.iter().map(|&(row, _)| row));
    let values = if rows.is_empty() {
        out.values.clone()
    } else {
        out.values.put(&rows, &join(&results, 0)?)?
    };
    out.set(queue, values)
}
