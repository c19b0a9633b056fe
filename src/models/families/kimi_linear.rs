//! Kimi Linear: KDA in three layers of four, and in the fourth latent attention with no RoPE. Its
//! experts are DeepSeek-V3's.

use super::deepseek::{self, Mlps};
use super::llama::{ATTENTION_NORM, ENDS, MLP, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType, kimi_k2, kimi_k3, mixtral};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_CONTEXT, MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ModelConfig};
use crate::layers::Field::{Betas, Decays, Keys, OutputGate, Queries, Values};
use crate::layers::{
    DeltaNet, DeltaNetNames, Ends, Experts, ExpertsConfig, FeedForward, LatentAttention,
    LatentConfig, Mlp, Projection, Scoring, check_delta_shape,
};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_backend::{Activation, DeltaShape};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "kimi_linear",
        classes: &["KimiLinear"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "kimi-linear", marker: None, read: read_gguf }],
    chat: kimi_k2::FAMILY.chat,
};
const DEFAULTS: Defaults = Defaults { context: 1 << 20, norm_eps: 1e-5, ..Defaults::USUAL };
const LATENT: LatentConfig = LatentConfig { query_rank: None, ..deepseek::LATENT };

pub const KDA: DeltaNetNames = DeltaNetNames {
    projections: &[
        Projection::of(["self_attn.q_proj.weight", "attn_q.weight"], &[Queries]),
        Projection::of(["self_attn.k_proj.weight", "attn_k.weight"], &[Keys]),
        Projection::of(["self_attn.v_proj.weight", "attn_v.weight"], &[Values]),
        Projection::of(["", "attn_qkv.weight"], &[Queries, Keys, Values]),
        Projection::of(["self_attn.b_proj.weight", "ssm_beta.weight"], &[Betas]),
        Projection {
            bottleneck: Some(["self_attn.f_a_proj.weight", "ssm_f_a.weight"]),
            ..Projection::of(["self_attn.f_b_proj.weight", "ssm_f_b.weight"], &[Decays])
        },
        Projection {
            bottleneck: Some(["self_attn.g_a_proj.weight", "ssm_g_a.weight"]),
            ..Projection::of(["self_attn.g_b_proj.weight", "ssm_g_b.weight"], &[OutputGate])
        },
    ],
    convolutions: &[
        ["self_attn.q_conv1d.weight", "ssm_conv1d_q.weight"],
        ["self_attn.k_conv1d.weight", "ssm_conv1d_k.weight"],
        ["self_attn.v_conv1d.weight", "ssm_conv1d_v.weight"],
    ],
    rates: ["self_attn.A_log", "ssm_a"],
    decay_bias: ["self_attn.dt_bias", "ssm_dt.bias"],
    norm: ["self_attn.o_norm.weight", "ssm_norm.weight"],
    output: ["self_attn.o_proj.weight", "attn_output.weight"],
};
pub const ROUTER_BIAS: Name = ["block_sparse_moe.gate.e_score_correction_bias", "exp_probs_b.bias"];
pub const SHARED_EXPERT: [Name; 3] = [
    ["block_sparse_moe.shared_experts.gate_proj.weight", "ffn_gate_shexp.weight"],
    ["block_sparse_moe.shared_experts.up_proj.weight", "ffn_up_shexp.weight"],
    ["block_sparse_moe.shared_experts.down_proj.weight", "ffn_down_shexp.weight"],
];
// mlx-lm renames these, and gives the experts DeepSeek's names.
const MLX_CONVOLUTIONS: [Name; 3] = [
    ["self_attn.q_conv.conv.weight", ""],
    ["self_attn.k_conv.conv.weight", ""],
    ["self_attn.v_conv.conv.weight", ""],
];
pub const MLX_ROUTER_BIAS: Name = ["mlp.e_score_correction_bias", ""];

pub struct KimiLinear {
    pub shape: DeltaShape,
    pub is_recurrent: Vec<bool>,
    pub latent: LatentConfig,
    pub mlps: Mlps,
}

