//! A journal for each choice that is under way, so that a rerun goes on from its last token.
//!
//! They are in one log, in a folder beside the output and under the output's lock. A journal only
//! saves time, so no fault here fails a line.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::line::{Hash, LineId, hash};
use super::storage::folder_of;
use crate::journal::{self, EXTENSION, Journal, JournalError, Opening, Problem, Record, at};
use crate::log::{JOURNAL_BYTES, Key, Log};
use queuellm_base::disk;
use queuellm_base::memory::Reservation;
use queuellm_base::show::hex;
use queuellm_engine::{Engine, ModelInfo, Request, ResolvedParams};
use queuellm_openai::Answer;
use queuellm_text::date::Date;

const LOG_NAME: &str = "lines.log";
/// The share of the free memory that the index of an earlier run's journals may take.
const INDEX_SHARE: u64 = 8;
/// A compaction that fails has cost a copy of the log, so the next one waits this long.
const COMPACTION_PAUSE: Duration = Duration::from_secs(30);

/// The folder of the journals for an output.
pub struct Folder(PathBuf);

impl Folder {
    pub fn beside(output: &Path) -> Self {
        Self(output.with_added_extension("queuellm-journals"))
    }

    /// That of a run which was stopped before its first record.
    pub fn date(&self) -> Option<Date> {
        let openings = self.journal_files().filter_map(|(_, it)| journal::read_opening(&it).ok());
        let mut dates = openings.filter_map(|opening| opening.resolved.params.date);
        Log::read_date(&self.log()).ok().flatten().or_else(|| dates.next())
    }

    fn log(&self) -> PathBuf {
        self.0.join(LOG_NAME)
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    /// Earlier releases kept each journal in a file, named by its key.
    fn journal_files(&self) -> impl Iterator<Item = (Key, PathBuf)> + use<> {
        self.files().filter(|path| path.extension() == Some(EXTENSION.as_ref())).filter_map(
            |path| Some((Key::try_from(path.file_stem()?.to_str()?.to_owned()).ok()?, path)),
        )
    }

    fn create(&self) -> journal::Result<()> {
        // If the output's own folder has gone, that is for the output to restore, with its usual mode.
        at(&self.0, fs::metadata(folder_of(&self.0)).and_then(|_| disk::create_folder(&self.0)))
    }

    /// What this version cannot read, it leaves.
    fn remove(&self) {
        for path in self.files() {
            let errors = [journal::read_opening(&path).err(), Log::read_date(&path).err()];
            if !errors.iter().flatten().any(|error| matches!(error.problem, Problem::Newer(_))) {
                let _ = fs::remove_file(path);
            }
        }
        let _ = fs::remove_dir(&self.0);
    }
}

pub struct Journals<'a> {
    engine: &'a Engine,
    folder: Folder,
    /// Unset while it cannot be opened.
    log: Option<Log>,
    /// An earlier run left some.
    has_old: bool,
    /// For their index. Lines pay for their own.
    _old_memory: Option<Reservation>,
    /// Those whose lines have a record, which may not be synced yet.
    finished: Vec<Key>,
    /// A write has failed, so there is no other before the next commit.
    is_failing: bool,
    next_compaction: Instant,
    has_warned: bool,
}

/// The keys of one line's journals, by choice.
pub type LineJournals = Vec<Key>;

/// It covers all that decides the answer but the date, so no other experiment finds the journal.
fn key_of((line_id, request): (&LineId, &Hash), choice: usize, model: &ModelInfo) -> Key {
    let custom_id = line_id.custom_id.as_deref().unwrap_or_default();
    let rest = format!("{choice} {} {} {custom_id}", model.fingerprint, model.numerics_id);
    Key(u128::from_be_bytes(hash(&[request, rest.as_bytes()])))
}

impl<'a> Journals<'a> {
    pub fn open(folder: Folder, engine: &'a Engine) -> Self {
        let mut journals = Self {
            engine,
            folder,
            log: None,
            has_old: false,
            _old_memory: None,
            finished: Vec::new(),
            is_failing: false,
            next_compaction: Instant::now(),
            has_warned: false,
        };
        journals.open_log();
        journals
    }

    fn open_log(&mut self) {
        let (path, ledger, date) = (self.folder.log(), self.engine.ledger(), self.engine.date());
        let most = (ledger.available() / INDEX_SHARE / JOURNAL_BYTES) as usize;
        let mut memory = ledger.reserve(most as u64 * JOURNAL_BYTES).ok();
        let opened = match Log::open(&path, most) {
            Err(error) if matches!(error.problem, Problem::Damaged(_)) => {
                self.warn(&error);
                Ok(None)
            }
            opened => opened,
        };
        let create = || self.folder.create().and_then(|()| Log::create(&path, date));
        let log = opened.and_then(|log| log.map_or_else(create, Ok));
        self.log = self.tolerate(log);
        self.import_journal_files(most);
        let old = self.log.as_ref().map_or(0, |log| log.keys().len());
        memory.iter_mut().for_each(|memory| memory.shrink(old as u64 * JOURNAL_BYTES));
        (self.has_old, self._old_memory) = (old > 0, memory);
    }

    /// A file is removed only once the log has synced its copy.
    fn import_journal_files(&mut self, most: usize) {
        let mut imported = Vec::new();
        for (key, path) in self.folder.journal_files().take(most) {
            let Some(log) = &mut self.log else { return };
            let outcome = import(log, key, &path);
            imported.extend(self.tolerate(outcome).map(|()| path));
        }
        if !imported.is_empty() && self.write(Log::sync) {
            imported.iter().for_each(|path| drop(fs::remove_file(path)));
        }
    }

