//! GLM-5 to 5.3: DeepSeek-V3.2 with other defaults. From 5.2 on, three layers in four have no indexer,
//! and attend to the tokens that the last one selected.

use serde_json::Value;

use super::deepseek::{self, MlpDefaults};
use super::deepseek_v32::{self, SparseAttention};
use super::{Architecture, Definition, Family, ModelType, glm4_moe_lite};
use crate::config::gguf::Gguf;
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_LAYERS, layer_flags};
use crate::layers::{IndexerConfig, LatentConfig};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "glm_moe_dsa",
        classes: &["GlmMoeDsa"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "glm-dsa", marker: None, read: read_gguf }],
    chat: glm4_moe_lite::FAMILY.chat,
};
const DEFAULTS: Defaults =
    Defaults { context: 202_752, norm_eps: 1e-5, ignores_head_dim: true, ..Defaults::USUAL };
const LATENT: LatentConfig =
    LatentConfig { query_rank: Some(2048), plain: 192, value: 256, ..deepseek::LATENT };
pub const MLPS: MlpDefaults = MlpDefaults { dense_layers: 3, scale: 2.5, ..MlpDefaults::USUAL };
pub const INDEXER: IndexerConfig =
    IndexerConfig { heads: 32, pairing: Some(RopePairing::Adjacent), ..deepseek_v32::INDEXER };
/// The first GGUFs of GLM-5.2 do not say which layers share. They are known by their context.
const CONTEXT_OF_5_2: usize = 1 << 20;
const SCHEDULE_OF_5_2: Schedule = Schedule { first_layers: 3, period: 4 };

/// The first layers all have an indexer, and after them the last of each period.
struct Schedule {
    first_layers: usize,
    period: usize,
}

impl Schedule {
    fn shares(&self, layer: usize) -> bool {
        !(layer + 1).saturating_sub(self.first_layers).is_multiple_of(self.period)
    }
}

fn marked(flags: impl IntoIterator<Item = bool>) -> Vec<usize> {
    flags.into_iter().enumerate().filter_map(|(layer, flag)| flag.then_some(layer)).collect()
}

/// The layers with no indexer, from a list, a pattern of letters or a schedule.
pub fn shared_layers(fields: &Fields, layers: usize) -> Result<Vec<usize>> {
    const PATTERN: &str = "index_topk_pattern";
    let listed = |key| transformers::layer_kinds(fields, key, ["full", "shared"], layers);
    if let Some(shares) = listed("indexer_types")? {
        return Ok(marked(shares));
    }
    if let Some(letters) = fields.get(PATTERN).and_then(Value::as_str) {
        let letters = letters.as_bytes().get(..layers);
        let letters = letters.filter(|letters| letters.iter().all(|letter| b"FS".contains(letter)));
        let why = format!("but must have F or S for each of {layers} layers");
        let letters = letters.ok_or_else(|| fields.refuse(PATTERN, &why))?;
        return Ok(marked(letters.iter().map(|&letter| letter == b'S')));
    }
    let schedule = Schedule {
        first_layers: fields.whole("index_skip_topk_offset", MAX_LAYERS)?.unwrap_or(2),
        period: fields.whole("index_topk_freq", MAX_LAYERS)?.unwrap_or(1).max(1),
    };
    Ok(marked(
        listed(PATTERN)?.unwrap_or_else(|| (0..layers).map(|it| schedule.shares(it)).collect()),
    ))
}

/// The same, if a GGUF lists them.
pub fn gguf_shared_layers(fields: &Fields, layers: usize) -> Result<Option<Vec<usize>>> {
    let has_indexer = layer_flags(fields, "attention.indexer.types", layers)?;
    Ok(has_indexer.map(|flags| marked(flags.into_iter().map(|has| !has))))
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let config = transformers::read(fields, &DEFAULTS)?;
    let mut attention = SparseAttention::from_transformers(fields, &config, LATENT, INDEXER)?;
    attention.shared_layers = shared_layers(fields, config.layers)?;
    deepseek_v32::define_transformers(fields, config, attention, &MLPS)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let (config, latent, mlps) = deepseek::gguf_parts(gguf)?;
    let mut attention = SparseAttention::from_gguf(&gguf.fields, latent, INDEXER)?;
    let shares = |layer| {
        !gguf.layer_has(layer, deepseek_v32::INDEXER_NAMES.key)
            || config.context >= CONTEXT_OF_5_2 && SCHEDULE_OF_5_2.shares(layer)
    };
    let listed = gguf_shared_layers(&gguf.fields, config.layers)?;
    attention.shared_layers = listed.unwrap_or_else(|| marked((0..config.layers).map(shares)));
    deepseek_v32::define(&gguf.fields, config, attention, mlps)
}

#[test]
fn every_way_to_name_the_shared_layers_gives_the_same() {
    let kinds = ["full", "full", "full", "shared", "shared", "shared", "full", "shared"];
    for keys in [
        serde_json::json!({"indexer_types": kinds, "index_topk_freq": 2}),
        serde_json::json!({"index_topk_pattern": "FFFSSSFS", "index_topk_freq": 2}),
        serde_json::json!({"index_topk_pattern": kinds}),
        serde_json::json!({"index_topk_pattern": null, "index_topk_freq": 4, "index_skip_topk_offset": 3}),
    ] {
        let fields = Fields::new("config.json".as_ref(), "", keys.as_object().unwrap());
        assert_eq!(shared_layers(&fields, 8).unwrap(), [3, 4, 5, 7], "{keys}");
    }
}
