//! Qwen2: Llama with biases on its queries, keys and values, and a window in some of its layers.

use super::llama::{self, ATTENTION, ENDS};
use super::{Architecture, Definition, Family, ModelType};
use crate::config::MAX_LAYERS;
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::layers::{AttentionConfig, Ends};
use crate::loader::Loader;
use crate::pass::Network;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, TaggedArguments};
use queuellm_text::{ChatFormat, SamplingAdvice};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "qwen2", classes: &["Qwen2"], read: read_transformers }],
    architectures: &[Architecture { name: "qwen2", marker: None, read: read_gguf }],
    chat: &[CHATML],
};
pub const CHATML: ChatFormat = ChatFormat {
    signature: &["<|im_start|>"],
    end_tokens: &["<|im_end|>", "<|endoftext|>"],
    fallback_template: Some(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
         {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ),
    calls: &[CallSyntax::HERMES, XML_CALLS],
    sampling: SamplingAdvice { temperature: 0.6, top_p: 0.95, top_k: Some(20) },
    sampling_without_thinking: Some(SamplingAdvice {
        temperature: 0.7,
        top_p: 0.8,
        top_k: Some(20),
    }),
    ..ChatFormat::COMMON
};
/// From Qwen3-Coder and Qwen3.5 on.
pub const XML_CALLS: CallSyntax = CallSyntax {
    signature: &["<tool_call>", "<function="],
    after_text: "\n\n",
    before_name: "\n<function=",
    after_name: &[">\n"],
    arguments: ArgumentSyntax::Tagged(XML_ARGUMENTS),
    after_arguments: &["</function>\n</tool_call>"],
    ..CallSyntax::HERMES
};
pub const XML_ARGUMENTS: TaggedArguments = TaggedArguments {
    before_key: "<parameter=",
    after_key: ">\n",
    types: None,
    after_value: "\n</parameter>",
    gap: "\n",
    has_python_words: true,
};
pub const DEFAULTS: Defaults = Defaults { context: 32_768, kv_heads: Some(32), ..Defaults::USUAL };

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let mut config = transformers::read(fields, &DEFAULTS)?;
    config.windows = windows(fields, config.layers)?;
    // The biases are there whatever these say.
    fields.accept(&["attention_bias", "qkv_bias"]);
    Ok(Definition::new(config, load))
}

/// Most configs state a window, and leave it switched off.
pub fn window(fields: &Fields) -> Result<Option<usize>> {
    let is_on = fields.flag("use_sliding_window")? == Some(true);
    Ok(transformers::sliding_window(fields, Some(4096))?.filter(|_| is_on))
}

pub fn windows(fields: &Fields, layers: usize) -> Result<Vec<Option<usize>>> {
    let Some(window) = window(fields)? else { return Ok(vec![None; layers]) };
    // Despite its name, this counts the layers that have no window.
    let full = fields.whole("max_window_layers", MAX_LAYERS)?.unwrap_or(28);
    transformers::windows_by_layer(fields, layers, window, |layer| layer >= full)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    // Some files set this, though the model has no such thing.
    gguf.fields.accept(&["use_parallel_residual"]);
    Ok(Definition::new(gguf::read(gguf, RopePairing::Halves)?, load))
}

fn load(loader: &mut Loader) -> Result<Network> {
    let ends = Ends::load(loader, &ENDS)?;
    Ok(ends.around(loader.layers(|loader, index| {
        let plain = AttentionConfig::plain(loader.config, index, ATTENTION);
        llama::layer(loader, AttentionConfig { biases: [true, true, true, false], ..plain })
    })?))
}
