//! MiniMax M2: Mixtral's experts, scored with a sigmoid and a bias. Queries and keys are normalised
//! across all heads together, and a part of each head rotates.

use super::llama::{ATTENTION, ATTENTION_NORM, ENDS, MLP_NORM};
use super::mixtral::EXPERTS;
use super::qwen3::HEAD_NORMS;
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_HEAD_DIM, MAX_WIDTH, ModelConfig, layer_flags};
use crate::layers::{Attention, AttentionConfig, Ends, Experts, ExpertsConfig, Scoring};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, TaggedArguments};
use queuellm_text::{ChatFormat, SamplingAdvice};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "minimax_m2",
        classes: &["MiniMaxM2"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "minimax-m2", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
const CHAT: ChatFormat = ChatFormat {
    signature: &["]~b]", "[e~["],
    end_tokens: &["[e~["],
    fallback_template: Some(
        "]~!b[{% if messages[0].role != 'system' %}\
         ]~b]system\nYou are a helpful assistant.[e~[\n{% endif %}\
         {% for m in messages %}]~b]{{ 'ai' if m.role == 'assistant' else m.role }}\n\
         {{ m.content }}[e~[\n{% endfor %}\
         {% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}",
    ),
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: Some(40) },
    ..ChatFormat::COMMON
};
const CALLS: CallSyntax = CallSyntax {
    signature: &["<minimax:tool_call>"],
    tokens: &["<minimax:tool_call>", "</minimax:tool_call>"],
    after_text: "\n",
    open: &["<minimax:tool_call>"],
    before_name: "\n<invoke name=\"",
    after_name: &["\">\n"],
    arguments: ArgumentSyntax::Tagged(TaggedArguments {
        before_key: "<parameter name=\"",
        after_key: "\">",
        types: None,
        after_value: "</parameter>",
        gap: "\n",
        has_python_words: false,
    }),
    after_arguments: &["</invoke>"],
    close: "\n</minimax:tool_call>",
    ..CallSyntax::EMPTY
};
const DEFAULTS: Defaults = Defaults {
    context: 196_608,
    kv_heads: Some(8),
    head_dim: Some(128),
    rope_theta: 5e6,
    rotary_fraction: Some(1.0),
    ..Defaults::USUAL
};

const ROUTER_BIAS: Name = ["block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias"];

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let mut config = transformers::read(fields, &DEFAULTS)?;
    // The maker counts the values that rotate, and transformers gives their share.
    if let Some(dims) = fields.count("rotary_dim", MAX_HEAD_DIM)? {
        if ![dims, config.head_dim].contains(&config.rope.dims) {
            let why = format!("but `partial_rotary_factor` makes it {}", config.rope.dims);
            return Err(fields.refuse("rotary_dim", &why));
        }
        config.rope.dims = dims;
    }
    if layer_flags(fields, "attn_type_list", config.layers)?.is_some_and(|it| it.contains(&false)) {
        return Err(fields.refuse("attn_type_list", "but lightning attention is not supported"));
    }
    // The norms' tensors are required whatever this says.
    fields.accept(&["use_qk_norm"]);
    fields.choice("qk_norm_type", &["per_layer"])?;
    fields.choice("scoring_func", &["sigmoid"])?;
    let keys = ["num_local_experts", "num_experts"];
    let experts = ExpertsConfig::from_transformers(fields, &keys, config.feed_forward)?;
    define(fields, config, experts)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    const SIGMOID: usize = 2;
    let config = gguf::read(gguf, RopePairing::Halves)?;
    let fields = &gguf.fields;
    fields.accept(&["rope.dimension_count"]);
    if fields.count("expert_gating_func", u32::MAX as usize)?.is_some_and(|id| id != SIGMOID) {
        return Err(fields.refuse("expert_gating_func", "but only 2 (sigmoid) is supported"));
    }
    let width = fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
    define(fields, config, ExpertsConfig::from_gguf(fields, width)?)
}

fn define(fields: &Fields, config: ModelConfig, experts: ExpertsConfig) -> Result<Definition> {
    let experts = ExpertsConfig { scoring: Scoring::Sigmoid, ..experts };
    experts.check(fields, config.layers)?;
    Ok(Definition::new(config, move |loader| {
        let ends = Ends::load(loader, &ENDS)?;
        Ok(ends.around(loader.layers(|loader, index| layer(loader, index, experts))?))
    }))
}

fn layer(loader: &mut Loader, index: usize, routing: ExpertsConfig) -> Result<Layer> {
    let config = loader.config;
    let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
    let attention = AttentionConfig {
        head_norms: Some(HEAD_NORMS),
        norms_span_heads: true,
        ..AttentionConfig::plain(config, index, ATTENTION)
    };
    let attention = Attention::load(loader, attention)?;
    let experts_norm = loader.norm(MLP_NORM, config.hidden)?;
    let mut experts = Experts::load(loader, &EXPERTS, routing)?;
    experts.bias = Some(loader.tensor(ROUTER_BIAS, &[routing.count])?);
    let experts = loader.mixture(experts);
    Ok(Box::new(move |pass| {
        pass.norm(RESIDUAL, attention_norm, HIDDEN);
        attention.forward(pass, HIDDEN)?;
        pass.add(RESIDUAL, HIDDEN);

        pass.norm(RESIDUAL, experts_norm, HIDDEN);
        pass.add_experts(HIDDEN, experts)
    }))
}
