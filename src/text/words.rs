//! Normalises a stretch of text and cuts it into the words that merging works on, one at a time.

use std::borrow::Cow;
use std::collections::BTreeSet;

use tokenizers::NormalizedString;
use tokenizers::utils::SysRegex;

use super::vocabulary::Alphabet;
use queuellm_base::error::{Result, bad_input};

pub const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const MAX_RULES: usize = 16;
/// The normaliser keeps offsets for every byte, so it is given about this many at a time.
const NFC_PIECE: usize = 1024;

/// Whether a space goes in front of a stretch of text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Space {
    #[default]
    Never,
    IfMissing,
    Always,
}

struct Rule {
    pattern: SysRegex,
    /// What lies between matches is words too.
    keep_gaps: bool,
}

#[derive(Default)]
pub struct Words {
    pub nfc: bool,
    pub space_at_start: Space,
    pub space_after_token: Space,
    /// If set, the only bytes that a space follows within a token. No merge crosses a space after
    /// any other, so a word may be cut there.
    pub bytes_before_spaces: Option<BTreeSet<u8>>,
    /// The pre-tokenizer that is used in place of what the model's files say.
    pub correction: Option<&'static str>,
    rules: Vec<Rule>,
}

impl Words {
    /// Adds a rule that cuts each word of the rules before it at the edges of every match.
    pub fn add_rule(&mut self, pattern: &str, keep_gaps: bool) -> Result<()> {
        if self.rules.len() == MAX_RULES {
            return Err(bad_input!("the pre-tokenizer has more than {MAX_RULES} steps"));
        }
        let pattern = SysRegex::new(pattern)
            .map_err(|error| bad_input!("the pre-tokenizer has a bad pattern: {error}"))?;
        self.rules.push(Rule { pattern, keep_gaps });
        Ok(())
    }

    pub fn split(
        &self,
        text: &str,
        alphabet: Alphabet,
        space: Space,
        visit: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let mut text = Cow::Borrowed(text);
        if self.nfc && !text.is_ascii() {
            text = compose(&text).into();
        }
        if alphabet == Alphabet::SentencePiece && text.contains('▁') {
            text = text.replace('▁', " ").into();
        }
        if space == Space::Always || space == Space::IfMissing && !text.starts_with(' ') {
            text = [" ", &text].concat().into();
        }
        self.apply(&self.rules, &text, visit)
    }

    fn apply(
        &self,
        rules: &[Rule],
        text: &str,
        visit: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let mut done = 0;
        let Some((rule, later)) = rules.split_first() else {
            if let Some(joining) = &self.bytes_before_spaces {
                let bytes = text.as_bytes();
                for cut in spaces_after_text(bytes).filter(|at| !joining.contains(&bytes[at - 1])) {
                    visit(&text[done..cut])?;
                    done = cut;
                }
            }
            return visit(&text[done..]);
        };
        for (start, end) in rule.pattern.find_iter(text).chain([(text.len(), text.len())]) {
            if rule.keep_gaps {
                self.apply(later, &text[done..start], visit)?;
            }
            self.apply(later, &text[start..end], visit)?;
            done = end;
        }
        Ok(())
    }
}

/// The place of each space that follows something else.
pub fn spaces_after_text(bytes: &[u8]) -> impl Iterator<Item = usize> {
    (1..bytes.len()).filter(|&at| bytes[at] == b' ' && bytes[at - 1] != b' ')
}

/// Unicode's NFC. Nothing composes or reorders across the start of an ASCII character.
fn compose(mut text: &str) -> String {
    let mut composed = String::with_capacity(text.len());
    while !text.is_empty() {
        let cut = (NFC_PIECE..text.len()).find(|&at| text.as_bytes()[at].is_ascii());
        let (piece, rest) = text.split_at(cut.unwrap_or(text.len()));
        composed.push_str(NormalizedString::from(piece).nfc().get());
        text = rest;
    }
    composed
}
