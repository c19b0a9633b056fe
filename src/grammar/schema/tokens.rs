//! A vocabulary in llguidance's form. It is built when the first schema is compiled.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};

use crate::grammar::{GrammarError, Vocabulary};
use crate::memory::{Ledger, Reservation};
use crate::text::TokenId;

/// Tokens that fit any JSON string, which llguidance then allows without trying each.
/// Its default has four such slices, and each costs three copies of the vocabulary.
const STRING_SLICE: &str = r#"[^"\\\x00-\x1F\x7F]{1,20}"#;
/// How many copies of the spellings, and of the trie's nodes, one slice comes to.
const SPELLING_COPIES: usize = 8;
const TRIE_COPIES: usize = 4;

pub struct SchemaTokens {
    pub factory: ParserFactory,
    _reservation: Reservation,
}

impl SchemaTokens {
    pub fn new(vocabulary: &Vocabulary, ledger: &Arc<Ledger>) -> Result<Self, GrammarError> {
        let spellings = (0..vocabulary.size() as TokenId).map(|token| {
            let spelling = vocabulary.spelling(token);
            // This byte is never UTF-8, and llguidance would take it to mark a control token.
            let usable = !spelling.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
            if usable && vocabulary.text.allows(token) { spelling } else { &[] }
        });
        let table: usize = spellings.clone().map(|spelling| spelling.len() + 12).sum();
        let nodes = vocabulary.trie.nodes();
        let held = (SPELLING_COPIES * table + TRIE_COPIES * 8 * nodes) as u64;
        let building = (64 * vocabulary.size() + 48 * nodes) as u64;
        let mut reservation = ledger.reserve(held + building)?;

        // llguidance insists on an end token. It gets one past the last id, which masks drop.
        let words: Vec<_> = spellings.chain([&[][..]]).map(<[u8]>::to_vec).collect();
        let info = TokRxInfo::new(words.len() as u32, words.len() as u32 - 1);
        let tokens = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words)));
        drop(words);
        let factory = factory(tokens, &[STRING_SLICE.into()])?;
        reservation.resize(held)?;
        Ok(Self { factory, _reservation: reservation })
    }
}

/// For a vocabulary in which each byte is the token of that number.
pub fn byte_factory() -> Result<ParserFactory, GrammarError> {
    factory(ApproximateTokEnv::single_byte_env(), &[])
}

fn factory(tokens: TokEnv, slices: &[String]) -> Result<ParserFactory, GrammarError> {
    ParserFactory::new(&tokens, InferenceCapabilities::default(), slices).map_err(|error| {
        GrammarError::Invalid(format!("this vocabulary cannot be used with JSON Schema: {error}"))
    })
}
