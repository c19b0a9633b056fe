//! A layer's router and experts, in any of the ways that files store them.

use super::{ExpertsConfig, FeedForward};
use crate::loader::{Loader, Name};
use crate::pass::Weight;
use queuellm_base::error::Result;
use queuellm_formats::{Format, Tensor};

/// Projections are in the order gate, up, down.
pub struct ExpertNames {
    pub router: Name<'static>,
    /// A stack of every expert's gate and up together, and a stack of their down projections.
    pub fused: [Name<'static>; 2],
    /// A stack for each projection, as MLX and GGUF have them.
    pub stacked: [Name<'static>; 3],
    /// In a folder, a tensor for each expert, with `{}` for its id. Unset if folders are fused.
    pub apart: Option<[&'static str; 3]>,
}

pub struct Experts {
    pub config: ExpertsConfig,
    pub router: Weight,
    pub routed: Vec<FeedForward>,
    /// Joins the scores for choosing, but not for weighing.
    pub bias: Option<Tensor>,
    /// A feed-forward that every row passes through too.
    pub shared: Option<FeedForward>,
}

impl Experts {
    /// With no bias and no shared expert.
    pub fn load(loader: &mut Loader, names: &ExpertNames, config: ExpertsConfig) -> Result<Self> {
        let router = loader.matrix(names.router, &[config.count, loader.config.hidden])?;
        let [gates, ups, downs] = projections(loader, names, config)?;
        let routed = (0..config.count).map(|id| FeedForward {
            weights: [gates[id], ups[id], downs[id]].map(|tensor| loader.weight(tensor)),
        });
        Ok(Self { config, router, routed: routed.collect(), bias: None, shared: None })
    }
}

/// Every expert's gate, every expert's up, and every expert's down.
fn projections(
    loader: &mut Loader,
    names: &ExpertNames,
    ExpertsConfig { count, width, .. }: ExpertsConfig,
) -> Result<[Vec<Tensor>; 3]> {
    let hidden = loader.config.hidden;
    let unstack = |stack: Tensor, first: usize, rows: usize| -> Vec<_> {
        let starts = (first..stack.rows).step_by(stack.rows / count);
        starts.map(|start| stack.slice(start..start + rows)).collect()
    };
    let is_stacked = loader.format == Format::Gguf || loader.has(names.stacked[0]);
    if loader.has(names.fused[0]) || !is_stacked && names.apart.is_none() {
        let both = loader.tensor(names.fused[0], &[count, 2 * width, hidden])?;
        let down = loader.tensor(names.fused[1], &[count, hidden, width])?;
        return Ok([
            unstack(both, 0, width),
            unstack(both, width, width),
            unstack(down, 0, hidden),
        ]);
    }
    let mut take = |part: usize, rows: usize, cols: usize| match names.apart {
        Some(apart) if !is_stacked => {
            let name = |id: usize| apart[part].replace("{}", &id.to_string());
            (0..count).map(|id| loader.tensor([&name(id), ""], &[rows, cols])).collect()
        }
        _ => {
            loader.tensor(names.stacked[part], &[count, rows, cols]).map(|it| unstack(it, 0, rows))
        }
    };
    Ok([take(0, width, hidden)?, take(1, width, hidden)?, take(2, hidden, width)?])
}
