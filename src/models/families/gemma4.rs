//! Gemma 4: Gemma 3 with plain norms, normalised values and a factor on each layer's output. Layers
//! without a window have wider and fewer heads of keys, which may be their values too. In the sparse
//! model, experts run beside each feed-forward.

use super::gemma3::{self, ATTENTION_NORMS, MLP_NORMS, PERIOD, SLIDING_THETA, Sandwich};
use super::llama::ATTENTION;
use super::qwen3::HEAD_NORMS;
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{
    MAX_CONTEXT, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH, ModelConfig, RopeConfig,
    RopeSettings,
};
use crate::layers::{Attention, AttentionConfig, ExpertNames, Experts, ExpertsConfig, Values};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, KEYS, Layer, Mixture, Norm, Pass, RESIDUAL, VALUES};
use queuellm_backend::{Activation, AttentionShape};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing, WeightType};
use queuellm_text::calls::{ArgumentSyntax, CallSyntax};
use queuellm_text::{ChatFormat, ReasoningSyntax, SamplingAdvice, Tags};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "gemma4_text", classes: &["Gemma4"], read: read_transformers },
        ModelType {
            name: "gemma4_unified_text",
            classes: &["Gemma4Unified"],
            read: read_transformers,
        },
    ],
    architectures: &[Architecture { name: "gemma4", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
const CHAT: ChatFormat = ChatFormat {
    signature: &["<|turn>", "<turn|>"],
    end_tokens: &["<turn|>", "<eos>", "<|tool_response>"],
    controls: &["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"],
    fallback_template: Some(
        "{{ bos_token }}\
         {% if enable_thinking and messages[0].role != 'system' %}\
         <|turn>system\n<|think|>\n<turn|>\n{% endif %}\
         {% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n\
         {% if enable_thinking and loop.first and m.role == 'system' %}<|think|>\n{% endif %}\
         {{ m.content | trim }}<turn|>\n{% endfor %}\
         {% if add_generation_prompt %}<|turn>model\n\
         {% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}",
    ),
    reasoning: ReasoningSyntax::Tags(Tags {
        open: "<|channel>",
        close: "<channel|>",
        after_open: "thought\n",
        ..Tags::BARE_THINK
    }),
    efforts: &[],
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: Some(64) },
    sampling_without_thinking: None,
};
const CALLS: CallSyntax = CallSyntax {
    signature: &["<|tool_call>"],
    tokens: &["<|tool_call>", "<tool_call|>", "<|\"|>"],
    other_tokens: &["<|tool>", "<tool|>"],
    open: &["<|tool_call>"],
    before_name: "call:",
    arguments: ArgumentSyntax::Bare("<|\"|>"),
    after_arguments: &["<tool_call|>"],
    separator: Some("<|tool_call>"),
    ..CallSyntax::EMPTY
};
const DEFAULTS: Defaults =
    Defaults { vocab: Some(262_144), rotary_fraction: Some(1.0), ..gemma3::DEFAULTS };
const FULL_HEAD_DIM: usize = 512;
/// The norms of the queries and keys have learnt the scale.
const ATTENTION_SCALE: f32 = 1.0;

const OUTPUT_SCALE: Name = ["layer_scalar", "layer_output_scale.weight"];
const DENSE_NORM: Name = ["post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"];
const EXPERTS_NORMS: [Name; 2] = [
    ["pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"],
    ["post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"],
];
const ROUTER_NORM: Name = ["router.scale", "ffn_gate_inp.scale"];
const EXPERT_SCALES: Name = ["router.per_expert_scale", "ffn_down_exps.scale"];
const EXPERTS: ExpertNames = ExpertNames {
    router: ["router.proj.weight", "ffn_gate_inp.weight"],
    fused: [
        ["experts.gate_up_proj", "ffn_gate_up_exps.weight"],
        ["experts.down_proj", "ffn_down_exps.weight"],
    ],
    stacked: [
        ["experts.switch_glu.gate_proj.weight", "ffn_gate_exps.weight"],
        ["experts.switch_glu.up_proj.weight", "ffn_up_exps.weight"],
        ["experts.switch_glu.down_proj.weight", "ffn_down_exps.weight"],
    ],
    apart: Some([
        "experts.{}.gate_proj.weight",
        "experts.{}.up_proj.weight",
        "experts.{}.down_proj.weight",
    ]),
};

/// How one layer attends.
struct Heads {
    shape: AttentionShape,
    rope: RopeConfig,
    keys_are_values: bool,
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    refuse_small_models(fields, ["hidden_size_per_layer_input", "num_kv_shared_layers"])?;
    let mut config = transformers::read(fields, &DEFAULTS)?;
    config.attention_scale = ATTENTION_SCALE;
    gemma3::require_gelu(fields)?;
    // With `vision`, only an image's tokens see ahead.
    fields.choice("use_bidirectional_attention", &["vision"])?;
    let ModelConfig { layers, context, .. } = config;
    let window = transformers::sliding_window(fields, Some(512))?.unwrap_or(MAX_CONTEXT);
    let slides = |layer: usize| !(layer + 1).is_multiple_of(PERIOD) && layer + 1 < layers;
    config.windows = transformers::windows_by_layer(fields, layers, window, slides)?;

    let full = RopeSettings::new(DEFAULTS.rope_theta, Some(0.25));
    let full = RopeSettings { is_proportional: true, ..full }.read(fields, context, true)?;
    let sliding = RopeSettings::new(SLIDING_THETA, None);
    let sliding = sliding.read_sliding(fields, context, "rope_local_base_freq")?;
    let keys_are_values = fields.flag("attention_k_eq_v")? == Some(true);
    let shapes = transformers_shapes(fields, &config, keys_are_values)?;
    let heads = shapes.into_iter().zip(&config.windows).map(|(shape, window)| Heads {
        shape,
        rope: if window.is_some() { sliding } else { full }.for_heads(shape.head_dim),
        keys_are_values: keys_are_values && window.is_none(),
    });
    let heads = heads.collect();

    let mut experts = None;
    fields.accept(&["num_experts"]);
    if fields.flag("enable_moe_block")? == Some(true) {
        let count = fields.required_count("num_experts", MAX_EXPERTS)?;
        let used = fields.required_count("top_k_experts", MAX_EXPERTS)?;
        let older = fields.count("expert_intermediate_size", MAX_WIDTH)?;
        let width = fields.count("moe_intermediate_size", MAX_WIDTH)?.or(older);
        let width = width.ok_or_else(|| fields.missing("moe_intermediate_size"))?;
        experts = Some(ExpertsConfig::plain(count, used, width));
    }
    define(fields, config, heads, experts)
}

/// The maker's config has keys for the layers without a window. transformers saves a table instead.
fn transformers_shapes(
    fields: &Fields,
    config: &ModelConfig,
    keys_are_values: bool,
) -> Result<Vec<AttentionShape>> {
    let mut shapes = Vec::from_iter((0..config.layers).map(|layer| config.attention_shape(layer)));
    let Some(table) = fields.nested("per_layer_config")? else {
        let head_dim = fields.count("global_head_dim", MAX_HEAD_DIM)?.unwrap_or(FULL_HEAD_DIM);
        let kv_heads = fields.count("num_global_key_value_heads", MAX_HEADS)?;
        let kv_heads = kv_heads.filter(|_| keys_are_values).unwrap_or(config.kv_heads);
        for (shape, _) in shapes.iter_mut().zip(&config.windows).filter(|(_, it)| it.is_none()) {
            (shape.head_dim, shape.kv_heads) = (head_dim, kv_heads);
        }
        return Ok(shapes);
    };
    for key in table.enabled() {
        let shape = key.parse().ok().and_then(|layer: usize| shapes.get_mut(layer));
        let (Some(shape), Some(own)) = (shape, table.nested(key)?) else {
            return Err(table.refuse(key, "but the model has no such layer"));
        };
        shape.head_dim = own.count("head_dim", MAX_HEAD_DIM)?.unwrap_or(shape.head_dim);
        shape.kv_heads = own.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(shape.kv_heads);
        if let Some(other) = own.enabled().find(|key| !own.was_asked(key)) {
            return Err(own.refuse(other, "but layers may differ only in their heads"));
        }
    }
    Ok(shapes)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let keys = ["embedding_length_per_layer_input", "attention.shared_kv_layers"];
    refuse_small_models(&gguf.fields, keys)?;
    let mut config = gguf::read(gguf, RopePairing::Halves)?;
    config.attention_scale = ATTENTION_SCALE;
    let fields = &gguf.fields;
    gguf::apply_window_pattern(fields, &mut config, None)?;
    let sliding_dim = fields.required_count("attention.key_length_swa", MAX_HEAD_DIM)?;
    // The values' tensors must have the keys' shape whatever this says.
    fields.accept(&["attention.value_length_swa"]);
    let rotated = fields.count("rope.dimension_count_swa", MAX_HEAD_DIM)?.unwrap_or(sliding_dim);
    let sliding_rope = gguf::sliding_rope(fields, rotated, SLIDING_THETA)?;
    let heads = gguf::layer_shapes(fields, &config)?.into_iter().enumerate();
    let heads = heads.map(|(layer, shape)| {
        let (head_dim, rope) = match config.windows[layer] {
            Some(_) => (sliding_dim, sliding_rope.clone()),
            None => (config.head_dim, config.rope.clone()),
        };
        let keys_are_values = !gguf.layer_has(layer, ATTENTION[2]);
        Heads { shape: AttentionShape { head_dim, ..shape }, rope, keys_are_values }
    });
    let heads = heads.collect();

    let mut experts = None;
    fields.accept(&["expert_feed_forward_length"]);
    if gguf.layer_has(0, EXPERTS.router) {
        let width = fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
        experts = Some(ExpertsConfig::from_gguf(fields, width)?);
    }
    define(fields, config, heads, experts)
}

fn refuse_small_models(fields: &Fields, keys: [&str; 2]) -> Result<()> {
    let why = "but embeddings for each layer and layers that share a cache, as in Gemma 4 E2B and \
               E4B, are not supported";
    let stated = fields.enabled().find(|key| keys.contains(key));
    stated.map_or(Ok(()), |key| Err(fields.refuse(key, why)))
}

fn define(
    fields: &Fields,
    config: ModelConfig,
    heads: Vec<Heads>,
    experts: Option<ExpertsConfig>,
) -> Result<Definition> {
    heads.iter().try_for_each(|layer| config.check_layer(fields, layer.shape, &layer.rope))?;
    experts.map_or(Ok(()), |experts| experts.check(fields, config.layers))?;
    let soft_cap = gemma3::soft_cap(fields)?;
    Ok(Definition::new(config, move |loader| {
        gemma3::network(loader, soft_cap, |it, index| layer(it, index, &heads[index], experts))
    }))
}

fn layer(
    loader: &mut Loader,
    index: usize,
    heads: &Heads,
    experts: Option<ExpertsConfig>,
) -> Result<Layer> {
    let config = loader.config;
    let attention_norms = Sandwich::load(loader, ATTENTION_NORMS)?;
    let attention = AttentionConfig {
        shape: heads.shape,
        rope: Some(&heads.rope),
        head_norms: Some(HEAD_NORMS),
        values: if heads.keys_are_values { Values::NormalisedKeys } else { Values::Normalised },
        ..AttentionConfig::plain(config, index, ATTENTION)
    };
    let attention = Attention::load(loader, attention)?;
    let mlp_norms = Sandwich::load(loader, MLP_NORMS)?;
    let mlp = gemma3::load_mlp(loader)?;
    let experts = experts.map(|experts| ParallelExperts::load(loader, experts)).transpose()?;
    let output_scale = loader.scalar(OUTPUT_SCALE, config.hidden)?;
    Ok(Box::new(move |pass| {
        attention_norms.around(pass, |pass| attention.forward(pass, HIDDEN))?;
        mlp_norms.around(pass, |pass| {
            mlp.forward(pass, HIDDEN)?;
            experts.map_or(Ok(()), |experts| experts.join(pass))
        })?;
        pass.multiply(RESIDUAL, output_scale);
        Ok(())
    }))
}

/// Experts that read the same residual as the dense feed-forward.
#[derive(Clone, Copy)]
struct ParallelExperts {
    dense_norm: Norm,
    norms: Sandwich,
    router_norm: Norm,
    mixture: Mixture,
}

impl ParallelExperts {
    fn load(loader: &mut Loader, config: ExpertsConfig) -> Result<Self> {
        let hidden = loader.config.hidden;
        let dense_norm = loader.norm(DENSE_NORM, hidden)?;
        let norms = Sandwich::load(loader, EXPERTS_NORMS)?;
        let router_norm = loader.norm(ROUTER_NORM, hidden)?;
        loader.scale(router_norm.weight, (hidden as f32).sqrt().recip());
        // In a GGUF of NVFP4, the experts' scales have become part of their weights.
        let is_folded =
            loader.peek(EXPERTS.stacked[2]).is_some_and(|(ty, _)| ty == WeightType::NVFP4);
        let mut experts = Experts::load(loader, &EXPERTS, config)?;
        experts.routed.activation = Activation::GeluTanh;
        if !is_folded {
            experts.scales = Some(loader.tensor(EXPERT_SCALES, &[config.count])?);
        }
        Ok(Self { dense_norm, norms, router_norm, mixture: loader.mixture(experts) })
    }

    /// Replaces the dense result in [`HIDDEN`] with the sum of both, each normalised.
    fn join(self, pass: &mut dyn Pass) -> Result<()> {
        let (dense, routed) = (KEYS, VALUES);
        pass.norm(HIDDEN, self.dense_norm, dense);
        pass.norm(RESIDUAL, self.norms.before, HIDDEN);
        pass.norm(RESIDUAL, self.router_norm, routed);
        pass.experts(routed, HIDDEN, self.mixture, routed)?;
        pass.norm(routed, self.norms.after, HIDDEN);
        pass.add(HIDDEN, dense);
        Ok(())
    }
}
