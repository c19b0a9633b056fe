//! GLM-5.3-Flash: KDA in three layers of four. The fourth has latent attention with no RoPE, over the pools
//! of tokens that an indexer selects. Hyper-connections join every block to a residual of four streams.

use super::deepseek::{self, Mlps};
use super::deepseek_v32::{self, SparseAttention};
use super::kimi_linear::{KDA, kda_shape};
use super::llama::{ATTENTION_NORM, ENDS, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType, glm_moe_dsa};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_HEADS, ModelConfig};
use crate::layers::{
    DeltaNet, DeltaNetNames, Ends, Field, HyperConnection, IndexerConfig, LatentConfig, Projection,
    check_delta_shape, normalised,
};
use crate::loader::{Loader, Name};
use crate::pass::{COLLAPSED, HIDDEN, Layer, Network, Pass, StateOf};
use queuellm_backend::{Activation, DeltaShape, MOST_STREAMS, Sinkhorn};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType {
            name: "glm5_next_text",
            classes: &["Glm5Next", "Glm5NextText"],
            read: read_transformers,
        },
        ModelType { name: "glm5_next", classes: &["Glm5Next"], read: read_transformers },
    ],
    architectures: &[Architecture { name: "glm5-next", marker: None, read: read_gguf }],
    chat: glm_moe_dsa::FAMILY.chat,
};
const DEFAULTS: Defaults =
    Defaults { context: 1 << 20, norm_eps: 1e-5, ignores_head_dim: true, ..Defaults::USUAL };
const LATENT: LatentConfig = LatentConfig { plain: 256, rotary: 0, value: 256, ..deepseek::LATENT };
const INDEXER: IndexerConfig = IndexerConfig { pairing: None, ..glm_moe_dsa::INDEXER };
const DECAY_FLOOR: f32 = -5.0;
/// Far more than the published 20.
const MOST_ITERATIONS: usize = 1000;

/// The projection, the biases and the scales of the hyper-connections around a layer's two blocks.
const CONNECTIONS: [[Name; 3]; 2] = [
    [
        ["hc_attn_fn", "hc_attn_fn.weight"],
        ["hc_attn_base", "hc_attn_base.weight"],
        ["hc_attn_scale", "hc_attn_scale.weight"],
    ],
    [
        ["hc_ffn_fn", "hc_ffn_fn.weight"],
        ["hc_ffn_base", "hc_ffn_base.weight"],
        ["hc_ffn_scale", "hc_ffn_scale.weight"],
    ],
];
// MLX conversions have the names of transformers' modules, not those of the maker's files.
const MLX_CONNECTIONS: [[Name; 3]; 2] = [
    [["attn_hc.fn", ""], ["attn_hc.base", ""], ["attn_hc.scale", ""]],
    [["ffn_hc.fn", ""], ["ffn_hc.base", ""], ["ffn_hc.scale", ""]],
];
const MLX_DECAYS: Projection = Projection {
    bottleneck: Some(["self_attn.forget_gate.f_a_proj.weight", ""]),
    ..Projection::of(["self_attn.forget_gate.f_b_proj.weight", ""], &[Field::Decays])
};
const MLX_KDA: DeltaNetNames = DeltaNetNames {
    convolutions: &[["self_attn.conv1d.weight", ""]],
    rates: ["self_attn.forget_gate.A_log", ""],
    decay_bias: ["self_attn.forget_gate.dt_bias", ""],
    ..KDA
};

struct Glm5Next {
    kda: DeltaShape,
    is_recurrent: Vec<bool>,
    attention: SparseAttention,
    connection: Sinkhorn,
    mlps: Mlps,
    activation: Activation,
}

/// Refuses a switch that is off, where every published model has it on.
fn require(fields: &Fields, key: &str) -> Result<()> {
    match fields.flag(key)? {
        Some(false) => Err(fields.refuse(key, "which this architecture does not support")),
        _ => Ok(()),
    }
}

