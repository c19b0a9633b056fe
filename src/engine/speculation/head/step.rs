//! Lays out the rows of one step of a draft head.

use std::ops::Range;

use queuellm_backend::Backend;
use queuellm_models::Batch;

use super::cache::HeadCache;
use crate::speculation::proposer::Draft;
use crate::speculation::tree::{NodeId, ROOT};

#[derive(Default)]
pub struct Step {
    pub batch: Batch,
    pub states: Vec<f32>,
    /// One for each segment.
    pub requests: Vec<usize>,
    /// The expansions that the rows with logits are for.
    pub expansions: Range<usize>,
}

impl Step {
    /// Adds a node's row. A root comes after its request's unread tokens, and if those do not all
    /// fit in `most_rows`, it has to be added again to the next step.
    pub fn add<B: Backend>(
        &mut self,
        request: usize,
        Draft { state, tree, .. }: &mut Draft<'_>,
        node: NodeId,
        most_rows: usize,
    ) {
        let cache = state.cache_mut::<HeadCache<B>>().expect("its cache has been grown");
        if self.requests.last() != Some(&request) {
            self.requests.push(request);
            self.batch.resume_tree(cache.kv.len(), std::mem::take(&mut cache.parents));
        }
        let slot = if node == ROOT {
            let unread = cache.states.len();
            let count = unread.min(most_rows - self.batch.tokens.len());
            for index in 0..count {
                let token = cache.states.read(index, &mut self.states);
                self.batch.push_token(token, index + 1 == unread);
            }
            cache.states.remove(0..count);
            if count < unread {
                return;
            }
            cache.has_read_root = true;
            cache.kv.len() + count - 1
        } else {
            let node = &tree.nodes[node];
            let parent_slot = tree.nodes[node.parent].draft_slot.expect("parents are read first");
            cache.states.read(parent_slot + 1 - cache.kv.len(), &mut self.states);
            self.batch.push_node(node.token, parent_slot, node.depth)
        };
        tree.nodes[node].draft_slot = Some(slot);
        self.expansions.end += 1;
    }

    pub fn clear(&mut self) {
        self.batch = Batch::default();
        self.states.clear();
        self.requests.clear();
        self.expansions.start = self.expansions.end;
    }
}
