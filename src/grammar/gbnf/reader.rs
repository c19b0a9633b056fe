//! From bytes to tokens: which ones a position allows, and where one leads.

use std::sync::Arc;

use super::machine::{Exhausted, Machine, Position};
use super::store::Item;
use super::terms;
use super::tokens::TokenSets;
use crate::trie::TokenTrie;
use crate::{END_OF_TERM, TokenMask, Vocabulary};
use queuellm_text::TokenId;

pub struct TokenReader {
    pub vocabulary: Arc<Vocabulary>,
    pub literals: TokenSets,
    /// The tokens of tool calls' markup, each with the one byte that it is read as.
    pub markers: Vec<(TokenId, u8)>,
}

impl TokenReader {
    fn marker(&self, token: TokenId) -> Option<&[u8]> {
        self.markers.iter().find(|it| it.0 == token).map(|it| std::slice::from_ref(&it.1))
    }

    /// The bytes that the machine reads for a token.
    pub fn spelling(&self, token: TokenId) -> &[u8] {
        self.marker(token).unwrap_or_else(|| self.vocabulary.spelling(token))
    }

    /// Nothing if the token is not allowed.
    pub fn read(
        &self,
        machine: &mut Machine,
        from: Position,
        token: TokenId,
    ) -> Result<Option<Position>, Exhausted> {
        if token == END_OF_TERM {
            return terms::after_term(machine, from).map(Some);
        }
        let is_text = self.vocabulary.text.allows(token)
            && !self.literals.is_named(token)
            && self.vocabulary.like_markers.binary_search(&token).is_err();
        let mut as_text = (is_text || self.marker(token).is_some()).then_some(from);
        for &byte in self.spelling(token) {
            let Some(position) = as_text else { break };
            as_text = machine.read(position, byte)?;
        }
        let mut items: Vec<_> = machine
            .token_edges(from)
            .filter(|(edge, _)| {
                self.literals.sets[edge.set as usize].contains(token, &self.vocabulary)
            })
            .map(|(edge, then)| Item::new(edge.next, then))
            .collect();
        if items.is_empty() {
            return Ok(as_text);
        }
        items.extend(as_text.into_iter().flat_map(|position| machine.open_items(position)));
        machine.close(&items).map(Some)
    }

    /// The tokens that are allowed, and how many steps it took to find them.
    pub fn mask(
        &self,
        machine: &mut Machine,
        from: Position,
    ) -> Result<(TokenMask, usize), Exhausted> {
        let (mut mask, mut steps) = self.text_mask(machine, from)?;
        self.literals.forbid_named(&mut mask);
        if !self.markers.is_empty() {
            let markers = self.markers.iter().map(|marker| &marker.0);
            for &token in markers.chain(&self.vocabulary.like_markers) {
                mask.forbid_range(&(token..=token));
            }
            let next = machine.next_bytes(from);
            self.markers.iter().filter(|it| next.contains(it.1)).for_each(|it| mask.allow(it.0));
        }
        let sets: Vec<_> = machine.token_edges(from).map(|(edge, _)| edge.set as usize).collect();
        for set in sets.into_iter().map(|set| &self.literals.sets[set]) {
            let work = set.work(&self.vocabulary);
            machine.charge(work)?;
            steps += work;
            set.add_to(&mut mask, &self.vocabulary);
        }
        if machine.accepts(from) {
            self.vocabulary.ends.iter().for_each(|&token| mask.allow(token));
        }
        Ok((mask, steps))
    }

    /// Walks the token trie beside the machine. A byte that is refused cuts off all below it.
    fn text_mask(
        &self,
        machine: &mut Machine,
        from: Position,
    ) -> Result<(TokenMask, usize), Exhausted> {
        let (plain, size) = (&self.vocabulary.plain, self.vocabulary.size());
        let (trie, mut mask, mut steps) = match machine.free_characters(from) {
            Some(count) => (&plain.others, plain.up_to(count), size / 32),
            None => (&self.vocabulary.trie, TokenMask::none(size), 0),
        };
        let mut waiting = Vec::with_capacity(64);
        waiting.push((TokenTrie::ROOT, from));
        while let Some((node, position)) = waiting.pop() {
            let allowed = machine.next_bytes(position);
            let children = trie.children(node);
            for (child, &byte) in children.clone().zip(trie.bytes(children)) {
                if !allowed.contains(byte) {
                    continue;
                }
                steps += 1;
                if let Some(token) = trie.token(child) {
                    mask.allow(token);
                }
                if !trie.children(child).is_empty()
                    && let Some(next) = machine.read(position, byte)?
                {
                    waiting.push((child, next));
                }
            }
        }
        for &(token, twin) in trie.twins() {
            if mask.allows(token) {
                mask.allow(twin);
            }
        }
        Ok((mask, steps))
    }
}
