//! Small reads from a model's files, and the wording of what is wrong with one.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use queuellm_base::disk::{self, DiskFile, Stamp};
use queuellm_base::error::{Error, Result};
use queuellm_base::show::one_line;

/// Formats an [`Error::Input`] that begins with the file at fault.
macro_rules! problem {
    ($path:expr, $($arg:tt)*) => {
        queuellm_base::error::bad_input!(
            "{}: {}", $crate::file::shown($path), format_args!($($arg)*)
        )
    };
}

pub(crate) use problem;

/// A path as one line of text.
pub fn shown(path: &Path) -> String {
    one_line(&path.to_string_lossy(), 1000)
}

/// Text from a file, made fit to stand in a message.
pub fn excerpt(text: &str) -> String {
    one_line(text, 160)
}

pub fn cannot_open(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound if path.is_symlink() => {
            problem!(path, "is a link to a file that is missing")
        }
        io::ErrorKind::NotFound => problem!(path, "no such file or folder"),
        _ => problem!(path, "cannot be opened: {error}"),
    }
}

/// An open file whose reads leave nothing in the page cache.
pub struct ModelFile {
    pub path: PathBuf,
    pub len: u64,
    pub stamp: Stamp,
    file: DiskFile,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        // Without O_NONBLOCK, opening a named pipe waits for a writer.
        let opened =
            DiskFile::open_with(path, File::options().read(true).custom_flags(libc::O_NONBLOCK));
        let file = opened.map_err(|error| cannot_open(path, &error))?;
        let metadata = file.handle().metadata().map_err(|error| cannot_open(path, &error))?;
        if !metadata.is_file() {
            return Err(problem!(path, "is not a regular file"));
        }
        disk::keep_uncached(file.handle());
        Ok(Self { path: path.to_owned(), len: metadata.len(), stamp: Stamp::of(&metadata), file })
    }

    /// The first few bytes. Refuses what a failed download or copy leaves in a file's place.
    pub fn signature(&self) -> Result<Vec<u8>> {
        let start = self.read(0..self.len.min(64))?;
        let text = start.trim_ascii_start().to_ascii_lowercase();
        let cause = if start.is_empty() {
            "is empty; download it again"
        } else if text.starts_with(b"version https://git-lfs") {
            "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
        } else if text.starts_with(b"<!doctype") || text.starts_with(b"<html") {
            "is a web page, not the file itself; download it again from its direct link"
        } else if start.starts_with(b"\0\x05\x16\x07\0\x02\0\0") {
            "holds only macOS file attributes; use the file of the same name without `._`"
        } else {
            return Ok(start);
        };
        Err(problem!(&self.path, "{cause}"))
    }

    /// The caller bounds `range`, and has checked it against [`Self::len`].
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let bytes = self.read_cached(&range)?;
        release(self.file.handle(), &range);
        Ok(bytes)
    }

    /// Reads many small ranges, asking for all of them first so that the disk overlaps them.
    pub fn read_scattered(&self, ranges: &[Range<u64>], mut each: impl FnMut(&[u8])) -> Result<()> {
        for batch in ranges.chunks(1024) {
            for range in batch.iter().filter(|range| !range.is_empty()) {
                disk::prefetch(self.file.handle(), range.start, (range.end - range.start) as usize);
            }
            for range in batch {
                each(&self.read_cached(range)?);
            }
            batch.iter().for_each(|range| release(self.file.handle(), range));
        }
        Ok(())
    }

    /// The file from its start, as a stream.
    pub fn reader(&self) -> impl Read + '_ {
        Reader { file: &self.file, position: 0, len: self.len }
    }

    fn read_cached(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        match self.file.read(range.start, &mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) => Err(unreadable(&self.path, range.start, &error)),
        }
    }
}

pub fn unreadable(path: &Path, offset: u64, error: &io::Error) -> Error {
    Error::Storage(format!("{}: cannot read at byte {offset}: {error}", shown(path)))
}

pub fn truncated(path: &Path, len: u64, needed: u64) -> Error {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let advice = if name.contains(".part1of") || name.ends_with("-split-a") {
        "it is the first piece of a file that was cut up, so join the pieces with `cat`"
    } else {
        "download it again"
    };
    problem!(path, "is truncated: it has {len} bytes and its header needs {needed}; {advice}")
}

struct Reader<'a> {
    file: &'a DiskFile,
    position: u64,
    len: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.len - self.position).min(buffer.len() as u64) as usize;
        self.file.read(self.position, &mut buffer[..count])?;
        let start = self.position;
        self.position += count as u64;
        release(self.file.handle(), &(start..self.position));
        Ok(count)
    }
}

/// Drops what a read of the range left in the page cache.
fn release(file: &File, range: &Range<u64>) {
    // Only whole pages are dropped, and no Linux has larger ones.
    const PAGE: u64 = 64 << 10;
    if !range.is_empty() {
        let start = range.start / PAGE * PAGE;
        disk::forget(file, start, (range.end.next_multiple_of(PAGE) - start) as usize);
    }
}
