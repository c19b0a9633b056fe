//! Where terms end, plain lists, and lists of distinct terms.

use std::collections::BTreeSet;

use super::*;
use crate::{Case, END_OF_TERM, Spelling, Verdict, check};

/// The terms after some text, in which `|` ends a term. `None` where free text may come.
fn next_terms(source: &str, text: &str) -> Option<Vec<String>> {
    let vocabulary = bytes_and(&[]);
    let mut matcher = gbnf(source, &vocabulary).unwrap().matcher();
    let token = |byte| if byte == b'|' { END_OF_TERM } else { vocabulary.find(&[byte]).unwrap() };
    let state = matcher.reach(&Vec::from_iter(text.bytes().map(token))).unwrap();
    let terms = matcher.next_terms(state, b"", 20).unwrap();
    let texts = terms.texts.into_iter().map(|text| String::from_utf8(text).unwrap());
    (!terms.has_free_text).then(|| texts.collect())
}

#[test]
fn a_term_runs_to_where_alternatives_meet_again() {
    const TERM: &str = r#"term ::= "clay" | "clay loam" | "The Hague""#;
    let all = ["The Hague", "clay", "clay loam"];
    let spaced = [" The Hague", " clay", " clay loam"];
    let cases: &[(&str, &str, &[&str])] = &[
        ("term", "", &all),
        ("term", "clay", &[" loam"]),
        ("term", "clay|", &[]),
        (r#"term (", " term)* ".""#, "", &all),
        (r#"term (", " term)* ".""#, "clay|", &[",", "."]),
        (r#"term (", " term)* ".""#, "clay|,|", &spaced),
        (r#"term (", " term){1,3}"#, "clay|,|", &spaced),
        (r#"term (" " term)*"#, "clay|", &spaced),
        (r#"term " " ("is" | "lacks") " " term"#, "", &all),
        (r#"term " " ("is" | "lacks") " " term"#, "clay|", &[" is", " lacks"]),
        (r#"term (" and " | " or ") term"#, "clay|", &[" and", " or"]),
        (r#""It is " term"#, "", &["It is The Hague", "It is clay", "It is clay loam"]),
        (r#"term "," " "? term"#, "clay|,|", &[spaced, all].concat()),
        (r#"("a " | "b ")+"#, "", &["a", "b"]),
        (r#"("a  " | "b ")+"#, "", &["a  ", "b"]),
        (r#"("A" | "a") "sthma" | [Ff] "lu""#, "", &["Asthma", "Flu", "asthma", "flu"]),
        (r#""The" " " "Hague" | "a" ("b" | "c")"#, "", &["The Hague", "ab", "ac"]),
        (r#""none" | "other: " [a-z]+"#, "", &["none", "other:"]),
        (r#"[^\n]* "\n" term"#, "so\n", &all),
        (r#"[ ]* "a""#, "", &["  a", " a", "a"]),
    ];
    for (root, text, expected) in cases {
        let found = next_terms(&format!("root ::= {root}\n{TERM}"), text);
        assert_eq!(found.unwrap(), *expected, "{root} after {text:?}");
    }
    for root in [r#""a" | [0-9]+"#, r#"" " ("a" | [0-9])"#, r#""a" | <[9]>"#] {
        assert_eq!(next_terms(&format!("root ::= {root}"), ""), None, "{root}");
    }
}

#[test]
fn the_tokens_within_a_term_follow_its_spelling() {
    let vocabulary = bytes_and(&["as", "As", " As", " as", "ask,", "Ly", "ly"]);
    let mut matcher = gbnf(r#"root ::= ("ask" | "Lyme") ",""#, &vocabulary).unwrap().matcher();
    let mut within = |adds_space, case, spelled: &str| {
        let spelling = Spelling { adds_space, case };
        let tokens = matcher.tokens_within(matcher.committed(), spelling, spelled.as_bytes());
        let texts = tokens.unwrap().into_iter().map(|token| vocabulary.spelling(token));
        Vec::from_iter(texts.map(|text| str::from_utf8(text).unwrap())).join("|")
    };
    assert_eq!(within(false, Case::Kept, ""), "L|a|as|Ly");
    assert_eq!(within(false, Case::Raised, ""), "A|As");
    assert_eq!(within(true, Case::Raised, ""), " | As");
    assert_eq!(within(true, Case::Lowered, " "), "l|ly");
    assert_eq!(within(false, Case::Raised, "As"), "k");
    assert_eq!(within(false, Case::Raised, "as"), "");
}

fn list(format: Format, source: &str, vocabulary: &Arc<Vocabulary>) -> Arc<Grammar> {
    Grammar::compile(format, source, vocabulary, &Ledger::new(GIB)).unwrap()
}

#[test]
fn a_list_is_its_trimmed_lines_whatever_they_hold() {
    let source = "\u{feff}\r\n  say \"hi\" \r\n\r\n# 1\\n\rGödel\n| x\nGödel";
    let texts = list(Format::Terms, source, &bytes_and(&[])).texts().collect::<Result<Vec<_>, _>>();
    assert_eq!(texts.unwrap(), ["# 1\\n", "Gödel", "say \"hi\"", "| x"]);

    for (source, cause) in [(" \n", "has no terms"), ("a\nb\0", "line 2, column 2")] {
        let outcome = Grammar::compile(Format::Terms, source, &bytes_and(&[]), &Ledger::new(GIB));
        assert!(refusal(outcome).contains(cause), "{source:?}");
    }
    let unspellable = list(Format::Terms, "a\n\nb", &vocabulary_of(&["a"]));
    assert!(unspellable.warnings()[0].starts_with("line 3"), "{:?}", unspellable.warnings());
}

#[test]
fn only_a_finite_grammar_lists_its_texts() {
    let texts =
        |source| gbnf(source, &bytes_and(&[])).unwrap().texts().collect::<Result<Vec<_>, _>>().ok();
    assert_eq!(
        texts(r#"root ::= ("b" | "a" | "") [xy]? | "ax""#).unwrap().join(" "),
        "a ax ay b bx by x y"
    );
    assert_eq!(texts(r#"root ::= "a" (", a")*"#), None);
    assert_eq!(texts(r#"root ::= "a" | <[9]>"#), None);
}

/// Every walk through the masks ends well, and together they give exactly the orderings of subsets.
#[test]
fn a_list_of_distinct_terms_has_each_at_most_once() {
    let vocabulary = bytes_and(&["a, a", ", ab", "b, ", "ab", "; "]);
    for (terms, separator) in [(["a", "ab", "b"], ", "), (["a", "a, b", "b"], "; ")] {
        let grammar = list(Format::DistinctTerms, &terms.join("\n"), &vocabulary);
        let (mut texts, mut waiting) = (BTreeSet::new(), vec![Vec::new()]);
        while let Some(path) = waiting.pop() {
            // Half of the path is committed, and half is tentative.
            let (mut matcher, (early, late)) = (grammar.matcher(), path.split_at(path.len() / 2));
            early.iter().for_each(|&token| matcher.commit(token).unwrap());
            let state = matcher.reach(late).unwrap();
            let mask = matcher.mask(state).unwrap();
            assert_eq!(mask.allows(END), matcher.is_complete(state));
            if mask.allows(END) {
                let bytes = path.iter().flat_map(|&token| vocabulary.spelling(token));
                texts.insert(String::from_utf8(bytes.copied().collect()).unwrap());
            }
            let next = allowed(&mask).into_iter().filter(|&token| token != END);
            waiting.extend(next.map(|token| [&path[..], &[token]].concat()));
        }
        assert_eq!(texts.len(), 3 + 6 + 6, "{texts:?}");
        for text in &texts {
            let parts = Vec::from_iter(text.split(separator));
            assert!(parts.iter().all(|part| terms.contains(part)), "{text}");
            assert_eq!(BTreeSet::from_iter(&parts).len(), parts.len(), "{text}");
        }
    }
    let grammar = list(Format::DistinctTerms, "a\nab\nb", &vocabulary);
    let mut matcher = after(&grammar, &vocabulary, "a,");
    assert_eq!(
        matcher.next_terms(matcher.committed(), b"", 9).unwrap().texts,
        [&b" ab"[..], b" b"]
    );
    assert!(!accepts(&grammar, &vocabulary, "b, ab, b"));

    let verdict = |text| check(Format::DistinctTerms, "a\nb", Some(text)).unwrap().verdict;
    assert_eq!(
        [verdict("b, a"), verdict("b, a, b")],
        [Verdict::Match, Verdict::Repeat(6)].map(Some)
    );
}
