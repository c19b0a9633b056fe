//! Weights as bands of bytes: where they lie, how they are read, and which of them stay in memory.

mod extents;
mod files;
mod plan;
mod resident;
mod shelf;
mod streamer;
mod throttle;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use extents::Extents;
pub use files::{Extent, IoChoice, WeightFiles};
pub use plan::{Matrix, ReadPlan};
pub use resident::Resident;
pub use streamer::{Streamer, StreamerSettings};

use crate::error::Result;

/// Makes the page-aligned buffers that bands are read into.
pub type Allocator<Buffer> = Box<dyn Fn(usize) -> Result<Buffer> + Send + Sync>;

/// Hands out the bands of a [`ReadPlan`].
pub trait BandSource<Buffer> {
    /// Calls `visit` with the buffer that holds a band, and the band's start in it.
    fn visit(&self, band: usize, visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>)
    -> Result<()>;

    /// Calls `visit` with a few bytes of one part of a band, without loading the rest of it. They
    /// count from the band's start.
    fn peek(&self, band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()>;
}

/// What it took to supply some bands.
#[derive(Debug, Clone, Default)]
pub struct Supply {
    pub read_bytes: u64,
    /// Bytes that were in memory from an earlier pass.
    pub pinned_bytes: u64,
    /// Time that compute waited.
    pub stall: Duration,
    /// From the start of the first read to the end of the last.
    pub reading: Option<Range<Instant>>,
}

#[cfg(test)]
mod tests;
