//! One request's way through a grammar.
//!
//! A walker owns nothing in the shared cache. It keeps a recent position in saved form and the
//! tokens since, so after an eviction it finds any of its states again by reading them once more.

use std::sync::Arc;

use super::cache::{Cache, SavedPosition};
use super::distinct::{self, Cursor, Seen};
use super::machine::{Exhausted, Machine, Position};
use super::store::Snapshot;
use super::{Gbnf, Limits, TOO_MUCH_WORK};
use crate::tree::Tree;
use crate::{GrammarError, State, TokenMask, not_allowed};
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
    /// Spent on the present tentative states. Without a bound, a large tree would stall the pass.
    tentative_work: u64,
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
        Self { grammar, saved, since_saved: Vec::new(), tree, seen, tentative_work: 0 }
    }

    pub fn max_bytes(limits: &Limits) -> u64 {
        let seen = if limits.has_distinct { distinct::MAX_BYTES } else { 0 };
        Tree::<Sighting>::MAX_BYTES + (limits.open_items * Snapshot::BYTES_PER_ITEM + seen) as u64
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
        let path = std::iter::successors(self.tree.origin(state), |&(up, _)| self.tree.origin(up));
        let tokens: Vec<_> = token.into_iter().chain(path.map(|(_, token)| token)).collect();
        let reader = &self.grammar.reader;
        let bytes: Vec<_> =
            tokens.iter().rev().flat_map(|&it| reader.spelling(it)).copied().collect();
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
        if tentative && self.tentative_work > self.grammar.limits.work as u64 {
            return Err(Exhausted.into());
        }
        let grammar = Arc::clone(&self.grammar);
        let mut cache = grammar.cache.lock();
        let before = cache.total_work();
        let result = self
            .find(&mut cache, state)
            .and_then(|position| operation(&grammar, &mut cache, position));
        if tentative {
            self.tentative_work += cache.total_work() - before;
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
        self.tree.add(from, token, sighting)
    }

    pub fn mask(&mut self, state: State) -> Result<Arc<TokenMask>, GrammarError> {
        let mask = self.at(state, |grammar, cache, position| {
            Ok(cache.mask(position, |machine, from| grammar.reader.mask(machine, from))?)
        })?;
        let grammar = Arc::clone(&self.grammar);
        let narrowed = self.beside_seen(state, None, |seen, machine, place| {
            seen.narrow(machine, place, &grammar.reader, Arc::clone(&mask))
        })?;
        Ok(narrowed.unwrap_or(mask))
    }

    pub fn is_complete(&mut self, state: State) -> Result<bool, GrammarError> {
        self.at(state, |_, cache, position| Ok(cache.machine.accepts(position)))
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
        *self.tree.note(State::COMMITTED) = sighting;
        Ok(())
    }

    pub fn discard_tentative(&mut self) {
        self.tree.discard_tentative();
        self.tentative_work = 0;
    }
}
