//! Text in and out: the tokenizer, the chat template, incremental decoding and stop strings.

mod added;
mod bpe;
mod chat;
pub mod date;
mod pipeline;
mod reasoning;
mod source;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;
mod words;

pub use chat::{ChatEnding, ChatOptions, Message};
pub use reasoning::{ReasoningFamily, ThinkingMarks};
pub use source::check_tokenizer;
pub use stream::TextStream;
pub use template::Template;
pub use tokenizer::Tokenizer;

pub type TokenId = u32;
