//! A layer's router, with its routed experts and any shared one.

use super::{ExpertNames, ExpertsConfig, FeedForward, RoutedExperts};
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, Pass, Vector, Weight};
use queuellm_base::error::Result;
use queuellm_formats::{Integers, Tensor};

/// Where [`Experts::score`] leaves the router's logits, and the logit of the shared expert's gate.
pub const ROUTER_LOGITS: Buffer = INTERMEDIATE[0];
pub const SHARED_LOGIT: Buffer = INTERMEDIATE[1];

pub struct Experts {
    pub config: ExpertsConfig,
    pub router: Weight,
    /// Added to the router's logits.
    pub router_bias: Option<Vector>,
    pub routed: RoutedExperts,
    /// Joins the scores for choosing, but not for weighing.
    pub bias: Option<Tensor>,
    /// Each token's experts. With it, the router only weighs them.
    pub table: Option<Integers>,
    /// A factor for each expert's weight.
    pub scales: Option<Tensor>,
    /// A feed-forward that every row passes through too.
    pub shared: Option<FeedForward>,
    /// A projection of one row. The shared expert's result is multiplied by its sigmoid.
    pub shared_gate: Option<Weight>,
}

impl Experts {
    /// With no biases, no scales and no shared expert.
    pub fn load(loader: &mut Loader, names: &ExpertNames, config: ExpertsConfig) -> Result<Self> {
        Self::load_with(loader, names.router, config, |it| RoutedExperts::load(it, names, config))
    }

    /// The same, with routed experts that the family loads.
    pub fn load_with(
        loader: &mut Loader,
        router: Name,
        config: ExpertsConfig,
        routed: impl FnOnce(&mut Loader) -> Result<RoutedExperts>,
    ) -> Result<Self> {
        Ok(Self {
            config,
            router: loader.matrix(router, &[config.count, loader.config.hidden])?,
            router_bias: None,
            routed: routed(loader)?,
            bias: None,
            table: None,
            scales: None,
            shared: None,
            shared_gate: None,
        })
    }

    /// Loads [`Experts::shared_gate`], which a GGUF may hold as a vector.
    pub fn load_shared_gate(&mut self, loader: &mut Loader, name: Name) -> Result<()> {
        let shape = [1, loader.config.hidden];
        let is_vector = loader.peek(name).is_some_and(|(_, dimensions)| dimensions == 1);
        self.shared_gate = Some(loader.matrix(name, &shape[usize::from(is_vector)..])?);
        Ok(())
    }

    pub(crate) fn score(&self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        match self.shared_gate {
            Some(gate) => pass.project(x, &[(self.router, ROUTER_LOGITS), (gate, SHARED_LOGIT)])?,
            None => pass.project(x, &[(self.router, ROUTER_LOGITS)])?,
        }
        self.router_bias.into_iter().for_each(|bias| pass.add_bias(ROUTER_LOGITS, bias));
        Ok(())
    }
}
