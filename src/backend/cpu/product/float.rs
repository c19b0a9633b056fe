//! Products with F32, F16, BF16 and FP8 weights.
//!
//! Lanes run along a row. An output is the sum, in order, of its spans of columns; a span
//! is one running sum for each lane, and then the lanes' sum. Tiles of every size do just that.

use std::ops::Range;

use super::format::{Floats, Format};
use super::{BLOCKS_EACH, Product, Split};
use crate::blocks::factor;
use crate::cpu::pool::Pool;
use crate::cpu::simd::{LINE, Simd, prefetch, with_count};
use queuellm_formats::{ScaleGrid, WeightType};

/// The side of the squares that usually share a scale of FP8.
pub const FP8_BLOCK: usize = 128;
/// The fewest columns that may share one.
const FP8_GROUP: usize = 32;
/// Rows of activations in a tile.
const TILE_ROWS: usize = 6;
/// Rows of weights in a block, whose span stays in the second-level cache.
const BLOCK_WEIGHTS: usize = 32;
const BLOCK_ROWS: usize = 192;
/// Tiles of weights never cross a multiple of this many rows.
pub const TILE_WEIGHTS: usize = 4;
/// For more tiles of activations than this, FP8 is decoded once and stored.
const FEW_TILES: usize = 2;
/// A span of decoded weights, and a line more so that rows fall in different cache sets.
const DECODED_STRIDE: usize = 4096 + LINE;

type Decoded = [[u8; DECODED_STRIDE]; BLOCK_WEIGHTS];
/// A block's outputs for one row of activations, as its spans add up.
type Totals = [f32; BLOCK_WEIGHTS];

/// Whether FP8 can be decoded in registers, where a tile's rows have one scale for several steps.
pub fn tiles_share_scales(ty: WeightType) -> bool {
    ty.scale_grid().is_some_and(|grid| grid.rows() == FP8_BLOCK && grid.cols() == FP8_BLOCK)
}

pub(super) fn run<F: Format>(format: F, pool: &Pool, product: &Product) {
    let (cols, row_bytes) = (product.x.cols, product.row_bytes);
    let share = product.weight_rows.div_ceil(BLOCKS_EACH * pool.threads());
    let most_weights = share.next_multiple_of(TILE_WEIGHTS).clamp(TILE_WEIGHTS, BLOCK_WEIGHTS);
    product.each_block(pool, BLOCK_ROWS, most_weights, |rows, weights, scratch| {
        let (decoded, totals) = scratch.split::<Decoded, Totals>(rows.len());
        totals.fill(Totals::default());
        let stored = Weights {
            bytes: &product.weights[weights.start * row_bytes..weights.end * row_bytes],
            stride: row_bytes,
            rows: weights.clone(),
            first_col: 0,
        };
        let tile_product = |weights, tile: &Range<usize>, cols, ahead| TileProduct {
            product,
            first_row: rows.start + tile.start,
            weights,
            cols,
            ahead,
        };
        let tiles = Split::new(0..rows.len(), TILE_ROWS);
        let is_stored = F::SCALED && (tiles.parts > FEW_TILES || !tiles_share_scales(product.ty));
        let is_one_tile = tiles.parts == 1 && !is_stored;
        if is_one_tile {
            // No weight is used twice, so they are best read in the order that memory has them.
            let ahead = Prefetch { bytes: 4 * row_bytes, advance: LINE };
            tile_product(&stored, &tiles.part(0), 0..cols, ahead).add_to(format, totals);
        }
        for start in (0..cols).step_by(F::SPAN).filter(|_| !is_one_tile) {
            let end = cols.min(start + F::SPAN);
            let (behind, span) = (start * F::WEIGHT_BYTES, (end - start) * F::WEIGHT_BYTES);
            let next = if end < cols { span } else { weights.len() * row_bytes - behind };
            let each_tile = (0..tiles.parts).map(|tile| (tile, tiles.part(tile)));
            if const { F::SCALED } && is_stored {
                let grid = product.ty.scale_grid().expect("FP8 has scales");
                let decode = match grid.cols() {
                    FP8_BLOCK.. => decode::<F, FP8_BLOCK>,
                    _ => decode::<F, FP8_GROUP>,
                };
                let plain = decode(format, product, grid, &stored, start..end, next, decoded);
                for (_, tile) in each_tile {
                    let ahead = Prefetch { bytes: 0, advance: 0 };
                    let tile_product = TileProduct {
                        product,
                        first_row: rows.start + tile.start,
                        weights: &plain,
                        cols: start..end,
                        ahead,
                    };
                    tile_product.add_to(format.plain(), &mut totals[tile]);
                }
                continue;
            }
            // The tiles share the fetching of the next span, or of the next block's first.
            let advance = LINE.div_ceil(tiles.parts);
            for (index, tile) in each_tile {
                let ahead = Prefetch { bytes: next + span * index / tiles.parts, advance };
                tile_product(&stored, &tile, start..end, ahead).add_to(format, &mut totals[tile]);
            }
        }
        for (row, totals) in rows.zip(totals) {
            // SAFETY: this is the block's own part.
            let out = unsafe { product.out(row, weights.clone()) };
            out.copy_from_slice(&totals[..weights.len()]);
        }
    });
}

/// A block's weights, from some column on.
struct Weights<'a> {
    bytes: &'a [u8],
    stride: usize,
    /// Which of the product's rows of weights these are.
    rows: Range<usize>,
    first_col: usize,
}

