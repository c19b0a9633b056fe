//! The gated feed-forward: a dense layer's, and each expert's.

use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, KEYS, Mixture, Pass, RESIDUAL, Weight};
use queuellm_backend::Activation;
use queuellm_base::error::Result;

#[derive(Clone, Copy)]
pub struct FeedForward {
    /// The gate, up and down projections.
    pub weights: [Weight; 3],
    pub activation: Activation,
}

impl FeedForward {
    /// With SiLU.
    pub fn load(loader: &mut Loader, [gate, up, down]: [Name; 3], width: usize) -> Result<Self> {
        let hidden = loader.config.hidden;
        let gate = loader.matrix(gate, &[width, hidden])?;
        let up = loader.matrix(up, &[width, hidden])?;
        let down = loader.matrix(down, &[hidden, width])?;
        Ok(Self { weights: [gate, up, down], activation: Activation::Silu })
    }

    /// Replaces `x` with the result.
    pub fn forward(self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        let ([gate_proj, up_proj, down_proj], [gate, up]) = (self.weights, INTERMEDIATE);
        pass.project(x, &[(gate_proj, gate), (up_proj, up)])?;
        pass.gate(gate, self.activation, Some(up));
        pass.project(gate, &[(down_proj, x)])
    }
}

/// For a family in which only some layers have experts.
#[derive(Clone, Copy)]
pub enum Mlp {
    Dense(FeedForward),
    Routed(Mixture),
}

impl Mlp {
    /// Returns the buffer that holds the result. May overwrite `x`.
    pub fn forward(self, pass: &mut dyn Pass, x: Buffer) -> Result<Buffer> {
        match self {
            Self::Dense(mlp) => mlp.forward(pass, x).map(|()| x),
            Self::Routed(experts) => pass.experts(x, x, experts, KEYS).map(|()| KEYS),
        }
    }

    /// May overwrite `x`.
    pub fn add_to_residual(self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        match self {
            Self::Dense(mlp) => mlp.forward(pass, x).map(|()| pass.add(RESIDUAL, x)),
            Self::Routed(experts) => pass.add_experts(x, experts),
        }
    }
}
