//! Scratch files, and reading a part of a file.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::error::{Result, bad_input};

/// A file with no name, which goes when the process does.
pub fn scratch_file(folder: &Path) -> Result<File> {
    let path = folder.join(format!(".queuellm-{:016x}", RandomState::new().hash_one(())));
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
    file.and_then(|file| fs::remove_file(&path).map(|()| file))
        .map_err(|error| bad_input!("cannot write in the folder {folder:?}: {error}"))
}

/// Reads a range of bytes, leaving the file's own position alone.
pub struct Part<'a>(pub &'a File, pub Range<u64>);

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
