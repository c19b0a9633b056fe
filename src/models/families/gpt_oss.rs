//! gpt-oss: attention with sinks, a window in every other layer, a bias on every projection, and
//! experts whose SwiGLU is clamped.

use super::llama::{ATTENTION, ATTENTION_NORM, ENDS};
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_CONTEXT, MAX_WIDTH, ModelConfig, Scaling};
use crate::layers::{
    Attention, AttentionConfig, Ends, ExpertNames, Experts, ExpertsConfig, RoutedExperts,
};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_backend::Activation;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format, RopePairing};
use queuellm_text::calls::{ArgumentSyntax, CallPosition, CallSyntax, Instructions};
use queuellm_text::{Channels, ChatFormat, ReasoningSyntax, SamplingAdvice};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "gpt_oss", classes: &["GptOss"], read: read_transformers }],
    architectures: &[Architecture { name: "gpt-oss", marker: None, read: read_gguf }],
    chat: &[HARMONY],
};
const HARMONY: ChatFormat = ChatFormat {
    signature: &["<|start|>", "<|channel|>", "<|message|>"],
    end_tokens: &["<|return|>", "<|call|>"],
    fallback_template: Some(
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n\
         Knowledge cutoff: 2024-06\nCurrent date: {{ strftime_now('%Y-%m-%d') }}\n\n\
         Reasoning: {{ reasoning_effort or 'medium' }}\n\n\
         # Valid channels: analysis, commentary, final. \
         Channel must be included for every message.<|end|>\
         {% for m in messages %}<|start|>\
         {% if m.tool_calls %}{% set call = m.tool_calls[0].function %}{% if m.thinking %}\
         assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>{% endif %}\
         assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>\
         {{ call.arguments }}<|call|>{% continue %}\
         {% elif m.role == 'tool' and not loop.first and loop.previtem.tool_calls %}\
         functions.{{ loop.previtem.tool_calls[0].function.name }} \
         to=assistant<|channel|>commentary<|message|>{{ m.content }}\
         {% elif m.role == 'assistant' %}assistant<|channel|>final<|message|>{{ m.content }}\
         {% elif m.role == 'user' %}user<|message|>{{ m.content }}\
         {% else %}developer<|message|># Instructions\n\n{{ m.content }}\n\n{% endif %}<|end|>\
         {% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    ),
    reasoning: ReasoningSyntax::Channels(Channels {
        start: "<|start|>",
        channel: "<|channel|>",
        message: "<|message|>",
        end: "<|end|>",
        role: "assistant",
        reasoning: "analysis",
        preamble: "commentary",
        answer: "final",
    }),
    efforts: &["low", "medium", "high"],
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 1.0, top_k: None },
    ..ChatFormat::COMMON
};
/// A call is a message whose header has a recipient, before or after its channel.
const CALLS: CallSyntax = CallSyntax {
    tokens: &["<|constrain|>"],
    position: CallPosition::InMarkup,
    open: &[
        " to=functions.",
        "<|channel|>commentary to=functions.",
        "<|channel|>analysis to=functions.",
    ],
    after_name: &[
        "<|channel|>commentary json<|message|>",
        "<|channel|>commentary <|constrain|>json<|message|>",
        " <|constrain|>json<|message|>",
        "<|constrain|>json<|message|>",
        " json<|message|>",
        "<|message|>",
    ],
    arguments: ArgumentSyntax::FlexibleJson,
    separator: None,
    instructions: Some(Instructions {
        before: "# Tools\n\n## functions\n\n",
        entry: "{json}\n",
        after: "",
    }),
    ..CallSyntax::EMPTY
};
const DEFAULTS: Defaults = Defaults {
    context: 131_072,
    kv_heads: Some(8),
    head_dim: Some(64),
    norm_eps: 1e-5,
    rope_theta: 150_000.0,
    ..Defaults::USUAL
};
const WINDOW: usize = 128;
const SWIGLU_LIMIT: f32 = 7.0;
const SWIGLU_SHARPNESS: f32 = 1.702;

const SINKS: Name = ["self_attn.sinks", "attn_sinks.weight"];
const EXPERTS_NORM: Name = ["post_attention_layernorm.weight", "post_attention_norm.weight"];
const ROUTER_BIAS: Name = ["mlp.router.bias", "ffn_gate_inp.bias"];
/// A transformers folder has the fused stacks, with the gate's rows and the up's in turn.
const EXPERTS: ExpertNames = ExpertNames {
    router: ["mlp.router.weight", "ffn_gate_inp.weight"],
    fused: [["mlp.experts.gate_up_proj", ""], ["mlp.experts.down_proj", ""]],
    stacked: [
        ["mlp.experts.gate_proj.weight", "ffn_gate_exps.weight"],
        ["mlp.experts.up_proj.weight", "ffn_up_exps.weight"],
        ["mlp.experts.down_proj.weight", "ffn_down_exps.weight"],
    ],
    apart: None,
};
const FUSED_BIASES: [Name; 2] =
    [["mlp.experts.gate_up_proj_bias", ""], ["mlp.experts.down_proj_bias", ""]];
