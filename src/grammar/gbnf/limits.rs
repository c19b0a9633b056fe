//! How much memory and work a grammar may use. They follow from the grammar and the vocabulary.

use super::automaton::Automaton;
use crate::Vocabulary;
use crate::list::TermList;

const MIB: usize = 1 << 20;

/// What the working lists of a step take for each open item.
const SCRATCH_BYTES_PER_ITEM: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Of the cache of states. One mask or token must fit it when it is otherwise empty.
    pub cache_bytes: usize,
    /// Reserved beside the cache, for the moments when a table grows or the cache is replaced.
    pub spare_bytes: usize,
    /// Items that one mask or token may follow, starting from an empty cache.
    pub work: usize,
    /// Items that may be open at one place in the text, those of its stacks included.
    pub open_items: usize,
    /// How many masks are kept.
    pub masks: usize,
    /// A mask is worth keeping if it took this many steps in the token trie.
    pub costly_mask_steps: usize,
    /// Whether a request remembers JSON keys and items.
    pub has_distinct: bool,
    /// What a request takes to remember which terms of a list it has used.
    pub used_terms_bytes: usize,
}

impl Limits {
    pub fn for_gbnf(automaton: &Automaton, vocabulary: &Vocabulary) -> Self {
        let Automaton { breadth, has_classes, ref distinct_terms, .. } = *automaton;
        Self {
            used_terms_bytes: distinct_terms.as_ref().map_or(0, TermList::used_bytes),
            ..Self::for_size(automaton.bytes(), breadth, has_classes, vocabulary)
        }
    }

    /// The same from the facts of an automaton. No limit shrinks as one of them grows.
    pub fn for_size(
        bytes: usize,
        breadth: usize,
        has_classes: bool,
        vocabulary: &Vocabulary,
    ) -> Self {
        // A mask reaches no more states than the grammar has places, or the tokens have prefixes.
        // Only a class lets every prefix through, each perhaps into the middle of several terms.
        let per_prefix = if has_classes { 224 } else { 48 };
        let for_wide_masks = (8 * bytes).min(per_prefix * vocabulary.trie.nodes());
        // A table that grows is held twice for a moment, which matters once the cache is large.
        Self {
            masks: 128,
            spare_bytes: for_wide_masks / 2,
            ..Self::with_cache(breadth, 5 * MIB / 2 + for_wide_masks)
        }
    }

    /// Far smaller, since each request may bring a schema of its own. JSON is read in one way, or in
    /// one for each option of a union, and it nests less deeply than what GBNF is used for.
    pub fn for_schema(automaton: &Automaton, vocabulary: &Vocabulary) -> Self {
        let for_size = (4 * automaton.bytes()).min(16 * vocabulary.trie.nodes());
        let limits =
            Self::with_cache(automaton.breadth, MIB / 2 + for_size + automaton.wide_mask_bytes);
        Self {
            spare_bytes: limits.cache_bytes / 2,
            open_items: 1024 + 8 * automaton.breadth,
            masks: (16 + automaton.calls.len()).min(128),
            has_distinct: automaton.distinct.is_some(),
            ..limits
        }
    }

    /// Checking a text has the process to itself, so it can nest deeper.
    pub fn for_checking(automaton: &Automaton) -> Self {
        let limits = Self::with_cache(automaton.breadth, 64 * MIB);
        Self { open_items: limits.open_items + 4 * automaton.breadth, ..limits }
    }

    fn with_cache(breadth: usize, cache_bytes: usize) -> Self {
        Self {
            cache_bytes: cache_bytes + 512 * breadth,
            spare_bytes: 0,
            work: 2_000_000 + 256 * breadth,
            open_items: 16_384 + 4 * breadth,
            masks: 0,
            costly_mask_steps: 128,
            has_distinct: false,
            used_terms_bytes: 0,
        }
    }

    /// The most that the caches and working lists hold.
    pub fn bytes(&self, mask_bytes: u64) -> u64 {
        (self.cache_bytes + self.spare_bytes + self.open_items * SCRATCH_BYTES_PER_ITEM) as u64
            + self.masks as u64 * mask_bytes
    }
}
