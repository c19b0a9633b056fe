//! Activations on the device, and the operations that work a row at a time.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Cuda;
use super::buffer::HostMemory;
use super::device::{Device, Memory};
use super::driver::{Address, Grid};
use super::kernels::{Gating, Kernel, Norm, Picking, Rotation, Update};
use crate::Activation;
use queuellm_base::error::Result;
use queuellm_base::memory::Region;
use queuellm_formats::RopePairing;

pub struct Rows {
    memory: Memory,
    pub rows: usize,
    pub cols: usize,
    /// Where downloads go, once there has been one.
    mirror: Option<HostMemory>,
}

impl Rows {
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Self> {
        Ok(Self { memory: Memory::new(device, 4 * capacity)?, rows: 0, cols: 0, mirror: None })
    }

    pub fn address(&self) -> Address {
        self.memory.address
    }

    pub fn reshape(&mut self, rows: usize, cols: usize) -> Address {
        assert!(
            4 * rows * cols <= self.memory.len,
            "{rows} rows of {cols} are beyond the capacity"
        );
        (self.rows, self.cols) = (rows, cols);
        self.address()
    }

    /// The arguments that combine `y`, or its only row, into these rows.
    fn update(&self, y: Option<&Rows>) -> Update {
        assert!(y.is_none_or(|y| self.cols == y.cols && (self.rows == y.rows || y.rows == 1)));
        let y_stride = y.filter(|y| y.rows > 1).map_or(0, |y| y.cols as u32);
        Update {
            x: self.address(),
            y: y.map_or(0, Rows::address),
            cols: self.cols as u32,
            y_stride,
        }
    }

    pub fn download(&mut self, device: &Arc<Device>) -> Result<&[f32]> {
        let len = 4 * self.rows * self.cols;
        self.mirror.take_if(|mirror| mirror.len() < len);
        let mirror = match &mut self.mirror {
            Some(mirror) => mirror,
            none => none.insert(HostMemory::new(
                device,
                Region::new(len.next_power_of_two().min(self.memory.len))?,
            )?),
        };
        let bytes = &mut mirror[..len];
        device.attempt(|| match len {
            0 => Ok(device.compute.finish()?),
            _ => Ok(device.compute.read(self.memory.address, bytes)?),
        })?;
        // SAFETY: any four bytes are an f32. The memory begins on a page, so all of it is aligned.
        Ok(unsafe { bytes.align_to().1 })
    }
}

impl Cuda {
    pub(super) fn normalize(
        &self,
        x: &Rows,
        weight: &Rows,
        eps: f32,
        out: &mut Rows,
    ) -> Result<()> {
        assert!(weight.rows == 1 && x.cols.is_multiple_of(weight.cols));
        let grid = Grid::each_row(x.rows * (x.cols / weight.cols), weight.cols);
        let (out, cols) = (out.reshape(x.rows, x.cols), weight.cols as u32);
        let arguments = Norm { x: x.address(), weight: weight.address(), out, cols, eps };
        self.kernels.rms_norm.launch(&self.device, grid, arguments)
    }

    pub(super) fn subtract_means(&self, x: &mut Rows) -> Result<()> {
        self.kernels.center.launch(&self.device, Grid::each_row(x.rows, x.cols), x.update(None))
    }

    pub(super) fn rotate(
        &self,
        x: &mut Rows,
        angles: &Rows,
        head_dim: usize,
        pairing: RopePairing,
    ) -> Result<()> {
        assert!(
            x.rows == angles.rows && x.cols.is_multiple_of(head_dim) && angles.cols <= head_dim
        );
        let grid = Grid::each_value(x.rows, x.cols / head_dim * angles.cols / 2);
        let (cols, head_dim, dims) = (x.cols as u32, head_dim as u32, angles.cols as u32);
        let (pair_stride, partner) = match pairing {
            RopePairing::Halves => (1, dims / 2),
            RopePairing::Adjacent => (2, 1),
        };
        let (x, angles) = (x.address(), angles.address());
        let arguments = Rotation { x, angles, cols, head_dim, dims, pair_stride, partner };
        self.kernels.rope.launch(&self.device, grid, arguments)
    }

    pub(super) fn add_rows(&self, x: &mut Rows, y: &Rows) -> Result<()> {
        self.kernels.add.launch(&self.device, Grid::each_value(x.rows, x.cols), x.update(Some(y)))
    }

    pub(super) fn activate(
        &self,
        x: &mut Rows,
        activation: Activation,
        up: Option<&Rows>,
    ) -> Result<()> {
        // Numbered as in `kernels/rowwise.cuh`.
        let (activation, limit, sharpness) = match activation {
            Activation::Identity => (0, 0.0, 0.0),
            Activation::Silu => (1, 0.0, 0.0),
            Activation::GeluTanh => (2, 0.0, 0.0),
            Activation::Sigmoid => (3, 0.0, 0.0),
            Activation::ClampedSwiglu { limit, sharpness } => (4, limit, sharpness),
            Activation::SoftCap(limit) => (5, limit, 0.0),
            Activation::ClampedSilu { limit } => (6, limit, 0.0),
            Activation::Situ { cap, up_cap } => (7, cap, up_cap.unwrap_or(0.0)),
        };
        let arguments = Gating { rows: x.update(up), activation, limit, sharpness };
        self.kernels.gate.launch(&self.device, Grid::each_value(x.rows, x.cols), arguments)
    }

    /// Runs a kernel on each row of `picked`, with a row of `all` and a weight.
    pub(super) fn pick(
        &self,
        kernel: &Kernel<Picking>,
        [all, picked]: [&Rows; 2],
        picks: impl Iterator<Item = (usize, f32)>,
    ) -> Result<()> {
        let words = |(row, weight): (usize, f32)| {
            assert!(row < all.rows, "row {row} does not exist");
            [row as u32, weight.to_bits()]
        };
        let table: Vec<_> = picks.flat_map(words).collect();
        assert!(table.len() == 2 * picked.rows && all.cols == picked.cols);
        let (grid, cols) = (Grid::each_value(picked.rows, all.cols), all.cols as u32);
        let (all, picked, picks) = (all.address(), picked.address(), self.table(&table)?);
        kernel.launch(&self.device, grid, Picking { all, picked, picks, cols })
    }
}
