//! What the cache has of one commit, and whether that is all of a model.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::cache::{Repository, list};
use super::files::{self, OPTIONAL, TOKENIZERS};
use queuellm_formats::fields::read_json;

/// Notes beside those of the files that a commit lacks. The first says that the id alone does not
/// mean a GGUF file, though only one may be in the snapshot. The second says that each optional
/// file that the commit lacks has its note.
pub const NO_DEFAULT_QUANT: &str = ".default-quant";
pub const LISTED: &str = ".listed";
const MAX_JSON_BYTES: u64 = 32 << 20;

pub struct Cached {
    /// A folder, or the first shard of a GGUF model.
    pub path: PathBuf,
    /// The size of the weights.
    pub bytes: u64,
}

/// The optional files that are not in a snapshot, and that its commit has or may have.
#[derive(Default)]
pub struct Gaps {
    pub missing: Vec<&'static str>,
    pub doubtful: Vec<&'static str>,
}

pub struct Snapshot<'a> {
    repository: &'a Repository,
    commit: &'a str,
    folder: PathBuf,
    paths: Vec<String>,
}

impl<'a> Snapshot<'a> {
    pub fn new(repository: &'a Repository, commit: &'a str) -> Self {
        let folder = repository.snapshot(commit);
        Self { repository, commit, paths: list(&folder), folder }
    }

    /// The model that an id's quantisation means here, if its weights are all here.
    pub fn choose(&self, quant: Option<&str>) -> Option<&str> {
        let paths = self.paths();
        if quant.is_none() && files::is_safetensors_model(&paths) {
            return self.weights("").map(|_| "");
        }
        if quant.is_none() && self.is_noted(NO_DEFAULT_QUANT) {
            return None;
        }
        Some(files::choose(&files::quants(&paths), quant)?.shards[0])
    }

    /// A model's weights, if they are all here, with the files that they cannot run without.
    pub fn weights(&self, model: &str) -> Option<Cached> {
        let paths = self.paths();
        let size = |path: &str| fs::metadata(self.folder.join(path)).map_or(0, |file| file.len());
        if !model.is_empty() {
            let quant = files::quants(&paths).into_iter().find(|quant| quant.shards[0] == model)?;
            let bytes = quant.shards.into_iter().map(size).sum();
            return Some(Cached { path: self.folder.join(model), bytes });
        }
        let weights = files::safetensors_weights(&self.folder, &paths).ok()?;
        let is_whole = files::is_safetensors_model(&paths)
            && weights.iter().all(|shard| paths.contains(&shard.as_str()))
            && TOKENIZERS.iter().any(|name| paths.contains(name));
        let bytes = weights.iter().map(|shard| size(shard)).sum();
        is_whole.then(|| Cached { path: self.folder.clone(), bytes })
    }

    pub fn gaps(&self, model: &str) -> Gaps {
        let mut gaps = Gaps::default();
        let is_gap = |name: &&str| model.is_empty() && !self.has(name) && !self.is_noted(name);
        for name in OPTIONAL.into_iter().filter(is_gap) {
            if self.is_noted(LISTED) || self.folder.join(name).is_symlink() {
                gaps.missing.push(name);
                continue;
            }
            // Other programs skip a file whose settings they have from another.
            let is_covered = match name {
                "special_tokens_map.json" => self.is_configured("eos_token"),
                "chat_template.jinja" | "chat_template.json" => self.has_template(),
                _ => false,
            };
            match (self.lists(name), is_covered) {
                // This one overrules the others.
                (Some(true), _) if name == "chat_template.jinja" => gaps.missing.push(name),
                (_, true) | (Some(false), _) => {}
                (Some(true), false) => gaps.missing.push(name),
                (None, false) => gaps.doubtful.push(name),
            }
        }
        gaps
    }

    pub fn quants(&self) -> Vec<String> {
        let quants = files::quants(&self.paths());
        files::distinct(&quants).map(|quant| quant.label.to_owned()).collect()
    }

    fn paths(&self) -> Vec<&str> {
        self.paths.iter().map(String::as_str).collect()
    }

    fn has(&self, name: &str) -> bool {
        self.paths.iter().any(|path| path == name)
    }

    fn is_noted(&self, name: &str) -> bool {
        self.repository.note(self.commit, name).exists()
    }

    /// Whether the commit has a file, if `huggingface_hub` has left its listing in the cache.
    fn lists(&self, name: &str) -> Option<bool> {
        #[derive(Deserialize)]
        struct Tree {
            format_version: u32,
            files: HashMap<String, IgnoredAny>,
        }
        let path = self.repository.folder.join(format!("trees/{}.json", self.commit));
        let tree: Tree = read_json(&path, MAX_JSON_BYTES).ok()?;
        (tree.format_version == 1).then(|| tree.files.contains_key(name))
    }

    fn has_template(&self) -> bool {
        self.has("chat_template.jinja")
            || self.has("chat_template.json")
            || self.is_configured("chat_template")
    }

    fn is_configured(&self, key: &str) -> bool {
        let config = read_json(&self.folder.join("tokenizer_config.json"), MAX_JSON_BYTES);
        config.is_ok_and(|config: HashMap<String, Option<IgnoredAny>>| {
            matches!(config.get(key), Some(Some(_)))
        })
    }
}
