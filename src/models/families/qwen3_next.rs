//! Qwen3-Next: gated delta net in three layers of four, and in the fourth Qwen3's attention with a
//! gate on its output and a quarter of each head rotated. A gated shared expert joins the routed ones.

use super::llama::{ATTENTION, ATTENTION_NORM, ENDS, MLP};
use super::{Architecture, Definition, Family, ModelType, deepseek, qwen2, qwen3};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ModelConfig, layer_flags};
use crate::layers::Field::{Betas, Decays, Keys, OutputGate, Queries, Values};
use crate::layers::{
    Attention, AttentionConfig, DeltaNet, DeltaNetNames, DraftHeadNames, Ends, Experts,
    ExpertsConfig, FeedForward, Mlp, Projection, check_delta_shape,
};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_backend::{Activation, DeltaShape};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "qwen3_next",
        classes: &["Qwen3Next"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "qwen3next", marker: None, read: read_gguf }],
    chat: &[qwen2::CHATML],
};

pub const DEFAULTS: Defaults = Defaults {
    context: 32_768,
    kv_heads: Some(2),
    head_dim: Some(256),
    rotary_fraction: Some(0.25),
    ..Defaults::USUAL
};
/// The last layer of each so many attends.
const INTERVAL: usize = 4;

/// GGUFs were converted as they are in folders at first, and later with the first one split.
const PROJECTIONS: [Projection; 4] = [
    Projection {
        is_by_key_head: true,
        ..Projection::of(
            ["linear_attn.in_proj_qkvz.weight", "ssm_in.weight"],
            &[Queries, Keys, Values, OutputGate],
        )
    },
    Projection::of(["", "attn_qkv.weight"], &[Queries, Keys, Values]),
    Projection::of(["", "attn_gate.weight"], &[OutputGate]),
    Projection {
        is_by_key_head: true,
        ..Projection::of(["linear_attn.in_proj_ba.weight", "ssm_ba.weight"], &[Betas, Decays])
    },
];
const CONVOLUTION: Name = ["linear_attn.conv1d.weight", "ssm_conv1d.weight"];
const DELTA_NET: DeltaNetNames = DeltaNetNames {
    projections: &PROJECTIONS,
    convolutions: &[CONVOLUTION],
    rates: ["linear_attn.A_log", "ssm_a"],
    decay_bias: ["linear_attn.dt_bias", "ssm_dt.bias"],
    norm: ["linear_attn.norm.weight", "ssm_norm.weight"],
    output: ["linear_attn.out_proj.weight", "ssm_out.weight"],
};
const MLP_NORM: Name = ["post_attention_layernorm.weight", "post_attention_norm.weight"];
const SHARED_EXPERT: [Name; 3] = [
    ["mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"],
    ["mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"],
    ["mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"],
];
const SHARED_GATE: Name = ["mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"];
const DRAFT_HEAD: DraftHeadNames = DraftHeadNames {
    folder_prefixes: Some(["mtp.", "mtp.layers.0."]),
    embedding_norm: ["pre_fc_norm_embedding.weight", "nextn.enorm.weight"],
    state_norm: ["pre_fc_norm_hidden.weight", "nextn.hnorm.weight"],
    projection: ["fc.weight", "nextn.eh_proj.weight"],
    last_norm: ["norm.weight", "nextn.shared_head_norm.weight"],
};

pub struct Hybrid {
    pub projections: &'static [Projection],
    pub shape: DeltaShape,
    pub is_recurrent: Vec<bool>,
    has_biases: bool,
    /// For each layer.
    experts: Vec<Option<ExpertsConfig>>,
    shared_width: usize,
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let config = transformers::read(fields, &DEFAULTS)?;
    Hybrid::from_transformers(fields, config.layers, true)?.define(fields, config)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Halves)?;
    Hybrid::from_gguf(gguf, config.layers, true)?.define(&gguf.fields, config)
}

fn by_interval(fields: &Fields, layers: usize) -> Result<Vec<bool>> {
    let interval = fields.count("full_attention_interval", MAX_LAYERS)?.unwrap_or(INTERVAL);
    Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect())
}

impl Hybrid {
    pub fn from_transformers(fields: &Fields, layers: usize, has_experts: bool) -> Result<Self> {
        fields.choice("output_gate_type", &["swish", "silu"])?;
        let kinds = ["full_attention", "linear_attention"];
        let listed = transformers::layer_kinds(fields, "layer_types", kinds, layers)?;
        Self::with_layers(fields, layers, listed, has_experts)
    }

    /// `listed` says which layers are recurrent, if the config does.
    pub fn with_layers(
        fields: &Fields,
        layers: usize,
        listed: Option<Vec<bool>>,
        has_experts: bool,
    ) -> Result<Self> {
        if fields.flag("attn_output_gate")? == Some(false) {
            return Err(
                fields.refuse("attn_output_gate", "but this architecture always has the gate")
            );
        }
        let size = |key, default| fields.count(key, MAX_HEADS).map(|size| size.unwrap_or(default));
        let (experts, shared_width) = match has_experts {
            true => (
                qwen3::experts_by_layer(fields, layers, true)?,
                fields.required_count("shared_expert_intermediate_size", MAX_WIDTH)?,
            ),
            false => (vec![None; layers], 0),
        };
        Ok(Self {
            projections: &PROJECTIONS,
            shape: DeltaShape {
                key_heads: size("linear_num_key_heads", 16)?,
                value_heads: size("linear_num_value_heads", 32)?,
                key_dim: size("linear_key_head_dim", 128)?,
                value_dim: size("linear_value_head_dim", 128)?,
                taps: size("linear_conv_kernel_dim", 4)?,
                decay_per_channel: false,
                tiled_keys: false,
                decay_floor: None,
            },
            is_recurrent: listed.unwrap_or(by_interval(fields, layers)?),
            has_biases: fields.flag("attention_bias")? == Some(true),
            experts,
            shared_width,
        })
    }

