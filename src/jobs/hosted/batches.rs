//! A batch's states, from its creation to its files. Until it has ended it has a folder, with its
//! input, its records so far and their journals.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twox_hash::XxHash3_64;

use super::catalog::{Id, Listing, MAX_OBJECTS, Object, VERSION, at};
use super::files::quota_error;
use super::{FileObject, Hosted, NewFile, Result};
use crate::batch::{Totals, split};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::disk;
use queuellm_openai::{BatchRequest, unix_time};
use queuellm_text::date::{Date, today};

pub const INPUT: &str = "input.jsonl";
pub const RECORDS: &str = "records.jsonl";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Validating,
    InProgress,
    Finalizing,
    Cancelling,
    Completed,
    Cancelled,
    Failed,
}

impl Status {
    pub fn has_lines_to_answer(self) -> bool {
        matches!(self, Self::Validating | Self::InProgress)
    }

    fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Cancelled | Self::Failed)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub total: u64,
    pub completed: u64,
    pub failed: u64,
}

/// As OpenAI's API gives it, and as it is stored.
#[derive(Default, Serialize, Deserialize)]
pub struct BatchObject {
    pub(super) id: String,
    object: String,
    endpoint: String,
    model: String,
    pub(super) input_file_id: String,
    completion_window: String,
    pub(super) status: Status,
    output_file_id: Option<String>,
    error_file_id: Option<String>,
    errors: Option<Value>,
    created_at: u64,
    in_progress_at: Option<u64>,
    finalizing_at: Option<u64>,
    cancelling_at: Option<u64>,
    completed_at: Option<u64>,
    cancelled_at: Option<u64>,
    failed_at: Option<u64>,
    pub(super) request_counts: Counts,
    usage: Option<Value>,
    metadata: Option<BTreeMap<String, String>>,
    pub(super) queuellm: Provenance,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Provenance {
    version: u64,
    /// Only this model answers the batch.
    fingerprint: String,
    /// These two are fixed at creation, since its records depend on them.
    pub date: Date,
    pub default_max_tokens: Option<u32>,
    output_expires_after_seconds: Option<u32>,
    /// The starts that have led neither to progress nor to a pause.
    pub crashes: u32,
}

impl Object for BatchObject {
    const NOUN: &str = "batch";
    const PREFIX: &str = "batch_";
}

impl BatchObject {
    pub(super) fn enter(&mut self, status: Status) {
        self.status = status;
        let time = match status {
            Status::Validating => return,
            Status::InProgress => &mut self.in_progress_at,
            Status::Finalizing => &mut self.finalizing_at,
            Status::Cancelling => &mut self.cancelling_at,
            Status::Completed => &mut self.completed_at,
            Status::Cancelled => &mut self.cancelled_at,
            Status::Failed => &mut self.failed_at,
        };
        time.get_or_insert(unix_time());
    }

