//! A few queries against one KV head, by online softmax over blocks of positions.
//!
//! Blocks are fixed by position, a score is a sum in the order of the head's dimensions, and values
//! are added in the order of their positions. So a query gets the same bits whichever slots hold
//! its keys and whichever queries share its tile. A value that it does not see is never touched.

use std::ops::Range;

use super::page::{MAX_HEAD_DIM, Page, value_width};
use super::view::{Tree, View};
use crate::backend::cpu::pool::SCRATCH_BYTES;
use crate::backend::cpu::simd::{LINE, Simd, prefetch};
use crate::backend::cpu::storage::Storage;
use crate::backend::{AttentionShape, PAGE_SLOTS};

/// The most queries in a tile.
pub const QUERIES: usize = 6;
/// Positions between two updates of the softmax.
const BLOCK: usize = 2 * PAGE_SLOTS;

const _: () = assert!(2 * QUERIES * MAX_HEAD_DIM * size_of::<f32>() <= SCRATCH_BYTES);

/// The room for a tile's scaled queries and its weighted sums of values.
pub fn scratch_bytes(shape: AttentionShape) -> usize {
    2 * QUERIES * value_width(shape) * size_of::<f32>()
}

pub struct Query<'a> {
    pub slot: usize,
    pub values: &'a [f32],
    pub out: &'a mut [f32],
}

pub struct Tile<'a, S> {
    pub s: S,
    pub shape: AttentionShape,
    pub kv_head: usize,
    pub pages: &'a [Page],
    pub tree: Tree<'a>,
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
struct Softmax<S: Simd> {
    greatest: f32,
    /// The denominator, by position modulo the number of lanes.
    total: S::Floats,
}

#[repr(align(64))]
struct Scores<const COUNT: usize>([[f32; BLOCK]; COUNT]);