const STACKED_BIASES: [Name; 3] = [
    ["mlp.experts.gate_proj.bias", "ffn_gate_exps.bias"],
    ["mlp.experts.up_proj.bias", "ffn_up_exps.bias"],
    ["mlp.experts.down_proj.bias", "ffn_down_exps.bias"],
];

#[derive(Clone, Copy)]
struct GptOss {
    has_attention_biases: bool,
    experts: ExpertsConfig,
    swiglu_limit: f32,
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let mut config = transformers::read(fields, &DEFAULTS)?;
    // transformers would supply YaRN, and other engines would not.
    if fields.get("rope_scaling").or(fields.get("rope_parameters")).is_none() {
        return Err(fields.missing("rope_scaling"));
    }
    let window = transformers::sliding_window(fields, Some(WINDOW))?.unwrap_or(MAX_CONTEXT);
    config.windows =
        transformers::windows_by_layer(fields, config.layers, window, |layer| layer % 2 == 0)?;
    for key in ["hidden_size", "intermediate_size"] {
        fields.count(key, RoutedExperts::MAX_INTERLEAVED_WIDTH)?;
    }
    let keys = ["num_local_experts", "num_experts"];
    let model = GptOss {
        has_attention_biases: fields.flag("attention_bias")? != Some(false),
        experts: ExpertsConfig::from_transformers(fields, &keys, config.feed_forward)?,
        swiglu_limit: fields.positive("swiglu_limit")?.unwrap_or(SWIGLU_LIMIT),
    };
    model.define(fields, config)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let mut config = gguf::read(gguf, RopePairing::Halves)?;
    let fields = &gguf.fields;
    gguf::apply_window_pattern(fields, &mut config, Some(2))?;
    // Most files are older than this key.
    if let Scaling::Yarn(yarn) = &mut config.rope.scaling {
        yarn.truncate = fields.flag("rope.scaling.yarn_truncate")? == Some(true);
    }
    let width = fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
    let model = GptOss {
        has_attention_biases: gguf.tensors.has("blk.0.attn_q.bias"),
        experts: ExpertsConfig::from_gguf(fields, width)?,
        swiglu_limit: SWIGLU_LIMIT,
    };
    model.define(fields, config)
}

impl GptOss {
    fn define(self, fields: &Fields, config: ModelConfig) -> Result<Definition> {
        self.experts.check(fields, config.layers)?;
        Ok(Definition::new(config, move |loader| {
            let ends = Ends::load(loader, &ENDS)?;
            Ok(ends.around(loader.layers(|loader, index| self.layer(loader, index))?))
        }))
    }

    fn layer(self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let config = loader.config;
        let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let attention = AttentionConfig {
            biases: [self.has_attention_biases; 4],
            sinks: Some(SINKS),
            ..AttentionConfig::plain(config, index, ATTENTION)
        };
        let attention = Attention::load(loader, attention)?;
        let experts_norm = loader.norm(EXPERTS_NORM, config.hidden)?;
        let mut experts =
            Experts::load_with(loader, EXPERTS.router, self.experts, |it| self.routed(it))?;
        experts.router_bias = Some(loader.vector(ROUTER_BIAS, self.experts.count)?);
        let experts = loader.mixture(experts);
        Ok(Box::new(move |pass| {
            pass.norm(RESIDUAL, attention_norm, HIDDEN);
            attention.forward(pass, HIDDEN)?;
            pass.add(RESIDUAL, HIDDEN);

            pass.norm(RESIDUAL, experts_norm, HIDDEN);
            pass.add_experts(HIDDEN, experts)
        }))
    }

    fn routed(self, loader: &mut Loader) -> Result<RoutedExperts> {
        let is_stacked = loader.format == Format::Gguf || loader.has(EXPERTS.stacked[0]);
        let (mut routed, biases) = if is_stacked {
            (RoutedExperts::load(loader, &EXPERTS, self.experts)?, &STACKED_BIASES[..])
        } else {
            let routed = RoutedExperts::load_interleaved(loader, EXPERTS.fused, self.experts)?;
            (routed, &FUSED_BIASES[..])
        };
        routed.load_biases(loader, biases)?;
        routed.activation =
            Activation::ClampedSwiglu { limit: self.swiglu_limit, sharpness: SWIGLU_SHARPNESS };
        Ok(routed)
    }
}
