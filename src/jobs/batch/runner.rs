//! Keeps the engine's queue full, and writes each line's record as it finishes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::host::Host;
use super::journals::{Journals, LineJournals};
use super::line::{LineId, ParsedLine};
use super::output::Output;
use super::record;
use super::tally::Tally;
use super::wakeups::Wakeups;
use crate::log::JOURNAL_BYTES;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{KIB, Reservation};
use queuellm_engine::{Engine, GRAMMAR_DEAD_END, Hold, Limits, LoadedGrammar, Request};
use queuellm_openai::{Answer, CompletionRequest, Json};
use queuellm_telemetry::observer::Arrival;

/// The engine sends no event when it takes a request from its queue, so the queue is polled this often.
/// A step also submits for no longer than this.
const TICK: Duration = Duration::from_millis(50);
/// A pass ends with an event for each of its requests. They get this long to arrive together.
const GATHERING: Duration = Duration::from_millis(1);
/// The most that a power cut takes, of the output and of the journals.
const SYNC_EVERY: Duration = Duration::from_secs(1);
/// The first pass waits no longer than this for lines that are slow to tokenize or to check.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// An active line with its names and its waker; and about what the engine holds for a waiting request.
const LINE_BYTES: u64 = size_of::<ActiveLine>() as u64 + KIB;
const REQUEST_BYTES: u64 = 8 * KIB;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// The input may have more lines to begin.
    Reading,
    /// Every line has begun, and some are still being answered.
    Draining,
    /// Every line has a record.
    Complete,
    /// The output is a pipe whose reader has gone, as `head` does.
    ReaderGone,
}

impl State {
    pub fn goes_on(self) -> bool {
        matches!(self, Self::Reading | Self::Draining)
    }
}

/// A line that is being answered.
struct ActiveLine {
    line_id: LineId,
    answer: Answer,
    /// Its choices that were in the engine when they were last counted.
    under_way: usize,
    was_resumed: bool,
    /// How often it has run out of memory beside other callers.
    shortages: u32,
    journals: LineJournals,
    waker: Waker,
    memory: Reservation,
}

type Lines<'a> = Box<dyn Iterator<Item = Result<ParsedLine>> + 'a>;

pub struct Runner<'a> {
    pub tally: Tally,
    engine: &'a Engine,
    /// The lines that have not begun, and one of them that found no memory.
    unread: Lines<'a>,
    put_back: Option<ParsedLine>,
    file_grammar: Option<Arc<LoadedGrammar>>,
    output: Output,
    /// Unset if the output cannot be resumed.
    journals: Option<Journals<'a>>,
    synced: Instant,
    /// By a number that counts the lines as they begin.
    active_lines: BTreeMap<u64, Box<ActiveLine>>,
    begun: u64,
    /// Those that did not fit in memory beside other lines, whose choices now run one at a time.
    alone: BTreeSet<u64>,
    under_way: usize,
    wakeups: Arc<Wakeups>,
    backlog: Backlog,
    /// Keeps the first pass waiting until the queue is full.
    hold: Option<Hold<'a>>,
    /// Memory ran out with this many choices under way. Nothing is submitted until there are fewer.
    busy_at: Option<usize>,
    host: Option<Host>,
    state: State,
}

impl<'a> Runner<'a> {
    pub(super) fn new(
        engine: &'a Engine,
        limits: Limits,
        unread: Lines<'a>,
        file_grammar: Option<Arc<LoadedGrammar>>,
        (output, journals): (Output, Option<Journals<'a>>),
        tally: Tally,
    ) -> Self {
        Self {
            tally,
            engine,
            unread,
            put_back: None,
            file_grammar,
            output,
            journals,
            synced: Instant::now(),
            active_lines: BTreeMap::new(),
            begun: 0,
            alone: BTreeSet::new(),
            under_way: 0,
            wakeups: Arc::default(),
            backlog: Backlog::new(limits, engine.ledger().available()),
            hold: Some(engine.hold()),
            busy_at: None,
            host: None,
            state: State::Reading,
        }
    }

    /// For a batch in a server, whose other callers must not wait for it to fill the queue.
    pub fn share_engine(&mut self, host: Host) {
        (self.host, self.hold) = (Some(host), None);
    }

    fn run(&self) -> record::Run<'a> {
        (self.engine, self.host.as_ref().map(|host| host.date).or(self.engine.date()))
    }

