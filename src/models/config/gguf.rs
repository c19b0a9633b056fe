//! The common keys of a GGUF, under its architecture's name.

use serde_json::Value;

use super::rope::{DEFAULT_THETA, Scaling, Yarn};
use super::{
    MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_VOCAB, MAX_WIDTH, ModelConfig,
    RopeConfig, layer_flags, usual_attention_scale,
};
use crate::loader::{Name, PREDICTION_NORM};
use queuellm_backend::AttentionShape;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, ROPE_DIVISORS, RopePairing, Tensors};

/// Keys that change nothing, or nothing unless they are asked for. Any other that is set and that
/// nobody has asked for is refused.
const HARMLESS: [&str; 11] = [
    "attention.layer_norm_epsilon",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "tensor_data_layout",
    "vocab_size",
];

pub const PREDICTION_LAYERS: &str = "nextn_predict_layers";
pub const KV_HEADS: &str = "attention.head_count_kv";

/// What a family may look at to make its config.
pub struct Gguf<'a, 't> {
    /// The keys under the architecture's name.
    pub fields: Fields<'a>,
    /// The kind of vocabulary: `tokenizer.ggml.model`.
    pub tokenizer: Option<&'a str>,
    pub tensors: &'t mut Tensors,
}

impl Gguf<'_, '_> {
    pub fn layer_has(&self, layer: usize, [_, name]: Name) -> bool {
        self.tensors.has(&format!("blk.{layer}.{name}"))
    }
}

/// The file does not say how heads are paired: that is how its architecture's converter left them.
pub fn read(gguf: &mut Gguf, pairing: RopePairing) -> Result<ModelConfig> {
    let Gguf { fields, tensors, .. } = gguf;
    let context = fields.required_count("context_length", MAX_CONTEXT)?;
    let scaling = rope_scaling(fields, context)?;
    let hidden = fields.required_count("embedding_length", MAX_WIDTH)?;
    let heads = fields.required_count("attention.head_count", MAX_HEADS)?;
    // The last blocks may be there only to predict further tokens. The first of them is a draft head.
    let blocks = fields.required_count("block_count", MAX_LAYERS)?;
    // Some files of DeepSeek-V4 name a prediction layer that they lack, and that is not among their blocks.
    let last_has = |name: &str| tensors.has(&format!("blk.{}.{name}", blocks - 1));
    let ends_plainly = last_has("attn_output_a.weight") && !last_has("nextn.enorm.weight");
    let predicting = fields.whole(PREDICTION_LAYERS, blocks - 1)?.filter(|_| !ends_plainly);
    let layers = blocks - predicting.unwrap_or(0);
    let has_head = tensors.has(&format!("blk.{layers}.{}", PREDICTION_NORM[1]));
    (layers + usize::from(has_head)..blocks)
        .for_each(|block| tensors.discard(&format!("blk.{block}.")));
    let kv_heads = match fields.peek().get(KV_HEADS).is_some_and(Value::is_array) {
        // The key stays unread, and so is refused unless the family reads it by layer.
        true => by_layer(&fields.peek(), KV_HEADS, layers, MAX_HEADS)?.into_iter().flatten().max(),
        false => fields.count(KV_HEADS, MAX_HEADS)?,
    };
    let head_dim = fields.count("attention.key_length", MAX_HEAD_DIM)?.unwrap_or(hidden / heads);
    let window = fields.whole("attention.sliding_window", u32::MAX as usize)?;
    let dims = fields.peek().whole("rope.dimension_count", MAX_HEAD_DIM)?.unwrap_or(head_dim);
    // A file whose layers all have experts may lack the width of a dense one.
    let expert_width = fields.peek().count("expert_feed_forward_length", MAX_WIDTH)?;
    let feed_forward = fields.count("feed_forward_length", MAX_WIDTH)?.or(expert_width);
    Ok(ModelConfig {
        layers,
        hidden,
        feed_forward: feed_forward.ok_or_else(|| fields.missing("feed_forward_length"))?,
        heads,
        kv_heads: kv_heads.unwrap_or(heads).max(1),
        head_dim,
        // Older files have no `vocab_size`, but all have an embedding.
        vocab: tensors.rows("token_embd.weight", MAX_VOCAB)?,
        context: scaling.context(context),
        norm_eps: fields.required_positive("attention.layer_norm_rms_epsilon")?,
        windows: vec![window.filter(|&window| window > 0); layers],
        rope: RopeConfig {
            dims,
            theta: fields.positive("rope.freq_base")?.unwrap_or(DEFAULT_THETA),
            scaling,
            divisors: tensors.take_positive(ROPE_DIVISORS, dims / 2)?.unwrap_or_default(),
            pairing,
            lag: 0,
        },
        attention_scale: usual_attention_scale(head_dim),
        may_tie_head: true,
        correction: None,
    })
}

