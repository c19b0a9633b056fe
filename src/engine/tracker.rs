//! Every front end's requests, by id, so that an operator can list, read and cancel them.
//!
//! A front end's request is one sequence in the engine for each of its choices. It is listed from its
//! first submission until nothing holds it, and is then remembered for a while, without its output.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::channel::{EventChannel, SequenceView};
use super::{Engine, FinishReason, Phase, Request};
use queuellm_base::api_error::Kind;
use queuellm_telemetry::observer::Origin;
use queuellm_text::TokenId;

/// Ended requests that are remembered. Each takes under 1 KiB.
const MOST_ENDED: usize = 256;

/// What names a request. None of it is text of a prompt or an answer.
#[derive(Clone, Default)]
pub struct RequestLabel {
    pub id: String,
    pub origin: Origin,
    pub caller: String,
    pub priority: i32,
    /// Its journal has its output, and remembers it once it has ended.
    pub is_durable: bool,
    pub is_private: bool,
}

#[derive(Clone, Copy)]
pub enum Stage {
    /// That of its first sequence that has not ended.
    Active(Phase),
    Ended(Result<FinishReason, Kind>),
}

/// A request at one moment. The counts of tokens are sums over its sequences.
#[derive(Clone)]
pub struct RequestState {
    pub label: Arc<RequestLabel>,
    pub stage: Stage,
    pub arrived: SystemTime,
    pub ended: Option<SystemTime>,
    pub sequences: usize,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub max_tokens: usize,
}

#[derive(Default)]
pub struct Tracker(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// By their numbers, which follow the order of arrival.
    held: BTreeMap<u64, (Arc<RequestLabel>, Weak<Tracked>)>,
    arrivals: u64,
    ended: VecDeque<RequestState>,
}

/// A front end's request. The handle of each of its sequences holds it.
pub struct Tracked {
    tracker: Arc<Tracker>,
    number: u64,
    pub label: Arc<RequestLabel>,
    arrived: SystemTime,
    /// The output that it had before it was resumed.
    saved_tokens: usize,
    sequences: Mutex<Vec<Member>>,
}

struct Member {
    queue_id: u64,
    prompt_tokens: usize,
    max_tokens: usize,
    link: Link,
}

enum Link {
    Held(Arc<EventChannel>),
    /// Its handle was dropped. The channel must go too, since it holds the output's memory.
    Released(SequenceView),
}

impl Member {
    fn view(&self) -> SequenceView {
        match &self.link {
            Link::Held(channel) => channel.view(),
            Link::Released(view) => *view,
        }
    }

    fn channel(&self) -> Option<Arc<EventChannel>> {
        match &self.link {
            Link::Held(channel) => Some(Arc::clone(channel)),
            Link::Released(_) => None,
        }
    }
}

impl Tracked {
    pub(crate) fn add(&self, queue_id: u64, channel: &Arc<EventChannel>, tokens: [usize; 2]) {
        let mut sequences = self.sequences.lock();
        // A request that lets go of all its sequences and submits again has started afresh.
        if sequences.iter().all(|it| matches!(it.link, Link::Released(_))) {
            sequences.clear();
        }
        let ([prompt_tokens, max_tokens], link) = (tokens, Link::Held(Arc::clone(channel)));
        sequences.reserve_exact(1);
        sequences.push(Member { queue_id, prompt_tokens, max_tokens, link });
    }

    pub(crate) fn release(&self, queue_id: u64) {
        if let Some(member) = self.sequences.lock().iter_mut().find(|it| it.queue_id == queue_id) {
            let view = member.view();
            let ending = view.ending.or_else(|| Some((Err(Kind::Cancelled), SystemTime::now())));
            member.link = Link::Released(SequenceView { ending, ..view });
        }
    }

    /// Up to `most` tokens of a sequence's output so far. There are none once it has ended.
    pub fn output(&self, sequence: usize, most: usize) -> Vec<TokenId> {
        let channel = self.sequences.lock().get(sequence).and_then(Member::channel);
        channel.filter(|_| !self.label.is_private).map(|it| it.output(most)).unwrap_or_default()
    }

