//! Gives a template a conversation with tools in the form that it wants, and writes into the
//! messages whatever it would leave out: the tools, earlier calls or their results.

use serde_json::{Map, Value, json};

use super::probe::{Abilities, CallForm};
use super::syntax::{Call, fill};
use super::{ArgumentSyntax, CallIds, CallSyntax, ID_LENGTH, Instructions, Tool, ToolCall};
use crate::chat::Origin;
use crate::template::{Inputs, spaced_json};
use crate::{ChatEnding, ChatOptions, Message};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::quoted;

/// Marks a text that a user wrote, so that it stays text.
pub type Quote<'a> = &'a dyn Fn(&str, Origin) -> String;

pub struct Adapter<'a> {
    pub syntax: &'a CallSyntax,
    pub abilities: Abilities,
    pub quote: Quote<'a>,
}

/// A message, with the calls that it keeps and the id that the template sees for each, or for its result.
struct Turn<'a> {
    message: &'a Message,
    /// False for the later calls of a message that is split.
    has_text: bool,
    calls: Vec<(&'a ToolCall, String, usize)>,
    result_id: Option<String>,
}

impl<'a> Turn<'a> {
    fn of(message: &'a Message) -> Self {
        Self { message, has_text: true, calls: Vec::new(), result_id: message.tool_call_id.clone() }
    }
}

/// For a conversation without tools.
pub fn plain_inputs(
    messages: &[Message],
    options: ChatOptions<'_>,
    quote: Quote<'_>,
) -> Result<Inputs> {
    let abilities = Abilities { shows_results: true, ..Abilities::default() };
    Adapter { syntax: &CallSyntax::HERMES, abilities, quote }.inputs(messages, options)
}

