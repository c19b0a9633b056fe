//! Chat formats: how a family's models mark turns and reasoning.
//!
//! Each family declares its own. A checkpoint's format is found from its template and vocabulary,
//! not from its architecture, because fine-tunes borrow formats and families share architectures.

use std::cmp::Reverse;

use super::added::AddedTokens;

/// The chat conventions of one family.
#[derive(Debug)]
pub struct ChatFormat {
    /// Tokens that tell this format from others. A model uses the format if its template spells
    /// them all or, where it has no template, if its vocabulary has them all.
    pub signature: &'static [&'static str],
    /// Tokens that end a turn, beside those that the checkpoint names.
    pub end_tokens: &'static [&'static str],
    /// Control tokens that some files do not flag as special.
    pub controls: &'static [&'static str],
    /// For a checkpoint that ships no template.
    pub fallback_template: Option<&'static str>,
    pub reasoning: ReasoningSyntax,
    /// What the model cards advise for a reasoning model.
    pub sampling: SamplingAdvice,
    /// The advice with thinking switched off, where it differs.
    pub sampling_without_thinking: Option<SamplingAdvice>,
}

/// How reasoning is set apart from the answer. Each has a parser in [`crate::output`].
#[derive(Debug, Clone, Copy)]
pub enum ReasoningSyntax {
    Tags(Tags),
    Channels(Channels),
    Elements(Elements),
}

/// Reasoning lies between two tokens, before the answer.
#[derive(Debug, Clone, Copy)]
pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
    /// The text that the model writes around the tags. A word in `after_open` is a label, not reasoning.
    pub before_open: &'static str,
    pub after_open: &'static str,
    pub after_close: &'static str,
}

/// A turn is a series of messages, each `start role channel NAME message … end`.
#[derive(Debug, Clone, Copy)]
pub struct Channels {
    pub start: &'static str,
    pub channel: &'static str,
    pub message: &'static str,
    pub end: &'static str,
    /// The model's own role.
    pub role: &'static str,
    /// The names of the channels for reasoning and for the answer.
    pub reasoning: &'static str,
    pub answer: &'static str,
}

/// A turn is a series of elements, each `open NAME separator … close NAME separator`.
#[derive(Debug, Clone, Copy)]
pub struct Elements {
    pub open: &'static str,
    pub separator: &'static str,
    pub close: &'static str,
    /// The names of the elements for reasoning and for the answer.
    pub reasoning: &'static str,
    pub answer: &'static str,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SamplingAdvice {
    pub temperature: f32,
    pub top_p: f32,
    pub top_k: Option<u32>,
}

impl ChatFormat {
    /// Applies to every model: `<think>` tags, and the end tokens that configs often leave out.
    pub const COMMON: Self = Self {
        signature: &[],
        end_tokens: &[
            "</s>",
            "<|endoftext|>",
            "<|end_of_text|>",
            "<|im_end|>",
            "<|eot_id|>",
            "<|eom_id|>",
            "<|end|>",
            "<|EOT|>",
            "<end_of_turn>",
            "<｜end▁of▁sentence｜>",
        ],
        controls: &[],
        fallback_template: None,
        reasoning: ReasoningSyntax::Tags(Tags::THINK),
        sampling: SamplingAdvice { temperature: 0.6, top_p: 0.95, top_k: None },
        sampling_without_thinking: None,
    };

    pub fn sampling(&self, thinking: Option<bool>) -> SamplingAdvice {
        self.sampling_without_thinking.filter(|_| thinking == Some(false)).unwrap_or(self.sampling)
    }

    fn matches(&self, added: &AddedTokens, template: Option<&str>) -> bool {
        self.signature.iter().all(|token| match template {
            Some(template) => template.contains(token),
            None => added.get(token).is_some(),
        })
    }
}

impl Tags {
    /// With no white space around the tags.
    pub const BARE_THINK: Self = Self {
        open: "<think>",
        close: "</think>",
        before_open: "",
        after_open: "",
        after_close: "",
    };
    pub const THINK: Self = Self { after_open: "\n", after_close: "\n\n", ..Self::BARE_THINK };
}

impl ReasoningSyntax {
    /// The spellings of its tokens.
    pub fn tokens(&self) -> Vec<&'static str> {
        match *self {
            Self::Tags(Tags { open, close, .. }) => vec![open, close],
            Self::Channels(Channels { start, channel, message, end, .. }) => {
                vec![start, channel, message, end]
            }
            Self::Elements(Elements { open, separator, close, .. }) => vec![open, separator, close],
        }
    }
}

/// The formats that a model may use.
#[derive(Debug, Clone, Default)]
pub struct ChatFormats {
    /// Those of its own family, which win a tie. If none has a fallback template, a checkpoint
    /// that ships no template is taken for a base model.
    pub own: &'static [ChatFormat],
    pub others: Vec<&'static ChatFormat>,
}

/// What a checkpoint's formats say about it.
pub struct Conventions {
    pub end_tokens: Vec<&'static str>,
    pub fallback_template: Option<&'static str>,
    /// The format whose reasoning tokens the vocabulary has.
    pub reasoning: Option<&'static ChatFormat>,
    /// The template uses those tokens. Many models that never think share a vocabulary with one
    /// that does.
    pub is_reasoning_model: bool,
}

impl ChatFormats {
    fn all(&self) -> impl Iterator<Item = &'static ChatFormat> {
        [&ChatFormat::COMMON].into_iter().chain(self.own).chain(self.others.iter().copied())
    }

    /// The tags of every format. They are control tokens in any vocabulary that has them.
    pub(crate) fn tags(&self) -> Vec<&'static str> {
        let syntaxes = self.all().map(|format| format.reasoning);
        let tags = syntaxes.filter(|syntax| matches!(syntax, ReasoningSyntax::Tags(_)));
        tags.flat_map(|syntax| syntax.tokens()).collect()
    }

    /// Every spelling that is a control token whatever the files say.
    pub(crate) fn controls(&self) -> Vec<&'static str> {
        self.all().flat_map(|format| format.controls).copied().chain(self.tags()).collect()
    }

    pub(crate) fn identify(&self, added: &AddedTokens, template: Option<&str>) -> Conventions {
        let matches = |format: &&ChatFormat| format.matches(added, template);
        let has_fallback = |format: &&ChatFormat| format.fallback_template.is_some();
        let needs_fallback = template.is_none() && self.own.iter().any(|it| has_fallback(&it));
        // Of equals, `min_by_key` takes the first.
        let fallback = (self.all().filter(|_| needs_fallback).filter(matches).filter(has_fallback))
            .min_by_key(|format| Reverse(format.signature.len()));
        let is_used = |format: &ChatFormat| match template {
            Some(template) => format.reasoning.tokens().iter().any(|it| template.contains(it)),
            None => fallback.is_some_and(|fallback| std::ptr::eq(fallback, format)),
        };
        let has_tokens = |format: &&ChatFormat| {
            format.reasoning.tokens().iter().all(|token| added.get(token).is_some())
        };
        let reasoning = (self.all().filter(matches).filter(has_tokens))
            .min_by_key(|format| Reverse((is_used(format), format.signature.len())));
        let end_tokens = self.all().filter(matches).flat_map(|format| format.end_tokens);
        Conventions {
            end_tokens: end_tokens.copied().collect(),
            fallback_template: fallback.and_then(|format| format.fallback_template),
            reasoning,
            is_reasoning_model: reasoning.is_some_and(is_used),
        }
    }
}
