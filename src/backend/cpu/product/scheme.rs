//! The one form that every quantised type is multiplied in.
//!
//! A weight is `scale * (code - zero) + offset`, with a scale and an offset for each group of 16 or
//! 32 columns. A group's dot product with 8-bit activations is an exact integer.

use super::operand::Strip;
use crate::cpu::simd::Simd;
use queuellm_formats::{Float, WeightType};

/// Columns that are unpacked at a time.
pub const PANEL: usize = 256;

/// The types that have kernels, which know theirs as an index. MLX's come in two, whatever their
/// groups and scales.
pub const TYPES: [WeightType; 14] = {
    use WeightType::*;
    let four = Affine { bits: 4, group: 64, factors: Float::F32 };
    let eight = Affine { bits: 8, group: 32, factors: Float::F32 };
    [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, four, eight]
};

/// What a type is like once unpacked. Kernels know it as a constant, so its tests cost nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scheme {
    /// Columns for which activations get one scale.
    pub block: usize,
    pub group: usize,
    /// The code that stands for zero, or none if codes are signed. It centres the wider codes,
    /// which keeps a group within the limit of [`Simd::dot`].
    pub zero: Option<u8>,
    pub offsets: bool,
    /// Whether each eight columns are unpacked as the even ones and then the odd ones.
    pub interleaved: bool,
}

/// What turns a group's codes into weights, with a row of weights in each lane.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Factors<S: Simd> {
    pub scale: S::Floats,
    pub offset: S::Floats,
}

impl Scheme {
    /// # Panics
    /// If the type is not quantised.
    pub const fn of(ty: WeightType) -> Self {
        use WeightType::*;
        let (group, zero, offsets) = match ty {
            F32 | F16 | BF16 | FP8(_) => panic!("floats have no scheme"),
            Q4_0 => (32, Some(8), false),
            Q5_0 => (32, Some(16), false),
            Q4_1 | Q4_K | Affine { bits: 4, .. } => (32, Some(0), true),
            Q5_1 | Q5_K => (32, Some(16), true),
            Q2_K => (16, Some(0), true),
            Q3_K => (16, Some(4), false),
            Q6_K => (16, Some(32), false),
            Q8_0 | IQ4_NL | IQ4_XS => (32, None, false),
            Affine { .. } => (32, None, true),
        };
        let block = if ty.block().0 == PANEL { PANEL } else { 32 };
        Self { block, group, zero, offsets, interleaved: matches!(ty, Affine { bits: 4, .. }) }
    }

    /// Adds a group's finished dot product to the sum of the panel's earlier groups.
    #[inline(always)]
    pub fn add_group<S: Simd>(
        self,
        s: S,
        sum: S::Floats,
        run: S::Words,
        weights: &Factors<S>,
        x: &Strip,
        group: usize,
    ) -> S::Floats {
        let mut scale = weights.scale;
        if self.block < PANEL {
            scale = s.mul(scale, s.splat(x.scales[group]));
        }
        let sum = s.mul_add(s.dot_end(run, self.zero.is_none()), scale, sum);
        if self.offsets { s.mul_add(weights.offset, s.splat(x.sums[group]), sum) } else { sum }
    }

    /// Adds a panel's sum to the total of the earlier panels.
    #[inline(always)]
    pub fn add_panel<S: Simd>(
        self,
        s: S,
        total: S::Floats,
        sum: S::Floats,
        x: &Strip,
    ) -> S::Floats {
        if self.block < PANEL {
            s.add(sum, total)
        } else {
            s.mul_add(sum, s.splat(x.scales[0]), total)
        }
    }
}
