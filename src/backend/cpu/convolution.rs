//! The dilated convolution. A unit is some channels of one sequence.

use std::ops::Range;

use super::Cpu;
use super::pool::Pool;
use super::recurrent::sigmoid;
use super::simd::Simd;
use super::storage::Rows;
use crate::{ConvolutionShape, Recurrence, Walk};

const UNIT_CHANNELS: usize = 512;

pub fn convolve<S: Simd>(
    s: S,
    pool: &Pool,
    shape: ConvolutionShape,
    weights: &Rows,
    sequences: &mut [Recurrence<'_, Cpu>],
    out: Option<(usize, &mut Rows)>,
) {
    assert_eq!(weights.cols, shape.taps * shape.channels);
    let out = out.map(|(rows, out)| {
        out.reshape(rows, shape.channels);
        &*out
    });
    let (sequences, units) = (&*sequences, shape.channels.div_ceil(UNIT_CHANNELS));
    let walks = sequences.iter().flat_map(|sequence| &sequence.walks);
    let steps: usize = walks.map(|walk| walk.steps.len()).sum();
    pool.run(sequences.len() * units, steps * shape.channels, &|unit, _| {
        let (sequence, first) = (&sequences[unit / units], unit % units * UNIT_CHANNELS);
        let own = first..shape.channels.min(first + UNIT_CHANNELS);
        let mut history = Vec::from_iter((0..shape.reach()).map(|token| {
            let start = token * shape.channels;
            // SAFETY: the state is borrowed exclusively, and each unit has channels of its own.
            unsafe { sequence.state.part::<f32>(start + own.start..start + own.end) }
        }));
        let unit = Unit { s, shape, weights: weights.row(0), own, out };
        for walk in &sequence.walks {
            s.enter(
                #[inline(always)]
                || unit.compute(walk, &history),
            );
            if walk.is_committed {
                unit.remember(walk, &mut history);
            }
        }
    });
}

struct Unit<'a, S> {
    s: S,
    shape: ConvolutionShape,
    weights: &'a [f32],
    own: Range<usize>,
    out: Option<&'a Rows>,
}

impl<S: Simd> Unit<'_, S> {
    /// The input of a token, counted from the oldest of the history and on into the walk.
    #[inline(always)]
    fn input<'a>(&self, walk: &Walk<'a, Cpu>, history: &'a [&mut [f32]], at: usize) -> &'a [f32] {
        match at.checked_sub(history.len()).map(|index| &walk.steps[index]) {
            Some(step) => &step.input.row(step.row)[self.own.clone()],
            None if walk.is_first => &[0.0; UNIT_CHANNELS][..self.own.len()],
            None => history[at],
        }
    }

    #[inline(always)]
    fn compute(&self, walk: &Walk<'_, Cpu>, history: &[&mut [f32]]) {
        let Self { s, shape, .. } = *self;
        for (index, step) in walk.steps.iter().enumerate() {
            assert_eq!(step.input.cols, shape.channels);
            let (Some(out), Some(row)) = (self.out, step.output) else { continue };
            // SAFETY: `out` is borrowed exclusively. Sequences have rows of their own, and units columns.
            let out = unsafe { out.part(row, self.own.clone()) };
            for (out, at) in out.chunks_mut(S::LANES).zip((0..).step_by(S::LANES)) {
                let mut sum = s.splat(0.0);
                for tap in 0..shape.taps {
                    let input = self.input(walk, history, index + tap * shape.dilation);
                    let weights = &self.weights[tap * shape.channels..][self.own.clone()];
                    sum = s.mul_add(s.load_some(&input[at..]), s.load_some(&weights[at..]), sum);
                }
                s.store_some(s.mul(sum, sigmoid(s, sum)), out);
            }
        }
    }

    /// Moves the history on by the walk's tokens.
    fn remember(&self, walk: &Walk<'_, Cpu>, history: &mut [&mut [f32]]) {
        let mut newer = [0.0; UNIT_CHANNELS];
        let newer = &mut newer[..self.own.len()];
        for token in 0..history.len() {
            newer.copy_from_slice(self.input(walk, history, token + walk.steps.len()));
            history[token].copy_from_slice(newer);
        }
    }
}
