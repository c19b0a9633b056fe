//! Products: how a band gets to the device, and how it is cut into launches.

use std::ops::Range;
use std::sync::Arc;

use super::buffer::{Buffer, lay_out, padded, padded_sum};
use super::device::{Device, Memory};
use super::driver::{Address, Grid};
use super::kernels::{Decoding, Expansion, Format, Operation, Product, RowOp, Weights};
use super::launches::Access;
use super::product_group::{self, COUNTERS, SMALLEST_SIDE, Shared};
use super::{Cuda, Rows};
use crate::Band;
use queuellm_base::error::Result;
use queuellm_formats::{Float, ScaleGrid, WeightType};

/// Weights that are written out as f16 before they are used. In tests it is so small that bands need
/// several pieces.
const EXPANDED_BYTES: usize = if cfg!(test) { 64 << 10 } else { 16 << 20 };
pub const SCRATCH_BYTES: usize = product_group::SCRATCH_BYTES + EXPANDED_BYTES;

/// The values that a thread decodes at once.
const RUN: usize = 32;
/// Rows of activations are padded to a multiple of this.
const SECTION: usize = 64;
/// The widest step of any tile, of which a slice is a multiple.
const WIDEST_STEP: usize = 256;
/// A slice has about this many bytes of each row. It is what gives a band of few long rows enough blocks.
const SLICE_BYTES: usize = 2560;
/// Within what a grid's second dimension can cover.
const MOST_ROWS: usize = 1 << 20;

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

    pub fn all_rows(&self) -> Range<usize> {
        0..self.rows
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
            unit: ty.decoder().map_or(0.0, |decoder| decoder.unit * self.band.multiplier),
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
        let op = RowOp {
            x: x.address(),
            out: out.memory.address,
            sizes: [out.padded_cols() as u32, out.values_start as u32, 0, 0],
            ..x.op(Operation::Prepare)
        };
        let written = Access::anywhere(out.memory.address, out.memory.len).written();
        self.device.queue_row_op(op, &[], &[x.by_row(), written])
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
        let weights = band.weights(rows);
        let expansion = Expansion { weights, out, out_cols: cols as u32 };
        if band.has_runs() {
            let grid = Grid::each_item(count * cols / RUN);
            self.kernels.expand_runs.launch(&self.device, grid, expansion)?;
        } else {
            let (decoder, grid) =
                (self.decoder_tables(band.band.ty)?, Grid::each_item(count * cols / 8));
            self.kernels.expand_any.launch(&self.device, grid, Decoding { expansion, decoder })?;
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

    fn product_scratch(&self) -> Result<Address> {
        let mut scratch = self.sums.borrow_mut();
        let is_new = scratch.len() == 0;
        let address = scratch.at_least(&self.device, product_group::SCRATCH_BYTES)?;
        if is_new {
            self.staging.borrow_mut().send(&[0; COUNTERS], u32::to_ne_bytes, address)?;
        }
        Ok(address)
    }

    pub(super) fn multiply(
        &self,
        (x, tokens): (&Operand, Range<usize>),
        band: &Band<'_, Buffer>,
        out_cols: usize,
        out: &mut Rows,
    ) -> Result<()> {
        assert!(x.cols == band.cols && band.rows.end <= out_cols && tokens.end <= x.rows);
        let out = out.reshape(x.rows, out_cols);
        if tokens.is_empty() {
            return Ok(());
        }
        let scratch = self.product_scratch()?;
        self.with_band(band, |arrived| {
            // With more than one tile of tokens, it pays to do a slow decoding only once.
            let is_expanded = !arrived.has_runs() && tokens.len() > SMALLEST_SIDE;
            let needs_decoder = !arrived.has_runs() && !is_expanded;
            let shared = Shared {
                x: x.memory.at(x.values_start),
                scales: x.memory.address,
                padded_cols: x.padded_cols(),
                scratch,
                decoder: needs_decoder.then(|| self.decoder_tables(band.ty)).transpose()?,
            };
            let most_rows = if is_expanded { arrived.expandable_rows() } else { MOST_ROWS };
            for rows in arrived.pieces(most_rows) {
                let product = Product {
                    out: out + 4 * (band.rows.start + rows.start) as u64,
                    weights: match is_expanded {
                        true => self.expand(&arrived, rows)?,
                        false => arrived.weights(rows),
                    },
                    sums: 0,
                    counters: 0,
                    first_token: tokens.start as u32,
                    tokens: tokens.len() as u32,
                    slice_cols: slice_cols(band.ty, band.cols) as u32,
                    out_cols: out_cols as u32,
                };
                self.device.queue_product(shared, product)?;
            }
            Ok(())
        })
    }
}
