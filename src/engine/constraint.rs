//! Holds a request to its grammar, after any free thinking that it was granted.

use std::sync::Arc;

use super::GrammarOutcome;
use super::scoring::log_sum_exp;
use super::validate::Job;
use queuellm_grammar::{END_OF_TERM, Grammar, GrammarError, Matcher, State};
use queuellm_text::calls::Reply;
use queuellm_text::{Reasoning, TokenId, Tokenizer};

const BANNED: f32 = f32::NEG_INFINITY;

/// A place in the output, committed or tentative.
#[derive(Debug, Clone, Copy)]
pub enum GrammarPosition {
    /// `left` more free tokens may come before `close`.
    Thinking {
        left: u32,
        close: TokenId,
    },
    /// At this index of the tokens that the chat format puts before the answer.
    Header(usize),
    Answer(State),
}

pub struct GrammarConstraint {
    matcher: Matcher,
    place: GrammarPosition,
    answer_header: Vec<TokenId>,
    /// End as late as the grammar allows.
    avoid_ending: bool,
    removed: Removed,
    /// The committed text ends with a term that was chosen whole.
    follows_term: bool,
    /// Other requests find it only while one holds it.
    grammar: Arc<Grammar>,
}

#[derive(Default)]
struct Removed {
    sum: f64,
    max: f64,
    tokens: usize,
}

impl GrammarConstraint {
    pub fn new(grammar: Arc<Grammar>, job: &Job, tokenizer: &Tokenizer) -> Self {
        let (matcher, avoid_ending) = (grammar.matcher(), job.params.ignore_eos);
        let budget = job.constraint.as_ref().map_or(0, |rule| rule.thinking_budget);
        let place = match (budget, tokenizer.reasoning()) {
            (left @ 1.., Some(reasoning)) => {
                GrammarPosition::Thinking { left, close: reasoning.close() }
            }
            _ => GrammarPosition::Answer(matcher.committed()),
        };
        // A grammar of tool calls has the markup after reasoning in it.
        let reasoning = tokenizer.reasoning().filter(|_| grammar.reply().is_none());
        let answer_header = reasoning.map(Reasoning::answer_header).unwrap_or_default();
        Self {
            matcher,
            place,
            answer_header,
            avoid_ending,
            removed: Removed::default(),
            follows_term: false,
            grammar,
        }
    }

    /// Set if the grammar is one of tool calls.
    pub fn reply(&self) -> Option<&Arc<Reply>> {
        self.grammar.reply()
    }

    pub fn place(&self) -> GrammarPosition {
        self.place
    }

    /// For tentative places only.
    pub fn matcher(&mut self) -> &mut Matcher {
        &mut self.matcher
    }

    pub fn follows_term(&self) -> bool {
        self.follows_term
    }

    /// Whether the grammar has held any token yet.
    pub fn has_answer(&self) -> bool {
        self.removed.tokens > 0
    }

    /// The tentative place after one more token.
    pub fn after(
        &mut self,
        place: GrammarPosition,
        token: TokenId,
    ) -> Result<GrammarPosition, GrammarError> {
        Ok(match place {
            GrammarPosition::Thinking { close, .. } if token == close => self.in_header(0),
            GrammarPosition::Header(index) => self.in_header(index + 1),
            GrammarPosition::Thinking { left, close } => {
                GrammarPosition::Thinking { left: left.saturating_sub(1), close }
            }
            GrammarPosition::Answer(state) => {
                GrammarPosition::Answer(self.matcher.advance(state, token)?)
            }
        })
    }

    fn in_header(&self, index: usize) -> GrammarPosition {
        match index < self.answer_header.len() {
            true => GrammarPosition::Header(index),
            false => GrammarPosition::Answer(self.matcher.committed()),
        }
    }

