//! Cuts matrices into bands, in the order in which a pass uses them.

use std::ops::Range;

use super::{BandSource, ExpertTraffic, Extents};
use queuellm_base::error::Result;
use queuellm_formats::{Tensor, WeightType};

/// Bands hold a multiple of this many rows where they can, which keeps kernels on whole tiles.
const ROW_MULTIPLE: usize = 64;

/// A weight matrix as a run of bands.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub ty: WeightType,
    pub rows: usize,
    pub cols: usize,
    /// As the file has it.
    pub tensor: Tensor,
    first_band: usize,
    band_rows: usize,
}

impl Matrix {
    pub fn band_ids(self) -> Range<usize> {
        self.first_band..self.first_band + self.rows.div_ceil(self.band_rows)
    }

    /// Each band, with the rows that it holds.
    pub fn bands(self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let starts = (0..self.rows).step_by(self.band_rows);
        (self.first_band..).zip(starts.map(move |row| row..self.rows.min(row + self.band_rows)))
    }

    /// Calls `visit` with one row's codes, scales and biases, without loading its band.
    pub fn read_row<Buffer>(
        self,
        source: &(impl BandSource<Buffer> + ?Sized),
        row: usize,
        visit: impl FnOnce([&[u8]; 3]),
    ) -> Result<()> {
        let (index, within) = (row / self.band_rows, row % self.band_rows);
        let first = row - within;
        let band = Extents::of(self.tensor, first..self.rows.min(first + self.band_rows));
        let mut places = band.parts_of(Extents::of(self.tensor, row..row + 1));
        // A draft holds its codes in another type than the file does.
        let row_bytes = self.ty.row_bytes(self.cols);
        places[0] = within * row_bytes..(within + 1) * row_bytes;
        let mut parts: [Vec<u8>; 3] = Default::default();
        for (part, place) in parts.iter_mut().zip(places).filter(|(_, place)| !place.is_empty()) {
            source.peek(self.first_band + index, place, &mut |bytes| part.extend(bytes))?;
        }
        visit(parts.each_ref().map(Vec::as_slice));
        Ok(())
    }
}

/// The routed experts of one layer.
#[derive(Clone)]
pub struct Mixture {
    /// Each expert's bands, which follow those of the one before.
    pub experts: Vec<Range<usize>>,
    /// How many experts a row chooses.
    pub used: usize,
}

impl Mixture {
    pub fn bands(&self) -> Range<usize> {
        self.experts[0].start..self.experts[self.experts.len() - 1].end
    }

    /// The share of rows that choose an expert, if routing is even.
    pub fn even_share(&self) -> f64 {
        self.used as f64 / self.experts.len() as f64
    }
}

/// Every band of a model. The first `cycle` are read in turn by each pass. Then come the tables that
/// are looked up, and last the routed experts.
#[derive(Clone)]
pub struct ReadPlan {
    band_bytes: usize,
    pub bands: Vec<Extents>,
    pub cycle: usize,
    pub mixtures: Vec<Mixture>,
}

impl ReadPlan {
    pub fn new(band_bytes: usize) -> Self {
        Self { band_bytes, bands: Vec::new(), cycle: 0, mixtures: Vec::new() }
    }

    pub fn band_bytes(&self) -> usize {
        self.band_bytes
    }

    pub fn first_expert_band(&self) -> usize {
        self.mixtures.first().map_or(self.bands.len(), |mixture| mixture.bands().start)
    }

    /// Adds the next matrix of the pass.
    pub fn add(&mut self, tensor: Tensor) -> Matrix {
        assert_eq!(self.cycle, self.bands.len(), "lookup tables come after the pass");
        let matrix = self.add_table(tensor);
        self.cycle = self.bands.len();
        matrix
    }

    /// Adds a matrix of which a pass needs only a few rows.
    pub fn add_table(&mut self, tensor: Tensor) -> Matrix {
        let Tensor { ty, rows, cols, .. } = tensor;
        let row_bytes = tensor.bytes().div_ceil(rows as u64) as usize;
        let most = (self.band_bytes / row_bytes).max(1);
        let multiple = ROW_MULTIPLE.min(1 << most.ilog2());
        // Bands of equal size, so that no small read trails the matrix.
        let count = rows.div_ceil(most - most % multiple);
        let band_rows = rows.div_ceil(count).next_multiple_of(multiple);
        let matrix = Matrix { ty, rows, cols, tensor, first_band: self.bands.len(), band_rows };
        self.bands.extend(matrix.bands().map(|(_, rows)| Extents::of(tensor, rows)));
        matrix
    }

    /// The size of a buffer that any band fits.
    pub fn buffer_len(&self) -> usize {
        self.bands.iter().map(|band| band.buffer_len()).max().unwrap_or(0)
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes_of(0..self.bands.len())
    }

    /// What a pass reads when nothing is resident, apart from routed experts.
    pub fn cycle_bytes(&self) -> u64 {
        self.bytes_of(0..self.cycle)
    }

    /// The weights that a pass of so many rows computes with, if routing is even.
    pub fn touched_bytes(&self, rows: usize) -> u64 {
        let routed = self.mixtures.iter().map(|mixture| {
            let spared = (1.0 - mixture.even_share()).powf(rows as f64);
            ((1.0 - spared) * self.bytes_of(mixture.bands()) as f64) as u64
        });
        self.cycle_bytes() + routed.sum::<u64>()
    }

    /// The share of rows that a routed expert gets, which is one if there are none.
    pub fn routed_share(&self) -> f64 {
        self.mixtures.first().map_or(1.0, Mixture::even_share)
    }

    /// With no expert in memory, and even routing.
    pub fn expert_traffic(&self) -> ExpertTraffic {
        let [all, row] = [usize::MAX, 1].map(|rows| self.touched_bytes(rows) - self.cycle_bytes());
        let routed_share = row as f64 / self.touched_bytes(1).max(1) as f64;
        ExpertTraffic { absent_bytes: all as f64, row_bytes: row as f64, routed_share }
    }

    /// Whether a pass of so many rows will use nearly every expert, so that they can be read before
    /// their router has run.
    pub fn is_wide(&self, rows: usize) -> bool {
        const ROWS_FOR_EACH_EXPERT: f64 = 8.0;
        !self.mixtures.is_empty() && rows as f64 * self.routed_share() >= ROWS_FOR_EACH_EXPERT
    }

    /// The bands of the cycle that lie on another disk than the one before.
    pub fn disk_changes<Disk: PartialEq>(&self, disk_of: impl Fn(usize) -> Disk) -> Vec<usize> {
        let disk = |band: usize| disk_of(self.bands[band].file());
        (1..self.cycle).filter(|&band| disk(band) != disk(band - 1)).collect()
    }

    pub fn bytes_of(&self, bands: Range<usize>) -> u64 {
        self.bands[bands].iter().map(|band| band.bytes() as u64).sum()
    }
}
