//! Byte-pair encoding of one word, over token ids.
//!
//! The `tokenizers` crate's model keeps every token as two strings and loads every merge as two
//! more, which for a large vocabulary is much of a small budget. Tests hold this one to its output.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::TokenId;
use super::vocabulary::{Alphabet, Kind, Vocabulary};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::quoted;

/// Which neighbours merge first: the lowest rank, and of equals the leftmost.
pub enum Ranks {
    /// A list of merges, as the rank and the result of each pair.
    Pairs(FxHashMap<(TokenId, TokenId), (u32, TokenId)>),
    /// SentencePiece merges any neighbours that together spell a piece. A rank for each id.
    Pieces(Vec<u32>),
    /// tiktoken does the same, and a piece's rank is its id.
    Ids,
}

impl Ranks {
    pub fn from_scores(scores: &[f32]) -> Self {
        // Flipping these bits makes integers ascend as the floats descend.
        let rank = |score: &f32| match score.to_bits() {
            bits if score.is_sign_negative() => bits,
            bits => bits ^ (u32::MAX >> 1),
        };
        Self::Pieces(scores.iter().map(rank).collect())
    }
}

/// Builds [`Ranks::Pairs`] from merges in order, keeping none of their text.
pub struct MergeList<'a> {
    vocabulary: &'a Vocabulary,
    pairs: FxHashMap<(TokenId, TokenId), (u32, TokenId)>,
    next_rank: u32,
    joined: String,
    scratch: Vec<u8>,
}

impl<'a> MergeList<'a> {
    pub fn new(vocabulary: &'a Vocabulary, count: usize) -> Self {
        let pairs = FxHashMap::with_capacity_and_hasher(count, Default::default());
        Self { vocabulary, pairs, next_rank: 0, joined: String::new(), scratch: Vec::new() }
    }

    /// A merge written as two tokens with a space between.
    pub fn push_line(&mut self, line: &str) -> Result<()> {
        if line.starts_with("#version") {
            return Ok(());
        }
        let (left, right) = line
            .split_once(' ')
            .ok_or_else(|| bad_input!("merge {} is not a pair of tokens", self.next_rank))?;
        self.push(left, right)
    }

    pub fn push(&mut self, left: &str, right: &str) -> Result<()> {
        self.joined.clear();
        self.joined.extend([left, right]);
        let [Some(left), Some(right), Some(merged)] = [left, right, &self.joined]
            .map(|spelling| self.vocabulary.spelled(spelling, &mut self.scratch))
        else {
            return Err(bad_input!(
                "the merge of {} and {} uses a token that the vocabulary lacks",
                quoted(left),
                quoted(right)
            ));
        };
        self.pairs.insert((left, right), (self.next_rank, merged));
        self.next_rank += 1;
        Ok(())
    }

    pub fn finish(self) -> Ranks {
        Ranks::Pairs(self.pairs)
    }
}

pub struct Bpe {
    pub ranks: Ranks,
    /// A word that is a token is taken whole, whether or not merges lead to it.
    pub whole_words: bool,
    /// Stands for what has no token, which is otherwise left out.
    pub unknown: Option<TokenId>,
}

/// A node of a linked list, kept at the index of its first byte.
#[derive(Clone, Copy)]
struct Symbol {
    id: TokenId,
    previous: u32,
    next: u32,
}

const NONE: u32 = u32::MAX;
const UNUSED: Symbol = Symbol { id: NONE, previous: NONE, next: NONE };

/// Buffers that one word leaves for the next.
#[derive(Default)]
pub struct Scratch {
    symbols: Vec<Symbol>,
    /// The rank and the left symbol of each possible merge. Entries go stale as neighbours merge.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
}

impl Bpe {
    /// Appends the tokens of a word, which must be shorter than 4 GiB.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        word: &str,
        Scratch { symbols, queue }: &mut Scratch,
        tokens: &mut Vec<TokenId>,
    ) {
        if let Some(id) = self.whole_words.then(|| vocabulary.piece(word.as_bytes())).flatten() {
            tokens.push(id);
            return;
        }
        let first = self.link_letters(vocabulary, word, symbols);
        let merge_at = |symbols: &[Symbol], left| self.merge_at(vocabulary, word, symbols, left);
        let candidate = |symbols: &[Symbol], left| {
            merge_at(symbols, left).map(|(rank, _)| Reverse((rank, left)))
        };
        queue.extend((0..word.len() as u32).filter_map(|left| candidate(symbols, left)));
        while let Some(Reverse((rank, left))) = queue.pop() {
            let Some((_, id)) = merge_at(symbols, left).filter(|merge| merge.0 == rank) else {
                continue;
            };
            let Symbol { previous, next: right, .. } = symbols[left as usize];
            let next = std::mem::replace(&mut symbols[right as usize], UNUSED).next;
            symbols[left as usize] = Symbol { id, previous, next };
            if let Some(following) = symbols.get_mut(next as usize) {
                following.previous = left;
            }
            queue.extend([previous, left].into_iter().filter_map(|left| candidate(symbols, left)));
        }
        let mut at = first;
        while let Some(symbol) = symbols.get(at as usize) {
            tokens.push(symbol.id);
            at = symbol.next;
        }
    }

    /// Makes a symbol of each byte or character, and returns the index of the first.
    fn link_letters(&self, vocabulary: &Vocabulary, word: &str, symbols: &mut Vec<Symbol>) -> u32 {
        symbols.clear();
        symbols.resize(word.len(), UNUSED);
        let (mut first, mut last) = (NONE, NONE);
        let by_character = vocabulary.alphabet() == Alphabet::SentencePiece;
        let fused = self.unknown.filter(|_| by_character);
        let mut append = |at: usize, id: TokenId| {
            match symbols.get_mut(last as usize) {
                Some(before) if before.id == id && Some(id) == fused => return,
                Some(before) => before.next = at as u32,
                None => first = at as u32,
            }
            symbols[at] = Symbol { id, previous: last, next: NONE };
            last = at as u32;
        };
        for (at, letter) in word.char_indices() {
            let bytes = &word.as_bytes()[at..at + letter.len_utf8()];
            if by_character && let Some(id) = vocabulary.piece(bytes) {
                append(at, id);
                continue;
            }
            for (offset, &byte) in bytes.iter().enumerate() {
                if let Some(id) = vocabulary.byte_token(byte).or(self.unknown) {
                    append(at + offset, id);
                }
            }
        }
        first
    }

    /// The rank and the result of merging a symbol with the next. It is never a control token.
    fn merge_at(
        &self,
        vocabulary: &Vocabulary,
        word: &str,
        symbols: &[Symbol],
        at: u32,
    ) -> Option<(u32, TokenId)> {
        let left = symbols.get(at as usize)?;
        let right = symbols.get(left.next as usize)?;
        let joined =
            || vocabulary.piece(&word.as_bytes()[at as usize..word.len().min(right.next as usize)]);
        match &self.ranks {
            Ranks::Pairs(pairs) => {
                let merge = pairs.get(&(left.id, right.id)).copied();
                merge.filter(|&(_, id)| vocabulary.kind(id) == Kind::Piece)
            }
            Ranks::Pieces(ranks) => joined().and_then(|id| Some((*ranks.get(id as usize)?, id))),
            Ranks::Ids => joined().map(|id| (id, id)),
        }
    }
}
