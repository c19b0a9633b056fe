//! From errors to gRPC's statuses, and back for the statuses that tonic makes itself.

use std::error::Error;
use std::sync::Arc;

use tonic::{Code, Status};

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_telemetry::observer::Outcome;

pub fn of(error: ApiError) -> Status {
    let code = match error.kind {
        Kind::Invalid | Kind::WrongMethod => Code::InvalidArgument,
        Kind::Precondition => Code::FailedPrecondition,
        Kind::OutOfRange => Code::OutOfRange,
        Kind::Unauthenticated => Code::Unauthenticated,
        Kind::Forbidden => Code::PermissionDenied,
        Kind::NotFound => Code::NotFound,
        Kind::Conflict => Code::AlreadyExists,
        Kind::Unimplemented => Code::Unimplemented,
        Kind::Cancelled => Code::Cancelled,
        Kind::TimedOut => Code::DeadlineExceeded,
        Kind::TooLarge | Kind::Busy => Code::ResourceExhausted,
        Kind::Quarantined => Code::Aborted,
        Kind::Internal => Code::Internal,
        Kind::DataLoss => Code::DataLoss,
        Kind::Storage | Kind::Unavailable => Code::Unavailable,
    };
    let mut status = Status::new(code, error.short_message());
    status.set_source(Arc::new(ApiError { message: error.short_message(), ..error }));
    status
}

/// The error that a status was made of, or one like it. `None` if the status is OK.
pub fn error_of(status: &Status) -> Option<ApiError> {
    let kind = outcome(status.code()).err()?;
    let own = status.source().and_then(|source| source.downcast_ref::<ApiError>());
    Some(own.cloned().unwrap_or_else(|| kind.error(status.message())))
}

/// What a code that was sent counts as in logs and spans.
pub fn outcome(code: Code) -> Outcome {
    Err(match code {
        Code::Ok => return Ok(()),
        Code::InvalidArgument => Kind::Invalid,
        Code::FailedPrecondition => Kind::Precondition,
        Code::OutOfRange => Kind::OutOfRange,
        Code::Unauthenticated => Kind::Unauthenticated,
        Code::PermissionDenied => Kind::Forbidden,
        Code::NotFound => Kind::NotFound,
        Code::AlreadyExists => Kind::Conflict,
        Code::Unimplemented => Kind::Unimplemented,
        Code::Cancelled => Kind::Cancelled,
        Code::DeadlineExceeded => Kind::TimedOut,
        Code::ResourceExhausted => Kind::Busy,
        Code::Aborted => Kind::Quarantined,
        Code::Internal | Code::Unknown => Kind::Internal,
        Code::DataLoss => Kind::DataLoss,
        Code::Unavailable => Kind::Unavailable,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_logged_under_its_own_name_and_sent_as_itself() {
        for code in (1..=16).map(Code::from_i32).filter(|&code| code != Code::Unknown) {
            let kind = outcome(code).unwrap_err();
            assert_eq!(of(kind.error("")).code(), code);
            assert_eq!(kind.name().replace('_', ""), format!("{code:?}").to_uppercase());
        }
    }
}
