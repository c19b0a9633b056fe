//! Qwen3: Llama with a norm on each head of its queries and keys. Qwen3-MoE adds routed experts.

use super::llama::{ATTENTION, ATTENTION_NORM, ENDS, MLP, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType, deepseek, qwen2};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_LAYERS, MAX_WIDTH, ModelConfig};
use crate::layers::{Attention, AttentionConfig, Ends, Experts, ExpertsConfig, FeedForward, Mlp};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "qwen3", classes: &["Qwen3"], read: read_dense },
        ModelType { name: "qwen3_moe", classes: &["Qwen3Moe"], read: read_moe },
    ],
    architectures: &[
        Architecture { name: "qwen3", marker: None, read: |it| read_gguf(it, false) },
        Architecture { name: "qwen3moe", marker: None, read: |it| read_gguf(it, true) },
    ],
    chat: &[qwen2::CHATML],
};

pub const HEAD_NORMS: [Name; 2] = [
    ["self_attn.q_norm.weight", "attn_q_norm.weight"],
    ["self_attn.k_norm.weight", "attn_k_norm.weight"],
];

struct Qwen3 {
    /// On the queries, the keys, the values and the output.
    biases: [bool; 4],
    /// For each layer.
    experts: Vec<Option<ExpertsConfig>>,
}

fn read_dense(fields: &Fields) -> Result<Definition> {
    let defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };
    let mut config = transformers::read(fields, &defaults)?;
    config.windows = qwen2::windows(fields, config.layers)?;
    Ok(Qwen3::from_transformers(fields, vec![None; config.layers])?.define(config))
}

fn read_moe(fields: &Fields) -> Result<Definition> {
    let defaults = Defaults { kv_heads: Some(4), ..qwen2::DEFAULTS };
    let mut config = transformers::read(fields, &defaults)?;
    config.windows.fill(qwen2::window(fields)?);
    let experts = experts_by_layer(fields, config.layers, false)?;
    Ok(Qwen3::from_transformers(fields, experts)?.define(config))
}

/// The scores are normalised as the file says, or else as `normalise` does.
pub fn experts_by_layer(
    fields: &Fields,
    layers: usize,
    normalise: bool,
) -> Result<Vec<Option<ExpertsConfig>>> {
    let width = fields.required_count("moe_intermediate_size", MAX_WIDTH)?;
    let experts = ExpertsConfig {
        normalise: fields.flag("norm_topk_prob")?.unwrap_or(normalise),
        ..ExpertsConfig::from_transformers(fields, &["num_experts", "num_local_experts"], width)?
    };
    fields.choice("scoring_func", &["softmax"])?;
    fields.require_one("routed_scaling_factor")?;
    let step = fields.count("decoder_sparse_step", MAX_LAYERS)?.unwrap_or(1);
    let mut by_layer: Vec<_> =
        (1..=layers).map(|number| number.is_multiple_of(step).then_some(experts)).collect();
    let dense = fields.list::<usize>("mlp_only_layers", "a list of layers")?.unwrap_or_default();
    dense.into_iter().filter(|&layer| layer < layers).for_each(|it| by_layer[it] = None);
    experts.check(fields, by_layer.iter().flatten().count())?;
    Ok(by_layer)
}

fn read_gguf(gguf: &mut Gguf, has_experts: bool) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Halves)?;
    let mut experts = vec![None; config.layers];
    if has_experts {
        let width = gguf.fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
        // GGUF has no key for normalising the scores, which every published model does.
        let routed = ExpertsConfig::from_gguf(&gguf.fields, width)?;
        routed.check(&gguf.fields, config.layers)?;
        experts.fill(Some(routed));
    }
    let [qkv, output] =
        ["blk.0.attn_q.bias", "blk.0.attn_output.bias"].map(|name| gguf.tensors.has(name));
    Ok(Qwen3 { biases: [qkv, qkv, qkv, output], experts }.define(config))
}

impl Qwen3 {
    fn from_transformers(fields: &Fields, experts: Vec<Option<ExpertsConfig>>) -> Result<Self> {
        // The norms are there whatever this says.
        fields.accept(&["use_qk_norm"]);
        Ok(Self { biases: [fields.flag("attention_bias")? == Some(true); 4], experts })
    }

    fn define(self, config: ModelConfig) -> Definition {
        Definition::new(config, move |loader| {
            let ends = Ends::load(loader, &ENDS)?;
            Ok(ends.around(loader.layers(|loader, index| self.layer(loader, index))?))
        })
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let config = loader.config;
        let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let attention = AttentionConfig {
            biases: self.biases,
            head_norms: Some(HEAD_NORMS),
            ..AttentionConfig::plain(config, index, ATTENTION)
        };
        let attention = Attention::load(loader, attention)?;
        let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
        let mlp = match self.experts[index] {
            None => Mlp::Dense(FeedForward::load(loader, MLP, config.feed_forward)?),
            Some(experts) => {
                let experts = Experts::load(loader, &deepseek::EXPERTS, experts)?;
                Mlp::Routed(loader.mixture(experts))
            }
        };
        Ok(Box::new(move |pass| {
            pass.norm(RESIDUAL, attention_norm, HIDDEN);
            attention.forward(pass, HIDDEN)?;
            pass.add(RESIDUAL, HIDDEN);

            pass.norm(RESIDUAL, mlp_norm, HIDDEN);
            mlp.add_to_residual(pass, HIDDEN)
        }))
    }
}
