//! The compiled grammar: automata over bytes that call one another. It never changes.

use std::sync::Arc;

use crate::list::TermList;
use queuellm_text::calls::Reply;

pub type NodeId = u32;

/// Ends a procedure. A call that continues here is a tail call.
pub const RETURN: NodeId = 0;
/// Where the root returns to.
pub const ACCEPT: NodeId = 1;

/// Eight bytes, because a list of terms has a node for nearly every byte. Numbers index the tables.
#[derive(Debug, Clone, Copy)]
pub enum Node {
    Return,
    Accept,
    Range {
        low: u8,
        high: u8,
        next: NodeId,
    },
    /// Sorted, disjoint ranges.
    Branch {
        count: u16,
        first: u32,
    },
    Fork(u32),
    Call(u32),
    Token(u32),
    /// Where a procedure with gates returns to. Its item's runs count the gates that were passed, up
    /// to the `max` of this entry of the calls.
    Counter(u32),
    Gate(u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Edge {
    pub low: u8,
    pub high: u8,
    pub next: NodeId,
}

/// Runs a procedure between `min` and `max` times. A plain call runs it once.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub entry: NodeId,
    /// Names the procedure, and is higher than the rank of any that it can begin by calling.
    pub rank: u32,
    /// Zero if the procedure matches the empty text, so that only runs that match bytes count.
    pub min: u32,
    pub max: Option<u32>,
    pub next: NodeId,
    /// Of a counter, the most that one of its gates needs.
    pub slack: u32,
}

/// Counts one character of a string whose length is bounded.
#[derive(Debug, Clone, Copy)]
pub struct Gate {
    /// It opens if the counter has room for this many: the character, and the shortest ending.
    pub needs: u32,
    pub next: NodeId,
}

#[derive(Debug, Clone, Copy)]
pub struct TokenEdge {
    pub set: u32,
    pub next: NodeId,
}

#[derive(Default)]
pub struct Automaton {
    pub start: NodeId,
    pub nodes: Vec<Node>,
    pub edges: Vec<Edge>,
    /// For each fork, the number of its targets and then the targets.
    pub forks: Vec<u32>,
    pub calls: Vec<Call>,
    pub gates: Vec<Gate>,
    pub token_edges: Vec<TokenEdge>,
    /// A node that reads nothing. It is open after the bracket or comma before a JSON key or item
    /// that must differ from the others.
    pub distinct: Option<NodeId>,
    /// About how many alternatives can be open at once with no ambiguity. Limits grow with it.
    pub breadth: usize,
    pub has_classes: bool,
    /// Sorted. From these nodes of a JSON string, any text that needs no escape may come.
    pub free_text: Vec<NodeId>,
    /// The entry of the procedure that reads any one character of a JSON string.
    pub any_character: Option<NodeId>,
    /// What one mask may add to the cache in the strings of a schema.
    pub wide_mask_bytes: usize,
    /// Set if it reads a reply that may call tools. Each marker is then one byte to it.
    pub reply: Option<Arc<Reply>>,
    /// Sorted. The nodes that can read first once a choice or a repeat is over, or as a repeat begins.
    pub term_starts: Vec<NodeId>,
    /// The terms of a list that may have each of them once.
    pub distinct_terms: Option<TermList>,
}

impl Automaton {
    pub fn node(&self, id: NodeId) -> Node {
        self.nodes[id as usize]
    }

    pub fn reads_bytes(&self, id: NodeId) -> bool {
        matches!(self.node(id), Node::Range { .. } | Node::Branch { .. })
    }

    pub fn fork_targets(&self, fork: u32) -> &[NodeId] {
        &self.forks[fork as usize + 1..][..self.forks[fork as usize] as usize]
    }

    fn branch_edges(&self, first: u32, count: u16) -> &[Edge] {
        &self.edges[first as usize..][..count.into()]
    }

    pub fn follow(&self, id: NodeId, byte: u8) -> Option<NodeId> {
        match self.node(id) {
            Node::Range { low, high, next } => (low..=high).contains(&byte).then_some(next),
            Node::Branch { count, first } => {
                let edges = self.branch_edges(first, count);
                let edge = edges.get(edges.partition_point(|edge| edge.high < byte))?;
                (edge.low <= byte).then_some(edge.next)
            }
            _ => None,
        }
    }

    /// The lowest and the highest byte of each range that a node reads.
    pub fn ranges(&self, id: NodeId) -> impl Iterator<Item = (u8, u8)> {
        let (only, edges) = match self.node(id) {
            Node::Range { low, high, .. } => (Some((low, high)), &[][..]),
            Node::Branch { count, first } => (None, self.branch_edges(first, count)),
            _ => (None, &[][..]),
        };
        only.into_iter().chain(edges.iter().map(|edge| (edge.low, edge.high)))
    }

    /// Adds the bytes that a node reads.
    pub fn collect_bytes(&self, id: NodeId, bytes: &mut ByteSet) {
        self.ranges(id).for_each(|(low, high)| bytes.insert(low, high));
    }

    /// Whether a node reads free text: a token literal, or a range of a class that is not white space.
    pub fn is_free(&self, id: NodeId) -> bool {
        matches!(self.node(id), Node::Token(_))
            || self.has_classes && self.ranges(id).any(|(low, high)| low < high && high > b' ')
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.nodes[..])
            + size_of_val(&self.edges[..])
            + size_of_val(&self.forks[..])
            + size_of_val(&self.calls[..])
            + size_of_val(&self.gates[..])
            + size_of_val(&self.free_text[..])
            + size_of_val(&self.token_edges[..])
            + self.reply.as_ref().map_or(0, |reply| reply.memory_bytes())
            + size_of_val(&self.term_starts[..])
            + self.distinct_terms.as_ref().map_or(0, TermList::bytes)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ByteSet([u64; 4]);

impl ByteSet {
    fn insert(&mut self, low: u8, high: u8) {
        for word in low / 64..=high / 64 {
            let (from, to) = (low.saturating_sub(word * 64), (high - word * 64).min(63));
            self.0[usize::from(word)] |= (u64::MAX << from) & (u64::MAX >> (63 - to));
        }
    }

    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1
    }

    /// Ascending.
    pub fn iter(mut self) -> impl Iterator<Item = u8> {
        std::iter::from_fn(move || {
            let index = self.0.iter().position(|&word| word != 0)?;
            let bit = self.0[index].trailing_zeros();
            self.0[index] &= !(1 << bit);
            Some(index as u8 * 64 + bit as u8)
        })
    }

    /// The byte, if there is exactly one.
    pub fn only(&self) -> Option<u8> {
        let word = self.0.iter().position(|&word| word != 0)?;
        let alone = self.0.iter().map(|word| word.count_ones()).sum::<u32>() == 1;
        alone.then(|| word as u8 * 64 + self.0[word].trailing_zeros() as u8)
    }
}
