//! Grammars: GBNF and JSON Schema, compiled to token masks.
//!
//! What a [`Matcher`] answers about its committed state depends on the grammar, the vocabulary and
//! the committed tokens alone, errors included. A tentative state may also fail because its tree
//! has used up its share of work, which should only prune that branch.

mod check;
mod descriptions;
pub mod file;
mod gbnf;
mod location;
mod mask;
mod schema;
#[cfg(test)]
mod tests;
mod tree;
mod trie;
mod vocabulary;

use std::sync::Arc;

use sha2::{Digest, Sha256};

pub use self::check::{Verdict, check};
pub use self::descriptions::{DESCRIBING_BYTES, descriptions};
use self::gbnf::{Gbnf, GbnfWalker};
pub use self::mask::TokenMask;
use self::schema::{Schema, SchemaWalker};
pub use self::tree::State;
#[cfg(any(test, fuzzing))]
pub use self::vocabulary::TokenKind;
pub use self::vocabulary::Vocabulary;
use crate::memory::{Bytes, Ledger, MIB, Shortfall};
use crate::show::hex;
use crate::text::TokenId;

/// The largest source of any format.
pub const MAX_SOURCE_BYTES: u64 = 16 * MIB;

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
    /// Compiling never waits. It wanted this much in all when it stopped, and may want more later.
    #[error("the grammar does not fit: {0}")]
    Memory(#[from] Shortfall),
    /// A dead end, a token that is not allowed, or a step beyond the work limit.
    #[error("{0}")]
    Stuck(String),
}

/// What compiling found out about a source.
pub struct Summary {
    pub rules: usize,
    pub warnings: Vec<String>,
}

enum Compiled {
    Gbnf(Arc<Gbnf>),
    Schema(Arc<Schema>),
}

/// A compiled grammar. It holds its own share of the memory budget, caches included.
pub struct Grammar {
    id: String,
    summary: Summary,
    compiled: Compiled,
}

impl Grammar {
    pub fn compile(
        format: Format,
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        ledger: &Arc<Ledger>,
    ) -> Result<Arc<Self>, GrammarError> {
        let text = prepare(format, source)?;
        let (compiled, summary) = match format {
            Format::Gbnf => {
                let (gbnf, summary) = Gbnf::compile(text, vocabulary, ledger)?;
                (Compiled::Gbnf(Arc::new(gbnf)), summary)
            }
            Format::JsonSchema => {
                let (schema, summary) = Schema::compile(text, vocabulary, ledger)?;
                (Compiled::Schema(Arc::new(schema)), summary)
            }
        };
        Ok(Arc::new(Self { id: content_id(format, source), summary, compiled }))
    }

    /// A hash of the format and the source.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn format(&self) -> Format {
        match self.compiled {
            Compiled::Gbnf(_) => Format::Gbnf,
            Compiled::Schema(_) => Format::JsonSchema,
        }
    }

    pub fn rules(&self) -> usize {
        self.summary.rules
    }

    pub fn memory_bytes(&self) -> u64 {
        match &self.compiled {
            Compiled::Gbnf(gbnf) => gbnf.memory_bytes(),
            Compiled::Schema(schema) => schema.memory_bytes(),
        }
    }

    /// The most that compiling it had reserved.
    pub fn peak_bytes(&self) -> u64 {
        match &self.compiled {
            Compiled::Gbnf(gbnf) => gbnf.peak_bytes,
            Compiled::Schema(schema) => schema.peak_bytes,
        }
    }

    pub fn warnings(&self) -> &[String] {
        &self.summary.warnings
    }

    /// An upper bound on one matcher's own memory over this many tokens. The engine reserves it.
    pub fn matcher_bytes(&self, max_tokens: usize) -> u64 {
        match &self.compiled {
            Compiled::Gbnf(gbnf) => GbnfWalker::max_bytes(gbnf),
            Compiled::Schema(_) => SchemaWalker::max_bytes(max_tokens),
        }
    }

    pub fn matcher(&self) -> Matcher {
        Matcher(match &self.compiled {
            Compiled::Gbnf(gbnf) => Box::new(GbnfWalker::new(Arc::clone(gbnf))),
            Compiled::Schema(schema) => Box::new(SchemaWalker::new(Arc::clone(schema))),
        })
    }
}

