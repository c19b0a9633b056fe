//! Whole rows of a weight matrix, inside a buffer.

use std::ops::{Deref, Range};

use super::blocks;
use queuellm_formats::{Factors, Tensor, WeightType};
use queuellm_io::{Extents, Matrix};

pub struct Band<'a, Buffer> {
    pub buffer: &'a Buffer,
    /// Where the rows begin in the buffer, with no promise of alignment.
    pub start: usize,
    pub ty: WeightType,
    /// Which rows of the matrix these are.
    pub rows: Range<usize>,
    pub cols: usize,
    /// Where the scales and the biases begin, after the rows, if the type keeps them apart.
    pub scales: usize,
    pub biases: usize,
    /// Rows before the band's first that share its first row of scales.
    pub skipped: usize,
    /// NVFP4's scale for the whole matrix. It is 1 for every other type.
    pub multiplier: f32,
}

impl<'a, Buffer> Band<'a, Buffer> {
    /// Rows of a tensor, laid out from `start` on as [`Extents`] has them.
    pub fn new(buffer: &'a Buffer, start: usize, tensor: Tensor, rows: Range<usize>) -> Self {
        let Tensor { ty, cols, factors, .. } = tensor.slice(rows.clone());
        let parts = Extents::of(tensor, rows.clone()).parts();
        let [_, scales, biases] = parts.map(|part| start + part.start);
        let Factors { skipped, multiplier, .. } = factors;
        Self { buffer, start, ty, rows, cols, scales, biases, skipped, multiplier }
    }

    /// One of [`Matrix::bands`].
    pub fn of(matrix: Matrix, rows: Range<usize>, buffer: &'a Buffer, start: usize) -> Self {
        Self { ty: matrix.ty, ..Self::new(buffer, start, matrix.tensor, rows) }
    }

    /// Where the buffer has the codes, scales and biases of some rows, which count from the band's
    /// first. A part that the type lacks is empty.
    pub fn parts(&self, rows: Range<usize>) -> [Range<usize>; 3] {
        let Self { ty, cols, .. } = *self;
        let (factor_row, skipped) = ty.factor_row(self.skipped + rows.start);
        let [codes, scales, biases] = ty.part_bytes(skipped, rows.len(), cols);
        let factors = factor_row * ty.factor_row_bytes(cols);
        let part = |start, len| if len == 0 { 0..0 } else { start..start + len };
        [
            part(self.start + rows.start * ty.row_bytes(cols), codes),
            part(self.scales + factors, scales),
            part(self.biases + factors, biases),
        ]
    }
}

impl<Buffer: Deref<Target = [u8]>> Band<'_, Buffer> {
    /// Decodes a row on the host. It counts from the band's first.
    pub fn dequantize_row(&self, row: usize, out: &mut [f32]) {
        let parts = self.parts(row..row + 1).map(|part| &self.buffer[part]);
        blocks::dequantize_parts(self.ty, parts, self.multiplier, out);
    }
}
