//! `tiktoken.model`, as Kimi's models ship it: a line for each token, with its bytes in Base64 and its id.
//!
//! The file has no pre-tokenizer and no control tokens. Those are in the Python class that the folder names.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{Encoder, TokenizerSpec, Usage, define_added, pre_tokenizers};
use crate::TokenId;
use crate::added::AddedToken;
use crate::bpe::{Bpe, Ranks};
use crate::vocabulary::{Alphabet, Vocabulary};
use crate::words::Words;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::quoted;

/// The one class whose pre-tokenizer is known.
const CLASS: &str = "TikTokenTokenizer";
/// So many control tokens follow the file's tokens.
const RESERVED: usize = 256;

/// `class` and `named`, the control tokens that have names, are from `tokenizer_config.json`.
pub fn definition(
    file: &str,
    class: Option<&str>,
    named: Vec<AddedToken>,
) -> Result<TokenizerSpec> {
    if class != Some(CLASS) {
        return Err(bad_input!(
            "its pre-tokenizer is unknown, because tokenizer_class is {} and not {CLASS}; put the \
             model's tokenizer.json beside it",
            quoted(class.unwrap_or_default())
        ));
    }
    let lines = || (1..).zip(file.lines()).filter(|(_, line)| !line.is_empty());
    let count = lines().count();
    let mut vocabulary = Vocabulary::new(Alphabet::ByteLevel, count + RESERVED + named.len());
    for (number, line) in lines() {
        let token = line.split_once(' ').and_then(|(bytes, id)| {
            Some((STANDARD.decode(bytes).ok()?, id.parse::<TokenId>().ok()?))
        });
        let (bytes, id) =
            token.ok_or_else(|| bad_input!("line {number} is not a token in Base64 and its id"))?;
        vocabulary.define_bytes(id, &bytes)?;
    }
    vocabulary.index();
    if let Some(byte) = (0..=u8::MAX).find(|&byte| vocabulary.byte_token(byte).is_none()) {
        return Err(bad_input!("it has no token for the byte {byte:#04x}; is it cut short?"));
    }

    let reserved = (count as TokenId..).take(RESERVED);
    let unnamed = Vec::from_iter(reserved.filter(|&id| named.iter().all(|token| token.id != id)));
    let unnamed = unnamed.into_iter().map(|id| (id, format!("<|reserved_token_{id}|>")));
    let added = named.into_iter().map(|token| (token.id, token.content)).chain(unnamed);
    let added = Vec::from_iter(added.map(|(id, content)| AddedToken {
        id,
        content,
        special: true,
        ..Default::default()
    }));
    define_added(&mut vocabulary, &added)?;

    let mut words = Words::default();
    words.add_rule(pre_tokenizers::KIMI, true)?;
    let bpe = Bpe { ranks: Ranks::Ids, whole_words: true, unknown: None };
    Ok(TokenizerSpec {
        vocabulary,
        added,
        encoder: Encoder::Bpe(words, bpe),
        usage: Usage::default(),
    })
}
