//! Attention over earlier layers' residuals. Layers come in blocks, and each block adds to a stream of
//! its own. A layer reads a weighted mean of the embedding, the finished streams and the current one.

use crate::loader::{Loader, Name};
use crate::pass::{Buffer, COLLAPSED, INTERMEDIATE, Norm, Pass, RESIDUAL, STREAM_WEIGHTS};
use queuellm_backend::{HeadPart, Weighing};
use queuellm_base::error::Result;

/// How a model's layers share the streams. The first stream keeps the embedding.
#[derive(Clone, Copy)]
pub struct ResidualBlocks {
    pub hidden: usize,
    pub layers: usize,
    pub block_layers: usize,
}

impl ResidualBlocks {
    pub const MOST_STREAMS: usize = 64;

    pub fn streams(self) -> usize {
        self.streams_after(self.layers)
    }

    /// How many streams so many layers have written to, with the embedding's.
    pub fn streams_after(self, layers: usize) -> usize {
        1 + layers.div_ceil(self.block_layers)
    }

    /// Some streams of the residual.
    fn part(self, first: usize, count: usize) -> HeadPart {
        let hidden = self.hidden;
        HeadPart { stride: self.streams() * hidden, start: first * hidden, len: count * hidden }
    }

    /// Adds a result to the stream of its layer's block, or begins the stream with it.
    pub fn write(self, pass: &mut dyn Pass, layer: usize, result: Buffer, begins: bool) {
        let (own, whole) =
            (self.part(layer / self.block_layers + 1, 1), HeadPart::whole(self.hidden));
        if !begins {
            pass.copy_heads(RESIDUAL, own, whole, INTERMEDIATE[0]);
            pass.add(result, INTERMEDIATE[0]);
        }
        pass.copy_heads(result, whole, own, RESIDUAL);
    }
}

#[derive(Clone, Copy)]
pub struct ResidualAttention {
    streams: usize,
    part: HeadPart,
    /// A stream's score is the sum of what this makes of it.
    scorer: Norm,
}

impl ResidualAttention {
    /// Over the first `streams`. The scorer's weights are a norm's, times those of a projection to one
    /// value. A file without that projection has the product.
    pub fn load(
        loader: &mut Loader,
        [norm, projection]: [Name; 2],
        blocks: ResidualBlocks,
        streams: usize,
    ) -> Result<Self> {
        let scorer = loader.norm(norm, blocks.hidden)?;
        if loader.is_named(projection) {
            let factors = loader.squeezed(projection, &[1, blocks.hidden])?;
            loader.multiply_by(scorer.weight, factors);
        }
        Ok(Self { streams, part: blocks.part(0, streams), scorer })
    }

    /// Fills [`COLLAPSED`] from the streams of `x`.
    pub fn read(self, pass: &mut dyn Pass, x: Buffer) {
        let [streams, terms] = INTERMEDIATE;
        pass.copy_heads(x, self.part, HeadPart::whole(self.part.len), streams);
        pass.norm(streams, self.scorer, terms);
        pass.weigh_streams(terms, self.streams, Weighing::Softmax, STREAM_WEIGHTS);
        pass.sum_streams(streams, self.streams, Some(STREAM_WEIGHTS), COLLAPSED);
    }
}
