//! A row as a line in OpenAI's format.

use serde_json::{Map, Value, json};

use super::RowOptions;
use super::template::Template;
use crate::batch::line::{PROBLEM, hash};
use crate::table::Cell;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::{hex, quoted};

/// With no template, a column of one of these names sets that option for its row. With one, a
/// patient's `temperature` is only data.
const NUMERIC_OPTIONS: [&str; 9] = [
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
];
const MOST_NAMES_SHOWN: usize = 40;

pub struct Requests<'a> {
    options: &'a RowOptions,
    /// The columns that make the prompt, with their names: those of the template's parts, or else the
    /// first of `messages` and `prompt` that a row fills.
    sources: Vec<(usize, String)>,
    template: Option<&'a Template>,
    /// The columns that set options, with the options' names.
    settings: Vec<(usize, &'static str)>,
}

impl<'a> Requests<'a> {
    /// `names` are the columns of the table that messages call `file`.
    pub fn new(
        template: Option<&'a Template>,
        options: &'a RowOptions,
        names: &[&str],
        file: &str,
    ) -> Result<Self> {
        let (mut sources, mut settings) = (Vec::new(), Vec::new());
        if let Some(template) = template {
            for (_, name) in &template.parts {
                let place = find(names, name, file)?.ok_or_else(|| {
                    let (hint, all) = (nearest(names, name), list(names));
                    bad_input!("--prompt names {{{name}}}, but {file} has only {all}{hint}")
                })?;
                sources.push((place, name.clone()));
            }
            return Ok(Self { options, sources, template: Some(template), settings });
        }
        for name in ["messages", "prompt"].into_iter().skip(options.raw.into()) {
            sources.extend(find(names, name, file)?.map(|place| (place, name.to_owned())));
        }
        if sources.is_empty() {
            let (all, any) = (list(names), names.last().unwrap_or(&"text"));
            return Err(bad_input!(
                "{file} has no column `prompt` or `messages`, only {all}; give a template, as in \
                 --prompt {}",
                quoted(&format!("Summarise: {{{any}}}"))
            ));
        }
        let numeric = NUMERIC_OPTIONS.into_iter().filter(|_| options.choices.is_empty());
        for name in ["system"].into_iter().filter(|_| !options.raw).chain(numeric) {
            settings.extend(find(names, name, file)?.map(|place| (place, name)));
        }
        Ok(Self { options, sources, template, settings })
    }

    pub fn note(&self) -> Option<String> {
        let names = Vec::from_iter(self.settings.iter().map(|&(_, name)| name)).join(", ");
        (!names.is_empty()).then(|| {
            format!("these columns set options for their rows, unless --prompt is given: {names}")
        })
    }

