//! `config.json` and `generation_config.json`, as transformers 4 and 5 write them.

use std::path::Path;

use serde_json::Value;

use crate::checkpoint::config::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH,
};
use crate::checkpoint::fields::{Fields, Object, read_json};
use crate::checkpoint::file::shown;
use crate::checkpoint::rope::{self, Scaling};
use crate::checkpoint::{ModelConfig, RopePairing, SamplingDefaults};
use crate::error::Result;

pub(super) const MAX_CONFIG_BYTES: u64 = 1 << 20;

const UNKNOWN_FAMILY: &str =
    "an architecture that is not supported; the supported ones are llama and mistral";
const CLASSES: [&str; 5] =
    ["LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel", "MistralForCausalLM", "MistralModel"];

/// Switches that change what a model computes, and what each turns on.
const UNSUPPORTED: [(&[&str], &str); 7] = [
    (&["attention_bias", "mlp_bias", "qkv_bias", "use_bias"], "biases are"),
    (&["num_local_experts", "num_experts", "n_routed_experts"], "mixtures of experts are"),
    (&["rope_interleaved", "rope_traditional", "no_rope_layers", "alibi"], "such positions are"),
    (&["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"], "capping is"),
    (&["use_qk_norm", "qk_layernorm"], "normalising queries and keys is"),
    (&["attention_chunk_size"], "chunked attention is"),
    (&["attention_multiplier", "query_pre_attn_scalar"], "another attention scale is"),
];
const MUST_BE_ONE: [&str; 5] = [
    "partial_rotary_factor",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "logit_scale",
];

/// What transformers assumes for a family where `config.json` is silent.
struct Family {
    context: usize,
    kv_heads: Option<usize>,
    /// `None` for a family that has no sliding window at all.
    sliding_window: Option<usize>,
}

const LLAMA: Family = Family { context: 2048, kv_heads: None, sliding_window: None };
const MISTRAL: Family = Family { context: 131_072, kv_heads: Some(8), sliding_window: Some(4096) };

/// `tied_head` is what the file says; the weights may yet hold a head of their own.
pub fn read_model(path: &Path) -> Result<ModelConfig> {
    let object: Object = read_json(path, MAX_CONFIG_BYTES)?;
    let outer = Fields::new(path, "", &object);
    // A multimodal model keeps its language model's settings one level down.
    let nested = outer.nested("text_config")?;
    let fields = nested.as_ref().unwrap_or(&outer);

    let family = family(fields)?;
    super::quantised::Method::of(&outer)?;
    refuse_other_features(fields)?;

    let hidden = fields.required_count("hidden_size", MAX_WIDTH)?;
    let heads = fields.required_count("num_attention_heads", MAX_HEADS)?;
    let head_dim = fields.count("head_dim", MAX_HEAD_DIM)?.unwrap_or(hidden / heads);
    let context = fields.count("max_position_embeddings", MAX_CONTEXT)?.unwrap_or(family.context);
    let kv_heads = if fields.mentions("num_key_value_heads") {
        fields.count("num_key_value_heads", MAX_HEADS)?
    } else {
        family.kv_heads
    };
    let tied = [outer.flag("tie_word_embeddings")?, fields.flag("tie_word_embeddings")?];
    ModelConfig {
        layers: fields.required_count("num_hidden_layers", MAX_LAYERS)?,
        hidden,
        feed_forward: fields.required_count("intermediate_size", MAX_WIDTH)?,
        heads,
        kv_heads: kv_heads.unwrap_or(heads),
        head_dim,
        vocab: fields.required_count("vocab_size", MAX_VOCAB)?,
        context,
        norm_eps: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
        sliding_window: sliding_window(fields, &family, context)?,
        rope_frequencies: rope_frequencies(fields, head_dim)?,
        rope_pairing: RopePairing::Halves,
        tied_head: tied.contains(&Some(true)),
    }
    .checked(path)
}

fn family(fields: &Fields) -> Result<Family> {
    let family = match fields.text("model_type")? {
        Some("llama") => LLAMA,
        Some("mistral") => MISTRAL,
        Some(_) => return Err(fields.refuse("model_type", UNKNOWN_FAMILY)),
        None => return Err(fields.missing("model_type")),
    };
    let is_known = |class: &Value| CLASSES.iter().any(|known| class == known);
    match fields.get("architectures").and_then(Value::as_array) {
        Some(classes) if !classes.iter().all(is_known) => {
            Err(fields.refuse("architectures", UNKNOWN_FAMILY))
        }
        _ => Ok(family),
    }
}

fn refuse_other_features(fields: &Fields) -> Result<()> {
    for key in fields.enabled() {
        if let Some((_, feature)) = UNSUPPORTED.iter().find(|(keys, _)| keys.contains(&key)) {
            return Err(fields.refuse(key, &format!("but {feature} not supported")));
        }
    }
    for key in MUST_BE_ONE {
        require_one(fields, key)?;
    }
    if fields.flag("is_causal")? == Some(false) {
        return Err(fields.refuse("is_causal", "but only causal attention is supported"));
    }
    match fields.text("hidden_act")? {
        None | Some("silu" | "swish") => Ok(()),
        Some(_) => Err(fields.refuse("hidden_act", "but the only supported activation is silu")),
    }
}

