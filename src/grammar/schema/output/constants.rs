//! Given values, as a trie of their texts.

use super::assembler::{DEAD, ONCE};
use super::characters::escape;
use super::{Spacing, Writer};
use crate::gbnf::automaton::{Edge, NodeId, RETURN};
use crate::schema::json::{Json, Kind, Number};
use crate::schema::keywords::Count;
use crate::schema::meter::{List, Meter, Result, refuse};

/// Stands in a text where white space may come. UTF-8 has no such byte.
const GAP: u8 = 0xFF;

pub fn write_key(name: &str, spacing: Spacing, bytes: &mut List<u8>) -> Result<()> {
    let is_plain = |letter: char| letter.is_alphanumeric() || "_-.$@".contains(letter);
    if spacing.is_bare() && !name.is_empty() && name.chars().all(is_plain) {
        return bytes.extend(name.bytes());
    }
    write_string(name, spacing, bytes)
}

fn write_string(text: &str, spacing: Spacing, bytes: &mut List<u8>) -> Result<()> {
    if let Spacing::Bare(quote) = spacing {
        return bytes.extend([quote].into_iter().chain(text.bytes()).chain([quote]));
    }
    bytes.push(b'"')?;
    for character in text.chars() {
        match escape(character) {
            Some(escape) => bytes.extend(escape.bytes())?,
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes())?,
        }
    }
    bytes.extend(*b"\"")
}

/// Whether every reader takes its plain spelling for the number as it was written.
fn is_ordinary(number: &Number) -> bool {
    number.exact.digits.len() <= 15 && (-20..15).contains(&number.exact.exponent)
}

/// The texts of values, end to end.
pub struct Texts {
    bytes: List<u8>,
    spans: List<(u32, u32)>,
    spacing: Spacing,
    meter: Meter,
}

impl Texts {
    pub fn new(spacing: Spacing, meter: &Meter) -> Self {
        Self { bytes: meter.list(), spans: meter.list(), spacing, meter: meter.clone() }
    }

    /// `unique` is the place of a `uniqueItems` that needs the value to have one spelling.
    pub fn add(&mut self, value: &Json, unique: Option<u32>) -> Result<()> {
        let start = self.bytes.len() as u32;
        self.write(value)?;
        let end = self.bytes.len() as u32;
        self.spans.push((start, end))?;
        match (&value.kind, unique) {
            (Kind::Number(number), Some(at)) if !is_ordinary(number) => {
                refuse(at, "\"uniqueItems\" is not supported over numbers of more than 15 digits")
            }
            (Kind::Number(number), None) if is_ordinary(number) => {
                self.bytes.extend(number.text.bytes())?;
                self.spans.extend([(end, self.bytes.len() as u32)])
            }
            _ => Ok(()),
        }
    }

    fn write(&mut self, value: &Json) -> Result<()> {
        match &value.kind {
            Kind::Null => self.bytes.extend(*b"null"),
            Kind::Bool(value) => self.bytes.extend(value.to_string().bytes()),
            Kind::Number(number) if is_ordinary(number) => {
                self.bytes.extend(number.exact.plain().bytes())
            }
            Kind::Number(number) => self.bytes.extend(number.text.bytes()),
            Kind::String(text) => write_string(text, self.spacing, &mut self.bytes),
            Kind::Array(items) => self.write_all(*b"[]", items.iter().map(|item| (None, item))),
            Kind::Object(_) => {
                let members = value.members_as_written(&self.meter)?;
                self.write_all(*b"{}", members.iter().map(|it| (Some(&*it.name), &it.value)))
            }
        }
    }

    fn write_all<'a>(
        &mut self,
        [open, close]: [u8; 2],
        members: impl Iterator<Item = (Option<&'a str>, &'a Json)>,
    ) -> Result<()> {
        let gap = (self.spacing == Spacing::Flexible).then_some(GAP);
        let after_separator = gap.or((self.spacing == Spacing::Spaced).then_some(b' '));
        self.bytes.extend([open].into_iter().chain(gap))?;
        for (index, (name, value)) in members.enumerate() {
            if index > 0 {
                self.bytes.extend([b','].into_iter().chain(after_separator))?;
            }
            if let Some(name) = name {
                write_key(name, self.spacing, &mut self.bytes)?;
                self.bytes.extend(gap.into_iter().chain([b':']).chain(after_separator))?;
            }
            self.write(value)?;
            self.bytes.extend(gap)?;
        }
        self.bytes.extend([close])
    }

    /// Sorted, and each once.
    pub fn sorted(&self) -> Result<List<&[u8]>> {
        let texts =
            self.spans.iter().map(|&(start, end)| &self.bytes[start as usize..end as usize]);
        Ok(self.meter.collect(texts)?.into_set())
    }
}

impl Writer<'_> {
    /// Reads any of the texts, and returns.
    pub(super) fn trie(&mut self, texts: &Texts) -> Result<NodeId> {
        let texts = texts.sorted()?;
        if texts.is_empty() {
            return Ok(DEAD);
        }
        let root = self.out.allot()?;
        let mut waiting = self.meter.collect([(&texts[..], 0, root)])?;
        while let Some((group, depth, id)) = waiting.pop() {
            self.meter.work(group.len())?;
            let (ended, longer) = group.split_at(usize::from(group[0].len() == depth));
            let (mut edges, mut others) = (self.meter.list(), self.meter.list());
            others.extend(ended.iter().map(|_| RETURN))?;
            for child in longer.chunk_by(|a, b| a[depth] == b[depth]) {
                let next = match child {
                    [only] if only.len() == depth + 1 => RETURN,
                    _ => self.out.allot()?,
                };
                waiting.extend((next != RETURN).then_some((child, depth + 1, next)))?;
                match child[0][depth] {
                    GAP => {
                        others.push(self.out.call(self.space, Count { min: 0, ..ONCE }, next)?)?
                    }
                    byte => edges.push(Edge { low: byte, high: byte, next })?,
                };
            }
            if others.is_empty() {
                self.out.set_branch(id, &edges)?;
            } else {
                others.push(self.out.branch(&edges)?)?;
                self.out.set_fork(id, &others)?;
            }
        }
        Ok(root)
    }
}
