//! The Llama family: Llama 2, 3 and 3.1, Mistral, SmolLM2.

use super::load::Loader;
use super::{Device, Workspace};
use crate::backend::{AttentionShape, Backend};
use crate::checkpoint::ModelConfig;
use crate::error::Result;
use crate::kv::Attending;
use crate::stream::Matrix;

/// `Vector` is a norm's weights: first where they lie, and once loaded their values.
pub struct Llama<Vector> {
    pub embedding: Matrix,
    pub layers: Vec<Layer<Vector>>,
    norm: Vector,
    lm_head: Matrix,
}

pub struct Layer<Vector> {
    input_layernorm: Vector,
    q_proj: Matrix,
    k_proj: Matrix,
    v_proj: Matrix,
    o_proj: Matrix,
    post_attention_layernorm: Vector,
    gate_proj: Matrix,
    up_proj: Matrix,
    down_proj: Matrix,
}

pub fn attention_shape(config: &ModelConfig) -> AttentionShape {
    let ModelConfig { heads, kv_heads, head_dim, sliding_window: window, .. } = *config;
    AttentionShape { window, ..AttentionShape::new(heads, kv_heads, head_dim) }
}

impl<Vector> Llama<Vector> {
    /// Names the weights in the order in which a pass uses them, which is the order of reading.
    pub fn load(config: &ModelConfig, loader: &mut Loader<'_, Vector>) -> Result<Self> {
        const EMBEDDING: &str = "model.embed_tokens.weight";
        let ModelConfig { hidden, vocab, tied_head, .. } = *config;
        let layers = (0..config.layers).map(|index| Layer::load(config, index, loader));
        let layers = layers.collect::<Result<_>>()?;
        let norm = loader.vector("model.norm.weight", hidden)?;
        let lm_head =
            loader.matrix(if tied_head { EMBEDDING } else { "lm_head.weight" }, vocab, hidden)?;
        let embedding = if tied_head { lm_head } else { loader.table(EMBEDDING, vocab, hidden)? };
        Ok(Self { embedding, layers, norm, lm_head })
    }

    pub fn head<B: Backend<Rows = Vector>>(
        &self,
        config: &ModelConfig,
        device: &Device<B>,
        rows: &[usize],
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let Workspace { hidden, narrow, wide: [normed, _], logits, operand, .. } = work;
        device.backend.gather(hidden, rows, narrow);
        device.backend.rms_norm(narrow, &self.norm, config.norm_eps, normed);
        device.project(normed, operand, [(self.lm_head, logits)])
    }
}

impl<Vector> Layer<Vector> {
    fn load(config: &ModelConfig, index: usize, loader: &mut Loader<'_, Vector>) -> Result<Self> {
        let ModelConfig { hidden, feed_forward, .. } = *config;
        let (queries, kv) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let name = |part: &str| format!("model.layers.{index}.{part}.weight");
        Ok(Self {
            input_layernorm: loader.vector(&name("input_layernorm"), hidden)?,
            q_proj: loader.matrix(&name("self_attn.q_proj"), queries, hidden)?,
            k_proj: loader.matrix(&name("self_attn.k_proj"), kv, hidden)?,
            v_proj: loader.matrix(&name("self_attn.v_proj"), kv, hidden)?,
            o_proj: loader.matrix(&name("self_attn.o_proj"), hidden, queries)?,
            post_attention_layernorm: loader.vector(&name("post_attention_layernorm"), hidden)?,
            gate_proj: loader.matrix(&name("mlp.gate_proj"), feed_forward, hidden)?,
            up_proj: loader.matrix(&name("mlp.up_proj"), feed_forward, hidden)?,
            down_proj: loader.matrix(&name("mlp.down_proj"), hidden, feed_forward)?,
        })
    }

    pub fn forward<B: Backend<Rows = Vector>>(
        &self,
        config: &ModelConfig,
        device: &Device<B>,
        caches: &mut Attending<'_, B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let backend = &device.backend;
        let Workspace {
            hidden, narrow: x, wide, keys: k, values: v, carry, angles, operand, ..
        } = work;

        let [q, attended] = wide;
        backend.rms_norm(hidden, &self.input_layernorm, config.norm_eps, x);
        device.project(x, operand, [(self.q_proj, q), (self.k_proj, k), (self.v_proj, v)])?;
        backend.rope(q, angles, config.rope_pairing);
        backend.rope(k, angles, config.rope_pairing);
        caches.attend([q, k, v], carry, attended)?;
        device.project(attended, operand, [(self.o_proj, x)])?;
        backend.add(hidden, x);

        let [gate, up] = wide;
        backend.rms_norm(hidden, &self.post_attention_layernorm, config.norm_eps, x);
        device.project(x, operand, [(self.gate_proj, gate), (self.up_proj, up)])?;
        backend.swiglu(gate, up);
        device.project(gate, operand, [(self.down_proj, x)])?;
        backend.add(hidden, x);
        Ok(())
    }
}
