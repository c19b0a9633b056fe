//! Works out which files a `--model` path stands for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::file::{ModelFile, cannot_open, excerpt, problem};
use super::shards::ShardName;
use super::{gguf, safetensors};
use queuellm_base::error::Result;

const PICKLES: &str = "PyTorch pickles, which are not supported; convert the model to safetensors \
                       with transformers' `save_pretrained`";

pub enum Location {
    /// A GGUF file, or any shard of one.
    Gguf(PathBuf),
    /// A transformers folder, and the weights in it if the user chose them.
    Safetensors { folder: PathBuf, chosen: Option<PathBuf> },
}

pub fn locate(path: &Path) -> Result<Location> {
    if path.is_dir() { in_folder(path) } else { from_file(path) }
}

/// Content decides before the name does, since an Ollama blob has no extension.
fn from_file(path: &Path) -> Result<Location> {
    let signature = ModelFile::open(path)?.signature()?;
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new(".")).to_owned();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if signature.starts_with(gguf::MAGIC) {
        Ok(Location::Gguf(path.to_owned()))
    } else if name.ends_with(".safetensors") {
        Ok(Location::Safetensors { folder, chosen: Some(path.to_owned()) })
    } else if name == safetensors::CONFIG || name == safetensors::INDEX {
        in_folder(&folder)
    } else if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| signature.starts_with(*magic)) {
        Err(problem!(path, "is in the GGML format that GGUF replaced; get a GGUF of the model"))
    } else if is_pickle(&name) {
        Err(problem!(path, "files like this are {PICKLES}"))
    } else {
        Err(problem!(path, "is not a GGUF file (its magic number is wrong) or a safetensors file"))
    }
}

fn in_folder(folder: &Path) -> Result<Location> {
    let names = visible_names(folder)?;
    let any = |test: fn(&str) -> bool| names.iter().any(|name| test(name));
    let has_safetensors = any(|name| name.ends_with(".safetensors") || name == safetensors::INDEX);
    let is_model = |name: &&String| gguf_model_stem(name).is_some();
    let has_other = names.iter().filter(is_model).any(|name| !is_draft_head(name));
    let models = names.iter().filter(is_model).filter(|name| !(has_other && is_draft_head(name)));
    let ggufs = distinct_models(folder, models);

    if has_safetensors && (ggufs.is_empty() || any(|name| name == safetensors::CONFIG)) {
        Ok(Location::Safetensors { folder: folder.to_owned(), chosen: None })
    } else if let Some(gguf) = only_model(folder, ggufs)? {
        Ok(Location::Gguf(gguf))
    } else if any(is_pickle) {
        Err(problem!(folder, "its only weights (.bin, .pt or .pth) are {PICKLES}"))
    } else {
        Err(problem!(folder, "holds no weights: no .safetensors or .gguf file is in this folder"))
    }
}

/// A path without its `.gguf`, unless it is a vision projector's or an importance matrix's.
pub fn gguf_model_stem(path: &str) -> Option<&str> {
    let is_companion =
        path.contains("mmproj") || path.contains("imatrix") && type_in(path).is_none();
    path.strip_suffix(".gguf").filter(|_| !is_companion)
}

/// Whether a GGUF is named as llama.cpp's converter names a draft head.
pub fn is_draft_head(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with("mtp-"))
}

/// The last part of a name that reads as a weight type, such as `Q4_K_M` or `bf16`.
pub fn type_in(name: &str) -> Option<&str> {
    name.rsplit(['-', '.', '/']).find(|part| {
        let letters = part.find(|letter: char| letter.is_ascii_digit()).map(|digit| &part[..digit]);
        let families = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"];
        letters.is_some_and(|letters| {
            families.iter().any(|family| family.eq_ignore_ascii_case(letters))
        })
    })
}

fn is_pickle(name: &str) -> bool {
    let extension = name.rsplit_once('.').map(|(_, extension)| extension);
    matches!(extension, Some("bin" | "pt" | "pth")) && name != "training_args.bin"
}

/// Leaves out hidden files, among them the `._NAME` that macOS puts beside each file on exFAT.
pub fn visible_names(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).map_err(|error| cannot_open(folder, &error))? {
        let name = entry.map_err(|error| cannot_open(folder, &error))?.file_name();
        names.extend(name.into_string().ok().filter(|name| !name.starts_with('.')));
    }
    names.sort();
    Ok(names)
}

/// One file for each model among `names`: the shards of a set count once.
pub fn distinct_models<'a>(folder: &Path, names: impl Iterator<Item = &'a String>) -> Vec<PathBuf> {
    let mut seen = BTreeSet::new();
    let first_shard = |path: &PathBuf| ShardName::parse(path).map(|shard| shard.sibling(1));
    let paths = names.map(|name| folder.join(name));
    paths.filter(|path| first_shard(path).is_none_or(|first| seen.insert(first))).collect()
}

/// Refuses to guess between several models.
pub fn only_model(folder: &Path, mut models: Vec<PathBuf>) -> Result<Option<PathBuf>> {
    if models.len() <= 1 {
        return Ok(models.pop());
    }
    let name = |path: &PathBuf| excerpt(&path.file_name().unwrap_or_default().to_string_lossy());
    let names: Vec<String> = models.iter().take(30).map(name).collect();
    Err(problem!(folder, "holds {} models; name one file: {}", models.len(), names.join(", ")))
}
