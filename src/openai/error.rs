//! Errors as OpenAI's clients expect them.

use std::fmt::Display;

use serde_json::{Value, json};

use queuellm_engine::{Failure, Refusal};
use queuellm_grammar::Format;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    WrongMethod,
    TimedOut,
    TooLarge,
    /// There is no room now, and there may be later.
    Busy,
    Internal,
    Unavailable,
}

impl Kind {
    pub fn status(self) -> u16 {
        self.describe().0
    }

    /// The HTTP status, the error's `type`, and its `code` where there is no closer one.
    fn describe(self) -> (u16, &'static str, &'static str) {
        const REQUEST: &str = "invalid_request_error";
        match self {
            Self::Invalid => (400, REQUEST, "invalid_value"),
            Self::Unauthenticated => (401, "authentication_error", "invalid_api_key"),
            Self::Forbidden => (403, "permission_error", "forbidden"),
            Self::NotFound => (404, REQUEST, "not_found"),
            Self::WrongMethod => (405, REQUEST, "method_not_allowed"),
            Self::TimedOut => (408, REQUEST, "timeout"),
            Self::TooLarge => (413, REQUEST, "request_too_large"),
            Self::Busy => (429, "rate_limit_error", "no_room"),
            Self::Internal => (500, "server_error", "internal_error"),
            Self::Unavailable => (503, "server_error", "unavailable"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: Kind,
    pub code: &'static str,
    /// The parameter at fault, as in `messages[2].role`.
    pub param: Option<String>,
    pub message: String,
}

impl ApiError {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Self { kind, code: kind.describe().2, param: None, message: message.to_string() }
    }

    /// `problem` goes on from the parameter's name.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Self::new(Kind::Invalid, format_args!("{param} {problem}")).about(param)
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    /// `name` gives the parameter that stands for one of the engine's fields.
    pub(crate) fn of_refusal(
        refusal: Refusal,
        name: impl Fn(&'static str) -> &'static str,
    ) -> Self {
        match refusal {
            Refusal::Invalid { field, problem } if problem.contains("context of") => {
                Self::invalid(name(field), problem).coded("context_length_exceeded")
            }
            Refusal::Invalid { field, problem } => Self::invalid(name(field), problem),
            Refusal::Grammar(format, cause) => {
                let param = if format == Format::Gbnf { "grammar" } else { "response_format" };
                let message = format_args!("{param}: {cause}");
                Self::new(Kind::Invalid, message).coded("invalid_grammar").about(param)
            }
            Refusal::TooLarge(cause) => Self::new(Kind::TooLarge, cause),
            Refusal::Busy(cause) => Self::new(Kind::Busy, cause),
            Refusal::Unavailable(cause) => Self::new(Kind::Unavailable, cause),
        }
    }

    /// What goes under the key `error`.
    pub fn object(&self) -> Value {
        let class = self.kind.describe().1;
        json!({"message": self.message, "type": class, "param": self.param, "code": self.code})
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => Self::of_refusal(refusal, |field| field),
            Failure::Grammar(_) => Self::new(Kind::Invalid, failure).coded("grammar_dead_end"),
            Failure::Displaced | Failure::Memory(_) => Self::new(Kind::Busy, failure),
            Failure::Stopped | Failure::Storage(_) => Self::new(Kind::Unavailable, failure),
            Failure::Crashed | Failure::Engine(_) => Self::new(Kind::Internal, failure),
        }
    }
}
