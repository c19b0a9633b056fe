//! Renders a conversation, and tracks which of its characters came from the messages.
//!
//! A template may trim, split or join what it is given, so places cannot be worked out beforehand.
//! Instead a tag follows each character of a message that could open a control token. The tags
//! travel through the template, and are taken out again before the text is tokenized as a whole.

use std::cell::Cell;
use std::collections::BTreeMap;

use serde_json::Value;

use super::added::{AddedToken, AddedTokens};
use super::calls::history::{Adapter, Quote, plain_inputs};
use super::calls::{CallFormat, Tool, ToolCall};
use super::date::Date;
use super::template::{Inputs, Template};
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
    /// What the assistant thought first. The template decides whether the model sees it again.
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result this is, with the role `tool`.
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    pub fn texts(&self) -> impl Iterator<Item = &String> {
        let optional = [&self.name, &self.reasoning, &self.tool_call_id].into_iter().flatten();
        let calls = self.tool_calls.iter().flat_map(|it| [&it.id, &it.name, &it.arguments]);
        [&self.role, &self.content].into_iter().chain(optional).chain(calls)
    }

    /// Whether it has calls, or the result of one.
    pub fn uses_tools(&self) -> bool {
        !self.tool_calls.is_empty() || self.tool_call_id.is_some()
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
pub struct ChatOptions<'a> {
    /// Sets the template's switch, if it has one.
    pub thinking: Option<bool>,
    pub ending: ChatEnding,
    pub date: Date,
    pub tools: &'a [Tool],
    /// One of [`crate::EFFORTS`].
    pub effort: Option<&'a str>,
    /// More variables, each as JSON text.
    pub variables: Option<&'a BTreeMap<String, String>>,
}

pub struct Rendered {
    pub text: String,
    /// The places, in order, at which no control token may start.
    pub quoted: Vec<u32>,
}

/// Where a text that a user wrote comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A message of the assistant's.
    Reply {
        is_continued: bool,
    },
    /// A key or a string of JSON, which a template may put between angle brackets.
    Json,
    Other,
}

/// `calls` is set for a conversation with tools.
pub fn render(
    template: &Template,
    added: &AddedTokens,
    calls: Option<&CallFormat>,
    messages: &[Message],
    options: ChatOptions<'_>,
) -> Result<Rendered> {
    let render_quoted = |quote: Quote<'_>| {
        let inputs = match calls {
            Some(CallFormat { syntax, abilities, .. }) => {
                Adapter { syntax, abilities: *abilities, quote }.inputs(messages, options)
            }
            None => plain_inputs(messages, options, quote),
        };
        render_text(template, inputs?, options)
    };
    let is_tag_name = |text: &str, origin| origin == Origin::Json && names_control(text, added);
    let needs_tags = Cell::new(false);
    let plain = render_quoted(&|text, origin| {
        let has_opener = text.chars().any(|letter| added.opens_control(letter));
        needs_tags.set(needs_tags.get() || has_opener || is_tag_name(text, origin));
        text.to_owned()
    })?;
    if !needs_tags.get() {
        return Ok(Rendered { text: plain, quoted: Vec::new() });
    }
    let render_tagged = |needs_tag: &dyn Fn(Origin, &str) -> bool| {
        let quote = |text: &str, origin| {
            let mut tagged = tag(text, added, |rest| needs_tag(origin, rest));
            if is_tag_name(text, origin) {
                tagged.insert(0, TAG);
            }
            tagged
        };
        render_quoted(&quote).map(|text| untag(&text))
    };
    // A reply that the caller has begun may be inside its reasoning, or past it.
    let all = render_tagged(&|origin, rest| {
        let is_thinking = added.prefixes_of(rest).last().is_some_and(|it| it.is_reasoning_tag);
        !(is_thinking && origin == Origin::Reply { is_continued: true })
    });
    if let Some(rendered) = all.ok().filter(|all| all.text == plain) {
        return Ok(rendered);
    }
    // The tags hid something that the template looks for, such as the thinking of an earlier reply.
    // Tag only what is a control token, or could become one with the text that follows it.
    render_tagged(&|origin, rest| {
        let is_reply = matches!(origin, Origin::Reply { .. });
        let mut spelled = added.prefixes_of(rest).filter(|token| token.is_control()).peekable();
        match spelled.peek() {
            Some(_) => !spelled.all(|token| is_reply && token.is_reasoning_tag),
            None => added.begins_control(rest),
        }
    })
}

/// Whether a text would begin a control token if it stood between angle brackets.
fn names_control(text: &str, added: &AddedTokens) -> bool {
    const LONGEST_NAME: usize = 64;
    let name = &text[..text.floor_char_boundary(LONGEST_NAME)];
    added.prefixes_of(&format!("<{name}>")).any(AddedToken::is_control)
}

fn render_text(
    template: &Template,
    mut inputs: Inputs,
    options: ChatOptions<'_>,
) -> Result<String> {
    let last = inputs.messages.last_mut().filter(|_| options.ending == ChatEnding::Continued);
    let Some(Value::String(content)) = last.map(|last| &mut last["content"]) else {
        return template.render_inputs(inputs, options);
    };
    // The space shows whether the template trims a message, which the marker keeps it from doing.
    content.extend([END_MARKER, " "]);
    let mut text = template.render_inputs(inputs, options)?;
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
