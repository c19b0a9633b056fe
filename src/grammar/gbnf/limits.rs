//! How much memory and work a grammar may use. They follow from the grammar and the vocabulary.

use super::automaton::Automaton;
use crate::grammar::Vocabulary;

const MIB: usize = 1 << 20;

/// What the working lists of a step take for each open item.
const SCRATCH_BYTES_PER_ITEM: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Of the cache of states. One mask or token must fit it when it is otherwise empty.
    pub cache_bytes: usize,
    /// Items that one mask or token may follow, starting from an empty cache.
    pub work: usize,
    /// Items that may be open at one place in the text, those of its stacks included.
    pub open_items: usize,
    /// How many masks are kept.
    pub masks: usize,
    /// A mask is worth keeping if it took this many steps in the token trie.
    pub costly_mask_steps: usize,
}

impl Limits {
    pub fn for_decoding(automaton: &Automaton, vocabulary: &Vocabulary) -> Self {
        // A mask reaches no more states than the grammar has places, or the tokens have prefixes.
        // Only a class lets every prefix through, each perhaps into the middle of several terms.
        let per_prefix = if automaton.has_classes { 224 } else { 48 };
        let for_wide_masks = (8 * automaton.bytes()).min(per_prefix * vocabulary.trie.nodes());
        Self { masks: 128, ..Self::with_cache(automaton, 5 * MIB / 2 + for_wide_masks) }
    }

    /// Checking a text has the process to itself, so it can nest deeper.
    pub fn for_checking(automaton: &Automaton) -> Self {
        Self::with_cache(automaton, 64 * MIB)
    }

    fn with_cache(automaton: &Automaton, cache_bytes: usize) -> Self {
        Self {
            cache_bytes: cache_bytes + 512 * automaton.breadth,
            work: 2_000_000 + 256 * automaton.breadth,
            open_items: 16_384 + 4 * automaton.breadth,
            masks: 0,
            costly_mask_steps: 128,
        }
    }

    /// The most that the caches and working lists hold.
    pub fn bytes(&self, mask_bytes: u64) -> u64 {
        (self.cache_bytes + self.open_items * SCRATCH_BYTES_PER_ITEM) as u64
            + self.masks as u64 * mask_bytes
    }
}
