//! The GBNF engine.
//!
//! Compiling: [`lexer`], [`parser`], [`analysis`] and [`builder`] make an [`automaton`].
//! Matching: a [`machine`] runs it over bytes and a [`reader`] over tokens. Requests share the
//! machine through a [`cache`], and each has a [`walker`].

mod analysis;
mod automaton;
mod builder;
mod cache;
mod census;
mod lexer;
mod limits;
mod machine;
mod parser;
mod reader;
mod store;
mod syntax;
mod tokens;
mod walker;

use std::sync::Arc;

use parking_lot::Mutex;

use self::automaton::Automaton;
use self::cache::{Cache, SavedPosition};
use self::limits::Limits;
use self::machine::Exhausted;
use self::reader::TokenReader;
use self::tokens::TokenSets;
pub use self::walker::GbnfWalker;
use super::check::{Mismatch, Report, Verdict};
use super::location::Location;
use super::{GrammarError, Summary, Vocabulary};
use crate::memory::{Ledger, Reservation};
use crate::show::one_line;

const MAX_WARNINGS: usize = 20;

const TOO_MUCH_WORK: &str = "one step is beyond the grammar's work limit: \
    the text nests too deeply, or the grammar can read it in too many ways";

/// What is wrong with a source, and at which byte.
#[derive(Debug)]
struct Fault {
    at: usize,
    cause: String,
}

impl Fault {
    fn new(at: usize, cause: impl Into<String>) -> Self {
        Self { at, cause: cause.into() }
    }

    fn describe(&self, source: &str) -> String {
        format!("{}: {}", Location::of(source, self.at), self.cause)
    }
}

#[derive(Default)]
struct Warnings {
    first: Vec<Fault>,
    others: usize,
}

impl Warnings {
    fn add(&mut self, at: usize, cause: impl FnOnce() -> String) {
        if self.first.len() < MAX_WARNINGS {
            self.first.push(Fault::new(at, cause()));
        } else {
            self.others += 1;
        }
    }

    fn describe(mut self, source: &str) -> Vec<String> {
        self.first.sort_by_key(|warning| warning.at);
        let others = (self.others > 0).then(|| format!("and {} more warnings", self.others));
        self.first.iter().map(|warning| warning.describe(source)).chain(others).collect()
    }
}

/// A name from the source, fit for a message.
fn quote(name: &str) -> String {
    one_line(name, 64)
}

/// Without a vocabulary, token literals stay unresolved.
fn translate(
    source: &str,
    node_bound: usize,
    vocabulary: Option<&Vocabulary>,
) -> Result<(Automaton, TokenSets, Summary), Fault> {
    let mut warnings = Warnings::default();
    let syntax = parser::parse(source, &mut warnings)?;
    let analysis = analysis::analyse(&syntax, &mut warnings)?;
    let mut literals = TokenSets::default();
    if let Some(vocabulary) = vocabulary {
        literals = TokenSets::resolve(&syntax, vocabulary)?;
        tokens::warn_of_unspellable(&syntax, vocabulary, &mut warnings);
    }
    let rules = syntax.rules.iter().filter(|rule| rule.body.is_some()).count();
    let summary = Summary { rules, warnings: warnings.describe(source) };
    Ok((builder::build(&syntax, &analysis, node_bound), literals, summary))
}

fn invalid(source: &str) -> impl Fn(Fault) -> GrammarError {
    |fault| GrammarError::Invalid(fault.describe(source))
}

fn too_wide_at_the_start(_: Exhausted) -> GrammarError {
    let cause = "the first step is beyond the work limit: the grammar can begin in too many ways";
    GrammarError::Invalid(format!("line 1, column 1: {cause}"))
}

/// A grammar compiled for one vocabulary.
pub struct Gbnf {
    reader: TokenReader,
    limits: Limits,
    start: Arc<SavedPosition>,
    cache: Mutex<Cache>,
    pub peak_bytes: u64,
    reservation: Reservation,
}

impl Gbnf {
    pub fn compile(
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        ledger: &Arc<Ledger>,
    ) -> Result<(Self, Summary), GrammarError> {
        Self::compile_within(source, vocabulary, ledger, Limits::for_decoding)
    }

