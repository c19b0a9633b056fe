//! Expands one node: what a draft model, the n-gram index and the grammar expect to come next.

use super::calibration::{Calibration, Guess, Hint};
use super::tree::{NodeId, ROOT};
use crate::constraint::Place;
use crate::sequence::Sequence;
use crate::validate::InputProcessor;
use queuellm_backend::Backend;
use queuellm_text::{TokenId, Tokenizer};

const MOST_CHILDREN: usize = 16;
/// The most nodes that one expansion adds, hints included.
pub const MOST_NEW_NODES: usize = MOST_CHILDREN + 4;
/// Softens the gap between a draft's scores into a chance that the target ranks them the same way.
const DRAFT_ERROR: f64 = 0.7;
/// Tokens further than this behind the draft's favourite, in logits, are not proposed.
const MARGIN: f64 = 7.0 * DRAFT_ERROR;

/// Gives a node its children. `draft_logits` are a draft model's, and are overwritten.
pub fn expand<B: Backend>(
    sequence: &mut Sequence<B>,
    node: NodeId,
    draft_logits: Option<&mut [f32]>,
    calibration: &Calibration,
    processor: &InputProcessor,
) {
    // A grammar that fails on a guess only prunes it.
    let mut guesses = guess(sequence, node, draft_logits, &processor.tokenizer).unwrap_or_default();
    guesses.retain(|&(token, _)| (token as usize) < processor.vocab);
    let total: f32 = guesses.iter().map(|&(_, guess)| calibration.chance(guess)).sum();
    let scale = 0.99 / total.max(0.99);
    let children =
        guesses.into_iter().map(|(token, guess)| (token, guess, scale * calibration.chance(guess)));
    sequence.tree.expand(node, children);
}

fn guess<B: Backend>(
    sequence: &mut Sequence<B>,
    node: NodeId,
    draft_logits: Option<&mut [f32]>,
    tokenizer: &Tokenizer,
) -> Option<Vec<(TokenId, Guess)>> {
    let path = sequence.tree.path(node);
    let place = place(sequence, node)?;
    let mut hints = hints(sequence, place, &path, tokenizer);
    let mut take_hint = |token| {
        let at = hints.iter().position(|&(hinted, _)| hinted == token)?;
        Some(hints.remove(at).1)
    };
    let mut guesses = Vec::new();
    let was_asked = draft_logits.is_some();
    if let Some(logits) = draft_logits {
        // The target's own mask, penalties and noise, so that the draft loses only by being wrong.
        if let Some((constraint, place)) = sequence.constraint.as_mut().zip(place) {
            constraint.restrict(place, logits, tokenizer.end_tokens()).ok()?;
        }
        let sampler = sequence.job.sampler;
        sampler.penalize(logits, &sequence.seen, &path);
        let contenders = sampler.contenders(logits, sequence.generated() + path.len(), MARGIN);
        let weight = |score: f64| ((score - contenders[0].score) / DRAFT_ERROR).exp();
        let total: f64 = contenders.iter().map(|contender| weight(contender.score)).sum();
        guesses.extend(contenders.iter().take(MOST_CHILDREN).map(|contender| {
            let confidence = (weight(contender.score) / total) as f32;
            (contender.token, Guess::new(Some(confidence), take_hint(contender.token)))
        }));
    }
    let confidence = was_asked.then_some(0.0);
    guesses
        .extend(hints.into_iter().map(|(token, hint)| (token, Guess::new(confidence, Some(hint)))));
    // Nothing follows an end token, so a row for it would yield nothing.
    let goes_past_ends = sequence.job.ignore_eos && sequence.constraint.is_none();
    guesses.retain(|(token, _)| goes_past_ends || !tokenizer.end_tokens().contains(token));
    Some(guesses)
}

/// Where the grammar, if there is one, stands after a node. `None` if it cannot get there.
fn place<B: Backend>(sequence: &mut Sequence<B>, node: NodeId) -> Option<Option<Place>> {
    let Some(constraint) = &mut sequence.constraint else { return Some(None) };
    let nodes = &mut sequence.tree.nodes;
    if node != ROOT {
        nodes[node].place =
            Some(constraint.after(nodes[nodes[node].parent].place?, nodes[node].token).ok()?);
    }
    Some(nodes[node].place)
}

fn hints<B: Backend>(
    sequence: &mut Sequence<B>,
    place: Option<Place>,
    path: &[TokenId],
    tokenizer: &Tokenizer,
) -> Vec<(TokenId, Hint)> {
    let followers =
        sequence.drafting.ngrams.followers(&sequence.tokens, path).into_iter().enumerate();
    let mut hints: Vec<_> =
        followers.map(|(rank, (token, length))| (token, Hint::Repeats { length, rank })).collect();
    if let Some((constraint, place)) = sequence.constraint.as_mut().zip(place) {
        if let [token, ref rest @ ..] = constraint.forced(place, tokenizer)[..] {
            hints.retain(|&(other, _)| other != token);
            hints.push((token, Hint::Forced { is_last: rest.is_empty() }));
        }
        hints.retain(|&(token, _)| constraint.allows(place, token));
    }
    hints
}
