//! Kimi K3: Kimi Linear with attention over earlier layers' residuals, experts that work in a narrow
//! latent space, the SiTU activation, a floor on KDA's decay, and a gate on latent attention.

use super::deepseek::{self, Mlps};
use super::kimi_linear::{self, KDA, KimiLinear, MLX_ROUTER_BIAS, ROUTER_BIAS, SHARED_EXPERT};
use super::llama::{ATTENTION_NORM, ENDS, MLP, MLP_NORM};
use super::{Architecture, Definition, Family, ModelType, mixtral};
use crate::config::gguf::Gguf;
use crate::config::{MAX_LAYERS, MAX_WIDTH, ModelConfig};
use crate::layers::Field::{Keys, OutputGate, Queries, Values};
use crate::layers::{
    DeltaNet, DeltaNetNames, Ends, Experts, FeedForward, LatentAttention, Projection,
    ResidualAttention, ResidualBlocks, RoutedExperts,
};
use crate::loader::{Loader, Name};
use crate::pass::{COLLAPSED, HIDDEN, KEYS, Layer, Network, RESIDUAL, VALUES};
use queuellm_backend::Activation;
use queuellm_base::error::Result;
use queuellm_formats::Fields;
use queuellm_text::calls::{ArgumentSyntax, CallPosition, CallSyntax, TaggedArguments, TypeNames};
use queuellm_text::{ChatFormat, Elements, ReasoningSyntax, SamplingAdvice};

pub(super) const FAMILY: Family = Family {
    model_types: &[ModelType {
        name: "kimi_k3",
        classes: &["KimiK3", "KimiLinear"],
        read: read_transformers,
    }],
    architectures: &[Architecture { name: "kimi-k3", marker: None, read: read_gguf }],
    chat: &[CHAT],
};
const CHAT: ChatFormat = ChatFormat {
    signature: &["<|open|>", "<|sep|>", "<|close|>", "<|end_of_msg|>"],
    end_tokens: &["<|end_of_msg|>", "[EOS]"],
    controls: &["<|open|>", "<|sep|>", "<|close|>", "<|end_of_msg|>"],
    fallback_template: Some(
        "{% set thinks = thinking is undefined or thinking %}\
         {% set end = '<|close|>message<|sep|><|end_of_msg|>' %}\
         {% set effort = thinking_effort or 'max' %}{% set turn = namespace(calls=[], results=0) %}\
         {% macro quote(text) %}\"{{ text | replace('&', '&amp;') | replace('\"', '&quot;') }}\"{% endmacro %}\
         {% macro kind(v) %}{{ 'string' if v is string else 'null' if v is none else 'boolean' \
         if v is boolean else 'number' if v is number else 'object' if v is mapping else 'array' }}\
         {% endmacro %}\
         {% if tools %}<|open|>message role=\"system\" type=\"tool-declare\"<|sep|># Tools\n\
         Here are the available tools, described in JSONSchema.\n\n```json\n\
         {{ tools | tojson(separators=(',', ':'), sort_keys=true) }}\n```{{ end }}{% endif %}\
         {% if thinks %}<|open|>message role=\"system\" type=\"thinking-effort\"<|sep|>\
         `thinking_effort` guides on how much to think in your thinking channel (not including the \
         response channel), supported values include `low`, `medium`, `high`, and `max`.\n\
         Now the system is invoked with `thinking_effort={{ effort }}`.{{ end }}{% endif %}\
         {% for m in messages %}<|open|>message role=\"{{ m.role }}\"\
         {% if m.role == 'tool' and turn.results < turn.calls | length %} \
         tool={{ quote(turn.calls[turn.results].function.name) }} index=\"{{ turn.results + 1 }}\"\
         {% set turn.results = turn.results + 1 %}\
         {% elif m.name %} name={{ quote(m.name) }}{% endif %}<|sep|>\
         {% if m.role == 'assistant' %}{% set turn.calls = m.tool_calls or [] %}{% set turn.results = 0 %}\
         {% if thinks %}<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>{% endif %}\
         <|open|>response<|sep|>{{ m.content }}<|close|>response<|sep|>\
         {% for call in turn.calls %}{{ '<|open|>tools<|sep|>' if loop.first }}\
         <|open|>call tool={{ quote(call.function.name) }} index=\"{{ loop.index }}\"<|sep|>\
         {% for key, v in call.function.arguments.items() %}\
         <|open|>argument key={{ quote(key) }} type=\"{{ kind(v) }}\"<|sep|>\
         {{ v if v is string else v | tojson }}<|close|>argument<|sep|>{% endfor %}\
         <|close|>call<|sep|>{{ '<|close|>tools<|sep|>' if loop.last }}{% endfor %}\
         {% else %}{{ m.content }}{% endif %}{{ end }}{% endfor %}\
         {% if add_generation_prompt %}<|open|>message role=\"assistant\"<|sep|>\
         <|open|>{{ 'think' if thinks else 'response' }}<|sep|>{% endif %}",
    ),
    reasoning: ReasoningSyntax::Elements(Elements {
        open: "<|open|>",
        separator: "<|sep|>",
        close: "<|close|>",
        reasoning: "think",
        answer: "response",
        turn: "message",
    }),
    efforts: &["low", "high", "max"],
    calls: &[CALLS],
    sampling: SamplingAdvice { temperature: 1.0, top_p: 0.95, top_k: None },
    sampling_without_thinking: None,
};
const CALLS: CallSyntax = CallSyntax {
    position: CallPosition::InMarkup,
    open: &["<|open|>tools<|sep|>"],
    before_name: "<|open|>call tool=\"",
    after_name: &["\" index=\"{index}\"<|sep|>"],
    arguments: ArgumentSyntax::Tagged(TaggedArguments {
        before_key: "<|open|>argument key=\"",
        after_key: "\" type=\"",
        types: Some(TypeNames {
            string: "string",
            others: ["null", "boolean", "number", "array", "object"],
            end: "\"<|sep|>",
        }),
        after_value: "<|close|>argument<|sep|>",
        gap: "",
        has_python_words: false,
    }),
    after_arguments: &["<|close|>call<|sep|>"],
    close: "<|close|>tools<|sep|><|close|>message<|sep|>",
    tokens: &["<|open|>", "<|sep|>", "<|close|>"],
    ..CallSyntax::EMPTY
};

