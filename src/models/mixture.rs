//! Runs a layer's experts: routes the rows, asks for the experts' weights, and reads ahead.
//!
//! A row receives the shared expert and then its routed ones by ascending id, whatever other rows
//! are in the pass and whichever expert is read first, so its sum always has the same bits.

use std::cell::RefCell;
use std::rc::Rc;

use super::layers::{Experts, route};
use super::pass::{BUFFERS, Buffer, EXPERT, INTERMEDIATE, Norm, Pass, RESIDUAL};
use super::predictor::Predictor;
use super::run::Run;
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_io::Demand;

/// How many results may wait for their turn, and the most rows in one. An expert with more rows
/// belongs to a wide pass, in which the disk is many experts ahead or is the limit anyway.
pub const EARLY_EXPERTS: usize = 7;
pub const EARLY_ROWS: usize = 4;
pub const ROUTER_LOGITS: Buffer = INTERMEDIATE[0];

/// Those results' buffers follow the named ones.
fn early_buffer(place: usize) -> Buffer {
    Buffer(BUFFERS + place)
}

pub struct MixtureState {
    pub experts: Rc<Experts>,
    /// Joins the scores for choosing. Routing is done on the host, so it stays there.
    pub bias: Vec<f32>,
    /// The norm before the router, if the layer before can predict this one's choices.
    pub predicted_through: Option<Norm>,
    pub predictor: RefCell<Predictor>,
}

/// The rows that one expert receives, ascending, and the weight of its result in each.
#[derive(Clone, Default)]
struct Share {
    rows: Vec<usize>,
    weights: Vec<f32>,
}

impl<B: Backend> Run<'_, '_, B> {
    /// Adds the result for `x` to the residual. Mixtures are numbered as in the read plan.
    pub fn run_mixture(&mut self, x: Buffer, mixture: usize) -> Result<()> {
        let model = self.model;
        let MixtureState { experts, bias, predictor, .. } = &model.mixtures[mixture];
        let (config, rows) = (&experts.config, self.work.rows);

        self.project(x, &[(experts.router, ROUTER_LOGITS)])?;
        let mut shares = vec![Share::default(); config.count];
        for (row, logits) in self.download(ROUTER_LOGITS)?.chunks(config.count).enumerate() {
            for pick in route(config, logits, bias) {
                shares[pick.expert].rows.push(row);
                shares[pick.expert].weights.push(pick.weight);
            }
        }
        let demand = |(expert, share): (usize, &Share)| Demand { expert, rows: share.rows.len() };
        let demands = shares.iter().enumerate().map(demand).filter(|demand| demand.rows > 0);
        let demands: Vec<_> = demands.collect();
        model.bands.request_experts(mixture, rows, &demands);

        // From here on, the disk is at work.
        let chose = |row, expert: usize| shares[expert].rows.binary_search(&row).is_ok();
        predictor.borrow_mut().learn(chose);
        if let Some(shared) = experts.shared {
            self.gather(x, &Vec::from_iter(0..rows), EXPERT);
            shared.forward(self, EXPERT)?;
            self.add(RESIDUAL, EXPERT);
        }
        self.predict(mixture + 1)?;
        self.add_routed(x, mixture, &demands, &shares)
    }

    /// Routes the residual as it is now, a layer early, so that reading may begin.
    fn predict(&mut self, mixture: usize) -> Result<()> {
        let model = self.model;
        let Some(MixtureState { experts, bias, predicted_through: Some(norm), predictor }) =
            model.mixtures.get(mixture).filter(|_| model.bands.lacks_experts(mixture))
        else {
            return Ok(());
        };
        self.norm(RESIDUAL, *norm, EXPERT);
        // A router that is not in memory is among weights that keep the disk busy anyway.
        if self.project_if_resident(EXPERT, experts.router, ROUTER_LOGITS)? {
            let config = &experts.config;
            let logits = self.download(ROUTER_LOGITS)?.chunks(config.count);
            let rows = logits.map(|logits| route(config, logits, bias));
            let likely = predictor.borrow_mut().guess(config.count, rows);
            model.bands.expect_experts(mixture, &likely);
        }
        Ok(())
    }

    /// While an expert is being read, later ones that are in memory are computed. Their results
    /// wait for their turn to be added.
    fn add_routed(
        &mut self,
        x: Buffer,
        mixture: usize,
        demands: &[Demand],
        shares: &[Share],
    ) -> Result<()> {
        let model = self.model;
        let compute = |run: &mut Self, expert: usize, out: Buffer| {
            run.gather(x, &shares[expert].rows, out);
            model.mixtures[mixture].experts.routed[expert].forward(run, out)
        };
        let is_in = |expert| model.bands.has_expert(mixture, expert);
        // Whose result each early buffer holds.
        let mut owners = [None; EARLY_EXPERTS];
        for (turn, &Demand { expert, .. }) in demands.iter().enumerate() {
            let result = if let Some(place) = owners.iter().position(|&owner| owner == Some(expert))
            {
                owners[place] = None;
                early_buffer(place)
            } else {
                let can_wait = demands[turn + 1..].iter().filter(|later| later.rows <= EARLY_ROWS);
                for later in can_wait.map(|later| later.expert) {
                    let place = owners.iter().position(Option::is_none);
                    let Some(place) = place.filter(|_| !is_in(expert)) else { break };
                    if !owners.contains(&Some(later)) && is_in(later) {
                        compute(self, later, early_buffer(place))?;
                        owners[place] = Some(later);
                    }
                }
                compute(self, expert, EXPERT)?;
                EXPERT
            };
            let Share { rows, weights } = &shares[expert];
            model.backend.scatter_add(&mut self.write(RESIDUAL), &self.read(result), rows, weights);
        }
        Ok(())
    }
}
