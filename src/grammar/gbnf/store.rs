//! Interned sets of items: the stacks of every open reading of a text, shared as one graph.
//!
//! An item says "go on at this node, and when its procedure ends, with any item of that set".
//! Equal sets have equal ids, so a position is two numbers however deep the text is nested.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::automaton::{Automaton, ByteSet, Call, Gate, Node, NodeId};

pub type SetId = u32;

/// The set with no items.
pub const EMPTY: SetId = 0;

/// What an item and a set are charged: their size, with room for growth and for being copied out.
const ITEM_BYTES: usize = 24;
const SET_BYTES: usize = 112;

/// How often a counted repeat has run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Runs(i32);

impl Runs {
    pub const NONE: Self = Self(0);
    /// Enough, and the upper bound is out of sight. It sorts first, as the count that allows most.
    const FREE: Self = Self(-1);
    /// The lower bound is out of sight.
    const FAR_SHORT: Self = Self(-2);

    pub fn may_leave(self, call: &Call) -> bool {
        self == Self::FREE || self.0 >= call.min as i32
    }

    /// The count after one more run, if the repeat allows one.
    pub fn again(self, call: &Call) -> Option<Self> {
        match call.max {
            _ if self.0 < 0 => Some(self),
            Some(max) => (self.0 < max as i32).then_some(Self(self.0 + 1)),
            None if self.0 + 1 >= call.min as i32 => Some(Self::FREE),
            None => Some(Self(self.0 + 1)),
        }
    }

    /// The count after a gate, if the counter has room for what the gate needs.
    pub fn past(self, gate: &Gate, counter: &Call) -> Option<Self> {
        let has_room =
            self.0 < 0 || counter.max.is_none_or(|max| self.0 as u32 + gate.needs <= max);
        self.again(counter).filter(|_| has_room)
    }

    /// How many more runs the repeat allows.
    pub fn left(self, call: &Call) -> u32 {
        call.max.filter(|_| self.0 >= 0).map_or(u32::MAX, |max| max - self.0 as u32)
    }

    /// Whether this run is the last that the repeat allows.
    pub fn is_last(self, call: &Call) -> bool {
        call.max.is_some_and(|max| self.0 == max as i32)
    }

