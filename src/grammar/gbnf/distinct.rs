//! Keeps the keys of a JSON object, and the items of a set, different from one another.
//!
//! No automaton can do that, so this follows the JSON beside the machine and takes tokens out of its
//! masks. The automaton marks the keys and items that count, and gives each of them one spelling.
//! The JSON is followed only from a mark to the end of its object or set, so other text may surround it.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use super::machine::{Exhausted, Machine, Position};
use super::reader::TokenReader;
use crate::TokenMask;
use crate::trie::TokenTrie;
use queuellm_text::TokenId;
use queuellm_text::calls::MARKER_BYTES;

/// What a request may hold of the entries in its open objects and sets.
pub const MAX_BYTES: usize = 384 << 10;

/// The depth of a key or item, and then its text. One that is no string ends in a comma, so no whole
/// entry begins another.
type Entry = Vec<u8>;
const DEPTH_BYTES: usize = size_of::<u32>();

/// With its place in the tree, and the copies that a mask makes of it.
fn charge(entry: &Entry) -> usize {
    64 + 4 * entry.len()
}

#[derive(Clone, Copy, PartialEq, Eq, Default)]
enum Lexeme {
    #[default]
    Outside,
    String,
    Escape,
    /// Between two quoting markers, in the bare form of JSON.
    RawString,
}

/// A place at or after the end of the committed text.
#[derive(Clone, Default)]
pub struct Cursor {
    /// Counted from the outermost object or set that has had a mark. Zero outside it.
    depth: u32,
    lexeme: Lexeme,
    /// The committed entries that are deeper than this were in brackets that have closed.
    intact: u32,
    /// The entry that is being read, if any.
    entry: Entry,
    /// The entries since the committed text.
    later: Vec<Entry>,
}

impl Cursor {
    /// A clone that allocates nothing, once it has been used.
    fn copied_from(&mut self, other: &Self) -> &mut Self {
        (self.depth, self.lexeme, self.intact) = (other.depth, other.lexeme, other.intact);
        self.entry.clone_from(&other.entry);
        self.later.clone_from(&other.later);
        self
    }
}

/// The entries of the committed text, in the objects and sets that are still open.
#[derive(Default)]
pub struct Seen {
    entries: BTreeSet<Entry>,
    bytes: usize,
    end: Cursor,
}

type Read = Result<Option<Position>, Exhausted>;

impl Seen {
    pub fn bytes(&self) -> usize {
        self.bytes + charge(&self.end.entry)
    }

    pub fn commit(&mut self, mut cursor: Cursor) {
        if cursor.intact < self.end.depth {
            let closed = self.entries.split_off(&(cursor.intact + 1).to_be_bytes()[..]);
            self.bytes -= closed.iter().map(charge).sum::<usize>();
        }
        self.bytes += cursor.later.iter().map(charge).sum::<usize>();
        self.entries.extend(cursor.later.drain(..));
        self.end = Cursor { intact: cursor.depth, ..cursor };
    }

    /// Reads on from the committed text, which ends at `from`. Nothing if the bytes are not allowed.
    pub fn follow(
        &self,
        machine: &mut Machine,
        from: Position,
        bytes: &[u8],
    ) -> Result<Option<(Position, Cursor)>, Exhausted> {
        let mut cursor = self.end.clone();
        Ok(self.read(machine, from, &mut cursor, bytes)?.map(|position| (position, cursor)))
    }

    fn read(
        &self,
        machine: &mut Machine,
        from: Position,
        cursor: &mut Cursor,
        bytes: &[u8],
    ) -> Read {
        let mut position = from;
        for &byte in bytes {
            match machine.read(position, byte)? {
                Some(next) if cursor.depth == 0 || self.scan(cursor, byte) => position = next,
                _ => return Ok(None),
            }
            if cursor.lexeme == Lexeme::Outside
                && b"[{,".contains(&byte)
                && machine.wants_distinct(position)
            {
                cursor.depth = cursor.depth.max(1);
                cursor.entry.extend(cursor.depth.to_be_bytes());
            }
        }
        Ok(self.can_differ(machine, position, cursor)?.then_some(position))
    }

    /// False if the byte ends an entry that came before.
    fn scan(&self, cursor: &mut Cursor, byte: u8) -> bool {
        let record = |entry: &mut Entry| entry.extend((!entry.is_empty()).then_some(byte));
        let is_marker = MARKER_BYTES.contains(&byte);
        match (cursor.lexeme, byte) {
            (Lexeme::RawString, _) if !is_marker => {}
            (Lexeme::String, b'"') | (Lexeme::RawString, _) => {
                record(&mut cursor.entry);
                cursor.lexeme = Lexeme::Outside;
                return self.end_entry(cursor);
            }
            (Lexeme::Outside, _) if is_marker => cursor.lexeme = Lexeme::RawString,
            (Lexeme::String, b'\\') => cursor.lexeme = Lexeme::Escape,
            (Lexeme::String | Lexeme::Escape, _) | (_, b'"') => cursor.lexeme = Lexeme::String,
            (_, b'[' | b'{') => {
                cursor.entry.clear();
                cursor.depth += 1;
            }
            (_, b',' | b':' | b']' | b'}' | ..=b' ') => {
                if cursor.entry.len() > DEPTH_BYTES {
                    cursor.entry.push(b',');
                    if !self.end_entry(cursor) {
                        return false;
                    }
                }
                if matches!(byte, b']' | b'}') {
                    let depth = cursor.depth.to_be_bytes();
                    cursor.later.retain(|entry| !entry.starts_with(&depth));
                    cursor.entry.clear();
                    cursor.depth -= 1;
                    cursor.intact = cursor.intact.min(cursor.depth);
                }
                return true;
            }
            _ => {}
        }
        record(&mut cursor.entry);
        true
    }