/// Settings that Kimi Linear lacks. Some are inside `linear_attn_config`.
const OWN_KEYS: [&str; 6] = [
    "gate_lower_bound",
    "use_full_rank_gate",
    "mla_use_output_gate",
    "attn_res_block_size",
    "routed_expert_hidden_size",
    "dsa_config",
];

/// mlx-lm joins the first three of KDA's projections, and their convolutions.
const PROJECTIONS: [Projection; 2] = [
    Projection::of(["self_attn.g_proj.weight", "ssm_g.weight"], &[OutputGate]),
    Projection::of(["self_attn.qkv_proj.weight", ""], &[Queries, Keys, Values]),
];
const MLX_CONVOLUTION: Name = ["self_attn.qkv_conv.conv.weight", ""];
const ATTENTION_GATE: Name = ["self_attn.g_proj.weight", "attn_gate.weight"];
/// What the names of each scorer of residuals begin with.
const MIXER_SCORER: Name = ["self_attention_res", "attn_res_score"];
const MLP_SCORER: Name = ["mlp_res", "ffn_res_score"];
const HEAD_SCORER: Name = ["model.output_attn_res", "output_res_score"];

struct KimiK3 {
    kimi: KimiLinear,
    blocks: ResidualBlocks,
    activation: Activation,
    /// The width of what goes into a routed expert.
    expert_input: usize,
    has_attention_gate: bool,
    has_expert_norm: bool,
}

/// Whether a config that says `kimi_linear` is this family's.
pub fn is_described_by(fields: &Fields) -> Result<bool> {
    let nested = fields.nested("linear_attn_config")?;
    Ok(nested.iter().chain([fields]).flat_map(Fields::enabled).any(|key| OWN_KEYS.contains(&key)))
}

fn decay_floor(fields: &Fields, key: &str) -> Result<Option<f32>> {
    fields.number(key, "a number below 0", |floor| floor < 0.0)
}

/// A cap of zero on the other factor is none.
fn situ(fields: &Fields, [cap, up_cap]: [&str; 2]) -> Result<Activation> {
    let up_cap = fields.number(up_cap, "0 or more", |cap| cap >= 0.0)?.filter(|&cap| cap > 0.0);
    Ok(Activation::Situ { cap: fields.positive(cap)?.unwrap_or(1.0), up_cap })
}

