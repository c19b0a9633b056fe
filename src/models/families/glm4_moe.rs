//! GLM-4.5 to 4.7, and Air: DeepSeek-V3's experts after ordinary attention, in which half of each
//! head rotates. The larger models normalise their queries and keys.

use super::deepseek::{DRAFT_HEAD, MlpDefaults, Mlps};
use super::llama::{ATTENTION, ATTENTION_NORM, ENDS};
use super::qwen3::HEAD_NORMS;
use super::{Architecture, Definition, Family, ModelType};
use crate::config::ModelConfig;
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::layers::{Attention, AttentionConfig, Ends};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, TaggedArguments};
use queuellm_text::{ChatFormat, ReasoningSyntax, SamplingAdvice, Tags};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "glm4_moe", classes: &["Glm4Moe"], read: read_transformers }],
    architectures: &[Architecture { name: "glm4moe", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
/// A turn ends with the token that opens the next one.
pub const CHAT: ChatFormat = ChatFormat {
    signature: &["[gMASK]", "<sop>", "<|assistant|>"],
    end_tokens: &["<|user|>", "<|observation|>", "<|endoftext|>"],
    fallback_template: Some(
        "[gMASK]<sop>{% for m in messages %}\
         {% if m.role == 'assistant' %}<|assistant|>\n<think></think>\n\
         {% elif m.role == 'system' %}<|system|>\n{% else %}<|user|>\n{% endif %}{{ m.content }}\
         {% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
    ),
    // GLM-4.7's template writes the opening tag itself, with no line end before it.
    reasoning: ReasoningSyntax::Tags(Tags { before_open: "\n", ..Tags::BARE_THINK }),
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: None },
    ..ChatFormat::COMMON
};
pub const CALLS: CallSyntax = CallSyntax {
    signature: &[],
    tokens: &[
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ],
    before_name: "",
    after_name: &["\n"],
    arguments: ArgumentSyntax::Tagged(ARGUMENTS),
    after_arguments: &["</tool_call>"],
    ..CallSyntax::HERMES
};
pub const ARGUMENTS: TaggedArguments = TaggedArguments {
    before_key: "<arg_key>",
    after_key: "</arg_key>\n<arg_value>",
    types: None,
    after_value: "</arg_value>",
    gap: "\n",
    has_python_words: false,
};
const DEFAULTS: Defaults = Defaults {
    context: 131_072,
    kv_heads: Some(8),
    norm_eps: 1e-5,
    rotary_fraction: Some(0.5),
    ..Defaults::USUAL
};

const MLP_NORM: Name = ["post_attention_layernorm.weight", "post_attention_norm.weight"];

struct Glm4Moe {
    /// On the queries, the keys and the values.
    has_biases: bool,
    has_head_norms: bool,
    mlps: Mlps,
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let config = transformers::read(fields, &DEFAULTS)?;
    let glm = Glm4Moe {
        has_biases: fields.flag("attention_bias")? == Some(true),
        has_head_norms: fields.flag("use_qk_norm")? == Some(true),
        mlps: Mlps::scored_by_sigmoid(fields, config.layers, &MlpDefaults::USUAL)?,
    };
    glm.define(fields, config)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Halves)?;
    gguf.fields.accept(&["rope.dimension_count"]);
    let glm = Glm4Moe {
        has_biases: gguf.tensors.has("blk.0.attn_q.bias"),
        has_head_norms: gguf.layer_has(0, HEAD_NORMS[0]),
        mlps: Mlps::from_gguf(gguf, config.layers)?,
    };
    glm.define(&gguf.fields, config)
}

impl Glm4Moe {
    fn define(self, fields: &Fields, config: ModelConfig) -> Result<Definition> {
        self.mlps.check(fields)?;
        Ok(Definition::new(config, move |loader| {
            let ends = Ends::load(loader, &ENDS)?;
            let last = loader.config.layers - 1;
            ends.load_draft_head(loader, &DRAFT_HEAD, |loader| self.layer(loader, last));
            Ok(ends.around(loader.layers(|loader, index| self.layer(loader, index))?))
        }))
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let config = loader.config;
        let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let attention = AttentionConfig {
            biases: [self.has_biases, self.has_biases, self.has_biases, false],
            head_norms: self.has_head_norms.then_some(HEAD_NORMS),
            ..AttentionConfig::plain(config, index, ATTENTION)
        };
        let attention = Attention::load(loader, attention)?;
        let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
        let mlp = self.mlps.load(loader, index)?;
        Ok(Box::new(move |pass| {
            pass.norm(RESIDUAL, attention_norm, HIDDEN);
            attention.forward(pass, HIDDEN)?;
            pass.add(RESIDUAL, HIDDEN);

            pass.norm(RESIDUAL, mlp_norm, HIDDEN);
            mlp.add_to_residual(pass, HIDDEN)
        }))
    }
}