    /// The row's `custom_id` and its line. `number` counts rows from 1.
    pub fn line(&self, row: &[Cell], number: u64) -> (String, String) {
        let (member, value, id) = match self.body(row) {
            Ok(mut body) => {
                make_canonical(&mut body);
                let mut sorted = body.clone();
                sorted.sort_all_objects();
                ("body", body, hex(&hash(&[sorted.to_string().as_bytes()])))
            }
            Err(problem) => (PROBLEM, problem.into(), format!("row {number}")),
        };
        let line = format!(r#"{{"custom_id":"{id}","{member}":{value}}}"#);
        (id, line)
    }

    fn body(&self, row: &[Cell]) -> Result<Value, String> {
        let mut filled = self.sources.iter().filter(|&&(place, _)| !row[place].is_blank());
        let Some((place, name)) = filled.next() else {
            return Err(format!("{} is empty", quoted(&self.sources[0].1)));
        };
        let mut body = Map::new();
        let mut messages = match (self.template, &row[*place]) {
            (Some(Template { parts, ending }), _) => {
                let cells = parts.iter().zip(&self.sources);
                let texts = cells.flat_map(|((text, _), &(at, _))| [text.as_str(), row[at].text()]);
                self.turn(String::from_iter(texts) + ending, &mut body)
            }
            // Data sets for training often have their messages under `prompt`.
            (None, cell)
                if name == "messages" || matches!(cell, Cell::Json(_)) && !self.options.raw =>
            {
                serde_json::from_str(cell.text()).map_err(|_| {
                    let (example, text) = (r#"[{"role": "user", "content": "Hi"}]"#, cell.text());
                    format!("{name} must be JSON such as {example}, but is {}", quoted(text))
                })?
            }
            (None, cell) => self.turn(cell.text().to_owned(), &mut body),
        };
        for &(place, name) in self.settings.iter().filter(|&&(at, _)| !row[at].is_blank()) {
            let text = row[place].text();
            if name != "system" {
                // The request's own checks explain a cell that is no number.
                body.insert(
                    name.into(),
                    serde_json::from_str(text).unwrap_or_else(|_| text.into()),
                );
            } else if messages.iter().all(|message| message["role"] != "system") {
                messages.insert(0, json!({"role": "system", "content": text}));
            }
        }
        if body.get("prompt").is_none() {
            body.insert("messages".into(), messages.into());
        }
        if !self.options.choices.is_empty() {
            body.insert("candidates".into(), self.options.choices.clone().into());
        }
        Ok(body.into())
    }

    /// The messages that ask `text`. A raw prompt has none, and goes in the body.
    fn turn(&self, text: String, body: &mut Map<String, Value>) -> Vec<Value> {
        if self.options.raw {
            body.insert("prompt".into(), text.into());
            return Vec::new();
        }
        vec![json!({"role": "user", "content": text})]
    }
}

/// The `custom_id` of a line that [`Requests::line`] made, without parsing the rest.
pub fn id_in(line: &[u8]) -> &str {
    let id = line.split(|&byte| byte == b'"').nth(3).unwrap_or_default();
    str::from_utf8(id).unwrap_or_default()
}

/// Removes what differs between formats: Parquet gives every message all members, and a data frame
/// writes 16 as `16.0` where its column has gaps.
fn make_canonical(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(make_canonical);
        }
        Value::Array(entries) => entries.iter_mut().for_each(make_canonical),
        Value::Number(number) => {
            let text = number.to_string();
            if let Some(whole) = text.strip_suffix(".0").and_then(|it| it.parse::<i64>().ok()) {
                *number = whole.into();
            }
        }
        Value::Null | Value::Bool(_) | Value::String(_) => {}
    }
}

/// The column with just this name, or else with it in another case.
fn find(names: &[&str], wanted: &str, file: &str) -> Result<Option<usize>> {
    let loose = |name: &str| name.trim().to_lowercase();
    let places = |fits: &dyn Fn(&str) -> bool| {
        Vec::from_iter((0..names.len()).filter(|&place| fits(names[place])))
    };
    let mut found = places(&|name| name == wanted);
    if found.is_empty() {
        found = places(&|name| loose(name) == loose(wanted));
    }
    match found[..] {
        [_, _, ..] => Err(bad_input!("{file} has {} columns named {wanted:?}", found.len())),
        _ => Ok(found.pop()),
    }
}

fn list(names: &[&str]) -> String {
    let shown = Vec::from_iter(names.iter().take(MOST_NAMES_SHOWN).map(|name| quoted(name)));
    match names.len() {
        0 => "empty rows".into(),
        1 => format!("the column {}", shown[0]),
        2..=MOST_NAMES_SHOWN => format!("the columns {}", shown.join(", ")),
        all => format!("the columns {} and {} more", shown.join(", "), all - shown.len()),
    }
}

fn nearest(names: &[&str], wanted: &str) -> String {
    let short = names.iter().filter(|name| name.len() <= 2 * wanted.len());
    let near = short.map(|name| (strsim::osa_distance(wanted, name), name)).min();
    match near.filter(|&(distance, _)| distance <= wanted.len().div_ceil(3)) {
        Some((_, name)) => format!("; did you mean {{{name}}}?"),
        None => "; double the braces that are only text".into(),
    }
}
