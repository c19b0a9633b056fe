//! The table that tells the kernels of the delta rule and of the convolution each sequence's steps.

use super::driver::{Address, Grid};
use super::kernels::{Convolution, DeltaRule, WARP};
use super::staging::address_words;
use super::{Cuda, Rows};
use crate::{ConvolutionShape, DeltaShape, L2_EPSILON, Recurrence};
use queuellm_base::error::Result;

/// A `DeltaStep`'s flags.
const CLEAR: u32 = 1;
const LOAD: u32 = 2;
const STORE: u32 = 4;

fn head_channels(shape: DeltaShape) -> usize {
    2 * shape.key_dim + shape.value_dim
}

pub fn state_bytes(shape: DeltaShape) -> usize {
    let head = shape.key_dim * shape.value_dim + (shape.taps - 1) * head_channels(shape);
    (4 * shape.value_heads * head).next_multiple_of(64)
}

impl Cuda {
    pub(super) fn recur(
        &self,
        shape: DeltaShape,
        parameters: &Rows,
        sequences: &[Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) -> Result<()> {
        assert_eq!(parameters.cols, shape.parameters_len());
        let (rows, out) =
            out.map_or((0, 0), |(rows, out)| (rows, out.reshape(rows, shape.output_width())));
        let [table, steps] = self.step_tables(sequences, shape.input_width(), rows)?;
        let grid = Grid {
            blocks: [sequences.len(), shape.value_heads, 1],
            threads: shape.value_dim.next_multiple_of(WARP),
            shared_bytes: 4 * (shape.taps * head_channels(shape) + shape.key_dim),
        };
        let arguments = DeltaRule {
            sequences: table,
            steps,
            parameters: parameters.address(),
            out,
            key_heads: shape.key_heads as u32,
            key_dim: shape.key_dim as u32,
            value_dim: shape.value_dim as u32,
            taps: shape.taps as u32,
            head_decays: shape.head_decays() as u32,
            tiled_keys: shape.tiled_keys.into(),
            epsilon: L2_EPSILON,
            decay_floor: shape.decay_floor.unwrap_or(0.0),
        };
        self.kernels.delta_rule.launch(&self.device, grid, arguments)
    }

    pub(super) fn convolve_walks(
        &self,
        shape: ConvolutionShape,
        weights: &Rows,
        sequences: &[Recurrence<'_, Self>],
        out: Option<(usize, &mut Rows)>,
    ) -> Result<()> {
        let ConvolutionShape { channels, taps, dilation } = shape;
        assert!(weights.cols == taps * channels && shape.reach() <= ConvolutionShape::MOST_REACH);
        assert!(sequences.iter().all(|it| 4 * shape.state_len() <= it.state.len));
        let (rows, out) = out.map_or((0, 0), |(rows, out)| (rows, out.reshape(rows, channels)));
        let grid = Grid::each_value(sequences.len(), channels);
        let [sequences, steps] = self.step_tables(sequences, channels, rows)?;
        let [channels, taps, dilation] = [channels, taps, dilation].map(|size| size as u32);
        let weights = weights.address();
        let arguments = Convolution { sequences, steps, weights, out, channels, taps, dilation };
        self.kernels.convolve.launch(&self.device, grid, arguments)
    }

    /// The `DeltaSequence`s and the `DeltaStep`s, for inputs of `cols` values and an output of so many rows.
    fn step_tables(
        &self,
        sequences: &[Recurrence<'_, Self>],
        cols: usize,
        rows: usize,
    ) -> Result<[Address; 2]> {
        let (mut table, mut steps) = (Vec::new(), Vec::new());
        for Recurrence { state, walks } in sequences {
            let first = steps.len() / 4;
            for walk in walks {
                for (index, step) in walk.steps.iter().enumerate() {
                    assert!(step.input.cols == cols && step.row < step.input.rows);
                    assert!(step.output.is_none_or(|row| row < rows));
                    let input = step.input.address() + 4 * (step.row * step.input.cols) as u64;
                    let before = u32::from(index == 0) * if walk.is_first { CLEAR } else { LOAD };
                    let after = u32::from(walk.is_committed && index + 1 == walk.steps.len());
                    steps.extend(address_words(input));
                    steps.extend([
                        step.output.map_or(!0, |row| row as u32),
                        before | (after * STORE),
                    ]);
                }
            }
            table.extend(address_words(state.address()));
            table.extend([first as u32, (steps.len() / 4) as u32]);
        }
        let steps_start = 4 * table.len() as u64;
        let table = self.table(&[table, steps].concat())?;
        Ok([table, table + steps_start])
    }
}