    /// Bans the tokens that may not come next.
    pub fn restrict(
        &mut self,
        place: GrammarPosition,
        logits: &mut [f32],
        end_tokens: &[TokenId],
    ) -> Result<(), GrammarError> {
        match place {
            GrammarPosition::Thinking { left: 0, close } => allow_only(logits, close),
            GrammarPosition::Header(index) => allow_only(logits, self.answer_header[index]),
            // Ending here would give no answer at all.
            GrammarPosition::Thinking { .. } => ban(logits, end_tokens),
            GrammarPosition::Answer(state) => {
                let mask = self.matcher.mask(state)?;
                let words = mask.words().iter().copied().chain(std::iter::repeat(0));
                for (logits, word) in logits.chunks_mut(32).zip(words) {
                    for (bit, logit) in logits.iter_mut().enumerate() {
                        *logit = if word & (1 << bit) == 0 { BANNED } else { *logit };
                    }
                }
                let goes_on = |(token, &logit)| logit > BANNED && !end_tokens.contains(&token);
                if self.avoid_ending && (0..).zip(&*logits).any(goes_on) {
                    ban(logits, end_tokens);
                }
            }
        }
        Ok(())
    }

    /// Whether a token, other than an end token, may come next.
    pub fn allows(&mut self, place: GrammarPosition, token: TokenId) -> bool {
        match place {
            GrammarPosition::Thinking { left, close } => left > 0 || token == close,
            GrammarPosition::Header(index) => token == self.answer_header[index],
            GrammarPosition::Answer(state) => {
                self.matcher.mask(state).is_ok_and(|mask| mask.allows(token))
            }
        }
    }

    /// The tokens that the text which must come next would normally be spelled with.
    pub fn forced(&mut self, place: GrammarPosition, tokenizer: &Tokenizer) -> Vec<TokenId> {
        const LOOKAHEAD_BYTES: usize = 48;
        match place {
            GrammarPosition::Thinking { left: 0, close } => {
                [&[close], &self.answer_header[..]].concat()
            }
            GrammarPosition::Header(index) => self.answer_header[index..].to_vec(),
            GrammarPosition::Thinking { .. } => Vec::new(),
            GrammarPosition::Answer(state) => {
                let bytes = self.matcher.forced_bytes(state, LOOKAHEAD_BYTES);
                if let Some(reply) = self.reply() {
                    return reply.format.encode(&bytes, tokenizer);
                }
                let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
                tokenizer.encode_fragment(text).unwrap_or_default()
            }
        }
    }

    /// Records the share of the model's probability that was banned at the committed place.
    pub fn note_removed(&mut self, share: f64) {
        if let GrammarPosition::Answer(_) = self.place {
            let Removed { sum, max, tokens } = self.removed;
            self.removed = Removed { sum: sum + share, max: max.max(share), tokens: tokens + 1 };
        }
    }

    /// Takes a token, other than an end token, for good. Tentative places are void afterwards.
    /// [`END_OF_TERM`] counts as one.
    pub fn commit(&mut self, token: TokenId) -> Result<(), GrammarError> {
        self.follows_term = token == END_OF_TERM;
        self.place = match self.place {
            GrammarPosition::Answer(_) => {
                self.matcher.commit(token)?;
                GrammarPosition::Answer(self.matcher.committed())
            }
            thinking => self.after(thinking, token)?,
        };
        Ok(())
    }

    pub fn discard_tentative(&mut self) {
        self.matcher.discard_tentative();
        if let GrammarPosition::Answer(state) = &mut self.place {
            *state = self.matcher.committed();
        }
    }

    pub fn outcome(&mut self) -> GrammarOutcome {
        let Removed { sum, max, tokens } = self.removed;
        GrammarOutcome {
            complete: matches!(self.place, GrammarPosition::Answer(state) if self.matcher.is_complete(state)),
            mean_removed: (sum / tokens.max(1) as f64) as f32,
            max_removed: max as f32,
        }
    }
}

/// The share of the probability that is banned in `masked`.
pub fn removed_share(logits: &[f32], masked: &[f32]) -> f64 {
    1.0 - (log_sum_exp(masked) - log_sum_exp(logits)).min(0.0).exp()
}

fn allow_only(logits: &mut [f32], allowed: TokenId) {
    let others = (0..).zip(logits).filter(|(token, _)| *token != allowed);
    others.for_each(|(_, logit)| *logit = BANNED);
}

fn ban(logits: &mut [f32], tokens: &[TokenId]) {
    for &token in tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = BANNED;
        }
    }
}
