//! Strings and numbers.

use super::assembler::Procedure;
use super::{Piece, Spacing, Writer};
use crate::gbnf::automaton::{NodeId, RETURN};
use crate::schema::keywords::{Count, FRACTION, Id, PatternId};
use crate::schema::meter::{Result, Shared};
use crate::schema::regular::numbers::Numbers;
use crate::schema::regular::{self, Dfa};
use crate::schema::shapes::Shape;

/// A character of a string in any spelling, other than half of a surrogate pair.
const CHARACTER: &str = concat!(
    r#"[^"\\\x00-\x1F]|\\["\\/bfnrt]"#,
    r"|\\u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}",
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
);

/// A state from which this many characters lead on lets much of a vocabulary through.
const WIDE_STATE: u32 = 26;
/// What one mask may add to the engine's cache for a wide state, and at most for a string. Under a
/// maximum length it meets each state once for each count.
const UNCOUNTED: (usize, usize) = (4 << 10, 1 << 20);
const COUNTED: (usize, usize) = (64 << 10, 2 << 20);

impl Writer<'_> {
    fn patterns(&self, parts: &[Id]) -> Result<Shared<PatternId>> {
        let all =
            self.schemas.each(parts).flat_map(|part| part.pattern.into_iter().chain(part.format));
        self.meter.collect(all)?.into_set().share()
    }

    /// The strings that these parts allow if there is no maximum length, and that maximum.
    pub(super) fn strings(&self, parts: &[Id]) -> Result<(Dfa, Option<u32>)> {
        let length = self.schemas.count(parts, |part| part.length);
        let dfa = self.schemas.intersection(&self.patterns(parts)?)?;
        Ok((dfa.at_least(length.min)?, length.max))
    }

    pub(super) fn string(&mut self, parts: &[Id], one_spelling: bool) -> Result<Procedure> {
        let (patterns, length) = (self.patterns(parts)?, self.schemas.count(parts, |it| it.length));
        let is_free = patterns.is_empty() && !one_spelling && !self.spacing.is_bare();
        self.piece(Piece::String(patterns, length, is_free), |writer| {
            if !is_free {
                let (dfa, max) = writer.strings(parts)?;
                return writer.quoted(&dfa, max);
            }
            if length == Count::default() {
                return writer.verbatim(&format!("\"({CHARACTER})*\""));
            }
            let character = writer.piece(Piece::Character, |writer| writer.verbatim(CHARACTER))?;
            let close = writer.out.literal(b"\"", RETURN)?;
            let characters = writer.out.call(character, length, close)?;
            writer.out.literal(b"\"", characters)
        })
    }

    pub(super) fn verbatim(&mut self, pattern: &str) -> Result<NodeId> {
        self.out.verbatim(&regular::whole(pattern, &self.meter)?)
    }

    pub(super) fn quoted(&mut self, dfa: &Dfa, max: Option<u32>) -> Result<NodeId> {
        if let Spacing::Bare(quote) = self.spacing {
            let close = self.out.literal(&[quote], RETURN)?;
            let inside = self.raw(dfa, max, close)?;
            return self.out.literal(&[quote], inside);
        }
        self.note_width(dfa, max);
        self.out.quoted(dfa, max)
    }

    /// See [`super::Assembler::raw`].
    pub(super) fn raw(&mut self, dfa: &Dfa, max: Option<u32>, next: NodeId) -> Result<NodeId> {
        self.note_width(dfa, max);
        self.out.raw(dfa, max, next)
    }

    fn note_width(&mut self, dfa: &Dfa, max: Option<u32>) {
        let width = |state| dfa.edges(state).iter().map(|it| it.high - it.low + 1).sum::<u32>();
        let wide = (0..dfa.len() as u32).filter(|&state| width(state) >= WIDE_STATE).count();
        let (each, most) = if max.is_some() { COUNTED } else { UNCOUNTED };
        self.wide_mask_bytes = self.wide_mask_bytes.max((wide * each).min(most));
    }

    pub(super) fn numbers(&self, shape: &Shape, one_spelling: bool) -> Result<Numbers> {
        let parts = self.schemas.each(&shape.parts);
        self.meter.work(100 * shape.parts.len())?;
        let steps = self.meter.collect(parts.clone().filter_map(|part| part.step))?;
        let (bounds, integer) = (parts.flat_map(|part| &*part.bounds), shape.types & FRACTION == 0);
        Ok(Numbers::new(bounds, integer, steps.into_set().share()?, one_spelling))
    }

    pub(super) fn number(&mut self, shape: &Shape, one_spelling: bool) -> Result<Procedure> {
        let numbers = self.numbers(shape, one_spelling)?;
        self.piece(Piece::Number(numbers.clone()), |writer| {
            writer.meter.keep(Numbers::BYTES)?;
            if let Some(part) = writer.schemas.each(&shape.parts).find(|it| it.step.is_some()) {
                writer.meter.turn_to(part.at, "\"multipleOf\"");
            }
            writer.out.verbatim(&numbers.spellings(&writer.meter)?)
        })
    }
}
