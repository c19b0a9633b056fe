//! The sources of draft tokens, and what they may see of a request.

use std::any::Any;

use queuellm_backend::Segment;
use queuellm_base::error::Result;
use queuellm_text::TokenId;

use super::calibration::{Calibration, Guess, Hint};
use super::tree::{NodeId, ROOT, Tree};
use crate::channel::EventSender;
use crate::constraint::{GrammarConstraint, GrammarPosition};
use crate::sampling::Occurrences;
use crate::shared::Shared;
use crate::validate::{InputProcessor, Job};

pub const DEEPEST: usize = 128;
/// The most tokens that a model proposes after one node.
const MOST_PREDICTIONS: usize = 16;
/// The most nodes that one expansion adds, hints included.
pub const MOST_NEW_NODES: usize = MOST_PREDICTIONS + 4;
/// Softens the gap between a model's scores into a chance that the target ranks them the same way.
const DRAFT_ERROR: f64 = 0.7;
/// Tokens further than this behind a model's favourite, in logits, are not proposed.
const MARGIN: f64 = 7.0 * DRAFT_ERROR;

/// A source of guesses at the tokens that follow a node.
pub trait Proposer {
    /// Adds its guesses to each expansion. They are ordered by request. It may remove those that it
    /// cannot serve, and their nodes then stay open.
    fn propose(
        &mut self,
        drafts: &mut [Draft<'_>],
        expansions: &mut Vec<Expansion>,
        context: &mut Context<'_>,
    ) -> Result<()>;
}

/// A proposer that runs a model. Its steps take time and memory, so it is asked only where that pays.
pub trait ModelProposer: Proposer {
    /// Called before each step. False if it cannot run now: answers are the same without it.
    fn prepare(&mut self) -> Result<bool>;

    /// Called before the first step of each pass.
    fn begin_round(&mut self) {}

    fn step_cost(&self) -> StepCost;

    /// The time of one step that expands so many nodes.
    fn step_seconds(&self, nodes: usize) -> f64;

    /// What it adds to steps to read so many tokens on the way to their roots.
    fn catch_up_seconds(&self, tokens: usize) -> f64;