/// Checks the size of a source, and drops a byte order mark.
fn prepare(format: Format, source: &str) -> Result<&str, GrammarError> {
    let limit = match format {
        Format::Gbnf => MAX_SOURCE_BYTES,
        Format::JsonSchema => schema::MAX_SOURCE_BYTES,
    };
    if source.len() as u64 > limit {
        let (size, limit) = (source.len(), Bytes(limit));
        let cause = format!("the grammar has {size} bytes, beyond the limit of {limit}");
        return Err(GrammarError::Invalid(cause));
    }
    Ok(source.trim_start_matches('\u{feff}'))
}

/// What [`Grammar::id`] will be.
pub fn content_id(format: Format, source: &str) -> String {
    let tag = match format {
        Format::Gbnf => "gbnf\n",
        Format::JsonSchema => "json_schema\n",
    };
    hex(&Sha256::new().chain_update(tag).chain_update(source).finalize())
}

/// With this much free, compiling succeeds and so does one request. The answer is exact if `ledger`
/// has room to translate the source. If not, GBNF gets an upper bound, and a schema fails.
pub fn memory_need(
    format: Format,
    source: &str,
    vocabulary: &Arc<Vocabulary>,
    ledger: &Arc<Ledger>,
) -> Result<u64, GrammarError> {
    let grammar = Grammar::compile(format, source, vocabulary, ledger)?;
    Ok(grammar.peak_bytes().max(grammar.memory_bytes() + grammar.matcher_bytes(0)))
}

/// The same schema, with the white space between the parts of its JSON left to the model.
pub fn with_flexible_whitespace(source: &str) -> String {
    const KEYWORD: &str = r#""x-whitespace":"flexible""#;
    match source.trim_start_matches('\u{feff}').trim() {
        "true" => format!("{{{KEYWORD}}}"),
        schema => match schema.strip_suffix('}').map(str::trim_end) {
            Some("{") => format!("{{{KEYWORD}}}"),
            Some(members) => format!("{members},{KEYWORD}}}"),
            None => source.into(),
        },
    }
}

fn not_allowed(token: TokenId) -> GrammarError {
    GrammarError::Stuck(format!("the grammar does not allow token {token} here"))
}

/// What each format does for a [`Matcher`].
trait Walker: Send {
    fn advance(&mut self, from: State, token: TokenId) -> Result<State, GrammarError>;
    fn mask(&mut self, state: State) -> Result<Arc<TokenMask>, GrammarError>;
    fn is_complete(&mut self, state: State) -> Result<bool, GrammarError>;
    fn forced_bytes(&mut self, state: State, limit: usize) -> Result<Vec<u8>, GrammarError>;
    fn commit(&mut self, token: TokenId) -> Result<(), GrammarError>;
    fn discard_tentative(&mut self);
}

/// One request's walk through a grammar: the committed text, and a tree of tentative continuations.
pub struct Matcher(Box<dyn Walker>);

impl Matcher {
    pub fn committed(&self) -> State {
        State::COMMITTED
    }

    /// The state after one more token. End tokens are never passed in.
    pub fn advance(&mut self, from: State, token: TokenId) -> Result<State, GrammarError> {
        self.0.advance(from, token)
    }

    /// Never empty: a dead end is an error.
    pub fn mask(&mut self, state: State) -> Result<Arc<TokenMask>, GrammarError> {
        let mask = self.0.mask(state)?;
        if mask.is_empty() {
            let cause = "dead end: no token of this model spells what the grammar needs next";
            return Err(GrammarError::Stuck(cause.into()));
        }
        Ok(mask)
    }

    pub fn is_complete(&mut self, state: State) -> bool {
        self.0.is_complete(state).unwrap_or(false)
    }

    /// The bytes that must come next, up to `limit`. They may end inside a character.
    pub fn forced_bytes(&mut self, state: State, limit: usize) -> Vec<u8> {
        self.0.forced_bytes(state, limit).unwrap_or_default()
    }

    /// Extends the committed text by a token, and forgets every tentative state.
    pub fn commit(&mut self, token: TokenId) -> Result<(), GrammarError> {
        self.0.discard_tentative();
        self.0.commit(token)
    }

    /// Forgets every tentative state.
    pub fn discard_tentative(&mut self) {
        self.0.discard_tentative();
    }
}
