//! The body of a request to `/v1/responses`.

use super::REASONING_TAG;
use crate::fields::{Field, Object};
use crate::grammars::ANY_OBJECT;
use crate::turns::{Turns, text_of};
use crate::{Api, ApiError, CompletionRequest, tools};
use queuellm_engine::{MAX_MESSAGES, MAX_TOOLS, ToolChoice};
use queuellm_text::{Tool, ToolCall};

type Result<T> = std::result::Result<T, ApiError>;

/// The parameters that a response repeats, with their values if they are not given.
const ECHOED: [(&str, &str); 10] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("reasoning", "null"),
    ("text", r#"{"format":{"type":"text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("truncation", r#""disabled""#),
    ("user", "null"),
];

impl CompletionRequest {
    pub(crate) fn read_responses(mut body: Object<'_>) -> Result<Self> {
        let echo = |(name, default): (_, &str)| {
            (name, body.peek(name).map_or_else(|| default.to_owned(), |field| field.compact()))
        };
        let echoed = ECHOED.map(echo).into();
        for name in ["previous_response_id", "conversation", "prompt"] {
            if body.has(name) {
                let problem = "is not supported, since nothing is stored: send the whole conversation in input";
                return Err(ApiError::invalid(name, problem).coded("unsupported_parameter"));
            }
        }
        body.only("background", &["false"])?;
        body.only("truncation", &[r#""disabled""#])?;
        // These concern OpenAI's own caches and built-in tools.
        body.take("prompt_cache_options");
        body.take("max_tool_calls");
        let mut completion = Self { echoed, ..Self::read_extensions(Api::Responses, &mut body)? };

        let (mut turns, input) = (Turns::default(), body.require("input")?);
        body.get("instructions", Field::string)?.inspect(|text| turns.add_text("system", text));
        if input.is_list() {
            input.list(MAX_MESSAGES, |item| read_item(item, &mut turns))?;
        } else {
            turns.add_text("user", &input.string()?);
        }
        completion.prompts = vec![turns.into_prompt(&input)?];

        // What else may be included comes from built-in tools and images, which no response has.
        let included =
            body.get("include", |list| list.list(64, Field::string))?.unwrap_or_default();
        let includes = |name: &str| included.iter().any(|it| it == name);
        completion.returns_reasoning = includes("reasoning.encrypted_content");
        let params = &mut completion.request.params;
        params.top_logprobs = body.get("top_logprobs", Field::count)?.unwrap_or(0);
        params.logprobs = includes("message.output_text.logprobs") || params.top_logprobs > 0;
        params.max_tokens = body.get("max_output_tokens", Field::count)?.or(params.max_tokens);
        let chat = &mut params.chat;
        chat.reasoning_effort = body.get("reasoning", effort)?.flatten();
        chat.tools = body.get("tools", |list| list.list(MAX_TOOLS, tool))?.unwrap_or_default();
        chat.tool_choice = body.get("tool_choice", tool_choice)?.unwrap_or_default();
        chat.parallel_tool_calls = body.get("parallel_tool_calls", Field::boolean)?;
        body.get("text", |text| completion.read_text_options(text))?;
        completion.finish(body)
    }

    fn read_text_options(&mut self, text: &Field<'_>) -> Result<()> {
        let mut text = text.object()?;
        text.only("verbosity", &[r#""medium""#])?;
        if let Some(mut format) = text.get("format", Field::object)? {
            let kind = format.require("type")?;
            match kind.string()?.as_str() {
                "text" => {}
                "json_object" => self.set_schema("text.format", ANY_OBJECT.to_owned())?,
                "json_schema" => {
                    let description = &mut self.request.params.chat.format_description;
                    let schema = crate::grammars::named_schema(&mut format, description)?;
                    self.set_schema("text.format", schema)?;
                }
                _ => return Err(kind.unsupported(r#""text", "json_object" or "json_schema""#)),
            }
            format.finish()?;
        }
        text.finish()
    }
}

fn read_item(item: &Field<'_>, turns: &mut Turns) -> Result<()> {
    let mut item = item.object()?;
    let kind = item.take("type");
    // Clients send items back as they got them, with what their own libraries have added.
    for name in ["id", "status", "phase", "parsed_arguments"] {
        item.take(name);
    }
    match kind.as_ref().map(Field::string).transpose()?.as_deref() {
        None | Some("message") => {
            let given = item.require("role")?;
            let role = match given.string()?.as_str() {
                "system" | "developer" => "system",
                "user" => "user",
                "assistant" => "assistant",
                _ => {
                    return Err(
                        given.unsupported(r#""system", "developer", "user" or "assistant""#)
                    );
                }
            };
            turns.add_text(role, &text_of(&item.require("content")?, text_part)?);
        }
        Some("reasoning") => {
            let content =
                item.get("content", |parts| text_of(parts, text_part))?.unwrap_or_default();
            let returned = item.get("encrypted_content", Field::string)?.unwrap_or_default();
            // Another server's is of no use here, and a summary is not what the model thought.
            turns.add_reasoning(returned.strip_prefix(REASONING_TAG).unwrap_or(&content));
            item.take("summary");
        }
        Some("function_call") => turns.add_call(ToolCall {
            id: item.require("call_id")?.string()?,
            name: item.require("name")?.string()?,
            arguments: item.require("arguments")?.string()?,
        }),
        Some("function_call_output") => {
            item.take("name");
            let call_id = item.get("call_id", Field::string)?;
            turns.add_result(call_id, text_of(&item.require("output")?, text_part)?);
        }
        Some(_) => {
            let known = r#""message", "reasoning", "function_call" or "function_call_output""#;
            return Err(kind.expect("it has a value").unsupported(known));
        }
    }
    item.finish()
}

fn text_part(part: &Field<'_>) -> Result<String> {
    let mut part = part.object()?;
    part.only(
        "type",
        &[r#""input_text""#, r#""output_text""#, r#""reasoning_text""#, r#""text""#],
    )?;
    for name in ["annotations", "logprobs", "parsed", "prompt_cache_breakpoint"] {
        part.take(name);
    }
    let text = part.require("text")?.string()?;
    part.finish().map(|()| text)
}

fn effort(reasoning: &Field<'_>) -> Result<Option<String>> {
    let mut reasoning = reasoning.object()?;
    // The reasoning comes whole, so there is no summary.
    reasoning.take("summary");
    reasoning.take("generate_summary");
    reasoning.only("context", &[r#""auto""#])?;
    reasoning.only("mode", &[r#""standard""#])?;
    let effort = reasoning.get("effort", Field::string)?;
    reasoning.finish().map(|()| effort)
}

fn tool(tool: &Field<'_>) -> Result<Tool> {
    let mut tool = tool.object()?;
    tool.only("type", &[r#""function""#])?;
    tool.only("defer_loading", &["false"])?;
    tool.take("output_schema");
    let function = tools::function(&mut tool, "parameters")?;
    tool.finish().map(|()| function)
}

fn tool_choice(choice: &Field<'_>) -> Result<ToolChoice> {
    if !choice.text().starts_with('{') {
        return tools::unnamed_choice(choice);
    }
    let mut named = choice.object()?;
    named.only("type", &[r#""function""#])?;
    let name = named.require("name")?.string()?;
    named.finish().map(|()| ToolChoice::Named(name))
}
