//! Scales that lie apart from their codes, in a tensor of their own.

/// The type of such scales, and of biases.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    BF16,
    /// A byte that stands for `2^(byte - 127)`. It is also called UE8M0.
    E8M0,
    /// A byte of e4m3 whose sign is not used.
    UE4M3,
}

impl Float {
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::E8M0 | Self::UE4M3 => 1,
        }
    }
}

/// The last byte is NaN by the standard, and infinity here, which spoils a product as surely.
pub static E8M0: [f32; 256] = {
    let (mut table, mut byte) = ([f32::MIN_POSITIVE / 2.0; 256], 1);
    while byte < 256 {
        table[byte] = f32::from_bits((byte as u32) << 23);
        byte += 1;
    }
    table
};

/// The code for NaN stands for zero, as it does in llama.cpp.
pub static UE4M3: [f32; 256] = {
    let (mut table, mut byte) = ([0.0; 256], 0);
    while byte < 256 {
        let (exponent, fraction) = (byte >> 3 & 15, byte & 7);
        let steps = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
        table[byte] = if byte == 0x7f { 0.0 } else { steps as f32 / 512.0 };
        byte += 1;
    }
    table
};

/// One scale for each rectangle of weights. The sides are powers of two, and a rectangle at an edge
/// of the matrix is cut short.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ScaleGrid {
    pub float: Float,
    /// The base-2 logarithms of the sides.
    pub row_shift: u8,
    pub col_shift: u8,
}

impl ScaleGrid {
    /// A side that is longer than any matrix.
    pub const WHOLE: usize = 1 << 30;
    /// The grid of MXFP4 and MXFP8, and that of NVFP4.
    pub const MX: Self = Self::new(Float::E8M0, 1, 32);
    pub const NV: Self = Self::new(Float::UE4M3, 1, 16);

    pub const fn new(float: Float, rows: usize, cols: usize) -> Self {
        assert!(rows.is_power_of_two() && cols.is_power_of_two());
        Self { float, row_shift: rows.ilog2() as u8, col_shift: cols.ilog2() as u8 }
    }

    #[inline]
    pub const fn rows(self) -> usize {
        1 << self.row_shift
    }

    #[inline]
    pub const fn cols(self) -> usize {
        1 << self.col_shift
    }

    /// The scales along a row of `cols` weights.
    #[inline]
    pub const fn across(self, cols: usize) -> usize {
        (cols + self.cols() - 1) >> self.col_shift
    }
}
