//! Products with F32, F16 and BF16 weights.
//!
//! Lanes run along a row. An output is the sum, in order, of its spans of [`SPAN`] columns; a span
//! is one running sum for each lane, and then the lanes' sum. Tiles of every size do just that.

use std::ops::Range;

use super::{Product, Split};
use crate::backend::cpu::pool::Pool;
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::simd::{Avx512, Bf16Pairs};
use crate::backend::cpu::simd::{LINE, Simd, prefetch, with_count};

/// Short enough that a tile's activations stay in the first-level cache while weights pass by.
const SPAN: usize = 1024;
/// Rows of weights in a tile.
const TILE: usize = 4;
/// Rows of weights in a block, whose span stays in the second-level cache.
const BLOCK_WEIGHTS: usize = 32;
const BLOCK_ROWS: usize = 192;

type Floats<F> = <<F as Format>::Simd as Simd>::Floats;

/// How a step of a dot product reads and multiplies one type of weights.
pub trait Format: Copy + Sync {
    type Simd: Simd;
    const WEIGHT_BYTES: usize;
    /// Columns in a step. Their activations fill a vector.
    const STEP: usize = Self::Simd::LANES;

    fn simd(self) -> Self::Simd;

    /// # Safety
    /// A step of weights is readable.
    unsafe fn read(self, weights: *const u8) -> Floats<Self>;

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        self.simd().enter(kernel);
    }

    #[inline(always)]
    fn mul_add(self, w: Floats<Self>, x: Floats<Self>, sum: Floats<Self>) -> Floats<Self> {
        self.simd().mul_add(w, x, sum)
    }
}

/// Defines a format whose weights become f32 as they are read.
macro_rules! widened {
    ($name:ident, $bytes:literal, $read:ident) => {
        #[derive(Clone, Copy)]
        pub struct $name<S>(pub S);

        impl<S: Simd> Format for $name<S> {
            type Simd = S;
            const WEIGHT_BYTES: usize = $bytes;

            #[inline(always)]
            fn simd(self) -> S {
                self.0
            }

            #[inline(always)]
            unsafe fn read(self, weights: *const u8) -> S::Floats {
                // SAFETY: the caller vouches for the bytes.
                unsafe { self.0.$read(weights) }
            }
        }
    };
}
widened!(F32, 4, read);
widened!(F16, 2, read_f16);
widened!(Bf16, 2, read_bf16);

#[cfg(target_arch = "x86_64")]
impl Format for Bf16Pairs {
    type Simd = Avx512;
    const WEIGHT_BYTES: usize = 2;
    const STEP: usize = 2 * Avx512::LANES;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.base()
    }

    #[inline(always)]
    unsafe fn read(self, weights: *const u8) -> Floats<Self> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.base().read(weights) }
    }

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        Bf16Pairs::enter(self, kernel);
    }

    #[inline(always)]
    fn mul_add(self, w: Floats<Self>, x: Floats<Self>, sum: Floats<Self>) -> Floats<Self> {
        self.dot(w, x, sum)
    }
}

/// Rows of activations in a tile.
const fn tile_rows<F: Format>() -> usize {
    if F::Simd::MANY_REGISTERS { 6 } else { 3 }
}

pub(super) fn run<F: Format>(format: F, pool: &Pool, product: &Product) {
    let (cols, row_bytes) = (product.x.cols, product.row_bytes);
    let span = |start: usize| start..cols.min(start + SPAN);
    product.each_block(pool, BLOCK_ROWS, BLOCK_WEIGHTS, &|rows, weights| {
        let tiles = Split::new(rows, tile_rows::<F>());
        let sweep = |tile, weights, cols, ahead| {
            let rows = tiles.part(tile);
            let sweep = Sweep { product, first_row: rows.start, weights, cols, ahead };
            with_count!(
                ROWS = rows.len(),
                tile_rows::<F>(),
                format.enter(
                    #[inline(always)]
                    || sweep.run::<F, ROWS>(format)
                )
            );
        };
        if tiles.parts == 1 {
            // No weight is used twice, so they are best read in the order that memory has them.
            let ahead = Ahead { rows: 0..TILE, bytes: TILE * row_bytes };
            return sweep(0, weights, 0..cols, ahead);
        }
        for start in (0..cols).step_by(SPAN) {
            // The first few tiles share the fetching of the next span, or of the next block's first.
            let bytes = if start + SPAN < cols {
                SPAN * F::WEIGHT_BYTES
            } else {
                BLOCK_WEIGHTS * row_bytes - start * F::WEIGHT_BYTES
            };
            let share = TILE.div_ceil(tiles.parts);
            for tile in 0..tiles.parts {
                let ahead = Ahead { rows: tile * share..TILE.min((tile + 1) * share), bytes };
                sweep(tile, weights.clone(), span(start), ahead);
            }
        }
    });
}

