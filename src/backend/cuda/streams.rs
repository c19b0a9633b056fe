//! Launches the operations of hyper-connections.

use super::driver::Grid;
use super::kernels::{Balancing, Streams, WARP};
use super::{Cuda, Rows};
use crate::{Sinkhorn, StreamUpdate};
use queuellm_base::error::Result;

const NO_MATRIX: u32 = !0;

fn arguments(x: &Rows, y: &Rows, weights: Option<&Rows>) -> Streams {
    assert!(x.rows == y.rows && weights.is_none_or(|weights| weights.rows == x.rows));
    Streams {
        x: x.address(),
        y: y.address(),
        weights: weights.map_or(0, Rows::address),
        cols: y.cols as u32,
        streams: (x.cols / y.cols) as u32,
        weight_cols: weights.map_or(0, |weights| weights.cols as u32),
        gates: 0,
        matrix: NO_MATRIX,
    }
}

impl Cuda {
    pub(super) fn balance_streams(
        &self,
        x: &mut Rows,
        shape: Sinkhorn,
        [scales, biases]: [&Rows; 2],
    ) -> Result<()> {
        assert!(
            x.cols == shape.width() && biases.cols == x.cols && scales.cols == Sinkhorn::SCALES
        );
        let grid = Grid::each_item(WARP * x.rows);
        let arguments = Balancing {
            x: x.address(),
            scales: scales.address(),
            biases: biases.address(),
            rows: x.rows as u32,
            streams: shape.streams as u32,
            iterations: shape.iterations as u32,
            eps: shape.eps,
        };
        self.kernels.sinkhorn.launch(&self.device, grid, arguments)
    }

    pub(super) fn collapse_streams(
        &self,
        x: &Rows,
        streams: usize,
        weights: Option<&Rows>,
        out: &mut Rows,
    ) -> Result<()> {
        assert!(x.cols.is_multiple_of(streams) && weights.is_none_or(|it| streams <= it.cols));
        out.reshape(x.rows, x.cols / streams);
        let grid = Grid::each_value(out.rows, out.cols);
        self.kernels.sum_streams.launch(&self.device, grid, arguments(x, out, weights))
    }

    pub(super) fn update_streams(
        &self,
        x: &mut Rows,
        y: &Rows,
        weights: &Rows,
        update: StreamUpdate,
    ) -> Result<()> {
        let arguments = Streams {
            streams: update.streams([x.cols, y.cols, weights.cols]) as u32,
            gates: update.gates as u32,
            matrix: update.matrix.map_or(NO_MATRIX, |matrix| matrix as u32),
            ..arguments(x, y, Some(weights))
        };
        let grid = Grid::each_value(y.rows, y.cols);
        self.kernels.add_to_streams.launch(&self.device, grid, arguments)
    }
}
