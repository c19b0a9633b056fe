//! Products with a small matrix for each head, and copies of parts of heads.

use super::buffer::Buffer;
use super::driver::Grid;
use super::kernels::{self, WARP};
use super::{Cuda, Rows};
use crate::{Band, HeadPart, HeadProduct};
use queuellm_base::error::Result;

/// The tokens that a block takes in a product with heads.
const HEAD_TOKENS: usize = 8;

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
        let (heads, token_sets) = (x.cols / from.stride, x.rows.div_ceil(HEAD_TOKENS));
        assert!(across.len == band.cols && along.len == weight_rows.len);
        assert!(band.rows.end <= heads * weight_rows.stride);
        let out_cols = heads * to.stride;
        let out = out.reshape(x.rows, out_cols);
        self.with_band(band, |arrived| {
            for rows in arrived.pieces(arrived.expandable_rows()) {
                let (first, end) = (band.rows.start + rows.start, band.rows.start + rows.end);
                let weights = self.expand(&arrived, rows)?;
                let (kernel, grid) = if transposed {
                    let heads = end.div_ceil(weight_rows.stride) - first / weight_rows.stride;
                    let grid = Grid::each_item(to.len);
                    let blocks = [heads, token_sets, grid.blocks[0]];
                    (&self.kernels.head_product_transposed, Grid { blocks, ..grid })
                } else {
                    let grid = Grid::each_item(WARP * (end - first));
                    let blocks = [grid.blocks[0], token_sets, 1];
                    (&self.kernels.head_product, Grid { blocks, ..grid })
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
                };
                kernel.launch(&self.device, grid, arguments)?;
            }
            Ok(())
        })
    }
}
