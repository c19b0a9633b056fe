//! Puts the engine's automaton together under the meter, each node before the one that it leads to
//! or in a place that was allotted for it.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::gbnf::automaton::{Automaton, Call, Edge, Gate, Node, NodeId};
use crate::schema::keywords::Count;
use crate::schema::meter::{List, Meter, Result, Table};

/// Matches nothing.
pub const DEAD: NodeId = 2;
/// See [`Automaton::distinct`].
const DISTINCT: NodeId = 3;
const NO_EDGES: Node = Node::Branch { count: 0, first: 0 };

pub const ONCE: Count = Count { min: 1, max: Some(1) };

/// Never matches the empty text.
#[derive(Clone, Copy)]
pub struct Procedure {
    pub entry: NodeId,
    /// Whether it may begin by calling others, which then begin with a byte.
    pub calls_first: bool,
}

impl Procedure {
    pub const fn at(entry: NodeId) -> Self {
        Self { entry, calls_first: false }
    }
}

pub struct Assembler {
    pub(super) nodes: List<Node>,
    pub(super) edges: List<Edge>,
    pub(super) forks: List<u32>,
    pub(super) calls: List<Call>,
    pub(super) gates: List<Gate>,
    /// See [`Automaton::free_text`].
    pub(super) free_text: List<NodeId>,
    /// Branches by the hash of their edges.
    branches: Table<u64, NodeId>,
    has_distinct: bool,
    /// See [`Automaton::breadth`].
    pub breadth: usize,
    pub(super) meter: Meter,
}

impl Assembler {
    pub fn new(meter: &Meter) -> Result<Self> {
        Ok(Self {
            nodes: meter.collect([Node::Return, Node::Accept, NO_EDGES, NO_EDGES])?,
            edges: meter.list(),
            forks: meter.list(),
            calls: meter.list(),
            gates: meter.list(),
            free_text: meter.list(),
            branches: meter.table(),
            has_distinct: false,
            breadth: 0,
            meter: meter.clone(),
        })
    }

    /// A node that matches nothing until it is set.
    pub fn allot(&mut self) -> Result<NodeId> {
        self.nodes.push(NO_EDGES)
    }

    /// Makes an allotted node a choice of these.
    pub fn set_fork(&mut self, id: NodeId, targets: &[NodeId]) -> Result<()> {
        self.nodes[id as usize] = Node::Fork(self.forks.push(targets.len() as u32)?);
        self.forks.extend(targets.iter().copied())
    }

    pub fn set_branch(&mut self, id: NodeId, edges: &[Edge]) -> Result<()> {
        self.nodes[id as usize] = match *edges {
            [Edge { low, high, next }] => Node::Range { low, high, next },
            _ => {
                let first = self.edges.len() as u32;
                self.edges.extend(edges.iter().copied())?;
                Node::Branch { count: edges.len() as u16, first }
            }
        };
        Ok(())
    }

    pub fn fork(&mut self, targets: &[NodeId]) -> Result<NodeId> {
        let mut live = targets.iter().filter(|&&target| target != DEAD);
        match (live.next(), live.next()) {
            (only, None) => Ok(only.copied().unwrap_or(DEAD)),
            _ => self.allot().and_then(|id| self.set_fork(id, targets).map(|()| id)),
        }
    }

    /// Shares a branch with the same edges, if there is one.
    pub fn branch(&mut self, edges: &[Edge]) -> Result<NodeId> {
        let hash = FxBuildHasher.hash_one(edges);
        if let Some(&id) = self.branches.get(&hash)
            && match self.nodes[id as usize] {
                Node::Range { low, high, next } => edges == [Edge { low, high, next }],
                Node::Branch { count, first } => {
                    edges == &self.edges[first as usize..][..count.into()]
                }
                _ => false,
            }
        {
            return Ok(id);
        }
        let id = self.allot()?;
        self.branches.insert(hash, id)?;
        self.set_branch(id, edges).map(|()| id)
    }

    pub fn literal(&mut self, bytes: &[u8], next: NodeId) -> Result<NodeId> {
        bytes.iter().rev().try_fold(next, |next, &byte| match next {
            DEAD => Ok(DEAD),
            _ => self.nodes.push(Node::Range { low: byte, high: byte, next }),
        })
    }

    pub fn call(&mut self, procedure: Procedure, runs: Count, next: NodeId) -> Result<NodeId> {
        if next == DEAD || procedure.entry == DEAD || runs.max == Some(0) || runs.is_empty() {
            return Ok(if runs.min == 0 { next } else { DEAD });
        }
        let (entry, Count { min, max }) = (procedure.entry, runs);
        let rank = entry | u32::from(procedure.calls_first) << 31;
        let call = self.calls.push(Call { entry, rank, min, max, next, slack: 0 })?;
        self.nodes.push(Node::Call(call))
    }

    /// Runs a procedure that may pass `max` gates. No gate of it needs more than `slack`.
    pub fn counted(&mut self, entry: NodeId, max: u32, slack: u32, next: NodeId) -> Result<NodeId> {
        let counter =
            self.calls.push(Call { entry, rank: 0, min: 0, max: Some(max), next, slack })?;
        let counter = self.nodes.push(Node::Counter(counter))?;
        self.call(Procedure::at(entry), ONCE, counter)
    }

    pub fn gate(&mut self, needs: u32, next: NodeId) -> Result<NodeId> {
        let gate = self.gates.push(Gate { needs, next })?;
        self.nodes.push(Node::Gate(gate))
    }

    /// If `wanted`, the key or item that comes next must differ from those before it.
    pub fn distinct(&mut self, wanted: bool, next: NodeId) -> Result<NodeId> {
        if !wanted || next == DEAD {
            return Ok(next);
        }
        self.has_distinct = true;
        self.fork(&[DISTINCT, next])
    }

    /// `live` says which nodes can finish. The ways to all others are cut.
    pub fn finish(mut self, start: NodeId, live: &[bool]) -> Result<Automaton> {
        self.cut(|id| id == DISTINCT || live[id as usize]);
        drop(self.branches);
        Ok(Automaton {
            start,
            nodes: self.nodes.into_vec()?,
            edges: self.edges.into_vec()?,
            forks: self.forks.into_vec()?,
            calls: self.calls.into_vec()?,
            gates: self.gates.into_vec()?,
            free_text: self.free_text.into_vec()?,
            distinct: self.has_distinct.then_some(DISTINCT),
            breadth: self.breadth,
            ..Automaton::default()
        })
    }
}
