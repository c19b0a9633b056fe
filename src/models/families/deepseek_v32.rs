//! DeepSeek-V3.2: V3 with an indexer in every layer, which selects the tokens that attention sees.

use super::deepseek::{self, MlpDefaults, Mlps};
use super::llama::{ATTENTION_NORM, ENDS, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::Gguf;
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_CONTEXT, MAX_HEAD_DIM, MAX_HEADS, ModelConfig};
use crate::layers::{
    Ends, Indexer, IndexerConfig, IndexerNames, LatentAttention, LatentConfig, Mlp,
};
use crate::loader::{Loader, Name};
use crate::pass::{HIDDEN, Layer, RESIDUAL, Sparse};
use queuellm_backend::Activation;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::calls::{CallSyntax, Instructions};
use queuellm_text::{ChatFormat, ReasoningSyntax, SamplingAdvice, Tags};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "deepseek_v32",
        classes: &["DeepseekV32"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "deepseek32", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
/// V3.2 ships a Python script in place of a template. It thinks only when it is asked to.
const CHAT: ChatFormat = ChatFormat {
    signature: &["<｜User｜>", "<｜Assistant｜>", "｜DSML｜"],
    fallback_template: Some(
        "{% set last = namespace(user=0) %}\
         {% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}\
         {% endfor %}{{ bos_token }}{% for m in messages %}\
         {% set after_result = not loop.first and loop.previtem.role == 'tool' %}\
         {% if m.role == 'assistant' %}{{ '\n\n' if after_result else '<｜Assistant｜>' }}\
         {% if tools and enable_thinking is true and loop.index > last.user %}\
         <think>{{ m.reasoning_content }}{% endif %}</think>{{ m.content }}<｜end▁of▁sentence｜>\
         {% elif m.role == 'tool' %}{{ '' if after_result else '\n\n<function_results>' }}\n\
         <result>{{ m.content }}</result>\
         {{ '\n</function_results>' if loop.last or loop.nextitem.role != 'tool' }}\
         {% elif m.role == 'system' %}{{ m.content }}{% else %}<｜User｜>{{ m.content }}{% endif %}\
         {% endfor %}{% if add_generation_prompt %}\
         {{ '\n\n' if messages[-1].role == 'tool' else '<｜Assistant｜>' }}\
         {{ '<think>' if enable_thinking is true else '</think>' }}{% endif %}",
    ),
    reasoning: ReasoningSyntax::Tags(Tags::BARE_THINK),
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: None },
    ..deepseek::CHAT
};
/// V4's under another name. The instructions are those of DeepSeek's encoder.
const CALLS: CallSyntax = CallSyntax {
    open: &["\n\n<｜DSML｜function_calls>", "<｜DSML｜function_calls>"],
    close: "\n</｜DSML｜function_calls>",
    instructions: Some(Instructions {
        before: "## Tools\n\nYou have access to a set of tools you can use to answer the user's question.\n\
            You can invoke functions by writing a \"<｜DSML｜function_calls>\" block like the following as \
            part of your reply to the user:\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"$FUNCTION_NAME\">\n\
            <｜DSML｜parameter name=\"$PARAMETER_NAME\" string=\"true|false\">$PARAMETER_VALUE\
            </｜DSML｜parameter>\n...\n</｜DSML｜invoke>\n<｜DSML｜invoke name=\"$FUNCTION_NAME2\">\n...\n\
            </｜DSML｜invoke>\n</｜DSML｜function_calls>\n\nString and scalar parameters should be specified \
            as is without any escaping or quotes, while lists and objects should use JSON format. The \
            \"string\" attribute should be set to \"true\" for string type parameters and \"false\" for \
            other types (numbers, booleans, arrays, objects).\n\nIf the thinking_mode is enabled, then \
            after function results you should strongly consider outputting a thinking block. Here is an \
            example:\n\n<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n\n<function_results>\n...\n\
            </function_results>\n\n<think>...thinking about results</think>\n\n\
            Here are the functions available in JSONSchema format:\n<functions>\n",
        entry: "{json}\n",
        after: "</functions>\n",
    }),
    ..super::deepseek_v4::CALLS
};
const DEFAULTS: Defaults = Defaults { context: 163_840, ignores_head_dim: true, ..Defaults::USUAL };
const MLPS: MlpDefaults =
    MlpDefaults { dense_layers: 3, shared_experts: 1, scale: 2.5, groups: [8, 4] };
