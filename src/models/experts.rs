//! A feed-forward of routed experts, with a shared one beside them.
//!
//! A row receives the shared expert and then its routed ones by ascending id, whatever other rows
//! are in the pass and whichever expert is read first, so its sum always has the same bits.

use std::cell::RefCell;

use super::feed_forward::FeedForward;
use super::foresight::Foresight;
use super::load::Loader;
use super::routing::route;
use super::{Device, Workspace};
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_formats::{ExpertsConfig, Scoring};
use queuellm_io::{Demand, Matrix, Mixture};

/// How many results may wait for their turn, and the most rows in one. An expert with more rows
/// belongs to a wide pass, in which the disk is many experts ahead or is the limit anyway.
pub const EARLY_EXPERTS: usize = 7;
pub const EARLY_ROWS: usize = 4;

pub struct Experts {
    router: Matrix,
    /// Joins the scores for choosing. Routing is done on the host, so it stays there.
    bias: Vec<f32>,
    shared: Option<FeedForward>,
    routed: Vec<FeedForward>,
    /// The routed experts' place in the read plan.
    mixture: usize,
    foresight: RefCell<Foresight>,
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
        let (shared, foresight) = (shared.transpose()?, RefCell::new(Foresight::new(config.used)));
        Ok(Self { router, bias, shared, routed: Vec::new(), mixture: 0, foresight })
    }

    /// Names the weights that are read only when a row is routed to them.
    pub fn load_routed<Vector>(
        &mut self,
        config: &ExpertsConfig,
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
        let bands = |expert: &FeedForward| expert.gate.band_ids().start..expert.down.band_ids().end;
        let experts = self.routed.iter().map(bands).collect();
        self.mixture = loader.mixture(Mixture { experts, used: config.used });
        Ok(())
    }

    /// Adds the result for `work.narrow` to `work.hidden`. `next` is the next layer's experts, with
    /// the norm that comes before them.
    pub fn add_to_hidden<B: Backend>(
        &self,
        config: &ExpertsConfig,
        next: Option<(&Self, &B::Rows, f32)>,
        device: &Device<B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let backend = &*device.backend;
        let Workspace { hidden, narrow: x, wide, picked, operand, .. } = work;

        device.project(x, operand, [(self.router, &mut wide[0])])?;
        let logits = backend.download(&mut wide[0])?;
        let rows = logits.len() / config.count;
        let mut shares = vec![Share::default(); config.count];
        for (row, logits) in logits.chunks(config.count).enumerate() {
            for pick in route(config, logits, &self.bias) {
                shares[pick.expert].rows.push(row);
                shares[pick.expert].weights.push(pick.weight);
            }
        }
        let demand = |(expert, share): (usize, &Share)| Demand { expert, rows: share.rows.len() };
        let demands = shares.iter().enumerate().map(demand).filter(|demand| demand.rows > 0);
        let demands: Vec<_> = demands.collect();
        device.weights.request_experts(self.mixture, rows, &demands);

        // From here on, the disk is at work.
        let chose = |row, expert: usize| shares[expert].rows.binary_search(&row).is_ok();
        self.foresight.borrow_mut().learn(chose);
        if let Some(shared) = &self.shared {
            backend.gather(x, &Vec::from_iter(0..rows), picked);
            shared.forward(device, picked, wide, operand)?;
            backend.add(hidden, picked);
        }
        if let Some((next, norm, eps)) = next
            && device.weights.lacks_experts(next.mixture)
        {
            backend.rms_norm(hidden, norm, eps, picked);
            next.foresee(config, device, work)?;
        }
        self.add_routed(&demands, &shares, device, work)
    }

    /// Routes `work.picked`, a likeness of this layer's input, so that reading may begin early.
    fn foresee<B: Backend>(
        &self,
        config: &ExpertsConfig,
        device: &Device<B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let Workspace { picked: x, wide: [logits, _], operand, .. } = work;
        // A router that is not in memory is part of a trunk that keeps the disk busy anyway.
        if device.project_if_at_hand(x, operand, self.router, logits)? {
            let logits = device.backend.download(logits)?.chunks(config.count);
            let rows = logits.map(|logits| route(config, logits, &self.bias));
            let likely = self.foresight.borrow_mut().guess(config.count, rows);
            device.weights.expect_experts(self.mixture, &likely);
        }
        Ok(())
    }

    /// While an expert is being read, later ones that are in memory are computed. Their results
    /// wait for their turn to be added.
    fn add_routed<B: Backend>(
        &self,
        demands: &[Demand],
        shares: &[Share],
        device: &Device<B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let Workspace { hidden, narrow: x, wide, picked, early, operand, .. } = work;
        let mut compute = |expert: usize, out: &mut B::Rows| {
            device.backend.gather(x, &shares[expert].rows, out);
            self.routed[expert].forward(device, out, wide, operand)
        };
        let is_in = |expert| device.weights.has_expert(self.mixture, expert);
        // Whose result each of `early` holds.
        let mut owners = [None; EARLY_EXPERTS];
        for (turn, &Demand { expert, .. }) in demands.iter().enumerate() {
            let result = if let Some(place) = owners.iter().position(|&owner| owner == Some(expert))
            {
                owners[place] = None;
                &early[place]
            } else {
                let can_wait = demands[turn + 1..].iter().filter(|later| later.rows <= EARLY_ROWS);
                for later in can_wait.map(|later| later.expert) {
                    let place = owners.iter().position(Option::is_none);
                    let Some(place) = place.filter(|_| !is_in(expert)) else { break };
                    if !owners.contains(&Some(later)) && is_in(later) {
                        compute(later, &mut early[place])?;
                        owners[place] = Some(later);
                    }
                }
                compute(expert, picked)?;
                &*picked
            };
            let Share { rows, weights } = &shares[expert];
            device.backend.scatter_add(hidden, result, rows, weights);
        }
        Ok(())
    }
}
