//! Mixtral: Mistral with routed experts in every layer. GGUF calls it `llama`, with experts.

use super::llama::{ATTENTION, ATTENTION_NORM, ENDS, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType};
use crate::config::ModelConfig;
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::layers::{Attention, AttentionConfig, Ends, ExpertNames, Experts, ExpertsConfig};
use crate::loader::Loader;
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "mixtral", classes: &["Mixtral"], read: read_transformers }],
    architectures: &[Architecture { name: "llama", marker: Some("expert_count"), read: read_gguf }],
    chat: &[],
};
const DEFAULTS: Defaults = Defaults {
    context: 131_072,
    kv_heads: Some(8),
    norm_eps: 1e-5,
    rope_theta: 1e6,
    ..Defaults::USUAL
};

pub const EXPERTS: ExpertNames = ExpertNames {
    router: ["block_sparse_moe.gate.weight", "ffn_gate_inp.weight"],
    fused: [
        ["block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps.weight"],
        ["block_sparse_moe.experts.down_proj", "ffn_down_exps.weight"],
    ],
    stacked: [
        ["block_sparse_moe.switch_mlp.gate_proj.weight", "ffn_gate_exps.weight"],
        ["block_sparse_moe.switch_mlp.up_proj.weight", "ffn_up_exps.weight"],
        ["block_sparse_moe.switch_mlp.down_proj.weight", "ffn_down_exps.weight"],
    ],
    apart: Some([
        "block_sparse_moe.experts.{}.w1.weight",
        "block_sparse_moe.experts.{}.w3.weight",
        "block_sparse_moe.experts.{}.w2.weight",
    ]),
};

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let mut config = transformers::read(fields, &DEFAULTS)?;
    config.windows.fill(transformers::sliding_window(fields, None)?);
    let keys = ["num_local_experts", "num_experts"];
    let experts = ExpertsConfig::from_transformers(fields, &keys, config.feed_forward)?;
    define(fields, config, experts)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Adjacent)?;
    let experts = ExpertsConfig::from_gguf(&gguf.fields, config.feed_forward)?;
    define(&gguf.fields, config, experts)
}

fn define(fields: &Fields, config: ModelConfig, experts: ExpertsConfig) -> Result<Definition> {
    experts.check(fields, config.layers)?;
    Ok(Definition::new(config, move |loader| {
        let ends = Ends::load(loader, &ENDS)?;
        Ok(ends.around(loader.layers(|loader, index| layer(loader, index, experts))?))
    }))
}

fn layer(loader: &mut Loader, index: usize, experts: ExpertsConfig) -> Result<Layer> {
    let config = loader.config;
    let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
    let attention = Attention::load(loader, AttentionConfig::plain(config, index, ATTENTION))?;
    let experts_norm = loader.norm(MLP_NORM, config.hidden)?;
    let experts = Experts::load(loader, &EXPERTS, experts)?;
    let experts = loader.mixture(experts);
    Ok(Box::new(move |pass| {
        pass.norm(RESIDUAL, attention_norm, HIDDEN);
        attention.forward(pass, HIDDEN)?;
        pass.add(RESIDUAL, HIDDEN);

        pass.norm(RESIDUAL, experts_norm, HIDDEN);
        pass.add_experts(HIDDEN, experts)
    }))
}
