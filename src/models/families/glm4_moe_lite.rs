//! GLM-4.7-Flash: DeepSeek-V3 with other defaults. GGUF calls it `deepseek2`.

use super::deepseek::{self, MlpDefaults};
use super::{Definition, Family, ModelType, glm4_moe};
use crate::config::transformers::{self, Defaults};
use crate::layers::LatentConfig;
use queuellm_base::error::Result;
use queuellm_formats::Fields;
use queuellm_text::ChatFormat;
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, TaggedArguments};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "glm4_moe_lite", classes: &["Glm4MoeLite"], read }],
    architectures: &[],
    chat: &[CHAT],
};
const CHAT: ChatFormat = ChatFormat {
    fallback_template: Some(
        "[gMASK]<sop>{% for m in messages %}\
         {% if m.role == 'assistant' %}<|assistant|></think>\
         {% elif m.role == 'system' %}<|system|>{% else %}<|user|>{% endif %}{{ m.content }}\
         {% endfor %}{% if add_generation_prompt %}<|assistant|>\
         {{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}",
    ),
    calls: &[CALLS],
    ..glm4_moe::CHAT
};
/// GLM-4.5's without its line ends.
const CALLS: CallSyntax = CallSyntax {
    signature: &["<tool_call>", "<arg_key>"],
    after_text: "",
    after_name: &[""],
    arguments: ArgumentSyntax::Tagged(TaggedArguments {
        after_key: "</arg_key><arg_value>",
        gap: "",
        ..glm4_moe::ARGUMENTS
    }),
    separator: Some("<tool_call>"),
    ..glm4_moe::CALLS
};
const DEFAULTS: Defaults = Defaults { context: 202_752, norm_eps: 1e-5, ..Defaults::USUAL };
const LATENT: LatentConfig =
    LatentConfig { query_rank: Some(768), plain: 192, value: 256, ..deepseek::LATENT };
const MLPS: MlpDefaults = MlpDefaults { scale: 1.8, ..MlpDefaults::USUAL };

fn read(fields: &Fields) -> Result<Definition> {
    deepseek::read_like_v3(fields, transformers::read(fields, &DEFAULTS)?, LATENT, &MLPS)
}
