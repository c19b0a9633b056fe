//! Gemma 3: a norm before and after both attention and the feed-forward, GELU, and five layers with
//! a window and a RoPE of their own to each one without. A norm multiplies by `1 + w`.

use super::llama::{ATTENTION, ATTENTION_NORM, ENDS, MLP};
use super::qwen3::HEAD_NORMS;
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{
    MAX_CONTEXT, MAX_LAYERS, ModelConfig, RopeConfig, RopeSettings, usual_attention_scale,
};
use crate::layers::{Attention, AttentionConfig, Ends, FeedForward};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, INTERMEDIATE, Layer, Network, Norm, Pass, RESIDUAL};
use queuellm_backend::Activation;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format, RopePairing};
use queuellm_text::ChatFormat;

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "gemma3_text",
        classes: &["Gemma3"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "gemma3", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
/// It has no system turn: a system message begins the user's turn that follows it.
const CHAT: ChatFormat = ChatFormat {
    signature: &["<start_of_turn>"],
    end_tokens: &["<end_of_turn>", "<eos>"],
    controls: &["<start_of_turn>", "<end_of_turn>"],
    fallback_template: Some(
        "{{ bos_token }}{% for m in messages %}\
         {% if loop.first or loop.previtem.role != 'system' %}\
         <start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{% endif %}\
         {% if m.role == 'system' %}{{ m.content }}\n\n\
         {% else %}{{ m.content | trim }}<end_of_turn>\n{% endif %}\
         {% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    ),
    ..ChatFormat::COMMON
};
pub const DEFAULTS: Defaults = Defaults {
    context: 131_072,
    heads: Some(8),
    vocab: Some(262_208),
    kv_heads: Some(4),
    head_dim: Some(256),
    rope_theta: 1e6,
    ropes_by_layer_type: true,
    tied_head: true,
    ..Defaults::USUAL
};
/// The last layer of each so many has no window.
pub const PERIOD: usize = 6;
pub const SLIDING_THETA: f32 = 10_000.0;
/// GGUF has no key for the attention scale. Only the 27B model, which has so many layers, takes
/// it from `hidden / heads` and not from the head size.
const LAYERS_OF_27B: usize = 62;

/// Before and after attention, and before and after the feed-forward.
pub const ATTENTION_NORMS: [Name; 2] =
    [ATTENTION_NORM, ["post_attention_layernorm.weight", "post_attention_norm.weight"]];
pub const MLP_NORMS: [Name; 2] = [
    ["pre_feedforward_layernorm.weight", "ffn_norm.weight"],
    ["post_feedforward_layernorm.weight", "post_ffw_norm.weight"],
];

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let mut config = transformers::read(fields, &DEFAULTS)?;
    require_gelu(fields)?;
    if fields.flag("use_bidirectional_attention")? == Some(true) {
        let why = "but only causal attention is supported";
        return Err(fields.refuse("use_bidirectional_attention", why));
    }
    let window = transformers::sliding_window(fields, Some(4096))?.unwrap_or(MAX_CONTEXT);
    let period = fields.count("sliding_window_pattern", MAX_LAYERS)?.unwrap_or(PERIOD);
    let slides = |layer: usize| !(layer + 1).is_multiple_of(period);
    config.windows = transformers::windows_by_layer(fields, config.layers, window, slides)?;
    let scalar = fields.positive("query_pre_attn_scalar")?.unwrap_or(256.0);
    config.attention_scale = scalar.sqrt().recip();
    let sliding = RopeSettings::new(SLIDING_THETA, None);
    let sliding = sliding.read_sliding(fields, config.context, "rope_local_base_freq")?;
    define(fields, sliding.for_heads(config.head_dim), config)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let mut config = gguf::read(gguf, RopePairing::Halves)?;
    let fields = &gguf.fields;
    gguf::apply_window_pattern(fields, &mut config, Some(PERIOD))?;
    if config.layers == LAYERS_OF_27B {
        config.attention_scale = usual_attention_scale(config.hidden / config.heads);
    }
    define(fields, gguf::sliding_rope(fields, config.head_dim, SLIDING_THETA)?, config)
}

pub fn require_gelu(fields: &Fields) -> Result<()> {
    let keys = ["hidden_activation", "hidden_act"];
    keys.into_iter().try_for_each(|key| fields.choice(key, &["gelu_pytorch_tanh"]).map(drop))
}

/// Both formats have the same key, and zero stands for none.
pub fn soft_cap(fields: &Fields) -> Result<Option<f32>> {
    let cap = fields.number("final_logit_softcapping", "0 or more", |cap| cap >= 0.0)?;
    Ok(cap.filter(|&cap| cap > 0.0))
}

fn define(fields: &Fields, sliding_rope: RopeConfig, config: ModelConfig) -> Result<Definition> {
    config.check_layer(fields, config.attention_shape(0), &sliding_rope)?;
    let soft_cap = soft_cap(fields)?;
    Ok(Definition::new(config, move |loader| {
        // The converter has added the 1 already.
        loader.norm_offset = if loader.format == Format::Gguf { 0.0 } else { 1.0 };
        network(loader, soft_cap, |loader, index| layer(loader, index, &sliding_rope))
    }))
}

/// Gemma's scaled embedding and capped head, around these layers.
pub fn network(
    loader: &mut Loader,
    soft_cap: Option<f32>,
    layer: impl Fn(&mut Loader, usize) -> Result<Layer>,
) -> Result<Network> {
    let mut ends = Ends::load(loader, &ENDS)?;
    ends.soft_cap = soft_cap;
    let embedding_scale = (loader.config.hidden as f32).sqrt();
    Ok(Network { embedding_scale, ..ends.around(loader.layers(layer)?) })
}

fn layer(loader: &mut Loader, index: usize, sliding_rope: &RopeConfig) -> Result<Layer> {
    let config = loader.config;
    let attention_norms = Sandwich::load(loader, ATTENTION_NORMS)?;
    let attention = AttentionConfig {
        rope: Some(if config.windows[index].is_some() { sliding_rope } else { &config.rope }),
        head_norms: Some(HEAD_NORMS),
        ..AttentionConfig::plain(config, index, ATTENTION)
    };
    let attention = Attention::load(loader, attention)?;
    let mlp_norms = Sandwich::load(loader, MLP_NORMS)?;
    let mlp = load_mlp(loader)?;
    Ok(Box::new(move |pass| {
        attention_norms.around(pass, |pass| attention.forward(pass, HIDDEN))?;
        mlp_norms.around(pass, |pass| mlp.forward(pass, HIDDEN))
    }))
}

pub fn load_mlp(loader: &mut Loader) -> Result<FeedForward> {
    let mlp = FeedForward::load(loader, MLP, loader.config.feed_forward)?;
    Ok(FeedForward { activation: Activation::GeluTanh, ..mlp })
}

/// The norms before and after a part of a layer.
#[derive(Clone, Copy)]
pub struct Sandwich {
    pub before: Norm,
    pub after: Norm,
}

impl Sandwich {
    pub fn load(loader: &mut Loader, [before, after]: [Name; 2]) -> Result<Self> {
        let hidden = loader.config.hidden;
        Ok(Self { before: loader.norm(before, hidden)?, after: loader.norm(after, hidden)? })
    }

    /// `part` replaces [`HIDDEN`] with its result, which joins the residual.
    pub fn around(
        self,
        pass: &mut dyn Pass,
        part: impl FnOnce(&mut dyn Pass) -> Result<()>,
    ) -> Result<()> {
        pass.norm(RESIDUAL, self.before, HIDDEN);
        part(pass)?;
        pass.norm(HIDDEN, self.after, INTERMEDIATE[0]);
        pass.add(RESIDUAL, INTERMEDIATE[0]);
        Ok(())
    }
}
