//! Grammars on disk, one file each.
//!
//! A file is four lines and then the source: `queuellm-grammar VERSION`, the SHA-256 of all that
//! follows that line, the format, and the name. It is named by a hash, so a name is never a path.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::disk::{DiskFile, create_folder, sync_folder, write_atomically};
use queuellm_base::memory::{Ledger, Reservation, Shortfall};
use queuellm_base::show::hex;
use queuellm_grammar::Format;

const MAGIC: &str = "queuellm-grammar ";
const VERSION: u32 = 1;
const EXTENSION: &str = "grammar";

/// A format's name, in a stored file and as a field of LoadGrammar.
pub fn label(format: Format) -> &'static str {
    match format {
        Format::Gbnf => "gbnf",
        Format::JsonSchema => "json_schema",
        Format::Tools => "tools",
        Format::Terms => "terms",
        Format::DistinctTerms => "distinct_terms",
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the file is damaged: {0}")]
    Damaged(&'static str),
    #[error("the file has version {0}, and this QueueLLM reads version {VERSION}")]
    Newer(u32),
    #[error("the file does not fit: {0}")]
    Memory(#[from] Shortfall),
}

impl StoreError {
    fn is_newer(&self) -> bool {
        matches!(self.cause, Cause::Newer(_))
    }

    pub fn is_lack_of_memory(&self) -> bool {
        matches!(self.cause, Cause::Memory(_))
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        if error.is_newer() { Kind::Precondition } else { Kind::Internal }.error(error)
    }
}

fn at<T>(path: &Path, result: Result<T, impl Into<Cause>>) -> Result<T, StoreError> {
    result.map_err(|cause| StoreError { path: path.to_owned(), cause: cause.into() })
}

pub struct StoredGrammar {
    pub name: String,
    pub format: Format,
    pub source: String,
    _memory: Reservation,
}

pub struct GrammarStore {
    folder: PathBuf,
}

impl GrammarStore {
    /// Touches nothing: a server that is never given a grammar needs no state directory.
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join("grammars") }
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.folder.join(checksum(&[name.as_bytes()])).with_extension(EXTENSION)
    }

    /// The stored files, in a fixed order.
    pub fn files(&self) -> Result<Vec<PathBuf>, StoreError> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => at(&self.folder, entries)?,
        };
        let paths = entries.map(|entry| entry.map(|entry| entry.path()));
        let mut paths = at(&self.folder, paths.collect::<io::Result<Vec<_>>>())?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
        paths.sort();
        Ok(paths)
    }

    pub fn read(&self, path: &Path, ledger: &Arc<Ledger>) -> Result<StoredGrammar, StoreError> {
        let file = at(path, DiskFile::open(path))?;
        let size = at(path, file.size())?;
        let memory = at(path, ledger.reserve(size))?;
        let mut bytes = vec![0; size as usize];
        at(path, file.read(0, &mut bytes))?;
        let stored = at(path, parse(bytes, memory))?;
        if self.path_of(&stored.name) != path {
            return at(path, Err(Cause::Damaged("it was renamed")));
        }
        Ok(stored)
    }

    /// Replaces the file in one step, and returns once that would survive a power cut.
    pub fn write(&self, name: &str, format: Format, source: &str) -> Result<(), StoreError> {
        at(&self.folder, create_folder(&self.folder))?;
        let path = self.path_of(name);
        let _lock = self.lock_to_change(&path)?;
        let draft = self.folder.join("incoming.tmp");
        let written = write_atomically(&path, &draft, |file| fill(file, name, format, source));
        at(&path, written).map(drop)
    }

    /// False if there was no such file.
    pub fn remove(&self, name: &str) -> Result<bool, StoreError> {
        self.remove_file(&self.path_of(name))
    }

    pub fn remove_file(&self, path: &Path) -> Result<bool, StoreError> {
        if !at(path, path.try_exists())? {
            return Ok(false);
        }
        let _lock = self.lock_to_change(path)?;
        at(path, fs::remove_file(path).and_then(|()| sync_folder(&self.folder)))?;
        Ok(true)
    }

    /// Shuts out other processes, and refuses if `path` belongs to a newer QueueLLM.
    fn lock_to_change(&self, path: &Path) -> Result<File, StoreError> {
        let lock_path = self.folder.join("lock");
        let lock = at(&lock_path, File::create(&lock_path))?;
        at(&lock_path, lock.lock())?;
        let file = match DiskFile::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(lock),
            file => at(path, file)?,
        };
        let mut start = vec![0; at(path, file.size())?.min(64) as usize];
        at(path, file.read(0, &mut start))?;
        match after_version(&start) {
            Err(newer @ Cause::Newer(_)) => at(path, Err(newer)),
            _ => Ok(lock),
        }
    }
}

fn fill(file: &DiskFile, name: &str, format: Format, source: &str) -> io::Result<()> {
    let fields = format!("{}\n{name}\n", label(format));
    let sum = checksum(&[fields.as_bytes(), source.as_bytes()]);
    let header = format!("{MAGIC}{VERSION}\n{sum}\n{fields}");
    file.write(0, header.as_bytes())?;
    file.write(header.len() as u64, source.as_bytes())
}

