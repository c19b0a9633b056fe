//! Products with bands of weights: one launch for a band, which it reads where it lies.

use std::ops::Range;

use super::Mlx;
use super::kernel::Function;
use super::launch::{Access, LANES, MOST_THREADS, threads_for};
use super::memory::Buffer;
use super::rows::Rows;
use crate::{Band, HeadPart, HeadProduct};
use queuellm_base::error::Result;

// As `kernels/product.metal` has them.
const SLICES: usize = 8;
const STEP_COLS: usize = 64;
const GROUP_TOKENS: usize = 32;
const SIMDGROUP_ROWS: usize = 16;
const TRANSPOSED_TOKENS: usize = 16;

impl Mlx {
    /// Some rows of `x` give the same rows of `out`.
    pub(super) fn multiply(
        &self,
        (x, wanted): (&Rows, Range<usize>),
        band: &Band<'_, Buffer>,
        HeadProduct { from, weights: own, to, transposed }: HeadProduct,
        out: &mut Rows,
    ) -> Result<()> {
        let (tokens, rows) = (wanted.len(), band.rows.clone());
        let sides = if transposed { [own.len, band.cols] } else { [band.cols, own.len] };
        assert_eq!([from.len, to.len], sides);
        out.reshape(x.rows, from.heads_in(x.cols) * to.stride);
        let heads = rows.start / own.stride..rows.end.div_ceil(own.stride);
        let height = own.len.min(rows.len());

        let tile_rows = SIMDGROUP_ROWS * MOST_THREADS / LANES;
        let tiles = [tokens.div_ceil(GROUP_TOKENS), height.div_ceil(tile_rows), heads.len()];
        let (function, groups, threads) = if transposed {
            let threads = threads_for(to.len.div_ceil(STEP_COLS) * LANES);
            let across = to.len.div_ceil(threads / LANES * STEP_COLS);
            let groups = [tokens.div_ceil(TRANSPOSED_TOKENS), across, heads.len()];
            (Function::MultiplyTransposed, groups, threads)
        } else if tokens >= GROUP_TOKENS
            && tiles.iter().product::<usize>() >= self.busy_groups.get()
        {
            (Function::MultiplyTiles, tiles, MOST_THREADS)
        } else {
            let slices = from.len.div_ceil(from.len.div_ceil(SLICES * STEP_COLS) * STEP_COLS);
            let groups = [tiles[0], height.div_ceil(SIMDGROUP_ROWS), heads.len()];
            (Function::Multiply, groups, slices * LANES)
        };

        let mut launch = self.launch_on(function, band)?;
        launch.pass(x.range(wanted.clone()), Access::Address);
        launch.pass(out.range(wanted.clone()), Access::Address);
        for HeadPart { stride, start, len } in [from, own, to] {
            launch.numbers([stride, start, len]);
        }
        launch.numbers([tokens, x.cols, out.cols, rows.start, rows.end]);
        for head in heads {
            let (all, inputs, outputs) = (own.of(head), from.of(head), to.of(head));
            let [first, end] =
                [rows.start, rows.end].map(|it| it.clamp(all.start, all.end) - all.start);
            let (inputs, outputs) = match transposed {
                true => (inputs.start + first..inputs.start + end, outputs),
                false => (inputs, outputs.start + first..outputs.start + end),
            };
            let goes_on = transposed && first > 0;
            launch.touch([x.block(wanted.clone(), inputs)], Access::Read);
            launch.touch(
                [out.block(wanted.clone(), outputs)],
                if goes_on { Access::Update } else { Access::Write },
            );
        }
        self.submit(launch, groups, threads);
        Ok(())
    }
}