    fn end_entry(&self, cursor: &mut Cursor) -> bool {
        let is_new = !self.is_repeating(cursor);
        if !cursor.entry.is_empty() {
            cursor.later.push(std::mem::take(&mut cursor.entry));
        }
        is_new
    }

    /// Whether the entry that is being read begins one that came before.
    fn is_repeating(&self, cursor: &Cursor) -> bool {
        let start = &cursor.entry[..];
        if start.is_empty() {
            return false;
        }
        let mut committed =
            self.entries.range::<[u8], _>((Bound::Included(start), Bound::Unbounded));
        let next = committed.next().filter(|_| cursor.depth <= cursor.intact);
        next.into_iter().chain(&cursor.later).any(|entry| entry.starts_with(start))
    }

    /// Whether the entry that is being read can still become a new one.
    fn can_differ(
        &self,
        machine: &mut Machine,
        from: Position,
        cursor: &Cursor,
    ) -> Result<bool, Exhausted> {
        if !self.is_repeating(cursor) {
            return Ok(true);
        }
        let mut waiting = vec![(from, cursor.clone())];
        while let Some((position, cursor)) = waiting.pop() {
            let allowed = machine.next_bytes(position);
            let mut bytes = (0..=u8::MAX).filter(|&byte| allowed.contains(byte)).rev().peekable();
            // White space before an entry changes nothing, so it is read only if it must come.
            let is_before = cursor.entry.len() == DEPTH_BYTES;
            let lowest = if is_before { bytes.peek().map_or(0, |&top| top.min(b'!')) } else { 0 };
            for byte in bytes.take_while(|&byte| byte >= lowest) {
                let mut after = cursor.clone();
                if self.scan(&mut after, byte) {
                    if !self.is_repeating(&after) {
                        return Ok(true);
                    }
                    waiting.extend(machine.read(position, byte)?.map(|next| (next, after)));
                }
            }
        }
        Ok(false)
    }

    /// Takes out of the machine's mask the tokens that repeat an entry, or leave no other way.
    pub fn narrow(
        &self,
        machine: &mut Machine,
        (from, cursor): (Position, Cursor),
        TokenReader { vocabulary, markers, .. }: &TokenReader,
        mut mask: Arc<TokenMask>,
    ) -> Result<Arc<TokenMask>, Exhausted> {
        let forbid = |mask: &mut Arc<TokenMask>, token: TokenId| {
            if mask.allows(token) {
                Arc::make_mut(mask).forbid_range(&(token..=token));
            }
        };
        // A token does so by beginning an entry, which takes a comma,
        let is_first =
            self.entries.is_empty() && cursor.later.is_empty() && cursor.entry.is_empty();
        let mut after = Cursor::default();
        for &token in &vocabulary.commas[usize::from(is_first)] {
            if mask.allows(token)
                && self
                    .read(machine, from, after.copied_from(&cursor), vocabulary.spelling(token))?
                    .is_none()
            {
                forbid(&mut mask, token);
            }
        }
        // by being the marker that quotes one,
        for &(token, byte) in markers {
            if mask.allows(token)
                && self.read(machine, from, after.copied_from(&cursor), &[byte])?.is_none()
            {
                forbid(&mut mask, token);
            }
        }
        // or by going on with one that repeats so far.
        let trie = &vocabulary.trie;
        let mut waiting =
            Vec::from_iter(self.is_repeating(&cursor).then_some((TokenTrie::ROOT, from, cursor)));
        let may_have_twins = !waiting.is_empty();
        while let Some((node, position, cursor)) = waiting.pop() {
            let (allowed, children) = (machine.next_bytes(position), trie.children(node));
            for (child, &byte) in children.clone().zip(trie.bytes(children)) {
                if allowed.contains(byte) {
                    let mut after = cursor.clone();
                    match self.read(machine, position, &mut after, &[byte])? {
                        Some(next) => waiting
                            .extend(self.is_repeating(&after).then_some((child, next, after))),
                        None => trie.tokens_from(child).for_each(|token| forbid(&mut mask, token)),
                    }
                }
            }
        }
        for &(token, twin) in trie.twins().iter().filter(|_| may_have_twins) {
            if !mask.allows(token) {
                forbid(&mut mask, twin);
            }
        }
        Ok(mask)
    }
}
