//! Granite: Llama with its own factors for the embedding, attention, the residual and the logits.
//! Granite MoE has routed experts in place of the feed-forward.

use super::llama::{ATTENTION, ATTENTION_NORM, ENDS, MLP, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType, mixtral};
use crate::config::ModelConfig;
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::layers::{
    Attention, AttentionConfig, Ends, ExpertNames, Experts, ExpertsConfig, FeedForward, Mlp,
};
use crate::loader::Loader;
use crate::pass::{HIDDEN, Layer, Network, RESIDUAL};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::ChatFormat;
use queuellm_text::calls::{CallIds, CallSyntax};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "granite", classes: &["Granite"], read: |it| read_folder(it, false) },
        ModelType {
            name: "granitemoe",
            classes: &["GraniteMoe"],
            read: |it| read_folder(it, true),
        },
    ],
    architectures: &[
        Architecture { name: "granite", marker: None, read: |it| read_gguf(it, false) },
        Architecture { name: "granitemoe", marker: None, read: |it| read_gguf(it, true) },
    ],
    chat: &[ChatFormat { calls: &[CALLS], ..ChatFormat::COMMON }],
};
/// Granite 3's. Granite 4 has Hermes'.
const CALLS: CallSyntax = CallSyntax {
    signature: &["<|tool_call|>"],
    tokens: &["<|tool_call|>"],
    other_tokens: &[],
    open: &["<|tool_call|>["],
    after_arguments: &["}"],
    ids: CallIds::Any,
    ..super::llama::LISTED_CALLS
};

const EXPERTS: ExpertNames = ExpertNames {
    router: ["block_sparse_moe.router.layer.weight", "ffn_gate_inp.weight"],
    fused: [
        ["block_sparse_moe.input_linear.weight", "ffn_gate_up_exps.weight"],
        ["block_sparse_moe.output_linear.weight", "ffn_down_exps.weight"],
    ],
    stacked: mixtral::EXPERTS.stacked,
    apart: None,
};

#[derive(Clone, Copy)]
struct Granite {
    embedding_multiplier: f32,
    /// For what attention and the feed-forward add to the residual.
    residual_multiplier: f32,
    /// What the logits are divided by.
    logits_scaling: f32,
    experts: Option<ExpertsConfig>,
}

fn read_folder(fields: &Fields, has_experts: bool) -> Result<Definition> {
    let mut config = transformers::read(fields, &Defaults::USUAL)?;
    config.attention_scale = fields.positive("attention_multiplier")?.unwrap_or(1.0);
    let experts = has_experts.then(|| {
        ExpertsConfig::from_transformers(fields, &["num_local_experts"], config.feed_forward)
    });
    let factors = ["embedding_multiplier", "residual_multiplier", "logits_scaling"];
    define(fields, config, factors, experts.transpose()?)
}

fn read_gguf(gguf: &mut Gguf, has_experts: bool) -> Result<Definition> {
    let mut config = gguf::read(gguf, RopePairing::Adjacent)?;
    let fields = &gguf.fields;
    // In this architecture, llama.cpp takes the key as a switch for RoPE.
    if fields.flag("rope.scaling.finetuned")? == Some(false) {
        let why = "but Granite without RoPE is not supported";
        return Err(fields.refuse("rope.scaling.finetuned", why));
    }
    config.attention_scale = fields.positive("attention.scale")?.unwrap_or(config.attention_scale);
    let experts = has_experts.then(|| ExpertsConfig::from_gguf(fields, config.feed_forward));
    let factors = ["embedding_scale", "residual_scale", "logit_scale"];
    define(fields, config, factors, experts.transpose()?)
}

/// `factors` are the keys of [`Granite`]'s first three fields.
fn define(
    fields: &Fields,
    config: ModelConfig,
    factors: [&str; 3],
    experts: Option<ExpertsConfig>,
) -> Result<Definition> {
    let factor = |at: usize| {
        let is_usable = |factor| (1e-6..=1e6).contains(&factor);
        fields.number(factors[at], "from 1e-6 to 1e6", is_usable).map(|it| it.unwrap_or(1.0))
    };
    experts.map_or(Ok(()), |experts| experts.check(fields, config.layers))?;
    let granite = Granite {
        embedding_multiplier: factor(0)?,
        residual_multiplier: factor(1)?,
        logits_scaling: factor(2)?,
        experts,
    };
    Ok(Definition::new(config, move |loader| granite.load(loader)))
}

impl Granite {
    fn load(self, loader: &mut Loader) -> Result<Network> {
        let ends = Ends::load(loader, &ENDS)?;
        // The head is linear, so dividing what goes into it divides the logits.
        ends.norm.iter().for_each(|norm| loader.scale(norm.weight, self.logits_scaling.recip()));
        let layers = loader.layers(|loader, index| self.layer(loader, index))?;
        Ok(Network { embedding_scale: self.embedding_multiplier, ..ends.around(layers) })
    }

    fn layer(self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let (config, scale) = (loader.config, self.residual_multiplier);
        let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let attention = Attention::load(loader, AttentionConfig::plain(config, index, ATTENTION))?;
        let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
        let mlp = match self.experts {
            None => Mlp::Dense(FeedForward::load(loader, MLP, config.feed_forward)?),
            Some(experts) => {
                let experts = Experts::load(loader, &EXPERTS, ExpertsConfig { scale, ..experts })?;
                Mlp::Routed(loader.mixture(experts))
            }
        };
        Ok(Box::new(move |pass| {
            pass.norm(RESIDUAL, attention_norm, HIDDEN);
            attention.forward(pass, HIDDEN)?;
            pass.add_scaled(RESIDUAL, HIDDEN, scale);

            pass.norm(RESIDUAL, mlp_norm, HIDDEN);
            match mlp {
                Mlp::Dense(mlp) => {
                    mlp.forward(pass, HIDDEN)?;
                    pass.add_scaled(RESIDUAL, HIDDEN, scale);
                }
                // The router's weights carry the scale.
                Mlp::Routed(experts) => pass.add_experts(HIDDEN, experts)?,
            }
            Ok(())
        }))
    }
}
