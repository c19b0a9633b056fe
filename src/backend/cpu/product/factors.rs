//! Transposes the scales and biases that lie apart from their codes, so that each lane has a row.

use super::Product;
use super::scheme::{Factors, PANEL};
use crate::cpu::simd::{LINE, MAX_LANES, Simd, prefetch};
use crate::cpu::storage::as_bytes;
use queuellm_formats::{Float, ScaleGrid, UE4M3, WeightType};

/// Groups whose factors are transposed together.
pub const GROUPS: usize = 8;
/// The most bytes that a row has of so many scales.
const FACTOR_BYTES: usize = GROUPS * size_of::<f32>();

/// The factors of some groups of 32 columns or more, with a row in each lane. Lanes past the band's end, and
/// groups past the row's, hold anything.
#[derive(Clone, Copy)]
pub struct Table<S: Simd>([Factors<S>; GROUPS]);

/// A panel's share of a [`Table`].
#[derive(Clone, Copy)]
pub struct PanelFactors<'a, S: Simd> {
    table: &'a [Factors<S>; GROUPS],
    /// The table's groups of 32 columns that come before the panel.
    before: usize,
    /// From such a group to one that has a scale of its own.
    shift: u8,
}

impl<S: Simd> PanelFactors<'_, S> {
    /// For one of the panel's groups of 32 columns.
    #[inline(always)]
    pub fn of(self, group: usize) -> Factors<S> {
        self.table[((self.before + group) >> self.shift) % GROUPS]
    }
}

impl<S: Simd> Table<S> {
    pub fn new(s: S) -> Self {
        Self([Factors { scale: s.splat(0.0), offset: s.splat(0.0) }; GROUPS])
    }

    /// For panel `index` of the rows from `first` on. Their panels must be asked for in order.
    /// Types whose scales do not lie apart have no use for the result.
    #[inline(always)]
    pub(super) fn panel(
        &mut self,
        s: S,
        product: &Product,
        first: usize,
        index: usize,
    ) -> PanelFactors<'_, S> {
        let Some(ScaleGrid { float, col_shift, .. }) = product.ty.scale_grid() else {
            return PanelFactors { table: &self.0, before: 0, shift: 0 };
        };
        let shift = col_shift - 5;
        let before = (index & ((1 << shift) - 1)) * (PANEL / 32);
        if before == 0 {
            let run = FactorRun::new::<S>(product, float, first, (index >> shift) * GROUPS);
            s.enter(
                #[inline(always)]
                || self.fill(s, product, run),
            );
        }
        PanelFactors { table: &self.0, before, shift }
    }

    #[inline(always)]
    fn fill(&mut self, s: S, product: &Product, run: FactorRun) {
        let [scales, biases] = product.factors;
        for (entry, scale) in self.0.iter_mut().zip(run.read(s, scales)) {
            entry.scale = scale;
        }
        let WeightType::Affine { bits, .. } = product.ty else {
            // Only INT4 has a use for these.
            for Factors { scale, offset } in &mut self.0 {
                *offset = s.mul(*scale, s.splat(-8.0));
            }
            return;
        };
        for (entry, bias) in self.0.iter_mut().zip(run.read(s, biases)) {
            entry.offset = bias;
        }
        if bits != 4 {
            // Such a code lies at the top of a byte, which counts from its middle.
            let step = s.splat((1u16 << bits) as f32 / 256.0);
            for Factors { scale, offset } in &mut self.0 {
                *scale = s.mul(*scale, step);
                *offset = s.mul_add(*scale, s.splat(128.0), *offset);
            }
        }
    }
}

/// The E8M0 in one byte of every word. The least, 2^-127, is taken as zero.
#[inline(always)]
pub fn e8m0<S: Simd>(s: S, words: S::Words, byte: usize) -> S::Floats {
    let moved = if byte < 3 { s.shift_left(words, 23 - 8 * byte) } else { s.shift_right(words, 1) };
    s.with_bits(s.and(moved, s.splat_word(0xff << 23)))
}

/// Where [`GROUPS`] scales of each lane's row lie among all scales, and so its biases among all biases.
#[derive(Clone, Copy)]
pub struct FactorRun {
    float: Float,
    start: usize,
    stride: usize,
    /// What to prefetch.
    later: usize,
}

impl FactorRun {
    /// For the rows from `first` on, and their scales from `group` on.
    #[inline(always)]
    pub(super) fn new<S: Simd>(
        product: &Product,
        float: Float,
        first: usize,
        group: usize,
    ) -> Self {
        let (stride, along) = (product.factor_row_bytes, group * float.bytes());
        // The rows of two vectors further on are fetched a share at a time.
        let later = (first + 2 * S::LANES) * stride + along * S::LANES;
        Self { float, start: first * stride + along, stride, later }
    }

    #[inline(always)]
    pub fn read<S: Simd>(self, s: S, all: &[u8]) -> [S::Floats; GROUPS] {
        let float = self.float;
        for line in 0..S::LANES * FACTOR_BYTES / LINE {
            prefetch(all.as_ptr().wrapping_add(self.later + line * LINE));
        }
        let (padded, mut rows, mut stride);
        (rows, stride) = (&all[self.start..], self.stride);
        if rows.len() < (S::LANES - 1) * stride + FACTOR_BYTES {
            padded = pad(rows, stride);
            (rows, stride) = (padded.as_flattened(), FACTOR_BYTES);
        }
        let mut values = [s.splat(0.0); GROUPS];
        if float == Float::F32 {
            // SAFETY: every lane has `FACTOR_BYTES`.
            let words = unsafe { s.transpose_32(rows.as_ptr(), stride) };
            for i in 0..GROUPS {
                values[i] = s.with_bits(words[i]);
            }
            return values;
        }
        // SAFETY: every lane has `FACTOR_BYTES`.
        let words = unsafe { s.transpose_16(rows.as_ptr(), stride) };
        if float.bytes() == 1 {
            let table = as_bytes(&UE4M3).as_chunks().0;
            for i in 0..GROUPS {
                values[i] = match float {
                    Float::E8M0 => e8m0(s, words[i / 4], i % 4),
                    _ => s.with_bits(s.gather(table, s.shift_right(words[i / 4], i % 4 * 8))),
                };
            }
            return values;
        }
        for i in 0..GROUPS / 2 {
            [values[2 * i], values[2 * i + 1]] = if float == Float::F16 {
                s.split_f16(words[i])
            } else {
                let high = s.and(words[i], s.splat_word(0xffff_0000));
                [s.with_bits(s.shift_left(words[i], 16)), s.with_bits(high)]
            };
        }
        values
    }
}

#[cold]
fn pad(rows: &[u8], stride: usize) -> [[u8; FACTOR_BYTES]; MAX_LANES] {
    let mut padded = [[0; FACTOR_BYTES]; MAX_LANES];
    for (padded, row) in padded.iter_mut().zip(rows.chunks(stride)) {
        let len = row.len().min(FACTOR_BYTES);
        padded[..len].copy_from_slice(&row[..len]);
    }
    padded
}
