//! Reads from a checkpoint's files that leave nothing in the page cache.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::Extents;
use super::throttle::Throttle;
use crate::disk::{self, ALIGNMENT, DiskFile};
use crate::error::{Result, bad_input, failed};
use crate::memory::Region;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum IoChoice {
    /// Direct where a test read works, and otherwise buffered.
    #[default]
    Auto,
    /// Past the page cache.
    Direct,
    /// Through the page cache, dropping what was read.
    Buffered,
}

/// A run of bytes in one file.
#[derive(Debug, Clone, Copy)]
pub struct Extent {
    pub file: usize,
    pub offset: u64,
    pub len: usize,
}

impl Extent {
    /// Where the bytes begin in a buffer that they were read into.
    pub fn start(self) -> usize {
        (self.offset % ALIGNMENT as u64) as usize
    }

    pub fn buffer_len(self) -> usize {
        (self.start() + self.len).next_multiple_of(ALIGNMENT)
    }
}

struct WeightFile {
    file: DiskFile,
    stamp: (u64, Option<SystemTime>),
}

pub struct WeightFiles {
    files: Vec<WeightFile>,
    throttle: Option<Throttle>,
    bytes_read: AtomicU64,
    /// `bytes_read` when the files were last found unchanged.
    bytes_checked: AtomicU64,
    /// Reads hold this shared.
    is_open: RwLock<bool>,
}

impl WeightFiles {
    pub fn open(paths: &[PathBuf], io: IoChoice, max_rate: Option<u64>) -> Result<Self> {
        Ok(Self {
            files: paths.iter().map(|path| WeightFile::open(path, io)).collect::<Result<_>>()?,
            throttle: max_rate.map(Throttle::new),
            bytes_read: AtomicU64::new(0),
            bytes_checked: AtomicU64::new(0),
            is_open: RwLock::new(true),
        })
    }

    pub fn mode(&self) -> &'static str {
        if self.is_direct() { "direct" } else { "buffered" }
    }

    pub fn is_direct(&self) -> bool {
        self.files.iter().all(|file| file.file.is_direct())
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Fills a page-aligned buffer so that the extent lies at [`Extent::start`].
    pub fn read(&self, extent: Extent, buffer: &mut [u8], urgent: bool) -> Result<()> {
        let buffer = &mut buffer[..extent.buffer_len()];
        let file = &self.files[extent.file];
        let outcome = self.metered(buffer.len(), urgent, || match *self.is_open.read() {
            true => file.read(extent, buffer),
            false => Err(io::Error::other("the engine was stopped")),
        });
        outcome.map_err(|cause| {
            let path = file.file.path().display();
            failed!("cannot read {path} at offset {}: {cause}", extent.offset)
        })
    }

    /// Makes a read of any file count against the cap, and in the total.
    pub fn metered<T>(&self, bytes: usize, urgent: bool, read: impl FnOnce() -> T) -> T {
        let end = self.throttle.as_ref().map(|cap| cap.book(Instant::now(), bytes, urgent));
        let outcome = read();
        if let Some(end) = end {
            std::thread::sleep(end.saturating_duration_since(Instant::now()));
        }
        self.bytes_read.fetch_add(bytes as u64, Relaxed);
        outcome
    }

    /// Fills a page-aligned buffer with all of a band's parts.
    pub fn read_band(&self, band: Extents, buffer: &mut [u8], urgent: bool) -> Result<()> {
        band.windows().try_for_each(|(extent, at)| self.read(extent, &mut buffer[at..], urgent))
    }

    /// Refuses further reads, and gives those under way a moment to drop what they cached.
    pub fn close(&self) {
        if let Some(mut is_open) = self.is_open.try_write_for(Duration::from_secs(1)) {
            *is_open = false;
        }
    }

    /// Reads an extent ahead of any read-ahead, into a buffer of its own.
    pub fn read_now<T>(&self, extent: Extent, visit: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mut buffer = Region::new(extent.buffer_len())?;
        self.read(extent, &mut buffer, true)?;
        Ok(visit(&buffer[extent.start()..][..extent.len]))
    }

    /// Fails if anything was read since a file was written to: memory may now mix two models.
    pub fn check_unchanged(&self) -> Result<()> {
        let read = self.bytes_read();
        let has_changed = |file: &&WeightFile| stamp(file.file.handle()).ok() != Some(file.stamp);
        if read != self.bytes_checked.load(Relaxed)
            && let Some(file) = self.files.iter().find(has_changed)
        {
            return Err(failed!("{} changed while it was in use", file.file.path().display()));
        }
        self.bytes_checked.store(read, Relaxed);
        Ok(())
    }
}

impl WeightFile {
    fn open(path: &Path, io: IoChoice) -> Result<Self> {
        let open = |direct: bool| -> io::Result<Self> {
            let file = DiskFile::open(path)?;
            disk::keep_uncached(file.handle());
            if direct {
                file.set_direct(true)?;
            }
            let opened = Self { stamp: stamp(file.handle())?, file };
            // Some file systems accept the flag and then refuse the read.
            let mut page = Region::new(ALIGNMENT).map_err(io::Error::other)?;
            opened.read(Extent { file: 0, offset: 0, len: 1 }, &mut page)?;
            Ok(opened)
        };
        let path = path.display();
        match io {
            IoChoice::Direct => {
                return open(true).map_err(|cause| {
                    bad_input!("cannot read {path} with direct I/O: {cause}; try --io buffered")
                });
            }
            IoChoice::Auto => open(true).or_else(|_| open(false)),
            IoChoice::Buffered => open(false),
        }
        .map_err(|cause| bad_input!("cannot read {path}: {cause}"))
    }

    fn read(&self, extent: Extent, buffer: &mut [u8]) -> io::Result<()> {
        let origin = extent.offset - extent.start() as u64;
        self.file.read_at_least(origin, extent.start() + extent.len, buffer)?;
        if !self.file.is_direct() {
            disk::forget(self.file.handle(), origin, buffer.len());
        }
        Ok(())
    }
}

fn stamp(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}
