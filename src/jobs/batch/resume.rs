//! Compares what an output already holds with the input.
//!
//! An answer is never lost: if it does not belong, the run is refused, or `--redo` sets it aside. An
//! error record stays only while its line is as bad as it was. Any other line is tried again.

use std::fs::File;

use super::index::{Key, Slot};
use super::record::{self, Content, Provenance, Response, StoredLine, StoredRecord};
use super::scan::ScannedInput;
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::show::{excerpt, hex};
use queuellm_engine::ModelInfo;
use queuellm_text::date::Date;

const ADVICE: &str = "give another --output";
const REDO: &str = "give --redo to answer only what has changed, or another --output";

#[derive(Default)]
pub struct ExistingOutput {
    pub answers: u64,
    /// Those of the answers that 0.1 gave, under its defaults.
    pub older_answers: u64,
    /// Answers that stay, though none of the lines within `--limit` asks for them.
    pub other_answers: u64,
    pub choices: u64,
    pub cut_short: usize,
    pub errors: u64,
    /// Error records that are to go.
    pub stale_errors: u64,
    /// Answers that `--redo` is to set aside.
    pub stale_answers: u64,
    /// The file up to the end of its last whole record.
    pub whole_bytes: u64,
    pub lacks_newline: bool,
    /// The provenance of the last record that stays.
    last: Option<Provenance>,
}

impl ExistingOutput {
    /// Notes in the job's index which lines have a record. `name` is the output's.
    pub fn examine(file: &File, name: &str, scanned: &ScannedInput) -> Result<Self> {
        let unreadable = |error| bad_input!("cannot read {name}: {error}");
        let mut existing = Self::default();
        for line in record::read_all(file, file.metadata().map_err(unreadable)?.len()) {
            let line = line.map_err(unreadable)?;
            let refuse = |problem: String| bad_input!("line {} of {name} {problem}", line.number);
            match line.content {
                Content::Blank => {}
                Content::Torn if !line.is_ended => break,
                Content::Torn => {
                    return Err(refuse("is damaged; remove it to have it answered again".into()));
                }
                Content::Record(StoredRecord {
                    custom_id,
                    error,
                    queuellm: Some(provenance),
                    response,
                }) => {
                    let (number, response) = (line.number, response.unwrap_or_default());
                    let record =
                        RecordHeader { number, custom_id, provenance: *provenance, response };
                    existing.add(record, error.is_some(), scanned, &refuse)?;
                }
                Content::Record(_) | Content::Foreign => {
                    return Err(refuse(format!("is not a record of `queuellm batch`; {ADVICE}")));
                }
            }
            (existing.whole_bytes, existing.lacks_newline) = (line.bytes.end, !line.is_ended);
        }
        Ok(existing)
    }

