//! Gated hyper-connections. A block reads the mean of the residual's normalised streams, with a gate on
//! every value. Its result is added to each stream, with a weight from 0 to 2.

use super::StreamNorm;
use crate::loader::{Loader, Name};
use crate::pass::{
    Buffer, COLLAPSED, INTERMEDIATE, Pass, RESIDUAL, STREAM_WEIGHTS, Vector, Weight,
};
use queuellm_backend::{Activation, StreamUpdate};
use queuellm_base::error::Result;
use queuellm_formats::Tensor;

/// Adds to each stream by its own weight, and mixes none.
pub const WEIGHTED_ADDITION: StreamUpdate = StreamUpdate { gates: 0, matrix: None };

#[derive(Clone, Copy)]
pub struct GatedShape {
    pub streams: usize,
    /// The width that the gates are computed through.
    pub rank: usize,
}

pub struct GatedNames<'a> {
    pub norm: Name<'a>,
    pub down: Name<'a>,
    pub up: Name<'a>,
    /// Unset for the connection that the head reads through, which writes nothing.
    pub injection: Option<Name<'a>>,
    /// `down` and then `injection` as one tensor, in a file that lacks the second.
    pub joined: Name<'a>,
}

#[derive(Clone, Copy)]
pub struct GatedConnection {
    streams: usize,
    norm: StreamNorm,
    /// Each with `1 / streams` for every one of its outputs.
    down: (Weight, Vector),
    injection: Option<(Weight, Vector)>,
    up: Weight,
    twos: Vector,
}

impl GatedConnection {
    pub fn load(
        loader: &mut Loader,
        names: &GatedNames,
        GatedShape { streams, rank }: GatedShape,
    ) -> Result<Self> {
        let residual = streams * loader.config.hidden;
        let (down, injection) = match names.injection {
            Some(name) if !loader.has(name) => {
                let joined = loader.tensor(names.joined, &[rank + streams, residual])?;
                (joined.slice(0..rank), Some(joined.slice(rank..rank + streams)))
            }
            name => (
                loader.tensor(names.down, &[rank, residual])?,
                name.map(|name| loader.tensor(name, &[streams, residual])).transpose()?,
            ),
        };
        let mut shared_out = |tensor: Tensor| {
            (loader.weight(tensor), loader.constant(tensor.rows, (streams as f32).recip()))
        };
        Ok(Self {
            streams,
            down: shared_out(down),
            injection: injection.map(shared_out),
            norm: StreamNorm::load(loader, names.norm, streams, 1.0)?,
            up: loader.matrix(names.up, &[residual, rank])?,
            twos: loader.constant(streams, 2.0),
        })
    }

    /// Fills [`COLLAPSED`] with the block's input, from the streams of `x`.
    pub fn read(self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        let ([normed, gates], narrow) = (INTERMEDIATE, COLLAPSED);
        self.norm.forward(pass, x, normed);
        if let Some((injection, share)) = self.injection {
            pass.project(normed, &[(self.down.0, narrow), (injection, STREAM_WEIGHTS)])?;
            pass.multiply(STREAM_WEIGHTS, share);
            pass.gate(STREAM_WEIGHTS, Activation::Sigmoid, None);
            pass.multiply(STREAM_WEIGHTS, self.twos);
        } else {
            pass.project(normed, &[(self.down.0, narrow)])?;
        }
        pass.multiply(narrow, self.down.1);
        pass.gate(narrow, Activation::Silu, None);
        pass.project(narrow, &[(self.up, gates)])?;
        pass.gate(gates, Activation::Sigmoid, Some(normed));
        pass.sum_streams(gates, self.streams, None, COLLAPSED);
        Ok(())
    }

    /// Adds the block's result to the residual.
    pub fn write(self, pass: &mut dyn Pass, result: Buffer) {
        pass.add_to_streams(RESIDUAL, result, STREAM_WEIGHTS, WEIGHTED_ADDITION);
    }
}
