//! Takes up a request that an earlier process began.
//!
//! A token depends on the parameters and the tokens before it alone, so that is all there is to restore.
//! A term that was chosen whole is one such step: if only a part of it was saved, it is chosen again.

use serde::{Deserialize, Serialize};

use super::channel::EVENT_TOKENS;
use super::params::is_default;
use super::sequence::Sequence;
use super::validate::Job;
use super::{Failure, FinishReason, Params, Prompt, Request, Scored, TermPart};
use queuellm_backend::Backend;
use queuellm_text::calls::Start;
use queuellm_text::{TokenId, Tokenizer};

/// What a request was accepted as, beside its prompt and its grammar: every default is resolved.
/// Journals store it. A member that has a default must mean, at that default, what older ones meant.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ResolvedParams {
    #[serde(flatten)]
    pub params: Params,
    pub keep_prefix: bool,
    #[serde(flatten)]
    pub rules: OutputRules,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_open_ended: bool,
}

/// How a request's tokens become its text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OutputRules {
    /// The output starts a text of its own, rather than continuing the prompt's.
    pub is_reply: bool,
    /// The prompt ends inside a thinking block.
    pub opens_thinking: bool,
    /// The control tokens whose spellings count towards a stop string.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop_controls: Vec<TokenId>,
    /// White space around a thought is no part of the answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trims_answer: bool,
    /// The white space between the parts of JSON is fixed, unless the schema says otherwise.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fixes_json_spacing: bool,
    /// Set if it is held to a grammar of tool calls.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reply_start: Option<Start>,
    /// The terms of its grammar are chosen whole.
    #[serde(default, skip_serializing_if = "is_default")]
    pub weighs_terms: bool,
}

impl OutputRules {
    pub(crate) fn new(is_reply: bool, opens_thinking: bool, stop_controls: Vec<TokenId>) -> Self {
        Self {
            is_reply,
            opens_thinking,
            stop_controls,
            trims_answer: true,
            fixes_json_spacing: true,
            reply_start: None,
            weighs_terms: false,
        }
    }
}

impl ResolvedParams {
    pub(crate) fn of(job: &Job) -> Self {
        let Job { keep_prefix, is_open_ended, .. } = *job;
        Self { params: job.params.clone(), keep_prefix, rules: job.rules.clone(), is_open_ended }
    }

    pub fn max_tokens(&self) -> u32 {
        self.params.max_tokens.unwrap_or_default()
    }

    pub fn seed(&self) -> u64 {
        self.params.sampling.seed.unwrap_or_default()
    }

    /// The request that goes on from this output. The engine reports all of that again first.
    pub fn resume(
        &self,
        prompt: Vec<TokenId>,
        scores: Vec<Scored>,
        output: Vec<SampledToken>,
    ) -> Request {
        let Self { params, keep_prefix, rules, is_open_ended } = self.clone();
        Request {
            params,
            keep_prefix,
            durable: true,
            replay: Some(Replay { rules, is_open_ended, scores, output }),
            ..Request::new(Prompt::Tokens(prompt))
        }
    }
}

/// An output token, with all that was learned from its logits.
#[derive(Debug, Clone, PartialEq)]
pub struct SampledToken {
    pub token: TokenId,
    pub scored: Option<Scored>,
    /// The share of the model's probability that a grammar removed.
    pub removed: f64,
    pub term: Option<TermPart>,
}

#[derive(Clone)]
pub struct Replay {
    pub(crate) rules: OutputRules,
    pub(crate) is_open_ended: bool,
    /// Of the prompt, from its second token.
    scores: Vec<Scored>,
    output: Vec<SampledToken>,
}

impl Replay {
    /// What so many scores and tokens take, each with `top` likeliest tokens.
    pub fn bytes_for(entries: usize, top: usize) -> u64 {
        entries as u64 * (size_of::<SampledToken>() + 16 + 8 * top) as u64
    }

    pub(crate) fn tokens(&self) -> usize {
        self.output.len()
    }

    pub(crate) fn bytes(&self, top: usize) -> u64 {
        Self::bytes_for(self.scores.len() + self.output.len(), top)
    }

    /// Whether a model with so many tokens can have given it.
    pub(crate) fn fits(&self, job: &Job, vocab: usize) -> bool {
        let scores = if job.params.prompt_logprobs { job.prompt.len() - 1 } else { 0 };
        let is_scored = self.scores.len() == scores;
        (is_scored || self.scores.len() < scores && self.output.is_empty())
            && self.output.len() <= job.max_tokens
            && self.output.iter().all(|sampled| {
                (sampled.token as usize) < vocab && sampled.scored.is_some() == job.params.logprobs
            })
    }
}

impl<B: Backend> Sequence<B> {
    /// Takes its saved output as if it had just been computed. Its KV then has that much to catch up on.
    pub fn replay(&mut self, tokenizer: &Tokenizer) -> Result<Option<FinishReason>, Failure> {
        let Some(Replay { scores, mut output, .. }) = self.job.replay.take() else {
            return Ok(None);
        };
        self.was_resumed = true;
        self.report_scores(scores);
        let is_inside = |sampled: &&SampledToken| sampled.term == Some(TermPart::Inside);
        let begun =
            output.split_off(output.len() - output.iter().rev().take_while(is_inside).count());
        if let Some(reason) = self.accept_all(output, tokenizer)? {
            return Ok(Some(reason));
        }
        if !self.is_at_a_choice() {
            return self.accept_all(begun, tokenizer);
        }
        self.begun_term = begun;
        Ok(None)
    }

    /// Takes saved tokens, and posts them.
    pub fn accept_all(
        &mut self,
        output: Vec<SampledToken>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<FinishReason>, Failure> {
        for sampled in output {
            if let Some(reason) = self.accept(sampled, tokenizer)? {
                return Ok(Some(reason));
            }
            if self.generated().is_multiple_of(EVENT_TOKENS) {
                self.post_output();
            }
        }
        self.post_output();
        Ok(None)
    }
}
