//! One request's way through a grammar.
//!
//! A walker owns nothing in the shared cache. It keeps a recent position in saved form and the
//! tokens since, so after an eviction it finds any of its states again by reading them once more.

use std::sync::Arc;

use super::cache::{Cache, SavedPosition};
use super::distinct::{self, Cursor, Seen};
use super::machine::{Exhausted, Machine, Position};
use super::store::Snapshot;
use super::terms::{self, NextTerms, Remaining};
use super::{Gbnf, Limits, TOO_MUCH_WORK};
use crate::list::{TermList, Used};
use crate::tree::Tree;
use crate::{GrammarError, Spelling, State, TokenMask, Vocabulary, not_allowed};
use queuellm_text::TokenId;

/// The committed position is saved, and its size checked, once in this many tokens.
const SAVE_INTERVAL: usize = 16;

/// Where a state was in one generation of the cache.
#[derive(Clone, Copy)]
struct Sighting {
    generation: u64,
    position: Position,
}

pub struct GbnfWalker {
    grammar: Arc<Gbnf>,
    saved: Arc<SavedPosition>,
    since_saved: Vec<TokenId>,
    tree: Tree<Sighting>,
    /// Present if the grammar wants JSON keys or items to differ.
    seen: Option<Seen>,
    /// The committed text, if the grammar is a list of distinct terms.
    used: Used,
    /// Spent on the present tentative states. Without a bound, a large tree would stall the pass.
    /// Unset if they are one path, whose outcome must not depend on what the cache holds.
    tentative_work: Option<u64>,
}

/// What a list of distinct terms has left after the committed text and some more.
struct Unused<'a> {
    list: Option<&'a TermList>,
    committed: &'a Used,
    tentative: Vec<u8>,
}

impl Unused<'_> {
    fn with<'t>(&'t self, text: &'t [u8]) -> impl Iterator<Item = u8> + 't {
        self.tentative.iter().chain(text).copied()
    }
}

impl Remaining for Unused<'_> {
    fn has_start(&self, text: &[u8]) -> bool {
        self.list.is_none_or(|list| list.read(self.committed, self.with(text)).is_some())
    }

    fn has_term(&self, text: &[u8]) -> bool {
        self.list.is_none_or(|list| list.ends_a_term(self.committed, self.with(text)))
    }
}

impl From<Exhausted> for GrammarError {
    fn from(_: Exhausted) -> Self {
        Self::Stuck(TOO_MUCH_WORK.into())
    }
}

impl GbnfWalker {
    pub fn new(grammar: Arc<Gbnf>) -> Self {
        let mut cache = grammar.cache.lock();
        let position = cache.load(&grammar.start);
        let tree = Tree::new(Sighting { generation: cache.generation(), position });
        drop(cache);
        let saved = Arc::clone(&grammar.start);
        let seen = grammar.limits.has_distinct.then(Seen::default);
        let (since_saved, used) = Default::default();
        Self { grammar, saved, since_saved, tree, seen, used, tentative_work: Some(0) }
    }

    pub fn max_bytes(limits: &Limits) -> u64 {
        let seen = if limits.has_distinct { distinct::MAX_BYTES } else { limits.used_terms_bytes };
        Tree::<Sighting>::MAX_BYTES + (limits.open_items * Snapshot::BYTES_PER_ITEM + seen) as u64
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.grammar.reader.vocabulary
    }

    /// The bytes from the committed text to a state, and those of one more token.
    fn tentative_bytes(&self, state: State, token: Option<TokenId>) -> Vec<u8> {
        let path = std::iter::successors(self.tree.origin(state), |&(up, _)| self.tree.origin(up));
        let tokens: Vec<_> = token.into_iter().chain(path.map(|(_, token)| token)).collect();
        tokens.iter().rev().flat_map(|&it| self.grammar.reader.spelling(it)).copied().collect()
    }

