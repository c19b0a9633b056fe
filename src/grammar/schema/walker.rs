//! One request's way through a schema.
//!
//! Each request has one parser, which moves about its tree by rolling back. All of a schema's
//! parsers share a lexer that grows as it is used. When it passes its limits they are all dropped,
//! and each is rebuilt from its request's tokens. As with GBNF, an operation has failed only if it
//! passes the limits from that fresh start.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use llguidance::earley::Parser;
use llguidance::toktrie::Recognizer;
use rustc_hash::FxHashMap;

use super::{Schema, TOO_MUCH_WORK};
use crate::grammar::tree::Tree;
use crate::grammar::{GrammarError, State, TokenMask, Walker, not_allowed};
use crate::memory::KIB;
use crate::text::TokenId;

/// A parser keeps a row for each lexeme and a state for each byte, in lists that double.
const PARSER_BYTES_PER_TOKEN: u64 = KIB;
/// Its rows for a mask's lookahead and for a path of tentative tokens.
const PARSER_BASE_BYTES: u64 = 256 * KIB;

/// A parser, and the tokens that it has read.
struct Cursor {
    parser: Parser,
    committed: usize,
    tentative: Vec<TokenId>,
}

pub struct Parsers {
    /// As compiled. Its lexer is never used.
    fresh: Parser,
    /// At the start of a text. Its clones share its lexer.
    shared: Parser,
    cursors: FxHashMap<u64, Cursor>,
    walkers: u64,
    pub evictions: u64,
}

impl Parsers {
    pub fn new(fresh: Parser) -> Self {
        Self {
            shared: fresh.deep_clone(),
            fresh,
            cursors: FxHashMap::default(),
            walkers: 0,
            evictions: 0,
        }
    }

    fn evict(&mut self) {
        self.evictions += 1;
        tracing::debug!(evictions = self.evictions, "a schema's lexer is full and starts afresh");
        self.cursors.clear();
        self.shared = self.fresh.deep_clone();
    }

    /// What the shared lexer has grown by, in bytes and in fuel.
    fn growth(&self) -> (usize, u64) {
        let (fresh, now) = (self.fresh.lexer_stats(), self.shared.lexer_stats());
        let fuel = now.total_fuel_spent.saturating_sub(fresh.total_fuel_spent);
        (now.num_bytes.saturating_sub(fresh.num_bytes), fuel as u64)
    }
}

pub struct SchemaWalker {
    schema: Arc<Schema>,
    id: u64,
    committed: Vec<TokenId>,
    tree: Tree<()>,
    /// The present tree has caused an eviction. More would stall the pass.
    tree_is_spent: bool,
}

impl SchemaWalker {
    pub fn new(schema: Arc<Schema>) -> Self {
        let mut parsers = schema.parsers.lock();
        parsers.walkers += 1;
        let id = parsers.walkers;
        drop(parsers);
        Self { schema, id, committed: Vec::new(), tree: Tree::new(()), tree_is_spent: false }
    }

    pub fn max_bytes(max_tokens: usize) -> u64 {
        let text = PARSER_BYTES_PER_TOKEN.saturating_mul(max_tokens as u64);
        text.saturating_add(PARSER_BASE_BYTES + Tree::<()>::MAX_BYTES)
    }

    /// Runs an operation that leaves the parser at the state, where it finds it.
    fn at<T>(
        &mut self,
        state: State,
        operation: impl Fn(&Schema, &mut Parser) -> T,
    ) -> Result<T, GrammarError> {
        self.tree.check(state)?;
        let origins =
            std::iter::successors(self.tree.origin(state), |&(parent, _)| self.tree.origin(parent));
        let mut path: Vec<_> = origins.map(|(_, token)| token).collect();
        path.reverse();
        let tentative = !path.is_empty();
        let mut parsers = self.schema.parsers.lock();
        let attempts = if tentative && self.tree_is_spent { 0 } else { 2 };
        for _ in 0..attempts {
            // A panic inside llguidance must end one request only. Its state goes with the eviction.
            let attempt = AssertUnwindSafe(|| self.attempt(&mut parsers, &path, &operation));
            if let Ok(Some(result)) = catch_unwind(attempt) {
                return Ok(result);
            }
            parsers.evict();
            self.tree_is_spent |= tentative;
        }
        Err(GrammarError::Stuck(TOO_MUCH_WORK.into()))
    }

