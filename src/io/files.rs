//! Reads from a checkpoint's files that leave nothing in the page cache.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::copies::{Copies, ModelCopy, Route};
use super::throttle::Throttle;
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
    copies: Arc<Copies>,
    queues: Arc<DiskQueues>,
    bytes_read: Arc<AtomicU64>,
    fault: Mutex<Option<Fault>>,
    /// Reads hold this shared.
    is_open: Arc<RwLock<bool>>,
}

fn throttle(max_rate: Option<u64>) -> Option<Arc<Throttle>> {
    max_rate.map(Throttle::new).map(Arc::new)
}

impl WeightFiles {
    pub fn open(paths: &[PathBuf], io: IoChoice, max_rate: Option<u64>) -> Result<Self> {
        Ok(Self::new(vec![ModelCopy::open(paths, io, throttle(max_rate))?]))
    }

    /// The files whose headers a checkpoint was read from, if they still are those.
    pub fn of(checkpoint: &Checkpoint, io: IoChoice, max_rate: Option<u64>) -> Result<Self> {
        Self::mirrored(checkpoint, &[], io, max_rate)
    }

    /// The same, with [mirrors](super::Mirrors::of). Each copy has the cap to itself.
    pub fn mirrored(
        checkpoint: &Checkpoint,
        mirrors: &[Checkpoint],
        io: IoChoice,
        max_rate: Option<u64>,
    ) -> Result<Self> {
        let copies = [checkpoint].into_iter().chain(mirrors);
        let copies = copies.map(|copy| ModelCopy::of(copy, io, throttle(max_rate)));
        copies.collect::<Result<_>>().map(Self::new)
    }

    pub(crate) fn new(copies: Vec<ModelCopy>) -> Self {
        Self {
            copies: Arc::new(Copies::new(copies)),
            queues: Arc::default(),
            bytes_read: Arc::default(),
            fault: Mutex::new(None),
            is_open: Arc::new(RwLock::new(true)),
        }
    }

    /// The files of a draft head, which may be these. They share the queues and the cap on reads,
    /// but a fault of theirs is none of the model's.
    pub fn for_head(&self, checkpoint: &Checkpoint, io: IoChoice) -> Result<Self> {
        let ModelCopy { files, throttle, .. } = &self.copies.all[0];
        let copies = match files.iter().map(|file| &file.path).eq(&checkpoint.files) {
            true => Arc::clone(&self.copies),
            false => Arc::new(Copies::new(vec![ModelCopy::of(checkpoint, io, throttle.clone())?])),
        };
        Ok(Self {
            copies,
            queues: Arc::clone(&self.queues),
            bytes_read: Arc::clone(&self.bytes_read),
            fault: Mutex::new(None),
            is_open: Arc::clone(&self.is_open),
        })
    }

