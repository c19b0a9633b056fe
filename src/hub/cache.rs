//! Finds the snapshot that an id stands for in the cache.
//!
//! `blobs/` holds files under their hashes, `snapshots/COMMIT/` links to them under their names,
//! `refs/` names the commits of branches and tags, and `.no_exist/COMMIT/` notes what a commit lacks.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::id::MAIN;
use super::pins::{self, Pin};
use super::snapshot::Snapshot;
use super::{ModelId, say};
use queuellm_base::error::Result;

const MAX_DEPTH: usize = 8;
/// Git's shortest abbreviation of a commit.
const LEAST_COMMIT_DIGITS: usize = 7;

/// One repository's folder in the cache.
pub struct Repository {
    pub folder: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, id: &ModelId) -> Self {
        Self { folder: cache.join(format!("models--{}", id.repository.replace('/', "--"))) }
    }

    pub fn reference(&self, name: &str) -> PathBuf {
        self.folder.join("refs").join(name)
    }

    pub fn reference_names(&self) -> Vec<String> {
        list(&self.folder.join("refs"))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Where a download locks its file, as `huggingface_hub` does.
    pub fn locks(&self) -> PathBuf {
        self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default())
    }

    pub fn note(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// The id's pin. An id without one is pinned to the first snapshot that has its weights.
    pub fn pin(&self, id: &ModelId) -> Result<Option<Pin>> {
        let pins = pins::read(self)?;
        if let Some(pin) = pins.iter().find(|pin| pin.is_for(id)) {
            return Ok(Some(pin.clone()));
        }
        let in_snapshot = |commit: &String| {
            Some(Pin::new(id, commit, Snapshot::new(self, commit).choose(id.quant.as_deref())?))
        };
        let other_spelling = || {
            let mut siblings = pins.iter().filter(|pin| pin.revision == id.revision);
            siblings.find_map(|pin| in_snapshot(&pin.commit).filter(|own| own.model == pin.model))
        };
        let earlier = || {
            let pin = self.earlier_commits(id, &pins).iter().find_map(in_snapshot)?;
            say(format_args!(
                "{id}: the cache lacks the weights of the commit that {MAIN} names, so those of {} \
                 are used; `queuellm pull {id} --update` fetches the newest",
                pin.commit
            ));
            Some(pin)
        };
        let found = other_spelling()
            .or_else(|| in_snapshot(&self.commit_of(&id.revision)?))
            .or_else(earlier);
        // A cache that cannot be written is still of use.
        Ok(found.inspect(|pin| drop(pins::save(self, id, pin, false))))
    }

    pub fn cached_quants(&self, id: &ModelId) -> Vec<String> {
        let mut commits = self.earlier_commits(id, &pins::read(self).unwrap_or_default());
        commits.extend(self.commit_of(&id.revision));
        let quants = commits.iter().flat_map(|commit| Snapshot::new(self, commit).quants());
        Vec::from_iter(BTreeSet::from_iter(quants))
    }

    /// What a branch, a tag or the start of a commit names.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if let Ok(commit) = fs::read_to_string(self.reference(revision)) {
            return Some(commit.trim().to_owned()).filter(|commit| is_hash(commit));
        }
        let mut commits = self.commits();
        commits.retain(|commit| abbreviates(revision, commit));
        commits.pop().filter(|_| commits.is_empty())
    }

    /// The commits that `main` may have named before it was moved, newest first.
    fn earlier_commits(&self, id: &ModelId, pins: &[Pin]) -> Vec<String> {
        if id.revision != MAIN || self.commit_of(MAIN).is_none() {
            return Vec::new();
        }
        let named: Vec<_> =
            self.reference_names().iter().filter_map(|name| self.commit_of(name)).collect();
        let was_main =
            |commit: &str| pins.iter().any(|pin| pin.revision == MAIN && pin.commit == commit);
        let mut commits = self.commits();
        commits.retain(|commit| was_main(commit) || !named.contains(commit));
        commits.sort_by_cached_key(|commit| {
            Reverse(fs::metadata(self.snapshot(commit)).and_then(|folder| folder.modified()).ok())
        });
        commits
    }

    pub fn commits(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| is_hash(name)).collect()
    }
}

/// Only a hash from the hub may become part of a path.
pub fn is_hash(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn abbreviates(revision: &str, commit: &str) -> bool {
    revision.len() >= LEAST_COMMIT_DIGITS && commit.starts_with(&revision.to_ascii_lowercase())
}

/// Relative, and with no hidden part, `..` among them.
pub fn is_plain_path(path: &str) -> bool {
    !path.contains(char::is_control)
        && path.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
}

/// The files under a folder, by their paths from it.
pub fn list(folder: &Path) -> Vec<String> {
    let mut paths = Vec::new();
    add_files(folder, "", MAX_DEPTH, &mut paths);
    paths
}

fn add_files(folder: &Path, prefix: &str, depth: usize, paths: &mut Vec<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if name.starts_with('.') {
            continue;
        }
        if entry.path().is_file() {
            paths.push(format!("{prefix}{name}"));
        } else if depth > 0 {
            add_files(&entry.path(), &format!("{prefix}{name}/"), depth - 1, paths);
        }
    }
}
