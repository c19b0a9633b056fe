//! The RoPE settings of `config.json`.

use super::rope::{Scaling, Yarn};
use queuellm_base::error::Result;
use queuellm_formats::Fields;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const YARN_KEYS: [&str; 8] = [
    "factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "mscale",
    "mscale_all_dim",
    "attention_factor",
    "attn_factor",
];

/// Theta, and the scaling. transformers 4 has `rope_theta` beside `rope_scaling`; 5 has both in
/// `rope_parameters`.
pub fn read(fields: &Fields, context: usize, default_theta: f32) -> Result<(f32, Scaling)> {
    let mut theta = fields.positive("rope_theta")?.unwrap_or(default_theta);
    let mut scaling = Scaling::None;
    for key in ["rope_parameters", "rope_scaling"] {
        if let Some(rope) = fields.nested(key)?.filter(|rope| rope.enabled().next().is_some()) {
            theta = rope.positive("rope_theta")?.unwrap_or(theta);
            scaling = read_scaling(&rope, context)?;
        }
    }
    Ok((theta, scaling))
}

fn read_scaling(rope: &Fields, context: usize) -> Result<Scaling> {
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
        Some("yarn") => (Scaling::Yarn(yarn(rope, context)?), &YARN_KEYS),
        Some(_) => {
            let why = "but the supported RoPE types are default, linear, llama3 and yarn";
            return Err(rope.refuse(type_key, why));
        }
    };
    rope.require_one("partial_rotary_factor")?;
    match rope.enabled().find(|key| !COMMON.contains(key) && !own_keys.contains(key)) {
        Some(key) => Err(rope.refuse(key, "which is not supported with this RoPE type")),
        None => Ok(scaling),
    }
}

fn yarn(rope: &Fields, context: usize) -> Result<Yarn> {
    // As in transformers, zero stands for the default.
    let setting = |key| {
        let value = rope.number(key, "0 or more", |value| value >= 0.0);
        value.map(|value| value.filter(|&value| value > 0.0))
    };
    let original_context = rope.positive(ORIGINAL_CONTEXT)?.unwrap_or(context as f32);
    let factor = rope.positive("factor")?.unwrap_or(context as f32 / original_context);
    let everywhere = setting("mscale_all_dim")?.map(|weight| Yarn::magnitude(factor, weight));
    let magnitude = match (rope.positive("attention_factor")?, setting("mscale")?, everywhere) {
        (Some(stated), ..) => stated,
        (None, Some(weight), Some(everywhere)) => Yarn::magnitude(factor, weight) / everywhere,
        _ => Yarn::magnitude(factor, 1.0),
    };
    Ok(Yarn {
        factor,
        original_context,
        fast: setting("beta_fast")?.unwrap_or(Yarn::FAST),
        slow: setting("beta_slow")?.unwrap_or(Yarn::SLOW),
        truncate: rope.flag("truncate")?.unwrap_or(true),
        // transformers does not know this key. Models that have it use it to cancel the magnitude.
        magnitude: magnitude * rope.positive("attn_factor")?.unwrap_or(1.0),
        latent_magnitude: everywhere.unwrap_or(1.0),
    })
}
