//! A running request's prompt: the part that the cache has already, and its scores.

use super::channel::EVENT_TOKENS;
use super::sequence::Sequence;
use super::{Event, Phase, Scored};
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_cache::{Score, Scoring};

impl<B: Backend> Sequence<B> {
    /// Whether some of its prompt's scores are yet to be reported.
    pub fn is_scoring(&self) -> bool {
        self.scored < self.job.prompt.len()
    }

    /// Starts from whatever earlier requests have left of its tokens.
    pub fn adopt_prefix(&mut self, may_keep: bool) -> Result<()> {
        let scoring = Scoring { width: self.job.score_width(), from: self.scored };
        let scoring = self.is_scoring().then_some(scoring);
        let mut known = Vec::new();
        self.kv.adopt(&self.tokens, scoring, may_keep, |entries: &[Score]| {
            let ((token, logprob), top) = (entries[0], entries[1..].to_vec());
            known.push(Scored { token, logprob, top });
        })?;
        self.report_scores(known);
        if self.stats.passes == 0 {
            self.cached_tokens = self.kv.len().min(self.job.prompt.len());
            self.stats.restored_tokens = if self.was_resumed { self.kv.len() as u64 } else { 0 };
            if !self.is_decoding() {
                self.sender.set_phase(Phase::Prefill { done: self.kv.len() });
            }
        }
        Ok(())
    }

    /// Takes the scores of the prompt's next tokens.
    pub fn accept_scores(&mut self, scores: Vec<Scored>) {
        for (scored, position) in scores.iter().zip(self.scored..) {
            let entries = [&[(scored.token, scored.logprob)], &scored.top[..]].concat();
            self.kv.note_score(position, &entries);
        }
        self.report_scores(scores);
    }

    pub fn report_scores(&mut self, scores: Vec<Scored>) {
        let mut rest = scores.into_iter();
        while rest.len() > 0 {
            let scores: Vec<_> = rest.by_ref().take(EVENT_TOKENS).collect();
            let offset = self.scored;
            self.scored += scores.len();
            self.sender.post(Event::PromptScores { offset, scores });
        }
    }
}
