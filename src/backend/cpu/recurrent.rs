//! The gated delta rule. A unit is one value head of one sequence, which depends on no other.
//!
//! A head's state is `S` and then the convolution's earlier inputs. Each column of `S` is a recurrence
//! of its own, so `S` is stored in tiles of columns, and a tile stays in cache for several tokens.

use super::Cpu;
use super::pool::Pool;
use super::simd::{MAX_LANES, Simd};
use super::storage::Rows;
use crate::{DeltaShape, L2_EPSILON, Recurrence, Step};

/// The vectors across a tile: enough independent sums to hide the latency of each.
const TILE_VECTORS: usize = 4;
/// The tokens that a tile takes in one visit.
const CHUNK: usize = 8;

/// Lengths in floats.
#[derive(Clone, Copy)]
struct Layout {
    /// A query, a key or a row of decays; and a value. Each is padded with zeros.
    key: usize,
    value: usize,
    matrix: usize,
    /// One token's query, key and value.
    channels: usize,
    head: usize,
    /// One token's convolved channels, its decays, and its beta.
    token: usize,
}

impl Layout {
    fn of(shape: DeltaShape) -> Self {
        let key = shape.key_dim.next_multiple_of(MAX_LANES);
        let value = shape.value_dim.next_multiple_of(TILE_VECTORS * MAX_LANES);
        let (matrix, channels) = (shape.key_dim * value, 2 * key + value);
        let head = matrix + (shape.taps - 1) * channels;
        Self { key, value, matrix, channels, head, token: channels + key + MAX_LANES }
    }
}

pub fn state_bytes(shape: DeltaShape) -> usize {
    size_of::<f32>() * shape.value_heads * Layout::of(shape).head
}

pub fn delta_rule<S: Simd>(
    s: S,
    pool: &Pool,
    shape: DeltaShape,
    parameters: &Rows,
    sequences: &mut [Recurrence<'_, Cpu>],
    out: Option<(usize, &mut Rows)>,
) {
    assert_eq!(parameters.cols, shape.parameters_len());
    let out = out.map(|(rows, out)| {
        out.reshape(rows, shape.output_width());
        &*out
    });
    let (sequences, layout) = (&*sequences, Layout::of(shape));
    let walks = sequences.iter().flat_map(|sequence| &sequence.walks);
    let steps: usize = walks.map(|walk| walk.steps.len()).sum();
    let cycles = steps * shape.value_heads * layout.matrix / 8;
    pool.run(sequences.len() * shape.value_heads, cycles, &|unit, scratch| {
        let (sequence, head) = (&sequences[unit / shape.value_heads], unit % shape.value_heads);
        let unit = Unit { s, shape, layout, head, parameters: parameters.row(0), out };
        // SAFETY: the state is borrowed exclusively, and each unit has a head of its own.
        let state = unsafe { sequence.state.part(head * layout.head..(head + 1) * layout.head) };
        let (tokens, copy) = scratch.split_at::<f32, f32>(CHUNK * layout.token, layout.head);
        for walk in &sequence.walks {
            let state = match walk.is_committed {
                true => &mut *state,
                false => {
                    copy.copy_from_slice(state);
                    &mut *copy
                }
            };
            if walk.is_first {
                state.fill(0.0);
            }
            s.enter(
                #[inline(always)]
                || unit.walk(&walk.steps, state, tokens),
            );
        }
    });
}

struct Unit<'a, S> {
    s: S,
    shape: DeltaShape,
    layout: Layout,
    head: usize,
    parameters: &'a [f32],
    out: Option<&'a Rows>,
}

