//! DeepSeek-V4 Flash and Pro: attention over compressed KV, a residual of several streams, and experts
//! in every layer, which in the first few a table chooses by token.

mod draft_head;

use super::llama::ENDS;
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{
    MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, ModelConfig, RopeConfig, RopeSettings, Scaling,
};
use crate::layers::{
    CompressedAttention, CompressedConfig, CompressedNames, Compression, CompressorNames, Ends,
    ExpertNames, Experts, ExpertsConfig, FeedForward, HyperConnection, Mlp, OwnEntries, Scoring,
};
use crate::loader::{Loader, Name};
use crate::pass::{COLLAPSED, HIDDEN, Layer, Mixture, Network};
use queuellm_backend::{Activation, AttentionShape, MOST_STREAMS, Sinkhorn};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format, RopePairing};
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, Instructions, TaggedArguments, TypeNames};
use queuellm_text::{ChatFormat, ReasoningSyntax, SamplingAdvice, Tags};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType { name: "deepseek_v4", classes: &["DeepseekV4"], read: read_folder }],
    architectures: &[Architecture { name: "deepseek4", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
/// Every turn of the assistant begins by opening its reasoning or by closing it.
pub const CHAT: ChatFormat = ChatFormat {
    signature: &["<｜User｜>", "<｜Assistant｜>", "｜DSML｜"],
    end_tokens: &["<｜end▁of▁sentence｜>"],
    fallback_template: Some(
        "{{ bos_token }}\
         {{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n\n') }}\
         {% for m in messages if m.role != 'system' %}\
         {% if m.role == 'assistant' %}\
         <｜Assistant｜>{% if tools and thinking %}<think>{{ m.reasoning_content }}{% endif %}\
         </think>{{ m.content }}<｜end▁of▁sentence｜>\
         {% else %}{{ '<｜User｜>' if loop.first or loop.previtem.role == 'assistant' else '\n\n' }}\
         {% if m.role == 'tool' %}<tool_result>{{ m.content }}</tool_result>\
         {% else %}{{ m.content }}{% endif %}{% endif %}{% endfor %}\
         {% if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}{% endif %}",
    ),
    reasoning: ReasoningSyntax::Tags(Tags::BARE_THINK),
    efforts: &["medium", "high", "max"],
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 1.0, top_k: None },
    ..ChatFormat::COMMON
};
/// Those of DeepSeek's encoder, with `$space` before each tag's name.
#[rustfmt::skip]
macro_rules! dsml_instructions {
    ($space:literal, $calls:literal) => {
        Instructions {
            before: concat!(
                "## Tools\n\nYou have access to a set of tools to help answer the user's question. You can ",
                "invoke tools by writing a \"<｜DSML｜", $space, $calls, ">\" block like the following:\n\n",
                "<｜DSML｜", $space, $calls, ">\n<｜DSML｜", $space, "invoke name=\"$TOOL_NAME\">\n",
                "<｜DSML｜", $space, "parameter name=\"$PARAMETER_NAME\" string=\"true|false\">",
                "$PARAMETER_VALUE</｜DSML｜", $space, "parameter>\n...\n</｜DSML｜", $space, "invoke>\n",
                "<｜DSML｜", $space, "invoke name=\"$TOOL_NAME2\">\n...\n</｜DSML｜", $space, "invoke>\n",
                "</｜DSML｜", $space, $calls, ">\n\nString parameters should be specified as is and set ",
                "`string=\"true\"`. For all other types (numbers, booleans, arrays, objects), pass the value ",
                "in JSON format and set `string=\"false\"`.\n\nIf thinking_mode is enabled (triggered by ",
                "<think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool ",
                "calls or final response.\n\nOtherwise, output directly after </think> with tool calls or ",
                "final response.\n\n### Available Tool Schemas\n\n",
            ),
            entry: "{json}\n",
            after: "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke \
                tool calls.\n",
        }
    };
}
pub(super) use dsml_instructions;
pub const CALLS: CallSyntax = CallSyntax {
    tokens: &["｜DSML｜"],
    open: &["\n\n<｜DSML｜tool_calls>", "<｜DSML｜tool_calls>"],
    before_name: "\n<｜DSML｜invoke name=\"",
    after_name: &["\">\n"],
    arguments: ArgumentSyntax::Tagged(ARGUMENTS),
    // With no arguments there is an empty line.
    after_arguments: &["</｜DSML｜invoke>", "\n</｜DSML｜invoke>"],
    close: "\n</｜DSML｜tool_calls>",
    instructions: Some(dsml_instructions!("", "tool_calls")),
    ..CallSyntax::EMPTY
};
pub const ARGUMENTS: TaggedArguments = TaggedArguments {
    before_key: "<｜DSML｜parameter name=\"",
    after_key: "\" string=\"",
    types: Some(TypeNames { string: "true", others: ["false"; 5], end: "\">" }),
    after_value: "</｜DSML｜parameter>",
    gap: "\n",
    has_python_words: false,
};

pub const ATTENTION: CompressedNames = CompressedNames {
    q_a_proj: ["attn.wq_a.weight", "attn_q_a.weight"],
    q_a_norm: ["attn.q_norm.weight", "attn_q_a_norm.weight"],
    q_b_proj: ["attn.wq_b.weight", "attn_q_b.weight"],
    kv_proj: ["attn.wkv.weight", "attn_kv.weight"],
    kv_norm: ["attn.kv_norm.weight", "attn_kv_a_norm.weight"],
    sinks: ["attn.attn_sink", "attn_sinks.weight"],
    o_a_proj: ["attn.wo_a.weight", "attn_output_a.weight"],
    o_b_proj: ["attn.wo_b.weight", "attn_output_b.weight"],
    compressor: CompressorNames {
        values: ["attn.compressor.wkv.weight", "attn_compressor_kv.weight"],
        gates: ["attn.compressor.wgate.weight", "attn_compressor_gate.weight"],
        bias: ["attn.compressor.ape", "attn_compressor_ape.weight"],
        norm: ["attn.compressor.norm.weight", "attn_compressor_norm.weight"],
    },
    index_compressor: CompressorNames {
        values: ["attn.indexer.compressor.wkv.weight", "indexer_compressor_kv.weight"],
        gates: ["attn.indexer.compressor.wgate.weight", "indexer_compressor_gate.weight"],
        bias: ["attn.indexer.compressor.ape", "indexer_compressor_ape.weight"],
        norm: ["attn.indexer.compressor.norm.weight", "indexer_compressor_norm.weight"],
    },
    index_queries: ["attn.indexer.wq_b.weight", "indexer.attn_q_b.weight"],
    index_weights: ["attn.indexer.weights_proj.weight", "indexer.proj.weight"],
};
pub const ATTENTION_NORM: Name = ["attn_norm.weight", "attn_norm.weight"];
pub const MLP_NORM: Name = ["ffn_norm.weight", "ffn_norm.weight"];
/// Each hyper-connection's projection, biases and scales.
pub const ATTENTION_CONNECTION: [Name; 3] = [
    ["hc_attn_fn", "hc_attn_fn.weight"],
    ["hc_attn_base", "hc_attn_base.weight"],
    ["hc_attn_scale", "hc_attn_scale.weight"],
];
pub const MLP_CONNECTION: [Name; 3] = [
    ["hc_ffn_fn", "hc_ffn_fn.weight"],
    ["hc_ffn_base", "hc_ffn_base.weight"],
    ["hc_ffn_scale", "hc_ffn_scale.weight"],
];
const LAST_CONNECTION: [Name; 3] = [
    ["model.hc_head_fn", "output_hc_fn.weight"],
    ["model.hc_head_base", "output_hc_base.weight"],
    ["model.hc_head_scale", "output_hc_scale.weight"],
];
const EXPERTS: ExpertNames = ExpertNames {
    router: ["ffn.gate.weight", "ffn_gate_inp.weight"],
    fused: [
        ["ffn.experts.gate_up_proj", "ffn_gate_up_exps.weight"],
        ["ffn.experts.down_proj", "ffn_down_exps.weight"],
    ],
    stacked: [
        ["ffn.switch_mlp.gate_proj.weight", "ffn_gate_exps.weight"],
        ["ffn.switch_mlp.up_proj.weight", "ffn_up_exps.weight"],
        ["ffn.switch_mlp.down_proj.weight", "ffn_down_exps.weight"],
    ],
    apart: Some([
        "ffn.experts.{}.w1.weight",
        "ffn.experts.{}.w3.weight",
        "ffn.experts.{}.w2.weight",
    ]),
};
const SHARED_EXPERT: [Name; 3] = [
    ["ffn.shared_experts.w1.weight", "ffn_gate_shexp.weight"],
    ["ffn.shared_experts.w3.weight", "ffn_up_shexp.weight"],
    ["ffn.shared_experts.w2.weight", "ffn_down_shexp.weight"],
];
const ROUTER_BIAS: Name = ["ffn.gate.bias", "exp_probs_b.bias"];
const IMAGE_ROUTER_BIAS: Name = ["ffn.gate.bias_vl", "exp_probs_b_vl.bias"];
const EXPERT_TABLE: Name = ["ffn.gate.tid2eid", "ffn_gate_tid2eid.weight"];
const VISION: [&str; 3] = ["model.vision.", "model.aligner.", "model.image_"];

/// What transformers and MLX call parts of a tensor's name, and what DeepSeek does. They apply in order.
const RENAMINGS: [(&str, &str); 29] = [
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".hc_head.hc_", ".hc_head_"),
    (".hc_head.", ".hc_head_"),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".position_bias", ".ape"),
    (".q_a_proj.", ".wq_a."),
    (".q_a_norm.", ".q_norm."),
    (".q_b_proj.", ".wq_b."),
    (".kv_proj.", ".wkv."),
    (".k_proj.", ".wk."),
    (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."),
    (".sinks", ".attn_sink"),
    (".e_score_correction_bias", ".bias"),
    (".experts.switch_mlp.", ".switch_mlp."),
    (".shared_experts.gate_proj.", ".shared_experts.w1."),
    (".shared_experts.up_proj.", ".shared_experts.w3."),
    (".shared_experts.down_proj.", ".shared_experts.w2."),
    // transformers saves the first under this name, as it undoes its renaming of a compressor's norm.
    (".attn.norm.", ".attn.kv_norm."),
    ("model.embed.", "model.embed_tokens."),
];

