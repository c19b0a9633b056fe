//! Grammars: GBNF, JSON Schema and lists of terms, compiled to token masks.
//!
//! What a [`Matcher`] answers about its committed state depends on the grammar, the vocabulary and
//! the committed tokens alone, errors included. A tentative state may also fail because its tree
//! has used up its share of work, which should only prune that branch.

mod check;
mod descriptions;
mod fault;
pub mod file;
mod gbnf;
pub mod list;
mod location;
mod mask;
mod plain;
mod schema;
mod spelling;
#[cfg(test)]
mod tests;
mod tree;
mod trie;
mod vocabulary;

use std::sync::Arc;

use sha2::{Digest, Sha256};

pub use self::check::{Verdict, check, check_early};
pub use self::descriptions::{DESCRIBING_BYTES, descriptions};
use self::gbnf::{Gbnf, GbnfWalker, Limits, Translation};
pub use self::gbnf::{MOST_TEXT_BYTES, NextTerms};
pub use self::mask::TokenMask;
pub use self::schema::tools::CallRules;
pub use self::schema::{regex_as_gbnf, with_flexible_whitespace};
pub use self::spelling::{Case, Spelling};
pub use self::tree::State;
pub use self::vocabulary::TokenKind;
pub use self::vocabulary::Vocabulary;
use queuellm_base::memory::{Bytes, Ledger, MIB, Shortfall};
use queuellm_base::show::hex;
use queuellm_text::TokenId;
use queuellm_text::calls::Reply;

/// The largest source of any format.
pub const MAX_SOURCE_BYTES: u64 = 16 * MIB;
/// Read like a token, after a term. The text can then no longer go on into a longer one.
pub const END_OF_TERM: TokenId = TokenId::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Gbnf,
    JsonSchema,
    /// A reply that may call tools. The engine writes it, with [`CallRules::source`].
    Tools,
    /// One of the terms of a [`list`].
    Terms,
    /// One or more of them, each at most once.
    DistinctTerms,
}

impl Format {
    pub fn is_list(self) -> bool {
        matches!(self, Self::Terms | Self::DistinctTerms)
    }

    /// Whether [`Matcher::next_terms`] knows where its terms end.
    pub fn has_terms(self) -> bool {
        self == Self::Gbnf || self.is_list()
    }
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

/// A compiled grammar. It holds its own share of the memory budget, caches included.
pub struct Grammar {
    id: String,
    summary: Summary,
    format: Format,
    compiled: Arc<Gbnf>,
}

impl Grammar {
    pub fn compile(
        format: Format,
        source: &str,
        vocabulary: &Arc<Vocabulary>,
        ledger: &Arc<Ledger>,
    ) -> Result<Arc<Self>, GrammarError> {
        let (translation, limits) = translate(format, source, vocabulary, ledger)?;
        let (compiled, summary) = Gbnf::new(translation, limits, vocabulary)?;
        let (id, compiled) = (content_id(format, source), Arc::new(compiled));
        Ok(Arc::new(Self { id, summary, format, compiled }))
    }

    /// A hash of the format and the source.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// What a parser needs to read the replies of a [`Format::Tools`].
    pub fn reply(&self) -> Option<&Arc<Reply>> {
        self.compiled.reply.as_ref()
    }

    pub fn rules(&self) -> usize {
        self.summary.rules
    }

    pub fn memory_bytes(&self) -> u64 {
        self.compiled.memory_bytes()
    }

    /// The most that compiling it had reserved.
    pub fn peak_bytes(&self) -> u64 {
        self.compiled.peak_bytes
    }

    pub fn warnings(&self) -> &[String] {
        &self.summary.warnings
    }

    /// An upper bound on one matcher's own memory, whatever its length. The engine reserves it.
    pub fn matcher_bytes(&self) -> u64 {
        GbnfWalker::max_bytes(&self.compiled.limits)
    }

    pub fn matcher(&self) -> Matcher {
        Matcher(GbnfWalker::new(Arc::clone(&self.compiled)))
    }

