//! Draft trees, grown best first for as long as growing them pays.
//!
//! Nothing here can change an answer. A tree only decides which rows are in a pass; the target samples
//! as it would without one.

mod calibration;
mod draft_cache;
mod draft_model;
mod ngram;
mod propose;
mod selection;
mod tree;

use std::sync::Arc;
use std::time::Instant;

pub use draft_model::{DraftModel, STEP};
pub use ngram::INDEXED_TOKENS;
pub use selection::DraftBudget;
pub use tree::Tree;

use super::constraint::GrammarConstraint;
use super::sequence::Sequence;
use super::shared::{Mode, Shared};
use calibration::Calibration;
use draft_cache::DraftCache;
use ngram::NgramIndex;
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_telemetry::TRACE_TARGET;
use selection::{Candidate, Selection};
use tree::{Node, NodeId, ROOT};

const DEEPEST: usize = 128;
/// A node in a list that grows by doubling, with its candidate.
const NODE_BYTES: u64 = 3 * size_of::<Node>() as u64;
/// An answer is expected to go on for as long as it has, and for at least this many tokens.
const EXPECTED_TOKENS: usize = 32;
/// A draft model reads at most this many nodes for each that can be scheduled.
const READS_PER_NODE: usize = 2;
/// The share of the time that goes to retrying a draft model that has not been paying.
const RETRY_SHARE: f64 = 0.01;

/// What is kept for one request from pass to pass.
pub struct Drafting<B: Backend> {
    ngrams: NgramIndex,
    cache: Option<DraftCache<B>>,
    /// The draft model cannot serve it in this pass.
    sits_out: bool,
}

impl<B: Backend> Default for Drafting<B> {
    fn default() -> Self {
        Self { ngrams: NgramIndex::default(), cache: None, sits_out: false }
    }
}

impl<B: Backend> Drafting<B> {
    pub fn cache_bytes(&self) -> u64 {
        self.cache.as_ref().map_or(0, DraftCache::bytes)
    }

    /// The draft model reads the request again if it is needed again.
    pub fn drop_cache(&mut self) {
        self.cache = None;
    }
}

pub struct Speculator<B: Backend> {
    draft: Option<DraftModel<B>>,
    calibration: Calibration,
    fixed_nodes: Option<usize>,
    /// Recent tokens for each request, and the time that they took, in plain passes.
    recent: (f64, f64),
    /// Seconds saved up for a retry.
    retry_credit: f64,
    tree_memory: Reservation,
}

/// The limits within which one pass's trees grow.
struct Round<'a> {
    budget: DraftBudget<'a>,
    /// Tokens a second. Zero when the number of nodes is fixed.
    token_rate: f64,
    began: Instant,
    shared: &'a Shared,
}

impl<B: Backend> Speculator<B> {
    pub fn new(
        draft: Option<DraftModel<B>>,
        fixed_nodes: Option<usize>,
        ledger: &Arc<Ledger>,
    ) -> Self {
        Self {
            draft,
            calibration: Calibration::default(),
            fixed_nodes,
            recent: (0.0, 0.0),
            retry_credit: 0.0,
            tree_memory: ledger.empty(),
        }
    }

    pub fn rest(&mut self) {
        self.tree_memory.shrink(0);
    }

    /// Makes room to expand so many nodes. False if the budget has none.
    fn afford(&mut self, running: &[Sequence<B>], expansions: usize) -> bool {
        let nodes: usize = running.iter().map(|sequence| sequence.tree.nodes.len()).sum();
        let bytes = NODE_BYTES * (nodes + propose::MOST_NEW_NODES * expansions) as u64;
        bytes <= self.tree_memory.bytes() || self.tree_memory.resize(bytes).is_ok()
    }

    /// What a scheduled node takes here: its unscheduled siblings, and its slot in the draft's cache.
    pub fn node_bytes(&self) -> u64 {
        NODE_BYTES * propose::MOST_NEW_NODES as u64
            + self.draft.as_ref().map_or(0, DraftModel::slot_bytes)
    }

