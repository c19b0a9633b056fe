//! The journals of many requests in one file, so that one write and one sync serve them all.
//!
//! Each entry points to its journal's previous one, so memory holds only where each journal ends. The
//! file is only appended to, and is replaced by a copy of its live journals when they are a small part.
//! Its owner keeps other processes away.

pub mod format;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub use format::Key;
use format::{Chain, Entry, HEADING, Index};

use crate::journal::contents::{self, Contents};
use crate::journal::format::{Records, line};
use crate::journal::{Opening, Part, Problem, Record, Result, Summary, at, part};
use queuellm_base::disk::{self, DiskFile};
use queuellm_base::memory::MIB;
use queuellm_engine::{Delta, Request, Scored};
use queuellm_text::TokenId;
use queuellm_text::date::Date;

/// The memory that a journal takes in a log, with the slack of its tables while they grow.
pub const JOURNAL_BYTES: u64 = 384;
/// Entries are written once they take this much, without waiting for a flush.
const BUFFER_BYTES: usize = 64 << 10;
/// A log is compacted once removed journals take more than the live ones, and more than this.
const LEAST_DEAD_BYTES: u64 = 8 * MIB;
/// Most entries are shorter than this.
const READ_BYTES: usize = 256;

pub struct Log {
    path: PathBuf,
    file: DiskFile,
    tail: Tail,
    synced_bytes: u64,
}

/// Appends entries to a file. The index also counts those that are not written yet.
struct Tail {
    index: Index,
    /// The last entries. After a failed write they stay, and are written to the same place again.
    unwritten: Vec<u8>,
}

impl Tail {
    fn new(date: Option<Date>) -> io::Result<Self> {
        let mut unwritten = HEADING.line();
        unwritten.extend(line(&Entry::Date(date), unwritten.len() as u64)?);
        Ok(Self {
            index: Index { date, end: unwritten.len() as u64, ..Index::default() },
            unwritten,
        })
    }

    fn written_bytes(&self) -> u64 {
        self.index.end - self.unwritten.len() as u64
    }

    /// Links the entry to its journal. After an error nothing has changed.
    fn append(&mut self, file: &DiskFile, key: Key, mut entry: Entry) -> io::Result<()> {
        if let Entry::Add(previous, _) | Entry::Remove(previous) = &mut entry {
            let Some(chain) = self.index.chains.get(&key) else { return Ok(()) };
            *previous = chain.last;
        }
        if self.unwritten.len() >= BUFFER_BYTES {
            self.flush(file)?;
        }
        let start = self.index.end;
        let line = line(&entry, start)?;
        self.index.add(key, &entry, start..start + line.len() as u64);
        self.unwritten.extend(line);
        Ok(())
    }

    fn flush(&mut self, file: &DiskFile) -> io::Result<()> {
        file.write(self.written_bytes(), &self.unwritten).map(|()| self.unwritten.clear())
    }
}

/// A journal that has been found whole in a log.
pub struct Found {
    pub summary: Summary,
    /// Of its records, in order.
    offsets: Vec<u64>,
}

impl Log {
    /// Replaces any file at `path` with an empty log.
    pub fn create(path: &Path, date: Option<Date>) -> Result<Self> {
        Self::write(path, date, |_, _| Ok(()))
    }

    /// `None` if there is no such file. A torn tail is dropped, and any other fault changes nothing.
    /// Journals that would be more than `most` are passed over, and go at the next compaction.
    pub fn open(path: &Path, most: usize) -> Result<Option<Self>> {
        let file = match DiskFile::open_with(path, File::options().read(true).write(true)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => at(path, file)?,
        };
        let size = at(path, file.size())?;
        let has_room = |index: &Index, _, _| index.chains.len() < most;
        let index = at(path, Index::scan(part(&file, 0..size), has_room, |_, _| Ok(())))?;
        if size > index.end {
            at(path, file.set_size(index.end))?;
        }
        let tail = Tail { index, unwritten: Vec::new() };
        Ok(Some(Self { path: path.to_owned(), file, tail, synced_bytes: 0 }))
    }

    /// The date of a log that may be another process's.
    pub fn read_date(path: &Path) -> Result<Option<Date>> {
        let read = || {
            let file = DiskFile::open(path)?;
            format::read_date(&mut Records::new(part(&file, 0..file.size()?), HEADING)?)
        };
        at(path, read())
    }

    fn write(
        path: &Path,
        date: Option<Date>,
        fill: impl FnOnce(&mut Tail, &DiskFile) -> std::result::Result<(), Problem>,
    ) -> Result<Self> {
        let written = disk::write_atomically(path, &path.with_extension("tmp"), |file| {
            let mut tail = Tail::new(date)?;
            fill(&mut tail, file)?;
            tail.flush(file)?;
            Ok::<_, Problem>(tail)
        });
        let (file, tail) = at(path, written)?;
        Ok(Self { path: path.to_owned(), file, synced_bytes: tail.index.end, tail })
    }

