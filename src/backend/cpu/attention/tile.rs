//! A few queries against one block of positions, by online softmax.
//!
//! Blocks are fixed by position, a score is a sum in the order of the head's dimensions, and values
//! are added in the order of their positions. So a query gets the same bits whichever slots hold
//! its keys and whichever queries share its tile. A value that it does not see is never added.

use std::ops::Range;

use super::reader::Reader;
use super::view::{Tree, View};
use crate::backend::cpu::simd::{MAX_LANES, Simd, prefetch};
use crate::backend::{PAGE_SLOTS, SPAN_PAGES};

/// The most queries in a tile.
pub const QUERIES: usize = 6;
/// Positions between two updates of the softmax.
pub const BLOCK: usize = SPAN_PAGES * PAGE_SLOTS;

pub struct Tile<'a, 'b, S> {
    pub s: S,
    pub tree: Tree<'a>,
    pub reader: &'a mut Reader<'b, S>,
    /// The block's first position.
    pub base: usize,
    /// Which tile this is, of how many that share the block, and the fetching of the next.
    pub turn: (usize, usize),
}

/// What a query sees of a block, counted from the block's first position.
#[derive(Clone)]
struct Seen {
    in_place: Range<usize>,
    /// These follow `in_place`.
    in_tree: Range<usize>,
}

/// One query's softmax so far.
#[derive(Clone, Copy)]
pub struct Softmax {
    greatest: f32,
    /// The denominator, by position modulo the number of lanes.
    totals: [f32; MAX_LANES],
}

#[repr(align(64))]
struct Scores<const COUNT: usize>([[f32; BLOCK]; COUNT]);

impl<S: Simd> Tile<'_, '_, S> {
    /// Adds the block to every query's softmax, and its weighted values to the query's row of `sums`.
    pub fn attend<const COUNT: usize>(
        &mut self,
        queries: &[[f32; COUNT]],
        views: &[View; COUNT],
        softmax: &mut [Softmax; COUNT],
        sums: &mut [f32],
    ) {
        let (s, base, width) = (self.s, self.base, sums.len() / COUNT);
        let seen = views.map(|view| {
            let local = |position: usize| position.clamp(base, base + BLOCK) - base;
            let middle = local(view.in_place.max(view.start));
            Seen { in_place: local(view.start)..middle, in_tree: middle..local(view.end) }
        });
        let scores = &mut Scores([[0.0; BLOCK]; COUNT]).0;
        for first in (0..BLOCK).step_by(PAGE_SLOTS) {
            let page = first..first + PAGE_SLOTS;
            if seen.iter().any(|seen| !overlap(&seen.in_place, &page).is_empty()) {
                self.score(queries, (base + first) / PAGE_SLOTS, scores, first);
            }
        }
        let mut slots = None;
        if seen.iter().any(|seen| !seen.in_tree.is_empty()) {
            let slots = slots.insert([[0; BLOCK]; COUNT]);
            for i in 0..COUNT {
                let Range { start, end } = seen[i].in_tree;
                if start < end {
                    self.tree.find(views[i], base + start..base + end, &mut slots[i][start..]);
                }
            }
            self.score_tree(queries, &seen, slots, scores);
        }
        s.enter(
            #[inline(always)]
            || {
                for i in 0..COUNT {
                    let seen = seen[i].in_place.start..seen[i].in_tree.end;
                    if !seen.is_empty() {
                        softmax[i].update(s, &mut scores[i], seen, &mut sums[i * width..][..width]);
                    }
                }
            },
        );
        self.weigh_block(&seen, scores, sums);
        if let Some(slots) = &slots {
            each_ancestor(&seen, slots, |i, at, slot| {
                self.weigh_run(slot, [&scores[i][at..=at]], &mut sums[i * width..][..width]);
            });
        }
    }

