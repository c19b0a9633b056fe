//! Scratch files, locked files, and reading a part of a file.

use std::fs::{self, File, TryLockError};
use std::hash::Hasher;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use queuellm_base::error::{Result, bad_input};

/// A file with no name, which goes when the process does.
pub fn scratch_file(folder: &Path) -> Result<File> {
    tempfile::tempfile_in(folder)
        .map_err(|error| bad_input!("cannot write in the folder {folder:?}: {error}"))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn is_same_file(a: &fs::Metadata, b: &fs::Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

pub fn open_locked(path: &Path, create: bool) -> io::Result<File> {
    let file = File::options().read(true).append(true).create(create).open(path)?;
    // Some network file systems have no locks, which is no reason to refuse.
    let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_taken || !is_same_file(&file.metadata()?, &fs::metadata(path)?) {
        return Err(io::Error::other("another `queuellm batch` is writing it"));
    }
    Ok(file)
}

/// Reads a range of bytes, leaving the file's own position alone.
pub struct Part<'a>(pub &'a File, pub Range<u64>);

impl Part<'_> {
    /// Tells whether bytes have changed.
    pub fn digest(mut self) -> io::Result<u64> {
        let (mut hasher, mut block) = (twox_hash::XxHash3_64::new(), vec![0; 32 << 10]);
        loop {
            match self.read(&mut block)? {
                0 => return Ok(hasher.finish()),
                count => hasher.write(&block[..count]),
            }
        }
    }
}

impl Read for Part<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, left) = self;
        let wanted = left.end.saturating_sub(left.start).min(buffer.len() as u64) as usize;
        let count = file.read_at(&mut buffer[..wanted], left.start)?;
        if count == 0 && wanted > 0 {
            return Err(io::Error::other("the file has become shorter"));
        }
        left.start += count as u64;
        Ok(count)
    }
}
