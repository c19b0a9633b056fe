//! Kimi K2: DeepSeek-V3 in other sizes. From K2.5 it is wrapped as `kimi_k25`, beside a vision tower.
//! GGUF calls it `deepseek2`.

use super::{Family, ModelType, deepseek};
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
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: None },
    sampling_without_thinking: Some(SamplingAdvice { temperature: 0.6, top_p: 0.95, top_k: None }),
    ..ChatFormat::COMMON
};