    /// `None` before its first submission. `place` finds a sequence's place in the queue.
    fn state(&self, place: impl FnOnce(u64) -> usize) -> Option<RequestState> {
        let sequences = self.sequences.lock();
        let views = Vec::from_iter(sequences.iter().map(|it| (it.queue_id, it.view())));
        let prompt_tokens = sequences.iter().map(|it| it.prompt_tokens).sum();
        let max_tokens = sequences.iter().map(|it| it.max_tokens).sum();
        drop(sequences);

        let endings = || views.iter().filter_map(|(_, view)| view.ending);
        let (stage, ended) = match views.iter().find(|(_, view)| view.ending.is_none()) {
            Some((id, view)) => {
                let queued = || Phase::Queued { place: place(*id) };
                (Stage::Active(view.phase.unwrap_or_else(queued)), None)
            }
            None => {
                // When one choice fails, its front end cancels the others.
                let (outcome, _) = endings().min_by_key(|(outcome, _)| match outcome {
                    Err(Kind::Cancelled) => 1,
                    Err(_) => 0,
                    Ok(_) => 2,
                })?;
                (Stage::Ended(outcome), endings().map(|(_, time)| time).max())
            }
        };
        let output_tokens: usize = views.iter().map(|(_, view)| view.output_tokens).sum();
        Some(RequestState {
            label: Arc::clone(&self.label),
            stage,
            arrived: self.arrived,
            ended,
            sequences: views.len(),
            prompt_tokens,
            output_tokens: output_tokens.max(self.saved_tokens),
            max_tokens,
        })
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let last = self.state(|_| 0).filter(|_| !self.label.is_durable && !self.label.is_private);
        let mut table = self.tracker.0.lock();
        table.held.remove(&self.number);
        if let Some(last) = last {
            if table.ended.len() == MOST_ENDED {
                table.ended.pop_front();
            }
            table.ended.push_back(last);
        }
    }
}

impl Engine {
    pub(crate) fn track(&self, label: RequestLabel, saved_tokens: usize) -> Arc<Tracked> {
        let mut table = self.tracker.0.lock();
        table.arrivals += 1;
        let tracked = Arc::new(Tracked {
            tracker: Arc::clone(&self.tracker),
            number: table.arrivals,
            label: Arc::new(label),
            arrived: SystemTime::now(),
            saved_tokens,
            sequences: Mutex::default(),
        });
        table.held.insert(tracked.number, (Arc::clone(&tracked.label), Arc::downgrade(&tracked)));
        tracked
    }

    /// Lists a request that is about to be submitted under the id of its journal, and not its call's.
    pub fn track_durable(&self, id: &str, saved_tokens: usize, request: &mut Request) {
        let label = RequestLabel {
            id: id.to_owned(),
            origin: request.tracked.as_ref().map(|it| it.label.origin.clone()).unwrap_or_default(),
            caller: request.caller.clone(),
            priority: request.priority,
            is_durable: true,
            is_private: false,
        };
        request.tracked = Some(self.track(label, saved_tokens));
    }

    /// `None` if it has not been submitted.
    pub fn state_of(&self, request: &Tracked) -> Option<RequestState> {
        request.state(|id| self.shared.queue.lock().place(id).unwrap_or(0))
    }

    /// The requests that are held, oldest first. It takes no memory, and holds no lock between items.
    pub fn requests(&self) -> impl Iterator<Item = RequestState> {
        let mut next = 0;
        let held = std::iter::from_fn(move || {
            let table = self.tracker.0.lock();
            let (number, (_, request)) = table.held.range(next..).next()?;
            next = number + 1;
            Some(Weak::clone(request))
        });
        held.filter_map(|request| self.state_of(&*request.upgrade()?))
    }

    /// The latest that have ended, oldest first, but for durable and private ones.
    pub fn ended_requests(&self) -> impl Iterator<Item = RequestState> {
        (0..).map_while(|index| self.tracker.0.lock().ended.get(index).cloned())
    }

    /// The held requests with this id, oldest first. If there are none, those with it as `x-request-id`.
    pub fn find_requests(&self, id: &str) -> Vec<Arc<Tracked>> {
        let find = |is_wanted: &dyn Fn(&RequestLabel) -> bool| {
            let table = self.tracker.0.lock();
            let wanted = table.held.values().filter(|(label, _)| is_wanted(label));
            Vec::from_iter(wanted.filter_map(|(_, request)| request.upgrade()))
        };
        // Dropping a request can take the table's lock, so these are sifted outside it.
        let submitted = |mut found: Vec<Arc<Tracked>>| {
            found.retain(|request| !request.sequences.lock().is_empty());
            found
        };
        match submitted(find(&|label| label.id == id)) {
            none if none.is_empty() => submitted(find(&|label| label.origin.has_id(id))),
            found => found,
        }
    }

    /// The last ended request with this id or `x-request-id`.
    pub fn find_ended(&self, id: &str) -> Option<RequestState> {
        let table = self.tracker.0.lock();
        table.ended.iter().rfind(|it| it.label.id == id || it.label.origin.has_id(id)).cloned()
    }

    /// Fails a request's sequences with [`super::Failure::Cancelled`], and frees them as if their caller
    /// had left. False if all had ended.
    pub fn cancel(&self, request: &Tracked) -> bool {
        let held = |member: &Member| Some((member.queue_id, member.channel()?));
        let channels = Vec::from_iter(request.sequences.lock().iter().filter_map(held));
        let mut was_unfinished = false;
        for (queue_id, channel) in channels {
            was_unfinished |= channel.cancel();
            let removed = self.shared.queue.lock().remove(queue_id);
            drop(removed);
        }
        was_unfinished
    }
}
