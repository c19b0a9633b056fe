//! One durable request while this process holds its journal: from the engine to the file.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep_until;

use super::DurableRequests;
use super::rounds::{self, Update};
use super::state::{Halt, State};
use crate::journal::{Ending, Journal, Record};
use queuellm_base::api_error::ApiError;
use queuellm_base::memory::{KIB, Reservation};
use queuellm_engine::{Event, Failure, Phase, RequestHandle};

/// What a running request takes here: its task, and the summary of its journal.
pub const ACTIVE_BYTES: u64 = 4 * KIB;

/// What attached callers watch.
#[derive(Clone)]
pub struct Published {
    /// How much of the journal is synced, and so may be sent.
    pub bytes: u64,
    pub state: State,
}

pub struct ActiveRequest {
    pub id: String,
    /// Whoever holds this lock may change the state.
    pub journal: Mutex<Journal>,
    pub published: watch::Sender<Published>,
}

impl ActiveRequest {
    pub fn new(journal: Journal) -> Arc<Self> {
        let (summary, bytes) = (journal.summary(), journal.synced_bytes());
        let state = if summary.has_ended { State::Ended } else { State::Opened };
        Arc::new(Self {
            id: summary.opening.request_id.clone(),
            published: watch::Sender::new(Published { bytes, state }),
            journal: Mutex::new(journal),
        })
    }

    /// Journals the request handle's events on a task of its own, until the request ends or halts.
    pub fn run(
        self: &Arc<Self>,
        handle: RequestHandle,
        memory: Reservation,
        owner: &Arc<DurableRequests>,
    ) {
        let handle = Arc::new(handle);
        self.published.send_modify(|now| now.state = State::Running(Arc::downgrade(&handle)));
        owner.table.lock().set_running(&self.id, Arc::clone(self));
        tokio::spawn(Arc::clone(self).journal_events(handle, memory, Arc::clone(owner)));
    }

    async fn journal_events(
        self: Arc<Self>,
        handle: Arc<RequestHandle>,
        _memory: Reservation,
        owner: Arc<DurableRequests>,
    ) {
        let (mut published, mut prefilled) = (self.published.subscribe(), 0);
        loop {
            // A prefill's progress is noted each second, by all requests at once so that they share a sync.
            let tick = owner.opened + Duration::from_secs(owner.opened.elapsed().as_secs() + 1);
            let event = tokio::select! {
                biased;
                _ = published.wait_for(|now| now.state.is_final()) => return,
                event = poll_fn(|context| handle.poll(context)) => Some(event),
                () = sleep_until(tick) => None,
            };
            let done = match handle.phase() {
                Some(Phase::Prefill { done }) => done,
                None | Some(Phase::Queued { .. } | Phase::Decode) => 0,
            };
            if event.is_none() && std::mem::replace(&mut prefilled, done) == done {
                continue;
            }
            let (active, handle) = (Arc::clone(&self), Arc::clone(&handle));
            rounds::write(Update { active, handle, event, prefilled: done }, &owner).await;
        }
    }

    /// Ends it, unless the state is already final. True if that was done.
    pub fn cancel(&self, owner: &DurableRequests) -> Result<bool, ApiError> {
        let mut journal = self.journal.lock();
        let state = self.published.borrow().state.clone();
        if state.is_final() {
            return Ok(false);
        }
        let last = Record::Ended(Ending::Cancelled);
        if let Err(error) = journal.append(&last).and_then(|()| journal.sync()) {
            let halt = Halt::from(error);
            self.close(&mut journal, Some(halt.clone()), owner);
            return Err(halt.error);
        }
        if let State::Running(handle) = state {
            handle.upgrade().inspect(|handle| handle.renounce());
        }
        self.close(&mut journal, None, owner);
        Ok(true)
    }

    /// The only way to a final state. It unlocks the file and updates the table before it tells callers.
    pub fn close(&self, journal: &mut Journal, halt: Option<Halt>, owner: &DurableRequests) {
        if halt.is_none() {
            owner.folder.move_to_ended(journal);
        }
        journal.release();
        match &halt {
            Some(Halt { error, is_temporary: true }) => {
                tracing::debug!(request_id = ?self.id, cause = ?error.message, "a durable request waits");
                owner.table.lock().set_waiting(&self.id);
            }
            Some(Halt { error, .. }) => {
                tracing::warn!(request_id = ?self.id, cause = ?error.message, "a durable request is halted");
                owner.table.lock().remove(&self.id);
            }
            None => owner.table.lock().remove(&self.id),
        }
        let state = halt.map_or(State::Ended, State::Halted);
        self.published.send_replace(Published { bytes: journal.synced_bytes(), state });
    }
}

pub fn add_events(
    journal: &mut Journal,
    prefilled: usize,
    events: impl Iterator<Item = Event>,
) -> Result<(), Halt> {
    if prefilled > journal.summary().prefilled {
        journal.append(&Record::Prefilled(prefilled as u32))?;
    }
    for event in events {
        match event {
            Event::PromptScores { offset, scores } => journal.add_scores(offset, &scores)?,
            Event::Delta(delta) => journal.add_output(&delta)?,
            Event::Finished(finished) => {
                journal.append(&Record::Ended(Ending::Finished(Box::new(finished))))?;
            }
            Event::Failed(failure @ Failure::Grammar(_)) => {
                let cause = ApiError::from(failure).short_message();
                journal.append(&Record::Ended(Ending::Stuck(cause)))?;
            }
            Event::Failed(failure) => {
                // A crash of the engine's thread counts against the request, as the process's does.
                if failure != Failure::Crashed {
                    journal.append(&Record::Paused)?;
                }
                return Err(halt_for(failure));
            }
        }
    }
    Ok(())
}

fn halt_for(failure: Failure) -> Halt {
    match failure {
        Failure::Displaced | Failure::Stopped | Failure::Storage(_) => Halt::temporary(failure),
        _ => Halt::lasting(failure),
    }
}
