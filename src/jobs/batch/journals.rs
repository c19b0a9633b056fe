//! Journals for the choices that take long, so that a rerun goes on from their last token.
//!
//! They lie in a folder beside the output, under the output's lock.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::line::{Hash, LineId, hash};
use crate::journal::{self, EXTENSION, Journal, Opening};
use queuellm_base::memory::Reservation;
use queuellm_base::show::hex;
use queuellm_engine::{Engine, ModelInfo, Phase, Request, ResolvedParams};
use queuellm_openai::Answer;
use queuellm_text::date::Date;

pub struct Journals {
    folder: PathBuf,
    /// An earlier run left some.
    has_old: bool,
    has_warned: bool,
}

/// One line's journals, by choice.
#[derive(Default)]
pub struct LineJournals(BTreeMap<usize, Journal>);

impl LineJournals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For a line whose record is safe on the disk.
    pub fn remove(self) {
        self.0.values().for_each(|journal| drop(fs::remove_file(journal.path())));
    }
}

impl Journals {
    pub fn beside(output: &Path) -> Self {
        let folder = output.with_added_extension("queuellm-journals");
        Self { has_old: folder.is_dir(), folder, has_warned: false }
    }

    /// That of a run which was stopped before its first record.
    pub fn date(&self) -> Option<Date> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| journal::read_opening(&entry.path()).ok())
            .find_map(|it| it.resolved.params.date)
    }

    /// The name covers all that decides the answer but the date, so no other experiment finds the file.
    fn path(
        &self,
        (line_id, request): (&LineId, &Hash),
        choice: usize,
        model: &ModelInfo,
    ) -> PathBuf {
        let custom_id = line_id.custom_id.as_deref().unwrap_or_default();
        let rest = format!("{choice} {} {} {custom_id}", model.fingerprint, model.numerics_id);
        self.folder.join(hex(&hash(&[request, rest.as_bytes()]))).with_extension(EXTENSION)
    }

    /// The request that goes on from a choice's journal, if it has one, with the memory that it holds.
    pub fn resume(
        &mut self,
        line: &mut LineJournals,
        (line_id, choice, own_date): (&LineId, usize, Option<Date>),
        engine: &Engine,
    ) -> Option<(Request, Reservation)> {
        if self.has_old && !line.0.contains_key(&choice) {
            let paths = [&line_id.hash, &line_id.older_hash]
                .map(|request| self.path((line_id, request), choice, engine.info()));
            let opened = Journal::open(&paths[usize::from(!paths[0].exists())]);
            let mut journal = self.tolerate(opened).flatten();
            let is_stale = |journal: &mut Journal| {
                let ResolvedParams { params, rules, .. } = &journal.summary().opening.resolved;
                // Only those of 0.1 lack this rule, and only they go by the older hash.
                let is_misnamed = rules.trims_answer && journal.path() != paths[0];
                is_misnamed || params.date.is_some() && params.date != own_date.or(engine.date())
            };
            journal.take_if(is_stale).iter().for_each(|stale| drop(fs::remove_file(stale.path())));
            line.0.extend(journal.map(|journal| (choice, journal)));
        }
        let journal = line.0.get(&choice)?;
        // Without the memory it is computed again, and its journal skips what it already holds.
        let memory = engine.ledger().reserve_soon(journal.request_bytes()).ok()?;
        self.tolerate(journal.request()).map(|request| (request, memory))
    }

    /// Brings the journals of a line's choices that have begun up to date.
    pub fn update(
        &mut self,
        line: &mut LineJournals,
        line_id: &LineId,
        answer: &Answer,
        model: &ModelInfo,
    ) {
        // One that another program has removed is written anew.
        line.0.retain(|_, journal| journal.path().exists());
        for (index, choice) in answer.choices().iter().enumerate() {
            let handle = &choice.handle;
            if matches!(handle.progress().phase, Phase::Queued { .. }) {
                continue;
            }
            let path = self.path((line_id, &line_id.hash), index, model);
            // One that could not be opened may be a newer version's.
            if !line.0.contains_key(&index) && !path.exists() {
                let id = line_id.custom_id.as_deref().unwrap_or_default();
                let opening = Opening::of(handle, model, id, &hex(&line_id.hash));
                let created = Journal::create(&path, opening, handle.prompt_tokens());
                line.0.extend(self.tolerate(created).map(|journal| (index, journal)));
            }
            if let Some(journal) = line.0.get_mut(&index) {
                let (scores, output) = choice.unwritten();
                let added = journal.add_scores(1, scores).and_then(|()| journal.add_output(output));
                self.tolerate(added.and_then(|()| journal.sync()));
            }
        }
    }

    /// A journal only saves time, so its faults never fail a line.
    fn tolerate<T>(&mut self, result: journal::Result<T>) -> Option<T> {
        let warn = |error: &journal::JournalError| {
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "a line that is interrupted may be answered from its start: {error}"
                );
            }
        };
        result.inspect_err(warn).ok()
    }

    /// For a job that is complete. What this version cannot read, it leaves.
    pub fn remove_all(&self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let problem = journal::read_opening(&entry.path()).err().map(|error| error.problem);
            if !matches!(problem, Some(journal::Problem::Newer(_))) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let _ = fs::remove_dir(&self.folder);
    }
}
