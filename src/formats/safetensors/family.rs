//! What each `model_type` reads from `config.json`, and what transformers assumes where it is silent.

use serde_json::Value;

use crate::config::{MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH};
use crate::fields::Fields;
use crate::{ExpertsConfig, LatentConfig, RopePairing, Scoring};
use queuellm_base::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    DeepseekV2,
    DeepseekV3,
}

/// Each `model_type`, with what the names of its classes may begin with.
const FAMILIES: [(&str, Family, &[&str]); 7] = [
    ("llama", Family::Llama, &["Llama", "LLaMA", "Mistral"]),
    ("mistral", Family::Mistral, &["Llama", "LLaMA", "Mistral"]),
    ("qwen2", Family::Qwen2, &["Qwen2"]),
    ("qwen3", Family::Qwen3, &["Qwen3"]),
    ("qwen3_moe", Family::Qwen3Moe, &["Qwen3Moe"]),
    ("deepseek_v2", Family::DeepseekV2, &["DeepseekV2"]),
    ("deepseek_v3", Family::DeepseekV3, &["DeepseekV3"]),
];

/// transformers takes any of these for the others.
const EXPERT_COUNTS: [&str; 3] = ["n_routed_experts", "num_experts", "num_local_experts"];

impl Family {
    pub fn read(fields: &Fields) -> Result<Self> {
        let unknown = |key| {
            let names = FAMILIES.map(|(name, ..)| name).join(", ");
            let why =
                format!("an architecture that is not supported; the supported ones are {names}");
            fields.refuse(key, &why)
        };
        let name = fields.text("model_type")?.ok_or_else(|| fields.missing("model_type"))?;
        let found = FAMILIES.iter().find(|(known, ..)| *known == name);
        let &(_, family, stems) = found.ok_or_else(|| unknown("model_type"))?;
        let is_known = |class: &Value| {
            let rest = |stem| class.as_str().and_then(|class| class.strip_prefix(stem));
            stems.iter().any(|stem| matches!(rest(stem), Some("ForCausalLM" | "Model")))
        };
        match fields.get("architectures").and_then(Value::as_array) {
            Some(classes) if !classes.iter().all(is_known) => Err(unknown("architectures")),
            _ => Ok(family),
        }
    }

    /// The switches that this family applies, of those that others refuse.
    pub fn switches(self) -> &'static [&'static str] {
        match self {
            Self::Llama | Self::Mistral => &[],
            Self::Qwen2 => &["attention_bias", "qkv_bias"],
            Self::Qwen3 => &["attention_bias", "use_qk_norm"],
            Self::Qwen3Moe => {
                &["attention_bias", "use_qk_norm", "num_experts", "num_local_experts"]
            }
            Self::DeepseekV2 | Self::DeepseekV3 => &EXPERT_COUNTS,
        }
    }

    pub fn context(self) -> usize {
        match self {
            Self::Llama | Self::DeepseekV2 => 2048,
            Self::DeepseekV3 => 4096,
            Self::Qwen2 | Self::Qwen3 | Self::Qwen3Moe => 32_768,
            Self::Mistral => 131_072,
        }
    }

    pub fn kv_heads(self) -> Option<usize> {
        match self {
            Self::Qwen3Moe => Some(4),
            Self::Mistral => Some(8),
            Self::Qwen2 | Self::Qwen3 => Some(32),
            Self::Llama | Self::DeepseekV2 | Self::DeepseekV3 => None,
        }
    }

    pub fn head_dim(self, hidden: usize, heads: usize) -> usize {
        if self == Self::Qwen3 { 128 } else { hidden / heads }
    }

    pub fn rope_pairing(self, fields: &Fields) -> Result<RopePairing> {
        let adjacent = match self {
            Self::DeepseekV3 => fields.flag("rope_interleave")?.unwrap_or(true),
            _ => self == Self::DeepseekV2,
        };
        if fields.flag("rope_interleave")?.is_some_and(|stated| stated != adjacent) {
            return Err(
                fields.refuse("rope_interleave", "which this architecture does not support")
            );
        }
        Ok(if adjacent { RopePairing::Adjacent } else { RopePairing::Halves })
    }

    pub fn latent(self, fields: &Fields, heads: usize) -> Result<Option<LatentConfig>> {
        if !matches!(self, Self::DeepseekV2 | Self::DeepseekV3) {
            return Ok(None);
        }
        if fields.count("num_key_value_heads", MAX_HEADS)?.is_some_and(|count| count != heads) {
            let why = format!("but latent attention has a key for each of its {heads} heads");
            return Err(fields.refuse("num_key_value_heads", &why));
        }
        let size = |key, default| fields.count(key, MAX_HEAD_DIM).map(|n| n.unwrap_or(default));
        let query_rank = fields.whole("q_lora_rank", MAX_WIDTH)?.filter(|&rank| rank > 0);
        Ok(Some(LatentConfig {
            query_rank: if fields.mentions("q_lora_rank") { query_rank } else { Some(1536) },
            rank: size("kv_lora_rank", 512)?,
            plain: size("qk_nope_head_dim", 128)?,
            rotary: size("qk_rope_head_dim", 64)?,
            value: size("v_head_dim", 128)?,
            split: false,
        }))
    }

    pub fn experts(self, fields: &Fields, layers: usize) -> Result<Option<ExpertsConfig>> {
        if !matches!(self, Self::Qwen3Moe | Self::DeepseekV2 | Self::DeepseekV3) {
            return Ok(None);
        }
        let count_key = EXPERT_COUNTS.into_iter().find(|key| fields.get(key).is_some());
        let usual_key = EXPERT_COUNTS[usize::from(self == Self::Qwen3Moe)];
        let count = fields.required_count(count_key.unwrap_or(usual_key), MAX_EXPERTS)?;
        let used = fields.required_count("num_experts_per_tok", MAX_EXPERTS)?;
        let width = fields.required_count("moe_intermediate_size", MAX_WIDTH)?;
        let normalise = fields.flag("norm_topk_prob")?.unwrap_or(self == Self::DeepseekV3);
        let plain = ExpertsConfig { normalise, ..ExpertsConfig::plain(layers, count, used, width) };
        let scoring = if self == Self::DeepseekV3 { "sigmoid" } else { "softmax" };
        require_text(fields, "scoring_func", &[scoring])?;
        Ok(Some(match self {
            Self::Qwen3Moe => ExpertsConfig { layers: qwen_layers(fields, layers)?, ..plain },
            _ => deepseek_experts(fields, layers, plain, self == Self::DeepseekV3)?,
        }))
    }
}

