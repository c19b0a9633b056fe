//! Tells a table from lines in OpenAI's format, and scans either.

use std::io::Read;
use std::path::Path;

use super::input::Input;
use super::line::Defaults;
use super::output::is_stdout;
use super::rows::{RowOptions, Rows};
use super::scan::{ScannedInput, line_limit};
use super::scope::Scope;
use crate::table::Format;
use queuellm_base::error::{Result, bad_input};
use queuellm_openai::Object;

/// A file is OpenAI's if one of so many first lines is.
const SAMPLED_LINES: usize = 1000;

/// What the command line says of a batch.
#[derive(Default)]
pub struct Options {
    pub defaults: Defaults,
    pub scope: Scope,
    pub rows: RowOptions,
}

pub struct Source<'a> {
    pub input: Input,
    pub options: Options,
    pub budget: u64,
    /// For scratch files.
    pub folder: &'a Path,
    /// Unset for OpenAI's format.
    format: Option<Format>,
}

impl<'a> Source<'a> {
    pub fn open(
        path: Option<&Path>,
        options: Options,
        budget: u64,
        folder: &'a Path,
    ) -> Result<Self> {
        let mut input = Input::open(path, line_limit(budget), folder)?;
        if let Some(encoding) = options.rows.encoding {
            input.assume(encoding);
        }
        let format = format_of(&input, path.and_then(Format::of_extension));
        if let Some(flag) = options.rows.first_flag().filter(|_| format.is_none()) {
            let name = &input.name;
            return Err(bad_input!("{flag} is for tables, and {name} is in OpenAI's format"));
        }
        Ok(Self { input, options, budget, folder, format })
    }

    /// Unset if the output is records.
    pub fn output_format(&self, output: &Path) -> Result<Option<Format>> {
        match (self.format, Format::of_extension(output)) {
            (None, named) => Ok(named.filter(|format| !format.is_json())),
            (Some(_), Some(named)) => Ok(Some(named)),
            (Some(Format::Parquet), None) if is_stdout(output) => Ok(Some(Format::JsonLines)),
            (Some(own), None) if output.extension().is_none() => Ok(Some(own)),
            (Some(_), None) => Err(bad_input!(
                "cannot write a table as {output:?}; end its name with .csv, .tsv, .parquet, .json \
                 or .jsonl"
            )),
        }
    }

    /// A table always gives its rows. Lines give theirs if they are wanted.
    pub fn scan(self, wants_rows: bool) -> Result<(ScannedInput, Option<Rows>)> {
        if let Some(format) = self.format {
            return Rows::of_table(self, format).map(|(scanned, rows)| (scanned, Some(rows)));
        }
        let Options { defaults, scope, rows } = self.options;
        let mut scanned = ScannedInput::of_lines(self.input, defaults, scope, self.folder)?;
        let rows =
            wants_rows.then(|| Rows::of_lines(&mut scanned, &rows, self.folder)).transpose()?;
        Ok((scanned, rows))
    }
}

/// The content decides, and the name only where the content could be either.
fn format_of(input: &Input, named: Option<Format>) -> Option<Format> {
    let mut start = Vec::new();
    // Reading it again reports a failure.
    let _ = input.text().take(4096).read_to_end(&mut start);
    if start.starts_with(b"PAR1") && (start.get(4) == Some(&0x15) || named == Some(Format::Parquet))
    {
        return Some(Format::Parquet);
    }
    let mut lines = input.lines().take(SAMPLED_LINES).map_while(Result::ok);
    if lines.any(|line| is_request(&line.bytes)) {
        return None;
    }
    let start = String::from_utf8_lossy(&start);
    let start = start.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    Some(match (start.as_bytes().first(), named) {
        (_, Some(named @ (Format::Csv | Format::Tsv))) => named,
        (Some(b'['), _) | (Some(b'{'), Some(Format::Json)) => Format::Json,
        (Some(b'{'), _) => Format::JsonLines,
        (_, Some(named)) => named,
        _ if start.lines().next().is_some_and(|header| header.contains('\t')) => Format::Tsv,
        _ => Format::Csv,
    })
}

/// A table of mail or of web pages has a `body` and a `url` too, but its body is text.
fn is_request(line: &[u8]) -> bool {
    let text = line.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let (mut members, syntax) = Object::salvage(text, "the line");
    let has_id = members.take("custom_id").is_some();
    match members.take("body").map(|body| body.object()) {
        Some(Ok(mut body)) => {
            has_id || ["messages", "prompt"].into_iter().any(|name| body.take(name).is_some())
        }
        // A line that is too long is cut inside its body.
        _ => has_id && syntax.is_err() && text.contains("\"body\""),
    }
}
