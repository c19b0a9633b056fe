//! MiMo-V2: DeepSeek-V3's routing with no shared expert. Most layers have a short window, sinks,
//! more heads of keys and a RoPE of their own. Values are shorter than keys, and are scaled.

use super::deepseek::{self, MlpDefaults, Mlps};
use super::llama::{ATTENTION, ATTENTION_NORM, ENDS, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType, qwen2};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, ModelConfig, RopeConfig, RopeSettings, layer_flags,
};
use crate::layers::{Attention, AttentionConfig, Ends, Values};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_backend::AttentionShape;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, TaggedArguments};
use queuellm_text::{ChatFormat, ReasoningSyntax, SamplingAdvice, Tags};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "mimo_v2_flash",
        classes: &["MiMoV2Flash"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "mimo2", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
/// ChatML with no line ends between turns or around reasoning.
const CHAT: ChatFormat = ChatFormat {
    fallback_template: Some(
        "{% if messages[0].role != 'system' %}<|im_start|>system\n\
         You are MiMo, a helpful AI assistant engineered by Xiaomi.<|im_end|>{% endif %}\
         {% for m in messages %}<|im_start|>{{ m.role }}\n\
         {% if m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}<|im_end|>\
         {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ),
    reasoning: ReasoningSyntax::Tags(Tags::BARE_THINK),
    calls: &[CALLS, UNSPACED_CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: None },
    sampling_without_thinking: None,
    ..qwen2::CHATML
};
/// Qwen's, with no line ends around a value.
const CALLS: CallSyntax = CallSyntax {
    signature: &[],
    after_text: "",
    arguments: ArgumentSyntax::Tagged(ARGUMENTS),
    separator: Some("<tool_call>"),
    ..qwen2::XML_CALLS
};
const ARGUMENTS: TaggedArguments =
    TaggedArguments { after_key: ">", after_value: "</parameter>", ..qwen2::XML_ARGUMENTS };
/// The same with no line ends at all.
const UNSPACED_CALLS: CallSyntax = CallSyntax {
    before_name: "<function=",
    after_name: &[">"],
    arguments: ArgumentSyntax::Tagged(TaggedArguments { gap: "", ..ARGUMENTS }),
    after_arguments: &["</function></tool_call>"],
    ..CALLS
};
const DEFAULTS: Defaults = Defaults {
    context: 131_072,
    kv_heads: Some(4),
    head_dim: Some(192),
    norm_eps: 1e-5,
    rope_theta: 5e6,
    rotary_fraction: Some(0.334),
    ropes_by_layer_type: true,
    ..Defaults::USUAL
};
const MLPS: MlpDefaults = MlpDefaults { shared_experts: 0, ..MlpDefaults::USUAL };
const SLIDING_THETA: f32 = 10_000.0;

const SINKS: Name = ["self_attn.attention_sink_bias", "attn_sinks.weight"];
const FUSED_INPUTS: Name = ["", "attn_qkv.weight"];

struct Mimo {
    /// For each layer, its heads and whether they have sinks.
    heads: Vec<(AttentionShape, bool)>,
    sliding_rope: RopeConfig,
    value_dim: usize,
    value_scale: f32,
    mlps: Mlps,
}

/// The maker's keys and transformers' own differ, and either may be there.
fn read_transformers(fields: &Fields) -> Result<Definition> {
    let mut config = transformers::read(fields, &DEFAULTS)?;
    let ModelConfig { layers, heads, kv_heads, head_dim, context, .. } = config;
    config.norm_eps = fields.positive("layernorm_epsilon")?.unwrap_or(config.norm_eps);
    let window = fields.count("sliding_window_size", MAX_CONTEXT)?.unwrap_or(128);
    let window = transformers::sliding_window(fields, None)?.unwrap_or(window);
    let pattern = layer_flags(fields, "hybrid_layer_pattern", layers)?;
    let usual = |layer: usize| layer > 0 && !(layer + 1).is_multiple_of(6);
    let slides = |layer: usize| pattern.as_ref().map_or(usual(layer), |it| it[layer]);
    config.windows = transformers::windows_by_layer(fields, layers, window, slides)?;
    // This repeats the window. No implementation attends in chunks.
    fields.accept(&["attention_chunk_size"]);

    let value_dim = fields.count("v_head_dim", MAX_HEAD_DIM)?.unwrap_or(128);
    let same = [
        ("swa_num_attention_heads", heads),
        ("swa_head_dim", head_dim),
        ("swa_v_head_dim", value_dim),
    ];
    for (key, size) in same {
        if fields.count(key, MAX_HEADS)?.is_some_and(|stated| stated != size) {
            return Err(fields.refuse(key, &format!("but must be {size}, as in the other layers")));
        }
    }
    let sliding_heads = fields.count("swa_num_key_value_heads", MAX_HEADS)?.unwrap_or(2 * kv_heads);
    let sliding_sinks = fields.flag("add_swa_attention_sink_bias")? != Some(false);
    let full_sinks = fields.flag("add_full_attention_sink_bias")? == Some(true);
    let heads = (0..layers).map(|layer| match config.windows[layer] {
        Some(_) => {
            let shape = config.attention_shape(layer);
            (AttentionShape { kv_heads: sliding_heads, ..shape }, sliding_sinks)
        }
        None => (config.attention_shape(layer), full_sinks),
    });

    let sliding = RopeSettings::new(SLIDING_THETA, DEFAULTS.rotary_fraction);
    let mut mlps = Mlps::scored_by_sigmoid(fields, layers, &MLPS)?;
    mlps.has_experts = layer_flags(fields, "moe_layer_freq", layers)?.unwrap_or(mlps.has_experts);
    let usual_scale = if fields.mentions("attention_value_scale") { 1.0 } else { 0.707 };
    let mimo = Mimo {
        heads: heads.collect(),
        sliding_rope: sliding.read_sliding(fields, context, "swa_rope_theta")?.for_heads(head_dim),
        value_dim,
        value_scale: fields.positive("attention_value_scale")?.unwrap_or(usual_scale),
        mlps,
    };
    mimo.define(fields, config)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let mut config = gguf::read(gguf, RopePairing::Halves)?;
    let fields = &gguf.fields;
    fields.accept(&["rope.dimension_count"]);
    gguf::apply_window_pattern(fields, &mut config, None)?;
    let has = |name| Vec::from_iter((0..config.layers).map(|layer| gguf.layer_has(layer, name)));
    let mut mlps = Mlps::from_gguf(gguf, config.layers)?;
    // The converter records neither of these.
    (mlps.has_experts, mlps.experts.normalise) = (has(deepseek::EXPERTS.router), true);
    let mimo = Mimo {
        heads: gguf::layer_shapes(fields, &config)?.into_iter().zip(has(SINKS)).collect(),
        sliding_rope: gguf::sliding_rope(fields, config.rope.dims, SLIDING_THETA)?,
        value_dim: fields.required_count("attention.value_length", MAX_HEAD_DIM)?,
        value_scale: fields.positive("attention.value_scale")?.unwrap_or(1.0),
        mlps,
    };
    mimo.define(fields, config)
}

impl Mimo {
    fn define(self, fields: &Fields, config: ModelConfig) -> Result<Definition> {
        for &(shape, _) in &self.heads {
            config.check_layer(fields, shape, &self.sliding_rope)?;
        }
        if self.value_dim > config.head_dim {
            return Err(fields.problem(format_args!(
                "a head has {} values, but may have no more than a key's {}",
                self.value_dim, config.head_dim
            )));
        }
        self.mlps.check(fields)?;
        Ok(Definition::new(config, move |loader| {
            let ends = Ends::load(loader, &ENDS)?;
            Ok(ends.around(loader.layers(|loader, index| self.layer(loader, index))?))
        }))
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let (config, (shape, has_sinks)) = (loader.config, self.heads[index]);
        let slides = config.windows[index].is_some();
        let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let attention = AttentionConfig {
            fused: Some(FUSED_INPUTS),
            shape,
            rope: Some(if slides { &self.sliding_rope } else { &config.rope }),
            values: Values::Shorter(self.value_dim),
            sinks: has_sinks.then_some(SINKS),
            ..AttentionConfig::plain(config, index, ATTENTION)
        };
        let attention = Attention::load(loader, attention)?;
        let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
        let (mlp, value_scale) = (self.mlps.load(loader, index)?, self.value_scale);
        Ok(Box::new(move |pass| {
            pass.norm(RESIDUAL, attention_norm, HIDDEN);
            attention.forward(pass, HIDDEN)?;
            // The result is linear in the values, so their factor can come last.
            pass.add_scaled(RESIDUAL, HIDDEN, value_scale);

            pass.norm(RESIDUAL, mlp_norm, HIDDEN);
            mlp.add_to_residual(pass, HIDDEN)
        }))
    }
}
