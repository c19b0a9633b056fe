//! Readies a panel of MLX's weights for the kernels, which know only codes of 4 and 8 bits.

use std::mem::MaybeUninit;

use super::Product;
use super::scheme::{Factors, PANEL};
use crate::backend::cpu::simd::{LINE, MAX_LANES, Simd, prefetch};
use crate::checkpoint::{Float, WeightType};

/// Groups of codes in a panel. One of MLX's groups is one, two or four of them.
const GROUPS: usize = PANEL / 32;
/// The most bytes that a row has of a panel's scales.
const FACTOR_BYTES: usize = GROUPS * size_of::<f32>();

pub type Room<S> = [MaybeUninit<Factors<S>>; GROUPS];

/// The factors of each group in panel `index` of the rows from `first` on, if the type is MLX's.
#[inline(always)]
pub(super) fn factors<'a, S: Simd>(
    s: S,
    product: &Product,
    first: usize,
    index: usize,
    room: &'a mut Room<S>,
) -> &'a [Factors<S>] {
    let WeightType::Affine { bits, group, factors: float } = product.ty else { return &[] };
    s.enter(
        #[inline(always)]
        || {
            let [scales, biases] = product.factors;
            let panel = Panel::new(product, first, index, group, float);
            let (scales, biases) = (panel.read(s, scales), panel.read(s, biases));
            // Codes of any other width than four are widened to a byte, and count from its middle.
            let (step, zero) =
                if bits == 4 { (1.0, 0.0) } else { (STEPS[usize::from(bits)], 128.0) };
            for (at, place) in room.iter_mut().enumerate() {
                let stored = at >> (group / 64);
                let scale = s.mul(scales[stored], s.splat(step));
                place.write(Factors {
                    scale,
                    offset: s.mul_add(scale, s.splat(zero), biases[stored]),
                });
            }
        },
    );
    let groups = GROUPS.min(product.x.cols / 32 - index * GROUPS);
    // SAFETY: every place has just been written.
    unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), groups) }
}

/// What a step of a byte is worth, in steps of a code of so many bits that lies at its top.
const STEPS: [f32; 9] = [0.0, 0.0, 1.0 / 64.0, 1.0 / 32.0, 1.0 / 16.0, 0.125, 0.25, 0.5, 1.0];

/// Where a panel's scales lie among all scales, and so its biases among all biases.
struct Panel {
    float: Float,
    stride: usize,
    start: usize,
    bytes: usize,
    /// The share of later rows' factors that this panel prefetches.
    later: usize,
}

impl Panel {
    #[inline(always)]
    fn new(product: &Product, first: usize, index: usize, group: u8, float: Float) -> Self {
        let of_cols = |cols: usize| (cols >> group.trailing_zeros()) * float.bytes();
        let (stride, bytes) = (of_cols(product.x.cols), of_cols(PANEL));
        let later = (first + 2 * MAX_LANES) * stride;
        Self {
            float,
            stride,
            start: first * stride + index * bytes,
            bytes,
            later: later + index * bytes * MAX_LANES,
        }
    }

    /// A row in each lane. Those past the band's end, and groups past the row's, hold anything.
    #[inline(always)]
    fn read<S: Simd>(&self, s: S, all: &[u8]) -> [S::Floats; GROUPS] {
        for line in 0..(self.bytes * MAX_LANES).div_ceil(LINE) {
            prefetch(all.as_ptr().wrapping_add(self.later + line * LINE));
        }
        let (padded, mut rows, mut stride);
        (rows, stride) = (&all[self.start..], self.stride);
        if rows.len() < (S::LANES - 1) * stride + FACTOR_BYTES {
            padded = pad(rows, stride);
            (rows, stride) = (padded.as_flattened(), FACTOR_BYTES);
        }
        let mut values = [s.splat(0.0); GROUPS];
        if self.float == Float::F32 {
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
            if 4 * i < self.bytes {
                [values[2 * i], values[2 * i + 1]] = if self.float == Float::F16 {
                    s.split_f16(words[i])
                } else {
                    let high = s.and(words[i], s.splat_word(0xffff_0000));
                    [s.with_bits(s.shift_left(words[i], 16)), s.with_bits(high)]
                };
            }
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