    /// What the draft's caches have yet to take, and may take even if the target's KV must spill.
    pub fn appetite(&self, running: &[Sequence<B>]) -> u64 {
        self.draft.as_ref().map_or(0, |draft| draft.appetite(running))
    }

    /// Grows a tree for each request that is decoding, and schedules the nodes that are worth a row.
    pub fn draft(
        &mut self,
        running: &mut [Sequence<B>],
        budget: &DraftBudget<'_>,
        shared: &Shared,
        scratch: &mut [f32],
    ) -> Result<usize> {
        let most_nodes = budget.most_nodes.min(self.fixed_nodes.unwrap_or(usize::MAX));
        if most_nodes == 0 || !running.iter().any(|sequence| has_room_below(sequence, 0)) {
            return Ok(0);
        }
        let began = Instant::now();
        let span = tracing::info_span!(
            target: TRACE_TARGET,
            "draft",
            nodes = tracing::field::Empty,
            depth = tracing::field::Empty,
            steps = tracing::field::Empty,
        );
        for sequence in running.iter_mut().filter(|sequence| has_room_below(sequence, 0)) {
            sequence.drafting.ngrams.extend(&sequence.tokens);
            sequence.drafting.sits_out = false;
            let root = sequence.tokens[sequence.tokens.len() - 1];
            sequence.tree =
                Tree::new(root, sequence.constraint.as_ref().map(GrammarConstraint::place));
        }
        let token_rate = self.token_rate(self.recent, running.len(), budget);
        let mut round =
            Round { budget: DraftBudget { most_nodes, ..*budget }, token_rate, began, shared };

        let steps = self.grow_with_model(running, &mut round, scratch)?;
        if let Some(draft) = &mut self.draft {
            draft.account(steps > 0, budget.byte_seconds);
        }
        if steps == 0 {
            self.retry_credit += RETRY_SHARE * (budget.seconds)(0);
            self.retry(running, &round, scratch)?;
        }
        let selected = self.grow_with_hints(running, &mut round);
        Self::select(running, selected.nodes);

        let seconds = began.elapsed().as_secs_f64();
        self.recent = self.recent_with(selected, running.len(), &round);
        for sequence in running.iter_mut().filter(|sequence| sequence.is_decoding()) {
            sequence.stats.draft_seconds += seconds;
        }
        let depth = running.iter().map(|sequence| sequence.tree.depth()).max().unwrap_or(0);
        span.record("nodes", selected.nodes as i64)
            .record("depth", depth as i64)
            .record("steps", steps);
        Ok(selected.nodes)
    }

    /// What [`Self::recent`] becomes if the pass goes ahead with these nodes.
    fn recent_with(&self, selected: Selection, requests: usize, round: &Round<'_>) -> (f64, f64) {
        let seconds = (round.budget.seconds)(selected.nodes) + round.began.elapsed().as_secs_f64();
        let (tokens, passes) =
            (1.0 + selected.tokens / requests as f64, seconds / (round.budget.seconds)(0));
        (0.8 * self.recent.0 + tokens, 0.8 * self.recent.1 + passes)
    }

    /// The tokens a second that such a record promises.
    fn token_rate(
        &self,
        (tokens, passes): (f64, f64),
        requests: usize,
        budget: &DraftBudget<'_>,
    ) -> f64 {
        let speedup = if self.fixed_nodes.is_some() { 0.0 } else { (tokens / passes).max(1.0) };
        speedup * requests as f64 / (budget.seconds)(0)
    }

    /// A growing tree shows what time is worth. Without this, an engine's first pass would price
    /// it at plain decoding's rate, and take far too many nodes.
    fn raise_token_rate(&self, selected: Selection, requests: usize, round: &mut Round<'_>) {
        let promised =
            self.token_rate(self.recent_with(selected, requests, round), requests, &round.budget);
        round.token_rate = round.token_rate.max(promised);
    }

