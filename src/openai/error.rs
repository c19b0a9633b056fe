//! Errors as OpenAI's clients expect them.

use serde_json::{Value, json};

use queuellm_base::api_error::{ApiError, Kind};

/// The HTTP status, the error's `type`, and its `code` where there is no closer one.
fn describe(kind: Kind) -> (u16, &'static str, &'static str) {
    const REQUEST: &str = "invalid_request_error";
    const SERVER: &str = "server_error";
    match kind {
        Kind::Invalid | Kind::Precondition | Kind::OutOfRange | Kind::Cancelled => {
            (400, REQUEST, "invalid_value")
        }
        Kind::Unauthenticated => (401, "authentication_error", "invalid_api_key"),
        Kind::Forbidden => (403, "permission_error", "forbidden"),
        Kind::NotFound => (404, REQUEST, "not_found"),
        Kind::WrongMethod => (405, REQUEST, "method_not_allowed"),
        Kind::TimedOut => (408, REQUEST, "timeout"),
        Kind::Conflict => (409, REQUEST, "conflict"),
        Kind::TooLarge => (413, REQUEST, "request_too_large"),
        Kind::Busy => (429, "rate_limit_error", "no_room"),
        Kind::Internal | Kind::DataLoss | Kind::Quarantined => (500, SERVER, "internal_error"),
        Kind::Unimplemented => (501, SERVER, "not_implemented"),
        Kind::Storage | Kind::Unavailable => (503, SERVER, "unavailable"),
    }
}

pub fn http_status(kind: Kind) -> u16 {
    describe(kind).0
}

/// What goes under the key `error`.
pub fn error_object(error: &ApiError) -> Value {
    let (_, class, code) = describe(error.kind);
    let code = error.code.unwrap_or(code);
    json!({"message": error.message, "type": class, "param": error.param, "code": code})
}
