//! Finds what followed the latest tokens when they last appeared, in the prompt or the output.

use rustc_hash::FxHashMap;

use queuellm_base::error::Result;
use queuellm_text::TokenId;

use super::calibration::Hint;
use super::proposer::{Context, Draft, Expansion, Proposer};

const OCCURRENCES_SEARCHED: usize = 48;
const LONGEST_MATCH: usize = 16;
const FOLLOWERS: usize = 3;
/// At this many, the older half is forgotten.
pub const INDEXED_TOKENS: usize = 1 << 15;

pub struct NgramProposer;

impl Proposer for NgramProposer {
    fn propose(
        &mut self,
        drafts: &mut [Draft<'_>],
        expansions: &mut Vec<Expansion>,
        _: &mut Context<'_>,
    ) -> Result<()> {
        for Expansion { request, path, hints, .. } in expansions {
            let Draft { tokens, state, .. } = &mut drafts[*request];
            state.ngrams.extend(tokens);
            let followers = state.ngrams.followers(tokens, path).into_iter().enumerate();
            hints.extend(
                followers.map(|(rank, (token, length))| (token, Hint::Repeats { length, rank })),
            );
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct NgramIndex {
    /// The position of the token after the latest occurrence of each pair.
    latest: FxHashMap<[TokenId; 2], u32>,
    /// For each position, the one before it that follows the same pair, or zero.
    earlier: Vec<u32>,
    /// The first position in `earlier`.
    start: usize,
}

impl NgramIndex {
    /// Indexes the tokens that are new since the last call.
    fn extend(&mut self, history: &[TokenId]) {
        if history.len() - self.start > INDEXED_TOKENS {
            *self = Self { start: history.len() - INDEXED_TOKENS / 2, ..Self::default() };
        }
        for position in self.start + self.earlier.len()..history.len() {
            let pair = history[..position].last_chunk();
            let before = pair.and_then(|&pair| self.latest.insert(pair, position as u32));
            self.earlier.push(before.unwrap_or(0));
        }
    }

    /// Tokens that may follow `history` and then `path`, each with the length of its match. The
    /// longest match comes first, and among equals the most recent.
    fn followers(&self, history: &[TokenId], path: &[TokenId]) -> Vec<(TokenId, usize)> {
        let recent = || path.iter().rev().chain(history.iter().rev()).take(LONGEST_MATCH);
        let mut last = recent();
        let (Some(&second), Some(&first)) = (last.next(), last.next()) else { return Vec::new() };
        let latest = self.latest.get(&[first, second]).copied();
        let earlier = |&position: &u32| {
            Some(self.earlier[position as usize - self.start]).filter(|&at| at > 0)
        };
        let mut followers: Vec<(TokenId, usize)> = Vec::new();
        for position in std::iter::successors(latest, earlier).take(OCCURRENCES_SEARCHED) {
            let (before, token) = (&history[..position as usize], history[position as usize]);
            let length = before.iter().rev().zip(recent()).take_while(|(a, b)| a == b).count();
            match followers.iter_mut().find(|(known, _)| *known == token) {
                Some((_, longest)) => *longest = length.max(*longest),
                None => followers.push((token, length)),
            }
        }
        followers.sort_by_key(|&(_, length)| std::cmp::Reverse(length));
        followers.truncate(FOLLOWERS);
        followers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_may_span_the_path() {
        let history = [1, 2, 3, 4, 9, 2, 3, 5, 9, 1];
        let mut index = NgramIndex::default();
        index.extend(&history[..5]);
        index.extend(&history);
        assert_eq!(index.followers(&history, &[]), []);
        assert_eq!(index.followers(&history, &[2]), [(3, 2)]);
        assert_eq!(index.followers(&history, &[2, 3]), [(4, 3), (5, 2)]);
    }

    #[test]
    fn a_long_history_is_indexed_near_its_end() {
        let history: Vec<_> = (0..3 * INDEXED_TOKENS as TokenId).collect();
        let (mut index, last) = (NgramIndex::default(), history[history.len() - 1]);
        index.extend(&history[..9]);
        index.extend(&history);
        assert_eq!(index.followers(&history, &[3, 4]), []);
        assert_eq!(index.followers(&history, &[last - 9, last - 8]), [(last - 7, 2)]);
    }
}
