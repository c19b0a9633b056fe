//! Matching a text, with no vocabulary.

use super::cache::Cache;
use super::distinct::{Cursor, Seen};
use super::machine::{Exhausted, Machine, Position};
use super::{Limits, TOO_MUCH_WORK, Translation, too_wide_at_the_start};
use crate::GrammarError;
use crate::check::{Mismatch, Report, Verdict};
use crate::location::Location;

pub fn check(translation: Translation, text: Option<&str>) -> Result<Report, GrammarError> {
    let Translation { automaton, summary, .. } = translation;
    if text.is_some() && !automaton.token_edges.is_empty() {
        let cause = "the grammar names tokens, so only a model's tokens can match it, not a text";
        return Err(GrammarError::Invalid(cause.into()));
    }
    let limits = Limits::for_checking(&automaton);
    let seen = automaton.distinct.map(|_| Seen::default());
    let mut cache = Cache::new(automaton, limits, usize::MAX);
    let start = cache.machine.start().map_err(too_wide_at_the_start)?;
    let mut verdict = text.map(|text| match_text(&mut cache, start, seen, text)).transpose()?;
    if let (Some(Verdict::Match), Some(text), Some(list)) =
        (&verdict, text, &cache.machine.automaton().distinct_terms)
        && let Some(offset) = list.first_repeat(text)
    {
        verdict = Some(Verdict::Repeat(offset));
    }
    Ok(Report { summary, verdict })
}

fn match_text(
    cache: &mut Cache,
    mut position: Position,
    mut seen: Option<Seen>,
    text: &str,
) -> Result<Verdict, GrammarError> {
    let stuck =
        |offset| GrammarError::Stuck(format!("{}: {TOO_MUCH_WORK}", Location::of(text, offset)));
    let mut offset = 0;
    for character in text.split_inclusive(|_| true) {
        let read = cache.run(position, |machine, from| match &seen {
            Some(seen) => Ok((from, seen.follow(machine, from, character.as_bytes())?)),
            None => Ok((
                from,
                read_all(machine, from, character.as_bytes())?.map(|to| (to, Cursor::default())),
            )),
        });
        let (before, after) = read.map_err(|Exhausted| stuck(offset))?;
        position = before;
        let Some((after, cursor)) = after else { break };
        position = after;
        if let Some(seen) = &mut seen {
            seen.commit(cursor);
        }
        offset += character.len();
    }
    let may_end = cache.machine.accepts(position);
    if may_end && offset == text.len() {
        return Ok(Verdict::Match);
    }
    let expected = cache.run(position, |machine, from| {
        let (next_bytes, mut expected) = (machine.next_bytes(from), Vec::new());
        for byte in (0..=u8::MAX).filter(|&byte| next_bytes.contains(byte)) {
            match &seen {
                Some(seen) if seen.follow(machine, from, &[byte])?.is_none() => {}
                _ => expected.push(byte),
            }
        }
        Ok(expected)
    });
    let expected = expected.map_err(|Exhausted| stuck(offset))?;
    Ok(Verdict::Mismatch(Mismatch { offset, expected, may_end }))
}

fn read_all(
    machine: &mut Machine,
    from: Position,
    bytes: &[u8],
) -> Result<Option<Position>, Exhausted> {
    bytes
        .iter()
        .try_fold(Some(from), |here, &byte| here.map_or(Ok(None), |it| machine.read(it, byte)))
}