/// Its heads rotate by halves, unlike attention's.
pub const INDEXER: IndexerConfig = IndexerConfig {
    heads: 64,
    head_dim: 128,
    tokens: 2048,
    pool: None,
    pairing: Some(RopePairing::Halves),
};

pub const INDEXER_NAMES: IndexerNames = IndexerNames {
    queries: ["self_attn.indexer.wq_b.weight", "indexer.attn_q_b.weight"],
    key: ["self_attn.indexer.wk.weight", "indexer.attn_k.weight"],
    key_norm: [
        ["self_attn.indexer.k_norm.weight", "indexer.k_norm.weight"],
        ["self_attn.indexer.k_norm.bias", "indexer.k_norm.bias"],
    ],
    head_weights: ["self_attn.indexer.weights_proj.weight", "indexer.proj.weight"],
    gates: [
        ["self_attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate.weight"],
        ["self_attn.indexer.index_kpool_compress_ape", "indexer_compressor_ape.weight"],
    ],
};
/// What all of those names begin with.
const INDEXER_PREFIX: Name = ["self_attn.indexer.", "indexer"];
/// What `layer_types` has called a layer with an indexer.
const SPARSE_KINDS: [&str; 3] =
    ["indexed_attention", "deepseek_sparse_attention", "full_attention"];

/// Latent attention over the tokens that an indexer selects.
pub struct SparseAttention {
    pub latent: LatentConfig,
    pub indexer: IndexerConfig,
    /// The layers that have no indexer, and keep the selection of the last layer that has one.
    pub shared_layers: Vec<usize>,
}

impl SparseAttention {
    /// With an indexer in every layer.
    pub fn from_transformers(
        fields: &Fields,
        config: &ModelConfig,
        latent: LatentConfig,
        defaults: IndexerConfig,
    ) -> Result<Self> {
        let pairing =
            |is_adjacent| if is_adjacent { RopePairing::Adjacent } else { RopePairing::Halves };
        let stated = fields.flag("indexer_rope_interleave")?.map(pairing);
        let indexer = IndexerConfig {
            heads: fields.count("index_n_heads", MAX_HEADS)?.unwrap_or(defaults.heads),
            head_dim: fields.count("index_head_dim", MAX_HEAD_DIM)?.unwrap_or(defaults.head_dim),
            tokens: fields.count("index_topk", MAX_CONTEXT)?.unwrap_or(defaults.tokens),
            pairing: defaults.pairing.map(|usual| stated.unwrap_or(usual)),
            ..defaults
        };
        let latent = deepseek::transformers_latent(fields, config, latent)?;
        Ok(Self { latent, indexer, shared_layers: Vec::new() })
    }

    /// The same from a GGUF.
    pub fn from_gguf(
        fields: &Fields,
        latent: LatentConfig,
        defaults: IndexerConfig,
    ) -> Result<Self> {
        let indexer = IndexerConfig {
            heads: fields.required_count("attention.indexer.head_count", MAX_HEADS)?,
            head_dim: fields.required_count("attention.indexer.key_length", MAX_HEAD_DIM)?,
            tokens: fields.required_count("attention.indexer.top_k", MAX_CONTEXT)?,
            ..defaults
        };
        Ok(Self { latent, indexer, shared_layers: Vec::new() })
    }

    /// Checks the sizes, and gives a model's config the heads that they imply. `first` is the first layer
    /// that attends.
    pub fn apply(
        &self,
        fields: &Fields,
        config: &mut ModelConfig,
        first: Option<usize>,
    ) -> Result<()> {
        if self.latent.query_rank.is_none() {
            return Err(fields.problem("the queries have no bottleneck, which the indexer needs"));
        }
        if let Some(first) = first.filter(|first| self.shared_layers.contains(first)) {
            let what = format_args!(
                "layer {first} shares a selection, but no layer before it has an indexer"
            );
            return Err(fields.problem(what));
        }
        self.latent.apply(fields, config)?;
        self.indexer.check(fields, config)
    }

