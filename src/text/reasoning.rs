//! How a reasoning model marks its thinking.

use super::TokenId;
use super::added::AddedTokens;

/// The spellings of the tokens that open and close a thought.
pub const MARKS: [[&str; 2]; 2] = [["<think>", "</think>"], MISTRAL_MARKS];
const MISTRAL_MARKS: [&str; 2] = ["[THINK]", "[/THINK]"];

/// The tokens around a reasoning model's thinking.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ThinkingMarks {
    pub open: TokenId,
    pub close: TokenId,
}

/// Whose conventions a reasoning model follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReasoningFamily {
    /// R1 and its distillations, and any model that is not one of the others.
    DeepSeek,
    Qwen,
    Mistral,
}

impl ReasoningFamily {
    /// The white space that it writes after an opening mark, and after a closing one.
    pub fn gaps(family: Option<Self>) -> [&'static str; 2] {
        if family == Some(Self::Mistral) { ["", ""] } else { ["\n", "\n\n"] }
    }
}

/// The marks that the vocabulary has, and the family if the template uses them. Many models that
/// never think share a vocabulary with one that does.
pub fn identify(
    added: &AddedTokens,
    template: &str,
) -> (Option<ThinkingMarks>, Option<ReasoningFamily>) {
    let known = MARKS.into_iter().filter_map(|spellings| {
        let [open, close] = spellings.map(|spelling| added.get(spelling));
        let marks = ThinkingMarks { open: open?.id, close: close?.id };
        let family = match spellings {
            MISTRAL_MARKS => ReasoningFamily::Mistral,
            _ if template.contains("<|im_start|>") => ReasoningFamily::Qwen,
            _ => ReasoningFamily::DeepSeek,
        };
        Some((marks, spellings.iter().any(|mark| template.contains(mark)).then_some(family)))
    });
    known.min_by_key(|(_, family)| family.is_none()).map_or((None, None), |it| (Some(it.0), it.1))
}
