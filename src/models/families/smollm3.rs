//! SmolLM3: Llama with no RoPE in some of its layers.

use super::llama::{self, ATTENTION, ENDS};
use super::{Architecture, Definition, Family, ModelType, qwen2};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_LAYERS, ModelConfig, layer_flags};
use crate::layers::{AttentionConfig, Ends};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "smollm3", classes: &["SmolLM3"], read: read_transformers }],
    architectures: &[Architecture { name: "smollm3", marker: None, read: read_gguf }],
    chat: &[qwen2::CHATML],
};
const DEFAULTS: Defaults = Defaults {
    context: 32_768,
    kv_heads: Some(4),
    rope_theta: 2e6,
    tied_head: true,
    ..Defaults::USUAL
};
/// The last layer of each so many has no RoPE. Older GGUFs do not record this.
const INTERVAL: usize = 4;

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let config = transformers::read(fields, &DEFAULTS)?;
    let interval = fields.count("no_rope_layer_interval", MAX_LAYERS)?.unwrap_or(INTERVAL);
    // Despite its name, the list has a 1 for each layer that does rotate.
    let rotates = rotating_layers(fields, "no_rope_layers", interval, config.layers)?;
    Ok(define(config, rotates))
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Adjacent)?;
    let rotates = rotating_layers(&gguf.fields, "attention.rope_pattern", INTERVAL, config.layers)?;
    Ok(define(config, rotates))
}

/// Whether each layer has RoPE: as the list under `key` says, or else by the interval.
fn rotating_layers(
    fields: &Fields,
    key: &str,
    interval: usize,
    layers: usize,
) -> Result<Vec<bool>> {
    let by_interval = || (1..=layers).map(|number| !number.is_multiple_of(interval)).collect();
    Ok(layer_flags(fields, key, layers)?.unwrap_or_else(by_interval))
}

fn define(config: ModelConfig, rotates: Vec<bool>) -> Definition {
    Definition::new(config, move |loader| {
        let ends = Ends::load(loader, &ENDS)?;
        Ok(ends.around(loader.layers(|loader, index| {
            let plain = AttentionConfig::plain(loader.config, index, ATTENTION);
            let rope = plain.rope.filter(|_| rotates[index]);
            llama::layer(loader, AttentionConfig { rope, ..plain })
        })?))
    })
}