fn qwen_layers(fields: &Fields, layers: usize) -> Result<Vec<bool>> {
    fields.require_one("routed_scaling_factor")?;
    let step = fields.count("decoder_sparse_step", MAX_LAYERS)?.unwrap_or(1);
    let dense: Vec<usize> = match fields.get("mlp_only_layers") {
        Some(list) => serde_json::from_value(list.clone())
            .map_err(|_| fields.refuse("mlp_only_layers", "but must be a list of layers"))?,
        None => Vec::new(),
    };
    let mut routed: Vec<_> = (1..=layers).map(|number| number.is_multiple_of(step)).collect();
    dense.into_iter().filter(|&layer| layer < layers).for_each(|layer| routed[layer] = false);
    Ok(routed)
}

fn deepseek_experts(
    fields: &Fields,
    layers: usize,
    plain: ExpertsConfig,
    is_v3: bool,
) -> Result<ExpertsConfig> {
    let count = |key, default| fields.whole(key, MAX_EXPERTS).map(|n| n.unwrap_or(default));
    let [groups, groups_used] = if is_v3 {
        require_text(fields, "topk_method", &["noaux_tc"])?;
        [count("n_group", 8)?.max(1), count("topk_group", 4)?.max(1)]
    } else if require_text(fields, "topk_method", &["greedy", "group_limited_greedy"])? == "greedy"
    {
        [1, 1]
    } else {
        let required = |key| fields.required_count(key, MAX_EXPERTS);
        [required("n_group")?, required("topk_group")?]
    };
    if plain.normalise && !is_v3 {
        let why = "which is not supported for deepseek_v2, whose implementations disagree on it";
        return Err(fields.refuse("norm_topk_prob", why));
    }
    let (dense, shared, scale) = if is_v3 { (3, 1, 2.5) } else { (0, 2, 1.0) };
    let dense = count("first_k_dense_replace", dense)?;
    let shared = if fields.mentions("n_shared_experts") { 0 } else { shared };
    Ok(ExpertsConfig {
        layers: (0..layers).map(|layer| layer >= dense).collect(),
        shared_width: plain.width * count("n_shared_experts", shared)?,
        scoring: if is_v3 { Scoring::Sigmoid } else { Scoring::Softmax },
        groups,
        groups_used,
        scale: fields.positive("routed_scaling_factor")?.unwrap_or(scale),
        ..plain
    })
}

/// The value of `key`, which must be one of `allowed`. The first of those is the default.
fn require_text<'a>(fields: &Fields<'a>, key: &str, allowed: &[&'a str]) -> Result<&'a str> {
    let text = fields.text(key)?.unwrap_or(allowed[0]);
    if allowed.contains(&text) {
        return Ok(text);
    }
    Err(fields.refuse(key, &format!("but this architecture supports {}", allowed.join(" and "))))
}
