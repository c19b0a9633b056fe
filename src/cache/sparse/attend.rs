//! Attention over a list of entries for each row.
//!
//! A row's entries are gathered, in the order of its list, into pages of its own. Ordinary attention then
//! takes those for a context, a span at a time. So the work follows the list's length, and the bits depend
//! on nothing but the list.

use std::iter::Peekable;

use super::scratch::{SparseScratch, VISITED_ENTRIES};
use super::view::View;
use super::visit::SequencePages;
use super::{Entries, EntryCache, Selection};
use crate::LayerCaches;
use queuellm_backend::{
    AttentionShape, Backend, EntryRef, EntryShape, Gather, PAGE_SLOTS, PageRef, SPAN_PAGES,
    Segment, Span,
};
use queuellm_base::error::Result;

const BLOCK_SLOTS: usize = SPAN_PAGES * PAGE_SLOTS;
/// What a row gets where entries are in memory, and rows can as well take turns.
const RESIDENT_ROW_PAGES: usize = 8;

/// What a row attends to. `Rows` stands for activations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SparseKeys<Rows> {
    /// The tokens of the pools that it has selected, and those of the pool that has not ended.
    Tokens { pool: usize },
    /// The entries that `entries` has in the rows that end a pool, all or those that it has selected,
    /// and then the tokens of its window.
    Compressed { entries: Rows, pool: usize, is_selected: bool },
    /// Those that it has selected of the entries that an earlier layer stored, and then its own window.
    Shared { pool: usize },
}

impl<Rows> SparseKeys<Rows> {
    pub fn map<Other>(self, change: impl FnOnce(Rows) -> Other) -> SparseKeys<Other> {
        match self {
            Self::Tokens { pool } => SparseKeys::Tokens { pool },
            Self::Shared { pool } => SparseKeys::Shared { pool },
            Self::Compressed { entries, pool, is_selected } => {
                SparseKeys::Compressed { entries: change(entries), pool, is_selected }
            }
        }
    }

    pub fn as_ref(&self) -> SparseKeys<&Rows> {
        match *self {
            Self::Tokens { pool } => SparseKeys::Tokens { pool },
            Self::Shared { pool } => SparseKeys::Shared { pool },
            Self::Compressed { ref entries, pool, is_selected } => {
                SparseKeys::Compressed { entries, pool, is_selected }
            }
        }
    }

    /// The caches that attention of this shape takes, in order, if an indexer keeps so many keys.
    pub fn caches(&self, shape: AttentionShape, keep: usize) -> Vec<EntryShape> {
        match *self {
            Self::Tokens { pool } => {
                assert!(shape.window.is_none(), "selected tokens have no window");
                vec![EntryShape::attended(shape, Some((keep + 1) * pool - 1))]
            }
            Self::Shared { .. } => vec![EntryShape::attended(shape, None)],
            Self::Compressed { pool, is_selected, .. } => {
                assert!(shape.window.is_some(), "compressed entries go with a window");
                let entries = EntryShape::attended(shape, is_selected.then_some(keep));
                vec![
                    EntryShape::attended(shape, None),
                    EntryShape { pool, window: None, ..entries },
                ]
            }
        }
    }
}

/// Which of a cache's entries a row takes.
#[derive(Clone, Copy)]
enum Part {
    Tokens {
        pool: usize,
    },
    /// Compressed entries that lie in place, or the others, which are in the slots of their nodes.
    Compressed {
        pool: usize,
        is_selected: bool,
        in_place: bool,
    },
    Window(usize),
}

type Places<'a> = Box<dyn Iterator<Item = usize> + 'a>;

impl Part {
    fn places<'a>(self, shape: EntryShape, view: &'a View, selection: &'a Selection) -> Places<'a> {
        let numbers = |pool: usize, is_selected: bool| -> Places<'a> {
            match selection.as_ref().filter(|_| is_selected) {
                Some(numbers) => Box::new(numbers.iter().map(|&number| number as usize)),
                None => Box::new(0..view.len() / pool),
            }
        };
        match self {
            Self::Tokens { pool } => {
                let tokens =
                    numbers(pool, true).flat_map(move |number| number * pool..(number + 1) * pool);
                Box::new(
                    tokens.map(|position| view.slot(position)).chain(view.last(view.len() % pool)),
                )
            }
            Self::Compressed { pool, is_selected, in_place } => {
                let ends = numbers(pool, is_selected).map(move |number| (number + 1) * pool - 1);
                let ends = ends.filter(move |&end| (end < view.in_place) == in_place);
                Box::new(ends.map(move |end| shape.place(view.slot(end))))
            }
            Self::Window(window) => Box::new(view.last(window)),
        }
    }
}

