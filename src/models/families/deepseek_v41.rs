//! DeepSeek-V4.1: V4 with entries and selections that layers share, n-gram tables in place of hash
//! routing, and blocks that read the streams by the weights of the block before.

mod engram;
mod numpy_random;

use self::engram::Engrams;
use super::deepseek_v4::{
    self, ATTENTION, ATTENTION_CONNECTION, ATTENTION_NORM, Common, MLP_CONNECTION, MLP_NORM,
    MOST_KEPT, Sizes, ratio_kinds,
};
use super::llama::ENDS;
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::Gguf;
use crate::config::transformers::Defaults;
use crate::config::{MAX_LAYERS, ModelConfig};
use crate::layers::{
    CompressedAttention, CompressedConfig, Ends, HyperConnection, Mlp, SharedEntries, Sharing,
};
use crate::loader::{Loader, Name};
use crate::pass::{COLLAPSED, HIDDEN, Layer, Network, RESIDUAL, STREAM_WEIGHTS};
use queuellm_backend::HeadPart;
use queuellm_base::error::Result;
use queuellm_cache::Candidates;
use queuellm_formats::Fields;
use queuellm_text::ChatFormat;
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, Instructions, TaggedArguments};

const CLASSES: &[&str] = &["DeepseekV41"];
pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "deepseek_v41", classes: CLASSES, read: read_folder },
        ModelType { name: "deepseek_v41_text", classes: CLASSES, read: read_folder },
    ],
    architectures: &[Architecture { name: "deepseek41", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
/// V4's, with a token before system messages. Reasoning is asked for with the maker's usual effort.
const CHAT: ChatFormat = ChatFormat {
    signature: &["<｜User｜>", "<｜Assistant｜>", "｜DSML｜", "<｜System｜>"],
    fallback_template: Some(
        "{{ bos_token }}{% if thinking %}<｜System｜>Reasoning Effort: \
         {{ {'low': 50, 'high': 75, 'max': 100}.get(reasoning_effort or 'high', reasoning_effort) }} \
         (range 1-100, the higher the value, the more thorough the reasoning){{ '\n\n' }}{% endif %}\
         {% for m in messages %}\
         {% if m.role == 'system' %}{{ '' if loop.first and thinking else '<｜System｜>' }}{{ m.content }}\
         {% elif m.role == 'assistant' %}\
         <｜Assistant｜>{% if tools and thinking %}<think>{{ m.reasoning_content }}{% endif %}\
         </think>{{ m.content }}<｜end▁of▁sentence｜>\
         {% else %}\
         {{ '<｜User｜>' if loop.first or loop.previtem.role in ['system', 'assistant'] else '\n\n' }}\
         {% if m.role == 'tool' %}<tool_result>{{ m.content }}</tool_result>\
         {% else %}{{ m.content }}{% endif %}{% endif %}{% endfor %}\
         {% if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}{% endif %}",
    ),
    efforts: &["low", "high", "max"],
    calls: &[CALLS],
    ..deepseek_v4::CHAT
};
/// V4's, with a space before each tag's name.
const CALLS: CallSyntax = CallSyntax {
    open: &["\n\n<｜DSML｜ calls>", "<｜DSML｜ calls>"],
    before_name: "\n<｜DSML｜ invoke name=\"",
    arguments: ArgumentSyntax::Tagged(TaggedArguments {
        before_key: "<｜DSML｜ parameter name=\"",
        after_value: "</｜DSML｜ parameter>",
        ..deepseek_v4::ARGUMENTS
    }),
    after_arguments: &["</｜DSML｜ invoke>", "\n</｜DSML｜ invoke>"],
    close: "\n</｜DSML｜ calls>",
    instructions: Some(deepseek_v4::dsml_instructions!(" ", "calls")),
    ..deepseek_v4::CALLS
};

/// The projection from an entry to its index key, and that key's norm.
const INDEX_KEY: [Name; 2] = [
    ["attn.indexer.wk.weight", "indexer.attn_k.weight"],
    ["attn.indexer.k_norm.weight", "indexer.k_norm.weight"],
];
const FLASH: Sizes = Sizes {
    defaults: Defaults { norm_eps: 1e-20, ..deepseek_v4::FLASH.defaults },
    attention: CompressedConfig {
        query_rank: 1280,
        index_heads: 32,
        ..deepseek_v4::FLASH.attention
    },
};

/// The keys that say what layers share.
struct SharingKeys {
    ratios: &'static str,
    storing: &'static str,
    selecting: &'static str,
    /// The layer that chooses candidates, how many blocks of them, and the keys in a block.
    candidates: [&'static str; 3],
}

const FOLDER_KEYS: SharingKeys = SharingKeys {
    ratios: "compress_ratios",
    storing: "kv_source_layer_ids",
    selecting: "index_source_layer_ids",
    candidates: ["candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"],
};
const GGUF_KEYS: SharingKeys = SharingKeys {
    ratios: "attention.compress_ratios",
    storing: "attention.kv_source_layers",
    selecting: "attention.indexer.source_layers",
    candidates: [
        "attention.indexer.candidate_source_layer",
        "attention.indexer.candidate_top_k_blocks",
        "attention.indexer.candidate_block_size",
    ],
};

struct DeepseekV41 {
    common: Common,
    /// Unset for a layer that sees only its window.
    sharing: Vec<Option<Sharing>>,
    engrams: Option<Engrams>,
}

fn read_folder(fields: &Fields) -> Result<Definition> {
    let (config, common) = Common::from_transformers(fields, &FLASH)?;
    let engrams = Engrams::from_transformers(fields, &config)?;
    define(fields, &FOLDER_KEYS, (config, common), engrams)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let (config, common) = Common::from_gguf(gguf)?;
    let engrams = Engrams::from_gguf(&gguf.fields, &config)?;
    define(&gguf.fields, &GGUF_KEYS, (config, common), engrams)
}

fn define(
    fields: &Fields,
    keys: &SharingKeys,
    (config, mut common): (ModelConfig, Common),
    engrams: Option<Engrams>,
) -> Result<Definition> {
    common.experts.normalise &= common.experts.used > 1;
    let mut sharing = sharing(fields, keys, config.layers)?;
    choose_candidates(fields, keys.candidates, common.attention.keep, &mut sharing)?;
    let family = DeepseekV41 { common, sharing, engrams };
    Ok(Definition::new(config, move |loader| family.load(loader)))
}

/// A list of some of so many layers, ascending.
fn layer_list(fields: &Fields, key: &str, layers: usize) -> Result<Vec<usize>> {
    let wanted = format!("an ascending list of layers below {layers}");
    let listed = fields.list::<usize>(key, &wanted)?.unwrap_or_default();
    match listed.iter().chain([&layers]).is_sorted_by(|a, b| a < b) {
        true => Ok(listed),
        false => Err(fields.refuse(key, &format!("but must be {wanted}"))),
    }
}

fn sharing(fields: &Fields, keys: &SharingKeys, layers: usize) -> Result<Vec<Option<Sharing>>> {
    let pools = ratio_kinds(fields, keys.ratios, layers, [0, 1, 2])?;
    let storing = layer_list(fields, keys.storing, layers)?;
    let selecting = layer_list(fields, keys.selecting, layers)?;
    let mut stored_pool = None;
    let of_layer = |(layer, pool): (usize, usize)| {
        let [stores, selects] = [&storing, &selecting].map(|it| it.binary_search(&layer).is_ok());
        stored_pool = if stores { Some(pool) } else { stored_pool };
        let (key, why) = match pool {
            0 if !stores && !selects => return Ok(None),
            0 => (keys.ratios, "stores or selects entries, and so needs a ratio"),
            _ if stores && !selects => (keys.selecting, "stores entries, and so must select them"),
            _ if stored_pool != Some(pool) => (keys.storing, "follows no source of its ratio"),
            _ => {
                return Ok(Some(Sharing {
                    pool,
                    stores,
                    selects: selects.then_some(Candidates::All),
                }));
            }
        };
        Err(fields.refuse(key, &format!("but layer {layer} {why}")))
    };
    pools.into_iter().enumerate().map(of_layer).collect()
}

/// Has one layer choose blocks of keys, if the config names one, and later layers select within those.
fn choose_candidates(
    fields: &Fields,
    [source_key, blocks_key, size_key]: [&str; 3],
    selected: usize,
    sharing: &mut [Option<Sharing>],
) -> Result<()> {
    if fields.get(source_key).is_some_and(|source| *source == -1) {
        return Ok(());
    }
    let Some(source) = fields.whole(source_key, MAX_LAYERS)? else { return Ok(()) };
    let blocks = fields.required_count(blocks_key, MOST_KEPT)?;
    let size = fields.required_count(size_key, MOST_KEPT)?;
    // The newest block may have only one key.
    if (blocks - 1) * size + 1 < selected {
        let why = format!("but so many blocks of {size} may not hold {selected} keys to select");
        return Err(fields.refuse(blocks_key, &why));
    }
    let first = sharing.get(source).copied().flatten().filter(|first| first.selects.is_some());
    let first = first.ok_or_else(|| fields.refuse(source_key, "but that layer selects nothing"))?;
    for (distance, layer) in sharing[source..].iter_mut().enumerate() {
        let Some(Sharing { pool, selects: Some(candidates), .. }) = layer else { continue };
        if *pool != first.pool {
            return Err(fields.refuse(source_key, "but a later layer selects at another ratio"));
        }
        *candidates = match distance {
            0 => Candidates::Choose { size, blocks },
            _ => Candidates::Chosen { size },
        };
    }
    Ok(())
}

impl DeepseekV41 {
    fn load(&self, loader: &mut Loader) -> Result<Network> {
        Common::prepare(loader)?;
        let (ends, shape) = (Ends::load(loader, &ENDS)?, self.common.connections);
        let tables = self.engrams.as_ref().map(|engrams| engrams.tables(loader)).transpose()?;
        let layers = loader.layers(|loader, index| {
            let table = tables.iter().flatten().find(|(layer, _)| *layer == index);
            let recall = table.map(|(_, table)| engram::load(loader, table.clone(), shape.streams));
            let (recall, rest) = (recall.transpose()?, self.layer(loader, index)?);
            Ok(Box::new(move |pass| recall.iter().chain([&rest]).try_for_each(|it| it(pass))))
        })?;
        let [first, whole] = first_stream(loader.config, shape.streams);
        let collapse: Layer = Box::new(move |pass| {
            pass.copy_heads(HIDDEN, first, whole, COLLAPSED);
            Ok(())
        });
        // The first block reads the first stream.
        let weights = (0..shape.width()).map(|at| f32::from(at == 0)).collect();
        Ok(Network {
            stream_weights: weights,
            ..ends.around_streams(layers, shape.streams, collapse)
        })
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let (Self { common, .. }, config) = (self, loader.config);
        let (sizes, shape, rope) = common.attention_of(config, self.sharing[index].is_some());
        let around_attention =
            HyperConnection::load(loader, ATTENTION_CONNECTION, common.connections)?;
        let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let mut attention = CompressedAttention::load(loader, &ATTENTION, (sizes, shape, rope))?;
        if let Some(sharing) = self.sharing[index] {
            let entries =
                SharedEntries::load(loader, (&ATTENTION, INDEX_KEY), (sizes, rope), sharing)?;
            attention.entries = Some(Box::new(entries));
        }
        let around_mlp = HyperConnection::load(loader, MLP_CONNECTION, common.connections)?;
        let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
        let mlp = Mlp::Routed(common.mixture(loader, index, false)?);
        let (streams, is_last) = (common.connections.streams, index + 1 == config.layers);
        let [first, whole] = first_stream(config, streams);
        Ok(Box::new(move |pass| {
            around_attention.read_by_earlier_weights(pass)?;
            pass.norm(COLLAPSED, attention_norm, HIDDEN);
            attention.forward(pass, HIDDEN)?;
            around_attention.write(pass, HIDDEN);

            around_mlp.read_by_earlier_weights(pass)?;
            pass.norm(COLLAPSED, mlp_norm, HIDDEN);
            let result = mlp.forward(pass, HIDDEN)?;
            around_mlp.write(pass, result);
            if is_last {
                // The head gets only the residual, so its input is left in the first stream.
                pass.sum_streams(RESIDUAL, streams, Some(STREAM_WEIGHTS), COLLAPSED);
                pass.copy_heads(COLLAPSED, whole, first, RESIDUAL);
            }
            Ok(())
        }))
    }
}

/// A residual's first stream, and one stream by itself.
fn first_stream(config: &ModelConfig, streams: usize) -> [HeadPart; 2] {
    let whole = HeadPart::whole(config.hidden);
    [HeadPart { stride: streams * config.hidden, ..whole }, whole]
}
