//! Renders a conversation, and tracks which of its characters came from the messages.
//!
//! A template may trim, split or join what it is given, so places cannot be worked out beforehand.
//! Instead a tag follows each character of a message that could open a control token. The tags
//! travel through the template, and are taken out again before the text is tokenized as a whole.

use super::Message;
use super::added::{AddedToken, AddedTokens};
use super::template::Template;
use crate::error::Result;

/// These are noncharacters, which Unicode reserves for a program's internal use.
const TAG: char = '\u{FDD0}';
/// Precedes a [`TAG`] or an `ESCAPE` that a message really has.
const ESCAPE: char = '\u{FDD1}';

pub struct Rendered {
    pub text: String,
    /// The places, in order, at which no control token may start.
    pub quoted: Vec<u32>,
}

pub fn render(
    template: &Template,
    added: &AddedTokens,
    messages: &[Message],
    thinking: Option<bool>,
) -> Result<Rendered> {
    let plain = template.render(messages.iter().cloned(), thinking)?;
    let has_opener = |text: &str| text.chars().any(|letter| added.opens_control(letter));
    if !messages.iter().any(|message| has_opener(&message.role) || has_opener(&message.content)) {
        return Ok(Rendered { text: plain, quoted: Vec::new() });
    }
    let render_tagged = |needs_tag: &dyn Fn(&Message, &str) -> bool| {
        let tagged = messages.iter().map(|message| {
            let tag = |text| tag(text, added, |rest| needs_tag(message, rest));
            Message { role: tag(&message.role), content: tag(&message.content) }
        });
        template.render(tagged, thinking).map(|text| untag(&text))
    };
    if let Some(rendered) = render_tagged(&|_, _| true).ok().filter(|all| all.text == plain) {
        return Ok(rendered);
    }
    // The tags hid something that the template looks for, such as the thinking of an earlier reply.
    // Tag only what is a control token, or could become one with the text that follows it.
    render_tagged(&|message, rest| {
        let is_own_thinking =
            |token: &AddedToken| message.role == "assistant" && token.is_thinking_mark();
        let mut spelled = added.prefixes_of(rest).filter(|token| token.is_control()).peekable();
        match spelled.peek() {
            Some(_) => !spelled.all(is_own_thinking),
            None => added.begins_control(rest),
        }
    })
}

/// `needs_tag` sees the text from an opening character on, without trailing whitespace.
fn tag(text: &str, added: &AddedTokens, needs_tag: impl Fn(&str) -> bool) -> String {
    let trimmed = text.trim_end();
    let mut tagged = String::with_capacity(text.len());
    for (at, letter) in text.char_indices() {
        tagged.extend(matches!(letter, TAG | ESCAPE).then_some(ESCAPE));
        tagged.push(letter);
        if added.opens_control(letter) && needs_tag(trimmed.get(at..).unwrap_or_default()) {
            tagged.push(TAG);
        }
    }
    tagged
}

fn untag(tagged: &str) -> Rendered {
    let (mut text, mut quoted) = (String::with_capacity(tagged.len()), Vec::new());
    let mut letters = tagged.chars();
    while let Some(letter) = letters.next() {
        match letter {
            TAG => quoted.extend(text.char_indices().next_back().map(|(at, _)| at as u32)),
            ESCAPE => text.extend(letters.next()),
            _ => text.push(letter),
        }
    }
    Rendered { text, quoted }
}
