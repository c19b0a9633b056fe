//! The one way to the bytes of weights and of the state directory.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use super::ALIGNMENT;
use super::watch::UnderWay;

/// The waits before a failed read is tried again. Together they outlast the reset of a link.
const RETRY_PAUSES_MS: [u64; 4] = [1, 20, 400, 2000];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Read,
    /// Also a rename or a change of length.
    Write,
    Sync,
}

/// What changes when a file is written to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub size: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), modified: metadata.modified().ok() }
    }
}

/// The device that holds a file, as the system numbers it. Each partition or volume has its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskId(pub u64);

/// An open file whose transfers are positioned, and either whole or an error.
pub struct DiskFile {
    file: File,
    path: Arc<Path>,
    disk: DiskId,
    is_direct: AtomicBool,
}

impl DiskFile {
    /// For reading only.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_with(path, File::options().read(true))
    }

    /// `options` must not append, since that would ignore positions.
    pub fn open_with(path: &Path, options: &OpenOptions) -> io::Result<Self> {
        let file = options.open(path)?;
        let disk = DiskId(file.metadata()?.dev());
        Ok(Self { file, path: path.into(), disk, is_direct: AtomicBool::new(false) })
    }

    pub fn disk(&self) -> DiskId {
        self.disk
    }

    /// The name that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For locks, metadata and advice. Never for transfers.
    pub fn handle(&self) -> &File {
        &self.file
    }

    pub fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub fn is_direct(&self) -> bool {
        self.is_direct.load(Relaxed)
    }

    /// Turns transfers past the page cache on or off. Those must be aligned to [`ALIGNMENT`].
    pub fn set_direct(&self, direct: bool) -> io::Result<()> {
        super::set_direct(&self.file, direct)?;
        self.is_direct.store(direct, Relaxed);
        Ok(())
    }

    /// Fills `buffer`. The end of the file is [`ErrorKind::UnexpectedEof`].
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_at_least(offset, buffer.len(), buffer)
    }

    /// Fills the first `needed` bytes of `buffer`, whose rest may reach past the end of the file.
    pub fn read_at_least(&self, offset: u64, needed: usize, buffer: &mut [u8]) -> io::Result<()> {
        let (mut filled, mut pauses) = (0, RETRY_PAUSES_MS.into_iter());
        let mut passing = None;
        while filled < needed {
            let from = self.resume_point(filled);
            let (at, len) = (offset + from as u64, buffer.len() - from);
            let read = |len| self.file.read_at(&mut buffer[from..][..len], at);
            match call(&self.path, Operation::Read, at, len, read) {
                Ok(count) if from + count > filled => filled = from + count,
                Ok(_) => {
                    let cause = "the file ends early; was it truncated?";
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, cause));
                }
                Err(cause) => {
                    let Some(ms) = pauses.next().filter(|_| may_pass(&cause)) else {
                        return Err(cause);
                    };
                    passing = Some(cause);
                    pause(Duration::from_millis(ms));
                }
            }
        }
        if let Some(cause) = passing {
            tracing::warn!("a read of {:?} at offset {offset} was tried again: {cause}", self.path);
        }
        Ok(())
    }

    /// Writes all of `bytes`. After an error, any part of them may have been written.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut written = 0;
        while written < bytes.len() {
            let from = self.resume_point(written);
            let (at, rest) = (offset + from as u64, &bytes[from..]);
            let write = |len| self.file.write_at(&rest[..len], at);
            let end = from + call(&self.path, Operation::Write, at, rest.len(), write)?;
            if end <= written {
                return Err(ErrorKind::WriteZero.into());
            }
            written = end;
        }
        Ok(())
    }

    pub fn set_size(&self, size: u64) -> io::Result<()> {
        call(&self.path, Operation::Write, size, 0, |_| self.file.set_len(size))
    }

    /// Returns once what was written would survive a power cut. A failure is final: the system may
    /// have dropped the bytes, and would report a second try as a success.
    pub fn sync(&self) -> io::Result<()> {
        call(&self.path, Operation::Sync, 0, 0, |_| super::sync(&self.file))
    }

    /// Syncs, and drops the file from the page cache.
    pub fn settle(&self) -> io::Result<()> {
        call(&self.path, Operation::Sync, 0, 0, |_| super::settle(&self.file))
    }

    /// After a short transfer, a direct one must still begin on a boundary.
    fn resume_point(&self, done: usize) -> usize {
        if self.is_direct() { done - done % ALIGNMENT } else { done }
    }
}

/// As [`DiskFile::sync`] on each, but the drive is flushed only once. On Linux this also waits for
/// whatever other programs have written to the file system, so it pays only for many files.
pub fn sync_together(files: &[&DiskFile]) -> io::Result<()> {
    let is_possible = |first: &&&DiskFile| {
        files.iter().all(|file| file.disk == first.disk)
            && super::system::can_sync_together(&first.file)
    };
    let Some(first) = files.first().filter(is_possible) else {
        return files.iter().try_for_each(|file| file.sync());
    };
    let handles = Vec::from_iter(files.iter().map(|file| &file.file));
    call(&first.path, Operation::Sync, 0, 0, |_| super::system::sync_together(&handles))
}

/// Gives a file its name in one step. [`sync_folder`] makes that last.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    call(&to.into(), Operation::Write, 0, 0, |_| fs::rename(from, to))
}

/// Fills a private file at `draft`, and renames it to `path`. A crash leaves the old file or the whole
/// new one, and success means that the new one would survive a power cut.
///
/// The caller keeps others from using `draft` meanwhile. With one such name for a folder, crashes leave
/// at most one stray file there.
pub fn write_atomically<T, E: From<io::Error>>(
    path: &Path,
    draft: &Path,
    fill: impl FnOnce(&DiskFile) -> Result<T, E>,
) -> Result<(DiskFile, T), E> {
    let _ = fs::remove_file(draft);
    let write = || {
        let mut options = File::options();
        let file = DiskFile::open_with(
            draft,
            options.read(true).write(true).create_new(true).mode(0o600),
        )?;
        let filled = fill(&file)?;
        file.sync()?;
        rename(draft, path)?;
        sync_folder(path.parent().unwrap_or(path))?;
        Ok((file, filled))
    };
    write().inspect_err(|_| drop(fs::remove_file(draft)))
}

/// Returns once the names in a folder would survive a power cut.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    let opened = File::open(folder)?;
    call(&folder.into(), Operation::Sync, 0, 0, |_| super::sync_all(&opened))
}

/// Makes a private folder, and returns once that would survive a power cut.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    sync_folder(&folder.join(".."))
}

/// Whether the error may be the device's or the network's, and not the request's.
fn may_pass(cause: &io::Error) -> bool {
    let final_ones = [libc::EINVAL, libc::EBADF, libc::EISDIR, libc::EFAULT, libc::ESPIPE];
    cause.raw_os_error().is_some_and(|code| !final_ones.contains(&code))
}

fn pause(time: Duration) {
    // Fault injection meets thousands of lasting faults.
    #[cfg(any(test, feature = "testing"))]
    if super::faults::is_in_use() {
        return;
    }
    std::thread::sleep(time);
}

/// Every system call on stored bytes passes here. It is given how many of the `len` to transfer.
fn call<T>(
    path: &Arc<Path>,
    operation: Operation,
    offset: u64,
    len: usize,
    mut system_call: impl FnMut(usize) -> io::Result<T>,
) -> io::Result<T> {
    let _listed = UnderWay::begin(path, operation, offset);
    #[cfg(any(test, feature = "testing"))]
    let len = super::faults::intercept(path, operation, offset, len)?;
    loop {
        match system_call(len) {
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
