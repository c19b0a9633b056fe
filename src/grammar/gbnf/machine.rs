//! Runs the automaton as a deterministic one, whose states are made when they are first reached.

use std::collections::BinaryHeap;
use std::num::NonZeroU32;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::automaton::{ACCEPT, Automaton, ByteSet, Node, NodeId, RETURN, TokenEdge};
use super::limits::Limits;
use super::store::{EMPTY, Item, SetId, Store, call_at};

/// What a remembered transition is charged: an entry of a hash table that has just grown.
const TRANSITION_BYTES: usize = 40;

/// A place in a text. It is valid for one [`Machine`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    /// If only one item is open, its node. The inside of a term thus needs nothing stored.
    pub node: Option<NodeId>,
    /// What follows that node's procedure, or else all open items, one for each node.
    pub set: SetId,
}

/// The machine has used up its memory or its work.
#[derive(Debug, Clone, Copy)]
pub struct Exhausted;

/// Both meters count what the machine holds. Neither depends on the order it was made in.
pub struct Machine {
    automaton: Arc<Automaton>,
    limits: Limits,
    pub store: Store,
    /// Keyed by a set, and a byte to read from it or, from 256 on, a node to enter before it. The
    /// value is a position in eight bytes: node 0 returns, so it is never the one that is open.
    transitions: FxHashMap<(SetId, u32), (Option<NonZeroU32>, SetId)>,
    work: usize,
    closure: Closure,
}

/// The working lists for finding all that is open without reading further.
#[derive(Default)]
struct Closure {
    seen: FxHashSet<Item>,
    waiting: Vec<Item>,
    /// The rank and entry of a procedure, and an item for it to return to.
    calls: BinaryHeap<(u32, NodeId, Item)>,
    /// Items that read a byte or a token, or accept.
    open: Vec<Item>,
    members: Vec<Item>,
}

impl Closure {
    fn visit(&mut self, item: Item) {
        if self.seen.insert(item) {
            self.waiting.push(item);
        }
    }
}

impl Machine {
    pub fn new(automaton: Arc<Automaton>, limits: Limits, horizon: usize) -> Self {
        Self {
            store: Store::new(&automaton, horizon),
            automaton,
            limits,
            transitions: FxHashMap::default(),
            work: 0,
            closure: Closure::default(),
        }
    }

    pub fn automaton(&self) -> &Arc<Automaton> {
        &self.automaton
    }

    pub fn bytes(&self) -> usize {
        self.store.bytes() + self.transitions.len() * TRANSITION_BYTES
    }

    pub fn work(&self) -> usize {
        self.work
    }

    /// Counts work, and checks both meters.
    pub fn charge(&mut self, work: usize) -> Result<(), Exhausted> {
        self.work += work;
        if self.work > self.limits.work || self.bytes() > self.limits.cache_bytes {
            return Err(Exhausted);
        }
        Ok(())
    }

    pub fn start(&mut self) -> Result<Position, Exhausted> {
        let accept = self.store.intern(&self.automaton, &mut vec![Item::new(ACCEPT, EMPTY)]);
        self.close(&[Item::new(self.automaton.start, accept)])
    }

    pub fn accepts(&self, position: Position) -> bool {
        self.open_items(position).next().is_some_and(|item| item.node == ACCEPT)
    }

    /// See [`Automaton::distinct`]. Its node is among the first, and items are sorted by node.
    pub fn wants_distinct(&self, position: Position) -> bool {
        let mut nodes = self.open_items(position).map(|item| Some(item.node));
        nodes.find(|&node| node >= self.automaton.distinct) == Some(self.automaton.distinct)
    }

    /// A count such that a text with nothing to escape may come if and only if it is no longer.
    pub fn free_characters(&self, position: Position) -> Option<u32> {
        let automaton = &self.automaton;
        let is_free = |item: Item| automaton.free_text.binary_search(&item.node).is_ok();
        if !automaton.free_text.is_empty() && self.open_items(position).any(is_free) {
            return Some(u32::MAX);
        }
        let (character, mut count) = (automaton.any_character?, None);
        for item in self.open_items(position) {
            if item.node == character {
                let left =
                    |caller: &Item| call_at(automaton, caller).map_or(0, |it| caller.runs.left(it));
                count = self.store.items(item.then).iter().map(left).max();
            } else if !matches!(
                automaton.node(item.node),
                Node::Range { low: b'"', high: b'"', .. }
            ) {
                return None;
            }
        }
        count.map(|after_this| after_this.saturating_add(1))
    }

    pub fn open_items(&self, position: Position) -> impl Iterator<Item = Item> {
        let alone = position.node.map(|node| Item::new(node, position.set));
        let set = if alone.is_some() { EMPTY } else { position.set };
        alone.into_iter().chain(self.store.items(set).iter().copied())
    }

    /// The token literals that may match here, and what follows each one's procedure.
    pub fn token_edges(&self, position: Position) -> impl Iterator<Item = (TokenEdge, SetId)> {
        let any = if self.automaton.token_edges.is_empty() { 0 } else { usize::MAX };
        self.open_items(position).take(any).filter_map(|item| {
            match self.automaton.node(item.node) {
                Node::Token(edge) => Some((self.automaton.token_edges[edge as usize], item.then)),
                _ => None,
            }
        })
    }

    pub fn next_bytes(&self, position: Position) -> ByteSet {
        let Some(node) = position.node else { return self.store.next_bytes(position.set) };
        let mut bytes = ByteSet::default();
        self.automaton.collect_bytes(node, &mut bytes);
        bytes
    }

