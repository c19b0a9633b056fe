//! Chat formats: how a family's models mark turns, reasoning and tool calls.
//!
//! Each family declares its own. A checkpoint's format is found from its template and vocabulary,
//! not from its architecture, because fine-tunes borrow formats and families share architectures.

use std::cmp::Reverse;

use super::added::AddedTokens;
use super::calls::{ArgumentSyntax, CallPosition, CallSyntax, Candidates};

/// How much a model may be asked to reason, in rising order.
pub const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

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
    /// The values that its templates take for an effort, in rising order. If empty, they take any.
    pub efforts: &'static [&'static str],
    /// The syntaxes of its models' tool calls. The fallback template goes with the first.
    pub calls: &'static [CallSyntax],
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
    /// The names of the channels for reasoning, for text before a call, and for the answer.
    pub reasoning: &'static str,
    pub preamble: &'static str,
    pub answer: &'static str,
}

/// A turn is a series of elements, each `open NAME separator … close NAME separator`.
#[derive(Debug, Clone, Copy)]
pub struct Elements {
    pub open: &'static str,
    pub separator: &'static str,
    pub close: &'static str,
    /// The names of the elements for reasoning, for the answer, and for the whole turn.
    pub reasoning: &'static str,
    pub answer: &'static str,
    pub turn: &'static str,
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
        efforts: &[],
        calls: &[],
        sampling: SamplingAdvice { temperature: 0.6, top_p: 0.95, top_k: None },
        sampling_without_thinking: None,
    };

    pub fn sampling(&self, thinking: Option<bool>) -> SamplingAdvice {
        self.sampling_without_thinking.filter(|_| thinking == Some(false)).unwrap_or(self.sampling)
    }

    /// The nearest effort that its templates take. Of two, the higher.
    pub fn effort<'a>(&self, asked: &'a str) -> &'a str {
        let rank = |effort: &str| EFFORTS.iter().position(|&it| it == effort).unwrap_or(0);
        let nearest = self.efforts.iter().rev().min_by_key(|it| rank(it).abs_diff(rank(asked)));
        nearest.map_or(asked, |it| it)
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
    pub calls: Candidates,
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
        let fallback_template = fallback.and_then(|format| format.fallback_template);
        let source = template.or(fallback_template).unwrap_or_default();
        let mut calls = self.call_candidates(added, source, reasoning.map(|it| it.reasoning));
        if let Some(first) = fallback.and_then(|format| format.calls.first()) {
            calls.presumed = calls.all.iter().copied().find(|&it| std::ptr::eq(it, first));
        }
        Conventions {
            end_tokens: end_tokens.copied().collect(),
            fallback_template,
            reasoning,
            is_reasoning_model: reasoning.is_some_and(is_used),
            calls,
        }
    }

    fn call_candidates(
        &self,
        added: &AddedTokens,
        template: &str,
        reasoning: Option<ReasoningSyntax>,
    ) -> Candidates {
        let has_markup = reasoning.is_some_and(|it| !matches!(it, ReasoningSyntax::Tags(_)));
        let is_possible = |syntax: &&CallSyntax| match syntax.arguments {
            ArgumentSyntax::Bare(quote) => added.get(quote).is_some(),
            _ => has_markup || syntax.position != CallPosition::InMarkup,
        };
        let all = Vec::from_iter(self.all().flat_map(|format| format.calls).filter(is_possible));
        let is_signed = |syntax: &&CallSyntax| {
            !syntax.signature.is_empty() && syntax.signature.iter().all(|it| template.contains(it))
        };
        let signed = all.iter().copied().filter(is_signed);
        Candidates {
            presumed: signed.min_by_key(|syntax| Reverse(syntax.signature.len())),
            names_calls: template.contains("tool_calls"),
            names_tool_role: template.contains("'tool'") || template.contains("\"tool\""),
            all,
        }
    }
}
