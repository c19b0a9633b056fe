//! The disks' queues, and weights as bands of bytes: where they lie, how they are read, and which of
//! them stay in memory.

mod benchmark;
mod checksums;
mod copies;
mod depth;
mod device;
mod disks;
mod experts;
mod extents;
mod files;
mod memory_split;
mod plan;
mod queue;
mod resident;
mod scheduling;
mod stats;
mod streamer;
mod table;
mod throttle;
mod weight_cache;
mod weight_file;

use std::ops::Range;

pub use benchmark::DiskBenchmark;
pub use copies::Mirrors;
pub use device::{DeviceMemory, Placing};
pub use disks::{DiskShare, measure_disks, read_ahead_for, spans_disks};
pub use experts::{Demand, ExpertTraffic, Guess, PopularityFile, Routing};
pub use extents::Extents;
pub use files::{Extent, IoChoice, WeightFiles};
pub use memory_split::Forecast;
pub use plan::{Matrix, Mixture, ReadPlan};
pub use queue::{DiskQueues, Priority, READER_STACK_BYTES, ReadRequest, ReaderThreads};
pub use resident::Resident;
pub use stats::LoadStats;
pub use streamer::{HeadBands, HeadPlan, Streamer, StreamerSettings};
pub use table::{Table, TableRows};

use queuellm_base::error::Result;

/// Makes the page-aligned buffers that bands are read into.
pub type Allocator<Buffer> = Box<dyn Fn(usize) -> Result<Buffer> + Send + Sync>;

/// A buffer, and where a band starts in it.
pub type HeldBand<Buffer> = (std::sync::Arc<Buffer>, usize);

/// Hands out the bands of a [`ReadPlan`].
pub trait BandSource<Buffer> {
    /// Calls `visit` with the buffer that holds a band, and the band's start in it.
    fn visit(&self, band: usize, visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>)
    -> Result<()>;

    /// As [`BandSource::visit`], for a band that will be visited again at once. Unless it stays in memory
    /// anyway, this returns its buffer and start, whose memory is then the caller's to account for.
    fn visit_and_hold(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>,
    ) -> Result<Option<HeldBand<Buffer>>> {
        self.visit(band, visit).map(|()| None)
    }

    /// Calls `visit` with a few bytes of one part of a band, without loading the rest of it. They
    /// count from the band's start.
    fn peek(&self, band: usize, bytes: Range<usize>, visit: &mut dyn FnMut(&[u8])) -> Result<()>;

    /// Visits a band ahead of its turn, if it is in memory. False if it is not.
    fn visit_if_loaded(
        &self,
        band: usize,
        visit: &mut dyn FnMut(&Buffer, usize) -> Result<()>,
    ) -> Result<bool> {
        self.visit(band, visit).map(|()| true)
    }

    /// Counts reads of the model's files that were no band's.
    fn count_reads(&self, _reads: LoadStats) {}

    /// Starts reading the experts that `rows` rows have chosen, each of which will be visited once.
    /// They are read in ascending order, so visit one out of order only if it is already in memory.
    fn request_experts(&self, _mixture: usize, _rows: usize, _demands: &[Demand]) {}

    /// Offers idle disk time to the experts that later layers will probably request, in this order.
    fn expect_experts(&self, _guesses: &[Guess]) {}

    /// Whether an expert can be visited without waiting.
    fn has_expert(&self, _mixture: usize, _expert: usize) -> bool {
        true
    }

    /// Whether any of a mixture's experts would have to be read.
    fn lacks_experts(&self, _mixture: usize) -> bool {
        false
    }
}

#[cfg(test)]
mod tests;
