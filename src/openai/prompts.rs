//! `messages`, and `prompt` in its four forms.

use super::ApiError;
use super::fields::Field;
use super::request::MAX_CHOICES;
use queuellm_engine::{MAX_MESSAGES, Prompt};
use queuellm_text::Message;

const MAX_PARTS: usize = 256;
/// What servers, the official client and litellm put in a reply beside its content.
const REPLY_EXTRAS: [&str; 5] =
    ["annotations", "parsed", "provider_specific_fields", "reasoning", "reasoning_content"];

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
        _ => return Err(given.unsupported(r#""system", "developer", "user" or "assistant""#)),
    };
    message.only("tool_calls", &["[]"])?;
    // Clients send a reply back as they got it. Chat templates leave earlier thinking out.
    if role == "assistant" {
        for name in REPLY_EXTRAS {
            message.take(name);
        }
    }
    message.take("cache_control");
    let name = message.get("name", Field::string)?;
    let content = message.require("content")?;
    let content = match content.is_list() {
        true => content.list(MAX_PARTS, text_part)?.join("\n"),
        false => content.string()?,
    };
    message.finish()?;
    Ok(Message { role: role.to_owned(), content, name })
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
