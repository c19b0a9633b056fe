//! The source of a grammar for a reply that may call tools, and its translation.
//!
//! The source is JSON that holds each tool's schema as it was sent. The syntax of calls is not in
//! it: that comes with the model's vocabulary.

use std::fmt::Write as _;
use std::sync::Arc;

use serde_json::json;

use super::json::{self, Json, Kind};
use super::keywords::Id;
use super::meter::{Meter, Result, Stop, refuse};
use super::reader::{self, Root};
use super::{output, spacing};
use crate::fault::{Fault, Warnings};
use crate::gbnf::Translation;
use crate::gbnf::automaton::Automaton;
use crate::{GrammarError, Summary};
use queuellm_base::memory::Ledger;
use queuellm_text::Tool;
use queuellm_text::calls::{Answer, CallFormat, Reply, Start};

/// What a reply is held to.
pub struct CallRules<'a> {
    pub start: Start,
    /// Those that it may call. With none, it may not open a call.
    pub tools: Vec<&'a Tool>,
    pub must_call: bool,
    pub is_parallel: bool,
    /// The schema of an answer that is given in place of calls. Unset, that is free text.
    pub schema: Option<&'a str>,
}

impl CallRules<'_> {
    /// The source for [`crate::Format::Tools`]. Each schema must be one JSON value.
    pub fn source(&self) -> String {
        let (start, Self { must_call, is_parallel, .. }) = (json!(self.start), self);
        let mut text = format!(
            r#"{{"start":{start},"must_call":{must_call},"parallel":{is_parallel},"tools":["#
        );
        for (index, tool) in self.tools.iter().enumerate() {
            let (name, strict, schema) = (json!(tool.name), tool.strict, tool.schema());
            let comma = if index == 0 { "" } else { "," };
            let _ = write!(text, r#"{comma}{{"name":{name},"strict":{strict},"schema":{schema}}}"#);
        }
        text.push(']');
        if let Some(schema) = self.schema.filter(|_| !must_call) {
            text.extend([r#","answer":"#, schema.trim_start_matches('\u{feff}')]);
        }
        text + "}"
    }
}

/// The tools of a source, as the writer of the automaton needs them.
pub struct Callable<'a> {
    pub name: &'a str,
    pub schema: Id,
}

pub fn translate(
    source: &str,
    format: &Arc<CallFormat>,
    ledger: &Arc<Ledger>,
) -> std::result::Result<Translation, GrammarError> {
    let meter = Meter::new(ledger.empty());
    let explain = |stop, root: Option<&Json>| match stop {
        Stop::Fault(at, cause) => locate(source, root, at, cause),
        Stop::Memory(shortfall) => GrammarError::Memory(shortfall),
    };
    let root = json::parse(source, &meter).map_err(|stop| explain(stop, None))?;
    let automaton = build(&root, format, &meter).map_err(|stop| explain(stop, Some(&root)))?;
    let summary = Summary { rules: tools(&root).len(), warnings: Vec::new() };
    let mut reservation = ledger.empty();
    meter.hand_over(&mut reservation);
    Ok(Translation { automaton, literals: Default::default(), summary, reservation })
}

fn tools(root: &Json) -> &[Json] {
    root.get("tools").map_or(&[], Json::items)
}

fn name(tool: &Json) -> &str {
    tool.get("name").and_then(Json::as_str).unwrap_or_default()
}

fn is_true(json: &Json, key: &str) -> bool {
    json.get(key).is_some_and(|value| matches!(value.kind, Kind::Bool(true)))
}

fn build(root: &Json, format: &Arc<CallFormat>, meter: &Meter) -> Result<Automaton> {
    let start = root.get("start").and_then(Json::as_str);
    let Ok(start) = serde_json::from_value(json!(start)) else {
        return refuse(root.at, "this is not a grammar of tool calls");
    };
    let (mut roots, mut callable) = (meter.list(), meter.list());
    for tool in tools(root) {
        let Some(json) = tool.get("schema") else { return refuse(tool.at, "it has no schema") };
        let schema = roots.push(Root { json, is_lenient: !is_true(tool, "strict") })?;
        callable.push(Callable { name: name(tool), schema })?;
    }
    let mut answer_schema = None;
    if let Some(json) = root.get("answer") {
        answer_schema = Some((roots.push(Root { json, is_lenient: false })?, spacing(json)?));
    }
    let answer = match answer_schema {
        _ if is_true(root, "must_call") => Answer::Nothing,
        Some(_) => Answer::Json,
        None => Answer::Text,
    };
    let schemas = reader::read(&roots, meter, &mut Warnings::default())?;
    let reply = Reply { format: Arc::clone(format), start, answer, arguments: Vec::new() };
    output::write_reply(&schemas, reply, (&callable, is_true(root, "parallel")), answer_schema)
}

/// Gives the place in the schema that the caller sent, since the source is ours.
fn locate(source: &str, root: Option<&Json>, at: u32, cause: String) -> GrammarError {
    let of_tools = root.into_iter().flat_map(tools).filter_map(|tool| {
        Some((tool.get("schema")?.at, format!("the schema of {:?}", name(tool))))
    });
    let answer = root.and_then(|root| root.get("answer"));
    let answer = answer.map(|json| (json.at, "the answer's schema".to_owned()));
    match of_tools.chain(answer).take_while(|&(start, _)| start <= at).last() {
        Some((start, owner)) => {
            let fault =
                Fault::new((at - start) as usize, cause).into_error(&source[start as usize..]);
            GrammarError::Invalid(format!("{owner}: {fault}"))
        }
        None => GrammarError::Invalid(cause),
    }
}
