//! JSON that is produced as it is written out.
//!
//! With log-probabilities, an answer's text is tens of times larger than the answer. It never
//! exists whole, so it needs no share of the budget.

use std::borrow::Cow;
use std::iter::{from_fn, once};

use serde::Serialize;

/// A long string is escaped this much at a time.
const TEXT_STEP: usize = 512;
/// Pieces are joined up to about this size.
const BLOCK_BYTES: usize = 4096;

type Piece = Cow<'static, str>;

pub struct Json<'a>(Box<dyn Iterator<Item = Piece> + Send + 'a>);

impl<'a> Json<'a> {
    /// A small value.
    pub fn of(value: impl Serialize) -> Self {
        Self(Box::new(once(serialize(&value).into())))
    }

    /// Text that is JSON already.
    pub fn raw(mut text: &'a str) -> Self {
        Self(Box::new(from_fn(move || {
            let step;
            (step, text) = text.split_at(text.floor_char_boundary(TEXT_STEP));
            (!step.is_empty()).then(|| step.to_owned().into())
        })))
    }

    pub fn object(members: Vec<(&'static str, Self)>) -> Self {
        Self::map(members.into_iter())
    }

    pub fn map<K: Serialize>(members: impl Iterator<Item = (K, Self)> + Send + 'a) -> Self {
        let member = |(key, value): (K, Self)| value.between(serialize(&key) + ":", "");
        Self::joined(members.map(member)).between("{", "}")
    }

    pub fn list(entries: impl Iterator<Item = Self> + Send + 'a) -> Self {
        Self::joined(entries).between("[", "]")
    }

    /// Texts that follow each other, as the events of a stream do.
    pub fn sequence(parts: impl Iterator<Item = Self> + Send + 'a) -> Self {
        Self(Box::new(parts.flat_map(|part| part.0)))
    }

    pub fn string(text: &'a str) -> Self {
        Self::concatenation(once(text.into()))
    }

    /// One string, from its parts.
    pub fn concatenation(parts: impl Iterator<Item = Cow<'a, str>> + Send + 'a) -> Self {
        let escaped = |part: Cow<'a, str>| {
            let mut done = 0;
            from_fn(move || {
                let end = part.floor_char_boundary(done + TEXT_STEP);
                let step = &part[std::mem::replace(&mut done, end)..end];
                let quoted = (!step.is_empty()).then(|| serialize(&step))?;
                Some(quoted[1..quoted.len() - 1].to_owned().into())
            })
        };
        Self(Box::new(parts.flat_map(escaped))).between("\"", "\"")
    }

    pub fn between(self, before: impl Into<Piece>, after: &'static str) -> Self {
        Self(Box::new(once(before.into()).chain(self.0).chain(once(after.into()))))
    }

    /// The text, a few KiB at a time.
    pub fn blocks(mut self) -> Box<dyn Iterator<Item = String> + Send + 'a> {
        Box::new(from_fn(move || {
            let mut block = String::new();
            while block.len() < BLOCK_BYTES
                && let Some(piece) = self.0.next()
            {
                block += &piece;
            }
            (!block.is_empty()).then_some(block)
        }))
    }

    fn joined(entries: impl Iterator<Item = Self> + Send + 'a) -> Self {
        let after_comma = |(index, entry): (usize, Self)| {
            (index > 0).then_some(Piece::from(",")).into_iter().chain(entry.0)
        };
        Self(Box::new(entries.enumerate().flat_map(after_comma)))
    }
}

fn serialize(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("plain data is always valid JSON")
}
