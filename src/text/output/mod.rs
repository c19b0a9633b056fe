//! Divides a model's output into typed parts, by the syntax of its [chat format](crate::ChatFormat).

mod channels;
mod elements;
mod tags;

use self::channels::{ChannelState, ChannelTokens};
use self::elements::{ElementState, ElementTokens};
use self::tags::{TagState, TagTokens};
use super::format::ReasoningSyntax;
use super::{TokenId, Tokenizer};
use queuellm_base::error::Result;

/// The kinds of output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Text,
    /// Includes the markup around it.
    Reasoning,
}

/// What one token adds to the output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TokenOutput<'a> {
    pub part: Part,
    /// The token's bytes, less any that are markup.
    pub bytes: &'a [u8],
}

/// A reasoning syntax in one vocabulary's tokens.
pub struct Reasoning {
    pub syntax: ReasoningSyntax,
    tokens: Syntax,
}

enum Syntax {
    Tags(TagTokens),
    Channels(ChannelTokens),
    Elements(ElementTokens),
}

impl Reasoning {
    /// The vocabulary must have the syntax's tokens.
    pub(crate) fn new(syntax: ReasoningSyntax, tokenizer: &Tokenizer) -> Result<Self> {
        let tokens = match syntax {
            ReasoningSyntax::Tags(tags) => Syntax::Tags(TagTokens::new(tags, tokenizer)?),
            ReasoningSyntax::Channels(channels) => {
                Syntax::Channels(ChannelTokens::new(channels, tokenizer)?)
            }
            ReasoningSyntax::Elements(elements) => {
                Syntax::Elements(ElementTokens::new(elements, tokenizer)?)
            }
        };
        Ok(Self { syntax, tokens })
    }

    /// The token that ends reasoning.
    pub fn close(&self) -> TokenId {
        match &self.tokens {
            Syntax::Tags(tags) => tags.close,
            Syntax::Channels(channels) => channels.end,
            Syntax::Elements(elements) => elements.close,
        }
    }

    /// The tokens that must come between [`Reasoning::close`] and the answer.
    pub fn answer_header(&self) -> Vec<TokenId> {
        match &self.tokens {
            Syntax::Tags(_) => Vec::new(),
            Syntax::Channels(channels) => channels.path(ChannelState::Between, Part::Text),
            Syntax::Elements(elements) => {
                elements.path(ElementState::Body(Part::Reasoning), Part::Text).split_off(1)
            }
        }
    }

    /// Whether a prompt ends inside reasoning. A `continued` message may have begun to reason.
    pub fn is_open(&self, prompt: &[TokenId], continued: bool, tokenizer: &Tokenizer) -> bool {
        match &self.tokens {
            Syntax::Tags(tags) => tags.is_open(prompt, continued, tokenizer),
            Syntax::Channels(channels) => {
                channels.state_after(prompt, tokenizer) == ChannelState::Body(Part::Reasoning)
            }
            Syntax::Elements(elements) => {
                elements.state_after(prompt, tokenizer) == ElementState::Body(Part::Reasoning)
            }
        }
    }

    /// Whether a reply's prompt leaves it to the model to begin with reasoning or with the answer.
    pub fn is_undecided(&self, prompt: &[TokenId], tokenizer: &Tokenizer) -> bool {
        match &self.tokens {
            Syntax::Tags(tags) => tags.is_undecided(prompt, tokenizer),
            Syntax::Channels(channels) => {
                !matches!(channels.state_after(prompt, tokenizer), ChannelState::Body(_))
            }
            Syntax::Elements(elements) => {
                !matches!(elements.state_after(prompt, tokenizer), ElementState::Body(_))
            }
        }
    }

    /// Adds the markup, if any, after which the output begins as `part`. `is_open` is
    /// [`Reasoning::is_open`] of the prompt.
    pub fn lead_to(
        &self,
        part: Part,
        prompt: &mut Vec<TokenId>,
        is_open: bool,
        tokenizer: &Tokenizer,
    ) {
        match &self.tokens {
            Syntax::Tags(tags) => prompt.extend(tags.path(is_open, part)),
            Syntax::Channels(channels) => {
                prompt.extend(channels.path(channels.state_after(prompt, tokenizer), part));
            }
            Syntax::Elements(elements) => {
                prompt.extend(elements.path(elements.state_after(prompt, tokenizer), part));
            }
        }
    }
}

/// Reads one request's output, a token at a time.
pub struct OutputParser {
    state: State,
    /// A grammar decides the answer's text, so nothing in the answer is markup.
    is_constrained: bool,
}

#[derive(Clone, Copy)]
enum State {
    /// The rest is text.
    Plain,
    Tags(TagState),
    Channels(ChannelState),
    Elements(ElementState),
}

impl OutputParser {
    /// `is_open` says that the prompt ends inside reasoning.
    pub fn new(
        tokenizer: &Tokenizer,
        prompt: &[TokenId],
        is_open: bool,
        is_constrained: bool,
    ) -> Self {
        let state = match tokenizer.reasoning().map(|it| &it.tokens) {
            None => State::Plain,
            Some(_) if is_constrained && !is_open => State::Plain,
            Some(Syntax::Tags(tags)) => State::Tags(tags.state_after(prompt, is_open)),
            Some(Syntax::Channels(channels)) => {
                State::Channels(channels.state_after(prompt, tokenizer))
            }
            Some(Syntax::Elements(elements)) => {
                State::Elements(elements.state_after(prompt, tokenizer))
            }
        };
        Self { state, is_constrained }
    }

    /// Whether the next token belongs to the answer, unless it opens reasoning.
    pub fn is_in_text(&self) -> bool {
        matches!(
            self.state,
            State::Plain
                | State::Tags(TagState::Start)
                | State::Channels(ChannelState::Body(Part::Text))
                | State::Elements(ElementState::Body(Part::Text))
        )
    }

    /// `bytes` are what the token would show.
    pub fn read<'a>(
        &mut self,
        token: TokenId,
        bytes: &'a [u8],
        tokenizer: &Tokenizer,
    ) -> TokenOutput<'a> {
        let output;
        (self.state, output) = match (self.state, tokenizer.reasoning().map(|it| &it.tokens)) {
            (State::Tags(state), Some(Syntax::Tags(tags))) => {
                let (next, output) = tags.step(state, token, bytes);
                (next.map_or(State::Plain, State::Tags), output)
            }
            (State::Channels(state), Some(Syntax::Channels(channels))) => {
                match channels.step(state, token, bytes, self.is_constrained) {
                    (ChannelState::Body(Part::Text), output) if self.is_constrained => {
                        (State::Plain, output)
                    }
                    (next, output) => (State::Channels(next), output),
                }
            }
            (State::Elements(state), Some(Syntax::Elements(elements))) => {
                match elements.step(state, token, bytes, self.is_constrained) {
                    (ElementState::Body(Part::Text), output) if self.is_constrained => {
                        (State::Plain, output)
                    }
                    (next, output) => (State::Elements(next), output),
                }
            }
            _ => (State::Plain, TokenOutput { part: Part::Text, bytes }),
        };
        output
    }
}

const MARKUP: TokenOutput<'static> = TokenOutput { part: Part::Reasoning, bytes: &[] };
