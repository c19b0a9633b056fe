//! The operations of hyper-connections.

use super::Mlx;
use super::kernel::Function;
use super::launch::{Access, LANES, NONE, threads_for};
use super::rows::Rows;
use crate::{MOST_STREAMS, Sinkhorn, StreamUpdate, Weighing};

impl Mlx {
    pub(super) fn balance(&self, x: &mut Rows, shape: Sinkhorn, [scales, biases]: [&Rows; 2]) {
        assert!(x.cols == shape.width() && shape.streams <= MOST_STREAMS);
        let mut launch = self.launch(Function::Sinkhorn);
        launch.pass(x.all(), Access::Update);
        launch.pass(scales.all().floats(0..Sinkhorn::SCALES), Access::Read);
        launch.pass(biases.all().floats(0..x.cols), Access::Read);
        launch.numbers([shape.streams, shape.iterations]).floats([shape.eps]);
        self.submit(launch, [1, x.rows, 1], LANES);
    }

    pub(super) fn sum(&self, x: &Rows, streams: usize, weights: Option<&Rows>, out: &mut Rows) {
        assert!(x.cols.is_multiple_of(streams) && weights.is_none_or(|it| it.cols >= streams));
        out.reshape(x.rows, x.cols / streams);
        let mut launch = self.launch(Function::SumStreams);
        launch.pass(x.all(), Access::Read).pass(out.all(), Access::Write);
        launch.pass(weights.map(|weights| weights.range(0..x.rows)), Access::Read);
        launch.numbers([out.cols, streams, weights.map_or(0, |weights| weights.cols)]);
        self.submit_by_columns(launch, [out.cols, x.rows, 1]);
    }

    pub(super) fn mix(&self, x: &mut Rows, [y, weights]: [&Rows; 2], update: StreamUpdate) {
        let streams = update.streams([x.cols, y.cols, weights.cols]);
        let mut launch = self.launch(Function::AddToStreams);
        launch.pass(x.all(), Access::Update).pass(y.range(0..x.rows), Access::Read);
        launch.pass(weights.range(0..x.rows), Access::Read);
        launch.numbers([
            y.cols,
            streams,
            weights.cols,
            update.gates,
            update.matrix.unwrap_or(NONE),
        ]);
        self.submit_by_columns(launch, [y.cols, x.rows, 1]);
    }

    pub(super) fn weigh(&self, x: &Rows, streams: usize, how: Weighing, out: &mut Rows) {
        assert!(x.cols.is_multiple_of(streams));
        out.reshape(x.rows, streams);
        let mut launch = self.launch(Function::WeighStreams);
        launch.pass(x.all(), Access::Read).pass(out.all(), Access::Update);
        launch.numbers([streams, x.cols / streams, usize::from(how == Weighing::Softmax)]);
        launch.floats([Weighing::LEAST_SUM]);
        self.submit(launch, [1, x.rows, 1], threads_for(streams * LANES));
    }
}
