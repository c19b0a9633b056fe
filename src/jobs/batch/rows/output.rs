//! The output as a table. Its records, in a folder beside it, are what a rerun goes on from, and the
//! table is written anew from them as they come.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tempfile::TempDir;

use super::Rows;
use super::results::Record;
use crate::batch::backup::move_aside;
use crate::batch::index::{Key, Slot};
use crate::batch::output::Destination;
use crate::batch::record::{self, Content};
use crate::batch::resume::key_of_record;
use crate::batch::scan::ScannedInput;
use crate::batch::storage::{Part, folder_of};
use crate::table::{Format, Writer};
use queuellm_base::disk::write_atomically;
use queuellm_base::error::{Result, bad_input, failed};
use queuellm_base::memory::{KIB, Ledger};

const RECORDS: &str = "records.jsonl";
/// The digests of the last two tables that were written, which tell them from one that was edited.
const WRITTEN: &str = "written";
/// Writing the table during a run takes at most this share of the time, and this much of the disk's wear.
const TIME_SHARE: u32 = 20;
const BYTES_PER_SECOND: u64 = 256 << 10;
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// Memory is set aside for a record of this size, and a record takes this many times its size.
const USUAL_RECORD_BYTES: u64 = 32 * KIB;
const RECORD_COPIES: u64 = 8;

/// Where a table is to go.
pub struct TableTarget {
    format: Format,
    place: Place,
}

enum Place {
    File {
        path: PathBuf,
        folder: PathBuf,
    },
    /// It gets the table at the end.
    Stream(File, TempDir),
}

impl TableTarget {
    pub(in crate::batch) fn new(destination: Destination, format: Format) -> Result<Self> {
        let path = match destination.into_stream() {
            Ok(stream) => {
                let folder = TempDir::new()
                    .map_err(|error| bad_input!("cannot make a temporary folder: {error}"))?;
                return Ok(Self { format, place: Place::Stream(stream, folder) });
            }
            Err(path) => path,
        };
        let folder = path.with_added_extension("queuellm");
        if fs::metadata(&path).is_ok_and(|it| it.len() > 0) && !folder.join(RECORDS).exists() {
            return Err(bad_input!(
                "{path:?} exists, and there are no records of it in {folder:?} to go on from; remove \
                 it, or give another --output"
            ));
        }
        match fs::create_dir(&folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(bad_input!("cannot write in the folder {:?}: {error}", folder_of(&path)))
            }
            _ => Ok(Self { format, place: Place::File { path, folder } }),
        }
    }

    pub(in crate::batch) fn records(&self) -> PathBuf {
        match &self.place {
            Place::File { folder, .. } => folder.join(RECORDS),
            Place::Stream(_, folder) => folder.path().join(RECORDS),
        }
    }
}

impl Drop for TableTarget {
    /// A run that was refused leaves nothing behind. A folder that holds anything stays.
    fn drop(&mut self) {
        if let Place::File { folder, .. } = &self.place {
            let _ = fs::remove_dir(folder);
        }
    }
}

pub struct TableOutput {
    target: TableTarget,
    rows: Rows,
    /// The index knows where the records before this byte are.
    indexed: u64,
    largest_record: u64,
    /// How many lines had a record when the table was last written, and when it may be written again.
    shown: u64,
    next: Instant,
    has_warned: bool,
    keeps_larger: Cell<bool>,
}

impl TableOutput {
    pub(in crate::batch) fn new(
        target: TableTarget,
        mut rows: Rows,
        notes: &mut Vec<String>,
    ) -> Self {
        notes.extend(rows.results.name_apart(&rows.table.names()));
        let next = Instant::now();
        let (has_warned, keeps_larger) = (false, Cell::new(false));
        Self {
            target,
            rows,
            indexed: 0,
            largest_record: 0,
            shown: 0,
            next,
            has_warned,
            keeps_larger,
        }
    }

    /// Has a table that is there already moved aside, if it is larger than the first one of this run.
    pub(in crate::batch) fn keep_if_larger(&self) {
        self.keeps_larger.set(true);
    }

    /// What writing takes, beside what it reserves for long answers.
    pub fn memory_bytes(&self) -> u64 {
        let Rows { table, results, .. } = &self.rows;
        Writer::memory_bytes(self.target.format, table, &results.columns)
            + RECORD_COPIES * USUAL_RECORD_BYTES
    }

