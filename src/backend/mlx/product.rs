//! Products with bands of weights.
//!
//! MLX picks a kernel, and with it an order of summing, by the shapes of its operands. So it is given
//! only tiles of a fixed number of rows, and slabs of weights that follow from the band alone.

use std::ops::Range;

use mlx_rs::Array;

use super::Tiling;
use super::buffer::Buffer;
use super::ops::{Ops, join, runs};
use super::queue::Queue;
use super::rows::Rows;
use super::weights::Weights;
use crate::mlx::error::Result;
use crate::{Band, HeadProduct};

/// MLX's fastest kernels want a multiple of this many rows of weights.
const SLAB_MULTIPLE: usize = 64;

#[derive(Default)]
pub struct Operand {
    tiles: Vec<Array>,
    rows: usize,
}

impl Operand {
    pub(super) fn prepare(&mut self, queue: &mut Queue, tiling: Tiling, x: &Rows) -> Result<()> {
        queue.reserve(4 * tiling.rows * x.cols)?;
        let tiles = tiles(&x.values, tiling)?.into_iter().map(|tile| queue.compute(tile));
        *self = Self { tiles: tiles.collect(), rows: x.rows };
        Ok(())
    }
}

/// Views of `x`, but for the last one, which zeros fill.
fn tiles(x: &Array, tiling: Tiling) -> Result<Vec<Array>> {
    let rows = x.sizes().first().copied().unwrap_or(0);
    runs(0..rows, tiling.rows).map(|rows| x.cut(0, rows)?.padded(0, tiling.rows)).collect()
}

/// Applies `product` to each tile, where its result has `width` values a row, and joins the real rows.
fn each_tile(
    queue: &mut Queue,
    tiling: Tiling,
    x: &Operand,
    width: usize,
    product: impl Fn(&Array) -> Result<Array>,
) -> Result<Array> {
    let mut results = Vec::new();
    for (tile, rows) in x.tiles.iter().zip(runs(0..x.rows, tiling.rows)) {
        queue.reserve(tiling.partial_sums_bytes + 2 * 4 * tiling.rows * width)?;
        results.push(queue.compute(product(tile)?.cut(0, 0..rows.len())?.contiguous()?));
    }
    if results.len() > 1 {
        queue.reserve(4 * x.rows * width)?;
    }
    Ok(queue.compute(join(&results, 0)?))
}

/// A matrix's bands come in order.
pub fn multiply(
    queue: &mut Queue,
    tiling: Tiling,
    x: &Operand,
    band: &Band<'_, Buffer>,
    out_cols: usize,
    out: &mut Rows,
) -> Result<()> {
    if band.rows.start == 0 {
        out.pieces.clear();
    }
    let row_bytes = Weights::unpacking_bytes(band.ty, band.cols);
    let (most, all) = ((tiling.step_bytes / row_bytes).max(1), band.rows.len());
    let multiple = if most < SLAB_MULTIPLE { 1 } else { SLAB_MULTIPLE };
    // Slabs of equal size, so that no small one trails the band.
    let len = all.div_ceil(all.div_ceil(most - most % multiple)).next_multiple_of(multiple);
    for slab in runs(0..all, len) {
        queue.reserve(slab.len() * row_bytes)?;
        let weights = Weights::unpack(band, slab.clone())?;
        out.pieces.push(each_tile(queue, tiling, x, slab.len(), |tile| weights.multiply(tile))?);
    }
    if band.rows.end == out_cols {
        out.begin(queue, [x.rows, out_cols], 1)?;
        let pieces = std::mem::take(&mut out.pieces);
        out.set(queue, join(&pieces, 1)?)?;
    }
    Ok(())
}

/// What a product by heads allocates for a row of weights: its values, and a copy that MLX may make.
fn head_row_bytes(band: &Band<'_, Buffer>) -> usize {
    Weights::unpacking_bytes(band.ty, band.cols) + 2 * 4 * band.cols
}

pub fn multiply_heads(
    queue: &mut Queue,
    tiling: Tiling,
    x: &Rows,
    band: &Band<'_, Buffer>,
    map: HeadProduct,
    out: &mut Rows,
) -> Result<()> {
    let HeadProduct { from, weights: own, to, transposed } = map;
    let shape = [x.rows, from.heads_in(x.cols) * to.stride];
    let most = (tiling.step_bytes / head_row_bytes(band)).max(1);
    out.begin(queue, shape, 0)?;
    let mut next = band.rows.start;
    while next < band.rows.end {
        // A slab is whole heads, or else a part of one.
        let (head, skipped) = (next / own.stride, next % own.stride);
        let available = most.min(band.rows.end - next);
        let (heads, height) = match available / own.stride {
            heads @ 1.. if skipped == 0 => (heads, own.stride),
            _ => (1, available.min(own.stride - skipped)),
        };
        let slab = next - band.rows.start..next - band.rows.start + heads * height;
        next += slab.len();
        let (first, end) = (own.start.max(skipped), own.of(0).end.min(skipped + height));
        if first >= end {
            continue;
        }
        // Which of a head's own rows these are.
        let (part, heads) = (first - own.start..end - own.start, head..head + heads);
        let (inputs, outputs) =
            if transposed { (part.clone(), 0..to.len) } else { (0..from.len, part.clone()) };

        let padded_rows = x.rows + tiling.rows;
        queue.reserve(slab.len() * head_row_bytes(band))?;
        queue.reserve(4 * padded_rows * heads.len() * inputs.len())?;
        let weights = Weights::unpack(band, slab)?.into_values()?;
        let weights = weights.shaped(&[heads.len(), height, band.cols])?;
        let weights = weights.cut(1, first - skipped..end - skipped)?.contiguous()?;
        let weights = if transposed { weights } else { weights.swap_axes(1, 2)? };
        let of_heads = |rows: &Rows, stride, start: usize, within: &Range<usize>| {
            let heads = rows.by_heads(stride)?.cut(1, heads.clone())?;
            heads.cut(2, start + within.start..start + within.end)
        };
        // Contiguous, so that a full tile and a padded one have the same strides.
        let inputs = of_heads(x, from.stride, from.start, &inputs)?.contiguous()?;
        let operand = Operand { tiles: tiles(&inputs, tiling)?, rows: x.rows };
        let mut sums = each_tile(queue, tiling, &operand, heads.len() * outputs.len(), |tile| {
            Ok(tile.swap_axes(0, 1)?.matmul(&weights)?.swap_axes(0, 1)?)
        })?;

        out.begin(queue, shape, 2)?;
        if transposed && part.start > 0 {
            sums = of_heads(out, to.stride, to.start, &outputs)?.add(sums)?;
        }
        let corner = [0, heads.start, to.start + outputs.start];
        out.set(queue, out.by_heads(to.stride)?.paste(&corner, &sums)?)?;
    }
    Ok(())
}
