//! Prefixes that outlive the process: a folder of files that never change, under a quota.
//!
//! A file holds one group's blocks for a run of pages, and is named by the key of the first. It appears
//! whole, by a rename, and stays readable to whoever has it open, so processes can share the
//! folder with no lock.

pub mod format;

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::block_table::BlockId;
use super::file::{
    DiskLocation, PageFile, create_unfinished, files_with_extension, page_checksums,
};
use super::index::{Key, common_prefix};
use super::{Group, KvLayout};
use format::PageRecord;
use queuellm_backend::PAGE_SLOTS;
use queuellm_base::disk::{self, DiskFile};
use queuellm_base::memory::GIB;
use queuellm_text::TokenId;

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

/// A copy is a luxury, so it never takes the last of a disk.
const FREE_BYTES_LEFT: u64 = GIB;
/// For the checkpoints of a request that is never resumed.
const CHECKPOINT_EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct PrefixStore {
    pub folder: PathBuf,
    pub direct: bool,
    pub layout: KvLayout,
    pub quota: u64,
    /// How long a [`Purpose::Reused`] file lasts after its last use.
    pub expiry: Duration,
}

/// The pages of one file.
pub struct Run {
    pub pages: Vec<(PageRecord, DiskLocation)>,
    /// The use counts against its expiry. Sharing a file's start must not keep its end for ever.
    pub is_renewed: bool,
}

impl PrefixStore {
    /// The run of pages after `parent` that has the most of `tokens`, among the files that last as
    /// long as those for `least`.
    pub fn open(
        &self,
        group: usize,
        parent: Key,
        tokens: &[TokenId],
        least: Purpose,
    ) -> Option<Run> {
        let first = BlockId { key: parent.then(&tokens[..tokens.len().min(PAGE_SLOTS)]), group };
        let purposes = Purpose::ALL.into_iter().filter(|&it| it >= least && self.quota > 0);
        let runs = purposes.filter_map(|purpose| {
            let pages = self.open_file(self.path(first, purpose), parent, first)?;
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

    /// Writes a run of pages, whose checksums it fills in. `save` fills `buffer` with a page's layer.
    pub fn write(
        &self,
        (group, parent, purpose): (usize, Key, Purpose),
        mut records: Vec<PageRecord>,
        buffer: &mut [u8],
        mut save: impl FnMut(usize, usize, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<Vec<(PageRecord, DiskLocation)>> {
        let sizes @ &Group { layers, saved_bytes, .. } = &self.layout.groups()[group];
        let offset = format::data_offset(format::encode(sizes, parent, &records).len() - 8);
        let size = offset + records.len() as u64 * sizes.saved_block_bytes();
        let path = self.path(BlockId { key: parent.then(&records[0].tokens), group }, purpose);
        if is_newer(&path) {
            return Err(io::Error::other(format!("{} has a newer version", path.display())));
        }
        let (file, unfinished) = create_unfinished(&self.folder)?;
        let file = Arc::new(PageFile::new(file, Some(path.clone()), self.direct));

        let mut fill = || {
            self.trim(self.quota.saturating_sub(size));
            if disk::free_bytes(&self.folder).is_some_and(|free| free < size + FREE_BYTES_LEFT) {
                return Err(io::Error::other("the disk is nearly full"));
            }
            let pages = records.len();
            for (layer, page) in (0..layers).flat_map(|l| (0..pages).map(move |page| (l, page))) {
                save(page, layer, buffer)?;
                let checksums = Arc::make_mut(&mut records[page].checksums);
                let own = checksums.iter_mut().skip(layer * sizes.checksums() / layers);
                own.zip(page_checksums(sizes, buffer)).for_each(|(stored, sum)| *stored = sum);
                file.write(offset + ((layer * pages + page) * saved_bytes) as u64, buffer)?;
            }
            let header = format::encode(sizes, parent, &records);
            for (at, part) in (0..).step_by(saved_bytes).zip(header.chunks(saved_bytes)) {
                let padded = &mut buffer[..part.len().next_multiple_of(disk::ALIGNMENT)];
                padded.fill(0);
                padded[..part.len()].copy_from_slice(part);
                file.write(at, padded)?;
            }
            file.file.settle()?;
            disk::rename(&unfinished, &path)
        };
        fill().inspect_err(|_| drop(fs::remove_file(&unfinished)))?;
        // Another process may have written one meanwhile.
        self.trim(self.quota);
        Ok(self.location(group, records, &file, offset))
    }

    /// Removes the files that were used longest ago, until the rest take at most `bytes`. Those of a
    /// newer version are passed over.
    pub fn trim(&self, bytes: u64) {
        let describe = |path: PathBuf| {
            let metadata = path.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        let of_one = |purpose: Purpose| files_with_extension(&self.folder, purpose.extension());
        let files = Purpose::ALL.into_iter().flat_map(of_one);
        let mut files: Vec<_> = files.filter_map(describe).collect();
        files.sort_unstable();
        let mut total: u64 = files.iter().map(|(_, len, _)| len).sum();
        for (_, len, path) in files {
            if total > bytes && (is_newer(&path) || fs::remove_file(path).is_ok()) {
                total -= len;
            }
        }
    }

    /// Removes the files that nobody asked to keep, once they have gone unused for long enough.
    pub fn remove_expired(&self) {
        for (purpose, expiry) in
            [(Purpose::Reused, self.expiry), (Purpose::Checkpoint, CHECKPOINT_EXPIRY)]
        {
            for path in files_with_extension(&self.folder, purpose.extension()) {
                let age = path.metadata().and_then(|it| it.modified()).map(|used| used.elapsed());
                if matches!(age, Ok(Ok(age)) if age >= expiry) && !is_newer(&path) {
                    let _ = fs::remove_file(path);
                }
            }
        }
    }

    /// Removes the checkpoint that begins with this page, if there is one.
    pub fn remove_checkpoint(&self, first: BlockId) {
        let _ = fs::remove_file(self.path(first, Purpose::Checkpoint));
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
    use queuellm_backend::{AttentionShape, CacheSpec};

    /// Written by another program, from the documented layout.
    const VERSION_1: &[u8] = include_bytes!("../../../integration/fixtures/stored/v1.prefix");

    #[test]
    fn version_1_is_read_and_written() {
        let folder = tempfile::tempdir().unwrap();
        let spec = CacheSpec::Attention(AttentionShape::new(1, 1, 16));
        let layout =
            KvLayout::of_groups(&[Group { spec, layers: 2, block_bytes: 8192, saved_bytes: 4096 }]);
        let store = PrefixStore {
            folder: folder.path().into(),
            direct: false,
            layout,
            quota: GIB,
            expiry: Duration::ZERO,
        };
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
        let group = &store.layout.groups()[0];
        assert!(locations[1].read(group, 0, &mut page) && page == [b'c'; 4096]);
        fs::remove_file(store.path(first, Purpose::Prefix)).unwrap();
        let copy = |index: usize, layer: usize, buffer: &mut [u8]| {
            assert!(locations[index].read(group, layer, buffer));
            Ok(())
        };
        store.write((0, root, Purpose::Prefix), records, &mut page, copy).unwrap();
        assert!(fs::read(store.path(first, Purpose::Prefix)).unwrap() == VERSION_1);
    }
}