    /// It becomes `failed` once its answers so far are in a file.
    pub(super) fn give_up(&mut self, code: &str, message: &str) {
        if self.status.has_lines_to_answer() {
            let error = json!({"code": code, "message": message, "param": null, "line": null});
            self.errors = Some(json!({"object": "list", "data": [error]}));
            self.enter(Status::Finalizing);
        }
    }
}

/// The right to work in a batch's folder.
pub struct Claim {
    pub id: Id,
    pub folder: PathBuf,
    _lock: File,
}

impl Hosted {
    /// With the `key` of an earlier batch, it gives that one.
    pub fn create_batch(&self, new: BatchRequest, key: Option<String>) -> Result<BatchObject> {
        let lock = self.batches.lock()?;
        // The key is half of the id, so that finding it takes no index.
        let tag = key.map(|key| XxHash3_64::oneshot(key.as_bytes()));
        let ids = self.batches.ids("json");
        if let Some(&id) = ids.iter().find(|id| Some(id.0 as u64) == tag) {
            let earlier = self.batches.read(id)?;
            if (&earlier.input_file_id, &earlier.metadata) == (&new.input_file_id, &new.metadata) {
                return Ok(earlier);
            }
            let message = format!("the Idempotency-Key belongs to {}, which differs", earlier.id);
            return Err(Kind::Conflict.error(message));
        }
        let input = self.file(&new.input_file_id).map_err(|error| error.about("input_file_id"))?;
        if input.purpose != "batch" {
            let problem = format!("must have the purpose batch, but has {}", input.purpose);
            return Err(ApiError::invalid("input_file_id", problem));
        }
        if ids.len() >= MAX_OBJECTS {
            return Err(quota_error(format!(
                "there are {MAX_OBJECTS} batches, which is the limit; delete the files of old ones"
            )));
        }
        // An output is never refused, so this is where the quota stops them.
        self.check_quota(0)?;

        let (id, info) = (Id::new(tag), self.engine.info());
        let (from, folder) =
            (self.files.path(FileObject::id_of(&input.id)?, "data"), self.batches.path(id, ""));
        let to = folder.join(INPUT);
        let copy = |_| fs::copy(&from, &to).and_then(|_| disk::sync_all(&File::open(&to)?));
        let link = |()| fs::hard_link(&from, &to).or_else(copy);
        let made = disk::create_folder(&folder).and_then(link);
        at(&folder, made.and_then(|()| disk::sync_folder(&folder)))?;
        let batch = BatchObject {
            id: BatchObject::name_of(id),
            object: "batch".into(),
            endpoint: new.endpoint.into(),
            model: info.name.clone(),
            input_file_id: input.id,
            completion_window: new.completion_window,
            created_at: unix_time(),
            metadata: new.metadata,
            queuellm: Provenance {
                version: VERSION,
                fingerprint: info.fingerprint.clone(),
                date: self.engine.date().unwrap_or_else(today),
                default_max_tokens: self.settings.limits.default_max_tokens,
                output_expires_after_seconds: new.output_expires_after_seconds,
                crashes: 0,
            },
            ..BatchObject::default()
        };
        self.batches.write(id, &batch, &lock)?;
        self.changed.notify_one();
        Ok(batch)
    }

    pub fn batch(&self, name: &str) -> Result<BatchObject> {
        self.batches.read(BatchObject::id_of(name)?)
    }

    pub fn list_batches(&self, listing: &Listing) -> Result<String> {
        self.batches.page(listing, |_| true)
    }

    /// A batch that runs is `cancelling` until its worker has seen that. Any other ends at once.
    pub fn cancel_batch(&self, name: &str) -> Result<BatchObject> {
        let id = BatchObject::id_of(name)?;
        self.batches.read(id)?;
        let batch = self.update(id, |batch| {
            if batch.status.has_lines_to_answer() {
                batch.enter(Status::Cancelling);
            }
        })?;
        if batch.cancelling_at.is_none() {
            let message =
                format!("{name} cannot be cancelled, since it is {}", json!(batch.status));
            return Err(Kind::Conflict.error(message));
        }
        self.claim(id).map_or(Ok(batch), |claim| self.conclude(&claim))
    }

    pub(super) fn update(
        &self,
        id: Id,
        change: impl FnOnce(&mut BatchObject),
    ) -> Result<BatchObject> {
        let lock = self.batches.lock()?;
        let mut batch = self.batches.read(id)?;
        change(&mut batch);
        self.batches.write(id, &batch, &lock).map(|()| batch)
    }

    fn claim(&self, id: Id) -> Option<Claim> {
        let folder = self.batches.path(id, "");
        let lock = File::create(folder.join("lock")).ok().filter(|it| it.try_lock().is_ok())?;
        Some(Claim { id, folder, _lock: lock })
    }

    /// The oldest batch that this server can work on, and no one is working on.
    pub(super) fn claim_next(&self) -> Option<Claim> {
        let is_ours = |batch: BatchObject| {
            batch.queuellm.fingerprint == self.engine.info().fingerprint
                || !batch.status.has_lines_to_answer()
        };
        let ids = self.batches.ids("").into_iter();
        ids.filter(|&id| self.batches.read(id).is_ok_and(is_ours)).find_map(|id| self.claim(id))
    }

