//! A file of saved pages, and where one page lies in it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Group;
use queuellm_base::disk::{self, DiskFile};

/// The extension of a file that is still being made.
const UNFINISHED: &str = "tmp";

pub struct PageFile {
    pub file: DiskFile,
    /// Where it is kept. The spill file has no name.
    pub path: Option<PathBuf>,
}

impl PageFile {
    pub fn new(file: DiskFile, path: Option<PathBuf>, direct: bool) -> Self {
        disk::keep_uncached(file.handle());
        if direct {
            // Where it is refused, transfers stay buffered.
            let _ = file.set_direct(true);
        }
        Self { file, path }
    }

    /// What messages call it.
    pub fn name(&self) -> String {
        let folder = self.file.path().parent().unwrap_or(Path::new(""));
        let spill = || format!("the spill file in {}", folder.display());
        self.path.as_ref().map_or_else(spill, |path| path.display().to_string())
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let report = |cause: &io::Error| {
            tracing::warn!("cannot read {} at offset {offset}: {cause}", self.name());
        };
        if !self.attempt(|| self.file.read(offset, buffer)).inspect_err(report)? {
            disk::forget(self.file.handle(), offset, buffer.len());
        }
        Ok(())
    }

    pub fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        self.attempt(|| self.file.write(offset, buffer)).map(drop)
    }

    /// Takes what was written out of the page cache, where it went through that.
    pub fn settle(&self) -> io::Result<()> {
        if self.file.is_direct() { Ok(()) } else { self.file.settle() }
    }

    /// Returns whether the transfer was direct. Some file systems accept the flag and refuse the work.
    fn attempt(&self, mut transfer: impl FnMut() -> io::Result<()>) -> io::Result<bool> {
        let was_direct = self.file.is_direct();
        match transfer() {
            Err(cause) if was_direct && cause.kind() == ErrorKind::InvalidInput => {
                self.file.set_direct(false)?;
                transfer().map(|()| false)
            }
            outcome => outcome.map(|()| was_direct),
        }
    }
}

/// Where a block is saved.
#[derive(Clone)]
pub struct DiskLocation {
    pub file: Arc<PageFile>,
    /// Of the first layer's page.
    pub offset: u64,
    pub layer_stride: u64,
    /// For each layer, one for every [`Group::checked_bytes`] of its page.
    pub checksums: Arc<[u64]>,
}

impl DiskLocation {
    pub fn offset_of(&self, layer: usize) -> u64 {
        self.offset + layer as u64 * self.layer_stride
    }

    pub fn is_spill(&self) -> bool {
        self.file.path.is_none()
    }

    /// Whether `next` lies right after this page, of `bytes` bytes, in every layer.
    pub fn adjoins(&self, next: &Self, bytes: usize) -> bool {
        Arc::ptr_eq(&self.file, &next.file) && self.offset + bytes as u64 == next.offset
    }

    /// Reads one layer's page. False if that fails, or if it is not what was written.
    pub fn read(&self, group: &Group, layer: usize, buffer: &mut [u8]) -> bool {
        let count = group.checksums() / group.layers;
        self.file.read(self.offset_of(layer), buffer).is_ok()
            && page_checksums(group, buffer)
                .eq(self.checksums[layer * count..][..count].iter().copied())
    }
}

pub fn page_checksums(group: &Group, page: &[u8]) -> impl Iterator<Item = u64> {
    page.chunks(group.checked_bytes()).map(checksum)
}

pub fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

/// A new file that only this user can read, locked for as long as it is open.
pub fn create_unfinished(folder: &Path) -> io::Result<(DiskFile, PathBuf)> {
    static MADE: AtomicU64 = AtomicU64::new(0);
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut options = File::options();
    options.read(true).write(true).create_new(true).mode(0o600);
    loop {
        let name = format!("{}-{}.{UNFINISHED}", std::process::id(), MADE.fetch_add(1, Relaxed));
        let path = folder.join(name);
        match DiskFile::open_with(&path, &options) {
            // Processes in different containers can have one id.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            Err(cause) => return Err(cause),
            Ok(file) => {
                // Without the lock another process may sweep the name away, which loses only a copy.
                let _ = file.handle().try_lock();
                return Ok((file, path));
            }
        }
    }
}

/// Removes the unfinished files whose makers have died.
pub fn sweep_unfinished(folder: &Path) {
    for path in files_with_extension(folder, UNFINISHED) {
        if File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(path);
        }
    }
}

pub fn files_with_extension(folder: &Path, extension: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
    files.map(|entry| entry.path()).filter(move |path| path.extension() == Some(extension.as_ref()))
}
