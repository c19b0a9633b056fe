//! Operations that make each row from the same row of their inputs.

use super::pool::Pool;
use super::simd::Simd;
use super::storage::Rows;
use crate::activation::GELU;
use crate::{Activation, HeadPart};
use queuellm_formats::RopePairing;

/// Calls `work`, an `#[inline(always)]` closure, on every row of `out` and its number.
pub fn each_row<S: Simd>(
    s: S,
    pool: &Pool,
    out: &mut Rows,
    work: impl Fn(usize, &mut [f32]) + Sync,
) {
    let out = &*out;
    pool.run(out.rows, out.rows * out.cols / 2, &|row, _| {
        // SAFETY: `out` is borrowed exclusively, and each unit has a row of its own.
        let values = unsafe { out.part(row, 0..out.cols) };
        s.enter(
            #[inline(always)]
            || work(row, values),
        );
    });
}

pub fn rms_norm<S: Simd>(s: S, pool: &Pool, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
    assert!(x.cols.is_multiple_of(weight.cols));
    out.reshape(x.rows, x.cols);
    each_row(
        s,
        pool,
        out,
        #[inline(always)]
        |row, out| {
            for (out, x) in out.chunks_mut(weight.cols).zip(x.row(row).chunks(weight.cols)) {
                let mut squares = s.splat(0.0);
                for values in x.chunks(S::LANES) {
                    let values = s.load_some(values);
                    squares = s.mul_add(values, values, squares);
                }
                let scale = (s.sum(squares) / weight.cols as f32 + eps).sqrt().recip();
                for ((out, value), weight) in out.iter_mut().zip(x).zip(weight.row(0)) {
                    *out = value * scale * weight;
                }
            }
        },
    );
}

pub fn center<S: Simd>(s: S, pool: &Pool, x: &mut Rows) {
    each_row(
        s,
        pool,
        x,
        #[inline(always)]
        |_, x| {
            let mut sums = s.splat(0.0);
            for values in x.chunks(S::LANES) {
                sums = s.add(sums, s.load_some(values));
            }
            let mean = s.sum(sums) / x.len() as f32;
            for value in x {
                *value -= mean;
            }
        },
    );
}

pub fn rope<S: Simd>(
    s: S,
    pool: &Pool,
    x: &mut Rows,
    angles: &Rows,
    head_dim: usize,
    pairing: RopePairing,
) {
    assert!(x.rows == angles.rows && x.cols.is_multiple_of(head_dim) && angles.cols <= head_dim);
    let pairs = angles.cols / 2;
    each_row(
        s,
        pool,
        x,
        #[inline(always)]
        |row, x| {
            let (cos, sin) = angles.row(row).split_at(pairs);
            for head in x.chunks_exact_mut(head_dim) {
                let head = &mut head[..2 * pairs];
                match pairing {
                    RopePairing::Halves => {
                        let (a, b) = head.split_at_mut(pairs);
                        for (((a, b), cos), sin) in a.iter_mut().zip(b).zip(cos).zip(sin) {
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                    }
                    RopePairing::Adjacent => {
                        for (([a, b], cos), sin) in
                            head.as_chunks_mut().0.iter_mut().zip(cos).zip(sin)
                        {
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                    }
                }
            }
        },
    );
}

pub fn gate<S: Simd>(s: S, pool: &Pool, x: &mut Rows, activation: Activation, up: Option<&Rows>) {
    assert!(up.is_none_or(|up| x.cols == up.cols && (x.rows == up.rows || up.rows == 1)));
    each_row(
        s,
        pool,
        x,
        #[inline(always)]
        |row, x| {
            let mut ups = up.map(|up| up.row(row % up.rows).chunks(S::LANES));
            for x in x.chunks_mut(S::LANES) {
                let up = match ups.as_mut().and_then(Iterator::next) {
                    Some(up) => s.load_some(up),
                    None => s.splat(1.0),
                };
                s.store_some(gated(s, activation, s.load_some(x), up), x);
            }
        },
    );
}

#[inline(always)]
fn gated<S: Simd>(s: S, activation: Activation, x: S::Floats, mut up: S::Floats) -> S::Floats {
    let activated = match activation {
        Activation::Identity => x,
        Activation::Silu => times_sigmoid(s, x, x),
        Activation::GeluTanh => {
            let slope = s.mul_add(s.mul(x, x), s.splat(GELU[1]), s.splat(GELU[0]));
            times_sigmoid(s, x, s.mul(x, slope))
        }
        Activation::Sigmoid => times_sigmoid(s, s.splat(1.0), x),
        Activation::Situ { cap, up_cap } => {
            if let Some(up_cap) = up_cap {
                up = soft_cap(s, up, up_cap);
            }
            times_sigmoid(s, soft_cap(s, x, cap), x)
        }
        Activation::ClampedSwiglu { limit, sharpness } => {
            up = s.add(s.max(s.splat(-limit), s.min(s.splat(limit), up)), s.splat(1.0));
            let x = s.min(s.splat(limit), x);
            times_sigmoid(s, x, s.mul(x, s.splat(sharpness)))
        }
        Activation::ClampedSilu { limit } => {
            up = s.max(s.splat(-limit), s.min(s.splat(limit), up));
            let x = s.min(s.splat(limit), x);
            times_sigmoid(s, x, x)
        }
        Activation::SoftCap(cap) => soft_cap(s, x, cap),
    };
    s.mul(activated, up)
}

/// `tanh(y)` is `2 * sigmoid(2y) - 1`.
#[inline(always)]
fn soft_cap<S: Simd>(s: S, x: S::Floats, cap: f32) -> S::Floats {
    let logit = s.mul(x, s.splat(2.0 / cap));
    s.sub(times_sigmoid(s, s.splat(2.0 * cap), logit), s.splat(cap))
}

#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::Floats, logit: S::Floats) -> S::Floats {
    s.div(x, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), logit))))
}

