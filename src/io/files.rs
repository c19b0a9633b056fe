//! Reads from a checkpoint's files that leave nothing in the page cache.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::throttle::Throttle;
use super::weight_file::WeightFile;
use super::{DiskQueues, Extents};
use queuellm_base::disk::{ALIGNMENT, DiskId};
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::memory::Region;
use queuellm_formats::Checkpoint;

/// A probe reads this much at a time, since its buffer is not in the ledger.
const PROBE_BYTES: usize = 64 << 10;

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

#[derive(Clone)]
struct Fault {
    message: String,
    /// The read that failed, if one did.
    read: Option<Extent>,
}

pub struct WeightFiles {
    files: Arc<[WeightFile]>,
    queues: Arc<DiskQueues>,
    throttle: Option<Arc<Throttle>>,
    bytes_read: Arc<AtomicU64>,
    fault: Mutex<Option<Fault>>,
    /// Reads hold this shared.
    is_open: Arc<RwLock<bool>>,
}

impl WeightFiles {
    pub fn open(paths: &[PathBuf], io: IoChoice, max_rate: Option<u64>) -> Result<Self> {
        Ok(Self {
            files: paths.iter().map(|path| WeightFile::open(path, io)).collect::<Result<_>>()?,
            queues: Arc::default(),
            throttle: max_rate.map(Throttle::new).map(Arc::new),
            bytes_read: Arc::default(),
            fault: Mutex::new(None),
            is_open: Arc::new(RwLock::new(true)),
        })
    }

    /// The files whose headers a checkpoint was read from, if they still are those.
    pub fn of(checkpoint: &Checkpoint, io: IoChoice, max_rate: Option<u64>) -> Result<Self> {
        let opened = Self::open(&checkpoint.files, io, max_rate)?;
        let mut pairs = opened.files.iter().zip(&checkpoint.stamps);
        match pairs.find(|(file, stamp)| file.stamp != **stamp) {
            Some((file, _)) => {
                Err(Error::Storage(format!("{} changed while it was opened", file.path.display())))
            }
            None => Ok(opened),
        }
    }

    /// The files of a draft head, which may be these. They share the queues and the cap on reads,
    /// but a fault of theirs is none of the model's.
    pub fn for_head(&self, checkpoint: &Checkpoint, io: IoChoice) -> Result<Self> {
        let is_same = self.files.iter().map(|file| &file.path).eq(&checkpoint.files);
        let files = if is_same { &self.files } else { &Self::of(checkpoint, io, None)?.files };
        Ok(Self {
            files: Arc::clone(files),
            queues: Arc::clone(&self.queues),
            throttle: self.throttle.clone(),
            bytes_read: Arc::clone(&self.bytes_read),
            fault: Mutex::new(None),
            is_open: Arc::clone(&self.is_open),
        })
    }

    pub fn mode(&self) -> &'static str {
        if self.is_direct() { "direct" } else { "buffered" }
    }

    pub fn is_direct(&self) -> bool {
        self.files.iter().all(|file| file.is_direct)
    }

    /// The queues for these files, and for the other files that are read beside them.
    pub fn queues(&self) -> &Arc<DiskQueues> {
        &self.queues
    }

    pub fn disk_of(&self, band: Extents) -> DiskId {
        self.disk_of_file(band.file())
    }

    pub fn disk_of_file(&self, file: usize) -> DiskId {
        self.files[file].disk
    }

    /// The measured bytes a second of the slowest disk that holds a file. Zero before any read has ended.
    pub fn read_rate(&self) -> f64 {
        let rates = self.files.iter().filter_map(|file| self.queues.read_rate(file.disk));
        rates.reduce(f64::min).unwrap_or(0.0)
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Fills a page-aligned buffer so that the extent lies at [`Extent::start`].
    pub fn read(&self, extent: Extent, buffer: &mut [u8], urgent: bool) -> Result<()> {
        let buffer = &mut buffer[..extent.buffer_len()];
        let file = &self.files[extent.file];
        let outcome = self.metered(buffer.len(), urgent, || {
            let is_open = self.is_open.read();
            is_open.then(|| file.read(extent, buffer))
        });
        outcome.ok_or_else(|| failed!("the engine was stopped"))?.map_err(|cause| {
            let (path, offset) = (file.path.display(), extent.offset);
            self.record_fault(
                format!("cannot read {path} at offset {offset}: {cause}"),
                Some(extent),
            )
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
        band.with_offsets()
            .try_for_each(|(extent, at)| self.read(extent, &mut buffer[at..], urgent))
    }

    /// Refuses further reads, and gives those under way a second to drop their pages from the page cache.
    pub fn close(&self) {
        if let Some(mut is_open) = self.is_open.try_write_for(Duration::from_secs(1)) {
            *is_open = false;
        }
    }

    /// Reads an extent into a buffer of its own, on this thread and so ahead of all that is queued.
    pub fn read_now<T>(&self, extent: Extent, visit: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let mut buffer = Region::new(extent.buffer_len())?;
        self.read(extent, &mut buffer, true)?;
        Ok(visit(&buffer[extent.start()..][..extent.len]))
    }

    /// Fails if a file was written to, or replaced, since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.iter().try_for_each(|file| {
            let path = file.path.display();
            file.check()
                .map_err(|cause| self.record_fault(format!("cannot use {path}: {cause}"), None))
        })
    }

    /// What went wrong with the files, until [`WeightFiles::probe`] finds that it has passed.
    pub fn fault(&self) -> Option<Error> {
        self.fault.lock().as_ref().map(|fault| Error::Storage(fault.message.clone()))
    }

    /// Looks for a change in the files, and repeats the read that failed.
    pub fn probe(&self) {
        let before = self.fault.lock().clone();
        let Some(Fault { read, .. }) = self.check_unchanged().ok().and(before) else { return };
        if read.is_none_or(|extent| self.is_readable(extent)) && self.fault.lock().take().is_some()
        {
            tracing::info!("the model's files can be read again");
        }
    }

    fn is_readable(&self, Extent { file, offset, len }: Extent) -> bool {
        // The descriptor may be of a disk that has gone and come back.
        let _ = self.files[file].reopen();
        let Ok(mut buffer) = Region::new(PROBE_BYTES + ALIGNMENT) else { return false };
        (0..len).step_by(PROBE_BYTES).all(|at| {
            let part = Extent { file, offset: offset + at as u64, len: PROBE_BYTES.min(len - at) };
            self.files[file].read(part, &mut buffer[..part.buffer_len()]).is_ok()
        })
    }

    /// Records only the first fault. Any other shows again once that one has passed.
    fn record_fault(&self, message: String, read: Option<Extent>) -> Error {
        self.fault.lock().get_or_insert_with(|| {
            tracing::warn!("{message}");
            Fault { message: message.clone(), read }
        });
        Error::Storage(message)
    }
}
