//! Products with F32, F16, BF16 and FP8 weights.
//!
//! Lanes run along a row. An output is the sum, in order, of its spans of columns; a span
//! is one running sum for each lane, and then the lanes' sum. Tiles of every size do just that.

use std::ops::Range;

use super::format::{Floats, Format};
use super::{BLOCKS_EACH, Product, Split};
use crate::backend::cpu::pool::Pool;
use crate::backend::cpu::simd::{LINE, Simd, prefetch, with_count};
use crate::checkpoint::FP8_BLOCK;

/// Rows of activations in a tile.
const TILE_ROWS: usize = 6;
/// Rows of weights in a block, whose span stays in the second-level cache.
const BLOCK_WEIGHTS: usize = 32;
const BLOCK_ROWS: usize = 192;
/// Tiles of weights never cross a multiple of this many rows.
pub const TILE_WEIGHTS: usize = 4;

/// A block's outputs for one row of activations, as its spans add up.
type Totals = [f32; BLOCK_WEIGHTS];

pub(super) fn run<F: Format>(format: F, pool: &Pool, product: &Product) {
    let (cols, row_bytes) = (product.x.cols, product.row_bytes);
    let share = product.weight_rows.div_ceil(BLOCKS_EACH * pool.threads());
    let most_weights = share.next_multiple_of(TILE_WEIGHTS).clamp(TILE_WEIGHTS, BLOCK_WEIGHTS);
    product.each_block(pool, BLOCK_ROWS, most_weights, |rows, weights, scratch| {
        let totals = scratch.get_mut::<Totals>(0..rows.len());
        totals.fill(Totals::default());
        let tiles = Split::new(0..rows.len(), TILE_ROWS);
        let mut sweep = |tile, cols, ahead| {
            let tile = tiles.part(tile);
            let (first_row, totals) = (rows.start + tile.start, &mut totals[tile]);
            let sweep = Sweep { product, first_row, weights: weights.clone(), cols, ahead };
            with_count!(
                ROWS = totals.len(),
                TILE_ROWS,
                format.enter(
                    #[inline(always)]
                    // As many rows of weights as there are registers for.
                    || if const { F::Simd::MANY_REGISTERS || ROWS <= 2 } {
                        sweep.run::<F, ROWS, 4>(format, totals)
                    } else {
                        sweep.run::<F, ROWS, 2>(format, totals)
                    }
                )
            );
        };
        if tiles.parts == 1 {
            // No weight is used twice, so they are best read in the order that memory has them.
            sweep(0, 0..cols, Ahead { bytes: 4 * row_bytes, pace: LINE });
        } else {
            // The tiles share the fetching of the next span, or of the next block's first.
            let pace = LINE.div_ceil(tiles.parts);
            for start in (0..cols).step_by(F::SPAN) {
                let end = cols.min(start + F::SPAN);
                let (behind, span) = (start * F::WEIGHT_BYTES, (end - start) * F::WEIGHT_BYTES);
                let next = if end < cols { span } else { weights.len() * row_bytes - behind };
                for tile in 0..tiles.parts {
                    sweep(
                        tile,
                        start..end,
                        Ahead { bytes: next + span * tile / tiles.parts, pace },
                    );
                }
            }
        }
        for (row, totals) in rows.zip(totals) {
            // SAFETY: this is the block's own part.
            let out = unsafe { product.out(row, weights.clone()) };
            out.copy_from_slice(&totals[..weights.len()]);
        }
    });
}

/// What to prefetch in each row of a tile of weights.
#[derive(Clone, Copy)]
struct Ahead {
    /// Where to begin, counted from the start of the span.
    bytes: usize,
    /// How far to go on for each cache line that is multiplied.
    pace: usize,
}

/// One tile of activations against a block's weights, over whole spans.
struct Sweep<'a> {
    product: &'a Product<'a>,
    first_row: usize,
    weights: Range<usize>,
    cols: Range<usize>,
    ahead: Ahead,
}