pub fn add<S: Simd>(s: S, pool: &Pool, x: &mut Rows, y: &Rows) {
    assert!(x.cols == y.cols && (x.rows == y.rows || y.rows == 1));
    each_row(
        s,
        pool,
        x,
        #[inline(always)]
        |row, x| {
            for (x, y) in x.iter_mut().zip(y.row(row % y.rows)) {
                *x += y;
            }
        },
    );
}

pub fn scatter_add<S: Simd>(
    s: S,
    pool: &Pool,
    x: &mut Rows,
    y: &Rows,
    rows: &[usize],
    weights: &[f32],
) {
    assert!(x.cols == y.cols && y.rows == rows.len() && rows.is_sorted_by(|a, b| a < b));
    let x = &*x;
    pool.run(y.rows, y.rows * y.cols / 2, &|index, _| {
        // SAFETY: `x` is borrowed exclusively, and no row is named twice.
        let (x, weight) = (unsafe { x.part(rows[index], 0..x.cols) }, weights[index]);
        s.enter(
            #[inline(always)]
            || {
                for (x, y) in x.iter_mut().zip(y.row(index)) {
                    *x += weight * y;
                }
            },
        );
    });
}

pub fn copy_heads<S: Simd>(
    s: S,
    pool: &Pool,
    x: &Rows,
    from: HeadPart,
    to: HeadPart,
    out: &mut Rows,
) {
    let heads = from.heads_in(x.cols);
    out.reshape(x.rows, heads * to.stride);
    each_row(s, pool, out, |row, out| {
        // A call to copy one value would cost far more than the copy.
        if from.len == 1 {
            let values = x.row(row)[from.start..].iter().step_by(from.stride);
            let places = out[to.start..].iter_mut().step_by(to.stride);
            return places.zip(values).for_each(|(place, value)| *place = *value);
        }
        for head in 0..heads {
            out[to.of(head)].copy_from_slice(&x.row(row)[from.of(head)]);
        }
    });
}

pub fn gather<S: Simd>(s: S, pool: &Pool, x: &Rows, rows: &[usize], out: &mut Rows) {
    out.reshape(rows.len(), x.cols);
    each_row(s, pool, out, |row, out| out.copy_from_slice(x.row(rows[row])));
}