/// Stores a span of scaled weights as [`Format::Plain`], and prefetches `ahead` bytes further on.
/// Every `RUN` columns share a scale.
fn decode<'a, F: Format, const RUN: usize>(
    format: F,
    product: &Product,
    grid: ScaleGrid,
    stored: &Weights,
    cols: Range<usize>,
    ahead: usize,
    decoded: &'a mut Decoded,
) -> Weights<'a> {
    let codes = stored.bytes.chunks(stored.stride).map(|row| &row[cols.clone()]);
    let rows = stored.rows.clone().zip(codes).zip(decoded.iter_mut());
    format.enter(
        #[inline(always)]
        || {
            for ((row, codes), out) in rows {
                let scale_row = (product.skipped + row) >> grid.row_shift;
                let scales = &product.factors[0][scale_row * product.factor_row_bytes..];
                let outs = out.chunks_exact_mut(RUN * F::Plain::WEIGHT_BYTES);
                for (run, (codes, out)) in codes.chunks(RUN).zip(outs).enumerate() {
                    for line in 0..RUN.div_ceil(LINE) {
                        prefetch(codes.as_ptr().wrapping_add(ahead + line * LINE));
                    }
                    let mut padded;
                    let mut whole = codes;
                    if codes.len() < RUN {
                        padded = [0; RUN];
                        padded[..codes.len()].copy_from_slice(codes);
                        whole = &padded;
                    }
                    let scale =
                        factor(grid.float, scales, (cols.start + run * RUN) >> grid.col_shift);
                    let (scale, out) = (format.scale(scale), out.as_mut_ptr().cast::<Floats<F>>());
                    for step in 0..RUN / F::STEP {
                        // SAFETY: both hold a whole run, and a step of it decodes to a vector.
                        unsafe {
                            let weights = format.read(whole.as_ptr().add(step * F::STEP), scale);
                            out.add(step).write_unaligned(weights);
                        }
                    }
                }
            }
        },
    );
    let (rows, first_col) = (stored.rows.clone(), cols.start);
    Weights { bytes: decoded.as_flattened(), stride: DECODED_STRIDE, rows, first_col }
}

/// What to prefetch in each row of a tile of weights.
#[derive(Clone, Copy)]
struct Prefetch {
    /// Where to begin, counted from the start of the span.
    bytes: usize,
    /// How far to go on for each cache line that is multiplied.
    advance: usize,
}

/// One tile of activations against a block's weights, over whole spans.
struct TileProduct<'a> {
    product: &'a Product<'a>,
    first_row: usize,
    weights: &'a Weights<'a>,
    cols: Range<usize>,
    ahead: Prefetch,
}

impl TileProduct<'_> {
    fn add_to<F: Format>(&self, format: F, totals: &mut [Totals]) {
        with_count!(
            ROWS = totals.len(),
            TILE_ROWS,
            format.enter(
                #[inline(always)]
                // As many rows of weights as there are registers for.
                || if const { F::Simd::MANY_REGISTERS || ROWS <= 2 } {
                    self.run::<F, ROWS, 4>(format, totals)
                } else {
                    self.run::<F, ROWS, 2>(format, totals)
                }
            )
        );
    }

    #[inline(always)]
    fn run<F: Format, const ROWS: usize, const TILE: usize>(
        &self,
        format: F,
        totals: &mut [Totals],
    ) {
        let (x, &Weights { bytes: weights, stride, ref rows, first_col }) =
            (self.product.x, self.weights);
        let (x, x_stride) = (x.floats(self.first_row..self.first_row + ROWS), x.stride());
        let totals = &mut totals[..ROWS];
        assert!(first_col <= self.cols.start && rows.len() * stride <= weights.len());
        assert!((self.cols.end - first_col) * F::WEIGHT_BYTES <= stride);
        for tile in 0..rows.len().div_ceil(TILE).min(BLOCK_WEIGHTS / TILE) {
            let mut start = self.cols.start;
            let scales = match F::SCALED {
                true => self.product.block_scales(rows.start + tile * TILE),
                false => &[],
            };
            while start < self.cols.end {
                let end = self.cols.end.min(start + F::SPAN);
                let mut w = [weights.as_ptr(); TILE];
                for i in 0..TILE {
                    // A short tile repeats its last row.
                    let row = (tile * TILE + i).min(rows.len() - 1);
                    w[i] = w[i].wrapping_add(row * stride + (start - first_col) * F::WEIGHT_BYTES);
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
    ahead: Prefetch,
) -> [[Floats<F>; TILE]; ROWS] {
    let (w_step, x_step) = (F::STEP * F::WEIGHT_BYTES, size_of::<Floats<F>>());
    let mut sums = [[format.simd().splat(0.0); TILE]; ROWS];
    let (whole, mut at, mut fetch) = (cols / F::STEP * w_step, 0, ahead.bytes);
    let mut scale = format.scale(0.0);
    // Whole blocks go without a test at each step, since FP8's steps are short.
    while F::SCALED && at + FP8_BLOCK <= whole {
        scale = format.scale(scales[at / FP8_BLOCK]);
        for row in w {
            prefetch(row.wrapping_add(fetch));
            prefetch(row.wrapping_add(fetch + ahead.advance));
        }
        fetch += 2 * ahead.advance;
        for _ in 0..FP8_BLOCK / F::STEP {
            // SAFETY: the step is within the columns.
            unsafe { step(format, w, scale, at, x, x_stride, &mut sums) };
            (at, x) = (at + w_step, x.wrapping_add(x_step));
        }
    }
    if F::SCALED && at < cols {
        scale = format.scale(scales[at / FP8_BLOCK]);
    }
    while at < whole {
        if at % LINE == 0 {
            for row in w {
                prefetch(row.wrapping_add(fetch));
            }
            fetch += ahead.advance;
        }
        // SAFETY: the step is within the columns.
        unsafe { step(format, w, scale, at, x, x_stride, &mut sums) };
        (at, x) = (at + w_step, x.wrapping_add(x_step));
    }
    if !cols.is_multiple_of(F::STEP) {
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
