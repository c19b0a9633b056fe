//! A batch on a table: each row becomes a line in OpenAI's format, and its record becomes more cells.
//!
//! A row's `custom_id` is a hash of its request. So its seed and its answer do not depend on where it
//! stands, a rerun finds its record after any edit to other rows, and rows that repeat are answered once.

mod output;
mod requests;
mod results;
mod schema;
mod template;

use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use self::output::{TableOutput, TableTarget};
use self::requests::Requests;
pub(super) use self::requests::id_in;
use self::results::Results;
use self::template::Template;
use super::index::Key;
use super::line::ParsedLine;
use super::scan::{GOOD_LINE, ScannedInput};
use super::source::{Options, Source};
use super::spool::Spool;
use super::storage::scratch_file;
use crate::table::{Cell, Format, Origin, Table};
use queuellm_base::disk::text::Encoding;
use queuellm_base::error::{Result, bad_input, failed};

const GOOD_ROW: &str = r#"{"prompt": "Why is the sky blue?"}"#;

/// How rows become requests, and what their answers are to be.
#[derive(Default)]
pub struct RowOptions {
    /// Unset, a row has its own `prompt` or `messages`.
    pub template: Option<String>,
    /// With no chat template.
    pub raw: bool,
    /// These are ranked, in place of generating an answer.
    pub choices: Vec<String>,
    pub encoding: Option<Encoding>,
    /// The JSON Schema of every answer.
    pub schema: Option<Arc<str>>,
}

impl RowOptions {
    /// The first that is set of those that only a table can take.
    pub(super) fn first_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--prompt", self.template.is_some()),
            ("--raw", self.raw),
            ("--choices", !self.choices.is_empty()),
        ];
        flags.into_iter().find_map(|(flag, is_set)| is_set.then_some(flag))
    }
}

/// The input's part of a table that is to be written.
pub struct Rows {
    table: Table,
    /// The rows that are this run's, and the key of each one's line.
    range: Range<u64>,
    keys: Spool,
    results: Results,
}

impl Rows {
    pub(super) fn of_table(source: Source<'_>, format: Format) -> Result<(ScannedInput, Self)> {
        let Source {
            input, options: Options { mut defaults, scope, rows }, budget, folder, ..
        } = source;
        let (template, name) =
            (rows.template.as_deref().map(Template::parse).transpose()?, &input.name);
        let mut table = Table::read(&Origin {
            name,
            format,
            file: input.file(),
            text: &|| input.text(),
            check_names: &|names| match Requests::new(template.as_ref(), &rows, names, name) {
                Err(error) if format.is_json() && template.is_none() => {
                    Err(bad_input!("{error}{}", good_example(format, None)))
                }
                outcome => outcome.map(drop),
            },
            most_rows: scope.most_lines(),
            row_limit: input.line_limit,
            budget,
            folder,
        })?;
        if table.rows == 0 {
            let unit = if format == Format::JsonLines { "line" } else { "row" };
            let example = good_example(format, template.as_ref());
            return Err(bad_input!(
                "{name} has no {unit} that could be answered (it is empty){example}"
            ));
        }
        table.wants_mark |= !input.encoding().is_utf8();
        let requests = Requests::new(template.as_ref(), &rows, &table.names(), name)?;
        let range = scope.range(table.rows);
        let (file, mut keys) = (scratch_file(folder)?, Spool::new(folder));
        let unwritable = |error| failed!("cannot copy the input to {folder:?}: {error}");
        let (mut lines, mut length) = (BufWriter::new(&file), 0);
        for (place, row) in (0..range.end).zip(table.rows()) {
            // Another shard's row is a blank line, so that a line's number is its row's.
            let mut line = String::new();
            if range.contains(&place) {
                let id;
                (id, line) = requests.line(&row?, place + 1);
                keys.append(&Key::of_id(&id).0)?;
            }
            writeln!(lines, "{line}").map_err(unwritable)?;
            length += line.len() as u64 + 1;
        }
        lines.flush().map_err(unwritable)?;
        drop(lines);

        defaults.are_rows = true;
        let (input, own) = (input.with_lines(file, length), 0..range.end - range.start);
        let mut scanned = ScannedInput::scan(input, defaults, (scope, own), folder)?;
        scanned.check_usable(table.rows, &good_example(format, template.as_ref()))?;
        scanned.notes.extend(std::mem::take(&mut table.notes).into_iter().chain(requests.note()));
        if let repeats @ 1.. = scanned.repeats {
            scanned.notes.push(format!(
                "{repeats} of the rows make the same request as an earlier one, and get its answer; \
                 --samples gives different ones"
            ));
        }
        let results = Results::new(&mut scanned, &rows, false);
        Ok((scanned, Self { table, range, keys, results }))
    }

    /// Lines in OpenAI's format have the columns `custom_id` and their extra members.
    pub(super) fn of_lines(
        scanned: &mut ScannedInput,
        options: &RowOptions,
        folder: &Path,
    ) -> Result<Self> {
        let (mut table, mut keys) = (Table::new(folder), Spool::new(folder));
        let mut has_tools = false;
        for entry in scanned.in_order() {
            let ParsedLine { line_id, completion } = entry?;
            has_tools |= completion.is_ok_and(|it| !it.request.params.chat.tools.is_empty());
            keys.append(&scanned.index.key_of(line_id.line, line_id.custom_id.as_deref())?.0)?;
            let id = if line_id.has_numeric_id { Cell::Number } else { Cell::Text };
            let mut cells =
                vec![("custom_id".to_owned(), line_id.custom_id.map_or(Cell::Null, id))];
            cells.extend(line_id.extras.into_iter().map(|(name, value)| {
                (
                    name,
                    Cell::of_json(value.get()).unwrap_or_else(|_| Cell::Json(value.get().into())),
                )
            }));
            table.push_named(cells)?;
        }
        let (range, results) = (0..table.rows, Results::new(scanned, options, has_tools));
        Ok(Self { table, range, keys, results })
    }

    /// About the size of the input's part.
    pub(super) fn bytes(&self) -> u64 {
        self.table.bytes()
    }
}

/// The end of a message that refuses a file.
fn good_example(format: Format, template: Option<&Template>) -> String {
    let names = template.map(|template| Vec::from_iter(template.names()));
    let object = |names: &[&str]| {
        serde_json::Value::from_iter(names.iter().map(|&name| (name, "some text"))).to_string()
    };
    match (format, names) {
        (Format::JsonLines, None) => format!("; a good line is\n{GOOD_ROW}\nor\n{GOOD_LINE}"),
        (Format::JsonLines, Some(names)) => format!("; a good line is\n{}", object(&names)),
        (Format::Json, None) => format!("; a good file is\n[{GOOD_ROW}]"),
        (Format::Json, Some(names)) => format!("; a good file is\n[{}]", object(&names)),
        (_, None) => "; a good table is\nprompt\nWhy is the sky blue?".into(),
        (_, Some(names)) => {
            let row = vec!["some text"; names.len()].join(",");
            format!("; a good table is\n{}\n{row}", names.join(","))
        }
    }
}
