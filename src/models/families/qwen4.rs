//! Qwen3.8-Flash-Next and Qwen4: Qwen3.5 with gated hyper-connections in place of its norms, an indexer
//! that selects pools of keys for attention, and, beside experts, layers that consult an n-gram table.

mod head_input;
mod ngram_layers;

use self::ngram_layers::NgramLayers;
use super::llama::ENDS;
use super::qwen3_next::{self, Hybrid};
use super::{Architecture, Definition, Family, ModelType, qwen2, qwen3_5};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH, ModelConfig};
use crate::layers::{Ends, GatedConnection, GatedNames, GatedShape};
use crate::loader::{Loader, Name};
use crate::pass::{COLLAPSED, HIDDEN, INDEX, Layer, Network, Pooling, RESIDUAL, Sparse};
use queuellm_backend::{Activation, MOST_STREAMS};
use queuellm_base::error::Result;
use queuellm_cache::Selector;
use queuellm_formats::{Fields, Format, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "qwen4_exp", classes: SPARSE, read: read_sparse },
        ModelType { name: "qwen4_exp_text", classes: SPARSE, read: read_sparse },
        ModelType { name: "qwen4_moe", classes: SPARSE, read: read_sparse },
        ModelType { name: "qwen4_moe_text", classes: SPARSE, read: read_sparse },
        ModelType { name: "qwen4", classes: DENSE, read: read_dense },
        ModelType { name: "qwen4_text", classes: DENSE, read: read_dense },
    ],
    architectures: &[Architecture { name: "qwen4exp", marker: None, read: read_gguf }],
    chat: &[qwen2::CHATML],
};
const SPARSE: &[&str] = &["Qwen4Exp", "Qwen4ExpText", "Qwen4Moe", "Qwen4MoeText"];
const DENSE: &[&str] = &["Qwen4", "Qwen4Text"];

/// The most tokens in one of the indexer's pools.
const MAX_POOL: usize = 32;
/// All but the first name a layer that attends through its indexer.
const LAYER_KINDS: [&str; 4] =
    ["linear_attention", "full_attention", "indexed_attention", "qwen_sparse_attention"];

/// What the names of each hyper-connection's tensors begin with.
const MIXER_CONNECTION: Name = ["attn_hyper_connection", "hc_attn"];
const MLP_CONNECTION: Name = ["mlp_hyper_connection", "hc_ffn"];
const HEAD_CONNECTION: Name = ["model.hyper_connection_mixer", "output_hc"];
const DRAFT_CONNECTION: Name = ["hyper_connection_mixer", "nextn.hc_head"];
/// A folder has the indexer's queries and then its key in one tensor.
const INDEX_PROJECTIONS: [Name; 2] = [
    ["self_attn.indexer.index_qk_proj.weight", "indexer.q_proj.weight"],
    ["", "indexer.k_proj.weight"],
];
const INDEX_NORMS: [Name; 2] = [
    ["self_attn.indexer.q_layernorm.weight", "indexer.q_norm.weight"],
    ["self_attn.indexer.k_layernorm.weight", "indexer.k_norm.weight"],
];

struct Qwen4 {
    hybrid: Hybrid,
    /// Of a recurrent layer's output gate.
    gate: Activation,
    connections: GatedShape,
    indexer: IndexerShape,
    ngrams: Option<NgramLayers>,
}

#[derive(Clone, Copy)]
struct IndexerShape {
    heads: usize,
    head_dim: usize,
    /// The tokens in a pool, and in all the pools that are selected.
    pool: usize,
    budget: usize,
}

fn read_dense(fields: &Fields) -> Result<Definition> {
    read_transformers(fields, &qwen3_next::DEFAULTS, false)
}

fn read_sparse(fields: &Fields) -> Result<Definition> {
    read_transformers(fields, &Defaults { has_dense_layers: false, ..qwen3_next::DEFAULTS }, true)
}

fn read_transformers(
    fields: &Fields,
    defaults: &Defaults,
    has_experts: bool,
) -> Result<Definition> {
    let config = transformers::read(fields, defaults)?;
    let mut hybrid = Hybrid::with_layers(
        fields,
        config.layers,
        recurrent_layers(fields, config.layers)?,
        has_experts,
    )?;
    hybrid.projections = &qwen3_5::PROJECTIONS;
    let size = |key, max, default| fields.count(key, max).map(|size| size.unwrap_or(default));
    fields.require_one("indexer_kv_heads")?;
    let qwen4 = Qwen4 {
        hybrid,
        gate: match fields.choice("output_gate_type", &["silu", "sigmoid"])? {
            "sigmoid" => Activation::Sigmoid,
            _ => Activation::Silu,
        },
        connections: GatedShape {
            streams: size("hc_count", MOST_STREAMS, 4)?,
            rank: size("hc_lowrank", MAX_WIDTH, 320)?,
        },
        indexer: IndexerShape {
            heads: size("indexer_n_heads", MAX_HEADS, if has_experts { 4 } else { 16 })?,
            head_dim: size("indexer_head_dim", MAX_HEAD_DIM, 256)?,
            pool: size("indexer_compress_ratio", MAX_POOL, 4)?,
            budget: size("indexer_budget", MAX_CONTEXT, 2048)?,
        },
        ngrams: if has_experts { NgramLayers::from_transformers(fields, &config)? } else { None },
    };
    qwen4.define(fields, config)
}

