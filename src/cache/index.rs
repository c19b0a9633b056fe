//! The prefix index: a tree of pages of tokens, each named by a hash of all the tokens up to its end.
//!
//! It knows nothing of keys and values. A page stays while it has a user, a block or a child.

use std::collections::BTreeMap;
use std::rc::Rc;

use sha2::{Digest, Sha256};

use super::scores::Scores;
use queuellm_backend::PAGE_SLOTS;
use queuellm_text::TokenId;

/// A hash of the model, the numerics and all of a sequence's tokens up to the end of a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// What comes before the first page of every sequence that may be shared under `identity`.
    pub fn root(identity: &str) -> Self {
        Self::finish(Sha256::new_with_prefix(identity))
    }

    pub fn then(self, tokens: &[TokenId]) -> Self {
        let mut hash = Sha256::new_with_prefix(self.0);
        tokens.iter().for_each(|token| hash.update(token.to_le_bytes()));
        Self::finish(hash)
    }

    fn finish(hash: Sha256) -> Self {
        let digest = hash.finalize();
        Self(std::array::from_fn(|index| digest[index]))
    }
}

pub struct Node {
    pub parent: Key,
    /// Fewer than a page holds, if a sequence ended here.
    pub tokens: Rc<[TokenId]>,
    pub scores: Scores,
    /// Only requests that keep nothing have had it, so its blocks go with their last user.
    pub is_private: bool,
    users: u32,
    blocks: u32,
}

#[derive(Default)]
pub struct PrefixIndex {
    nodes: BTreeMap<Key, Box<Node>>,
    children: BTreeMap<(Key, Rc<[TokenId]>), Key>,
    /// The pages that have no user.
    idle: usize,
    score_bytes: u64,
}

impl PrefixIndex {
    pub fn idle_pages(&self) -> usize {
        self.idle
    }

    pub fn score_bytes(&self) -> u64 {
        self.score_bytes
    }

    pub fn get(&self, key: Key) -> Option<&Node> {
        self.nodes.get(&key).map(Box::as_ref)
    }

    pub fn is_in_use(&self, key: Key) -> bool {
        self.get(key).is_some_and(|node| node.users > 0)
    }

    /// Holds the page after `parent`, which it enters if it is new.
    pub fn enter(&mut self, parent: Key, tokens: &[TokenId], is_private: bool) -> Key {
        let key = parent.then(tokens);
        self.nodes.entry(key).or_insert_with(|| {
            let (tokens, scores): (Rc<[TokenId]>, _) = (tokens.into(), Scores::default());
            self.children.insert((parent, Rc::clone(&tokens)), key);
            self.idle += 1;
            Box::new(Node { parent, tokens, scores, is_private, users: 0, blocks: 0 })
        });
        self.hold(key);
        key
    }

    pub fn hold(&mut self, key: Key) {
        self.node(key).users += 1;
        self.idle -= usize::from(self[key].users == 1);
    }

    pub fn release(&mut self, key: Key) {
        self.node(key).users -= 1;
        self.idle += usize::from(self[key].users == 0);
        self.prune(key);
    }

    pub fn add_block(&mut self, key: Key) {
        self.node(key).blocks += 1;
    }

    pub fn remove_block(&mut self, key: Key) {
        self.node(key).blocks -= 1;
        self.prune(key);
    }

    pub fn make_public(&mut self, key: Key) {
        self.node(key).is_private = false;
    }

    pub fn set_scores(&mut self, key: Key, scores: Scores) {
        self.score_bytes += scores.bytes();
        self.score_bytes -= std::mem::replace(&mut self.node(key).scores, scores).bytes();
    }

    /// The page after `parent` that begins with the most of `tokens`, and how many that is.
    pub fn closest_child(&self, parent: Key, tokens: &[TokenId]) -> Option<(Key, usize)> {
        let probe = (parent, Rc::from(tokens));
        let before = self.children.range(..&probe).next_back();
        let neighbours = before.into_iter().chain(self.children.range(&probe..).next());
        let siblings = neighbours.filter(|((other, _), _)| *other == parent);
        let matches = siblings.map(|((_, own), &key)| (key, common_prefix(own, tokens)));
        matches.max_by_key(|&(_, count)| count).filter(|&(_, count)| count > 0)
    }

    /// Whether a sequence has ended within the page after `parent`.
    pub fn has_partial_child(&self, parent: Key) -> bool {
        let children = self.children.range((parent, Rc::from([]))..).map(|(child, _)| child);
        children
            .take_while(|(other, _)| *other == parent)
            .any(|(_, tokens)| tokens.len() < PAGE_SLOTS)
    }

    fn node(&mut self, key: Key) -> &mut Node {
        self.nodes.get_mut(&key).expect("a page that is named is in the index")
    }

    /// Removes a page if nothing needs it, and then likewise those before it.
    fn prune(&mut self, mut key: Key) {
        while self.get(key).is_some_and(|node| node.users == 0 && node.blocks == 0)
            && self.children.range((key, Rc::from([]))..).next().is_none_or(|(at, _)| at.0 != key)
            && let Some(node) = self.nodes.remove(&key)
        {
            self.idle -= 1;
            self.score_bytes -= node.scores.bytes();
            key = node.parent;
            self.children.remove(&(node.parent, node.tokens));
        }
    }
}

impl std::ops::Index<Key> for PrefixIndex {
    type Output = Node;

    fn index(&self, key: Key) -> &Node {
        &self.nodes[&key]
    }
}

pub fn common_prefix(a: &[TokenId], b: &[TokenId]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
