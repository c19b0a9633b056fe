//! A few queries against one block of positions, by online softmax.
//!
//! Blocks are fixed by position, a score is a sum in the order of the head's dimensions, and values
//! are added in the order of their positions. So a query gets the same bits whichever slots hold
//! its keys and whichever queries share its tile. A value that it does not see is never added.

use std::array::from_ref;
use std::ops::Range;

use super::kernels::{self, Ahead, BLOCK, Run, Scores};
use super::reader::Reader;
use super::softmax::{self, Softmax};
use super::view::{Tree, View};
use crate::cpu::simd::{LINE, Simd};
use crate::{PAGE_SLOTS, SPAN_PAGES};

/// The most queries in a tile.
pub const QUERIES: usize = 6;

pub struct Tile<'a, 'b, S> {
    pub s: S,
    pub tree: Tree<'a>,
    pub reader: &'a mut Reader<'b, S>,
    pub lookahead: Lookahead,
    /// The block's first position.
    pub base: usize,
    /// Which of the unit's tiles this is.
    pub index: usize,
}

/// How a unit's tiles share the prefetching of the next block. Pages lie anywhere, so the hardware
/// cannot guess it. Each tile takes one part of a page while it scores, and one while it weighs.
#[derive(Clone, Copy)]
pub struct Lookahead {
    tiles: usize,
    part_bytes: usize,
    /// [`Ahead`]'s step in either phase.
    steps: [usize; 2],
}

impl Lookahead {
    /// `widths` are those of a key and of a value.
    pub fn new(head_bytes: usize, tiles: usize, widths: [usize; 2]) -> Self {
        let part_bytes = head_bytes / (2 * tiles);
        let steps = widths.map(|width| (part_bytes * LINE).div_ceil(2 * PAGE_SLOTS * width));
        Self { tiles, part_bytes, steps }
    }
}

/// What a query sees of a block, counted from the block's first position.
#[derive(Clone)]
struct Seen {
    in_place: Range<usize>,
    /// These follow `in_place`.
    in_tree: Range<usize>,
}

impl<S: Simd> Tile<'_, '_, S> {
    /// Adds the block to every query's softmax, and its weighted values to the query's row of `sums`.
    pub fn attend<const COUNT: usize>(
        &mut self,
        queries: &[[f32; COUNT]],
        views: &[View; COUNT],
        softmax: &mut [Softmax; COUNT],
        scores: &mut Scores<COUNT>,
        sums: &mut [f32],
    ) {
        let base = self.base;
        if !views.iter().all(|view| view.start <= base && base + BLOCK <= view.in_place) {
            return self.attend_partly(queries, views, softmax, scores, sums);
        }
        for first in (0..BLOCK).step_by(PAGE_SLOTS) {
            self.score(queries, (base + first) / PAGE_SLOTS, scores, first);
        }
        softmax::update(self.s, softmax, scores, sums, sums.len() / COUNT);
        self.weigh_in_place(0..BLOCK, scores, sums);
    }

    /// The same for a block at the edge of a window, at the end of a context, or in the tree.
    #[inline(never)]
    fn attend_partly<const COUNT: usize>(
        &mut self,
        queries: &[[f32; COUNT]],
        views: &[View; COUNT],
        softmax: &mut [Softmax; COUNT],
        scores: &mut Scores<COUNT>,
        sums: &mut [f32],
    ) {
        let (base, width) = (self.base, sums.len() / COUNT);
        let seen = views.map(|view| {
            let local = |position: usize| position.clamp(base, base + BLOCK) - base;
            let middle = local(view.in_place.max(view.start));
            Seen { in_place: local(view.start)..middle, in_tree: middle..local(view.end) }
        });
        for first in (0..BLOCK).step_by(PAGE_SLOTS) {
            let page = first..first + PAGE_SLOTS;
            if seen.iter().any(|seen| !overlap(&seen.in_place, &page).is_empty()) {
                self.score(queries, (base + first) / PAGE_SLOTS, scores, first);
            }
        }
        let mut slots = [[0; BLOCK]; COUNT];
        for i in 0..COUNT {
            let Range { start, end } = seen[i].in_tree;
            if start < end {
                self.tree.find(views[i], base + start..base + end, &mut slots[i][start..]);
            }
        }
        self.score_tree(queries, &seen, &slots, scores);
        for (i, sums) in sums.chunks_exact_mut(width).enumerate() {
            let (start, end) = (seen[i].in_place.start, seen[i].in_tree.end);
            if start < end {
                scores[i][..start].fill(f32::NEG_INFINITY);
                scores[i][end..].fill(f32::NEG_INFINITY);
                softmax::update(self.s, &mut softmax[i..=i], &mut scores[i..=i], sums, width);
            }
        }
        self.weigh_block(&seen, scores, sums);
        each_ancestor(&seen, &slots, |i, at, slot| {
            self.weigh(slot, at..at + 1, from_ref(&scores[i]), &mut sums[i * width..][..width]);
        });
    }

