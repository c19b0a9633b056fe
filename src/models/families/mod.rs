//! One file for each family: its config, the names of its tensors, its chat format and its forward pass.
//! Nothing outside a family's file knows its name, but for the line that registers it here.

use serde_json::Value;

use super::config::gguf::{self, Gguf};
use super::config::{ModelConfig, transformers};
use super::loader::Loader;
use super::pass::Network;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format, Settings, Tensors};
use queuellm_text::{ChatFormat, ChatFormats};

macro_rules! families {
    ($($file:ident,)*) => {
        $(mod $file;)*
        const FAMILIES: &[Family] = &[$($file::FAMILY),*];
    };
}

families! {
    llama,
    mixtral,
    qwen2,
    qwen3,
    deepseek,
    deepseek_v4,
    deepseek_v41,
    granite,
    smollm3,
    gpt_oss,
    gemma3,
    gemma4,
    mimo_v2_flash,
    glm4_moe,
    glm4_moe_lite,
    minimax_m2,
    kimi_k2,
    qwen3_next,
    qwen3_5,
    qwen4,
    kimi_linear,
    kimi_k3,
    deepseek_v32,
    glm_moe_dsa,
    glm5_next,
}

/// What the checkpoints of a family call themselves, and how each is read.
struct Family {
    model_types: &'static [ModelType],
    architectures: &'static [Architecture],
    /// Empty if [`ChatFormat::COMMON`] says all.
    chat: &'static [ChatFormat],
}

/// A `model_type` of `config.json`.
struct ModelType {
    name: &'static str,
    /// What the names of its classes may begin with.
    classes: &'static [&'static str],
    read: fn(&Fields) -> Result<Definition>,
}

/// A `general.architecture` of GGUF.
pub struct Architecture {
    pub(crate) name: &'static str,
    /// Where families share a name, a key that only this one sets.
    marker: Option<&'static str>,
    read: fn(&mut Gguf) -> Result<Definition>,
}

type Load = Box<dyn FnOnce(&mut Loader) -> Result<Network>>;

/// What a family makes of a checkpoint's settings.
pub struct Definition {
    pub config: ModelConfig,
    /// Asks for the tensors, and returns the forward pass.
    pub load: Load,
}

impl Definition {
    fn new(
        config: ModelConfig,
        load: impl FnOnce(&mut Loader) -> Result<Network> + 'static,
    ) -> Self {
        Self { config, load: Box::new(load) }
    }
}

pub fn from_transformers(outer: &Fields) -> Result<Definition> {
    // A multimodal model keeps its language model's settings one level down.
    let nested = outer.nested("text_config")?;
    let fields = nested.as_ref().unwrap_or(outer);
    let mut definition = (model_type(fields)?.read)(fields)?;
    definition.config.may_tie_head |= outer.flag("tie_word_embeddings")? == Some(true);
    transformers::check(fields, &definition.config)?;
    Ok(definition)
}

fn model_type(fields: &Fields) -> Result<&'static ModelType> {
    let all = || FAMILIES.iter().flat_map(|family| family.model_types);
    let unknown = |key| fields.refuse(key, &unsupported(all().map(|known| known.name)));
    let name = fields.text("model_type")?.ok_or_else(|| fields.missing("model_type"))?;
    let found = all().find(|known| known.name == name).ok_or_else(|| unknown("model_type"))?;
    let is_known = |class: &Value| {
        let rest = |stem| class.as_str().and_then(|class| class.strip_prefix(stem));
        let endings = ["ForCausalLM", "ForConditionalGeneration", "Model"];
        found.classes.iter().any(|stem| rest(stem).is_some_and(|rest| endings.contains(&rest)))
    };
    match fields.get("architectures").and_then(Value::as_array) {
        Some(classes) if !classes.iter().all(is_known) => Err(unknown("architectures")),
        _ => Ok(found),
    }
}

pub fn from_gguf(settings: &Fields, tensors: &mut Tensors) -> Result<Definition> {
    let architecture = architecture(settings)?;
    // A tokenizer that is malformed is refused when it is loaded.
    let tokenizer = section(settings, "tokenizer.ggml")?.get("model").and_then(Value::as_str);
    let mut gguf = Gguf { fields: section(settings, architecture.name)?, tokenizer, tensors };
    let definition = (architecture.read)(&mut gguf)?;
    gguf::check(&gguf.fields, &definition.config)?;
    Ok(definition)
}

pub fn architecture(settings: &Fields) -> Result<&'static Architecture> {
    let all = || FAMILIES.iter().flat_map(|family| family.architectures);
    let general = section(settings, "general")?;
    let name = general.text("architecture")?.ok_or_else(|| general.missing("architecture"))?;
    let own = section(settings, name)?;
    let is_marked = |marker| own.enabled().any(|key| key == marker);
    let found = all().filter(|known| known.name == name && known.marker.is_none_or(is_marked));
    found.max_by_key(|known| known.marker.is_some()).ok_or_else(|| {
        let names = all().filter(|known| known.marker.is_none()).map(|known| known.name);
        general.refuse("architecture", &unsupported(names))
    })
}

/// The chat formats that a checkpoint with these settings may use.
pub fn chat_formats(settings: &Settings) -> Result<ChatFormats> {
    let fields = settings.fields();
    let own = match settings.format {
        Format::Transformers => {
            let nested = fields.nested("text_config")?;
            let outer = fields.text("model_type")?;
            let inner = nested.map(|it| it.text("model_type")).transpose()?.flatten();
            [outer, inner].into_iter().flatten().find_map(|name| {
                FAMILIES.iter().find(|family| family.model_types.iter().any(|it| it.name == name))
            })
        }
        Format::Gguf => {
            let Architecture { name, marker, .. } = architecture(&fields)?;
            let is_same = |it: &Architecture| it.name == *name && it.marker == *marker;
            FAMILIES.iter().find(|family| family.architectures.iter().any(is_same))
        }
    };
    let others = FAMILIES.iter().flat_map(|family| family.chat).collect();
    Ok(ChatFormats { own: own.map_or(&[], |family| family.chat), others })
}

fn section<'a>(settings: &Fields<'a>, name: &str) -> Result<Fields<'a>> {
    settings.nested(name)?.ok_or_else(|| settings.missing(name))
}

fn unsupported(supported: impl Iterator<Item = &'static str>) -> String {
    let names = Vec::from_iter(supported).join(", ");
    format!("an architecture that is not supported; the supported ones are {names}")
}