    fn unused(&self, state: State) -> Unused<'_> {
        let list = self.grammar.automaton.distinct_terms.as_ref();
        let tentative = list.map_or_else(Vec::new, |_| self.tentative_bytes(state, None));
        Unused { list, committed: &self.used, tentative }
    }

    /// Runs an operation after a state's text and perhaps one more token, if keys must differ.
    fn beside_seen<T>(
        &mut self,
        state: State,
        token: Option<TokenId>,
        operation: impl Fn(&Seen, &mut Machine, (Position, Cursor)) -> Result<T, Exhausted>,
    ) -> Result<Option<T>, GrammarError> {
        self.tree.check(state)?;
        let Some(seen) = self.seen.take() else { return Ok(None) };
        let bytes = self.tentative_bytes(state, token);
        let result = self.at(State::COMMITTED, |_, cache, committed| {
            Ok(cache.run(committed, |machine, from| {
                let place = seen.follow(machine, from, &bytes)?;
                place.map(|place| operation(&seen, machine, place)).transpose()
            })?)
        });
        self.seen = Some(seen);
        result?.ok_or_else(|| not_allowed(token.unwrap_or_default())).map(Some)
    }

    /// Runs an operation at a state's position.
    fn at<T>(
        &mut self,
        state: State,
        operation: impl FnOnce(&Gbnf, &mut Cache, Position) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        self.tree.check(state)?;
        let tentative = state != State::COMMITTED;
        if tentative && self.tentative_work > Some(self.grammar.limits.work as u64) {
            return Err(Exhausted.into());
        }
        let grammar = Arc::clone(&self.grammar);
        let mut cache = grammar.cache.lock();
        let before = cache.total_work();
        let result = self
            .find(&mut cache, state)
            .and_then(|position| operation(&grammar, &mut cache, position));
        if tentative && let Some(work) = &mut self.tentative_work {
            *work += cache.total_work() - before;
        }
        result
    }

    fn find(&mut self, cache: &mut Cache, state: State) -> Result<Position, GrammarError> {
        let mut lost = Vec::new();
        let mut ancestor = state;
        let mut position = loop {
            let sighting = *self.tree.note(ancestor);
            if sighting.generation == cache.generation() {
                break sighting.position;
            }
            let Some((parent, token)) = self.tree.origin(ancestor) else {
                break self.find_committed(cache)?;
            };
            lost.push((ancestor, token));
            ancestor = parent;
        };
        for (state, token) in lost.into_iter().rev() {
            let sighting = read(&self.grammar, cache, position, token)?;
            *self.tree.note(state) = sighting;
            position = sighting.position;
        }
        Ok(position)
    }

    fn find_committed(&mut self, cache: &mut Cache) -> Result<Position, GrammarError> {
        let mut position = cache.load(&self.saved);
        for &token in &self.since_saved {
            position = read(&self.grammar, cache, position, token)?.position;
        }
        *self.tree.note(State::COMMITTED) = Sighting { generation: cache.generation(), position };
        Ok(position)
    }
}

fn read(
    grammar: &Gbnf,
    cache: &mut Cache,
    from: Position,
    token: TokenId,
) -> Result<Sighting, GrammarError> {
    let next = cache.run(from, |machine, from| grammar.reader.read(machine, from, token))?;
    Ok(Sighting {
        generation: cache.generation(),
        position: next.ok_or_else(|| not_allowed(token))?,
    })
}

impl GbnfWalker {
    pub fn advance(&mut self, from: State, token: TokenId) -> Result<State, GrammarError> {
        let sighting = self.at(from, |grammar, cache, from| read(grammar, cache, from, token))?;
        self.beside_seen(from, Some(token), |_, _, _| Ok(()))?;
        if !self.unused(from).has_start(self.vocabulary().spelling(token)) {
            return Err(not_allowed(token));
        }
        self.tree.add(from, token, sighting)
    }

    pub fn reach(&mut self, path: &[TokenId]) -> Result<State, GrammarError> {
        self.discard_tentative();
        self.tentative_work = None;
        path.iter().try_fold(State::COMMITTED, |state, &token| self.advance(state, token))
    }

    pub fn next_terms(
        &mut self,
        state: State,
        begun: &[u8],
        limit: usize,
    ) -> Result<NextTerms, GrammarError> {
        self.tree.check(state)?;
        let (tentative, used) = (self.unused(state).tentative, std::mem::take(&mut self.used));
        let found = self.at(state, |grammar, cache, position| {
            let list = grammar.automaton.distinct_terms.as_ref();
            let unused = Unused { list, committed: &used, tentative };
            Ok(cache.run(position, |machine, from| {
                terms::list(machine, from, (begun, limit), &unused)
            })?)
        });
        self.used = used;
        found
    }

    pub fn tokens_within(
        &mut self,
        state: State,
        spelled: (Spelling, &[u8]),
    ) -> Result<Vec<TokenId>, GrammarError> {
        self.at(state, |grammar, cache, position| {
            Ok(cache.run(position, |machine, from| {
                terms::tokens_within(machine, from, spelled, &grammar.reader.vocabulary)
            })?)
        })
    }

