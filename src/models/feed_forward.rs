//! The gated feed-forward: a dense layer's, and each expert's.

use super::Device;
use super::load::Loader;
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_io::Matrix;

#[derive(Clone, Copy)]
pub struct FeedForward {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

impl FeedForward {
    pub fn load<Vector>(
        hidden: usize,
        width: usize,
        module: &str,
        loader: &mut Loader<'_, Vector>,
    ) -> Result<Self> {
        Ok(Self {
            gate: loader.matrix(&format!("{module}.gate_proj.weight"), width, hidden)?,
            up: loader.matrix(&format!("{module}.up_proj.weight"), width, hidden)?,
            down: loader.matrix(&format!("{module}.down_proj.weight"), hidden, width)?,
        })
    }

    /// Replaces `x` with the result.
    pub fn forward<B: Backend>(
        &self,
        device: &Device<B>,
        x: &mut B::Rows,
        [gate, up]: &mut [B::Rows; 2],
        operand: &mut B::Operand,
    ) -> Result<()> {
        device.project(x, operand, [(self.gate, gate), (self.up, up)])?;
        device.backend.swiglu(gate, up);
        device.project(gate, operand, [(self.down, x)])
    }
}
