//! One of a model's files, which must stay what it was when the model was opened.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use twox_hash::XxHash3_64;

use super::{Extent, IoChoice};
use queuellm_base::disk::{self, ALIGNMENT, DiskFile, DiskId, Stamp};
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::memory::Region;

/// Pages that tell two files apart where their size and date do not.
const SAMPLES: u64 = 8;
const REMEDY: &str = "put the original back, or restart to load this one";

pub struct WeightFile {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub is_direct: bool,
    pub disk: DiskId,
    sample: u64,
    /// Exchanged when the same file comes back under its name, as after a remount.
    open: Mutex<Arc<DiskFile>>,
}

impl WeightFile {
    pub fn open(path: &Path, io: IoChoice) -> Result<Self> {
        let opened = match io {
            IoChoice::Direct => Self::open_as(path, true),
            IoChoice::Auto => Self::open_as(path, true).or_else(|_| Self::open_as(path, false)),
            IoChoice::Buffered => Self::open_as(path, false),
        };
        let path = path.display();
        opened.map_err(|cause| match io {
            _ if cause.raw_os_error() == Some(libc::EIO)
                || cause.kind() == ErrorKind::UnexpectedEof =>
            {
                Error::Storage(format!("cannot read {path}: {cause}"))
            }
            IoChoice::Direct => {
                bad_input!("cannot read {path} with direct I/O: {cause}; try --io buffered")
            }
            _ => bad_input!("cannot read {path}: {cause}"),
        })
    }

    fn open_as(path: &Path, is_direct: bool) -> io::Result<Self> {
        let file = DiskFile::open(path)?;
        disk::keep_uncached(file.handle());
        if is_direct {
            file.set_direct(true)?;
        }
        let stamp = Stamp::of(&file.handle().metadata()?);
        // These reads are also a test: some file systems accept the flag and then refuse them.
        let (mut page, mut sample) = (Region::new(ALIGNMENT).map_err(io::Error::other)?, 0);
        for index in 0..SAMPLES {
            let offset = stamp.size / SAMPLES * index / ALIGNMENT as u64 * ALIGNMENT as u64;
            let len = (stamp.size - offset).min(ALIGNMENT as u64) as usize;
            read_pages(&file, Extent { file: 0, offset, len }, &mut page)?;
            sample = XxHash3_64::oneshot_with_seed(sample, &page[..len]);
        }
        let (disk, open) = (file.disk(), Mutex::new(Arc::new(file)));
        Ok(Self { path: path.to_owned(), stamp, is_direct, disk, sample, open })
    }

    /// A write updates a file's modification time before it changes a byte. That time is checked after
    /// every read, so no changed byte ever reaches a resident band, a KV page or a token.
    pub fn read(&self, extent: Extent, buffer: &mut [u8]) -> io::Result<()> {
        let file = self.current();
        read_pages(&file, extent, buffer)?;
        self.check_stamp(&file.handle().metadata()?)
    }

    /// Fails if the file was written to, or a different file has its path. Deleting it is harmless.
    pub fn check(&self) -> io::Result<()> {
        let own = self.current().handle().metadata();
        let inode = |metadata: &Metadata| (metadata.dev(), metadata.ino());
        match fs::metadata(&self.path) {
            Ok(named) if own.as_ref().ok().map(inode) != Some(inode(&named)) => self.reopen(),
            _ => self.check_stamp(&own?),
        }
    }

    /// Goes on with the file that has the name now, if it has the same size, date and samples.
    pub fn reopen(&self) -> io::Result<()> {
        let replaced = || io::Error::other(format!("it was replaced while in use; {REMEDY}"));
        // Before it is opened, since opening a pipe would wait.
        if Stamp::of(&fs::metadata(&self.path)?) != self.stamp {
            return Err(replaced());
        }
        let found = Self::open_as(&self.path, self.is_direct)?;
        if (found.stamp, found.sample) != (self.stamp, self.sample) {
            return Err(replaced());
        }
        *self.open.lock() = found.open.into_inner();
        Ok(())
    }

    fn current(&self) -> Arc<DiskFile> {
        Arc::clone(&self.open.lock())
    }

    fn check_stamp(&self, metadata: &Metadata) -> io::Result<()> {
        let change = match Stamp::of(metadata) {
            now if now == self.stamp => return Ok(()),
            now if now.size < self.stamp.size => "truncated",
            _ => "changed",
        };
        Err(io::Error::other(format!("it was {change} while in use; {REMEDY}")))
    }
}

fn read_pages(file: &DiskFile, extent: Extent, buffer: &mut [u8]) -> io::Result<()> {
    let origin = extent.offset - extent.start() as u64;
    file.read_at_least(origin, extent.start() + extent.len, buffer)?;
    if !file.is_direct() {
        disk::forget(file.handle(), origin, buffer.len());
    }
    Ok(())
}
