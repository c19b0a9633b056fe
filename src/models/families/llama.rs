//! Llama, and Mistral, which adds a sliding window. GGUF calls both `llama`.
//!
//! Most later families keep Llama's names for the tensors that they share with it.

use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{ModelConfig, RopeConfig};
use crate::layers::{Attention, AttentionConfig, EndNames, Ends, FeedForward};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, Network, RESIDUAL};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::calls::{CallIds, CallPosition, CallSyntax};
use queuellm_text::{ChatFormat, ReasoningSyntax, SamplingAdvice, Tags};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "llama", classes: CLASSES, read: read_llama },
        ModelType { name: "mistral", classes: CLASSES, read: read_mistral },
    ],
    architectures: &[Architecture { name: "llama", marker: None, read: read_gguf }],
    chat: &[MAGISTRAL],
};
/// Mistral's reasoning, and both makers' calls. There is no fallback template: a Llama without one is
/// a base model.
const MAGISTRAL: ChatFormat = ChatFormat {
    reasoning: ReasoningSyntax::Tags(Tags {
        open: "[THINK]",
        close: "[/THINK]",
        ..Tags::BARE_THINK
    }),
    calls: &[LLAMA_CALLS, MISTRAL_CALLS, LISTED_CALLS],
    sampling: SamplingAdvice { temperature: 0.7, top_p: 0.95, top_k: None },
    ..ChatFormat::COMMON
};
/// From Llama 3.1 on.
const LLAMA_CALLS: CallSyntax = CallSyntax {
    position: CallPosition::WholeAnswer,
    open: &["{\"name\": \"", "{\"type\": \"function\", \"name\": \""],
    after_name: &["\", \"parameters\": "],
    after_arguments: &["}"],
    separator: None,
    ..CallSyntax::EMPTY
};
/// From Mistral Small 3.2 on.
const MISTRAL_CALLS: CallSyntax = CallSyntax {
    signature: &["[TOOL_CALLS]", "[ARGS]"],
    tokens: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    other_tokens: &["[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"],
    open: &["[TOOL_CALLS]"],
    after_name: &["[ARGS]", "[CALL_ID]{id}[ARGS]"],
    separator: Some("[TOOL_CALLS]"),
    ids: CallIds::Short,
    ..CallSyntax::EMPTY
};
/// Mistral's earlier models write a JSON list.
pub const LISTED_CALLS: CallSyntax = CallSyntax {
    signature: &["[TOOL_CALLS]"],
    open: &["[TOOL_CALLS][", "[TOOL_CALLS] ["],
    before_name: "{\"name\": \"",
    after_name: &["\", \"arguments\": "],
    after_arguments: &["}", ", \"id\": \"{id}\"}"],
    separator: Some(", "),
    close: "]",
    ..MISTRAL_CALLS
};
const CLASSES: &[&str] = &["Llama", "LLaMA", "Mistral"];
const MISTRAL_WINDOW: usize = 4096;

pub const ENDS: EndNames = EndNames {
    embedding: ["model.embed_tokens.weight", "token_embd.weight"],
    norm: ["model.norm.weight", "output_norm.weight"],
    head: ["lm_head.weight", "output.weight"],
};
pub const ATTENTION_NORM: Name = ["input_layernorm.weight", "attn_norm.weight"];
pub const ATTENTION: [Name; 4] = [
    ["self_attn.q_proj.weight", "attn_q.weight"],
    ["self_attn.k_proj.weight", "attn_k.weight"],
    ["self_attn.v_proj.weight", "attn_v.weight"],
    ["self_attn.o_proj.weight", "attn_output.weight"],
];
pub const MLP_NORM: Name = ["post_attention_layernorm.weight", "ffn_norm.weight"];
pub const MLP: [Name; 3] = [
    ["mlp.gate_proj.weight", "ffn_gate.weight"],
    ["mlp.up_proj.weight", "ffn_up.weight"],
    ["mlp.down_proj.weight", "ffn_down.weight"],
];

fn read_llama(fields: &Fields) -> Result<Definition> {
    Ok(Definition::new(transformers::read(fields, &Defaults::USUAL)?, load))
}

fn read_mistral(fields: &Fields) -> Result<Definition> {
    let defaults = Defaults { context: 131_072, kv_heads: Some(8), ..Defaults::USUAL };
    let mut config = transformers::read(fields, &defaults)?;
    config.windows.fill(transformers::sliding_window(fields, Some(MISTRAL_WINDOW))?);
    Ok(Definition::new(config, load))
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    // The converter reorders the rows of each head.
    let mut config = gguf::read(gguf, RopePairing::Adjacent)?;
    if lacks_its_window(gguf, &config) {
        config.windows.fill(Some(MISTRAL_WINDOW));
        config.correction = Some(format!("window{MISTRAL_WINDOW}"));
    }
    Ok(Definition::new(config, load))
}

/// llama.cpp's converter leaves out the sliding window of Mistral-7B-v0.1 and of the models made from
/// it, whatever their depth. Later Mistrals and Llama 3 have the same widths and no window, but a
/// larger RoPE base.
fn lacks_its_window(gguf: &Gguf, config: &ModelConfig) -> bool {
    let ModelConfig { hidden, feed_forward, heads, kv_heads, head_dim, .. } = *config;
    let plain = RopeConfig::unscaled(head_dim, 10_000.0, config.rope.pairing);
    gguf.tokenizer == Some("llama")
        && [hidden, feed_forward, heads, kv_heads, head_dim] == [4096, 14336, 32, 8, 128]
        && config.rope.table().frequencies == plain.table().frequencies
        && config.context > MISTRAL_WINDOW
        && !gguf.fields.mentions("attention.sliding_window")
}

fn load(loader: &mut Loader) -> Result<Network> {
    let ends = Ends::load(loader, &ENDS)?;
    Ok(ends.around(loader.layers(|loader, index| {
        layer(loader, AttentionConfig::plain(loader.config, index, ATTENTION))
    })?))
}

/// Also the layer of families that differ from Llama only in their attention.
pub fn layer(loader: &mut Loader, attention: AttentionConfig) -> Result<Layer> {
    let config = loader.config;
    let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
    let attention = Attention::load(loader, attention)?;
    let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
    let mlp = FeedForward::load(loader, MLP, config.feed_forward)?;
    Ok(Box::new(move |pass| {
        pass.norm(RESIDUAL, attention_norm, HIDDEN);
        attention.forward(pass, HIDDEN)?;
        pass.add(RESIDUAL, HIDDEN);

        pass.norm(RESIDUAL, mlp_norm, HIDDEN);
        mlp.forward(pass, HIDDEN)?;
        pass.add(RESIDUAL, HIDDEN);
        Ok(())
    }))
}
