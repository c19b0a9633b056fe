//! Manifold-constrained hyper-connections: how a block reads a residual of several streams, and how
//! its result joins them. Each row computes its own weights for both.

use crate::loader::{Loader, Name};
use crate::pass::{
    Buffer, COLLAPSED, HIDDEN, INTERMEDIATE, Layer, Norm, Pass, RESIDUAL, STREAM_WEIGHTS, Vector,
    Weight,
};
use queuellm_backend::{Activation, Sinkhorn};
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

    /// One that only reads, after the last layer. It takes [`HIDDEN`] to [`COLLAPSED`].
    pub fn load_last(
        loader: &mut Loader,
        [projection, biases, scale]: [Name; 3],
        Sinkhorn { streams, eps, .. }: Sinkhorn,
    ) -> Result<Layer> {
        let residual = streams * loader.config.hidden;
        let norm = loader.unweighted_norm(residual);
        let projection = loader.matrix(projection, &[streams, residual])?;
        let (scale, biases) = (loader.scalar(scale, streams)?, loader.vector(biases, streams)?);
        let eps = loader.constant(streams, eps);
        Ok(Box::new(move |pass| {
            pass.norm(HIDDEN, norm, INTERMEDIATE[0]);
            pass.project(INTERMEDIATE[0], &[(projection, STREAM_WEIGHTS)])?;
            pass.multiply(STREAM_WEIGHTS, scale);
            pass.add_bias(STREAM_WEIGHTS, biases);
            pass.gate(STREAM_WEIGHTS, Activation::Sigmoid, None);
            pass.add_bias(STREAM_WEIGHTS, eps);
            pass.sum_streams(HIDDEN, streams, Some(STREAM_WEIGHTS), COLLAPSED);
            Ok(())
        }))
    }

    /// Fills [`COLLAPSED`] with the block's input. It overwrites [`HIDDEN`].
    pub fn read(self, pass: &mut dyn Pass) -> Result<()> {
        self.weigh(pass).map(|()| self.collapse(pass))
    }

    /// The same by the weights of the block before. Its own weights for reading are left for the next.
    pub fn read_by_earlier_weights(self, pass: &mut dyn Pass) -> Result<()> {
        self.collapse(pass);
        self.weigh(pass)
    }

    fn weigh(self, pass: &mut dyn Pass) -> Result<()> {
        pass.norm(RESIDUAL, self.norm, HIDDEN);
        pass.project(HIDDEN, &[(self.projection, STREAM_WEIGHTS)])?;
        pass.sinkhorn(STREAM_WEIGHTS, self.shape, self.parameters);
        Ok(())
    }

    fn collapse(self, pass: &mut dyn Pass) {
        pass.sum_streams(RESIDUAL, self.shape.streams, Some(STREAM_WEIGHTS), COLLAPSED);
    }

    /// Mixes the streams, and adds the block's result to them.
    pub fn write(self, pass: &mut dyn Pass, result: Buffer) {
        pass.add_to_streams(RESIDUAL, result, STREAM_WEIGHTS, self.shape.update());
    }
}