    /// The tokens of a request that a step must read to reach its root, the root included.
    fn backlog(&self, draft: &Draft<'_>) -> usize;

    /// Whether it can propose after this node.
    fn reaches(&self, draft: &Draft<'_>, node: NodeId) -> bool;

    /// Called once for each pass that has trees. `byte_seconds` is what a byte of its memory would
    /// have saved in that pass by holding weights.
    fn account(&mut self, was_useful: bool, byte_seconds: f64);

    /// Called for each request after every pass of the target, those over its prompt included. The
    /// tree says which nodes the target confirmed.
    fn observe(&mut self, draft: &mut Draft<'_>);

    /// Called after [`ModelProposer::observe`], while the target still has its last layer's output.
    /// There is a segment of the pass for each request.
    fn keep_states(
        &mut self,
        _drafts: &mut [Draft<'_>],
        _segments: &[Segment],
        _read: &mut ReadStates<'_>,
    ) -> Result<()> {
        Ok(())
    }

    /// Frees what it holds for the requests of the moment, since none is left.
    fn rest(&mut self) {}

    /// The memory that [`ModelProposer::release`] would free.
    fn optional_bytes(&self) -> u64 {
        0
    }

    /// Frees all that it can, because a request needs the memory.
    fn release(&mut self) {}

    /// What a node takes in a request's cache.
    fn node_bytes(&self) -> u64;

    /// What its caches should have for requests of these lengths, even if the target's KV must spill.
    fn cache_bytes(&self, lengths: &mut dyn Iterator<Item = usize>) -> u64;
}

/// Visits the target's state in each of some ascending rows of the pass.
pub type ReadStates<'a> = dyn FnMut(&[usize], &mut dyn FnMut(&[f32])) -> Result<()> + 'a;

pub struct StepCost {
    /// The time to load the model first, if it is not loaded.
    pub load_seconds: f64,
    /// In one step.
    pub most_nodes: usize,
}

/// What a model proposer has computed for one request. It can be dropped at any time between passes.
pub trait ModelCache: Any {
    fn bytes(&self) -> u64;
}

/// What proposers remember of one request from pass to pass.
#[derive(Default)]
pub struct DraftState {
    pub(super) cache: Option<Box<dyn ModelCache>>,
}

impl DraftState {
    pub fn cache_bytes(&self) -> u64 {
        self.cache.as_ref().map_or(0, |cache| cache.bytes())
    }

    /// The model reads the request again if it is needed again.
    pub fn drop_cache(&mut self) {
        self.cache = None;
    }

    pub(super) fn cache<C: ModelCache>(&self) -> Option<&C> {
        (self.cache.as_deref()? as &dyn Any).downcast_ref()
    }

    pub(super) fn cache_mut<C: ModelCache>(&mut self) -> Option<&mut C> {
        (self.cache.as_deref_mut()? as &mut dyn Any).downcast_mut()
    }
}

/// A request as speculation sees it, with the tree that is grown for it.
pub struct Draft<'a> {
    pub job: &'a Job,
    pub sender: &'a EventSender,
    /// The prompt, and then the output.
    pub tokens: &'a [TokenId],
    pub seen: &'a Occurrences,
    /// Only its last token has yet to go through the target.
    pub is_decoding: bool,
    /// Mutable for tentative places only. Speculation commits no token.
    pub constraint: Option<&'a mut GrammarConstraint>,
    pub state: &'a mut DraftState,
    pub tree: Tree,
}

impl Draft<'_> {
    pub fn generated(&self) -> usize {
        self.tokens.len() - self.job.prompt.len()
    }

    /// Whether a child of a node at this depth could yield a token that the request has memory for.
    pub fn can_grow_below(&self, depth: usize) -> bool {
        let tokens_left = self.job.reserved_tokens - self.generated();
        self.is_decoding && depth + 1 < tokens_left.min(DEEPEST)
    }
}

/// The model's caches of some requests, whose indices ascend.
pub fn caches_of<'a, C: ModelCache>(
    drafts: &'a mut [Draft<'_>],
    requests: &[usize],
) -> Vec<&'a mut C> {
    let (mut drafts, mut next) = (drafts.iter_mut(), 0);
    let cache = |&request: &usize| {
        let skipped = request - std::mem::replace(&mut next, request + 1);
        drafts.nth(skipped).and_then(|it| it.state.cache_mut()).expect("it has a cache")
    };
    requests.iter().map(cache).collect()
}

pub struct Context<'a> {
    pub shared: &'a Shared,
    /// As long as one row of the target's logits.
    pub scratch: &'a mut [f32],
}

/// A node that is being given its children, and the guesses at them so far.
pub struct Expansion {
    /// An index into the drafts.
    pub request: usize,
    pub node: NodeId,
    /// The tokens after the root, up to and including the node's.
    pub path: Vec<TokenId>,
    /// Where the request's grammar, if it has one, stands after the node.
    pub place: Option<GrammarPosition>,
    pub hints: Vec<(TokenId, Hint)>,
    /// A model's likeliest tokens, each with its probability, if a model was asked.
    predictions: Option<Vec<(TokenId, f32)>>,
    /// The grammar failed on the node, which only leaves it without children.
    is_pruned: bool,
}

