//! A layer's operations on caches of entries: pooling, selecting keys, and attending to a selection.
//!
//! An entry's *number* counts a sequence's entries by position. Its *place* says where it is stored.

mod attend;
mod pool;
mod scratch;
mod select;
#[cfg(test)]
mod tests;
mod view;
mod visit;

pub use attend::SparseKeys;
pub use scratch::{SparseScratch, SparseSizes};
pub use select::{Candidates, Selector};

use super::LayerCaches;
use queuellm_backend::{Backend, EntryShape};
use view::View;

/// The numbers of the keys that a row has selected, ascending. `None` if it has all that it sees.
pub(crate) type Selection = Option<Box<[u32]>>;

/// A cache of entries: its shape, its group and its place in that.
#[derive(Clone, Copy)]
struct EntryCache {
    shape: EntryShape,
    at: (usize, usize),
}

/// A cache, and where the entries of nodes go that are not in the slots of their positions.
#[derive(Clone, Copy)]
struct Entries {
    own: EntryCache,
    drafts: EntryCache,
}

impl<B: Backend> LayerCaches<'_, B> {
    fn entries_at(&self, index: usize) -> Option<Entries> {
        let cache = |at: (usize, usize)| {
            Some(EntryCache { shape: self.layout.groups()[at.0].spec.entries()?, at })
        };
        let own = cache(self.layout.caches()[index])?;
        Some(Entries { own, drafts: self.layout.draft_cache(index).and_then(cache).unwrap_or(own) })
    }

    /// The latest cache of a kind that the pass has stored in, in any layer.
    fn latest_entries(&self, is_wanted: impl Fn(EntryShape) -> bool) -> Entries {
        let earlier = (0..self.next_cache).filter_map(|index| self.entries_at(index));
        earlier.rev().find(|it| is_wanted(it.own.shape)).expect("the dry run found such a cache")
    }

    /// Takes the layer's next cache, and stores in it the rows that end a pool.
    fn store_entries(&mut self, parts: &[&B::Rows]) -> Entries {
        let Entries { own, drafts } =
            self.entries_at(self.next_cache).expect("the dry run declared entries here");
        self.next_cache += 1;
        for (segment, open) in &mut self.sequences {
            let mut writes = [Vec::new(), Vec::new()];
            for (row, view) in segment.rows.clone().zip(View::of_rows(segment)) {
                if view.len().is_multiple_of(own.shape.pool) {
                    writes[usize::from(!view.is_in_place())].push((row, view.slot(view.len() - 1)));
                }
            }
            for (EntryCache { shape, at }, mut writes) in [own, drafts].into_iter().zip(writes) {
                let (first_page, pages) = open.pages(at);
                let first_place = first_page * shape.per_page();
                writes.iter_mut().for_each(|(_, slot)| *slot = shape.place(*slot) - first_place);
                if !writes.is_empty() {
                    self.backend.write_entries(shape, parts, &writes, pages);
                }
            }
        }
        Entries { own, drafts }
    }
}
