//! Bytes that are written once and read back, in memory while they are few.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::storage::{Part, scratch_file};
use queuellm_base::error::{Result, failed};

const MEMORY_BYTES: usize = 64 << 10;

pub struct Spool {
    pub folder: PathBuf,
    /// Holds the first `stored` bytes, and `tail` the rest.
    file: Option<File>,
    stored: u64,
    tail: Vec<u8>,
}

impl Spool {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), file: None, stored: 0, tail: Vec::new() }
    }

    pub fn end(&self) -> u64 {
        self.stored + self.tail.len() as u64
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(MEMORY_BYTES) {
            if self.tail.len() + piece.len() > MEMORY_BYTES {
                let file = self.file.take().map_or_else(|| scratch_file(&self.folder), Ok)?;
                let written = self.file.insert(file).write_all_at(&self.tail, self.stored);
                let folder = &self.folder;
                written.map_err(|error| failed!("cannot copy the input to {folder:?}: {error}"))?;
                self.stored = self.end();
                self.tail.clear();
            }
            self.tail.extend_from_slice(piece);
        }
        Ok(())
    }

    pub fn read(&self, Range { start, end }: Range<u64>) -> impl Read {
        let in_tail = |offset: u64| offset.saturating_sub(self.stored) as usize;
        let stored: Box<dyn Read> = match &self.file {
            Some(file) => Box::new(Part(file, start..end.min(self.stored))),
            None => Box::new(io::empty()),
        };
        stored.chain(&self.tail[in_tail(start)..in_tail(end)])
    }
}
