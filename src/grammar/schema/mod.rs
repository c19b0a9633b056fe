//! JSON Schema, translated to an automaton for the GBNF engine.
//!
//! [`json`] and [`reader`] make [`keywords`] of the source. [`shapes`] multiplies their combinations
//! out, and [`output`] writes the automaton, with [`regular`] for strings and numbers. All of it
//! runs under a [`meter`].

mod decimal;
mod exclusion;
mod json;
mod keywords;
mod meter;
mod output;
mod reader;
mod references;
mod regular;
mod shapes;
pub mod tools;
mod validation;

use std::sync::Arc;

use self::json::Json;
use self::meter::{Meter, Stop, refuse};
use self::output::Spacing;
use super::fault::{Fault, Warnings};
use super::gbnf::Translation;
use super::gbnf::automaton::Automaton;
use super::{GrammarError, Summary};
use queuellm_base::memory::{Ledger, MIB, Reservation};

pub const MAX_SOURCE_BYTES: u64 = MIB;

/// The root's keyword that chooses the white space.
const SPACING_KEY: &str = "x-whitespace";

/// With `any_spacing`, the white space is flexible whatever the schema chooses.
pub fn translate(
    source: &str,
    any_spacing: bool,
    ledger: &Arc<Ledger>,
) -> Result<Translation, GrammarError> {
    let meter = Meter::new(ledger.empty());
    let (automaton, summary) =
        build(source, any_spacing, &meter).map_err(|stop| explain(stop, source))?;
    let mut reservation = ledger.empty();
    meter.hand_over(&mut reservation);
    Ok(Translation { automaton, literals: Default::default(), summary, reservation })
}

/// GBNF for the strings that a regular expression matches from end to end, and the memory that it holds.
pub fn regex_as_gbnf(
    pattern: &str,
    ledger: &Arc<Ledger>,
) -> Result<(String, Reservation), GrammarError> {
    let (size, limit) = (pattern.len(), reader::MAX_PATTERN_BYTES);
    if size > limit {
        let cause = format!("the pattern has {size} bytes, beyond the limit of {limit}");
        return Err(GrammarError::Invalid(cause));
    }
    let (meter, mut memory) = (Meter::new(ledger.empty()), ledger.empty());
    let text = regular::gbnf::of_pattern(pattern, &meter).map_err(|stop| explain(stop, pattern))?;
    meter.hand_over(&mut memory);
    memory.shrink(text.len() as u64);
    Ok((String::from_utf8(text).expect("it is written in ASCII"), memory))
}

fn explain(stop: Stop, source: &str) -> GrammarError {
    match stop {
        Stop::Fault(at, cause) => Fault::new(at as usize, cause).into_error(source),
        Stop::Memory(shortfall) => GrammarError::Memory(shortfall),
    }
}

fn build(source: &str, any_spacing: bool, meter: &Meter) -> meter::Result<(Automaton, Summary)> {
    let root = json::parse(source, meter)?;
    let (spacing, mut warnings) = (spacing(&root)?, Warnings::default());
    let schemas =
        reader::read(&[reader::Root { json: &root, is_lenient: false }], meter, &mut warnings)?;
    let automaton = output::write(&schemas, if any_spacing { Spacing::Flexible } else { spacing })?;
    let definitions = ["$defs", "definitions"].iter().filter_map(|key| root.get(key));
    let rules = 1 + definitions.map(|named| named.members().len()).sum::<usize>();
    Ok((automaton, Summary { rules, warnings: warnings.describe(source) }))
}

fn spacing(root: &Json) -> meter::Result<Spacing> {
    let Some(choice) = root.get(SPACING_KEY) else { return Ok(Spacing::Spaced) };
    match choice.as_str() {
        Some("compact") => Ok(Spacing::Compact),
        Some("spaced") => Ok(Spacing::Spaced),
        Some("flexible") => Ok(Spacing::Flexible),
        _ => refuse(choice.at, format!("\"{SPACING_KEY}\" must be compact, spaced or flexible")),
    }
}

/// The same schema, with the white space between the parts of its JSON left to the model.
pub fn with_flexible_whitespace(source: &str) -> String {
    let keyword = format!("\"{SPACING_KEY}\":\"flexible\"");
    let schema = source.trim_start_matches('\u{feff}').trim();
    match if schema == "true" { Some("{") } else { schema.strip_suffix('}').map(str::trim_end) } {
        Some("{") => format!("{{{keyword}}}"),
        Some(members) => format!("{members},{keyword}}}"),
        None => source.into(),
    }
}
