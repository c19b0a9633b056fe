//! Packs the bands of experts into pieces: what one buffer holds, and one reader fetches.

use std::ops::Range;

use crate::memory::Region;
use crate::stream::ReadPlan;

/// Buffers that the budget always has: one being computed and two being read.
const FIRM_BUFFERS: u64 = 3;

/// Neighbouring bands of one expert. A small expert is one piece, and is cached or evicted whole.
pub struct Piece {
    pub bands: Range<usize>,
    pub mixture: usize,
    pub expert: usize,
    /// Of weights.
    pub bytes: usize,
    pub buffer_len: usize,
}

pub struct Layout {
    /// In the order of their bands, which is the order in which a layer computes them.
    pub pieces: Vec<Piece>,
    /// For each mixture, the first piece of each expert and the end of the last.
    bounds: Vec<Vec<usize>>,
    /// What the largest piece's buffer adds to the resident set.
    pub largest_footprint: u64,
}

impl Layout {
    pub fn new(plan: &ReadPlan) -> Self {
        let (mut pieces, mut bounds) = (Vec::<Piece>::new(), Vec::new());
        for (mixture, layer) in plan.mixtures.iter().enumerate() {
            let mut starts = vec![pieces.len()];
            for (expert, bands) in layer.experts.iter().enumerate() {
                for band in bands.clone() {
                    let extents = plan.bands[band];
                    let (bytes, buffer_len) = (extents.bytes(), extents.buffer_len());
                    match pieces.last_mut() {
                        Some(open)
                            if band > bands.start && open.bytes + bytes <= plan.band_bytes() =>
                        {
                            open.bands.end += 1;
                            open.bytes += bytes;
                            open.buffer_len += buffer_len;
                        }
                        _ => {
                            let bands = band..band + 1;
                            pieces.push(Piece { bands, mixture, expert, bytes, buffer_len });
                        }
                    }
                }
                starts.push(pieces.len());
            }
            bounds.push(starts);
        }
        pieces.shrink_to_fit();
        let largest_footprint = pieces.iter().map(Piece::footprint).max().unwrap_or(0);
        Self { pieces, bounds, largest_footprint }
    }

    pub fn of_expert(&self, mixture: usize, expert: usize) -> Range<usize> {
        self.bounds[mixture][expert]..self.bounds[mixture][expert + 1]
    }

    /// The piece that holds a band.
    pub fn of_band(&self, band: usize) -> usize {
        self.pieces.partition_point(|piece| piece.bands.end <= band)
    }

    /// The buffers that need no spare memory.
    pub fn firm_buffer_bytes(&self) -> u64 {
        FIRM_BUFFERS * self.largest_footprint
    }

    /// Those buffers, this table, and each expert's popularity.
    pub fn firm_bytes(&self) -> u64 {
        self.firm_buffer_bytes() + (self.pieces.len() * (size_of::<Piece>() + 16)) as u64
    }

    /// The spare memory in which so many pieces fit.
    pub fn spare_for(&self, pieces: usize) -> u64 {
        (pieces as u64).saturating_sub(FIRM_BUFFERS) * self.largest_footprint
    }

    /// The memory in which every expert fits.
    pub fn total_footprint(&self) -> u64 {
        self.pieces.iter().map(Piece::footprint).sum()
    }
}

impl Piece {
    pub fn footprint(&self) -> u64 {
        footprint(self.buffer_len)
    }
}

/// A buffer, with the cache's record of it.
pub fn footprint(buffer_len: usize) -> u64 {
    Region::footprint(buffer_len) + 384
}
