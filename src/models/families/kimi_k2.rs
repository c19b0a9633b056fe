//! Kimi K2: DeepSeek-V3 in other sizes. From K2.5 it is wrapped as `kimi_k25`, beside a vision tower.
//! GGUF calls it `deepseek2`.

use super::{Family, ModelType, deepseek};
use queuellm_text::calls::{ArgumentSyntax, CallIds, CallSyntax};
use queuellm_text::{ChatFormat, ReasoningSyntax, SamplingAdvice, Tags};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "kimi_k2",
        classes: &["DeepseekV3", "KimiK2"],
        read: deepseek::read_v3,
    }],
    architectures: &[],
    chat: &[CHAT],
};
pub const CHAT: ChatFormat = ChatFormat {
    signature: &["<|im_user|>", "<|im_assistant|>", "<|im_middle|>"],
    end_tokens: &["<|im_end|>", "[EOS]", "[EOT]"],
    fallback_template: Some(
        "{% for m in messages %}\
         {% if m.role == 'user' %}<|im_user|>{% elif m.role == 'assistant' %}<|im_assistant|>\
         {% else %}<|im_system|>{% endif %}{{ m.name or m.role }}<|im_middle|>{{ m.content }}<|im_end|>\
         {% endfor %}{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}",
    ),
    reasoning: ReasoningSyntax::Tags(Tags::BARE_THINK),
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: None },
    sampling_without_thinking: Some(SamplingAdvice { temperature: 0.6, top_p: 0.95, top_k: None }),
    ..ChatFormat::COMMON
};
const CALLS: CallSyntax = CallSyntax {
    signature: &["<|tool_calls_section_begin|>"],
    tokens: &[
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ],
    open: &["<|tool_calls_section_begin|>"],
    before_name: "<|tool_call_begin|>functions.",
    after_name: &[":{index}<|tool_call_argument_begin|>"],
    arguments: ArgumentSyntax::FlexibleJson,
    after_arguments: &["<|tool_call_end|>"],
    close: "<|tool_calls_section_end|>",
    ids: CallIds::Numbered,
    ..CallSyntax::EMPTY
};