const WINDOWED: &str = "sliding_attention";
const INDEXED: &str = "compressed_sparse_attention";
const HEAVILY_COMPRESSED: &str = "heavily_compressed_attention";
/// The tokens in a pool of those two kinds. A list of ratios tells the kinds by them.
const POOLS: [usize; 2] = [4, 128];
const MOST_ITERATIONS: usize = 1 << 10;
pub const MOST_KEPT: usize = 1 << 16;
/// `expert_gating_func` in a GGUF.
const SQRT_SOFTPLUS: usize = 4;

/// The sizes that a config may leave out.
pub struct Sizes {
    pub defaults: Defaults,
    pub attention: CompressedConfig,
}

pub const FLASH: Sizes = Sizes {
    defaults: Defaults {
        context: 1 << 20,
        heads: Some(64),
        vocab: Some(129_280),
        kv_heads: Some(1),
        head_dim: Some(512),
        rotary_fraction: Some(0.125),
        ropes_by_layer_type: true,
        has_dense_layers: false,
        ..Defaults::USUAL
    },
    attention: CompressedConfig {
        query_rank: 1024,
        output_groups: 8,
        output_rank: 1024,
        index_heads: 64,
        index_dim: 128,
        keep: 512,
    },
};

/// What all layers have in common, in V4 and in V4.1. The config's own RoPE is that of compressed layers.
pub struct Common {
    pub attention: CompressedConfig,
    pub connections: Sinkhorn,
    window_rope: RopeConfig,
    pub experts: ExpertsConfig,
    /// The limits of each layer's routed experts and of its shared one. Zero is none.
    limits: Vec<[f32; 2]>,
}

