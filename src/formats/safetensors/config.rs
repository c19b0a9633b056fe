//! `config.json` and `generation_config.json`, as transformers 4 and 5 write them.

use std::path::Path;

use serde_json::Value;

use super::family::Family;
use crate::config::{MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH};
use crate::fields::{Fields, Object, read_json};
use crate::file::shown;
use crate::rope;
use crate::{ModelConfig, SamplingDefaults};
use queuellm_base::error::Result;

pub(super) const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// Switches that change what a model computes, and what each turns on, unless its family reads them.
const UNSUPPORTED: [(&[&str], &str); 10] = [
    (&["attention_bias", "mlp_bias", "qkv_bias", "use_bias"], "biases are"),
    (&["num_local_experts", "num_experts", "n_routed_experts"], "mixtures of experts are"),
    (&["rope_interleaved", "rope_traditional", "no_rope_layers", "alibi"], "such positions are"),
    (&["use_mrope", "llama_4_scaling"], "such positions are"),
    (&["shared_expert_intermediate_size"], "a gated shared expert is"),
    (&["index_topk", "sparse_attention_config"], "sparse attention is"),
    (&["attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"], "capping is"),
    (&["use_qk_norm", "qk_layernorm"], "normalising queries and keys is"),
    (&["attention_chunk_size"], "chunked attention is"),
    (&["attention_multiplier", "query_pre_attn_scalar"], "another attention scale is"),
];
const MUST_BE_ONE: [&str; 6] = [
    "moe_layer_freq",
    "partial_rotary_factor",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "logit_scale",
];

/// `tied_head` is what the file says; the weights may yet hold a head of their own.
pub fn read_model(path: &Path) -> Result<ModelConfig> {
    let object: Object = read_json(path, MAX_CONFIG_BYTES)?;
    let outer = Fields::new(path, "", &object);
    // A multimodal model keeps its language model's settings one level down.
    let nested = outer.nested("text_config")?;
    let fields = nested.as_ref().unwrap_or(&outer);

    let family = Family::read(fields)?;
    super::quantised::Method::of(&outer)?;
    refuse_other_features(fields, family)?;

    let hidden = fields.required_count("hidden_size", MAX_WIDTH)?;
    let heads = fields.required_count("num_attention_heads", MAX_HEADS)?;
    let layers = fields.required_count("num_hidden_layers", MAX_LAYERS)?;
    let latent = family.latent(fields, heads)?;
    let head_dim = match latent {
        Some(latent) => latent.plain + latent.rotary,
        None => fields.count("head_dim", MAX_HEAD_DIM)?.unwrap_or(family.head_dim(hidden, heads)),
    };
    let context = fields.count("max_position_embeddings", MAX_CONTEXT)?.unwrap_or(family.context());
    let (theta, scaling) = super::rope::read(fields, context)?;
    let context = scaling.context(context).min(longest_plain_context(fields)?);
    let attention_bias = fields.flag("attention_bias")? == Some(true);
    let kv_heads = if fields.mentions("num_key_value_heads") {
        fields.count("num_key_value_heads", MAX_HEADS)?
    } else {
        family.kv_heads()
    };
    let tied = [outer.flag("tie_word_embeddings")?, fields.flag("tie_word_embeddings")?];
    ModelConfig {
        layers,
        hidden,
        feed_forward: fields.required_count("intermediate_size", MAX_WIDTH)?,
        heads,
        kv_heads: if latent.is_some() { 1 } else { kv_heads.unwrap_or(heads) },
        head_dim,
        vocab: fields.required_count("vocab_size", MAX_VOCAB)?,
        context,
        norm_eps: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
        sliding_window: sliding_window(fields, family, layers, context)?,
        rope_frequencies: rope::frequencies(latent.map_or(head_dim, |l| l.rotary), theta, &scaling),
        rope_pairing: family.rope_pairing(fields)?,
        rope_magnitude: scaling.magnitude(),
        attention_scale: scaling.attention_scale(head_dim, latent.is_some()),
        qkv_bias: attention_bias || family == Family::Qwen2,
        output_bias: attention_bias && family != Family::Qwen2,
        head_norms: matches!(family, Family::Qwen3 | Family::Qwen3Moe),
        latent,
        experts: family.experts(fields, layers)?,
        tied_head: tied.contains(&Some(true)),
    }
    .checked(path)
}

fn refuse_other_features(fields: &Fields, family: Family) -> Result<()> {
    for key in fields.enabled().filter(|key| !family.switches().contains(key)) {
        if let Some((_, feature)) = UNSUPPORTED.iter().find(|(keys, _)| keys.contains(&key)) {
            return Err(
                fields.refuse(key, &format!("but {feature} not supported in this architecture"))
            );
        }
    }
    for key in MUST_BE_ONE {
        fields.require_one(key)?;
    }
    if fields.flag("is_causal")? == Some(false) {
        return Err(fields.refuse("is_causal", "but only causal attention is supported"));
    }
    match fields.text("hidden_act")? {
        None | Some("silu" | "swish") => Ok(()),
        Some(_) => Err(fields.refuse("hidden_act", "but the only supported activation is silu")),
    }
}

/// Qwen2.5-1M attends in chunks, which within the first is ordinary attention.
fn longest_plain_context(fields: &Fields) -> Result<usize> {
    match fields.nested("dual_chunk_attention_config")? {
        Some(chunks) => chunks.required_count("chunk_size", MAX_CONTEXT),
        None => Ok(MAX_CONTEXT),
    }
}

fn sliding_window(
    fields: &Fields,
    family: Family,
    layers: usize,
    context: usize,
) -> Result<Option<usize>> {
    const UNEVEN: &str = "but layers that attend differently are not supported";
    let switch = fields.flag("use_sliding_window")?;
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe);
    let stated = if fields.mentions("sliding_window") {
        fields.count("sliding_window", u32::MAX as usize)?
    } else {
        (is_qwen || family == Family::Mistral).then_some(4096)
    };
    let window = match (stated.filter(|&window| window < context), family) {
        (None, _) => None,
        (Some(_), Family::Mistral) if switch == Some(false) => {
            let why = "which is not supported; to have no window, set `sliding_window` to null";
            return Err(fields.refuse("use_sliding_window", why));
        }
        (window, Family::Mistral) => window,
        _ if switch.map_or(is_qwen, |on| !on) => None,
        (window, Family::Qwen3Moe) => window,
        // The layers before this one have no window.
        (window, _) if is_qwen => {
            match fields.whole("max_window_layers", MAX_LAYERS)?.unwrap_or(28) {
                0 => window,
                first if first >= layers => None,
                _ => return Err(fields.refuse("max_window_layers", UNEVEN)),
            }
        }
        _ => {
            let why = "but a window is supported only for Mistral and Qwen";
            return Err(fields.refuse("sliding_window", why));
        }
    };
    let agrees = |kind: &Value| match kind.as_str() {
        Some("sliding_attention") => window.is_some() || stated >= Some(context),
        Some("full_attention") => window.is_none(),
        _ => false,
    };
    match fields.get("layer_types") {
        Some(kinds) if !kinds.as_array().is_some_and(|kinds| kinds.iter().all(agrees)) => {
            Err(fields.refuse("layer_types", UNEVEN))
        }
        _ => Ok(window),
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
