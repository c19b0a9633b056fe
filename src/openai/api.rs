//! The wire formats in which a request for an answer can come.

use serde_json::{Value, json};

use super::fields::{Field, Object};
use super::{ApiError, CompletionRequest, Endpoint, error_object, messages};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Completions(Endpoint),
    Responses,
    /// Anthropic's.
    Messages,
}

impl Default for Api {
    fn default() -> Self {
        Self::Completions(Endpoint::default())
    }
}

impl Api {
    pub const ALL: [Self; 5] = [
        Self::Completions(Endpoint::Chat),
        Self::Completions(Endpoint::Completion),
        Self::Completions(Endpoint::Rank),
        Self::Responses,
        Self::Messages,
    ];

    pub fn path(self) -> &'static str {
        match self {
            Self::Completions(endpoint) => endpoint.path(),
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    /// For the `url` of a batch's line, or a batch's `endpoint`. Azure's leave the version out.
    pub fn of_batch_url(url: &Field<'_>) -> Result<Self, ApiError> {
        let given = url.string()?;
        let is_named = |api: &Self| [api.path(), &api.path()["/v1".len()..]].contains(&&*given);
        let found = Self::ALL.into_iter().filter(|&api| api != Self::Messages).find(is_named);
        let known = r#""/v1/chat/completions", "/v1/completions", "/v1/rank" or "/v1/responses""#;
        found.ok_or_else(|| url.unsupported(known))
    }

    /// Makes every check that needs no model.
    pub fn parse(self, body: &str) -> Result<CompletionRequest, ApiError> {
        let body = Object::parse(body, "the body")?;
        match self {
            Self::Completions(endpoint) => CompletionRequest::read(endpoint, body),
            Self::Responses => CompletionRequest::read_responses(body),
            Self::Messages => CompletionRequest::read_messages(body),
        }
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        match self {
            Self::Messages => json!({"type": "error", "error": messages::error_object(error)}),
            Self::Completions(_) | Self::Responses => json!({"error": error_object(error)}),
        }
    }

    pub(crate) fn id_prefix(self) -> &'static str {
        match self {
            Self::Completions(Endpoint::Chat) => "chatcmpl-",
            Self::Completions(Endpoint::Completion) => "cmpl-",
            Self::Completions(Endpoint::Rank) => "rank-",
            Self::Responses => "resp_",
            Self::Messages => "msg_",
        }
    }

    /// What this format calls one of the engine's fields, where chat completions call it otherwise.
    pub(crate) fn parameter(self, field: &str) -> Option<&'static str> {
        Some(match (self, field) {
            (Self::Responses, "messages") => "input",
            (Self::Responses, "max_tokens") => "max_output_tokens",
            (Self::Responses, "reasoning_effort") => "reasoning.effort",
            (Self::Messages, "stop") => "stop_sequences",
            (Self::Messages, "thinking") => "thinking",
            (Self::Messages, "thinking_budget") => "thinking.budget_tokens",
            (Self::Messages, "reasoning_effort") => "output_config.effort",
            _ => return None,
        })
    }
}
