//! The nodes of a search that have slots in the KV cache. They stay there from pass to pass, so a
//! node costs one row however deep it is, and one row a pass is enough to finish.

use rustc_hash::FxHashMap;

use super::CERTAIN;
use queuellm_models::Batch;
use queuellm_text::TokenId;

pub type NodeId = u32;
pub const ROOT: NodeId = 0;
/// A slot with its entry in the table, its copies for a batch, and the slack of each.
pub const SLOT_BYTES: usize = 128;

/// A node's place in its tree. The root has a depth of zero.
#[derive(Debug, Clone, Copy)]
pub struct Link {
    pub token: TokenId,
    pub parent: NodeId,
    pub depth: u32,
}

struct Slot {
    node: NodeId,
    link: Link,
    parent: Option<u32>,
    chance: f32,
}

#[derive(Default)]
pub struct Rows {
    /// They follow the committed tokens: first those of earlier passes, and then this one's.
    slots: Vec<Slot>,
    computed: usize,
    /// Each node's latest slot.
    places: FxHashMap<NodeId, u32>,
}

impl Rows {
    pub fn computed(&self) -> usize {
        self.computed
    }

    pub fn scheduled(&self) -> usize {
        self.slots.len() - self.computed
    }

    /// Those of this pass's rows. They never rise.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        self.slots[self.computed..].iter().map(|slot| slot.chance)
    }

    pub(super) fn node(&self, row: usize) -> NodeId {
        self.slots[self.computed + row].node
    }

    /// Gives a node a row in this pass, after any of its ancestors that have no slot.
    pub(super) fn schedule(&mut self, node: NodeId, chance: f32, link: impl Fn(NodeId) -> Link) {
        if self.places.get(&node).is_some_and(|&at| at as usize >= self.computed) {
            return;
        }
        let chance = chance.min(self.slots[self.computed..].last().map_or(CERTAIN, |it| it.chance));
        let missing = ancestors(node, &link).take_while(|node| !self.places.contains_key(node));
        for node in Vec::from_iter([node].into_iter().chain(missing)).into_iter().rev() {
            let link = link(node);
            let parent = self.places.get(&link.parent).copied().filter(|_| link.depth > 0);
            self.places.insert(node, self.slots.len() as u32);
            self.slots.push(Slot { node, link, parent, chance });
        }
    }

    /// Leaves at most so many rows in this pass.
    pub fn limit(&mut self, rows: usize) {
        self.truncate(self.computed + rows);
    }

    fn truncate(&mut self, slots: usize) {
        if slots < self.slots.len() {
            self.slots.truncate(slots);
            self.computed = self.computed.min(slots);
            self.places.clear();
            self.places.extend(self.slots.iter().map(|slot| slot.node).zip(0..));
        }
    }

    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Keeps the first slots, as far as they lead from the root towards a node. The rest of that path
    /// is scheduled first, so it stays the next time.
    pub(super) fn keep_path_to(&mut self, node: NodeId, link: impl Fn(NodeId) -> Link) {
        let path = Vec::from_iter(ancestors(node, &link));
        let pairs = self.slots[..self.computed].iter().zip(path.iter().rev());
        self.truncate(pairs.take_while(|(slot, node)| slot.node == **node).count());
    }

    /// After a pass. Returns how many of its rows were guesses.
    pub(super) fn complete(&mut self) -> usize {
        let guesses = self.chances().filter(|&chance| chance < CERTAIN).count();
        self.computed = self.slots.len();
        guesses
    }

    /// The slots from the root towards a node, as far as it has any, and how many were guesses.
    pub(super) fn path(&self, node: NodeId, link: impl Fn(NodeId) -> Link) -> (Vec<usize>, usize) {
        let last =
            [node].into_iter().chain(ancestors(node, &link)).find_map(|it| self.places.get(&it));
        let slots = std::iter::successors(last.copied(), |&at| self.slots[at as usize].parent);
        let mut path = Vec::from_iter(slots.map(|at| at as usize));
        path.reverse();
        let guesses = path.iter().filter(|&&at| self.slots[at].chance < CERTAIN).count();
        (path, guesses)
    }

    /// Begins its sequence's rows. `plain` follow the `stored` tokens, and come only before a new tree.
    pub fn add_to_batch(
        &self,
        batch: &mut Batch,
        stored: &[TokenId],
        plain: impl ExactSizeIterator<Item = (TokenId, bool)>,
    ) {
        let (earlier, new) = self.slots.split_at(self.computed);
        let committed = stored.len() + plain.len();
        let parent = |slot: &Slot| {
            slot.parent.map_or(committed.wrapping_sub(1), |at| committed + at as usize)
        };
        batch.resume_tree(stored.len(), earlier.iter().map(|slot| parent(slot) as u32).collect());
        batch.recall(stored, &Vec::from_iter(earlier.iter().map(|slot| slot.link.token)));
        plain.for_each(|(token, wants_logits)| batch.push_token(token, wants_logits));
        for slot in new {
            batch.push_node(slot.link.token, parent(slot), 1 + slot.link.depth as usize);
        }
    }
}

/// The nearest first.
fn ancestors(node: NodeId, link: &impl Fn(NodeId) -> Link) -> impl Iterator<Item = NodeId> {
    let parent = |&node: &NodeId| Some(link(node)).filter(|it| it.depth > 0).map(|it| it.parent);
    std::iter::successors(parent(&node), parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Node `n` has the children `2n + 1` and `2n + 2`.
    fn link(node: NodeId) -> Link {
        Link { token: 100 + node, parent: node.saturating_sub(1) / 2, depth: (node + 1).ilog2() }
    }

    #[test]
    fn a_node_costs_one_row_while_its_parent_has_a_slot() {
        let mut rows = Rows::default();
        [4, 2, 4].into_iter().for_each(|node| rows.schedule(node, CERTAIN, link));
        assert_eq!((rows.scheduled(), rows.complete()), (4, 0));
        rows.schedule(5, 0.5, link);
        let mut batch = Batch::default();
        rows.add_to_batch(&mut batch, &[7; 10], [].into_iter());
        assert_eq!((&batch.tokens[..], &batch.positions[..]), (&[105][..], &[12][..]));
        assert_eq!(batch.segments[0].parents, [9, 10, 11, 10, 13]);
        assert_eq!((rows.complete(), rows.path(11, link)), (1, (vec![0, 3, 4], 1)));
    }

    #[test]
    fn a_path_is_finished_though_every_pass_trims_the_tree() {
        let mut rows = Rows::default();
        rows.schedule(3, CERTAIN, link);
        let mut computed = Vec::new();
        while computed.last() != Some(&14) {
            rows.complete();
            rows.keep_path_to(14, link);
            [14, 1].into_iter().for_each(|node| rows.schedule(node, CERTAIN, link));
            rows.limit(1);
            computed.push(rows.node(0));
        }
        assert_eq!(computed, [2, 6, 14]);
    }
}
