//! What a caller asks for, and the ways in which it can be turned away.

use std::sync::Arc;

use super::{GrammarSource, Replay};
use queuellm_grammar::Format;
use queuellm_text::date::Date;
use queuellm_text::{Message, TokenId};

#[derive(Debug, Clone)]
pub enum Prompt {
    Raw(String),
    Chat(Vec<Message>),
    Tokens(Vec<TokenId>),
}

/// A field that is not set takes the model's default, or else the one that changes nothing.
#[derive(Debug, Clone, Default)]
pub struct SamplingOptions {
    /// Zero is greedy.
    pub temperature: Option<f32>,
    /// Zero turns it off.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    /// Applies to tokens of the prompt and the output.
    pub repetition_penalty: Option<f32>,
    /// Applies to tokens of the output.
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// Drawn at random if not set.
    pub seed: Option<u64>,
    /// The request is one of several for the same prompt, which should not all be alike.
    pub has_siblings: bool,
}

#[derive(Clone)]
pub struct Constraint {
    pub grammar: Arc<GrammarSource>,
    /// Tokens of free thinking before the answer is constrained. Zero constrains everything.
    pub thinking_budget: u32,
}

/// What applies only to a conversation.
#[derive(Debug, Clone, Default)]
pub struct ChatRequest {
    /// Switches a reasoning model's thinking. Unset, the template decides.
    pub thinking: Option<bool>,
    /// With neither of these set, a last message that is the assistant's is continued, and any other
    /// is answered.
    pub continue_final_message: Option<bool>,
    pub add_generation_prompt: Option<bool>,
    /// What the template takes for today.
    pub date: Option<Date>,
    /// Says what the answer's JSON is for, beside its schema's own descriptions.
    pub format_description: Option<String>,
}

#[derive(Clone)]
pub struct Request {
    pub prompt: Prompt,
    pub chat: ChatRequest,
    /// Zero only scores the prompt. Unset, a conversation runs to its end or to the context's.
    pub max_tokens: Option<u32>,
    pub sampling: SamplingOptions,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Report each output token's log-probability.
    pub logprobs: bool,
    /// Report this many likeliest tokens beside each scored one. Implies `logprobs`.
    pub top_logprobs: u32,
    /// Score the prompt's tokens, from the second on.
    pub prompt_logprobs: bool,
    /// Keep the prompt's state on the disk, for later requests that begin the same way.
    pub keep_prefix: bool,
    /// Keep nothing of the request once it has ended.
    pub is_private: bool,
    pub constraint: Option<Constraint>,
    /// Report what a journal needs, and keep checkpoints of the KV.
    pub durable: bool,
    /// Set by [`super::ResolvedParams::resume`].
    pub replay: Option<Replay>,
    /// Higher goes first among one caller's requests, and weighs the turns between callers.
    pub priority: i32,
    /// Callers take turns in the queue.
    pub caller: String,
    /// The span that passes link to.
    pub span: tracing::Span,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            chat: ChatRequest::default(),
            max_tokens: None,
            sampling: SamplingOptions::default(),
            stop: Vec::new(),
            ignore_eos: false,
            logprobs: false,
            top_logprobs: 0,
            prompt_logprobs: false,
            keep_prefix: false,
            is_private: false,
            constraint: None,
            durable: false,
            replay: None,
            priority: 0,
            caller: String::new(),
            span: tracing::Span::none(),
        }
    }
}

/// Why a request was not accepted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// `field` is the API's name for it, as in `sampling.top_p`. `problem` has the limit and the value.
    #[error("{field} {problem}")]
    Invalid { field: &'static str, problem: String },
    /// Its grammar does not compile. The cause has line and column.
    #[error("{1}")]
    Grammar(Format, String),
    /// It can never fit the memory budget. The message names the smallest budget that works.
    #[error("{0}")]
    TooLarge(String),
    /// The queue, or the memory for it, is full for now.
    #[error("{0}")]
    Busy(String),
    /// The engine is draining, stopped or broken.
    #[error("{0}")]
    Unavailable(String),
}