    /// What to prefetch while scoring a page (phase 0) or weighing it (phase 1).
    #[inline(always)]
    fn ahead(&self, page: usize, phase: usize) -> Ahead {
        let Lookahead { tiles, part_bytes, steps } = self.lookahead;
        match self.reader.stored(page + SPAN_PAGES) {
            [] => Ahead::new(self.reader.stored(page), 0),
            next => Ahead::new(&next[(phase * tiles + self.index) * part_bytes..], steps[phase]),
        }
    }

    #[inline(always)]
    fn score<const COUNT: usize>(
        &mut self,
        queries: &[[f32; COUNT]],
        page: usize,
        scores: &mut Scores<COUNT>,
        first: usize,
    ) {
        let ahead = self.ahead(page, 0);
        kernels::score(self.s, queries, self.reader.keys(page), (scores, first), ahead);
    }

    /// Scores each page that holds an ancestor, and copies the ancestors' scores to their positions.
    fn score_tree<const COUNT: usize>(
        &mut self,
        queries: &[[f32; COUNT]],
        seen: &[Seen; COUNT],
        slots: &[[u32; BLOCK]; COUNT],
        scores: &mut Scores<COUNT>,
    ) {
        let (mut by_slot, mut scored) = ([[0.0; BLOCK]; COUNT], None);
        each_ancestor(seen, slots, |i, at, slot| {
            let page = slot / PAGE_SLOTS;
            if scored.replace(page) != Some(page) {
                self.score(queries, page, &mut by_slot, 0);
            }
            scores[i][at] = by_slot[i][slot % PAGE_SLOTS];
        });
    }

    /// Adds the values that lie in place: together where all the queries see them, and else one
    /// query at a time.
    fn weigh_block<const COUNT: usize>(
        &mut self,
        seen: &[Seen; COUNT],
        weights: &Scores<COUNT>,
        sums: &mut [f32],
    ) {
        let width = sums.len() / COUNT;
        let shared = seen.iter().fold(0..BLOCK, |shared, seen| overlap(&shared, &seen.in_place));
        let shared = if shared.is_empty() { 0..0 } else { shared };
        for (i, sums) in sums.chunks_exact_mut(width).enumerate() {
            self.weigh_in_place(seen[i].in_place.start..shared.start, from_ref(&weights[i]), sums);
        }
        self.weigh_in_place(shared.clone(), weights, sums);
        for (i, sums) in sums.chunks_exact_mut(width).enumerate() {
            let after = overlap(&seen[i].in_place, &(shared.end..BLOCK));
            self.weigh_in_place(after, from_ref(&weights[i]), sums);
        }
    }

    #[inline(always)]
    fn weigh_in_place<const COUNT: usize>(
        &mut self,
        positions: Range<usize>,
        weights: &Scores<COUNT>,
        sums: &mut [f32],
    ) {
        for first in (0..BLOCK).step_by(PAGE_SLOTS) {
            let run = overlap(&positions, &(first..first + PAGE_SLOTS));
            if !run.is_empty() {
                self.weigh(self.base + run.start, run, weights, sums);
            }
        }
    }

    /// Adds the values of some positions, which lie in one page from `slot` on.
    #[inline(always)]
    fn weigh<const COUNT: usize>(
        &mut self,
        slot: usize,
        positions: Range<usize>,
        weights: &Scores<COUNT>,
        sums: &mut [f32],
    ) {
        let (page, stride) = (slot / PAGE_SLOTS, 2 * self.reader.row_width());
        let ahead = self.ahead(page, 1);
        let rows = &self.reader.values(page)[slot % PAGE_SLOTS * stride..];
        kernels::weigh(self.s, &Run { rows, stride, positions }, weights, sums, ahead);
    }
}

/// Calls `visit` with the query, the position and the slot of every ancestor in the tree: page by
/// page, which for any one query is in the order of the positions.
fn each_ancestor<const COUNT: usize>(
    seen: &[Seen; COUNT],
    slots: &[[u32; BLOCK]; COUNT],
    mut visit: impl FnMut(usize, usize, usize),
) {
    let mut left = seen.each_ref().map(|seen| seen.in_tree.clone());
    let next_page = |left: &Range<usize>, i: usize| {
        (!left.is_empty()).then(|| slots[i][left.start] as usize / PAGE_SLOTS)
    };
    while let Some(page) = (0..COUNT).filter_map(|i| next_page(&left[i], i)).min() {
        for i in 0..COUNT {
            while next_page(&left[i], i) == Some(page) {
                visit(i, left[i].start, slots[i][left[i].start] as usize);
                left[i].start += 1;
            }
        }
    }
}

#[inline(always)]
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