pub fn kda_shape(heads: usize, dim: usize, taps: usize) -> DeltaShape {
    DeltaShape {
        key_heads: heads,
        value_heads: heads,
        key_dim: dim,
        value_dim: dim,
        taps,
        decay_per_channel: true,
        tiled_keys: false,
        decay_floor: None,
    }
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    // Kimi K3's language model has the same `model_type`.
    if kimi_k3::is_described_by(fields)? {
        return kimi_k3::read_transformers(fields);
    }
    let (config, kimi) = from_transformers(fields, 2.446)?;
    kimi.define(fields, config)
}

/// `routed_scale` is the default of `routed_scaling_factor`.
pub fn from_transformers(fields: &Fields, routed_scale: f32) -> Result<(ModelConfig, KimiLinear)> {
    let mut config = transformers::read(fields, &DEFAULTS)?;
    config.context = fields.count("model_max_length", MAX_CONTEXT)?.unwrap_or(config.context);
    if fields.flag("mla_use_nope")? == Some(false) {
        return Err(fields.refuse("mla_use_nope", "but this architecture has no RoPE"));
    }
    // The maker nests these, and transformers writes its own keys beside that.
    let nested = fields.nested("linear_attn_config")?;
    let size = |[own, flat]: [&str; 2], default: usize| -> Result<usize> {
        let own = nested.as_ref().map(|nested| nested.count(own, MAX_HEADS)).transpose()?.flatten();
        Ok(own.or(fields.count(flat, MAX_HEADS)?).unwrap_or(default))
    };
    let shape = kda_shape(
        size(["num_heads", "linear_num_heads"], 32)?,
        size(["head_dim", "linear_head_dim"], 128)?,
        size(["short_conv_kernel_size", "linear_conv_kernel_dim"], 4)?,
    );
    let kinds = ["full_attention", "linear_attention"];
    let is_recurrent =
        match (transformers::layer_kinds(fields, "layer_types", kinds, config.layers)?, &nested) {
            (Some(listed), _) => listed,
            (None, Some(nested)) => {
                let numbers = nested.list::<usize>("kda_layers", "a list of layers, from 1")?;
                let numbers = numbers.ok_or_else(|| nested.missing("kda_layers"))?;
                (1..=config.layers).map(|number| numbers.contains(&number)).collect()
            }
            (None, None) => return Err(fields.missing("linear_attn_config")),
        };
    let latent = deepseek::transformers_latent(fields, &config, LATENT)?;
    let mlps = transformers_mlps(fields, config.layers, routed_scale)?;
    Ok((config, KimiLinear { shape, is_recurrent, latent, mlps }))
}

fn transformers_mlps(fields: &Fields, layers: usize, routed_scale: f32) -> Result<Mlps> {
    fields.choice("moe_router_activation_func", &["sigmoid"])?;
    let either = |keys: [&str; 2], default: usize| -> Result<usize> {
        let [own, usual] = keys.map(|key| fields.whole(key, MAX_EXPERTS));
        Ok(own?.or(usual?).unwrap_or(default))
    };
    let count = transformers::expert_count(fields, &["num_experts", "num_local_experts"])?;
    let used = either(["num_experts_per_token", "num_experts_per_tok"], 8)?.max(1);
    let width = fields.required_count("moe_intermediate_size", MAX_WIDTH)?;
    let dense_layers = fields.whole("first_k_dense_replace", MAX_LAYERS)?.unwrap_or(1);
    let listed = transformers::layer_kinds(fields, "mlp_layer_types", ["dense", "sparse"], layers)?;
    Ok(Mlps {
        experts: ExpertsConfig {
            scoring: Scoring::Sigmoid,
            groups: either(["num_expert_group", "n_group"], 1)?.max(1),
            groups_used: fields.count("topk_group", MAX_EXPERTS)?.unwrap_or(1),
            normalise: fields
                .flag("moe_renormalize")?
                .or(fields.flag("norm_topk_prob")?)
                .unwrap_or(true),
            scale: fields.positive("routed_scaling_factor")?.unwrap_or(routed_scale),
            ..ExpertsConfig::plain(count, used, width)
        },
        has_experts: listed.unwrap_or_else(|| (0..layers).map(|it| it >= dense_layers).collect()),
        shared_experts: either(["num_shared_experts", "n_shared_experts"], 1)?,
    })
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let (config, mut kimi) = from_gguf(gguf)?;
    // The file does not say so, and every published model does.
    kimi.mlps.experts.normalise = true;
    kimi.define(&gguf.fields, config)
}

