//! Cuts the ways that cannot finish, so that every prefix that is allowed can be completed.

use super::assembler::Assembler;
use crate::gbnf::automaton::{Node, NodeId, RETURN};
use crate::schema::meter::{List, Result};

/// Moves the items that pass to the front, and counts them.
fn retain<T: Copy>(items: &mut [T], test: impl Fn(T) -> bool) -> usize {
    let mut kept = 0;
    for index in 0..items.len() {
        if test(items[index]) {
            items[kept] = items[index];
            kept += 1;
        }
    }
    kept
}

impl Assembler {
    /// Visits each node with each node that it leads to.
    fn each_link(&self, mut visit: impl FnMut(NodeId, NodeId)) {
        for (id, &node) in (0..).zip(self.nodes.iter()) {
            match node {
                Node::Range { next, .. } => visit(id, next),
                Node::Branch { count, first } => {
                    self.edges[first as usize..][..count.into()]
                        .iter()
                        .for_each(|it| visit(id, it.next));
                }
                Node::Fork(fork) => {
                    let targets =
                        &self.forks[fork as usize + 1..][..self.forks[fork as usize] as usize];
                    targets.iter().for_each(|&target| visit(id, target));
                }
                Node::Call(call) | Node::Counter(call) => {
                    visit(id, self.calls[call as usize].entry);
                    visit(id, self.calls[call as usize].next);
                }
                Node::Gate(gate) => visit(id, self.gates[gate as usize].next),
                Node::Return | Node::Accept | Node::Token(_) => {}
            }
        }
    }

    /// For each node, whether some text leads from it to the end of its procedure.
    pub fn live_nodes(&self) -> Result<List<bool>> {
        // The nodes that lead to node n are `sources[starts[n]..starts[n + 1]]`.
        let mut starts = self.meter.filled(0u32, self.nodes.len() + 1)?;
        self.each_link(|_, to| starts[to as usize] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut sources = self.meter.filled(0, starts[self.nodes.len()] as usize)?;
        self.each_link(|from, to| {
            starts[to as usize] -= 1;
            sources[starts[to as usize] as usize] = from;
        });

        let mut live = self.meter.filled(false, self.nodes.len())?;
        let mut found = self.meter.collect([RETURN as usize])?;
        live[RETURN as usize] = true;
        while let Some(id) = found.pop() {
            for &source in &sources[starts[id] as usize..starts[id + 1] as usize] {
                let finishes = match self.nodes[source as usize] {
                    Node::Call(call) | Node::Counter(call) => {
                        let call = &self.calls[call as usize];
                        live[call.next as usize] && (call.min == 0 || live[call.entry as usize])
                    }
                    _ => true,
                };
                if finishes && !std::mem::replace(&mut live[source as usize], true) {
                    found.push(source as usize)?;
                }
            }
        }
        Ok(live)
    }

    pub(super) fn cut(&mut self, stays: impl Fn(NodeId) -> bool) {
        for node in self.nodes.iter_mut() {
            match node {
                Node::Branch { count, first } => {
                    let edges = &mut self.edges[*first as usize..][..usize::from(*count)];
                    *count = retain(edges, |edge| stays(edge.next)) as u16;
                }
                Node::Fork(fork) => {
                    let (count, targets) = self.forks[*fork as usize..].split_at_mut(1);
                    count[0] = retain(&mut targets[..count[0] as usize], &stays) as u32;
                }
                Node::Call(call) if !stays(self.calls[*call as usize].entry) => {
                    self.calls[*call as usize].max = Some(0);
                }
                _ => {}
            }
        }
    }
}
