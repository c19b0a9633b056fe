//! Downloads one file through a small buffer: resumed, retried and checked against its hash.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::{Client, RemoteFile};
use super::progress::Progress;
use super::retry::AttemptError;
use queuellm_base::disk::{keep_uncached, settle};
use queuellm_base::error::{Error, Result, failed};
use queuellm_base::memory::{Bytes, MIB};
use queuellm_base::show::hex;

const BUFFER_BYTES: usize = 256 << 10;
/// The most that a download has in the page cache.
const SETTLE_BYTES: u64 = 32 * MIB;
/// The hub's CDN refuses to send a very large file in one reply. Each range costs a redirect, which
/// counts against the hub's rate limit.
const RANGE_BYTES: u64 = 256 * MIB;
/// In a row, without getting further.
const RETRIES: u32 = 6;

/// Completes the file at `path`, whatever it holds so far.
pub fn transfer(
    client: &Client,
    commit: &str,
    remote: &RemoteFile,
    path: &Path,
    progress: &mut Progress,
) -> Result<()> {
    let file = File::options().read(true).append(true).create(true).open(path);
    let file = file.map_err(|error| write_error(path, error))?;
    keep_uncached(&file);
    let mut part = PartialFile { remote, path, file, length: 0, hash: new_hash(remote), progress };
    part.hash_existing().map_err(|error| write_error(path, error))?;
    // What an earlier run left may be damaged, by a power cut for one.
    let mut may_restart = part.length > 0;
    loop {
        part.complete(client, commit)?;
        if part.is_intact() {
            return settle(&part.file).map_err(|error| write_error(path, error));
        }
        if !std::mem::take(&mut may_restart) {
            let _ = fs::remove_file(path);
            return Err(failed!(
                "{} arrived damaged: its hash is not the hub's; try again",
                remote.path
            ));
        }
        part.progress
            .note(format_args!("{}: the earlier part was damaged; starting again", remote.path));
        part.clear().map_err(|error| write_error(path, error))?;
    }
}

pub fn write_error(path: &Path, error: io::Error) -> Error {
    failed!("cannot write {path:?}: {error}; HF_HOME moves the cache")
}

fn new_hash(remote: &RemoteFile) -> Context {
    if remote.hash.len() == 2 * SHA256.output_len() {
        return Context::new(&SHA256);
    }
    let mut git_object = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    git_object.update(format!("blob {}\0", remote.size).as_bytes());
    git_object
}

/// The first `length` bytes of a file, and their hash.
struct PartialFile<'a> {
    remote: &'a RemoteFile,
    path: &'a Path,
    file: File,
    length: u64,
    hash: Context,
    progress: &'a mut Progress,
}

impl PartialFile<'_> {
    fn hash_existing(&mut self) -> io::Result<()> {
        settle(&self.file)?;
        let existing = self.file.metadata()?.len();
        if existing > 0 {
            self.progress.note(format_args!(
                "{}: resuming after {}",
                self.remote.path,
                Bytes(existing)
            ));
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match self.file.read(&mut buffer)? {
                0 => return Ok(()),
                count => self.advance(&buffer[..count])?,
            }
        }
    }

    fn advance(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.length += bytes.len() as u64;
        self.progress.reach(self.length);
        if self.length % SETTLE_BYTES < bytes.len() as u64 { settle(&self.file) } else { Ok(()) }
    }

    fn clear(&mut self) -> io::Result<()> {
        (self.length, self.hash) = (0, new_hash(self.remote));
        self.file.set_len(0)
    }

    fn complete(&mut self, client: &Client, commit: &str) -> Result<()> {
        let task = format!("download {} (running this again resumes it)", self.remote.path);
        let (mut furthest, mut retry) = (self.length, 0);
        while self.length < self.remote.size {
            let Err(failure) = self.receive(client, commit) else { continue };
            retry = if self.length > furthest { 1 } else { retry + 1 };
            furthest = furthest.max(self.length);
            if let (AttemptError::Transient(cause, 0), ..=RETRIES) = (&failure, retry) {
                self.progress.note(format_args!("{}: {cause}; trying again", self.remote.path));
            }
            failure.wait(retry, RETRIES, &task)?;
        }
        Ok(())
    }

    fn receive(&mut self, client: &Client, commit: &str) -> Result<(), AttemptError> {
        let path = self.path;
        let wanted = self.length..self.remote.size.min(self.length + RANGE_BYTES);
        let (body, sent) = client.open(commit, self.remote, wanted)?;
        if sent.start != self.length {
            self.clear().map_err(|error| write_error(path, error))?;
        }
        let mut body = body.take(sent.end - sent.start);
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.length < sent.end {
            let bytes = match body.read(&mut buffer).map_err(AttemptError::transient)? {
                0 => return Err(AttemptError::transient("the connection closed early")),
                count => &buffer[..count],
            };
            let written = self.file.write_all(bytes).and_then(|()| self.advance(bytes));
            written.map_err(|error| write_error(path, error))?;
        }
        // Reading the end of the body lets the next request use the same connection.
        let _ = body.into_inner().read(&mut buffer);
        Ok(())
    }

    fn is_intact(&self) -> bool {
        hex(self.hash.clone().finish().as_ref()) == self.remote.hash
    }
}
