//! The settings that every family has, and how each format spells them.

pub mod gguf;
mod rope;
pub mod transformers;
mod transformers_rope;

pub use rope::{RopeConfig, RopeTable, Scaling};
pub use transformers_rope::RopeSettings;

use queuellm_backend::AttentionShape;
use queuellm_base::error::Result;
use queuellm_formats::Fields;

// Far beyond any published model, and small enough that no product of them overflows.
pub const MAX_LAYERS: usize = 1 << 12;
pub const MAX_WIDTH: usize = 1 << 20;
pub const MAX_HEADS: usize = 1 << 12;
pub const MAX_HEAD_DIM: usize = 1 << 10;
pub const MAX_EXPERTS: usize = 1 << 12;
const MAX_VOCAB: usize = 1 << 22;
/// Beyond this an `f32` cannot tell positions apart.
pub const MAX_CONTEXT: usize = 1 << 24;

#[derive(Debug, Clone, PartialEq)]
pub struct ModelConfig {
    pub layers: usize,
    pub hidden: usize,
    /// The width of a feed-forward.
    pub feed_forward: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of one head of the queries, as the checkpoint projects them.
    pub head_dim: usize,
    /// Rows of the embedding, which may be more than the tokenizer has.
    pub vocab: usize,
    pub context: usize,
    pub norm_eps: f32,
    /// For each layer, how many positions a token sees, its own included.
    pub windows: Vec<Option<usize>>,
    pub rope: RopeConfig,
    /// What a query's product with a key is multiplied by.
    pub attention_scale: f32,
    /// The embedding is also the output head, unless the files have one of each.
    pub may_tie_head: bool,
    /// Names a setting that the files lack, and that we supply.
    pub correction: Option<String>,
}

impl ModelConfig {
    /// A window that holds the whole context is none.
    pub fn window(&self, layer: usize) -> Option<usize> {
        self.windows[layer].filter(|&window| window < self.context)
    }

    pub fn attention_shape(&self, layer: usize) -> AttentionShape {
        let usual = AttentionShape::new(self.heads, self.kv_heads, self.head_dim);
        AttentionShape { window: self.window(layer), scale: self.attention_scale, ..usual }
    }

    /// Checks the settings against each other. `fields` gave them.
    fn check(&self, fields: &Fields) -> Result<()> {
        self.check_layer(fields, self.attention_shape(0), &self.rope)
    }

    /// The same for a layer whose heads or RoPE are its own.
    pub fn check_layer(
        &self,
        fields: &Fields,
        shape: AttentionShape,
        rope: &RopeConfig,
    ) -> Result<()> {
        let AttentionShape { heads, kv_heads, head_dim, scale, .. } = shape;
        if !heads.is_multiple_of(kv_heads) {
            return Err(fields.problem(format_args!(
                "{heads} attention heads cannot be shared evenly by {kv_heads} key-value heads"
            )));
        }
        if !head_dim.is_multiple_of(2) || !(2..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(fields.problem(format_args!(
                "the head size is {head_dim}, but must be an even number from 2 to {MAX_HEAD_DIM}"
            )));
        }
        if !rope.dims.is_multiple_of(2) || !(2..=head_dim).contains(&rope.dims) {
            return Err(fields.problem(format_args!(
                "{} values of a head rotate, but that must be an even number from 2 to {head_dim}",
                rope.dims
            )));
        }
        let RopeTable { frequencies, magnitude, .. } = rope.table();
        if !(magnitude.is_normal() && scale.is_normal()) {
            return Err(fields.problem("the settings scale attention by zero or infinity"));
        }
        let last_position = self.context as f32;
        if !frequencies.iter().all(|&f| f >= 0.0 && (f * last_position).is_finite()) {
            return Err(fields.problem("the RoPE settings give a negative or infinite angle"));
        }
        Ok(())
    }
}

pub fn usual_attention_scale(head_dim: usize) -> f32 {
    (head_dim as f32).sqrt().recip()
}

/// A list with a zero or a one for each layer.
pub fn layer_flags(fields: &Fields, key: &str, layers: usize) -> Result<Option<Vec<bool>>> {
    let flags = fields.list::<u8>(key, "a list of zeros and ones")?;
    flags.map(|flags| per_layer(fields, key, &flags, layers, |&flag| flag > 0)).transpose()
}

/// Tests each layer's item of the list under `key`. Any more belong to layers that are not run.
fn per_layer<T>(
    fields: &Fields,
    key: &str,
    list: &[T],
    layers: usize,
    test: impl Fn(&T) -> bool,
) -> Result<Vec<bool>> {
    match list.get(..layers) {
        Some(list) => Ok(list.iter().map(test).collect()),
        None => Err(fields.refuse(key, &format!("but the model has {layers} layers"))),
    }
}