/// The buffers of attention.
struct Operands<'a, B: Backend> {
    backend: &'a B,
    shape: AttentionShape,
    q: &'a B::Rows,
    sinks: Option<&'a B::Rows>,
    softmax: &'a mut B::Rows,
    out: &'a mut B::Rows,
}

/// A row on its way through its list.
struct Row<'a, B: Backend> {
    /// The row as the last of a sequence that is as long as its list.
    segment: Segment,
    pages: &'a mut [B::Page],
    /// How many entries it has attended to, and how many more are in its pages.
    attended: usize,
    gathered: usize,
}

impl<B: Backend> LayerCaches<'_, B> {
    /// Stores the rows' keys and values, and then attends to `keys`. Latent attention ignores `v`.
    pub fn attend_sparse(
        &mut self,
        keys: SparseKeys<&B::Rows>,
        [q, k, v]: [&B::Rows; 3],
        sinks: Option<&B::Rows>,
        (softmax, scratch): (&mut B::Rows, &mut SparseScratch<B>),
        out: &mut B::Rows,
    ) -> Result<()> {
        let stored = self.layout.groups()[self.layout.caches()[self.next_cache].0].spec.entries();
        let shape =
            stored.and_then(EntryShape::attention).expect("the dry run declared attention here");
        let tokens = self.store_entries(&[k, v][..if shape.latent.is_some() { 1 } else { 2 }]).own;
        let before_window = |Entries { own, drafts }, is_selected| {
            let part = |in_place| Part::Compressed { pool: own.shape.pool, is_selected, in_place };
            // Entries that wait for their path to be accepted are gathered as the others are.
            let shape = EntryShape { purpose: own.shape.purpose, ..drafts.shape };
            let window = Part::Window(tokens.shape.window.unwrap_or(usize::MAX));
            vec![(own, part(true)), (EntryCache { shape, ..drafts }, part(false)), (tokens, window)]
        };
        let parts = match keys {
            SparseKeys::Tokens { pool } => vec![(tokens, Part::Tokens { pool })],
            SparseKeys::Compressed { entries, is_selected, .. } => {
                before_window(self.store_entries(&[entries]), is_selected)
            }
            SparseKeys::Shared { .. } => {
                before_window(self.latest_entries(EntryShape::is_selected), true)
            }
        };
        let mut operands = Operands { backend: self.backend, shape, q, sinks, softmax, out };
        for sequence in 0..self.sequences.len() {
            let segment = self.sequences[sequence].0;
            let mut pages = self.pages_of(sequence);
            let is_streamed = parts.iter().any(|&(cache, _)| pages.is_streamed(cache));
            let at_once =
                scratch.pages.len() / if is_streamed { SPAN_PAGES } else { RESIDENT_ROW_PAGES };
            let (views, open) = (Vec::from_iter(View::of_rows(segment)), pages.open);
            let selection = |slot: usize| open.selections.get(slot - open.len()).unwrap_or(&None);
            let rows = Vec::from_iter(views.iter().zip((segment.first_slot..).map(selection)));
            for (first, rows) in segment.rows.clone().step_by(at_once).zip(rows.chunks(at_once)) {
                operands.attend_rows(first, rows, &parts, &mut pages, &mut scratch.pages)?;
            }
        }
        Ok(())
    }
}

