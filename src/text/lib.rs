//! Text in and out: the tokenizer, chat templates and formats, tool calls, output parsers,
//! incremental decoding and stop strings.

mod added;
mod bpe;
pub mod calls;
mod chat;
mod classes;
pub mod date;
mod format;
mod output;
mod pipeline;
mod source;
mod stream;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;
mod words;

pub use calls::{Tool, ToolCall};
pub use chat::{ChatEnding, ChatOptions, Message};
pub use classes::token_classes;
pub use format::{
    Channels, ChatFormat, ChatFormats, EFFORTS, Elements, ReasoningSyntax, SamplingAdvice, Tags,
};
pub use output::{OutputParser, Part, Reasoning, TokenOutput};
pub use source::check_tokenizer;
pub use stream::TextStream;
pub use template::Template;
pub use tokenizer::Tokenizer;

pub type TokenId = u32;