    /// Scores every slot of a page, into `scores` from `first` on.
    fn score<const COUNT: usize>(
        &mut self,
        queries: &[[f32; COUNT]],
        page: usize,
        scores: &mut [[f32; BLOCK]; COUNT],
        first: usize,
    ) {
        let (s, (turn, turns)) = (self.s, self.turn);
        // Pages lie anywhere, so the hardware cannot guess the next one.
        let ahead = match self.reader.stored(page + SPAN_PAGES) {
            [] => self.reader.stored(page),
            ahead => ahead,
        };
        let step = ahead.len().div_ceil(2 * turns * queries.len());
        let ahead = ahead.as_ptr().wrapping_add(2 * turn * queries.len() * step);
        let keys = self.reader.keys(page);
        s.enter(
            #[inline(always)]
            || {
                for slot in (0..PAGE_SLOTS).step_by(2 * S::LANES) {
                    let mut sums = [[s.splat(0.0); 2]; COUNT];
                    for (dim, (keys, queries)) in keys.iter().zip(queries).enumerate() {
                        if slot == 0 {
                            prefetch(ahead.wrapping_add(2 * dim * step));
                            prefetch(ahead.wrapping_add((2 * dim + 1) * step));
                        }
                        let keys = &keys[2 * slot..];
                        let keys = [s.load_f16(keys), s.load_f16(&keys[2 * S::LANES..])];
                        for i in 0..COUNT {
                            for j in 0..2 {
                                sums[i][j] = s.mul_add(s.splat(queries[i]), keys[j], sums[i][j]);
                            }
                        }
                    }
                    for i in 0..COUNT {
                        for j in 0..2 {
                            s.store(sums[i][j], &mut scores[i][first + slot + j * S::LANES..]);
                        }
                    }
                }
            },
        );
    }

    /// Scores each page that holds an ancestor, and copies the ancestors' scores to their positions.
    fn score_tree<const COUNT: usize>(
        &mut self,
        queries: &[[f32; COUNT]],
        seen: &[Seen; COUNT],
        slots: &[[u32; BLOCK]; COUNT],
        scores: &mut [[f32; BLOCK]; COUNT],
    ) {
        let (mut by_slot, mut scored) = (Scores([[0.0; BLOCK]; COUNT]), None);
        each_ancestor(seen, slots, |i, at, slot| {
            let page = slot / PAGE_SLOTS;
            if scored.replace(page) != Some(page) {
                self.score(queries, page, &mut by_slot.0, 0);
            }
            scores[i][at] = by_slot.0[i][slot % PAGE_SLOTS];
        });
    }

    /// Adds the values that lie in place: together where all the queries see them, and else one
    /// query at a time.
    fn weigh_block<const COUNT: usize>(
        &mut self,
        seen: &[Seen; COUNT],
        weights: &[[f32; BLOCK]; COUNT],
        sums: &mut [f32],
    ) {
        let width = sums.len() / COUNT;
        let shared = seen.iter().fold(0..BLOCK, |shared, seen| overlap(&shared, &seen.in_place));
        let shared = if shared.is_empty() { 0..0 } else { shared };
        for (i, sums) in sums.chunks_exact_mut(width).enumerate() {
            self.weigh_in_place(seen[i].in_place.start..shared.start, [&weights[i]], sums);
        }
        self.weigh_in_place(shared.clone(), weights.each_ref(), sums);
        for (i, sums) in sums.chunks_exact_mut(width).enumerate() {
            let after = overlap(&seen[i].in_place, &(shared.end..BLOCK));
            self.weigh_in_place(after, [&weights[i]], sums);
        }
    }

    #[inline(always)]
    fn weigh_in_place<const COUNT: usize>(
        &mut self,
        positions: Range<usize>,
        weights: [&[f32; BLOCK]; COUNT],
        sums: &mut [f32],
    ) {
        for first in (0..BLOCK).step_by(PAGE_SLOTS) {
            let run = overlap(&positions, &(first..first + PAGE_SLOTS));
            if !run.is_empty() {
                self.weigh_run(self.base + run.start, weights.map(|all| &all[run.clone()]), sums);
            }
        }
    }