struct DeepseekV4 {
    common: Common,
    compression: Vec<Option<Compression>>,
    is_hashed: Vec<bool>,
}

fn read_folder(fields: &Fields) -> Result<Definition> {
    let (config, common) = Common::from_transformers(fields, &FLASH)?;
    let layers = config.layers;
    let listed = transformers::layer_kinds(fields, "mlp_layer_types", ["moe", "hash_moe"], layers)?;
    let hashed = fields.whole("num_hash_layers", MAX_LAYERS)?.unwrap_or(3);
    let is_hashed = listed.unwrap_or_else(|| (0..layers).map(|layer| layer < hashed).collect());
    Ok(DeepseekV4 { common, compression: compression(fields, layers)?, is_hashed }.define(config))
}

fn compression(fields: &Fields, layers: usize) -> Result<Vec<Option<Compression>>> {
    let (rates, mut pools) = (fields.nested("compress_rates")?, POOLS);
    let keys = [(INDEXED, "compress_rate_csa"), (HEAVILY_COMPRESSED, "compress_rate_hca")];
    for (pool, (kind, own_key)) in pools.iter_mut().zip(keys) {
        for (fields, key) in rates.iter().map(|rates| (rates, kind)).chain([(fields, own_key)]) {
            *pool = fields.count(key, POOLS[1])?.unwrap_or(*pool);
            if !pool.is_power_of_two() || *pool == 1 {
                return Err(fields.refuse(key, "but must be a power of two from 2 to 128"));
            }
        }
    }
    let kinds = [WINDOWED, INDEXED, HEAVILY_COMPRESSED];
    let wanted = format!("one of {} for each of {layers} layers", kinds.join(", "));
    let Some(names) = fields.list::<String>("layer_types", &wanted)? else {
        return by_ratio(fields, "compress_ratios", layers, pools);
    };
    let of_layer = |layer: usize| {
        let kind = kinds.iter().position(|kind| names.get(layer).is_some_and(|name| name == kind));
        let kind =
            kind.ok_or_else(|| fields.refuse("layer_types", &format!("but must be {wanted}")));
        kind.map(|kind| of_kind(kind, pools))
    };
    (0..layers).map(of_layer).collect()
}

