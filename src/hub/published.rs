//! The hash that a downloaded file was published with, from where its downloader left it.

use std::fs;
use std::path::Path;

use super::cache::is_hash;

/// In hexadecimal: a SHA-256, or Git's SHA-1 of a small file.
pub fn published_hash(path: &Path) -> Option<String> {
    let hash = blob_name(path).or_else(|| beside_local_dir(path))?;
    (is_hash(&hash) && [40, 64].contains(&hash.len())).then(|| hash.to_ascii_lowercase())
}

/// The hub's cache and Ollama both name a file by its hash.
fn blob_name(path: &Path) -> Option<String> {
    let blob = fs::canonicalize(path).ok().filter(|it| it.with_file_name("").ends_with("blobs"))?;
    let name = blob.file_name()?.to_str()?;
    Some(name.strip_prefix("sha256-").unwrap_or(name).to_owned())
}

/// `hf download --local-dir` notes each file's commit, its hash and when it arrived, a line each.
fn beside_local_dir(path: &Path) -> Option<String> {
    let note = path.ancestors().skip(1).find_map(|folder| {
        let note = folder.join(".cache/huggingface/download").join(path.strip_prefix(folder).ok()?);
        fs::read_to_string(note.with_added_extension("metadata")).ok()
    })?;
    Some(note.lines().nth(1)?.trim().to_owned())
}