    fn attempt<T>(
        &self,
        parsers: &mut Parsers,
        path: &[TokenId],
        operation: impl Fn(&Schema, &mut Parser) -> T,
    ) -> Option<T> {
        let cursor = parsers.cursors.entry(self.id).or_insert_with(|| Cursor {
            parser: parsers.shared.clone(),
            committed: 0,
            tentative: Vec::new(),
        });
        self.seek(cursor, path)?;
        let result = operation(&self.schema, &mut cursor.parser);
        let sound = cursor.parser.get_error().is_none();
        let (bytes, fuel) = parsers.growth();
        let limits = self.schema.limits;
        (sound && bytes <= limits.lexer_bytes && fuel <= limits.lexer_fuel).then_some(result)
    }

    /// Moves a cursor to the end of the committed tokens, and then along `path`.
    fn seek(&self, cursor: &mut Cursor, path: &[TokenId]) -> Option<()> {
        let spelling = |token| self.schema.vocabulary.spelling(token);
        let newly_committed = &self.committed[cursor.committed..];
        let wanted = newly_committed.iter().chain(path);
        let kept = cursor.tentative.iter().zip(wanted.clone()).take_while(|(a, b)| a == b).count();
        let undone: usize =
            cursor.tentative[kept..].iter().map(|&token| spelling(token).len()).sum();
        if undone > 0 {
            cursor.parser.rollback(undone).ok()?;
            // It keys its last mask by a row's number, which another branch will reuse.
            cursor.parser.invalidate_bias_cache();
        }
        for &token in wanted.skip(kept) {
            cursor.parser.apply_token(spelling(token), token).ok()?;
        }
        cursor.committed = self.committed.len();
        path.clone_into(&mut cursor.tentative);
        Some(())
    }

    fn check_allowed(&mut self, from: State, token: TokenId) -> Result<(), GrammarError> {
        let allowed = self.at(from, |schema, parser| {
            let spelling = schema.vocabulary.spelling(token);
            schema.vocabulary.text.allows(token)
                && !spelling.contains(&u8::MAX)
                && parser.validate_tokens(&[token]) == 1
        })?;
        if allowed { Ok(()) } else { Err(not_allowed(token)) }
    }
}

impl Drop for SchemaWalker {
    fn drop(&mut self) {
        self.schema.parsers.lock().cursors.remove(&self.id);
    }
}

impl Walker for SchemaWalker {
    fn advance(&mut self, from: State, token: TokenId) -> Result<State, GrammarError> {
        self.check_allowed(from, token)?;
        self.tree.add(from, token, ())
    }

    fn mask(&mut self, state: State) -> Result<Arc<TokenMask>, GrammarError> {
        self.at(state, |Schema { vocabulary, slicer, .. }, parser| {
            let mut mask =
                vocabulary.text.intersection(parser.compute_bias(&**slicer, &[]).as_slice());
            if parser.is_accepting() {
                vocabulary.ends.iter().for_each(|&token| mask.allow(token));
            }
            Arc::new(mask)
        })
    }

    fn is_complete(&mut self, state: State) -> Result<bool, GrammarError> {
        self.at(state, |_, parser| parser.is_accepting())
    }

    fn forced_bytes(&mut self, state: State, limit: usize) -> Result<Vec<u8>, GrammarError> {
        self.at(state, |_, parser| {
            let mut forced = Vec::new();
            if parser.is_accepting() {
                return forced;
            }
            parser.with_recognizer(|recognizer| {
                recognizer.trie_started("forced bytes");
                while forced.len() < limit {
                    let mut allowed = (0..u8::MAX).filter(|&byte| recognizer.byte_allowed(byte));
                    let (Some(byte), None) = (allowed.next(), allowed.next()) else { break };
                    recognizer.try_push_byte(byte);
                    forced.push(byte);
                }
                recognizer.trie_finished();
            });
            forced
        })
    }

    fn commit(&mut self, token: TokenId) -> Result<(), GrammarError> {
        self.check_allowed(State::COMMITTED, token)?;
        self.committed.push(token);
        Ok(())
    }

    fn discard_tentative(&mut self) {
        self.tree.discard_tentative();
        self.tree_is_spent = false;
    }
}
