//! Keeps the engine's queue full, and writes each line's record as it finishes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::entry::{Entry, Origin};
use super::journals::{self, Journals};
use super::output::Output;
use super::record;
use super::tally::Tally;
use super::window::Window;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{KIB, Reservation};
use queuellm_engine::{Engine, GRAMMAR_DEAD_END, Limits, LoadedGrammar, Request};
use queuellm_openai::{Answer, Json, Order};
use queuellm_telemetry::observer::Arrival;

/// Admission makes room in the queue and sends no event, so the queue is looked at this often.
const TICK: Duration = Duration::from_millis(50);
/// A line is journalled this often, from when it is this old. So quick lines cost no writes.
const JOURNAL_EVERY: Duration = Duration::from_secs(2);
/// The share of the free memory that waiting lines may hold. More could shut out the first of them.
const WAITING_SHARE: u64 = 16;
/// A flight's own structures and its span; and about what the engine holds for a waiting request.
const FLIGHT_BYTES: u64 = 4 * KIB;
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
struct Flight {
    origin: Origin,
    answer: Answer,
    /// It found no memory beside the others, so its choices now run with nothing beside them.
    is_alone: bool,
    was_resumed: bool,
    journals: journals::Line,
    journalled: Instant,
    memory: Reservation,
}

pub struct Runner<'a> {
    pub tally: Tally,
    engine: &'a Engine,
    window: Window<'a>,
    file_grammar: Option<Arc<LoadedGrammar>>,
    output: Output,
    /// Unset if the output cannot be resumed.
    journals: Option<Journals>,
    /// In the order in which they began.
    flights: Vec<Flight>,
    /// What each request that may still be in the queue holds, oldest first.
    waiting: VecDeque<u64>,
    most_waiting: usize,
    most_waiting_bytes: u64,
    /// Memory ran out with this many choices under way. Nothing is submitted until there are fewer.
    busy_at: Option<usize>,
    state: State,
    waker: Waker,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<'a> Runner<'a> {
    pub(super) fn new(
        engine: &'a Engine,
        limits: Limits,
        window: Window<'a>,
        file_grammar: Option<Arc<LoadedGrammar>>,
        (output, journals): (Output, Option<Journals>),
        tally: Tally,
    ) -> Self {
        Self {
            tally,
            engine,
            window,
            file_grammar,
            output,
            journals,
            flights: Vec::new(),
            waiting: VecDeque::new(),
            // A whole pass may finish at once, and the next be admitted before this thread wakes.
            most_waiting: limits.queue_depth.min(2 * limits.max_batch),
            most_waiting_bytes: engine.ledger().available() / WAITING_SHARE,
            busy_at: None,
            state: State::Reading,
            waker: Arc::new(Unpark(thread::current())).into(),
        }
    }

    /// Does what can be done now, and waits a moment for more.
    pub fn step(&mut self) -> Result<State> {
        self.collect()?;
        let mut turns = 0;
        while turns < self.most_waiting && self.has_room() && self.feed()? {
            turns += 1;
        }
        self.output.sync_if_due()?;
        self.journal(JOURNAL_EVERY);
        if self.state == State::Draining && self.flights.is_empty() {
            self.state = State::Complete;
        }
        if self.state.goes_on() && turns == 0 {
            thread::park_timeout(TICK);
        }
        Ok(self.state)
    }

    /// The lines that are being answered.
    pub fn answers(&self) -> impl Iterator<Item = &Answer> {
        self.flights.iter().map(|flight| &flight.answer)
    }

    /// Leaves the lines that are under way to a rerun.
    pub fn end(mut self) -> Result<Tally> {
        self.journal(Duration::ZERO);
        self.flights.clear();
        self.output.finish()?;
        self.journals
            .iter()
            .filter(|_| self.state == State::Complete)
            .for_each(Journals::remove_all);
        Ok(self.tally)
    }

    fn write(&mut self, record: Json<'_>) -> Result<()> {
        if !self.output.append(record)? {
            self.state = State::ReaderGone;
        }
        Ok(())
    }

    /// Journals the lines for which that was last done so long ago.
    fn journal(&mut self, age: Duration) {
        let Some(journals) = &mut self.journals else { return };
        for flight in self.flights.iter_mut().filter(|flight| flight.journalled.elapsed() >= age) {
            let Flight { journals: own, origin, answer, .. } = flight;
            journals.update(own, origin, answer, self.engine.info());
            flight.journalled = Instant::now();
        }
    }

    fn collect(&mut self) -> Result<()> {
        let mut index = 0;
        while let Some(flight) = self.flights.get_mut(index) {
            match flight.answer.poll(&mut Context::from_waker(&self.waker)) {
                Poll::Pending => index += 1,
                Poll::Ready(Ok(Some(_))) => {}
                Poll::Ready(Ok(None)) => {
                    let Flight { origin, mut answer, journals, .. } = self.flights.remove(index);
                    let record = record::of_answer(&origin, &answer, self.engine);
                    self.write(record)?;
                    if !journals.is_empty() {
                        self.output.sync()?;
                        journals.remove();
                    }
                    answer.end(Ok(()));
                    self.tally.add_answer(&answer);
                }
                Poll::Ready(Err(error)) => self.fail(index, &error)?,
            }
        }
        Ok(())
    }

    fn under_way(&self) -> usize {
        self.flights.iter().map(|flight| flight.answer.under_way().count()).sum()
    }

    fn has_room(&mut self) -> bool {
        if self.busy_at.is_some_and(|count| self.under_way() >= count) {
            return false;
        }
        self.busy_at = None;
        let queued = self.engine.queued();
        self.waiting.drain(..self.waiting.len().saturating_sub(queued));
        let bytes: u64 = self.waiting.iter().sum();
        queued == 0 || queued < self.most_waiting && bytes < self.most_waiting_bytes
    }

    /// Submits a choice, or begins a line. False if there is nothing to do for now.
    fn feed(&mut self) -> Result<bool> {
        let last = self.flights.len().checked_sub(1);
        let index = match self.flights.iter().position(|flight| flight.is_alone) {
            Some(alone) if self.under_way() > 0 || self.flights[alone].answer.is_submitted() => {
                return Ok(false);
            }
            Some(alone) => alone,
            None => match last.filter(|&last| !self.flights[last].answer.is_submitted()) {
                Some(last) => last,
                None => return self.begin_line(),
            },
        };
        match self.submit(index) {
            Ok(bytes) => self.waiting.push_back(bytes),
            Err(error) if self.can_wait_out(&error) => return Ok(false),
            Err(error) => self.fail(index, &error)?,
        }
        Ok(true)
    }

    /// True if the error is a lack of memory that the choices under way will relieve.
    fn can_wait_out(&mut self, error: &ApiError) -> bool {
        self.busy_at =
            Some(self.under_way()).filter(|&count| count > 0 && error.kind == Kind::Busy);
        self.busy_at.is_some()
    }

    fn begin_line(&mut self) -> Result<bool> {
        let Some(Entry { origin, order }) = self.window.take()? else {
            if self.state == State::Reading {
                self.state = State::Draining;
            }
            return Ok(false);
        };
        let mut order = match order {
            Ok(order) => order,
            Err(error) => {
                self.tally.errors += 1;
                let record = record::of_error(&origin, None, &error, self.engine);
                self.write(record)?;
                return Ok(true);
            }
        };
        order.request.durable = self.journals.is_some();
        match self.engine.ledger().reserve_soon(FLIGHT_BYTES + order.memory_bytes()) {
            Ok(memory) => {
                let (id, model) = (record::id_of(&origin), &self.engine.info().name);
                let answer =
                    Answer::new(order, &id, model, self.engine, Arrival::of_command("batch.line"));
                let (journals, journalled, is_alone) = (Default::default(), Instant::now(), false);
                let flight = Flight {
                    origin,
                    answer,
                    is_alone,
                    was_resumed: false,
                    journals,
                    journalled,
                    memory,
                };
                self.flights.push(flight);
            }
            Err(shortfall) => {
                let error = Kind::Busy.error(format!("no memory for the line: {shortfall}"));
                if self.can_wait_out(&error) {
                    self.window.put_back(Entry { origin, order: Ok(order) });
                    return Ok(false);
                }
                self.write_error(&origin, &order, &error)?;
            }
        }
        Ok(true)
    }

    /// Returns the memory that waits with the choice.
    fn submit(&mut self, index: usize) -> Result<u64, ApiError> {
        let Flight { origin, answer, memory, journals: own, was_resumed, .. } =
            &mut self.flights[index];
        let bytes = REQUEST_BYTES + memory.bytes() / answer.order.choices() as u64;
        if answer.order.request.constraint.is_none() {
            let for_all = self.file_grammar.as_ref().map(|loaded| Arc::clone(&loaded.source));
            answer.constrain(answer.order.own_grammar(self.engine)?.or(for_all));
        }
        let choice = (&*origin, answer.choices().len(), answer.order.request.params.date);
        let resumed = self.journals.as_mut().and_then(|all| all.resume(own, choice, self.engine));
        let handle = match resumed {
            Some((replay, _memory)) => {
                let Request { constraint, priority, is_private, span, .. } =
                    answer.order.request.clone();
                *was_resumed = true;
                answer.submit_next_as(
                    Request { constraint, priority, is_private, span, ..replay },
                    self.engine,
                )?
            }
            None => answer.submit_next(self.engine)?,
        };
        Ok(bytes + size_of_val(handle.prompt_tokens()) as u64)
    }

    fn fail(&mut self, index: usize, error: &ApiError) -> Result<()> {
        if matches!(error.kind, Kind::Internal | Kind::Storage | Kind::Unavailable)
            && let Some(fault) = self.engine.status().fault
        {
            self.flights[index].answer.end(Err(error));
            // Every line would fail in the same way, and none is to blame.
            return Err(failed!("{fault}; a rerun goes on from here"));
        }
        let flight = &mut self.flights[index];
        // A journal may hold text that an earlier version wrongly let its grammar accept.
        let has_bad_replay =
            error.code == Some(GRAMMAR_DEAD_END) && std::mem::take(&mut flight.was_resumed);
        if has_bad_replay {
            std::mem::take(&mut flight.journals).remove();
        }
        if has_bad_replay || error.kind == Kind::Busy && !flight.is_alone {
            flight.is_alone = true;
            flight.answer.restart();
            return Ok(());
        }
        let Flight { origin, mut answer, .. } = self.flights.remove(index);
        answer.end(Err(error));
        self.write_error(&origin, &answer.order, error)
    }

    fn write_error(&mut self, origin: &Origin, order: &Order, error: &ApiError) -> Result<()> {
        self.tally.add_failure(origin, order, error);
        let record =
            record::of_error(origin, order.request.params.sampling.seed, error, self.engine);
        self.write(record)
    }
}
