//! Products: how a band gets to the device, and how it is cut into launches.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::{Buffer, lay_out, padded, padded_sum};
use super::device::{Device, Memory};
use super::driver::{Address, Grid};
use super::kernels::{Decoding, Expansion, Format, Preparation, Product, Slices, THREADS, Weights};
use super::{Cuda, Rows};
use crate::Band;
use queuellm_base::error::Result;
use queuellm_formats::{Float, ScaleGrid, WeightType};

/// The sums of slices, before they are added. In tests it is so small that bands need several pieces.
const SUMS_BYTES: usize = if cfg!(test) { 128 << 10 } else { 32 << 20 };
/// Weights that are written out as f16 before they are used.
const EXPANDED_BYTES: usize = SUMS_BYTES / 2;
pub const SCRATCH_BYTES: usize = SUMS_BYTES + EXPANDED_BYTES;

/// The values that a thread decodes at once.
const RUN: usize = 32;
/// Rows of activations are padded to a multiple of this.
const SECTION: usize = 64;
/// The values in a tile of weights, and in a full one of activations.
const TILE_VALUES: usize = RUN * THREADS;
/// The widest step of any tile, of which a slice is a multiple.
const WIDEST_STEP: usize = 256;
/// A slice has about this many bytes of each row. It is what gives a band of few long rows enough blocks.
const SLICE_BYTES: usize = 2560;
/// Within what a grid's second dimension can cover.
const MOST_ROWS: usize = 1 << 20;
/// The rows and the tokens of the largest tile.
const LARGEST_SIDE: usize = 128;

/// Rows of f16, each with the power of two that restores its size. All weight types use the same.
pub struct Operand {
    /// The scales, and from `values_start` on the values.
    memory: Memory,
    values_start: usize,
    rows: usize,
    cols: usize,
}

impl Operand {
    pub fn len(rows: usize, cols: usize) -> usize {
        padded(4 * rows) + 2 * rows * cols.next_multiple_of(SECTION)
    }

    pub fn new(device: &Arc<Device>, max_rows: usize, max_cols: usize) -> Result<Self> {
        let memory = Memory::new(device, Self::len(max_rows, max_cols))?;
        Ok(Self { memory, values_start: 0, rows: 0, cols: 0 })
    }

    fn padded_cols(&self) -> usize {
        self.cols.next_multiple_of(SECTION)
    }
}

/// A band on the device.
pub(super) struct Arrived<'a> {
    band: &'a Band<'a, Buffer>,
    parts: [Address; 3],
}

impl Arrived<'_> {
    /// Some of its rows, counted from its first.
    fn weights(&self, rows: Range<usize>) -> Weights {
        let Band { ty, cols, skipped, .. } = *self.band;
        let (whole, own) =
            (self.band.parts(0..self.band.rows.len()), self.band.parts(rows.clone()));
        let parts = [0, 1, 2].map(|i| self.parts[i] + (own[i].start - whole[i].start) as u64);
        let grid = ty.scale_grid().unwrap_or(ScaleGrid::new(Float::F16, 1, RUN));
        let bits = if let WeightType::Affine { bits, .. } = ty { bits } else { 0 };
        Weights {
            parts,
            format: format_of(ty),
            rows: rows.len() as u32,
            cols: cols as u32,
            row_bytes: ty.row_bytes(cols) as u32,
            factors: match grid.float {
                Float::F32 => Format::F32,
                Float::F16 => Format::F16,
                Float::BF16 => Format::BF16,
                Float::E8M0 => Format::E8M0,
                Float::UE4M3 => Format::UE4M3,
            },
            row_factors: (ty.factor_row_bytes(cols) / grid.float.bytes()) as u32,
            col_shift: grid.col_shift.into(),
            row_shift: grid.row_shift.into(),
            bits: bits.into(),
            skipped: ty.factor_row(skipped + rows.start).1 as u32,
        }
    }

    /// Whether threads can load whole runs of it.
    fn has_runs(&self) -> bool {
        let Band { ty, cols, .. } = *self.band;
        ty != WeightType::F32 && ty.decoder().is_none() && cols.is_multiple_of(RUN)
    }

    /// Its rows, in pieces of at most `most`.
    pub(super) fn pieces(&self, most: usize) -> impl Iterator<Item = Range<usize>> {
        pieces(self.band.rows.len(), most.clamp(1, MOST_ROWS))
    }

    pub(super) fn expandable_rows(&self) -> usize {
        EXPANDED_BYTES / (2 * self.band.cols.next_multiple_of(RUN))
    }
}

