//! Chooses the files of a commit that an id needs, or lists the choices.

use std::path::Path;

use super::ModelId;
use super::client::RemoteFile;
use super::files::{self, OPTIONAL, Quant, TOKENIZERS};
use super::progress::Progress;
use super::store::Store;
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::memory::{Bytes, MIB};
use queuellm_base::show::quoted;
use queuellm_formats::SettingsCheck;
use queuellm_formats::file::shown;
use queuellm_formats::safetensors::{self, CONFIG, INDEX};

/// For a file that is fetched before the model's size is announced.
const MAX_DESCRIPTION_BYTES: u64 = 64 * MIB;

/// The files that make up a model.
pub struct Needed<'a> {
    pub files: Vec<&'a RemoteFile>,
    /// The file to open, or nothing if it is the folder.
    pub model: &'a str,
}

impl<'a> Needed<'a> {
    /// The weights, and the other files.
    pub fn split(&self) -> (Vec<&'a RemoteFile>, Vec<&'a RemoteFile>) {
        let is_weights = |file: &&RemoteFile| {
            [".safetensors", ".gguf"].iter().any(|end| file.path.ends_with(end))
        };
        self.files.iter().copied().partition(is_weights)
    }
}

/// `pinned` is the model that the id has meant so far, and goes on meaning while the repository has it.
pub fn needed<'a>(
    id: &ModelId,
    pinned: Option<&str>,
    files: &'a [RemoteFile],
    store: &Store,
    check: SettingsCheck,
) -> Result<Needed<'a>> {
    let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
    let listing = Listing { id, files, paths: &paths, store };
    let quants = files::quants(&paths);
    let as_pinned = quants.iter().find(|quant| Some(quant.shards[0]) == pinned);
    if as_pinned.is_none() && id.quant.is_none() && files::is_safetensors_model(&paths) {
        return Ok(Needed { files: listing.safetensors_files(check)?, model: "" });
    }
    let quant = as_pinned.or_else(|| files::choose(&quants, id.quant.as_deref()));
    let shards = &quant.ok_or_else(|| listing.choices(&quants))?.shards;
    let files = shards.iter().map(|path| listing.require(path)).collect::<Result<_>>()?;
    Ok(Needed { model: shards[0], files })
}

/// Downloads a file that should be small.
pub fn add_description(id: &ModelId, store: &Store, file: &RemoteFile) -> Result<()> {
    if file.size > MAX_DESCRIPTION_BYTES {
        return Err(bad_input!("{} of {id} is over {}", file.path, Bytes(MAX_DESCRIPTION_BYTES)));
    }
    store.add(file, &mut Progress::new(file.size))
}

/// Says why the model cannot run, naming its repository in place of `folder`, which holds its files.
pub fn refusal(id: &ModelId, folder: &Path, error: Error) -> Error {
    let Error::Input(cause) = error else { return error };
    let repository = &id.repository;
    let cause = cause.replace(&shown(folder), repository);
    let named = if cause.contains(repository) { cause } else { format!("{repository}: {cause}") };
    bad_input!("{named}; the weights were not downloaded")
}

pub fn sum(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

struct Listing<'a, 'b> {
    id: &'b ModelId,
    files: &'a [RemoteFile],
    paths: &'b [&'a str],
    store: &'b Store<'b>,
}

impl<'a> Listing<'a, '_> {
    fn find(&self, path: &str) -> Option<&'a RemoteFile> {
        self.files.iter().find(|file| file.path == path)
    }

    fn require(&self, path: &str) -> Result<&'a RemoteFile> {
        self.find(path)
            .ok_or_else(|| bad_input!("{} lacks the file {}", self.id.repository, quoted(path)))
    }

    fn safetensors_files(&self, check: SettingsCheck) -> Result<Vec<&'a RemoteFile>> {
        let mut needed = vec![self.fetch_description(CONFIG)?];
        let snapshot = self.store.snapshot();
        safetensors::settings::read(&snapshot.join(CONFIG), check)
            .map_err(|error| refusal(self.id, &snapshot, error))?;
        let tokenizer = TOKENIZERS.iter().find_map(|name| self.find(name));
        needed.push(tokenizer.ok_or_else(|| {
            let (repository, names) = (&self.id.repository, TOKENIZERS.join(", "));
            let cause = bad_input!("{repository} has no tokenizer that can be read ({names})");
            refusal(self.id, &snapshot, cause)
        })?);
        needed.extend(OPTIONAL.iter().filter_map(|name| self.find(name)));
        if self.paths.contains(&INDEX) {
            needed.push(self.fetch_description(INDEX)?);
        }
        for shard in files::safetensors_weights(&self.store.snapshot(), self.paths)? {
            needed.push(self.require(&shard)?);
        }
        Ok(needed)
    }

    fn fetch_description(&self, path: &str) -> Result<&'a RemoteFile> {
        let file = self.require(path)?;
        add_description(self.id, self.store, file).map(|()| file)
    }

    fn choices(&self, quants: &[Quant]) -> Error {
        let repository = ModelId { quant: None, ..self.id.clone() };
        let problem = match (&self.id.quant, quants) {
            (Some(_), []) if files::is_safetensors_model(self.paths) => {
                return bad_input!(
                    "{repository} has no GGUF files; name it without a quantisation"
                );
            }
            (_, []) => {
                return bad_input!(
                    "{repository} has neither safetensors weights with a {CONFIG} nor GGUF"
                );
            }
            (Some(wanted), _) => format!("has no single quantisation called {wanted:?}"),
            (None, _) => "has several quantisations".into(),
        };
        let size =
            |quant: &Quant| sum(quant.shards.iter().filter_map(|path| Some(self.find(path)?.size)));
        let mut choices: Vec<_> =
            files::distinct(quants).map(|quant| (size(quant), quant.label)).collect();
        choices.sort_unstable();
        let lines: String = choices
            .iter()
            .map(|&(size, label)| {
                format!("\n  {:>9}  {repository}:{label}", Bytes(size).to_string())
            })
            .collect();
        bad_input!("{repository} {problem}; choose one:{lines}")
    }
}
