//! What the engine tells its callers: about a request, and about itself.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Activity, QueueCause, Ranking, Refusal, TermPart, ToolCallDelta};
use queuellm_base::api_error::ApiError;
use queuellm_text::TokenId;

/// A token with the model's own log-probability, before temperature, penalties and grammar.
#[derive(Debug, Clone, PartialEq)]
pub struct Scored {
    pub token: TokenId,
    pub logprob: f32,
    /// The likeliest tokens at this place, best first.
    pub top: Vec<(TokenId, f32)>,
}

/// New output. A reader that falls behind gets several passes' worth in one.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Delta {
    /// The index of the first token in the output.
    pub offset: usize,
    pub tokens: Vec<TokenId>,
    pub text: String,
    pub reasoning: String,
    /// They follow all reasoning and text. No two in a row are of one call.
    pub tool_calls: Vec<ToolCallDelta>,
    /// Characters of markup and white space around reasoning, which are in neither text.
    pub trimmed: usize,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Scored>,
    /// One for each token of a durable request.
    pub steps: Vec<Step>,
}

impl Delta {
    /// Adds the delta that follows this one.
    pub fn extend(&mut self, next: Self) {
        self.tokens.extend(next.tokens);
        self.logprobs.extend(next.logprobs);
        self.steps.extend(next.steps);
        self.text += &next.text;
        self.reasoning += &next.reasoning;
        self.trimmed += next.trimmed;
        next.tool_calls.into_iter().for_each(|piece| self.add_call(piece));
    }
}

/// What one token added to a delta's texts, so that output can be cut at any token.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Step {
    pub text_bytes: u32,
    pub reasoning_bytes: u32,
    /// Of ids, names and arguments.
    pub call_bytes: u32,
    /// The share of the model's probability that a grammar removed.
    pub removed: f64,
    pub term: Option<TermPart>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FinishReason {
    /// An end token or a stop string.
    Stop,
    Length,
    /// An end token after whole calls.
    #[serde(rename = "tool_calls")]
    ToolCalls,
}

impl FinishReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
        }
    }
}

/// The work of the passes that a request was in, shared or not. `decode_` is all after the first token.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stats {
    pub passes: u64,
    pub bytes_read: u64,
    pub prefill_seconds: f64,
    pub decode_passes: u64,
    pub decode_bytes_read: u64,
    pub decode_seconds: f64,
    /// Time that compute waited for the disk.
    pub stall_seconds: f64,
    pub queue_seconds: f64,
    pub draft_seconds: f64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    /// The part of `bytes_read` that was KV.
    pub kv_bytes_read: u64,
    /// The tokens of prompt and output whose KV a resumed request did not compute again.
    #[serde(skip_serializing_if = "super::params::is_default")]
    pub restored_tokens: u64,
    /// The rows that weighed terms or ranked candidates. Those that were guesses count as drafted too.
    #[serde(skip_serializing_if = "super::params::is_default")]
    pub lookahead_rows: u64,
    /// The routed experts that were used, the part of them that had to be read, and predicted ones
    /// that were read in vain.
    #[serde(skip_serializing_if = "super::params::is_default")]
    pub decode_expert_bytes: u64,
    #[serde(skip_serializing_if = "super::params::is_default")]
    pub decode_missed_bytes: u64,
    #[serde(skip_serializing_if = "super::params::is_default")]
    pub decode_wasted_bytes: u64,
    /// Time in which the model's disk had reads under way. Of several disks, the average.
    #[serde(skip_serializing_if = "super::params::is_default")]
    pub decode_disk_seconds: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GrammarOutcome {
    /// The text is a whole match, not a prefix of one.
    pub complete: bool,
    /// The share of the model's probability that the mask removed, averaged over the constrained tokens.
    pub mean_removed: f32,
    /// The same, at the token where it was largest.
    pub max_removed: f32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finished {
    pub reason: FinishReason,
    pub prompt_tokens: usize,
    /// Those of them that earlier requests had computed.
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub reasoning_tokens: usize,
    /// The index of the stop string that ended it, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_string: Option<usize>,
    pub grammar: Option<GrammarOutcome>,
    #[serde(skip)]
    pub ranking: Option<Arc<Ranking>>,
    pub stats: Stats,
}

/// Why an accepted request did not finish.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// Its grammar reached a dead end or a work limit.
    #[error("{0}")]
    Grammar(String),
    /// Its grammar does not compile, which there was no memory to find out sooner, or it can never
    /// fit the budget.
    #[error(transparent)]
    Refused(Refusal),
    /// It gave its place in a full queue to a caller with fewer requests.
    #[error("the queue is full, and this caller had the most requests in it")]
    Displaced,
    /// It does not fit: other requests hold the memory, it has outgrown that, or the disk is full.
    #[error("{0}")]
    Memory(String),
    /// A disk failed it, or the model's files changed. The same request may work later.
    #[error("{0}")]
    Storage(String),
    #[error("the request was ended by Cancel")]
    Cancelled,
    #[error("the engine was stopped")]
    Stopped,
    #[error("the engine's thread has died")]
    Crashed,
    #[error("{0}")]
    Engine(String),
    /// The request that a [mirror](super::Engine::mirror) follows has failed.
    #[error(transparent)]
    Mirrored(ApiError),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// Scores of prompt tokens, from index `offset` of the prompt, in bounded pieces.
    PromptScores {
        offset: usize,
        scores: Vec<Scored>,
    },
    Delta(Delta),
    /// The last event.
    Finished(Finished),
    /// The last event.
    Failed(Failure),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// `place` requests will be admitted before this one, as the queue stands.
    Queued {
        place: usize,
    },
    /// `done` prompt tokens have been through the model.
    Prefill {
        done: usize,
    },
    Decode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Progress {
    pub phase: Phase,
    /// Layers finished in the current pass.
    pub layer: usize,
    pub layers: usize,
}

/// What does not change while an engine runs.
#[derive(Debug, Clone)]
pub struct ModelInfo {
    /// What replies call it. That is never a whole path, unless the user chose it.
    pub name: String,
    /// As it was named to the engine: a path, or an id on the hub.
    pub source: String,
    pub fingerprint: String,
    pub numerics_id: String,
    pub backend: &'static str,
    /// `direct` or `buffered`.
    pub io_mode: &'static str,
    pub layers: usize,
    pub context: usize,
    pub weight_bytes: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Status {
    /// Set while the engine cannot work: it has died, its last pass failed, or its disk fails.
    pub fault: Option<String>,
    pub queued: usize,
    pub running: usize,
    pub memory_budget: u64,
    pub memory_resident: u64,
    /// Promised in the ledger, without resident weights.
    pub memory_reserved: u64,
    pub pinned_bytes: u64,
    /// KV in memory and in the spill file, with what is held for later requests.
    pub kv_resident_bytes: u64,
    pub kv_spilled_bytes: u64,
    pub passes: u64,
    pub bytes_read: u64,
    /// Bytes a second while reads were under way, recently. Zero before the first.
    pub read_rate: f64,
    /// The share of the latest pass, so far, for which compute was not held back by the disk.
    pub compute_share: Option<f64>,
    /// The most requests that have shared a pass.
    pub widest_pass: usize,
    /// Layers finished in the current pass.
    pub layer: usize,
    pub activity: Activity,
    /// Unset if the queue is empty, or waits only for the pass to end.
    pub queue_cause: Option<QueueCause>,
    pub since_last_layer: Option<Duration>,
}
