//! The text tokens of a vocabulary, arranged by their bytes.

use std::collections::VecDeque;
use std::ops::Range;

use queuellm_text::TokenId;

const NO_TOKEN: TokenId = TokenId::MAX;

/// Nodes lie in breadth-first order, so the children of one are neighbours, sorted by byte.
pub struct TokenTrie {
    bytes: Vec<u8>,
    tokens: Vec<TokenId>,
    /// One entry more than there are nodes.
    first_children: Vec<u32>,
    /// Pairs of a token in the trie and another with the same bytes, as byte fallback makes.
    twins: Vec<(TokenId, TokenId)>,
}

impl TokenTrie {
    pub const ROOT: usize = 0;
    pub const BYTES_PER_NODE: usize = 9;

    pub fn new(mut spellings: Vec<(&[u8], TokenId)>) -> Self {
        spellings.sort_unstable();
        let mut trie =
            Self { bytes: vec![0], tokens: vec![], first_children: vec![], twins: vec![] };
        let mut waiting = VecDeque::from([(&spellings[..], 0)]);
        while let Some((group, depth)) = waiting.pop_front() {
            let ending = group.iter().take_while(|(bytes, _)| bytes.len() == depth).count();
            let (here, longer) = group.split_at(ending);
            trie.tokens.push(here.first().map_or(NO_TOKEN, |&(_, token)| token));
            trie.twins.extend(here.iter().skip(1).map(|&(_, twin)| (here[0].1, twin)));
            trie.first_children.push(trie.bytes.len() as u32);
            for child in longer.chunk_by(|a, b| a.0[depth] == b.0[depth]) {
                trie.bytes.push(child[0].0[depth]);
                waiting.push_back((child, depth + 1));
            }
        }
        trie.first_children.push(trie.bytes.len() as u32);
        trie.bytes.shrink_to_fit();
        trie.tokens.shrink_to_fit();
        trie.first_children.shrink_to_fit();
        trie
    }

    pub fn nodes(&self) -> usize {
        self.bytes.len()
    }

    pub fn children(&self, node: usize) -> Range<usize> {
        self.first_children[node] as usize..self.first_children[node + 1] as usize
    }

    /// The bytes that lead to these nodes.
    pub fn bytes(&self, nodes: Range<usize>) -> &[u8] {
        &self.bytes[nodes]
    }

    pub fn token(&self, node: usize) -> Option<TokenId> {
        Some(self.tokens[node]).filter(|&token| token != NO_TOKEN)
    }

    /// The tokens that begin with a node's bytes, without their twins.
    pub fn tokens_from(&self, node: usize) -> impl Iterator<Item = TokenId> {
        let below = |level: &Range<usize>| {
            let level =
                self.first_children[level.start] as usize..self.first_children[level.end] as usize;
            (!level.is_empty()).then_some(level)
        };
        std::iter::successors(Some(node..node + 1), below).flatten().filter_map(|it| self.token(it))
    }

    pub fn twins(&self) -> &[(TokenId, TokenId)] {
        &self.twins
    }

    /// The token that is spelled exactly so.
    pub fn find(&self, spelling: &[u8]) -> Option<TokenId> {
        let node = spelling.iter().try_fold(Self::ROOT, |node, byte| {
            let children = self.children(node);
            Some(children.start + self.bytes(children).binary_search(byte).ok()?)
        })?;
        self.token(node)
    }
}
