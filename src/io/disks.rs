//! The disks that a model's copies lie on: how fast each is, and how far to read ahead to use them all.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::weight_cache::DEFAULT_RING;
use super::{Extent, IoChoice, ReadPlan, WeightFiles};
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{MIB, Region};

/// A disk is measured as the engine first reads it on the CPU, for at most this long.
const READERS: usize = 4;
const READ_BYTES: u64 = 4 * MIB;
const MEASURING: Duration = Duration::from_secs(1);

/// What one copy of a model has on one disk.
#[derive(Serialize)]
pub struct DiskShare {
    /// The largest of those files, on which the disk is measured.
    pub path: String,
    pub files: usize,
    pub bytes: u64,
    /// Bytes a second, with no cap.
    pub read_rate: f64,
    pub io_mode: &'static str,
}

/// A file's disk and size. One that has gone is reported when it is opened.
fn place(path: &Path) -> (u64, u64) {
    std::fs::metadata(path).map_or((0, 0), |file| (file.dev(), file.len()))
}

/// Whether a model's files lie on more than one disk.
pub fn spans_disks(files: &[PathBuf]) -> bool {
    files.windows(2).any(|pair| place(&pair[0]).0 != place(&pair[1]).0)
}

/// Measures each disk that holds some of these files, one after another.
pub fn measure_disks(files: &[PathBuf], io: IoChoice) -> Result<Vec<DiskShare>> {
    let mut disks = BTreeMap::<_, Vec<_>>::new();
    for path in files {
        let (disk, bytes) = place(path);
        disks.entry(disk).or_default().push((bytes, path));
    }
    let measure = |files: Vec<(u64, &PathBuf)>| {
        let &(len, path) = files.iter().max().expect("a disk is listed for its files");
        let opened = WeightFiles::open(std::slice::from_ref(path), io, None)?;
        Ok(DiskShare {
            path: path.display().to_string(),
            files: files.len(),
            bytes: files.iter().map(|(bytes, _)| bytes).sum(),
            read_rate: read_rate(&opened, len)?,
            io_mode: opened.mode(),
        })
    };
    disks.into_values().map(measure).collect()
}

fn read_rate(file: &WeightFiles, len: u64) -> Result<f64> {
    let buffers = (0..READERS).map(|_| Region::new(READ_BYTES as usize));
    let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
    buffers.iter_mut().for_each(|buffer| buffer.fill(0));
    let began = Instant::now();
    let read_share = |reader: usize, buffer: &mut [u8]| {
        let offsets = (0..len).step_by(buffer.len()).skip(reader).step_by(READERS);
        offsets.take_while(|&offset| offset == 0 || began.elapsed() < MEASURING).try_for_each(
            |offset| {
                let len = READ_BYTES.min(len - offset) as usize;
                file.read(Extent { file: 0, offset, len }, buffer, false)
            },
        )
    };
    std::thread::scope(|scope| {
        let readers = buffers.iter_mut().enumerate();
        let readers = readers.map(|(index, buffer)| scope.spawn(move || read_share(index, buffer)));
        let mut readers = Vec::from_iter(readers).into_iter();
        readers.try_for_each(|it| it.join().unwrap_or_else(|_| Err(failed!("a reader died"))))
    })?;
    Ok(file.bytes_read() as f64 / began.elapsed().as_secs_f64())
}

/// The read-ahead that keeps several disks busy, if that is more than the default.
///
/// Each copy needs buffers of its own. And a dense model's shards are used one after another, so a
/// disk can work during another's shard only by reading that far ahead. Half a shard is enough for
/// two disks never to wait, and saves more reading than the same memory would if it were resident.
pub fn read_ahead_for(
    plan: &ReadPlan,
    files: &[PathBuf],
    copies: usize,
    budget: u64,
) -> Option<u64> {
    let buffers = (copies * DEFAULT_RING - 1) as u64 * plan.buffer_len() as u64;
    if copies > 1 || !plan.mixtures.is_empty() || plan.cycle_bytes() < budget {
        return (copies > 1).then_some(buffers);
    }
    let disks = Vec::from_iter(files.iter().map(|path| place(path).0));
    let starts = plan.disk_changes(|file| disks[file]);
    let ends = starts.iter().copied().chain([plan.cycle]);
    let runs = [0].into_iter().chain(starts.iter().copied()).zip(ends);
    let longest = runs.map(|(start, end)| plan.bytes_of(start..end)).max()?;
    (!starts.is_empty()).then(|| buffers + longest.min(budget) / 2)
}
