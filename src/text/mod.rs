//! Text in and out: the tokenizer, the chat template, incremental decoding and stop strings.

use crate::checkpoint::TextSource;
use crate::error::Result;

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

pub struct Tokenizer {}

impl Tokenizer {
    pub fn load(source: TextSource) -> Result<Self> {
        todo!()
    }
    /// One more than the highest id.
    pub fn vocab_size(&self) -> usize {
        todo!()
    }
    /// Raw text, in which control tokens count as such, with exactly one BOS if the model uses one.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<TokenId>> {
        todo!()
    }
    /// A conversation through the model's template, ready for the reply. Content stays text.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<TokenId>> {
        todo!()
    }
    /// Text that continues other text: no BOS, no added space, no control tokens.
    pub fn encode_fragment(&self, text: &str) -> Result<Vec<TokenId>> {
        todo!()
    }
    /// An upper bound on the memory that encoding this much text takes while it runs.
    pub fn encoding_bytes(&self, text_bytes: usize) -> u64 {
        todo!()
    }
    /// The bytes that a token stands for; a control token's spelling; nothing for an unknown id.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        todo!()
    }
    /// True for special tokens, thinking marks, and ids that the tokenizer does not have.
    pub fn is_control(&self, token: TokenId) -> bool {
        todo!()
    }
    /// Every token that ends a text or a turn.
    pub fn end_tokens(&self) -> &[TokenId] {
        todo!()
    }
    pub fn thinking_marks(&self) -> Option<ThinkingMarks> {
        todo!()
    }
    /// SentencePiece puts a space before a text, which is not part of a reply.
    pub fn adds_leading_space(&self) -> bool {
        todo!()
    }
}

/// Turns a stream of bytes into whole UTF-8, holding back what may begin a stop string.
pub struct TextStream {}

impl TextStream {
    pub fn new(stops: &[String]) -> Self {
        todo!()
    }
    /// Appends to `text` what is now certain. True once a stop string has appeared; it is left out.
    pub fn push(&mut self, bytes: &[u8], text: &mut String) -> bool {
        todo!()
    }
    /// Appends what was held back. An unfinished character becomes U+FFFD.
    pub fn finish(&mut self, text: &mut String) {
        todo!()
    }
}
