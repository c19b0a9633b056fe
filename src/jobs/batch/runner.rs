//! Keeps the engine's queue full, and writes each line's record as it finishes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::journals::{Journals, LineJournals};
use super::line::{LineId, ParsedLine};
use super::output::Output;
use super::record;
use super::tally::Tally;
use super::window::Window;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::{KIB, Reservation};
use queuellm_engine::{Engine, GRAMMAR_DEAD_END, Limits, LoadedGrammar, Request};
use queuellm_openai::{Answer, CompletionRequest, Json};
use queuellm_telemetry::observer::Arrival;

/// The engine sends no event when it takes a request from its queue, so the queue is polled this often.
const TICK: Duration = Duration::from_millis(50);
/// A line is journalled at this interval after it begins, so quicker lines cost no writes.
const JOURNAL_EVERY: Duration = Duration::from_secs(2);
/// The share of the free memory that waiting lines may hold. With more, the first of them might never fit.
const WAITING_SHARE: u64 = 16;
/// An active line's own structures and its span; and about what the engine holds for a waiting request.
const LINE_BYTES: u64 = 4 * KIB;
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
    /// It did not fit in memory beside other lines, so its choices now run one at a time.
    is_alone: bool,
    was_resumed: bool,
    journals: LineJournals,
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
    active_lines: Vec<ActiveLine>,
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
            active_lines: Vec::new(),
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
        while turns < self.most_waiting && self.can_submit() && self.submit_next()? {
            turns += 1;
        }
        self.output.sync_if_due()?;
        self.journal(JOURNAL_EVERY);
        if self.state == State::Draining && self.active_lines.is_empty() {
            self.state = State::Complete;
        }
        if self.state.goes_on() && turns == 0 {
            thread::park_timeout(TICK);
        }
        Ok(self.state)
    }

    /// The lines that are being answered.
    pub fn answers(&self) -> impl Iterator<Item = &Answer> {
        self.active_lines.iter().map(|active| &active.answer)
    }

    /// Leaves the lines that are under way to a rerun.
    pub fn end(mut self) -> Result<Tally> {
        self.journal(Duration::ZERO);
        self.active_lines.clear();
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

    /// Journals each line that has not been journalled for `age`.
    fn journal(&mut self, age: Duration) {
        let Some(journals) = &mut self.journals else { return };
        for active in
            self.active_lines.iter_mut().filter(|active| active.journalled.elapsed() >= age)
        {
            let ActiveLine { journals: own, line_id, answer, .. } = active;
            journals.update(own, line_id, answer, self.engine.info());
            active.journalled = Instant::now();
        }
    }

    fn collect(&mut self) -> Result<()> {
        let mut index = 0;
        while let Some(active) = self.active_lines.get_mut(index) {
            match active.answer.poll(&mut Context::from_waker(&self.waker)) {
                Poll::Pending => index += 1,
                Poll::Ready(Ok(Some(_))) => {}
                Poll::Ready(Ok(None)) => {
                    let ActiveLine { line_id, mut answer, journals, .. } =
                        self.active_lines.remove(index);
                    let record = record::of_answer(&line_id, &answer, self.engine);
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
        self.active_lines.iter().map(|active| active.answer.under_way().count()).sum()
    }

    fn can_submit(&mut self) -> bool {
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
    fn submit_next(&mut self) -> Result<bool> {
        let last = self.active_lines.len().checked_sub(1);
        let index = match self.active_lines.iter().position(|active| active.is_alone) {
            Some(alone)
                if self.under_way() > 0 || self.active_lines[alone].answer.is_submitted() =>
            {
                return Ok(false);
            }
            Some(alone) => alone,
            None => match last.filter(|&last| !self.active_lines[last].answer.is_submitted()) {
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
        let Some(ParsedLine { line_id, completion }) = self.window.take()? else {
            if self.state == State::Reading {
                self.state = State::Draining;
            }
            return Ok(false);
        };
        let mut completion = match completion {
            Ok(completion) => completion,
            Err(error) => {
                self.tally.errors += 1;
                let record = record::of_error(&line_id, None, &error, self.engine);
                self.write(record)?;
                return Ok(true);
            }
        };
        completion.request.durable = self.journals.is_some();
        match self.engine.ledger().reserve_soon(LINE_BYTES + completion.memory_bytes()) {
            Ok(memory) => {
                let (id, model) = (record::id_of(&line_id), &self.engine.info().name);
                let answer = Answer::new(
                    completion,
                    &id,
                    model,
                    self.engine,
                    Arrival::of_command("batch.line"),
                );
                let (journals, journalled, is_alone) = (Default::default(), Instant::now(), false);
                let active = ActiveLine {
                    line_id,
                    answer,
                    is_alone,
                    was_resumed: false,
                    journals,
                    journalled,
                    memory,
                };
                self.active_lines.push(active);
            }
            Err(shortfall) => {
                let error = Kind::Busy.error(format!("no memory for the line: {shortfall}"));
                if self.can_wait_out(&error) {
                    self.window.put_back(ParsedLine { line_id, completion: Ok(completion) });
                    return Ok(false);
                }
                self.write_error(&line_id, &completion, &error)?;
            }
        }
        Ok(true)
    }

    /// Submits a line's next choice, and returns the memory that it holds while it is queued.
    fn submit(&mut self, index: usize) -> Result<u64, ApiError> {
        let ActiveLine { line_id, answer, memory, journals: own, was_resumed, .. } =
            &mut self.active_lines[index];
        let bytes = REQUEST_BYTES + memory.bytes() / answer.completion.choices() as u64;
        if answer.completion.request.constraint.is_none() {
            let for_all = self.file_grammar.as_ref().map(|loaded| Arc::clone(&loaded.source));
            answer.constrain(answer.completion.own_grammar(self.engine)?.or(for_all));
        }
        let choice = (&*line_id, answer.choices().len(), answer.completion.request.params.date);
        let resumed = self.journals.as_mut().and_then(|all| all.resume(own, choice, self.engine));
        let handle = match resumed {
            Some((replay, _memory)) => {
                let Request { constraint, priority, is_private, span, .. } =
                    answer.completion.request.clone();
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
            self.active_lines[index].answer.end(Err(error));
            // Every line would fail in the same way, and none is to blame.
            return Err(failed!("{fault}; a rerun goes on from here"));
        }
        let active = &mut self.active_lines[index];
        // A journal may hold text that an earlier version wrongly let its grammar accept.
        let has_bad_replay =
            error.code == Some(GRAMMAR_DEAD_END) && std::mem::take(&mut active.was_resumed);
        if has_bad_replay {
            std::mem::take(&mut active.journals).remove();
        }
        if has_bad_replay || error.kind == Kind::Busy && !active.is_alone {
            active.is_alone = true;
            active.answer.restart();
            return Ok(());
        }
        let ActiveLine { line_id, mut answer, .. } = self.active_lines.remove(index);
        answer.end(Err(error));
        self.write_error(&line_id, &answer.completion, error)
    }

    fn write_error(
        &mut self,
        line_id: &LineId,
        completion: &CompletionRequest,
        error: &ApiError,
    ) -> Result<()> {
        self.tally.add_failure(line_id, completion, error);
        let record =
            record::of_error(line_id, completion.request.params.sampling.seed, error, self.engine);
        self.write(record)
    }
}