    /// Nothing if the byte is not allowed.
    #[inline]
    pub fn read(&mut self, from: Position, byte: u8) -> Result<Option<Position>, Exhausted> {
        let key = match from.node {
            Some(node) => match self.automaton.follow(node, byte) {
                None => return Ok(None),
                Some(next) if self.automaton.reads_bytes(next) => {
                    return Ok(Some(Position { node: Some(next), ..from }));
                }
                Some(next) => (from.set, 256 + next),
            },
            None => (from.set, byte.into()),
        };
        match self.transitions.get(&key) {
            Some(&(node, set)) => Ok(Some(Position { node: node.map(NonZeroU32::get), set })),
            None => self.learn(key, from, byte),
        }
    }

    #[cold]
    fn learn(
        &mut self,
        key: (SetId, u32),
        from: Position,
        byte: u8,
    ) -> Result<Option<Position>, Exhausted> {
        if !self.next_bytes(from).contains(byte) {
            return Ok(None);
        }
        let follow =
            |item: Item| Some(Item::new(self.automaton.follow(item.node, byte)?, item.then));
        let moved: Vec<_> = self.open_items(from).filter_map(follow).collect();
        self.charge(self.open_items(from).count())?;
        let position = self.close(&moved)?;
        self.transitions.insert(key, (position.node.and_then(NonZeroU32::new), position.set));
        Ok(Some(position))
    }

    /// The position at which these items are open, and all that follows from them unread.
    pub fn close(&mut self, items: &[Item]) -> Result<Position, Exhausted> {
        let automaton = Arc::clone(&self.automaton);
        let mut closure = std::mem::take(&mut self.closure);
        items.iter().for_each(|&item| closure.visit(item));
        self.explore(&mut closure, true)?;
        // Callers rank higher, so all of a procedure's are known when its turn comes.
        while let Some(&(rank, entry, _)) = closure.calls.peek() {
            while let Some(&(next_rank, _, caller)) = closure.calls.peek()
                && next_rank == rank
            {
                closure.calls.pop();
                self.add_member(&mut closure.members, caller)?;
            }
            let callers = self.intern(&mut closure.members)?;
            closure.visit(Item::new(entry, callers));
            self.explore(&mut closure, false)?;
        }

        closure.open.sort_unstable();
        let mut open = Vec::new();
        for alike in closure.open.chunk_by(|a, b| a.node == b.node) {
            let mut item = alike[0];
            if alike.len() > 1 {
                for other in alike {
                    self.add_member(&mut closure.members, Item::new(RETURN, other.then))?;
                }
                item.then = self.intern(&mut closure.members)?;
            }
            open.push(item);
        }
        closure.open.clear();
        closure.seen.clear();
        // Clearing takes time in proportion to capacity, which one wide step must not leave behind.
        closure.seen.shrink_to(256);
        self.closure = closure;
        Ok(match open[..] {
            [item] if automaton.reads_bytes(item.node) => {
                Position { node: Some(item.node), set: item.then }
            }
            _ => Position { node: None, set: self.intern(&mut open)? },
        })
    }

    /// Follows forks and calls. A procedure that was only just called does not return: its caller
    /// has already gone on, if the procedure can match the empty text.
    fn explore(&mut self, closure: &mut Closure, may_return: bool) -> Result<(), Exhausted> {
        while let Some(item) = closure.waiting.pop() {
            let mut work = 1;
            match self.automaton.node(item.node) {
                Node::Return if may_return => {
                    let callers = self.store.items(item.then);
                    callers.iter().for_each(|&caller| closure.visit(caller));
                    work += callers.len();
                }
                Node::Return => {}
                Node::Fork(fork) => {
                    let targets = self.automaton.fork_targets(fork);
                    targets.iter().for_each(|&node| closure.visit(Item::new(node, item.then)));
                    work += targets.len();
                }
                Node::Call(call) => {
                    let call = &self.automaton.calls[call as usize];
                    let after = Item::new(call.next, item.then);
                    if item.runs.may_leave(call) {
                        closure.visit(after);
                    }
                    if let Some(runs) = item.runs.again(call) {
                        let caller = if runs.is_last(call) { after } else { Item { runs, ..item } };
                        closure.calls.push((call.rank, call.entry, caller));
                    }
                }
                Node::Counter(call) => {
                    closure.visit(Item::new(self.automaton.calls[call as usize].next, item.then));
                }
                Node::Gate(gate) => {
                    let gate = self.automaton.gates[gate as usize];
                    let counters = self.store.items(item.then);
                    work += counters.len();
                    closure.members.extend(counters.iter().filter_map(|counter| {
                        let runs = counter.runs.past(&gate, call_at(&self.automaton, counter)?)?;
                        Some(Item { runs, ..*counter })
                    }));
                    if !closure.members.is_empty() {
                        let counters = self.intern(&mut closure.members)?;
                        closure.visit(Item::new(gate.next, counters));
                    }
                }
                _ => closure.open.push(item),
            }
            self.charge(work)?;
            if closure.seen.len() > self.limits.open_items {
                return Err(Exhausted);
            }
        }
        Ok(())
    }

    /// An item that would only return gives way to its callers: right recursion builds no stack.
    fn add_member(&mut self, members: &mut Vec<Item>, item: Item) -> Result<(), Exhausted> {
        if item.node != RETURN {
            members.push(item);
            return Ok(());
        }
        let callers = self.store.items(item.then);
        members.extend_from_slice(callers);
        self.charge(callers.len())
    }

    /// Empties `members`.
    fn intern(&mut self, members: &mut Vec<Item>) -> Result<SetId, Exhausted> {
        let set = self.store.intern(&self.automaton, members);
        members.clear();
        self.charge(0).map(|()| set)
    }
}