    /// Adds the values of a run of slots in one page.
    fn weigh_run<const COUNT: usize>(
        &mut self,
        slot: usize,
        weights: [&[f32]; COUNT],
        sums: &mut [f32],
    ) {
        let (s, stride) = (self.s, 2 * self.reader.row_width());
        let values = self.reader.values(slot / PAGE_SLOTS);
        let values = &values[slot % PAGE_SLOTS * stride..][..weights[0].len() * stride];
        s.enter(
            #[inline(always)]
            || {
                let mut done = 0;
                if S::MANY_REGISTERS || COUNT <= 2 {
                    done = weigh::<S, COUNT, 4>(s, values, stride, weights, done, sums);
                }
                done = weigh::<S, COUNT, 2>(s, values, stride, weights, done, sums);
                weigh::<S, COUNT, 1>(s, values, stride, weights, done, sums);
            },
        );
    }
}

/// Adds rows of values, from dimension `dim` on, `VECTORS` at a time for as long as so many are
/// left. Returns the dimension that it reached.
#[inline(always)]
fn weigh<S: Simd, const COUNT: usize, const VECTORS: usize>(
    s: S,
    values: &[u8],
    stride: usize,
    weights: [&[f32]; COUNT],
    mut dim: usize,
    sums: &mut [f32],
) -> usize {
    let (width, len) = (sums.len() / COUNT, weights[0].len());
    assert!(weights.iter().all(|weights| weights.len() == len));
    assert!(values.len() == len * stride && 2 * width <= stride);
    while dim + VECTORS * S::LANES <= width {
        let mut tile = [[s.splat(0.0); VECTORS]; COUNT];
        for i in 0..COUNT {
            for j in 0..VECTORS {
                tile[i][j] = s.load(&sums[i * width + dim + j * S::LANES..]);
            }
        }
        for at in 0..len {
            let mut row = [s.splat(0.0); VECTORS];
            for j in 0..VECTORS {
                // SAFETY: `values` has `len` rows, and the vectors end within a row.
                row[j] = unsafe {
                    s.read_f16(values.as_ptr().add(at * stride + 2 * (dim + j * S::LANES)))
                };
            }
            for i in 0..COUNT {
                for j in 0..VECTORS {
                    tile[i][j] = s.mul_add(s.splat(weights[i][at]), row[j], tile[i][j]);
                }
            }
        }
        for i in 0..COUNT {
            for j in 0..VECTORS {
                s.store(tile[i][j], &mut sums[i * width + dim + j * S::LANES..]);
            }
        }
        dim += VECTORS * S::LANES;
    }
    dim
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

impl Softmax {
    pub const EMPTY: Self = Self { greatest: f32::NEG_INFINITY, totals: [0.0; MAX_LANES] };

    pub fn load(carry: &[f32]) -> Self {
        Self { greatest: carry[0], totals: carry[1..].as_chunks().0[0] }
    }

    pub fn save(&self, carry: &mut [f32]) {
        carry[0] = self.greatest;
        carry[1..].copy_from_slice(&self.totals);
    }

    pub fn total<S: Simd>(&self, s: S) -> f32 {
        s.enter(
            #[inline(always)]
            || s.sum(s.load(&self.totals)),
        )
    }

    /// Turns a block's scores into weights, and rescales the past if one is the greatest yet.
    #[inline(always)]
    fn update<S: Simd>(
        &mut self,
        s: S,
        scores: &mut [f32; BLOCK],
        seen: Range<usize>,
        sums: &mut [f32],
    ) {
        if seen.len() < BLOCK {
            scores[..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..].fill(f32::NEG_INFINITY);
        }
        let (mut greatest, mut total) = (s.splat(self.greatest), s.load(&self.totals));
        for scores in scores.chunks_exact(S::LANES) {
            greatest = s.max(s.load(scores), greatest);
        }
        let greatest = s.greatest(greatest);
        if greatest > self.greatest {
            let factor = s.exp(s.splat(self.greatest - greatest));
            (self.greatest, total) = (greatest, s.mul(total, factor));
            for sums in sums.chunks_exact_mut(S::LANES) {
                s.store(s.mul(s.load(sums), factor), sums);
            }
        }
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weights = s.exp(s.sub(s.load(scores), s.splat(greatest)));
            total = s.add(total, weights);
            s.store(weights, scores);
        }
        s.store(total, &mut self.totals);
    }
}

#[inline(always)]
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
