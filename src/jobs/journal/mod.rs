//! A file that holds one request and its output so far, from which another process can go on.

pub(crate) mod contents;
pub mod format;
mod summary;
#[cfg(test)]
mod tests;

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use contents::{Contents, RECORD_BYTES};
pub use format::{Ending, GrammarUse, Opening, Problem, Record, Token};
use format::{HEADING, Records};
pub use summary::Summary;

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::disk::{self, DiskFile};
use queuellm_engine::{Delta, ModelInfo, Request, RequestHandle, Scored};

pub const EXTENSION: &str = "journal";
/// Fewer journals than this are synced one by one.
const LEAST_SYNCED_TOGETHER: usize = 16;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct JournalError {
    path: PathBuf,
    pub problem: Problem,
}

impl From<JournalError> for ApiError {
    fn from(error: JournalError) -> Self {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        let kind = match &error.problem {
            Problem::Io(cause)
                if matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge) =>
            {
                Kind::Busy
            }
            Problem::Io(_) => Kind::Internal,
            Problem::Damaged(_) => Kind::DataLoss,
            Problem::Newer(_) => Kind::Precondition,
            Problem::Taken => Kind::Unavailable,
        };
        kind.error(format_args!("the request's journal, {error}"))
    }
}

pub type Result<T> = std::result::Result<T, JournalError>;

/// Names the file that an error is about.
pub fn at<T>(path: &Path, result: std::result::Result<T, impl Into<Problem>>) -> Result<T> {
    result.map_err(|problem| JournalError { path: path.to_owned(), problem: problem.into() })
}

impl Opening {
    /// For a request that an engine has just accepted. The rest is for its caller to fill in.
    pub fn of(
        handle: &RequestHandle,
        model: &ModelInfo,
        request_id: &str,
        request_hash: &str,
    ) -> Self {
        Self {
            request_id: request_id.to_owned(),
            request_hash: request_hash.to_owned(),
            fingerprint: model.fingerprint.clone(),
            numerics_id: model.numerics_id.clone(),
            caller: String::new(),
            priority: 0,
            grammar: None,
            derived_grammar: None,
            prompt_tokens: handle.prompt_tokens().len() as u32,
            resolved: handle.resolved().clone(),
        }
    }

    /// The grammar that it takes to go on with the request.
    pub fn grammar_in_force(&self) -> Option<&GrammarUse> {
        self.derived_grammar.as_ref().or(self.grammar.as_ref())
    }
}

/// One that has not ended is locked against other processes.
pub struct Journal {
    file: Arc<DiskFile>,
    path: PathBuf,
    summary: Summary,
    synced_bytes: u64,
    /// After a failed write or sync nothing is known of the tail, so nothing may follow it.
    is_broken: bool,
}

impl Journal {
    /// Returns once the whole request would survive a power cut. The caller has found no file at `path`,
    /// and keeps others from creating journals in its folder meanwhile.
    pub fn create(path: &Path, opening: Opening, prompt: &[u32]) -> Result<Self> {
        let folder = path.parent().unwrap_or(path);
        at(path, disk::create_folder(folder))?;
        let written = disk::write_atomically(path, &folder.join("incoming.tmp"), |file| {
            lock(file)?;
            let mut start = HEADING.line();
            let record = Record::Opening(Box::new(opening.clone()));
            start.extend(format::line(&record, start.len() as u64)?);
            file.write(0, &start)?;
            let mut summary = Summary::new(opening, start.len() as u64);
            for record in contents::prompt_records(prompt).chain([Record::Started]) {
                append(file, &mut summary, &record)?;
            }
            Ok::<_, Problem>(summary)
        });
        // If only the folder's sync failed, the file is there, and would resume a refused request.
        let (file, summary) = at(path, written).inspect_err(|_| drop(fs::remove_file(path)))?;
        Ok(Self { synced_bytes: summary.bytes, ..Self::new(file, path, summary) })
    }