    pub fn mode(&self) -> &'static str {
        if self.is_direct() { "direct" } else { "buffered" }
    }

    pub fn is_direct(&self) -> bool {
        self.copies.all.iter().flat_map(|copy| &copy.files).all(|file| file.is_direct)
    }

    /// The queues for these files, and for the other files that are read beside them.
    pub fn queues(&self) -> &Arc<DiskQueues> {
        &self.queues
    }

    pub(crate) fn copies(&self) -> &Copies {
        &self.copies
    }

    pub(crate) fn route(&self, file: usize, bytes: usize) -> Route {
        self.copies.route(&self.queues, file, bytes)
    }

    /// The disks that are read, of every copy in use.
    fn disks(&self) -> BTreeSet<DiskId> {
        self.copies.in_use().flat_map(|(_, copy)| &copy.files).map(|file| file.disk).collect()
    }

    /// The measured bytes a second of each copy's slowest disk, added up. Zero before any read has ended.
    pub fn read_rate(&self) -> f64 {
        let slowest = self.copies.in_use().filter_map(|(_, copy)| {
            let disks = BTreeSet::from_iter(copy.files.iter().map(|file| file.disk));
            let rates = disks.into_iter().filter_map(|it| Some((it, self.queues.read_rate(it)?)));
            rates.min_by(|a, b| a.1.total_cmp(&b.1))
        });
        BTreeMap::from_iter(slowest).values().fold(0.0, |sum, rate| sum + rate)
    }

    /// How long the disks have had reads under way, on average.
    pub fn busy_time(&self) -> Duration {
        let disks = self.disks();
        let total: Duration = disks.iter().map(|&disk| self.queues.busy_time(disk)).sum();
        total / disks.len().max(1) as u32
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Fills a page-aligned buffer so that the extent lies at [`Extent::start`].
    pub fn read(&self, extent: Extent, buffer: &mut [u8], urgent: bool) -> Result<()> {
        self.read_from(self.route(extent.file, extent.len).copy, extent, buffer, urgent).map(drop)
    }

    /// The same from one copy, or from another if that one fails. Returns the copy that was read.
    pub(crate) fn read_from(
        &self,
        mut copy: usize,
        extent: Extent,
        buffer: &mut [u8],
        urgent: bool,
    ) -> Result<usize> {
        let buffer = &mut buffer[..extent.buffer_len()];
        loop {
            copy = self.copies.or_another(copy);
            let file = &self.copies.all[copy].files[extent.file];
            let outcome = self.metered_on(copy, buffer.len(), urgent, || {
                let is_open = self.is_open.read();
                is_open.then(|| file.read(extent, buffer))
            });
            let Err(cause) = outcome.ok_or_else(|| failed!("the engine was stopped"))? else {
                return Ok(copy);
            };
            let (path, offset) = (file.path.display(), extent.offset);
            let message = format!("cannot read {path} at offset {offset}: {cause}");
            if !self.copies.drop_copy(copy, &message) {
                return Err(self.record_fault(message, Some(extent)));
            }
        }
    }

    /// Makes a read of any file count against the first copy's cap, and in the total.
    pub fn metered<T>(&self, bytes: usize, urgent: bool, read: impl FnOnce() -> T) -> T {
        self.metered_on(0, bytes, urgent, read)
    }

    fn metered_on<T>(
        &self,
        copy: usize,
        bytes: usize,
        urgent: bool,
        read: impl FnOnce() -> T,
    ) -> T {
        let throttle = self.copies.all[copy].throttle.as_ref();
        let end = throttle.map(|cap| cap.book(Instant::now(), bytes, urgent));
        let outcome = read();
        if let Some(end) = end {
            std::thread::sleep(end.saturating_duration_since(Instant::now()));
        }
        self.bytes_read.fetch_add(bytes as u64, Relaxed);
        outcome
    }

    /// Fills a page-aligned buffer with all of a band's parts.
    pub fn read_band(&self, band: Extents, buffer: &mut [u8], urgent: bool) -> Result<()> {
        let Route { copy, .. } = self.route(band.file(), band.bytes());
        self.read_band_from(copy, band, buffer, urgent).map(drop)
    }

    /// The same, as [`WeightFiles::read_from`].
    pub(crate) fn read_band_from(
        &self,
        copy: usize,
        band: Extents,
        buffer: &mut [u8],
        urgent: bool,
    ) -> Result<usize> {
        band.with_offsets().try_fold(copy, |copy, (extent, at)| {
            self.read_from(copy, extent, &mut buffer[at..], urgent)
        })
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

    /// Drops each copy in which a file was written to, or replaced, since it was opened. Fails if
    /// that is the last.
    pub fn check_unchanged(&self) -> Result<()> {
        for (index, copy) in self.copies.in_use() {
            let Some((path, cause)) = copy.change() else { continue };
            let message = format!("cannot use {}: {cause}", path.display());
            if !self.copies.drop_copy(index, &message) {
                return Err(self.record_fault(message, None));
            }
        }
        Ok(())
    }

    /// What went wrong with the files, until [`WeightFiles::probe`] finds that it has passed.
    pub fn fault(&self) -> Option<Error> {
        self.fault.lock().as_ref().map(|fault| Error::Storage(fault.message.clone()))
    }

    /// Looks for a change in the files, and repeats the read that failed. While the last copy fails,
    /// those that were dropped are tried again.
    pub fn probe(&self) {
        let fault = self.fault.lock().clone();
        let Some(Fault { read, .. }) = fault else {
            return drop(self.check_unchanged());
        };
        let is_sound = |copy: &&ModelCopy| {
            copy.change().is_none() && read.is_none_or(|extent| is_readable(copy, extent))
        };
        let (dropped, in_use): (Vec<_>, Vec<_>) =
            self.copies.all.iter().partition(|copy| copy.is_dropped());
        if let Some(copy) = in_use.into_iter().chain(dropped).find(is_sound) {
            copy.restore();
            if self.fault.lock().take().is_some() {
                tracing::info!("the model's files can be read again");
            }
        }
    }

    /// Records only the first fault. Any other shows again once that one has passed.
    pub(crate) fn record_fault(&self, message: String, read: Option<Extent>) -> Error {
        self.fault.lock().get_or_insert_with(|| {
            tracing::warn!("{message}");
            Fault { message: message.clone(), read }
        });
        Error::Storage(message)
    }
}

fn is_readable(copy: &ModelCopy, Extent { file, offset, len }: Extent) -> bool {
    // The descriptor may be of a disk that has gone and come back.
    let _ = copy.files[file].reopen();
    let Ok(mut buffer) = Region::new(PROBE_BYTES + ALIGNMENT) else { return false };
    (0..len).step_by(PROBE_BYTES).all(|at| {
        let part = Extent { file, offset: offset + at as u64, len: PROBE_BYTES.min(len - at) };
        copy.files[file].read(part, &mut buffer[..part.buffer_len()]).is_ok()
    })
}
