//! What the cache holds, model by model, and how to remove one without harming another.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::cache::{Repository, abbreviates};
use super::id::MAIN;
use super::{Hub, ModelId, files, pins};
use queuellm_base::disk::in_use::Users;
use queuellm_base::error::{Result, failed};

/// Stands in an id, in place of a quantisation, for the blobs that no snapshot has.
const INCOMPLETE: &str = "incomplete";
const WEIGHTS: [&str; 9] =
    ["safetensors", "gguf", "bin", "pt", "pth", "onnx", "h5", "msgpack", "ckpt"];
/// A larger file is taken for weights, whatever its name.
const LARGEST_COMPANION_BYTES: u64 = 64 << 20;
const SHORT_COMMIT_DIGITS: usize = 7;

/// A GGUF model, the other files of a snapshot, or what is left of interrupted downloads.
pub struct CachedModel {
    /// It names the commit only if the cache has several.
    pub id: String,
    pub commit: Option<String>,
    pub bytes: u64,
    pub downloaded: Option<SystemTime>,
    /// QueueLLM has downloaded or used it. Other programs share the cache.
    pub is_pinned: bool,
    repository: ModelId,
    folder: PathBuf,
    quant: Option<String>,
    /// As in a pin.
    model: String,
    files: Vec<PathBuf>,
}

impl Hub {
    pub fn folder(&self) -> &Path {
        &self.cache
    }

    /// In order of their ids.
    pub fn models(&self) -> Vec<CachedModel> {
        let ids = entries(&self.cache).filter_map(|path| {
            let (owner, name) =
                path.file_name()?.to_str()?.strip_prefix("models--")?.split_once("--")?;
            ModelId::parse(&format!("{owner}/{name}"))
        });
        let mut models = Vec::from_iter(ids.flat_map(|id| self.models_of(&id)));
        models.sort_by(|a, b| a.id.cmp(&b.id));
        models
    }

    /// The cached models that have the id's repository, and its revision and quantisation if it names them.
    /// An id does not tell `@main` from no revision, so `names_revision` does.
    pub fn models_matching(&self, id: &ModelId, names_revision: bool) -> Vec<CachedModel> {
        let repository = Repository::new(&self.cache, id);
        let pins = pins::read(&repository).unwrap_or_default();
        let named = repository.commit_of(&id.revision);
        let has_revision = |commit: &String| {
            abbreviates(&id.revision, commit)
                || named.as_ref() == Some(commit)
                || pins.iter().any(|pin| pin.revision == id.revision && pin.commit == *commit)
        };
        let has_quant = |cached: &CachedModel, wanted: &String| {
            cached.quant.iter().chain([&cached.model]).any(|name| name.eq_ignore_ascii_case(wanted))
                || pins.iter().any(|pin| pin.is_for(id) && pin.model == cached.model)
        };
        let mut models = self.models_of(id);
        models.retain(|cached| {
            (id.revision == MAIN && !names_revision
                || cached.commit.as_ref().is_some_and(has_revision))
                && id.quant.as_ref().is_none_or(|wanted| has_quant(cached, wanted))
        });
        models
    }

    fn models_of(&self, id: &ModelId) -> Vec<CachedModel> {
        let repository = Repository::new(&self.cache, id);
        let (pins, mut commits) =
            (pins::read(&repository).unwrap_or_default(), repository.commits());
        commits.sort();
        let describe = |commit: Option<&String>,
                        quant: Option<&str>,
                        model: &str,
                        files: Vec<PathBuf>| {
            let found = || files.iter().flat_map(fs::metadata);
            let short = commit.filter(|_| commits.len() > 1);
            let short = short.map(|it| format!("@{}", &it[..SHORT_COMMIT_DIGITS.min(it.len())]));
            let label = quant.map(|quant| format!(":{quant}"));
            CachedModel {
                id: [Some(id.repository.clone()), short, label].into_iter().flatten().collect(),
                commit: commit.cloned(),
                bytes: found().map(|file| file.len()).sum(),
                downloaded: found().flat_map(|file| file.modified()).max(),
                is_pinned: pins.iter().any(|pin| Some(&pin.commit) == commit && pin.model == model),
                repository: id.clone(),
                folder: repository.folder.clone(),
                quant: quant.map(Into::into),
                model: model.into(),
                files,
            }
        };
        let mut models = Vec::new();
        for commit in &commits {
            let snapshot = repository.snapshot(commit);
            // The folder that a link leads to is not the cache's.
            let mut rest =
                if snapshot.is_symlink() { vec![snapshot.clone()] } else { leaves(&snapshot) };
            let names = rest.iter().filter_map(|path| path.strip_prefix(&snapshot).ok()?.to_str());
            let names = Vec::from_iter(names.map(str::to_owned));
            let quants = files::quants(&Vec::from_iter(names.iter().map(String::as_str)));
            for quant in &quants {
                let shards = Vec::from_iter(quant.shards.iter().map(|shard| snapshot.join(shard)));
                rest.retain(|path| !shards.contains(path));
                models.push(describe(Some(commit), Some(quant.label), quant.shards[0], shards));
            }
            // A README beside GGUF files is no model. It goes with the last of them.
            if rest.iter().any(is_weights) || quants.is_empty() && !rest.is_empty() {
                models.push(describe(Some(commit), None, "", rest));
            }
        }
        let linked = linked_blobs(&repository);
        let blobs = repository.folder.join("blobs");
        let mut loose = if blobs.is_symlink() { Vec::new() } else { leaves(&blobs) };
        loose.retain(|blob| !linked.contains(blob));
        if !loose.is_empty() {
            models.push(describe(None, Some(INCOMPLETE), INCOMPLETE, loose));
        }
        models
    }