impl Adapter<'_> {
    pub fn inputs(&self, messages: &[Message], options: ChatOptions<'_>) -> Result<Inputs> {
        let continued = messages.last().filter(|_| options.ending == ChatEnding::Continued);
        let mut inputs = Inputs::default();
        let mut follows_result = false;
        for turn in self.turns(messages) {
            let is_continued = continued.is_some_and(|last| std::ptr::eq(last, turn.message));
            let message = self.message(&turn, is_continued)?;
            let is_wrapped = turn.message.role == "tool" && !self.abilities.shows_results;
            if is_wrapped {
                let content = message["content"].as_str().unwrap_or_default();
                let content = format!("<tool_response>\n{content}\n</tool_response>");
                // Some templates insist that the roles alternate.
                match inputs.messages.last_mut().filter(|_| follows_result) {
                    Some(earlier) => append(earlier, "\n", &content),
                    None => inputs.messages.push(json!({"role": "user", "content": content})),
                }
            } else {
                inputs.messages.push(message.into());
            }
            follows_result = is_wrapped;
        }
        for (name, text) in options.variables.into_iter().flatten() {
            inputs.variables.insert(name.clone(), self.json(text, name)?);
        }
        if !options.tools.is_empty() {
            self.add_tools(options.tools, &mut inputs)?;
        }
        Ok(inputs)
    }

    /// Puts results in the order of their calls, since few templates show ids. Where a turn has only
    /// one call, each call is followed by its own result.
    fn turns<'m>(&self, messages: &'m [Message]) -> Vec<Turn<'m>> {
        let (mut turns, mut count) = (Vec::with_capacity(messages.len()), 0);
        for group in messages.chunk_by(|_, next| next.role == "tool") {
            let message = &group[0];
            let numbered = message.tool_calls.iter().zip(count..);
            let calls = Vec::from_iter(numbered.map(|(it, at)| (it, self.id(it, at), at)));
            count += calls.len();
            // Some clients give all calls one id, so each call takes only the first result that fits.
            let mut results = Vec::from_iter(group[1..].iter().map(Turn::of));
            let mut take_result = |(call, id, _): &(&ToolCall, String, usize)| {
                let at = results.iter().position(|it| it.result_id.as_ref() == Some(&call.id))?;
                Some(Turn { result_id: Some(id.clone()), ..results.remove(at) })
            };
            let most = if self.syntax.separator.is_some() { calls.len().max(1) } else { 1 };
            turns.extend(calls.is_empty().then(|| Turn::of(message)));
            for (index, calls) in calls.chunks(most).enumerate() {
                turns.push(Turn { has_text: index == 0, calls: calls.into(), ..Turn::of(message) });
                turns.extend(calls.iter().filter_map(&mut take_result));
            }
            turns.append(&mut results);
        }
        turns
    }

    fn id(&self, call: &ToolCall, number: usize) -> String {
        let is_short =
            call.id.len() == ID_LENGTH && call.id.bytes().all(|it| it.is_ascii_alphanumeric());
        match self.syntax.ids {
            CallIds::Numbered => format!("functions.{}:{number}", call.name),
            CallIds::Short if !is_short => format!("call{:05}", number % 100_000),
            CallIds::Any | CallIds::Short => call.id.clone(),
        }
    }

    fn message(&self, turn: &Turn<'_>, is_continued: bool) -> Result<Map<String, Value>> {
        let (message, abilities) = (turn.message, self.abilities);
        let origin = if message.role == "assistant" {
            Origin::Reply { is_continued }
        } else {
            Origin::Other
        };
        let own = |text: &str| (self.quote)(text, origin);
        let mut content = if turn.has_text { own(&message.content) } else { String::new() };
        let reasoning = message.reasoning.as_deref().filter(|it| turn.has_text && !it.is_empty());
        let mut reasoning = reasoning.map(|text| self.text(text));
        if let Some(reasoning) = &mut reasoning
            && abilities.wants_one_text
            && !(turn.calls.is_empty() || content.is_empty())
        {
            reasoning.extend(["\n\n", &std::mem::take(&mut content)]);
        }
        let mut calls = None;
        match abilities.calls {
            _ if turn.calls.is_empty() => {}
            Some(form) => calls = Some(self.calls(turn, form)?),
            None => {
                let gap = if content.is_empty() { "" } else { self.syntax.after_text };
                content.extend([gap, &self.written_calls(turn)?]);
            }
        }
        let is_null = calls.is_some() && abilities.calls.is_some_and(|it| it.has_null_content);
        let content = match reasoning.take_if(|_| abilities.wants_blocks && !is_continued) {
            Some(thinking) => json!([
                {"type": "thinking", "thinking": thinking},
                {"type": "text", "text": content},
            ]),
            // Such a template would take any content for a turn without calls.
            None if is_null => Value::Null,
            None => content.into(),
        };
        let mut members = Map::new();
        let mut add = |key: &str, value: Option<Value>| members.extend(Some(key.into()).zip(value));
        add("role", Some(own(&message.role).into()));
        add("content", Some(content));
        add("name", message.name.as_deref().map(|name| own(name).into()));
        for key in ["reasoning_content", "reasoning", "thinking"] {
            add(key, reasoning.clone().map(Value::from));
        }
        add("tool_calls", calls);
        add("tool_call_id", turn.result_id.as_deref().map(|id| self.text(id).into()));
        Ok(members)
    }

    fn calls(&self, turn: &Turn<'_>, form: CallForm) -> Result<Value> {
        let call = |(call, id, _): &(&ToolCall, String, usize)| {
            let arguments = match self.arguments(call)? {
                _ if form.has_text_arguments => self.text(arguments_text(call)).into(),
                object => object,
            };
            let function = json!({"name": self.text(&call.name), "arguments": arguments});
            Ok(json!({"id": self.text(id), "type": "function", "function": function}))
        };
        turn.calls.iter().map(call).collect()
    }

    fn written_calls(&self, turn: &Turn<'_>) -> Result<String> {
        let mut parts = Vec::new();
        for (call, id, index) in &turn.calls {
            parts.push((self.text(id), *index, self.text(&call.name), self.arguments(call)?));
        }
        let calls = parts.iter().map(|(id, index, name, arguments)| Call {
            id,
            index: *index,
            name,
            arguments,
        });
        Ok(self.syntax.write(&Vec::from_iter(calls)))
    }

    fn arguments(&self, call: &ToolCall) -> Result<Value> {
        let name = quoted(&call.name);
        let arguments = self.json(arguments_text(call), &call.name).ok().filter(Value::is_object);
        let arguments = arguments
            .ok_or_else(|| bad_input!("the arguments of a call to {name} are not a JSON object"))?;
        // Quoting cannot keep plain text from ending an argument, and beginning another call.
        if let ArgumentSyntax::Tagged(tagged) = self.syntax.arguments
            && !self.syntax.tokens.iter().any(|token| tagged.after_value.contains(token))
        {
            let end = tagged.after_value;
            let plain: Map<_, _> = serde_json::from_str(arguments_text(call)).unwrap_or_default();
            let has_end = |(key, value): (&String, &Value)| {
                key.contains(tagged.after_key) || value.as_str().is_some_and(|it| it.contains(end))
            };
            if plain.iter().any(has_end) {
                return Err(bad_input!(
                    "an argument of a call to {name} spells the markup that ends it, such as {end:?}"
                ));
            }
        }
        Ok(arguments)
    }

    fn add_tools(&self, tools: &[Tool], inputs: &mut Inputs) -> Result<()> {
        let function = |tool: &Tool| {
            let (name, description) = (self.text(&tool.name), self.text(&tool.description));
            let parameters = self.json(tool.schema(), &tool.name)?;
            Ok(json!({"name": name, "description": description, "parameters": parameters}))
        };
        let functions = tools.iter().map(function).collect::<Result<Vec<_>>>()?;
        if !self.abilities.shows_tools {
            let text = self.instructions(&functions);
            let role = if self.abilities.shows_system { "system" } else { "user" };
            match inputs.messages.first_mut().filter(|first| first["role"] == role) {
                Some(first) => append(first, "\n\n", &text),
                None => inputs.messages.insert(0, json!({"role": role, "content": text})),
            }
        }
        if self.abilities.gets_tools {
            let tool = |function: Value| json!({"type": "function", "function": function});
            inputs.variables.insert("tools".into(), functions.into_iter().map(tool).collect());
        }
        Ok(())
    }

    fn instructions(&self, functions: &[Value]) -> String {
        const OURS: Instructions = Instructions {
            before: "# Tools\n\nYou can call these functions:\n",
            entry: "{json}\n",
            after: "\nTo call one, write its name and its arguments like this:\n",
        };
        let Instructions { before, entry, after } = self.syntax.instructions.unwrap_or(OURS);
        let mut text = before.to_owned();
        for function in functions {
            let member = |key| function[key].as_str().unwrap_or_default();
            let (json, parameters) = (spaced_json(function), spaced_json(&function["parameters"]));
            let values = [
                ("{name}", member("name")),
                ("{description}", member("description")),
                ("{parameters}", &parameters),
                ("{json}", &json),
            ];
            text += &fill(entry, &values);
        }
        text += after;
        if self.syntax.instructions.is_none() {
            let arguments = &json!({"argument_name": "value"});
            let example = Call { id: "call00000", index: 0, name: "function_name", arguments };
            text += &self.syntax.write(&[example]);
        }
        text
    }

    fn text(&self, text: &str) -> String {
        (self.quote)(text, Origin::Other)
    }

    /// Parses first, so that an escape cannot hide a character from quoting.
    fn json(&self, text: &str, owner: &str) -> Result<Value> {
        let parsed = serde_json::from_str(text);
        let broken = |cause| bad_input!("the JSON of {} is not valid: {cause}", quoted(owner));
        parsed.map(|value| self.quoted(value)).map_err(broken)
    }

    fn quoted(&self, value: Value) -> Value {
        let text = |text: String| (self.quote)(&text, Origin::Json);
        match value {
            Value::String(own) => text(own).into(),
            Value::Array(items) => items.into_iter().map(|item| self.quoted(item)).collect(),
            Value::Object(members) => {
                members.into_iter().map(|(key, item)| (text(key), self.quoted(item))).collect()
            }
            scalar => scalar,
        }
    }
}

fn arguments_text(call: &ToolCall) -> &str {
    if call.arguments.trim().is_empty() { "{}" } else { &call.arguments }
}

fn append(message: &mut Value, gap: &str, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([gap, text]);
    }
}
