//! Readies MLX's weights for the kernels, which know only codes of 4 and 8 bits.

use super::Product;
use super::scheme::{Factors, PANEL};
use crate::cpu::simd::{LINE, MAX_LANES, Simd, prefetch};
use queuellm_formats::{Float, WeightType};

/// Groups whose factors are transposed together. They last for one, two or four panels.
const GROUPS: usize = 8;
/// The most bytes that a row has of so many scales.
const FACTOR_BYTES: usize = GROUPS * size_of::<f32>();

/// The factors of some of MLX's groups, with a row in each lane. Lanes past the band's end, and
/// groups past the row's, hold anything.
#[derive(Clone, Copy)]
pub struct Table<S: Simd>([Factors<S>; GROUPS]);

/// A panel's share of a [`Table`].
#[derive(Clone, Copy)]
pub struct PanelFactors<'a, S: Simd> {
    table: &'a [Factors<S>; GROUPS],
    /// The table's groups of 32 columns that come before the panel.
    before: usize,
    /// From such a group to one of MLX's.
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
    /// Other types than MLX's have no use for the result.
    #[inline(always)]
    pub(super) fn panel(
        &mut self,
        s: S,
        product: &Product,
        first: usize,
        index: usize,
    ) -> PanelFactors<'_, S> {
        let WeightType::Affine { bits, group, factors: float } = product.ty else {
            return PanelFactors { table: &self.0, before: 0, shift: 0 };
        };
        let shift = group / 64;
        let before = (index & ((1 << shift) - 1)) * (PANEL / 32);
        if before == 0 {
            let stride = (product.x.cols >> group.trailing_zeros()) * float.bytes();
            let along = (index >> shift) * GROUPS * float.bytes();
            // The rows of two vectors further on are fetched a share at a time.
            let later = (first + 2 * S::LANES) * stride + along * S::LANES;
            let place = Place { start: first * stride + along, stride, later };
            s.enter(
                #[inline(always)]
                || self.fill(s, product.factors, place, float, bits),
            );
        }
        PanelFactors { table: &self.0, before, shift }
    }

    #[inline(always)]
    fn fill(&mut self, s: S, [scales, biases]: [&[u8]; 2], place: Place, float: Float, bits: u8) {
        for (entry, scale) in self.0.iter_mut().zip(place.read(s, scales, float)) {
            entry.scale = scale;
        }
        for (entry, bias) in self.0.iter_mut().zip(place.read(s, biases, float)) {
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

/// Where a table's scales lie among all scales, and so its biases among all biases.
#[derive(Clone, Copy)]
struct Place {
    start: usize,
    stride: usize,
    later: usize,
}

impl Place {
    #[inline(always)]
    fn read<S: Simd>(self, s: S, all: &[u8], float: Float) -> [S::Floats; GROUPS] {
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

/// Whether the kernels need this type's codes widened.
pub fn is_odd(ty: WeightType) -> bool {
    matches!(ty, WeightType::Affine { bits, .. } if bits != 4 && bits != 8)
}

/// Gives each code of an odd width a byte, and puts it at the top.
pub fn widen(ty: WeightType, codes: &[u8], out: &mut [u8]) {
    match ty {
        WeightType::Affine { bits: 2, .. } => widen_by::<2>(codes, out),
        WeightType::Affine { bits: 3, .. } => widen_by::<3>(codes, out),
        WeightType::Affine { bits: 5, .. } => widen_by::<5>(codes, out),
        WeightType::Affine { bits: 6, .. } => widen_by::<6>(codes, out),
        _ => unreachable!("{ty:?} has no odd width"),
    }
}

fn widen_by<const BITS: usize>(codes: &[u8], out: &mut [u8]) {
    for (eight, out) in codes.as_chunks::<BITS>().0.iter().zip(out.as_chunks_mut().0) {
        let mut bytes = [0; 8];
        bytes[..BITS].copy_from_slice(eight);
        let mut word = u64::from_le_bytes(bytes);
        // Halves move apart, then quarters, then eighths.
        for (count, places) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)] {
            let low = ((1 << (count * BITS)) - 1) * places;
            word = word & low | (word >> (count * BITS) & low) << (8 * count);
        }
        *out = (word << (8 - BITS)).to_le_bytes();
    }
}
