//! Finds out what a template does with tools, by rendering small conversations.
//!
//! A template's source says little: some assemble their markup from pieces, some show tools but not
//! calls, and some want arguments as an object and others as text.

use serde_json::json;

use super::history::Adapter;
use super::syntax::Call;
use super::{ArgumentSyntax, CallIds, CallSyntax, Tool, ToolCall};
use crate::template::Template;
use crate::{ChatOptions, Message};

const NAME: &str = "probe_function";
const ID: &str = "probe0000";
/// Each is looked for in what the template renders.
const DESCRIPTION: &str = "probe description";
const SYSTEM: &str = "probe system";
const VALUE: &str = "probe value";
const RESULT: &str = "probe result";
const REASONING: &str = "probe reasoning";

/// What a template's source says about the syntax of its calls.
#[derive(Default)]
pub struct Candidates {
    /// Those that the vocabulary allows.
    pub all: Vec<&'static CallSyntax>,
    /// The one whose signature the template has, or that goes with a built-in template.
    pub presumed: Option<&'static CallSyntax>,
    pub names_calls: bool,
    pub names_tool_role: bool,
}

/// What a template does by itself. The rest is written into the messages for it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Abilities {
    /// It may see the tools, because it asks for calls in the syntax that is enforced.
    pub gets_tools: bool,
    pub shows_tools: bool,
    pub shows_system: bool,
    pub shows_results: bool,
    /// Unset if it does not write calls.
    pub calls: Option<CallForm>,
    /// It takes reasoning as a block of the content, as Mistral's do.
    pub wants_blocks: bool,
    /// It refuses calls with both reasoning and text, as gpt-oss's does.
    pub wants_one_text: bool,
}

/// How a template wants a message that has calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CallForm {
    pub has_text_arguments: bool,
    pub has_null_content: bool,
}

pub fn identify(template: &Template, candidates: &Candidates) -> (&'static CallSyntax, Abilities) {
    let probe = Probe(template);
    let native = Abilities {
        gets_tools: true,
        shows_tools: true,
        shows_system: true,
        shows_results: true,
        ..Abilities::default()
    };
    let (known, calls) = match candidates.names_calls {
        true => probe.syntax(candidates, native),
        false => (candidates.presumed, None),
    };
    let syntax = known.unwrap_or(&CallSyntax::HERMES);
    let native = Abilities { calls, gets_tools: known.is_some(), ..native };
    let question = [Message::new("user", "Q")];
    let shows = |messages: &[Message], abilities, text| {
        probe.render(messages, syntax, abilities).contains(text)
    };
    let shows_tools = known.is_some() && shows(&question, native, DESCRIPTION);
    let knows_results = known.is_some() && (shows_tools || candidates.names_tool_role);
    let blocks = Abilities { wants_blocks: true, ..native };
    let abilities = Abilities {
        shows_tools,
        shows_system: shows(&[Message::new("system", SYSTEM), question[0].clone()], native, SYSTEM),
        shows_results: knows_results && shows(&turns("", None), native, RESULT),
        wants_blocks: calls.is_some()
            && !shows(&turns("", Some(REASONING)), native, REASONING)
            && probe.shows_as_reasoning(syntax, blocks),
        wants_one_text: calls.is_some() && !shows(&turns("A", Some(REASONING)), native, RESULT),
        ..native
    };
    (syntax, abilities)
}

/// A question, a call and its result.
fn turns(text: &str, reasoning: Option<&str>) -> [Message; 3] {
    let arguments = json!({"key": VALUE}).to_string();
    let call = Message {
        tool_calls: vec![ToolCall { id: ID.into(), name: NAME.into(), arguments }],
        reasoning: reasoning.map(str::to_owned),
        ..Message::new("assistant", text)
    };
    let result = Message { tool_call_id: Some(ID.into()), ..Message::new("tool", RESULT) };
    [Message::new("user", "Q"), call, result]
}

struct Probe<'a>(&'a Template);

impl Probe<'_> {
    /// Empty if the template refuses.
    fn render(&self, messages: &[Message], syntax: &CallSyntax, abilities: Abilities) -> String {
        let parameters = r#"{"type":"object","properties":{"key":{"type":"string"}}}"#.into();
        let (name, description) = (NAME.into(), DESCRIPTION.into());
        let tools = [Tool { name, description, parameters, strict: false }];
        let options = ChatOptions { thinking: Some(true), tools: &tools, ..ChatOptions::default() };
        let adapter = Adapter { syntax, abilities, quote: &|text, _| text.to_owned() };
        let inputs = adapter.inputs(messages, options);
        inputs.and_then(|inputs| self.0.render_inputs(inputs, options)).unwrap_or_default()
    }

    /// A template that knows no blocks may print the list, names and all.
    fn shows_as_reasoning(&self, syntax: &CallSyntax, blocks: Abilities) -> bool {
        let text = self.render(&turns("", Some(REASONING)), syntax, blocks);
        text.contains(REASONING) && !text.contains("'thinking'")
    }

    /// The syntax in which the template writes a call, and the form in which it takes one.
    fn syntax(
        &self,
        candidates: &Candidates,
        native: Abilities,
    ) -> (Option<&'static CallSyntax>, Option<CallForm>) {
        let arguments = json!({"key": VALUE});
        let forms = [(false, false), (false, true), (true, false), (true, true)]
            .map(|(text, null)| CallForm { has_text_arguments: text, has_null_content: null });
        let render = |ids, form| {
            let abilities = Abilities { calls: Some(form), ..native };
            let syntax = CallSyntax { ids, ..CallSyntax::HERMES };
            (form, self.render(&turns("", None), &syntax, abilities))
        };
        // The probe's id is a short one already.
        let rendered = [CallIds::Any, CallIds::Numbered].map(|ids| forms.map(|it| render(ids, it)));
        let renderings = |syntax: &CallSyntax| {
            let mut own = Vec::from_iter(&rendered[usize::from(syntax.ids == CallIds::Numbered)]);
            // Where the model chooses the white space, only its own text gives its tokens again.
            let prefers_text = matches!(syntax.arguments, ArgumentSyntax::FlexibleJson);
            own.sort_by_key(|(form, _)| form.has_text_arguments != prefers_text);
            own
        };
        let (compact, spaced) = (arguments.to_string(), crate::template::spaced_json(&arguments));
        for &syntax in &candidates.all {
            let call = |index| Call { id: ID, index, name: NAME, arguments: &arguments };
            let spellings = [0, 1].map(|index| syntax.spellings(&call(index))).concat();
            let is_written = |text: &str| {
                let text = text.replace(&compact, &spaced);
                spellings.iter().any(|spelling| text.contains(spelling))
            };
            if let Some((form, _)) = renderings(syntax).into_iter().find(|it| is_written(&it.1)) {
                return (Some(syntax), Some(*form));
            }
        }
        let near = candidates.presumed.and_then(|syntax| {
            let mut shown = renderings(syntax).into_iter().filter(|it| it.1.contains(VALUE));
            // Text that `tojson` has quoted again is no call.
            shown.find(|it| !it.1.contains("\\\"key")).map(|it| it.0)
        });
        (candidates.presumed, near)
    }
}
