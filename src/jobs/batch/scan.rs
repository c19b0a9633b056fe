//! Checks every line of the input, and then gives out those that have no record yet.

use std::path::Path;

use super::index::{Index, Key, Slot};
use super::input::Input;
use super::line::{Defaults, LineId, ParsedLine, Reader};
use super::order::{Ordered, Ordering};
use super::tally::Problems;
use queuellm_base::api_error::ApiError;
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;
use queuellm_openai::CompletionRequest;

pub const MAX_LINE_BYTES: u64 = 16 * MIB;
/// Tokenizing a longer line than this share of the budget would take nearly all of it.
pub const LINE_SHARE: u64 = 64;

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
}

impl ScannedInput {
    /// Reads the whole input. Its scratch files go in `folder`.
    pub fn scan(
        path: Option<&Path>,
        defaults: Defaults,
        budget: u64,
        folder: &Path,
    ) -> Result<Self> {
        let input = Input::open(path, super::Batch::line_limit(budget) as usize, folder)?;
        let lines = input.lines().try_fold(0, |count, line| line.map(|_| count + 1))?;
        let index = Index::new(lines, folder)?;
        let (mut choices, mut parsing_bytes, mut bad_lines) = (0, 0, Problems::default());
        let mut reader = Reader::new(&defaults, input.line_limit);
        let (mut ordering, mut text_bytes) = (Ordering::new(folder), 0);
        for line in input.lines() {
            let line = line?;
            let length = line.bytes.len() as u64;
            text_bytes += length;
            let parsing =
                if line.is_cut { length } else { CompletionRequest::parsing_bytes(length) };
            parsing_bytes = parsing_bytes.max(2 * length + parsing);
            let mut entry = reader.read(&line);
            let key = identify(&mut entry, &index)?;
            ordering.add(&line, key, entry.completion.as_ref().ok())?;
            let own = entry.completion.as_ref().map_or(0, CompletionRequest::choices) as u64;
            choices += own;
            if let Err(error) = &entry.completion {
                bad_lines.add(&entry.line_id, error);
            }
            let LineId { line, hash, older_hash, .. } = entry.line_id;
            let older_hash = std::array::from_fn(|at| older_hash[at]);
            index.set(key, Slot { line, hash, older_hash, choices: own, record: 0 })?;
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
        })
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
