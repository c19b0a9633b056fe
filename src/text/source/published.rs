//! Published byte-level vocabularies, for files that omit their pre-tokenizer or have a wrong one.
//!
//! The ids were read from the vocabularies in llama.cpp's `models/`, from mistral-common's
//! `tekken_240911.json`, and from SmolLM2's `tokenizer.json`.

use crate::TokenId;
use crate::vocabulary::Vocabulary;

pub struct Published {
    /// GGUF's name for the pre-tokenizer that the vocabulary was trained with.
    pub pre_tokenizer: &'static str,
    pub adds_bos: bool,
    /// Ordinary tokens from its start, middle and end. Fine-tunes rename only special tokens, and
    /// add theirs after these.
    pub landmarks: [(TokenId, &'static str); 3],
}

const fn published(
    pre_tokenizer: &'static str,
    adds_bos: bool,
    landmarks: [(TokenId, &'static str); 3],
) -> Published {
    Published { pre_tokenizer, adds_bos, landmarks }
}

pub const TEKKEN: Published =
    published("tekken", true, [(16383, "emory"), (65534, "ombie"), (131067, " vaxt")]);

#[rustfmt::skip]
pub const ALL: &[Published] = &[
    published("llama-bpe", true, [(15998, " brush"), (63998, "Suit"), (127988, " paramet")]),
    published("qwen2", false, [(18955, "orts"), (75821, " Vanguard"), (143934, " noktas")]),
    published("deepseek-llm", true, [(12499, "angers"), (49999, " confirming"), (99998, " fatalities")]),
    published("deepseek-coder", true, [(3999, "itude"), (15999, " consequences"), (31999, " Shan")]),
    published("command-r", true, [(31874, " mulai"), (127499, " menganggap"), (254998, " Fanfare")]),
    published("smollm", false, [(6143, " attend"), (24575, " articulate"), (49151, "ectable")]),
    published("starcoder", false, [(6141, "Execution"), (24572, " tuples"), (49148, "Wasm")]),
    published("refact", false, [(6143, "Agent"), (24575, "neighbors"), (49151, "getOptions")]),
    published("mpt", false, [(6281, " stories"), (25126, " bureauc"), (50253, " Outcomes")]),
    published("gpt-2", false, [(6281, "geon"), (25127, " seaf"), (50255, " gazed")]),
    TEKKEN,
];

impl Published {
    pub fn matches(&self, vocabulary: &Vocabulary) -> bool {
        self.landmarks.iter().all(|&(id, text)| vocabulary.bytes(id) == text.as_bytes())
    }
}

pub fn recognise(vocabulary: &Vocabulary) -> Option<&'static Published> {
    ALL.iter().find(|published| published.matches(vocabulary))
}
