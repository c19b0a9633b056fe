//! Models on the Hugging Face Hub, through the cache that Python's `huggingface_hub` also uses.

mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod fetch;
mod files;
mod id;
#[cfg(feature = "hub")]
mod outline;
#[cfg(feature = "hub")]
mod progress;
#[cfg(feature = "hub")]
mod store;
#[cfg(feature = "hub")]
mod transfer;

use std::env;
use std::path::{Path, PathBuf};

pub use cache::Cached;
use cache::Repository;
pub use id::ModelId;

use crate::error::{Error, Result, bad_input};

pub struct Hub {
    cache: PathBuf,
}

/// A stand-in for a model that is not downloaded. It opens as the model would, but has no weights.
pub struct Outline {
    pub path: PathBuf,
    pub download: Download,
    /// Removed when this is dropped.
    _folder: tempfile::TempDir,
}

/// What downloading a model would take.
#[derive(serde::Serialize)]
pub struct Download {
    pub bytes: u64,
    /// What the cache does not have yet.
    pub lacking_bytes: u64,
    pub free_bytes: Option<u64>,
    #[serde(skip)]
    pub folder: PathBuf,
}

impl Hub {
    pub fn from_environment() -> Result<Self> {
        let cache = path_variable("HF_HUB_CACHE")
            .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home()?.join("hub")))
            .ok_or_else(|| {
                bad_input!("there is no home folder for the model cache; set HF_HOME")
            })?;
        Ok(Self { cache: std::path::absolute(&cache).unwrap_or(cache) })
    }

    /// The model, if all of it is in the cache. This never uses the network.
    pub fn cached(&self, id: &ModelId) -> Option<Cached> {
        Repository::new(&self.cache, id).find(id.quant.as_deref())
    }

    /// Downloads what the cache lacks of the model's newest revision, reporting on stderr.
    pub fn download(&self, id: &ModelId) -> Result<PathBuf> {
        #[cfg(feature = "hub")]
        if !is_offline() {
            return fetch::fetch(id, &Repository::new(&self.cache, id));
        }
        Err(self.out_of_reach(id))
    }

    /// Fetches all of a model but the values of its weights.
    pub fn outline(&self, id: &ModelId) -> Result<Outline> {
        #[cfg(feature = "hub")]
        if !is_offline() {
            return outline::outline(id, &Repository::new(&self.cache, id));
        }
        Err(self.out_of_reach(id))
    }

    fn out_of_reach(&self, id: &ModelId) -> Error {
        let repository = Repository::new(&self.cache, id);
        let reason =
            if is_offline() { "HF_HUB_OFFLINE is set" } else { "this build lacks the hub feature" };
        let others = repository.cached_quants();
        let hint = if others.is_empty() { "" } else { "; the cache has these quantisations: " };
        bad_input!(
            "cannot download {id} into the cache at {:?}, because {reason}{hint}{}",
            self.cache,
            others.join(", ").escape_debug()
        )
    }
}

fn is_offline() -> bool {
    let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
    variable("HF_HUB_OFFLINE").is_some_and(is_on)
}

fn home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| {
        let caches =
            path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        Some(caches?.join("huggingface"))
    })
}

/// An empty variable counts as not set.
fn variable(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    match Path::new(&value).strip_prefix("~") {
        Ok(rest) => Some(env::home_dir()?.join(rest)),
        Err(_) => Some(value.into()),
    }
}
