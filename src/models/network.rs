//! The decoder that every family is: layers of attention and a feed-forward, each of two kinds.
//!
//! `Vector` is a norm's weights or a bias: first where they lie, and once loaded their values.

use super::attention::GroupedAttention;
use super::experts::Experts;
use super::feed_forward::FeedForward;
use super::latent::LatentAttention;
use super::load::Loader;
use super::{Device, Workspace};
use queuellm_backend::{AttentionShape, Backend};
use queuellm_base::error::Result;
use queuellm_cache::Attending;
use queuellm_formats::ModelConfig;
use queuellm_io::Matrix;

pub struct Network<Vector> {
    pub embedding: Matrix,
    pub layers: Vec<Layer<Vector>>,
    norm: Vector,
    lm_head: Matrix,
}

pub struct Layer<Vector> {
    input_layernorm: Vector,
    self_attn: Attention<Vector>,
    post_attention_layernorm: Vector,
    mlp: Mlp,
}

#[allow(clippy::large_enum_variant, reason = "all of a model's layers are of one kind")]
enum Attention<Vector> {
    Grouped(GroupedAttention<Vector>),
    Latent(LatentAttention<Vector>),
}

#[allow(clippy::large_enum_variant, reason = "a model has few layers")]
enum Mlp {
    Dense(FeedForward),
    Routed(Experts),
}

pub fn attention_shape(config: &ModelConfig) -> AttentionShape {
    let ModelConfig { heads, kv_heads, head_dim, latent, .. } = *config;
    let key_dim = latent.map_or(head_dim, |latent| latent.rank + latent.rotary);
    AttentionShape {
        latent: latent.map(|latent| latent.rank),
        window: config.sliding_window,
        scale: config.attention_scale,
        ..AttentionShape::new(heads, kv_heads, key_dim)
    }
}

impl<Vector> Network<Vector> {
    /// Names the weights in the order in which a pass uses them, which is the order of reading.
    /// Those that a pass may not need come last.
    pub fn load(config: &ModelConfig, loader: &mut Loader<'_, Vector>) -> Result<Self> {
        const EMBEDDING: &str = "model.embed_tokens.weight";
        let ModelConfig { hidden, vocab, tied_head, .. } = *config;
        let layers = (0..config.layers).map(|index| Layer::load(config, index, loader));
        let mut layers = layers.collect::<Result<Vec<_>>>()?;
        let norm = loader.vector("model.norm.weight", hidden)?;
        let lm_head =
            loader.matrix(if tied_head { EMBEDDING } else { "lm_head.weight" }, vocab, hidden)?;
        let embedding = if tied_head { lm_head } else { loader.table(EMBEDDING, vocab, hidden)? };
        for (index, layer) in layers.iter_mut().enumerate() {
            if let (Mlp::Routed(experts), Some(config)) = (&mut layer.mlp, &config.experts) {
                experts.load_routed(config, &format!("model.layers.{index}.mlp"), loader)?;
            }
        }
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
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let (hidden, attention, mlp) = (config.hidden, &name("self_attn"), &name("mlp"));
        Ok(Self {
            input_layernorm: loader.vector(&name("input_layernorm.weight"), hidden)?,
            self_attn: match config.latent {
                Some(sizes) => {
                    Attention::Latent(LatentAttention::load(config, sizes, attention, loader)?)
                }
                None => Attention::Grouped(GroupedAttention::load(config, attention, loader)?),
            },
            post_attention_layernorm: loader
                .vector(&name("post_attention_layernorm.weight"), hidden)?,
            mlp: match config.experts_in(index) {
                Some(experts) => Mlp::Routed(Experts::load(experts, hidden, mlp, loader)?),
                None => Mlp::Dense(FeedForward::load(hidden, config.feed_forward, mlp, loader)?),
            },
        })
    }

    pub fn forward<B: Backend<Rows = Vector>>(
        &self,
        next: Option<&Self>,
        config: &ModelConfig,
        device: &Device<B>,
        caches: &mut Attending<'_, B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let (backend, eps) = (&device.backend, config.norm_eps);
        backend.rms_norm(&work.hidden, &self.input_layernorm, eps, &mut work.narrow);
        match &self.self_attn {
            Attention::Grouped(attention) => attention.forward(config, device, caches, work)?,
            Attention::Latent(attention) => attention.forward(config, device, caches, work)?,
        }
        backend.add(&mut work.hidden, &work.narrow);

        backend.rms_norm(&work.hidden, &self.post_attention_layernorm, eps, &mut work.narrow);
        match (&self.mlp, &config.experts) {
            (Mlp::Dense(mlp), _) => {
                mlp.forward(device, &mut work.narrow, &mut work.wide, &mut work.operand)?;
                backend.add(&mut work.hidden, &work.narrow);
                Ok(())
            }
            (Mlp::Routed(experts), Some(config)) => {
                let next = next.and_then(|next| match &next.mlp {
                    Mlp::Routed(experts) => Some((experts, &next.post_attention_layernorm, eps)),
                    Mlp::Dense(_) => None,
                });
                experts.add_to_hidden(config, next, device, work)
            }
            (Mlp::Routed(_), None) => unreachable!("experts are loaded from their config"),
        }
    }
}
