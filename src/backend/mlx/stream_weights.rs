//! A weight for each stream of a row, from the stream's sum.

use mlx_rs::Array;
use mlx_rs::ops::{maximum, sigmoid, sign, softmax_axis};

use super::error::Result;
use super::ops::{Ops, join};
use super::queue::Queue;
use super::rows::Rows;
use crate::Weighing;

impl Rows {
    pub(super) fn weigh_streams(
        &mut self,
        queue: &mut Queue,
        x: &Self,
        streams: usize,
        how: Weighing,
    ) -> Result<()> {
        self.begin(queue, [x.rows, streams], 6)?;
        queue.reserve(2 * x.bytes())?;
        // MLX orders a sum by the shape of the whole array. Adding halves has one order for any rows.
        let mut sums = x.by_heads(x.cols / streams)?;
        while let len @ 2.. = sums.sizes()[2] {
            let halves = sums.cut(2, 0..len / 2)?.add(sums.cut(2, len / 2..len / 2 * 2)?)?;
            sums = match len % 2 {
                0 => halves,
                _ => join(&[halves, sums.cut(2, len - 1..len)?], 2)?,
            };
        }
        let sums = sums.shaped(&[x.rows, streams])?;
        let weights = match how {
            Weighing::Softmax => softmax_axis(&sums, 1, true)?,
            Weighing::SigmoidOfRoot => {
                let roots = maximum(sums.abs()?, Array::from_f32(Weighing::LEAST_SUM))?.sqrt()?;
                sigmoid(roots.multiply(sign(&sums)?)?)?
            }
        };
        self.set(queue, weights)
    }
}
