//! Sets of tokens, one bit each.

use std::ops::RangeInclusive;

use queuellm_text::TokenId;

/// The tokens that may come next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TokenMask {
    words: Vec<u32>,
}

impl TokenMask {
    /// False for ids beyond the vocabulary.
    pub fn allows(&self, token: TokenId) -> bool {
        self.words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }

    /// Bit `t % 32` of word `t / 32` stands for token `t`.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// Ascending.
    pub(crate) fn tokens(&self) -> impl Iterator<Item = TokenId> {
        let words = (0..).step_by(32).zip(&self.words).filter(|(_, word)| **word != 0);
        words.flat_map(|(first, _)| first..first + 32).filter(|&token| self.allows(token))
    }

    pub(crate) fn none(vocabulary_size: usize) -> Self {
        Self { words: vec![0; vocabulary_size.div_ceil(32)] }
    }

    pub(crate) fn from_words(words: Vec<u32>) -> Self {
        Self { words }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.words.iter().all(|&word| word == 0)
    }

    pub(crate) fn allow(&mut self, token: TokenId) {
        self.words[token as usize / 32] |= 1 << (token % 32);
    }

    /// Allows those of `tokens` that `among` allows.
    pub(crate) fn allow_range(&mut self, tokens: &RangeInclusive<TokenId>, among: &Self) {
        for (index, bits) in words_of(tokens).take_while(|&(index, _)| index < among.words.len()) {
            self.words[index] |= bits & among.words[index];
        }
    }

    pub(crate) fn allows_any(&self, tokens: &RangeInclusive<TokenId>) -> bool {
        words_of(tokens)
            .map_while(|(index, bits)| Some(self.words.get(index)? & bits))
            .any(|bits| bits != 0)
    }

    pub(crate) fn forbid_range(&mut self, tokens: &RangeInclusive<TokenId>) {
        let len = self.words.len();
        for (index, bits) in words_of(tokens).take_while(|&(index, _)| index < len) {
            self.words[index] &= !bits;
        }
    }
}

/// The index of each word that a range touches, with the range's bits in it.
fn words_of(tokens: &RangeInclusive<TokenId>) -> impl Iterator<Item = (usize, u32)> {
    let (first, last) = (*tokens.start(), *tokens.end());
    (first / 32..=last / 32).map(move |index| {
        let low = first.saturating_sub(index * 32);
        let high = (last - index * 32).min(31);
        (index as usize, (u32::MAX << low) & (u32::MAX >> (31 - high)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cross_words_and_stop_at_the_vocabulary() {
        let mut all = TokenMask::none(100);
        (0..100).for_each(|token| all.allow(token));
        let mut mask = TokenMask::none(100);
        mask.allow_range(&(30..=TokenId::MAX), &all);
        mask.forbid_range(&(33..=97));
        let allowed: Vec<_> = (0..200).filter(|&token| mask.allows(token)).collect();
        assert_eq!(allowed, [30, 31, 32, 98, 99]);
        assert!(mask.allows_any(&(97..=TokenId::MAX)) && !mask.allows_any(&(33..=97)));
    }
}
