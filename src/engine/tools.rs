//! What a request says about tools, effort and template variables: its checks, and the grammar that
//! holds its calls.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{ChatRequest, Constraint, Prompt, Refusal, Request};
use queuellm_base::show::quoted;
use queuellm_grammar::{CallRules, Format};
use queuellm_text::calls::{CallPosition, Start, is_name_byte};
use queuellm_text::{EFFORTS, Message, Tokenizer};

pub const MAX_TOOLS: usize = 512;
/// Of one message.
pub const MAX_CALLS: usize = 512;
pub const MAX_VARIABLES: usize = 64;
const MAX_NAME_BYTES: usize = 128;
/// The thinking budget of a request that asks for an effort and has a grammar.
pub const UNLIMITED_THINKING: u32 = u32::MAX;
/// The template gets these from other fields, or from the model.
const OWN_VARIABLES: [&str; 9] = [
    "add_generation_prompt",
    "bos_token",
    "enable_thinking",
    "eos_token",
    "messages",
    "raise_exception",
    "strftime_now",
    "thinking",
    "tools",
];

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    /// The model may call tools, or answer.
    #[default]
    Auto,
    /// It sees the tools, and must answer.
    None,
    /// It must call at least one.
    Required,
    /// It must call this one, once.
    Named(String),
}

fn refuse<T>(field: &'static str, problem: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Invalid { field, problem: problem.into() })
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<&RawValue>(text).is_ok()
}

impl ChatRequest {
    /// The checks that need no model.
    pub(crate) fn check_tools(&self) -> Result<(), Refusal> {
        if self.tools.len() > MAX_TOOLS {
            let count = self.tools.len();
            return refuse(
                "tools",
                format!("must have at most {MAX_TOOLS} entries, but has {count}"),
            );
        }
        let mut names = BTreeSet::new();
        for tool in &self.tools {
            let (name, schema) = (quoted(&tool.name), tool.schema());
            if !(1..=MAX_NAME_BYTES).contains(&tool.name.len())
                || !tool.name.bytes().all(is_name_byte)
            {
                let rule = format!("1 to {MAX_NAME_BYTES} ASCII letters, digits, _, - or .");
                return refuse("tools", format!("must have names of {rule}, but has {name}"));
            }
            if !names.insert(&tool.name) {
                return refuse("tools", format!("has two that are named {name}"));
            }
            if !is_json(schema) || !schema.trim_start().starts_with('{') {
                return refuse("tools", format!("has {name}, whose schema is not a JSON object"));
            }
        }
        match &self.tool_choice {
            ToolChoice::Required if names.is_empty() => {
                return refuse("tool_choice", "requires a call, but there are no tools");
            }
            ToolChoice::Named(name) if !names.contains(name) => {
                return refuse(
                    "tool_choice",
                    format!("names {}, which is not in tools", quoted(name)),
                );
            }
            _ => {}
        }
        match self.reasoning_effort.as_deref() {
            Some("none") if self.thinking == Some(true) => {
                return refuse("reasoning_effort", "is none, but thinking is switched on");
            }
            Some(effort) if effort != "none" && !EFFORTS.contains(&effort) => {
                let (known, given) = (EFFORTS.join(", "), quoted(effort));
                return refuse(
                    "reasoning_effort",
                    format!("must be one of none, {known}, but is {given}"),
                );
            }
            _ => {}
        }
        for (name, value) in &self.template_variables {
            if OWN_VARIABLES.contains(&name.as_str()) {
                let problem = format!("cannot set {name}, which other fields or the model give");
                return refuse("chat_template_kwargs", problem);
            }
            if !is_json(value) {
                return refuse("chat_template_kwargs", format!("has no JSON for {}", quoted(name)));
            }
        }
        Ok(())
    }

    /// The texts that its tools and variables add to a conversation.
    pub fn texts(&self) -> impl Iterator<Item = &String> {
        let variables = self.template_variables.iter().flat_map(<[_; 2]>::from);
        self.tools.iter().flat_map(|tool| tool.texts()).chain(variables)
    }

    /// Whether a reply may open a call.
    pub fn may_call(&self) -> bool {
        !self.tools.is_empty() && self.tool_choice != ToolChoice::None
    }

    fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// Whether the reply is held to a grammar of calls. Where none is allowed, a grammar of the
    /// request's own already sees to that.
    pub(crate) fn has_call_grammar(&self, constraint: Option<&Constraint>) -> bool {
        self.may_call() || !self.tools.is_empty() && constraint.is_none()
    }

    /// The source of that grammar. It takes the place of the request's own, and includes it.
    pub(crate) fn call_grammar(&self, start: Start, constraint: Option<&Constraint>) -> String {
        let tools = self.tools.iter().filter(|tool| match &self.tool_choice {
            ToolChoice::Named(name) => tool.name == *name,
            choice => *choice != ToolChoice::None,
        });
        let is_single = matches!(self.tool_choice, ToolChoice::Named(_));
        let rules = CallRules {
            start,
            tools: tools.collect(),
            must_call: self.must_call(),
            is_parallel: !is_single && self.parallel_tool_calls != Some(false),
            schema: constraint.map(|constraint| constraint.grammar.text()),
        };
        rules.source()
    }
}

impl Request {
    /// Turns an effort into what it means for the thinking switch and for a grammar's budget.
    pub(crate) fn resolve_effort(&mut self, tokenizer: &Tokenizer) {
        let chat = &mut self.params.chat;
        if chat.reasoning_effort.take_if(|effort| effort == "none").is_some() {
            chat.thinking = Some(false);
        }
        if let Some(constraint) = self.constraint.as_mut().filter(|it| it.thinking_budget == 0)
            && chat.asks_for_effort()
            && tokenizer.reasoning_format().is_some()
        {
            constraint.thinking_budget = UNLIMITED_THINKING;
        }
    }

    /// Checks its tools against its messages, its grammar and the model.
    pub(crate) fn check_calls(&self, tokenizer: &Tokenizer) -> Result<(), Refusal> {
        let chat = &self.params.chat;
        let messages = if let Prompt::Chat(messages) = &self.prompt { &messages[..] } else { &[] };
        for (index, Message { role, tool_calls, .. }) in messages.iter().enumerate() {
            if tool_calls.len() > if role == "assistant" { MAX_CALLS } else { 0 } {
                let rule =
                    format!("only in the assistant's turns, and at most {MAX_CALLS} in each");
                return refuse(
                    "messages",
                    format!("can have calls {rule}, unlike that at index {index}"),
                );
            }
        }
        if chat.continue_final_message == Some(true)
            && messages.last().is_some_and(|last| !last.tool_calls.is_empty())
        {
            return refuse("continue_final_message", "cannot go on with a message that has calls");
        }
        let Some(grammar) = self.constraint.as_ref().map(|it| &it.grammar) else { return Ok(()) };
        if !chat.may_call() {
            return Ok(());
        }
        if grammar.format() != Format::JsonSchema {
            return refuse("tools", "can be called beside a JSON Schema, but no other grammar");
        }
        if !is_json(grammar.text().trim_start_matches('\u{feff}')) {
            return Err(Refusal::Grammar(
                Format::JsonSchema,
                "the schema is not valid JSON".into(),
            ));
        }
        let position = tokenizer.call_format().map(|format| format.syntax.position);
        if position == Ok(CallPosition::WholeAnswer) && !chat.must_call() {
            let cause = "this model's calls are JSON too, so the two could not be told apart";
            return refuse("tools", format!("cannot be called beside a JSON Schema: {cause}"));
        }
        Ok(())
    }

    /// At least the values in the JSON that its template is given, each of which takes memory.
    pub(crate) fn json_values(&self) -> usize {
        /// The objects and members around a tool's schema or a call's arguments.
        const AROUND: usize = 8;
        let messages = if let Prompt::Chat(messages) = &self.prompt { &messages[..] } else { &[] };
        let chat = &self.params.chat;
        let arguments = messages.iter().flat_map(|it| &it.tool_calls).map(|call| &call.arguments);
        let schemas = chat.tools.iter().map(|tool| &tool.parameters);
        let texts = arguments.chain(schemas).chain(chat.template_variables.values());
        texts.map(|text| AROUND + text.bytes().filter(|byte| b"[{,".contains(byte)).count()).sum()
    }
}
