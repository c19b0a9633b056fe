//! A model's tokens as grammars see them.

use std::sync::Arc;

use super::plain::{self, PlainTokens};
use super::trie::TokenTrie;
use super::{GrammarError, TokenMask};
use queuellm_base::memory::{Ledger, Reservation};
use queuellm_text::calls::{CallFormat, MARKER_BYTES};
use queuellm_text::{TokenId, Tokenizer};

/// What sorting a token and queueing its trie nodes takes, while the trie is built.
const BUILD_BYTES_PER_TOKEN: usize = 96;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    Text,
    /// Allowed only where a grammar names it.
    Control,
    /// Allowed only where the text is complete.
    End,
}

/// A model's tokens, arranged for computing masks. Built once and shared by all grammars.
pub struct Vocabulary {
    spellings: Vec<u8>,
    /// Where each token's spelling starts, and the last one ends.
    offsets: Vec<usize>,
    /// Control and end tokens, sorted by spelling.
    specials: Vec<TokenId>,
    pub(crate) trie: TokenTrie,
    pub(crate) plain: PlainTokens,
    pub(crate) ends: Vec<TokenId>,
    /// The tokens that match characters.
    pub(crate) text: TokenMask,
    /// The text tokens that split no character: what a negated token literal chooses from.
    pub(crate) whole_text: TokenMask,
    /// Text and control tokens: what a token literal chooses from.
    pub(crate) nameable: TokenMask,
    /// The length in bytes of the longest text token.
    pub(crate) longest: usize,
    /// The text tokens with a comma, and those of them in which it follows a bracket or another.
    pub(crate) commas: [Vec<TokenId>; 2],
    /// The text tokens with a byte that stands for a marker of tool calls. No text has one.
    pub(crate) like_markers: Vec<TokenId>,
    /// Unset for a model that cannot chat.
    pub(crate) calls: Option<Arc<CallFormat>>,
    /// What building it took.
    pub peak_bytes: u64,
    reservation: Reservation,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, ledger: &Arc<Ledger>) -> Result<Arc<Self>, GrammarError> {
        let describe = |token| {
            let kind = if tokenizer.end_tokens().contains(&token) {
                TokenKind::End
            } else if tokenizer.is_control(token) {
                TokenKind::Control
            } else {
                TokenKind::Text
            };
            (tokenizer.token_bytes(token), kind)
        };
        let tokens = (0..tokenizer.vocab_size() as TokenId).map(describe);
        let calls = tokenizer.call_format().ok().cloned();
        Ok(Arc::new(Self { calls, ..Self::build(tokens, ledger)? }))
    }

    pub fn memory_bytes(&self) -> u64 {
        self.reservation.bytes()
    }

    /// From the bytes and the kind of each token, in the order of their ids.
    pub fn from_tokens<'a>(
        tokens: impl ExactSizeIterator<Item = (&'a [u8], TokenKind)> + Clone,
        ledger: &Arc<Ledger>,
    ) -> Result<Arc<Self>, GrammarError> {
        Self::build(tokens, ledger).map(Arc::new)
    }

    fn build<'a>(
        tokens: impl ExactSizeIterator<Item = (&'a [u8], TokenKind)> + Clone,
        ledger: &Arc<Ledger>,
    ) -> Result<Self, GrammarError> {
        let size = tokens.len();
        let spelled: usize = tokens.clone().map(|(bytes, _)| bytes.len()).sum();
        let tables = spelled + size * (size_of::<usize>() + 3);
        let others = tokens.clone().filter(|it| plain::length(it.0) == 0);
        let nodes = spelled + others.map(|it| it.0.len()).sum::<usize>();
        let peak = tables + nodes * TokenTrie::BYTES_PER_NODE + size * BUILD_BYTES_PER_TOKEN;
        let mut reservation = ledger.reserve(peak as u64)?;

        let mut spellings = Vec::with_capacity(spelled);
        let mut offsets = Vec::with_capacity(size + 1);
        let [mut text, mut whole_text, mut nameable] = [(); 3].map(|()| TokenMask::none(size));
        let (mut texts, mut specials, mut ends) = (Vec::with_capacity(size), vec![], vec![]);
        for (token, (bytes, kind)) in (0..).zip(tokens) {
            offsets.push(spellings.len());
            spellings.extend_from_slice(bytes);
            match kind {
                TokenKind::End => {
                    ends.push(token);
                    specials.push((bytes, token));
                }
                _ if bytes.is_empty() => {}
                TokenKind::Control => {
                    nameable.allow(token);
                    specials.push((bytes, token));
                }
                TokenKind::Text => {
                    nameable.allow(token);
                    text.allow(token);
                    if str::from_utf8(bytes).is_ok() {
                        whole_text.allow(token);
                    }
                    texts.push((bytes, token));
                }
            }
        }
        offsets.push(spellings.len());
        specials.sort_unstable();
        let specials = specials.into_iter().map(|(_, token)| token).collect();
        let longest = texts.iter().map(|(bytes, _)| bytes.len()).max().unwrap_or(0);
        let commas = [0, 1].map(|before| {
            let has_comma = |bytes: &[u8]| {
                bytes.iter().filter(|byte| b"[{,".contains(byte)).skip(before).any(|&it| it == b',')
            };
            texts.iter().filter(|it| has_comma(it.0)).map(|it| it.1).collect::<Vec<_>>()
        });
        let tables =
            tables + commas.iter().map(|it| it.capacity() * size_of::<TokenId>()).sum::<usize>();
        let is_like_marker = |bytes: &[u8]| bytes.iter().any(|byte| MARKER_BYTES.contains(byte));
        let like_markers = texts.iter().filter(|it| is_like_marker(it.0)).map(|it| it.1).collect();
        let plain = PlainTokens::new(&texts, size);
        let trie = TokenTrie::new(texts);
        let nodes = trie.nodes() + plain.others.nodes();
        reservation.resize((tables + nodes * TokenTrie::BYTES_PER_NODE) as u64)?;
        Ok(Self {
            spellings,
            offsets,
            specials,
            trie,
            plain,
            ends,
            text,
            whole_text,
            nameable,
            longest,
            commas,
            like_markers,
            calls: None,
            peak_bytes: peak as u64,
            reservation,
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Nothing for an unknown id.
    pub(crate) fn spelling(&self, token: TokenId) -> &[u8] {
        match self.offsets.get(token as usize..token as usize + 2) {
            Some(&[start, end]) => &self.spellings[start..end],
            _ => &[],
        }
    }

    /// The token that is spelled exactly so. A control token goes before a text token.
    pub(crate) fn find(&self, spelling: &[u8]) -> Option<TokenId> {
        match self.specials.binary_search_by_key(&spelling, |&token| self.spelling(token)) {
            Ok(index) => Some(self.specials[index]),
            Err(_) => self.trie.find(spelling),
        }
    }

    pub(crate) fn mask_bytes(&self) -> u64 {
        size_of_val(self.text.words()) as u64
    }
}
