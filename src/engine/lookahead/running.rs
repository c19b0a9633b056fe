//! A running request's side of a search: when one begins, and what becomes of its outcome.

use std::sync::Arc;

use super::branches::BranchScorer;
use super::rank::Ranker;
use super::rows::{NodeId, ROOT};
use super::terms::{self, MOST_TERM_TOKENS, Outcome, TermSearch};
use super::{Context, Lookahead, Search, Task};
use crate::sequence::Sequence;
use crate::validate::InputProcessor;
use crate::{Failure, FinishReason, SampledToken};
use queuellm_backend::Backend;

type Ended = Result<Option<FinishReason>, Failure>;

impl<B: Backend> Sequence<B> {
    /// Whether a search decides its next tokens.
    pub fn is_at_a_choice(&mut self) -> bool {
        let may_weigh = self.job.rules.weighs_terms && self.job.max_tokens > 0 && !self.masks_once;
        may_weigh && self.constraint.as_mut().is_some_and(terms::is_choice)
    }

    /// Begins a search, if one is due.
    pub fn look_ahead(&mut self, processor: &InputProcessor) {
        if self.lookahead.is_some() {
            return;
        }
        let root = self.tokens[self.tokens.len() - 1];
        let search = match self.job.task.take() {
            Some(Task::Rank(task)) => Search::Rank(Ranker::new(task, root)),
            Some(Task::Branches(branches)) => {
                Search::Branches(BranchScorer::new(branches, root, self.job.max_tokens > 0))
            }
            None if self.is_at_a_choice() => {
                Search::Terms(TermSearch::new(root, &mut self.split(processor).1))
            }
            None => return,
        };
        self.lookahead = Some(Lookahead::new(search));
    }

    fn split<'a>(
        &'a mut self,
        processor: &'a InputProcessor,
    ) -> (Option<&'a mut Lookahead>, Context<'a>) {
        let Self { job, seen, constraint, tokens, lookahead, .. } = self;
        let (constraint, length) = (constraint.as_mut(), tokens.len());
        (lookahead.as_deref_mut(), Context { job, processor, seen, constraint, length })
    }

    /// Its search, if it has one.
    pub fn search<'a>(
        &'a mut self,
        processor: &'a InputProcessor,
    ) -> Option<(&'a mut Lookahead, Context<'a>)> {
        let (lookahead, context) = self.split(processor);
        Some((lookahead?, context))
    }

    /// The rows of its search in the current pass.
    pub fn search_rows(&self) -> usize {
        self.lookahead.as_ref().map_or(0, |lookahead| lookahead.rows.scheduled())
    }

    /// Its rows in the current pass that go straight into the committed cache.
    pub fn plain_rows(&self) -> usize {
        self.rows - usize::from(self.search_rows() > 0)
    }

    /// For a cache that has been emptied or cut back.
    pub fn forget_search_rows(&mut self) {
        self.lookahead.iter_mut().for_each(|lookahead| lookahead.rows.clear());
    }

    /// Whether its output has memory for its next token, or for a whole term.
    pub fn has_output_room(&self) -> bool {
        let step = if self.job.rules.weighs_terms { MOST_TERM_TOKENS } else { 1 };
        self.job.reserved_tokens >= self.job.max_tokens.min(self.generated() + step)
    }

    /// Takes its search as far as the logits of this pass and of earlier ones allow.
    pub fn advance_search(&mut self, processor: &InputProcessor) -> Ended {
        let Some(mut lookahead) = self.lookahead.take() else { return Ok(None) };
        self.stats.lookahead_rows += lookahead.rows.scheduled() as u64;
        self.stats.drafted_tokens += lookahead.rows.complete() as u64;
        let task_ended =
            |is_over: bool| (is_over.then_some(ROOT), Ok(is_over.then_some(FinishReason::Stop)));
        let (last_row, ended) = match &mut lookahead.search {
            Search::Terms(search) => self.accept_terms(search, processor),
            Search::Rank(ranker) => {
                self.ranking = ranker.advance().map(Arc::new);
                task_ended(self.ranking.is_some())
            }
            Search::Branches(scorer) => task_ended(scorer.advance()),
        };
        let Lookahead { search, rows } = &mut *lookahead;
        if let Some(row) = last_row {
            let ((path, guesses), first) = (rows.path(row, |it| search.link(it)), self.kv.len());
            self.kv.commit_path(path.into_iter().map(|slot| first + slot));
            self.stats.accepted_tokens += guesses as u64;
            rows.clear();
        }
        if ended == Ok(None) {
            self.post_output();
            let goes_on = match search {
                Search::Terms(search) => search.reroot(),
                _ => true,
            };
            self.lookahead = goes_on.then_some(lookahead);
        }
        ended
    }

    /// Also gives the node whose logits gave the last token, if there was any.
    fn accept_terms(
        &mut self,
        search: &mut TermSearch,
        processor: &InputProcessor,
    ) -> (Option<NodeId>, Ended) {
        let mut last_row = None;
        while self.has_output_room() {
            let tokens = match search.decide(&mut self.split(processor).1) {
                Outcome::Waiting => break,
                Outcome::NoTerm => Vec::new(),
                Outcome::Tokens(tokens) => tokens,
            };
            // Under other numerics the search may not find the term again that a journal has begun.
            let saved = std::mem::take(&mut self.begun_term);
            let agrees = |(at, saved): (usize, &SampledToken)| {
                tokens.get(at).is_some_and(|(_, found)| found.token == saved.token)
            };
            if tokens.is_empty() || !saved.iter().enumerate().all(agrees) {
                search.abandon();
                self.masks_once = saved.is_empty();
                return (last_row, self.accept_all(saved, &processor.tokenizer));
            }
            for (row, sampled) in tokens {
                last_row = Some(row);
                match self.accept(sampled, &processor.tokenizer) {
                    Ok(None) => {}
                    ended => return (last_row, ended),
                }
            }
        }
        (last_row, Ok(None))
    }
}
