//! A model's shape and settings, whichever format they came from.

use std::path::Path;

use super::fields::Fields;
use super::file::problem;
use crate::error::Result;

// Far beyond any published model, and small enough that no product of them overflows.
pub(super) const MAX_LAYERS: usize = 1 << 12;
pub(super) const MAX_WIDTH: usize = 1 << 20;
pub(super) const MAX_HEADS: usize = 1 << 12;
pub(super) const MAX_HEAD_DIM: usize = 1 << 10;
pub(super) const MAX_VOCAB: usize = 1 << 22;
/// Beyond this an `f32` cannot tell positions apart.
pub(super) const MAX_CONTEXT: usize = 1 << 24;

/// Which two values of a head rotate together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RopePairing {
    /// `i` with `i + head_dim / 2`, as transformers stores Llama.
    Halves,
    /// `2i` with `2i + 1`, as GGUF stores it.
    Adjacent,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ModelConfig {
    pub layers: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Rows of the embedding, which may be more than the tokenizer has.
    pub vocab: usize,
    pub context: usize,
    pub norm_eps: f32,
    /// How many positions a token sees, its own included.
    pub sliding_window: Option<usize>,
    /// Radians for each position, for each pair of a head, with any scaling applied.
    pub rope_frequencies: Vec<f32>,
    pub rope_pairing: RopePairing,
    /// The embedding is also the output head.
    pub tied_head: bool,
}

/// The sampling settings that a model ships with.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

impl ModelConfig {
    /// Checks the settings against each other. `source` is the file that gave them.
    pub(super) fn checked(self, source: &Path) -> Result<Self> {
        let Self { heads, kv_heads, head_dim, .. } = self;
        if !heads.is_multiple_of(kv_heads) {
            return Err(problem!(
                source,
                "{heads} attention heads cannot be shared evenly by {kv_heads} key-value heads"
            ));
        }
        if !head_dim.is_multiple_of(2) || !(2..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(problem!(
                source,
                "the head size is {head_dim}, but must be an even number from 2 to {MAX_HEAD_DIM}"
            ));
        }
        let last_position = self.context as f32;
        if !self.rope_frequencies.iter().all(|&f| f >= 0.0 && (f * last_position).is_finite()) {
            return Err(problem!(source, "the RoPE settings give a negative or infinite angle"));
        }
        Ok(self)
    }
}

impl SamplingDefaults {
    /// Reads the settings that both formats have, given what this one calls the two that differ.
    pub(super) fn read(fields: &Fields, temperature: &str, penalty: &str) -> Result<Self> {
        Ok(Self {
            temperature: fields.number(temperature, "0 or more", |value| value >= 0.0)?,
            // Some tools write -1 for "no limit".
            top_k: fields
                .number("top_k", "a whole number", |k| k.fract() == 0.0)?
                .map(|k| k as u32),
            top_p: fields.number("top_p", "above 0 and at most 1", |p| p > 0.0 && p <= 1.0)?,
            min_p: fields.number("min_p", "from 0 to 1", |p| (0.0..=1.0).contains(&p))?,
            repetition_penalty: fields.positive(penalty)?,
        })
    }
}
