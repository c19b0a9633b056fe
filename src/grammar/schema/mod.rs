//! JSON Schema, compiled and matched by llguidance.

mod recursion;
mod source;
mod tokens;
mod walker;

use std::sync::Arc;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::{Parser, SlicedBiasComputer};
use llguidance::toktrie::{InferenceCapabilities, Recognizer};
use llguidance::{Logger, ParserFactory};
use parking_lot::Mutex;

use self::recursion::Endless;
pub use self::source::MAX_SOURCE_BYTES;
pub use self::tokens::SchemaTokens;
use self::walker::Parsers;
pub use self::walker::SchemaWalker;
use super::check::{Mismatch, Report, Verdict};
use super::location::Location;
use super::{GrammarError, Summary, Vocabulary};
use crate::memory::{Ledger, MIB, Reservation};
use crate::text::TokenId;

/// llguidance recurses over a schema's properties and patterns. Only what it touches is resident.
const COMPILER_STACK_BYTES: usize = 64 << 20;

const MAX_COUNTED_CHARACTERS: usize = 16_384;
const MAX_LISTED_BYTES: usize = 256 << 10;

const TOO_MUCH_WORK: &str = "one step is beyond the schema's work limit";

/// What a schema may use, in proportion to its source.
#[derive(Clone, Copy)]
struct Limits {
    /// How much the lexer, which llguidance builds lazily, may grow.
    lexer_bytes: usize,
    /// The same in llguidance's unit of work, about 100 ns.
    lexer_fuel: u64,
    symbols: usize,
    compile_bytes: u64,
}

impl Limits {
    fn of(source: &str) -> Self {
        let size = source.len();
        // A string with a bounded length takes a state of the lexer for each character.
        let counted = source::longest_bound(source).min(MAX_COUNTED_CHARACTERS);
        // So do the values of an enum, as far as one mask looks into them.
        let lists = source.contains("\"enum\"") || source.contains("\"const\"");
        let listed =
            if lists { size.min(MAX_LISTED_BYTES) } else { size.min(MAX_LISTED_BYTES) / 8 };
        // A Unicode class in a pattern becomes a large automaton.
        let patterns = 8192 * source.matches("\\\\").count().min(source::MAX_PATTERN_BYTES / 2);
        // These multiply out, up to llguidance's own limit of 50,000 subschemas.
        let combines =
            ["allOf", "anyOf", "oneOf", "$ref", "\\u"].iter().any(|key| source.contains(key));
        Self {
            lexer_bytes: 2 * MIB as usize + 96 * listed + 512 * counted,
            lexer_fuel: (400_000 + 4 * size + 16 * listed + 32 * counted) as u64,
            symbols: 20_000 + 2 * size,
            compile_bytes: if combines { 40 * MIB } else { 16 * MIB }
                + (160 * size + patterns) as u64,
        }
    }

    fn for_llguidance(self) -> ParserLimits {
        ParserLimits {
            initial_lexer_fuel: self.lexer_fuel,
            step_lexer_fuel: self.lexer_fuel,
            max_lexer_states: self.lexer_bytes / 256,
            max_grammar_size: self.symbols,
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..ParserLimits::default()
        }
    }
}

/// A schema compiled for one vocabulary.
pub struct Schema {
    vocabulary: Arc<Vocabulary>,
    slicer: Arc<SlicedBiasComputer>,
    limits: Limits,
    parsers: Mutex<Parsers>,
    pub peak_bytes: u64,
    reservation: Reservation,
}

impl Schema {
    pub fn compile(
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        ledger: &Arc<Ledger>,
    ) -> Result<(Self, Summary), GrammarError> {
        let limits = Limits::of(source);
        let tokens = vocabulary.for_schemas(ledger)?;
        let mut reservation = ledger.reserve(limits.compile_bytes)?;
        let (mut parser, summary) = translate(source, &tokens.factory, limits.for_llguidance())?;
        let slicer = tokens.factory.slicer();
        parser.compute_bias(&*slicer, &[]);
        if parser.get_error().is_some() {
            return Err(source::refusal(source, "the first step is beyond the work limit"));
        }
        // The lexer is held fresh, in use and in the grammar, and its tables double as they grow.
        let lexers = 4 * parser.lexer_stats().num_bytes + 2 * limits.lexer_bytes;
        reservation.resize((lexers + 32 * source.len()) as u64)?;
        let peak_bytes = reservation.bytes().max(limits.compile_bytes);
        let (vocabulary, parsers) = (Arc::clone(vocabulary), Mutex::new(Parsers::new(parser)));
        Ok((Self { vocabulary, slicer, limits, parsers, peak_bytes, reservation }, summary))
    }

