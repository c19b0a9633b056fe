//! Checks every line of the input, and then gives out those that have no record yet.

use std::ops::Range;
use std::path::Path;

use super::index::{Index, Key, Slot};
use super::input::{Input, Line};
use super::line::{Defaults, LineId, ParsedLine, Reader};
use super::order::{Ordered, Ordering};
use super::rows::id_in;
use super::scope::Scope;
use super::tally::Problems;
use queuellm_base::api_error::ApiError;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::MIB;
use queuellm_base::show::quoted;
use queuellm_openai::CompletionRequest;

const MAX_LINE_BYTES: u64 = 16 * MIB;
/// Tokenizing a longer line than this share of the budget would take nearly all of it.
const LINE_SHARE: u64 = 64;
pub const GOOD_LINE: &str = r#"{"custom_id": "1", "body": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}}"#;

pub struct ScannedInput {
    pub input: Input,
    pub defaults: Defaults,
    pub index: Index,
    ordered: Ordered,
    pub lines: u64,
    pub choices: u64,
    pub text_bytes: u64,
    pub bad_lines: Problems,
    /// What the lines call their model.
    pub model: Option<String>,
    /// The most memory that reading one line takes.
    pub parsing_bytes: u64,
    pub scope: Scope,
    /// Which of the lines that are not blank are this run's, counted from 0.
    range: Range<u64>,
    /// Rows that make the same request as an earlier one. They are not among `lines`.
    pub repeats: u64,
    /// The most choices of any line.
    pub most_choices: usize,
    /// What the user should know of how the input was understood.
    pub notes: Vec<String>,
}

pub fn line_limit(budget: u64) -> usize {
    MAX_LINE_BYTES.min(budget / LINE_SHARE) as usize
}

impl ScannedInput {
    /// For a file in OpenAI's format. Its scratch files go in `folder`.
    pub fn of_lines(input: Input, defaults: Defaults, scope: Scope, folder: &Path) -> Result<Self> {
        let mut lines = input.lines().take(scope.most_lines() as usize);
        let total = lines.try_fold(0, |count, line| line.map(|_| count + 1))?;
        drop(lines);
        let scanned = Self::scan(input, defaults, (scope, scope.range(total)), folder)?;
        scanned.check_usable(total, &format!("; a good line is\n{GOOD_LINE}"))?;
        Ok(scanned)
    }

    /// Reads the lines in `range`.
    pub fn scan(
        input: Input,
        defaults: Defaults,
        (scope, range): (Scope, Range<u64>),
        folder: &Path,
    ) -> Result<Self> {
        let index = Index::new(range.end - range.start, folder)?;
        let (mut choices, mut parsing_bytes, mut bad_lines) = (0, 0, Problems::default());
        let mut reader = Reader::new(&defaults, input.line_limit);
        let (mut ordering, mut text_bytes) = (Ordering::new(folder), 0);
        let (mut lines, mut repeats, mut most_choices, mut notes) = (0, 0, 0, Vec::new());
        for line in lines_in(&input, &range) {
            let line = line?;
            if defaults.are_rows && index.get(Key::of_id(id_in(&line.bytes)))?.is_some() {
                repeats += 1;
                continue;
            }
            let length = line.bytes.len() as u64;
            let parsing =
                if line.is_cut { length } else { CompletionRequest::parsing_bytes(length) };
            let system = defaults.system.as_ref().map_or(0, String::len) as u64;
            parsing_bytes = parsing_bytes.max(2 * (length + system) + parsing);
            let mut entry = reader.read(&line);
            let key = identify(&mut entry, &index)?;
            (lines, text_bytes) = (lines + 1, text_bytes + length);
            ordering.add(&line, key, entry.completion.as_ref().ok())?;
            let own = entry.completion.as_ref().map_or(0, CompletionRequest::choices);
            (choices, most_choices) = (choices + own as u64, most_choices.max(own));
            if let Err(error) = &entry.completion {
                bad_lines.add(&entry.line_id, error);
            }
            let LineId { line, hash, older_hash, unlimited_hash, limit, extras, .. } =
                entry.line_id;
            if notes.is_empty() && own > 0 && !extras.is_empty() {
                let names = Vec::from_iter(extras.iter().map(|(name, _)| quoted(name))).join(", ");
                notes.push(format!("outside `body`, and so only copied to the output: {names}"));
            }
            let older_hash = std::array::from_fn(|at| older_hash[at]);
            let (choices, record, offset) = (own as u64, 0, None);
            let slot =
                Slot { line, hash, older_hash, unlimited_hash, limit, choices, record, offset };
            index.set(key, slot)?;
        }
        let (model, ordered) = (reader.model, ordering.finish()?);
        Ok(Self {
            input,
            defaults,
            index,
            ordered,
            lines,
            choices,
            text_bytes,
            bad_lines,
            model,
            parsing_bytes,
            scope,
            range,
            repeats,
            most_choices,
            notes,
        })
    }

    /// `total` counts the lines of all shards, some of which may have no good one.
    pub fn check_usable(&self, total: u64, advice: &str) -> Result<()> {
        if self.choices > 0 || self.scope.shard.is_some() && total > 0 {
            return Ok(());
        }
        let (name, unit) = (&self.input.name, if self.defaults.are_rows { "row" } else { "line" });
        let first = self.bad_lines.to_show.first().map(|it| it.trim_start_matches("error: "));
        let cause = first.unwrap_or("it is empty");
        Err(bad_input!("{name} has no {unit} that could be answered ({cause}){advice}"))
    }

    /// This run's lines, in the file's order.
    pub fn in_order(&self) -> impl Iterator<Item = Result<ParsedLine>> {
        let mut reader = Reader::new(&self.defaults, self.input.line_limit);
        lines_in(&self.input, &self.range).map(move |line| Ok(reader.read(&line?)))
    }

    /// That of the first good line, with what a message calls the line.
    pub fn first_request(&self) -> Result<Option<(String, CompletionRequest)>> {
        for entry in self.in_order() {
            if let ParsedLine { line_id, completion: Ok(completion) } = entry? {
                return Ok(Some((line_id.place(), completion)));
            }
        }
        Ok(None)
    }

    /// The lines that have no record yet, in the order in which they are to be answered.
    pub fn unanswered(&self) -> impl Iterator<Item = Result<ParsedLine>> {
        let mut reader = Reader::new(&self.defaults, self.input.line_limit);
        reader.model.clone_from(&self.model);
        let has_no_record = |key| Ok(self.index.get(key)?.is_some_and(|slot| slot.record == 0));
        self.ordered.lines(has_no_record).map(move |line| {
            let mut entry = reader.read(&line?);
            identify(&mut entry, &self.index).map(|_| entry)
        })
    }
}

fn lines_in(input: &Input, range: &Range<u64>) -> impl Iterator<Item = Result<Line>> {
    input.lines().take(range.end as usize).skip(range.start as usize)
}

/// The entry's key. A custom_id belongs to the first line that has it, and later ones become errors.
fn identify(entry: &mut ParsedLine, index: &Index) -> Result<Key> {
    let number = entry.line_id.line;
    let Some(key) = entry.line_id.custom_id.as_deref().map(Key::of_id) else {
        return Ok(Key::of_line(number));
    };
    let Some(first) = index.get(key)?.filter(|first| first.line != number) else { return Ok(key) };
    let problem = format_args!("repeats that of line {}", first.line);
    entry.completion = Err(ApiError::invalid("custom_id", problem).coded("duplicate_custom_id"));
    Ok(Key::of_line(number))
}
