//! Output as named elements, each `open NAME separator … close NAME separator`. A name is plain text.

use super::{MARKUP, Part, TokenOutput};
use crate::format::Elements;
use crate::{TokenId, Tokenizer};
use queuellm_base::error::Result;

const PARTS: [Part; 2] = [Part::Reasoning, Part::Text];

pub struct ElementTokens {
    open: TokenId,
    separator: TokenId,
    pub close: TokenId,
    /// For each of [`PARTS`], its element's name and that name's tokens.
    names: [(&'static [u8], Vec<TokenId>); 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ElementState {
    /// In neither the reasoning nor the answer.
    Between,
    /// In an opening tag. For each of [`PARTS`], how many bytes of its name have matched, if all have.
    Opening([Option<usize>; 2]),
    Closing,
    Body(Part),
}

const JUST_OPENED: ElementState = ElementState::Opening([Some(0); 2]);

impl ElementTokens {
    pub fn new(elements: Elements, tokenizer: &Tokenizer) -> Result<Self> {
        let name =
            |name: &'static str| tokenizer.encode_fragment(name).map(|it| (name.as_bytes(), it));
        Ok(Self {
            open: tokenizer.added_id(elements.open)?,
            separator: tokenizer.added_id(elements.separator)?,
            close: tokenizer.added_id(elements.close)?,
            names: [name(elements.reasoning)?, name(elements.answer)?],
        })
    }

    /// A prompt with no tag is plain text.
    pub fn state_after(&self, prompt: &[TokenId], tokenizer: &Tokenizer) -> ElementState {
        let is_tag = |&token: &TokenId| token == self.open || token == self.close;
        let Some(from) = prompt.iter().rposition(is_tag) else {
            return ElementState::Body(Part::Text);
        };
        prompt[from..].iter().fold(ElementState::Between, |state, &token| {
            match tokenizer.end_tokens().contains(&token) {
                true => ElementState::Between,
                false => self.step(state, token, tokenizer.token_bytes(token), false).0,
            }
        })
    }

    /// The tokens that lead from a state into the body of this part's element.
    pub fn path(&self, mut state: ElementState, part: Part) -> Vec<TokenId> {
        let name = |part| &self.names[usize::from(part == PARTS[1])].1;
        let mut tokens = Vec::new();
        while state != ElementState::Body(part) {
            state = match state {
                ElementState::Body(other) => {
                    tokens.push(self.close);
                    tokens.extend(name(other));
                    ElementState::Closing
                }
                ElementState::Between => {
                    tokens.push(self.open);
                    JUST_OPENED
                }
                JUST_OPENED => {
                    tokens.extend(name(part));
                    tokens.push(self.separator);
                    ElementState::Body(part)
                }
                ElementState::Opening(_) | ElementState::Closing => {
                    tokens.push(self.separator);
                    self.step(state, self.separator, &[], false).0
                }
            };
        }
        tokens
    }

    /// A model may open an element without closing the last. A grammar constraint waits for the
    /// closing token, so under one the parser does too: that is `needs_close`.
    pub fn step<'a>(
        &self,
        state: ElementState,
        token: TokenId,
        bytes: &'a [u8],
        needs_close: bool,
    ) -> (ElementState, TokenOutput<'a>) {
        let next = match state {
            _ if token == self.close => ElementState::Closing,
            ElementState::Body(part) if needs_close || token != self.open => {
                return (state, TokenOutput { part, bytes });
            }
            _ if token == self.open => JUST_OPENED,
            ElementState::Opening(matched) if token == self.separator => {
                let whole = (0..2).find(|&at| matched[at] == Some(self.names[at].0.len()));
                whole.map_or(ElementState::Between, |at| ElementState::Body(PARTS[at]))
            }
            _ if token == self.separator => ElementState::Between,
            ElementState::Opening(matched) => ElementState::Opening(std::array::from_fn(|at| {
                let continues = |&len: &usize| self.names[at].0[len..].starts_with(bytes);
                matched[at].filter(continues).map(|len| len + bytes.len())
            })),
            // Text outside both elements is shown rather than lost.
            ElementState::Between if !bytes.trim_ascii().is_empty() => {
                return (ElementState::Body(Part::Text), TokenOutput { part: Part::Text, bytes });
            }
            _ => state,
        };
        (next, MARKUP)
    }
}