impl<S: Simd> Unit<'_, S> {
    #[inline(always)]
    fn walk(&self, steps: &[Step<'_, Cpu>], state: &mut [f32], tokens: &mut [f32]) {
        let (layout, width) = (self.layout, TILE_VECTORS * S::LANES);
        let (matrix, earlier) = state.split_at_mut(layout.matrix);
        for steps in steps.chunks(CHUNK) {
            for (step, token) in steps.iter().zip(tokens.chunks_mut(layout.token)) {
                assert_eq!(step.input.cols, self.shape.input_width());
                let (channels, gates) = token.split_at_mut(layout.channels);
                self.convolve(step.input.row(step.row), earlier, channels);
                self.gates(step.input.row(step.row), gates);
            }
            let tiles = matrix.chunks_mut(self.shape.key_dim * width);
            for (tile, first) in tiles.zip((0..self.shape.value_dim).step_by(width)) {
                for (step, token) in steps.iter().zip(tokens.chunks(layout.token)) {
                    let output = self.update(tile, token, first);
                    if let (Some(out), Some(row)) = (self.out, step.output) {
                        let start = self.head * self.shape.value_dim;
                        let cols = start + first..start + self.shape.value_dim.min(first + width);
                        // SAFETY: `out` is borrowed exclusively. Sequences have rows of their own,
                        // and heads columns.
                        let out = unsafe { out.part(row, cols) };
                        for (out, output) in out.chunks_mut(S::LANES).zip(output) {
                            self.s.store_some(output, out);
                        }
                    }
                }
            }
        }
    }

    /// Fills `out` with the head's query, key and value, and moves `earlier` on by a token.
    #[inline(always)]
    fn convolve(&self, input: &[f32], earlier: &mut [f32], out: &mut [f32]) {
        let Self { s, shape, layout, .. } = *self;
        let last = shape.taps - 1;
        out[2 * layout.key..].fill(0.0);
        for (part, channels) in shape.head_channels(self.head).into_iter().enumerate() {
            let (start, mut squares) = (part * layout.key, s.splat(0.0));
            for first in (0..channels.len()).step_by(S::LANES) {
                let (own, at) = (channels.start + first..channels.end, start + first);
                let (mut sum, mut newer) = (s.splat(0.0), s.load_some(&input[own.clone()]));
                for tap in (0..shape.taps).rev() {
                    let weights = &self.parameters[tap * shape.channels()..][own.clone()];
                    if tap < last {
                        let held = &mut earlier[tap * layout.channels + at..];
                        let older = s.load(held);
                        s.store(newer, held);
                        newer = older;
                    }
                    sum = s.mul_add(newer, s.load_some(weights), sum);
                }
                let value = s.mul(sum, sigmoid(s, sum));
                squares = s.mul_add(value, value, squares);
                s.store(value, &mut out[at..]);
            }
            if part < 2 {
                let dims = if part == 0 { shape.key_dim as f32 } else { 1.0 };
                let scale = ((s.sum(squares) + L2_EPSILON) * dims).sqrt().recip();
                for value in &mut out[start..start + shape.key_dim] {
                    *value *= scale;
                }
            }
        }
    }

    /// Fills `out` with the factor that each row of `S` keeps, and then with beta.
    #[inline(always)]
    fn gates(&self, input: &[f32], out: &mut [f32]) {
        let Self { s, shape, head, .. } = *self;
        let (inputs, betas) = input[shape.channels()..].split_at(shape.decays());
        let (rates, biases) =
            self.parameters[shape.taps * shape.channels()..].split_at(shape.decays());
        let own = head * shape.head_decays()..(head + 1) * shape.head_decays();
        for first in (0..own.len()).step_by(S::LANES) {
            let own = own.start + first..own.end;
            let x = s.add(s.load_some(&inputs[own.clone()]), s.load_some(&biases[own.clone()]));
            let rate = s.load_some(&rates[own]);
            let exponent = match shape.decay_floor {
                Some(floor) => s.div(s.splat(floor), s.add(s.splat(1.0), s.exp(s.mul(rate, x)))),
                None => s.mul(rate, softplus(s, x)),
            };
            s.store(s.exp(exponent), &mut out[first..]);
        }
        if !shape.decay_per_channel {
            let decay = out[0];
            out[..shape.key_dim].fill(decay);
        }
        s.store(sigmoid(s, s.splat(betas[head])), &mut out[self.layout.key..]);
    }

    /// Takes the tile that begins at column `first` through one token, and returns its output.
    #[inline(always)]
    fn update(&self, tile: &mut [f32], token: &[f32], first: usize) -> [S::Floats; TILE_VECTORS] {
        let (s, Layout { key, value, channels, .. }) = (self.s, self.layout);
        let dim = self.shape.key_dim;
        let (q, k, decays) = (&token[..dim], &token[key..][..dim], &token[channels..][..dim]);
        let (v, beta) = (&token[2 * key..][first..value], s.splat(token[channels + key]));

        let mut delta = [s.splat(0.0); TILE_VECTORS];
        for ((row, k), decay) in tile.chunks_exact(TILE_VECTORS * S::LANES).zip(k).zip(decays) {
            let weight = s.splat(k * decay);
            for i in 0..TILE_VECTORS {
                delta[i] = s.mul_add(s.load(&row[i * S::LANES..]), weight, delta[i]);
            }
        }
        for i in 0..TILE_VECTORS {
            delta[i] = s.mul(s.sub(s.load(&v[i * S::LANES..]), delta[i]), beta);
        }
        let mut output = [s.splat(0.0); TILE_VECTORS];
        let rows = tile.chunks_exact_mut(TILE_VECTORS * S::LANES);
        for (((row, &q), &k), &decay) in rows.zip(q).zip(k).zip(decays) {
            for i in 0..TILE_VECTORS {
                let decayed = s.mul(s.load(&row[i * S::LANES..]), s.splat(decay));
                let updated = s.mul_add(delta[i], s.splat(k), decayed);
                s.store(updated, &mut row[i * S::LANES..]);
                output[i] = s.mul_add(updated, s.splat(q), output[i]);
            }
        }
        output
    }
}

#[inline(always)]
pub fn sigmoid<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    s.div(s.splat(1.0), s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), x))))
}

/// `max(x, 0) + ln(1 + t)` with `t = exp(-|x|)`. The logarithm is the series of `2 atanh(t / (2 + t))`.
#[inline(always)]
fn softplus<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let t = s.exp(s.min(s.sub(s.splat(0.0), x), x));
    let u = s.div(t, s.add(s.splat(2.0), t));
    let (square, mut series) = (s.mul(u, u), s.splat(2.0 / 15.0));
    for power in [13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = s.mul_add(series, square, s.splat(2.0 / power));
    }
    s.mul_add(series, u, s.max(s.splat(0.0), x))
}
