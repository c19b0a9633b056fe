//! The tokens that can stand in a JSON string as they are, which is nearly all of them.
//!
//! Where any text may come, they are allowed together, and a mask walks only the others.

use super::TokenMask;
use super::trie::TokenTrie;
use queuellm_text::TokenId;

pub struct PlainTokens {
    /// The characters of each token, or zero if it is not plain.
    lengths: Vec<u8>,
    /// The other text tokens.
    pub others: TokenTrie,
}

/// Zero for a token that splits a character, has one that JSON escapes, or is very long.
pub fn length(bytes: &[u8]) -> u8 {
    let is_plain = |text: &&str| !text.contains(|it| matches!(it, '"' | '\\' | ..' '));
    let text = str::from_utf8(bytes).ok().filter(is_plain);
    text.and_then(|text| text.chars().count().try_into().ok()).unwrap_or(0)
}

impl PlainTokens {
    pub fn new(texts: &[(&[u8], TokenId)], vocabulary_size: usize) -> Self {
        let mut lengths = vec![0; vocabulary_size];
        texts.iter().for_each(|&(bytes, token)| lengths[token as usize] = length(bytes));
        let others = texts.iter().filter(|it| lengths[it.1 as usize] == 0).copied().collect();
        Self { lengths, others: TokenTrie::new(others) }
    }

    /// Those of at most this many characters.
    pub fn up_to(&self, characters: u32) -> TokenMask {
        let most = u8::try_from(characters).unwrap_or(u8::MAX);
        let bit = |word: u32, &length: &u8| word << 1 | u32::from(length.wrapping_sub(1) < most);
        TokenMask::from_words(self.lengths.chunks(32).map(|it| it.iter().rfold(0, bit)).collect())
    }
}
