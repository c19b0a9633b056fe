//! How the values of a tensor are stored: the table of weight types.
//!
//! A type whose row names a [`Decoder`] works on every backend with no other code.
//! `docs/adding-a-family.md` says how to add one.

mod codebooks;
pub mod decoder;
mod decoders;
mod scales;

use decoder::Decoder;
pub use scales::{E8M0, Float, ScaleGrid, UE4M3};

macro_rules! weight_types {
    ($($name:ident: $id:literal, $values:literal, $bytes:literal $(, $decoder:ident)?;)+) => {
        /// A storage type. GGUF's quantised ones pack a row as whole blocks, each with its own
        /// scales. Those of safetensors keep their scales, and any biases, in tensors of their own.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, reason = "named as the format names them")]
        pub enum WeightType {
            $($name,)+
            /// Bytes of e4m3, times their scale.
            FP8(ScaleGrid),
            /// Codes of e2m1, times their scale. Neighbours share a byte, the first in its low half.
            FP4(ScaleGrid),
            /// Codes less 8, times their scale. They are packed as those of `FP4` are.
            INT4(ScaleGrid),
            /// MLX's `code * scale + bias`, with a scale and a bias for each `group` of columns.
            /// Codes are packed from the lowest bit up.
            Affine { bits: u8, group: u8, factors: Float },
        }

        impl WeightType {
            /// Every type whose rows hold all that it takes to decode them.
            pub const ALL: [Self; [$($id),+].len()] = [$(Self::$name),+];

            pub(crate) const fn from_gguf(id: u64) -> Option<Self> {
                match id {
                    $($id => Some(Self::$name),)+
                    _ => None,
                }
            }

            /// Values in a block, and the block's size in bytes, without scales that lie apart.
            #[inline]
            pub const fn block(self) -> (usize, usize) {
                match self {
                    $(Self::$name => ($values, $bytes),)+
                    Self::FP8(_) => (1, 1),
                    Self::FP4(_) | Self::INT4(_) => (32, 16),
                    Self::Affine { bits, group, .. } => {
                        (group as usize, group as usize * bits as usize / 8)
                    }
                }
            }

            /// None for the types that every backend has code of its own for.
            #[inline]
            pub const fn decoder(self) -> Option<&'static Decoder> {
                match self {
                    $($(Self::$name => Some(&decoders::$decoder),)?)+
                    Self::FP4(_) => Some(&decoders::FP4),
                    Self::INT4(_) => Some(&decoders::INT4),
                    _ => None,
                }
            }
        }

        $($(const _: () = decoders::$decoder.check($values, $bytes);)?)+
    };
}

weight_types! {
    // Name: GGUF's id, values in a block, bytes in a block, decoder.
    F32: 0, 1, 4;
    F16: 1, 1, 2;
    BF16: 30, 1, 2;
    Q4_0: 2, 32, 18;
    Q4_1: 3, 32, 20;
    Q5_0: 6, 32, 22;
    Q5_1: 7, 32, 24;
    Q8_0: 8, 32, 34;
    Q2_K: 10, 256, 84;
    Q3_K: 11, 256, 110;
    Q4_K: 12, 256, 144;
    Q5_K: 13, 256, 176;
    Q6_K: 14, 256, 210;
    IQ4_NL: 20, 32, 18;
    IQ4_XS: 23, 256, 136;
    IQ1_S: 19, 256, 50, IQ1_S;
    IQ1_M: 29, 256, 56, IQ1_M;
    IQ2_XXS: 16, 256, 66, IQ2_XXS;
    IQ2_XS: 17, 256, 74, IQ2_XS;
    IQ2_S: 22, 256, 82, IQ2_S;
    IQ3_XXS: 18, 256, 98, IQ3_XXS;
    IQ3_S: 21, 256, 110, IQ3_S;
    MXFP4: 39, 32, 17, MXFP4;
    NVFP4: 40, 64, 36, NVFP4;
}

/// How to name a GGUF type that is not in the table, when it is refused.
pub(crate) fn unsupported_gguf_type(id: u64) -> String {
    let name = match id {
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        34 => "TQ1_0",
        35 => "TQ2_0",
        41 => "Q1_0",
        42 => "Q2_0",
        43 => "F8_E4M3",
        133.. => return format!("number {id} (from ik_llama.cpp, a fork with types of its own)"),
        _ => return format!("number {id}"),
    };
    name.to_owned()
}

