//! Reads a tokenizer from wherever a checkpoint keeps it, into one form.

mod folder;
mod general;
mod gguf;
mod json;
mod pre_tokenizers;
mod published;
mod sentencepiece;
#[cfg(test)]
mod tests;
mod tiktoken;

use super::TokenId;
use super::added::{AddedToken, has_control_spelling};
use super::bpe::Bpe;
use super::pipeline::Pipeline;
use super::vocabulary::Vocabulary;
use super::words::Words;
use queuellm_base::error::Result;
use queuellm_formats::TextSource;

pub struct TokenizerSpec {
    pub vocabulary: Vocabulary,
    pub added: Vec<AddedToken>,
    pub encoder: Encoder,
    pub usage: Usage,
}

/// What turns the text between added tokens into ids.
pub enum Encoder {
    Bpe(Words, Bpe),
    Pipeline(Box<Pipeline>),
}

/// How the model expects its tokens to be used.
#[derive(Default)]
pub struct Usage {
    /// Set only if every text starts with it.
    pub bos: Option<TokenId>,
    pub end_tokens: Vec<TokenId>,
    pub template: Option<String>,
    /// The template's variables, such as `bos_token`.
    pub template_tokens: Vec<(&'static str, String)>,
}

pub struct Options {
    /// The memory that loading may take.
    pub free_bytes: u64,
    /// Added tokens with these spellings are control tokens, whatever the files say.
    pub controls: Vec<&'static str>,
}

pub fn definition(source: &TextSource, options: &Options) -> Result<TokenizerSpec> {
    let mut definition = match source {
        TextSource::Folder(path) => folder::definition(path, options),
        TextSource::Gguf(metadata) => gguf::definition(metadata),
    }?;
    for token in &mut definition.added {
        if !token.is_control() && options.controls.contains(&token.content.as_str()) {
            token.special = true;
            definition.vocabulary.define_added(token.id, &token.content, true)?;
        }
    }
    Ok(definition)
}

/// Refuses a tokenizer that cannot be read.
pub fn check_tokenizer(source: &TextSource) -> Result<()> {
    definition(source, &Options { free_bytes: u64::MAX, controls: Vec::new() }).map(drop)
}

/// The tokens alone, without merges, patterns or template.
pub fn vocabulary(source: &TextSource, free_bytes: u64) -> Result<Vocabulary> {
    let options = Options { free_bytes, controls: Vec::new() };
    match source {
        TextSource::Folder(path) => folder::vocabulary(path, &options),
        TextSource::Gguf(metadata) => gguf::vocabulary(metadata),
    }
}

/// Above every id of a sound `tokenizer.json`. No entry of a large vocabulary is under eight bytes.
fn id_limit(json: &str) -> usize {
    json.len() / 8 + (1 << 18)
}

/// SentencePiece's numbers for the types of token, which GGUF shares.
mod token_type {
    pub const NORMAL: i64 = 1;
    pub const UNKNOWN: i64 = 2;
    pub const CONTROL: i64 = 3;
    pub const USER_DEFINED: i64 = 4;
    pub const UNUSED: i64 = 5;
}

/// Defines tokens that come as a list of spellings and types, and returns the added ones.
fn define_typed<'a>(
    vocabulary: &mut Vocabulary,
    tokens: impl Iterator<Item = (&'a str, i64)>,
) -> Result<Vec<AddedToken>> {
    let mut added = Vec::new();
    for (id, (spelling, ty)) in (0..).zip(tokens) {
        vocabulary.define(id, if ty == token_type::UNUSED { "" } else { spelling })?;
        let special = matches!(ty, token_type::UNKNOWN | token_type::CONTROL);
        if special || ty == token_type::USER_DEFINED || has_control_spelling(spelling) {
            added.push(AddedToken { id, content: spelling.into(), special, ..Default::default() });
        }
    }
    Ok(added)
}

/// Added tokens overrule the merge model's, so they come after its merges have been resolved.
fn define_added(vocabulary: &mut Vocabulary, added: &[AddedToken]) -> Result<()> {
    added
        .iter()
        .try_for_each(|token| vocabulary.define_added(token.id, &token.content, token.is_control()))
}
