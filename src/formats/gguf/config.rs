//! A model's settings, from GGUF metadata.

use std::path::Path;

use super::deepseek;
use crate::config::{
    MAX_CONTEXT, MAX_EXPERTS, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH,
};
use crate::fields::{Fields, Object};
use crate::file::{ModelFile, excerpt, problem, shown};
use crate::layout::{EMBEDDING, HEAD};
use crate::metadata::{Metadata, Value};
use crate::rope::{self, Scaling, Yarn};
use crate::stored::Inventory;
use crate::{ExpertsConfig, ModelConfig, RopePairing, SamplingDefaults, WeightType};
use queuellm_base::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Deepseek,
}

const ARCHITECTURES: [(&str, Architecture); 5] = [
    ("llama", Architecture::Llama),
    ("qwen2", Architecture::Qwen2),
    ("qwen3", Architecture::Qwen3),
    ("qwen3moe", Architecture::Qwen3Moe),
    ("deepseek2", Architecture::Deepseek),
];

/// The keys that every architecture applies, or that change nothing. Any other that is set is
/// refused, unless it is the architecture's own.
const KNOWN_KEYS: [&str; 25] = [
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "tensor_data_layout",
    "vocab_size",
];
const EXPERT_KEYS: [&str; 3] = ["expert_count", "expert_used_count", "expert_feed_forward_length"];

/// Llama-3 RoPE scaling, as a divisor for each frequency.
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// The keys under `prefix`, without it, in the form that [`Fields`] reads.
pub fn section(metadata: &Metadata, prefix: &str) -> Object {
    let convert = |value: &Value| match value {
        Value::Int(number) => (*number).into(),
        Value::Float(number) if number.is_finite() => (*number).into(),
        Value::Float(number) => number.to_string().into(),
        Value::Bool(flag) => (*flag).into(),
        Value::Text(text) => excerpt(text).into(),
        Value::Ints(_) | Value::Floats(_) | Value::Texts(_) => "an array".into(),
    };
    let member =
        |(key, value): (&String, _)| Some((key.strip_prefix(prefix)?.into(), convert(value)));
    metadata.iter().filter_map(member).collect()
}

pub fn check_architecture(path: &Path, metadata: &Metadata) -> Result<()> {
    architecture(path, metadata).map(drop)
}

fn architecture(path: &Path, metadata: &Metadata) -> Result<(&'static str, Architecture)> {
    let general = section(metadata, "general.");
    let fields = Fields::new(path, "general.", &general);
    if fields.text("type")? == Some("adapter") {
        return Err(fields.refuse("type", "which is not supported; merge it into its base model"));
    }
    let name = fields.text("architecture")?.ok_or_else(|| fields.missing("architecture"))?;
    ARCHITECTURES.into_iter().find(|&(known, _)| known == name).ok_or_else(|| {
        let why = "which is not supported; the supported ones are llama (with Mistral), qwen2, \
                   qwen3, qwen3moe and deepseek2 (V2, V3 and R1)";
        fields.refuse("architecture", why)
    })
}