    /// All its texts but the empty one, in the order of their bytes. They end with an error where
    /// the grammar turns out to be no list.
    pub fn texts(&self) -> impl Iterator<Item = Result<String, GrammarError>> {
        let (mut walker, mut last) = (self.matcher().0, Some(Vec::new()));
        std::iter::from_fn(move || {
            let no_list = |cause: &str| Some(Err(GrammarError::Invalid(cause.into())));
            let after = last.take()?;
            if !walker.is_plain() {
                return no_list("it names tokens, or has keys that must differ");
            }
            match walker.text_after(&after).transpose()? {
                Ok(text) if text.len() > MOST_TEXT_BYTES => {
                    no_list(&format!("it has texts of more than {MOST_TEXT_BYTES} bytes"))
                }
                Ok(text) => Some(Ok(String::from_utf8_lossy(last.insert(text)).into_owned())),
                Err(error) => Some(Err(error)),
            }
        })
    }
}

fn translate(
    format: Format,
    source: &str,
    vocabulary: &Vocabulary,
    ledger: &Arc<Ledger>,
) -> Result<(Translation, Limits), GrammarError> {
    let text = prepare(format, source)?;
    let translation = match format {
        Format::Gbnf => gbnf::translate(text, Some(vocabulary), ledger)?,
        Format::JsonSchema => schema::translate(text, false, ledger)?,
        Format::Terms => list::translate(text, false, Some(vocabulary), ledger)?,
        Format::DistinctTerms => list::translate(text, true, Some(vocabulary), ledger)?,
        Format::Tools => {
            let cannot_chat = || GrammarError::Invalid("the model has no chat template".into());
            schema::tools::translate(
                text,
                vocabulary.calls.as_ref().ok_or_else(cannot_chat)?,
                ledger,
            )?
        }
    };
    let limits = match format {
        Format::Gbnf | Format::Terms | Format::DistinctTerms => {
            Limits::for_gbnf(&translation.automaton, vocabulary)
        }
        Format::JsonSchema | Format::Tools => {
            Limits::for_schema(&translation.automaton, vocabulary)
        }
    };
    Ok((translation, limits))
}

/// Checks the size of a source, and drops a byte order mark.
fn prepare(format: Format, source: &str) -> Result<&str, GrammarError> {
    let limit = match format {
        Format::Gbnf | Format::Terms | Format::DistinctTerms => MAX_SOURCE_BYTES,
        Format::JsonSchema | Format::Tools => schema::MAX_SOURCE_BYTES,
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
        Format::Tools => "tools\n",
        Format::Terms => "terms\n",
        Format::DistinctTerms => "distinct_terms\n",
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
    match translate(format, source, vocabulary, ledger) {
        Ok((translation, limits)) => {
            let running =
                translation.held_bytes(&limits, vocabulary) + GbnfWalker::max_bytes(&limits);
            Ok(running.max(translation.reservation.bytes()))
        }
        Err(GrammarError::Memory(_)) if format == Format::Gbnf => {
            gbnf::most_needed(prepare(format, source)?, vocabulary)
        }
        Err(error) => Err(error),
    }
}

fn not_allowed(token: TokenId) -> GrammarError {
    GrammarError::Stuck(format!("the grammar does not allow token {token} here"))
}

/// One request's walk through a grammar: the committed text, and a tree of tentative continuations.
pub struct Matcher(GbnfWalker);

impl Matcher {
    pub fn committed(&self) -> State {
        State::COMMITTED
    }

    /// The state after one more token. End tokens are never passed in.
    pub fn advance(&mut self, from: State, token: TokenId) -> Result<State, GrammarError> {
        self.0.advance(from, token)
    }

    /// The state after a path of tokens, in place of every tentative state. As for the committed
    /// state, nothing that is answered about it depends on other requests.
    pub fn reach(&mut self, path: &[TokenId]) -> Result<State, GrammarError> {
        self.0.reach(path)
    }

    /// At most `limit` of the terms that can come next and begin with `begun`.
    pub fn next_terms(
        &mut self,
        state: State,
        begun: &[u8],
        limit: usize,
    ) -> Result<NextTerms, GrammarError> {
        self.0.next_terms(state, begun, limit)
    }

    /// The tokens that take a spelling of the next term further, once `spelled` of it is written.
    pub fn tokens_within(
        &mut self,
        state: State,
        spelling: Spelling,
        spelled: &[u8],
    ) -> Result<Vec<TokenId>, GrammarError> {
        self.0.tokens_within(state, (spelling, spelled))
    }

    /// Text tokens for some bytes, the longest first. Nothing if one of the bytes has no token.
    pub fn longest_tokens(&self, mut bytes: &[u8]) -> Option<Vec<TokenId>> {
        let (vocabulary, mut tokens) = (self.0.vocabulary(), Vec::new());
        while !bytes.is_empty() {
            let mut lengths = (1..=bytes.len().min(vocabulary.longest)).rev();
            let token = lengths.find_map(|length| vocabulary.trie.find(&bytes[..length]))?;
            bytes = &bytes[vocabulary.spelling(token).len()..];
            tokens.push(token);
        }
        Some(tokens)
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
