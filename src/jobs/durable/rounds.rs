//! Writes the events of all requests that have any, and syncs their journals together.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::DurableRequests;
use super::active::{ActiveRequest, add_events};
use super::state::Halt;
use crate::Workers;
use crate::journal::{Journal, Record};
use queuellm_engine::{Event, RequestHandle};

/// A pass ends with an event for each of its requests, so a round first waits this long for each request
/// that is running. That is far less than its row took.
const GATHERING: Duration = Duration::from_micros(20);
const LONGEST_GATHERING: Duration = Duration::from_millis(200);
/// An engine that is faster than the disk must not put off the sync for ever.
const MOST_EVENTS: usize = 16;

/// What one request has to write, beside the events that wait behind `event`.
pub struct Update {
    pub active: Arc<ActiveRequest>,
    pub handle: Arc<RequestHandle>,
    pub event: Option<Event>,
    pub prefilled: usize,
}

pub struct Rounds {
    /// For the next round. Each sender is dropped when that is over.
    waiting: Mutex<Vec<(Update, oneshot::Sender<()>)>>,
    writer: Workers,
}

impl Rounds {
    pub fn new() -> Self {
        Self { waiting: Mutex::default(), writer: Workers::new(1) }
    }
}

/// Returns once the update has been synced and published, or the request has been closed.
pub async fn write(update: Update, owner: &Arc<DurableRequests>) {
    let (sender, written) = oneshot::channel();
    let is_first = {
        let mut waiting = owner.rounds.waiting.lock();
        waiting.push((update, sender));
        waiting.len() == 1
    };
    if is_first {
        let gathering = LONGEST_GATHERING.min(GATHERING.saturating_mul(owner.count() as u32));
        // The timer cannot wait for less.
        if gathering >= Duration::from_millis(1) {
            tokio::time::sleep(gathering).await;
        }
        let requests = Arc::clone(owner);
        let _ = owner.rounds.writer.run(move || write_round(&requests)).await;
    }
    let _ = written.await;
}

fn write_round(owner: &DurableRequests) {
    let (mut updates, _senders): (Vec<_>, Vec<_>) =
        std::mem::take(&mut *owner.rounds.waiting.lock()).into_iter().unzip();
    let requests = Vec::from_iter(updates.iter().map(|update| Arc::clone(&update.active)));
    commit(&requests, owner, |index, journal| {
        let Update { handle, event, prefilled, .. } = &mut updates[index];
        let waiting = || match handle.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => Some(event),
            Poll::Pending => None,
        };
        let events = event.take().into_iter().chain(std::iter::from_fn(waiting).take(MOST_EVENTS));
        add_events(journal, *prefilled, events)
    });
}

/// Notes in every running request's journal that it stops without a crash, and halts it.
pub async fn pause_all(owner: &Arc<DurableRequests>) {
    let requests = Arc::clone(owner);
    let pause = move || {
        let running = requests.table.lock().all_running();
        commit(&running, &requests, |_, journal| {
            journal.append(&Record::Paused)?;
            Err(Halt::temporary("the server is shutting down"))
        });
    };
    let _ = owner.rounds.writer.run(pause).await;
}

/// Has `add` append to each journal whose state is not final, syncs them, and tells their callers.
///
/// This alone holds several journals' locks at once, and only on the one writer.
fn commit(
    requests: &[Arc<ActiveRequest>],
    owner: &DurableRequests,
    mut add: impl FnMut(usize, &mut Journal) -> Result<(), Halt>,
) {
    let mut open = Vec::from_iter(requests.iter().enumerate().filter_map(|(index, active)| {
        let mut journal = active.journal.lock();
        let is_final = active.published.borrow().state.is_final();
        let added = (!is_final).then(|| add(index, &mut journal))?;
        Some((active, journal, added))
    }));
    let synced = Journal::sync_together(&mut Vec::from_iter(open.iter_mut().map(|it| &mut *it.1)));
    for ((active, mut journal, added), synced) in open.into_iter().zip(synced) {
        match synced.map_err(Halt::from).and(added) {
            Ok(()) if journal.summary().has_ended => active.close(&mut journal, None, owner),
            Ok(()) => active.published.send_modify(|now| now.bytes = journal.synced_bytes()),
            Err(halt) => active.close(&mut journal, Some(halt), owner),
        }
    }
}
