//! Which commit and which files each id stands for on this machine.
//!
//! Any program may move `refs/main`, so this is kept apart from it, in `queuellm.json`. Each pinned
//! commit also gets a ref, because `hf cache prune` deletes the snapshots that have none.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::ModelId;
use super::cache::{Repository, is_hash, is_plain_path};
use queuellm_base::disk;
use queuellm_base::error::{Result, bad_input, failed};
use queuellm_formats::fields::read_json;

pub const REF_PREFIX: &str = "queuellm-";
const FILE: &str = "queuellm.json";
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pin {
    pub revision: String,
    /// As the id spells it, in lower case.
    quant: Option<String>,
    pub commit: String,
    /// The first GGUF shard, or nothing if the model is the folder.
    pub model: String,
}

impl Pin {
    pub fn new(id: &ModelId, commit: &str, model: &str) -> Self {
        let quant = id.quant.as_deref().map(str::to_lowercase);
        Self { revision: id.revision.clone(), quant, commit: commit.into(), model: model.into() }
    }

    pub fn is_for(&self, id: &ModelId) -> bool {
        self.revision == id.revision && self.quant == id.quant.as_deref().map(str::to_lowercase)
    }
}

pub fn read(repository: &Repository) -> Result<Vec<Pin>> {
    let path = repository.folder.join(FILE);
    if !path.exists() {
        return Ok(Vec::new());
    }
    let advice = "delete it to take the revisions that the cache's refs name";
    let pins: Vec<Pin> =
        read_json(&path, MAX_FILE_BYTES).map_err(|error| bad_input!("{error}; {advice}"))?;
    let is_sound =
        |pin: &Pin| is_hash(&pin.commit) && (pin.model.is_empty() || is_plain_path(&pin.model));
    if !pins.iter().all(is_sound) {
        return Err(bad_input!("{path:?} has a malformed commit or path; {advice}"));
    }
    Ok(pins)
}

/// Pins an id that has no pin yet. An update also moves its pin, and those of the ids that only
/// spell the same model differently.
pub fn save(repository: &Repository, id: &ModelId, new: &Pin, is_update: bool) -> Result<()> {
    change(repository, |pins| {
        let old_model = pins.iter().find(|pin| pin.is_for(id)).map(|pin| pin.model.clone());
        for pin in pins.iter_mut().filter(|pin| is_update && pin.revision == new.revision) {
            if pin.model == new.model || Some(&pin.model) == old_model.as_ref() {
                (pin.commit, pin.model) = (new.commit.clone(), new.model.clone());
            }
        }
        pins.extend(old_model.is_none().then(|| new.clone()));
    })
}

/// Drops the pins of what has been removed, so that the next download takes the newest commit.
pub fn forget(repository: &Repository, is_gone: impl Fn(&Pin) -> bool) -> Result<()> {
    match read(repository).is_ok_and(|pins| pins.iter().any(&is_gone)) {
        true => change(repository, |pins| pins.retain(|pin| !is_gone(pin))),
        false => Ok(()),
    }
}

fn change(repository: &Repository, edit: impl FnOnce(&mut Vec<Pin>)) -> Result<()> {
    let path = repository.folder.join(FILE);
    let cannot_write = |error| failed!("cannot write {path:?}: {error}; HF_HOME moves the cache");
    let lock = File::open(&repository.folder).map_err(cannot_write)?;
    // A file system without locks still gets a whole file.
    let _ = lock.lock();
    let mut pins = read(repository)?;
    edit(&mut pins);
    let json = serde_json::to_vec_pretty(&pins).expect("pins are plain strings");
    replace(repository, &path, &json)
        .and_then(|()| set_refs(repository, &pins))
        .map_err(cannot_write)
}

fn set_refs(repository: &Repository, pins: &[Pin]) -> io::Result<()> {
    // To `huggingface_hub`, a ref without a snapshot is a damaged cache.
    for Pin { commit, .. } in pins.iter().filter(|pin| repository.snapshot(&pin.commit).is_dir()) {
        let path = repository.reference(&format!("{REF_PREFIX}{commit}"));
        if !path.exists() {
            replace(repository, &path, commit.as_bytes())?;
        }
    }
    let is_stale = |name: &&String| {
        let commit = name.strip_prefix(REF_PREFIX).filter(|commit| is_hash(commit));
        commit.is_some_and(|commit| pins.iter().all(|pin| pin.commit != commit))
    };
    let names = repository.reference_names();
    names.iter().filter(is_stale).try_for_each(|name| fs::remove_file(repository.reference(name)))
}

/// Writes a file of the repository in one step.
pub fn replace(repository: &Repository, path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Users may share a cache, so the umask decides who can read the file.
    let mut draft = tempfile::Builder::new()
        .prefix(".draft-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(&repository.folder)?;
    draft.write_all(content)?;
    disk::sync_all(draft.as_file())?;
    Ok(draft.into_temp_path().persist(path)?)
}
