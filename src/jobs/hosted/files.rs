//! Uploaded files and the outputs of batches. A file is `ID.part` while it is written, and then
//! `ID.data`, which counts only once `ID.json` is there too.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::batches::INPUT;
use super::catalog::{Id, Listing, Lock, MAX_OBJECTS, Object, VERSION, at};
use super::{Hosted, Result};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::disk::{self, DiskFile};
use queuellm_base::memory::Bytes;
use queuellm_openai::unix_time;

/// As OpenAI's API gives it, and as it is stored.
#[derive(Serialize, Deserialize)]
pub struct FileObject {
    pub id: String,
    object: String,
    bytes: u64,
    created_at: u64,
    expires_at: Option<u64>,
    filename: String,
    pub purpose: String,
    status: String,
    queuellm: Provenance,
}

#[derive(Serialize, Deserialize)]
struct Provenance {
    version: u64,
}

impl Object for FileObject {
    const NOUN: &str = "file";
    const PREFIX: &str = "file-";
}

impl FileObject {
    fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| time <= unix_time())
    }
}

pub struct NewFile {
    pub filename: String,
    pub purpose: &'static str,
    pub expires_after_seconds: Option<u32>,
}

/// A file that is being written. Dropping it removes it.
pub struct Draft {
    id: Id,
    path: PathBuf,
    /// Locked, so that no sweep takes it for what a crash has left.
    file: DiskFile,
    written: u64,
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(self.written, bytes)?;
        self.written += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Draft {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let outcome = self.write_all(bytes);
        at(&self.path, outcome)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Hosted {
    /// Takes `bytes` of the quota until the upload ends.
    pub fn begin_upload(&self, bytes: u64) -> Result<Draft> {
        let lock = self.files.lock()?;
        self.check_quota(bytes)?;
        if let Some(free) = disk::free_bytes(&self.files.root).filter(|&free| free < bytes) {
            let message = format!("the state directory's disk has only {} free", Bytes(free));
            return Err(Kind::Storage.error(message));
        }
        let draft = self.draft(Id::new(None), &lock)?;
        at(&draft.path, draft.file.set_size(bytes)).map(|()| draft)
    }

    /// Refuses a file of this size if the quota has no room for it.
    pub(super) fn check_quota(&self, bytes: u64) -> Result<()> {
        let (mut count, mut used) = (0, 0);
        for extension in ["data", "part"] {
            for id in self.files.ids(extension) {
                count += 1;
                used += fs::metadata(self.files.path(id, extension)).map_or(0, |it| it.len());
            }
        }
        // A batch that has not ended keeps its input, even if that file has been deleted.
        let inputs =
            self.batches.ids("").into_iter().map(|id| self.batches.path(id, "").join(INPUT));
        used += inputs
            .flat_map(fs::metadata)
            .filter(|it| it.nlink() == 1)
            .map(|it| it.len())
            .sum::<u64>();
        let quota = self.settings.quota_bytes;
        let problem = if count >= MAX_OBJECTS {
            format!("there are {count} files, and the limit is {MAX_OBJECTS}")
        } else if used + bytes > quota {
            let [used, bytes, quota] = [used, bytes, quota].map(Bytes);
            format!(
                "files take {used}, and {bytes} more would pass {quota} (server.file_quota_mib)"
            )
        } else {
            return Ok(());
        };
        Err(quota_error(format!("{problem}; delete some files")))
    }

    pub(super) fn draft(&self, id: Id, _: &Lock) -> Result<Draft> {
        let (path, mut options) = (self.files.path(id, "part"), File::options());
        options.write(true).create(true).truncate(true).mode(0o600);
        let file = at(&path, DiskFile::open_with(&path, &options))?;
        at(&path, file.handle().lock())?;
        Ok(Draft { id, path, file, written: 0 })
    }

    /// Returns once the file would survive a power cut.
    pub fn keep(&self, draft: Draft, new: NewFile) -> Result<FileObject> {
        at(&draft.path, draft.file.set_size(draft.written).and_then(|()| draft.file.settle()))?;
        let created_at = unix_time();
        let file = FileObject {
            id: FileObject::name_of(draft.id),
            object: "file".into(),
            bytes: draft.written,
            created_at,
            expires_at: new.expires_after_seconds.map(|seconds| created_at + u64::from(seconds)),
            filename: new.filename,
            purpose: new.purpose.into(),
            status: "processed".into(),
            queuellm: Provenance { version: VERSION },
        };
        let lock = self.files.lock()?;
        at(&draft.path, disk::rename(&draft.path, &self.files.path(draft.id, "data")))?;
        self.files.write(draft.id, &file, &lock).map(|()| file)
    }

    pub fn file(&self, name: &str) -> Result<FileObject> {
        let file = self.files.read(FileObject::id_of(name)?)?;
        if file.has_expired() { Err(FileObject::not_found(name)) } else { Ok(file) }
    }

    pub fn list_files(&self, listing: &Listing, purpose: Option<&str>) -> Result<String> {
        let is_wanted = |file: &FileObject| purpose.is_none_or(|it| it == file.purpose);
        self.files.page(listing, |file| is_wanted(file) && !file.has_expired())
    }

    /// The file's bytes, and their number.
    pub fn content(&self, name: &str) -> Result<(File, u64)> {
        let (bytes, path) =
            (self.file(name)?.bytes, self.files.path(FileObject::id_of(name)?, "data"));
        at(&path, File::open(&path)).map(|content| (content, bytes))
    }

    /// A batch that reads the file has its own link to it, and goes on.
    pub fn delete_file(&self, name: &str) -> Result<()> {
        let id = FileObject::id_of(name)?;
        if let Some(error) = self.file(name).err().filter(|error| error.kind != Kind::DataLoss) {
            return Err(error);
        }
        let _lock = self.files.lock()?;
        let path = self.files.path(id, "json");
        at(&path, fs::remove_file(&path).and_then(|()| disk::sync_folder(&self.files.root)))?;
        let _ = fs::remove_file(self.files.path(id, "data"));
        Ok(())
    }

    /// Removes the files that have expired, and what a crash has left of others.
    pub(super) fn sweep_files(&self) -> Result<()> {
        if !self.files.root.is_dir() {
            return Ok(());
        }
        let (_lock, path) = (self.files.lock()?, |id, extension| self.files.path(id, extension));
        for id in self.files.ids("data") {
            let read = self.files.read(id);
            if read.map_or_else(|error| error.kind == Kind::NotFound, |file| file.has_expired()) {
                let _ = [path(id, "json"), path(id, "data")].map(fs::remove_file);
            }
        }
        for part in self.files.ids("part").into_iter().map(|id| path(id, "part")) {
            if File::open(&part).is_ok_and(|file| file.try_lock().is_ok()) {
                let _ = fs::remove_file(part);
            }
        }
        Ok(())
    }
}

pub(super) fn quota_error(message: String) -> ApiError {
    Kind::TooLarge.error(message).coded("quota_exceeded")
}
