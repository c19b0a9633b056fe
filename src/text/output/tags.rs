//! Reasoning between two tags. It can open only once, before the answer has begun.

use super::{MARKUP, Part, TokenOutput};
use crate::format::Tags;
use crate::{TokenId, Tokenizer};
use queuellm_base::error::Result;

pub struct TagTokens {
    open: TokenId,
    pub close: TokenId,
    /// The word that follows `open`, if there is one.
    label: &'static str,
    /// Each tag with the text around it.
    opening: Vec<TokenId>,
    closing: Vec<TokenId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TagState {
    /// There has been nothing but white space.
    Start,
    /// In the word after the opening tag.
    Label,
    Reasoning,
}

impl TagTokens {
    pub fn new(tags: Tags, tokenizer: &Tokenizer) -> Result<Self> {
        let (open, close) = (tokenizer.added_id(tags.open)?, tokenizer.added_id(tags.close)?);
        // A vocabulary that cannot spell the white space around a tag does without it.
        let text = |text| tokenizer.encode_fragment(text).unwrap_or_default();
        Ok(Self {
            open,
            close,
            label: tags.after_open.trim(),
            opening: [text(tags.before_open), vec![open], text(tags.after_open)].concat(),
            closing: [vec![close], text(tags.after_close)].concat(),
        })
    }

    pub fn is_open(&self, prompt: &[TokenId], continued: bool, tokenizer: &Tokenizer) -> bool {
        let Some((control, text)) = after_last_control(prompt, tokenizer) else { return false };
        control == self.open && (continued || text.is_empty() || text == self.label.as_bytes())
    }

    pub fn is_undecided(&self, prompt: &[TokenId], tokenizer: &Tokenizer) -> bool {
        let is_closed = after_last_control(prompt, tokenizer)
            .is_some_and(|(control, text)| control == self.close && text.is_empty());
        !is_closed && !self.is_open(prompt, false, tokenizer)
    }

    pub fn path(&self, is_open: bool, part: Part) -> &[TokenId] {
        match (is_open, part) {
            (false, Part::Reasoning) => &self.opening,
            (true, Part::Text) => &self.closing,
            _ => &[],
        }
    }

    pub fn state_after(&self, prompt: &[TokenId], is_open: bool) -> TagState {
        match is_open {
            true if prompt.last() == Some(&self.open) => self.just_opened(),
            true => TagState::Reasoning,
            false => TagState::Start,
        }
    }

    fn just_opened(&self) -> TagState {
        if self.label.is_empty() { TagState::Reasoning } else { TagState::Label }
    }

    /// The next state is `None` once the answer has begun.
    pub fn step<'a>(
        &self,
        state: TagState,
        token: TokenId,
        bytes: &'a [u8],
    ) -> (Option<TagState>, TokenOutput<'a>) {
        let reasoning =
            |bytes| (Some(TagState::Reasoning), TokenOutput { part: Part::Reasoning, bytes });
        match state {
            TagState::Start if token == self.open => (Some(self.just_opened()), MARKUP),
            TagState::Start => (
                bytes.trim_ascii().is_empty().then_some(state),
                TokenOutput { part: Part::Text, bytes },
            ),
            _ if token == self.close => (None, MARKUP),
            TagState::Label => match bytes.iter().position(u8::is_ascii_whitespace) {
                Some(end) => reasoning(&bytes[end + 1..]),
                None => (Some(state), MARKUP),
            },
            TagState::Reasoning => reasoning(bytes),
        }
    }
}

/// A prompt's last control token, and the text after it without the white space around that.
fn after_last_control(prompt: &[TokenId], tokenizer: &Tokenizer) -> Option<(TokenId, Vec<u8>)> {
    let is_spelled = |&id: &TokenId| !tokenizer.token_bytes(id).trim_ascii().is_empty();
    let at = prompt.iter().rposition(|id| tokenizer.is_control(*id) && is_spelled(id))?;
    let text = prompt[at + 1..].iter().flat_map(|&id| tokenizer.token_bytes(id)).copied();
    // Enough to tell a label from other text.
    let text = Vec::from_iter(text.filter(|byte| !byte.is_ascii_whitespace()).take(64));
    Some((prompt[at], text))
}