    /// Forgets a count that makes no difference within the next `horizon` bytes.
    fn blurred(self, call: &Call, horizon: usize) -> Self {
        let beyond = |bound: u32| usize::try_from(bound as i32 - self.0).is_ok_and(|n| n > horizon);
        let max = call.max.map(|max| max.saturating_sub(call.slack));
        if self <= Self::NONE {
            self
        } else if beyond(call.min) {
            Self::FAR_SHORT
        } else if self.may_leave(call) && max.is_none_or(beyond) {
            Self::FREE
        } else {
            self
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Item {
    pub node: NodeId,
    pub then: SetId,
    pub runs: Runs,
}

impl Item {
    pub fn new(node: NodeId, then: SetId) -> Self {
        Self { node, then, runs: Runs::NONE }
    }
}

struct Set {
    items: Range<u32>,
    /// The same set with its counts blurred, which allows the same next tokens.
    blurred: SetId,
    /// An earlier set with the same hash.
    collides_with: Option<SetId>,
    next_bytes: ByteSet,
}

pub struct Store {
    items: Vec<Item>,
    sets: Vec<Set>,
    by_hash: FxHashMap<u32, SetId>,
    /// The length of the longest token.
    horizon: usize,
}

/// Sets copied out of a store with all that they refer to, numbered afresh.
#[derive(Default)]
pub struct Snapshot {
    items: Vec<Item>,
    lengths: Vec<u32>,
    roots: Vec<SetId>,
}

impl Snapshot {
    pub const BYTES_PER_ITEM: usize = size_of::<Item>() + size_of::<u32>();

    pub fn items(&self) -> usize {
        self.items.len()
    }

    /// The most that importing it adds to [`Store::bytes`], blurred sets included.
    pub fn store_bytes(&self) -> usize {
        2 * (self.items.len() * ITEM_BYTES + self.lengths.len() * SET_BYTES)
    }
}

impl Store {
    pub fn new(automaton: &Automaton, horizon: usize) -> Self {
        let mut store =
            Self { items: vec![], sets: vec![], by_hash: FxHashMap::default(), horizon };
        store.intern(automaton, &mut Vec::new());
        store
    }

    /// Depends on which sets are here, and not on the order that they came in.
    pub fn bytes(&self) -> usize {
        self.items.len() * ITEM_BYTES + self.sets.len() * SET_BYTES
    }

    pub fn items(&self, set: SetId) -> &[Item] {
        let range = &self.sets[set as usize].items;
        &self.items[range.start as usize..range.end as usize]
    }

    pub fn next_bytes(&self, set: SetId) -> ByteSet {
        self.sets[set as usize].next_bytes
    }

    pub fn blurred(&self, set: SetId) -> SetId {
        self.sets[set as usize].blurred
    }

    /// The id of a set of items, given in any order. It leaves `items` changed.
    pub fn intern(&mut self, automaton: &Automaton, items: &mut Vec<Item>) -> SetId {
        let (set, is_new) = self.insert(automaton, items);
        if is_new {
            let mut changed = false;
            for item in items.iter_mut() {
                let runs = call_at(automaton, item)
                    .map_or(item.runs, |call| item.runs.blurred(call, self.horizon));
                let blurred = Item { node: item.node, then: self.blurred(item.then), runs };
                changed |= std::mem::replace(item, blurred) != blurred;
            }
            if changed {
                self.sets[set as usize].blurred = self.insert(automaton, items).0;
            }
        }
        set
    }

    fn insert(&mut self, automaton: &Automaton, items: &mut Vec<Item>) -> (SetId, bool) {
        items.sort_unstable();
        // Of two counts that both suffice, the lower allows all that the higher does.
        items.dedup_by(|later, kept| {
            (later.node, later.then) == (kept.node, kept.then)
                && (later.runs == kept.runs
                    || call_at(automaton, kept).is_some_and(|call| kept.runs.may_leave(call)))
        });
        let hash = FxBuildHasher.hash_one(&items) as u32;
        let latest = self.by_hash.get(&hash).copied();
        let mut alike = std::iter::successors(latest, |&set| self.sets[set as usize].collides_with);
        if let Some(set) = alike.find(|&set| self.items(set) == &items[..]) {
            return (set, false);
        }
        let set = self.sets.len() as SetId;
        let mut next_bytes = ByteSet::default();
        items.iter().for_each(|item| automaton.collect_bytes(item.node, &mut next_bytes));
        let start = self.items.len() as u32;
        self.items.extend_from_slice(items);
        let items = start..self.items.len() as u32;
        self.sets.push(Set { items, blurred: set, collides_with: latest, next_bytes });
        self.by_hash.insert(hash, set);
        (set, true)
    }

    pub fn export(&self, roots: &[SetId]) -> Snapshot {
        let mut renumbered = FxHashMap::default();
        let mut waiting = roots.to_vec();
        while let Some(set) = waiting.pop() {
            if renumbered.insert(set, 0).is_none() {
                waiting.extend(self.items(set).iter().map(|item| item.then));
            }
        }
        // A set refers only to older sets, so ascending order has those first.
        let mut reached: Vec<_> = renumbered.keys().copied().collect();
        reached.sort_unstable();
        renumbered.extend(reached.iter().copied().zip(0..));
        let lengths: Vec<_> = reached.iter().map(|&set| self.items(set).len() as u32).collect();
        let mut items = Vec::with_capacity(lengths.iter().sum::<u32>() as usize);
        let originals = reached.iter().flat_map(|&set| self.items(set));
        items.extend(originals.map(|item| Item { then: renumbered[&item.then], ..*item }));
        Snapshot { items, lengths, roots: roots.iter().map(|root| renumbered[root]).collect() }
    }

    /// Returns the ids that the snapshot's roots have here.
    pub fn import(&mut self, automaton: &Automaton, snapshot: &Snapshot) -> Vec<SetId> {
        let mut ids: Vec<SetId> = Vec::with_capacity(snapshot.lengths.len());
        let (mut saved, mut items) = (snapshot.items.iter(), Vec::new());
        for &length in &snapshot.lengths {
            items.clear();
            let own = saved.by_ref().take(length as usize);
            items.extend(own.map(|item| Item { then: ids[item.then as usize], ..*item }));
            ids.push(self.intern(automaton, &mut items));
        }
        snapshot.roots.iter().map(|&root| ids[root as usize]).collect()
    }
}

pub fn call_at<'a>(automaton: &'a Automaton, item: &Item) -> Option<&'a Call> {
    match automaton.node(item.node) {
        Node::Call(call) | Node::Counter(call) => Some(&automaton.calls[call as usize]),
        _ => None,
    }
}