impl Sweep<'_> {
    #[inline(always)]
    fn run<F: Format, const ROWS: usize, const TILE: usize>(
        &self,
        format: F,
        totals: &mut [Totals],
    ) {
        let Product { x, weights, row_bytes, .. } = *self.product;
        let (x, x_stride) = (x.floats(self.first_row..self.first_row + ROWS), x.stride());
        let weights = &weights[self.weights.start * row_bytes..self.weights.end * row_bytes];
        let totals = &mut totals[..ROWS];
        assert!(self.cols.end * F::WEIGHT_BYTES <= row_bytes);
        for tile in 0..self.weights.len().div_ceil(TILE).min(BLOCK_WEIGHTS / TILE) {
            let mut start = self.cols.start;
            let scales = match F::SCALED {
                true => self.product.block_scales(self.weights.start + tile * TILE),
                false => &[],
            };
            while start < self.cols.end {
                let end = self.cols.end.min(start + F::SPAN);
                let mut w = [weights.as_ptr(); TILE];
                for i in 0..TILE {
                    // A short tile repeats its last row.
                    let row = (tile * TILE + i).min(self.weights.len() - 1);
                    w[i] = w[i].wrapping_add(row * row_bytes + start * F::WEIGHT_BYTES);
                }
                let x = x[start / F::STEP * size_of::<Floats<F>>()..].as_ptr();
                let scales = if F::SCALED { &scales[start / FP8_BLOCK..] } else { scales };
                // SAFETY: the columns are in every row, and zeros fill the operand's last step.
                let lanes = unsafe {
                    span::<F, ROWS, TILE>(format, w, scales, x, x_stride, end - start, self.ahead)
                };
                let lanes = lanes.as_flattened();
                for first in (0..ROWS * TILE).step_by(4) {
                    let mut four = [lanes[first]; 4];
                    for i in 0..4 {
                        four[i] = lanes[(first + i).min(ROWS * TILE - 1)];
                    }
                    let sums = format.simd().sums(four);
                    for i in 0..4.min(ROWS * TILE - first) {
                        totals[(first + i) / TILE][tile * TILE + (first + i) % TILE] += sums[i];
                    }
                }
                start = end;
            }
        }
    }
}

/// # Safety
/// Each of `w` has `cols` readable weights, and each row of `x` as many values, up to a whole step.
#[inline(always)]
unsafe fn span<F: Format, const ROWS: usize, const TILE: usize>(
    format: F,
    w: [*const u8; TILE],
    scales: &[f32],
    mut x: *const u8,
    x_stride: usize,
    cols: usize,
    ahead: Ahead,
) -> [[Floats<F>; TILE]; ROWS] {
    let (w_step, x_step) = (F::STEP * F::WEIGHT_BYTES, size_of::<Floats<F>>());
    let mut sums = [[format.simd().splat(0.0); TILE]; ROWS];
    let (whole, mut at, mut fetch) = (cols / F::STEP * w_step, 0, ahead.bytes);
    let mut scale = format.scale(0.0);
    while at < whole {
        if at % LINE == 0 {
            if F::SCALED && at % FP8_BLOCK == 0 {
                scale = format.scale(scales[at / FP8_BLOCK]);
            }
            for row in w {
                prefetch(row.wrapping_add(fetch));
            }
            fetch += ahead.pace;
        }
        // SAFETY: the step is within the columns.
        unsafe { step(format, w, scale, at, x, x_stride, &mut sums) };
        (at, x) = (at + w_step, x.wrapping_add(x_step));
    }
    if !cols.is_multiple_of(F::STEP) {
        if F::SCALED {
            scale = format.scale(scales[at / FP8_BLOCK]);
        }
        // SAFETY: the copies end with the columns, and zeros fill the rest of the step.
        unsafe {
            let last = &pad(w, whole..cols * F::WEIGHT_BYTES);
            step(format, last.each_ref().map(|row| row.as_ptr()), scale, 0, x, x_stride, &mut sums);
        }
    }
    sums
}

/// # Safety
/// The bytes are readable in every row.
#[cold]
unsafe fn pad<const TILE: usize>(
    rows: [*const u8; TILE],
    bytes: Range<usize>,
) -> [[u8; LINE]; TILE] {
    rows.map(|row| {
        let mut padded = [0; LINE];
        // SAFETY: the caller vouches for the bytes.
        let last = unsafe { std::slice::from_raw_parts(row.add(bytes.start), bytes.len()) };
        padded[..last.len()].copy_from_slice(last);
        padded
    })
}

/// # Safety
/// A step of weights is readable `at` bytes into each of `w`, and a vector in each row of `x`.
#[inline(always)]
unsafe fn step<F: Format, const ROWS: usize, const TILE: usize>(
    format: F,
    w: [*const u8; TILE],
    scale: F::Scale,
    at: usize,
    x: *const u8,
    x_stride: usize,
    sums: &mut [[Floats<F>; TILE]; ROWS],
) {
    let mut weights = [format.simd().splat(0.0); TILE];
    for i in 0..TILE {
        // SAFETY: the caller vouches for the bytes.
        weights[i] = unsafe { format.read(w[i].add(at), scale) };
    }
    for row in 0..ROWS {
        // SAFETY: the caller vouches for the bytes.
        let x = unsafe { format.simd().read(x.add(row * x_stride)) };
        for i in 0..TILE {
            sums[row][i] = format.mul_add(weights[i], x, sums[row][i]);
        }
    }
}
