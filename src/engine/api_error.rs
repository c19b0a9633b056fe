//! What callers are told of the engine's refusals and failures.

use super::{Failure, Refusal};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_grammar::Format;

/// The [`ApiError::code`] of a grammar that does not compile. Its `param` is `gbnf`, `json_schema` or `tools`.
pub const INVALID_GRAMMAR: &str = "invalid_grammar";
/// The code of a grammar that reached a dead end or a work limit.
pub const GRAMMAR_DEAD_END: &str = "grammar_dead_end";

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid { field, problem } if problem.contains("context of") => {
                Self::invalid(field, problem).coded("context_length_exceeded")
            }
            Refusal::Invalid { field, problem } => Self::invalid(field, problem),
            Refusal::Grammar(format, cause) => {
                let param = match format {
                    Format::Gbnf | Format::Terms | Format::DistinctTerms => "gbnf",
                    Format::JsonSchema => "json_schema",
                    Format::Tools => "tools",
                };
                Kind::Invalid.error(cause).coded(INVALID_GRAMMAR).about(param)
            }
            Refusal::TooLarge(cause) => Kind::TooLarge.error(cause),
            Refusal::Busy(cause) => Kind::Busy.error(cause),
            Refusal::Unavailable(cause) => Kind::Unavailable.error(cause),
        }
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => refusal.into(),
            Failure::Mirrored(error) => error,
            Failure::Grammar(_) => Kind::Precondition.error(failure).coded(GRAMMAR_DEAD_END),
            Failure::Displaced | Failure::Memory(_) => Kind::Busy.error(failure),
            Failure::Cancelled => Kind::Cancelled.error(failure).coded("cancelled"),
            Failure::Stopped => Kind::Unavailable.error(failure),
            Failure::Storage(_) => Kind::Storage.error(failure),
            Failure::Crashed | Failure::Engine(_) => Kind::Internal.error(failure),
        }
    }
}