pub fn from_gguf(gguf: &mut Gguf) -> Result<(ModelConfig, KimiLinear)> {
    let config = gguf::read(gguf, RopePairing::Halves)?;
    let fields = &gguf.fields;
    fields.accept(&["attention.value_length"]);
    let size = |key| fields.required_count(key, MAX_HEADS);
    let shape = kda_shape(config.heads, size("kda.head_dim")?, size("ssm.conv_kernel")?);
    // A recurrent layer has no heads of keys and values.
    let kv_heads = gguf::by_layer(fields, gguf::KV_HEADS, config.layers, MAX_HEADS)?;
    let kv_heads = kv_heads.ok_or_else(|| fields.missing(gguf::KV_HEADS))?;
    let is_recurrent = kv_heads.into_iter().map(|heads| heads == 0).collect();
    let (latent, mlps) = (deepseek::gguf_latent(fields)?, Mlps::from_gguf(gguf, config.layers)?);
    Ok((config, KimiLinear { shape, is_recurrent, latent, mlps }))
}

impl KimiLinear {
    /// Checks the sizes, and gives a model's config the heads that they imply.
    pub fn apply(&mut self, fields: &Fields, config: &mut ModelConfig) -> Result<()> {
        check_delta_shape(fields, self.shape)?;
        self.latent.has_rope = false;
        self.latent.apply(fields, config)?;
        self.mlps.check(fields)
    }

    fn define(mut self, fields: &Fields, mut config: ModelConfig) -> Result<Definition> {
        self.apply(fields, &mut config)?;
        Ok(Definition::new(config, move |loader| {
            let ends = Ends::load(loader, &ENDS)?;
            Ok(ends.around(loader.layers(|loader, index| self.layer(loader, index))?))
        }))
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let hidden = loader.config.hidden;
        let mixer_norm = loader.norm(ATTENTION_NORM, hidden)?;
        let mixer: Layer = if self.is_recurrent[index] {
            let is_from_mlx = loader.has(MLX_CONVOLUTIONS[0]);
            let names = if is_from_mlx {
                DeltaNetNames { convolutions: &MLX_CONVOLUTIONS, ..KDA }
            } else {
                KDA
            };
            let kda = DeltaNet::load(loader, &names, self.shape, Activation::Sigmoid)?;
            Box::new(move |pass| kda.forward(pass, HIDDEN))
        } else {
            let attention =
                LatentAttention::load(loader, &deepseek::ATTENTION, self.latent, index)?;
            Box::new(move |pass| attention.forward(pass, HIDDEN))
        };
        let mlp_norm = loader.norm(MLP_NORM, hidden)?;
        let mlp = self.mlp(loader, index)?;
        Ok(Box::new(move |pass| {
            pass.norm(RESIDUAL, mixer_norm, HIDDEN);
            mixer(pass)?;
            pass.add(RESIDUAL, HIDDEN);

            pass.norm(RESIDUAL, mlp_norm, HIDDEN);
            mlp.add_to_residual(pass, HIDDEN)
        }))
    }

    fn mlp(&self, loader: &mut Loader, index: usize) -> Result<Mlp> {
        let Mlps { experts: config, shared_experts, ref has_experts } = self.mlps;
        if !has_experts[index] {
            return FeedForward::load(loader, MLP, loader.config.feed_forward).map(Mlp::Dense);
        }
        let (routed, bias, shared) = match loader.has(MLX_ROUTER_BIAS) {
            true => (&deepseek::EXPERTS, MLX_ROUTER_BIAS, deepseek::SHARED_EXPERT),
            false => (&mixtral::EXPERTS, ROUTER_BIAS, SHARED_EXPERT),
        };
        let mut experts = Experts::load(loader, routed, config)?;
        experts.bias = Some(loader.tensor(bias, &[config.count])?);
        if shared_experts > 0 {
            experts.shared =
                Some(FeedForward::load(loader, shared, shared_experts * config.width)?);
        }
        Ok(Mlp::Routed(loader.mixture(experts)))
    }
}
