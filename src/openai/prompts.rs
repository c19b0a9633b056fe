//! `messages`, and `prompt` in its four forms.

use super::fields::Field;
use super::request::MAX_CHOICES;
use super::{ApiError, tools};
use queuellm_engine::{MAX_CALLS, MAX_MESSAGES, Prompt};
use queuellm_text::Message;

const MAX_PARTS: usize = 256;
/// What servers, the official client and litellm put in a reply beside its content.
const REPLY_EXTRAS: [&str; 3] = ["annotations", "parsed", "provider_specific_fields"];

pub fn conversation(messages: &Field<'_>) -> Result<Prompt, ApiError> {
    match messages.list(MAX_MESSAGES, message)? {
        read if read.is_empty() => Err(messages.must_be("a list of at least 1 message")),
        read => Ok(Prompt::Chat(read)),
    }
}

fn message(entry: &Field<'_>) -> Result<Message, ApiError> {
    let mut message = entry.object()?;
    let given = message.require("role")?;
    let role = match given.string()?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        "tool" => "tool",
        _ => {
            return Err(
                given.unsupported(r#""system", "developer", "user", "assistant" or "tool""#)
            );
        }
    };
    let mut read = Message::new(role, "");
    if role == "assistant" {
        let calls = message.get("tool_calls", |calls| calls.list(MAX_CALLS, tools::call))?;
        read.tool_calls = calls.unwrap_or_default();
        let reasoning = ["reasoning_content", "reasoning"].map(|name| message.take(name));
        read.reasoning = reasoning.iter().flatten().find_map(|text| text.string().ok());
        for name in REPLY_EXTRAS {
            message.take(name);
        }
    }
    message.only("tool_calls", &["[]"])?;
    if role == "tool" {
        read.tool_call_id = Some(message.get("tool_call_id", Field::string)?.unwrap_or_default());
    }
    message.take("cache_control");
    read.name = message.get("name", Field::string)?;
    let content = match read.tool_calls.is_empty() && read.reasoning.is_none() {
        true => Some(message.require("content")?),
        false => message.take("content"),
    };
    read.content = match content {
        Some(parts) if parts.is_list() => parts.list(MAX_PARTS, text_part)?.join("\n"),
        Some(text) => text.string()?,
        None => String::new(),
    };
    message.finish().map(|()| read)
}

fn text_part(entry: &Field<'_>) -> Result<String, ApiError> {
    let mut part = entry.object()?;
    part.only("type", &[r#""text""#])?;
    let text = part.require("text")?.string()?;
    part.take("cache_control");
    part.finish()?;
    Ok(text)
}

/// A text, a list of token ids, or a list of either.
pub fn plain(prompt: &Field<'_>) -> Result<Vec<Prompt>, ApiError> {
    let first = prompt.text().strip_prefix('[').map(str::trim_start);
    if first.is_some_and(|first| first.starts_with(['"', '['])) {
        prompt.list(MAX_CHOICES, single)
    } else {
        single(prompt).map(|prompt| vec![prompt])
    }
}

fn single(prompt: &Field<'_>) -> Result<Prompt, ApiError> {
    if prompt.text().starts_with('"') {
        return prompt.string().map(Prompt::Raw);
    }
    let mut tokens: Vec<_> = serde_json::from_str(prompt.text())
        .map_err(|_| prompt.must_be("a string or a list of token ids"))?;
    tokens.shrink_to_fit();
    Ok(Prompt::Tokens(tokens))
}