impl WeightType {
    /// Types with scales apart, among which is every width, type of scale and kind of grid.
    pub const SCALED: [Self; 20] = [
        Self::FP8(ScaleGrid::new(Float::F32, 128, 128)),
        Self::FP8(ScaleGrid::new(Float::BF16, 128, 128)),
        Self::Affine { bits: 4, group: 64, factors: Float::BF16 },
        Self::Affine { bits: 8, group: 64, factors: Float::F16 },
        Self::Affine { bits: 4, group: 32, factors: Float::F32 },
        Self::Affine { bits: 8, group: 128, factors: Float::F32 },
        Self::Affine { bits: 2, group: 32, factors: Float::F16 },
        Self::Affine { bits: 3, group: 64, factors: Float::BF16 },
        Self::Affine { bits: 5, group: 128, factors: Float::F16 },
        Self::Affine { bits: 6, group: 32, factors: Float::BF16 },
        Self::FP8(ScaleGrid::new(Float::E8M0, 128, 128)),
        Self::FP8(ScaleGrid::new(Float::E8M0, 32, 32)),
        Self::FP8(ScaleGrid::MX),
        Self::FP8(ScaleGrid::new(Float::F32, ScaleGrid::WHOLE, ScaleGrid::WHOLE)),
        Self::FP4(ScaleGrid::MX),
        Self::FP4(ScaleGrid::NV),
        Self::INT4(ScaleGrid::new(Float::BF16, 1, 32)),
        Self::INT4(ScaleGrid::new(Float::F32, 1, 128)),
        Self::INT4(ScaleGrid::new(Float::F16, 1, 256)),
        Self::INT4(ScaleGrid::new(Float::BF16, 1, ScaleGrid::WHOLE)),
    ];

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Which weights share a scale, if the scales lie apart from the codes.
    #[inline]
    pub const fn scale_grid(self) -> Option<ScaleGrid> {
        match self {
            Self::FP8(grid) | Self::FP4(grid) | Self::INT4(grid) => Some(grid),
            Self::Affine { group, factors, .. } => Some(ScaleGrid::new(factors, 1, group as usize)),
            _ => None,
        }
    }

    /// The size of a row of `cols` values, which must be whole blocks.
    #[inline]
    pub const fn row_bytes(self, cols: usize) -> usize {
        let (values, bytes) = self.block();
        cols / values * bytes
    }

    /// The size of the scales that a row of `cols` values has apart from it, and of its biases.
    #[inline]
    pub const fn factor_row_bytes(self, cols: usize) -> usize {
        match self.scale_grid() {
            Some(grid) => grid.across(cols) * grid.float.bytes(),
            None => 0,
        }
    }

    /// The sizes of the codes, scales and biases of so many rows, where the first has `skipped`
    /// rows before it that share its scales.
    #[inline]
    pub const fn part_bytes(self, skipped: usize, rows: usize, cols: usize) -> [usize; 3] {
        let scales = match self.scale_grid() {
            Some(grid) => (skipped + rows).div_ceil(grid.rows()) * self.factor_row_bytes(cols),
            None => 0,
        };
        let biases = if matches!(self, Self::Affine { .. }) { scales } else { 0 };
        [rows * self.row_bytes(cols), scales, biases]
    }

    /// Which row of scales such a row has, and how many rows before it share that one.
    #[inline]
    pub const fn factor_row(self, row: usize) -> (usize, usize) {
        match self.scale_grid() {
            Some(grid) => (row >> grid.row_shift, row & (grid.rows() - 1)),
            None => (row, 0),
        }
    }
}

impl std::fmt::Display for WeightType {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let side = |length| match length {
            ScaleGrid::WHOLE => "all".to_owned(),
            _ => length.to_string(),
        };
        match *self {
            Self::FP8(ScaleGrid::MX) => formatter.write_str("MXFP8"),
            Self::FP8(grid) => {
                formatter.write_str(if grid.float == Float::E8M0 { "FP8-UE8M0" } else { "FP8" })?;
                match (grid.rows(), grid.cols()) {
                    (128, 128) => Ok(()),
                    (rows, cols) => write!(formatter, "-{}x{}", side(rows), side(cols)),
                }
            }
            Self::FP4(ScaleGrid::NV) => formatter.write_str("NVFP4-16"),
            Self::FP4(grid) => write!(formatter, "MXFP4-{}", grid.cols()),
            Self::INT4(grid) => write!(formatter, "INT4-{}", side(grid.cols())),
            Self::Affine { bits, group, .. } => write!(formatter, "MLX{bits}g{group}"),
            _ => write!(formatter, "{self:?}"),
        }
    }
}