impl Expansion {
    pub fn begin(drafts: &mut [Draft<'_>], request: usize, node: NodeId) -> Self {
        let Draft { constraint, tree, .. } = &mut drafts[request];
        if let Some(constraint) = constraint.as_mut().filter(|_| node != ROOT) {
            let (before, token) =
                (tree.nodes[tree.nodes[node].parent].place, tree.nodes[node].token);
            tree.nodes[node].place = before.and_then(|place| constraint.after(place, token).ok());
        }
        let (path, place) = (tree.path(node), tree.nodes[node].place);
        let is_pruned = constraint.is_some() && place.is_none();
        Self { request, node, path, place, hints: Vec::new(), predictions: None, is_pruned }
    }

    /// Takes a model's logits after the node. They get the target's own mask, penalties and noise, so
    /// that the model loses only by being wrong. Logits that are not numbers count as no opinion.
    pub fn predict(&mut self, draft: &mut Draft<'_>, logits: &[f32], context: &mut Context<'_>) {
        let common = logits.len().min(context.scratch.len());
        let scores = &mut context.scratch[..common];
        scores.copy_from_slice(&logits[..common]);
        if self.is_pruned || !crate::scoring::all_finite(scores) {
            return;
        }
        if let Some((constraint, place)) = draft.constraint.as_mut().zip(self.place) {
            let end_tokens = context.shared.processor.tokenizer.end_tokens();
            if constraint.restrict(place, scores, end_tokens).is_err() {
                self.is_pruned = true;
                return;
            }
        }
        let (sampler, index) = (draft.job.sampler, draft.generated() + self.path.len());
        draft.job.steer(scores, index, context.shared.processor.tokenizer.end_tokens());
        sampler.penalize(scores, draft.seen, &self.path);
        let contenders = sampler.contenders(scores, index, MARGIN);
        let weight = |score: f64| ((score - contenders[0].score) / DRAFT_ERROR).exp();
        let total: f64 = contenders.iter().map(|contender| weight(contender.score)).sum();
        let likeliest = contenders.iter().take(MOST_PREDICTIONS);
        self.predictions =
            Some(likeliest.map(|it| (it.token, (weight(it.score) / total) as f32)).collect());
    }

    /// Gives the node its children.
    pub fn finish(
        self,
        draft: &mut Draft<'_>,
        calibration: &Calibration,
        processor: &InputProcessor,
    ) {
        let mut guesses =
            if self.is_pruned { Vec::new() } else { merge(self.predictions, self.hints) };
        // Nothing follows an end token, so a row for it would yield nothing.
        let goes_past_ends = draft.job.params.ignore_eos && draft.constraint.is_none();
        let end_tokens = processor.tokenizer.end_tokens();
        guesses.retain(|(token, _)| {
            (*token as usize) < processor.vocab && (goes_past_ends || !end_tokens.contains(token))
        });
        let total: f32 = guesses.iter().map(|&(_, guess)| calibration.chance(guess)).sum();
        let scale = 0.99 / total.max(0.99);
        let child = |(token, guess)| (token, guess, scale * calibration.chance(guess));
        draft.tree.expand(self.node, guesses.into_iter().map(child));
    }
}

/// One guess for each token that was predicted, hinted at, or both.
fn merge(
    predictions: Option<Vec<(TokenId, f32)>>,
    mut hints: Vec<(TokenId, Hint)>,
) -> Vec<(TokenId, Guess)> {
    let unpredicted = predictions.as_ref().map(|_| 0.0);
    let mut guesses = Vec::new();
    for (token, confidence) in predictions.unwrap_or_default() {
        let hint =
            hints.iter().position(|&(hinted, _)| hinted == token).map(|at| hints.remove(at).1);
        guesses.push((token, Guess::new(Some(confidence), hint)));
    }
    guesses.extend(
        hints.into_iter().map(|(token, hint)| (token, Guess::new(unpredicted, Some(hint)))),
    );
    guesses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_two_proposers_name_is_one_guess() {
        let (repeat, forced) =
            (Hint::Repeats { length: 4, rank: 0 }, Hint::Forced { is_last: true });
        let hints = vec![(7, repeat), (9, forced)];
        assert_eq!(
            merge(Some(vec![(3, 0.6), (7, 0.3)]), hints.clone()),
            [
                (3, Guess::new(Some(0.6), None)),
                (7, Guess::new(Some(0.3), Some(repeat))),
                (9, Guess::new(Some(0.0), Some(forced))),
            ]
        );
        assert_eq!(
            merge(None, hints),
            [(7, Guess::new(None, Some(repeat))), (9, Guess::new(None, Some(forced)))]
        );
    }
}
