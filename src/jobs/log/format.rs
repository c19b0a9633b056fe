//! A log's entries, and what they add up to. `docs/batch.md` gives the layout.

use std::collections::HashMap;
use std::io::BufRead;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::journal::format::{Heading, Records};
use crate::journal::{Opening, Problem, Record};
use queuellm_text::date::Date;

pub const HEADING: Heading = Heading { magic: "queuellm-log ", version: 1 };

/// Names a journal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Key(pub u128);

impl From<Key> for String {
    fn from(key: Key) -> Self {
        format!("{:032x}", key.0)
    }
}

impl TryFrom<String> for Key {
    type Error = std::num::ParseIntError;

    fn try_from(digits: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&digits, 16).map(Self)
    }
}

/// The numbers are offsets: each is where the same journal's previous entry begins.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// What chat templates take for today. It is the first entry.
    Date(Option<Date>),
    Begin(Key, Box<Opening>),
    Add(u64, Record),
    Remove(u64),
}

/// Where a journal lies in the log, and how much it holds.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Chain {
    /// The offsets of its first and last entries.
    pub first: u64,
    pub last: u64,
    bytes: u64,
    pub prompt: usize,
    pub scores: usize,
    pub tokens: usize,
}

#[derive(Debug, Default, PartialEq)]
pub struct Index {
    pub date: Option<Date>,
    pub chains: HashMap<Key, Chain>,
    /// What the entries of those journals take.
    pub live_bytes: u64,
    /// The end of the last whole entry.
    pub end: u64,
}

impl Index {
    /// Reads a log up to its first line that is not whole. It passes over a journal that `is_wanted`
    /// refuses at its first entry's offset, and shows `visit` the entries of the others.
    pub fn scan(
        source: impl BufRead,
        is_wanted: impl Fn(&Self, Key, u64) -> bool,
        mut visit: impl FnMut(Key, Entry) -> Result<(), Problem>,
    ) -> Result<Self, Problem> {
        let mut entries = Records::new(source, HEADING)?;
        let mut index = Self { date: read_date(&mut entries)?, ..Self::default() };
        // By the offset of each journal's last entry.
        let mut keys = HashMap::new();
        loop {
            let start = entries.offset;
            index.end = start;
            let key = match entries.read()? {
                None => return Ok(index),
                Some(Entry::Date(_)) => return Err(Problem::Damaged("it has two dates")),
                Some(entry @ Entry::Begin(key, _)) => {
                    is_wanted(&index, key, start).then_some((key, entry))
                }
                Some(entry @ (Entry::Add(previous, _) | Entry::Remove(previous))) => {
                    keys.get(&previous).map(|&key| (key, entry))
                }
            };
            let Some((key, entry)) = key else { continue };
            index.chains.get(&key).inspect(|chain| _ = keys.remove(&chain.last));
            index.add(key, &entry, start..entries.offset);
            keys.extend(index.chains.contains_key(&key).then_some((start, key)));
            visit(key, entry)?;
        }
    }

    /// Counts an entry of the journal `key`, which lies at `place`.
    pub fn add(&mut self, key: Key, entry: &Entry, place: Range<u64>) {
        self.end = place.end;
        if matches!(entry, Entry::Begin(..) | Entry::Remove(_)) {
            self.live_bytes -= self.chains.remove(&key).map_or(0, |chain| chain.bytes);
        }
        if matches!(entry, Entry::Remove(_)) {
            return;
        }
        let chain =
            self.chains.entry(key).or_insert(Chain { first: place.start, ..Chain::default() });
        chain.last = place.start;
        chain.bytes += place.end - place.start;
        self.live_bytes += place.end - place.start;
        match entry {
            Entry::Add(_, Record::Prompt(tokens)) => chain.prompt += tokens.len(),
            Entry::Add(_, Record::Scores(scores)) => chain.scores += scores.len(),
            Entry::Add(_, Record::Tokens(tokens)) => chain.tokens += tokens.len(),
            _ => {}
        }
    }
}

pub fn read_date(entries: &mut Records<impl BufRead>) -> Result<Option<Date>, Problem> {
    match entries.read()? {
        Some(Entry::Date(date)) => Ok(date),
        _ => Err(Problem::Damaged("it has no date")),
    }
}
