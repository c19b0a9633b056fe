//! Compares what an output already holds with the input.
//!
//! An answer is never dropped: if it does not belong, the run is refused. An error record stays
//! only while its line is as bad as it was. Any other line is tried again.

use std::fs::File;

use super::index::Key;
use super::job::Job;
use super::record::{self, Content, Stamp, Stored, StoredLine};
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::show::{excerpt, hex};
use queuellm_engine::ModelInfo;
use queuellm_text::date::Date;

const ADVICE: &str = "give another --output";

#[derive(Default)]
pub struct Held {
    pub answers: u64,
    /// Those of the answers that 0.1 gave, under its defaults.
    pub older_answers: u64,
    pub choices: u64,
    pub cut_short: usize,
    pub errors: u64,
    /// Error records that are to go.
    pub stale_errors: u64,
    /// The file up to the end of its last whole record.
    pub whole_bytes: u64,
    pub lacks_newline: bool,
    /// The stamp of the last record that stays.
    last: Option<Stamp>,
}

impl Held {
    /// Notes in the job's index which lines have a record. `name` is the output's.
    pub fn examine(file: &File, name: &str, job: &Job) -> Result<Self> {
        let unreadable = |error| bad_input!("cannot read {name}: {error}");
        let mut held = Self::default();
        for line in record::read_all(file, file.metadata().map_err(unreadable)?.len()) {
            let line = line.map_err(unreadable)?;
            let refuse = |problem: String| bad_input!("line {} of {name} {problem}", line.number);
            match line.content {
                Content::Blank => {}
                Content::Torn if !line.is_ended => break,
                Content::Torn => {
                    return Err(refuse("is damaged; remove it to have it answered again".into()));
                }
                Content::Record(Stored { custom_id, error, queuellm: Some(stamp), response }) => {
                    held.cut_short += response.map_or(0, |response| response.cut_short());
                    let record = Record { number: line.number, custom_id, stamp };
                    held.add(record, error.is_some(), job, &refuse)?;
                }
                Content::Record(_) | Content::Foreign => {
                    return Err(refuse(format!("is not a record of `queuellm batch`; {ADVICE}")));
                }
            }
            (held.whole_bytes, held.lacks_newline) = (line.bytes.end, !line.is_ended);
        }
        Ok(held)
    }

    fn add(
        &mut self,
        Record { number, custom_id, stamp }: Record,
        is_error: bool,
        job: &Job,
        refuse: &dyn Fn(String) -> Error,
    ) -> Result<()> {
        let (version, input) = (stamp.version, &job.input.name);
        if version != record::VERSION {
            let own = record::VERSION;
            return Err(refuse(format!("has version {version}, and this QueueLLM reads {own}")));
        }
        let key = key_of(custom_id.as_deref(), is_error.then_some(&stamp), job)?;
        let slot = job.index.get(key)?;
        let is_older = stamp.date.is_none();
        let is_same = slot.is_some_and(|slot| match is_older {
            true => stamp.request_hash.starts_with(&hex(&slot.older_hash)),
            false => stamp.request_hash == hex(&slot.hash),
        });
        let id = excerpt(custom_id.as_deref().unwrap_or_default());
        let mut slot = match slot {
            Some(slot)
                if is_error
                    && is_same
                    && (slot.line, slot.choices, slot.record) == (stamp.line, 0, 0) =>
            {
                slot
            }
            _ if is_error => {
                self.stale_errors += 1;
                return Ok(());
            }
            None => {
                return Err(refuse(format!("answers {id:?}, which is not in {input}; {ADVICE}")));
            }
            Some(slot) if slot.record > 0 => {
                return Err(refuse(format!("answers {id:?}, as line {} does", slot.record)));
            }
            Some(slot) if !is_same => {
                return Err(refuse(format!(
                    "answers {id:?} for another request than line {} of {input} makes now: the \
                     line, --grammar, --seed or a limit has changed; {ADVICE}",
                    slot.line
                )));
            }
            Some(slot) => slot,
        };
        if self.last.as_ref().is_some_and(|last| last.fingerprint != stamp.fingerprint) {
            return Err(refuse(format!(
                "is from another model than the lines before it; {ADVICE}"
            )));
        }
        *(if is_error { &mut self.errors } else { &mut self.answers }) += 1;
        self.older_answers += u64::from(is_older && !is_error);
        self.choices += slot.choices;
        self.last = Some(stamp);
        slot.record = number;
        job.index.set(key, slot)
    }

    /// The date that the batch has, if it has begun. `given` must agree with it.
    pub fn date(&self, given: Option<Date>) -> Result<Option<Date>> {
        match (self.last.as_ref().and_then(|stamp| stamp.date), given) {
            (Some(own), Some(given)) if own != given => Err(bad_input!(
                "the output was begun with the date {own}, and --date is {given}; {ADVICE}"
            )),
            (own, given) => Ok(own.or(given)),
        }
    }

    pub fn check_model(&self, name: &str, model: &ModelInfo, mix_numerics: bool) -> Result<()> {
        let Some(Stamp { fingerprint, numerics_id, .. }) = &self.last else { return Ok(()) };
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

struct Record {
    number: u64,
    custom_id: Option<String>,
    stamp: Stamp,
}

/// Whether [`Held::examine`] kept this line.
pub fn stays(line: &StoredLine, job: &Job) -> Result<bool> {
    match &line.content {
        Content::Record(Stored { error: None, .. }) => Ok(true),
        Content::Record(Stored { custom_id, queuellm, .. }) => {
            let slot = job.index.get(key_of(custom_id.as_deref(), queuellm.as_ref(), job)?)?;
            Ok(slot.is_some_and(|slot| slot.record == line.number))
        }
        Content::Blank | Content::Torn | Content::Foreign => Ok(false),
    }
}

/// An error record may be for a line that is known only by its number.
fn key_of(custom_id: Option<&str>, error: Option<&Stamp>, job: &Job) -> Result<Key> {
    match error.map(|stamp| Key::of_line(stamp.line)) {
        Some(key) if job.index.get(key)?.is_some() => Ok(key),
        _ => Ok(Key::of_id(custom_id.unwrap_or_default())),
    }
}
