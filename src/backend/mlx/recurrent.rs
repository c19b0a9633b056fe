//! The gated delta rule, a token at a time, so that every token goes through arrays of the same shapes.
//!
//! A state's page holds every head's `S`, and then the convolution's earlier inputs.

use mlx_rs::ops::{logaddexp, sigmoid};
use mlx_rs::{Array, Dtype};

use super::Mlx;
use super::error::Result;
use super::ops::{Ops, join, zeros};
use super::queue::Queue;
use super::rows::Rows;
use crate::{DeltaShape, L2_EPSILON, PAGE_SLOTS, Recurrence};

/// How many arrays of the state's size a token makes.
const ARRAYS: usize = 6;

fn matrix_len(shape: DeltaShape) -> usize {
    shape.key_dim * shape.output_width()
}

fn state_len(shape: DeltaShape) -> usize {
    matrix_len(shape) + (shape.taps - 1) * shape.channels()
}

/// A page is an array of [`PAGE_SLOTS`] rows.
pub fn state_bytes(shape: DeltaShape) -> usize {
    4 * state_len(shape).next_multiple_of(PAGE_SLOTS)
}

/// What one token allocates.
pub fn step_bytes(shape: DeltaShape) -> usize {
    ARRAYS * state_bytes(shape) + 4 * 8 * shape.parameters_len()
}

struct State {
    /// By head, row and column.
    matrix: Array,
    /// By token, the oldest first.
    earlier: Array,
}

impl State {
    fn unpack(shape: DeltaShape, page: &Array) -> Result<Self> {
        let values = page.view_dtype(Dtype::Float32)?.shaped(&[state_bytes(shape) / 4])?;
        let matrix = values.cut(0, 0..matrix_len(shape))?;
        let earlier = values.cut(0, matrix_len(shape)..state_len(shape))?;
        Ok(Self {
            matrix: matrix.shaped(&[shape.value_heads, shape.key_dim, shape.value_dim])?,
            earlier: earlier.shaped(&[shape.taps - 1, shape.channels()])?,
        })
    }

    fn pack(&self, shape: DeltaShape) -> Result<Array> {
        let flat = |part: &Array| part.shaped(&[part.size()]);
        let len = state_bytes(shape) / 4;
        let values = join(&[flat(&self.matrix)?, flat(&self.earlier)?], 0)?.padded(0, len)?;
        Ok(values.shaped(&[PAGE_SLOTS, len / PAGE_SLOTS])?.view_dtype(Dtype::Uint16)?)
    }

    /// The state after one row of input, and that row's output.
    fn step(&self, shape: DeltaShape, parameters: &Array, input: &Array) -> Result<(Self, Array)> {
        let DeltaShape { key_heads, value_heads: heads, key_dim, value_dim, taps, .. } = shape;
        let (channels, decays, keys) = (shape.channels(), shape.decays(), key_heads * key_dim);
        let part = |of: &Array, start: usize, len: usize| of.cut(1, start..start + len);

        let window = join(&[&self.earlier, &part(input, 0, channels)?], 0)?;
        let weights = part(parameters, 0, taps * channels)?.shaped(&[taps, channels])?;
        let sums = window.multiply(weights)?.sum_axis(0, true)?;
        let mixed = sigmoid(&sums)?.multiply(&sums)?;
        let key_of_head = Vec::from_iter((0..heads).map(|head| shape.key_head(head)));
        let unit = |start: usize, dims: f32| -> Result<Array> {
            let x = part(&mixed, start, keys)?.shaped(&[key_heads, key_dim, 1])?;
            let squares = x.square()?.sum_axis(1, true)?.add(Array::from_f32(L2_EPSILON))?;
            x.divide(squares.multiply(Array::from_f32(dims))?.sqrt()?)?.pick(&key_of_head)
        };
        let (q, k) = (unit(0, key_dim as f32)?, unit(keys, 1.0)?);
        let v = part(&mixed, 2 * keys, heads * value_dim)?.shaped(&[heads, 1, value_dim])?;

        let rates = part(parameters, taps * channels, decays)?;
        let biases = part(parameters, taps * channels + decays, decays)?;
        let x = part(input, channels, decays)?.add(biases)?;
        let exponent = match shape.decay_floor {
            Some(floor) => {
                sigmoid(x.multiply(rates)?.negative()?)?.multiply(Array::from_f32(floor))?
            }
            None => logaddexp(x, Array::from_f32(0.0))?.multiply(rates)?,
        };
        let decay = exponent.exp()?.shaped(&[heads, shape.head_decays(), 1])?;
        let beta = sigmoid(part(input, channels + decays, heads)?)?.shaped(&[heads, 1, 1])?;

        let decayed = self.matrix.multiply(decay)?;
        let delta = v.subtract(decayed.multiply(&k)?.sum_axis(1, true)?)?.multiply(beta)?;
        let matrix = decayed.add(k.multiply(delta)?)?;
        let output = matrix.multiply(q)?.sum_axis(1, true)?.shaped(&[1, heads * value_dim])?;
        Ok((Self { matrix, earlier: window.cut(0, 1..taps)? }, output))
    }
}

pub fn delta_rule(
    queue: &mut Queue,
    shape: DeltaShape,
    parameters: &Rows,
    sequences: &mut [Recurrence<'_, Mlx>],
    out: Option<(usize, &mut Rows)>,
) -> Result<()> {
    let (mut rows, mut outputs) = (Vec::new(), Vec::new());
    for Recurrence { state: page, walks } in sequences {
        for walk in walks {
            let empty = || zeros(&page.0.sizes(), Dtype::Uint16);
            let start = if walk.is_first { empty()? } else { page.0.clone() };
            let mut state = State::unpack(shape, &start)?;
            for step in &walk.steps {
                queue.reserve(step_bytes(shape))?;
                let input = step.input.values.cut(0, step.row..step.row + 1)?;
                let (State { matrix, earlier }, output) =
                    state.step(shape, &parameters.values, &input)?;
                state = State { matrix: queue.compute(matrix), earlier: queue.compute(earlier) };
                if let Some(row) = step.output {
                    rows.push(row);
                    outputs.push(queue.compute(output));
                }
            }
            if walk.is_committed {
                queue.reserve(2 * state_bytes(shape))?;
                page.0 = queue.compute(state.pack(shape)?);
            }
        }
    }
    let Some((count, out)) = out else { return Ok(()) };
    out.begin(queue, [count, shape.output_width()], 2)?;
    if rows.is_empty() {
        return Ok(());
    }
    out.set(queue, out.values.put(&rows, &join(&outputs, 0)?)?)
}
