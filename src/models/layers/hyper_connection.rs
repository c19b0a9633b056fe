//! Manifold-constrained hyper-connections: how a block reads a residual of several streams, and how
//! its result joins them. Each row computes its own weights for both.

use crate::loader::{Loader, Name};
use crate::pass::{
    Buffer, COLLAPSED, HIDDEN, Norm, Pass, RESIDUAL, STREAM_WEIGHTS, Vector, Weight,
};
use queuellm_backend::Sinkhorn;
use queuellm_base::error::Result;

#[derive(Clone, Copy)]
pub struct HyperConnection {
    shape: Sinkhorn,
    /// Of all streams together.
    norm: Norm,
    projection: Weight,
    /// The scales and the biases of the logits.
    parameters: [Vector; 2],
}

impl HyperConnection {
    pub fn load(
        loader: &mut Loader,
        [projection, biases, scales]: [Name; 3],
        shape: Sinkhorn,
    ) -> Result<Self> {
        let residual = shape.streams * loader.config.hidden;
        Ok(Self {
            shape,
            norm: loader.unweighted_norm(residual),
            projection: loader.matrix(projection, &[shape.width(), residual])?,
            parameters: [
                loader.vector(scales, Sinkhorn::SCALES)?,
                loader.vector(biases, shape.width())?,
            ],
        })
    }

    /// Fills [`COLLAPSED`] with the block's input. It overwrites [`HIDDEN`].
    pub fn read(self, pass: &mut dyn Pass) -> Result<()> {
        pass.norm(RESIDUAL, self.norm, HIDDEN);
        pass.project(HIDDEN, &[(self.projection, STREAM_WEIGHTS)])?;
        pass.sinkhorn(STREAM_WEIGHTS, self.shape, self.parameters);
        pass.sum_streams(RESIDUAL, self.shape.streams, Some(STREAM_WEIGHTS), COLLAPSED);
        Ok(())
    }

    /// Mixes the streams, and adds the block's result to them.
    pub fn write(self, pass: &mut dyn Pass, result: Buffer) {
        pass.add_to_streams(RESIDUAL, result, STREAM_WEIGHTS, self.shape.update());
    }
}