    /// Turns the records of a batch that gets no more into its files. After a crash it is done again.
    pub(super) fn conclude(&self, Claim { id, folder, .. }: &Claim) -> Result<BatchObject> {
        let mut batch = self.batches.read(*id)?;
        if !batch.status.is_final() {
            let (totals, [output, errors]) = self.publish(*id, &batch)?;
            batch = self.update(*id, |batch| {
                (batch.output_file_id, batch.error_file_id) = (output, errors);
                (batch.request_counts.completed, batch.request_counts.failed) =
                    (totals.answers, totals.errors);
                batch.usage = Some(json!({
                    "input_tokens": totals.prompt_tokens,
                    "input_tokens_details": {"cached_tokens": totals.cached_tokens},
                    "output_tokens": totals.output_tokens,
                    "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
                    "total_tokens": totals.prompt_tokens + totals.output_tokens,
                }));
                batch.enter(match batch.status {
                    Status::Cancelling => Status::Cancelled,
                    _ if batch.errors.is_some() => Status::Failed,
                    _ => Status::Completed,
                });
            })?;
            tracing::info!(batch = batch.id, status = ?batch.status, "a batch has ended");
        }
        at(folder, fs::remove_dir_all(folder)).map(|()| batch)
    }

    /// Gives the ids of the answers' file and the errors', for those that are not empty.
    fn publish(&self, id: Id, batch: &BatchObject) -> Result<(Totals, [Option<String>; 2])> {
        let path = self.batches.path(id, "").join(RECORDS);
        let records = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Default::default()),
            opened => at(&path, opened)?,
        };
        let lock = self.files.lock()?;
        let [mut answers, mut errors] =
            [self.draft(Id(id.0 ^ 1), &lock)?, self.draft(Id(id.0 ^ 2), &lock)?];
        drop(lock);
        let mut writers =
            [&mut answers, &mut errors].map(|it| BufWriter::with_capacity(32 << 10, it));
        let totals = split(&records, writers.each_mut().map(|it| it as &mut dyn Write));
        let totals = at(&path, totals)?;
        at(&path, writers.into_iter().try_for_each(|mut writer| writer.flush()))?;
        let keep = |draft, count, kind| {
            let new = NewFile {
                filename: format!("{}_{kind}.jsonl", batch.id),
                purpose: "batch_output",
                expires_after_seconds: batch.queuellm.output_expires_after_seconds,
            };
            (count > 0u64).then(|| self.keep(draft, new).map(|file| file.id)).transpose()
        };
        let ids = [keep(answers, totals.answers, "output")?, keep(errors, totals.errors, "error")?];
        Ok((totals, ids))
    }

    /// Forgets the batches that ended long ago and whose files have gone, and folders with no batch.
    pub(super) fn sweep_batches(&self) -> Result<()> {
        if !self.batches.root.is_dir() {
            return Ok(());
        }
        let _lock = self.batches.lock()?;
        let is_gone = |name: &String| self.file(name).is_err_and(|it| it.kind == Kind::NotFound);
        let is_forgotten = |batch: BatchObject| {
            let ended = batch.completed_at.or(batch.cancelled_at).or(batch.failed_at);
            let age = ended.map(|ended| unix_time().saturating_sub(ended));
            age.is_some_and(|age| age >= self.settings.retention.as_secs())
                && batch.output_file_id.iter().chain(&batch.error_file_id).all(is_gone)
        };
        for id in self.batches.ids("json") {
            if self.batches.read(id).is_ok_and(is_forgotten) {
                let _ = fs::remove_file(self.batches.path(id, "json"));
            }
        }
        for id in self.batches.ids("") {
            if self.batches.read(id).is_err_and(|error| error.kind == Kind::NotFound) {
                let _ = fs::remove_dir_all(self.batches.path(id, ""));
            }
        }
        Ok(())
    }
}
