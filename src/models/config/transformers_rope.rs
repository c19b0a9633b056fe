//! The RoPE settings of `config.json`.

use serde_json::Value;

use super::rope::{RopeConfig, Scaling, Yarn};
use super::transformers::{FULL, SLIDING};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const FRACTION: &str = "partial_rotary_factor";
const PROPORTIONAL: &str = "proportional";
/// What `rope_parameters` calls the layers that see far, and those that have only a window.
const FAR_LAYERS: [&str; 2] = [FULL, "compress"];
const NEAR_LAYERS: [&str; 2] = [SLIDING, "main"];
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

/// What the file says of one kind of layer.
#[derive(Clone, Copy)]
pub struct RopeSettings {
    pub theta: f32,
    pub scaling: Scaling,
    /// The share of a head that rotates. Unset in a family that rotates whole heads only.
    pub fraction: Option<f64>,
    /// The frequencies are those of a whole head, and the pairs beyond the fraction stand still.
    pub is_proportional: bool,
}

impl RopeSettings {
    pub const fn new(theta: f32, fraction: Option<f64>) -> Self {
        Self { theta, scaling: Scaling::None, fraction, is_proportional: false }
    }

    /// Lays the file's settings over these. transformers 4 has `rope_theta` beside `rope_scaling`;
    /// 5 has both in `rope_parameters`. With `by_layer_type`, that may have an object for each type
    /// of layer, and these are the settings of full attention.
    pub fn read(mut self, fields: &Fields, context: usize, by_layer_type: bool) -> Result<Self> {
        self = self.with_theta_and_fraction(fields, "rope_theta")?;
        for key in ["rope_parameters", "rope_scaling"] {
            let rope = fields.nested(key)?;
            let own = if by_layer_type { of_layers(rope.as_ref(), FAR_LAYERS)? } else { None };
            let rope = own.or(rope);
            self = self.with_parameters(rope, context)?;
        }
        Ok(self)
    }

    /// The same for the layers that have a window. Older files have their theta under `theta_key`.
    pub fn read_sliding(self, fields: &Fields, context: usize, theta_key: &str) -> Result<Self> {
        let rope = of_layers(fields.nested("rope_parameters")?.as_ref(), NEAR_LAYERS)?;
        self.with_theta_and_fraction(fields, theta_key)?.with_parameters(rope, context)
    }

    /// For heads that rotate by halves.
    pub fn for_heads(self, head_dim: usize) -> RopeConfig {
        let rotated = (head_dim as f64 * self.fraction.unwrap_or(1.0)) as usize;
        let unscaled = RopeConfig::unscaled(rotated, self.theta, RopePairing::Halves);
        let partial = RopeConfig { scaling: self.scaling, ..unscaled };
        if !self.is_proportional {
            return partial;
        }
        let divisor = |pair| if pair < rotated / 2 { 1.0 } else { f32::INFINITY };
        RopeConfig { dims: head_dim, divisors: (0..head_dim / 2).map(divisor).collect(), ..partial }
    }

    fn with_theta_and_fraction(mut self, fields: &Fields, theta_key: &str) -> Result<Self> {
        self.theta = fields.positive(theta_key)?.unwrap_or(self.theta);
        if self.fraction.is_none() {
            fields.require_one(FRACTION)?;
        } else if fields
            .number(FRACTION, "above 0, and at most 1", |x| x > 0.0 && x <= 1.0)?
            .is_some()
        {
            // In f32, a product with the head size could fall below the whole number that is meant.
            self.fraction = fields.get(FRACTION).and_then(Value::as_f64);
        }
        Ok(self)
    }

    fn with_parameters(self, rope: Option<Fields>, context: usize) -> Result<Self> {
        let Some(rope) = rope.filter(|rope| rope.enabled().next().is_some()) else {
            return Ok(self);
        };
        let is_proportional =
            self.fraction.is_some() && rope.text("rope_type")? == Some(PROPORTIONAL);
        let scaling = read_scaling(&rope, context, is_proportional)?;
        Ok(Self { scaling, is_proportional, ..self.with_theta_and_fraction(&rope, "rope_theta")? })
    }
}

/// The object for one type of layer, under either of its names.
fn of_layers<'a>(types: Option<&Fields<'a>>, names: [&str; 2]) -> Result<Option<Fields<'a>>> {
    let Some(types) = types else { return Ok(None) };
    Ok(types.nested(names[0])?.or(types.nested(names[1])?))
}

fn read_scaling(rope: &Fields, context: usize, is_proportional: bool) -> Result<Scaling> {
    // The last two share the pairs among an image's axes, which are all equal for text.
    const COMMON: [&str; 7] = [
        "rope_type",
        "type",
        "rope_theta",
        FRACTION,
        ORIGINAL_CONTEXT,
        "mrope_section",
        "mrope_interleaved",
    ];

    let type_key = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
    let (scaling, own_keys): (_, &[&str]) = match rope.text(type_key)? {
        None | Some("default") => (Scaling::None, &[]),
        Some(PROPORTIONAL) if is_proportional => (Scaling::None, &[]),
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
