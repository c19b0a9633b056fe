//! Prefixes that outlive the process: a folder of files that never change, under a quota.
//!
//! A file holds one group's blocks for a run of pages, and is named by the key of the first. It appears
//! whole, by a rename, and stays readable to whoever has it open, so processes can share the
//! folder with no lock.

pub mod format;
mod quota;
mod writer;
mod writing;

use std::collections::VecDeque;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::KvLayout;
use super::block_table::BlockId;
use super::file::{DiskLocation, PageFile, files_with_extension};
use super::index::{Key, common_prefix};
use format::PageRecord;
use queuellm_backend::PAGE_SLOTS;
use queuellm_base::disk::DiskFile;
use queuellm_base::memory::Ledger;
use queuellm_text::TokenId;
use quota::Quota;
use writer::Writer;
use writing::Pending;

/// Why a file is kept, which its extension tells. Later ones outlast earlier ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// For one request, until it ends.
    Checkpoint,
    /// A second request began with these tokens, so a third may.
    Reused,
    /// A request asked for it.
    Prefix,
}

impl Purpose {
    const ALL: [Self; 3] = [Self::Checkpoint, Self::Reused, Self::Prefix];

    fn extension(self) -> &'static str {
        match self {
            Self::Checkpoint => "checkpoint",
            Self::Reused => "reused",
            Self::Prefix => "prefix",
        }
    }
}

/// For the checkpoints of a request that is never resumed.
const CHECKPOINT_EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct PrefixStore {
    pub folder: PathBuf,
    direct: bool,
    layout: KvLayout,
    pub quota: u64,
    /// How long a [`Purpose::Reused`] file lasts after its last use.
    pub expiry: Duration,
    ledger: Arc<Ledger>,
    usage: Arc<Mutex<Quota>>,
    pub writer: Writer,
    /// The files that have been begun, until [`Self::take_written`] gives them out.
    pending: VecDeque<Pending>,
}

/// The pages of one file.
pub struct Run {
    pub pages: Vec<(PageRecord, DiskLocation)>,
    /// The use counts against its expiry. Sharing a file's start must not keep its end for ever.
    pub is_renewed: bool,
}

impl PrefixStore {
    pub fn new(
        (folder, direct): (PathBuf, bool),
        layout: KvLayout,
        (quota, expiry): (u64, Duration),
        ledger: &Arc<Ledger>,
    ) -> Self {
        Self {
            usage: Arc::new(Mutex::new(Quota::new(folder.clone(), quota))),
            folder,
            direct,
            layout,
            quota,
            expiry,
            ledger: Arc::clone(ledger),
            writer: Writer::default(),
            pending: VecDeque::new(),
        }
    }

    /// The run of pages after `parent` that has the most of `tokens`, among the files that last as
    /// long as those for `least`.
    pub fn open(
        &mut self,
        group: usize,
        parent: Key,
        tokens: &[TokenId],
        least: Purpose,
    ) -> Option<Run> {
        let first = BlockId { key: parent.then(&tokens[..tokens.len().min(PAGE_SLOTS)]), group };
        let is_on = self.quota > 0;
        let purposes = Purpose::ALL.into_iter().filter(|&it| it >= least && is_on);
        let runs = purposes.filter_map(|purpose| {
            let path = self.path(first, purpose);
            self.wait_for(&path);
            let pages = self.open_file(path, parent, first)?;
            let held = Vec::from_iter(pages.iter().flat_map(|(it, _)| it.tokens.iter().copied()));
            let scores: u64 = pages.iter().map(|(record, _)| record.scores.bytes()).sum();
            let shared = common_prefix(&held, tokens);
            let is_renewed = purpose == Purpose::Prefix || shared == held.len();
            Some(((shared, scores), Run { pages, is_renewed }))
        });
        runs.max_by_key(|(rank, _)| *rank).map(|(_, run)| run)
    }

    fn open_file(
        &self,
        path: PathBuf,
        parent: Key,
        first: BlockId,
    ) -> Option<Vec<(PageRecord, DiskLocation)>> {
        let file = path.is_file().then(|| DiskFile::open(&path))?.ok()?;
        if format::is_newer(&file).ok()? {
            tracing::warn!("{} has a newer version, and is left as it is", path.display());
            return None;
        }
        let decoded = format::decode(&file, &self.layout.groups()[first.group], parent)
            .filter(|(records, _)| parent.then(&records[0].tokens) == first.key);
        let file = Arc::new(PageFile::new(file, Some(path), self.direct));
        let Some((records, offset)) = decoded else {
            discard(&file);
            return None;
        };
        Some(self.location(first.group, records, &file, offset))
    }

    fn wait_for(&mut self, path: &Path) {
        if self.pending.iter().any(|pending| pending.path.as_os_str() == path.as_os_str()) {
            self.writer.wait();
        }
    }

    /// Removes the files that nobody asked to keep, once they have gone unused for long enough.
    pub fn remove_expired(&mut self) {
        let mut removed = 0;
        for (purpose, expiry) in
            [(Purpose::Reused, self.expiry), (Purpose::Checkpoint, CHECKPOINT_EXPIRY)]
        {
            for path in files_with_extension(&self.folder, purpose.extension()) {
                let age = path.metadata().and_then(|it| it.modified()).map(|used| used.elapsed());
                if matches!(age, Ok(Ok(age)) if age >= expiry) && !is_newer(&path) {
                    removed += remove(&path);
                }
            }
        }
        self.count_removed(removed);
    }

