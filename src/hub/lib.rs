//! Models on the Hugging Face Hub, through the cache that Python's `huggingface_hub` also uses.

mod cache;
#[cfg(feature = "hub")]
mod client;
mod environment;
#[cfg(feature = "hub")]
mod fetch;
mod files;
mod id;
mod inventory;
#[cfg(feature = "hub")]
mod needed;
#[cfg(feature = "hub")]
mod outline;
mod pins;
#[cfg(feature = "hub")]
mod progress;
mod published;
mod resolve;
#[cfg(feature = "hub")]
mod retry;
mod snapshot;
#[cfg(feature = "hub")]
mod store;
#[cfg(feature = "hub")]
mod transfer;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cache::Repository;
pub use id::ModelId;
pub use inventory::CachedModel;
pub use published::published_hash;
pub use resolve::{resolve, resolve_checked, resolve_local, resolve_or_outline};
pub use snapshot::Cached;
use snapshot::{Gaps, Snapshot};

use queuellm_base::error::{Error, Result, bad_input};
use queuellm_formats::SettingsCheck;

/// What refuses a model that could not run, so that its weights are not downloaded.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub struct Checks {
    /// For `config.json`, before any other file is fetched.
    pub settings: SettingsCheck,
    /// For a copy of the model whose weights are only headers.
    pub model: fn(&Path) -> Result<()>,
}

#[derive(Clone)]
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

#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
impl Hub {
    pub fn from_environment() -> Result<Self> {
        let cache = environment::cache().ok_or_else(|| {
            bad_input!("there is no home folder for the model cache; set HF_HOME")
        })?;
        Ok(Self { cache: std::path::absolute(&cache).unwrap_or(cache) })
    }

    /// The model, if all of it is in the cache. The hub is asked only if the cache cannot tell.
    pub fn cached(&self, id: &ModelId) -> Result<Option<Cached>> {
        let repository = Repository::new(&self.cache, id);
        let Some(pin) = repository.pin(id)? else { return Ok(None) };
        let snapshot = Snapshot::new(&repository, &pin.commit);
        let Gaps { missing, doubtful } = snapshot.gaps(&pin.model);
        let cached = snapshot.weights(&pin.model).filter(|_| missing.is_empty());
        if cached.is_none() || doubtful.is_empty() {
            return Ok(cached);
        }
        #[cfg(feature = "hub")]
        if environment::offline().is_none()
            && let Ok(has_gaps) = fetch::has_gaps(id, &repository, &pin.commit)
        {
            return Ok(cached.filter(|_| !has_gaps));
        }
        say(format_args!(
            "warning: the cached {id} has no {}, and the hub cannot be asked whether it should; \
             `queuellm pull {id}` with the hub in reach settles that",
            doubtful.join(" or ")
        ));
        Ok(cached)
    }

    /// Downloads what the cache lacks of the model, reporting on stderr. Only an update leaves the
    /// commit that the id is pinned to.
    pub fn download(&self, id: &ModelId, is_update: bool, checks: Checks) -> Result<PathBuf> {
        #[cfg(feature = "hub")]
        if environment::offline().is_none() {
            return fetch::fetch(id, &Repository::new(&self.cache, id), is_update, checks);
        }
        Err(self.out_of_reach(id))
    }

    /// Fetches all of a model but the values of its weights.
    pub fn outline(&self, id: &ModelId, check: SettingsCheck) -> Result<Outline> {
        #[cfg(feature = "hub")]
        if environment::offline().is_none() {
            return fetch::outline(id, &Repository::new(&self.cache, id), check);
        }
        Err(self.out_of_reach(id))
    }

    fn out_of_reach(&self, id: &ModelId) -> Error {
        let repository = Repository::new(&self.cache, id);
        let reason = environment::offline().map_or_else(
            || "this build lacks the hub feature".into(),
            |name| format!("{name} is set"),
        );
        let pin = repository.pin(id).ok().flatten();
        let gaps = pin.map(|pin| Snapshot::new(&repository, &pin.commit).gaps(&pin.model));
        let (hint, names) = match gaps.unwrap_or_default().missing.join(", ") {
            missing if !missing.is_empty() => ("; the cached copy lacks ", missing),
            _ => ("; the cache has these quantisations: ", repository.cached_quants(id).join(", ")),
        };
        bad_input!(
            "cannot download {id} into the cache at {:?}, because {reason}{}{}",
            self.cache,
            if names.is_empty() { "" } else { hint },
            names.escape_debug()
        )
    }
}

fn say(line: impl Display) {
    // A closed stderr is no reason to stop a download.
    let _ = writeln!(io::stderr(), "{line}");
}
