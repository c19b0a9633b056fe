//! One durable request while this process holds its journal: from the engine to the file.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;

use super::Durables;
use crate::state::Loaded;
use crate::status;
use queuellm_engine::{Event, Failure, Phase, RequestHandle};
use queuellm_journal::{self as journal, Ending, Journal, Problem, Record};

/// How often a long prefill's progress is noted.
const TICK: Duration = Duration::from_secs(1);

/// What callers follow.
#[derive(Clone, Default)]
pub struct Standing {
    /// How much of the journal may be sent.
    pub bytes: u64,
    pub handle: Weak<RequestHandle>,
    /// Nothing more will be written here.
    pub is_over: bool,
    /// Why, if the request has not ended.
    pub trouble: Option<Status>,
}

/// Why a request stops short of its end. It keeps its journal.
pub struct Halt {
    pub status: Status,
    /// The cause will pass, so the server tries again unasked.
    pub will_pass: bool,
}

impl Halt {
    pub fn passing(cause: impl std::fmt::Display) -> Self {
        let message = format!("{cause}; the request is kept, and will go on: send it again");
        Self { status: status::status(tonic::Code::Unavailable, message), will_pass: true }
    }

    pub fn lasting(status: Status) -> Self {
        Self { status, will_pass: false }
    }
}

impl From<journal::JournalError> for Halt {
    fn from(error: journal::JournalError) -> Self {
        let will_pass = matches!(error.problem, Problem::Io(_) | Problem::Taken);
        Self { status: status::of_journal(&error), will_pass }
    }
}

pub struct Live {
    pub id: String,
    pub journal: Mutex<Journal>,
    pub standing: watch::Sender<Standing>,
}

impl Live {
    pub fn new(journal: Journal) -> Arc<Self> {
        let (summary, bytes) = (journal.summary(), journal.synced_bytes());
        let standing = Standing { bytes, is_over: summary.has_ended, ..Standing::default() };
        Arc::new(Self {
            id: summary.opening.request_id.clone(),
            standing: watch::Sender::new(standing),
            journal: Mutex::new(journal),
        })
    }

    /// Journals the request handle's events on a task of its own, until the request ends or halts.
    pub fn run(self: &Arc<Self>, handle: RequestHandle, loaded: &Arc<Loaded>) {
        let handle = Arc::new(handle);
        self.standing.send_modify(|standing| standing.handle = Arc::downgrade(&handle));
        loaded.durables.running.lock().insert(self.id.clone(), Arc::clone(self));
        tokio::spawn(Arc::clone(self).keep(handle, Arc::clone(loaded)));
    }

    async fn keep(self: Arc<Self>, handle: Arc<RequestHandle>, loaded: Arc<Loaded>) {
        let (mut standing, mut prefilled) = (self.standing.subscribe(), 0);
        loop {
            let event = tokio::select! {
                biased;
                _ = standing.wait_for(|standing| standing.is_over) => return,
                event = poll_fn(|context| handle.poll(context)) => Some(event),
                () = tokio::time::sleep(TICK) => None,
            };
            let done = match handle.progress().phase {
                Phase::Prefill { done } => done,
                Phase::Queued { .. } | Phase::Decode => 0,
            };
            if event.is_none() && std::mem::replace(&mut prefilled, done) == done {
                continue;
            }
            let (live, handle, owner) = (self.clone(), handle.clone(), loaded.clone());
            let write = move || live.write(event, done, &handle, &owner);
            if loaded.durables.writing.run(write).await.is_err() {
                return;
            }
        }
    }

    /// Writes an event and all that wait behind it, with one sync.
    fn write(
        &self,
        first: Option<Event>,
        prefilled: usize,
        handle: &RequestHandle,
        loaded: &Loaded,
    ) {
        let mut journal = self.journal.lock();
        if self.standing.borrow().is_over {
            return;
        }
        let waiting = || match handle.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => Some(event),
            Poll::Pending => None,
        };
        // An engine that is faster than the disk must not put off the sync for ever.
        let events = first.into_iter().chain(std::iter::from_fn(waiting).take(16));
        let outcome = add(&mut journal, prefilled, events);
        match journal.sync().map_err(Halt::from).and(outcome) {
            Ok(()) if journal.summary().has_ended => {
                self.close(&mut journal, None, &loaded.durables)
            }
            Ok(()) => self.standing.send_modify(|standing| standing.bytes = journal.synced_bytes()),
            Err(halt) => self.close(&mut journal, Some(halt), &loaded.durables),
        }
    }

    /// Writes a last record, unless the request is over. True if that was done.
    pub fn interrupt(
        &self,
        record: &Record,
        halt: Option<Halt>,
        durables: &Durables,
    ) -> Result<bool, Status> {
        let mut journal = self.journal.lock();
        if self.standing.borrow().is_over {
            return Ok(false);
        }
        if let Err(error) = journal.append(record).and_then(|()| journal.sync()) {
            let status = status::of_journal(&error);
            self.close(&mut journal, Some(error.into()), durables);
            return Err(status);
        }
        if let Some(handle) = self.standing.borrow().handle.upgrade().filter(|_| halt.is_none()) {
            handle.renounce();
        }
        self.close(&mut journal, halt, durables);
        Ok(true)
    }

    /// Lets go of the journal, and then tells the callers.
    pub fn close(&self, journal: &mut Journal, halt: Option<Halt>, durables: &Durables) {
        if halt.is_none() {
            durables.file_as_ended(journal);
        }
        journal.release();
        durables.running.lock().remove(&self.id);
        let trouble = halt.map(|Halt { status, will_pass }| {
            let cause = status.message();
            if will_pass {
                tracing::debug!(request_id = ?self.id, ?cause, "a durable request waits");
                durables.retry_later(&self.id);
            } else {
                tracing::warn!(request_id = ?self.id, ?cause, "a durable request is halted");
            }
            status
        });
        let bytes = journal.synced_bytes();
        self.standing.send_replace(Standing { bytes, handle: Weak::new(), is_over: true, trouble });
    }
}

fn add(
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
                let cause = status::of_failure(&failure).message().to_owned();
                journal.append(&Record::Ended(Ending::Stuck(cause)))?;
            }
            Event::Failed(failure) => {
                // A crash of the engine's thread counts against the request, as the process's does.
                if failure != Failure::Crashed {
                    journal.append(&Record::Paused)?;
                }
                return Err(halt_for(&failure));
            }
        }
    }
    Ok(())
}

fn halt_for(failure: &Failure) -> Halt {
    match failure {
        Failure::Displaced | Failure::Stopped | Failure::Storage(_) => Halt::passing(failure),
        _ => Halt::lasting(status::of_failure(failure)),
    }
}
