//! A regular expression as GBNF, with a rule for each state of its automaton.

use super::{Dfa, ecma, whole};
use crate::schema::meter::{List, Meter, Numbering, Result, refuse};

/// The grammar of the strings that a pattern matches from end to end.
pub fn of_pattern(pattern: &str, meter: &Meter) -> Result<Vec<u8>> {
    meter.turn_to(0, "the pattern");
    // Alone first, since `a)|(b` would be valid inside a group.
    ecma::parse(pattern, 0, meter)?;
    let dfa = whole(pattern, meter)?;
    if dfa.is_empty() {
        return refuse(0, "the pattern matches nothing");
    }
    write(&dfa, meter)?.into_vec()
}

fn write(dfa: &Dfa, meter: &Meter) -> Result<List<u8>> {
    let mut text = meter.collect(*b"root ::= s0\n")?;
    // A class such as `\p{L}` has hundreds of ranges, and many states may use it.
    let mut classes = Numbering::new(meter);
    for state in 0..dfa.len() as u32 {
        let edges = dfa.edges(state).iter().map(|edge| (edge.next, edge.low, edge.high));
        let edges = meter.collect(edges)?.into_set();
        text.extend(format!("s{state} ::=").bytes())?;
        let mut separator = "";
        for group in edges.chunk_by(|a, b| a.0 == b.0) {
            let ranges = meter.collect(group.iter().map(|&(_, low, high)| (low, high)))?;
            let (class, next) = (classes.number(ranges.share()?)?, group[0].0);
            text.extend(format!("{separator} c{class} s{next}").bytes())?;
            separator = " |";
        }
        if dfa.accepts(state) {
            text.extend(format!("{separator} \"\"").bytes())?;
        }
        text.push(b'\n')?;
    }
    for (class, ranges) in classes.keys.iter().enumerate() {
        text.extend(format!("c{class} ::= [").bytes())?;
        for (low, high) in ranges.iter() {
            text.extend(format!("\\U{low:08X}-\\U{high:08X}").bytes())?;
        }
        text.extend(*b"]\n")?;
    }
    Ok(text)
}
