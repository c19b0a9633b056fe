//! Turns a pass's logits into scores and tokens, a tile of rows at a time.
//!
//! A sequence samples as if there were no draft, and goes on for as long as its draft guessed the sample.
//! A search takes all rows of its tree, and decides once the pass is over.
//! A node's row comes after its parent's, so no sequence needs a tile that has gone by.

use std::ops::Range;

use queuellm_backend::Backend;
use queuellm_models::Batch;
use queuellm_text::Tokenizer;
use tracing::Span;

use super::sampling_threads::SamplingThreads;
use crate::scoring::score;
use crate::sequence::{Ending, Sequence, check_finite};
use crate::validate::InputProcessor;
use crate::{Failure, FinishReason, Phase, SampledToken, Scored};

/// How far a sequence has got through its rows of logits, which count through the whole pass.
#[derive(Default)]
pub struct Progress {
    /// The rows that score its prompt. The root of its draft tree follows them.
    scoring: Range<usize>,
    /// The rows of its search, which come in place of that tree.
    search: Range<usize>,
    /// The row from which it samples next.
    next: Option<usize>,
    /// The slots of the draft tokens that were right.
    path: Vec<usize>,
    verify_span: Option<Span>,
    pub ending: Option<Ending>,
}

impl Progress {
    /// For a sequence that uses none of its rows.
    pub fn void(ending: Option<Ending>) -> Self {
        Self { ending, ..Self::default() }
    }

    /// Commits the sequence's own rows, which begin with this row of the batch.
    pub fn begin<B: Backend>(sequence: &mut Sequence<B>, batch: &Batch, first_row: usize) -> Self {
        sequence.kv.commit(sequence.plain_rows());
        let first = batch.logit_rows.partition_point(|&row| row < first_row);
        let known = (sequence.kv.len() + 1).min(sequence.job.prompt.len());
        let scoring = first..first + known.saturating_sub(sequence.scored);
        let mut progress = Self { scoring, ..Self::default() };
        if sequence.pending() > 0 {
            progress.search = progress.scoring.end..progress.scoring.end + sequence.search_rows();
            if !sequence.is_decoding() {
                sequence.sender.set_phase(Phase::Prefill { done: sequence.kv.len() });
            }
        } else if sequence.job.max_tokens == 0 {
            progress.ending = Some(Ok(FinishReason::Length));
        } else {
            progress.next = Some(progress.scoring.end);
            progress.verify_span = Some(sequence.tree.verify_span());
        }
        progress
    }

    /// No row of its own before this one is still wanted.
    fn end(&self) -> usize {
        self.next.map_or(self.scoring.end.max(self.search.end), |next| next + 1)
    }

    /// Lets its search go on, once that has had all of its rows.
    pub fn finish<B: Backend>(&mut self, sequence: &mut Sequence<B>, processor: &InputProcessor) {
        if !self.search.is_empty() {
            self.ending = sequence.advance_search(processor).transpose();
        }
    }

    fn fail(&mut self, failure: Failure) {
        *self = Self::void(Some(Err(failure)));
    }

    fn accept<B: Backend>(
        &mut self,
        sequence: &mut Sequence<B>,
        sampled: Result<SampledToken, Failure>,
        tokenizer: &Tokenizer,
    ) -> Result<(), Failure> {
        let sampled = sampled?;
        let token = sampled.token;
        self.ending = sequence.accept(sampled, tokenizer)?.map(Ok);
        let node = sequence.tree.follow(token);
        if let Some(node) = node.filter(|_| self.ending.is_none() && !sequence.is_at_a_choice()) {
            self.path.push(sequence.kv.len() - 1 + node);
            self.next = Some(self.scoring.end + node);
            return Ok(());
        }
        self.next = None;
        if let Some(span) = self.verify_span.take() {
            span.record("accepted_tokens", self.path.len() as i64);
        }
        sequence.stats.drafted_tokens += sequence.tree.scheduled() as u64;
        sequence.stats.accepted_tokens += self.path.len() as u64;
        sequence.kv.commit_path(std::mem::take(&mut self.path));
        if self.ending.is_none() {
            sequence.post_output();
        }
        Ok(())
    }
}

