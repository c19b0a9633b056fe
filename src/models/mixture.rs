//! Runs a layer's experts: routes the rows, asks for the experts' weights, and reads ahead.
//!
//! A row receives the shared expert and then its routed ones by ascending id, whatever other rows
//! are in the pass and whichever expert is read first, so its sum always has the same bits.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::dry_run::RouterInput;
use super::hash_routing::ExpertTable;
use super::layers::{
    Experts, ROUTER_LOGITS, RoutedExperts, SHARED_LOGIT, margins, route, route_to, sigmoid,
};
use super::pass::{BUFFERS, Buffer, EXPERT, Pass, RESIDUAL};
use super::predictor::{LOOKAHEAD, LOOKAHEAD_ROWS, Predictor, RUNNERS_UP};
use super::run::Run;
use super::tiles::all_rows;
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_cache::Tile;
use queuellm_io::{Demand, Guess};

/// How many results may wait for their turn, and the most rows in one. An expert with more rows
/// belongs to a large pass, in which the disk is many experts ahead or is the limit anyway.
pub const EARLY_EXPERTS: usize = 7;
pub const EARLY_ROWS: usize = 4;

/// An expert is worth idle disk time if it has this chance of being chosen.
const LEAST_CHANCE: f32 = 0.4;
/// A guess for a later layer is read after those for the next, unless it is this much likelier for each layer.
const LAYER_HANDICAP: f32 = 0.1;

/// Those results' buffers follow the named ones.
fn early_buffer(slot: usize) -> Buffer {
    Buffer(BUFFERS + slot)
}

pub struct MixtureState {
    pub experts: Rc<Experts>,
    /// Joins the scores for choosing. Routing is done on the host, so it stays there.
    pub bias: Vec<f32>,
    /// Chooses in the router's place.
    pub table: Option<ExpertTable>,
    /// A factor for each expert's weight, or none.
    pub scales: Vec<f32>,
    /// What the router reads, if the layer before can predict this one's choices.
    pub predicted_through: Option<RouterInput>,
    /// For the guesses from one layer before, from two, and so on.
    pub predictors: RefCell<[Predictor; LOOKAHEAD]>,
    /// The buffers that the layer fills before the mixture and reads after it.
    pub carried: Vec<Buffer>,
}

/// The rows that one expert receives, ascending, and the weight of its result in each.
#[derive(Clone, Default)]
pub struct ExpertRows {
    rows: Vec<usize>,
    weights: Vec<f32>,
}

impl<B: Backend> Run<'_, '_, B> {
    /// [`Pass::experts`]. Mixtures are numbered as in the read plan.
    pub fn run_mixture(&mut self, [routed_by, x, out]: [Buffer; 3], mixture: usize) -> Result<()> {
        let model = self.model;
        let MixtureState { experts, bias, table, scales, predictors, carried, .. } =
            &model.mixtures[mixture];
        let (config, tile) = (&experts.config, self.work.tile.clone());

        experts.score(self, routed_by)?;
        let mut by_expert = std::mem::take(&mut self.work.routes);
        by_expert.resize(config.count, ExpertRows::default());
        let logits = model.backend.download(self.work.buffers[ROUTER_LOGITS.0].get_mut())?;
        for (row, logits) in tile.clone().zip(logits.chunks(config.count)) {
            let picks = match table {
                Some(table) => route_to(config, logits, table.of(self.work.tokens[row])),
                None => route(config, logits, bias),
            };
            for pick in picks {
                by_expert[pick.expert].rows.push(row);
                let scale = scales.get(pick.expert).unwrap_or(&1.0);
                by_expert[pick.expert].weights.push(pick.weight * scale);
            }
        }
        let saved = [&[x, out], &carried[..]].concat();
        if tile.end < self.work.pass_rows {
            self.work.routes = by_expert;
            self.begin_sum(experts, x, out)?;
            self.save_tile(&saved);
            self.run_later_tiles()?;
            self.enter_tile(tile, carried);
            return Ok(());
        }
        let demand = |(expert, own): (usize, &ExpertRows)| Demand { expert, rows: own.rows.len() };
        let demands = by_expert.iter().enumerate().map(demand).filter(|demand| demand.rows > 0);
        let demands: Vec<_> = demands.collect();
        model.bands.request_experts(mixture, self.work.pass_rows, &demands);

        // From here on, the disk is at work.
        let chose =
            |row, expert: usize| by_expert[expert].rows.binary_search(&(tile.start + row)).is_ok();
        predictors.borrow_mut().iter_mut().for_each(|predictor| predictor.learn(chose));
        self.begin_sum(experts, x, out)?;
        if self.work.tile_rows().is_none() {
            self.predict(mixture + 1)?;
            return self.add_routed([x, out], mixture, &demands, &by_expert);
        }
        self.save_tile(&saved);
        self.predict(mixture + 1)?;
        self.add_routed([x, out].map(all_rows), mixture, &demands, &by_expert)?;
        self.work.held.restart(self.work.pass_rows.div_ceil(self.work.tile_capacity.rows));
        self.enter_tile(tile, carried);
        Ok(())
    }