    /// `None` if there is no such file. A torn tail is dropped, and any other fault changes nothing.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let file = match DiskFile::open_with(path, File::options().read(true).write(true)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => at(path, file)?,
        };
        let locked = lock(&file);
        let size = at(path, file.size())?;
        let summary = at(path, Summary::scan(part(&file, 0..size), drop))?;
        let mut journal = Self::new(file, path, summary);
        if journal.summary.has_ended {
            journal.release();
        } else {
            at(path, locked)?;
            if size > journal.summary.bytes {
                let lost = size - journal.summary.bytes;
                tracing::warn!("dropped the last {lost} bytes of {path:?}, which were not whole");
                at(path, journal.file.set_size(journal.summary.bytes))?;
            }
        }
        // Its writer may have died between a write and its sync.
        journal.sync().map(|()| Some(journal))
    }

    fn new(file: DiskFile, path: &Path, summary: Summary) -> Self {
        let (file, path) = (Arc::new(file), path.to_owned());
        Self { file, path, summary, synced_bytes: 0, is_broken: false }
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How much would survive a power cut, and so may be sent.
    pub fn synced_bytes(&self) -> u64 {
        self.synced_bytes
    }

    pub fn append(&mut self, record: &Record) -> Result<()> {
        self.change(|Self { file, summary, .. }| append(file, summary, record))
    }

    pub fn sync(&mut self) -> Result<()> {
        if self.synced_bytes < self.summary.bytes {
            self.change(|journal| Ok(journal.file.sync()?))?;
            self.synced_bytes = self.summary.bytes;
        }
        Ok(())
    }

    /// As [`Journal::sync`] on each, in about the time of one. Gives each one's outcome.
    pub fn sync_together(journals: &mut [&mut Self]) -> Vec<Result<()>> {
        let is_due =
            |journal: &Self| !journal.is_broken && journal.synced_bytes < journal.summary.bytes;
        let files = Vec::from_iter(journals.iter().filter(|it| is_due(it)).map(|it| &*it.file));
        let shared = (files.len() >= LEAST_SYNCED_TOGETHER).then(|| disk::sync_together(&files));
        let settle = |journal: &mut &mut Self| match shared.as_ref().filter(|_| is_due(journal)) {
            None => journal.sync(),
            Some(Ok(())) => {
                journal.synced_bytes = journal.summary.bytes;
                Ok(())
            }
            Some(Err(cause)) => {
                journal.change(|_| Err(io::Error::new(cause.kind(), cause.to_string()).into()))
            }
        };
        journals.iter_mut().map(settle).collect()
    }

    fn change(
        &mut self,
        change: impl FnOnce(&mut Self) -> std::result::Result<(), Problem>,
    ) -> Result<()> {
        let outcome = match self.is_broken {
            true => Err(io::Error::other("an earlier write failed").into()),
            false => change(self),
        };
        self.is_broken = outcome.is_err();
        at(&self.path, outcome)
    }

    /// Adds those that it lacks of the scores from index `offset` of the prompt.
    pub fn add_scores(&mut self, offset: usize, scores: &[Scored]) -> Result<()> {
        let known = (self.summary.scores + 1).saturating_sub(offset).min(scores.len());
        contents::score_records(&scores[known..]).try_for_each(|record| self.append(&record))
    }

    /// Adds the tokens that it lacks of a durable request's delta.
    pub fn add_output(&mut self, delta: &Delta) -> Result<()> {
        let known = self.summary.tokens.saturating_sub(delta.offset);
        let (mut text, mut reasoning) = (delta.text.as_str(), delta.reasoning.as_str());
        let pieces = delta.steps.iter().enumerate().map(|(index, step)| {
            let (own_text, own_reasoning);
            (own_text, text) = text.split_at(step.text_bytes as usize);
            (own_reasoning, reasoning) = reasoning.split_at(step.reasoning_bytes as usize);
            (index, own_text, own_reasoning)
        });
        let pieces = pieces.zip(delta.calls_by_step()).skip(known);
        let tokens = pieces.map(|((index, text, reasoning), tool_calls)| Token {
            tool_calls,
            text: text.to_owned(),
            reasoning: reasoning.to_owned(),
            ..contents::output_token(delta, index)
        });
        contents::in_groups(tokens).try_for_each(|group| self.append(&Record::Tokens(group)))
    }

    /// The request that goes on from here, but for its grammar.
    pub fn request(&self) -> Result<Request> {
        let mut contents = Contents::new(&self.summary);
        let whole = part(&self.file, 0..self.summary.bytes);
        if at(&self.path, Summary::scan(whole, |record| contents.add(record)))? != self.summary {
            return at(&self.path, Err(Problem::Damaged("it changed while it was open")));
        }
        Ok(contents.into_request(&self.summary))
    }

    /// A reader from the first record on, which works whatever becomes of the file's name.
    pub fn reader(&self) -> Reader {
        let offset = HEADING.line().len() as u64;
        Reader { file: Arc::clone(&self.file), path: self.path.clone(), offset }
    }

    /// Gives it a name in another folder. A power cut may undo that.
    pub fn move_to(&mut self, path: &Path) -> Result<()> {
        let folder = path.parent().unwrap_or(path);
        at(path, disk::create_folder(folder).and_then(|()| disk::rename(&self.path, path)))?;
        self.path = path.to_owned();
        Ok(())
    }

    /// Lets another take it up, though readers may still have it open. Nothing more is written.
    pub fn release(&mut self) {
        let _ = self.file.handle().unlock();
        self.is_broken = !self.summary.has_ended;
    }
}

