//! A norm of each stream alone, with weights for all of the streams.

use crate::loader::{Loader, Name};
use crate::pass::{Buffer, Norm, Pass, Vector};
use queuellm_base::error::Result;

#[derive(Clone, Copy)]
pub struct StreamNorm {
    each: Norm,
    weights: Vector,
}

impl StreamNorm {
    /// Its result is also multiplied by `factor`.
    pub fn load(loader: &mut Loader, name: Name, streams: usize, factor: f32) -> Result<Self> {
        let hidden = loader.config.hidden;
        let whole = loader.norm(name, streams * hidden)?;
        Ok(Self {
            each: Norm { weight: loader.constant(hidden, factor), ..whole },
            weights: whole.weight,
        })
    }

    pub fn forward(self, pass: &mut dyn Pass, x: Buffer, out: Buffer) {
        pass.norm(x, self.each, out);
        pass.multiply(out, self.weights);
    }
}
