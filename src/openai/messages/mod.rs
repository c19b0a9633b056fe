//! Anthropic's `/v1/messages`.

mod request;
mod response;

pub use self::response::{error_object, events, first_event, last_events, whole};
