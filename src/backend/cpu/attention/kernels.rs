//! The two inner loops: queries times a page's keys, and weights times its values.
//!
//! Each number is its own running sum, so the width of a register tile changes no bit. Few queries
//! get wide tiles, which have enough sums under way to hide the latency of a multiply-add.

use std::ops::Range;

use crate::cpu::simd::{LINE, Simd, prefetch};
use crate::{PAGE_SLOTS, SPAN_PAGES};

/// Positions between two updates of the softmax.
pub const BLOCK: usize = SPAN_PAGES * PAGE_SLOTS;

/// For each query, a number for each position of a block.
pub type Scores<const COUNT: usize> = [[f32; BLOCK]; COUNT];

/// Bytes to prefetch at an even pace, while a kernel goes through a whole page.
#[derive(Clone, Copy)]
pub struct Ahead {
    next: *const u8,
    /// Bytes for each line's worth of f16 that the kernel reads.
    step: usize,
}

impl Ahead {
    pub fn new(bytes: &[u8], step: usize) -> Self {
        Self { next: bytes.as_ptr(), step }
    }

    /// Keeps pace with the reading of so many f16.
    #[inline(always)]
    fn advance(&mut self, halves: usize) {
        for line in 0..(2 * halves).div_ceil(LINE) {
            prefetch(self.next.wrapping_add(line * self.step));
        }
        self.next = self.next.wrapping_add((2 * halves * self.step).div_ceil(LINE));
    }
}

/// Scores every slot of a page, into `scores` from `first` on.
#[inline(never)]
pub fn score<S: Simd, const COUNT: usize>(
    s: S,
    queries: &[[f32; COUNT]],
    keys: &[[u8; 2 * PAGE_SLOTS]],
    (scores, first): (&mut Scores<COUNT>, usize),
    ahead: Ahead,
) {
    s.enter(
        #[inline(always)]
        move || {
            if const { COUNT <= 2 && 4 * S::LANES <= PAGE_SLOTS } {
                score_by::<S, COUNT, 4>(s, queries, keys, (scores, first), ahead);
            } else {
                score_by::<S, COUNT, 2>(s, queries, keys, (scores, first), ahead);
            }
        },
    );
}

#[inline(always)]
fn score_by<S: Simd, const COUNT: usize, const VECTORS: usize>(
    s: S,
    queries: &[[f32; COUNT]],
    keys: &[[u8; 2 * PAGE_SLOTS]],
    (scores, first): (&mut Scores<COUNT>, usize),
    mut ahead: Ahead,
) {
    assert!(first <= BLOCK - PAGE_SLOTS);
    for step in 0..PAGE_SLOTS / (VECTORS * S::LANES) {
        let slot = step * VECTORS * S::LANES;
        let mut tile = [[s.splat(0.0); VECTORS]; COUNT];
        for (keys, queries) in keys.iter().zip(queries) {
            ahead.advance(VECTORS * S::LANES);
            let mut loaded = [s.splat(0.0); VECTORS];
            for j in 0..VECTORS {
                loaded[j] = s.load_f16(&keys[2 * (slot + j * S::LANES)..]);
            }
            for i in 0..COUNT {
                accumulate(s, queries[i], &loaded, &mut tile[i]);
            }
        }
        for i in 0..COUNT {
            for j in 0..VECTORS {
                s.store(tile[i][j], &mut scores[i][first + slot + j * S::LANES..]);
            }
        }
    }
}

/// Rows of f16, `stride` bytes apart, and the positions in the block that their weights are at.
pub struct Run<'a> {
    pub rows: &'a [u8],
    pub stride: usize,
    pub positions: Range<usize>,
}

/// Adds a run of weighted values to each query's row of `sums`.
#[inline(never)]
pub fn weigh<S: Simd, const COUNT: usize>(
    s: S,
    run: &Run,
    weights: &Scores<COUNT>,
    sums: &mut [f32],
    mut ahead: Ahead,
) {
    s.enter(
        #[inline(always)]
        move || {
            let mut done = 0;
            if COUNT == 1 {
                done = weigh_by::<S, COUNT, 8>(s, run, weights, done, sums, &mut ahead);
            }
            if S::MANY_REGISTERS || COUNT <= 2 {
                done = weigh_by::<S, COUNT, 4>(s, run, weights, done, sums, &mut ahead);
            }
            done = weigh_by::<S, COUNT, 2>(s, run, weights, done, sums, &mut ahead);
            weigh_by::<S, COUNT, 1>(s, run, weights, done, sums, &mut ahead);
        },
    );
}

/// Goes on from dimension `dim`, `VECTORS` at a time for as long as so many are left. Returns the
/// dimension that it reached.
#[inline(always)]
fn weigh_by<S: Simd, const COUNT: usize, const VECTORS: usize>(
    s: S,
    &Run { rows, stride, positions: Range { start, end } }: &Run,
    weights: &Scores<COUNT>,
    mut dim: usize,
    sums: &mut [f32],
    ahead: &mut Ahead,
) -> usize {
    let width = sums.len() / COUNT;
    assert!(start <= end && end <= BLOCK && (end - start) * stride <= rows.len());
    assert!(2 * width <= stride);
    while dim + VECTORS * S::LANES <= width {
        let sums = sums.as_mut_ptr().wrapping_add(dim);
        let place = |i: usize, j: usize| sums.wrapping_add(i * width + j * S::LANES);
        let mut tile = [[s.splat(0.0); VECTORS]; COUNT];
        for i in 0..COUNT {
            for j in 0..VECTORS {
                // SAFETY: `sums` has `COUNT` rows, and the vectors end within `width`.
                tile[i][j] = unsafe { s.read(place(i, j).cast()) };
            }
        }
        let mut row = rows.as_ptr().wrapping_add(2 * dim);
        for at in start..end {
            ahead.advance(VECTORS * S::LANES);
            let mut loaded = [s.splat(0.0); VECTORS];
            for j in 0..VECTORS {
                // SAFETY: there is a row for each position, and the vectors end within `stride`.
                loaded[j] = unsafe { s.read_f16(row.add(2 * j * S::LANES)) };
            }
            for i in 0..COUNT {
                accumulate(s, weights[i][at], &loaded, &mut tile[i]);
            }
            row = row.wrapping_add(stride);
        }
        for i in 0..COUNT {
            for j in 0..VECTORS {
                // SAFETY: these are the places that were read above.
                unsafe { place(i, j).cast::<S::Floats>().write_unaligned(tile[i][j]) };
            }
        }
        dim += VECTORS * S::LANES;
    }
    dim
}

#[inline(always)]
fn accumulate<S: Simd, const VECTORS: usize>(
    s: S,
    factor: f32,
    vectors: &[S::Floats; VECTORS],
    sums: &mut [S::Floats; VECTORS],
) {
    for j in 0..VECTORS {
        sums[j] = s.mul_add(s.splat(factor), vectors[j], sums[j]);
    }
}