fn pieces(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(most).map(move |start| start..count.min(start + most))
}

fn format_of(ty: WeightType) -> Format {
    match ty {
        WeightType::F32 => Format::F32,
        WeightType::F16 => Format::F16,
        WeightType::BF16 => Format::BF16,
        WeightType::Q4_0 => Format::Q4_0,
        WeightType::Q4_1 => Format::Q4_1,
        WeightType::Q5_0 => Format::Q5_0,
        WeightType::Q5_1 => Format::Q5_1,
        WeightType::Q8_0 => Format::Q8_0,
        WeightType::Q2_K => Format::Q2_K,
        WeightType::Q3_K => Format::Q3_K,
        WeightType::Q4_K => Format::Q4_K,
        WeightType::Q5_K => Format::Q5_K,
        WeightType::Q6_K => Format::Q6_K,
        WeightType::IQ4_NL => Format::IQ4_NL,
        WeightType::IQ4_XS => Format::IQ4_XS,
        WeightType::FP8(_) => Format::FP8,
        WeightType::Affine { bits: 4, .. } => Format::Affine4,
        WeightType::Affine { bits: 8, .. } => Format::Affine8,
        WeightType::Affine { .. } => Format::Affine,
        _ => Format::Decoded,
    }
}

/// The columns of a slice. They decide the order of a sum, so they depend on the type and width alone.
fn slice_cols(ty: WeightType, cols: usize) -> usize {
    cols.div_ceil(ty.row_bytes(cols).div_ceil(SLICE_BYTES)).next_multiple_of(WIDEST_STEP)
}

impl Cuda {
    pub(super) fn prepare_operand(&self, x: &Rows, out: &mut Operand) -> Result<()> {
        assert!(Operand::len(x.rows, x.cols) <= out.memory.len, "beyond the operand's capacity");
        (out.rows, out.cols, out.values_start) = (x.rows, x.cols, padded(4 * x.rows));
        let arguments = Preparation {
            x: x.address(),
            values: out.memory.at(out.values_start),
            scales: out.memory.address,
            cols: x.cols as u32,
            padded_cols: out.padded_cols() as u32,
        };
        self.kernels.prepare.launch(&self.device, Grid::each_row(x.rows, x.cols), arguments)
    }