impl<B: Backend> Operands<'_, B> {
    /// Takes some rows, from `first` on, through their lists together, so that they share their reads.
    fn attend_rows(
        &mut self,
        first: usize,
        views: &[(&View, &Selection)],
        parts: &[(EntryCache, Part)],
        stored: &mut SequencePages<'_, B>,
        scratch: &mut [B::Page],
    ) -> Result<()> {
        let pages = scratch.chunks_mut(scratch.len() / views.len() / SPAN_PAGES * SPAN_PAGES);
        let rows = (first..).zip(views).zip(pages).map(|((row, &(view, selection)), pages)| {
            let len: usize = parts
                .iter()
                .map(|(cache, part)| part.places(cache.shape, view, selection).count())
                .sum();
            let segment = Segment {
                rows: row..row + 1,
                first_slot: len - 1,
                committed: len,
                parents: Vec::new(),
            };
            Row { segment, pages, attended: 0, gathered: 0 }
        });
        let mut rows = Vec::from_iter(rows);
        for &(cache, part) in parts {
            let lists =
                || views.iter().map(|&(view, selection)| part.places(cache.shape, view, selection));
            let mut wanted = Vec::from_iter(lists().map(Iterator::peekable));
            stored.visit(cache, union(lists()), VISITED_ENTRIES, |places, entries| {
                while self.gather(cache.shape, &mut rows, &mut wanted, (places, entries)) {
                    self.attend_gathered(&mut rows);
                }
                Ok(())
            })?;
        }
        self.attend_gathered(&mut rows);
        Ok(())
    }

    /// Gives each row those of the entries at hand that it wants next. True if one had no room for them all.
    fn gather(
        &self,
        shape: EntryShape,
        rows: &mut [Row<'_, B>],
        wanted: &mut [Peekable<Places<'_>>],
        (places, entries): (&[usize], &[EntryRef<'_, B>]),
    ) -> bool {
        let is_at_hand = |place: &usize| *place <= places[places.len() - 1];
        let lists = rows.iter().zip(wanted.iter_mut()).map(|(row, wanted)| {
            let own = std::iter::from_fn(|| wanted.next_if(is_at_hand));
            let own = own.take(row.pages.len() * PAGE_SLOTS - row.gathered);
            Vec::from_iter(own.map(|place| entries[places.partition_point(|&at| at < place)]))
        });
        let lists = Vec::from_iter(lists);
        let gathers = rows.iter_mut().zip(&lists).map(|(row, entries)| {
            row.gathered += entries.len();
            Gather { entries, first_slot: row.gathered - entries.len(), pages: row.pages }
        });
        self.backend.gather_entries(shape, &mut Vec::from_iter(gathers));
        wanted.iter_mut().any(|wanted| wanted.peek().is_some_and(is_at_hand))
    }

    /// Attends to each row's whole blocks, or to all that it has if that ends its list.
    fn attend_gathered(&mut self, rows: &mut [Row<'_, B>]) {
        let ready =
            rows.iter().map(|row| match row.attended + row.gathered == row.segment.committed {
                true => row.gathered,
                false => row.gathered / BLOCK_SLOTS * BLOCK_SLOTS,
            });
        let ready = Vec::from_iter(ready);
        let pages = rows.iter().zip(&ready).map(|(row, slots)| {
            Vec::from_iter(row.pages[..slots.div_ceil(PAGE_SLOTS)].iter().map(PageRef::Held))
        });
        let pages = Vec::from_iter(pages);
        let spans = rows.iter().zip(&ready).zip(&pages).filter(|((_, slots), _)| **slots > 0);
        let spans = Vec::from_iter(spans.map(|((row, slots), pages)| Span {
            segment: &row.segment,
            first_page: row.attended / PAGE_SLOTS,
            pages,
            opens: row.attended == 0,
            closes: row.attended + slots == row.segment.committed,
        }));
        if !spans.is_empty() {
            self.backend.attend(self.shape, self.q, self.sinks, &spans, self.softmax, self.out);
        }
        for (row, slots) in rows.iter_mut().zip(ready) {
            (row.attended, row.gathered) = (row.attended + slots, row.gathered - slots);
            row.pages.rotate_left(slots / PAGE_SLOTS);
        }
    }
}

/// The places that are in any of the lists, ascending. It takes a bit for each place in their range.
fn union<'a>(lists: impl Iterator<Item = Places<'a>>) -> impl Iterator<Item = usize> {
    let mut words: Vec<u64> = Vec::new();
    for place in lists.flatten() {
        words.resize(words.len().max(place / 64 + 1), 0);
        words[place / 64] |= 1 << (place % 64);
    }
    words.into_iter().enumerate().flat_map(|(index, word)| {
        let bits = std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)));
        bits.take_while(|&word| word != 0)
            .map(move |word| 64 * index + word.trailing_zeros() as usize)
    })
}
