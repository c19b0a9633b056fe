//! Tools, their calls, and the other parameters that go to a chat template.

use super::fields::{Field, Object};
use super::{ApiError, Json};
use queuellm_engine::{ChatRequest, MAX_TOOLS, MAX_VARIABLES, ToolCallDelta, ToolChoice};
use queuellm_text::{Tool, ToolCall};

type Result<T> = std::result::Result<T, ApiError>;

const FUNCTION: [&str; 1] = [r#""function""#];

/// Reads `tools`, `tool_choice` and `parallel_tool_calls` of a chat completion.
pub(crate) fn read(body: &mut Object<'_>, chat: &mut ChatRequest) -> Result<()> {
    chat.tools = body.get("tools", |tools| tools.list(MAX_TOOLS, tool))?.unwrap_or_default();
    let choice = body.get("tool_choice", choice)?.unwrap_or_default();
    let is_parallel = body.get("parallel_tool_calls", Field::boolean)?;
    // What asks for nothing stays at its default, and so out of the request's hash.
    let has_tools = !chat.tools.is_empty();
    chat.parallel_tool_calls = is_parallel.filter(|&is_parallel| has_tools && !is_parallel);
    if has_tools || choice != ToolChoice::None {
        chat.tool_choice = choice;
    }
    Ok(())
}

fn tool(entry: &Field<'_>) -> Result<Tool> {
    let mut entry = entry.object()?;
    entry.only("type", &FUNCTION)?;
    entry.take("cache_control");
    let mut members = entry.require("function")?.object()?;
    let tool = function(&mut members, "parameters")?;
    members.finish()?;
    entry.finish().map(|()| tool)
}

/// Takes a function's name, description, `strict`, and the schema that is under `schema_key`.
pub fn function(members: &mut Object<'_>, schema_key: &'static str) -> Result<Tool> {
    let schema = |schema: &Field<'_>| match schema.text().starts_with('{') {
        true => Ok(schema.compact()),
        false => Err(schema.must_be("a JSON Schema object")),
    };
    Ok(Tool {
        name: members.require("name")?.string()?,
        description: members.get("description", Field::string)?.unwrap_or_default(),
        parameters: members.get(schema_key, schema)?.unwrap_or_default(),
        strict: members.flag("strict")?,
    })
}

fn choice(field: &Field<'_>) -> Result<ToolChoice> {
    if !field.text().starts_with('{') {
        return unnamed_choice(field);
    }
    let mut choice = field.object()?;
    choice.only("type", &FUNCTION)?;
    let mut function = choice.require("function")?.object()?;
    let name = function.require("name")?.string()?;
    function.finish()?;
    choice.finish().map(|()| ToolChoice::Named(name))
}

pub(crate) fn unnamed_choice(field: &Field<'_>) -> Result<ToolChoice> {
    match field.string()?.as_str() {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" => Ok(ToolChoice::Required),
        _ => Err(field.must_be(r#""auto", "none", "required" or a function"#)),
    }
}

/// A call in an earlier message.
pub(crate) fn call(entry: &Field<'_>) -> Result<ToolCall> {
    let mut entry = entry.object()?;
    entry.only("type", &FUNCTION)?;
    let id = entry.get("id", Field::string)?.unwrap_or_default();
    let mut function = entry.require("function")?.object()?;
    let name = function.require("name")?.string()?;
    // Data sets and some servers have the object itself, where OpenAI has its text.
    let arguments = function.get("arguments", |it| match it.text().starts_with('{') {
        true => Ok(it.text().to_owned()),
        false => it.string(),
    })?;
    // The official client adds these to the calls that it has gathered from a stream or parsed.
    entry.take("index");
    function.take("parsed_arguments");
    function.finish()?;
    entry.finish().map(|()| ToolCall { id, name, arguments: arguments.unwrap_or_default() })
}

/// Reads `chat_template_kwargs`. Families of templates have two names for the thinking switch.
pub fn template_variables(variables: &Field<'_>, chat: &mut ChatRequest) -> Result<()> {
    variables.map(MAX_VARIABLES, |name, value| {
        if !["enable_thinking", "thinking"].contains(&name) {
            chat.template_variables.insert(name.to_owned(), value.compact());
        } else if value.text() != "null" {
            let switch = value.boolean()?;
            if chat.thinking.replace(switch) == Some(!switch) {
                return Err(value.unsupported(&(!switch).to_string()));
            }
        }
        Ok(())
    })?;
    Ok(())
}

/// The same, from the JSON text that gRPC carries.
pub fn template_variables_of(text: &str, name: &str, chat: &mut ChatRequest) -> Result<()> {
    Object::parse(text, name)?;
    template_variables(&Field::whole(name, text.trim()), chat)
}

/// A whole call, or in a stream a piece of one.
pub(crate) fn json(call: &ToolCallDelta, is_stream: bool) -> Json<'_> {
    let is_first = !call.name.is_empty();
    let name = is_first.then(|| ("name", Json::of(&call.name)));
    let function = name.into_iter().chain([("arguments", Json::string(&call.arguments))]);
    let mut members = Vec::from_iter(is_stream.then(|| ("index", Json::of(call.index))));
    if is_first {
        members.extend([("id", Json::of(&call.id)), ("type", Json::of("function"))]);
    }
    members.push(("function", Json::object(function.collect())));
    Json::object(members)
}
