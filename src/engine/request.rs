//! What a caller asks for, and the ways in which it can be turned away.

use std::sync::Arc;

use super::{Branches, GrammarSource, Params, RankOptions, Replay, Tracked};
use queuellm_grammar::Format;
use queuellm_text::{Message, TokenId};

#[derive(Debug, Clone)]
pub enum Prompt {
    Raw(String),
    Chat(Vec<Message>),
    Tokens(Vec<TokenId>),
}

#[derive(Clone)]
pub struct Constraint {
    pub grammar: Arc<GrammarSource>,
    /// Tokens of free thinking before the answer is constrained. Zero constrains everything.
    pub thinking_budget: u32,
}

/// What is outside `prompt`, `params`, `constraint` and `rank` does not change the answer.
#[derive(Clone)]
pub struct Request {
    pub prompt: Prompt,
    pub params: Params,
    /// Keep the prompt's state on the disk, for later requests that begin the same way.
    pub keep_prefix: bool,
    /// Keep nothing of the request once it has ended.
    pub is_private: bool,
    pub constraint: Option<Constraint>,
    /// Rank candidates, which [`super::Finished::ranking`] then has, and generate nothing.
    pub rank: Option<RankOptions>,
    /// Set by [`super::Engine::submit_sharing_a_context`].
    pub branches: Option<Arc<Branches>>,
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
    /// What it is listed as. Set by [`super::Engine::observe`].
    pub tracked: Option<Arc<Tracked>>,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            params: Params::default(),
            keep_prefix: false,
            is_private: false,
            constraint: None,
            rank: None,
            branches: None,
            durable: false,
            replay: None,
            priority: 0,
            caller: String::new(),
            span: tracing::Span::none(),
            tracked: None,
        }
    }
}

impl Default for Request {
    /// With an empty prompt.
    fn default() -> Self {
        Self::new(Prompt::Tokens(Vec::new()))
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
