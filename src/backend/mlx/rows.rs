//! Activations, and the operations that work a row at a time.
//!
//! MLX's arrays are immutable, so an operation replaces its output's array with a new one.

use mlx_rs::ops::{maximum, minimum, sigmoid, tanh};
use mlx_rs::{Array, Dtype};

use super::ops::{Ops, dims, join, zeros};
use super::queue::Queue;
use crate::activation::GELU;
use crate::mlx::error::Result;
use crate::{Activation, HeadPart};
use queuellm_formats::RopePairing;

/// A matrix, the one that replaces it, and a temporary. A step with more has other operands too.
pub const COPIES: usize = 3;
/// MLX's cache takes in any one array while it is under its limit.
const TOO_LARGE_TO_CACHE: usize = 4 << 20;

pub struct Rows {
    pub(super) values: Array,
    pub(super) rows: usize,
    pub(super) cols: usize,
    capacity: usize,
    /// The columns of a product whose last band is still to come.
    pub(super) pieces: Vec<Array>,
}

impl Rows {
    pub(super) fn new(capacity: usize) -> Self {
        Self { values: Array::from_f32(0.0), rows: 0, cols: 0, capacity, pieces: Vec::new() }
    }

    pub(super) fn bytes(&self) -> usize {
        4 * self.rows * self.cols
    }

    /// Sets the shape, and reserves memory for a step that allocates so many arrays of it. The values
    /// stay only if the shape does.
    pub(super) fn begin(
        &mut self,
        queue: &mut Queue,
        [rows, cols]: [usize; 2],
        arrays: usize,
    ) -> Result<()> {
        assert!(rows * cols <= self.capacity, "over capacity");
        if (rows, cols) != (self.rows, self.cols) {
            self.values = zeros(&[rows, cols], Dtype::Float32)?;
            (self.rows, self.cols) = (rows, cols);
        }
        queue.reserve(arrays * self.bytes())
    }

    /// A view is copied, since it would keep a larger array alive.
    pub(super) fn set(&mut self, queue: &mut Queue, values: Array) -> Result<()> {
        self.values = queue.compute(values.shaped(&[self.rows, self.cols])?.contiguous()?);
        Ok(())
    }

    pub(super) fn by_heads(&self, width: usize) -> Result<Array> {
        self.values.shaped(&[self.rows, self.cols / width, width])
    }

    pub(super) fn upload(&mut self, queue: &mut Queue, values: &[f32], cols: usize) -> Result<()> {
        let shape = [values.len() / cols, cols];
        self.begin(queue, shape, 1)?;
        self.set(queue, Array::from_slice(values, &dims(&shape)))
    }

    pub(super) fn normalize(
        &mut self,
        queue: &mut Queue,
        [x, weight]: [&Self; 2],
        eps: f32,
    ) -> Result<()> {
        self.begin(queue, [x.rows, x.cols], 3)?;
        let (heads, weight) = (x.by_heads(weight.cols)?, weight.values.shaped(&[weight.cols])?);
        self.set(queue, mlx_rs::fast::rms_norm(heads, Some(&weight), eps)?)
    }

    pub(super) fn center(&mut self, queue: &mut Queue) -> Result<()> {
        // MLX picks a reduction's kernel by the whole shape, so each row is summed alone.
        let mut means = Vec::new();
        for row in 0..self.rows {
            queue.reserve(4 * self.cols)?;
            means.push(queue.compute(self.values.cut(0, row..row + 1)?.mean_axis(1, true)?));
        }
        queue.reserve(2 * self.bytes())?;
        self.set(queue, self.values.subtract(join(&means, 0)?)?)
    }

    pub(super) fn copy_heads(
        &mut self,
        queue: &mut Queue,
        x: &Self,
        [from, to]: [HeadPart; 2],
    ) -> Result<()> {
        self.begin(queue, [x.rows, from.heads_in(x.cols) * to.stride], 2)?;
        let part = x.by_heads(from.stride)?.cut(2, from.of(0))?;
        self.set(queue, self.by_heads(to.stride)?.paste(&[0, 0, to.start], &part)?)
    }