fn decay_floor(fields: &Fields, key: &str) -> Result<Option<f32>> {
    fields.number(key, "a negative number", |floor| floor < 0.0)
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let config = transformers::read(fields, &DEFAULTS)?;
    for key in ["mla_use_nope", "mhc", "index_kpool_compress", "index_kpool_always_select_tail"] {
        require(fields, key)?;
    }
    let mut attention = SparseAttention::from_transformers(fields, &config, LATENT, INDEXER)?;
    attention.indexer.pool =
        Some(fields.count("index_kpool", IndexerConfig::MAX_POOL)?.unwrap_or(16));
    attention.shared_layers = glm_moe_dsa::shared_layers(fields, config.layers)?;
    let listed = deepseek_v32::other_layers(fields, config.layers, Some("linear_attention"))?;
    let model = Glm5Next {
        kda: transformers_kda(fields)?,
        is_recurrent: listed
            .unwrap_or_else(|| (0..config.layers).map(|layer| layer % 4 != 3).collect()),
        attention,
        connection: Sinkhorn {
            streams: fields.count("hc_mult", MOST_STREAMS)?.unwrap_or(4),
            iterations: fields.count("hc_sinkhorn_iters", MOST_ITERATIONS)?.unwrap_or(20),
            eps: fields.positive("hc_eps")?.unwrap_or(1e-6),
        },
        mlps: Mlps::scored_by_sigmoid(fields, config.layers, &glm_moe_dsa::MLPS)?,
        activation: Activation::ClampedSilu {
            limit: fields.positive("swiglu_limit")?.unwrap_or(10.0),
        },
    };
    model.define(fields, config)
}

/// The maker nests these keys, and transformers writes its own beside that.
fn transformers_kda(fields: &Fields) -> Result<DeltaShape> {
    let nested = fields.nested("linear_attn_config")?;
    let size = |[own, flat]: [&str; 2], default: usize| -> Result<usize> {
        let own = nested.as_ref().map(|nested| nested.count(own, MAX_HEADS)).transpose()?.flatten();
        Ok(own.or(fields.count(flat, MAX_HEADS)?).unwrap_or(default))
    };
    let shape = kda_shape(
        size(["num_heads", "linear_num_heads"], 64)?,
        size(["head_dim", "linear_head_dim"], 128)?,
        size(["short_conv_kernel_size", "linear_conv_kernel_dim"], 4)?,
    );
    let mut floor = match fields.mentions("linear_lower_bound") {
        true => decay_floor(fields, "linear_lower_bound")?,
        false => Some(DECAY_FLOOR),
    };
    if let Some(nested) = nested {
        if nested.mentions("gate_lower_bound") {
            floor = decay_floor(&nested, "gate_lower_bound")?;
        }
        floor = floor.or((nested.flag("safe_gate")? != Some(false)).then_some(DECAY_FLOOR));
    }
    Ok(DeltaShape { decay_floor: floor, ..shape })
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Halves)?;
    let (fields, layers) = (&gguf.fields, config.layers);
    fields.accept(&["attention.value_length"]);
    require(fields, "attention.indexer.kpool_select_tail")?;
    let mut attention =
        SparseAttention::from_gguf(fields, deepseek::gguf_latent(fields)?, INDEXER)?;
    attention.indexer.pool =
        Some(fields.required_count("attention.indexer.kpool", IndexerConfig::MAX_POOL)?);
    attention.shared_layers = glm_moe_dsa::gguf_shared_layers(fields, layers)?.unwrap_or_default();
    let size = |key| fields.required_count(key, MAX_HEADS);
    let shape = kda_shape(config.heads, size("kda.head_dim")?, size("ssm.conv_kernel")?);
    // A recurrent layer has no heads of keys and values.
    let kv_heads = gguf::by_layer(fields, gguf::KV_HEADS, layers, MAX_HEADS)?;
    let kv_heads = kv_heads.ok_or_else(|| fields.missing(gguf::KV_HEADS))?;
    let floor = decay_floor(fields, "kda.gate_lower_bound")?.unwrap_or(DECAY_FLOOR);
    let model = Glm5Next {
        kda: DeltaShape { decay_floor: Some(floor), ..shape },
        is_recurrent: kv_heads.into_iter().map(|heads| heads == 0).collect(),
        attention,
        connection: Sinkhorn {
            streams: fields.required_count("hyper_connection.count", MOST_STREAMS)?,
            iterations: fields
                .required_count("hyper_connection.sinkhorn_iterations", MOST_ITERATIONS)?,
            eps: fields.required_positive("hyper_connection.epsilon")?,
        },
        mlps: Mlps::from_gguf(gguf, layers)?,
        activation: gguf_activation(fields)?,
    };
    model.define(fields, config)
}