fn blocks(fields: &Fields, key: &str, config: &ModelConfig) -> Result<ResidualBlocks> {
    let ModelConfig { hidden, layers, .. } = *config;
    let blocks =
        ResidualBlocks { hidden, layers, block_layers: fields.required_count(key, MAX_LAYERS)? };
    if blocks.streams() > ResidualBlocks::MOST_STREAMS {
        let most = ResidualBlocks::MOST_STREAMS - 1;
        return Err(
            fields.refuse(key, &format!("but {layers} layers may make at most {most} blocks"))
        );
    }
    Ok(blocks)
}

pub fn read_transformers(fields: &Fields) -> Result<Definition> {
    if fields.text("hidden_act")?.is_some_and(|name| name != "situ") {
        return Err(
            fields.refuse("hidden_act", "but the other settings are Kimi K3's, which has situ")
        );
    }
    if fields.get("dsa_config").is_some() {
        return Err(fields.refuse("dsa_config", "but Kimi K3.1's indexer is not supported"));
    }
    let (config, mut kimi) = kimi_linear::from_transformers(fields, 1.0)?;
    if let Some(kda) = fields.nested("linear_attn_config")? {
        kimi.shape.decay_floor = decay_floor(&kda, "gate_lower_bound")?;
    }
    let k3 = KimiK3 {
        kimi,
        blocks: blocks(fields, "attn_res_block_size", &config)?,
        activation: situ(fields, ["activation_situ_beta", "activation_situ_linear_beta"])?,
        expert_input: fields.required_count("routed_expert_hidden_size", MAX_WIDTH)?,
        has_attention_gate: fields.flag("mla_use_output_gate")? == Some(true),
        has_expert_norm: fields.flag("latent_moe_use_norm")? == Some(true),
    };
    k3.define(fields, config)
}

fn read_gguf(gguf: &mut Gguf) -> Result<Definition> {
    let (config, mut kimi) = kimi_linear::from_gguf(gguf)?;
    let fields = &gguf.fields;
    kimi.shape.decay_floor = decay_floor(fields, "kda.gate_lower_bound")?;
    let any_layer_has = |name| (0..config.layers).any(|layer| gguf.layer_has(layer, name));
    let k3 = KimiK3 {
        kimi,
        blocks: blocks(fields, "attn_res.block_size", &config)?,
        activation: situ(fields, ["activation.situ_beta", "activation.situ_linear_beta"])?,
        expert_input: fields.required_count("expert_latent_length", MAX_WIDTH)?,
        has_attention_gate: any_layer_has(ATTENTION_GATE),
        has_expert_norm: any_layer_has(["", "ffn_routed_norm.weight"]),
    };
    k3.define(fields, config)
}

impl KimiK3 {
    fn define(mut self, fields: &Fields, mut config: ModelConfig) -> Result<Definition> {
        self.kimi.apply(fields, &mut config)?;
        Ok(Definition::new(config, move |loader| self.load(loader)))
    }

    fn load(&self, loader: &mut Loader) -> Result<Network> {
        let ends = Ends::load(loader, &ENDS)?;
        let layers = loader.layers(|loader, index| self.layer(loader, index))?;
        let last = self.scorer(loader, HEAD_SCORER, self.blocks.layers)?;
        let collapse: Layer = Box::new(move |pass| {
            last.read(pass, HIDDEN);
            Ok(())
        });
        Ok(ends.around_streams(layers, self.blocks.streams(), collapse))
    }

    /// Attends to what so many layers have written. Folders spell its tensors in two ways.
    fn scorer(
        &self,
        loader: &mut Loader,
        [stem, gguf]: Name,
        layers: usize,
    ) -> Result<ResidualAttention> {
        let dotted = ["norm", "proj"].map(|part| format!("{stem}.{part}_weight"));
        let [norm, projection] = match loader.is_named([stem, ""]) && loader.has([&dotted[0], ""]) {
            true => dotted,
            false => ["norm", "proj"].map(|part| format!("{stem}_{part}.weight")),
        };
        let names = [[&*norm, &format!("{gguf}.weight")], [&projection, ""]];
        ResidualAttention::load(loader, names, self.blocks, self.blocks.streams_after(layers))
    }

