//! Adds the files of one commit to the cache, beside any other process that does the same.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::cache::{Repository, abbreviates};
use super::client::{Client, RemoteFile};
use super::files::{self, OPTIONAL};
use super::pins::replace;
use super::progress::Progress;
use super::snapshot::{LISTED, NO_DEFAULT_QUANT};
use super::transfer::{transfer, write_error};
use queuellm_base::disk::free_bytes;
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::Bytes;

pub struct Store<'a> {
    pub repository: &'a Repository,
    pub client: &'a Client,
    pub commit: &'a str,
}

impl Store<'_> {
    pub fn snapshot(&self) -> PathBuf {
        self.repository.snapshot(self.commit)
    }

    fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.repository.folder.join("blobs").join(&file.hash)
    }

    fn partial(&self, file: &RemoteFile) -> PathBuf {
        self.blob(file).with_extension("incomplete")
    }

    fn is_linked(&self, file: &RemoteFile) -> bool {
        size_of(&self.snapshot().join(&file.path)) == Some(file.size)
    }

    fn has_blob(&self, file: &RemoteFile) -> bool {
        size_of(&self.blob(file)) == Some(file.size)
    }

    /// Where all of a file is, if it is here.
    pub fn local(&self, file: &RemoteFile) -> Option<PathBuf> {
        let places = [self.snapshot().join(&file.path), self.blob(file)];
        places.into_iter().find(|path| size_of(path) == Some(file.size))
    }

    /// The bytes of a file that are not here yet.
    pub fn lacks(&self, file: &RemoteFile) -> u64 {
        if self.local(file).is_some() {
            return 0;
        }
        file.size.saturating_sub(size_of(&self.partial(file)).unwrap_or(0))
    }

    pub fn free_bytes(&self) -> Option<u64> {
        self.repository.folder.ancestors().find_map(free_bytes)
    }

    pub fn check_free_space(&self, needed: u64) -> Result<()> {
        let folder = &self.repository.folder;
        match self.free_bytes() {
            Some(free) if free < needed => Err(failed!(
                "not enough disk space: the download needs {} and {folder:?} has {} free; \
                 HF_HOME moves the cache",
                Bytes(needed),
                Bytes(free)
            )),
            _ => Ok(()),
        }
    }

    /// Puts a file in the snapshot, downloading it unless some commit has the same content.
    pub fn add(&self, file: &RemoteFile, progress: &mut Progress) -> Result<()> {
        progress.start_file(&file.path);
        if !self.is_linked(file) {
            let _lock = self.lock(file, progress)?;
            // Another process may have done the work while this one waited.
            if !self.is_linked(file) {
                self.add_blob(file, progress)?;
                self.link(file)?;
            }
        }
        progress.finish_file(file.size);
        Ok(())
    }

    fn add_blob(&self, file: &RemoteFile, progress: &mut Progress) -> Result<()> {
        if self.has_blob(file) {
            return Ok(());
        }
        let partial = self.partial(file);
        create(&partial, |_| Ok(()))?;
        transfer(self.client, self.commit, file, &partial, progress)?;
        create(&self.blob(file), |blob| fs::rename(&partial, blob))
    }

    /// Notes what the commit lacks, so that the cache alone can tell whether a model is whole.
    pub fn note_absences(&self, files: &[RemoteFile]) -> Result<()> {
        let paths: Vec<_> = files.iter().map(|file| file.path.as_str()).collect();
        let quants = files::distinct(&files::quants(&paths)).count();
        let is_ambiguous = quants > 1 || quants == 1 && files::is_safetensors_model(&paths);
        let absent = OPTIONAL.into_iter().filter(|name| !paths.contains(name));
        let mut notes = absent.chain(is_ambiguous.then_some(NO_DEFAULT_QUANT)).chain([LISTED]);
        notes.try_for_each(|name| {
            create(&self.repository.note(self.commit, name), |path| fs::write(path, ""))
        })
    }

    /// Tells other programs that a branch or tag names this commit. What they downloaded before
    /// stays usable to them, if it has not changed.
    pub fn publish(&self, revision: &str, files: &[RemoteFile]) -> Result<()> {
        let mut unlinked = files.iter().filter(|file| self.has_blob(file) && !self.is_linked(file));
        unlinked.try_for_each(|file| self.link(file))?;
        if abbreviates(revision, self.commit) {
            return Ok(());
        }
        let path = self.repository.reference(revision);
        replace(self.repository, &path, self.commit.as_bytes())
            .map_err(|error| write_error(&path, error))
    }

    /// The same lock that `huggingface_hub` takes. It lasts until the file is dropped.
    fn lock(&self, file: &RemoteFile, progress: &Progress) -> Result<File> {
        create(&self.repository.locks().join(&file.hash).with_extension("lock"), |path| {
            let lock = File::options().append(true).create(true).open(path)?;
            // On a file system without locks the download goes ahead, and its hash is still checked.
            if let Err(TryLockError::WouldBlock) = lock.try_lock() {
                progress.note(format_args!("{}: waiting for another download of it", file.path));
                lock.lock()?;
            }
            Ok(lock)
        })
    }

    fn link(&self, file: &RemoteFile) -> Result<()> {
        let up = "../".repeat(file.path.split('/').count() + 1);
        create(&self.snapshot().join(&file.path), |link| {
            let _ = fs::remove_file(link);
            match std::os::unix::fs::symlink(format!("{up}blobs/{}", file.hash), link) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                // exFAT has no links, so the snapshot gets the file itself.
                Err(_) => fs::rename(self.blob(file), link),
                done => done,
            }
        })
    }
}

fn size_of(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|file| file.len())
}

/// Runs `make` once the folder for `path` exists.
fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder.and_then(|()| make(path)).map_err(|error| write_error(path, error))
}