/// The file has a limit for each layer's routed experts, and another for its other feed-forward.
fn gguf_activation(fields: &Fields) -> Result<Activation> {
    const WANTED: &str = "a list in which every layer has the same positive limit";
    let mut limit = None;
    for key in ["swiglu_clamp_exp", "swiglu_clamp_shexp"] {
        let limits = fields.list::<f32>(key, WANTED)?.unwrap_or_default();
        if !limits.into_iter().all(|own| own > 0.0 && own == *limit.get_or_insert(own)) {
            return Err(fields.refuse(key, &format!("but must be {WANTED}")));
        }
    }
    Ok(limit.map_or(Activation::Silu, |limit| Activation::ClampedSilu { limit }))
}

impl Glm5Next {
    fn define(mut self, fields: &Fields, mut config: ModelConfig) -> Result<Definition> {
        check_delta_shape(fields, self.kda)?;
        let latent = &mut self.attention.latent;
        if latent.rotary > 0 {
            let what = format_args!(
                "{} values of a head rotate, but this architecture has no RoPE",
                latent.rotary
            );
            return Err(fields.problem(what));
        }
        (latent.has_rope, latent.norm_eps) = (false, config.norm_eps);
        self.attention.apply(fields, &mut config, self.is_recurrent.iter().position(|&is| !is))?;
        // No layer uses it, but a config must have a sound one.
        config.rope.dims = config.head_dim;
        self.mlps.check(fields)?;
        Ok(Definition::new(config, move |loader| {
            let (ends, streams) = (Ends::load(loader, &ENDS)?, self.connection.streams);
            // The draft head has one stream, and takes in the model's as the output matrix does.
            let mlps = (&self.mlps, self.activation);
            deepseek_v32::load_draft_head(loader, &ends, &self.attention, mlps);
            let mean =
                move |pass: &mut dyn Pass| pass.sum_streams(HIDDEN, streams, None, COLLAPSED);
            let norm = ends.norm;
            let state: StateOf = Box::new(move |pass| {
                mean(pass);
                Ok(normalised(pass, COLLAPSED, norm))
            });
            let collapse: Layer = Box::new(move |pass| {
                mean(pass);
                Ok(())
            });
            let layers = loader.layers(|loader, index| self.layer(loader, index))?;
            Ok(Network { state, ..ends.around_streams(layers, streams, collapse) })
        }))
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let hidden = loader.config.hidden;
        let names = if loader.has(MLX_CONNECTIONS[0][0]) { MLX_CONNECTIONS } else { CONNECTIONS };
        let mixer_connection = HyperConnection::load(loader, names[0], self.connection)?;
        let mixer_norm = loader.norm(ATTENTION_NORM, hidden)?;
        let mixer: Layer = if self.is_recurrent[index] {
            let projections = [&[MLX_DECAYS], KDA.projections].concat();
            let names = match loader.has(MLX_KDA.rates) {
                true => DeltaNetNames { projections: &projections, ..MLX_KDA },
                false => KDA,
            };
            let kda = DeltaNet::load(loader, &names, self.kda, Activation::Sigmoid)?;
            Box::new(move |pass| kda.forward(pass, HIDDEN))
        } else {
            let attention = self.attention.load(loader, index)?;
            Box::new(move |pass| attention.forward(pass, HIDDEN))
        };
        let mlp_connection = HyperConnection::load(loader, names[1], self.connection)?;
        let mlp_norm = loader.norm(MLP_NORM, hidden)?;
        let mlp = self.mlps.load_with(loader, index, self.activation)?;
        Ok(Box::new(move |pass| {
            mixer_connection.read(pass)?;
            pass.norm(COLLAPSED, mixer_norm, HIDDEN);
            mixer(pass)?;
            mixer_connection.write(pass, HIDDEN);

            mlp_connection.read(pass)?;
            pass.norm(COLLAPSED, mlp_norm, HIDDEN);
            let result = mlp.forward(pass, HIDDEN)?;
            mlp_connection.write(pass, result);
            Ok(())
        }))
    }
}
