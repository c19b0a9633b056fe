//! Carries a request's events to its caller. The worker never waits for a reader: output has its
//! memory reserved before it is made, and whatever is unread merges.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex};

use super::shared::Shared;
use super::tools::UNLIMITED_THINKING;
use super::validate::Job;
use super::{
    Constraint, Engine, Event, Failure, FinishReason, Phase, Progress, ResolvedParams, Tracked,
};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::Reservation;
use queuellm_text::{TokenId, Tokenizer};

/// The most tokens that are merged into one event, which bounds a message on the wire.
pub const EVENT_TOKENS: usize = 512;

#[derive(Default)]
pub struct EventChannel {
    contents: Mutex<Contents>,
    posted: Condvar,
}

#[derive(Default)]
struct Contents {
    events: VecDeque<Event>,
    waker: Option<Waker>,
    view: SequenceView,
    /// All of the output, until the last event.
    output: Vec<TokenId>,
    abandoned: bool,
    /// It was abandoned, and will never be resumed.
    renounced: bool,
    memory: Option<Reservation>,
}

/// How far a request has come.
#[derive(Clone, Copy, Default)]
pub struct SequenceView {
    /// Unset while the request is queued.
    pub phase: Option<Phase>,
    pub output_tokens: usize,
    /// How and when it ended.
    pub ending: Option<(Result<FinishReason, Kind>, SystemTime)>,
}

impl EventChannel {
    pub fn view(&self) -> SequenceView {
        self.contents.lock().view
    }

    pub fn output(&self, most: usize) -> Vec<TokenId> {
        let output = &self.contents.lock().output;
        output[..most.min(output.len())].to_vec()
    }

    /// Tells the caller, and has the worker drop the request. False if it had ended.
    pub fn cancel(&self) -> bool {
        let was_open = self.post(Event::Failed(Failure::Cancelled));
        let mut contents = self.contents.lock();
        contents.abandoned |= was_open;
        contents.renounced |= was_open;
        was_open
    }

    /// False if the last event has been posted already.
    fn post(&self, event: Event) -> bool {
        let mut contents = self.contents.lock();
        if contents.view.ending.is_some() {
            return false;
        }
        let outcome = match &event {
            Event::Finished(finished) => Some(Ok(finished.reason)),
            Event::Failed(failure) => Some(Err(ApiError::from(failure.clone()).kind)),
            _ => None,
        };
        if let Event::Delta(delta) = &event {
            contents.output.extend(&delta.tokens);
            contents.view.output_tokens += delta.tokens.len();
        }
        if let Some(outcome) = outcome {
            contents.view.ending = Some((outcome, SystemTime::now()));
            contents.output = Vec::new();
        }
        match (contents.events.back_mut(), event) {
            (Some(Event::Delta(unread)), Event::Delta(new))
                if unread.tokens.len() + new.tokens.len() <= EVENT_TOKENS =>
            {
                unread.extend(new);
            }
            (_, event) => contents.events.push_back(event),
        }
        let waker = contents.waker.take();
        drop(contents);
        self.posted.notify_all();
        waker.into_iter().for_each(Waker::wake);
        true
    }
}

/// The worker's end.
pub struct EventSender(Arc<EventChannel>);

impl EventSender {
    pub fn open(shared: &Arc<Shared>, id: u64, job: &Job) -> (Self, RequestHandle) {
        let channel = Arc::new(EventChannel::default());
        let handle = RequestHandle {
            shared: Arc::clone(shared),
            id,
            prompt: Arc::clone(&job.prompt),
            resolved: Box::new(ResolvedParams::of(job)),
            derived_constraint: job.constraint.clone().filter(|constraint| {
                job.rules.reply_start.is_some() || constraint.thinking_budget == UNLIMITED_THINKING
            }),
            channel: Arc::clone(&channel),
            tracked: None,
        };
        (Self(channel), handle)
    }

    /// Adds to the memory for the output, which stays reserved for as long as either end lives.
    pub fn pay_with(&self, mut memory: Reservation) {
        let held = &mut self.0.contents.lock().memory;
        held.take().into_iter().for_each(|earlier| memory.absorb(earlier));
        *held = Some(memory);
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.0.contents.lock().memory.as_ref().map_or(0, Reservation::bytes)
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.contents.lock().abandoned
    }

    pub fn is_renounced(&self) -> bool {
        self.0.contents.lock().renounced
    }