fn recurrent_layers(fields: &Fields, layers: usize) -> Result<Option<Vec<bool>>> {
    let wanted = format!("a list of {layers} layers, each linear_attention or full_attention");
    let Some(kinds) = fields.list::<String>("layer_types", &wanted)? else { return Ok(None) };
    match kinds.get(..layers).filter(|kinds| kinds.iter().all(|it| LAYER_KINDS.contains(&&**it))) {
        Some(kinds) => Ok(Some(kinds.iter().map(|kind| kind == LAYER_KINDS[0]).collect())),
        None => Err(fields.refuse("layer_types", &format!("but must be {wanted}"))),
    }
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Halves)?;
    let mut hybrid = Hybrid::from_gguf(gguf, config.layers, true)?;
    // The converter reorders the value heads.
    (hybrid.projections, hybrid.shape.tiled_keys) = (&qwen3_5::PROJECTIONS, true);
    let fields = &gguf.fields;
    // These share the pairs among an image's axes, which are all equal for text.
    fields.accept(&["rope.dimension_sections"]);

    const POOLS: &str = "attention.compress_ratios";
    let pools = gguf::by_layer(fields, POOLS, config.layers, MAX_POOL)?
        .ok_or_else(|| fields.missing(POOLS))?;
    let pool = pools.iter().copied().fold(1, usize::max);
    if pools
        .iter()
        .zip(&hybrid.is_recurrent)
        .any(|(&own, &is_recurrent)| !is_recurrent && own != pool)
    {
        return Err(
            fields.refuse(POOLS, "but every layer that attends must have the same, above 0")
        );
    }
    let qwen4 = Qwen4 {
        hybrid,
        // The file does not say, and llama.cpp has no other.
        gate: Activation::Sigmoid,
        connections: GatedShape {
            streams: fields.required_count("hyper_connection.count", MOST_STREAMS)?,
            rank: fields.required_count("hyper_connection.low_rank", MAX_WIDTH)?,
        },
        indexer: IndexerShape {
            heads: fields.required_count("attention.indexer.head_count", MAX_HEADS)?,
            head_dim: fields.required_count("attention.indexer.key_length", MAX_HEAD_DIM)?,
            pool,
            budget: fields.required_count("attention.indexer.top_k", MAX_CONTEXT)?,
        },
        ngrams: NgramLayers::from_gguf(fields, &config)?,
    };
    qwen4.define(fields, config)
}

fn chain(first: Layer, second: Layer) -> Layer {
    Box::new(move |pass| first(pass).and_then(|()| second(pass)))
}

impl Qwen4 {
    fn define(self, fields: &Fields, config: ModelConfig) -> Result<Definition> {
        self.hybrid.check(fields)?;
        let IndexerShape { head_dim, pool, budget, .. } = self.indexer;
        if !budget.is_multiple_of(pool) {
            return Err(fields.problem(format_args!(
                "the indexer keeps {budget} tokens, which are not whole pools of {pool}"
            )));
        }
        if config.rope.dims > head_dim {
            let dims = config.rope.dims;
            return Err(fields.problem(format_args!(
                "{dims} values of a head rotate, but the indexer's has {head_dim}"
            )));
        }
        if let Some(ngrams) = &self.ngrams {
            ngrams.check(fields, self.connections.streams * config.hidden, self.hybrid.shape)?;
        }
        Ok(Definition::new(config, move |loader| self.load(loader)))
    }

    fn load(&self, loader: &mut Loader) -> Result<Network> {
        // Norms multiply by 1 + w. The converters of llama.cpp and mlx-lm have added the one, and that
        // of mlx-vlm has not. Only mlx-lm's folders lack this tensor.
        let injection = format!("{}.block_inject_weight.weight", MIXER_CONNECTION[0]);
        let is_as_published = loader.format == Format::Transformers
            && loader.in_layer(0, |loader| loader.has([&injection, ""]));
        loader.norm_offset = f32::from(is_as_published);

        let ends = Ends::load_without_norm(loader, &ENDS)?;
        if let Some(like) = self.hybrid.is_recurrent.iter().rposition(|&it| !it) {
            let marker = (Some("mtp."), head_input::EMBEDDING_NORM);
            loader.draft_head(marker, ends.shared(), |loader, shared| {
                let input = head_input::load(loader, self.connections.streams)?;
                let blocks = loader.within(Some("mtp.layers.0."), |it| self.blocks(it, like))?;
                let ends = Ends::of_draft_head(shared, None);
                self.network(loader, ends, vec![chain(input, blocks)], DRAFT_CONNECTION)
            });
        }
        let layers = loader.layers(|loader, index| self.layer(loader, index))?;
        self.network(loader, ends, layers, HEAD_CONNECTION)
    }

