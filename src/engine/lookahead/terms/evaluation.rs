//! Reduces a node's row of logits to what its search and the output need.

use super::TermSearch;
use super::nodes::{Edge, Evaluation, FIRST_EDGES, WIDE_EDGES, spellings, text_of};
use crate::constraint::{GrammarConstraint, GrammarPosition, removed_share};
use crate::lookahead::Context;
use crate::lookahead::rows::NodeId;
use crate::lookahead::weights::{Distribution, has_word};
use crate::scoring::score;
use queuellm_grammar::{END_OF_TERM, Matcher};
use queuellm_text::{TokenId, Tokenizer};

impl TermSearch {
    /// For the node that has the row, and for any choice that begins after it.
    pub fn evaluate(
        &mut self,
        row: NodeId,
        logits: &[f32],
        scratch: &mut [f32],
        context: &mut Context<'_>,
    ) {
        let own = Distribution::of(logits);
        for id in [row].into_iter().chain(self[row].next) {
            if self[id].evaluation.is_none() {
                self[id].evaluation = self.weigh(id, (logits, &own), scratch, context);
            }
            self[id].edges.iter_mut().for_each(|edge| edge.logprob = own.logprob(edge.token));
        }
    }

    fn weigh(
        &mut self,
        id: NodeId,
        (logits, own): (&[f32], &Distribution<'_>),
        scratch: &mut [f32],
        context: &mut Context<'_>,
    ) -> Option<Evaluation> {
        let Context { job, processor, seen, length, .. } = *context;
        let (constraint, tokenizer) = (context.constraint.as_deref_mut()?, &processor.tokenizer);
        let (path, earlier) = self.path(id);
        let (removed, ends) = mask(constraint, &path, (logits, scratch), tokenizer).unzip();
        let top = removed.map_or_else(Vec::new, |_| score(logits, 0, job.top_logprobs()).top);

        let tentative = Vec::from_iter(path.iter().copied().filter(|&it| it != END_OF_TERM));
        scratch.copy_from_slice(logits);
        job.steer(scratch, length - job.prompt.len() + tentative.len(), tokenizer.end_tokens());
        job.sampler.penalize(scratch, seen, &tentative);
        let (weights, matcher) = (Distribution::of(scratch), constraint.matcher());

        let is_start = self[id].start == id;
        let node = &mut self[id];
        let mut longer =
            Vec::from_iter(node.edges.iter().filter(|it| it.weight.is_finite()).map(|it| it.token));
        if node.is_wide
            && let Ok(state) = matcher.reach(&path[..earlier])
        {
            let text = text_of(&path[earlier..], tokenizer);
            for spelling in spellings(node.is_first, job, tokenizer) {
                longer.extend(matcher.tokens_within(state, spelling, &text).unwrap_or_default());
            }
        }
        longer.sort_unstable();
        longer.dedup();
        let most = if is_start { FIRST_EDGES } else { WIDE_EDGES };
        let kept = if node.is_wide { most } else { longer.len() };
        weigh_edges(&mut node.edges, &longer, kept, &weights);

        let mut evaluation =
            Evaluation { stop: None, end: None, removed: removed.unwrap_or(0.0), top };
        if let Some(term) = node.term.as_ref().filter(|term| term.weighs_stop) {
            let state = matcher.reach(&[&path[..earlier], &term.tokens, &[END_OF_TERM]].concat());
            let after = state.and_then(|state| matcher.mask(state)).ok().filter(|_| !term.is_cut);
            let follows = |token| after.as_ref().is_some_and(|mask| mask.allows(token));
            evaluation.stop = Some(weights.of_stop(&longer, follows, tokenizer));
        } else if is_start {
            let ends = ends.unwrap_or_default().into_iter().map(|it| (weights.logprob(it), it));
            let ends = Vec::from_iter(ends.filter(|it| it.0.is_finite()));
            let mut mass: f64 = ends.iter().map(|it| f64::from(it.0).exp()).sum();
            if node.follows_term {
                mass += credit_endings(&mut node.edges, (matcher, &path), &weights, tokenizer);
            }
            let best = ends.iter().rev().max_by(|a, b| a.0.total_cmp(&b.0));
            evaluation.end = best.map(|&(_, token)| (token, own.logprob(token)));
            evaluation.stop = best.map(|best| (mass.ln() as f32).clamp(best.0, 0.0));
        }
        Some(evaluation)
    }
}

/// The share of the probability that the grammar removes after a path, and the end tokens that it
/// leaves. Nothing if the path is only the model's spelling.
fn mask(
    constraint: &mut GrammarConstraint,
    path: &[TokenId],
    (logits, scratch): (&[f32], &mut [f32]),
    tokenizer: &Tokenizer,
) -> Option<(f64, Vec<TokenId>)> {
    let place = GrammarPosition::Answer(constraint.matcher().reach(path).ok()?);
    scratch.copy_from_slice(logits);
    constraint.restrict(place, scratch, tokenizer.end_tokens()).ok()?;
    let is_left = |token: &TokenId| scratch.get(*token as usize).is_some_and(|it| it.is_finite());
    let ends = tokenizer.end_tokens().iter().copied().filter(is_left).collect();
    Some((removed_share(logits, scratch), ends))
}

/// Makes the likeliest `count` tokens the edges. Any others that there were stay, out of the search.
fn weigh_edges(
    edges: &mut Vec<Edge>,
    tokens: &[TokenId],
    count: usize,
    weights: &Distribution<'_>,
) {
    let mut ranked = Vec::from_iter(tokens.iter().map(|&token| (weights.logprob(token), token)));
    ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    let new = ranked.iter().take(count).map(|&(weight, token)| Edge::new(token, weight));
    for old in std::mem::replace(edges, new.collect()) {
        match edges.iter_mut().find(|edge| edge.token == old.token) {
            Some(edge) => edge.child = old.child,
            None => edges.push(Edge { weight: f32::NEG_INFINITY, ..old }),
        }
    }
    edges.shrink_to_fit();
}

/// A model that would end its sentence in another way than the grammar does must not be made to go
/// on. So that probability goes to any punctuation that ends the text. If the text is complete already,
/// it is returned for the end token.
fn credit_endings(
    edges: &mut [Edge],
    (matcher, path): (&mut Matcher, &[TokenId]),
    weights: &Distribution<'_>,
    tokenizer: &Tokenizer,
) -> f64 {
    let Ok(state) = matcher.reach(path) else { return 0.0 };
    let Ok(mask) = matcher.mask(state) else { return 0.0 };
    let credit = weights.of_other_endings(|token| mask.allows(token), tokenizer);
    if matcher.is_complete(state) {
        return credit;
    }
    for edge in edges.iter_mut().filter(|edge| edge.weight.is_finite()) {
        if !has_word(tokenizer.token_bytes(edge.token))
            && matcher.advance(state, edge.token).is_ok_and(|after| matcher.is_complete(after))
        {
            edge.weight =
                ((f64::from(edge.weight).exp() + credit).ln() as f32).clamp(edge.weight, 0.0);
        }
    }
    0.0
}
