//! Activations times the transpose of a band of weights, read where and as the file has them.

mod affine;
mod codebook;
mod decoder;
mod factors;
mod float;
mod format;
mod operand;
mod panel;
mod quantized;
mod scheme;
mod unpack;

use std::ops::Range;

pub use operand::Operand;

use super::isa::{Detected, with_simd};
use super::pool::Pool;
use super::storage::{Rows, Storage};
use crate::Band;
use crate::blocks;
use format::{Bf16, F16, F32, Fp8};
use operand::Form;
use queuellm_base::memory::Region;
use queuellm_formats::WeightType;

/// Blocks for each thread that let all of them finish at about the same time.
const BLOCKS_EACH: usize = 4;
/// Fewer rows of activations would not repay a block's own pass over its weights.
const FEWEST_ROWS: usize = 24;

/// A product whose shapes agree. It is the only user of `out`.
struct Product<'a> {
    x: &'a Operand,
    ty: WeightType,
    weights: &'a [u8],
    row_bytes: usize,
    weight_rows: usize,
    /// The scales and biases that lie apart, each with whatever follows it in the buffer.
    factors: [&'a [u8]; 2],
    factor_row_bytes: usize,
    /// FP8's scales, if [whole tiles share them](float::tiles_share_scales).
    block_scales: Vec<f32>,
    /// How many rows before the first share the first row of scales.
    skipped: usize,
    multiplier: f32,
    out: &'a Rows,
    /// The column of `out` that the first row of weights gives.
    first_col: usize,
}

pub fn multiply(
    isa: Detected,
    pool: &Pool,
    x: &Operand,
    band: Band<'_, Region>,
    out_cols: usize,
    out: &mut Rows,
) {
    assert!(x.form == Form::of(isa, band.ty), "the operand is not prepared for {:?}", band.ty);
    assert!(x.cols == band.cols && band.rows.end <= out_cols);
    out.reshape(x.rows, out_cols);
    // The rows of a tile share their scales, so those before the first whole tile go on their own.
    let odd =
        (band.skipped.next_multiple_of(float::TILE_WEIGHTS) - band.skipped).min(band.rows.len());
    for rows in [0..odd, odd..band.rows.len()] {
        if x.rows > 0 && !rows.is_empty() {
            Product::new(x, &band, rows, out).run(isa, pool);
        }
    }
}

impl<'a> Product<'a> {
    /// `rows` count from the band's first.
    fn new(x: &'a Operand, band: &Band<'a, Region>, rows: Range<usize>, out: &'a Rows) -> Self {
        let Band { buffer, ty, cols, .. } = *band;
        let [codes, scales, biases] = band.parts(rows.clone());
        let block_scales = match ty {
            WeightType::FP8(grid) if float::tiles_share_scales(ty) => {
                blocks::factors(grid.float, &buffer[scales.clone()]).collect()
            }
            _ => Vec::new(),
        };
        Self {
            x,
            ty,
            weights: &buffer[codes],
            row_bytes: ty.row_bytes(cols),
            weight_rows: rows.len(),
            factors: [&buffer[scales.start..], &buffer[biases.start..]],
            factor_row_bytes: ty.factor_row_bytes(cols),
            block_scales,
            multiplier: band.multiplier,
            skipped: ty.factor_row(band.skipped + rows.start).1,
            out,
            first_col: band.rows.start + rows.start,
        }
    }

    fn run(&self, isa: Detected, pool: &Pool) {
        match (self.ty, isa) {
            #[cfg(target_arch = "x86_64")]
            (WeightType::BF16, Detected::Avx512(_, Some(pairs))) => float::run(pairs, pool, self),
            #[cfg(target_arch = "x86_64")]
            (WeightType::FP8(_), Detected::Avx512(_, Some(pairs))) => {
                float::run(format::Fp8Pairs(pairs), pool, self);
            }
            (WeightType::FP8(_), _) => with_simd!(s = isa, float::run(Fp8(s), pool, self)),
            (WeightType::BF16, _) => with_simd!(s = isa, float::run(Bf16(s), pool, self)),
            (WeightType::F16, _) => with_simd!(s = isa, float::run(F16(s), pool, self)),
            (WeightType::F32, _) => with_simd!(s = isa, float::run(F32(s), pool, self)),
            #[cfg(target_arch = "aarch64")]
            (_, Detected::Neon(_, Some(sdot))) => quantized::run(sdot, pool, self),
            _ => with_simd!(s = isa, quantized::run(s, pool, self)),
        }
    }

    /// The scales along a row of FP8 weights, if whole tiles share them.
    #[inline(always)]
    fn block_scales(&self, row: usize) -> &[f32] {
        let across = self.x.cols.div_ceil(float::FP8_BLOCK);
        &self.block_scales[(self.skipped + row) / float::FP8_BLOCK * across..][..across]
    }

    /// Calls `work` on disjoint blocks that cover the output, each of at most `most_rows` rows of
    /// activations and `most_weights` rows of weights. A thread's blocks follow the band.
    fn each_block(
        &self,
        pool: &Pool,
        most_rows: usize,
        most_weights: usize,
        work: impl Fn(Range<usize>, Range<usize>, &mut Storage) + Sync,
    ) {
        let across = self.weight_rows.div_ceil(most_weights);
        // A band of a wide matrix has few rows, so the activations are cut finer instead.
        let down = (BLOCKS_EACH * pool.threads()).div_ceil(across);
        let share = self.x.rows.div_ceil(down).max(FEWEST_ROWS);
        let rows = Split::new(0..self.x.rows, share.min(most_rows));
        let cycles = self.weight_rows * self.x.cols * (self.x.rows + 4) / 32;
        pool.run(rows.parts * across, cycles, &|unit, scratch| {
            let first = unit % across * most_weights;
            work(
                rows.part(unit / across),
                first..self.weight_rows.min(first + most_weights),
                scratch,
            );
        });
    }

    /// Where the products of a row of activations with some rows of weights go.
    ///
    /// # Safety
    /// They are in the caller's block, and it holds no other slice of them.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "threads fill disjoint parts")]
    unsafe fn out(&self, row: usize, weights: Range<usize>) -> &mut [f32] {
        // SAFETY: blocks are disjoint, and nothing but the product uses `out`.
        unsafe { self.out.part(row, self.first_col + weights.start..self.first_col + weights.end) }
    }
}

/// A range in the fewest parts that are short enough, all nearly as long: 7 rows as 4 and 3 keep
/// the multipliers busier than 6 and 1.
struct Split {
    start: usize,
    parts: usize,
    short: usize,
    /// How many parts are one longer than `short`.
    longer: usize,
}

impl Split {
    #[inline]
    fn new(whole: Range<usize>, most: usize) -> Self {
        let parts = whole.len().div_ceil(most);
        Self { start: whole.start, parts, short: whole.len() / parts, longer: whole.len() % parts }
    }

    #[inline(always)]
    fn part(&self, index: usize) -> Range<usize> {
        let start = self.start + index * self.short + index.min(self.longer);
        start..start + self.short + usize::from(index < self.longer)
    }
}
