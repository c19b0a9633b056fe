//! A weight for each stream of a row, from the stream's sum.

use super::pool::Pool;
use super::recurrent::sigmoid;
use super::rowwise::each_row;
use super::simd::Simd;
use super::storage::Rows;
use crate::Weighing;

pub fn weigh<S: Simd>(s: S, pool: &Pool, x: &Rows, streams: usize, how: Weighing, out: &mut Rows) {
    assert!(x.cols.is_multiple_of(streams));
    out.reshape(x.rows, streams);
    each_row(
        s,
        pool,
        out,
        #[inline(always)]
        |row, out| {
            for (out, stream) in out.iter_mut().zip(x.row(row).chunks(x.cols / streams)) {
                let mut sum = s.splat(0.0);
                for values in stream.chunks(S::LANES) {
                    sum = s.add(sum, s.load_some(values));
                }
                *out = s.sum(sum);
            }
            match how {
                Weighing::Softmax => softmax(s, out),
                Weighing::SigmoidOfRoot => sigmoid_of_root(s, out),
            }
        },
    );
}

#[inline(always)]
fn softmax<S: Simd>(s: S, sums: &mut [f32]) {
    let greatest = s.splat(sums.iter().copied().fold(f32::MIN, f32::max));
    for sums in sums.chunks_mut(S::LANES) {
        s.store_some(s.exp(s.sub(s.load_some(sums), greatest)), sums);
    }
    let total: f32 = sums.iter().sum();
    sums.iter_mut().for_each(|weight| *weight /= total);
}

#[inline(always)]
fn sigmoid_of_root<S: Simd>(s: S, sums: &mut [f32]) {
    // A NaN stays one, through its sign.
    for sum in sums.iter_mut().filter(|sum| **sum != 0.0) {
        *sum = sum.abs().max(Weighing::LEAST_SUM).sqrt() * sum.signum();
    }
    for roots in sums.chunks_mut(S::LANES) {
        s.store_some(sigmoid(s, s.load_some(roots)), roots);
    }
}
