//! Renders a conversation, and tracks which of its characters came from the messages.
//!
//! A template may trim, split or join what it is given, so places cannot be worked out beforehand.
//! Instead a tag follows each character of a message that could open a control token. The tags
//! travel through the template, and are taken out again before the text is tokenized as a whole.

use super::added::{AddedToken, AddedTokens};
use super::date::Date;
use super::template::Template;
use queuellm_base::error::{Result, bad_input};

/// These are noncharacters, which Unicode reserves for a program's internal use.
const TAG: char = '\u{FDD0}';
/// Precedes a [`TAG`] or an `ESCAPE` that a message really has.
const ESCAPE: char = '\u{FDD1}';

/// Follows a message that is to be continued, to show where the template has put its end.
const END_MARKER: &str = "QUEUELLM_END_OF_MESSAGE";

#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Of the speaker.
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), name: None }
    }

    pub fn texts(&self) -> impl Iterator<Item = &String> {
        [&self.role, &self.content].into_iter().chain(&self.name)
    }
}

/// What the model goes on from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ChatEnding {
    /// The opening of the assistant's turn.
    #[default]
    GenerationPrompt,
    /// The last message, whose turn is left open.
    Continued,
    /// The end of the last turn.
    Closed,
}

/// What a template is given beside the messages.
#[derive(Debug, Clone, Copy, Default)]
pub struct ChatOptions {
    /// Sets the template's switch, if it has one.
    pub thinking: Option<bool>,
    pub ending: ChatEnding,
    pub date: Date,
}

pub struct Rendered {
    pub text: String,
    /// The places, in order, at which no control token may start.
    pub quoted: Vec<u32>,
}

pub fn render(
    template: &Template,
    added: &AddedTokens,
    messages: &[Message],
    options: ChatOptions,
) -> Result<Rendered> {
    let plain = render_text(template, messages.to_vec(), options)?;
    let has_opener = |text: &String| text.chars().any(|letter| added.opens_control(letter));
    if !messages.iter().flat_map(Message::texts).any(has_opener) {
        return Ok(Rendered { text: plain, quoted: Vec::new() });
    }
    let continued = messages.last().filter(|_| options.ending == ChatEnding::Continued);
    let is_own_thinking = |message: &Message, token: &AddedToken| {
        message.role == "assistant" && token.is_reasoning_tag
    };
    let render_tagged = |needs_tag: &dyn Fn(&Message, &str) -> bool| {
        let tagged = messages.iter().map(|message| {
            let tag = |text| tag(text, added, |rest| needs_tag(message, rest));
            let name = message.name.as_deref().map(tag);
            Message { role: tag(&message.role), content: tag(&message.content), name }
        });
        render_text(template, tagged.collect(), options).map(|text| untag(&text))
    };
    // A reply that the caller has begun may be inside its reasoning, or past it.
    let all = render_tagged(&|message, rest| {
        let is_continued = continued.is_some_and(|last| std::ptr::eq(last, message));
        let spelled = added.prefixes_of(rest).last();
        !(is_continued && spelled.is_some_and(|token| is_own_thinking(message, token)))
    });
    if let Some(rendered) = all.ok().filter(|all| all.text == plain) {
        return Ok(rendered);
    }
    // The tags hid something that the template looks for, such as the thinking of an earlier reply.
    // Tag only what is a control token, or could become one with the text that follows it.
    render_tagged(&|message, rest| {
        let mut spelled = added.prefixes_of(rest).filter(|token| token.is_control()).peekable();
        match spelled.peek() {
            Some(_) => !spelled.all(|token| is_own_thinking(message, token)),
            None => added.begins_control(rest),
        }
    })
}

fn render_text(
    template: &Template,
    mut messages: Vec<Message>,
    options: ChatOptions,
) -> Result<String> {
    let Some(last) = messages.last_mut().filter(|_| options.ending == ChatEnding::Continued) else {
        return template.render(messages, options);
    };
    // The space shows whether the template trims a message, which the marker keeps it from doing.
    last.content.extend([END_MARKER, " "]);
    let mut text = template.render(messages, options)?;
    let (before, after) = text.rsplit_once(END_MARKER).ok_or_else(|| {
        bad_input!("the model's chat template leaves out the message that is to be continued")
    })?;
    text.truncate(if after.starts_with(' ') { before } else { before.trim_end() }.len());
    Ok(text)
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
