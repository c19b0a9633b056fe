//! Products with a small matrix for each head, and copies of parts of heads.

use super::buffer::Buffer;
use super::driver::Grid;
use super::kernels::{self, WARP};
use super::{Cuda, Rows};
use crate::{Band, HeadPart, HeadProduct};
use queuellm_base::error::Result;

/// A warp of `add_dots` multiplies so many rows of f32 by so many of f16, so many columns at a time.
const DOT_TOKENS: usize = 16;
pub(super) const DOT_ROWS: usize = 64;
pub(super) const DOT_STEP: usize = 32;
/// A warp of a transposed product takes so many tokens by so many columns, and stages so many rows.
const TRANSPOSED_TOKENS: usize = 8;
const TRANSPOSED_COLS: usize = 128;
const TRANSPOSED_STEP: usize = 16;

impl Grid {
    /// So many warps for each `x` and `z`. Four make a block, so that what they all read is fetched once.
    pub(super) fn of_warps(x: usize, warps: usize, z: usize) -> Self {
        let together = warps.clamp(1, 4);
        Self { blocks: [x, warps.div_ceil(together), z], threads: together * WARP, shared_bytes: 0 }
    }
}

/// Whether it begins at a multiple of 16 bytes in every head, and is a multiple of `step` long.
fn is_aligned(HeadPart { stride, start, len }: HeadPart, step: usize) -> bool {
    stride.is_multiple_of(4) && start.is_multiple_of(4) && len.is_multiple_of(step)
}

fn words(HeadPart { stride, start, len }: HeadPart) -> kernels::HeadPart {
    assert!(start + len <= stride);
    [stride, start, len].map(|value| value as u32)
}

impl Cuda {
    pub(super) fn multiply_heads(
        &self,
        x: &Rows,
        band: &Band<'_, Buffer>,
        map: HeadProduct,
        out: &mut Rows,
    ) -> Result<()> {
        let HeadProduct { from, weights: weight_rows, to, transposed } = map;
        let (across, along) = if transposed { (to, from) } else { (from, to) };
        let heads = from.heads_in(x.cols);
        assert!(across.len == band.cols && along.len == weight_rows.len);
        assert!(band.rows.end <= heads * weight_rows.stride);
        let out_cols = heads * to.stride;
        let out = out.reshape(x.rows, out_cols);
        self.with_band(band, |arrived| {
            for rows in arrived.pieces(arrived.expandable_rows()) {
                let (first, end) = (band.rows.start + rows.start, band.rows.start + rows.end);
                let weights = self.expand(&arrived, rows)?;
                let heads = end.div_ceil(weight_rows.stride) - first / weight_rows.stride;
                let (kernel, grid, is_aligned) = if transposed {
                    let warps = x.rows.div_ceil(TRANSPOSED_TOKENS);
                    let mut grid = Grid::of_warps(to.len.div_ceil(TRANSPOSED_COLS), warps, heads);
                    grid.shared_bytes =
                        4 * TRANSPOSED_TOKENS * TRANSPOSED_STEP * grid.threads / WARP;
                    (&self.kernels.head_product_transposed, grid, is_aligned(to, 4))
                } else {
                    let row_sets = weight_rows.len.min(end - first).div_ceil(DOT_ROWS);
                    let grid = Grid::of_warps(row_sets, x.rows.div_ceil(DOT_TOKENS), heads);
                    (&self.kernels.head_product, grid, is_aligned(from, DOT_STEP))
                };
                let arguments = kernels::HeadProduct {
                    x: x.address(),
                    weights: weights.parts[0],
                    out,
                    from: words(from),
                    weight_rows: words(weight_rows),
                    to: words(to),
                    tokens: x.rows as u32,
                    x_cols: x.cols as u32,
                    weight_cols: weights.cols,
                    out_cols: out_cols as u32,
                    first_row: first as u32,
                    end_row: end as u32,
                    is_aligned: is_aligned.into(),
                };
                kernel.launch(&self.device, grid, arguments)?;
            }
            Ok(())
        })
    }
}