    fn add(
        &mut self,
        RecordHeader { number, custom_id, provenance, response }: RecordHeader,
        is_error: bool,
        scanned: &ScannedInput,
        refuse: &dyn Fn(String) -> Error,
    ) -> Result<()> {
        let (version, input) = (provenance.version, &scanned.input.name);
        if version != record::VERSION {
            let own = record::VERSION;
            return Err(refuse(format!("has version {version}, and this QueueLLM reads {own}")));
        }
        let key = key_of(custom_id.as_deref(), is_error.then_some(&provenance), scanned)?;
        let slot = scanned.index.get(key)?;
        let is_older = provenance.date.is_none();
        let is_same = slot.is_some_and(|slot| match is_older {
            true => provenance.request_hash.starts_with(&hex(&slot.older_hash)),
            false => provenance.request_hash == hex(&slot.hash),
        });
        let holds = |slot: &Slot| {
            is_same
                || provenance.unlimited_hash == hex(&slot.unlimited_hash)
                    && response.holds_under(provenance.max_tokens, slot.limit)
        };
        let id = excerpt(custom_id.as_deref().unwrap_or_default());
        let slot = match slot {
            Some(slot)
                if is_error
                    && is_same
                    && (slot.line, slot.choices, slot.record) == (provenance.line, 0, 0) =>
            {
                Some(slot)
            }
            _ if is_error => {
                self.stale_errors += 1;
                return Ok(());
            }
            Some(slot) if slot.record == 0 && holds(&slot) => Some(slot),
            None if scanned.scope.keeps_other_answers() => {
                self.other_answers += 1;
                None
            }
            _ if scanned.scope.redo => {
                self.stale_answers += 1;
                return Ok(());
            }
            Some(slot) if slot.record > 0 => {
                return Err(refuse(format!("answers {id:?}, as line {} does", slot.record)));
            }
            _ if scanned.defaults.are_rows => {
                return Err(bad_input!(
                    "the output has answers that {input} no longer asks for: a row, the prompt or \
                     an option has changed; {REDO}"
                ));
            }
            None => {
                return Err(refuse(format!("answers {id:?}, which is not in {input}; {REDO}")));
            }
            Some(slot) => {
                return Err(refuse(format!(
                    "answers {id:?} for another request than line {} of {input} makes now: the \
                     line or an option has changed; {REDO}",
                    slot.line
                )));
            }
        };
        if self.last.as_ref().is_some_and(|last| last.fingerprint != provenance.fingerprint) {
            return Err(refuse(format!(
                "is from another model than the lines before it; {ADVICE}"
            )));
        }
        self.last = Some(provenance);
        let Some(slot) = slot else { return Ok(()) };
        *(if is_error { &mut self.errors } else { &mut self.answers }) += 1;
        self.older_answers += u64::from(is_older && !is_error);
        self.choices += slot.choices;
        self.cut_short += response.cut_short();
        scanned.index.set(key, Slot { record: number, ..slot })
    }

    /// The date that the batch has, if it has begun. `given` must agree with it.
    pub fn date(&self, given: Option<Date>) -> Result<Option<Date>> {
        match (self.last.as_ref().and_then(|provenance| provenance.date), given) {
            (Some(own), Some(given)) if own != given => Err(bad_input!(
                "the output was begun with the date {own}, and --date is {given}; {ADVICE}"
            )),
            (own, given) => Ok(own.or(given)),
        }
    }

    pub fn check_model(&self, name: &str, model: &ModelInfo, mix_numerics: bool) -> Result<()> {
        let Some(Provenance { fingerprint, numerics_id, .. }) = &self.last else { return Ok(()) };
        if *fingerprint != model.fingerprint {
            return Err(bad_input!(
                "{name} is from another model: its fingerprint is {fingerprint:?}, and this \
                 model's is {:?}; {ADVICE}",
                model.fingerprint
            ));
        }
        if *numerics_id != model.numerics_id && !mix_numerics {
            return Err(bad_input!(
                "{name} was computed as {numerics_id:?}, and this run would be {:?}, which can \
                 change answers; {ADVICE}, or --mix-numerics to go on all the same",
                model.numerics_id
            ));
        }
        Ok(())
    }
}

struct RecordHeader {
    number: u64,
    custom_id: Option<String>,
    provenance: Provenance,
    response: Response,
}

/// Whether [`ExistingOutput::examine`] found this line to be a record that stays.
pub fn stays(line: &StoredLine, scanned: &ScannedInput) -> Result<bool> {
    let Content::Record(record) = &line.content else { return Ok(false) };
    Ok(match scanned.index.get(key_of_record(record, scanned)?)? {
        Some(slot) => slot.record == line.number,
        None => record.error.is_none() && scanned.scope.keeps_other_answers(),
    })
}

pub fn key_of_record(record: &StoredRecord, scanned: &ScannedInput) -> Result<Key> {
    key_of(record.custom_id.as_deref(), record.error.and(record.queuellm.as_deref()), scanned)
}

/// An error record may be for a line that is known only by its number.
fn key_of(
    custom_id: Option<&str>,
    error: Option<&Provenance>,
    scanned: &ScannedInput,
) -> Result<Key> {
    match error {
        Some(provenance) => scanned.index.key_of(provenance.line, custom_id),
        None => Ok(Key::of_id(custom_id.unwrap_or_default())),
    }
}
