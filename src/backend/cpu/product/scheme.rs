//! The one form that every quantised type is multiplied in.
//!
//! A weight is `scale * (code - zero) + offset`, with a scale and an offset for each group of 16 or
//! 32 columns. A group's dot product with 8-bit activations is an exact integer.

use super::operand::Strip;
use crate::cpu::simd::{Codes, Simd};
use queuellm_formats::{Float, ScaleGrid, WeightType};

/// Columns that are unpacked at a time.
pub const PANEL: usize = 256;

/// What a decoder's levels are given, to make them unsigned.
pub const LEVEL_ZERO: u8 = 64;
/// The same for MXFP4's kernels, whose levels are small.
pub const FP4_ZERO: u8 = 12;

/// The types that kernels are compiled for, which know theirs as an index. MLX's come in two,
/// whatever their groups and scales. The last three lend their tiles to types like them.
pub const TYPES: [WeightType; 21] = {
    use WeightType::*;
    let four = Affine { bits: 4, group: 64, factors: Float::F32 };
    let eight = Affine { bits: 8, group: 32, factors: Float::F32 };
    let (fp4, in_32s) = (FP4(ScaleGrid::MX), FP4(ScaleGrid::new(Float::F32, 1, 32)));
    [
        Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, four, eight,
        MXFP4, fp4, IQ2_XXS, IQ3_XXS, IQ2_XS, NVFP4, in_32s,
    ]
};

/// What a type is like once unpacked. Kernels know it as a constant, so its tests cost nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scheme {
    /// Columns for which activations get one scale.
    pub block: usize,
    pub group: usize,
    pub codes: Codes,
    /// The code that stands for zero, or none if codes are signed. It centres the longer codes,
    /// which keeps them [`Codes::Small`].
    pub zero: Option<u8>,
    pub offsets: bool,
    pub order: Order,
}

/// The order in which columns are unpacked. Activations are put in the same order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Natural,
    /// Of every eight columns, the even ones and then the odd ones.
    EvenOdd,
    /// Of every 32 columns, those that are 0 modulo 8, then those that are 1, and so on.
    Strided,
    /// The same, with the middle two of each four exchanged.
    StridedCrossed,
}

impl Order {
    /// Which of a group's four runs of eight columns each byte of a strided word is from.
    pub const fn eights(self) -> [usize; 4] {
        if matches!(self, Self::StridedCrossed) { [0, 2, 1, 3] } else { [0, 1, 2, 3] }
    }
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
            Q4_0 => (32, Some(8), false),
            Q5_0 => (32, Some(16), false),
            Q4_1 | Q4_K | Affine { bits: 4, .. } | INT4(_) => (32, Some(0), true),
            Q5_1 | Q5_K => (32, Some(16), true),
            Q2_K => (16, Some(0), true),
            Q3_K => (16, Some(4), false),
            Q6_K => (16, Some(32), false),
            Q8_0 | IQ4_NL | IQ4_XS => (32, None, false),
            Affine { .. } => (32, None, true),
            MXFP4 | FP4(ScaleGrid::MX) => (32, Some(FP4_ZERO), false),
            FP4(grid) if grid.cols() == 16 => (16, Some(LEVEL_ZERO), false),
            _ => (ty.decoder().expect("floats have no scheme").group_cols, Some(LEVEL_ZERO), false),
        };
        let codes = match zero {
            None => Codes::Signed,
            Some(LEVEL_ZERO) => Codes::Large,
            Some(_) => Codes::Small,
        };
        let order = match (ty, ty.decoder()) {
            (IQ2_XXS, _) => Order::Strided,
            (IQ3_XXS, _) => Order::StridedCrossed,
            (Affine { bits: 4, .. }, _) => Order::EvenOdd,
            (_, Some(decoder)) if decoder.packs_neighbours() => Order::EvenOdd,
            _ => Order::Natural,
        };
        let block = if ty.block().0 == PANEL { PANEL } else { 32 };
        Self { block, group, codes, zero, offsets, order }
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
            scale = s.mul(scale, s.splat(x.scales[group * self.group / 32]));
        }
        let sum = s.mul_add(s.dot_end(run, self.codes), scale, sum);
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