/// Kinds are counted as a window alone, an indexed layer, and a heavily compressed one.
fn of_kind(kind: usize, pools: [usize; 2]) -> Option<Compression> {
    Some(Compression { pool: pools[kind.checked_sub(1)?], is_indexed: kind == 1 })
}

fn by_ratio(
    fields: &Fields,
    key: &str,
    layers: usize,
    pools: [usize; 2],
) -> Result<Vec<Option<Compression>>> {
    let known = [0, POOLS[0], POOLS[1]];
    Ok(ratio_kinds(fields, key, layers, known)?.into_iter().map(|it| of_kind(it, pools)).collect())
}

/// For each layer, which of the `known` ratios the list under `key` gives it.
pub fn ratio_kinds(
    fields: &Fields,
    key: &str,
    layers: usize,
    known: [usize; 3],
) -> Result<Vec<usize>> {
    let wanted = format!("one of {known:?} for each of {layers} layers");
    let ratios = fields.list::<usize>(key, &wanted)?.ok_or_else(|| fields.missing(key))?;
    let kind = |layer: usize| known.iter().position(|ratio| Some(ratio) == ratios.get(layer));
    let kinds = Option::from_iter((0..layers).map(kind));
    kinds.ok_or_else(|| fields.refuse(key, &format!("but must be {wanted}")))
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let (config, common) = Common::from_gguf(gguf)?;
    let (fields, layers) = (&gguf.fields, config.layers);
    let compression = by_ratio(fields, "attention.compress_ratios", layers, POOLS)?;
    let hashed = fields.whole("hash_layer_count", MAX_LAYERS)?.unwrap_or(0);
    let is_hashed = (0..layers).map(|layer| layer < hashed).collect();
    Ok(DeepseekV4 { common, compression, is_hashed }.define(config))
}

/// YaRN does not scale what it rotates here.
fn as_compressed(rope: &mut RopeConfig) {
    if let Scaling::Yarn(yarn) = &mut rope.scaling {
        yarn.magnitude = 1.0;
    }
    rope.pairing = RopePairing::Adjacent;
}

