//! The one form that every quantised type is multiplied in.
//!
//! A weight is `scale * (code - zero) + offset`, with a scale and an offset for each group of 16 or
//! 32 columns. A group's dot product with 8-bit activations is an exact integer.

use super::operand::Strip;
use crate::backend::cpu::simd::Simd;
use crate::checkpoint::WeightType;

/// Columns that are unpacked at a time.
pub const PANEL: usize = 256;

/// What a type is like once unpacked. Kernels know it as a constant, so its tests cost nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scheme {
    /// Columns in a stored block. Activations get one scale for as many.
    pub block: usize,
    pub group: usize,
    /// The code that stands for zero, or none if codes are signed. It centres the wider codes,
    /// which keeps a group within the limit of [`Simd::dot`].
    pub zero: Option<u8>,
    pub offsets: bool,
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
            F32 | F16 | BF16 => panic!("floats have no scheme"),
            Q4_0 => (32, Some(8), false),
            Q5_0 => (32, Some(16), false),
            Q4_1 | Q4_K => (32, Some(0), true),
            Q5_1 | Q5_K => (32, Some(16), true),
            Q2_K => (16, Some(0), true),
            Q3_K => (16, Some(4), false),
            Q6_K => (16, Some(32), false),
            Q8_0 | IQ4_NL | IQ4_XS => (32, None, false),
        };
        Self { block: ty.block().0, group, zero, offsets }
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
