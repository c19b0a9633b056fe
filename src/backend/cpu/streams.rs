//! The operations of hyper-connections. Sums over streams go in the streams' order.

use super::pool::Pool;
use super::rowwise::each_row;
use super::simd::Simd;
use super::storage::Rows;
use crate::{MOST_STREAMS, Sinkhorn, StreamUpdate};

pub fn sinkhorn<S: Simd>(
    s: S,
    pool: &Pool,
    x: &mut Rows,
    shape: Sinkhorn,
    [scales, biases]: [&Rows; 2],
) {
    assert!(x.cols == shape.width() && biases.cols == x.cols && scales.cols == Sinkhorn::SCALES);
    let Sinkhorn { streams, iterations, eps } = shape;
    each_row(
        s,
        pool,
        x,
        #[inline(always)]
        |_, x| {
            for (col, (logit, bias)) in x.iter_mut().zip(biases.row(0)).enumerate() {
                *logit = *logit * scales.row(0)[(col / streams).min(2)] + bias;
            }
            let (gates, matrix) = x.split_at_mut(2 * streams);
            gates.iter_mut().for_each(|logit| *logit = -*logit);
            for row in matrix.chunks_mut(streams) {
                let greatest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                row.iter_mut().for_each(|logit| *logit -= greatest);
            }
            for values in x.chunks_mut(S::LANES) {
                s.store_some(s.exp(s.load_some(values)), values);
            }

            let (gates, matrix) = x.split_at_mut(2 * streams);
            let (reading, writing) = gates.split_at_mut(streams);
            reading.iter_mut().for_each(|gate| *gate = 1.0 / (1.0 + *gate) + eps);
            writing.iter_mut().for_each(|gate| *gate = 2.0 / (1.0 + *gate));
            divide_lines(matrix, streams, [streams, 1], 0.0);
            matrix.iter_mut().for_each(|weight| *weight += eps);
            for iteration in 0..iterations {
                if iteration > 0 {
                    divide_lines(matrix, streams, [streams, 1], eps);
                }
                divide_lines(matrix, streams, [1, streams], eps);
            }
        },
    );
}

/// Divides each row or each column by its sum, given the steps between lines and along one.
#[inline(always)]
fn divide_lines(matrix: &mut [f32], streams: usize, [between, along]: [usize; 2], eps: f32) {
    for line in 0..streams {
        let places = (0..streams).map(|index| line * between + index * along);
        let sum = places.clone().map(|place| matrix[place]).sum::<f32>() + eps;
        places.for_each(|place| matrix[place] /= sum);
    }
}

pub fn sum<S: Simd>(
    s: S,
    pool: &Pool,
    x: &Rows,
    streams: usize,
    weights: Option<&Rows>,
    out: &mut Rows,
) {
    assert!(x.cols.is_multiple_of(streams));
    out.reshape(x.rows, x.cols / streams);
    each_row(
        s,
        pool,
        out,
        #[inline(always)]
        |row, out| {
            out.fill(0.0);
            for (stream, x) in x.row(row).chunks(out.len()).enumerate() {
                let weight = weights.map_or((streams as f32).recip(), |it| it.row(row)[stream]);
                out.iter_mut().zip(x).for_each(|(sum, x)| *sum += weight * x);
            }
        },
    );
}

pub fn add<S: Simd>(
    s: S,
    pool: &Pool,
    x: &mut Rows,
    y: &Rows,
    weights: &Rows,
    update: StreamUpdate,
) {
    let streams = update.streams([x.cols, y.cols, weights.cols]);
    each_row(
        s,
        pool,
        x,
        #[inline(always)]
        |row, x| {
            let weights = weights.row(row);
            for (chunk, result) in y.row(row).chunks(S::LANES).enumerate() {
                let start = |stream: usize| stream * y.cols + chunk * S::LANES;
                let mut old = [s.splat(0.0); MOST_STREAMS];
                for from in 0..streams {
                    old[from] = s.load_some(&x[start(from)..][..result.len()]);
                }
                for to in 0..streams {
                    let mut sum = old[to];
                    if let Some(matrix) = update.matrix {
                        sum = s.splat(0.0);
                        for from in 0..streams {
                            let weight = s.splat(weights[matrix + from * streams + to]);
                            sum = s.mul_add(weight, old[from], sum);
                        }
                    }
                    sum = s.mul_add(s.splat(weights[update.gates + to]), s.load_some(result), sum);
                    s.store_some(sum, &mut x[start(to)..][..result.len()]);
                }
            }
        },
    );
}
