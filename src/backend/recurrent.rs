//! What a recurrent layer is asked to do: the gated delta rule, after a short causal convolution.
//!
//! For each token, every value head does this to its state `S`, a matrix of `key_dim` by `value_dim`:
//!
//! ```text
//! q, k, v = silu(convolution of the last `taps` tokens' inputs)
//! q, k    = q / |q| / sqrt(key_dim), k / |k|
//! S       = S * exp(rate * softplus(decay input + bias))
//! S       = S + k * (v - k S) * sigmoid(beta input)
//! output  = q S
//! ```
//!
//! Prompts take the same steps as decoding, so the bits do not depend on where a pass ends.

use std::ops::Range;

use super::{Backend, ConvolutionShape};

/// Added to the sum of squares under `|q|` and `|k|`.
pub const L2_EPSILON: f32 = 1e-6;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DeltaShape {
    /// Divides `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// How many tokens the convolution sees, the current one included.
    pub taps: usize,
    /// Each row of `S` has its own decay, as in KDA. Otherwise a head has one, as in gated delta net.
    pub decay_per_channel: bool,
    /// Value heads take key heads in the order 0 1 0 1, and not 0 0 1 1.
    pub tiled_keys: bool,
    /// A negative bound on the decay's exponent, which is then
    /// `decay_floor * sigmoid(-rate * (decay input + bias))`.
    pub decay_floor: Option<f32>,
}

impl DeltaShape {
    /// Limits that keep a head's state within a thread's scratch memory.
    pub const MOST_DIM: usize = 256;
    pub const MOST_TAPS: usize = 8;

    /// The columns that are convolved: all queries, all keys, and then all values.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.output_width()
    }

    pub fn decays(self) -> usize {
        self.value_heads * self.head_decays()
    }

    pub fn head_decays(self) -> usize {
        if self.decay_per_channel { self.key_dim } else { 1 }
    }

    /// A row of input has the channels, the decay inputs, and then each head's beta input.
    pub fn input_width(self) -> usize {
        self.channels() + self.decays() + self.value_heads
    }

    pub fn output_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The parameters are each tap's weights from the oldest on, every decay's rate, and then their biases.
    pub fn parameters_len(self) -> usize {
        self.taps * self.channels() + 2 * self.decays()
    }

    pub fn key_head(self, head: usize) -> usize {
        let sharing = self.value_heads / self.key_heads;
        if self.tiled_keys { head % self.key_heads } else { head / sharing }
    }

    /// The channels of a value head's query, key and value.
    pub fn head_channels(self, head: usize) -> [Range<usize>; 3] {
        let (query, keys) = (self.key_head(head) * self.key_dim, self.key_heads * self.key_dim);
        let value = 2 * keys + head * self.value_dim;
        [(query, self.key_dim), (keys + query, self.key_dim), (value, self.value_dim)]
            .map(|(start, len)| start..start + len)
    }
}

/// What takes a page of recurrent state from one token to the next.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    Delta(DeltaShape),
    Convolution(ConvolutionShape),
}

impl From<DeltaShape> for Rule {
    fn from(shape: DeltaShape) -> Self {
        Self::Delta(shape)
    }
}

impl Rule {
    /// Those of a row of input, of a row of output, and of the parameters.
    pub fn widths(self) -> [usize; 3] {
        match self {
            Self::Delta(it) => [it.input_width(), it.output_width(), it.parameters_len()],
            Self::Convolution(it) => [it.channels, it.channels, it.taps * it.channels],
        }
    }

    pub fn apply<B: Backend>(
        self,
        backend: &B,
        parameters: &B::Rows,
        sequences: &mut [Recurrence<'_, B>],
        out: Option<(usize, &mut B::Rows)>,
    ) {
        match self {
            Self::Delta(shape) => backend.delta_rule(shape, parameters, sequences, out),
            Self::Convolution(shape) => backend.convolve(shape, parameters, sequences, out),
        }
    }
}

/// One token of a [`Walk`].
pub struct Step<'a, B: Backend> {
    pub input: &'a B::Rows,
    pub row: usize,
    /// Its row of the output, if that is wanted.
    pub output: Option<usize>,
}

/// Consecutive tokens that follow a sequence's state.
pub struct Walk<'a, B: Backend> {
    pub steps: Vec<Step<'a, B>>,
    /// It begins the sequence, so it starts from zeros whatever the state holds.
    pub is_first: bool,
    /// Its result replaces the state. A branch of a draft tree leaves the state as it was.
    pub is_committed: bool,
}

/// One sequence's state in one layer, and its walks in order.
pub struct Recurrence<'a, B: Backend> {
    pub state: &'a mut B::Page,
    pub walks: Vec<Walk<'a, B>>,
}
