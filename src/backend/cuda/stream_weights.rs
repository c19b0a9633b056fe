//! A weight for each stream of a row, from the stream's sum.

use super::driver::Grid;
use super::kernels::{StreamWeighing, WARP};
use super::{Cuda, Rows};
use crate::Weighing;
use queuellm_base::error::Result;

impl Cuda {
    pub(super) fn weigh(
        &self,
        x: &Rows,
        streams: usize,
        how: Weighing,
        out: &mut Rows,
    ) -> Result<()> {
        assert!(x.cols.is_multiple_of(streams));
        let warps = streams.min(32);
        let grid =
            Grid { blocks: [x.rows, 1, 1], threads: warps * WARP, shared_bytes: 4 * streams };
        let arguments = StreamWeighing {
            x: x.address(),
            out: out.reshape(x.rows, streams),
            streams: streams as u32,
            width: (x.cols / streams) as u32,
            is_softmax: (how == Weighing::Softmax).into(),
            least_sum: Weighing::LEAST_SUM,
        };
        self.kernels.weigh_streams.launch(&self.device, grid, arguments)
    }
}
