//! The body of a request to `/v1/messages`.

use crate::fields::{Field, Object};
use crate::turns::{MAX_PARTS, Turns, text_of};
use crate::{Api, ApiError, CompletionRequest, tools};
use queuellm_engine::{ChatRequest, MAX_MESSAGES, MAX_STOPS, MAX_TOOLS, ToolChoice};
use queuellm_text::{Tool, ToolCall};

type Result<T> = std::result::Result<T, ApiError>;

/// These say how Anthropic caches, places or speeds up a request. None can change an answer.
const INERT: [&str; 3] = ["cache_control", "inference_geo", "speed"];
/// Chat templates have no mark for a tool that failed.
const ERROR_PREFIX: &str = "Error: ";

enum Thinking {
    Off,
    /// With a budget of tokens, unless the model is to decide.
    On(Option<u32>),
}

impl CompletionRequest {
    pub(crate) fn read_messages(mut body: Object<'_>) -> Result<Self> {
        let mut completion = Self::read_extensions(Api::Messages, &mut body)?;
        for name in INERT {
            body.take(name);
        }
        let (mut turns, messages) = (Turns::default(), body.require("messages")?);
        let system = body.get("system", |system| text_of(system, text_block))?;
        system.filter(|text| !text.is_empty()).inspect(|text| turns.add_text("system", text));
        messages.list(MAX_MESSAGES, |message| read_message(message, &mut turns))?;
        completion.prompts = vec![turns.into_prompt(&messages)?];

        let params = &mut completion.request.params;
        let stops = body.get("stop_sequences", |list| list.list(MAX_STOPS, Field::string))?;
        params.stop.extend(stops.into_iter().flatten());
        params.chat.tools =
            body.get("tools", |list| list.list(MAX_TOOLS, tool))?.unwrap_or_default();
        body.get("tool_choice", |choice| read_tool_choice(choice, &mut params.chat))?;
        let mut output = body.get("output_config", Field::object)?.unwrap_or_default();
        params.chat.reasoning_effort = output.get("effort", Field::string)?;
        if let Some(schema) = output.get("format", schema)? {
            completion.set_schema("output_config.format", schema)?;
        }
        output.finish()?;
        // Its name while it was in beta.
        if let Some(schema) = body.get("output_format", schema)? {
            completion.set_schema("output_format", schema)?;
        }
        completion.set_thinking(body.get("thinking", thinking)?);
        completion.finish(body)
    }

    fn set_thinking(&mut self, thinking: Option<Thinking>) {
        let (chat, has_grammar) = (&mut self.request.params.chat, self.grammar.is_some());
        let is_decided = chat.thinking.is_some()
            || chat.reasoning_effort.is_some()
            || self.thinking_budget.is_some();
        match thinking {
            None if is_decided => {}
            // Programs that do not ask for thinking take the first block for the text.
            None | Some(Thinking::Off) => {
                (chat.thinking, chat.reasoning_effort) = (Some(false), None)
            }
            Some(Thinking::On(budget @ Some(_))) if has_grammar => self.thinking_budget = budget,
            // Under a grammar, it is an effort that lets the model think for as long as it likes.
            Some(Thinking::On(_)) if has_grammar => {
                chat.reasoning_effort.get_or_insert_with(|| "medium".into());
            }
            Some(Thinking::On(_)) => chat.thinking = Some(true),
        }
    }
}

fn read_message(message: &Field<'_>, turns: &mut Turns) -> Result<()> {
    let mut message = message.object()?;
    let given = message.require("role")?;
    let role = given.string()?;
    if !["user", "assistant", "system"].contains(&role.as_str()) {
        return Err(given.unsupported(r#""user", "assistant" or "system""#));
    }
    let content = message.require("content")?;
    if content.is_list() {
        content.list(MAX_PARTS, |block| read_block(block, &role, turns))?;
    } else {
        turns.add_text(&role, &content.string()?);
    }
    message.finish()
}

fn read_block(field: &Field<'_>, role: &str, turns: &mut Turns) -> Result<()> {
    let mut block = field.object()?;
    let kind = block.require("type")?;
    block.take("cache_control");
    match (kind.string()?.as_str(), role) {
        ("text", _) => return text_block(field).map(|text| turns.add_text(role, &text)),
        ("thinking", "assistant") => {
            block.take("signature");
            turns.add_reasoning(&block.require("thinking")?.string()?);
        }
        // Only Anthropic can read it.
        ("redacted_thinking", "assistant") => _ = block.take("data"),
        ("tool_use", "assistant") => {
            block.only("caller", &[r#"{"type":"direct"}"#])?;
            turns.add_call(ToolCall {
                id: block.require("id")?.string()?,
                name: block.require("name")?.string()?,
                arguments: block.require("input")?.compact(),
            });
        }
        ("tool_result", "user") => {
            let mut text = block.get("content", |it| text_of(it, text_block))?.unwrap_or_default();
            if block.flag("is_error")? && !text.starts_with(ERROR_PREFIX) {
                text.insert_str(0, ERROR_PREFIX);
            }
            turns.add_result(Some(block.require("tool_use_id")?.string()?), text);
        }
        (_, "assistant") => return Err(kind.unsupported(r#""text", "thinking" or "tool_use""#)),
        (_, "user") => return Err(kind.unsupported(r#""text" or "tool_result""#)),
        _ => return Err(kind.unsupported(r#""text""#)),
    }
    block.finish()
}

fn text_block(block: &Field<'_>) -> Result<String> {
    let mut block = block.object()?;
    block.only("type", &[r#""text""#])?;
    for name in ["cache_control", "citations", "parsed_output"] {
        block.take(name);
    }
    let text = block.require("text")?.string()?;
    block.finish().map(|()| text)
}

fn tool(tool: &Field<'_>) -> Result<Tool> {
    let mut tool = tool.object()?;
    tool.only("type", &[r#""custom""#])?;
    tool.only("defer_loading", &["false"])?;
    tool.take("cache_control");
    tool.flag("eager_input_streaming")?;
    let function = tools::function(&mut tool, "input_schema")?;
    tool.finish().map(|()| function)
}

fn read_tool_choice(choice: &Field<'_>, chat: &mut ChatRequest) -> Result<()> {
    let mut choice = choice.object()?;
    let kind = choice.require("type")?;
    chat.tool_choice = match kind.string()?.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.require("name")?.string()?),
        _ => return Err(kind.must_be(r#""auto", "none", "any" or "tool""#)),
    };
    chat.parallel_tool_calls = choice.flag("disable_parallel_tool_use")?.then_some(false);
    choice.finish()
}

fn schema(format: &Field<'_>) -> Result<String> {
    let mut format = format.object()?;
    format.only("type", &[r#""json_schema""#])?;
    let schema = format.require("schema")?.compact();
    format.finish().map(|()| schema)
}

fn thinking(options: &Field<'_>) -> Result<Thinking> {
    let mut options = options.object()?;
    let kind = options.require("type")?;
    let thinking = match kind.string()?.as_str() {
        "disabled" => Thinking::Off,
        "adaptive" => Thinking::On(None),
        "enabled" => Thinking::On(Some(options.require("budget_tokens")?.count()?)),
        _ => return Err(kind.unsupported(r#""enabled", "adaptive" or "disabled""#)),
    };
    // Thinking is always shown whole, since the next turn needs it back.
    options.take("display");
    options.finish().map(|()| thinking)
}
