//! Draft trees, grown best first for as long as growing them pays.
//!
//! Nothing here can change an answer. A tree only decides which rows ride a pass; the target samples
//! as it would without one.

mod auction;
mod calibration;
mod draft_cache;
mod draft_model;
mod ngram;
mod propose;
mod tree;

use std::sync::Arc;
use std::time::Instant;

pub use auction::Offer;
pub use draft_model::{DraftModel, STEP};
pub use ngram::INDEXED_TOKENS;
pub use tree::Tree;

use super::lock::Lock;
use super::sequence::Sequence;
use super::shared::{Mode, Shared};
use auction::{Award, Bid};
use calibration::Calibration;
use draft_cache::DraftCache;
use ngram::NgramIndex;
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_telemetry::TRACE_TARGET;
use tree::{Node, NodeId, ROOT};

const DEEPEST: usize = 128;
/// A node in a list that grows by doubling, with its bid.
const NODE_BYTES: u64 = 3 * size_of::<Node>() as u64;
/// An answer is expected to go on for as long as it has, and for at least this many tokens.
const EXPECTED_TOKENS: usize = 32;
/// A draft model reads at most this many nodes for each that can ride.
const READS_PER_RIDER: usize = 2;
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

/// The terms on which one pass's trees grow.
struct Round<'a> {
    offer: Offer<'a>,
    /// Tokens a second. Zero when the number of nodes is fixed.
    price: f64,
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

    /// What a riding node takes here: its unseated siblings, and its slot in the draft's cache.
    pub fn node_bytes(&self) -> u64 {
        NODE_BYTES * propose::MOST_NEW_NODES as u64
            + self.draft.as_ref().map_or(0, DraftModel::slot_bytes)
    }

    /// What the draft's caches have yet to take, and may take even if the target's KV must spill.
    pub fn appetite(&self, running: &[Sequence<B>]) -> u64 {
        self.draft.as_ref().map_or(0, |draft| draft.appetite(running))
    }

    /// Grows a tree for each request that is decoding, and seats the nodes that are worth a row.
    pub fn draft(
        &mut self,
        running: &mut [Sequence<B>],
        offer: &Offer<'_>,
        shared: &Shared,
        scratch: &mut [f32],
    ) -> Result<usize> {
        let most_nodes = offer.most_nodes.min(self.fixed_nodes.unwrap_or(usize::MAX));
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
            sequence.tree = Tree::new(root, sequence.lock.as_ref().map(Lock::place));
        }
        let price = self.price(self.recent, running.len(), offer);
        let mut round = Round { offer: Offer { most_nodes, ..*offer }, price, began, shared };

        let steps = self.grow_with_model(running, &mut round, scratch)?;
        if let Some(draft) = &mut self.draft {
            draft.account(steps > 0, offer.byte_seconds);
        }
        if steps == 0 {
            self.retry_credit += RETRY_SHARE * (offer.seconds)(0);
            self.retry(running, &round, scratch)?;
        }
        let award = self.grow_with_hints(running, &mut round);
        Self::select(running, award.nodes);

        let seconds = began.elapsed().as_secs_f64();
        self.recent = self.recent_with(award, running.len(), &round);
        for sequence in running.iter_mut().filter(|sequence| sequence.is_decoding()) {
            sequence.stats.draft_seconds += seconds;
        }
        let depth = running.iter().map(|sequence| sequence.tree.depth()).max().unwrap_or(0);
        span.record("nodes", award.nodes as i64)
            .record("depth", depth as i64)
            .record("steps", steps);
        Ok(award.nodes)
    }

    /// What [`Self::recent`] becomes if the pass goes ahead with these nodes.
    fn recent_with(&self, award: Award, requests: usize, round: &Round<'_>) -> (f64, f64) {
        let seconds = (round.offer.seconds)(award.nodes) + round.began.elapsed().as_secs_f64();
        let (tokens, passes) =
            (1.0 + award.tokens / requests as f64, seconds / (round.offer.seconds)(0));
        (0.8 * self.recent.0 + tokens, 0.8 * self.recent.1 + passes)
    }

    /// The tokens a second that such a record promises.
    fn price(&self, (tokens, passes): (f64, f64), requests: usize, offer: &Offer<'_>) -> f64 {
        let speedup = if self.fixed_nodes.is_some() { 0.0 } else { (tokens / passes).max(1.0) };
        speedup * requests as f64 / (offer.seconds)(0)
    }

    /// A growing tree shows what time is worth. Without this, an engine's first pass would price
    /// it at plain decoding's rate, and take far too many nodes.
    fn raise_price(&self, award: Award, requests: usize, round: &mut Round<'_>) {
        let promised = self.price(self.recent_with(award, requests, round), requests, &round.offer);
        round.price = round.price.max(promised);
    }

    /// Seats the likeliest `nodes` nodes of all the trees, and returns that number.
    pub fn select(running: &mut [Sequence<B>], nodes: usize) -> usize {
        let mut riders = vec![Vec::new(); running.len()];
        rank(running).iter().take(nodes).for_each(|bid| riders[bid.sequence].push(bid.node));
        running.iter_mut().zip(riders).for_each(|(sequence, riders)| sequence.tree.seat(riders));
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
        if let Some(lock) = &mut sequence.lock {
            lock.discard_tentative();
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
            (0, READS_PER_RIDER * round.offer.most_nodes + running.len());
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
            propose::expand(sequence, node, logits, &self.calibration, &round.shared.intake);
        })?;
        Ok(true)
    }

    /// The nodes for the draft model to read next: none, if they promise less than the step costs.
    fn next_step(&self, running: &[Sequence<B>], round: &mut Round<'_>) -> Vec<(usize, NodeId)> {
        let Some(draft) = &self.draft else { return Vec::new() };
        let (mut open, award) = open_nodes(running, round);
        self.raise_price(award, running.len(), round);
        open.retain(|bid| {
            let sequence = &running[bid.sequence];
            !sequence.drafting.sits_out && draft.reaches(sequence, bid.node)
        });
        open.truncate(STEP.logit_rows);
        let coverage = f64::from(self.calibration.draft_coverage());
        let (mut best, mut best_gain, mut tokens) = (0, 0.0, 0.0);
        // Loading the model, and catching up on a request, serve later passes too.
        let mut investment = draft.wake_seconds() / EXPECTED_TOKENS as f64;
        for (count, bid) in (1..).zip(&open) {
            let sequence = &running[bid.sequence];
            tokens += yield_above(f64::from(bid.chance) * coverage, award.threshold);
            if bid.node == ROOT {
                let generated = sequence.generated();
                let to_come =
                    (sequence.job.max_tokens - generated).min(generated.max(EXPECTED_TOKENS));
                let catching_up =
                    draft.cost.seconds(draft.backlog(sequence)) - draft.cost.seconds(1);
                investment += catching_up * 2.0 / to_come as f64;
            }
            let gain = tokens - round.price * (draft.cost.seconds(count) + investment);
            if gain > best_gain || round.price == 0.0 {
                (best, best_gain) = (count, gain);
            }
        }
        open[..best].iter().map(|bid| (bid.sequence, bid.node)).collect()
    }

    /// Extends the leaves that would ride with what needs no model.
    fn grow_with_hints(&mut self, running: &mut [Sequence<B>], round: &mut Round<'_>) -> Award {
        let mut expansions_left = READS_PER_RIDER * round.offer.most_nodes + running.len();
        loop {
            let (mut open, award) = open_nodes(running, round);
            open.truncate(expansions_left);
            if open.is_empty() || !self.afford(running, open.len()) {
                return award;
            }
            self.raise_price(award, running.len(), round);
            expansions_left -= open.len();
            for Bid { sequence, node, .. } in open {
                propose::expand(
                    &mut running[sequence],
                    node,
                    None,
                    &self.calibration,
                    &round.shared.intake,
                );
            }
        }
    }
}

fn rank<B: Backend>(running: &[Sequence<B>]) -> Vec<Bid> {
    auction::rank(running.iter().map(|sequence| &sequence.tree))
}

/// The roots and would-be riders that have not been expanded, likeliest first.
fn open_nodes<B: Backend>(running: &[Sequence<B>], round: &Round<'_>) -> (Vec<Bid>, Award) {
    let bids = rank(running);
    let award = auction::award(&bids, &round.offer, round.price);
    let roots = (0..running.len()).map(|sequence| Bid { sequence, node: ROOT, chance: 1.0 });
    let is_open = |bid: &Bid| {
        let sequence = &running[bid.sequence];
        let node = sequence.tree.nodes.get(bid.node);
        node.is_some_and(|node| node.children.is_none() && has_room_below(sequence, node.depth))
    };
    (roots.chain(bids[..award.nodes].iter().copied()).filter(is_open).collect(), award)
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