    /// Whether only text decides what it matches, and no memory of what came before.
    pub fn is_plain(&self) -> bool {
        self.seen.is_none() && self.grammar.automaton.token_edges.is_empty()
    }

    pub fn text_after(&mut self, text: &[u8]) -> Result<Option<Vec<u8>>, GrammarError> {
        self.at(State::COMMITTED, |_, cache, position| {
            Ok(cache.run(position, |machine, from| terms::text_after(machine, from, text))?)
        })
    }

    /// Takes out of a mask the tokens that repeat a term, or leave no other way.
    fn without_repeats(&self, state: State, mut mask: Arc<TokenMask>) -> Arc<TokenMask> {
        let (unused, vocabulary) = (self.unused(state), self.vocabulary());
        let repeats = |&token: &TokenId| match vocabulary.ends.contains(&token) {
            true => !unused.has_term(&[]),
            false => !unused.has_start(vocabulary.spelling(token)),
        };
        if unused.list.is_some() {
            for token in Vec::from_iter(mask.tokens().filter(repeats)) {
                Arc::make_mut(&mut mask).forbid_range(&(token..=token));
            }
        }
        mask
    }

    pub fn mask(&mut self, state: State) -> Result<Arc<TokenMask>, GrammarError> {
        let mask = self.at(state, |grammar, cache, position| {
            Ok(cache.mask(position, |machine, from| grammar.reader.mask(machine, from))?)
        })?;
        let grammar = Arc::clone(&self.grammar);
        let narrowed = self.beside_seen(state, None, |seen, machine, place| {
            seen.narrow(machine, place, &grammar.reader, Arc::clone(&mask))
        })?;
        Ok(self.without_repeats(state, narrowed.unwrap_or(mask)))
    }

    pub fn is_complete(&mut self, state: State) -> Result<bool, GrammarError> {
        let accepts = self.at(state, |_, cache, position| Ok(cache.machine.accepts(position)))?;
        Ok(accepts && self.unused(state).has_term(&[]))
    }

    pub fn forced_bytes(&mut self, state: State, limit: usize) -> Result<Vec<u8>, GrammarError> {
        self.at(state, |_, cache, position| {
            Ok(cache.run(position, |machine, from| {
                let (mut forced, mut next) = (Vec::new(), Some(from));
                while let Some(position) = next
                    && forced.len() < limit
                    && !machine.accepts(position)
                    && machine.token_edges(position).next().is_none()
                    && let Some(byte) = machine.next_bytes(position).only()
                {
                    forced.push(byte);
                    next = machine.read(position, byte)?;
                }
                Ok(forced)
            })?)
        })
    }

    pub fn commit(&mut self, token: TokenId) -> Result<(), GrammarError> {
        let cursor = self.beside_seen(State::COMMITTED, Some(token), |_, _, place| Ok(place.1))?;
        if self.seen.as_ref().is_some_and(|seen| seen.bytes() > distinct::MAX_BYTES) {
            let cause = "the open objects and sets have more keys and items than can be told apart";
            return Err(GrammarError::Stuck(cause.into()));
        }
        let bytes = self.vocabulary().spelling(token).iter().copied();
        let list = self.grammar.automaton.distinct_terms.as_ref();
        let used = list.map(|list| list.read(&self.used, bytes).ok_or_else(|| not_allowed(token)));
        let used = used.transpose()?;
        let saving = self.since_saved.len() + 1 == SAVE_INTERVAL;
        let (sighting, saved) = self.at(State::COMMITTED, |grammar, cache, from| {
            let sighting = read(grammar, cache, from, token)?;
            Ok((sighting, saving.then(|| cache.save(sighting.position))))
        })?;
        match saved {
            Some(saved) if saved.items() > self.grammar.limits.open_items => {
                return Err(Exhausted.into());
            }
            Some(saved) => {
                self.saved = Arc::new(saved);
                self.since_saved.clear();
            }
            None => self.since_saved.push(token),
        }
        if let (Some(seen), Some(cursor)) = (&mut self.seen, cursor) {
            seen.commit(cursor);
        }
        used.into_iter().for_each(|later| self.used.extend(later));
        *self.tree.note(State::COMMITTED) = sighting;
        Ok(())
    }

    pub fn discard_tentative(&mut self) {
        self.tree.discard_tentative();
        self.tentative_work = Some(0);
    }
}