/// Prefetches `bytes` beyond what is being read, for some of the rows of a tile of weights.
struct Ahead {
    rows: Range<usize>,
    bytes: usize,
}

/// One tile of activations against some rows of weights, over whole spans, all in one block.
struct Sweep<'a> {
    product: &'a Product<'a>,
    first_row: usize,
    weights: Range<usize>,
    cols: Range<usize>,
    ahead: Ahead,
}

impl Sweep<'_> {
    #[inline(always)]
    fn run<F: Format, const ROWS: usize>(&self, format: F) {
        let product = self.product;
        for first in self.weights.clone().step_by(TILE) {
            let weights = first..self.weights.end.min(first + TILE);
            for start in self.cols.clone().step_by(SPAN) {
                let cols = start..self.cols.end.min(start + SPAN);
                let lanes = self.span::<F, ROWS>(format, &weights, cols);
                for row in 0..ROWS {
                    let sums = format.simd().sums(lanes[row]);
                    // SAFETY: a sweep stays within its block.
                    let out = unsafe { product.out(self.first_row + row, weights.clone()) };
                    match <&mut [f32; TILE]>::try_from(&mut *out) {
                        Ok(whole) => accumulate(whole, sums, start == 0),
                        Err(_) => accumulate(out, sums, start == 0),
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn span<F: Format, const ROWS: usize>(
        &self,
        format: F,
        weights: &Range<usize>,
        cols: Range<usize>,
    ) -> [[Floats<F>; TILE]; ROWS] {
        let Product { x: operand, row_bytes, .. } = *self.product;
        let (w_step, x_step) = (F::STEP * F::WEIGHT_BYTES, size_of::<Floats<F>>());
        let mut w = [&[][..]; TILE];
        for i in 0..TILE {
            // A short tile repeats its last row.
            let row = &self.product.weights[(weights.start + i).min(weights.end - 1) * row_bytes..];
            w[i] = &row[cols.start * F::WEIGHT_BYTES..cols.end * F::WEIGHT_BYTES];
        }
        let x_stride = operand.stride();
        let x = operand.floats(self.first_row..self.first_row + ROWS);
        let mut x = x[cols.start / F::STEP * x_step..].as_ptr();
        let ahead =
            w[0].as_ptr().wrapping_add(self.ahead.rows.start * row_bytes + self.ahead.bytes);
        let ahead_rows = self.ahead.rows.len();

        let mut sums = [[format.simd().splat(0.0); TILE]; ROWS];
        let whole = w[0].len() / LINE * LINE;
        let starts = [w[0].as_ptr(), w[1].as_ptr(), w[2].as_ptr(), w[3].as_ptr()];
        let mut at = 0;
        while at < whole {
            for i in 0..TILE {
                if i < ahead_rows {
                    prefetch(ahead.wrapping_add(i * row_bytes + at));
                }
            }
            for _ in 0..LINE / w_step {
                // SAFETY: the step is within the span, in the weights and in the operand.
                unsafe { step(format, starts, at, x, x_stride, &mut sums) };
                (at, x) = (at + w_step, x.wrapping_add(x_step));
            }
        }
        if whole < w[0].len() {
            let mut rest = [[0; LINE]; TILE];
            for i in 0..TILE {
                rest[i][..w[i].len() - whole].copy_from_slice(&w[i][whole..]);
            }
            let starts = [rest[0].as_ptr(), rest[1].as_ptr(), rest[2].as_ptr(), rest[3].as_ptr()];
            for at in (0..w[0].len() - whole).step_by(w_step) {
                // SAFETY: zeros fill the last step: here for the weights, and in the operand.
                unsafe { step(format, starts, at, x, x_stride, &mut sums) };
                x = x.wrapping_add(x_step);
            }
        }
        sums
    }
}

/// # Safety
/// A step of weights is readable `at` bytes into each of `w`, and a vector in each row of `x`.
#[inline(always)]
unsafe fn step<F: Format, const ROWS: usize>(
    format: F,
    w: [*const u8; TILE],
    at: usize,
    x: *const u8,
    x_stride: usize,
    sums: &mut [[Floats<F>; TILE]; ROWS],
) {
    let mut xs = [format.simd().splat(0.0); ROWS];
    for row in 0..ROWS {
        // SAFETY: the caller vouches for the bytes.
        xs[row] = unsafe { format.simd().read(x.add(row * x_stride)) };
    }
    for i in 0..TILE {
        // SAFETY: the caller vouches for the bytes.
        let weights = unsafe { format.read(w[i].add(at)) };
        for row in 0..ROWS {
            sums[row][i] = format.mul_add(weights, xs[row], sums[row][i]);
        }
    }
}

#[inline(always)]
fn accumulate(out: &mut [f32], sums: [f32; TILE], first: bool) {
    for (out, sum) in out.iter_mut().zip(sums) {
        *out = if first { sum } else { *out + sum };
    }
}