    /// Queues `work` on a band, after its copy if it is not resident on the device.
    pub(super) fn with_band(
        &self,
        band: &Band<'_, Buffer>,
        work: impl FnOnce(Arrived<'_>) -> Result<()>,
    ) -> Result<()> {
        let (parts, mut ring) = (band.parts(0..band.rows.len()), self.ring.borrow_mut());
        let work = |parts| work(Arrived { band, parts });
        match band.buffer {
            Buffer::Device(resident_band) => {
                ring.receive(0, |_| Ok(parts.map(|part| resident_band.address(&part))), work)
            }
            Buffer::Host(host) => {
                let send = |start| {
                    let placed = lay_out(&parts, start);
                    host.send(placed.iter().cloned()).map(|()| [0, 1, 2].map(|i| placed[i].1))
                };
                ring.receive(padded_sum(&parts), send, work)
            }
        }
    }

    /// Writes rows out as f16, padded to whole runs.
    pub(super) fn expand(&self, band: &Arrived<'_>, rows: Range<usize>) -> Result<Weights> {
        let (count, cols) = (rows.len(), band.band.cols.next_multiple_of(RUN));
        let out = self.expanded.borrow_mut().at_least(&self.device, 2 * count * cols)?;
        let (weights, ty) = (band.weights(rows), band.band.ty);
        if let Some(decoder) = ty.decoder() {
            let mut decoder = self.decoder_tables(ty, decoder)?;
            decoder.unit *= band.band.multiplier;
            let (kernel, grid) = (&self.kernels.expand_decoded, Grid::each_item(count * cols / 8));
            kernel.launch(&self.device, grid, Decoding { weights, out, decoder })?;
        } else {
            let (kernel, grid) = match band.has_runs() {
                true => (&self.kernels.expand_runs, Grid::each_item(count * cols / RUN)),
                false => (&self.kernels.pad_floats, Grid::each_value(count, cols)),
            };
            kernel.launch(&self.device, grid, Expansion { weights, out, out_cols: cols as u32 })?;
        }
        let cols = cols as u32;
        Ok(Weights {
            parts: [out, 0, 0],
            format: Format::F16,
            cols,
            row_bytes: 2 * cols,
            ..weights
        })
    }

    pub(super) fn multiply(
        &self,
        x: &Operand,
        band: &Band<'_, Buffer>,
        out_cols: usize,
        out: &mut Rows,
    ) -> Result<()> {
        assert!(x.cols == band.cols && band.rows.end <= out_cols);
        let (out, slice_cols) = (out.reshape(x.rows, out_cols), slice_cols(band.ty, band.cols));
        let slices = x.cols.div_ceil(slice_cols);
        self.with_band(band, |arrived| {
            // With several slices, their sums must fit in scratch for a whole tile of tokens.
            let summable =
                if slices == 1 { MOST_ROWS } else { SUMS_BYTES / (4 * slices * LARGEST_SIDE) };
            let readable = if arrived.has_runs() { MOST_ROWS } else { arrived.expandable_rows() };
            for rows in arrived.pieces(summable.min(readable)) {
                let out = out + 4 * (band.rows.start + rows.start) as u64;
                let weights = match arrived.has_runs() {
                    true => arrived.weights(rows),
                    false => self.expand(&arrived, rows)?,
                };
                let most_tokens = match slices {
                    1 => x.rows.max(1),
                    _ => {
                        (SUMS_BYTES / (4 * slices * LARGEST_SIDE * weights.rows as usize)).max(1)
                            * LARGEST_SIDE
                    }
                };
                for tokens in pieces(x.rows, most_tokens) {
                    let out = out + 4 * (tokens.start * out_cols) as u64;
                    self.multiply_piece(x, tokens, weights, slice_cols, out, out_cols as u32)?;
                }
            }
            Ok(())
        })
    }

    fn multiply_piece(
        &self,
        x: &Operand,
        tokens: Range<usize>,
        weights: Weights,
        slice_cols: usize,
        out: Address,
        out_cols: u32,
    ) -> Result<()> {
        let (device, kernels) = (&self.device, &self.kernels);
        let (rows, slices) = (weights.rows as usize, x.cols.div_ceil(slice_cols));
        let blocks = |side: usize| [tokens.len().div_ceil(side), rows.div_ceil(side), slices];
        // The largest tile that is over half full of tokens, and that leaves few multiprocessors idle.
        let suits = |side: usize| {
            let count: usize = blocks(side).iter().product();
            2 * tokens.len() > side && 4 * count >= 3 * device.context.multiprocessors
        };
        let (side, kernel) = [(128, &kernels.product_128), (64, &kernels.product_64)]
            .into_iter()
            .find(|&(side, _)| suits(side))
            .unwrap_or((32, &kernels.product_32));
        // A warp has a quarter of the tokens. Leaving out those of idle warps lets more blocks run.
        let tile_tokens = tokens.len().next_multiple_of(side / 4).min(side);
        let x_tile_bytes = 2 * tile_tokens * (TILE_VALUES / side);
        let shared_bytes = 2 * TILE_VALUES + 2 * x_tile_bytes;
        let (sums, sums_cols) = match slices {
            1 => (out, out_cols),
            _ => (
                self.sums.borrow_mut().at_least(device, 4 * slices * tokens.len() * rows)?,
                weights.rows,
            ),
        };
        let product = Product {
            weights,
            x: x.memory.at(x.values_start + 2 * tokens.start * x.padded_cols()),
            scales: x.memory.at(4 * tokens.start),
            out: sums,
            tokens: tokens.len() as u32,
            padded_cols: x.padded_cols() as u32,
            slice_cols: slice_cols as u32,
            out_cols: sums_cols,
            x_tile_bytes: x_tile_bytes as u32,
        };
        kernel.launch(
            device,
            Grid { blocks: blocks(side), threads: THREADS, shared_bytes },
            product,
        )?;
        if slices > 1 {
            let all = Slices { parts: sums, out, slices: slices as u32, cols: sums_cols, out_cols };
            kernels.add_slices.launch(device, Grid::each_value(tokens.len(), rows), all)?;
        }
        Ok(())
    }
}
