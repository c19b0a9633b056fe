//! The parts of the state directory, each known by its folder and the names that QueueLLM gives its files.

use std::fs;
use std::path::{Path, PathBuf};

/// When a part may be removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Removal {
    /// Running processes do without any file that they do not have open.
    AnyTime,
    /// Only while no process uses the directory.
    WhenIdle,
    /// Callers uploaded it, and its files refer to each other.
    OverHttp,
}

pub struct Part {
    pub name: &'static str,
    pub about: &'static str,
    pub removal: Removal,
    folders: &'static [&'static str],
    /// A name is this prefix and then hexadecimal digits.
    prefix: &'static str,
    /// Any will do if there are none.
    extensions: &'static [&'static str],
}

/// The state directory may be one that also holds the user's own files.
const LEAST_DIGITS: usize = 16;

const fn part(name: &'static str, folders: &'static [&'static str], about: &'static str) -> Part {
    Part { name, about, removal: Removal::WhenIdle, folders, prefix: "", extensions: &[] }
}

pub static PARTS: [Part; 10] = [
    Part {
        removal: Removal::AnyTime,
        extensions: &["prefix", "reused"],
        ..part("prefixes", &["kv"], "the KV of earlier prompts; only saves time")
    },
    Part {
        extensions: &["checkpoint"],
        ..part("checkpoints", &["kv"], "the KV of unfinished work; only saves time")
    },
    part("experts", &["experts"], "which experts are popular; only saves time"),
    part("timings", &["timings"], "whether the GPU or the CPU is faster for a model"),
    part("hashes", &["hashes"], "what `doctor` checks weights against"),
    Part {
        extensions: &["grammar"],
        ..part("grammars", &["grammars"], "grammars that callers have loaded")
    },
    Part {
        extensions: &["journal", "grammar"],
        ..part("requests", &["requests", "requests/grammars"], "unfinished durable requests")
    },
    Part {
        extensions: &["journal"],
        ..part("answers", &["requests/ended"], "durable requests that have ended")
    },
    Part {
        removal: Removal::OverHttp,
        prefix: "file-",
        ..part("files", &["files"], "uploads and results of /v1/files")
    },
    Part {
        removal: Removal::OverHttp,
        prefix: "batch_",
        ..part("batches", &["batches"], "jobs of /v1/batches")
    },
];

impl Part {
    /// Its files, with their sizes. Links are not among them.
    pub fn files(&self, state_dir: &Path) -> Vec<(PathBuf, u64)> {
        let all = self.folders.iter().flat_map(|folder| entries(&state_dir.join(folder)));
        all.filter(|path| self.owns(path)).flat_map(|path| self.sized(path)).collect()
    }

    fn owns(&self, path: &Path) -> bool {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_prefix(self.prefix));
        let digits = name.map_or(0, |name| name.bytes().take_while(u8::is_ascii_hexdigit).count());
        let is_ours = |extension: &&str| path.extension() == Some(extension.as_ref());
        digits >= LEAST_DIGITS
            && (self.extensions.is_empty() || self.extensions.iter().any(is_ours))
    }

    /// Only a batch is a folder, and those are counted but never removed.
    fn sized(&self, path: PathBuf) -> Vec<(PathBuf, u64)> {
        match path.symlink_metadata() {
            Ok(file) if file.is_file() => vec![(path, file.len())],
            Ok(file) if file.is_dir() && self.removal == Removal::OverHttp => {
                entries(&path).flat_map(|path| self.sized(path)).collect()
            }
            _ => Vec::new(),
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
