//! The columns that a table gains, and their cells from a record.

use std::cmp::Reverse;

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use super::{RowOptions, schema};
use crate::batch::scan::ScannedInput;
use crate::table::{Cell, Column, Kind, members, unique_name};

/// What a table shows of a record. Log-probabilities, which can be most of it, are never held.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Record {
    response: Option<Response>,
    error: Option<Error>,
}

#[derive(Deserialize)]
struct Error {
    message: String,
}

#[derive(Deserialize)]
struct Response {
    body: Body,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    choices: Vec<Choice>,
    /// Best first.
    ranking: Vec<Candidate>,
    usage: Option<Usage>,
    /// A body from `/v1/responses` has these in place of `choices`.
    output: Vec<Box<RawValue>>,
    status: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Item {
    #[serde(rename = "type")]
    kind: String,
    content: Vec<ItemPart>,
}

#[derive(Deserialize)]
struct ItemPart {
    text: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    message: Option<Message>,
    text: Option<String>,
    reasoning_content: Option<String>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    content: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Candidate {
    index: usize,
    text: String,
    probability: Box<RawValue>,
}

#[derive(Deserialize)]
struct Usage {
    #[serde(alias = "input_tokens")]
    prompt_tokens: u64,
    #[serde(alias = "output_tokens")]
    completion_tokens: u64,
}

impl Choice {
    fn of_items(items: &[Box<RawValue>], status: &str) -> Self {
        let (mut message, mut calls) = (Message::default(), Vec::new());
        for json in items {
            let Item { kind, content } = serde_json::from_str(json.get()).unwrap_or_default();
            let text = Some(String::from_iter(content.into_iter().map(|part| part.text)));
            match kind.as_str() {
                "message" => message.content = text,
                "reasoning" => message.reasoning_content = text,
                _ => calls.push(json),
            }
        }
        let reason = match status {
            "incomplete" => "length",
            _ if calls.is_empty() => "stop",
            _ => "tool_calls",
        };
        message.tool_calls = to_raw_value(&calls).ok().filter(|_| !calls.is_empty());
        Self { message: Some(message), finish_reason: Some(reason.into()), ..Self::default() }
    }

    fn text(&self) -> &str {
        let content = self.message.as_ref().and_then(|message| message.content.as_deref());
        content.or(self.text.as_deref()).unwrap_or_default()
    }

    fn reasoning(&self) -> Option<&str> {
        let own = self.message.as_ref().and_then(|message| message.reasoning_content.as_deref());
        own.or(self.reasoning_content.as_deref())
    }

    fn is_cut(&self) -> bool {
        self.finish_reason.as_deref() == Some("length")
    }
}

/// What an added column holds.
enum Content {
    Answer,
    Probability(usize),
    Field(String),
    Votes,
    Sample(usize),
    ToolCalls,
    Reasoning,
    FinishReason,
    PromptTokens,
    CompletionTokens,
    Error,
}

pub struct Results {
    pub columns: Vec<Column>,
    contents: Vec<Content>,
}

impl Results {
    pub fn new(scanned: &mut ScannedInput, options: &RowOptions, has_tools: bool) -> Self {
        let mut all = vec![("answer".to_owned(), Kind::Text, Content::Answer)];
        all.extend(options.choices.iter().enumerate().map(|(index, choice)| {
            (format!("probability_{choice}"), Kind::Float, Content::Probability(index))
        }));
        match options.schema.as_deref() {
            // As a tree it could break the budget.
            Some(schema) if schema.len() > scanned.input.line_limit => {
                let note = "the schema is over a 64th of --memory, so its fields get no columns";
                scanned.notes.push(note.into());
            }
            schema => all.extend(
                schema
                    .into_iter()
                    .flat_map(schema::fields)
                    .map(|field| (field.name.clone(), field.kind, Content::Field(field.name))),
            ),
        }
        let samples = scanned.most_choices.max(scanned.defaults.samples.unwrap_or(1));
        if samples > 1 {
            all.push(("votes".into(), Kind::Integer, Content::Votes));
            all.extend(
                (0..samples).map(|n| (format!("sample_{}", n + 1), Kind::Text, Content::Sample(n))),
            );
        }
        all.extend(has_tools.then(|| ("tool_calls".into(), Kind::Text, Content::ToolCalls)));
        all.extend([
            ("reasoning".into(), Kind::Text, Content::Reasoning),
            ("finish_reason".into(), Kind::Text, Content::FinishReason),
            ("prompt_tokens".into(), Kind::Integer, Content::PromptTokens),
            ("completion_tokens".into(), Kind::Integer, Content::CompletionTokens),
            ("error".into(), Kind::Text, Content::Error),
        ]);
        let (columns, contents) =
            all.into_iter().map(|(name, kind, content)| (Column { name, kind }, content)).unzip();
        Self { columns, contents }
    }