/// Takes from the inventory the one tensor that is really a setting.
pub fn read_model(
    path: &Path,
    metadata: &Metadata,
    inventory: &mut Inventory,
) -> Result<ModelConfig> {
    let (name, architecture) = architecture(path, metadata)?;
    let prefix = format!("{name}.");
    let own = section(metadata, &prefix);
    let fields = Fields::new(path, &prefix, &own);
    let context = fields.required_count("context_length", MAX_CONTEXT)?;
    let scaling = rope_scaling(&fields, context)?;
    let context = scaling.context(context);
    refuse_other_features(&fields, architecture)?;

    let hidden = fields.required_count("embedding_length", MAX_WIDTH)?;
    let heads = fields.required_count("attention.head_count", MAX_HEADS)?;
    let blocks = fields.required_count("block_count", MAX_LAYERS)?;
    let layers = blocks - fields.whole("nextn_predict_layers", blocks - 1)?.unwrap_or(0);
    let (latent, experts) = match architecture {
        Architecture::Deepseek => {
            (Some(deepseek::latent(&fields)?), Some(deepseek::experts(&fields, layers, inventory)?))
        }
        Architecture::Qwen3Moe => (None, Some(plain_experts(&fields, layers)?)),
        _ => (None, None),
    };
    let (head_dim, rotary, kv_heads) = match latent {
        Some(latent) => (latent.plain + latent.rotary, latent.rotary, 1),
        None => {
            let head_dim = head_dim(&fields, hidden / heads)?;
            (
                head_dim,
                head_dim,
                fields.count("attention.head_count_kv", MAX_HEADS)?.unwrap_or(heads),
            )
        }
    };
    let sliding_window = fields
        .whole("attention.sliding_window", u32::MAX as usize)?
        .filter(|window| (1..context).contains(window));
    let theta = fields.positive("rope.freq_base")?.unwrap_or(rope::DEFAULT_THETA);
    let mut rope_frequencies = rope::frequencies(rotary, theta, &scaling);
    divide_frequencies(&mut rope_frequencies, inventory)?;
    let is_qwen3 = matches!(architecture, Architecture::Qwen3 | Architecture::Qwen3Moe);
    let has_bias = |name| is_qwen3 && inventory.tensors.contains_key(name);

    ModelConfig {
        layers,
        hidden,
        feed_forward: fields.required_count("feed_forward_length", MAX_WIDTH)?,
        heads,
        kv_heads,
        head_dim,
        vocab: vocab(path, inventory)?,
        context,
        norm_eps: fields.required_positive("attention.layer_norm_rms_epsilon")?,
        sliding_window,
        rope_frequencies,
        rope_pairing: match architecture {
            Architecture::Llama | Architecture::Deepseek => RopePairing::Adjacent,
            _ => RopePairing::Halves,
        },
        rope_magnitude: scaling.magnitude(),
        attention_scale: scaling.attention_scale(head_dim, latent.is_some()),
        qkv_bias: architecture == Architecture::Qwen2 || has_bias("blk.0.attn_q.bias"),
        output_bias: has_bias("blk.0.attn_output.bias"),
        head_norms: is_qwen3,
        latent,
        experts,
        tied_head: !inventory.tensors.contains_key(HEAD.gguf),
    }
    .checked(path)
}

/// llama.cpp's converter leaves out the sliding window of Mistral-7B-v0.1 and of the models made from
/// it, whatever their depth. Later Mistrals and Llama 3 have the same widths and no window, but a
/// larger RoPE base.
pub fn omitted_window(metadata: &Metadata, config: &ModelConfig) -> Option<usize> {
    const WINDOW: usize = 4096;
    let is_llama = |key| matches!(metadata.get(key), Some(Value::Text(name)) if name == "llama");
    let ModelConfig { hidden, feed_forward, heads, kv_heads, head_dim, .. } = *config;
    let is_first_mistral = is_llama("general.architecture")
        && is_llama("tokenizer.ggml.model")
        && [hidden, feed_forward, heads, kv_heads, head_dim] == [4096, 14336, 32, 8, 128]
        && config.rope_frequencies == rope::frequencies(head_dim, 10_000.0, &Scaling::None);
    let is_stated = metadata.contains_key("llama.attention.sliding_window");
    (is_first_mistral && !is_stated && config.context > WINDOW).then_some(WINDOW)
}

fn head_dim(fields: &Fields, default: usize) -> Result<usize> {
    let head_dim = fields.count("attention.key_length", MAX_HEAD_DIM)?.unwrap_or(default);
    for key in ["attention.value_length", "rope.dimension_count"] {
        if fields.count(key, MAX_HEAD_DIM)?.is_some_and(|size| size != head_dim) {
            let why = format!("but only the head size, {head_dim}, is supported");
            return Err(fields.refuse(key, &why));
        }
    }
    Ok(head_dim)
}

/// Qwen3's experts. GGUF has no key for its normalising, which every published model does.
pub fn plain_experts(fields: &Fields, layers: usize) -> Result<ExpertsConfig> {
    let count = fields.required_count("expert_count", MAX_EXPERTS)?;
    let used = fields.required_count("expert_used_count", MAX_EXPERTS)?;
    let width = fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
    Ok(ExpertsConfig::plain(layers, count, used, width))
}

fn refuse_other_features(fields: &Fields, architecture: Architecture) -> Result<()> {
    if fields.flag("attention.causal")? == Some(false) {
        return Err(fields.refuse("attention.causal", "but only causal attention is supported"));
    }
    let own: [&[&str]; 2] = match architecture {
        Architecture::Deepseek => [&EXPERT_KEYS, &deepseek::KEYS],
        Architecture::Qwen3Moe => [&EXPERT_KEYS, &[]],
        // Some Qwen files set this, though the model has no such thing.
        Architecture::Qwen2 => [&["use_parallel_residual"], &[]],
        _ => [&[], &[]],
    };
    let is_known = |key| KNOWN_KEYS.contains(&key) || own.iter().any(|keys| keys.contains(&key));
    match fields.enabled().find(|&key| !is_known(key)) {
        Some(key) if EXPERT_KEYS.contains(&key) => {
            Err(fields.refuse(key, "but experts are not supported in this architecture"))
        }
        Some(key) => Err(fields.refuse(key, "a setting that is not supported")),
        None => Ok(()),
    }
}

