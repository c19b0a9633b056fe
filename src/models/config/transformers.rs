//! The common keys of `config.json`, as transformers 4 and 5 write them.

use super::rope::DEFAULT_THETA;
use super::{
    MAX_CONTEXT, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH,
    ModelConfig, RopeSettings, per_layer, usual_attention_scale,
};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

/// Keys that change what a model computes, and what each turns on. They are refused unless the
/// family has asked for them. The file may hold any other key, as it may for transformers.
const FEATURES: [(&[&str], &str); 10] = [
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
/// Likewise, unless they are 1.
const FACTORS: [&str; 5] = [
    "moe_layer_freq",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
    "logit_scale",
];
pub(super) const SLIDING: &str = "sliding_attention";
pub(super) const FULL: &str = "full_attention";

/// What a family's class in transformers assumes where the file is silent.
pub struct Defaults {
    pub context: usize,
    /// These two are unset if the file must have them.
    pub heads: Option<usize>,
    pub vocab: Option<usize>,
    /// Unset for as many as there are heads.
    pub kv_heads: Option<usize>,
    /// Unset for `hidden / heads`.
    pub head_dim: Option<usize>,
    /// The family finds the size of a head from other keys, and `head_dim` may be anything.
    pub ignores_head_dim: bool,
    pub norm_eps: f32,
    pub rope_theta: f32,
    /// The share of a head that rotates. Unset if the family rotates whole heads only.
    pub rotary_fraction: Option<f64>,
    /// `rope_parameters` may have an object for each type of layer.
    pub ropes_by_layer_type: bool,
    pub tied_head: bool,
    /// Without any, the file need not give their width.
    pub has_dense_layers: bool,
}

impl Defaults {
    pub const USUAL: Self = Self {
        context: 2048,
        heads: None,
        vocab: None,
        kv_heads: None,
        head_dim: None,
        ignores_head_dim: false,
        norm_eps: 1e-6,
        rope_theta: DEFAULT_THETA,
        rotary_fraction: None,
        ropes_by_layer_type: false,
        tied_head: false,
        has_dense_layers: true,
    };
}

/// A model with no windows, whose heads rotate by halves.
pub fn read(fields: &Fields, defaults: &Defaults) -> Result<ModelConfig> {
    let hidden = fields.required_count("hidden_size", MAX_WIDTH)?;
    let count_or = |key, max, default: Option<usize>| {
        fields.count(key, max)?.or(default).ok_or_else(|| fields.missing(key))
    };
    let heads = count_or("num_attention_heads", MAX_HEADS, defaults.heads)?;
    let layers = fields.required_count("num_hidden_layers", MAX_LAYERS)?;
    let stated = (!defaults.ignores_head_dim).then(|| fields.count("head_dim", MAX_HEAD_DIM));
    let head_dim = stated.transpose()?.flatten().or(defaults.head_dim);
    let head_dim = head_dim.unwrap_or(hidden / heads);
    let context = fields.count("max_position_embeddings", MAX_CONTEXT)?.unwrap_or(defaults.context);
    let rope = RopeSettings::new(defaults.rope_theta, defaults.rotary_fraction);
    let rope = rope.read(fields, context, defaults.ropes_by_layer_type)?;
    let kv_heads = match fields.mentions("num_key_value_heads") {
        true => fields.count("num_key_value_heads", MAX_HEADS)?,
        false => defaults.kv_heads,
    };
    Ok(ModelConfig {
        layers,
        hidden,
        feed_forward: count_or(
            "intermediate_size",
            MAX_WIDTH,
            (!defaults.has_dense_layers).then_some(1),
        )?,
        heads,
        kv_heads: kv_heads.unwrap_or(heads),
        head_dim,
        vocab: count_or("vocab_size", MAX_VOCAB, defaults.vocab)?,
        context: rope.scaling.context(context).min(longest_plain_context(fields)?),
        norm_eps: fields.positive("rms_norm_eps")?.unwrap_or(defaults.norm_eps),
        windows: vec![None; layers],
        rope: rope.for_heads(head_dim),
        attention_scale: usual_attention_scale(head_dim),
        may_tie_head: fields.flag("tie_word_embeddings")?.unwrap_or(defaults.tied_head),
        correction: None,
    })
}

/// Dual chunk attention is ordinary attention within its first chunk.
fn longest_plain_context(fields: &Fields) -> Result<usize> {
    match fields.nested("dual_chunk_attention_config")? {
        Some(chunks) => chunks.required_count("chunk_size", MAX_CONTEXT),
        None => Ok(MAX_CONTEXT),
    }
}

/// The window that the file states, whether or not a layer uses it. A null is no window.
pub fn sliding_window(fields: &Fields, default: Option<usize>) -> Result<Option<usize>> {
    match fields.mentions("sliding_window") {
        true => fields.count("sliding_window", u32::MAX as usize),
        false => Ok(default),
    }
}

/// Gives `window` to the layers that `layer_types` marks, or with no such list to those that `has`.
pub fn windows_by_layer(
    fields: &Fields,
    layers: usize,
    window: usize,
    has: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    let listed = layer_kinds(fields, "layer_types", [FULL, SLIDING], layers)?;
    let slides = |layer: usize| listed.as_ref().map_or(has(layer), |listed| listed[layer]);
    Ok((0..layers).map(|layer| slides(layer).then_some(window)).collect())
}

/// For each layer, whether the list under `key` has the second of these two names.
pub fn layer_kinds(
    fields: &Fields,
    key: &str,
    names: [&str; 2],
    layers: usize,
) -> Result<Option<Vec<bool>>> {
    let wanted = format!("a list of {} and {}", names[0], names[1]);
    let Some(kinds) = fields.list::<String>(key, &wanted)? else { return Ok(None) };
    if kinds.iter().take(layers).any(|kind| !names.contains(&kind.as_str())) {
        return Err(fields.refuse(key, &format!("but must be {wanted}")));
    }
    per_layer(fields, key, &kinds, layers, |kind| kind == names[1]).map(Some)
}

fn layer_types(fields: &Fields) -> Result<Option<Vec<String>>> {
    fields.list("layer_types", "a list of names")
}

/// The number of experts, under the first of these keys that the file has.
pub fn expert_count(fields: &Fields, keys: &[&str]) -> Result<usize> {
    fields.accept(keys);
    let stated = keys.iter().find(|key| fields.get(key).is_some());
    fields.required_count(stated.unwrap_or(&keys[0]), MAX_EXPERTS)
}

/// Once a family has made its config, refuses what the file says and the family has not applied.
pub fn check(fields: &Fields, config: &ModelConfig) -> Result<()> {
    for key in fields.enabled().filter(|key| !fields.was_asked(key)) {
        if let Some((_, feature)) = FEATURES.iter().find(|(keys, _)| keys.contains(&key)) {
            let why = format!("but {feature} not supported in this architecture");
            return Err(fields.refuse(key, &why));
        }
    }
    for key in FACTORS.into_iter().filter(|key| !fields.was_asked(key)) {
        fields.require_one(key)?;
    }
    if fields.flag("is_causal")? == Some(false) {
        return Err(fields.refuse("is_causal", "but only causal attention is supported"));
    }
    if !fields.was_asked("hidden_act")
        && !matches!(fields.text("hidden_act")?, None | Some("silu" | "swish"))
    {
        return Err(fields.refuse("hidden_act", "but the only supported activation is silu"));
    }
    let is_adjacent = config.rope.pairing == RopePairing::Adjacent;
    if fields.flag("rope_interleave")?.is_some_and(|stated| stated != is_adjacent) {
        return Err(fields.refuse("rope_interleave", "which this architecture does not support"));
    }
    check_windows(fields, config)?;
    config.check(fields)
}

fn check_windows(fields: &Fields, config: &ModelConfig) -> Result<()> {
    let (is_applied, stated) = (fields.was_asked("sliding_window"), sliding_window(fields, None)?);
    let is_short = stated.is_some_and(|window| window < config.context);
    let is_off = fields.flag("use_sliding_window")? == Some(false);
    if !is_applied && is_short && !is_off {
        let why = "but a window is not supported in this architecture";
        return Err(fields.refuse("sliding_window", why));
    }
    if is_off && (0..config.layers).any(|layer| config.window(layer).is_some()) {
        let why = "which is not supported; to have no window, set `sliding_window` to null";
        return Err(fields.refuse("use_sliding_window", why));
    }
    let has_own_kinds = fields.was_asked("layer_types");
    let agrees = |(layer, kind): (usize, &String)| match kind.as_str() {
        SLIDING => config.windows[layer].is_some() || stated >= Some(config.context),
        FULL => config.window(layer).is_none(),
        _ => has_own_kinds,
    };
    if !layer_types(fields)?.unwrap_or_default().iter().take(config.layers).enumerate().all(agrees)
    {
        let why = "but with these settings the architecture has no such layers";
        return Err(fields.refuse("layer_types", why));
    }
    Ok(())
}
