//! A feed-forward of routed experts, with a shared one beside them.
//!
//! A row receives the shared expert and then its routed ones by ascending id, whatever other rows
//! are in the pass, so its sum has the same bits in any of them.

use super::feed_forward::FeedForward;
use super::load::Loader;
use super::routing::route;
use super::{Device, Workspace};
use crate::backend::Backend;
use crate::checkpoint::{ExpertsConfig, Scoring};
use crate::error::Result;
use crate::stream::Matrix;

pub struct Experts {
    router: Matrix,
    /// Joins the scores for choosing. Routing is done on the host, so it stays there.
    bias: Vec<f32>,
    shared: Option<FeedForward>,
    routed: Vec<FeedForward>,
}

/// The rows that one expert receives, ascending, and the weight of its result in each.
#[derive(Clone, Default)]
struct Share {
    rows: Vec<usize>,
    weights: Vec<f32>,
}

impl Experts {
    /// Names the weights that every pass uses.
    pub fn load<Vector>(
        config: &ExpertsConfig,
        hidden: usize,
        module: &str,
        loader: &mut Loader<'_, Vector>,
    ) -> Result<Self> {
        let ExpertsConfig { count, shared_width, .. } = *config;
        let router = loader.matrix(&format!("{module}.gate.weight"), count, hidden)?;
        let bias = match config.scoring {
            Scoring::Sigmoid => {
                loader.values(&format!("{module}.gate.e_score_correction_bias"), count)?
            }
            Scoring::Softmax => Vec::new(),
        };
        let shared = (shared_width > 0).then(|| {
            FeedForward::load(hidden, shared_width, &format!("{module}.shared_experts"), loader)
        });
        Ok(Self { router, bias, shared: shared.transpose()?, routed: Vec::new() })
    }

    /// Names the weights that are read only when a row is routed to them.
    pub fn load_routed<Vector>(
        &mut self,
        module: &str,
        loader: &mut Loader<'_, Vector>,
    ) -> Result<()> {
        let checkpoint = loader.checkpoint;
        let part = |name: &str| checkpoint.experts(&format!("{module}.experts.{name}"));
        let (gates, ups, downs) = (part("gate_proj")?, part("up_proj")?, part("down_proj")?);
        let routed = gates.iter().zip(ups).zip(downs).map(|((&gate, &up), &down)| {
            let [gate, up, down] = [gate, up, down].map(|tensor| loader.on_demand(tensor));
            FeedForward { gate, up, down }
        });
        self.routed = routed.collect();
        Ok(())
    }

    /// Adds the result for `work.narrow` to `work.hidden`.
    pub fn add_to_hidden<B: Backend>(
        &self,
        config: &ExpertsConfig,
        device: &Device<B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let backend = &*device.backend;
        let Workspace { hidden, narrow: x, wide, picked, operand, .. } = work;

        device.project(x, operand, [(self.router, &mut wide[0])])?;
        let logits = backend.download(&mut wide[0])?;
        let every_row: Vec<_> = (0..logits.len() / config.count).collect();
        let mut shares = vec![Share::default(); config.count];
        for (row, logits) in logits.chunks(config.count).enumerate() {
            for pick in route(config, logits, &self.bias) {
                shares[pick.expert].rows.push(row);
                shares[pick.expert].weights.push(pick.weight);
            }
        }

        if let Some(shared) = &self.shared {
            backend.gather(x, &every_row, picked);
            shared.forward(device, picked, wide, operand)?;
            backend.add(hidden, picked);
        }
        for (expert, Share { rows, weights }) in self.routed.iter().zip(&shares) {
            if !rows.is_empty() {
                backend.gather(x, rows, picked);
                expert.forward(device, picked, wide, operand)?;
                backend.scatter_add(hidden, picked, rows, weights);
            }
        }
        Ok(())
    }
}
