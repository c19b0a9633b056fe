//! Output as a series of messages, each with a header that names its channel.

use super::{MARKUP, Part, TokenOutput};
use crate::format::Channels;
use crate::{TokenId, Tokenizer};
use queuellm_base::error::Result;

pub struct ChannelTokens {
    start: TokenId,
    channel: TokenId,
    message: TokenId,
    pub end: TokenId,
    reasoning_name: &'static [u8],
    /// These are the tokens of the model's role and of the two channels' names.
    role: Vec<TokenId>,
    reasoning: Vec<TokenId>,
    answer: Vec<TokenId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChannelState {
    /// After the end of a message.
    Between,
    /// In a header, before its channel.
    Role,
    /// In a channel's name, with how many bytes of the reasoning channel's it has matched. `None`
    /// is another channel.
    Name(Option<usize>),
    Body(Part),
}

impl ChannelTokens {
    pub fn new(channels: Channels, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self {
            start: tokenizer.added_id(channels.start)?,
            channel: tokenizer.added_id(channels.channel)?,
            message: tokenizer.added_id(channels.message)?,
            end: tokenizer.added_id(channels.end)?,
            reasoning_name: channels.reasoning.as_bytes(),
            role: tokenizer.encode_fragment(channels.role)?,
            reasoning: tokenizer.encode_fragment(channels.reasoning)?,
            answer: tokenizer.encode_fragment(channels.answer)?,
        })
    }

    /// A prompt with no header is plain text.
    pub fn state_after(&self, prompt: &[TokenId], tokenizer: &Tokenizer) -> ChannelState {
        let Some(from) = prompt.iter().rposition(|&token| token == self.start) else {
            return ChannelState::Body(Part::Text);
        };
        prompt[from..].iter().fold(ChannelState::Between, |state, &token| {
            match tokenizer.end_tokens().contains(&token) {
                true => ChannelState::Between,
                false => self.step(state, token, tokenizer.token_bytes(token), false).0,
            }
        })
    }

    /// The tokens that lead from a state into the body of a message of this part.
    pub fn path(&self, mut state: ChannelState, part: Part) -> Vec<TokenId> {
        let mut tokens = Vec::new();
        while state != ChannelState::Body(part) {
            state = match state {
                ChannelState::Body(_) => {
                    tokens.push(self.end);
                    ChannelState::Between
                }
                ChannelState::Between => {
                    tokens.push(self.start);
                    tokens.extend(&self.role);
                    ChannelState::Role
                }
                ChannelState::Role => {
                    tokens.push(self.channel);
                    ChannelState::Name(Some(0))
                }
                ChannelState::Name(Some(0)) => {
                    tokens.extend(if part == Part::Text { &self.answer } else { &self.reasoning });
                    tokens.push(self.message);
                    ChannelState::Body(part)
                }
                ChannelState::Name(matched) => {
                    tokens.push(self.message);
                    ChannelState::Body(self.part_of(matched))
                }
            };
        }
        tokens
    }

    fn part_of(&self, matched: Option<usize>) -> Part {
        if matched == Some(self.reasoning_name.len()) { Part::Reasoning } else { Part::Text }
    }

    /// A model may begin a header without ending its message. A grammar constraint waits for the
    /// end token, so under one the parser does too: that is `needs_end`.
    pub fn step<'a>(
        &self,
        state: ChannelState,
        token: TokenId,
        bytes: &'a [u8],
        needs_end: bool,
    ) -> (ChannelState, TokenOutput<'a>) {
        let begins_header = !needs_end && (token == self.start || token == self.channel);
        let next = match state {
            _ if token == self.end => ChannelState::Between,
            ChannelState::Body(part) if !begins_header => {
                return (state, TokenOutput { part, bytes });
            }
            _ if token == self.start => ChannelState::Role,
            _ if token == self.channel => ChannelState::Name(Some(0)),
            ChannelState::Name(matched) if token == self.message => {
                ChannelState::Body(self.part_of(matched))
            }
            _ if token == self.message => ChannelState::Body(Part::Text),
            ChannelState::Name(Some(matched)) => {
                let rest = &self.reasoning_name[matched..];
                let common = rest.len().min(bytes.len());
                ChannelState::Name((rest[..common] == bytes[..common]).then_some(matched + common))
            }
            // Text where a header belongs is shown rather than lost.
            ChannelState::Between if !bytes.trim_ascii().is_empty() => {
                return (ChannelState::Body(Part::Text), TokenOutput { part: Part::Text, bytes });
            }
            _ => state,
        };
        (next, MARKUP)
    }
}
