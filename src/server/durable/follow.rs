//! A call that is attached to a durable request: from the journal to the wire.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::live::{Live, Standing};
use crate::generation::{FIRST_PROGRESS_AFTER, Outlet, PROGRESS_EVERY, send};
use crate::proto::generate_response::Event as WireEvent;
use crate::state::Loaded;
use crate::{proto, record, replies, status};
use queuellm_engine::Delta;
use queuellm_journal::{Ending, Reader, Record, Summary, Token};

pub struct Attachment {
    pub summary: Summary,
    /// The request was there before this call.
    is_repeat: bool,
    /// The first token to send.
    from: usize,
    reader: Reader,
    standing: watch::Receiver<Standing>,
    /// Its readers' end of the watch works only while it lives.
    _live: Arc<Live>,
}

/// How far a reader has come.
#[derive(Clone, Copy, Default)]
struct Seen {
    scores: usize,
    tokens: usize,
}

impl Attachment {
    pub fn new(live: Arc<Live>, from: usize, is_repeat: bool) -> Self {
        let journal = live.journal.lock();
        let (summary, reader) = (journal.summary().clone(), journal.reader());
        drop(journal);
        Self { summary, is_repeat, from, reader, standing: live.standing.subscribe(), _live: live }
    }

    pub fn accepted(&self) -> proto::Accepted {
        let Summary { opening, numerics_id, earlier_numerics, tokens, .. } = &self.summary;
        let earlier = |(end, id): &(usize, String)| proto::EarlierNumerics {
            numerics_id: id.clone(),
            until_token: replies::count(*end),
        };
        proto::Accepted {
            request_id: opening.request_id.clone(),
            seed: Some(opening.resolved.seed()),
            model_fingerprint: opening.fingerprint.clone(),
            grammar_id: opening.grammar.as_ref().map(|rule| rule.id.clone()).unwrap_or_default(),
            numerics_id: numerics_id.clone(),
            prompt_tokens: opening.prompt_tokens,
            max_tokens: opening.resolved.max_tokens(),
            date: replies::date(&opening.resolved),
            attached: self.is_repeat,
            output_tokens: replies::count(*tokens),
            earlier_numerics: earlier_numerics.iter().map(earlier).collect(),
        }
    }

    /// Sends what the journal holds and gains. Dropping this future leaves the request running.
    pub async fn relay<R: From<WireEvent>>(
        self,
        outlet: &Outlet<R>,
        loaded: &Loaded,
        record: &mut record::Record,
    ) -> Result<(), Status> {
        let Self { summary, from, mut reader, mut standing, .. } = self;
        let (tokenizer, mut seen) = (loaded.engine.tokenizer(), Seen::default());
        let mut progress_due = Instant::now() + FIRST_PROGRESS_AFTER;
        loop {
            let Standing { bytes, handle, is_over, trouble } = standing.borrow_and_update().clone();
            if !reader.is_before(bytes) {
                if is_over {
                    return Err(
                        trouble.unwrap_or_else(|| Status::internal("the journal has no end"))
                    );
                }
                if timeout_at(progress_due, standing.changed()).await.is_err() {
                    let prompt = summary.opening.prompt_tokens as usize;
                    let progress = handle.upgrade().map(|handle| handle.progress());
                    send(outlet, progress.map(|now| replies::progress(now, prompt))).await?;
                    progress_due = Instant::now() + PROGRESS_EVERY;
                }
                continue;
            }
            let read = move || {
                let records = reader.read(bytes, |record| seen.wants(record, from));
                (reader, seen, records)
            };
            let (mut before, records);
            (reader, before, records) = loaded.durables.reading.run(read).await?;
            let records = records.map_err(|error| status::of_journal(&error))?;
            // Those that were skipped come before all that are wanted.
            seen = before;
            records.iter().for_each(|record| before.uncount(record));
            for entry in records {
                let start = before;
                before.wants(&entry, from);
                match entry {
                    Record::Scores(mut tokens) => {
                        let scores: Vec<_> =
                            tokens.iter_mut().filter_map(Token::take_score).collect();
                        send(outlet, replies::prompt_scores(start.scores + 1, &scores, tokenizer))
                            .await?;
                    }
                    Record::Tokens(mut tokens) => {
                        let offset = start.tokens.max(from);
                        tokens.drain(..offset - start.tokens);
                        record.output(tokens.len());
                        for delta in deltas(offset, tokens) {
                            send(outlet, replies::deltas(delta, tokenizer)).await?;
                        }
                        progress_due = Instant::now() + PROGRESS_EVERY;
                    }
                    Record::Ended(ending) => return end(ending, from, outlet, record).await,
                    _ => {}
                }
            }
        }
    }
}

impl Seen {
    /// Counts a record, and says whether a caller who resumes `from` a token is to get it.
    fn wants(&mut self, record: &Record, from: usize) -> bool {
        match record {
            Record::Scores(scores) => {
                self.scores += scores.len();
                from == 0
            }
            Record::Tokens(tokens) => {
                self.tokens += tokens.len();
                self.tokens > from
            }
            record => matches!(record, Record::Ended(_)),
        }
    }

    fn uncount(&mut self, record: &Record) {
        match record {
            Record::Scores(scores) => self.scores -= scores.len(),
            Record::Tokens(tokens) => self.tokens -= tokens.len(),
            _ => {}
        }
    }
}

/// Each is one event with the text of its own tokens, so a stream can be cut after any.
fn deltas(mut offset: usize, tokens: Vec<Token>) -> impl Iterator<Item = Delta> {
    let top = tokens.first().and_then(|token| token.logprob.map(|_| token.top.len()));
    let (mut rest, size) = (tokens.into_iter(), replies::tokens_per_event(top));
    std::iter::from_fn(move || {
        let mut delta = Delta { offset, ..Delta::default() };
        for mut token in rest.by_ref().take(size) {
            delta.tokens.push(token.id);
            delta.logprobs.extend(token.take_score());
            delta.text += &token.text;
            delta.reasoning += &token.reasoning;
        }
        offset += delta.tokens.len();
        Some(delta).filter(|delta| !delta.tokens.is_empty())
    })
}

async fn end<R: From<WireEvent>>(
    ending: Ending,
    from: usize,
    outlet: &Outlet<R>,
    record: &record::Record,
) -> Result<(), Status> {
    match ending {
        Ending::Finished(finished) if from > finished.output_tokens => {
            let total = finished.output_tokens;
            Err(Status::out_of_range(format!(
                "resume_from must be at most {total}, where the answer ended, but is {from}"
            )))
        }
        Ending::Finished(finished) => {
            record.finished(&finished);
            send(outlet, [replies::finished(&finished)]).await
        }
        Ending::Stuck(cause) => Err(status::status(Code::FailedPrecondition, cause)),
        Ending::Cancelled => Err(Status::cancelled("the request was ended by Cancel")),
    }
}