    /// Schedules the likeliest `nodes` nodes of all the trees, and returns that number.
    pub fn select(running: &mut [Sequence<B>], nodes: usize) -> usize {
        let mut scheduled = vec![Vec::new(); running.len()];
        rank(running)
            .iter()
            .take(nodes)
            .for_each(|candidate| scheduled[candidate.sequence].push(candidate.node));
        running
            .iter_mut()
            .zip(scheduled)
            .for_each(|(sequence, scheduled)| sequence.tree.schedule(scheduled));
        nodes
    }

    /// After a pass: learns from the target's choices, and keeps only the path that it took.
    pub fn learn(&mut self, sequence: &mut Sequence<B>) {
        let tree = std::mem::take(&mut sequence.tree);
        tree.verdicts().for_each(|verdicts| self.calibration.observe(verdicts));
        if let Some(cache) = &mut sequence.drafting.cache {
            // The last token is read again as the next root, since its logits were not kept.
            let room = (cache.seen(&sequence.tokens) - 1).saturating_sub(cache.kv.len());
            cache.kv.commit_path(tree.confirmed().map_while(|node| node.draft_slot).take(room));
            let nodes = std::mem::take(&mut cache.parents).len();
            cache.shrink(cache.kv.len() + nodes);
        }
        if let Some(constraint) = &mut sequence.constraint {
            constraint.discard_tentative();
        }
    }

    /// Runs the draft model on the most promising nodes, step by step, and returns how many steps.
    fn grow_with_model(
        &mut self,
        running: &mut [Sequence<B>],
        round: &mut Round<'_>,
        scratch: &mut [f32],
    ) -> Result<i64> {
        let (mut steps, mut reads_left) =
            (0, READS_PER_NODE * round.budget.most_nodes + running.len());
        while reads_left > 0 && round.shared.mode() != Mode::Stopped {
            let mut nodes = self.next_step(running, round);
            nodes.truncate(reads_left);
            reads_left -= nodes.len();
            if !self.step(running, nodes, round, scratch)? {
                break;
            }
            steps += 1;
        }
        Ok(steps)
    }