    pub fn from_gguf(gguf: &Gguf, layers: usize, has_experts: bool) -> Result<Self> {
        let fields = &gguf.fields;
        // `gguf::read` has applied it.
        fields.accept(&["rope.dimension_count"]);
        let size = |key| fields.required_count(key, MAX_HEADS);
        let value_heads = size("ssm.time_step_rank")?;
        let (mut experts, mut shared_width) = (vec![None; layers], 0);
        if has_experts {
            let width = fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
            let routed = ExpertsConfig::from_gguf(fields, width)?;
            routed.check(fields, layers)?;
            let is_routed = |layer| !gguf.layer_has(layer, MLP[0]);
            experts = (0..layers).map(|layer| is_routed(layer).then_some(routed)).collect();
            shared_width = fields.required_count("expert_shared_feed_forward_length", MAX_WIDTH)?;
        }
        let listed = layer_flags(fields, "attention.recurrent_layers", layers)?;
        Ok(Self {
            projections: &PROJECTIONS,
            shape: DeltaShape {
                key_heads: size("ssm.group_count")?,
                value_heads,
                key_dim: size("ssm.state_size")?,
                value_dim: fields.required_count("ssm.inner_size", MAX_WIDTH)? / value_heads,
                taps: size("ssm.conv_kernel")?,
                decay_per_channel: false,
                tiled_keys: false,
                decay_floor: None,
            },
            is_recurrent: listed.unwrap_or(by_interval(fields, layers)?),
            has_biases: (0..layers).any(|layer| gguf.layer_has(layer, ["", "attn_output.bias"])),
            experts,
            shared_width,
        })
    }

    /// Returns the first recurrent layer.
    pub fn check(&self, fields: &Fields) -> Result<usize> {
        check_delta_shape(fields, self.shape)?;
        let first = self.is_recurrent.iter().position(|&is_recurrent| is_recurrent);
        first
            .ok_or_else(|| fields.problem("no layer is recurrent, but this architecture needs one"))
    }

    pub fn define(self, fields: &Fields, config: ModelConfig) -> Result<Definition> {
        let first = self.check(fields)?;
        Ok(Definition::new(config, move |loader| {
            // Norms multiply by 1 + w. The converters of llama.cpp and mlx-lm have added the one, and
            // only the convolution's shape tells mlx-lm's folders from others.
            let is_from_mlx = loader.in_layer(first, |it| it.shape(CONVOLUTION)).ends_with(&[1]);
            loader.norm_offset = f32::from(loader.format == Format::Transformers && !is_from_mlx);
            let ends = Ends::load(loader, &ENDS)?;
            if let Some(like) = self.is_recurrent.iter().rposition(|&is_recurrent| !is_recurrent) {
                ends.load_draft_head(loader, &DRAFT_HEAD, |loader| self.layer(loader, like));
            }
            Ok(ends.around(loader.layers(|loader, index| self.layer(loader, index))?))
        }))
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let config = loader.config;
        let mixer_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let mixer: Layer = if self.is_recurrent[index] {
            let delta_net = self.delta_net(loader, Activation::Silu)?;
            Box::new(move |pass| delta_net.forward(pass, HIDDEN))
        } else {
            let attention = self.attention(loader, index)?;
            Box::new(move |pass| attention.forward(pass, HIDDEN))
        };
        let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
        let mlp = self.mlp(loader, index)?;
        Ok(Box::new(move |pass| {
            pass.norm(RESIDUAL, mixer_norm, HIDDEN);
            mixer(pass)?;
            pass.add(RESIDUAL, HIDDEN);

            pass.norm(RESIDUAL, mlp_norm, HIDDEN);
            mlp.add_to_residual(pass, HIDDEN)
        }))
    }

    /// `gate` is the activation of its output gate.
    pub fn delta_net(&self, loader: &mut Loader, gate: Activation) -> Result<DeltaNet> {
        let names = DeltaNetNames { projections: self.projections, ..DELTA_NET };
        DeltaNet::load(loader, &names, self.shape, gate)
    }

    pub fn attention(&self, loader: &mut Loader, index: usize) -> Result<Attention> {
        let attention = AttentionConfig {
            fused: Some(["", "attn_qkv.weight"]),
            biases: [self.has_biases; 4],
            head_norms: Some(qwen3::HEAD_NORMS),
            is_gated: true,
            ..AttentionConfig::plain(loader.config, index, ATTENTION)
        };
        Attention::load(loader, attention)
    }

    pub fn mlp(&self, loader: &mut Loader, index: usize) -> Result<Mlp> {
        let Some(experts) = self.experts[index] else {
            return FeedForward::load(loader, MLP, loader.config.feed_forward).map(Mlp::Dense);
        };
        let mut experts = Experts::load(loader, &deepseek::EXPERTS, experts)?;
        experts.shared = Some(FeedForward::load(loader, SHARED_EXPERT, self.shared_width)?);
        experts.load_shared_gate(loader, SHARED_GATE)?;
        Ok(Mlp::Routed(loader.mixture(experts)))
    }
}