    /// The output matrix reads the residual through the connection that is named `last`.
    fn network(
        &self,
        loader: &mut Loader,
        ends: Ends,
        layers: Vec<Layer>,
        last: Name,
    ) -> Result<Network> {
        let last = self.connection(loader, last, false)?;
        let collapse: Layer = Box::new(move |pass| last.read(pass, HIDDEN));
        Ok(ends.around_streams(layers, self.connections.streams, collapse))
    }

    fn connection(
        &self,
        loader: &mut Loader,
        [folder, gguf]: Name,
        writes: bool,
    ) -> Result<GatedConnection> {
        let names = [
            ["hc_norm", "norm"],
            ["input_mix_weight_down", "down"],
            ["input_mix_weight_up", "up"],
            ["block_inject_weight", "inject"],
            ["input_mix_weight_down", "down_inject"],
        ]
        .map(|[own, short]| [format!("{folder}.{own}.weight"), format!("{gguf}_{short}.weight")]);
        let [norm, down, up, injection, joined] = names.each_ref().map(|[a, b]| [&**a, &**b]);
        let names = GatedNames { norm, down, up, injection: writes.then_some(injection), joined };
        GatedConnection::load(loader, &names, self.connections)
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let (streams, page) = (self.connections.streams, self.hybrid.shape);
        let ngrams = self.ngrams.as_ref().map(|it| it.load(loader, index, streams, page));
        Ok(match (ngrams.transpose()?.flatten(), self.blocks(loader, index)?) {
            (Some(ngrams), blocks) => chain(ngrams, blocks),
            (None, blocks) => blocks,
        })
    }

    /// A layer's mixer and its feed-forward.
    fn blocks(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let around_mixer = self.connection(loader, MIXER_CONNECTION, true)?;
        let mixer: Layer = if self.hybrid.is_recurrent[index] {
            let delta_net = self.hybrid.delta_net(loader, self.gate)?;
            Box::new(move |pass| delta_net.forward(pass, COLLAPSED))
        } else {
            self.indexed_attention(loader, index)?
        };
        let around_mlp = self.connection(loader, MLP_CONNECTION, true)?;
        let mlp = self.hybrid.mlp(loader, index)?;
        Ok(Box::new(move |pass| {
            around_mixer.read(pass, RESIDUAL)?;
            mixer(pass)?;
            around_mixer.write(pass, COLLAPSED);

            around_mlp.read(pass, RESIDUAL)?;
            mlp.forward(pass, COLLAPSED).map(|result| around_mlp.write(pass, result))
        }))
    }

    /// A pool's key is the mean of its tokens', normalised, and rotated by its first position.
    fn indexed_attention(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let IndexerShape { heads, head_dim, pool, budget } = self.indexer;
        let (config, queries) = (loader.config, heads * head_dim);
        let [q_name, k_name] = INDEX_PROJECTIONS;
        let [q_proj, k_proj] = if loader.is_named(k_name) {
            [
                loader.matrix(q_name, &[queries, config.hidden])?,
                loader.matrix(k_name, &[head_dim, config.hidden])?,
            ]
        } else {
            let both = loader.tensor(q_name, &[queries + head_dim, config.hidden])?;
            [0..queries, queries..both.rows].map(|rows| loader.weight(both.slice(rows)))
        };
        let [q_norm, k_norm] =
            [loader.norm(INDEX_NORMS[0], head_dim)?, loader.norm(INDEX_NORMS[1], head_dim)?];
        let rope = loader.rope(&config.rope, head_dim);
        let pool_rope = loader.lagged(rope, pool - 1);
        let attention = self.hybrid.attention(loader, index)?;
        Ok(Box::new(move |pass| {
            let [spare, keys, q] = INDEX;
            pass.project(COLLAPSED, &[(q_proj, spare), (k_proj, keys)])?;
            pass.norm(spare, q_norm, q);
            pass.rope(q, rope);
            pass.pool(Pooling { tokens: pool, overlaps: false, bias: None }, keys, None, spare)?;
            pass.norm(spare, k_norm, keys);
            pass.rope(keys, pool_rope);
            pass.select(Selector { heads, pool, keep: budget / pool }, q, keys, None)?;
            attention.forward_to(pass, COLLAPSED, Some(Sparse::Tokens { pool }))
        }))
    }
}
