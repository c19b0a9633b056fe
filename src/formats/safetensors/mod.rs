//! A transformers folder: `config.json` beside one safetensors file or several.

mod header;
mod quantised;
pub mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

pub use self::header::header_bytes;
use super::fields::read_json;
use super::file::{ModelFile, excerpt, problem};
use super::fingerprint::Fingerprint;
use super::locate::{distinct_models, only_model, visible_names};
use super::shards::{ShardName, require_all};
use super::stored::{Inventory, StoredTensor};
use super::{Checkpoint, Contents, Settings, SettingsCheck, Tensors, TextSource};
use queuellm_base::error::Result;

pub const CONFIG: &str = "config.json";
pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE: &str = "model.safetensors";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER_FILES: [&str; 6] = [
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// Kimi K3's lists half a million tensors, in about 60 MB.
pub const MAX_INDEX_BYTES: u64 = 96 << 20;

/// transformers keeps the output head outside the model that it belongs to.
const HEAD: &str = "lm_head.weight";
/// The parts of a multimodal model that text never passes through.
const UNUSED_MODULES: [&str; 10] = [
    "vision_tower",
    "vision_model",
    "vision_embedder",
    "visual",
    "audio_tower",
    "embed_vision",
    "embed_audio",
    "multi_modal_projector",
    "mm_projector",
    "connector",
];
/// What the tensors of a draft head that lies outside the model are renamed to begin with.
pub const DRAFT_HEAD_PREFIX: &str = "mtp.";

pub fn open(
    folder: &Path,
    chosen: Option<&Path>,
    check: SettingsCheck,
) -> Result<(Checkpoint, Contents)> {
    if folder.join("adapter_config.json").exists() {
        return Err(problem!(
            folder,
            "holds an adapter (adapter_config.json), which is not supported; merge it into its \
             base model first"
        ));
    }
    let config_path = folder.join(CONFIG);
    if !config_path.exists() {
        return Err(problem!(&config_path, "is missing, and safetensors weights need it"));
    }
    let settings = settings::read(&config_path, check)?;
    let sampling = settings::read_sampling(&folder.join(GENERATION_CONFIG))?;

    let mut fingerprint = Fingerprint::default();
    let mut inventory = Inventory::default();
    let (paths, index) = weight_files(folder, chosen)?;
    for path in paths {
        let file = ModelFile::open(&path)?;
        let header = header::read(&file)?;
        fingerprint.add_weights(&file, header.bytes, &header.tensors)?;
        inventory.add_file(&file, header.tensors)?;
    }
    if let Some(index) = index {
        index.check(folder, &inventory)?;
    }

    // Old checkpoints store `inv_freq`, which transformers too recomputes from the config.
    inventory.tensors.retain(|name, _| {
        !name.ends_with("rotary_emb.inv_freq")
            && !name.split('.').take(3).any(|part| UNUSED_MODULES.contains(&part))
    });
    let draft_head = inventory.tensors.extract_if(.., |name, _| in_draft_head(name).is_some());
    let draft_head = draft_head.collect();
    quantised::join(&settings.fields(), &mut inventory)?;
    rename_language_model(&mut inventory)?;
    add_draft_head(&settings, draft_head, &mut inventory);

    text_files(folder).try_for_each(|name| fingerprint.add_text(folder, name))?;
    let checkpoint = inventory.checkpoint(sampling, fingerprint);
    let (tensors, text) = (Tensors::new(folder, inventory), TextSource::Folder(folder.to_owned()));
    Ok((checkpoint, Contents { settings, tensors, text }))
}

/// Like transformers, prefers `model.safetensors` to an index, which is then often stale.
fn weight_files(folder: &Path, chosen: Option<&Path>) -> Result<(Vec<PathBuf>, Option<Index>)> {
    let member = if let Some(chosen) = chosen {
        chosen.to_owned()
    } else if folder.join(SINGLE).exists() {
        folder.join(SINGLE)
    } else if folder.join(INDEX).exists() {
        let index: Index = read_json(&folder.join(INDEX), MAX_INDEX_BYTES)?;
        return Ok((index.shards(folder)?, Some(index)));
    } else {
        // `consolidated` is a second copy, under Mistral's own tensor names.
        let is_weights =
            |name: &&String| name.ends_with(".safetensors") && !name.starts_with("consolidated");
        let models = distinct_models(folder, visible_names(folder)?.iter().filter(is_weights));
        only_model(folder, models)?.ok_or_else(|| {
            problem!(folder, "has only `consolidated` weights; download the model-*.safetensors")
        })?
    };
    match ShardName::parse(&member) {
        Some(shard) => Ok((shard.all()?, None)),
        None => Ok((vec![member], None)),
    }
}

#[derive(Deserialize)]
pub struct Index {
    /// The file that holds each tensor.
    pub weight_map: BTreeMap<String, String>,
}

impl Index {
    fn shards(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let names: BTreeSet<&Path> = self.weight_map.values().map(Path::new).collect();
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if let Some(name) = names.iter().find(|name| !name.components().all(stays_inside)) {
            let (index, name) = (folder.join(INDEX), excerpt(&name.to_string_lossy()));
            return Err(problem!(&index, "names `{name}`, a file outside the model's folder"));
        }
        require_all(names.iter().map(|name| folder.join(name)).collect())
    }

    fn check(&self, folder: &Path, inventory: &Inventory) -> Result<()> {
        match self.weight_map.iter().find(|(tensor, _)| !inventory.tensors.contains_key(*tensor)) {
            Some((tensor, shard)) => Err(problem!(
                &folder.join(shard),
                "tensor `{}` is missing, though {INDEX} places it in this shard",
                excerpt(tensor)
            )),
            None => Ok(()),
        }
    }
}

/// A tensor's name within the draft head, whatever wraps that.
fn in_draft_head(name: &str) -> Option<&str> {
    let starts = [0].into_iter().chain(name.match_indices('.').map(|(dot, _)| dot + 1));
    starts.take(3).find_map(|start| name[start..].strip_prefix(DRAFT_HEAD_PREFIX))
}

/// A head whose quantisation cannot be read is left out, since the model runs without it.
fn add_draft_head(
    settings: &Settings,
    tensors: BTreeMap<String, (usize, StoredTensor)>,
    inventory: &mut Inventory,
) {
    let others = std::mem::replace(&mut inventory.tensors, tensors);
    let joined = quantised::join(&settings.fields(), inventory);
    let head = std::mem::replace(&mut inventory.tensors, others);
    if let Err(error) = joined {
        return tracing::info!("the draft head is not used: {error}");
    }
    inventory.tensors.extend(head.into_iter().filter_map(|(name, tensor)| {
        Some((format!("{DRAFT_HEAD_PREFIX}{}", in_draft_head(&name)?), tensor))
    }));
}

/// Renames the language model's tensors to those of a plain causal model, whatever wraps it.
fn rename_language_model(inventory: &mut Inventory) -> Result<()> {
    let tensors = std::mem::take(&mut inventory.tensors);
    let prefix = ["embed_tokens.weight", "layers.0.input_layernorm.weight"]
        .iter()
        .find_map(|landmark| tensors.keys().find_map(|name| name.strip_suffix(landmark)))
        .unwrap_or("model.")
        .to_owned();
    for (name, (file, tensor)) in tensors {
        let plain = if name.ends_with(HEAD) {
            HEAD.to_owned()
        } else {
            name.strip_prefix(&prefix).map_or_else(|| name.clone(), |rest| format!("model.{rest}"))
        };
        inventory.insert(plain, file, tensor)?;
    }
    Ok(())
}

/// The files of a folder's settings and tokenizer. It need not have them all.
pub fn text_files(folder: &Path) -> impl Iterator<Item = &'static str> {
    // It is read only where the others are missing, so only there is it part of the model.
    let has_other = TOKENIZER_FILES[..2].iter().any(|name| folder.join(name).exists());
    let tiktoken = (!has_other).then_some("tiktoken.model");
    [CONFIG, GENERATION_CONFIG].into_iter().chain(TOKENIZER_FILES).chain(tiktoken)
}