impl Common {
    pub fn from_transformers(fields: &Fields, sizes: &Sizes) -> Result<(ModelConfig, Self)> {
        let mut config = transformers::read(fields, &sizes.defaults)?;
        let window = transformers::sliding_window(fields, Some(128))?;
        config.windows.fill(window);
        let by_type = fields.nested("rope_parameters")?.map(|types| types.nested("compress"));
        match by_type.transpose()?.flatten() {
            Some(own) => own.require_one("attention_factor")?,
            None => {
                config.rope.theta = fields.positive("compress_rope_theta")?.unwrap_or(160_000.0);
                for key in ["rope_scaling", "rope_parameters"] {
                    fields.nested(key)?.map_or(Ok(()), |it| it.require_one("attention_factor"))?;
                }
            }
        }
        if fields.get("partial_rotary_factor").is_none() {
            let dims = fields.count("qk_rope_head_dim", MAX_HEAD_DIM)?;
            config.rope.dims = dims.unwrap_or(config.rope.dims);
        }
        as_compressed(&mut config.rope);
        let near = RopeSettings::new(sizes.defaults.rope_theta, sizes.defaults.rotary_fraction);
        let RopeSettings { theta, scaling, .. } =
            near.read_sliding(fields, config.context, "rope_theta")?;
        let unscaled = RopeConfig::unscaled(config.rope.dims, theta, RopePairing::Adjacent);

        fields.choice("scoring_func", &["sqrtsoftplus"])?;
        fields.choice("topk_method", &["noaux_tc"])?;
        fields.require_one("n_shared_experts")?;
        fields.require_one("gate_temp")?;
        if fields.flag("norm_topk_prob")? == Some(false) {
            let why = "which is not supported, since this model's implementations disagree on it";
            return Err(fields.refuse("norm_topk_prob", why));
        }
        let width = fields.required_count("moe_intermediate_size", MAX_WIDTH)?;
        let counts = ["n_routed_experts", "num_local_experts"];
        let size = |key, max, default| fields.count(key, max).map(|it| it.unwrap_or(default));
        let usual = sizes.attention;
        let limit = fields.number("swiglu_limit", "0 or more", |limit| limit >= 0.0)?;
        let common = Self {
            attention: CompressedConfig {
                query_rank: size("q_lora_rank", MAX_WIDTH, usual.query_rank)?,
                output_groups: size("o_groups", MAX_HEADS, usual.output_groups)?,
                output_rank: size("o_lora_rank", MAX_WIDTH, usual.output_rank)?,
                index_heads: size("index_n_heads", MAX_HEADS, usual.index_heads)?,
                index_dim: size("index_head_dim", MAX_HEAD_DIM, usual.index_dim)?,
                keep: size("index_topk", MOST_KEPT, usual.keep)?,
            },
            connections: Sinkhorn {
                streams: size("hc_mult", MOST_STREAMS, 4)?,
                iterations: size("hc_sinkhorn_iters", MOST_ITERATIONS, 20)?,
                eps: fields.positive("hc_eps")?.unwrap_or(1e-6),
            },
            window_rope: RopeConfig { scaling, ..unscaled },
            experts: ExpertsConfig {
                scoring: Scoring::SqrtSoftplus,
                scale: fields.positive("routed_scaling_factor")?.unwrap_or(1.5),
                ..ExpertsConfig::from_transformers(fields, &counts, width)?
            },
            limits: vec![[limit.unwrap_or(10.0); 2]; config.layers],
        };
        common.check(fields, &config, ["sliding_window", "num_key_value_heads"])?;
        Ok((config, common))
    }