fn require_one(fields: &Fields, key: &str) -> Result<()> {
    match fields.get(key) {
        Some(value) if value.as_f64() != Some(1.0) => {
            Err(fields.refuse(key, "but only 1 is supported"))
        }
        _ => Ok(()),
    }
}

fn sliding_window(fields: &Fields, family: &Family, context: usize) -> Result<Option<usize>> {
    let stated = if fields.mentions("sliding_window") {
        fields.count("sliding_window", u32::MAX as usize)?
    } else {
        family.sliding_window
    };
    let window = stated.filter(|&window| window < context);
    let switched_off = fields.flag("use_sliding_window")? == Some(false);
    let window = match (window, family.sliding_window) {
        (Some(_), None) if switched_off => None,
        (Some(_), None) => {
            let why = "but a window is supported only where `model_type` is mistral";
            return Err(fields.refuse("sliding_window", why));
        }
        (Some(_), Some(_)) if switched_off => {
            let why = "which is not supported; to have no window, set `sliding_window` to null";
            return Err(fields.refuse("use_sliding_window", why));
        }
        _ => window,
    };
    let agrees = |kind: &Value| match kind.as_str() {
        Some("sliding_attention") => window.is_some() || stated >= Some(context),
        Some("full_attention") => window.is_none(),
        _ => false,
    };
    match fields.get("layer_types") {
        Some(kinds) if !kinds.as_array().is_some_and(|kinds| kinds.iter().all(agrees)) => {
            Err(fields
                .refuse("layer_types", "but layers that attend differently are not supported"))
        }
        _ => Ok(window),
    }
}

/// transformers 4 has `rope_theta` beside `rope_scaling`; 5 has both in `rope_parameters`.
fn rope_frequencies(fields: &Fields, head_dim: usize) -> Result<Vec<f32>> {
    let mut theta = fields.positive("rope_theta")?.unwrap_or(rope::DEFAULT_THETA);
    let mut scaling = Scaling::None;
    for key in ["rope_parameters", "rope_scaling"] {
        if let Some(rope) = fields.nested(key)?.filter(|rope| rope.enabled().next().is_some()) {
            theta = rope.positive("rope_theta")?.unwrap_or(theta);
            scaling = rope_scaling(&rope)?;
        }
    }
    Ok(rope::frequencies(head_dim, theta, &scaling))
}

fn rope_scaling(rope: &Fields) -> Result<Scaling> {
    const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
    const COMMON: [&str; 5] =
        ["rope_type", "type", "rope_theta", "partial_rotary_factor", ORIGINAL_CONTEXT];

    let type_key = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
    let (scaling, own_keys): (_, &[&str]) = match rope.text(type_key)? {
        None | Some("default") => (Scaling::None, &[]),
        Some("linear") => {
            (Scaling::Linear { factor: rope.required_positive("factor")? }, &["factor"])
        }
        Some("llama3") => {
            let scaling = Scaling::Llama3 {
                factor: rope.required_positive("factor")?,
                low: rope.required_positive("low_freq_factor")?,
                high: rope.required_positive("high_freq_factor")?,
                original_context: rope.required_positive(ORIGINAL_CONTEXT)?,
            };
            (scaling, &["factor", "low_freq_factor", "high_freq_factor"])
        }
        Some(_) => {
            let why = "but the supported RoPE types are default, linear and llama3";
            return Err(rope.refuse(type_key, why));
        }
    };
    require_one(rope, "partial_rotary_factor")?;
    match rope.enabled().find(|key| !COMMON.contains(key) && !own_keys.contains(key)) {
        Some(key) => Err(rope.refuse(key, "which is not supported with this RoPE type")),
        None => Ok(scaling),
    }
}

/// The file is optional. It holds preferences, so one that we lack is a warning, not a refusal.
pub fn read_sampling(path: &Path) -> Result<SamplingDefaults> {
    if !path.exists() {
        return Ok(SamplingDefaults::default());
    }
    let object: Object = read_json(path, MAX_CONFIG_BYTES)?;
    let fields = Fields::new(path, "", &object);
    for key in fields.enabled() {
        let applies = match key {
            "num_beams" | "typical_p" | "guidance_scale" => object[key].as_f64() != Some(1.0),
            "no_repeat_ngram_size" | "bad_words_ids" | "suppress_tokens" | "sequence_bias" => true,
            "begin_suppress_tokens" | "min_new_tokens" | "penalty_alpha" | "stop_strings" => true,
            _ => false,
        };
        if applies {
            tracing::warn!("{}: `{key}` is not supported, and is not applied", shown(path));
        }
    }
    let mut sampling = SamplingDefaults::read(&fields, "temperature", "repetition_penalty")?;
    match fields.flag("do_sample")? {
        Some(false) => sampling.temperature = Some(0.0),
        Some(true) => sampling.temperature = sampling.temperature.or(Some(1.0)),
        None => {}
    }
    Ok(sampling)
}
