//! A model's settings, from GGUF metadata.

use std::path::Path;

use crate::checkpoint::config::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH,
};
use crate::checkpoint::fields::{Fields, Object};
use crate::checkpoint::file::{ModelFile, excerpt, problem, shown};
use crate::checkpoint::llama::{EMBEDDING, HEAD};
use crate::checkpoint::metadata::{Metadata, Value};
use crate::checkpoint::rope::{self, Scaling};
use crate::checkpoint::stored::Inventory;
use crate::checkpoint::{ModelConfig, RopePairing, SamplingDefaults, WeightType};
use crate::error::Result;

/// Every `llama.*` key that is applied, or that changes nothing. Any other that is set is refused.
const KNOWN_KEYS: [&str; 21] = [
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
    "tensor_data_layout",
    "vocab_size",
];

/// Llama-3 RoPE scaling, as a divisor for each frequency.
const ROPE_DIVISORS: &str = "rope_freqs.weight";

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
    let general = section(metadata, "general.");
    let fields = Fields::new(path, "general.", &general);
    if fields.text("type")? == Some("adapter") {
        return Err(fields.refuse("type", "which is not supported; merge it into its base model"));
    }
    match fields.text("architecture")? {
        Some("llama") => Ok(()),
        Some(_) => Err(fields.refuse(
            "architecture",
            "which is not supported; the supported one is llama, which includes Mistral",
        )),
        None => Err(fields.missing("architecture")),
    }
}

/// Takes from the inventory the one tensor that is really a setting.
pub fn read_model(
    path: &Path,
    metadata: &Metadata,
    inventory: &mut Inventory,
) -> Result<ModelConfig> {
    let llama = section(metadata, "llama.");
    let fields = Fields::new(path, "llama.", &llama);
    let scaling = rope_scaling(&fields)?;
    refuse_other_features(&fields)?;

    let hidden = fields.required_count("embedding_length", MAX_WIDTH)?;
    let heads = fields.required_count("attention.head_count", MAX_HEADS)?;
    let head_dim = fields.count("attention.key_length", MAX_HEAD_DIM)?.unwrap_or(hidden / heads);
    for key in ["attention.value_length", "rope.dimension_count"] {
        if fields.count(key, MAX_HEAD_DIM)?.is_some_and(|size| size != head_dim) {
            let why = format!("but only the head size, {head_dim}, is supported");
            return Err(fields.refuse(key, &why));
        }
    }
    let context = fields.required_count("context_length", MAX_CONTEXT)?;
    let sliding_window = match fields.enabled().find(|&key| key == "attention.sliding_window") {
        Some(key) => fields.count(key, u32::MAX as usize)?.filter(|&window| window < context),
        None => None,
    };
    let theta = fields.positive("rope.freq_base")?.unwrap_or(rope::DEFAULT_THETA);
    let mut rope_frequencies = rope::frequencies(head_dim, theta, &scaling);
    divide_frequencies(&mut rope_frequencies, inventory)?;

    ModelConfig {
        layers: fields.required_count("block_count", MAX_LAYERS)?,
        hidden,
        feed_forward: fields.required_count("feed_forward_length", MAX_WIDTH)?,
        heads,
        kv_heads: fields.count("attention.head_count_kv", MAX_HEADS)?.unwrap_or(heads),
        head_dim,
        vocab: vocab(path, inventory)?,
        context,
        norm_eps: fields.required_positive("attention.layer_norm_rms_epsilon")?,
        sliding_window,
        rope_frequencies,
        rope_pairing: RopePairing::Adjacent,
        tied_head: !inventory.tensors.contains_key(HEAD.gguf),
    }
    .checked(path)
}

fn refuse_other_features(fields: &Fields) -> Result<()> {
    if fields.flag("attention.causal")? == Some(false) {
        return Err(fields.refuse("attention.causal", "but only causal attention is supported"));
    }
    match fields.enabled().find(|key| !KNOWN_KEYS.contains(key)) {
        Some(key) if key.starts_with("expert") => {
            Err(fields.refuse(key, "but mixtures of experts are not supported"))
        }
        Some(key) => Err(fields.refuse(key, "a setting that is not supported")),
        None => Ok(()),
    }
}

fn rope_scaling(fields: &Fields) -> Result<Scaling> {
    match fields.text("rope.scaling.type")? {
        Some("none") => Ok(Scaling::None),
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
            "but the supported RoPE scalings are none, linear and Llama 3's",
        )),
    }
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