    /// Gives `out` all that comes before the routed experts' results: zeros, and the shared expert's.
    fn begin_sum(&mut self, experts: &Experts, x: Buffer, out: Buffer) -> Result<()> {
        if out != RESIDUAL {
            let (hidden, staging) = (experts.routed.input_width(), &mut self.work.staging);
            staging.clear();
            staging.resize(self.work.rows * hidden, 0.0);
            self.model.backend.upload(staging, hidden, self.work.buffers[out.0].get_mut());
        }
        let Some(shared) = experts.shared else { return Ok(()) };
        let rows = Vec::from_iter(0..self.work.rows);
        let weights = match experts.shared_gate {
            Some(_) => Some(Vec::from_iter(self.download(SHARED_LOGIT)?.iter().map(sigmoid))),
            None => None,
        };
        self.gather(x, &rows, EXPERT);
        shared.forward(self, EXPERT)?;
        match weights {
            Some(weights) => {
                let (out, result) = (&mut self.write(out), &self.read(EXPERT));
                self.model.backend.scatter_add(out, result, &rows, &weights);
            }
            None => self.add(out, EXPERT),
        }
        Ok(())
    }

    /// Routes the residual as it is now through the routers from `next` on, so that reading may begin.
    fn predict(&mut self, next: usize) -> Result<()> {
        let model = self.model;
        if model.expect_hashed_experts(next, &self.work.tokens) {
            return Ok(());
        }
        let layers = if self.work.pass_rows <= LOOKAHEAD_ROWS { LOOKAHEAD } else { 1 };
        let mut guesses = Vec::new();
        for (distance, state) in model.mixtures.iter().skip(next).take(layers).enumerate() {
            let Some(input) = state.predicted_through.filter(|_| state.table.is_none()) else {
                break;
            };
            let mixture = next + distance;
            if model.bands.lacks_experts(mixture) {
                let chances = self.chances(state, input, distance)?.into_iter().enumerate();
                let likely = chances.filter(|&(_, chance)| chance >= LEAST_CHANCE);
                guesses.extend(likely.map(|(expert, chance)| Guess { mixture, expert, chance }));
            }
        }
        // Among those that are about as likely, the lowest id goes first, since it is computed first.
        guesses.sort_by_key(|&Guess { mixture, chance, .. }| {
            (32.0 * (1.0 - chance + LAYER_HANDICAP * (mixture - next) as f32)) as u32
        });
        if !guesses.is_empty() {
            model.bands.expect_experts(&guesses);
        }
        Ok(())
    }

    /// Each expert's chance in a later mixture. There are none if its router is not in memory, and so is
    /// among weights that keep the disk busy anyway.
    fn chances(
        &mut self,
        MixtureState { experts, bias, predictors, .. }: &MixtureState,
        input: RouterInput,
        distance: usize,
    ) -> Result<Vec<f32>> {
        input.norm.into_iter().for_each(|norm| self.norm(input.source, norm, EXPERT));
        let x = if input.norm.is_some() { EXPERT } else { input.source };
        if !self.project_if_resident(x, experts.router, ROUTER_LOGITS)? {
            return Ok(Vec::new());
        }
        experts.router_bias.into_iter().for_each(|bias| self.add_bias(ROUTER_LOGITS, bias));
        let config = &experts.config;
        let logits = self.download(ROUTER_LOGITS)?.chunks(config.count);
        let rows = logits.map(|logits| margins(config, logits, bias, RUNNERS_UP));
        Ok(predictors.borrow_mut()[distance].guess(config.count, rows))
    }

