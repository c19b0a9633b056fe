//! The pre-tokenizers that GGUF knows only by name, as their models' tokenizer.json define them.

use crate::words::GPT2_WORDS;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::quoted;

pub struct NamedPreTokenizer {
    names: &'static [&'static str],
    pub patterns: &'static [&'static str],
    pub nfc: bool,
    /// A word that is a token is taken whole.
    pub whole_words: bool,
    /// Merges follow the ids, as in tiktoken, and the file need not list them.
    pub merges_by_id: bool,
    /// Texts start with BOS, unless the file says otherwise.
    pub adds_bos: bool,
}

pub const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const KIMI: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_V3: &str = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DEEPSEEK_SCRIPTS: &str = r"[\x{4E00}-\x{9FA5}\x{800}-\x{4E00}\x{AC00}-\x{D7FF}]+";
/// The original lists cased letters range by range. These are the ones that it leaves out.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2F}",
    r"\x{A790}-\x{A7FF}\x{AB30}-\x{AB6F}\x{10570}-\x{105BF}\x{10D00}-\x{10DFF}\x{16E00}-\x{1DFFF}]]+",
);

const fn rules(
    names: &'static [&'static str],
    patterns: &'static [&'static str],
) -> NamedPreTokenizer {
    NamedPreTokenizer {
        names,
        patterns,
        nfc: false,
        whole_words: false,
        merges_by_id: false,
        adds_bos: false,
    }
}

const KNOWN: &[NamedPreTokenizer] = &[
    rules(&["default", "gpt-2", "phi-2"], &[GPT2_WORDS]),
    NamedPreTokenizer { nfc: true, ..rules(&["olmo", "mpt"], &[GPT2_WORDS]) },
    rules(&["smollm", "starcoder", "refact", "command-r", "minerva-7b"], &[r"\p{N}", GPT2_WORDS]),
    NamedPreTokenizer {
        whole_words: true,
        adds_bos: true,
        ..rules(&["llama3", "llama-v3", "llama-bpe", "falcon3"], &[LLAMA3])
    },
    rules(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    NamedPreTokenizer { whole_words: true, ..rules(&["glm4", "glm5"], &[LLAMA3]) },
    NamedPreTokenizer {
        whole_words: true,
        adds_bos: true,
        ..rules(&["tekken", "pixtral"], &[TEKKEN])
    },
    rules(&["gpt-4o", "llama4"], &[GPT4O]),
    NamedPreTokenizer { nfc: true, ..rules(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    NamedPreTokenizer { nfc: true, ..rules(&["qwen35"], &[QWEN35]) },
    NamedPreTokenizer { nfc: true, ..rules(&["minimax-m2"], &[GPT4O]) },
    NamedPreTokenizer { whole_words: true, merges_by_id: true, ..rules(&["kimi-k2"], &[KIMI]) },
    rules(&["stablelm2"], &[QWEN2]),
    rules(
        &["deepseek-v3", "joyai-llm"],
        &[r"\p{N}{1,3}", r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+", DEEPSEEK_V3],
    ),
    rules(
        &["deepseek-llm"],
        &[
            r"[\r\n]",
            DEEPSEEK_LETTERS,
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
            r"\s+$",
            DEEPSEEK_SCRIPTS,
            r"\p{N}",
        ],
    ),
    rules(
        &["deepseek-coder"],
        &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, r"\p{N}"],
    ),
];

pub fn named(name: &str) -> Result<&'static NamedPreTokenizer> {
    KNOWN.iter().find(|rules| rules.names.contains(&name)).ok_or_else(|| {
        let names: Vec<_> = KNOWN.iter().flat_map(|rules| rules.names).copied().collect();
        bad_input!(
            "pre-tokenizer {} is not supported (these are: {})",
            quoted(name),
            names.join(", ")
        )
    })
}

#[test]
fn every_pattern_compiles() {
    for pattern in KNOWN.iter().flat_map(|rules| rules.patterns) {
        assert_eq!(crate::words::Words::default().add_rule(pattern, true), Ok(()));
    }
}

#[test]
fn deepseek_v2_counts_only_some_cased_letters_as_letters() {
    let letters = tokenizers::utils::SysRegex::new(DEEPSEEK_LETTERS).unwrap();
    let text = "aЖԱա𝑥ωⴀ𐐀";
    let found: Vec<_> = letters.find_iter(text).map(|(start, end)| &text[start..end]).collect();
    assert_eq!(found, ["aЖԱ", "ω", "𐐀"]);
}
