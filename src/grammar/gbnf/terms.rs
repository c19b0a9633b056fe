//! The terms that can come next: the texts from a position up to where alternatives meet again.
//!
//! A term ends before the spaces that follow it, and before free text, which is a class or a token
//! literal. It does not end between two letters. A comma or the like before a space is a term too.

use super::automaton::{ACCEPT, NodeId};
use super::machine::{Exhausted, Machine, Position};
use crate::trie::TokenTrie;
use crate::{Spelling, Vocabulary};
use queuellm_text::TokenId;

/// A longer term counts as several.
const MOST_TERM_BYTES: usize = 256;
/// Optional white space is followed only this far, since it may have no end.
const MOST_BLANKS: u8 = 2;
/// The places that one listing visits, for each term that it may give.
const STEPS_PER_TERM: usize = 2 * MOST_TERM_BYTES;
/// The longest text of a grammar that is taken for a list.
pub const MOST_TEXT_BYTES: usize = 1024;

/// Terms in the order of their bytes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct NextTerms {
    pub texts: Vec<Vec<u8>>,
    /// They are only the first ones.
    pub has_more: bool,
    /// Free text may come in place of a term.
    pub has_free_text: bool,
}

/// What a list of distinct terms has left. Any other grammar has everything.
pub trait Remaining {
    fn has_start(&self, text: &[u8]) -> bool;
    fn has_term(&self, text: &[u8]) -> bool;
}

#[derive(Clone, Copy)]
struct Cursor {
    position: Position,
    last: u8,
    /// The white space at the end of its text.
    blanks: u8,
    /// Its text is not all white space.
    has_text: bool,
    /// Nor is it all white space and punctuation.
    has_word: bool,
    /// A term ends here, or ended a byte before.
    is_end: bool,
    follows_end: bool,
}

/// Whether a node reads what comes after a term.
fn is_outside(machine: &Machine, node: NodeId) -> bool {
    let automaton = machine.automaton();
    node == ACCEPT || automaton.is_free(node) || automaton.term_starts.binary_search(&node).is_ok()
}

/// The position with only some of its items. Nothing if it has none of them.
fn narrow(
    machine: &mut Machine,
    position: Position,
    keeps: impl Fn(&Machine, NodeId) -> bool,
) -> Result<Option<Position>, Exhausted> {
    let count = machine.open_items(position).filter(|it| keeps(machine, it.node)).count();
    if count == 0 || count == machine.open_items(position).count() {
        return Ok((count > 0).then_some(position));
    }
    let kept = Vec::from_iter(machine.open_items(position).filter(|it| keeps(machine, it.node)));
    machine.close(&kept).map(Some)
}

/// The position at which the text no longer goes on into a longer term.
pub fn after_term(machine: &mut Machine, position: Position) -> Result<Position, Exhausted> {
    Ok(narrow(machine, position, is_outside)?.unwrap_or(position))
}

/// Whether a term that has `last` as its last byte can be left at a position.
fn can_leave(machine: &Machine, position: Position, last: u8) -> bool {
    let automaton = machine.automaton();
    let goes_on_with_word = |node| {
        last.is_ascii_alphabetic()
            && automaton.reads_bytes(node)
            && automaton.ranges(node).all(|(low, high)| low == high && low.is_ascii_alphabetic())
    };
    machine
        .open_items(position)
        .any(|it| is_outside(machine, it.node) && !goes_on_with_word(it.node))
}

impl Cursor {
    fn new(position: Position) -> Self {
        let [has_text, has_word, is_end, follows_end] = [false; 4];
        Self { position, last: 0, blanks: 0, has_text, has_word, is_end, follows_end }
    }

    /// The position from which the same term goes on.
    fn inside(self, machine: &mut Machine) -> Result<Option<Position>, Exhausted> {
        if self.has_text && can_leave(machine, self.position, self.last) {
            return narrow(machine, self.position, |machine, node| !is_outside(machine, node));
        }
        narrow(machine, self.position, |machine, node| !machine.automaton().is_free(node))
    }

    /// `inside` is from [`Cursor::inside`].
    fn read(
        self,
        machine: &mut Machine,
        inside: Position,
        byte: u8,
    ) -> Result<Option<Self>, Exhausted> {
        let is_blank = byte.is_ascii_whitespace();
        let is_padding =
            is_blank && self.blanks >= MOST_BLANKS && machine.next_bytes(inside).only().is_none();
        if is_padding || byte == b' ' && self.has_text && !self.has_word {
            return Ok(None);
        }
        let Some(position) = machine.read(inside, byte)? else { return Ok(None) };
        let mut next = Self {
            position,
            last: byte,
            blanks: if is_blank { self.blanks.saturating_add(1) } else { 0 },
            has_text: self.has_text || !is_blank,
            has_word: self.has_word || !is_blank && !b",;:.!?".contains(&byte),
            is_end: false,
            follows_end: self.is_end,
        };
        next.is_end = next.ends_a_term(machine)?;
        Ok(Some(next))
    }

    fn ends_a_term(self, machine: &mut Machine) -> Result<bool, Exhausted> {
        if !self.has_text {
            return Ok(machine.accepts(self.position));
        }
        let is_left = can_leave(machine, self.position, self.last);
        if is_left || self.last == b' ' {
            return Ok(is_left && !(self.last == b' ' && self.follows_end));
        }
        let spaced = machine.read(self.position, b' ')?;
        Ok(spaced.is_some_and(|spaced| !self.has_word || can_leave(machine, spaced, b' ')))
    }

