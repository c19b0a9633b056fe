//! Activations on the device.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::buffer::HostMemory;
use super::device::{Device, Memory};
use super::driver::Address;
use super::kernels::{Operation, RowOp};
use super::launches::Access;
use queuellm_base::error::Result;
use queuellm_base::memory::Region;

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

    /// An operation in place, with a block for each of these rows.
    pub fn op(&self, operation: Operation) -> RowOp {
        let (rows, cols) = (self.rows as u32, self.cols as u32);
        RowOp { out: self.address(), operation, rows, cols, ..RowOp::default() }
    }

    pub fn by_row(&self) -> Access {
        Access::by_row(self.address(), self.rows, 4 * self.cols)
    }

    pub fn anywhere(&self) -> Access {
        Access::anywhere(self.address(), 4 * self.rows * self.cols)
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
            0 => Ok(device.compute()?.finish()?),
            _ => Ok(device.compute()?.read(self.memory.address, bytes)?),
        })?;
        // SAFETY: any four bytes are an f32. The memory begins on a page, so all of it is aligned.
        Ok(unsafe { bytes.align_to().1 })
    }
}
