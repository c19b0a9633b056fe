//! Rows of a band, in a form that MLX multiplies by.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use super::buffer::Buffer;
use super::ops::Ops;
use super::{decoder, gguf};
use crate::Band;
use crate::mlx::error::Result;
use queuellm_formats::{E8M0, Float, ScaleGrid, UE4M3, WeightType};

pub enum Weights {
    Dense(Array),
    /// MLX's own format, with the scales and the biases in f32.
    Affine {
        codes: Array,
        factors: [Array; 2],
        group: u8,
        bits: u8,
    },
}

impl Weights {
    /// The most that unpacking allocates for a row, were it copied to align it too.
    pub fn unpacking_bytes(ty: WeightType, cols: usize) -> usize {
        let each_weight = match ty {
            WeightType::F32 | WeightType::Affine { .. } => 0,
            WeightType::F16 | WeightType::BF16 => 4,
            WeightType::FP8(grid) if grid.cols() == 128 => 13,
            // Padding a row to whole groups may nearly double it.
            WeightType::FP8(_) => 22,
            _ if ty.decoder().is_some() && ty.scale_grid().is_some() => {
                decoder::BYTES_FOR_A_WEIGHT + 12
            }
            _ if ty.decoder().is_some() => decoder::BYTES_FOR_A_WEIGHT,
            _ => gguf::bytes_for_a_weight(ty),
        };
        ty.row_bytes(cols) + 6 * ty.factor_row_bytes(cols) + each_weight * cols
    }

    /// `rows` count from the band's first.
    pub fn unpack(band: &Band<'_, Buffer>, rows: Range<usize>) -> Result<Self> {
        let (ty, count, cols) = (band.ty, rows.len(), band.cols);
        let [codes, scales, biases] = band.parts(rows.clone());
        let floats = |bytes: Range<usize>, float: Float, row_bytes: usize| {
            let (dtype, table) = match float {
                Float::F32 => (Dtype::Float32, None),
                Float::F16 => (Dtype::Float16, None),
                Float::BF16 => (Dtype::Bfloat16, None),
                Float::E8M0 => (Dtype::Uint8, Some(&E8M0)),
                Float::UE4M3 => (Dtype::Uint8, Some(&UE4M3)),
            };
            let shape = [bytes.len() / row_bytes, row_bytes / float.bytes()];
            let stored = band.buffer.view(bytes, dtype)?.shaped(&shape)?;
            table.map_or_else(|| stored.floats(), |table| stored.looked_up(table))
        };
        let (row_bytes, factor_bytes) = (ty.row_bytes(cols), ty.factor_row_bytes(cols));
        let scaled = |values: Array, grid: ScaleGrid| {
            let first = ty.factor_row(band.skipped + rows.start).1;
            let owners = Vec::from_iter((first..first + count).map(|row| row >> grid.row_shift));
            let scales = floats(scales.clone(), grid.float, factor_bytes)?.pick(&owners)?;
            let blocks = grid.across(cols);
            // One scale may be for a whole row, however long.
            let side = if blocks == 1 && grid.cols() > 128 { cols } else { grid.cols() };
            let whole = values.shaped(&[count, cols])?.padded(1, blocks * side)?;
            let scaled = whole.shaped(&[count, blocks, side])?.multiply(scales.expand_dims(2)?)?;
            scaled.shaped(&[count, blocks * side])?.cut(1, 0..cols).map(Self::Dense)
        };
        if let Some(decoder) = ty.decoder() {
            let shape = [codes.len() / ty.block().1, ty.block().1];
            let blocks = band.buffer.view(codes, Dtype::Uint8)?.shaped(&shape)?;
            let values = decoder::values(decoder, &blocks, band.multiplier)?;
            return match ty.scale_grid() {
                Some(grid) => scaled(values, grid),
                None => values.shaped(&[count, cols]).map(Self::Dense),
            };
        }
        match ty {
            WeightType::F32 => floats(codes, Float::F32, row_bytes).map(Self::Dense),
            WeightType::F16 => floats(codes, Float::F16, row_bytes).map(Self::Dense),
            WeightType::BF16 => floats(codes, Float::BF16, row_bytes).map(Self::Dense),
            WeightType::Affine { bits, group, factors } => {
                let codes = band.buffer.view(codes, Dtype::Uint32)?;
                let [scales, biases] =
                    [scales.clone(), biases].map(|it| floats(it, factors, factor_bytes));
                let codes = codes.shaped(&[count, row_bytes / 4])?;
                Ok(Self::Affine { codes, factors: [scales?, biases?], group, bits })
            }
            WeightType::FP8(grid) => {
                scaled(band.buffer.view(codes, Dtype::Uint8)?.from_fp8(Dtype::Float32)?, grid)
            }
            _ => gguf::unpack(ty, band.buffer, codes, count),
        }
    }

    /// `x` times the transpose.
    pub fn multiply(&self, x: &Array) -> Result<Array> {
        Ok(match *self {
            Self::Dense(ref values) => x.matmul(values.swap_axes(0, 1)?)?,
            Self::Affine { ref codes, factors: [ref scales, ref biases], group, bits } => {
                let (group, bits) = (i32::from(group), i32::from(bits));
                mlx_rs::ops::quantized_matmul(x, codes, scales, biases, true, group, bits)?
            }
        })
    }

    pub fn into_values(self) -> Result<Array> {
        match self {
            Self::Dense(values) => Ok(values),
            Self::Affine { codes, factors: [scales, biases], group, bits } => {
                let (group, bits) = (i32::from(group), i32::from(bits));
                Ok(mlx_rs::ops::dequantize(codes, scales, &biases, group, bits)?)
            }
        }
    }
}
