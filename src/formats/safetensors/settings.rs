//! `config.json` and `generation_config.json`, as transformers 4 and 5 write them.

use std::path::Path;

use super::quantised::Method;
use crate::fields::{Fields, Object, read_json};
use crate::file::shown;
use crate::{Format, SamplingDefaults, Settings, SettingsCheck};
use queuellm_base::error::Result;

const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// Reads `config.json`. It must pass `check`, and name no quantisation that we lack.
pub fn read(path: &Path, check: SettingsCheck) -> Result<Settings> {
    let object = read_json(path, MAX_CONFIG_BYTES)?;
    let settings = Settings { format: Format::Transformers, path: path.to_owned(), object };
    check(&settings)?;
    Method::of(&settings.fields())?;
    Ok(settings)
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
