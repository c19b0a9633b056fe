//! Keeps the store's files within the quota, at a cost for each write that does not grow with their number.
//!
//! Other processes change the folder too, so it is listed again after a number of writes that grows with
//! it. In between, a running total and the oldest files of the last listing serve.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use super::{Purpose, is_newer};
use crate::file::files_with_extension;

/// A folder with no more files than this is listed for every write.
const FEW_FILES: usize = 64;
/// A listing is trusted until this share of its files, or of the quota, has been written.
const TRUSTED_SHARE: usize = 16;

/// When it was last used, its size and its path.
type StoredFile = (SystemTime, u64, PathBuf);

pub struct Quota {
    folder: PathBuf,
    limit: u64,
    used: u64,
    /// The next files to be evicted, from the last to the first.
    oldest: Vec<StoredFile>,
    /// What may be written before the next listing.
    trusted_files: usize,
    trusted_bytes: u64,
    #[cfg(test)]
    files_listed: usize,
}

fn describe(path: PathBuf) -> Option<StoredFile> {
    let metadata = path.metadata().ok()?;
    Some((metadata.modified().ok()?, metadata.len(), path))
}

impl Quota {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        Self {
            folder,
            limit,
            used: 0,
            oldest: Vec::new(),
            trusted_files: 0,
            trusted_bytes: 0,
            #[cfg(test)]
            files_listed: 0,
        }
    }

    /// Removes the files that were used longest ago, until `bytes` more fit. Those of a newer version
    /// are passed over.
    pub fn make_room(&mut self, bytes: u64) {
        let is_trusted = self.trusted_files > 0 && bytes <= self.trusted_bytes;
        if !(is_trusted && self.evict_for(bytes)) {
            self.list();
            self.evict_for(bytes);
            self.oldest.drain(..self.oldest.len().saturating_sub(2 * self.trusted_files));
            self.oldest.shrink_to_fit();
        }
    }

    /// Counts a file that has been written.
    pub fn add(&mut self, bytes: u64) {
        self.used += bytes;
        self.trusted_files = self.trusted_files.saturating_sub(1);
        self.trusted_bytes = self.trusted_bytes.saturating_sub(bytes);
    }

    /// Counts a file that has been removed or replaced.
    pub fn subtract(&mut self, bytes: u64) {
        self.used = self.used.saturating_sub(bytes);
    }

    fn list(&mut self) {
        let of_one = |purpose: Purpose| files_with_extension(&self.folder, purpose.extension());
        self.oldest = Purpose::ALL.into_iter().flat_map(of_one).filter_map(describe).collect();
        self.oldest.sort_unstable_by(|a, b| b.cmp(a));
        self.used = self.oldest.iter().map(|(_, len, _)| len).sum();
        self.trusted_files = self.oldest.len().saturating_sub(FEW_FILES) / TRUSTED_SHARE;
        self.trusted_bytes = self.limit / TRUSTED_SHARE as u64;
        #[cfg(test)]
        (self.files_listed += self.oldest.len());
    }

    /// False if the files that it knows of were not enough.
    fn evict_for(&mut self, bytes: u64) -> bool {
        while self.used.saturating_add(bytes) > self.limit {
            let Some((listed_use, len, path)) = self.oldest.pop() else { return false };
            // One that has been used since the listing is now among the newest.
            if let Some((_, _, path)) = describe(path).filter(|(used, ..)| *used == listed_use)
                && (is_newer(&path) || fs::remove_file(path).is_ok())
            {
                self.subtract(len);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use super::*;

    const SIZE: u64 = 10;

    fn mark_used(folder: &Path, name: u64, time: u64) {
        let file = fs::File::create(folder.join(format!("{name}.prefix"))).unwrap();
        file.set_len(SIZE).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(time)).unwrap();
    }

    fn keep(quota: &mut Quota, name: u64) {
        quota.make_room(SIZE);
        mark_used(&quota.folder, name, name);
        quota.add(SIZE);
        quota.make_room(0);
    }

    fn names(folder: &Path) -> Vec<u64> {
        let name = |path: PathBuf| path.file_stem().unwrap().to_str().unwrap().parse().unwrap();
        let mut names = Vec::from_iter(files_with_extension(folder, "prefix").map(name));
        names.sort_unstable();
        names
    }

    #[test]
    fn a_write_costs_the_same_among_more_files_and_evicts_the_least_recently_used() {
        for files in [500, 4000] {
            let folder = tempfile::tempdir().unwrap();
            let folder = folder.path();
            (0..files).for_each(|name| mark_used(folder, name, name));
            let mut quota = Quota::new(folder.into(), files * SIZE);
            keep(&mut quota, files);
            // It is the next to go, by the listing.
            mark_used(folder, 1, 1_000_000);
            quota.files_listed = 0;
            (files + 1..=files + 480).for_each(|name| keep(&mut quota, name));
            assert!((1..20 * 480).contains(&quota.files_listed), "{}", quota.files_listed);
            assert!(names(folder).into_iter().eq([1].into_iter().chain(482..=files + 480)));
        }
    }

    #[test]
    fn what_another_process_writes_is_noticed_within_a_sixteenth_of_the_quota() {
        for (files, excess) in [(40, 0), (320, 20)] {
            let folder = tempfile::tempdir().unwrap();
            let mut quotas = [(); 2].map(|()| Quota::new(folder.path().into(), files * SIZE));
            for name in 0..2 * files {
                keep(&mut quotas[name as usize % 2], name);
                let count = names(folder.path()).len() as u64;
                assert!((files.min(name)..=files + excess).contains(&count), "{count} of {files}");
            }
        }
    }
}
