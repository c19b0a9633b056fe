//! A model's settings, from GGUF metadata.

use std::path::Path;

use crate::fields::{Fields, Object};
use crate::file::{excerpt, shown};
use crate::metadata::{Metadata, Value};
use crate::{Format, SamplingDefaults, Settings};
use queuellm_base::error::Result;

/// The keys under `prefix`, without it, in the form that [`Fields`] reads.
pub fn section(metadata: &Metadata, prefix: &str) -> Object {
    // Enough for several lists with an item for each layer. Longer ones are not settings.
    let mut items_left = 1 << 14;
    let mut convert = |value: &Value| match value {
        Value::Int(number) => (*number).into(),
        Value::Float(number) if number.is_finite() => (*number).into(),
        Value::Float(number) => number.to_string().into(),
        Value::Bool(flag) => (*flag).into(),
        Value::Text(text) => excerpt(text).into(),
        Value::Ints(items) if items.len() <= items_left => {
            items_left -= items.len();
            items.as_slice().into()
        }
        Value::Floats(items) if items.len() <= items_left => {
            items_left -= items.len();
            items.as_slice().into()
        }
        Value::Ints(_) | Value::Floats(_) | Value::Texts(_) => "an array".into(),
    };
    let member =
        |(key, value): (&String, _)| Some((key.strip_prefix(prefix)?.into(), convert(value)));
    metadata.iter().filter_map(member).collect()
}

pub fn read(path: &Path, metadata: &Metadata) -> Result<Settings> {
    let general = section(metadata, "general.");
    let fields = Fields::new(path, "general.", &general);
    if fields.text("type")? == Some("adapter") {
        return Err(fields.refuse("type", "which is not supported; merge it into its base model"));
    }
    let name = fields.text("architecture")?.ok_or_else(|| fields.missing("architecture"))?;
    let member = |name: &str| (name.to_owned(), section(metadata, &format!("{name}.")).into());
    let object = ["general", "tokenizer.ggml", name].into_iter().map(member).collect();
    Ok(Settings { format: Format::Gguf, path: path.to_owned(), object })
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