    fn layer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let (hidden, blocks) = (loader.config.hidden, self.blocks);
        let mixer_input = self.scorer(loader, MIXER_SCORER, index)?;
        let mixer_norm = loader.norm(ATTENTION_NORM, hidden)?;
        let mixer = self.mixer(loader, index)?;
        let mlp_input = self.scorer(loader, MLP_SCORER, index + 1)?;
        let mlp_norm = loader.norm(MLP_NORM, hidden)?;
        let mlp: Layer = match self.kimi.mlps.has_experts[index] {
            true => self.latent_experts(loader)?,
            false => {
                let dense = self.feed_forward(loader, MLP, loader.config.feed_forward)?;
                Box::new(move |pass| dense.forward(pass, HIDDEN))
            }
        };
        Ok(Box::new(move |pass| {
            mixer_input.read(pass, RESIDUAL);
            pass.norm(COLLAPSED, mixer_norm, HIDDEN);
            mixer(pass)?;
            blocks.write(pass, index, HIDDEN, index.is_multiple_of(blocks.block_layers));

            mlp_input.read(pass, RESIDUAL);
            pass.norm(COLLAPSED, mlp_norm, HIDDEN);
            mlp(pass)?;
            blocks.write(pass, index, HIDDEN, false);
            Ok(())
        }))
    }

    fn mixer(&self, loader: &mut Loader, index: usize) -> Result<Layer> {
        let KimiLinear { shape, latent, ref is_recurrent, .. } = self.kimi;
        if is_recurrent[index] {
            let projections = &[KDA.projections, &PROJECTIONS].concat();
            let convolutions = match loader.has(MLX_CONVOLUTION) {
                true => &[MLX_CONVOLUTION],
                false => KDA.convolutions,
            };
            let names = DeltaNetNames { projections, convolutions, ..KDA };
            let kda = DeltaNet::load(loader, &names, shape, Activation::Sigmoid)?;
            return Ok(Box::new(move |pass| kda.forward(pass, HIDDEN)));
        }
        let mut attention = LatentAttention::load(loader, &deepseek::ATTENTION, latent, index)?;
        if self.has_attention_gate {
            let shape = [loader.config.heads * latent.value, loader.config.hidden];
            attention.output_gate = Some(loader.matrix(ATTENTION_GATE, &shape)?);
        }
        Ok(Box::new(move |pass| attention.forward(pass, HIDDEN)))
    }

    fn feed_forward(
        &self,
        loader: &mut Loader,
        names: [Name; 3],
        width: usize,
    ) -> Result<FeedForward> {
        FeedForward::load(loader, names, width)
            .map(|it| FeedForward { activation: self.activation, ..it })
    }

    /// Replaces [`HIDDEN`] with the result. The router and the shared experts take all of it.
    fn latent_experts(&self, loader: &mut Loader) -> Result<Layer> {
        let Mlps { experts: config, shared_experts, .. } = self.kimi.mlps;
        let (module, names, bias, shared) = match loader.has(MLX_ROUTER_BIAS) {
            true => ("mlp", &deepseek::EXPERTS, MLX_ROUTER_BIAS, deepseek::SHARED_EXPERT),
            false => ("block_sparse_moe", &mixtral::EXPERTS, ROUTER_BIAS, SHARED_EXPERT),
        };
        let (hidden, input) = (loader.config.hidden, self.expert_input);
        let [down, norm, up] = ["down_proj", "norm", "up_proj"]
            .map(|part| format!("{module}.routed_expert_{part}.weight"));
        let down = loader.matrix([&down, "ffn_routed_down.weight"], &[input, hidden])?;
        let norm =
            self.has_expert_norm.then(|| loader.norm([&norm, "ffn_routed_norm.weight"], input));
        let norm = norm.transpose()?;
        let up = loader.matrix([&up, "ffn_routed_up.weight"], &[hidden, input])?;

        let routed = |loader: &mut Loader| RoutedExperts::load_latent(loader, names, config, input);
        let mut experts = Experts::load_with(loader, names.router, config, routed)?;
        experts.routed.activation = self.activation;
        experts.bias = Some(loader.tensor(bias, &[config.count])?);
        let experts = loader.mixture(experts);
        let shared = (shared_experts > 0)
            .then(|| self.feed_forward(loader, shared, shared_experts * config.width));
        let shared = shared.transpose()?;

        Ok(Box::new(move |pass| {
            let (mut sum, mut spare) = (KEYS, VALUES);
            pass.project(HIDDEN, &[(down, spare)])?;
            pass.experts(HIDDEN, spare, experts, sum)?;
            if let Some(norm) = norm {
                pass.norm(sum, norm, spare);
                (sum, spare) = (spare, sum);
            }
            let Some(shared) = shared else { return pass.project(sum, &[(up, HIDDEN)]) };
            pass.project(sum, &[(up, spare)])?;
            shared.forward(pass, HIDDEN).map(|()| pass.add(HIDDEN, spare))
        }))
    }
}
