//! Products in which every head has a small matrix of its own.
//!
//! A few rows of weights are decoded at a time, so any type serves, in either orientation.

use std::ops::Range;

use super::pool::Pool;
use super::simd::Simd;
use super::storage::Rows;
use crate::backend::{Band, HeadProduct};
use crate::memory::Region;

/// Rows of weights that are decoded together. At 512 columns they fit the first-level cache.
const TILE: usize = 8;
/// Rows of activations that share one decoding.
const BLOCK_ROWS: usize = 64;

pub fn multiply<S: Simd>(
    s: S,
    pool: &Pool,
    x: &Rows,
    band: Band<'_, Region>,
    map: HeadProduct,
    out: &mut Rows,
) {
    let HeadProduct { from, weights, to, transposed } = map;
    let (heads, cols) = (from.heads_in(x.cols), band.cols);
    let sides = if transposed { (weights.len, cols) } else { (cols, weights.len) };
    assert!(sides == (from.len, to.len) && band.rows.end <= heads * weights.stride);
    out.reshape(x.rows, heads * to.stride);
    let (out, band) = (&*out, &band);
    let in_band = band.rows.start / weights.stride..band.rows.end.div_ceil(weights.stride);
    let blocks = x.rows.div_ceil(BLOCK_ROWS);
    let cycles = in_band.len() * weights.len * cols * (x.rows + 8) / 16;
    pool.run(in_band.len() * blocks, cycles, &|unit, scratch| {
        let (head, first_row) = (in_band.start + unit / blocks, unit % blocks * BLOCK_ROWS);
        let own = weights.of(head);
        let present = own.start.max(band.rows.start)..own.end.min(band.rows.end);
        for first in present.clone().step_by(TILE) {
            let count = TILE.min(present.end - first);
            let tile = scratch.get_mut::<f32>(0..count * cols);
            for (row, values) in (first - band.rows.start..).zip(tile.chunks_mut(cols)) {
                band.dequantize_row(row, values);
            }
            let within = first - own.start..first - own.start + count;
            s.enter(
                #[inline(always)]
                || {
                    for row in first_row..x.rows.min(first_row + BLOCK_ROWS) {
                        let x = &x.row(row)[from.of(head)];
                        // SAFETY: `out` is borrowed exclusively, and no other unit has this head
                        // of this row.
                        let out = unsafe { out.part(row, to.of(head)) };
                        if transposed {
                            accumulate(s, x, within.clone(), tile, out);
                        } else {
                            dots(s, x, tile, &mut out[within.clone()]);
                        }
                    }
                },
            );
        }
    });
}

/// `out[i]` is the dot product of `x` with row `i` of the tile.
#[inline(always)]
fn dots<S: Simd>(s: S, x: &[f32], tile: &[f32], out: &mut [f32]) {
    let cols = x.len();
    for (out, rows) in out.chunks_mut(4).zip(tile.chunks(4 * cols)) {
        let mut sums = [s.splat(0.0); 4];
        for start in (0..cols).step_by(S::LANES) {
            let end = cols.min(start + S::LANES);
            let x = s.load_some(&x[start..end]);
            for i in 0..4 {
                // A short tile repeats its last row.
                let row = i.min(out.len() - 1) * cols;
                sums[i] = s.mul_add(s.load_some(&rows[row + start..row + end]), x, sums[i]);
            }
        }
        out.copy_from_slice(&s.sums(sums)[..out.len()]);
    }
}

/// Adds the tile's rows to `out` one after another, each times its value of `x`. So where a head's
/// rows are cut into tiles and bands changes no bit.
#[inline(always)]
fn accumulate<S: Simd>(s: S, x: &[f32], within: Range<usize>, tile: &[f32], out: &mut [f32]) {
    let cols = out.len();
    if within.start == 0 {
        out.fill(0.0);
    }
    for (start, out) in (0..).step_by(S::LANES).zip(out.chunks_mut(S::LANES)) {
        let mut sum = s.load_some(out);
        for (row, &x) in x[within.clone()].iter().enumerate() {
            let weights = s.load_some(&tile[row * cols + start..][..out.len()]);
            sum = s.mul_add(weights, s.splat(x), sum);
        }
        s.store_some(sum, out);
    }
}
