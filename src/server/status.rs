//! Which gRPC status each kind of failure gets.

use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};

use tonic::{Code, Status};

use super::registry::RegistryError;
use queuellm_engine::{Failure, Refusal};
use queuellm_grammar::GrammarError;
use queuellm_journal::{JournalError, Problem};

/// Clients refuse metadata over 8 KiB, and percent-encoding can triple a message.
const MAX_MESSAGE_BYTES: usize = 2000;

pub fn status(code: Code, mut message: String) -> Status {
    if message.len() > MAX_MESSAGE_BYTES {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        message.push_str("...");
    }
    Status::new(code, message)
}

/// `prefix` is the path to the request's fields in the caller's message.
pub fn of_refusal(refusal: &Refusal, prefix: &str) -> Status {
    let (code, prefix) = match refusal {
        // This one belongs to ConstrainRequest itself.
        Refusal::Invalid { field: "thinking_budget", .. } => (Code::InvalidArgument, ""),
        Refusal::Invalid { .. } => (Code::InvalidArgument, prefix),
        Refusal::Grammar(..) => (Code::InvalidArgument, ""),
        Refusal::TooLarge(_) | Refusal::Busy(_) => (Code::ResourceExhausted, ""),
        Refusal::Unavailable(_) => (Code::Unavailable, ""),
    };
    status(code, format!("{prefix}{refusal}"))
}

pub fn of_failure(failure: &Failure) -> Status {
    let code = match failure {
        Failure::Refused(refusal) => return of_refusal(refusal, ""),
        Failure::Grammar(_) => Code::FailedPrecondition,
        Failure::Displaced | Failure::Memory(_) => Code::ResourceExhausted,
        Failure::Stopped | Failure::Storage(_) => Code::Unavailable,
        Failure::Crashed | Failure::Engine(_) => Code::Internal,
    };
    status(code, failure.to_string())
}

pub fn of_registry(error: &RegistryError) -> Status {
    let code = match error {
        RegistryError::Grammar(_, GrammarError::Memory(_)) | RegistryError::Full(_) => {
            Code::ResourceExhausted
        }
        RegistryError::Grammar(..) => Code::InvalidArgument,
        RegistryError::NotFound(_) => Code::NotFound,
        RegistryError::Preloaded(_) => Code::FailedPrecondition,
        RegistryError::Store(error) if error.is_newer() => Code::FailedPrecondition,
        RegistryError::Store(_) => Code::Internal,
    };
    status(code, error.to_string())
}

pub fn of_journal(error: &JournalError) -> Status {
    let code = match &error.problem {
        Problem::Io(cause)
            if matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge) =>
        {
            Code::ResourceExhausted
        }
        Problem::Io(_) => Code::Internal,
        Problem::Damaged(_) => Code::DataLoss,
        Problem::Newer(_) => Code::FailedPrecondition,
        Problem::Taken => Code::Unavailable,
    };
    status(code, format!("the request's journal, {error}"))
}

/// The code as gRPC's documents and the semantic conventions spell it.
pub fn name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}

/// The codes for which the semantic conventions mark a server's span as an error.
pub fn is_server_error(code: Code) -> bool {
    use Code::{DataLoss, DeadlineExceeded, Internal, Unavailable, Unimplemented, Unknown};
    matches!(code, Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let cut = status(Code::Internal, "€".repeat(1000));
        assert_eq!(cut.message(), "€".repeat(MAX_MESSAGE_BYTES / 3) + "...");
    }
}
