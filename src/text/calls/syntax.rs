//! A family's syntax for tool calls, as data, and how calls are written in it.

use serde_json::Value;

use crate::template::spaced_json;

/// A turn's calls are `open call (separator call)* close`, and a call is
/// `before_name NAME after_name ARGUMENTS after_arguments`. Where a part has several spellings the
/// model may use any, and the first is the one that is written.
#[derive(Debug)]
pub struct CallSyntax {
    /// Tells the syntax where a template asks for it, and does not write calls just as it does.
    pub signature: &'static [&'static str],
    /// The markup of calls that is one token, in a vocabulary that has it.
    pub tokens: &'static [&'static str],
    /// The same for results and declarations. Users' text cannot spell either kind.
    pub other_tokens: &'static [&'static str],
    pub position: CallPosition,
    /// Written between the assistant's text and its calls.
    pub after_text: &'static str,
    /// Where the markup is plain text, the grammar takes over once one of these is complete.
    pub open: &'static [&'static str],
    pub before_name: &'static str,
    /// In this and the next, `{index}` is the call's number and `{id}` nine letters or digits.
    pub after_name: &'static [&'static str],
    pub after_arguments: &'static [&'static str],
    pub arguments: ArgumentSyntax,
    /// Unset if a turn has only one call.
    pub separator: Option<&'static str>,
    pub close: &'static str,
    pub ids: CallIds,
    /// For a template that does not show tools. Unset, ours are used, with an example of a call.
    pub instructions: Option<Instructions>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallPosition {
    /// After any text of the answer.
    AfterText,
    /// In place of the answer's text.
    WholeAnswer,
    /// In the markup between channels or elements.
    InMarkup,
}

#[derive(Debug, Clone, Copy)]
pub enum ArgumentSyntax {
    /// One object, with a space after each colon and comma.
    Json,
    /// The same, for models whose white space is not known or varies.
    FlexibleJson,
    /// As compact JSON, but keys are sorted and bare, and strings lie unescaped between two of this token.
    Bare(&'static str),
    Tagged(TaggedArguments),
}

/// Each argument is `before_key KEY after_key VALUE after_value gap`. A string is written as it is,
/// and any other value as JSON.
#[derive(Debug, Clone, Copy)]
pub struct TaggedArguments {
    pub before_key: &'static str,
    pub after_key: &'static str,
    /// Comes between `after_key` and the value. Without it, the schema tells a string from JSON.
    pub types: Option<TypeNames>,
    pub after_value: &'static str,
    pub gap: &'static str,
    /// `True`, `False` and `None` may stand for JSON's words, as the template writes them.
    pub has_python_words: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct TypeNames {
    pub string: &'static str,
    /// For null, booleans, numbers, arrays and objects.
    pub others: [&'static str; 5],
    pub end: &'static str,
}

/// The ids that a template wants for earlier calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallIds {
    Any,
    /// `functions.NAME:N`, where N counts the conversation's calls.
    Numbered,
    /// Nine letters or digits.
    Short,
}

/// Text for the system message.
#[derive(Debug, Clone, Copy)]
pub struct Instructions {
    pub before: &'static str,
    /// For each tool, with `{name}`, `{description}` and `{parameters}`, or `{json}` for all three.
    pub entry: &'static str,
    pub after: &'static str,
}

/// A call as it is written.
pub(super) struct Call<'a> {
    pub id: &'a str,
    pub index: usize,
    pub name: &'a str,
    pub arguments: &'a Value,
}

impl CallSyntax {
    /// Hermes', which Qwen, SmolLM3 and Granite 4 use. A model with no syntax of its own gets it too.
    pub const HERMES: Self = Self {
        signature: &["<tool_call>"],
        tokens: &["<tool_call>", "</tool_call>"],
        other_tokens: &["<tool_response>", "</tool_response>"],
        after_text: "\n",
        open: &["<tool_call>"],
        before_name: "\n{\"name\": \"",
        after_name: &["\", \"arguments\": "],
        after_arguments: &["}\n</tool_call>"],
        separator: Some("\n<tool_call>"),
        ..Self::EMPTY
    };

    pub const EMPTY: Self = Self {
        signature: &[],
        tokens: &[],
        other_tokens: &[],
        position: CallPosition::AfterText,
        after_text: "",
        open: &[],
        before_name: "",
        after_name: &[""],
        after_arguments: &[""],
        arguments: ArgumentSyntax::Json,
        separator: Some(""),
        close: "",
        ids: CallIds::Any,
        instructions: None,
    };

    pub(super) fn write(&self, calls: &[Call<'_>]) -> String {
        let write = |call| self.write_call(call, self.after_name[0], self.after_arguments[0]);
        let calls = Vec::from_iter(calls.iter().map(write)).join(self.separator.unwrap_or("\n"));
        [self.open[0], &calls, self.close].concat()
    }

    /// Every way to write a turn of one call, but for its `close`.
    pub(super) fn spellings(&self, call: &Call<'_>) -> Vec<String> {
        let mut spellings = Vec::new();
        for after_name in self.after_name {
            for after_arguments in self.after_arguments {
                let rest = self.write_call(call, after_name, after_arguments);
                spellings.extend(self.open.iter().map(|open| format!("{open}{rest}")));
            }
        }
        spellings
    }

    fn write_call(&self, call: &Call<'_>, after_name: &str, after_arguments: &str) -> String {
        let index = call.index.to_string();
        let fill = |text| fill(text, &[("{index}", &index), ("{id}", call.id)]);
        let arguments = match self.arguments {
            ArgumentSyntax::Json | ArgumentSyntax::FlexibleJson => spaced_json(call.arguments),
            ArgumentSyntax::Bare(quote) => bare(call.arguments, quote),
            ArgumentSyntax::Tagged(tagged) => tagged.write(call.arguments),
        };
        [self.before_name, call.name, &fill(after_name), &arguments, &fill(after_arguments)]
            .concat()
    }
}

impl TaggedArguments {
    fn write(&self, arguments: &Value) -> String {
        let mut text = String::new();
        for (key, value) in arguments.as_object().into_iter().flatten() {
            text.extend([self.before_key, key, self.after_key]);
            if let Some(TypeNames { string, others, end }) = self.types {
                let name = match value {
                    Value::String(_) => string,
                    Value::Null => others[0],
                    Value::Bool(_) => others[1],
                    Value::Number(_) => others[2],
                    Value::Array(_) => others[3],
                    Value::Object(_) => others[4],
                };
                text.extend([name, end]);
            }
            text += &value.as_str().map_or_else(|| spaced_json(value), str::to_owned);
            text.extend([self.after_value, self.gap]);
        }
        text
    }
}

fn bare(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => [quote, text, quote].concat(),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|it| bare(it, quote))).join(","))
        }
        Value::Object(members) => {
            let mut members = Vec::from_iter(members);
            members.sort_by_key(|(key, _)| key.to_lowercase());
            let members = members.iter().map(|(key, it)| format!("{key}:{}", bare(it, quote)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        scalar => scalar.to_string(),
    }
}

/// Replaces placeholders in one pass, so that a value which spells one stays as it is.
pub(super) fn fill(mut text: &str, values: &[(&str, &str)]) -> String {
    let mut filled = String::new();
    let first = |text: &str| values.iter().filter_map(|it| Some((text.find(it.0)?, it))).min();
    while let Some((at, &(placeholder, value))) = first(text) {
        filled.extend([&text[..at], value]);
        text = &text[at + placeholder.len()..];
    }
    filled + text
}