    pub fn date(&self) -> Option<Date> {
        self.tail.index.date
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = Key> {
        self.tail.index.chains.keys().copied()
    }

    pub fn has(&self, key: Key) -> bool {
        self.tail.index.chains.contains_key(&key)
    }

    /// Begins a journal, in place of any that has this key.
    pub fn begin(&mut self, key: Key, opening: Opening) -> Result<()> {
        self.append(key, Entry::Begin(key, Box::new(opening)))
    }

    pub fn add(&mut self, key: Key, record: Record) -> Result<()> {
        self.append(key, Entry::Add(0, record))
    }

    /// Adds what a journal lacks of its request's prompt, the prompt's scores, and its whole output.
    pub fn catch_up(
        &mut self,
        key: Key,
        prompt: &[TokenId],
        (scores, output): (&[Scored], &Delta),
    ) -> Result<()> {
        let Some(&known) = self.tail.index.chains.get(&key) else { return Ok(()) };
        let tokens =
            (known.tokens..output.steps.len()).map(|at| contents::output_token(output, at));
        contents::prompt_records(prompt.get(known.prompt..).unwrap_or_default())
            .chain(contents::score_records(scores.get(known.scores..).unwrap_or_default()))
            .chain(contents::in_groups(tokens).map(Record::Tokens))
            .try_for_each(|record| self.add(key, record))
    }

    pub fn remove(&mut self, key: Key) -> Result<()> {
        self.append(key, Entry::Remove(0))
    }

    fn append(&mut self, key: Key, entry: Entry) -> Result<()> {
        at(&self.path, self.tail.append(&self.file, key, entry))
    }

    /// Returns once every entry would survive a kill. After an error it may be called again.
    pub fn flush(&mut self) -> Result<()> {
        at(&self.path, self.tail.flush(&self.file))
    }

    /// Returns once every entry would survive a power cut.
    pub fn sync(&mut self) -> Result<()> {
        self.flush()?;
        if self.synced_bytes < self.tail.index.end {
            at(&self.path, self.file.sync())?;
            self.synced_bytes = self.tail.index.end;
        }
        Ok(())
    }

    pub fn wants_compaction(&self) -> bool {
        let Index { live_bytes, end, .. } = self.tail.index;
        end - live_bytes > live_bytes.max(LEAST_DEAD_BYTES)
    }

    /// False if another program has removed or replaced the file.
    pub fn is_in_place(&self) -> bool {
        let identity = |found: io::Result<fs::Metadata>| found.ok().map(|it| (it.dev(), it.ino()));
        identity(self.path.metadata()) == identity(self.file.handle().metadata())
    }

    /// Writes the live journals to a new file at its path, in one step, and syncs that.
    pub fn compact(&mut self, date: Option<Date>) -> Result<()> {
        self.flush()?;
        let (old, index) = (&self.file, &self.tail.index);
        // Another program may have cut it. The journals then catch up.
        let end = index.end.min(at(&self.path, old.size())?);
        let is_live =
            |_: &Index, key, start| index.chains.get(&key).is_some_and(|it| it.first == start);
        *self = Self::write(&self.path, date, |tail, new| {
            let copy = |key, entry| Ok(tail.append(new, key, entry)?);
            Index::scan(part(old, 0..end), is_live, copy).map(drop)
        })?;
        Ok(())
    }

    /// Checks a journal. `None` if there is none, or if it ends inside its prompt.
    pub fn find(&mut self, key: Key) -> Result<Option<Found>> {
        let Some(&Chain { last, .. }) = self.tail.index.chains.get(&key) else { return Ok(None) };
        if last >= self.tail.written_bytes() {
            self.flush()?;
        }
        let (mut offsets, mut offset) = (Vec::new(), last);
        let opening = loop {
            match self.entry_at(offset)? {
                Entry::Begin(_, opening) => break opening,
                Entry::Add(previous, _) if previous < offset => {
                    offsets.push(std::mem::replace(&mut offset, previous));
                }
                _ => return self.changed(),
            }
        };
        offsets.reverse();
        let mut summary = Summary::new(*opening, 0);
        for &offset in &offsets {
            at(&self.path, summary.add(&self.record_at(offset)?, 0))?;
        }
        Ok(summary.has_whole_prompt().then_some(Found { summary, offsets }))
    }

    /// The request that goes on from a journal that has just been found, but for its grammar.
    pub fn request(&self, Found { summary, offsets }: &Found) -> Result<Request> {
        let mut contents = Contents::new(summary);
        for &offset in offsets {
            contents.add(self.record_at(offset)?);
        }
        Ok(contents.into_request(summary))
    }

    fn record_at(&self, offset: u64) -> Result<Record> {
        let Entry::Add(_, record) = self.entry_at(offset)? else { return self.changed() };
        Ok(record)
    }

    fn entry_at(&self, offset: u64) -> Result<Entry> {
        let rest = Part(&self.file, offset..self.tail.written_bytes());
        let entry = Records::resume(BufReader::with_capacity(READ_BYTES, rest), offset).read();
        at(&self.path, entry)?.map_or_else(|| self.changed(), Ok)
    }

    fn changed<T>(&self) -> Result<T> {
        at(&self.path, Err(Problem::Damaged("it changed while it was open")))
    }
}