    /// Removes a model, and whatever of its snapshot and repository then holds no other. Returns the bytes
    /// that this freed, which are fewer than its size if another revision has the same files.
    pub fn remove(&self, model: &CachedModel) -> Result<u64> {
        let repository = Repository::new(&self.cache, &model.repository);
        let cannot = |error| failed!("cannot remove {} from {:?}: {error}", model.id, model.folder);
        let mut freed = unlink(&repository, &model.files).map_err(cannot)?;
        let mut left = self.models_of(&model.repository);
        left.retain(|other| other.commit != model.commit || other.files.iter().any(is_weights));
        if left.is_empty() {
            freed += unlink(&repository, &leaves(&repository.folder)).map_err(cannot)?;
            return ignore_absence(fs::remove_dir_all(&repository.folder))
                .map(|()| freed)
                .map_err(cannot);
        }
        let Some(commit) = &model.commit else { return Ok(freed) };
        let is_empty = left.iter().all(|other| other.commit != model.commit);
        if is_empty {
            freed += remove_snapshot(&repository, commit).map_err(cannot)?;
        }
        pins::forget(&repository, |pin| {
            pin.commit == *commit && (is_empty || pin.model == model.model)
        })?;
        Ok(freed)
    }
}

impl CachedModel {
    /// Who runs it, has one of its files open, or is downloading into its repository.
    pub fn user(&self, users: &Users) -> Option<String> {
        let repository = Repository { folder: self.folder.clone() };
        let snapshot = self.commit.as_ref().map(|commit| repository.snapshot(commit));
        let downloads = leaves(&repository.locks());
        self.files.iter().chain(&snapshot).chain(&downloads).find_map(|path| users.of(path))
    }
}

fn is_weights(path: impl AsRef<Path>) -> bool {
    let path = path.as_ref();
    path.extension().is_some_and(|extension| WEIGHTS.iter().any(|it| extension == *it))
        || fs::metadata(path).is_ok_and(|file| file.len() > LARGEST_COMPANION_BYTES)
}

fn remove_snapshot(repository: &Repository, commit: &str) -> io::Result<u64> {
    let snapshot = repository.snapshot(commit);
    let freed = unlink(repository, &leaves(&snapshot))?;
    ignore_absence(fs::remove_dir_all(snapshot))?;
    ignore_absence(fs::remove_dir_all(repository.note(commit, "")))?;
    ignore_absence(fs::remove_file(repository.folder.join(format!("trees/{commit}.json"))))?;
    // To `huggingface_hub`, a ref without a snapshot is a damaged cache.
    let names = repository.reference_names();
    let mut stale =
        names.iter().filter(|name| repository.commit_of(name).as_deref() == Some(commit));
    stale.try_for_each(|name| fs::remove_file(repository.reference(name))).map(|()| freed)
}

/// Removes files and links, and then their blobs unless a snapshot still has them. A link to anywhere
/// else is not followed.
fn unlink(repository: &Repository, files: &[PathBuf]) -> io::Result<u64> {
    let blobs = BTreeSet::from_iter(files.iter().filter_map(|link| blob_of(repository, link)));
    let remove = |path: &PathBuf| {
        let bytes = path.symlink_metadata().map_or(0, |it| if it.is_file() { it.len() } else { 0 });
        ignore_absence(fs::remove_file(path)).map(|()| bytes)
    };
    let freed = files.iter().map(remove).sum::<io::Result<u64>>()?;
    let linked = linked_blobs(repository);
    Ok(freed
        + blobs
            .iter()
            .filter(|blob| !linked.contains(*blob))
            .map(remove)
            .sum::<io::Result<u64>>()?)
}

fn linked_blobs(repository: &Repository) -> HashSet<PathBuf> {
    let links = leaves(&repository.folder.join("snapshots"));
    links.iter().filter_map(|link| blob_of(repository, link)).collect()
}

fn blob_of(repository: &Repository, link: &Path) -> Option<PathBuf> {
    let target = link.read_link().ok()?;
    target
        .parent()?
        .ends_with("blobs")
        .then(|| repository.folder.join("blobs").join(target.file_name().unwrap_or_default()))
}

/// Everything below a folder that is not one. A link to a folder counts as a file.
fn leaves(folder: &Path) -> Vec<PathBuf> {
    let below = |path: PathBuf| match path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
        true => leaves(&path),
        false => vec![path],
    };
    entries(folder).flat_map(below).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn ignore_absence(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
