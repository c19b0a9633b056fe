//! A model before its download: its small files, and its weights as true headers followed by holes.
//! Such a folder opens like any other, so it is checked and measured by the same code.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::client::RemoteFile;
use super::retry::{AttemptError, with_retries};
use super::store::Store;
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::memory::MIB;
use queuellm_formats::{gguf, safetensors};

/// Most safetensors headers fit in this much.
const FIRST_BYTES: u64 = MIB / 4;
const CONNECTIONS: usize = 8;
const RETRIES: u32 = 3;

/// Links to the files that the cache has. The others must be weights.
pub fn sparse_copy(files: &[&RemoteFile], store: &Store) -> Result<TempDir> {
    let folder = tempfile::tempdir().map_err(|cause| cannot_write(&std::env::temp_dir(), cause))?;
    let add = |file: &&RemoteFile| match store.local(file) {
        Some(local) => create(&folder.path().join(&file.path), |link| symlink(local, link)),
        None => SparseFile::create(store, file, folder.path())?.fetch_header(),
    };
    std::thread::scope(|scope| {
        let shares = files.chunks(files.len().div_ceil(CONNECTIONS).max(1));
        let threads: Vec<_> =
            shares.map(|share| scope.spawn(move || share.iter().try_for_each(add))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a fetch does not panic"))
    })?;
    Ok(folder)
}

/// A file of the true size, of which only some ranges are there.
struct SparseFile<'a> {
    store: &'a Store<'a>,
    remote: &'a RemoteFile,
    path: PathBuf,
    file: File,
}

impl<'a> SparseFile<'a> {
    fn create(store: &'a Store<'a>, remote: &'a RemoteFile, folder: &Path) -> Result<Self> {
        let path = folder.join(&remote.path);
        let file = create(&path, |path| {
            File::create(path).and_then(|file| file.set_len(remote.size).map(|()| file))
        })?;
        Ok(Self { store, remote, path, file })
    }

    /// What is wrong with a header shows when the model is opened.
    fn fetch_header(&self) -> Result<()> {
        let start = self.fetch(0..FIRST_BYTES)?;
        if !start.starts_with(gguf::MAGIC) {
            return self.fetch(FIRST_BYTES..safetensors::header_bytes(&start)).map(drop);
        }
        // A GGUF header does not say how long it is.
        let mut fetched = FIRST_BYTES;
        loop {
            if let Some(values) = gguf::needed_to_open(&self.path, fetched) {
                return self.fetch(values).map(drop);
            }
            if fetched >= self.remote.size.min(gguf::MAX_HEADER_BYTES) {
                return Ok(());
            }
            self.fetch(fetched..2 * fetched)?;
            fetched *= 2;
        }
    }

    /// Fills in as much of a range as the file has, and returns those bytes.
    fn fetch(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let range = range.start..range.end.min(self.remote.size);
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let task = format!("read the header of {}", self.remote.path);
        let bytes = with_retries(RETRIES, &task, || self.receive(&range))?;
        self.file
            .write_all_at(&bytes, range.start)
            .map_err(|cause| cannot_write(&self.path, cause))?;
        Ok(bytes)
    }

    fn receive(&self, range: &Range<u64>) -> Result<Vec<u8>, AttemptError> {
        let Store { client, commit, .. } = self.store;
        let (mut body, sent) = client.open(commit, self.remote, range.clone())?;
        // A server that ignores ranges sends the file from its start.
        let unwanted = range.start - sent.start;
        if unwanted > 2 * gguf::MAX_HEADER_BYTES {
            return Err(AttemptError::transient("the server sends only whole files"));
        }
        io::copy(&mut body.by_ref().take(unwanted), &mut io::sink())
            .map_err(AttemptError::transient)?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        body.read_exact(&mut bytes).map_err(AttemptError::transient)?;
        Ok(bytes)
    }
}

fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder.and_then(|()| make(path)).map_err(|cause| cannot_write(path, cause))
}

fn cannot_write(path: &Path, cause: io::Error) -> Error {
    failed!("cannot write {path:?}: {cause}; TMPDIR must name a folder that can hold sparse files")
}
