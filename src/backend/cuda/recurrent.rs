//! The delta rule and the convolution, and the table that gives their kernels each sequence's steps.

use super::driver::{Address, Grid};
use super::kernels::{Convolution, DeltaRule, THREADS, WARP, Walks};
use super::staging::address_words;
use super::{Cuda, Rows};
use crate::{ConvolutionShape, DeltaShape, L2_EPSILON, Recurrence};
use queuellm_base::error::Result;

/// A `WalkStep`'s flags.
const CLEAR: u32 = 1;
const LOAD: u32 = 2;
const STORE: u32 = 4;
const NONE: u32 = !0;
/// The most steps whose inputs a block of the delta rule readies together.
const BATCH: usize = 16;
/// The rows of a column that one thread holds, and the size of a `DeltaScalars`.
const THREAD_ROWS: usize = 16;
const SCALARS_BYTES: usize = 32;

/// A state has the convolution's earlier inputs, and from this float on each head's matrix.
fn matrix_start(shape: DeltaShape) -> usize {
    ((shape.taps - 1) * shape.channels()).next_multiple_of(32)
}

pub fn state_bytes(shape: DeltaShape) -> usize {
    let matrices = shape.output_width() * shape.key_dim.next_multiple_of(4);
    (4 * (matrix_start(shape) + matrices)).next_multiple_of(64)
}

/// What `kernels/convolution.cuh` reads.
#[derive(Default)]
struct StepTable {
    sequences: Vec<[u32; 6]>,
    inputs: Vec<Address>,
    steps: Vec<[u32; 3]>,
    channels: usize,
    reach: usize,
}

impl StepTable {
    /// A state keeps `channels` values of `reach` inputs. Inputs have `cols` values, and the output `rows` rows.
    fn new(
        sequences: &[Recurrence<'_, Cuda>],
        [channels, reach]: [usize; 2],
        [cols, rows]: [usize; 2],
    ) -> Self {
        let mut table = Self { channels, reach, ..Self::default() };
        let (inputs, steps) = (&mut table.inputs, &mut table.steps);
        for Recurrence { state, walks } in sequences {
            let (first, mut kept) = (steps.len(), None);
            for walk in walks.iter().filter(|walk| !walk.steps.is_empty()) {
                match kept {
                    _ if walk.is_first => inputs.resize(inputs.len() + reach, 0),
                    Some(start) => inputs.extend_from_within(start..start + reach),
                    None => inputs.extend((state.address()..).step_by(4 * channels).take(reach)),
                }
                for (index, step) in walk.steps.iter().enumerate() {
                    assert!(step.input.cols == cols && step.row < step.input.rows);
                    assert!(step.output.is_none_or(|row| row < rows));
                    let before = u32::from(index == 0) * if walk.is_first { CLEAR } else { LOAD };
                    let after = u32::from(walk.is_committed && index + 1 == walk.steps.len());
                    let output = step.output.map_or(NONE, |row| row as u32);
                    steps.push([inputs.len() as u32, output, before | (after * STORE)]);
                    inputs.push(step.input.address() + 4 * (step.row * cols) as u64);
                }
                if walk.is_committed {
                    kept = Some(inputs.len() - reach);
                }
            }
            let ([low, high], kept) = (address_words(state.address()), kept.map(|it| it as u32));
            table.sequences.push([
                low,
                high,
                first as u32,
                steps.len() as u32,
                kept.unwrap_or(NONE),
                0,
            ]);
        }
        table
    }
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
        let kept = [shape.channels(), shape.taps - 1];
        let table = StepTable::new(sequences, kept, [shape.input_width(), rows]);
        let longest = table.sequences.iter().map(|&[_, _, first, end, ..]| (end - first) as usize);
        let batch = longest.fold(1, usize::max).min(BATCH);

        let lanes = shape.key_dim.div_ceil(THREAD_ROWS).next_power_of_two();
        let head_threads = (lanes * shape.value_dim.div_ceil(2)).next_multiple_of(WARP);
        let blocks = |threads| [sequences.len(), shape.value_heads, head_threads.div_ceil(threads)];
        // Each block readies the same queries and keys, so smaller ones pay only on idle multiprocessors.
        let count: usize = blocks(THREADS / 2).iter().product();
        let is_small = count <= self.device.context.multiprocessors;
        let threads = head_threads.min(if is_small { THREADS / 2 } else { THREADS });
        let step_bytes = SCALARS_BYTES + 4 * ((3 * THREAD_ROWS + 4) * lanes + 2 * threads / lanes);
        let grid = Grid { blocks: blocks(threads), threads, shared_bytes: batch * step_bytes };
        self.with_walks(&table, |walks| {
            let arguments = DeltaRule {
                walks,
                parameters: parameters.address(),
                out,
                key_heads: shape.key_heads as u32,
                key_dim: shape.key_dim as u32,
                value_dim: shape.value_dim as u32,
                head_decays: shape.head_decays() as u32,
                tiled_keys: shape.tiled_keys.into(),
                lanes: lanes as u32,
                matrix_start: matrix_start(shape) as u32,
                batch: batch as u32,
                epsilon: L2_EPSILON,
                decay_floor: shape.decay_floor.unwrap_or(0.0),
            };
            self.kernels.delta_rule.launch(&self.device, grid, arguments)
        })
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
        let table = StepTable::new(sequences, [channels, shape.reach()], [channels, rows]);
        let grid = Grid::each_value(if rows == 0 { 0 } else { table.steps.len() }, channels);
        let (weights, taps, dilation) = (weights.address(), taps as u32, dilation as u32);
        self.with_walks(&table, |walks| {
            let arguments = Convolution { walks, weights, out, taps, dilation };
            self.kernels.convolve.launch(&self.device, grid, arguments)
        })
    }

    /// Queues `work` on the table, and then gives the states their latest inputs.
    fn with_walks(&self, table: &StepTable, work: impl FnOnce(Walks) -> Result<()>) -> Result<()> {
        let inputs = Vec::from_iter(table.inputs.iter().copied().flat_map(address_words));
        let [sequences, inputs, steps] =
            self.tables([table.sequences.as_flattened(), &inputs, table.steps.as_flattened()])?;
        let (channels, reach) = (table.channels as u32, table.reach as u32);
        let walks = Walks { sequences, inputs, steps, channels, reach };
        work(walks)?;
        if table.sequences.iter().all(|&[.., kept, _]| kept == NONE) {
            return Ok(());
        }
        let grid = Grid::each_value(table.sequences.len(), table.channels);
        self.kernels.keep_inputs.launch(&self.device, grid, walks)
    }
}