/// A whole number up to `max` for each layer. The file may have a list of them, or one for all.
pub fn by_layer(
    fields: &Fields,
    key: &str,
    layers: usize,
    max: usize,
) -> Result<Option<Vec<usize>>> {
    if !fields.get(key).is_some_and(Value::is_array) {
        return Ok(fields.whole(key, max)?.map(|number| vec![number; layers]));
    }
    let wanted = format!("a whole number up to {max} for each of {layers} layers");
    let list = fields.list::<usize>(key, &wanted)?.unwrap_or_default();
    match list.get(..layers).filter(|list| list.iter().all(|&number| number <= max)) {
        Some(list) => Ok(Some(list.to_vec())),
        None => Err(fields.refuse(key, &format!("but must be {wanted}"))),
    }
}

/// How each layer attends, in a family whose layers differ in their heads of keys and values.
pub fn layer_shapes(fields: &Fields, config: &ModelConfig) -> Result<Vec<AttentionShape>> {
    let counts = by_layer(fields, KV_HEADS, config.layers, MAX_HEADS)?;
    let counts = counts.unwrap_or_else(|| vec![config.kv_heads; config.layers]);
    let shape = |(layer, kv_heads)| AttentionShape { kv_heads, ..config.attention_shape(layer) };
    Ok(counts.into_iter().enumerate().map(shape).collect())
}

/// Leaves the window only to the layers that the file's pattern marks. The pattern is a list, or a
/// period whose last layer has no window. Without one, it is the family's `period`, if it has one.
pub fn apply_window_pattern(
    fields: &Fields,
    config: &mut ModelConfig,
    period: Option<usize>,
) -> Result<()> {
    const KEY: &str = "attention.sliding_window_pattern";
    let slides = if fields.get(KEY).is_some_and(Value::is_array) {
        layer_flags(fields, KEY, config.layers)?.unwrap_or_default()
    } else {
        let period = fields.count(KEY, MAX_LAYERS)?.or(period);
        let period = period.ok_or_else(|| fields.missing(KEY))?;
        (1..=config.layers).map(|number| !number.is_multiple_of(period)).collect()
    };
    for (window, slides) in config.windows.iter_mut().zip(slides) {
        *window = window.filter(|_| slides);
    }
    Ok(())
}

/// The RoPE of the layers that have a window: unscaled, and with a base of its own.
pub fn sliding_rope(fields: &Fields, dims: usize, default_theta: f32) -> Result<RopeConfig> {
    let theta = fields.positive("rope.freq_base_swa")?.unwrap_or(default_theta);
    Ok(RopeConfig::unscaled(dims, theta, RopePairing::Halves))
}

/// Once a family has made its config, refuses what the file says and the family has not applied.
pub fn check(fields: &Fields, config: &ModelConfig) -> Result<()> {
    if fields.flag("attention.causal")? == Some(false) {
        return Err(fields.refuse("attention.causal", "but only causal attention is supported"));
    }
    let head_dim = config.head_dim;
    for key in ["attention.value_length", "rope.dimension_count"] {
        if !fields.was_asked(key) && fields.count(key, MAX_HEAD_DIM)?.is_some_and(|n| n != head_dim)
        {
            let why = format!("but only the head size, {head_dim}, is supported");
            return Err(fields.refuse(key, &why));
        }
    }
    fields.accept(&HARMLESS);
    match fields.enabled().find(|key| !fields.was_asked(key)) {
        Some(key @ ("expert_count" | "expert_used_count" | "expert_feed_forward_length")) => {
            Err(fields.refuse(key, "but experts are not supported in this architecture"))
        }
        Some(key) => Err(fields.refuse(key, "a setting that is not supported")),
        None => config.check(fields),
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
    // A tenth of `mscale_all_dim`. `mscale` is not recorded, and has always been equal. Only latent
    // attention applies it, so it is left to the family to accept the key.
    let tenth =
        fields.peek().number("rope.scaling.yarn_log_multiplier", "0 or more", |x| x >= 0.0)?;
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