    /// A draft model that is never run can never show that it has become useful, so it gets one
    /// root whenever the saved time covers that.
    fn retry(
        &mut self,
        running: &mut [Sequence<B>],
        round: &Round<'_>,
        scratch: &mut [f32],
    ) -> Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        let is_affordable = |sequence: &Sequence<B>| {
            has_room_below(sequence, 0)
                && draft.reaches(sequence, ROOT)
                && draft.wake_seconds() + draft.cost.seconds(draft.backlog(sequence))
                    <= self.retry_credit
        };
        if let Some(sequence) = running.iter().position(is_affordable) {
            self.retry_credit = 0.0;
            self.step(running, vec![(sequence, ROOT)], round, scratch)?;
        }
        Ok(())
    }

    /// Has the draft model expand some nodes. False if there are none, or there is no room.
    fn step(
        &mut self,
        running: &mut [Sequence<B>],
        mut nodes: Vec<(usize, NodeId)>,
        round: &Round<'_>,
        scratch: &mut [f32],
    ) -> Result<bool> {
        let can_step = !nodes.is_empty() && self.afford(running, nodes.len());
        let Some(draft) = self.draft.as_mut().filter(|_| can_step) else { return Ok(false) };
        if !draft.wake()? {
            return Ok(false);
        }
        nodes.sort_unstable();
        draft.step(running, &nodes, round.shared, |sequence, node, logits| {
            let common = logits.len().min(scratch.len());
            let logits = copy_finite(&logits[..common], &mut scratch[..common]);
            propose::expand(sequence, node, logits, &self.calibration, &round.shared.processor);
        })?;
        Ok(true)
    }

    /// The nodes for the draft model to read next: none, if they promise less than the step costs.
    fn next_step(&self, running: &[Sequence<B>], round: &mut Round<'_>) -> Vec<(usize, NodeId)> {
        let Some(draft) = &self.draft else { return Vec::new() };
        let (mut open, selected) = open_nodes(running, round);
        self.raise_token_rate(selected, running.len(), round);
        open.retain(|candidate| {
            let sequence = &running[candidate.sequence];
            !sequence.drafting.sits_out && draft.reaches(sequence, candidate.node)
        });
        open.truncate(STEP.logit_rows);
        let coverage = f64::from(self.calibration.draft_coverage());
        let (mut best, mut best_gain, mut tokens) = (0, 0.0, 0.0);
        // Loading the model, and catching up on a request, serve later passes too.
        let mut investment = draft.wake_seconds() / EXPECTED_TOKENS as f64;
        for (count, candidate) in (1..).zip(&open) {
            let sequence = &running[candidate.sequence];
            tokens += yield_above(f64::from(candidate.chance) * coverage, selected.threshold);
            if candidate.node == ROOT {
                let generated = sequence.generated();
                let to_come =
                    (sequence.job.max_tokens - generated).min(generated.max(EXPECTED_TOKENS));
                let catching_up =
                    draft.cost.seconds(draft.backlog(sequence)) - draft.cost.seconds(1);
                investment += catching_up * 2.0 / to_come as f64;
            }
            let gain = tokens - round.token_rate * (draft.cost.seconds(count) + investment);
            if gain > best_gain || round.token_rate == 0.0 {
                (best, best_gain) = (count, gain);
            }
        }
        open[..best].iter().map(|candidate| (candidate.sequence, candidate.node)).collect()
    }

    /// Extends the leaves that would be scheduled with what needs no model.
    fn grow_with_hints(&mut self, running: &mut [Sequence<B>], round: &mut Round<'_>) -> Selection {
        let mut expansions_left = READS_PER_NODE * round.budget.most_nodes + running.len();
        loop {
            let (mut open, selected) = open_nodes(running, round);
            open.truncate(expansions_left);
            if open.is_empty() || !self.afford(running, open.len()) {
                return selected;
            }
            self.raise_token_rate(selected, running.len(), round);
            expansions_left -= open.len();
            for Candidate { sequence, node, .. } in open {
                propose::expand(
                    &mut running[sequence],
                    node,
                    None,
                    &self.calibration,
                    &round.shared.processor,
                );
            }
        }
    }
}

fn rank<B: Backend>(running: &[Sequence<B>]) -> Vec<Candidate> {
    selection::rank(running.iter().map(|sequence| &sequence.tree))
}

/// The roots, and the nodes that would be scheduled, which have not been expanded, likeliest first.
fn open_nodes<B: Backend>(
    running: &[Sequence<B>],
    round: &Round<'_>,
) -> (Vec<Candidate>, Selection) {
    let candidates = rank(running);
    let selected = selection::select(&candidates, &round.budget, round.token_rate);
    let roots = (0..running.len()).map(|sequence| Candidate { sequence, node: ROOT, chance: 1.0 });
    let is_open = |candidate: &Candidate| {
        let sequence = &running[candidate.sequence];
        let node = sequence.tree.nodes.get(candidate.node);
        node.is_some_and(|node| node.children.is_none() && has_room_below(sequence, node.depth))
    };
    (roots.chain(candidates[..selected.nodes].iter().copied()).filter(is_open).collect(), selected)
}

/// Whether a child of a node at this depth could yield a token that the request has memory for.
fn has_room_below<B: Backend>(sequence: &Sequence<B>, depth: usize) -> bool {
    let tokens_left = sequence.job.reserved_tokens - sequence.generated();
    sequence.is_at_its_tip() && depth + 1 < tokens_left.min(DEEPEST)
}

/// The tokens to expect, net of their rows, from children whose chances add up to `chance`. A
/// typical draft puts most of that on one child.
fn yield_above(chance: f64, threshold: f64) -> f64 {
    [0.72, 0.14, 0.05].map(|share| (share * chance - threshold).max(0.0)).iter().sum()
}

/// A damaged draft's logits count as no opinion.
fn copy_finite<'a>(logits: &[f32], scratch: &'a mut [f32]) -> Option<&'a mut [f32]> {
    scratch.copy_from_slice(logits);
    super::scoring::all_finite(logits).then_some(scratch)
}
