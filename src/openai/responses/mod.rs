//! OpenAI's `/v1/responses`, without its stored state.

mod request;
mod response;

pub use self::response::{events, failure_events, first_events, last_event, whole};

/// Begins the `encrypted_content` of our reasoning. The rest is plain text: the field is only the way
/// by which clients send reasoning back.
const REASONING_TAG: &str = "text:";