    pub fn from_gguf(gguf: &mut Gguf) -> Result<(ModelConfig, Self)> {
        let mut config = gguf::read(gguf, RopePairing::Adjacent)?;
        let (fields, layers) = (&gguf.fields, config.layers);
        // The first has been read. The second is the width of all streams together.
        fields.accept(&["rope.dimension_count", "embedding_length_out"]);
        let window_rope =
            RopeConfig::unscaled(config.rope.dims, config.rope.theta, RopePairing::Adjacent);
        config.rope.theta = fields.required_positive("attention.compress_rope_freq_base")?;
        as_compressed(&mut config.rope);

        if fields.whole("expert_gating_func", u32::MAX as usize)? != Some(SQRT_SOFTPLUS) {
            let why = "but only 4 (the square root of softplus) is supported in this architecture";
            return Err(fields.refuse("expert_gating_func", why));
        }
        fields.require_one("expert_shared_count")?;
        let routed = limits(fields, "swiglu_clamp_exp", layers)?;
        let routed = routed.ok_or_else(|| fields.missing("swiglu_clamp_exp"))?;
        let shared =
            limits(fields, "swiglu_clamp_shexp", layers)?.unwrap_or_else(|| routed.clone());
        let width = fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
        let common = Self {
            attention: CompressedConfig {
                query_rank: fields.required_count("attention.q_lora_rank", MAX_WIDTH)?,
                output_groups: fields.required_count("attention.output_group_count", MAX_HEADS)?,
                output_rank: fields.required_count("attention.output_lora_rank", MAX_WIDTH)?,
                index_heads: fields.required_count("attention.indexer.head_count", MAX_HEADS)?,
                index_dim: fields.required_count("attention.indexer.key_length", MAX_HEAD_DIM)?,
                keep: fields.required_count("attention.indexer.top_k", MOST_KEPT)?,
            },
            connections: Sinkhorn {
                streams: fields.required_count("hyper_connection.count", MOST_STREAMS)?,
                iterations: fields
                    .required_count("hyper_connection.sinkhorn_iterations", MOST_ITERATIONS)?,
                eps: fields.required_positive("hyper_connection.epsilon")?,
            },
            window_rope,
            experts: ExpertsConfig {
                scoring: Scoring::SqrtSoftplus,
                normalise: fields.flag("expert_weights_norm")?.unwrap_or(true),
                scale: fields.required_positive("expert_weights_scale")?,
                ..ExpertsConfig::from_gguf(fields, width)?
            },
            limits: routed.into_iter().zip(shared).map(Into::into).collect(),
        };
        common.check(fields, &config, ["attention.sliding_window", gguf::KV_HEADS])?;
        Ok((config, common))
    }

    /// The keys are those of the window and of the number of key-value heads.
    fn check(&self, fields: &Fields, config: &ModelConfig, keys: [&str; 2]) -> Result<()> {
        let CompressedConfig { output_groups, output_rank, index_dim, .. } = self.attention;
        let (heads, rotary) = (config.heads, config.rope.dims);
        if config.windows[0].is_none() {
            return Err(fields.refuse(keys[0], "but every layer of this architecture has a window"));
        }
        if config.kv_heads != 1 {
            return Err(fields.refuse(keys[1], "but all heads of this architecture share one key"));
        }
        let problem = if !heads.is_multiple_of(output_groups) {
            format!("{heads} attention heads cannot form {output_groups} equal groups")
        } else if output_groups * output_rank > MAX_WIDTH {
            format!("the groups of heads project to more than {MAX_WIDTH} values")
        } else if index_dim < rotary {
            format!("{rotary} values of a head rotate, but an indexer's head has only {index_dim}")
        } else {
            config.check_layer(fields, config.attention_shape(0), &self.window_rope)?;
            return self.experts.check(fields, config.layers);
        };
        Err(fields.problem(problem))
    }

    /// Gives a folder's tensors DeepSeek's names, under `model.`, and drops those for images.
    pub fn prepare(loader: &mut Loader) -> Result<()> {
        if loader.format == Format::Transformers {
            loader.rename(usual_name)?;
            VISION.into_iter().for_each(|prefix| loader.discard([prefix, ""]));
        }
        Ok(())
    }

    /// A layer's sizes, its shape and its RoPE.
    pub fn attention_of<'a>(
        &'a self,
        config: &'a ModelConfig,
        is_compressed: bool,
    ) -> (CompressedConfig, AttentionShape, &'a RopeConfig) {
        let window = config.windows[0].map(|window| window.min(config.context));
        let rope = if is_compressed { &config.rope } else { &self.window_rope };
        (self.attention, AttentionShape { window, ..config.attention_shape(0) }, rope)
    }

    pub fn mixture(&self, loader: &mut Loader, layer: usize, is_hashed: bool) -> Result<Mixture> {
        let ExpertsConfig { count, used, width, .. } = self.experts;
        let [routed, shared] = self.limits[layer].map(|limit| match limit > 0.0 {
            true => Activation::ClampedSilu { limit },
            false => Activation::Silu,
        });
        let mut experts = Experts::load(loader, &EXPERTS, self.experts)?;
        experts.routed.activation = routed;
        let unclamped = FeedForward::load(loader, SHARED_EXPERT, width)?;
        experts.shared = Some(FeedForward { activation: shared, ..unclamped });
        // In a model that takes images, a layer with a table has biases too, which only images use.
        loader.discard(IMAGE_ROUTER_BIAS);
        if is_hashed {
            loader.discard(ROUTER_BIAS);
            experts.table = Some(loader.integers(EXPERT_TABLE, &[loader.config.vocab, used])?);
        } else {
            experts.bias = Some(loader.tensor(ROUTER_BIAS, &[count])?);
        }
        Ok(loader.mixture(experts))
    }
}