    pub(super) fn rotate(
        &mut self,
        queue: &mut Queue,
        angles: &Self,
        head_dim: usize,
        pairing: RopePairing,
    ) -> Result<()> {
        queue.reserve(if angles.cols < head_dim { 6 } else { 4 } * self.bytes())?;
        let (rows, heads, half) = (self.rows, self.cols / head_dim, angles.cols / 2);
        // Along `axis` lie the two of a pair.
        let (axis, pairs, singles) = match pairing {
            RopePairing::Halves => (2, [rows, heads, 2, half], [rows, 1, 1, half]),
            RopePairing::Adjacent => (3, [rows, heads, half, 2], [rows, 1, half, 1]),
        };
        let angle = |first: usize| angles.values.cut(1, first..first + half)?.shaped(&singles);
        let whole = self.by_heads(head_dim)?;
        let (x, cos, sin) = (whole.cut(2, 0..2 * half)?.shaped(&pairs)?, angle(0)?, angle(half)?);
        let (a, b) = (x.cut(axis, 0..1)?, x.cut(axis, 1..2)?);
        let first = a.multiply(&cos)?.subtract(b.multiply(&sin)?)?;
        let second = a.multiply(&sin)?.add(b.multiply(&cos)?)?;
        let mut rotated = join(&[first, second], axis)?;
        if 2 * half < head_dim {
            let rest = whole.cut(2, 2 * half..head_dim)?;
            rotated = join(&[rotated.shaped(&[rows, heads, 2 * half])?, rest], 2)?;
        }
        self.set(queue, rotated)
    }

    pub(super) fn gate(
        &mut self,
        queue: &mut Queue,
        activation: Activation,
        up: Option<&Self>,
    ) -> Result<()> {
        let (x, number) = (&self.values, Array::from_f32);
        let mut up = up.map_or_else(|| number(1.0), |up| up.values.clone());
        let (activated, arrays) = match activation {
            Activation::Identity => (x.clone(), 1),
            Activation::Silu => (sigmoid(x)?.multiply(x)?, 3),
            Activation::GeluTanh => {
                let slope = x.multiply(x)?.multiply(number(GELU[1]))?.add(number(GELU[0]))?;
                (sigmoid(slope.multiply(x)?)?.multiply(x)?, 3)
            }
            Activation::Sigmoid => (sigmoid(x)?, 2),
            Activation::Situ { cap, up_cap } => {
                if let Some(cap) = up_cap {
                    up = tanh(up.divide(number(cap))?)?.multiply(number(cap))?;
                }
                let capped = tanh(x.divide(number(cap))?)?.multiply(number(cap))?;
                (sigmoid(x)?.multiply(capped)?, 4)
            }
            Activation::ClampedSwiglu { limit, sharpness } => {
                up = maximum(minimum(up, number(limit))?, number(-limit))?.add(number(1.0))?;
                let x = minimum(x, number(limit))?;
                (sigmoid(x.multiply(number(sharpness))?)?.multiply(x)?, 4)
            }
            Activation::ClampedSilu { limit } => {
                up = maximum(minimum(up, number(limit))?, number(-limit))?;
                let x = minimum(x, number(limit))?;
                (sigmoid(&x)?.multiply(x)?, 4)
            }
            Activation::SoftCap(cap) => (tanh(x.divide(number(cap))?)?.multiply(number(cap))?, 2),
        };
        queue.reserve(arrays * self.bytes())?;
        self.set(queue, activated.multiply(up)?)
    }

    pub(super) fn add(&mut self, queue: &mut Queue, y: &Self) -> Result<()> {
        queue.reserve(self.bytes())?;
        self.set(queue, self.values.add(&y.values)?)
    }

    pub(super) fn scatter_add(
        &mut self,
        queue: &mut Queue,
        y: &Self,
        rows: &[usize],
        weights: &[f32],
    ) -> Result<()> {
        assert!(rows.is_sorted_by(|a, b| a < b) && rows.last().is_none_or(|&row| row < self.rows));
        queue.reserve(self.bytes() + 3 * y.bytes())?;
        let weights = Array::from_slice(weights, &dims(&[rows.len(), 1]));
        let sums = self.values.pick(rows)?.add(y.values.multiply(weights)?)?;
        self.set(queue, self.values.put(rows, &sums)?)
    }

    pub(super) fn copy_rows(
        &mut self,
        queue: &mut Queue,
        x: &Self,
        first: usize,
        rows: usize,
    ) -> Result<()> {
        assert!(first + x.rows <= rows);
        self.begin(queue, [rows, x.cols], 2)?;
        self.set(queue, self.values.paste(&[first, 0], &x.values)?)
    }

    pub(super) fn gather(&mut self, queue: &mut Queue, x: &Self, rows: &[usize]) -> Result<()> {
        assert!(rows.iter().all(|&row| row < x.rows));
        self.begin(queue, [rows.len(), x.cols], 1)?;
        self.set(queue, x.values.pick(rows)?)
    }
}

impl Drop for Rows {
    /// The ledger takes the memory for free as soon as this returns.
    fn drop(&mut self) {
        if 4 * self.capacity >= TOO_LARGE_TO_CACHE {
            (self.values, self.pieces) = (Array::from_f32(0.0), Vec::new());
            let _ = mlx_rs::memory::clear_cache();
        }
    }
}