pub struct LogitsReducer<'a, B: Backend> {
    /// Those that later tiles may have rows for.
    pub sequences: &'a mut [Sequence<B>],
    pub progress: &'a mut [Progress],
    pub threads: SamplingThreads<'a>,
    pub processor: &'a InputProcessor,
}

impl<B: Backend> LogitsReducer<'_, B> {
    /// Takes the next tile.
    pub fn take(&mut self, tile: Range<usize>, logits: &[f32]) {
        let vocab = logits.len() / tile.len();
        let row = |row: usize| &logits[(row - tile.start) * vocab..][..vocab];
        let count = self.progress.iter().take_while(|it| it.scoring.start < tile.end).count();
        self.score_prompts(count, &tile, row);
        self.evaluate_searches(count, &tile, row);
        while self.sample_once(count, &tile, row) {}

        let done = self.progress[..count].iter().take_while(|it| it.end() <= tile.end).count();
        self.sequences = &mut std::mem::take(&mut self.sequences)[done..];
        self.progress = &mut std::mem::take(&mut self.progress)[done..];
    }

    fn score_prompts<'l>(
        &mut self,
        count: usize,
        tile: &Range<usize>,
        row: impl Fn(usize) -> &'l [f32],
    ) {
        let own = |it: &Progress| it.scoring.start.max(tile.start)..it.scoring.end.min(tile.end);
        let mut tasks = Vec::new();
        for (sequence, progress) in self.sequences.iter().zip(&self.progress[..count]) {
            let rows = own(progress).zip(&sequence.tokens[sequence.scored..]);
            tasks.extend(rows.map(|(at, &token)| (row(at), token, sequence.job.top_logprobs())));
        }
        let scores = self.threads.map(tasks, |(logits, token, top), _| {
            check_finite(logits).map(|()| score(logits, token, top))
        });
        let mut scores = scores.into_iter();
        for (sequence, progress) in self.sequences.iter_mut().zip(&mut self.progress[..count]) {
            let scores = Vec::from_iter(scores.by_ref().take(own(progress).len()));
            match scores.into_iter().collect::<Result<Vec<Scored>, _>>() {
                Ok(scores) => sequence.accept_scores(scores),
                Err(failure) => progress.fail(failure),
            }
        }
    }

    fn evaluate_searches<'l>(
        &mut self,
        count: usize,
        tile: &Range<usize>,
        row: impl Fn(usize) -> &'l [f32] + Sync,
    ) {
        let all = self.sequences.iter_mut().zip(&mut self.progress[..count]);
        let (tasks, owners): (Vec<_>, Vec<_>) = all
            .filter_map(|(sequence, progress)| {
                let Range { start, end } = progress.search;
                let rows =
                    Some(start.max(tile.start)..end.min(tile.end)).filter(|it| !it.is_empty())?;
                Some(((sequence.search(self.processor)?, start, rows), progress))
            })
            .unzip();
        let outcomes =
            self.threads.map(tasks, |((search, mut context), first, mut rows), scratch| {
                rows.try_for_each(|at| {
                    search.evaluate((at - first, row(at)), scratch, &mut context)
                })
            });
        for (progress, outcome) in owners.into_iter().zip(outcomes) {
            outcome.unwrap_or_else(|failure| progress.fail(failure));
        }
    }

    /// Gives a token to every sequence whose next row is in the tile. False if there is none.
    fn sample_once<'l>(
        &mut self,
        count: usize,
        tile: &Range<usize>,
        row: impl Fn(usize) -> &'l [f32],
    ) -> bool {
        let all = self.sequences.iter_mut().zip(&mut self.progress[..count]);
        let mut ready = Vec::from_iter(all.filter_map(|(sequence, progress)| {
            let next = progress.next.filter(|next| tile.contains(next))?;
            Some((sequence, progress, row(next)))
        }));
        let draws = ready.iter_mut().map(|(sequence, _, logits)| (sequence.next_draw(), *logits));
        let tokenizer = &self.processor.tokenizer;
        let samples = (self.threads).map(draws.collect(), |(draw, logits), scratch| {
            draw.sample(logits, scratch, tokenizer)
        });
        for ((sequence, progress, _), sampled) in ready.iter_mut().zip(samples) {
            if let Err(failure) = progress.accept(sequence, sampled, tokenizer) {
                progress.fail(failure);
            }
        }
        !ready.is_empty()
    }
}