    fn after(
        machine: &mut Machine,
        from: Position,
        text: &[u8],
    ) -> Result<Option<Self>, Exhausted> {
        let mut cursor = Self::new(from);
        for &byte in text {
            let Some(inside) = cursor.inside(machine)? else { return Ok(None) };
            let Some(next) = cursor.read(machine, inside, byte)? else { return Ok(None) };
            cursor = next;
        }
        Ok(Some(cursor))
    }
}

/// At most `limit` of the terms that begin with `begun`.
pub fn list(
    machine: &mut Machine,
    from: Position,
    (begun, limit): (&[u8], usize),
    remaining: &impl Remaining,
) -> Result<NextTerms, Exhausted> {
    let (mut found, mut text) = (NextTerms::default(), begun.to_vec());
    let first = Cursor::after(machine, from, begun)?;
    let mut waiting = Vec::from_iter(first.map(|cursor| (cursor, begun.len())));
    let mut steps_left = (limit + 1) * STEPS_PER_TERM;
    while let Some((cursor, length)) = waiting.pop() {
        text.truncate(length.saturating_sub(1));
        text.extend((length > 0).then_some(cursor.last));
        if !remaining.has_start(&text) {
            continue;
        }
        let is_free = |node| machine.automaton().is_free(node);
        if !cursor.has_text && machine.open_items(cursor.position).any(|it| is_free(it.node)) {
            return Ok(NextTerms { has_free_text: true, ..NextTerms::default() });
        }
        let is_cut = !cursor.is_end && length >= MOST_TERM_BYTES && str::from_utf8(&text).is_ok();
        let is_term = is_cut || cursor.is_end && remaining.has_term(&text);
        steps_left -= 1;
        if steps_left == 0 || is_term && found.texts.len() == limit {
            return Ok(NextTerms { has_more: true, ..found });
        }
        found.texts.extend(is_term.then(|| text.clone()));
        let Some(inside) = cursor.inside(machine)?.filter(|_| !is_cut) else { continue };
        let earlier = waiting.len();
        for byte in machine.next_bytes(inside).iter() {
            waiting.extend(cursor.read(machine, inside, byte)?.map(|next| (next, length + 1)));
        }
        waiting[earlier..].reverse();
    }
    Ok(found)
}

/// The tokens that take a term's spelling further, once `spelled` of it has been written.
pub fn tokens_within(
    machine: &mut Machine,
    from: Position,
    (spelling, spelled): (Spelling, &[u8]),
    vocabulary: &Vocabulary,
) -> Result<Vec<TokenId>, Exhausted> {
    let (trie, mut tokens) = (&vocabulary.trie, Vec::new());
    let Some(begun) = spelling.undo(spelled) else { return Ok(tokens) };
    let first = Cursor::after(machine, from, &begun)?;
    let lacks_space = spelling.adds_space && spelled.is_empty();
    let mut waiting = Vec::from_iter(first.map(|cursor| (TokenTrie::ROOT, cursor, lacks_space)));
    while let Some((node, cursor, lacks_space)) = waiting.pop() {
        let Some(inside) = cursor.inside(machine)? else { continue };
        let (allowed, children) = (machine.next_bytes(inside), trie.children(node));
        for (child, &byte) in children.clone().zip(trie.bytes(children)) {
            let is_first = !cursor.has_text && !byte.is_ascii_whitespace();
            let next = match if is_first { spelling.case.undo(byte) } else { Some(byte) } {
                _ if lacks_space => (byte == b' ').then_some(cursor),
                Some(own) if allowed.contains(own) => cursor.read(machine, inside, own)?,
                _ => None,
            };
            let Some(next) = next else { continue };
            tokens.extend(trie.token(child));
            if !trie.children(child).is_empty() {
                waiting.push((child, next, false));
            }
        }
    }
    tokens.sort_unstable();
    let twins = trie.twins().iter().filter(|(token, _)| tokens.binary_search(token).is_ok());
    let twins = Vec::from_iter(twins.map(|&(_, twin)| twin));
    tokens.extend(twins);
    Ok(tokens)
}

/// The whole text that follows `after` in the order of their bytes. One that is longer than
/// [`MOST_TEXT_BYTES`] is cut a byte after that.
pub fn text_after(
    machine: &mut Machine,
    start: Position,
    after: &[u8],
) -> Result<Option<Vec<u8>>, Exhausted> {
    let (mut text, mut path) = (after.to_vec(), vec![start]);
    for &byte in after {
        let Some(next) = machine.read(path[path.len() - 1], byte)? else { return Ok(None) };
        path.push(next);
    }
    let mut tried = None;
    while let Some(&here) = path.last() {
        let Some(byte) = machine.next_bytes(here).iter().find(|&byte| Some(byte) > tried) else {
            tried = text.pop();
            path.pop();
            continue;
        };
        let Some(next) = machine.read(here, byte)? else { return Ok(None) };
        text.push(byte);
        path.push(next);
        tried = None;
        if machine.accepts(next) || text.len() > MOST_TEXT_BYTES {
            return Ok(Some(text));
        }
    }
    Ok(None)
}
