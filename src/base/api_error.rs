//! Why a request failed. Every front end gets this one type, and maps it to its own statuses.

use std::fmt::Display;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    /// The request is well formed, but the server's grammars, policy or stored files rule it out.
    Precondition,
    OutOfRange,
    Unauthenticated,
    Forbidden,
    NotFound,
    /// Its id belongs to a different request.
    Conflict,
    WrongMethod,
    Unimplemented,
    Cancelled,
    TimedOut,
    /// It can never fit a limit or the memory budget.
    TooLarge,
    /// The queue, the memory or the disk is full, for now.
    Busy,
    /// It has crashed the server too often to be tried again.
    Quarantined,
    Internal,
    /// A file that holds it is damaged.
    DataLoss,
    /// A disk failed, or the model's files changed. The same request may work later.
    Storage,
    /// The server is starting or stopping.
    Unavailable,
}

impl Kind {
    /// What logs, spans and metrics call it for every front end: the name of its gRPC code.
    pub fn name(self) -> &'static str {
        match self {
            Self::Invalid | Self::WrongMethod => "INVALID_ARGUMENT",
            Self::Precondition => "FAILED_PRECONDITION",
            Self::OutOfRange => "OUT_OF_RANGE",
            Self::Unauthenticated => "UNAUTHENTICATED",
            Self::Forbidden => "PERMISSION_DENIED",
            Self::NotFound => "NOT_FOUND",
            Self::Conflict => "ALREADY_EXISTS",
            Self::Unimplemented => "UNIMPLEMENTED",
            Self::Cancelled => "CANCELLED",
            Self::TimedOut => "DEADLINE_EXCEEDED",
            Self::TooLarge | Self::Busy => "RESOURCE_EXHAUSTED",
            Self::Quarantined => "ABORTED",
            Self::Internal => "INTERNAL",
            Self::DataLoss => "DATA_LOSS",
            Self::Storage | Self::Unavailable => "UNAVAILABLE",
        }
    }

    /// Whether the server failed at work that it had taken on, so that its operator should know.
    pub fn is_fault(self) -> bool {
        matches!(self, Self::Internal | Self::DataLoss | Self::Storage)
    }

    pub fn error(self, message: impl Display) -> ApiError {
        ApiError { kind: self, code: None, param: None, message: message.to_string() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub kind: Kind,
    /// A cause that is narrower than the kind, as in `context_length_exceeded`.
    pub code: Option<&'static str>,
    /// The parameter at fault, as in `messages[2].role`.
    pub param: Option<String>,
    pub message: String,
}

impl ApiError {
    /// The message is the parameter's name, followed by `problem`.
    pub fn invalid(param: &str, problem: impl Display) -> Self {
        Kind::Invalid.error(format_args!("{param} {problem}")).about(param)
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Gives the parameter the name that a wire format has for it, in the message too.
    pub fn rename_param(mut self, rename: impl FnOnce(&str) -> String) -> Self {
        let Some(old) = self.param.take() else { return self };
        let new = rename(&old);
        if self.message.strip_prefix(&old).is_some_and(|rest| rest.starts_with(' ')) {
            self.message.replace_range(..old.len(), &new);
        }
        Self { param: Some(new), ..self }
    }

    /// The message, cut to fit gRPC's metadata and a journal's line. Clients refuse metadata over
    /// 8 KiB, and percent-encoding can triple a message.
    pub fn short_message(&self) -> String {
        let end = self.message.floor_char_boundary(SHORT_MESSAGE_BYTES);
        format!("{}{}", &self.message[..end], if end < self.message.len() { "..." } else { "" })
    }
}

const SHORT_MESSAGE_BYTES: usize = 2000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let cut = Kind::Internal.error("€".repeat(1000)).short_message();
        assert_eq!(cut, "€".repeat(SHORT_MESSAGE_BYTES / 3) + "...");
    }

    #[test]
    fn a_parameter_is_renamed_only_where_the_message_names_it() {
        let renamed = |error: ApiError| error.rename_param(|name| format!("request.{name}"));
        let expected = ApiError::invalid("request.stop", "is bad");
        assert_eq!(renamed(ApiError::invalid("stop", "is bad")), expected);
        let other = Kind::Invalid.error("stopped");
        assert_eq!(renamed(other.clone().about("stop")), other.clone().about("request.stop"));
        assert_eq!(renamed(other.clone()), other);
    }
}
