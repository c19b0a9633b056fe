//! The operations of hyper-connections. Sums are written out term by term, because the order of MLX's
//! own reductions may depend on the number of rows.

use mlx_rs::Array;
use mlx_rs::ops::sigmoid;

use super::error::Result;
use super::ops::{Ops, join};
use super::queue::Queue;
use super::rows::Rows;
use crate::{Sinkhorn, StreamUpdate};

/// The sum of `term(0)`, `term(1)` and so on, in that order.
fn sum_of(terms: usize, term: impl Fn(usize) -> Result<Array>) -> Result<Array> {
    (1..terms).try_fold(term(0)?, |sum, index| Ok(sum.add(term(index)?)?))
}

/// Divides each line along an axis by its sum.
fn divide_lines(matrices: &Array, axis: usize, eps: f32) -> Result<Array> {
    let sums = sum_of(matrices.sizes()[axis], |index| matrices.cut(axis, index..index + 1))?;
    Ok(matrices.divide(sums.add(Array::from_f32(eps))?)?)
}

pub fn sinkhorn(
    queue: &mut Queue,
    x: &mut Rows,
    shape: Sinkhorn,
    [scales, biases]: [&Rows; 2],
) -> Result<()> {
    let (Sinkhorn { streams, iterations, eps }, rows) = (shape, x.rows);
    queue.reserve(8 * x.bytes())?;
    let parts = Vec::from_iter((0..shape.width()).map(|col| (col / streams).min(2)));
    let logits = x.values.multiply(scales.values.pick_columns(&parts)?)?.add(&biases.values)?;
    let reading = sigmoid(logits.cut(1, 0..streams)?)?.add(Array::from_f32(eps))?;
    let writing = sigmoid(logits.cut(1, streams..2 * streams)?)?.multiply(Array::from_f32(2.0))?;
    let logits = logits.cut(1, 2 * streams..shape.width())?.shaped(&[rows, streams, streams])?;
    let powers = logits.subtract(logits.max_axis(2, true)?)?.exp()?;
    let mut matrices = divide_lines(&powers, 2, 0.0)?.add(Array::from_f32(eps))?;
    for iteration in 0..iterations {
        queue.reserve(4 * x.bytes())?;
        if iteration > 0 {
            matrices = divide_lines(&matrices, 2, eps)?;
        }
        matrices = divide_lines(&matrices, 1, eps)?;
    }
    x.set(queue, join(&[reading, writing, matrices.shaped(&[rows, streams * streams])?], 1)?)
}

pub fn sum(
    queue: &mut Queue,
    x: &Rows,
    streams: usize,
    weights: Option<&Rows>,
    out: &mut Rows,
) -> Result<()> {
    let cols = x.cols / streams;
    out.begin(queue, [x.rows, cols], 2 * streams)?;
    let sum = sum_of(streams, |stream| {
        let weight = match weights {
            Some(weights) => weights.values.cut(1, stream..stream + 1)?,
            None => Array::from_f32((streams as f32).recip()),
        };
        Ok(x.values.cut(1, stream * cols..(stream + 1) * cols)?.multiply(weight)?)
    })?;
    out.set(queue, sum)
}

pub fn add(
    queue: &mut Queue,
    x: &mut Rows,
    y: &Rows,
    weights: &Rows,
    update: StreamUpdate,
) -> Result<()> {
    let streams = update.streams([x.cols, y.cols, weights.cols]);
    queue.reserve(if update.matrix.is_some() { streams + 2 } else { 2 } * x.bytes())?;
    let old = x.by_heads(y.cols)?;
    let for_each_stream =
        |first: usize| weights.values.cut(1, first..first + streams)?.shaped(&[y.rows, streams, 1]);
    let mixed = match update.matrix {
        Some(matrix) => sum_of(streams, |from| {
            Ok(old.cut(1, from..from + 1)?.multiply(for_each_stream(matrix + from * streams)?)?)
        })?,
        None => old,
    };
    let shares = y.by_heads(y.cols)?.multiply(for_each_stream(update.gates)?)?;
    x.set(queue, mixed.add(shares)?)
}
