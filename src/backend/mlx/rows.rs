//! Activations, and the operations that work a row at a time.

use std::ops::Range;

use super::Mlx;
use super::kernel::Function;
use super::launch::{Access, Launch, threads_for, word};
use super::memory::{Memory, View};
use crate::Activation;
use crate::activation::GELU;
use queuellm_formats::RopePairing;

/// As `EACH_COLUMN` has it.
const THREAD_COLS: usize = 4;

pub struct Rows {
    pub(super) memory: Memory,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

impl Rows {
    pub(super) fn reshape(&mut self, rows: usize, cols: usize) {
        assert!(4 * rows * cols <= self.memory.all().len, "over capacity");
        (self.rows, self.cols) = (rows, cols);
    }

    pub(super) fn all(&self) -> View<'_> {
        self.range(0..self.rows)
    }

    pub(super) fn range(&self, rows: Range<usize>) -> View<'_> {
        assert!(rows.end <= self.rows, "rows {rows:?} of {}", self.rows);
        self.memory.all().floats(rows.start * self.cols..rows.end * self.cols)
    }

    pub(super) fn row(&self, row: usize) -> View<'_> {
        self.range(row..row + 1)
    }

    /// These columns of every row.
    pub(super) fn columns(&self, cols: Range<usize>) -> View<'_> {
        self.block(0..self.rows, cols)
    }

    pub(super) fn block(&self, rows: Range<usize>, cols: Range<usize>) -> View<'_> {
        self.range(rows.clone()).repeated(4 * cols.start..4 * cols.end, 4 * self.cols, rows.len())
    }

    /// The values, once the GPU has finished with them.
    pub(super) fn values(&mut self) -> &mut [f32] {
        &mut self.memory.floats()[..self.rows * self.cols]
    }

    /// From one row of `other` to the next beside these, if one row of it may serve them all.
    fn stride_of(&self, other: &Self) -> usize {
        assert!(other.cols == self.cols && (other.rows == self.rows || other.rows == 1));
        if other.rows == 1 { 0 } else { other.cols }
    }
}

impl Mlx {
    /// For a kernel that has the columns in x, and whatever else in y and z.
    pub(super) fn submit_by_columns(&self, launch: Launch, [cols, y, z]: [usize; 3]) {
        let threads = threads_for(cols.div_ceil(THREAD_COLS));
        self.submit(launch, [cols.div_ceil(THREAD_COLS * threads), y, z], threads);
    }

    pub(super) fn normalize(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        out.reshape(x.rows, x.cols);
        let (mut launch, cols) = (self.launch(Function::RmsNorm), weight.cols);
        assert!(x.cols.is_multiple_of(cols));
        launch.pass(x.all(), Access::Read).pass(weight.row(0), Access::Read);
        launch.pass(out.all(), Access::Write).numbers([cols]).floats([eps]);
        self.submit(launch, [1, x.rows * x.cols / cols, 1], threads_for(cols / THREAD_COLS));
    }

    pub(super) fn subtract_means(&self, x: &mut Rows) {
        let mut launch = self.launch(Function::Center);
        launch.pass(x.all(), Access::Update).numbers([x.cols]);
        self.submit(launch, [1, x.rows, 1], threads_for(x.cols / THREAD_COLS));
    }

    pub(super) fn rotate(&self, x: &mut Rows, angles: &Rows, dim: usize, pairing: RopePairing) {
        let (heads, pairs) = (x.cols / dim, angles.cols / 2);
        assert!(x.cols.is_multiple_of(dim) && angles.cols == 2 * pairs && angles.cols <= dim);
        let (stride, partner) = match pairing {
            RopePairing::Halves => (1, pairs),
            RopePairing::Adjacent => (2, 1),
        };
        let mut launch = self.launch(Function::Rope);
        launch.pass(x.all().repeated(0..4 * angles.cols, 4 * dim, x.rows * heads), Access::Update);
        launch.pass(angles.range(0..x.rows), Access::Read);
        launch.numbers([heads, dim, pairs, stride, partner]);
        self.submit_by_columns(launch, [heads * pairs, x.rows, 1]);
    }

    pub(super) fn activate(&self, x: &mut Rows, activation: Activation, up: Option<&Rows>) {
        // In the order of the kernel's enum.
        let (kind, numbers) = match activation {
            Activation::Identity => (0, [0.0; 2]),
            Activation::Silu => (1, [0.0; 2]),
            Activation::GeluTanh => (2, GELU),
            Activation::Sigmoid => (3, [0.0; 2]),
            Activation::Situ { cap, up_cap } => (4, [cap, up_cap.unwrap_or(0.0)]),
            Activation::ClampedSwiglu { limit, sharpness } => (5, [limit, sharpness]),
            Activation::ClampedSilu { limit } => (6, [limit, 0.0]),
            Activation::SoftCap(cap) => (7, [cap, 0.0]),
        };
        let mut launch = self.launch(Function::Gate);
        launch.pass(x.all(), Access::Update).pass(up.map(Rows::all), Access::Read);
        launch.numbers([x.cols, up.map_or(0, |up| x.stride_of(up)), kind]).floats(numbers);
        self.submit_by_columns(launch, [x.cols, x.rows, 1]);
    }

    pub(super) fn add_all(&self, x: &mut Rows, y: &Rows) {
        let mut launch = self.launch(Function::AddRows);
        launch.pass(x.all(), Access::Update).pass(y.all(), Access::Read);
        launch.numbers([x.cols, x.stride_of(y)]);
        self.submit_by_columns(launch, [x.cols, x.rows, 1]);
    }

    /// A row that is named again gets its terms in order.
    pub(super) fn add_to_rows(&self, x: &mut Rows, y: &Rows, rows: &[usize], weights: &[f32]) {
        assert!(x.cols == y.cols && weights.len() == rows.len());
        let mut order = Vec::from_iter(0..rows.len());
        order.sort_by_key(|&term| rows[term]);
        let (mut launch, mut end) = (self.launch(Function::AddTerms), 0);
        let terms = launch.list(&order, |_, &term| [word(term), weights[term].to_bits()]);
        let by_row = || order.chunk_by(|&a, &b| rows[a] == rows[b]);
        let sums = launch.list(by_row(), |launch, own| {
            launch.address(x.row(rows[own[0]]), Access::Update);
            end += own.len();
            [rows[own[0]], end - own.len(), end].map(word)
        });
        launch.pass(x.all(), Access::Address).pass(y.range(0..rows.len()), Access::Read);
        launch.numbers([x.cols, sums, terms]);
        self.submit_by_columns(launch, [x.cols, by_row().count(), 1]);
    }
}
