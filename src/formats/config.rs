//! A model's shape and settings, whichever format they came from.

use std::ops::RangeInclusive;
use std::path::Path;

use super::fields::Fields;
use super::file::problem;
use super::stored::MAX_TENSORS;
use queuellm_base::error::Result;

// Far beyond any published model, and small enough that no product of them overflows.
pub(crate) const MAX_LAYERS: usize = 1 << 12;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
pub(crate) const MAX_HEADS: usize = 1 << 12;
pub(crate) const MAX_HEAD_DIM: usize = 1 << 10;
pub(crate) const MAX_EXPERTS: usize = 1 << 12;
pub(crate) const MAX_VOCAB: usize = 1 << 22;
/// Beyond this an `f32` cannot tell positions apart.
pub(crate) const MAX_CONTEXT: usize = 1 << 24;

/// Which two values of a head rotate together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RopePairing {
    /// `i` with `i + head_dim / 2`, as transformers stores Llama.
    Halves,
    /// `2i` with `2i + 1`, as GGUF stores Llama, and as DeepSeek rotates.
    Adjacent,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ModelConfig {
    pub layers: usize,
    pub hidden: usize,
    /// The width of a feed-forward that has no experts.
    pub feed_forward: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of one head of the queries, as the checkpoint projects them.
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
    /// What every cosine and sine is multiplied by.
    pub rope_magnitude: f32,
    /// What a query's product with a key is multiplied by.
    pub attention_scale: f32,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Each head of the queries and of the keys is normalised before it is rotated.
    pub head_norms: bool,
    pub latent: Option<LatentConfig>,
    pub experts: Option<ExpertsConfig>,
    /// The embedding is also the output head.
    pub tied_head: bool,
}

/// Multi-head latent attention: every head's key and value is a projection of one cached vector.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LatentConfig {
    /// The width of the bottleneck that queries pass through, if they do.
    pub query_rank: Option<usize>,
    /// The width of the cached vector.
    pub rank: usize,
    /// How many of a head's values are not rotated, and how many after those are.
    pub plain: usize,
    pub rotary: usize,
    /// The width of one head's value.
    pub value: usize,
    /// `kv_b_proj` is stored as two tensors, of which the keys' is transposed.
    pub split: bool,
}

/// How a router's logits become scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scoring {
    /// A group of experts counts for its best score.
    Softmax,
    /// A bias joins the scores for choosing only, and a group counts for the sum of its best two.
    Sigmoid,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ExpertsConfig {
    /// For each layer, whether it has experts.
    pub layers: Vec<bool>,
    pub count: usize,
    /// How many a row is routed to.
    pub used: usize,
    pub width: usize,
    /// The width of the feed-forward that every row passes through too, or zero.
    pub shared_width: usize,
    pub scoring: Scoring,
    /// A row's experts all come from its best `groups_used` of these equal groups.
    pub groups: usize,
    pub groups_used: usize,
    /// The chosen scores are divided by their sum.
    pub normalise: bool,
    pub scale: f32,
}

impl ExpertsConfig {
    /// Softmax routing in every layer, with no groups and no shared expert.
    pub(crate) fn plain(layers: usize, count: usize, used: usize, width: usize) -> Self {
        Self {
            layers: vec![true; layers],
            count,
            used,
            width,
            shared_width: 0,
            scoring: Scoring::Softmax,
            groups: 1,
            groups_used: 1,
            normalise: true,
            scale: 1.0,
        }
    }

    fn check(&self, source: &Path) -> Result<()> {
        let Self { count, used, groups, groups_used, .. } = *self;
        if !count.is_multiple_of(groups) || groups_used > groups {
            return Err(problem!(
                source,
                "{count} experts cannot form {groups} equal groups of which {groups_used} are used"
            ));
        }
        let candidates = count / groups * groups_used;
        if used > candidates {
            return Err(problem!(source, "a token cannot use {used} experts out of {candidates}"));
        }
        if self.shared_width > MAX_WIDTH {
            return Err(problem!(source, "the shared experts are wider than {MAX_WIDTH}"));
        }
        let all = count * self.layers.iter().filter(|&&routed| routed).count();
        if all > MAX_TENSORS / 3 {
            let limit = MAX_TENSORS / 3;
            return Err(problem!(source, "the model has {all} experts, and the limit is {limit}"));
        }
        Ok(())
    }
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
    /// The settings of a layer's experts, if it has any.
    pub fn experts_in(&self, layer: usize) -> Option<&ExpertsConfig> {
        self.experts.as_ref().filter(|experts| experts.layers[layer])
    }

    /// Checks the settings against each other. `source` is the file that gave them.
    pub(crate) fn checked(self, source: &Path) -> Result<Self> {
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
        if let Some(LatentConfig { rank, rotary, .. }) = self.latent
            && (!rotary.is_multiple_of(2)
                || !rank.is_multiple_of(2)
                || rank + rotary > MAX_HEAD_DIM)
        {
            return Err(problem!(
                source,
                "the latent has {rank} values and {rotary} rotary ones, but these must be even \
                 numbers whose sum is at most {MAX_HEAD_DIM}"
            ));
        }
        if let Some(experts) = &self.experts {
            experts.check(source)?;
        }
        if !(self.rope_magnitude.is_normal() && self.attention_scale.is_normal()) {
            return Err(problem!(source, "the RoPE settings scale attention by zero or infinity"));
        }
        let last_position = self.context as f32;
        if !self.rope_frequencies.iter().all(|&f| f >= 0.0 && (f * last_position).is_finite()) {
            return Err(problem!(source, "the RoPE settings give a negative or infinite angle"));
        }
        Ok(self)
    }
}

impl SamplingDefaults {
    // A request has the same ranges, since one that is resumed states the defaults that it began with.
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=100.0;
    pub const PENALTIES: RangeInclusive<f32> = 0.1..=10.0;

    /// Reads the settings that both formats have, given what this one calls the two that differ.
    pub(crate) fn read(fields: &Fields, temperature: &str, penalty: &str) -> Result<Self> {
        Ok(Self {
            temperature: fields
                .number(temperature, "from 0 to 100", |t| Self::TEMPERATURES.contains(&t))?,
            // Some tools write -1 for "no limit".
            top_k: fields
                .number("top_k", "a whole number", |k| k.fract() == 0.0)?
                .map(|k| k as u32),
            top_p: fields.number("top_p", "above 0 and at most 1", |p| p > 0.0 && p <= 1.0)?,
            min_p: fields.number("min_p", "from 0 to 1", |p| (0.0..=1.0).contains(&p))?,
            repetition_penalty: fields
                .number(penalty, "from 0.1 to 10", |p| Self::PENALTIES.contains(&p))?,
        })
    }
}