    /// The input's columns keep their names, and the usual ones come before a schema's fields.
    /// Returns what was renamed.
    pub fn name_apart(&mut self, input: &[&str]) -> Vec<String> {
        let mut taken = Vec::from_iter(input.iter().map(|name| name.to_lowercase()));
        let mut order = Vec::from_iter(self.columns.iter_mut().zip(&self.contents));
        order.sort_by_key(|(_, content)| matches!(content, Content::Field(_)));
        let mut renamed = Vec::new();
        for (Column { name, .. }, content) in order {
            let is_taken = |name: &str| taken.contains(&name.to_lowercase());
            if is_taken(name) {
                let prefix = if matches!(content, Content::Field(_)) { "answer" } else { "model" };
                let other = unique_name(&format!("{prefix}_{name}"), is_taken);
                renamed.push(format!("the name {name:?} is taken, so the new column is {other:?}"));
                *name = other;
            }
            taken.push(name.to_lowercase());
        }
        renamed
    }

    pub fn cells(&self, record: Record) -> Vec<Cell> {
        let Body { mut choices, ranking, usage, output, status } =
            record.response.map(|response| response.body).unwrap_or_default();
        choices.extend(status.map(|status| Choice::of_items(&output, &status)));
        let (chosen, votes) = majority(&choices).unzip();
        let best = ranking.first().map(|best| best.text.as_str());
        let has_fields = self.contents.iter().any(|it| matches!(it, Content::Field(_)));
        let fields = chosen.filter(|_| has_fields).and_then(|it| members(it.text()).ok());
        let text = |text: Option<&str>| text.map(|text| Cell::Text(text.to_owned()));
        let cell = |content: &Content| match content {
            Content::Answer => text(chosen.map(Choice::text).or(best)),
            Content::Probability(index) => {
                let candidate = ranking.iter().find(|candidate| candidate.index == *index)?;
                Cell::of_json(candidate.probability.get()).ok()
            }
            Content::Field(name) => {
                fields.as_ref()?.iter().find(|(own, _)| own == name).map(|(_, cell)| cell.clone())
            }
            Content::Votes => votes.map(Cell::number),
            Content::Sample(index) => text(choices.get(*index).map(Choice::text)),
            Content::ToolCalls => {
                Cell::of_json(chosen?.message.as_ref()?.tool_calls.as_ref()?.get()).ok()
            }
            Content::Reasoning => text(chosen?.reasoning()),
            Content::FinishReason => {
                text(chosen.and_then(|it| it.finish_reason.as_deref()).or(best.and(Some("stop"))))
            }
            Content::PromptTokens => Some(Cell::number(usage.as_ref()?.prompt_tokens)),
            Content::CompletionTokens => Some(Cell::number(usage.as_ref()?.completion_tokens)),
            Content::Error => text(Some(&record.error.as_ref()?.message)),
        };
        self.contents.iter().map(|content| cell(content).unwrap_or(Cell::Null)).collect()
    }
}

/// The first of the commonest answers, and how many gave it. One that was cut short is no answer,
/// unless all were.
fn majority(choices: &[Choice]) -> Option<(&Choice, usize)> {
    let are_all_cut = choices.iter().all(Choice::is_cut);
    let voters = choices.iter().filter(|choice| are_all_cut || !choice.is_cut());
    let plain = |choice: &Choice| choice.text().trim().trim_end_matches('.').to_lowercase();
    let texts = Vec::from_iter(voters.clone().map(plain));
    let votes = texts.iter().map(|own| texts.iter().filter(|&text| text == own).count());
    voters.zip(votes).min_by_key(|&(_, votes)| Reverse(votes))
}

#[test]
fn the_majority_is_the_first_of_the_commonest_whole_answers() {
    let winner = |texts: &[&str]| {
        let choices = Vec::from_iter(texts.iter().map(|text| Choice {
            text: Some(text.to_string()),
            finish_reason: Some(if text.ends_with('…') { "length" } else { "stop" }.into()),
            ..Choice::default()
        }));
        majority(&choices).map(|(choice, votes)| format!("{} {votes}", choice.text()))
    };
    assert_eq!(winner(&["no", "Yes.", " yes", "no", "yes"]).unwrap(), "Yes. 3");
    assert_eq!(winner(&["b", "a", "a", "b"]).unwrap(), "b 2");
    assert_eq!(winner(&["so…", "so…", "a"]).unwrap(), "a 1");
    assert_eq!(winner(&["a…", "so…", "so…"]).unwrap(), "so… 2");
    assert_eq!(winner(&[]), None);
}
