//! The GBNF engine, which runs JSON Schemas too.
//!
//! Compiling: [`lexer`], [`parser`], [`analysis`] and [`builder`] make an [`automaton`].
//! Matching: a [`machine`] runs it over bytes and a [`reader`] over tokens. Requests share the
//! machine through a [`cache`], and each has a [`walker`], which keeps JSON keys [`distinct`], and lists
//! the [`terms`] that can come next.

mod analysis;
pub mod automaton;
mod builder;
mod cache;
mod census;
mod distinct;
mod lexer;
mod limits;
mod machine;
mod parser;
mod reader;
mod store;
mod syntax;
mod terms;
mod text;
mod tokens;
mod walker;

use std::sync::Arc;

use parking_lot::Mutex;

use self::automaton::Automaton;
use self::cache::{Cache, SavedPosition};
pub use self::limits::Limits;
use self::machine::Exhausted;
use self::reader::TokenReader;
pub use self::terms::{MOST_TEXT_BYTES, NextTerms};
pub use self::text::check;
use self::tokens::TokenSets;
pub use self::walker::GbnfWalker;
use super::fault::{Fault, Warnings};
use super::{GrammarError, Summary, Vocabulary};
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_base::show::one_line;
use queuellm_text::calls::Reply;

const TOO_MUCH_WORK: &str = "one step is beyond the grammar's work limit: \
    the text nests too deeply, or the grammar can read it in too many ways";

/// A name from the source, fit for a message.
fn quote(name: &str) -> String {
    one_line(name, 64)
}

/// An automaton, and the reservation that it was made under, still at its peak.
pub struct Translation {
    pub automaton: Automaton,
    pub literals: TokenSets,
    pub summary: Summary,
    pub reservation: Reservation,
}

impl Translation {
    /// What it holds once it runs, with its caches at their full size.
    pub fn held_bytes(&self, limits: &Limits, vocabulary: &Vocabulary) -> u64 {
        (self.automaton.bytes() + self.literals.bytes()) as u64
            + limits.bytes(vocabulary.mask_bytes())
    }
}

/// Without a vocabulary, token literals stay unresolved.
pub fn translate(
    source: &str,
    vocabulary: Option<&Vocabulary>,
    ledger: &Arc<Ledger>,
) -> Result<Translation, GrammarError> {
    let invalid = |fault: Fault| fault.into_error(source);
    let census = census::take(source).map_err(invalid)?;
    let reservation = ledger.reserve(census.peak_bytes)?;
    let mut warnings = Warnings::default();
    let syntax = parser::parse(source, &mut warnings).map_err(invalid)?;
    let analysis = analysis::analyse(&syntax, &mut warnings).map_err(invalid)?;
    let mut literals = TokenSets::default();
    if let Some(vocabulary) = vocabulary {
        literals = TokenSets::resolve(&syntax, vocabulary).map_err(invalid)?;
        tokens::warn_of_unspellable(&syntax, vocabulary, &mut warnings);
    }
    let rules = syntax.rules.iter().filter(|rule| rule.body.is_some()).count();
    let summary = Summary { rules, warnings: warnings.describe(source) };
    let automaton = builder::build(&syntax, &analysis, census.nodes);
    Ok(Translation { automaton, literals, summary, reservation })
}

/// An upper bound on what compiling a source and running one request take, found with no memory.
pub fn most_needed(source: &str, vocabulary: &Vocabulary) -> Result<u64, GrammarError> {
    let census = census::take(source).map_err(|fault| fault.into_error(source))?;
    // The automaton is part of the peak.
    let limits = Limits::for_size(census.peak_bytes as usize, census.bars, true, vocabulary);
    Ok(census.peak_bytes + limits.bytes(vocabulary.mask_bytes()) + GbnfWalker::max_bytes(&limits))
}

fn too_wide_at_the_start(_: Exhausted) -> GrammarError {
    let cause = "the first step is beyond the work limit: the grammar can begin in too many ways";
    GrammarError::Invalid(format!("line 1, column 1: {cause}"))
}

/// A grammar compiled for one vocabulary.
pub struct Gbnf {
    automaton: Arc<Automaton>,
    reader: TokenReader,
    pub reply: Option<Arc<Reply>>,
    pub limits: Limits,
    start: Arc<SavedPosition>,
    cache: Mutex<Cache>,
    pub peak_bytes: u64,
    reservation: Reservation,
}

impl Gbnf {
    pub fn new(
        translation: Translation,
        limits: Limits,
        vocabulary: &Arc<Vocabulary>,
    ) -> Result<(Self, Summary), GrammarError> {
        let held = translation.held_bytes(&limits, vocabulary);
        let Translation { automaton, literals, summary, mut reservation } = translation;
        let peak_bytes = held.max(reservation.bytes());
        reservation.resize(held)?;

        let reply = automaton.reply.clone();
        let markers = reply.iter().flat_map(|reply| reply.format.markers()).collect();
        let reader = TokenReader { vocabulary: Arc::clone(vocabulary), literals, markers };
        let mut cache = Cache::new(automaton, limits, vocabulary.longest);
        let position = cache.machine.start().map_err(too_wide_at_the_start)?;
        let start = Arc::new(cache.save(position));
        // Every request needs this mask, and it is usually the costliest.
        let first_mask = cache.mask(position, |machine, from| reader.mask(machine, from));
        first_mask.map_err(too_wide_at_the_start)?;
        let (automaton, cache) = (Arc::clone(cache.machine.automaton()), Mutex::new(cache));
        Ok((
            Self { automaton, reader, reply, limits, start, cache, peak_bytes, reservation },
            summary,
        ))
    }

    pub fn memory_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}

#[cfg(test)]
impl Gbnf {
    /// With a cache so small that it is evicted all the time, and that keeps every mask it can.
    pub fn cramped(
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        cache_bytes: usize,
    ) -> Result<Self, GrammarError> {
        let format = super::file::format(std::path::Path::new(""), source);
        let (translation, limits) =
            super::translate(format, source, vocabulary, &Ledger::new(u64::MAX))?;
        let limits = Limits { cache_bytes, masks: 3, costly_mask_steps: 0, ..limits };
        Ok(Self::new(translation, limits, vocabulary)?.0)
    }

    pub fn evictions(&self) -> u64 {
        self.cache.lock().generation()
    }
}