    pub fn set_phase(&self, phase: Phase) {
        self.0.contents.lock().view.phase = Some(phase);
    }

    pub fn fail(&self, failure: Failure) {
        self.post(Event::Failed(failure));
    }

    pub fn post(&self, event: Event) {
        self.0.post(event);
    }
}

impl Engine {
    /// A handle with no request of its own. The caller posts another's events to it, and pays for them.
    pub fn mirror(
        &self,
        prompt: &[TokenId],
        resolved: ResolvedParams,
    ) -> (EventSender, RequestHandle) {
        let channel = Arc::new(EventChannel::default());
        let handle = RequestHandle {
            shared: Arc::clone(&self.shared),
            // No entry of the queue has it.
            id: u64::MAX,
            prompt: prompt.into(),
            resolved: Box::new(resolved),
            derived_constraint: None,
            channel: Arc::clone(&channel),
            tracked: None,
        };
        (EventSender(channel), handle)
    }
}

impl Drop for EventSender {
    /// However the worker lets go of a request, even by panicking, its caller hears of it.
    fn drop(&mut self) {
        self.fail(Failure::Crashed);
    }
}

/// A caller's hold on an accepted request. Dropping it frees the request.
pub struct RequestHandle {
    shared: Arc<Shared>,
    id: u64,
    prompt: Arc<[TokenId]>,
    resolved: Box<ResolvedParams>,
    derived_constraint: Option<Constraint>,
    channel: Arc<EventChannel>,
    tracked: Option<Arc<Tracked>>,
}

impl RequestHandle {
    pub(crate) fn tracked_as(mut self, tracked: Option<Arc<Tracked>>) -> Self {
        let tokens = [self.prompt.len(), self.max_tokens()];
        self.tracked = tracked.inspect(|tracked| tracked.add(self.id, &self.channel, tokens));
        self
    }

    pub fn prompt_tokens(&self) -> &[TokenId] {
        &self.prompt
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.shared.processor.tokenizer
    }

    pub fn resolved(&self) -> &ResolvedParams {
        &self.resolved
    }

    /// What it runs under in place of its own constraint, because of its tools or its effort.
    pub fn derived_constraint(&self) -> Option<&Constraint> {
        self.derived_constraint.as_ref()
    }

    pub fn seed(&self) -> u64 {
        self.resolved.seed()
    }

    /// The limit in force, with the default resolved.
    pub fn max_tokens(&self) -> usize {
        self.resolved.max_tokens() as usize
    }

    /// Says that a durable request will never be resumed, so its checkpoints can go when this does.
    pub fn renounce(&self) {
        self.channel.contents.lock().renounced = true;
    }

    /// After the last event, gives back what was reserved for output beyond the `bytes` that the
    /// caller still holds of it.
    pub fn keep_output(&self, bytes: u64) {
        const CHANNEL_BYTES: usize = 1024;
        let mut contents = self.channel.contents.lock();
        contents.events.shrink_to_fit();
        if let Some(memory) = &mut contents.memory {
            memory.shrink(bytes + (CHANNEL_BYTES + size_of_val(&self.prompt[..])) as u64);
        }
    }

    /// `None` while it is queued. Unlike [`Self::progress`], this touches nothing that requests share.
    pub fn phase(&self) -> Option<Phase> {
        self.channel.view().phase
    }

    pub fn progress(&self) -> Progress {
        let phase = self.phase();
        let place = || self.shared.queue.lock().place(self.id).unwrap_or(0);
        let phase = phase.unwrap_or_else(|| Phase::Queued { place: place() });
        Progress { phase, layer: self.shared.gauges.lock().layer, layers: self.shared.info.layers }
    }

    /// The next event, or `None` if none came in time.
    pub fn wait(&self, patience: Duration) -> Option<Event> {
        let deadline = Instant::now() + patience;
        let mut contents = self.channel.contents.lock();
        self.channel.posted.wait_while_until(&mut contents, |c| c.events.is_empty(), deadline);
        contents.events.pop_front()
    }

    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Event> {
        let mut contents = self.channel.contents.lock();
        contents.events.pop_front().map_or_else(
            || {
                contents.waker = Some(context.waker().clone());
                Poll::Pending
            },
            Poll::Ready,
        )
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        self.tracked.iter().for_each(|tracked| tracked.release(self.id));
        self.channel.contents.lock().abandoned = true;
        let removed = self.shared.queue.lock().remove(self.id);
        drop(removed);
    }
}
