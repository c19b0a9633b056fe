//! Bands that are all in memory, as a draft model's are.

use std::ops::{Deref, Range};

use super::BandSource;
use queuellm_base::error::Result;
use queuellm_base::memory::Reservation;

/// One buffer holds them all, so that small matrices share huge pages too.
pub struct Resident<Buffer> {
    pub buffer: Buffer,
    /// Where each band begins.
    pub starts: Vec<usize>,
    /// A copy in a device's own memory, which products use instead.
    pub on_device: Option<(Buffer, Reservation)>,
}

impl<Buffer: Deref<Target = [u8]>> BandSource<Buffer> for Resident<Buffer> {
    fn visit(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>,
    ) -> Result<()> {
        visit(self.on_device.as_ref().map_or(&self.buffer, |(copy, _)| copy), self.starts[band])
    }

    fn peek(&self, band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        visit(&self.buffer[self.starts[band]..][bytes]);
        Ok(())
    }
}
