//! The names and ids that callers give, or that the server makes for them.

use std::hash::{BuildHasher, RandomState};

use queuellm_base::api_error::ApiError;

const DEFAULT_GRAMMAR: &str = "terms";
pub const MAX_NAME_BYTES: usize = 128;

/// Checks a name or an id, which will appear in logs, traces and stored files.
pub fn check_name(field: &str, name: &str) -> Result<(), ApiError> {
    let problem = if name.len() > MAX_NAME_BYTES {
        format!("must be at most {MAX_NAME_BYTES} bytes, but is {}", name.len())
    } else if name.chars().any(char::is_control) {
        format!("must have no control characters, but is {name:?}")
    } else {
        return Ok(());
    };
    Err(ApiError::invalid(field, problem))
}

pub fn grammar_name(field: &str, name: String) -> Result<String, ApiError> {
    check_name(field, &name)?;
    Ok(if name.is_empty() { DEFAULT_GRAMMAR.to_owned() } else { name })
}

pub fn random_id() -> String {
    let keys = RandomState::new();
    format!("{:016x}{:016x}", keys.hash_one(0), keys.hash_one(1))
}
