//! A download from start to end: list, choose, check, announce, transfer.

use std::io::Read;
use std::path::PathBuf;

use super::ModelId;
use super::cache::Repository;
use super::client::{Client, Listing, RemoteFile};
use super::files::{self, Quant, TOKENIZERS};
use super::progress::{Progress, say};
use super::store::Store;
use crate::checkpoint::gguf;
use crate::checkpoint::metadata::{Metadata, Value};
use crate::checkpoint::safetensors::{self, CONFIG, INDEX};
use crate::error::{Error, Result, bad_input};
use crate::machine::Awake;
use crate::memory::{Bytes, MIB};
use crate::show::quoted;

const OPTIONAL: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// The config and the index are fetched before the size is announced.
pub const MAX_DESCRIPTION_BYTES: u64 = 64 * MIB;

pub fn fetch(id: &ModelId, repository: &Repository) -> Result<PathBuf> {
    let client = Client::new(id)?;
    let Listing { commit, files } = client.listing()?;
    let store = Store { repository, client: &client, commit: &commit };
    let Needed { files: needed, model } = needed(id, &files, &store)?;
    let total = sum(needed.iter().map(|file| file.size));
    let lacking = sum(needed.iter().map(|file| store.lacks(file)));
    say(format_args!(
        "{id} is {}: downloading {} to {}",
        Bytes(total),
        Bytes(lacking),
        repository.folder.display()
    ));
    store.check_room(lacking)?;
    let _awake = Awake::keep("QueueLLM is downloading a model");
    let mut progress = Progress::new(total);
    needed.iter().try_for_each(|file| store.add(file, &mut progress))?;
    let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
    let quants = files::quants(&paths).len();
    if quants > 1 || quants == 1 && files::is_safetensors_model(&paths) {
        store.note_no_default_quant()?;
    }
    store.publish(&files)?;
    Ok(if model.is_empty() { store.snapshot() } else { store.snapshot().join(model) })
}

/// The files that make up a model.
pub struct Needed<'a> {
    pub files: Vec<&'a RemoteFile>,
    /// The file to open, or nothing if it is the folder.
    pub model: &'a str,
}

/// Refuses what it can of a model that would not run.
pub fn needed<'a>(id: &ModelId, files: &'a [RemoteFile], store: &Store) -> Result<Needed<'a>> {
    let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
    let source = Source { id, files, paths: &paths, store };
    if id.quant.is_none() && files::is_safetensors_model(&paths) {
        return Ok(Needed { files: source.safetensors_files()?, model: "" });
    }
    let shards = source.gguf_files()?;
    Ok(Needed { model: &shards[0].path, files: shards })
}

pub fn sum(sizes: impl Iterator<Item = u64>) -> u64 {
    sizes.fold(0, u64::saturating_add)
}

struct Source<'a, 'b> {
    id: &'b ModelId,
    files: &'a [RemoteFile],
    paths: &'b [&'a str],
    store: &'b Store<'b>,
}

impl<'a> Source<'a, '_> {
    fn find(&self, path: &str) -> Option<&'a RemoteFile> {
        self.files.iter().find(|file| file.path == path)
    }

    fn require(&self, path: &str) -> Result<&'a RemoteFile> {
        self.find(path)
            .ok_or_else(|| bad_input!("{} lacks the file {}", self.id.repository, quoted(path)))
    }

    /// Weights come last, so that a snapshot with all its weights has everything.
    fn safetensors_files(&self) -> Result<Vec<&'a RemoteFile>> {
        let mut needed = vec![self.fetch_description(CONFIG)?];
        safetensors::config::read_model(&self.store.snapshot().join(CONFIG))?;
        let tokenizer = TOKENIZERS.iter().find_map(|name| self.find(name));
        needed.push(tokenizer.map_or_else(|| self.require(TOKENIZERS[0]), Ok)?);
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
        if file.size > MAX_DESCRIPTION_BYTES {
            return Err(bad_input!(
                "{path} of {} is over {}",
                self.id,
                Bytes(MAX_DESCRIPTION_BYTES)
            ));
        }
        self.store.add(file, &mut Progress::new(file.size))?;
        Ok(file)
    }

    fn gguf_files(&self) -> Result<Vec<&'a RemoteFile>> {
        let quants = files::quants(self.paths);
        let quant = files::choose(&quants, self.id.quant.as_deref())
            .ok_or_else(|| self.choices(&quants))?;
        let shards: Vec<_> =
            quant.shards.iter().map(|path| self.require(path)).collect::<Result<_>>()?;
        if self.store.lacks(shards[0]) == shards[0].size
            && let Some(architecture) = self.peek_architecture(shards[0])
        {
            let metadata =
                Metadata::from([("general.architecture".into(), Value::Text(architecture))]);
            gguf::config::check_architecture(shards[0].path.as_ref(), &metadata)?;
        }
        Ok(shards)
    }

    /// Writers put the architecture first in the header. Any trouble shows again in the download.
    fn peek_architecture(&self, file: &RemoteFile) -> Option<String> {
        const KEY_AND_TYPE: &[u8] = b"general.architecture\x08\0\0\0";
        const KEY_OFFSET: usize = 32;
        let mut start = [0; 128];
        let (mut body, _) = self.store.client.open(self.store.commit, file, 0, Some(128)).ok()?;
        body.read_exact(&mut start).ok()?;
        let (length, rest) = start[KEY_OFFSET..].strip_prefix(KEY_AND_TYPE)?.split_first_chunk()?;
        let name = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
        String::from_utf8(name.to_vec()).ok()
    }

    fn choices(&self, quants: &[Quant]) -> Error {
        let repository = &self.id.repository;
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
        let mut choices: Vec<_> = quants.iter().map(|quant| (size(quant), quant.label)).collect();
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