    /// Takes several experts that are in memory through each step together.
    fn add_group(
        &mut self,
        [x, sum]: [Buffer; 2],
        routed: &RoutedExperts,
        group: &[(usize, usize)],
        by_expert: &[ExpertRows],
    ) -> Result<()> {
        let each = || group.iter().map(|&(expert, _)| &by_expert[expert]);
        let rows = Vec::from_iter(each().flat_map(|it| &it.rows).copied());
        let weights = Vec::from_iter(each().flat_map(|it| &it.weights).copied());
        self.gather(x, &rows, EXPERT);
        routed.forward(self, group, EXPERT)?;
        self.model.backend.scatter_add(&mut self.write(sum), &self.read(EXPERT), &rows, &weights);
        Ok(())
    }

    /// While an expert is being read, later ones that are in memory are computed. Their results
    /// wait for their turn to be added.
    fn add_routed(
        &mut self,
        [x, sum]: [Buffer; 2],
        mixture: usize,
        demands: &[Demand],
        by_expert: &[ExpertRows],
    ) -> Result<()> {
        let (model, routed) = (self.model, &self.model.mixtures[mixture].experts.routed);
        let compute = |run: &mut Self, expert: usize, part: Range<usize>, out: Buffer| {
            run.gather(x, &by_expert[expert].rows[part.clone()], out);
            routed.forward(run, &[(expert, part.len())], out)
        };
        let add = |run: &mut Self, expert: usize, part: Range<usize>, result: Buffer| {
            let ExpertRows { rows, weights } = &by_expert[expert];
            let (rows, weights) = (&rows[part.clone()], &weights[part]);
            model.backend.scatter_add(&mut run.write(sum), &run.read(result), rows, weights);
        };
        let is_resident = |expert| model.bands.has_expert(mixture, expert);
        let tile_rows = self.work.tile_capacity.rows;
        // Whose result each early buffer holds.
        let mut owners = [None; EARLY_EXPERTS];
        let (group_rows, mut grouped) = (self.work.group_rows * usize::from(routed.can_group()), 0);
        for (turn, &Demand { expert, rows }) in demands.iter().enumerate() {
            if turn < grouped {
                continue;
            }
            if let Some(slot) = owners.iter().position(|&owner| owner == Some(expert)) {
                owners[slot] = None;
                add(self, expert, 0..rows, early_buffer(slot));
                continue;
            }
            self.work.held.restart(1);
            let mut total = 0;
            let group = demands[turn..].iter().map_while(|&Demand { expert, rows }| {
                total += rows;
                let joins = total <= group_rows && !owners.contains(&Some(expert));
                (joins && is_resident(expert)).then_some((expert, rows))
            });
            if let group @ [_, _, ..] = &Vec::from_iter(group)[..] {
                self.add_group([x, sum], routed, group, by_expert)?;
                grouped = turn + group.len();
                continue;
            }
            for later in
                demands[turn + 1..].iter().filter(|it| it.rows <= EARLY_ROWS.min(tile_rows))
            {
                let slot = owners.iter().position(Option::is_none);
                let Some(slot) = slot.filter(|_| !is_resident(expert)) else { break };
                if !owners.contains(&Some(later.expert)) && is_resident(later.expert) {
                    compute(self, later.expert, 0..later.rows, early_buffer(slot))?;
                    owners[slot] = Some(later.expert);
                }
            }
            self.work.held.restart(rows.div_ceil(tile_rows));
            for part in Tile::runs(rows, tile_rows) {
                compute(self, expert, part.clone(), EXPERT)?;
                add(self, expert, part, EXPERT);
            }
        }
        Ok(())
    }
}
