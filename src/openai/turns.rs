//! What the requests of `/v1/responses` and `/v1/messages` have in common: a conversation that comes in
//! pieces, and the parameters of chat completions that neither API has a name for.

use super::fields::{Field, Object};
use super::{Api, ApiError, CompletionRequest, Endpoint, GrammarChoice};
use queuellm_engine::Prompt;
use queuellm_grammar::Format;
use queuellm_text::{Message, ToolCall};

pub const MAX_PARTS: usize = 1024;

type Result<T> = std::result::Result<T, ApiError>;

/// Pieces of one role that follow each other make one turn, since many templates need roles to alternate.
#[derive(Default)]
pub struct Turns(Vec<Message>);

impl Turns {
    fn turn_of(&mut self, role: &str) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != role) {
            self.0.push(Message::new(role, ""));
        }
        self.0.last_mut().expect("there is one now")
    }

    pub fn add_text(&mut self, role: &str, text: &str) {
        append(&mut self.turn_of(role).content, text);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            append(self.turn_of("assistant").reasoning.get_or_insert_default(), text);
        }
    }

    pub fn add_call(&mut self, call: ToolCall) {
        self.turn_of("assistant").tool_calls.push(call);
    }

    pub fn add_result(&mut self, call_id: Option<String>, content: String) {
        self.0.push(Message { tool_call_id: call_id, ..Message::new("tool", content) });
    }

    /// `field` is where the pieces came from.
    pub fn into_prompt(self, field: &Field<'_>) -> Result<Prompt> {
        match self.0.is_empty() {
            true => Err(field.must_be("a list of at least 1 message")),
            false => Ok(Prompt::Chat(self.0)),
        }
    }
}

fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
}

/// A string, or a list of parts, which are joined by newlines.
pub fn text_of(content: &Field<'_>, part: fn(&Field<'_>) -> Result<String>) -> Result<String> {
    if content.is_list() { Ok(content.list(MAX_PARTS, part)?.join("\n")) } else { content.string() }
}

impl CompletionRequest {
    pub(crate) fn read_extensions(api: Api, body: &mut Object<'_>) -> Result<Self> {
        // Each API has one answer, with no place for its ids.
        body.only("n", &["1"])?;
        body.only("return_token_ids", &["false"])?;
        // No response is ever stored, so `store` has nothing to decide. Agents send false with each
        // turn, and their next turn still needs this one's KV.
        body.flag("store")?;
        let is_private = body.get("store_kv", Field::boolean)? == Some(false);
        let mut completion = Self { api, ..Self::read_shared(Endpoint::Chat, body)? };
        completion.request.is_private = is_private;
        completion.read_template_options(body)?;
        Ok(completion)
    }

    pub(crate) fn set_schema(&mut self, parameter: &'static str, schema: String) -> Result<()> {
        if self.grammar.replace(GrammarChoice::Source(Format::JsonSchema, schema)).is_some() {
            return Err(ApiError::invalid(parameter, "cannot be given beside another grammar"));
        }
        self.grammar_parameter = Some(parameter);
        Ok(())
    }
}
