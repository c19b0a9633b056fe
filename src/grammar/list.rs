//! Plain lists of terms, one to a line: as GBNF, and as the record of which terms an answer has used.

use std::ops::Range;
use std::sync::Arc;

use super::fault::Fault;
use super::gbnf::{self, Translation};
use super::{GrammarError, Vocabulary};
use queuellm_base::memory::Ledger;

/// The first whose mark no term contains joins a list of distinct terms, so it splits in one way.
const SEPARATORS: [&str; 3] = [", ", "; ", "\n"];
/// What a line takes beside its text: its quotes and its bar, and its entry in a [`TermList`].
const LINE_BYTES: usize = 4 + 2 * size_of::<Range<u32>>();

fn lines(source: &str) -> impl Iterator<Item = &str> + Clone {
    source.lines().flat_map(|line| line.split('\r')).map(str::trim)
}

/// The terms of a list, in its order, without the white space around them.
pub fn terms(source: &str) -> impl Iterator<Item = &str> + Clone {
    lines(source.trim_start_matches('\u{feff}')).filter(|term| !term.is_empty())
}

/// The grammar of one of the terms, or else of one or more that all differ.
pub(crate) fn translate(
    source: &str,
    is_distinct: bool,
    vocabulary: Option<&Vocabulary>,
    ledger: &Arc<Ledger>,
) -> Result<Translation, GrammarError> {
    if let Some(at) = source.find(|it: char| it.is_control() && !"\t\r\n".contains(it)) {
        let cause = "a term has a control character; save the list as plain text";
        return Err(Fault::new(at, cause).into_error(source));
    }
    if terms(source).next().is_none() {
        return Err(Fault::new(0, "the list has no terms").into_error(source));
    }
    let most_bytes = 2 * source.len() + LINE_BYTES * lines(source).count() + 64;
    let memory = ledger.reserve((most_bytes + source.len()) as u64)?;
    let list = is_distinct.then(|| TermList::new(source));

    // Each term stays on its line, which warnings name.
    let (mut text, mut opening) = (String::with_capacity(most_bytes), "term ::= (\"");
    for line in lines(source) {
        if !line.is_empty() {
            text += std::mem::replace(&mut opening, "|\"");
            for character in line.chars() {
                text.extend(matches!(character, '"' | '\\').then_some('\\'));
                text.push(character);
            }
            text.push('"');
        }
        text.push('\n');
    }
    text += ")\nroot ::= term";
    text.extend(list.iter().map(|list| format!(" ({:?} term)*", list.separator)));

    let mut translation = gbnf::translate(&text, vocabulary, ledger)?;
    translation.reservation.absorb(memory);
    translation.automaton.distinct_terms = list;
    Ok(translation)
}

/// The terms that an answer may each use once.
pub struct TermList {
    source: String,
    /// In the order of their bytes.
    terms: Vec<Range<u32>>,
    separator: &'static str,
}

/// A stretch of an answer under a [`TermList`].
#[derive(Debug, Clone, Default)]
pub struct Used {
    /// The places of its whole terms in the list, ascending.
    terms: Vec<u32>,
    /// What it has of the term after those.
    begun: Vec<u8>,
}

impl Used {
    /// Adds the stretch that follows it.
    pub fn extend(&mut self, later: Self) {
        for term in later.terms {
            self.terms.insert(self.terms.partition_point(|&it| it < term), term);
        }
        self.begun = later.begun;
    }

    fn count_within(&self, places: &Range<usize>) -> usize {
        let below = |end: usize| self.terms.partition_point(|&it| (it as usize) < end);
        below(places.end) - below(places.start)
    }
}

impl TermList {
    fn new(source: &str) -> Self {
        let place = |term: &str| {
            let start = (term.as_ptr().addr() - source.as_ptr().addr()) as u32;
            start..start + term.len() as u32
        };
        let text = |term: &Range<u32>| &source[term.start as usize..term.end as usize];
        let mut sorted = Vec::from_iter(terms(source).map(place));
        sorted.sort_unstable_by_key(text);
        sorted.dedup_by_key(|term| text(term));
        sorted.shrink_to_fit();
        let is_free = |it: &&str| !terms(source).any(|term| term.contains(&it[..1]));
        let separator = SEPARATORS.into_iter().find(is_free).unwrap_or("\n");
        Self { source: source.to_owned(), terms: sorted, separator }
    }

    pub fn bytes(&self) -> usize {
        self.source.len() + size_of_val(&self.terms[..])
    }

    /// The most that a [`Used`] takes.
    pub fn used_bytes(&self) -> usize {
        let longest = self.terms.iter().map(Range::len).max().unwrap_or(0);
        2 * (self.terms.len() * size_of::<u32>() + longest)
    }

    fn text(&self, term: &Range<u32>) -> &[u8] {
        &self.source.as_bytes()[term.start as usize..term.end as usize]
    }

    /// The places of the terms that begin so.
    fn beginning(&self, start: &[u8]) -> Range<usize> {
        let first = self.terms.partition_point(|term| self.text(term) < start);
        first..first + self.terms[first..].partition_point(|it| self.text(it).starts_with(start))
    }

    /// The place of the term that `later` ends with, unless it was used.
    fn unused(&self, before: &Used, later: &Used) -> Option<u32> {
        let at = self.terms.binary_search_by(|term| self.text(term).cmp(&later.begun)).ok()?;
        [before, later].iter().all(|it| it.count_within(&(at..at + 1)) == 0).then_some(at as u32)
    }

    /// What some bytes add to an answer. Nothing if they repeat a term, or leave no other way.
    pub fn read(&self, before: &Used, bytes: impl IntoIterator<Item = u8>) -> Option<Used> {
        let mut later = Used { terms: Vec::new(), begun: before.begun.clone() };
        for byte in bytes {
            if byte == self.separator.as_bytes()[0] {
                let terms = vec![self.unused(before, &later)?];
                later.extend(Used { terms, begun: Vec::new() });
            } else if byte != b' ' || !later.begun.is_empty() {
                later.begun.push(byte);
            }
        }
        let open = self.beginning(&later.begun);
        (open.len() > before.count_within(&open) + later.count_within(&open)).then_some(later)
    }

    /// Whether the bytes end a new term, or the separator after one.
    pub fn ends_a_term(&self, before: &Used, bytes: impl IntoIterator<Item = u8>) -> bool {
        let later = self.read(before, bytes);
        later.is_some_and(|later| later.begun.is_empty() || self.unused(before, &later).is_some())
    }

    /// Where the first term begins that a whole list has twice.
    pub fn first_repeat(&self, text: &str) -> Option<usize> {
        let (mut seen, mut offset) = (std::collections::BTreeSet::new(), 0);
        text.split(self.separator).find_map(|term| {
            let start = offset;
            offset += term.len() + self.separator.len();
            (!seen.insert(term)).then_some(start)
        })
    }
}
