//! Tests through the public interface, on vocabularies made of plain data.

mod cases;
mod limits;
mod oracle;
mod properties;
#[cfg(not(target_os = "macos"))]
mod schema_memory;
mod schema_oracle;
mod schema_refusals;
mod schemas;
mod terms;

use std::sync::Arc;

use super::vocabulary::TokenKind;
use super::{Format, Grammar, GrammarError, Matcher, TokenMask, Vocabulary};
use queuellm_base::memory::{GIB, Ledger};
use queuellm_text::TokenId;

const END: TokenId = 0;
/// Tokens 1 to 6, as in SmolLM2.
const CONTROLS: [&str; 6] =
    ["<|im_start|>", "<|im_end|>", "<repo_name>", "<reponame>", "<file_sep>", "<filename>"];
const FIRST_TEXT: TokenId = 7;

/// The end token, the control tokens, and then these.
fn vocabulary_of(texts: &[impl AsRef<[u8]>]) -> Arc<Vocabulary> {
    let mut tokens = vec![(&b"<|endoftext|>"[..], TokenKind::End)];
    tokens.extend(CONTROLS.map(|name| (name.as_bytes(), TokenKind::Control)));
    tokens.extend(texts.iter().map(|text| (text.as_ref(), TokenKind::Text)));
    Vocabulary::from_tokens(tokens.into_iter(), &Ledger::new(GIB)).unwrap()
}

/// Every byte, and then these words.
fn bytes_and(words: &[&str]) -> Arc<Vocabulary> {
    let bytes = (0..=u8::MAX).map(|byte| vec![byte]);
    vocabulary_of(
        &bytes.chain(words.iter().map(|word| word.as_bytes().to_vec())).collect::<Vec<_>>(),
    )
}

fn gbnf(source: &str, vocabulary: &Arc<Vocabulary>) -> Result<Arc<Grammar>, GrammarError> {
    Grammar::compile(Format::Gbnf, source, vocabulary, &Ledger::new(GIB))
}

fn schema(source: &str, vocabulary: &Arc<Vocabulary>) -> Result<Arc<Grammar>, GrammarError> {
    Grammar::compile(Format::JsonSchema, source, vocabulary, &Ledger::new(GIB))
}

/// With tokens that span the parts of JSON.
fn json_vocabulary() -> Arc<Vocabulary> {
    bytes_and(&[
        "{\"",
        "\":",
        "\",",
        "\": \"",
        "\", \"",
        ", \"a\"",
        "a\", \"a\"",
        "[1, 1",
        ", 1",
        "1,",
        "10]",
        "a\"",
        "ab",
        "año",
        "12",
        "]}",
        "}, {",
        "  ",
        "ö",
        "a",
    ])
}

fn refusal(outcome: Result<Arc<Grammar>, GrammarError>) -> String {
    match outcome.map(drop) {
        Err(GrammarError::Invalid(message)) => message,
        other => panic!("not refused as invalid: {other:?}"),
    }
}

/// Takes the longest token each time, control tokens included.
fn tokenize(vocabulary: &Vocabulary, text: &str) -> Vec<TokenId> {
    let (mut tokens, mut rest) = (Vec::new(), text.as_bytes());
    while !rest.is_empty() {
        let longest = (1..=rest.len().min(16)).rev().find_map(|len| vocabulary.find(&rest[..len]));
        tokens.push(longest.unwrap());
        rest = &rest[vocabulary.spelling(longest.unwrap()).len()..];
    }
    tokens
}

fn after(grammar: &Arc<Grammar>, vocabulary: &Vocabulary, text: &str) -> Matcher {
    let mut matcher = grammar.matcher();
    tokenize(vocabulary, text).into_iter().for_each(|token| matcher.commit(token).unwrap());
    matcher
}

/// Also checks that masks, commits and completeness agree with one another.
fn accepts(grammar: &Arc<Grammar>, vocabulary: &Vocabulary, text: &str) -> bool {
    let mut matcher = grammar.matcher();
    for token in tokenize(vocabulary, text) {
        let allowed = matcher.mask(matcher.committed()).unwrap().allows(token);
        assert_eq!(matcher.commit(token).is_ok(), allowed, "token {token} of {text:?}");
        if !allowed {
            return false;
        }
    }
    let complete = matcher.is_complete(matcher.committed());
    assert_eq!(matcher.mask(matcher.committed()).unwrap().allows(END), complete);
    complete
}

fn allowed(mask: &TokenMask) -> Vec<TokenId> {
    (0..32 * mask.words().len() as TokenId).filter(|&token| mask.allows(token)).collect()
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// A token that the mask allows, other than the end.
    fn token(&mut self, mask: &TokenMask) -> Option<TokenId> {
        let tokens: Vec<_> = allowed(mask).into_iter().filter(|&token| token != END).collect();
        (!tokens.is_empty()).then(|| self.pick(&tokens))
    }
}

#[test]
fn grammars_are_shared_between_threads_and_matchers_move() {
    let vocabulary = bytes_and(&["()", "(("]);
    let grammar = gbnf(r#"root ::= ("(" root ")")*"#, &vocabulary).unwrap();
    std::thread::scope(|scope| {
        for depth in 1..5 {
            let mut matcher = after(&grammar, &vocabulary, &"(".repeat(depth * 50));
            let close = vocabulary.find(b")").unwrap();
            scope.spawn(move || {
                for _ in 0..depth * 50 {
                    assert!(!matcher.mask(matcher.committed()).unwrap().allows(END));
                    matcher.commit(close).unwrap();
                }
                assert!(matcher.is_complete(matcher.committed()));
            });
        }
    });
}
