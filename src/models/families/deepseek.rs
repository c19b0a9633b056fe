//! DeepSeek-V2 and V3: latent attention, and after a few dense layers a shared expert beside routed
//! ones in groups. V3 scores its experts with a sigmoid and a bias. GGUF calls both `deepseek2`.

use super::llama::{ATTENTION_NORM, ENDS, MLP, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::config::{MAX_EXPERTS, MAX_HEAD_DIM, MAX_LAYERS, MAX_WIDTH, ModelConfig, Scaling};
use crate::layers::{
    DraftHeadNames, Ends, ExpertNames, Experts, ExpertsConfig, FeedForward, LatentAttention,
    LatentConfig, LatentNames, Mlp, Scoring,
};
use crate::loader::{Loader, Name, PREDICTION_NORM};
use crate::pass::{HIDDEN, Layer, Mixture, RESIDUAL};
use queuellm_backend::Activation;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};
use queuellm_text::ChatFormat;
use queuellm_text::calls::{ArgumentSyntax, CallSyntax, Instructions};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "deepseek_v2", classes: &["DeepseekV2"], read: read_v2 },
        ModelType { name: "deepseek_v3", classes: &["DeepseekV3"], read: read_v3 },
    ],
    architectures: &[Architecture { name: "deepseek2", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
pub const CHAT: ChatFormat = ChatFormat {
    signature: &["<｜User｜>", "<｜Assistant｜>"],
    end_tokens: &["<｜end▁of▁sentence｜>"],
    fallback_template: Some(
        "{{ bos_token }}{% for m in messages %}\
         {% if m.role == 'assistant' %}<｜Assistant｜>{{ m.content }}<｜end▁of▁sentence｜>\
         {% elif m.role == 'system' %}{{ m.content }}{% else %}<｜User｜>{{ m.content }}{% endif %}\
         {% endfor %}{% if add_generation_prompt %}<｜Assistant｜>{% endif %}",
    ),
    calls: &[CALLS, FENCED_CALLS],
    ..ChatFormat::COMMON
};
/// V3.1's. Its template shows no tools, so the instructions are those of its model card.
const CALLS: CallSyntax = CallSyntax {
    tokens: &[
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ],
    open: &["<｜tool▁calls▁begin｜>"],
    before_name: "<｜tool▁call▁begin｜>",
    after_name: &["<｜tool▁sep｜>"],
    arguments: ArgumentSyntax::FlexibleJson,
    after_arguments: &["<｜tool▁call▁end｜>"],
    close: "<｜tool▁calls▁end｜>",
    instructions: Some(Instructions {
        before: "## Tools\nYou have access to the following tools:\n",
        entry: "\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n",
        after: "\nIMPORTANT: ALWAYS adhere to this exact format for tool use:\n\
            <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments\
            <｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>\n\nWhere:\n\
            - `tool_call_name` must be an exact match to one of the available tools\n\
            - `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n\
            - For multiple tool calls, chain them directly without separators or spaces",
    }),
    ..CallSyntax::EMPTY
};
/// V3's and R1's.
const FENCED_CALLS: CallSyntax = CallSyntax {
    before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name: &["\n```json\n"],
    after_arguments: &["\n```<｜tool▁call▁end｜>"],
    separator: Some("\n"),
    instructions: None,
    ..CALLS
};

pub const ATTENTION: LatentNames = LatentNames {
    q_proj: ["self_attn.q_proj.weight", "attn_q.weight"],
    q_a_proj: ["self_attn.q_a_proj.weight", "attn_q_a.weight"],
    q_a_norm: ["self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight"],
    q_b_proj: ["self_attn.q_b_proj.weight", "attn_q_b.weight"],
    kv_a_proj: ["self_attn.kv_a_proj_with_mqa.weight", "attn_kv_a_mqa.weight"],
    kv_a_norm: ["self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight"],
    kv_b_proj: ["self_attn.kv_b_proj.weight", "attn_kv_b.weight"],
    // transformers has no names for the halves, so these are MLX's.
    kv_b_halves: [
        ["self_attn.embed_q.weight", "attn_k_b.weight"],
        ["self_attn.unembed_out.weight", "attn_v_b.weight"],
    ],
    o_proj: ["self_attn.o_proj.weight", "attn_output.weight"],
};
pub const EXPERTS: ExpertNames = ExpertNames {
    router: ["mlp.gate.weight", "ffn_gate_inp.weight"],
    fused: [
        ["mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"],
        ["mlp.experts.down_proj", "ffn_down_exps.weight"],
    ],
    stacked: [
        ["mlp.switch_mlp.gate_proj.weight", "ffn_gate_exps.weight"],
        ["mlp.switch_mlp.up_proj.weight", "ffn_up_exps.weight"],
        ["mlp.switch_mlp.down_proj.weight", "ffn_down_exps.weight"],
    ],
    apart: Some([
        "mlp.experts.{}.gate_proj.weight",
        "mlp.experts.{}.up_proj.weight",
        "mlp.experts.{}.down_proj.weight",
    ]),
};
pub const ROUTER_BIAS: Name = ["mlp.gate.e_score_correction_bias", "exp_probs_b.bias"];
pub const SHARED_EXPERT: [Name; 3] = [
    ["mlp.shared_experts.gate_proj.weight", "ffn_gate_shexp.weight"],
    ["mlp.shared_experts.up_proj.weight", "ffn_up_shexp.weight"],
    ["mlp.shared_experts.down_proj.weight", "ffn_down_shexp.weight"],
];
pub const DRAFT_HEAD: DraftHeadNames = DraftHeadNames {
    folder_prefixes: None,
    embedding_norm: PREDICTION_NORM,
    state_norm: ["hnorm.weight", "nextn.hnorm.weight"],
    projection: ["eh_proj.weight", "nextn.eh_proj.weight"],
    last_norm: ["shared_head.norm.weight", "nextn.shared_head_norm.weight"],
};

/// The sizes that a config may leave out. The two norms inside attention never follow the config.
pub const LATENT: LatentConfig = LatentConfig {
    query_rank: Some(1536),
    rank: 512,
    plain: 128,
    rotary: 64,
    value: 128,
    norm_eps: 1e-6,
    has_rope: true,
};
/// Most GGUFs in use are older than the keys for groups. These are the groups, and how many are
/// used, of DeepSeek's models with so many layers and experts: V2 and V2.5, then V3 and R1.
const PUBLISHED_GROUPS: [([usize; 2], [usize; 2]); 2] = [([60, 160], [8, 3]), ([61, 256], [8, 4])];
/// Likewise Kimi K2's, whose YaRN has a `beta_fast` of 1. Files from before that key lack it.
const ABRUPT_YARN: [usize; 2] = [61, 384];

/// The feed-forward of each layer: a dense one, or routed experts beside a shared one.
pub struct Mlps {
    pub experts: ExpertsConfig,
    pub has_experts: Vec<bool>,
    /// How many routed experts the shared one is as wide as.
    pub shared_experts: usize,
}

/// What a family's class in transformers assumes of its feed-forwards.
pub struct MlpDefaults {
    /// How many of the first layers have no experts.
    pub dense_layers: usize,
    pub shared_experts: usize,
    pub scale: f32,
    /// The groups, and how many are used.
    pub groups: [usize; 2],
}

impl MlpDefaults {
    pub const USUAL: Self = Self { dense_layers: 1, shared_experts: 1, scale: 1.0, groups: [1, 1] };
}

fn read_v2(fields: &Fields) -> Result<Definition> {
    let mut config = transformers::read(fields, &Defaults::USUAL)?;
    config.rope.pairing = RopePairing::Adjacent;
    fields.choice("scoring_func", &["softmax"])?;
    if fields.flag("norm_topk_prob")? == Some(true) {
        let why = "which is not supported for deepseek_v2, whose implementations disagree on it";
        return Err(fields.refuse("norm_topk_prob", why));
    }
    let latent = transformers_latent(fields, &config, LATENT)?;
    let defaults = MlpDefaults { dense_layers: 0, shared_experts: 2, ..MlpDefaults::USUAL };
    let mut mlps = Mlps::from_transformers(fields, config.layers, &defaults)?;
    mlps.experts.normalise = false;
    if fields.choice("topk_method", &["greedy", "group_limited_greedy"])? != "greedy" {
        mlps.experts.groups = fields.required_count("n_group", MAX_EXPERTS)?;
        mlps.experts.groups_used = fields.required_count("topk_group", MAX_EXPERTS)?;
    }
    define(fields, config, latent, mlps)
}

pub fn read_v3(fields: &Fields) -> Result<Definition> {
    let config = transformers::read(fields, &Defaults { context: 4096, ..Defaults::USUAL })?;
    let mlps = MlpDefaults { dense_layers: 3, shared_experts: 1, scale: 2.5, groups: [8, 4] };
    read_like_v3(fields, config, LATENT, &mlps)
}

/// For a family that is V3 with other defaults.
pub fn read_like_v3(
    fields: &Fields,
    mut config: ModelConfig,
    latent: LatentConfig,
    mlps: &MlpDefaults,
) -> Result<Definition> {
    if fields.flag("rope_interleave")?.unwrap_or(true) {
        config.rope.pairing = RopePairing::Adjacent;
    }
    let latent = transformers_latent(fields, &config, latent)?;
    let mlps = Mlps::scored_by_sigmoid(fields, config.layers, mlps)?;
    define(fields, config, latent, mlps)
}

pub fn transformers_latent(
    fields: &Fields,
    &ModelConfig { heads, kv_heads, .. }: &ModelConfig,
    defaults: LatentConfig,
) -> Result<LatentConfig> {
    if kv_heads != heads {
        let why = format!("but latent attention has a key for each of its {heads} heads");
        return Err(fields.refuse("num_key_value_heads", &why));
    }
    let size = |key, default| fields.count(key, MAX_HEAD_DIM).map(|n| n.unwrap_or(default));
    let query_rank = fields.whole("q_lora_rank", MAX_WIDTH)?.filter(|&rank| rank > 0);
    Ok(LatentConfig {
        query_rank: if fields.mentions("q_lora_rank") { query_rank } else { defaults.query_rank },
        rank: size("kv_lora_rank", defaults.rank)?,
        plain: size("qk_nope_head_dim", defaults.plain)?,
        rotary: match defaults.rotary {
            0 => fields.whole("qk_rope_head_dim", MAX_HEAD_DIM)?.unwrap_or(0),
            usual => size("qk_rope_head_dim", usual)?,
        },
        value: size("v_head_dim", defaults.value)?,
        ..defaults
    })
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let (config, latent, mlps) = gguf_parts(gguf)?;
    define(&gguf.fields, config, latent, mlps)
}

pub fn gguf_parts(gguf: &mut Gguf) -> Result<(ModelConfig, LatentConfig, Mlps)> {
    let mut config = gguf::read(gguf, RopePairing::Adjacent)?;
    let fields = &gguf.fields;
    // The RoPE scaling has read the first. The others are read only where they apply.
    fields.accept(&[
        "rope.scaling.yarn_log_multiplier",
        "attention.value_length",
        "attention.value_length_mla",
    ]);
    let (latent, mlps) = (gguf_latent(fields)?, Mlps::from_gguf(gguf, config.layers)?);
    if let Scaling::Yarn(yarn) = &mut config.rope.scaling
        && [config.layers, mlps.experts.count] == ABRUPT_YARN
        && !fields.mentions("rope.scaling.yarn_beta_fast")
    {
        yarn.fast = 1.0;
    }
    Ok((config, latent, mlps))
}

pub fn gguf_latent(fields: &Fields) -> Result<LatentConfig> {
    // In newer files the plain keys give the latent's sizes, and a head's have keys of their own.
    let [head_key, value_key] = match fields.whole("attention.key_length_mla", MAX_HEAD_DIM)? {
        None | Some(0) => ["attention.key_length", "attention.value_length"],
        Some(_) => ["attention.key_length_mla", "attention.value_length_mla"],
    };
    let head = fields.required_count(head_key, MAX_HEAD_DIM)?;
    let rotary = fields.whole("rope.dimension_count", MAX_HEAD_DIM)?;
    let rotary = rotary.ok_or_else(|| fields.missing("rope.dimension_count"))?;
    if head <= rotary {
        return Err(fields.refuse(head_key, &format!("but must exceed the {rotary} rotary values")));
    }
    Ok(LatentConfig {
        query_rank: fields.whole("attention.q_lora_rank", MAX_WIDTH)?.filter(|&rank| rank > 0),
        rank: fields.required_count("attention.kv_lora_rank", MAX_HEAD_DIM)?,
        plain: head - rotary,
        rotary,
        value: fields.required_count(value_key, MAX_HEAD_DIM)?,
        ..LATENT
    })
}

fn gguf_experts(fields: &Fields, layers: usize, has_bias: bool) -> Result<ExpertsConfig> {
    let width = fields.required_count("expert_feed_forward_length", MAX_WIDTH)?;
    let plain = ExpertsConfig::from_gguf(fields, width)?;
    let scoring = match fields.whole("expert_gating_func", u32::MAX as usize)? {
        Some(2) => Scoring::Sigmoid,
        None | Some(0) if has_bias => Scoring::Sigmoid,
        None | Some(0 | 1) => Scoring::Softmax,
        Some(_) => {
            let why = "but only 1 (softmax) and 2 (sigmoid) are supported";
            return Err(fields.refuse("expert_gating_func", why));
        }
    };
    fields.accept(&["expert_group_used_count"]);
    let published = PUBLISHED_GROUPS.iter().find(|(shape, _)| *shape == [layers, plain.count]);
    let [groups, groups_used] = match fields.whole("expert_group_count", MAX_EXPERTS)? {
        None | Some(0) => published.map_or([1, 1], |&(_, groups)| groups),
        Some(1) => [1, 1],
        Some(groups) => [groups, fields.required_count("expert_group_used_count", MAX_EXPERTS)?],
    };
    Ok(ExpertsConfig {
        scoring,
        groups,
        groups_used,
        normalise: fields.flag("expert_weights_norm")?.unwrap_or(false),
        scale: fields.positive("expert_weights_scale")?.unwrap_or(1.0),
        ..plain
    })
}

impl Mlps {
    /// With softmax scores and no groups.
    fn from_transformers(fields: &Fields, layers: usize, defaults: &MlpDefaults) -> Result<Self> {
        let width = fields.required_count("moe_intermediate_size", MAX_WIDTH)?;
        let counts = ["n_routed_experts", "num_experts", "num_local_experts"];
        let shared = if fields.mentions("n_shared_experts") { 0 } else { defaults.shared_experts };
        let dense_layers = fields.whole("first_k_dense_replace", MAX_LAYERS)?;
        let dense_layers = dense_layers.unwrap_or(defaults.dense_layers);
        let kinds = ["dense", "sparse"];
        let listed = transformers::layer_kinds(fields, "mlp_layer_types", kinds, layers)?;
        Ok(Self {
            experts: ExpertsConfig {
                scale: fields.positive("routed_scaling_factor")?.unwrap_or(defaults.scale),
                ..ExpertsConfig::from_transformers(fields, &counts, width)?
            },
            has_experts: listed.unwrap_or_else(|| from_layer(dense_layers, layers)),
            shared_experts: fields.whole("n_shared_experts", MAX_EXPERTS)?.unwrap_or(shared),
        })
    }

    /// V3's routing, from `config.json`.
    pub fn scored_by_sigmoid(
        fields: &Fields,
        layers: usize,
        defaults: &MlpDefaults,
    ) -> Result<Self> {
        fields.choice("scoring_func", &["sigmoid"])?;
        fields.choice("topk_method", &["noaux_tc"])?;
        let mlps = Self::from_transformers(fields, layers, defaults)?;
        let [groups, groups_used] = defaults.groups;
        let experts = ExpertsConfig {
            scoring: Scoring::Sigmoid,
            groups: fields.whole("n_group", MAX_EXPERTS)?.unwrap_or(groups).max(1),
            groups_used: fields.whole("topk_group", MAX_EXPERTS)?.unwrap_or(groups_used).max(1),
            normalise: fields.flag("norm_topk_prob")?.unwrap_or(true),
            ..mlps.experts
        };
        Ok(Self { experts, ..mlps })
    }

    pub fn from_gguf(gguf: &Gguf, layers: usize) -> Result<Self> {
        let fields = &gguf.fields;
        let dense_layers = fields.whole("leading_dense_block_count", MAX_LAYERS)?.unwrap_or(0);
        let has_bias = (0..layers).any(|layer| gguf.layer_has(layer, ROUTER_BIAS));
        Ok(Self {
            experts: gguf_experts(fields, layers, has_bias)?,
            has_experts: from_layer(dense_layers, layers),
            shared_experts: fields.whole("expert_shared_count", MAX_EXPERTS)?.unwrap_or(0),
        })
    }

    pub fn check(&self, fields: &Fields) -> Result<()> {
        self.experts.check(fields, self.has_experts.iter().filter(|&&has| has).count())?;
        if self.shared_experts * self.experts.width > MAX_WIDTH {
            let what = format_args!("the shared experts are wider than {MAX_WIDTH}");
            return Err(fields.problem(what));
        }
        Ok(())
    }

    pub fn load(&self, loader: &mut Loader, layer: usize) -> Result<Mlp> {
        self.load_with(loader, layer, Activation::Silu)
    }

    pub fn load_with(
        &self,
        loader: &mut Loader,
        layer: usize,
        activation: Activation,
    ) -> Result<Mlp> {
        if self.has_experts[layer] {
            return self.mixture(loader, activation).map(Mlp::Routed);
        }
        let dense = FeedForward::load(loader, MLP, loader.config.feed_forward)?;
        Ok(Mlp::Dense(FeedForward { activation, ..dense }))
    }

    fn mixture(&self, loader: &mut Loader, activation: Activation) -> Result<Mixture> {
        let ExpertsConfig { count, width, scoring, .. } = self.experts;
        let mut experts = Experts::load(loader, &EXPERTS, self.experts)?;
        experts.routed.activation = activation;
        if scoring == Scoring::Sigmoid {
            experts.bias = Some(loader.tensor(ROUTER_BIAS, &[count])?);
        }
        if self.shared_experts > 0 {
            let width = self.shared_experts * width;
            let shared = FeedForward::load(loader, SHARED_EXPERT, width)?;
            experts.shared = Some(FeedForward { activation, ..shared });
        }
        Ok(loader.mixture(experts))
    }
}

/// For each layer, whether it is the `first` or comes after it.
fn from_layer(first: usize, layers: usize) -> Vec<bool> {
    (0..layers).map(|layer| layer >= first).collect()
}

fn define(
    fields: &Fields,
    mut config: ModelConfig,
    latent: LatentConfig,
    mlps: Mlps,
) -> Result<Definition> {
    latent.apply(fields, &mut config)?;
    mlps.check(fields)?;
    Ok(Definition::new(config, move |loader| {
        let ends = Ends::load(loader, &ENDS)?;
        let last = loader.config.layers - 1;
        ends.load_draft_head(loader, &DRAFT_HEAD, |loader| layer(loader, last, latent, &mlps));
        Ok(ends.around(loader.layers(|loader, index| layer(loader, index, latent, &mlps))?))
    }))
}

fn layer(loader: &mut Loader, index: usize, latent: LatentConfig, mlps: &Mlps) -> Result<Layer> {
    let hidden = loader.config.hidden;
    let attention_norm = loader.norm(ATTENTION_NORM, hidden)?;
    let attention = LatentAttention::load(loader, &ATTENTION, latent, index)?;
    let mlp_norm = loader.norm(MLP_NORM, hidden)?;
    let mlp = mlps.load(loader, index)?;
    Ok(Box::new(move |pass| {
        pass.norm(RESIDUAL, attention_norm, HIDDEN);
        attention.forward(pass, HIDDEN)?;
        pass.add(RESIDUAL, HIDDEN);

        pass.norm(RESIDUAL, mlp_norm, HIDDEN);
        mlp.add_to_residual(pass, HIDDEN)
    }))
}

#[test]
fn an_older_file_of_a_published_shape_gets_its_groups() {
    let groups = |layers, count: usize, stated: Option<usize>| {
        let keys = serde_json::json!({
            "expert_count": count, "expert_used_count": 6, "expert_feed_forward_length": 8,
            "expert_group_count": stated,
        });
        let fields = Fields::new("model.gguf".as_ref(), "", keys.as_object().unwrap());
        let config = gguf_experts(&fields, layers, false).unwrap();
        [config.groups, config.groups_used]
    };
    assert_eq!([groups(61, 256, None), groups(60, 160, None)], [[8, 4], [8, 3]]);
    assert_eq!([groups(27, 64, None), groups(61, 256, Some(1))], [[1, 1]; 2]);
}
