//! Work that is held back so that it can share a launch with what follows: a run of operations on rows,
//! or products with one operand. For a resident model and few rows, launches are what takes the time.

use std::ops::Range;

use super::driver::{Address, Grid, Stream};
use super::kernels::{Kernels, MOST_ROW_OPS, RowOp, RowOps, TABLE_WORDS, WARP};
use super::product_group::ProductGroup;
use queuellm_base::error::Result;

/// Bytes that an operation reads or writes.
#[derive(Clone)]
pub struct Access {
    bytes: Range<Address>,
    /// Set if block `i` keeps to the `i`th run of so many bytes.
    row_bytes: Option<usize>,
    writes: bool,
}

impl Access {
    pub fn by_row(start: Address, rows: usize, row_bytes: usize) -> Self {
        Self { row_bytes: Some(row_bytes), ..Self::anywhere(start, rows * row_bytes) }
    }

    pub fn anywhere(start: Address, len: usize) -> Self {
        Self { bytes: start..start + len as u64, row_bytes: None, writes: false }
    }

    pub fn written(self) -> Self {
        Self { writes: true, ..self }
    }

    /// Whether one block could touch what another writes.
    fn races_with(&self, other: &Self) -> bool {
        let overlaps = self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end;
        let has_same_rows = self.row_bytes.is_some()
            && (self.bytes.start, self.row_bytes) == (other.bytes.start, other.row_bytes);
        overlaps && (self.writes || other.writes) && !has_same_rows
    }
}

/// At most one of the two kinds at a time.
#[derive(Default)]
pub struct Pending {
    ops: Vec<RowOp>,
    words: Vec<u32>,
    /// Each with its operation's number of blocks.
    accesses: Vec<(Access, u32)>,
    pub products: Option<ProductGroup>,
}

impl Pending {
    pub fn can_take(&self, op: &RowOp, words: &[u32], accesses: &[Access]) -> bool {
        let races = |(earlier, blocks): &(Access, u32)| {
            op.rows.max(*blocks) > 1 && accesses.iter().any(|it| it.races_with(earlier))
        };
        self.products.is_none()
            && self.ops.len() < MOST_ROW_OPS
            && self.words.len() + words.len() <= TABLE_WORDS
            && !self.accesses.iter().any(races)
    }

    pub fn add(&mut self, mut op: RowOp, words: &[u32], accesses: &[Access]) {
        op.first_word = self.words.len() as u32;
        self.words.extend(words);
        self.accesses.extend(accesses.iter().map(|access| (access.clone(), op.rows)));
        self.ops.push(op);
    }

    pub fn launch(&mut self, kernels: &Kernels, stream: &Stream) -> Result<()> {
        if let Some(products) = self.products.take() {
            return products.launch(kernels, stream);
        }
        let Some(rows) = self.ops.iter().map(|op| op.rows as usize).max() else { return Ok(()) };
        let cols = self.ops.iter().map(|op| op.cols as usize).fold(0, usize::max);
        // Smaller blocks hide each other's barriers, once there are enough of them.
        let most_warps = if rows > 4 * stream.multiprocessors() { 8 } else { 32 };
        let threads = WARP * cols.div_ceil(4 * WARP).clamp(1, most_warps);

        let (ops, count) = ([RowOp::default(); MOST_ROW_OPS], self.ops.len() as u32);
        let mut all = RowOps { ops, count, words: [0; TABLE_WORDS] };
        all.ops[..self.ops.len()].copy_from_slice(&self.ops);
        all.words[..self.words.len()].copy_from_slice(&self.words);
        self.ops.clear();
        self.words.clear();
        self.accesses.clear();
        let grid = Grid { blocks: [rows, 1, 1], threads, shared_bytes: 4 * WARP };
        kernels.row_ops.launch_on(stream, grid, all)
    }
}
