//! The files that hold the blocks which memory cannot: one for each group, under one quota.
//!
//! A file loses its name as soon as it is made, so a crash leaves nothing behind and no other process
//! can open it. It is a row of extents, each with one shard of every layer, so that a sequence's pages
//! are written one at a time and still come back a shard in one read. Unused slots are holes.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{DiskLocation, PageFile, create_unfinished, page_checksums};
use super::{Group, KvLayout};
use queuellm_base::disk;
use queuellm_base::error::{Error, Result, failed};

#[derive(Clone, Copy, Default)]
struct Extent {
    /// A bit for each slot that holds a page.
    live: u64,
    /// A bit for each slot that takes space on the disk.
    written: u64,
}

pub struct Spill {
    files: Vec<SpillFile>,
    quota_bytes: u64,
    /// Why the last write failed. No other is tried until this is cleared.
    pub fault: Option<Error>,
}

impl Spill {
    pub fn new(folder: &Path, direct: bool, layout: &KvLayout, quota_bytes: u64) -> Self {
        let files = layout.groups().iter().map(|&group| SpillFile {
            folder: folder.to_owned(),
            direct,
            group,
            used: 0,
            file: None,
            extents: Vec::new(),
            empty: BTreeSet::new(),
            with_dead_slots: BTreeSet::new(),
        });
        Self { files: files.collect(), quota_bytes, fault: None }
    }

    pub fn used_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.used as u64 * file.group.saved_block_bytes()).sum()
    }

    pub fn free_bytes(&self) -> u64 {
        self.quota_bytes - self.used_bytes()
    }

    /// Writes a group's block for a page of a sequence, beside the one before it if it can. `save`
    /// fills `buffer` with a layer's page.
    pub fn write(
        &mut self,
        (group, page): (usize, usize),
        previous: Option<&DiskLocation>,
        buffer: &mut [u8],
        save: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<DiskLocation> {
        self.punch_holes();
        self.files[group].write(page, previous, buffer, save)
    }

    pub fn free(&mut self, group: usize, location: &DiskLocation) {
        self.files[group].free(location);
    }

    /// Gives the space of freed blocks back to the file system.
    pub fn punch_holes(&mut self) {
        self.files.iter_mut().for_each(SpillFile::punch_holes);
    }
}

struct SpillFile {
    folder: PathBuf,
    direct: bool,
    group: Group,
    /// In blocks.
    used: usize,
    file: Option<Arc<PageFile>>,
    extents: Vec<Extent>,
    /// The extents that hold no page, and those that may have space to give back.
    empty: BTreeSet<usize>,
    with_dead_slots: BTreeSet<usize>,
}

impl SpillFile {
    fn write(
        &mut self,
        index: usize,
        previous: Option<&DiskLocation>,
        buffer: &mut [u8],
        mut save: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<DiskLocation> {
        let slot = index % self.group.shard_pages();
        let beside = previous.filter(|location| slot > 0 && location.is_spill());
        let extent = (beside.map(|location| self.locate(location).0))
            .filter(|&extent| self.extents[extent].live & 1 << slot == 0)
            .or_else(|| self.empty.first().copied())
            .unwrap_or(self.extents.len());
        let file = self.open().map_err(|cause| self.explain(&cause))?;
        if extent == self.extents.len() {
            self.extents.push(Extent::default());
            self.empty.insert(extent);
        }
        // The slot is dead until the write has succeeded.
        self.extents[extent].written |= 1 << slot;
        self.with_dead_slots.insert(extent);

        let (offset, layer_stride) = (self.offset(extent, slot), self.shard_bytes());
        let mut checksums = Vec::with_capacity(self.group.checksums());
        for layer in 0..self.group.layers {
            save(layer, buffer)?;
            let written = file.write(offset + layer as u64 * layer_stride, buffer);
            written.map_err(|cause| self.explain(&cause))?;
            checksums.extend(page_checksums(&self.group, buffer));
        }
        file.settle().map_err(|cause| self.explain(&cause))?;
        self.extents[extent].live |= 1 << slot;
        self.empty.remove(&extent);
        self.used += 1;
        Ok(DiskLocation { file, offset, layer_stride, checksums: checksums.into() })
    }

    fn free(&mut self, location: &DiskLocation) {
        let (extent, slot) = self.locate(location);
        self.extents[extent].live &= !(1 << slot);
        self.with_dead_slots.insert(extent);
        self.empty.extend((self.extents[extent].live == 0).then_some(extent));
        self.used -= 1;
    }

    fn punch_holes(&mut self) {
        let Some(file) = self.file.clone().filter(|_| self.used > 0) else {
            (self.file, self.extents, self.empty, self.with_dead_slots) = Default::default();
            return;
        };
        let (shard_bytes, layers) = (self.shard_bytes(), self.group.layers as u64);
        for index in std::mem::take(&mut self.with_dead_slots) {
            let Extent { live, written } = self.extents[index];
            let mut dead = written & !live;
            if live == 0 && dead != 0 {
                disk::punch_hole(file.file.handle(), self.offset(index, 0), shard_bytes * layers);
            }
            while live != 0 && dead != 0 {
                let slot = dead.trailing_zeros();
                let count = (dead >> slot).trailing_ones();
                dead &= u64::MAX << (slot + count);
                let len = u64::from(count) * self.group.saved_bytes as u64;
                for layer in 0..layers {
                    let offset = self.offset(index, slot as usize) + layer * shard_bytes;
                    disk::punch_hole(file.file.handle(), offset, len);
                }
            }
            self.extents[index].written = live;
        }
    }

    fn open(&mut self) -> io::Result<Arc<PageFile>> {
        if let Some(file) = &self.file {
            return Ok(Arc::clone(file));
        }
        let (file, path) = create_unfinished(&self.folder)?;
        // This fails only if another process has swept the name away already.
        let _ = std::fs::remove_file(path);
        Ok(Arc::clone(self.file.insert(Arc::new(PageFile::new(file, None, self.direct)))))
    }

    fn explain(&self, cause: &io::Error) -> Error {
        failed!("cannot spill the KV cache to {}: {cause}", self.folder.display())
    }

    fn shard_bytes(&self) -> u64 {
        (self.group.shard_pages() * self.group.saved_bytes) as u64
    }

    fn offset(&self, extent: usize, slot: usize) -> u64 {
        let extent_bytes = self.shard_bytes() * self.group.layers as u64;
        extent as u64 * extent_bytes + (slot * self.group.saved_bytes) as u64
    }

    /// The extent and the slot.
    fn locate(&self, location: &DiskLocation) -> (usize, usize) {
        let extent_bytes = self.offset(1, 0);
        let within = (location.offset % extent_bytes) as usize;
        ((location.offset / extent_bytes) as usize, within / self.group.saved_bytes)
    }
}
