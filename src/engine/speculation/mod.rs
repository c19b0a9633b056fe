//! Draft trees, grown best first for as long as growing them pays.
//!
//! [Proposers](proposer) guess at tokens, and [`selection`] decides which guesses are worth their
//! time. Nothing here can change an answer: a tree only decides which rows are in a pass, and the
//! target samples as it would without one.

mod calibration;
mod draft_cache;
mod draft_model;
mod forced;
mod head;
mod ngram;
mod proposer;
mod selection;
mod tree;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use queuellm_backend::Segment;
use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_telemetry::TRACE_TARGET;

use self::calibration::Calibration;
pub use self::draft_model::{DraftModel, STEP};
use self::forced::GrammarProposer;
pub use self::head::{HeadBudget, HeadProposer};
use self::ngram::NgramProposer;
pub use self::proposer::{Context, Draft, DraftState, ModelProposer};
use self::proposer::{Expansion, MOST_NEW_NODES, Proposer, ReadStates};
use self::selection::{Candidate, Selection, TokenRate};
pub use self::selection::{DraftBudget, schedule};
pub use self::tree::Tree;
use self::tree::{Node, NodeId, ROOT};
use crate::constraint::GrammarConstraint;
use crate::shared::Mode;

/// A node in a list that grows by doubling, with its candidate.
const NODE_BYTES: u64 = 3 * size_of::<Node>() as u64;
/// An answer is expected to go on for as long as it has, and for at least this many tokens.
const EXPECTED_TOKENS: usize = 32;
/// At most this many nodes are expanded for each that can be scheduled.
const EXPANSIONS_PER_NODE: usize = 2;
/// Between two rankings, one node may be expanded unranked for every so many that there are.
const NODES_PER_UNRANKED: usize = 8;
/// The share of the time that goes to retrying a model that has not been paying.
const RETRY_SHARE: f64 = 0.01;

pub struct Speculator {
    model: Option<Box<dyn ModelProposer>>,
    /// The proposers that cost next to nothing, and so are asked about every node.
    hinters: [Box<dyn Proposer>; 2],
    calibration: Calibration,
    fixed_nodes: Option<usize>,
    token_rate: TokenRate,
    /// Seconds saved up for a retry.
    retry_credit: f64,
    tree_memory: Reservation,
}

/// The growing of one pass's trees.
struct Round<'a, 'b> {
    drafts: &'a mut [Draft<'b>],
    context: Context<'a>,
    budget: DraftBudget<'a>,
    /// Tokens a second. Zero when the number of nodes is fixed.
    token_rate: f64,
    began: Instant,
    /// For each request, whether the model has declined it in this round.
    declined: Vec<bool>,
    /// In all of the trees.
    nodes: usize,
}

impl Speculator {
    pub fn new(
        model: Option<Box<dyn ModelProposer>>,
        fixed_nodes: Option<usize>,
        ledger: &Arc<Ledger>,
    ) -> Self {
        Self {
            model,
            hinters: [Box::new(NgramProposer), Box::new(GrammarProposer)],
            calibration: Calibration::default(),
            fixed_nodes,
            token_rate: TokenRate::default(),
            retry_credit: 0.0,
            tree_memory: ledger.empty(),
        }
    }

    pub fn fixed_nodes(&self) -> Option<usize> {
        self.fixed_nodes
    }

    /// Frees the memory for trees and steps, once no request is left.
    pub fn rest(&mut self) {
        self.tree_memory.shrink(0);
        self.model.iter_mut().for_each(|model| model.rest());
    }

    /// Frees all that it can, because a request needs the memory.
    pub fn release(&mut self) {
        self.rest();
        self.model.iter_mut().for_each(|model| model.release());
    }

    /// What [`Speculator::release`] would free after [`Speculator::rest`].
    pub fn optional_bytes(&self) -> u64 {
        self.model.as_ref().map_or(0, |model| model.optional_bytes())
    }

    /// What a scheduled node takes here: its unscheduled siblings, and its slot in the model's cache.
    pub fn node_bytes(&self) -> u64 {
        NODE_BYTES * MOST_NEW_NODES as u64 + self.model.as_ref().map_or(0, |it| it.node_bytes())
    }

