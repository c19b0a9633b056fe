//! What all matchers of a grammar share, and why its limits do not depend on what is in it.
//!
//! When the machine is exhausted it is replaced, and the operation runs again. Only an operation
//! that exhausts a machine holding nothing but its own position has failed. One that succeeds on a
//! used machine would also succeed on that fresh one, since all that it needs is on the meters.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::automaton::{Automaton, NodeId};
use super::limits::Limits;
use super::machine::{Exhausted, Machine, Position};
use super::store::Snapshot;
use crate::TokenMask;

/// A position that belongs to no machine.
pub struct SavedPosition {
    node: Option<NodeId>,
    sets: Snapshot,
}

impl SavedPosition {
    pub fn items(&self) -> usize {
        self.sets.items()
    }
}

struct KeptMask {
    mask: Arc<TokenMask>,
    cost: u64,
    /// Its cost, above the floor at its last use. The lowest is evicted (the GreedyDual policy).
    worth: u64,
}

pub struct Cache {
    automaton: Arc<Automaton>,
    limits: Limits,
    horizon: usize,
    pub machine: Machine,
    /// Counts the machines. A position is valid in the generation that made it.
    generation: u64,
    earlier_work: u64,
    masks: FxHashMap<Position, KeptMask>,
    /// The worth of the mask that was evicted last.
    floor: u64,
}

impl Cache {
    /// `horizon` is the length of the longest token.
    pub fn new(automaton: Automaton, limits: Limits, horizon: usize) -> Self {
        let automaton = Arc::new(automaton);
        Self {
            machine: Machine::new(Arc::clone(&automaton), limits, horizon),
            automaton,
            limits,
            horizon,
            generation: 0,
            earlier_work: 0,
            masks: FxHashMap::default(),
            floor: 0,
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The work of all machines so far.
    pub fn total_work(&self) -> u64 {
        self.earlier_work + self.machine.work() as u64
    }

    /// Runs an operation from a position, which it is given anew if the machine had to be replaced.
    pub fn run<T>(
        &mut self,
        from: Position,
        mut operation: impl FnMut(&mut Machine, Position) -> Result<T, Exhausted>,
    ) -> Result<T, Exhausted> {
        let mut attempt = |machine: &mut Machine, from| {
            let result = operation(machine, from)?;
            machine.charge(0).map(|()| result)
        };
        if let Ok(result) = attempt(&mut self.machine, from) {
            return Ok(result);
        }
        let saved = self.save(from);
        loop {
            self.replace_machine();
            let from = self.restore(&saved);
            match attempt(&mut self.machine, from) {
                Err(Exhausted) if !self.masks.is_empty() => self.masks.clear(),
                outcome => return outcome,
            }
        }
    }

    pub fn save(&self, position: Position) -> SavedPosition {
        SavedPosition { node: position.node, sets: self.machine.store.export(&[position.set]) }
    }

    /// Brings a position back, making room for it if need be.
    pub fn load(&mut self, saved: &SavedPosition) -> Position {
        if self.machine.bytes() + saved.sets.store_bytes() > self.limits.cache_bytes {
            self.replace_machine();
        }
        self.restore(saved)
    }

    fn restore(&mut self, saved: &SavedPosition) -> Position {
        Position {
            node: saved.node,
            set: self.machine.store.import(&self.automaton, &saved.sets)[0],
        }
    }

    /// Keeps the masks, unless their positions would crowd the new machine.
    fn replace_machine(&mut self) {
        let (positions, masks): (Vec<_>, Vec<_>) = self.masks.drain().unzip();
        let sets: Vec<_> = positions.iter().map(|position| position.set).collect();
        let snapshot = self.machine.store.export(&sets);
        self.earlier_work = self.total_work();
        self.generation += 1;
        self.machine = Machine::new(Arc::clone(&self.automaton), self.limits, self.horizon);
        if snapshot.store_bytes() <= self.limits.cache_bytes / 2 {
            let sets = self.machine.store.import(&self.automaton, &snapshot);
            let positions =
                positions.into_iter().zip(sets).map(|(old, set)| Position { set, ..old });
            self.masks.extend(positions.zip(masks));
        }
    }

    /// The mask at a position. `compute` returns it with the number of steps that it took.
    pub fn mask(
        &mut self,
        position: Position,
        mut compute: impl FnMut(&mut Machine, Position) -> Result<(TokenMask, usize), Exhausted>,
    ) -> Result<Arc<TokenMask>, Exhausted> {
        let blurred = Position { set: self.machine.store.blurred(position.set), ..position };
        if let Some(cached) = self.masks.get_mut(&blurred) {
            cached.worth = self.floor + cached.cost;
            return Ok(Arc::clone(&cached.mask));
        }
        let (key, (mask, steps)) =
            self.run(blurred, |machine, from| Ok((from, compute(machine, from)?)))?;
        let mask = Arc::new(mask);
        if steps >= self.limits.costly_mask_steps {
            self.keep(key, &mask, steps as u64);
        }
        Ok(mask)
    }

    fn keep(&mut self, key: Position, mask: &Arc<TokenMask>, cost: u64) {
        if self.masks.len() >= self.limits.masks
            && let Some((&least, cached)) = self.masks.iter().min_by_key(|(_, cached)| cached.worth)
        {
            self.floor = cached.worth;
            self.masks.remove(&least);
        }
        self.masks.insert(key, KeptMask { mask: Arc::clone(mask), cost, worth: self.floor + cost });
    }
}
