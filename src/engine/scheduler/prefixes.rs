//! Finds the running sequence whose prompt begins most like a request's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use queuellm_backend::PAGE_SLOTS;
use queuellm_cache::{LEAST_SHARED_TOKENS, common_prefix};
use queuellm_text::TokenId;

use super::{BatchTotals, SequenceState};

/// So long a prefix is waited for even when computing it twice would seem free.
const ALWAYS_AWAITED_TOKENS: usize = 256;

/// A prompt, how many of its tokens are computed, and its place in the batch.
type Prompt = (Arc<[TokenId]>, usize, usize);

/// In the order of their tokens, where the most alike are neighbours.
#[derive(Default)]
pub struct RunningPrompts {
    /// By the entries in each of their scores, and by whether they have tokens yet to compute.
    prompts: BTreeMap<(usize, bool), BTreeSet<Prompt>>,
}

/// A running sequence that is about to compute some of a request's first tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Leader {
    pub place: usize,
    /// Where those tokens end, and how many of them it has yet to compute.
    pub end: usize,
    pub coming: usize,
}

impl RunningPrompts {
    pub fn add(
        &mut self,
        place: usize,
        prompt: &Arc<[TokenId]>,
        score_width: usize,
        sequence: &SequenceState,
    ) {
        if prompt.len() >= PAGE_SLOTS {
            let alike = self.prompts.entry((score_width, sequence.pending() > 1)).or_default();
            alike.insert((Arc::clone(prompt), sequence.computed, place));
        }
    }

    /// The whole pages that a request could take from a running sequence, and who is computing them.
    pub fn find(&self, prompt: &Arc<[TokenId]>, score_width: usize) -> (usize, Option<Leader>) {
        // Its last token is computed in any case, for the logits.
        let (usable, probe) =
            (&prompt[..prompt.len().saturating_sub(1)], (Arc::clone(prompt), 0, 0));
        let (mut shared, mut computed, mut leader) = (0, 0, None);
        for (&(_, is_unfinished), prompts) in self.prompts.range((score_width, false)..) {
            let neighbours = [prompts.range(..&probe).next_back(), prompts.range(&probe..).next()];
            for (other, done, place) in neighbours.into_iter().flatten() {
                let pages = common_prefix(usable, other) / PAGE_SLOTS;
                shared = shared.max(pages);
                // A finished prompt is no promise: a window or a state may have moved past those pages.
                if is_unfinished {
                    computed = computed.max(pages.min(done / PAGE_SLOTS));
                    leader = leader.max(Some((pages, *done, *place)));
                }
            }
        }
        let leader = leader.filter(|&(pages, ..)| pages > computed).map(|(pages, _, place)| {
            Leader { place, end: pages * PAGE_SLOTS, coming: (pages - computed) * PAGE_SLOTS }
        });
        (shared, leader)
    }
}

/// Whether a request should wait for a leader's tokens. That costs it a pass, and computing them again
/// costs every request in the batch some of one.
pub fn should_await_prefix(
    Leader { coming, .. }: Leader,
    batch: &BatchTotals,
    pass_seconds: impl Fn(usize) -> f64,
) -> bool {
    let pass = pass_seconds(batch.pending_rows);
    let delay = pass_seconds(batch.pending_rows + coming) - pass;
    let all = batch.sequences as f64 * delay;
    let tolerated = if coming >= LEAST_SHARED_TOKENS { 0.1 } else { 1.0 };
    coming >= ALWAYS_AWAITED_TOKENS || all >= tolerated * pass
}