    /// Removes the checkpoint that begins with this page, if there is one.
    pub fn remove_checkpoint(&mut self, first: BlockId) {
        let path = self.path(first, Purpose::Checkpoint);
        self.wait_for(&path);
        self.count_removed(remove(&path));
    }

    /// The writer may hold the quota's lock for a whole listing, so this does not wait for it.
    fn count_removed(&mut self, bytes: u64) {
        if bytes > 0 {
            let usage = Arc::clone(&self.usage);
            self.writer.follow_with(move || usage.lock().subtract(bytes));
        }
    }

    fn path(&self, first: BlockId, purpose: Purpose) -> PathBuf {
        let key = u128::from_be_bytes(first.key.0);
        let group = if first.group == 0 { String::new() } else { format!("-{}", first.group) };
        self.folder.join(format!("{key:032x}{group}.{}", purpose.extension()))
    }

    fn location(
        &self,
        group: usize,
        records: Vec<PageRecord>,
        file: &Arc<PageFile>,
        at: u64,
    ) -> Vec<(PageRecord, DiskLocation)> {
        let saved_bytes = self.layout.groups()[group].saved_bytes;
        let layer_stride = (records.len() * saved_bytes) as u64;
        let offsets = (at..).step_by(saved_bytes);
        let located = records.into_iter().zip(offsets).map(|(record, offset)| {
            let (file, checksums) = (Arc::clone(file), Arc::clone(&record.checksums));
            (record, DiskLocation { file, offset, layer_stride, checksums })
        });
        located.collect()
    }
}

/// Returns the bytes that this freed.
fn remove(path: &Path) -> u64 {
    path.metadata().and_then(|file| fs::remove_file(path).map(|()| file.len())).unwrap_or(0)
}

/// A file that cannot be read might be, too.
fn is_newer(path: &Path) -> bool {
    path.is_file() && DiskFile::open(path).is_ok_and(|file| format::is_newer(&file).unwrap_or(true))
}

/// Marks a prefix's files as just used, the first one last, since the others need it.
pub fn touch<'a>(locations: impl DoubleEndedIterator<Item = &'a DiskLocation>) {
    let mut files: Vec<_> = locations.rev().map(|location| &location.file).collect();
    files.dedup_by(|a, b| Arc::ptr_eq(a, b));
    for file in files {
        let _ = file.file.handle().set_modified(SystemTime::now());
    }
}

/// Removes a file that cannot be trusted, unless another has taken its name.
pub fn discard(file: &PageFile) {
    let Some(path) = &file.path else { return };
    tracing::warn!("{} is damaged or foreign; its pages will be computed again", path.display());
    let inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|metadata| metadata.ino());
    if inode(path.metadata()) == inode(file.file.handle().metadata()) {
        let _ = fs::remove_file(path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Group;
    use queuellm_backend::{AttentionShape, CacheSpec};
    use queuellm_base::memory::GIB;

    /// Written by another program, from the documented layout.
    const VERSION_1: &[u8] = include_bytes!("../../../integration/fixtures/stored/v1.prefix");

    #[test]
    fn version_1_is_read_and_written_with_and_without_memory_for_a_copy() {
        [0, GIB].into_iter().for_each(read_and_write_version_1);
    }

    fn read_and_write_version_1(free_bytes: u64) {
        let folder = tempfile::tempdir().unwrap();
        let spec = CacheSpec::Attention(AttentionShape::new(1, 1, 16));
        let layout =
            KvLayout::of_groups(&[Group { spec, layers: 2, block_bytes: 8192, saved_bytes: 4096 }]);
        let (place, ledger) = ((folder.path().into(), false), Ledger::new(free_bytes));
        let mut store = PrefixStore::new(place, layout, (GIB, Duration::ZERO), &ledger);
        let (root, mut page) = (Key::root("model"), [0; 4096]);
        let first = BlockId { key: root.then(&Vec::from_iter(0..32)), group: 0 };
        fs::write(store.path(first, Purpose::Prefix), VERSION_1).unwrap();

        let (records, locations): (Vec<_>, Vec<_>) = store
            .open(0, root, &Vec::from_iter(0..32), Purpose::Prefix)
            .unwrap()
            .pages
            .into_iter()
            .unzip();
        assert_eq!(
            (&records[1].tokens[..], records[0].scores.at(1)),
            (&[7, 8][..], &[(1, -0.5)][..])
        );
        let group = &{ store.layout.groups()[0] };
        assert!(locations[1].read(group, 0, &mut page) && page == [b'c'; 4096]);
        fs::remove_file(store.path(first, Purpose::Prefix)).unwrap();
        let copy = |index: usize, layer: usize, buffer: &mut [u8]| {
            assert!(locations[index].read(group, layer, buffer));
            Ok(())
        };
        let ids = [first, BlockId { key: first.key.then(&[7, 8]), group: 0 }];
        store.write((&ids, root, Purpose::Prefix), records, &mut page, copy).unwrap();
        store.writer.wait();
        assert_eq!((store.take_written().unwrap().unwrap().len(), ledger.promised()), (2, 0));
        assert!(fs::read(store.path(first, Purpose::Prefix)).unwrap() == VERSION_1);
    }
}
