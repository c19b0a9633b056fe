//! Finds a model in the cache.
//!
//! `blobs/` holds files under their hashes, `snapshots/COMMIT/` links to them under their names, and
//! `refs/main` names the current commit.

use std::fs;
use std::path::{Path, PathBuf};

use super::ModelId;
use super::files::{self, TOKENIZERS};

const MAX_DEPTH: usize = 8;

pub struct Cached {
    /// A folder, or the first shard of a GGUF model.
    pub path: PathBuf,
    /// The size of the weights.
    pub bytes: u64,
}

/// One repository's folder in the cache.
pub struct Repository {
    pub folder: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, id: &ModelId) -> Self {
        Self { folder: cache.join(format!("models--{}", id.repository.replace('/', "--"))) }
    }

    pub fn main_ref(&self) -> PathBuf {
        self.folder.join("refs/main")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Present if the id alone does not mean a GGUF file, though only one may be in the snapshot.
    /// `.no_exist` is where the cache notes what a commit lacks.
    pub fn no_default_quant(&self, commit: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(".default-quant")
    }

    /// A model, if none of its files is missing.
    pub fn find(&self, quant: Option<&str>) -> Option<Cached> {
        let (commit, paths) = self.current()?;
        let snapshot = self.snapshot(&commit);
        let size = |path: &str| fs::metadata(snapshot.join(path)).map_or(0, |file| file.len());
        let paths: Vec<_> = paths.iter().map(String::as_str).collect();
        if quant.is_none() && files::is_safetensors_model(&paths) {
            let weights = files::safetensors_weights(&snapshot, &paths).ok()?;
            let is_whole = weights.iter().all(|shard| paths.contains(&shard.as_str()))
                && TOKENIZERS.iter().any(|name| paths.contains(name));
            let bytes = weights.iter().map(|shard| size(shard)).sum();
            return is_whole.then_some(Cached { path: snapshot, bytes });
        }
        if quant.is_none() && self.no_default_quant(&commit).exists() {
            return None;
        }
        let quants = files::quants(&paths);
        let shards = &files::choose(&quants, quant)?.shards;
        Some(Cached {
            path: snapshot.join(shards[0]),
            bytes: shards.iter().copied().map(size).sum(),
        })
    }

    pub fn cached_quants(&self) -> Vec<String> {
        let (_, paths) = self.current().unwrap_or_default();
        let paths: Vec<_> = paths.iter().map(String::as_str).collect();
        files::quants(&paths).iter().map(|quant| quant.label.to_owned()).collect()
    }

    /// The current commit, and the files that its snapshot has so far.
    fn current(&self) -> Option<(String, Vec<String>)> {
        let commit = fs::read_to_string(self.main_ref()).ok()?;
        let commit = Some(commit.trim()).filter(|commit| is_hash(commit))?;
        let mut paths = Vec::new();
        list(&self.snapshot(commit), "", MAX_DEPTH, &mut paths);
        Some((commit.into(), paths))
    }
}

/// Only a hash from the hub may become part of a path.
pub fn is_hash(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn list(folder: &Path, prefix: &str, depth: usize, paths: &mut Vec<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if name.starts_with('.') {
            continue;
        }
        if entry.path().is_file() {
            paths.push(format!("{prefix}{name}"));
        } else if depth > 0 {
            list(&entry.path(), &format!("{prefix}{name}/"), depth - 1, paths);
        }
    }
}