    /// Does what can be done now, and waits a moment for more.
    pub fn step(&mut self) -> Result<State> {
        self.collect()?;
        if let Some(host) = &mut self.host {
            let under_way = self.active_lines.values().flat_map(|active| active.answer.under_way());
            host.queued = under_way.filter(|(handle, _)| handle.phase().is_none()).count();
        }
        let (began, mut has_more) = (Instant::now(), true);
        while has_more && self.state.goes_on() && began.elapsed() < TICK {
            has_more = self.can_submit() && self.submit_next()?;
        }
        self.hold.take_if(|_| !has_more || self.tally.started.elapsed() >= LONGEST_HOLD);
        self.output.watch()?;
        if self.synced.elapsed() >= SYNC_EVERY {
            self.sync()?;
        }
        if self.state == State::Draining && self.active_lines.is_empty() {
            self.state = State::Complete;
        }
        if self.state.goes_on() && !has_more {
            self.wakeups.wait(TICK);
            std::thread::sleep(GATHERING);
        }
        Ok(self.state)
    }

    /// The lines that are being answered.
    pub fn answers(&self) -> impl Iterator<Item = &Answer> {
        self.active_lines.values().map(|active| &active.answer)
    }

    /// Leaves the lines that are under way to a rerun.
    pub fn end(mut self) -> Result<Tally> {
        self.active_lines.clear();
        self.output.finish()?;
        match self.journals {
            Some(journals) if self.state == State::Complete => journals.remove_all(),
            Some(mut journals) => journals.commit(),
            None => {}
        }
        Ok(self.tally)
    }

    /// In this order, so that a line's journals go only once its record is safe.
    fn sync(&mut self) -> Result<()> {
        self.output.sync()?;
        self.journals.iter_mut().for_each(Journals::commit);
        self.synced = Instant::now();
        Ok(())
    }

    fn write(&mut self, record: Json<'_>) -> Result<()> {
        if !self.output.append(record)? {
            self.state = State::ReaderGone;
        }
        Ok(())
    }

    /// Takes the events of the lines that have any, into their records or their journals.
    fn collect(&mut self) -> Result<()> {
        let outcome = self.wakeups.take().into_iter().try_for_each(|number| self.poll(number));
        self.journals.iter_mut().for_each(Journals::flush);
        outcome
    }

    fn poll(&mut self, number: u64) -> Result<()> {
        let Some(active) = self.active_lines.get_mut(&number) else { return Ok(()) };
        let mut context = Context::from_waker(&active.waker);
        let polled = loop {
            match active.answer.poll(&mut context) {
                Poll::Ready(Ok(Some(_))) => {}
                polled => break polled,
            }
        };
        if let Some(journals) = &mut self.journals
            && !matches!(polled, Poll::Ready(Ok(_)))
        {
            journals.update(&active.journals, &active.line_id, &active.answer);
        }
        self.recount(number);
        match polled {
            Poll::Pending => Ok(()),
            Poll::Ready(Ok(_)) => self.finish(number, Ok(())),
            Poll::Ready(Err(error)) => self.fail(number, &error),
        }
    }

    fn recount(&mut self, number: u64) {
        let Some(active) = self.active_lines.get_mut(&number) else { return };
        let before = std::mem::replace(&mut active.under_way, active.answer.under_way().count());
        self.under_way = self.under_way + active.under_way - before;
    }

