//! Added tokens: those that are found by their spelling before any merging, control tokens included.

use std::ops::Range;

use serde::Deserialize;

use super::TokenId;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct AddedToken {
    pub id: TokenId,
    pub content: String,
    pub special: bool,
    /// It swallows the whitespace on its left.
    pub lstrip: bool,
    pub rstrip: bool,
    /// It does not match inside a word.
    pub single_word: bool,
    /// It is looked for after normalisation. Only [`crate::pipeline`] heeds this.
    pub normalized: bool,
    /// It opens or closes reasoning.
    #[serde(skip)]
    pub is_reasoning_tag: bool,
}

impl AddedToken {
    pub fn is_control(&self) -> bool {
        self.special || has_control_spelling(&self.content)
    }

    /// What the token takes up if it is spelled at `at`, where the text from `free` on is unclaimed.
    fn extent(&self, text: &str, free: usize, at: usize) -> Option<Range<usize>> {
        let (before, after) = (&text[..at], &text[at + self.content.len()..]);
        let in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        if self.single_word && (before.ends_with(in_word) || after.starts_with(in_word)) {
            return None;
        }
        let start = if self.lstrip { free + before[free..].trim_end().len() } else { at };
        let rest = if self.rstrip { after.trim_start() } else { after };
        Some(start..text.len() - rest.len())
    }
}

/// Some models, DeepSeek's among them, do not flag the tokens that open a turn as special.
pub fn has_control_spelling(text: &str) -> bool {
    let inside = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    inside("<|", "|>").or(inside("<｜", "｜>")).is_some_and(|name: &str| !name.is_empty())
}

pub struct AddedTokens {
    /// In the order of their spellings.
    tokens: Vec<AddedToken>,
    /// The first characters of control tokens.
    openers: Vec<char>,
}

impl AddedTokens {
    pub fn new(mut tokens: Vec<AddedToken>) -> Self {
        tokens.retain(|token| !token.content.is_empty());
        tokens.sort_by(|a, b| a.content.cmp(&b.content));
        tokens.dedup_by(|a, b| a.content == b.content);
        let controls = tokens.iter().filter(|token| token.is_control());
        let mut openers: Vec<_> =
            controls.filter_map(|token| token.content.chars().next()).collect();
        openers.dedup();
        Self { tokens, openers }
    }

    pub fn get(&self, spelling: &str) -> Option<&AddedToken> {
        let index = self.tokens.binary_search_by(|token| token.content.as_str().cmp(spelling));
        index.ok().map(|index| &self.tokens[index])
    }

    /// A copy in which these are control tokens too.
    pub fn with_controls(&self, spellings: &[&str]) -> Self {
        let mut tokens = self.tokens.clone();
        tokens.iter_mut().for_each(|it| it.special |= spellings.contains(&it.content.as_str()));
        Self::new(tokens)
    }

    pub fn opens_control(&self, letter: char) -> bool {
        self.openers.binary_search(&letter).is_ok()
    }

    /// True if `text` is how some control token begins.
    pub fn begins_control(&self, text: &str) -> bool {
        let from = self.tokens.partition_point(|token| token.content.as_str() < text);
        let longer = self.tokens[from..].iter();
        longer.take_while(|token| token.content.starts_with(text)).any(AddedToken::is_control)
    }

    /// The tokens that `text` starts with, shortest first.
    pub fn prefixes_of<'a>(&'a self, text: &str) -> impl Iterator<Item = &'a AddedToken> {
        let mut range = self.tokens.as_slice();
        let narrowed = text.bytes().enumerate().map_while(move |(depth, byte)| {
            let at_depth = |token: &AddedToken| token.content.as_bytes().get(depth).copied();
            range = &range[range.partition_point(|token| at_depth(token) < Some(byte))..];
            range = &range[..range.partition_point(|token| at_depth(token) == Some(byte))];
            range.first().map(|shortest| (depth + 1, shortest))
        });
        narrowed.filter_map(|(length, token)| (token.content.len() == length).then_some(token))
    }

    /// The control tokens that `text` spells, anywhere in it.
    pub fn controls_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = TokenId> {
        let spelled = text.char_indices().flat_map(|(at, _)| self.prefixes_of(&text[at..]));
        spelled.filter(|token| token.is_control()).map(|token| token.id)
    }

    /// The leftmost, longest token from `from` on. A control token counts where `may_control` allows.
    pub fn find(
        &self,
        text: &str,
        from: usize,
        may_control: impl Fn(usize) -> bool,
    ) -> Option<(TokenId, Range<usize>)> {
        text[from..].char_indices().find_map(|(offset, _)| {
            let at = from + offset;
            let spelled = self.prefixes_of(&text[at..]);
            let token = spelled.filter(|token| !token.is_control() || may_control(at)).last()?;
            Some((token.id, token.extent(text, from, at)?))
        })
    }
}
