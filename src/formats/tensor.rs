//! Where a tensor's bytes lie.

use std::ops::Range;

use super::WeightType;

/// A vector has one row. Stacked matrices are one matrix of all their rows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tensor {
    /// Index into [`Checkpoint::files`](super::Checkpoint::files).
    pub file: usize,
    pub offset: u64,
    pub ty: WeightType,
    pub rows: usize,
    pub cols: usize,
    pub factors: Factors,
}

/// Where scales and biases lie, if the type keeps them apart. They may be in other files.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Factors {
    pub scales: FileOffset,
    pub biases: FileOffset,
    /// Rows before the tensor's first that share its first row of scales.
    pub skipped: usize,
    /// Multiplies every weight. Only NVFP4 has one other than 1, which
    /// [`Tensors::finish_matrix`](super::Tensors::finish_matrix) sets.
    pub multiplier: f32,
}

impl Default for Factors {
    fn default() -> Self {
        let nowhere = FileOffset::default();
        Self { scales: nowhere, biases: nowhere, skipped: 0, multiplier: 1.0 }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FileOffset {
    pub file: usize,
    pub offset: u64,
}

impl Tensor {
    /// Any run of rows, such as a band, an expert of a stack, or a head.
    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        let Self { ty, cols, factors, .. } = self;
        let (factor_row, skipped) = ty.factor_row(factors.skipped + rows.start);
        let moved = |place: FileOffset| FileOffset {
            offset: place.offset + (factor_row * ty.factor_row_bytes(cols)) as u64,
            ..place
        };
        Self {
            offset: self.offset + (rows.start * ty.row_bytes(cols)) as u64,
            rows: rows.len(),
            factors: Factors {
                scales: moved(factors.scales),
                biases: moved(factors.biases),
                skipped,
                ..factors
            },
            ..self
        }
    }

    /// The codes, the scales and the biases, each with its size. One that the type lacks is empty.
    pub fn parts(self) -> [(FileOffset, usize); 3] {
        let Self { file, offset, ty, rows, cols, factors } = self;
        let [codes, scales, biases] = ty.part_bytes(factors.skipped, rows, cols);
        [(FileOffset { file, offset }, codes), (factors.scales, scales), (factors.biases, biases)]
    }

    /// The size of all its parts.
    pub fn bytes(self) -> u64 {
        self.parts().iter().map(|&(_, len)| len as u64).sum()
    }
}

/// A tensor of signed, little-endian integers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Integers {
    pub file: usize,
    pub offset: u64,
    pub count: usize,
    /// The size of each: 4 or 8.
    pub bytes: usize,
}

/// Which two rows of a head of queries or keys rotate together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RopePairing {
    /// `i` with `i + head_dim / 2`.
    Halves,
    /// `2i` with `2i + 1`.
    Adjacent,
}