    pub fn memory_bytes(&self) -> u64 {
        self.reservation.bytes()
    }
}

fn translate(
    source: &str,
    factory: &ParserFactory,
    limits: ParserLimits,
) -> Result<(Parser, Summary), GrammarError> {
    let compile = || {
        let schema = source::parse(source)?;
        let definitions = ["$defs", "definitions"].map(|key| schema[key].as_object());
        let rules = 1 + definitions.iter().flatten().map(|named| named.len()).sum::<usize>();
        let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema));
        let (quiet, plain) = (Logger::new(0, 0), InferenceCapabilities::default());
        let mut parser = factory
            .create_parser_from_init_ext(grammar, quiet, plain, limits)
            .map_err(|error| source::refusal(source, &error.to_string()))?
            .parser;
        let mut warnings = parser.grammar_warnings();
        match recursion::endless(parser.grammar()) {
            Endless::Nowhere => {}
            Endless::InPart => warnings
                .push("a \"$ref\" requires itself, so a value that enters it never ends".into()),
            Endless::Wholly => {
                let cause = "the schema matches nothing: a \"$ref\" requires itself";
                return Err(source::refusal(source, cause));
            }
        }
        if allowed_bytes(&mut parser).is_empty() {
            return Err(source::refusal(source, "the schema matches nothing"));
        }
        Ok((parser, Summary { rules, warnings }))
    };
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
        let outcome =
            builder.spawn_scoped(scope, compile).ok().and_then(|thread| thread.join().ok());
        outcome.unwrap_or_else(|| Err(source::refusal(source, "the schema could not be compiled")))
    })
}

fn allowed_bytes(parser: &mut Parser) -> Vec<u8> {
    parser.with_recognizer(|recognizer| {
        recognizer.trie_started("allowed bytes");
        let bytes = (0..u8::MAX).filter(|&byte| recognizer.byte_allowed(byte)).collect();
        recognizer.trie_finished();
        bytes
    })
}

pub fn check(source: &str, text: Option<&str>) -> Result<Report, GrammarError> {
    // Nothing evicts here, so the lexer may hold a state for each character of a bounded string.
    let limits = ParserLimits { max_lexer_states: 1 << 20, ..Limits::of(source).for_llguidance() };
    let (mut parser, summary) = translate(source, &tokens::byte_factory()?, limits)?;
    let verdict = text.map(|text| match_text(&mut parser, text)).transpose()?;
    Ok(Report { summary, verdict })
}

/// Blanks at the end are no part of a JSON value, and editors add one.
fn match_text(parser: &mut Parser, text: &str) -> Result<Verdict, GrammarError> {
    let text = text.trim_end_matches([' ', '\t', '\r', '\n']);
    let stuck =
        |offset| GrammarError::Stuck(format!("{}: {TOO_MUCH_WORK}", Location::of(text, offset)));
    let mut offset = 0;
    for character in text.split_inclusive(|_| true) {
        let tokens: Vec<_> = character.bytes().map(TokenId::from).collect();
        if parser.validate_tokens(&tokens) < tokens.len() {
            break;
        }
        parser.apply_token(character.as_bytes(), tokens[0]).map_err(|_| stuck(offset))?;
        offset += character.len();
    }
    let (may_end, expected) = (parser.is_accepting(), allowed_bytes(parser));
    match parser.get_error() {
        Some(_) => Err(stuck(offset)),
        None if may_end && offset == text.len() => Ok(Verdict::Match),
        None => Ok(Verdict::Mismatch(Mismatch { offset, expected, may_end })),
    }
}

#[cfg(test)]
impl Schema {
    /// With a lexer so small that it is evicted all the time.
    pub fn cramped(source: &str, vocabulary: &Arc<Vocabulary>, lexer_fuel: u64) -> Self {
        let ledger = Ledger::new(u64::MAX);
        let mut schema = Self::compile(source, vocabulary, &ledger).unwrap().0;
        schema.limits.lexer_fuel = lexer_fuel;
        schema
    }

    pub fn evictions(&self) -> u64 {
        self.parsers.lock().evictions
    }
}
