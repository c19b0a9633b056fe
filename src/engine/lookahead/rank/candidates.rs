//! Candidates, and the tokens of their spellings in the order of a trie.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::invalid;
use crate::Refusal;
use crate::lookahead::DEEPEST;
use crate::shared::Shared;
use queuellm_base::memory::{KIB, Reservation};
use queuellm_base::show::quoted;
use queuellm_grammar::{MOST_TEXT_BYTES, Spelling};
use queuellm_text::TokenId;

/// Texts, one after another.
#[derive(Debug, Default)]
pub struct Candidates {
    text: String,
    ends: Vec<usize>,
}

pub type Reserved = (Arc<Candidates>, Reservation);

#[allow(clippy::len_without_is_empty, reason = "callers match on the count")]
impl Candidates {
    pub fn push(&mut self, text: &str) {
        self.text += text;
        self.ends.push(self.text.len());
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, index: usize) -> &str {
        &self.text[index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn bytes(&self) -> u64 {
        (self.text.len() + size_of_val(&self.ends[..])) as u64
    }

    pub fn shrink_to_fit(&mut self) {
        self.text.shrink_to_fit();
        self.ends.shrink_to_fit();
    }
}

/// One spelling of one candidate.
pub struct Entry {
    start: u32,
    pub candidate: u32,
    pub length: u8,
    /// Its place among the spellings. The first is the text as it is written.
    spelling: u8,
}

pub struct SpelledCandidates {
    pub texts: Arc<Candidates>,
    tokens: Vec<TokenId>,
    /// In the order of their tokens, so those that begin alike are together.
    pub entries: Vec<Entry>,
    /// For each candidate, the entry that has it as it is written.
    pub written: Vec<u32>,
    /// In tokens.
    pub longest: usize,
    pub memory: Reservation,
}

fn tokens_of<'a>(entry: &Entry, tokens: &'a [TokenId]) -> &'a [TokenId] {
    &tokens[entry.start as usize..][..entry.length.into()]
}

impl SpelledCandidates {
    pub fn tokens(&self, entry: u32) -> &[TokenId] {
        tokens_of(&self.entries[entry as usize], &self.tokens)
    }

    pub fn token_count(&self) -> usize {
        self.tokens.len()
    }

    /// Of some entries that share `depth` tokens: those that end there, and those that go on.
    pub fn split(&self, entries: &Range<u32>, depth: u32) -> [Range<u32>; 2] {
        let ends = |entry: &Entry| u32::from(entry.length) == depth;
        let middle = entries.start + self.slice(entries).partition_point(ends) as u32;
        [entries.start..middle, middle..entries.end]
    }

    /// Those of them that go on, by their next token.
    pub fn branches(
        &self,
        entries: &Range<u32>,
        depth: u32,
    ) -> impl Iterator<Item = (TokenId, Range<u32>)> {
        let [_, mut rest] = self.split(entries, depth);
        let next = move |entry: &Entry| tokens_of(entry, &self.tokens)[depth as usize];
        std::iter::from_fn(move || {
            let (first, token) = (rest.start, next(self.slice(&rest).first()?));
            rest.start += self.slice(&rest).partition_point(|entry| next(entry) == token) as u32;
            Some((token, first..rest.start))
        })
    }

    fn slice(&self, entries: &Range<u32>) -> &[Entry] {
        &self.entries[entries.start as usize..entries.end as usize]
    }
}

/// The spelled texts of a grammar, for as long as some request ranks them.
#[derive(Default)]
pub struct CandidateCache(Mutex<Vec<(Vec<Spelling>, Weak<SpelledCandidates>)>>);

impl CandidateCache {
    /// Others wait while it makes them.
    pub(super) fn get_or_make(
        &self,
        spellings: &[Spelling],
        make: impl FnOnce() -> Result<Arc<SpelledCandidates>, Refusal>,
    ) -> Result<Arc<SpelledCandidates>, Refusal> {
        let mut known = self.0.lock();
        known.retain(|(_, list)| list.strong_count() > 0);
        if let Some(list) = known.iter().find(|it| it.0 == spellings).and_then(|it| it.1.upgrade())
        {
            return Ok(list);
        }
        make().inspect(|list| known.push((spellings.to_vec(), Arc::downgrade(list))))
    }
}

impl Shared {
    /// Reserves for lists that hold `bytes` and may be about to double.
    pub(super) fn keep_ahead(&self, memory: &mut Reservation, bytes: u64) -> Result<(), Refusal> {
        let needed = 3 * bytes + 16 * KIB;
        if needed > memory.bytes() {
            let work = || "these candidates".into();
            self.check_fits(needed, work)?;
            memory.absorb(
                self.reserve_for("these candidates", needed + needed / 8 - memory.bytes())?,
            );
        }
        Ok(())
    }

    /// `field` is where the texts come from.
    pub(super) fn spell(
        &self,
        (texts, text_memory): Reserved,
        field: &'static str,
        spellings: &[Spelling],
    ) -> Result<Arc<SpelledCandidates>, Refusal> {
        let (tokenizer, vocab) = (&self.processor.tokenizer, self.processor.vocab);
        let _working = self.reserve_for("tokenizing", tokenizer.encoding_bytes(MOST_TEXT_BYTES))?;
        let encode = |text: Vec<u8>| {
            let tokens = tokenizer.encode_fragment(str::from_utf8(&text).ok()?).ok()?;
            let is_known = tokens.iter().all(|&token| (token as usize) < vocab);
            (is_known && (1..=DEEPEST).contains(&tokens.len())).then_some(tokens)
        };
        let (mut tokens, mut entries, mut memory) = (Vec::new(), Vec::new(), self.ledger.empty());
        let bytes = |tokens: &[TokenId], entries: &[Entry]| {
            (size_of_val(tokens) + size_of_val(entries)) as u64
        };
        for (candidate, text) in (0..).zip(texts.iter()) {
            self.keep_ahead(&mut memory, bytes(&tokens, &entries))?;
            for (spelling, way) in (0..).zip(spellings) {
                match way.apply(text.as_bytes()).and_then(encode) {
                    Some(own) => {
                        let (start, length) = (tokens.len() as u32, own.len() as u8);
                        entries.push(Entry { start, candidate, length, spelling });
                        tokens.extend(own);
                    }
                    None if spelling > 0 => {}
                    None => {
                        let text = quoted(text);
                        let problem =
                            format!("must have texts of 1 to {DEEPEST} tokens, unlike {text}");
                        return Err(invalid(field, problem));
                    }
                }
            }
        }
        entries.sort_unstable_by_key(|it| (tokens_of(it, &tokens), it.spelling, it.candidate));
        // "Polish" is no spelling of "polish" if it is a candidate itself.
        entries.dedup_by(|later, first| {
            later.spelling > 0 && tokens_of(later, &tokens) == tokens_of(first, &tokens)
        });
        tokens.shrink_to_fit();
        entries.shrink_to_fit();
        let mut written = vec![0; texts.len()];
        for (index, entry) in (0..).zip(&entries).filter(|it| it.1.spelling == 0) {
            written[entry.candidate as usize] = index;
        }
        memory.shrink(bytes(&tokens, &entries) + size_of_val(&written[..]) as u64);
        memory.absorb(text_memory);
        let longest = entries.iter().map(|entry| entry.length.into()).max().unwrap_or(0);
        Ok(Arc::new(SpelledCandidates { texts, tokens, entries, written, longest, memory }))
    }
}
