//! The corpus of grammars and texts, and the rules about tokens.

use serde::Deserialize;

use super::*;

#[derive(Deserialize)]
struct Case {
    name: String,
    gbnf: String,
    #[serde(default)]
    accept: Vec<String>,
    #[serde(default)]
    reject: Vec<String>,
    error: Option<String>,
}

fn corpus() -> Vec<Case> {
    serde_json::from_str(include_str!("../../../integration/data/grammar-cases.json")).unwrap()
}

#[test]
fn the_corpus_holds_byte_by_byte_and_with_tokens_that_span_terms() {
    let spanning =
        ["cell", "l, c", ", ", "ing", "aa", "ab", " and ", "n+", "e.", " p", "東", "ed f"];
    for vocabulary in [bytes_and(&[]), bytes_and(&spanning)] {
        for case in corpus().iter().filter(|case| case.error.is_none()) {
            let grammar = gbnf(&case.gbnf, &vocabulary).expect(&case.name);
            for text in &case.accept {
                assert!(accepts(&grammar, &vocabulary, text), "{}: {text:?}", case.name);
            }
            for text in &case.reject {
                assert!(!accepts(&grammar, &vocabulary, text), "{}: {text:?}", case.name);
            }
        }
    }
}

#[test]
fn the_corpus_errors_have_line_column_and_cause() {
    let expected = [
        ("left-recursion", "line 2, column 10: left recursion: rule path"),
        ("empty-file", "line 1, column 1: there is no rule named root"),
        ("missing-root", "line 1, column 1: there is no rule named root"),
        ("undefined-rule", "line 1, column 14: undefined rule trem"),
        ("unterminated-literal", "line 2, column 7: unclosed quote"),
        ("unclosed-group", "line 1, column 10: unclosed ("),
        ("unknown-escape", "line 1, column 11: unknown escape \\d"),
        ("reversed-bounds", "line 1, column 13: the bounds {3,1} are reversed"),
        ("missing-lower-bound", "line 1, column 14: expected a number"),
        ("nothing-to-repeat", "line 1, column 10: a repeat (*, +, ? or {}) with nothing before"),
        ("single-quotes", "line 1, column 10: unexpected character '"),
        ("sequence-continued-on-next-line", "line 2, column 3: expected a rule name"),
        ("wrong-operator", "line 1, column 6: unexpected character =; a rule is defined with ::="),
        ("reversed-token-range", "line 1, column 12: the token range 9-4 is reversed"),
    ];
    let vocabulary = bytes_and(&[]);
    for case in corpus().iter().filter(|case| case.error.is_some()) {
        let (_, start) = expected.iter().find(|(name, _)| *name == case.name).expect(&case.name);
        let message = refusal(gbnf(&case.gbnf, &vocabulary));
        assert!(message.starts_with(start), "{}: {message}", case.name);
    }
}

#[test]
fn other_faults_are_named() {
    let vocabulary = bytes_and(&[]);
    for (source, cause) in [
        (r#"root ::= "a" root"#, "matches nothing"),
        (r"root ::= [^\x00-\U0010FFFF]", "matches nothing"),
        (r#"root ::= "x"? ("" | "y") root "a" | "b""#, "left recursion"),
        (r#"root ::= "\uD800""#, "U+D800 is not a character"),
        (r#"root ::= "\x4""#, "needs 2 hexadecimal digits"),
        ("root ::= [z-a]", "z-a is reversed"),
        ("root ::= []", "empty character class"),
        ("root ::= [a", "unclosed ["),
        (r#"root ::= "a")"#, ") without a ("),
        ("root ::= \"a\" |\nb ::= \"b\"", "line 2, column 3: unexpected ::="),
        ("root ::= <think>", "<think> is not one token"),
        ("root ::= <[263]>", "beyond this model's 263 tokens"),
        ("root ::= \"a\" <|endoftext|>", "an end token needs no naming"),
        ("root ::= \u{1b}[2J", "unexpected character \\u{1b}"),
    ] {
        let message = refusal(gbnf(source, &vocabulary));
        assert!(message.contains(cause), "{source}: {message}");
    }
}

#[test]
fn doubtful_grammars_get_warnings_and_unspellable_text_is_a_dead_end() {
    let vocabulary = vocabulary_of(&["a", "b"]);
    let source = "root ::= \"a\" t | loop\nt ::= \"b\"\nt ::= \"\\x04\"\nspare ::= [a-z]\nloop ::= \"b\" loop";
    let grammar = gbnf(source, &vocabulary).unwrap();
    let expected = [
        "line 3, column 1: rule t is defined again",
        "line 3, column 7: this model has no token for the byte 0x04",
        "line 4, column 1: rule spare is never used",
        "line 5, column 1: rule loop matches nothing",
    ];
    assert_eq!(grammar.warnings().len(), expected.len(), "{:?}", grammar.warnings());
    for (warning, start) in grammar.warnings().iter().zip(expected) {
        assert!(warning.starts_with(start), "{warning}");
    }
    let mut matcher = grammar.matcher();
    assert_eq!(allowed(&matcher.mask(matcher.committed()).unwrap()), [FIRST_TEXT]);
    matcher.commit(FIRST_TEXT).unwrap();
    assert!(matches!(matcher.mask(matcher.committed()), Err(GrammarError::Stuck(_))));
}

#[test]
fn characters_match_only_text_tokens_that_keep_utf8_valid() {
    let texts: [&[u8]; 8] = [b"a", b"a", b"", b"\xC3", b"\xA9", b"\xC0", b"\xED\xA0", b"<|im"];
    let vocabulary = vocabulary_of(&texts);
    let mut matcher = gbnf("root ::= .*", &vocabulary).unwrap().matcher();
    assert_eq!(allowed(&matcher.mask(matcher.committed()).unwrap()), [END, 7, 8, 10, 14]);
    for refused in [END, 1, 9, 11, 15, crate::END_OF_TERM - 1] {
        assert!(matcher.advance(matcher.committed(), refused).is_err());
    }
    let inside = matcher.advance(matcher.committed(), 10).unwrap();
    assert_eq!(allowed(&matcher.mask(inside).unwrap()), [11]);
}

#[test]
fn token_literals_match_whole_tokens_beside_characters() {
    let texts: [&[u8]; 4] = [b"a", b"b", b"ab", b"\xC3"];
    let vocabulary = vocabulary_of(&texts);
    let grammar = gbnf(r#"root ::= !<[8]> <filename> | "ab" <file_sep>"#, &vocabulary).unwrap();
    let mut matcher = grammar.matcher();
    let start = matcher.committed();
    assert_eq!(allowed(&matcher.mask(start).unwrap()), [7, 9]);
    let both_ways = matcher.advance(start, 9).unwrap();
    assert_eq!(allowed(&matcher.mask(both_ways).unwrap()), [5, 6]);
    // Token 8 is named, so it does not spell the b.
    let half = matcher.advance(start, 7).unwrap();
    assert_eq!(allowed(&matcher.mask(half).unwrap()), [6]);
}

#[test]
fn forced_bytes_stop_at_a_choice_or_a_possible_end() {
    let vocabulary = bytes_and(&[]);
    let grammar = gbnf(r#"root ::= "name: " ("oak" | "olive") " tree"?"#, &vocabulary).unwrap();
    for (text, limit, forced) in [("", 99, "name: o"), ("", 3, "nam"), ("name: ol", 99, "ive")] {
        let mut matcher = after(&grammar, &vocabulary, text);
        assert_eq!(matcher.forced_bytes(matcher.committed(), limit), forced.as_bytes());
    }
}
