//! Writes a run of pages to a new file.
//!
//! The caller's thread copies the pages into memory, and the [`Writer`](super::writer::Writer) does the
//! rest. If no memory is free for a copy, the caller writes the pages itself, one at a time.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::format::{self, PageRecord};
use super::quota::Quota;
use super::{PrefixStore, Purpose, is_newer, remove};
use crate::block_table::BlockId;
use crate::file::{DiskLocation, PageFile, create_unfinished, page_checksums};
use crate::index::Key;
use queuellm_base::disk;
use queuellm_base::memory::{GIB, Region, Reservation};

/// A copy is a luxury, so it never takes the last of a disk.
const FREE_BYTES_LEFT: u64 = GIB;
/// The share of the free memory that files may take while they wait to be written.
const MEMORY_SHARE: u64 = 8;
/// Each pending file holds a descriptor, and is compared with every path that is looked up.
const MOST_PENDING: usize = 64;

/// A file that has been handed to the writer.
pub struct Pending {
    pub path: PathBuf,
    pages: Vec<(BlockId, DiskLocation)>,
    memory_bytes: u64,
    outcome: Arc<OnceLock<io::Result<()>>>,
}

/// A file under a temporary name, which is removed unless it gets its own.
struct Unfinished {
    file: Arc<PageFile>,
    temporary: Option<PathBuf>,
    path: PathBuf,
    size: u64,
    quota: Arc<Mutex<Quota>>,
}

impl Unfinished {
    fn make_room(&self) -> io::Result<()> {
        self.quota.lock().make_room(self.size);
        let free = self.path.parent().and_then(disk::free_bytes);
        if free.is_some_and(|free| free < self.size + FREE_BYTES_LEFT) {
            return Err(io::Error::other("the disk is nearly full"));
        }
        Ok(())
    }

    /// With no `image`, its bytes have been written already.
    fn finish(mut self, image: Option<(Region, Reservation)>) -> io::Result<()> {
        if let Some((image, _)) = &image {
            self.make_room()?;
            self.file.write(0, image)?;
        }
        drop(image);
        self.file.file.settle()?;
        let replaced = self.path.metadata().map_or(0, |old| old.len());
        self.temporary.iter().try_for_each(|temporary| disk::rename(temporary, &self.path))?;
        self.temporary = None;
        let mut quota = self.quota.lock();
        quota.subtract(replaced);
        quota.add(self.size);
        // Another process may have written one meanwhile.
        quota.make_room(0);
        Ok(())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.temporary.iter().for_each(|temporary| drop(fs::remove_file(temporary)));
    }
}

impl PrefixStore {
    /// Begins a file of the blocks `ids`, which follow `parent`. `save` fills `staging`, which is as
    /// long as a saved page, with one layer's. Returns where the file's first page will lie.
    pub fn write(
        &mut self,
        (ids, parent, purpose): (&[BlockId], Key, Purpose),
        mut records: Vec<PageRecord>,
        staging: &mut [u8],
        mut save: impl FnMut(usize, usize, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<DiskLocation> {
        let (sizes, pages) = (&{ self.layout.groups()[ids[0].group] }, records.len());
        let offset = format::data_offset(format::encode(sizes, parent, &records).len() - 8);
        let size = offset + pages as u64 * sizes.saved_block_bytes();
        let path = self.path(ids[0], purpose);
        if is_newer(&path) {
            return Err(io::Error::other(format!("{} has a newer version", path.display())));
        }
        let (file, temporary) = create_unfinished(&self.folder)?;
        let file = Arc::new(PageFile::new(file, Some(path.clone()), self.direct));
        let unfinished = Unfinished {
            file: Arc::clone(&file),
            temporary: Some(temporary),
            path: path.clone(),
            size,
            quota: Arc::clone(&self.usage),
        };
        let mut image = self.new_image(size as usize);
        if image.is_none() {
            unfinished.make_room()?;
        }

        let mut put = |at: usize, bytes: &[u8]| match &mut image {
            Some((image, _)) => {
                image[at..][..bytes.len()].copy_from_slice(bytes);
                Ok(())
            }
            None => file.write(at as u64, bytes),
        };
        let places = (0..sizes.layers).flat_map(|layer| (0..pages).map(move |page| (layer, page)));
        for (at, (layer, page)) in (offset as usize..).step_by(staging.len()).zip(places) {
            save(page, layer, staging)?;
            let checksums = Arc::make_mut(&mut records[page].checksums);
            let own = checksums.iter_mut().skip(layer * sizes.checksums() / sizes.layers);
            own.zip(page_checksums(sizes, staging)).for_each(|(stored, sum)| *stored = sum);
            put(at, staging)?;
        }
        let header = format::encode(sizes, parent, &records);
        for (at, part) in (0..).step_by(staging.len()).zip(header.chunks(staging.len())) {
            let padded = &mut staging[..part.len().next_multiple_of(disk::ALIGNMENT)];
            padded.fill(0);
            padded[..part.len()].copy_from_slice(part);
            put(at, padded)?;
        }

        let located = self.location(ids[0].group, records, &file, offset);
        let first = located[0].1.clone();
        let pages = ids.iter().zip(located).map(|(&id, (_, location))| (id, location)).collect();
        let memory_bytes = image.as_ref().map_or(0, |(_, memory)| memory.bytes());
        let outcome = Arc::new(OnceLock::new());
        self.pending.push_back(Pending { path, pages, memory_bytes, outcome: outcome.clone() });
        self.writer.submit(move || drop(outcome.set(unfinished.finish(image))));
        Ok(first)
    }

    /// Memory for a whole file, which may mean waiting for earlier ones. `None` leaves the writer idle.
    fn new_image(&mut self, len: usize) -> Option<(Region, Reservation)> {
        let bytes = Region::footprint(len);
        let fits = |store: &Self| {
            let unwritten = store.pending.iter().filter(|it| it.outcome.get().is_none());
            let held: u64 = unwritten.map(|it| it.memory_bytes).sum();
            held + bytes <= store.ledger.available_beside(held) / MEMORY_SHARE
        };
        if self.pending.len() >= MOST_PENDING || !fits(self) {
            self.writer.wait();
        }
        let memory = fits(self).then(|| self.ledger.reserve(bytes).ok()).flatten();
        let image = memory.and_then(|memory| Some((Region::new(len).ok()?, memory)));
        if image.is_none() {
            self.writer.wait();
        }
        image
    }

    /// The oldest file that the writer is done with: where its blocks now lie, or why they do not.
    pub fn take_written(&mut self) -> Option<Result<Vec<(BlockId, DiskLocation)>, String>> {
        let outcome = self.pending.front()?.outcome.get()?.as_ref().map_err(ToString::to_string);
        let outcome = outcome.copied();
        self.pending.pop_front().map(|written| outcome.map(|()| written.pages))
    }

    /// Removes a checkpoint that the files now pending make useless, once all of them are whole.
    pub fn remove_superseded(&mut self, first: BlockId) {
        let outcomes = Vec::from_iter(self.pending.iter().map(|it| Arc::clone(&it.outcome)));
        let (path, usage) = (self.path(first, Purpose::Checkpoint), Arc::clone(&self.usage));
        self.writer.follow_with(move || {
            if outcomes.iter().all(|outcome| matches!(outcome.get(), Some(Ok(())))) {
                usage.lock().subtract(remove(&path));
            }
        });
    }
}