    /// Writes the rows that have finished, if it is time to. `recorded` lines have a record. The
    /// answers are safe whatever happens here, so a failure is only a warning.
    pub fn refresh(&mut self, scanned: &ScannedInput, recorded: u64, ledger: &Arc<Ledger>) {
        let (started, is_file) = (Instant::now(), matches!(self.target.place, Place::File { .. }));
        if !is_file || recorded == self.shown || started < self.next {
            return;
        }
        let written = self.index_records(scanned).and_then(|records| {
            let more = RECORD_COPIES * self.largest_record.saturating_sub(USUAL_RECORD_BYTES);
            let memory = (more > 0).then(|| ledger.reserve_soon(more)).transpose();
            let _memory = memory.map_err(io::Error::other)?;
            self.write(scanned, &records)
        });
        let wear = Duration::from_secs(written.as_ref().map_or(0, |size| size / BYTES_PER_SECOND));
        self.next = Instant::now() + LEAST_PAUSE.max(wear).max(TIME_SHARE * started.elapsed());
        match written {
            Ok(_) => self.shown = recorded,
            Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!("cannot show the finished rows in {} yet: {error}", self.name());
            }
            Err(_) => {}
        }
    }

    /// Writes the table for the last time. The engine should have gone, to leave it the memory.
    pub fn finish(mut self, scanned: &ScannedInput) -> Result<()> {
        match self.index_records(scanned).and_then(|records| self.write(scanned, &records)) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                let advice = match self.target.place {
                    Place::File { .. } => "; the answers are safe, and a rerun writes it",
                    Place::Stream(..) => "",
                };
                Err(failed!("cannot write to {}: {error}{advice}", self.name()))
            }
            _ => Ok(()),
        }
    }

    fn name(&self) -> String {
        match &self.target.place {
            Place::File { path, .. } => format!("{path:?}"),
            Place::Stream(..) => "the output".into(),
        }
    }

    /// Notes where the new records are, and returns their file.
    fn index_records(&mut self, scanned: &ScannedInput) -> io::Result<File> {
        let file = File::open(self.target.records())?;
        for line in record::read_from(&file, self.indexed, file.metadata()?.len()) {
            let line = line?;
            match line.content {
                Content::Record(record) if line.is_ended => {
                    let note = |key| match scanned.index.get(key)? {
                        Some(slot) => {
                            scanned.index.set(key, Slot { offset: Some(line.bytes.start), ..slot })
                        }
                        None => Ok(()),
                    };
                    key_of_record(&record, scanned).and_then(note).map_err(io::Error::other)?;
                }
                Content::Blank => {}
                // A full disk leaves a part of a record.
                _ if !line.is_ended => break,
                _ => return Err(io::Error::other("another program has changed its records")),
            }
            self.largest_record = self.largest_record.max(line.bytes.end - line.bytes.start);
            self.indexed = line.bytes.end;
        }
        Ok(file)
    }

    /// Returns the table's size.
    fn write(&self, scanned: &ScannedInput, records: &File) -> io::Result<u64> {
        let (path, folder) = match &self.target.place {
            Place::Stream(stream, _) => return self.fill(stream, scanned, records).map(|()| 0),
            Place::File { path, folder } => (path, folder),
        };
        let draft = folder.join("draft");
        let fill = |_: &_| {
            let file = File::options().read(true).write(true).open(&draft)?;
            self.fill(&file, scanned, records)?;
            let model = fs::metadata(path).or_else(|_| records.metadata())?;
            // Some file systems have no permissions.
            let _ = file.set_permissions(model.permissions());
            if self.keeps_larger.take() && path.exists() && model.len() > file.metadata()?.len() {
                let aside = move_aside(path)?;
                tracing::warn!("{path:?} has rows beyond --limit: that version is now {aside:?}");
            }
            make_way(path, &folder.join(WRITTEN), &file)?;
            Ok(file.metadata()?.len())
        };
        write_atomically(path, &draft, fill).map(|(_, size)| size)
    }

    fn fill(&self, file: &File, scanned: &ScannedInput, records: &File) -> io::Result<()> {
        let Rows { table, range, keys, results } = &self.rows;
        let mut writer = Writer::new(self.target.format, file, table, &results.columns)?;
        let mut keys = BufReader::new(keys.read(0..keys.end()));
        for (place, row) in range.clone().zip(table.rows().skip(range.start as usize)) {
            let (mut row, mut key) = (row.map_err(io::Error::other)?, Key([0; 16]));
            keys.read_exact(&mut key.0)?;
            let slot = scanned.index.get(key).map_err(io::Error::other)?;
            let Some(start) = slot.and_then(|slot| slot.offset) else { continue };
            let text = BufReader::with_capacity(2048, Part(records, start..self.indexed));
            let record = Record::deserialize(&mut serde_json::Deserializer::from_reader(text))?;
            row.extend(results.cells(record));
            writer.push(place, row)?;
        }
        writer.finish()
    }
}

/// Keeps a table that its user has edited from being replaced by `next`.
fn make_way(path: &Path, written: &Path, next: &File) -> io::Result<()> {
    let digest = |file: &File| -> io::Result<_> {
        Ok(format!("{:016x}", Part(file, 0..file.metadata()?.len()).digest()?))
    };
    let present = File::open(path).ok().filter(|it| it.metadata().is_ok_and(|it| it.len() > 0));
    let mut present = present.as_ref().map(digest).transpose()?;
    let ours = fs::read_to_string(written).unwrap_or_default();
    if present.take_if(|digest| !ours.contains(digest.as_str())).is_some() {
        let aside = move_aside(path)?;
        tracing::warn!("another program changed {path:?}: that version is now {aside:?}");
    }
    // Both, since a kill may come before the rename.
    fs::write(written, format!("{} {}\n", digest(next)?, present.unwrap_or_default()))
}
