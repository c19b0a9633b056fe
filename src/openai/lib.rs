//! OpenAI's formats and Anthropic's, mapped onto the engine once, for `batch` and for the HTTP front end.
//!
//! A body becomes a [`CompletionRequest`], which is one request of the engine's for each choice. An [`Answer`]
//! gathers their events, and writes them whole, as chunks, or as an [`EventStream`].

mod answer;
mod api;
mod batches;
mod choice;
mod contexts;
mod error;
mod fields;
mod grammars;
mod hash;
mod items;
mod json;
mod logprobs;
mod messages;
mod parameters;
mod prompts;
mod rank;
mod request;
mod responses;
mod structured;
#[cfg(test)]
mod tests;
mod tokens;
pub mod tools;
mod turns;

pub use answer::{Answer, unix_time};
pub use api::Api;
pub use batches::BatchRequest;
pub use error::{error_object, http_status};
pub use fields::Object;
pub use grammars::GrammarChoice;
pub use items::EventStream;
pub use json::Json;
pub use request::{CompletionRequest, Endpoint, MAX_CHOICES};
pub use tokens::{Detokenize, Tokenize};

use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::model_name::name_of_path;

/// Whether a request's `model` means the model called `name`: all of that, its last part, or what
/// replies call it.
pub fn names_model(given: &str, name: &str) -> bool {
    let last = name.trim_end_matches('/').rsplit('/').next().unwrap_or(name);
    let short = name_of_path(name.as_ref());
    let spellings =
        [name, name.trim_end_matches('/'), last, last.trim_end_matches(".gguf"), &short];
    spellings.iter().any(|spelling| spelling.eq_ignore_ascii_case(given))
}
