//! The online softmax, which takes a block of scores at a time.

use super::kernels::BLOCK;
use crate::cpu::simd::{MAX_LANES, Simd};

/// One query's softmax so far.
#[derive(Clone, Copy)]
pub struct Softmax {
    greatest: f32,
    /// The denominator, by position modulo the number of lanes.
    totals: [f32; MAX_LANES],
}

impl Softmax {
    pub const EMPTY: Self = Self { greatest: f32::NEG_INFINITY, totals: [0.0; MAX_LANES] };

    /// Having seen one score, which has no value.
    pub fn of_sink(score: f32) -> Self {
        let mut softmax = Self { greatest: score, ..Self::EMPTY };
        softmax.totals[0] = 1.0;
        softmax
    }

    pub fn load(state: &[f32]) -> Self {
        Self { greatest: state[0], totals: state[1..].as_chunks().0[0] }
    }

    pub fn save(&self, state: &mut [f32]) {
        state[0] = self.greatest;
        state[1..].copy_from_slice(&self.totals);
    }

    pub fn total<S: Simd>(&self, s: S) -> f32 {
        s.enter(
            #[inline(always)]
            || s.sum(s.load(&self.totals)),
        )
    }

    /// Rescales the past, if the block has the greatest score yet.
    #[inline(always)]
    fn raise<S: Simd>(&mut self, s: S, scores: &[f32; BLOCK], sums: &mut [f32]) {
        let mut greatest = s.splat(self.greatest);
        for scores in scores.chunks_exact(S::LANES) {
            greatest = s.max(s.load(scores), greatest);
        }
        let greatest = s.greatest(greatest);
        if greatest > self.greatest {
            let factor = s.exp(s.splat(self.greatest - greatest));
            self.greatest = greatest;
            s.store(s.mul(s.load(&self.totals), factor), &mut self.totals);
            for sums in sums.chunks_exact_mut(S::LANES) {
                s.store(s.mul(s.load(sums), factor), sums);
            }
        }
    }

    #[inline(always)]
    fn exponentiate<S: Simd>(&mut self, s: S, scores: &mut [f32; BLOCK]) {
        const TOGETHER: usize = 4;
        let (greatest, mut total) = (s.splat(self.greatest), s.load(&self.totals));
        for scores in scores.chunks_exact_mut(TOGETHER * S::LANES) {
            let mut weights = [greatest; TOGETHER];
            for j in 0..TOGETHER {
                weights[j] = s.sub(s.load(&scores[j * S::LANES..]), greatest);
            }
            let weights = s.exp_each(weights);
            for j in 0..TOGETHER {
                total = s.add(total, weights[j]);
                s.store(weights[j], &mut scores[j * S::LANES..]);
            }
        }
        s.store(total, &mut self.totals);
    }
}

/// Turns each query's scores into weights. Every query has a row of `sums`, and sees something.
#[inline(never)]
pub fn update<S: Simd>(
    s: S,
    softmax: &mut [Softmax],
    scores: &mut [[f32; BLOCK]],
    sums: &mut [f32],
    width: usize,
) {
    s.enter(
        #[inline(always)]
        move || {
            // Finding the greatest score is one long chain, so the queries' chains go side by side.
            for i in 0..softmax.len() {
                softmax[i].raise(s, &scores[i], &mut sums[i * width..][..width]);
            }
            for i in 0..softmax.len() {
                softmax[i].exponentiate(s, &mut scores[i]);
            }
        },
    );
}
