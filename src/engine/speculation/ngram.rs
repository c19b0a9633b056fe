//! Finds what followed the latest tokens when they last appeared, in the prompt or the output.
//!
//! It scans the tokens and keeps no index, so it takes no memory for a request. A scan costs far less
//! than a row does, which attends to the same tokens in every layer.

use queuellm_base::error::Result;
use queuellm_text::TokenId;

use super::calibration::Hint;
use super::proposer::{Context, Draft, Expansion, Proposer};

const TOKENS_SEARCHED: usize = 1 << 15;
const OCCURRENCES_SEARCHED: usize = 48;
const LONGEST_MATCH: usize = 16;
const FOLLOWERS: usize = 3;

pub struct NgramProposer;

impl Proposer for NgramProposer {
    fn propose(
        &mut self,
        drafts: &mut [Draft<'_>],
        expansions: &mut Vec<Expansion>,
        _: &mut Context<'_>,
    ) -> Result<()> {
        for Expansion { request, path, hints, .. } in expansions {
            let followers = followers(drafts[*request].tokens, path).into_iter().enumerate();
            hints.extend(
                followers.map(|(rank, (token, length))| (token, Hint::Repeats { length, rank })),
            );
        }
        Ok(())
    }
}

/// Tokens that may follow `history` and then `path`, each with the length of its match. The longest
/// match comes first, and among equals the most recent.
fn followers(history: &[TokenId], path: &[TokenId]) -> Vec<(TokenId, usize)> {
    let history = &history[history.len().saturating_sub(TOKENS_SEARCHED)..];
    let recent = || path.iter().rev().chain(history.iter().rev()).take(LONGEST_MATCH);
    let mut last = recent();
    let (Some(&second), Some(&first)) = (last.next(), last.next()) else { return Vec::new() };
    let follows_pair = |&at: &usize| history[at - 1] == second && history[at - 2] == first;
    let mut followers: Vec<(TokenId, usize)> = Vec::new();
    for position in (2..history.len()).rev().filter(follows_pair).take(OCCURRENCES_SEARCHED) {
        let (before, token) = (&history[..position], history[position]);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_may_span_the_path() {
        let history = [1, 2, 3, 4, 9, 2, 3, 5, 9, 1];
        assert_eq!(followers(&history, &[]), []);
        assert_eq!(followers(&history, &[2]), [(3, 2)]);
        assert_eq!(followers(&history, &[2, 3]), [(4, 3), (5, 2)]);
    }

    #[test]
    fn a_long_history_is_searched_near_its_end() {
        let history: Vec<_> = (0..3 * TOKENS_SEARCHED as TokenId).collect();
        let last = history[history.len() - 1];
        assert_eq!(followers(&history, &[3, 4]), []);
        assert_eq!(followers(&history, &[last - 9, last - 8]), [(last - 7, 2)]);
    }
}
