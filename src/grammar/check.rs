//! Checking a grammar, and a text against it, with no model.

use super::location::Location;
use super::{Format, GrammarError, Summary, gbnf, list, prepare, schema};
use queuellm_base::memory::{Ledger, MIB};
use queuellm_base::show::one_line;

const EARLY_BYTES: u64 = 8 * MIB;

pub struct Report {
    pub summary: Summary,
    /// Present if a text was given.
    pub verdict: Option<Verdict>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Match,
    Mismatch(Mismatch),
    /// A list of distinct terms has one again, from this byte.
    Repeat(usize),
}

/// The longest start of a text that the grammar allows, and what could have followed it.
#[derive(Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// In bytes, at the start of a character.
    pub offset: usize,
    /// First bytes of the characters that are allowed there, ascending.
    pub expected: Vec<u8>,
    pub may_end: bool,
}

/// Compiles a grammar, and says whether a text is a complete match of it.
pub fn check(format: Format, source: &str, text: Option<&str>) -> Result<Report, GrammarError> {
    check_within(format, source, text, u64::MAX)
}

/// Looks for a mistake before there is a budget to charge. A grammar that needs more than a little
/// memory passes unchecked.
pub fn check_early(format: Format, source: &str) -> Result<(), GrammarError> {
    match check_within(format, source, None, EARLY_BYTES) {
        Ok(_) | Err(GrammarError::Memory(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

fn check_within(
    format: Format,
    source: &str,
    text: Option<&str>,
    bytes: u64,
) -> Result<Report, GrammarError> {
    let (source, ledger) = (prepare(format, source)?, Ledger::new(bytes));
    match format {
        Format::Gbnf => gbnf::check(gbnf::translate(source, None, &ledger)?, text),
        Format::Tools => Err(GrammarError::Invalid("tool calls need a model's syntax".into())),
        Format::Terms | Format::DistinctTerms => {
            let is_distinct = format == Format::DistinctTerms;
            gbnf::check(list::translate(source, is_distinct, None, &ledger)?, text)
        }
        // Blanks at the end are no part of a JSON value, and editors add one.
        Format::JsonSchema => gbnf::check(
            schema::translate(source, text.is_some(), &ledger)?,
            text.map(|text| text.trim_end_matches([' ', '\t', '\r', '\n'])),
        ),
    }
}

impl Mismatch {
    /// Says where `text` goes wrong, and how.
    pub fn describe(&self, text: &str) -> String {
        let found = match &text[self.offset..] {
            "" => "the text ends too early".into(),
            "\n" | "\r\n" if self.may_end => "only the final line end is too much".into(),
            // A schema's text is trimmed before it is matched.
            rest if rest.trim_ascii().is_empty() && self.expected.contains(&rest.as_bytes()[0]) => {
                "the text ends too early".into()
            }
            rest => format!("unexpected \"{}\"", one_line(rest, 24)),
        };
        format!("{}: {found}; expected {}", Location::of(text, self.offset), self.alternatives())
    }

    fn alternatives(&self) -> String {
        let (ascii, other) = self.expected.split_at(self.expected.partition_point(u8::is_ascii));
        let show = |byte: u8| format!("'{}'", byte.escape_ascii());
        let mut names = Vec::new();
        for run in ascii.chunk_by(|a, b| a + 1 == *b) {
            match run {
                &[first, _, .., last] => {
                    names.push(format!("{} to {}", show(first), show(last)));
                }
                _ => names.extend(run.iter().copied().map(show)),
            }
        }
        names.extend((!other.is_empty()).then(|| "certain characters beyond ASCII".into()));
        names.extend(self.may_end.then(|| "the end of the text".into()));
        match names.split_last() {
            Some((last, earlier @ [_, ..])) => format!("{} or {last}", earlier.join(", ")),
            _ => names.concat(),
        }
    }
}
