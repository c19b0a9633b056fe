//! Sets of strings and of numbers' spellings, as finite automata over characters.

mod dfa;
mod ecma;
pub mod formats;
pub mod gbnf;
mod nfa;
pub mod numbers;
mod subsets;

pub use self::dfa::{Dfa, Edge};
use super::meter::{Meter, Result};

/// The strings in which a pattern is found. `at` is its place in the source.
pub fn search(pattern: &str, at: u32, meter: &Meter) -> Result<Dfa> {
    let (hir, charge) = ecma::parse(pattern, at, meter)?;
    let nfa = nfa::Nfa::new(&hir, at, meter)?;
    drop((hir, charge));
    subsets::determinise(&nfa, meter)
}

/// A pattern that matches just this text.
pub fn escaped(text: &str) -> String {
    text.chars().map(|letter| format!("\\u{{{:x}}}", u32::from(letter))).collect()
}

/// The strings that one of our own patterns matches from end to end.
pub fn whole(pattern: &str, meter: &Meter) -> Result<Dfa> {
    search(&format!("^(?:{pattern})$"), 0, meter)
}
