//! Text in and out: the tokenizer, the chat template, incremental decoding and stop strings.

mod added;
mod bpe;
mod chat;
mod source;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;
mod words;

pub use stream::TextStream;
#[cfg(any(test, fuzzing))]
pub use template::Template;
pub use tokenizer::Tokenizer;

pub type TokenId = u32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    pub role: String,
    pub content: String,
}

/// The tokens around a reasoning model's thinking.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ThinkingMarks {
    pub open: TokenId,
    pub close: TokenId,
}

const THINKING_MARKS: [&str; 2] = ["<think>", "</think>"];
