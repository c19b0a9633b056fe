//! The convolution and the gated delta rule. A launch takes all the tokens of many sequences.
//!
//! A state's page holds the convolution's earlier inputs, and then each column of each head's `S`.

use std::cell::OnceCell;

use super::Mlx;
use super::kernel::Function;
use super::launch::{Access, LANES, threads_for};
use super::memory::View;
use super::rows::Rows;
use super::walks::Round;
use crate::{ConvolutionShape, DeltaShape, L2_EPSILON, Recurrence};
use queuellm_base::error::Result;

/// As `kernels/delta.metal` has them: the lanes of a column, and a record without its decays.
const COLUMN_LANES: usize = 8;
const RECORD_FACTORS: usize = 3;

fn convolution_of(shape: DeltaShape) -> ConvolutionShape {
    ConvolutionShape { channels: shape.channels(), taps: shape.taps, dilation: 1 }
}

fn state_len(shape: DeltaShape) -> usize {
    convolution_of(shape).state_len() + shape.key_dim * shape.output_width()
}

pub fn state_bytes(shape: DeltaShape) -> usize {
    (4 * state_len(shape)).next_multiple_of(64)
}

/// A token's convolved channels, and its heads' records.
fn mixed_cols(shape: DeltaShape) -> usize {
    shape.channels() + RECORD_FACTORS * shape.value_heads + shape.decays()
}

/// What the delta rule needs of scratch memory, at the least.
pub fn least_scratch_bytes(shape: DeltaShape) -> usize {
    4 * mixed_cols(shape)
}

fn reshaped(out: Option<(usize, &mut Rows)>, cols: usize) -> Option<&Rows> {
    let (rows, out) = out?;
    out.reshape(rows, cols);
    Some(out)
}

fn outputs<'a>(round: &Round<'_>, out: Option<&'a Rows>) -> Vec<View<'a>> {
    round.outputs().map(|row| out.expect("a step's output has a place").row(row)).collect()
}

/// Where a convolution's results go.
#[derive(Clone, Copy)]
enum Results<'a> {
    Wanted(Option<&'a Rows>),
    /// A run for each token of the round.
    All(View<'a>),
}

impl Mlx {
    pub(super) fn convolve_walks(
        &self,
        shape: ConvolutionShape,
        weights: &Rows,
        sequences: &[Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) -> Result<()> {
        let (pool, spare, out) = (self.pool.lock(), OnceCell::new(), reshaped(out, shape.channels));
        for round in self.rounds((&pool, &spare), sequences, usize::MAX)? {
            self.convolve_round(shape, weights, &round, Results::Wanted(out));
        }
        Ok(())
    }

    fn convolve_round(
        &self,
        shape: ConvolutionShape,
        weights: &Rows,
        round: &Round<'_>,
        results: Results<'_>,
    ) {
        let ConvolutionShape { channels, taps, dilation } = shape;
        let mut launch =
            self.launch(Function::Convolve.with([("TAPS", taps), ("DILATION", dilation)]));
        round.pass(&mut launch, 0..shape.state_len(), 0..channels);
        launch.pass(weights.all().floats(0..taps * channels), Access::Read);
        match results {
            Results::All(all) => {
                launch.pass(all, Access::Write).numbers([channels, all.stride / 4, 1])
            }
            Results::Wanted(out) => {
                launch.touch(outputs(round, out), Access::Write);
                launch.pass(out.map(Rows::all), Access::Address).numbers([channels, channels, 0])
            }
        };
        let threads = threads_for(channels);
        self.submit(launch, [channels.div_ceil(threads), round.sequences(), 1], threads);
    }

    pub(super) fn walk_delta_rule(
        &self,
        shape: DeltaShape,
        parameters: &Rows,
        sequences: &[Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) -> Result<()> {
        let DeltaShape { key_heads, value_heads: heads, key_dim, value_dim, .. } = shape;
        let (pool, spare) = (self.pool.lock(), OnceCell::new());
        let (out, convolution) = (reshaped(out, shape.output_width()), convolution_of(shape));
        let (channels, cols, matrices) =
            (shape.channels(), mixed_cols(shape), convolution.state_len());
        let scratch = self.scratch(least_scratch_bytes(shape))?;
        let rates = parameters.all().floats(shape.taps * channels..shape.parameters_len());

        for round in self.rounds((&pool, &spare), sequences, scratch.all().len / (4 * cols))? {
            let mixed = scratch.all().repeated(0..4 * cols, 4 * cols, round.tokens);
            self.convolve_round(
                convolution,
                parameters,
                &round,
                Results::All(mixed.floats(0..channels)),
            );
            let begin = |function: Function, state, inputs| {
                let constants = [("KEY_DIM", key_dim), ("HEAD_DECAYS", shape.head_decays())];
                let mut launch = self.launch(function.with(constants));
                round.pass(&mut launch, state, inputs);
                launch.pass(mixed, Access::Address).pass(rates, Access::Read);
                launch.pass(out.map(Rows::all), Access::Address);
                launch.numbers([
                    cols,
                    key_heads,
                    heads,
                    value_dim,
                    shape.tiled_keys.into(),
                    matrices,
                ]);
                launch.floats([L2_EPSILON, shape.decay_floor.unwrap_or(0.0)]);
                launch
            };

            let mut launch = begin(Function::DeltaGates, 0..0, channels..shape.input_width());
            launch.touch([mixed.floats(0..2 * key_heads * key_dim)], Access::Read);
            launch.touch([mixed.floats(channels..cols)], Access::Write);
            self.submit(launch, [heads, round.tokens, 1], LANES);

            let mut launch = begin(Function::DeltaRule, matrices..state_len(shape), 0..0);
            launch.touch([mixed], Access::Read);
            launch.touch(outputs(&round, out), Access::Write);
            let threads = threads_for(value_dim * COLUMN_LANES);
            let across = (value_dim * COLUMN_LANES).div_ceil(threads);
            self.submit(launch, [across, heads, round.sequences()], threads);
        }
        Ok(())
    }
}