    pub fn load(&self, loader: &mut Loader, layer: usize) -> Result<LatentAttention> {
        // Layers have no windows, so all have the first one's shape. A draft head follows the last.
        let mut attention = LatentAttention::load(loader, &deepseek::ATTENTION, self.latent, 0)?;
        attention.sparse = Some(Sparse::Tokens { pool: self.indexer.selector().pool });
        match self.latent.query_rank.filter(|_| !self.shared_layers.contains(&layer)) {
            Some(rank) => {
                attention.indexer = Some(Indexer::load(loader, &INDEXER_NAMES, self.indexer, rank)?)
            }
            // Some converters give such a layer a copy of the indexer before it.
            None => loader.discard(INDEXER_PREFIX),
        }
        Ok(attention)
    }
}

/// For each layer in `layer_types`, whether it is of the kind `other` and not sparse attention.
pub fn other_layers(
    fields: &Fields,
    layers: usize,
    other: Option<&str>,
) -> Result<Option<Vec<bool>>> {
    let names = Vec::from_iter(SPARSE_KINDS.into_iter().chain(other));
    let wanted = format!("one of {} for each of {layers} layers", names.join(", "));
    let Some(kinds) = fields.list::<String>("layer_types", &wanted)? else { return Ok(None) };
    match kinds
        .get(..layers)
        .filter(|kinds| kinds.iter().all(|kind| names.contains(&kind.as_str())))
    {
        Some(kinds) => Ok(Some(kinds.iter().map(|kind| Some(kind.as_str()) == other).collect())),
        None => Err(fields.refuse("layer_types", &format!("but must be {wanted}"))),
    }
}

fn read_transformers(fields: &Fields) -> Result<Definition> {
    let config = transformers::read(fields, &DEFAULTS)?;
    let attention = SparseAttention::from_transformers(fields, &config, deepseek::LATENT, INDEXER)?;
    define_transformers(fields, config, attention, &MLPS)
}

/// For a family that is V3.2 with other defaults.
pub fn define_transformers(
    fields: &Fields,
    mut config: ModelConfig,
    attention: SparseAttention,
    mlps: &MlpDefaults,
) -> Result<Definition> {
    config.rope.pairing = RopePairing::Adjacent;
    other_layers(fields, config.layers, None)?;
    let mlps = Mlps::scored_by_sigmoid(fields, config.layers, mlps)?;
    define(fields, config, attention, mlps)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let (config, latent, mlps) = deepseek::gguf_parts(gguf)?;
    define(&gguf.fields, config, SparseAttention::from_gguf(&gguf.fields, latent, INDEXER)?, mlps)
}

pub fn define(
    fields: &Fields,
    mut config: ModelConfig,
    attention: SparseAttention,
    mlps: Mlps,
) -> Result<Definition> {
    attention.apply(fields, &mut config, Some(0))?;
    mlps.check(fields)?;
    Ok(Definition::new(config, move |loader| {
        let ends = Ends::load(loader, &ENDS)?;
        load_draft_head(loader, &ends, &attention, (&mlps, Activation::Silu));
        let load = |loader: &mut Loader, index| {
            layer(attention.load(loader, index)?, mlps.load(loader, index)?, loader)
        };
        Ok(ends.around(loader.layers(load)?))
    }))
}

/// Its layer has an indexer of its own, even where the model's last layer shares a selection.
pub fn load_draft_head(
    loader: &mut Loader,
    ends: &Ends,
    attention: &SparseAttention,
    (mlps, activation): (&Mlps, Activation),
) {
    let layers = loader.config.layers;
    ends.load_draft_head(loader, &deepseek::DRAFT_HEAD, |loader| {
        let attention = attention.load(loader, layers)?;
        layer(attention, mlps.load_with(loader, layers - 1, activation)?, loader)
    });
}

fn layer(attention: LatentAttention, mlp: Mlp, loader: &mut Loader) -> Result<Layer> {
    let hidden = loader.config.hidden;
    let attention_norm = loader.norm(ATTENTION_NORM, hidden)?;
    let mlp_norm = loader.norm(MLP_NORM, hidden)?;
    Ok(Box::new(move |pass| {
        pass.norm(RESIDUAL, attention_norm, HIDDEN);
        attention.forward(pass, HIDDEN)?;
        pass.add(RESIDUAL, HIDDEN);

        pass.norm(RESIDUAL, mlp_norm, HIDDEN);
        mlp.add_to_residual(pass, HIDDEN)
    }))
}