fn rope_scaling(fields: &Fields, context: usize) -> Result<Scaling> {
    match fields.text("rope.scaling.type")? {
        Some("none") => Ok(Scaling::None),
        Some("yarn") => yarn(fields, context).map(Scaling::Yarn),
        None | Some("linear") => {
            let is_factor =
                |key: &&str| matches!(*key, "rope.scaling.factor" | "rope.scale_linear");
            Ok(match fields.enabled().filter(is_factor).last() {
                Some(key) => Scaling::Linear { factor: fields.required_positive(key)? },
                None => Scaling::None,
            })
        }
        Some(_) => Err(fields.refuse(
            "rope.scaling.type",
            "but the supported RoPE scalings are none, linear, yarn and Llama 3's",
        )),
    }
}

fn yarn(fields: &Fields, context: usize) -> Result<Yarn> {
    let factor = fields.required_positive("rope.scaling.factor")?;
    // A tenth of DeepSeek's `mscale_all_dim`. Its `mscale` is not kept, and has always been equal.
    let tenth = fields.number("rope.scaling.yarn_log_multiplier", "0 or more", |x| x >= 0.0)?;
    let everywhere = tenth.filter(|&x| x > 0.0).map(|tenth| Yarn::magnitude(factor, 10.0 * tenth));
    let usual = if everywhere.is_some() { 1.0 } else { Yarn::magnitude(factor, 1.0) };
    let original_context = fields.positive("rope.scaling.original_context_length")?;
    Ok(Yarn {
        factor,
        original_context: original_context.unwrap_or(context as f32),
        fast: fields.positive("rope.scaling.yarn_beta_fast")?.unwrap_or(Yarn::FAST),
        slow: fields.positive("rope.scaling.yarn_beta_slow")?.unwrap_or(Yarn::SLOW),
        truncate: fields.flag("rope.scaling.yarn_truncate")?.unwrap_or(true),
        // One key holds either the magnitude itself, or a factor that is there to cancel it.
        magnitude: match fields.positive("rope.scaling.yarn_attn_factor")? {
            Some(stated) if (stated * usual - 1.0).abs() < 1e-5 => 1.0,
            stated => stated.unwrap_or(usual),
        },
        latent_magnitude: everywhere.unwrap_or(1.0),
    })
}

fn divide_frequencies(frequencies: &mut [f32], inventory: &mut Inventory) -> Result<()> {
    let Some((file, tensor)) = inventory.tensors.remove(ROPE_DIVISORS) else { return Ok(()) };
    let (path, count) = (&inventory.files[file], frequencies.len());
    let refusal = || problem!(path, "tensor `{ROPE_DIVISORS}` must be {count} F32 values above 0");
    if tensor.ty != Ok(WeightType::F32) || tensor.shape != [count as u64] {
        return Err(refusal());
    }
    let bytes = ModelFile::open(path)?.read(tensor.bytes)?;
    for (frequency, divisor) in frequencies.iter_mut().zip(bytes.as_chunks().0) {
        *frequency /=
            Some(f32::from_le_bytes(*divisor)).filter(|&d| d > 0.0).ok_or_else(refusal)?;
    }
    Ok(())
}

/// Older files have no `vocab_size`, but all have an embedding.
fn vocab(path: &Path, inventory: &Inventory) -> Result<usize> {
    let name = EMBEDDING.gguf;
    let Some((_, embedding)) = inventory.tensors.get(name) else {
        return Err(problem!(path, "tensor `{name}` is missing"));
    };
    match embedding.shape[..] {
        [rows, _] if (1..=MAX_VOCAB as u64).contains(&rows) => Ok(rows as usize),
        ref shape => Err(problem!(
            path,
            "tensor `{name}` has shape {shape:?}, but must be a matrix of 1 to {MAX_VOCAB} rows"
        )),
    }
}

/// These are preferences, so one that we lack is a warning, not a refusal.
pub fn read_sampling(path: &Path, metadata: &Metadata) -> Result<SamplingDefaults> {
    let sampling = section(metadata, "general.sampling.");
    let fields = Fields::new(path, "general.sampling.", &sampling);
    for key in fields.enabled().filter(|key| matches!(*key, "mirostat" | "xtc_probability")) {
        tracing::warn!("{}: `{key}` sampling is not supported, and is not applied", shown(path));
    }
    SamplingDefaults::read(&fields, "temp", "penalty_repeat")
}