impl<S: Simd> Tile<'_, S> {
    pub fn attend<const COUNT: usize>(&self, scratch: &mut Storage, queries: [Query; COUNT]) {
        let (head_dim, width) = (self.shape.head_dim, value_width(self.shape));
        let (sums, rest) = scratch.get_mut(0..2 * COUNT * width).split_at_mut(COUNT * width);
        let scaled = &mut rest.as_chunks_mut::<COUNT>().0[..head_dim];
        sums.fill(0.0);
        let scale = (head_dim as f32).sqrt().recip();
        for (i, query) in queries.iter().enumerate() {
            scaled.iter_mut().zip(query.values).for_each(|(dim, value)| dim[i] = value * scale);
        }
        let views = queries.each_ref().map(|query| self.tree.view(query.slot, self.shape.window));
        let totals = self.s.enter(
            #[inline(always)]
            || self.blocks(scaled, views, sums),
        );
        for ((query, sums), total) in queries.into_iter().zip(sums.chunks(width)).zip(totals) {
            let inverse = total.recip();
            query.out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * inverse);
        }
    }

    /// Adds every query's weighted values to its row of `sums`, and returns its total weight.
    #[inline(always)]
    fn blocks<const COUNT: usize>(
        &self,
        queries: &[[f32; COUNT]],
        views: [View; COUNT],
        sums: &mut [f32],
    ) -> [f32; COUNT] {
        let (s, width) = (self.s, value_width(self.shape));
        let start = views.iter().map(|view| view.start).min().unwrap_or(0);
        let end = views.iter().map(|view| view.end).max().unwrap_or(0);
        let mut softmax =
            [Softmax::<S> { greatest: f32::NEG_INFINITY, total: s.splat(0.0) }; COUNT];
        let mut scores = Scores([[0.0; BLOCK]; COUNT]);
        let (scores, mut slots) = (&mut scores.0, [[0; BLOCK]; COUNT]);

        for base in (start / BLOCK * BLOCK..end).step_by(BLOCK) {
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
            if seen.iter().any(|seen| !seen.in_tree.is_empty()) {
                for i in 0..COUNT {
                    let Range { start, end } = seen[i].in_tree;
                    if start < end {
                        self.tree.find(views[i], base + start..base + end, &mut slots[i][start..]);
                    }
                }
                self.score_tree(queries, &seen, &slots, scores);
            }
            for i in 0..COUNT {
                let seen = seen[i].in_place.start..seen[i].in_tree.end;
                if !seen.is_empty() {
                    softmax[i].update(s, &mut scores[i], seen, &mut sums[i * width..][..width]);
                }
            }
            self.weigh_block(base, &seen, &slots, scores, sums);
        }
        let mut totals = [0.0; COUNT];
        for i in 0..COUNT {
            totals[i] = s.sum(softmax[i].total);
        }
        totals
    }

    /// Scores every slot of a page, into `scores` from `first` on.
    #[inline(always)]
    fn score<const COUNT: usize>(
        &self,
        queries: &[[f32; COUNT]],
        page: usize,
        scores: &mut [[f32; BLOCK]; COUNT],
        first: usize,
    ) {
        let s = self.s;
        let keys = self.pages[page].keys(self.shape, self.kv_head);
        // Pages lie anywhere, so the hardware cannot guess the next one.
        let next = self.pages.get(page + 1).unwrap_or(&self.pages[page]);
        let next = next.keys(self.shape, self.kv_head).as_ptr().cast::<u8>();
        let values = self.pages[page].values(self.shape, self.kv_head).as_ptr().cast::<u8>();
        for slot in (0..PAGE_SLOTS).step_by(2 * S::LANES) {
            let mut sums = [[s.splat(0.0); 2]; COUNT];
            for (dim, (keys, queries)) in keys.iter().zip(queries).enumerate() {
                if slot == 0 {
                    prefetch(next.wrapping_add(dim * LINE));
                    prefetch(values.wrapping_add(dim * LINE));
                }
                let keys = [load_f16(s, &keys[slot..]), load_f16(s, &keys[slot + S::LANES..])];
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
    }

    /// Scores each page that holds an ancestor, and copies the ancestors' scores to their positions.
    #[inline(always)]
    fn score_tree<const COUNT: usize>(
        &self,
        queries: &[[f32; COUNT]],
        seen: &[Seen; COUNT],
        slots: &[[u32; BLOCK]; COUNT],
        scores: &mut [[f32; BLOCK]; COUNT],
    ) {
        let mut left = seen.each_ref().map(|seen| seen.in_tree.clone());
        let mut by_slot = Scores([[0.0; BLOCK]; COUNT]);
        let next_page = |left: &Range<usize>, i: usize| {
            (!left.is_empty()).then(|| slots[i][left.start] as usize / PAGE_SLOTS)
        };
        while let Some(page) = (0..COUNT).filter_map(|i| next_page(&left[i], i)).min() {
            self.score(queries, page, &mut by_slot.0, 0);
            for i in 0..COUNT {
                while next_page(&left[i], i) == Some(page) {
                    let at = left[i].start;
                    scores[i][at] = by_slot.0[i][slots[i][at] as usize % PAGE_SLOTS];
                    left[i].start += 1;
                }
            }
        }
    }

    /// Adds a block's values: together where all the queries see them, and else one query at a time.
    #[inline(always)]
    fn weigh_block<const COUNT: usize>(
        &self,
        base: usize,
        seen: &[Seen; COUNT],
        slots: &[[u32; BLOCK]; COUNT],
        weights: &[[f32; BLOCK]; COUNT],
        sums: &mut [f32],
    ) {
        let width = value_width(self.shape);
        let shared = seen.iter().fold(0..BLOCK, |shared, seen| overlap(&shared, &seen.in_place));
        let shared = if shared.is_empty() { 0..0 } else { shared };
        for i in 0..COUNT {
            let before = seen[i].in_place.start..shared.start;
            if !before.is_empty() {
                self.weigh_in_place(base, before, [&weights[i]], &mut sums[i * width..]);
            }
        }
        if !shared.is_empty() {
            self.weigh_in_place(base, shared.clone(), weights.each_ref(), sums);
        }
        for i in 0..COUNT {
            let sums = &mut sums[i * width..];
            let after = overlap(&seen[i].in_place, &(shared.end..BLOCK));
            if !after.is_empty() {
                self.weigh_in_place(base, after, [&weights[i]], sums);
            }
            for at in seen[i].in_tree.clone() {
                self.weigh::<1, 1>(slots[i][at] as usize, [&weights[i][at..=at]], 0, sums);
            }
        }
    }

    fn weigh_in_place<const COUNT: usize>(
        &self,
        base: usize,
        positions: Range<usize>,
        weights: [&[f32; BLOCK]; COUNT],
        sums: &mut [f32],
    ) {
        self.s.enter(
            #[inline(always)]
            || {
                for first in (0..BLOCK).step_by(PAGE_SLOTS) {
                    let run = overlap(&positions, &(first..first + PAGE_SLOTS));
                    if run.is_empty() {
                        continue;
                    }
                    let (slot, weights) = (base + run.start, weights.map(|all| &all[run.clone()]));
                    let mut done = 0;
                    if S::MANY_REGISTERS || COUNT <= 2 {
                        done = self.weigh::<COUNT, 4>(slot, weights, done, sums);
                    }
                    done = self.weigh::<COUNT, 2>(slot, weights, done, sums);
                    self.weigh::<COUNT, 1>(slot, weights, done, sums);
                }
            },
        );
    }

    /// Adds the values of a run of slots in one page, from dimension `dim` on, `VECTORS` at a time
    /// for as long as so many are left. Returns the dimension that it reached.
    #[inline(always)]
    fn weigh<const COUNT: usize, const VECTORS: usize>(
        &self,
        slot: usize,
        weights: [&[f32]; COUNT],
        mut dim: usize,
        sums: &mut [f32],
    ) -> usize {
        let (s, width, len) = (self.s, value_width(self.shape), weights[0].len());
        let values = self.pages[slot / PAGE_SLOTS].values(self.shape, self.kv_head);
        let values = &values[slot % PAGE_SLOTS * width..][..len * width];
        assert!(weights.iter().all(|weights| weights.len() == len));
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
                    // SAFETY: `values` has `len` rows, and the vectors end within `width`.
                    row[j] = unsafe {
                        s.read_f16(values.as_ptr().add(at * width + dim + j * S::LANES).cast())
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
}

impl<S: Simd> Softmax<S> {
    /// Turns a block's scores into weights, and rescales the past if one is the greatest yet.
    #[inline(always)]
    fn update(&mut self, s: S, scores: &mut [f32; BLOCK], seen: Range<usize>, sums: &mut [f32]) {
        if seen.len() < BLOCK {
            scores[..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..].fill(f32::NEG_INFINITY);
        }
        let mut greatest = s.splat(self.greatest);
        for scores in scores.chunks_exact(S::LANES) {
            greatest = s.max(s.load(scores), greatest);
        }
        let greatest = s.greatest(greatest);
        if greatest > self.greatest {
            let factor = s.exp(s.splat(self.greatest - greatest));
            (self.greatest, self.total) = (greatest, s.mul(self.total, factor));
            for sums in sums.chunks_exact_mut(S::LANES) {
                s.store(s.mul(s.load(sums), factor), sums);
            }
        }
        for scores in scores.chunks_exact_mut(S::LANES) {
            let weights = s.exp(s.sub(s.load(scores), s.splat(greatest)));
            self.total = s.add(self.total, weights);
            s.store(weights, scores);
        }
    }
}

#[inline(always)]
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

#[inline(always)]
fn load_f16<S: Simd>(s: S, from: &[u16]) -> S::Floats {
    // SAFETY: slicing checks the length.
    unsafe { s.read_f16(from[..S::LANES].as_ptr().cast()) }
}