fn parse(mut bytes: Vec<u8>, memory: Reservation) -> Result<StoredGrammar, Cause> {
    let (sum, summed) = split_line(after_version(&bytes)?)?;
    if sum != checksum(&[summed]) {
        return Err(Cause::Damaged("its checksum is wrong"));
    }
    let (format, rest) = split_line(summed)?;
    let all =
        [Format::Gbnf, Format::JsonSchema, Format::Tools, Format::Terms, Format::DistinctTerms];
    let known = all.into_iter().find(|&known| label(known) == format);
    let format = known.ok_or(Cause::Damaged("its format is unknown"))?;
    let (name, source) = split_line(rest)?;
    let (name, header) = (name.to_owned(), bytes.len() - source.len());
    bytes.drain(..header);
    let source = String::from_utf8(bytes).map_err(|_| Cause::Damaged("it is not UTF-8"))?;
    Ok(StoredGrammar { name, format, source, _memory: memory })
}

/// What follows the first line, if that names the version that this code reads.
fn after_version(bytes: &[u8]) -> Result<&[u8], Cause> {
    let (line, rest) = split_line(bytes)?;
    match line.strip_prefix(MAGIC).and_then(|version| version.parse().ok()) {
        Some(VERSION) => Ok(rest),
        Some(version) if version > VERSION => Err(Cause::Newer(version)),
        _ => Err(Cause::Damaged("it does not begin as a stored grammar does")),
    }
}

fn split_line(bytes: &[u8]) -> Result<(&str, &[u8]), Cause> {
    let end = bytes.iter().position(|&byte| byte == b'\n');
    end.and_then(|end| Some((str::from_utf8(&bytes[..end]).ok()?, &bytes[end + 1..])))
        .ok_or(Cause::Damaged("its header is incomplete"))
}

pub fn checksum(parts: &[&[u8]]) -> String {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part));
    hex(&hash.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;
    use queuellm_base::disk::faults::{FaultyDisk, sweep};
    use queuellm_base::memory::MIB;

    /// Version 1, which every later QueueLLM must still read.
    const VERSION_1: &str = include_str!("../../integration/fixtures/stored/v1.grammar");

    fn store_with(contents: &[u8]) -> (tempfile::TempDir, GrammarStore) {
        let folder = tempfile::tempdir().unwrap();
        let store = GrammarStore::new(folder.path());
        fs::create_dir(&store.folder).unwrap();
        fs::write(store.path_of("terms"), contents).unwrap();
        (folder, store)
    }

    fn read(store: &GrammarStore, name: &str) -> Result<StoredGrammar, StoreError> {
        store.read(&store.path_of(name), &Ledger::new(MIB))
    }

    #[test]
    fn version_1_is_read_and_written() {
        let (_folder, store) = store_with(VERSION_1.as_bytes());
        let stored = read(&store, "terms").unwrap();
        assert_eq!((stored.format, stored.source.as_str()), (Format::Gbnf, "root ::= \"é\"\n"));
        assert!(store.remove("terms").unwrap() && !store.remove("terms").unwrap());
        store.write("terms", stored.format, &stored.source).unwrap();
        assert_eq!(fs::read_to_string(store.path_of("terms")).unwrap(), VERSION_1);
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_noticed() {
        let parses = |bytes: Vec<u8>| parse(bytes, Ledger::new(0).empty()).is_ok();
        assert!(parses(VERSION_1.into()));
        for index in 0..VERSION_1.len() {
            let mut changed = Vec::from(VERSION_1);
            assert!(!parses(changed[..index].to_vec()), "cut at {index}");
            changed[index] ^= 1;
            assert!(!parses(changed), "changed at {index}");
        }
    }

    #[test]
    fn a_newer_file_is_never_read_replaced_or_removed() {
        let newer = b"queuellm-grammar 2\n\xff";
        let (_folder, store) = store_with(newer);
        assert!(read(&store, "terms").is_err_and(|error| error.is_newer()));
        assert!(store.write("terms", Format::Gbnf, "").unwrap_err().is_newer());
        assert!(store.remove("terms").unwrap_err().is_newer());
        assert_eq!(fs::read(store.path_of("terms")).unwrap(), newer);
    }

    #[test]
    fn a_name_keeps_its_old_or_its_new_grammar_whatever_fails() {
        let (folder, store) = store_with(VERSION_1.as_bytes());
        let disk = FaultyDisk::under(folder.path());
        let source = |name| read(&store, name).map(|stored| stored.source);
        let faulted = sweep(|fault| {
            store.write("terms", Format::Gbnf, "the old one").unwrap();
            disk.arm(fault);
            let written = store.write("terms", Format::Gbnf, "new");
            let (was_written, back) = (written.is_ok(), source("terms"));
            let others =
                store.write("other", Format::Gbnf, "").and_then(|()| store.remove("other"));
            let struck = disk.heal();

            let now = source("terms").unwrap();
            assert!(now == "new" || !was_written && now == "the old one", "{now}");
            assert!(back.iter().all(|back| *back == now));
            for error in [written.err(), back.err(), others.err()].into_iter().flatten() {
                assert!(matches!(error.cause, Cause::Io(_)) && !fault.is_harmless(), "{error}");
            }
            assert!(!store.folder.join("incoming.tmp").exists());
            store.remove("other").unwrap();
            struck
        });
        assert!(faulted.iter().all(|&count| count >= 10), "{faulted:?}");
    }

    #[test]
    fn writers_that_race_leave_a_whole_file() {
        let (folder, store) = store_with(VERSION_1.as_bytes());
        std::thread::scope(|scope| {
            for letter in ["a", "b", "c"] {
                let own = GrammarStore::new(folder.path());
                scope.spawn(move || {
                    for _ in 0..5 {
                        own.write("terms", Format::JsonSchema, &letter.repeat(50_000)).unwrap();
                        assert_eq!(read(&own, "terms").unwrap().source.len(), 50_000);
                    }
                });
            }
        });
        assert_eq!(store.files().unwrap(), [store.path_of("terms")]);
    }
}
