//! Bands that are all in memory, as a draft model's are.

use std::ops::{Deref, Range};

use super::BandSource;
use crate::error::Result;

/// One buffer holds them all, so that small matrices share huge pages too.
pub struct Resident<Buffer> {
    pub buffer: Buffer,
    /// Where each band begins.
    pub starts: Vec<usize>,
}

impl<Buffer: Deref<Target = [u8]>> BandSource<Buffer> for Resident<Buffer> {
    fn visit(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>,
    ) -> Result<()> {
        visit(&self.buffer, self.starts[band])
    }

    fn peek(&self, band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        visit(&self.buffer[self.starts[band]..][bytes]);
        Ok(())
    }
}
