//! Durable requests as an operator sees them: listed from their journals, and read by id alone.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::active::ActiveRequest;
use super::resume::MOST_CRASHES;
use super::{Attachment, DurableRequests, Result};
use crate::journal::{self, Ending, Summary};
use queuellm_base::api_error::Kind;
use queuellm_engine::{RequestLabel, RequestState, Stage};

/// Journals that are read in one turn of a worker.
const PAGE: usize = 16;

/// Why an unfinished request is not in the engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    /// It is tried again without a call.
    Waiting,
    /// It failed, and is tried again at the next call or restart.
    Failed,
    Quarantined,
    OtherModel,
}

/// A request that only its journal knows of. If it is paused, its stage says nothing.
pub struct StoredRequest {
    pub state: RequestState,
    pub pause: Option<Pause>,
}

/// The journals that are still to be listed.
pub struct Listing(Box<dyn Iterator<Item = PathBuf> + Send>);

impl DurableRequests {
    /// For [`Self::next_page`].
    pub fn listing(&self, includes_ended: bool) -> Listing {
        Listing(Box::new(self.folder.journals(includes_ended)))
    }

    /// Some more of the requests that are not running here, and the rest of the listing if there is one.
    /// Journals that cannot be read are left out.
    pub async fn next_page(
        self: &Arc<Self>,
        mut listing: Listing,
    ) -> Result<(Vec<StoredRequest>, Option<Listing>)> {
        let owner = Arc::clone(self);
        let read = move || {
            let paths = Vec::from_iter(listing.0.by_ref().take(PAGE));
            let is_idle = |path: &&PathBuf| {
                journal::read_opening(path).is_ok_and(|it| owner.running(&it.request_id).is_none())
            };
            let page = paths.iter().filter(is_idle).filter_map(|path| owner.describe(path).ok());
            (page.collect(), (paths.len() == PAGE).then_some(listing))
        };
        self.sweeping.run(read).await
    }

    fn describe(&self, path: &Path) -> journal::Result<StoredRequest> {
        let (Summary { opening, tokens, crashes, .. }, ending) = journal::read_summary(path)?;
        let pause = match () {
            () if opening.fingerprint != self.engine.info().fingerprint => Pause::OtherModel,
            () if crashes >= MOST_CRASHES => Pause::Quarantined,
            () if self.table.lock().is_waiting(&opening.request_id) => Pause::Waiting,
            () => Pause::Failed,
        };
        let outcome = match &ending {
            Some(Ending::Finished(finished)) => Ok(finished.reason),
            Some(Ending::Stuck(_)) => Err(Kind::Precondition),
            Some(Ending::Cancelled) => Err(Kind::Cancelled),
            None => Err(Kind::Unavailable),
        };
        let file = journal::at(path, path.metadata())?;
        let written = file.modified().unwrap_or_else(|_| SystemTime::now());
        let state = RequestState {
            stage: Stage::Ended(outcome),
            arrived: file.created().map_or(written, |created| created.min(written)),
            ended: ending.is_some().then_some(written),
            sequences: 1,
            prompt_tokens: opening.prompt_tokens as usize,
            output_tokens: tokens,
            max_tokens: opening.resolved.max_tokens() as usize,
            label: Arc::new(RequestLabel {
                id: opening.request_id,
                caller: opening.caller,
                priority: opening.priority,
                is_durable: true,
                ..RequestLabel::default()
            }),
        };
        Ok(StoredRequest { state, pause: ending.is_none().then_some(pause) })
    }

    /// Attaches to a request by its id alone, from token `from`. Only with `resumes` is one that is paused
    /// given to the engine again, as it is for a call that repeats it.
    pub async fn fetch(
        self: &Arc<Self>,
        id: String,
        from: u32,
        resumes: bool,
    ) -> Result<(StoredRequest, Attachment)> {
        let owner = Arc::clone(self);
        let fetch = move || {
            let check = |summary: &Summary| match summary.has_ended {
                true => Ok(()),
                false => owner.check_model(&summary.opening),
            };
            let found = match owner.running(&id) {
                Some(active) => Some(active),
                None if resumes => owner.find(&id, check)?,
                None => owner.folder.open(&id)?.map(|mut journal| {
                    journal.release();
                    ActiveRequest::new(journal)
                }),
            };
            let active = found.ok_or_else(|| owner.not_found(&id))?;
            // The lock keeps the journal from moving while it is read.
            let stored = owner.describe(active.journal.lock().path())?;
            Ok((stored, Attachment::new(active, from, true, owner)))
        };
        self.opening.run(fetch).await.flatten()
    }
}
