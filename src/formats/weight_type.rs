//! How the values of a tensor are stored.

/// The rows, and the columns, that share a scale in [`WeightType::FP8`].
pub const FP8_BLOCK: usize = 128;

/// The type of scales and biases that lie apart from their codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    BF16,
}

impl Float {
    pub const fn weight_type(self) -> WeightType {
        match self {
            Self::F32 => WeightType::F32,
            Self::F16 => WeightType::F16,
            Self::BF16 => WeightType::BF16,
        }
    }

    pub const fn bytes(self) -> usize {
        self.weight_type().block().1
    }
}

/// A storage type. GGUF's quantised ones pack a row as whole blocks, each with its own scales. Those
/// of safetensors keep their scales, and any biases, in tensors of their own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, reason = "named as the format names them")]
pub enum WeightType {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    /// Bytes of e4m3, times one scale for each square of [`FP8_BLOCK`]. Squares at an edge are cut.
    FP8(Float),
    /// MLX's `code * scale + bias`, with a scale and a bias for each `group` of columns. Codes are
    /// packed from the lowest bit up.
    Affine {
        bits: u8,
        group: u8,
        factors: Float,
    },
}

impl WeightType {
    /// Every type whose rows hold all that it takes to decode them.
    pub const ALL: [Self; 15] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
    ];

    /// Types with scales apart, among which is every width, group and type of scale.
    pub const SCALED: [Self; 10] = [
        Self::FP8(Float::F32),
        Self::FP8(Float::BF16),
        Self::Affine { bits: 4, group: 64, factors: Float::BF16 },
        Self::Affine { bits: 8, group: 64, factors: Float::F16 },
        Self::Affine { bits: 4, group: 32, factors: Float::F32 },
        Self::Affine { bits: 8, group: 128, factors: Float::F32 },
        Self::Affine { bits: 2, group: 32, factors: Float::F16 },
        Self::Affine { bits: 3, group: 64, factors: Float::BF16 },
        Self::Affine { bits: 5, group: 128, factors: Float::F16 },
        Self::Affine { bits: 6, group: 32, factors: Float::BF16 },
    ];

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Values in a block, and the block's size in bytes, without scales that lie apart.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
            Self::FP8(_) => (1, 1),
            Self::Affine { bits, group, .. } => {
                (group as usize, group as usize * bits as usize / 8)
            }
        }
    }

    /// The size of a row of `cols` values, which must be whole blocks.
    pub const fn row_bytes(self, cols: usize) -> usize {
        let (values, bytes) = self.block();
        cols / values * bytes
    }

    /// The size of the scales that a row of `cols` values has apart from it, and of its biases.
    pub const fn factor_row_bytes(self, cols: usize) -> usize {
        match self {
            Self::FP8(scales) => cols.div_ceil(FP8_BLOCK) * scales.bytes(),
            Self::Affine { group, factors, .. } => cols / group as usize * factors.bytes(),
            _ => 0,
        }
    }

    /// The sizes of the codes, scales and biases of so many rows, where the first has `skipped`
    /// rows before it that share its scales.
    pub const fn part_bytes(self, skipped: usize, rows: usize, cols: usize) -> [usize; 3] {
        let (codes, factors) = (rows * self.row_bytes(cols), self.factor_row_bytes(cols));
        match self {
            Self::FP8(_) => [codes, (skipped + rows).div_ceil(FP8_BLOCK) * factors, 0],
            _ => [codes, rows * factors, rows * factors],
        }
    }

    /// Which row of scales such a row has, and how many rows before it share that one.
    pub const fn factor_row(self, row: usize) -> (usize, usize) {
        match self {
            Self::FP8(_) => (row / FP8_BLOCK, row % FP8_BLOCK),
            _ => (row, 0),
        }
    }
}

impl std::fmt::Display for WeightType {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::FP8(_) => formatter.write_str("FP8"),
            Self::Affine { bits, group, .. } => write!(formatter, "MLX{bits}g{group}"),
            _ => write!(formatter, "{self:?}"),
        }
    }
}
