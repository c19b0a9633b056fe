//! Classes of tokens that differ only in case, accents and white space. DeepSeek's n-gram tables hash a
//! token's class, not its id.

use std::collections::HashMap;

use tokenizers::normalizers::StripAccents;
use tokenizers::{NormalizedString, Normalizer};

use super::vocabulary::letter_of_byte;
use super::{TokenId, source};
use queuellm_base::error::Result;
use queuellm_base::memory::MIB;
use queuellm_formats::TextSource;

/// Bounds only a tokenizer of the general pipeline, which no such model has.
const LOADING_BYTES: u64 = 64 * MIB;

/// The class of each of the first `count` tokens. Classes are numbered in the order of their first tokens.
pub fn token_classes(source: &TextSource, count: usize) -> Result<Vec<u32>> {
    let (vocabulary, mut classes) = (source::vocabulary(source, LOADING_BYTES)?, HashMap::new());
    let class = |id| {
        let next = classes.len() as u32;
        *classes.entry(key(vocabulary.bytes(id))).or_insert(next)
    };
    Ok((0..count as TokenId).map(class).collect())
}

/// What the tokens of one class have in common.
fn key(bytes: &[u8]) -> String {
    let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains('\u{fffd}')) else {
        // A part of a character stands for itself, by its spelling.
        return bytes.iter().copied().map(letter_of_byte).collect();
    };
    let mut folded = NormalizedString::from(text);
    let Ok(()) = StripAccents.normalize(folded.nfkc().nfd()) else { return text.into() };
    let mut spaced = String::new();
    for letter in folded.lowercase().get().chars() {
        match letter {
            ' ' | '\t' | '\r' | '\n' if spaced.ends_with(' ') => {}
            '\t' | '\r' | '\n' => spaced.push(' '),
            _ => spaced.push(letter),
        }
    }
    match spaced.trim() {
        _ if spaced == " " => spaced,
        "" => text.into(),
        // DeepSeek's code shields a lone space with this character, and so takes any for a space.
        trimmed => trimmed.replace('\u{e000}', " "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The keys are those that llama.cpp's converter gives such tokens.
    #[test]
    fn case_accents_and_spaces_do_not_count() {
        let texts = [
            (" The", "the"),
            ("ZOË\n", "zoe"),
            ("ﬁ２", "fi2"),
            ("a \t\r\nb", "a b"),
            ("\n\n", " "),
            ("\u{a0}", " "),
            ("\u{b}", "\u{b}"),
            ("\u{301}", "\u{301}"),
            ("ΟΣ", "οσ"),
            ("\u{e000}", " "),
            ("\u{fffd}", "ï¿½"),
        ];
        texts.into_iter().for_each(|(text, expected)| assert_eq!(key(text.as_bytes()), expected));
        assert_eq!(key(b" \xe4\x80"), "Ġä\u{122}");
    }
}