    /// See [`ModelProposer::cache_bytes`].
    pub fn cache_bytes(&self, mut lengths: impl Iterator<Item = usize>) -> u64 {
        self.model.as_ref().map_or(0, |model| model.cache_bytes(&mut lengths))
    }

    /// Grows a tree for each request that is decoding, and schedules the nodes that are worth a row.
    /// Returns the seconds that this took.
    pub fn draft<'a>(
        &mut self,
        drafts: &'a mut [Draft<'_>],
        budget: &DraftBudget<'a>,
        context: Context<'a>,
    ) -> Result<f64> {
        let most_nodes = budget.most_nodes.min(self.fixed_nodes.unwrap_or(usize::MAX));
        if most_nodes == 0 || !drafts.iter().any(|draft| draft.can_grow_below(0)) {
            return Ok(0.0);
        }
        let began = Instant::now();
        let span = tracing::info_span!(
            target: TRACE_TARGET,
            "draft",
            nodes = tracing::field::Empty,
            depth = tracing::field::Empty,
            steps = tracing::field::Empty,
        );
        for draft in drafts.iter_mut().filter(|draft| draft.can_grow_below(0)) {
            let place = draft.constraint.as_deref().map(GrammarConstraint::place);
            draft.tree = Tree::new(draft.tokens[draft.tokens.len() - 1], place);
        }
        let budget = DraftBudget { most_nodes, ..*budget };
        let (declined, nodes) = (vec![false; drafts.len()], drafts.len());
        let mut round = Round { drafts, context, budget, token_rate: 0.0, began, declined, nodes };
        self.model.iter_mut().for_each(|model| model.begin_round());
        self.raise_token_rate(self.token_rate, &mut round);

        let steps = self.grow_with_model(&mut round)?;
        if let Some(model) = &mut self.model {
            model.account(steps > 0, round.budget.byte_seconds);
        }
        if steps == 0 {
            self.retry_credit += RETRY_SHARE * (round.budget.seconds)(0);
            self.retry(&mut round)?;
        }
        let selected = self.grow_with_hints(&mut round)?;
        schedule(round.drafts.iter_mut().map(|draft| &mut draft.tree), selected.nodes);

        // A batch that has narrowed gives back what its trees took, but not for every small change.
        self.tree_memory.shrink(4 * round.tree_bytes(1));
        self.token_rate = self.token_rate_with(selected, &round);
        let depth = round.drafts.iter().map(|draft| draft.tree.depth()).max().unwrap_or(0);
        span.record("nodes", selected.nodes as i64)
            .record("depth", depth as i64)
            .record("steps", steps);
        Ok(began.elapsed().as_secs_f64())
    }

    /// After a pass: learns from the paths that the target took through the trees. Each request has
    /// a segment of the pass.
    pub fn learn(
        &mut self,
        drafts: &mut [Draft<'_>],
        segments: &[Segment],
        read_states: &mut ReadStates<'_>,
    ) -> Result<()> {
        let was_modelled = |draft: &Draft<'_>| {
            draft.tree.nodes.first().is_some_and(|root| root.draft_slot.is_some())
        };
        let with_trees = drafts.iter().filter(|draft| draft.tree.nodes.len() > 1);
        let modelled = with_trees.clone().filter(|draft| was_modelled(draft)).count();
        let hinted = with_trees.count() - modelled;
        for draft in drafts.iter_mut() {
            let alike = if was_modelled(draft) { modelled } else { hinted };
            draft.tree.verdicts().for_each(|verdicts| self.calibration.observe(verdicts, alike));
            self.model.iter_mut().for_each(|model| model.observe(draft));
            draft.constraint.iter_mut().for_each(|constraint| constraint.discard_tentative());
        }
        self.model.iter_mut().try_for_each(|model| model.keep_states(drafts, segments, read_states))
    }

    /// What the token rate becomes if the pass goes ahead with these nodes.
    fn token_rate_with(&self, selected: Selection, round: &Round<'_, '_>) -> TokenRate {
        let drafting = round.began.elapsed().as_secs_f64();
        self.token_rate.after(selected, round.drafts.len(), &round.budget, drafting)
    }

    /// A growing tree shows what time is worth. Without this, an engine's first pass would value
    /// time at plain decoding's rate, and take far too many nodes.
    fn raise_token_rate(&self, rate: TokenRate, round: &mut Round<'_, '_>) {
        if self.fixed_nodes.is_none() {
            let per_second = rate.per_second(round.drafts.len(), &round.budget);
            round.token_rate = round.token_rate.max(per_second);
        }
    }

    /// Runs the model on the most promising nodes, step by step, and returns how many steps.
    fn grow_with_model(&mut self, round: &mut Round<'_, '_>) -> Result<i64> {
        let Some(step_nodes) = self.model.as_ref().map(|it| it.step_cost().most_nodes) else {
            return Ok(0);
        };
        let (mut steps, mut expansions_left) = (0, round.most_expansions());
        loop {
            let mut nodes = self.next_steps(round);
            nodes.truncate(expansions_left);
            if nodes.is_empty() {
                return Ok(steps);
            }
            expansions_left -= nodes.len();
            nodes.sort_unstable();
            for nodes in nodes.chunks(step_nodes) {
                if round.context.shared.mode() == Mode::Stopped || !self.step(nodes, round)? {
                    return Ok(steps);
                }
                steps += 1;
            }
        }
    }

    /// The nodes for the model to read next: none, if they promise less than that costs. Ranking
    /// takes time in proportion to the batch, so one ranking serves as many steps as the roots fill.
    fn next_steps(&self, round: &mut Round<'_, '_>) -> Vec<(usize, NodeId)> {
        let Some(model) = &self.model else { return Vec::new() };
        let (mut open, selected) = round.open_nodes();
        self.raise_token_rate(self.token_rate_with(selected, round), round);
        let (drafts, cost) = (&*round.drafts, model.step_cost());
        open.retain(|it| {
            !round.declined[it.request] && model.reaches(&drafts[it.request], it.node)
        });
        open.truncate(drafts.len().next_multiple_of(cost.most_nodes));

        // Loading the model, and catching up on a request, serve later passes too.
        let (mut investment, mut backlog) = (cost.load_seconds / EXPECTED_TOKENS as f64, 0);
        let coverage = f64::from(self.calibration.draft_coverage());
        let full_step = model.step_seconds(cost.most_nodes);
        let options = open.iter().enumerate().map(|(index, candidate)| {
            if candidate.node == ROOT {
                let draft = &drafts[candidate.request];
                let generated = draft.generated();
                let to_come =
                    (draft.job.max_tokens - generated).min(generated.max(EXPECTED_TOKENS));
                let before = model.catch_up_seconds(backlog);
                backlog += model.backlog(draft).saturating_sub(1);
                investment += (model.catch_up_seconds(backlog) - before) * 2.0 / to_come as f64;
            }
            let steps = (index / cost.most_nodes) as f64 * full_step
                + model.step_seconds(index % cost.most_nodes + 1);
            (f64::from(candidate.chance) * coverage, steps + investment)
        });
        let count = selection::worth_expanding(options, selected.threshold, round.token_rate);
        open[..count].iter().map(|candidate| (candidate.request, candidate.node)).collect()
    }

    /// A model that is never run can never show that it has become useful, so it gets one root
    /// whenever the saved time covers that.
    fn retry(&mut self, round: &mut Round<'_, '_>) -> Result<()> {
        let Some(model) = &self.model else { return Ok(()) };
        let least = model.step_cost().load_seconds + model.step_seconds(1);
        let is_affordable = |draft: &Draft<'_>| {
            draft.can_grow_below(0)
                && model.reaches(draft, ROOT)
                && least + model.catch_up_seconds(model.backlog(draft).saturating_sub(1))
                    <= self.retry_credit
        };
        if let Some(request) = round.drafts.iter().position(is_affordable) {
            self.retry_credit = 0.0;
            self.step(&[(request, ROOT)], round)?;
        }
        Ok(())
    }

    /// Has the model expand some nodes, which ascend. False if there is no memory, or it cannot run.
    fn step(&mut self, nodes: &[(usize, NodeId)], round: &mut Round<'_, '_>) -> Result<bool> {
        let can_step = self.reserve(round, nodes.len());
        let Some(model) = self.model.as_mut().filter(|_| can_step) else { return Ok(false) };
        if !model.prepare()? {
            return Ok(false);
        }
        let begin = |&(request, node): &_| Expansion::begin(round.drafts, request, node);
        let mut expansions: Vec<_> = nodes.iter().map(begin).collect();
        model.propose(round.drafts, &mut expansions, &mut round.context)?;
        nodes.iter().for_each(|&(request, _)| round.declined[request] = true);
        expansions.iter().for_each(|served| round.declined[served.request] = false);
        self.finish(expansions, round).map(|()| true)
    }

    /// Extends the leaves that would be scheduled with what needs no model.
    fn grow_with_hints(&mut self, round: &mut Round<'_, '_>) -> Result<Selection> {
        let mut expansions_left = round.most_expansions();
        loop {
            let (open, selected) = round.open_nodes();
            if open.is_empty() || expansions_left == 0 || !self.reserve(round, 1) {
                return Ok(selected);
            }
            self.raise_token_rate(self.token_rate_with(selected, round), round);
            // Ranking takes time in proportion to all the trees. So in a wide batch, children that
            // beat the threshold are expanded too before the next one.
            let mut followed_left = (round.nodes / NODES_PER_UNRANKED).saturating_sub(open.len());
            let mut open = VecDeque::from_iter(open.iter().map(|it| (it.request, it.node)));
            while let Some((request, node)) = open.pop_front() {
                if expansions_left == 0 || !self.reserve(round, 1) {
                    break;
                }
                expansions_left -= 1;
                self.finish(vec![Expansion::begin(round.drafts, request, node)], round)?;
                let draft = &round.drafts[request];
                let is_promising = |&child: &NodeId| {
                    let Node { chance, depth, .. } = draft.tree.nodes[child];
                    f64::from(chance) >= selected.threshold && draft.can_grow_below(depth)
                };
                let children = draft.tree.nodes[node].children.clone().unwrap_or_default();
                for child in children.filter(is_promising).take(followed_left) {
                    open.push_back((request, child));
                    followed_left -= 1;
                }
            }
        }
    }

    /// Adds the hints to some expansions, and puts the result in the trees.
    fn finish(&mut self, mut expansions: Vec<Expansion>, round: &mut Round<'_, '_>) -> Result<()> {
        for hinter in &mut self.hinters {
            hinter.propose(round.drafts, &mut expansions, &mut round.context)?;
        }
        for expansion in expansions {
            let draft = &mut round.drafts[expansion.request];
            let before = draft.tree.nodes.len();
            expansion.finish(draft, &self.calibration, &round.context.shared.processor);
            round.nodes += draft.tree.nodes.len() - before;
        }
        Ok(())
    }

    /// Reserves the memory to expand so many more nodes. False if the budget has none.
    fn reserve(&mut self, round: &Round<'_, '_>, expansions: usize) -> bool {
        let bytes = round.tree_bytes(expansions);
        let memory = &mut self.tree_memory;
        bytes <= memory.bytes()
            || [bytes + bytes / 4, bytes].iter().any(|&to| memory.resize(to).is_ok())
    }
}

impl Round<'_, '_> {
    /// What the trees may take after so many more expansions.
    fn tree_bytes(&self, expansions: usize) -> u64 {
        NODE_BYTES * (self.nodes + MOST_NEW_NODES * expansions) as u64
    }

    fn most_expansions(&self) -> usize {
        EXPANSIONS_PER_NODE * self.budget.most_nodes + self.drafts.len()
    }

    /// The roots, and the nodes that would be scheduled, which have not been expanded, likeliest first.
    fn open_nodes(&self) -> (Vec<Candidate>, Selection) {
        let candidates = selection::rank(self.drafts.iter().map(|draft| &draft.tree));
        let selected = selection::select(&candidates, &self.budget, self.token_rate);
        let roots =
            (0..self.drafts.len()).map(|request| Candidate { request, node: ROOT, chance: 1.0 });
        let is_open = |candidate: &Candidate| {
            let draft = &self.drafts[candidate.request];
            let node = draft.tree.nodes.get(candidate.node);
            node.is_some_and(|node| node.children.is_none() && draft.can_grow_below(node.depth))
        };
        let open = roots.chain(candidates[..selected.nodes].iter().copied()).filter(is_open);
        (open.collect(), selected)
    }
}
