//! A caller that is attached to a durable request: from the journal to the events that the engine gave.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::DurableRequests;
use super::active::{ActiveRequest, Published};
use super::state::State;
use crate::journal::{Ending, Reader, Record, Summary, Token};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::{Delta, Event, GRAMMAR_DEAD_END, Progress};
use queuellm_text::TokenId;

/// The most tokens in a delta, given the number of likeliest tokens in each score, if there are scores.
pub type DeltaSize = fn(Option<usize>) -> usize;

/// Dropping it leaves the request running.
pub struct Attachment {
    /// The journal as it was when the caller attached.
    pub summary: Summary,
    /// The request was there before this call.
    pub is_repeat: bool,
    cursor: Cursor,
    /// Read from the journal, and not yet taken.
    events: VecDeque<Result<Event, ApiError>>,
    published: watch::Receiver<Published>,
    /// It holds the sending end of `published`.
    _active: Arc<ActiveRequest>,
    pub(super) owner: Arc<DurableRequests>,
}

/// How far a caller has read.
#[derive(Clone)]
struct Cursor {
    reader: Reader,
    /// The first token that the caller wants. It gets the prompt's scores only if this is zero.
    from: usize,
    scores: usize,
    tokens: usize,
}

impl Attachment {
    pub(super) fn new(
        active: Arc<ActiveRequest>,
        from: u32,
        is_repeat: bool,
        owner: Arc<DurableRequests>,
    ) -> Self {
        let journal = active.journal.lock();
        let (summary, reader) = (journal.summary().clone(), journal.reader());
        drop(journal);
        let cursor = Cursor { reader, from: from as usize, scores: 0, tokens: 0 };
        let (events, published) = (VecDeque::new(), active.published.subscribe());
        Self { summary, is_repeat, cursor, events, published, _active: active, owner }
    }

    /// Reads the prompt's tokens. No event may have been taken yet.
    pub(super) async fn prompt(&mut self) -> Result<Vec<TokenId>, ApiError> {
        let (mut reader, end) = (self.cursor.reader.clone(), self.published.borrow().bytes);
        let length = self.summary.opening.prompt_tokens as usize;
        let read = move || {
            let mut prompt = Vec::with_capacity(length);
            while prompt.len() < length && reader.is_before(end) {
                for record in reader.read(end, |_| true)? {
                    if let Record::Prompt(tokens) = record {
                        prompt.extend(tokens);
                    }
                }
            }
            Ok(prompt)
        };
        self.owner.reading.run(read).await?
    }

    /// `None` unless the engine has the request.
    pub fn progress(&self) -> Option<Progress> {
        let State::Running(handle) = self.published.borrow().state.clone() else { return None };
        handle.upgrade().map(|handle| handle.progress())
    }

    /// The next event that the journal has synced, or `None` if none comes before `deadline`. A failure
    /// is an error here, never [`Event::Failed`].
    pub async fn next(
        &mut self,
        deadline: Instant,
        size: DeltaSize,
    ) -> Result<Option<Event>, ApiError> {
        while self.events.is_empty() {
            let Published { bytes, state } = self.published.borrow_and_update().clone();
            if self.cursor.reader.is_before(bytes) {
                let mut cursor = self.cursor.clone();
                let read = move || cursor.read(bytes, size).map(|events| (cursor, events));
                (self.cursor, self.events) = self.owner.reading.run(read).await??;
                continue;
            }
            match state {
                State::Halted(halt) => return Err(halt.error),
                State::Ended => return Err(Kind::Internal.error("the journal has no end")),
                State::Opened | State::Running(_) => {}
            }
            if timeout_at(deadline, self.published.changed()).await.is_err() {
                break;
            }
        }
        self.events.pop_front().transpose()
    }
}

impl Cursor {
    /// The events of the next records before `end`, up to a bounded size.
    fn read(
        &mut self,
        end: u64,
        size: DeltaSize,
    ) -> Result<VecDeque<Result<Event, ApiError>>, ApiError> {
        let from = self.from;
        // For each record that is wanted, the index of its first score or token.
        let mut starts = Vec::new();
        let records = self.reader.read(end, |record| {
            let (start, is_wanted) = match record {
                Record::Scores(scores) => {
                    self.scores += scores.len();
                    (self.scores - scores.len() + 1, from == 0)
                }
                Record::Tokens(tokens) => {
                    self.tokens += tokens.len();
                    (self.tokens - tokens.len(), self.tokens > from)
                }
                record => (0, matches!(record, Record::Ended(_))),
            };
            starts.extend(is_wanted.then_some(start));
            is_wanted
        })?;
        let mut events = VecDeque::new();
        for (start, record) in starts.into_iter().zip(records) {
            match record {
                Record::Scores(mut tokens) => {
                    let scores = tokens.iter_mut().filter_map(Token::take_score).collect();
                    events.push_back(Ok(Event::PromptScores { offset: start, scores }));
                }
                Record::Tokens(mut tokens) => {
                    let offset = start.max(from);
                    tokens.drain(..offset - start);
                    events.extend(deltas(offset, tokens, size).map(Event::Delta).map(Ok));
                }
                Record::Ended(ending) => events.push_back(last_event(ending, from)),
                _ => {}
            }
        }
        Ok(events)
    }
}

/// Each is one event with the text of its own tokens, so a stream can be cut after any.
fn deltas(mut offset: usize, tokens: Vec<Token>, size: DeltaSize) -> impl Iterator<Item = Delta> {
    let top = tokens.first().and_then(|token| token.logprob.map(|_| token.top.len()));
    let (mut rest, size) = (tokens.into_iter(), size(top));
    std::iter::from_fn(move || {
        let mut delta = Delta { offset, ..Delta::default() };
        for mut token in rest.by_ref().take(size) {
            delta.tokens.push(token.id);
            delta.logprobs.extend(token.take_score());
            delta.text += &token.text;
            delta.reasoning += &token.reasoning;
            token.tool_calls.into_iter().for_each(|piece| delta.add_call(piece));
        }
        offset += delta.tokens.len();
        Some(delta).filter(|delta| !delta.tokens.is_empty())
    })
}

fn last_event(ending: Ending, from: usize) -> Result<Event, ApiError> {
    match ending {
        Ending::Finished(finished) if from > finished.output_tokens => {
            let total = finished.output_tokens;
            Err(Kind::OutOfRange.error(format_args!(
                "resume_from must be at most {total}, where the answer ended, but is {from}"
            )))
        }
        Ending::Finished(finished) => Ok(Event::Finished(*finished)),
        Ending::Stuck(cause) => Err(Kind::Precondition.error(cause).coded(GRAMMAR_DEAD_END)),
        Ending::Cancelled => Err(Kind::Cancelled.error("the request was ended by Cancel")),
    }
}
