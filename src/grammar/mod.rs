//! Grammars: GBNF and JSON Schema, compiled to token masks.

use std::sync::Arc;

use crate::memory::{Ledger, Shortfall};
use crate::text::{TokenId, Tokenizer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Gbnf,
    JsonSchema,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum GrammarError {
    /// The source is wrong or beyond a limit. The message has line, column and cause.
    #[error("{0}")]
    Invalid(String),
    #[error("the grammar does not fit: {0}")]
    Memory(#[from] Shortfall),
    /// A dead end, a token that is not allowed, or a step beyond the work limit.
    #[error("{0}")]
    Stuck(String),
}

/// A model's tokens, arranged for computing masks. Built once and shared by all grammars.
pub struct Vocabulary {}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, ledger: &Arc<Ledger>) -> Result<Arc<Self>, GrammarError> {
        todo!()
    }
}

/// A compiled grammar. It holds its own share of the memory budget, caches included.
pub struct Grammar {}

impl Grammar {
    pub fn compile(
        format: Format,
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        ledger: &Arc<Ledger>,
    ) -> Result<Arc<Self>, GrammarError> {
        todo!()
    }
    /// A hash of the format and the source.
    pub fn id(&self) -> &str {
        todo!()
    }
    pub fn format(&self) -> Format {
        todo!()
    }
    pub fn rules(&self) -> usize {
        todo!()
    }
    pub fn memory_bytes(&self) -> u64 {
        todo!()
    }
    pub fn warnings(&self) -> &[String] {
        todo!()
    }
    /// An upper bound on one matcher's own memory over this many tokens. The engine reserves it.
    pub fn matcher_bytes(&self, max_tokens: usize) -> u64 {
        todo!()
    }
    pub fn matcher(self: &Arc<Self>) -> Result<Matcher, GrammarError> {
        todo!()
    }
}

/// A place in the grammar, valid for its matcher until the next commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct State(u32);

/// The tokens that may come next.
pub struct TokenMask {}

impl TokenMask {
    /// False for ids beyond the vocabulary.
    pub fn allows(&self, token: TokenId) -> bool {
        todo!()
    }
    /// Bit `t % 32` of word `t / 32` stands for token `t`.
    pub fn words(&self) -> &[u32] {
        todo!()
    }
}

/// One request's walk through a grammar: the committed text, and a tree of tentative continuations.
pub struct Matcher {}

impl Matcher {
    pub fn committed(&self) -> State {
        todo!()
    }
    /// The state after one more token. End tokens are never passed in.
    pub fn advance(&mut self, from: State, token: TokenId) -> Result<State, GrammarError> {
        todo!()
    }
    /// Never empty: a dead end is an error.
    pub fn mask(&mut self, state: State) -> Result<Arc<TokenMask>, GrammarError> {
        todo!()
    }
    pub fn is_complete(&mut self, state: State) -> bool {
        todo!()
    }
    /// The bytes that must come next, up to `limit`.
    pub fn forced_bytes(&mut self, state: State, limit: usize) -> Vec<u8> {
        todo!()
    }
    /// Extends the committed text by a token, and forgets every tentative state.
    pub fn commit(&mut self, token: TokenId) -> Result<(), GrammarError> {
        todo!()
    }
    /// Forgets every tentative state.
    pub fn discard_tentative(&mut self) {
        todo!()
    }
}