    fn compile_within(
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        ledger: &Arc<Ledger>,
        limits: impl FnOnce(&Automaton, &Vocabulary) -> Limits,
    ) -> Result<(Self, Summary), GrammarError> {
        let census = census::take(source).map_err(invalid(source))?;
        let mut reservation = ledger.reserve(census.peak_bytes)?;
        let (automaton, literals, summary) =
            translate(source, census.nodes, Some(vocabulary)).map_err(invalid(source))?;
        let limits = limits(&automaton, vocabulary);
        let held =
            (automaton.bytes() + literals.bytes()) as u64 + limits.bytes(vocabulary.mask_bytes());
        reservation.resize(held)?;
        let peak_bytes = held.max(census.peak_bytes);

        let reader = TokenReader { vocabulary: Arc::clone(vocabulary), literals };
        let mut cache = Cache::new(automaton, limits, vocabulary.longest);
        let position = cache.machine.start().map_err(too_wide_at_the_start)?;
        let start = Arc::new(cache.save(position));
        // Every request needs this mask, and it is usually the costliest.
        let first_mask = cache.mask(position, |machine, from| reader.mask(machine, from));
        first_mask.map_err(too_wide_at_the_start)?;
        Ok((
            Self { reader, limits, start, cache: Mutex::new(cache), peak_bytes, reservation },
            summary,
        ))
    }

    pub fn memory_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}

pub fn check(source: &str, text: Option<&str>) -> Result<Report, GrammarError> {
    let census = census::take(source).map_err(invalid(source))?;
    let (automaton, _, summary) = translate(source, census.nodes, None).map_err(invalid(source))?;
    if text.is_some() && !automaton.token_edges.is_empty() {
        let cause = "the grammar names tokens, so only a model's tokens can match it, not a text";
        return Err(GrammarError::Invalid(cause.into()));
    }
    let limits = Limits::for_checking(&automaton);
    let mut cache = Cache::new(automaton, limits, usize::MAX);
    let start = cache.machine.start().map_err(too_wide_at_the_start)?;
    let verdict = text.map(|text| match_text(&mut cache, start, text)).transpose()?;
    Ok(Report { summary, verdict })
}

fn match_text(
    cache: &mut Cache,
    mut position: machine::Position,
    text: &str,
) -> Result<Verdict, GrammarError> {
    let mut offset = 0;
    for character in text.split_inclusive(|_| true) {
        let read = cache.run(position, |machine, from| {
            let mut here = from;
            for byte in character.bytes() {
                let Some(next) = machine.read(here, byte)? else { return Ok((from, false)) };
                here = next;
            }
            Ok((here, true))
        });
        let Ok((here, allowed)) = read else {
            let location = Location::of(text, offset);
            return Err(GrammarError::Stuck(format!("{location}: {TOO_MUCH_WORK}")));
        };
        position = here;
        if !allowed {
            break;
        }
        offset += character.len();
    }
    let may_end = cache.machine.accepts(position);
    if may_end && offset == text.len() {
        return Ok(Verdict::Match);
    }
    let next_bytes = cache.machine.next_bytes(position);
    let expected = (0..=u8::MAX).filter(|&byte| next_bytes.contains(byte)).collect();
    Ok(Verdict::Mismatch(Mismatch { offset, expected, may_end }))
}

#[cfg(test)]
impl Gbnf {
    /// With a cache so small that it is evicted all the time, and that keeps every mask it can.
    pub fn cramped(
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        cache_bytes: usize,
    ) -> Result<Self, GrammarError> {
        let limits = |automaton: &Automaton, vocabulary: &Vocabulary| Limits {
            cache_bytes,
            masks: 3,
            costly_mask_steps: 0,
            ..Limits::for_decoding(automaton, vocabulary)
        };
        Ok(Self::compile_within(source, vocabulary, &Ledger::new(u64::MAX), limits)?.0)
    }

    pub fn evictions(&self) -> u64 {
        self.cache.lock().generation()
    }
}
