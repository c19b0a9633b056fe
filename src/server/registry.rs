//! The grammars that Constrain can use, by name: those of the configuration, and those stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::names::check_name;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::MIB;
use queuellm_config::ServerSettings;
use queuellm_engine::{Engine, GrammarSource, LoadedGrammar};
use queuellm_grammar::{self as grammar, Format, GrammarError};
use queuellm_jobs::grammar_store::{GrammarStore, StoreError, label};

/// Decoding a UTF-16 file holds the file and a growing copy.
const MEMORY_PER_FILE_BYTE: u64 = 5;

#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    /// With the name of the field that held the source.
    #[error("{0}: {1}")]
    Grammar(&'static str, GrammarError),
    #[error("{0} grammars are loaded, which is the limit (server.max_grammars)")]
    Full(usize),
    #[error("there is no grammar named {0:?}")]
    NotFound(String),
    #[error("the grammar named {0:?} comes from the server's configuration: change it there")]
    Preloaded(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<RegistryError> for ApiError {
    fn from(error: RegistryError) -> Self {
        let kind = match error {
            RegistryError::Grammar(_, GrammarError::Memory(_)) | RegistryError::Full(_) => {
                Kind::Busy
            }
            RegistryError::Grammar(..) => Kind::Invalid,
            RegistryError::NotFound(_) => Kind::NotFound,
            RegistryError::Preloaded(_) => Kind::Precondition,
            RegistryError::Store(error) => return error.into(),
        };
        kind.error(error)
    }
}

#[derive(Clone)]
pub struct NamedGrammar {
    pub loaded: Arc<LoadedGrammar>,
    pub preloaded: bool,
}

/// The sources that the configuration names, for the engine to check its budget against. A pipe can
/// be read only once, and a large file only under the ledger, so those are left until they are loaded.
pub fn preloaded_sources(settings: &ServerSettings, budget: u64) -> Vec<(Format, Arc<str>)> {
    let files = settings.grammars.values().filter_map(|path| Some((path, path.metadata().ok()?)));
    let mut left = (budget / 4).max(8 * MIB);
    let small = files.filter(|(_, file)| {
        let rest = left.checked_sub(MEMORY_PER_FILE_BYTE.saturating_mul(file.len()));
        rest.filter(|_| file.is_file()).inspect(|&rest| left = rest).is_some()
    });
    let sources = small.filter_map(|(path, _)| grammar::file::read(path).ok());
    sources.map(|(format, source)| (format, source.into())).collect()
}

/// Reading is always quick. Changes block, and the caller makes them one at a time.
pub struct Registry {
    store: GrammarStore,
    limit: usize,
    entries: Mutex<BTreeMap<String, NamedGrammar>>,
    /// Stored files that did not load, until they are replaced or removed.
    problems: Mutex<BTreeMap<PathBuf, String>>,
}

impl Registry {
    /// A bad grammar in the configuration is an error. A bad stored one is only reported, so that
    /// the server can start and be given it again.
    pub fn open(engine: &Engine, settings: &ServerSettings, state_dir: &Path) -> Result<Self> {
        let registry = Self {
            store: GrammarStore::new(state_dir),
            limit: settings.max_grammars as usize,
            entries: Mutex::default(),
            problems: Mutex::default(),
        };
        for (name, path) in &settings.grammars {
            let preloaded = registry.preload(engine, name, path);
            preloaded
                .map_err(|error| bad_input!("cannot preload the grammar {name:?}: {error}"))?;
        }
        let stored = registry.store.files().unwrap_or_else(|error| {
            registry.report(state_dir.to_owned(), error.to_string());
            Vec::new()
        });
        for path in stored {
            match registry.restore(engine, &path) {
                Ok(()) => {}
                Err(RegistryError::Store(error)) => registry.report(path, error.to_string()),
                Err(error) => registry.report(path.clone(), format!("{}: {error}", path.display())),
            }
        }
        Ok(registry)
    }

    pub fn get(&self, name: &str) -> Option<NamedGrammar> {
        self.entries.lock().get(name).cloned()
    }

    pub fn source_with_id(&self, id: &str) -> Option<Arc<GrammarSource>> {
        let entries = self.entries.lock();
        entries.values().map(|entry| &entry.loaded.source).find(|source| source.id() == id).cloned()
    }

    pub fn entries(&self) -> BTreeMap<String, NamedGrammar> {
        self.entries.lock().clone()
    }

    pub fn problems(&self) -> Vec<String> {
        self.problems.lock().values().cloned().collect()
    }

    /// Nothing changes unless the grammar both compiles and is stored.
    pub fn load(
        &self,
        engine: &Engine,
        name: &str,
        format: Format,
        source: &str,
    ) -> Result<NamedGrammar, RegistryError> {
        let entry = self.prepare(engine, name, format, source)?;
        self.store.write(name, format, source)?;
        self.problems.lock().remove(&self.store.path_of(name));
        self.insert(name, entry.clone());
        Ok(entry)
    }

    pub fn remove(&self, name: &str) -> Result<(), RegistryError> {
        self.check_changeable(name)?;
        let was_stored = self.store.remove(name)?;
        self.problems.lock().remove(&self.store.path_of(name));
        let removed = self.entries.lock().remove(name);
        if removed.is_none() && !was_stored {
            return Err(RegistryError::NotFound(name.to_owned()));
        }
        tracing::info!(?name, "removed a grammar");
        Ok(())
    }

    fn preload(&self, engine: &Engine, name: &str, path: &Path) -> Result<()> {
        check_name("its name", name).map_err(|refusal| bad_input!("{refusal}"))?;
        if name.is_empty() {
            return Err(bad_input!("its name is empty"));
        }
        // A file that cannot be read, or is too large, gets its message from the reader.
        let size = path.metadata().map_or(0, |file| file.len());
        let size = size.min(grammar::file::MAX_BYTES as u64);
        let reserved = engine.ledger().reserve(MEMORY_PER_FILE_BYTE * size);
        let mut memory = reserved.map_err(|shortfall| bad_input!("{path:?}: {shortfall}"))?;
        let (format, mut source) = grammar::file::read(path)?;
        source.shrink_to_fit();
        memory
            .resize(source.len() as u64)
            .map_err(|shortfall| bad_input!("{path:?}: {shortfall}"))?;
        let entry = self.prepare(engine, name, format, &source);
        let entry = entry.map_err(|error| bad_input!("{path:?}: {error}"))?;
        self.insert(name, NamedGrammar { preloaded: true, ..entry });
        Ok(())
    }

    fn restore(&self, engine: &Engine, path: &Path) -> Result<(), RegistryError> {
        let stored = self.store.read(path, engine.ledger())?;
        let entry = self.prepare(engine, &stored.name, stored.format, &stored.source)?;
        self.insert(&stored.name, entry);
        Ok(())
    }

    /// Compiles a grammar, if it could go under this name.
    fn prepare(
        &self,
        engine: &Engine,
        name: &str,
        format: Format,
        source: &str,
    ) -> Result<NamedGrammar, RegistryError> {
        self.check_changeable(name)?;
        if self.get(name).is_none() && self.entries.lock().len() >= self.limit {
            return Err(RegistryError::Full(self.limit));
        }
        let loaded = engine.load_grammar(format, source);
        let loaded = loaded.map_err(|error| RegistryError::Grammar(label(format), error))?;
        Ok(NamedGrammar { loaded, preloaded: false })
    }

    fn check_changeable(&self, name: &str) -> Result<(), RegistryError> {
        match self.entries.lock().get(name) {
            Some(entry) if entry.preloaded => Err(RegistryError::Preloaded(name.to_owned())),
            _ => Ok(()),
        }
    }

    fn insert(&self, name: &str, entry: NamedGrammar) {
        tracing::info!(?name, grammar_id = entry.loaded.source.id(), "loaded a grammar");
        // Bound to a name, so that the old grammar is freed after the lock is.
        let _replaced = self.entries.lock().insert(name.to_owned(), entry);
    }

    fn report(&self, path: PathBuf, problem: String) {
        tracing::warn!(?problem, "a stored grammar was not loaded, and is left as it is");
        self.problems.lock().insert(path, problem);
    }
}