    /// Gives a line's next choice its journal. If that holds tokens, returns the request that goes on
    /// from them, with the memory that it holds.
    pub fn resume(
        &mut self,
        line: &mut LineJournals,
        (line_id, choice, own_date): (&LineId, usize, Option<Date>),
    ) -> Option<(Request, Reservation)> {
        let (engine, model) = (self.engine, self.engine.info());
        let own = key_of((line_id, &line_id.hash), choice, model);
        if line.len() <= choice {
            let log = self.log.as_ref().filter(|log| self.has_old && !log.has(own));
            let older = log.map(|_| key_of((line_id, &line_id.older_hash), choice, model));
            line.push(older.filter(|&key| log.is_some_and(|log| log.has(key))).unwrap_or(own));
        }
        let key = line[choice];
        let found = self.log.as_mut().filter(|log| log.has(key))?.find(key);
        let found = self.tolerate(found).flatten().filter(|found| {
            let ResolvedParams { params, rules, .. } = &found.summary.opening.resolved;
            // Only those of 0.1 lack this rule, and only they go by the older hash.
            let is_misnamed = rules.trims_answer && key != own;
            !is_misnamed && (params.date.is_none() || params.date == own_date.or(engine.date()))
        });
        let Some(found) = found else {
            self.discard(&[key]);
            line[choice] = own;
            return None;
        };
        // Without the memory it is computed again, and its journal skips what it already holds.
        let memory = engine.ledger().reserve_soon(found.summary.request_bytes()).ok()?;
        let request = self.log.as_ref()?.request(&found);
        self.tolerate(request).map(|request| (request, memory))
    }

    /// Adds a line's new scores and tokens to its journals. [`Self::flush`] writes them.
    pub fn update(&mut self, line: &LineJournals, line_id: &LineId, answer: &Answer) {
        let model = self.engine.info();
        for (&key, choice) in line.iter().zip(answer.choices()) {
            let (handle, (scores, output)) = (&choice.handle, choice.unwritten());
            if self.is_failing || scores.is_empty() && output.tokens.is_empty() {
                continue;
            }
            self.write(|log| {
                if !log.has(key) {
                    let id = line_id.custom_id.as_deref().unwrap_or_default();
                    log.begin(key, Opening::of(handle, model, id, &hex(&line_id.hash)))?;
                }
                log.catch_up(key, handle.prompt_tokens(), (scores, output))
            });
        }
    }

    pub fn flush(&mut self) {
        if !self.is_failing {
            self.write(Log::flush);
        }
    }

    /// For a line that has a record. Its journals go at the next commit.
    pub fn finish(&mut self, line: &LineJournals) {
        let Some(log) = &self.log else { return };
        self.finished.extend(line.iter().filter(|&&key| log.has(key)));
    }

    pub fn discard(&mut self, keys: &[Key]) {
        self.write(|log| keys.iter().try_for_each(|&key| log.remove(key)));
    }

    /// Syncs the log, once. The output must have been synced just before.
    pub fn commit(&mut self) {
        self.is_failing = false;
        if self.log.is_none() {
            self.open_log();
        }
        let mut finished = std::mem::take(&mut self.finished);
        if self.write(|log| finished.iter().try_for_each(|&key| log.remove(key))) {
            finished.clear();
        }
        self.finished = finished;

        let Some(log) = &mut self.log else { return };
        let (date, is_in_place) = (self.engine.date(), log.is_in_place());
        let is_wanted = log.wants_compaction() || !is_in_place || log.date() != date;
        if is_wanted && Instant::now() >= self.next_compaction && self.folder.create().is_ok() {
            let outcome = log.compact(date);
            if self.tolerate(outcome).is_none() {
                self.next_compaction = Instant::now() + COMPACTION_PAUSE;
            }
        }
        self.write(Log::sync);
    }

    /// For a job that is complete.
    pub fn remove_all(self) {
        self.folder.remove();
    }

    /// True if the change was made.
    fn write(&mut self, change: impl FnOnce(&mut Log) -> journal::Result<()>) -> bool {
        let Some(outcome) = self.log.as_mut().map(change) else { return false };
        // A record that is too long is no fault of the disk.
        let is_too_long = |error: &JournalError| matches!(&error.problem, Problem::Io(cause) if cause.kind() == ErrorKind::InvalidInput);
        self.is_failing |= outcome.as_ref().is_err_and(|error| !is_too_long(error));
        self.tolerate(outcome).is_some()
    }

    fn tolerate<T>(&mut self, result: journal::Result<T>) -> Option<T> {
        result.inspect_err(|error| self.warn(error)).ok()
    }

    fn warn(&mut self, error: &JournalError) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("a line that is interrupted may be answered from its start: {error}");
        }
    }
}

/// Copies a journal's file into the log. A copy that an interrupted import left is replaced.
fn import(log: &mut Log, key: Key, path: &Path) -> journal::Result<()> {
    let Some(journal) = Journal::open(path)? else { return Ok(()) };
    let (summary, mut reader) = (journal.summary(), journal.reader());
    log.begin(key, summary.opening.clone())?;
    let is_content = |record: &Record| {
        matches!(record, Record::Prompt(_) | Record::Scores(_) | Record::Tokens(_))
    };
    while reader.is_before(summary.bytes) {
        reader.read(summary.bytes, is_content)?.into_iter().try_for_each(|it| log.add(key, it))?;
    }
    Ok(())
}