/// A number for each layer, or one for all.
fn limits(fields: &Fields, key: &str, layers: usize) -> Result<Option<Vec<f32>>> {
    if !fields.get(key).is_some_and(|value| value.is_array()) {
        return Ok(fields.number(key, "0 or more", |it| it >= 0.0)?.map(|it| vec![it; layers]));
    }
    let wanted = format!("a number for each of {layers} layers");
    let limits = fields.list::<f32>(key, &wanted)?.unwrap_or_default();
    let own = limits.get(..layers).map(<[f32]>::to_vec);
    own.map(Some).ok_or_else(|| fields.refuse(key, &format!("but must be {wanted}")))
}

fn usual_name(name: String) -> String {
    let mut name = match name.as_str() {
        "head.weight" | "model.head.weight" => return ENDS.head[0].to_owned(),
        _ if ["model.", "lm_head.", "mtp."].iter().any(|it| name.starts_with(it)) => name,
        _ => format!("model.{name}"),
    };
    for (other, own) in RENAMINGS {
        if name.contains(other) {
            name = name.replace(other, own);
        }
    }
    name
}

impl DeepseekV4 {
    fn define(self, config: ModelConfig) -> Definition {
        Definition::new(config, move |loader| self.load(loader))
    }

    fn load(&self, loader: &mut Loader) -> Result<Network> {
        Common::prepare(loader)?;
        let (ends, shape) = (Ends::load(loader, &ENDS)?, self.common.connections);
        let collapse = HyperConnection::load_last(loader, LAST_CONNECTION, shape)?;
        let layers = loader.layers(|loader, index| self.layer(loader, index))?;
        let after_last = loader.config.layers;
        draft_head::load(loader, &ends, shape, |loader| self.layer(loader, after_last));
        Ok(ends.around_streams(layers, shape.streams, collapse))
    }

    /// The layer after the last is the draft head's, which has no entries and no table.
    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let (Self { common, .. }, config) = (self, loader.config);
        let compression = self.compression.get(index).copied().flatten();
        let (sizes, shape, rope) = common.attention_of(config, compression.is_some());
        let around_attention =
            HyperConnection::load(loader, ATTENTION_CONNECTION, common.connections)?;
        let attention_norm = loader.norm(ATTENTION_NORM, config.hidden)?;
        let mut attention = CompressedAttention::load(loader, &ATTENTION, (sizes, shape, rope))?;
        attention.q_norm = Some(loader.unweighted_norm(config.head_dim));
        if let Some(compression) = compression {
            let entries = OwnEntries::load(loader, &ATTENTION, (sizes, rope), compression)?;
            attention.entries = Some(Box::new(entries));
        }
        let around_mlp = HyperConnection::load(loader, MLP_CONNECTION, common.connections)?;
        let mlp_norm = loader.norm(MLP_NORM, config.hidden)?;
        let is_hashed = self.is_hashed.get(index) == Some(&true);
        let mlp = Mlp::Routed(common.mixture(loader, index.min(config.layers - 1), is_hashed)?);
        Ok(Box::new(move |pass| {
            around_attention.read(pass)?;
            pass.norm(COLLAPSED, attention_norm, HIDDEN);
            attention.forward(pass, HIDDEN)?;
            around_attention.write(pass, HIDDEN);

            around_mlp.read(pass)?;
            pass.norm(COLLAPSED, mlp_norm, HIDDEN);
            let result = mlp.forward(pass, HIDDEN)?;
            around_mlp.write(pass, result);
            Ok(())
        }))
    }
}