#[derive(Clone)]
pub struct Reader {
    file: Arc<DiskFile>,
    path: PathBuf,
    offset: u64,
}

impl Reader {
    pub fn is_before(&self, end: u64) -> bool {
        self.offset < end
    }

    /// The next records before `end` that `is_wanted` accepts, up to a bounded size.
    pub fn read(
        &mut self,
        end: u64,
        mut is_wanted: impl FnMut(&Record) -> bool,
    ) -> Result<Vec<Record>> {
        let mut records = Records::resume(part(&self.file, self.offset..end), self.offset);
        let (mut wanted, mut bytes) = (Vec::new(), 0);
        while self.offset < end && bytes < RECORD_BYTES as u64 / 8 {
            let record = at(&self.path, records.read())?;
            let record = at(&self.path, record.ok_or(Problem::Damaged("a checksum is wrong")))?;
            if is_wanted(&record) {
                bytes += records.offset - self.offset;
                wanted.push(record);
            }
            self.offset = records.offset;
        }
        Ok(wanted)
    }
}

/// The opening of a journal that may be another process's.
pub fn read_opening(path: &Path) -> Result<Opening> {
    let read = || {
        let file = DiskFile::open(path)?;
        match Records::new(part(&file, 0..file.size()?), HEADING)?.read()? {
            Some(Record::Opening(opening)) => Ok(*opening),
            _ => Err(Problem::Damaged("it has no opening")),
        }
    };
    at(path, read())
}

/// What a journal that may be another process's holds so far, and its ending if it has one.
pub fn read_summary(path: &Path) -> Result<(Summary, Option<Ending>)> {
    let (file, mut ending) = (at(path, DiskFile::open(path))?, None);
    let summary = Summary::scan(part(&file, 0..at(path, file.size())?), |record| {
        if let Record::Ended(last) = record {
            ending = Some(last);
        }
    });
    Ok((at(path, summary)?, ending))
}

fn append(
    file: &DiskFile,
    summary: &mut Summary,
    record: &Record,
) -> std::result::Result<(), Problem> {
    let (offset, line) = (summary.bytes, format::line(record, summary.bytes)?);
    summary.add(record, offset + line.len() as u64)?;
    Ok(file.write(offset, &line)?)
}

fn lock(file: &DiskFile) -> std::result::Result<(), Problem> {
    // Some network file systems have no locks, which is no reason to refuse.
    match file.handle().try_lock() {
        Err(TryLockError::WouldBlock) => Err(Problem::Taken),
        _ => Ok(()),
    }
}

pub(crate) fn part(file: &DiskFile, bytes: Range<u64>) -> impl BufRead {
    BufReader::new(Part(file, bytes))
}

pub(crate) struct Part<'a>(pub &'a DiskFile, pub Range<u64>);

impl Read for Part<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, left) = self;
        let count = left.end.saturating_sub(left.start).min(buffer.len() as u64);
        file.read(left.start, &mut buffer[..count as usize])?;
        left.start += count;
        Ok(count as usize)
    }
}