    /// Writes a line's record, and lets go of it.
    fn finish(&mut self, number: u64, outcome: Result<(), &ApiError>) -> Result<()> {
        let Some(mut active) = self.active_lines.remove(&number) else { return Ok(()) };
        let ActiveLine { line_id, answer, under_way, journals: own, .. } = &mut *active;
        self.alone.remove(&number);
        self.under_way -= *under_way;
        match outcome {
            Ok(()) => {
                self.write(record::of_answer(line_id, answer, self.run()))?;
                self.tally.add_answer(answer);
            }
            Err(error) => self.write_error(line_id, &answer.completion, error)?,
        }
        answer.end(outcome);
        self.journals.iter_mut().for_each(|journals| journals.finish(own));
        Ok(())
    }

    fn can_submit(&mut self) -> bool {
        self.busy_at.take_if(|count| self.under_way < *count);
        let queued = self.host.as_ref().map_or_else(|| self.engine.queued(), |host| host.queued);
        self.busy_at.is_none()
            && self.backlog.wants_more(self.under_way, queued)
            && self.host.as_ref().is_none_or(Host::has_room)
    }

    /// Submits a choice, or begins a line. False if there is nothing to do for now.
    fn submit_next(&mut self) -> Result<bool> {
        let waits =
            |line: &u64| self.active_lines.get(line).is_some_and(|it| !it.answer.is_submitted());
        let requeued = self.host.as_mut().and_then(|host| host.next_requeued(waits));
        let is_submitted = |number| self.active_lines[number].answer.is_submitted();
        let last = requeued.as_ref().or(self.active_lines.keys().next_back());
        let number = match (self.alone.first(), last) {
            (Some(alone), _) if self.under_way > 0 || is_submitted(alone) => return Ok(false),
            (Some(&alone), _) => alone,
            (None, Some(last)) if !is_submitted(last) => *last,
            (None, _) => return self.begin_line(),
        };
        match self.submit(number) {
            Ok(()) => {
                if let Some(host) = &mut self.host {
                    (host.short_since, host.queued) = (None, host.queued + 1);
                }
                self.recount(number);
                // A poll leaves the line's waker with the new choice.
                self.wakeups.add(number);
            }
            Err(error) if self.can_wait_out(&error) => return Ok(false),
            Err(error) => self.fail(number, &error)?,
        }
        Ok(true)
    }

    /// True if the error is a lack of memory that the choices under way will relieve.
    fn can_wait_out(&mut self, error: &ApiError) -> bool {
        self.busy_at = Some(self.under_way).filter(|&count| count > 0 && error.kind == Kind::Busy);
        self.busy_at.is_some()
            || self.host.as_mut().is_some_and(|host| host.can_wait_out(error, self.engine))
    }

    fn begin_line(&mut self) -> Result<bool> {
        let next = self.put_back.take().map(Ok).or_else(|| self.unread.next()).transpose()?;
        let Some(ParsedLine { line_id, completion }) = next else {
            if self.state == State::Reading {
                self.state = State::Draining;
            }
            return Ok(false);
        };
        let mut completion = match completion {
            Ok(completion) => completion,
            Err(error) => {
                self.tally.errors += 1;
                let record = record::of_error(&line_id, None, &error, self.run());
                self.write(record)?;
                return Ok(true);
            }
        };
        self.host.iter().for_each(|host| host.prepare(&mut completion));
        completion.request.durable = self.journals.is_some();
        let held = line_id.extra_bytes() + completion.memory_bytes();
        let bytes = LINE_BYTES + held + completion.choices() as u64 * JOURNAL_BYTES;
        match self.engine.ledger().reserve_soon(bytes) {
            Ok(memory) => {
                let (id, model) = (record::id_of(&line_id), &self.engine.info().name);
                let arrival = Arrival::of_command("batch.line");
                self.begun += 1;
                let active = ActiveLine {
                    line_id,
                    answer: Answer::new(completion, &id, model, self.engine, arrival),
                    under_way: 0,
                    was_resumed: false,
                    shortages: 0,
                    journals: LineJournals::new(),
                    waker: self.wakeups.waker(self.begun),
                    memory,
                };
                self.active_lines.insert(self.begun, Box::new(active));
            }
            Err(shortfall) => {
                let error = Kind::Busy.error(format!("no memory for the line: {shortfall}"));
                if self.can_wait_out(&error) {
                    self.put_back = Some(ParsedLine { line_id, completion: Ok(completion) });
                    return Ok(false);
                }
                self.write_error(&line_id, &completion, &error)?;
            }
        }
        Ok(true)
    }

    /// Submits a line's next choice.
    fn submit(&mut self, number: u64) -> Result<(), ApiError> {
        let Some(active) = self.active_lines.get_mut(&number) else { return Ok(()) };
        let ActiveLine { line_id, answer, memory, journals: own, was_resumed, .. } = &mut **active;
        let mut bytes = REQUEST_BYTES + memory.bytes() / answer.completion.choices() as u64;
        if answer.completion.request.constraint.is_none() {
            let for_all = self.file_grammar.as_ref().map(|loaded| Arc::clone(&loaded.source));
            let loaded =
                self.host.as_ref().map_or(Ok(None), |it| (it.admit)(&answer.completion))?;
            answer.constrain(answer.completion.own_grammar(self.engine)?.or(loaded).or(for_all));
        }
        let choice = (&*line_id, answer.choices().len(), answer.completion.request.params.date);
        let handle = match self.journals.as_mut().and_then(|all| all.resume(own, choice)) {
            Some((replay, memory)) => {
                let Request {
                    constraint, priority, caller, is_private, span, tracked, params, ..
                } = answer.completion.request.clone();
                (*was_resumed, bytes) = (true, bytes + memory.bytes());
                let mut request =
                    Request { constraint, priority, caller, is_private, span, tracked, ..replay };
                // A journal has neither the tools nor the effort, which decide the grammar.
                request.params.chat = params.chat;
                answer.submit_next_as(request, self.engine)?
            }
            None => answer.submit_next(self.engine)?,
        };
        self.backlog.add(bytes + size_of_val(handle.prompt_tokens()) as u64);
        Ok(())
    }

    fn fail(&mut self, number: u64, error: &ApiError) -> Result<()> {
        let Some(active) = self.active_lines.get_mut(&number) else { return Ok(()) };
        if matches!(error.kind, Kind::Internal | Kind::Storage | Kind::Unavailable)
            && let Some(fault) = self.engine.status().fault
        {
            active.answer.end(Err(error));
            // Every line would fail in the same way, and none is to blame.
            return Err(failed!("{fault}; a rerun goes on from here"));
        }
        if error.kind == Kind::Unavailable {
            active.answer.end(Err(error));
            return Err(failed!("{error}"));
        }
        if self
            .host
            .as_mut()
            .is_some_and(|host| host.requeues(number, error, &mut active.shortages))
        {
            active.answer.restart();
            self.recount(number);
            return Ok(());
        }
        // A journal may hold text that an earlier version wrongly let its grammar accept.
        let has_bad_replay =
            error.code == Some(GRAMMAR_DEAD_END) && std::mem::take(&mut active.was_resumed);
        if let Some(journals) = self.journals.as_mut().filter(|_| has_bad_replay) {
            journals.discard(&std::mem::take(&mut active.journals));
        }
        if !has_bad_replay && (error.kind != Kind::Busy || self.alone.contains(&number)) {
            return self.finish(number, Err(error));
        }
        active.answer.restart();
        self.alone.insert(number);
        self.recount(number);
        Ok(())
    }

    fn write_error(
        &mut self,
        line_id: &LineId,
        completion: &CompletionRequest,
        error: &ApiError,
    ) -> Result<()> {
        self.tally.add_failure(line_id, completion, error);
        let record =
            record::of_error(line_id, completion.request.params.sampling.seed, error, self.run());
        self.write(record)
    }
}
