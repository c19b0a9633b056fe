//! The languages of JSON Schemas.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::properties::explore;
use super::*;
use crate::gbnf::{Gbnf, GbnfWalker};
use crate::{State, Verdict, check, with_flexible_whitespace};

const TREE: &str = r#"{
  "type": "object",
  "properties": {
    "species": {"enum": ["oak", "olive", "Götterbaum"]},
    "note": {"type": "string", "maxLength": 6},
    "code": {"type": "string", "pattern": "^(ab)+c$", "maxLength": 8},
    "rings": {"items": {"type": "integer", "minimum": 1, "maximum": 12}, "uniqueItems": true, "type": "array"}
  },
  "required": ["species", "note", "rings"],
  "propertyNames": {"pattern": "^([ab]|[a-z]{4,7})$"},
  "additionalProperties": {"type": "null"}
}"#;

/// The name, the schema and a valid value, for types of pydantic and zod.
pub fn library_cases() -> impl Iterator<Item = (String, String, Value)> {
    #[derive(serde::Deserialize)]
    struct Case {
        name: String,
        schema: Box<RawValue>,
        value: Value,
    }
    include_str!("../../../integration/fixtures/schemas.jsonl").lines().map(|line| {
        let case: Case = serde_json::from_str(line).unwrap();
        (case.name, case.schema.get().into(), case.value)
    })
}

/// Each list is of texts, with ` | ` between them. Running and checking must agree on all.
#[track_caller]
fn language(source: &str, good: &str, bad: &str) {
    let vocabulary = json_vocabulary();
    let grammar = schema(source, &vocabulary).unwrap();
    for (texts, expected) in [(good, true), (bad, false)] {
        for text in texts.split(" | ") {
            assert_eq!(accepts(&grammar, &vocabulary, text), expected, "{text} under {source}");
            let verdict = check(Format::JsonSchema, source, Some(text)).unwrap().verdict;
            assert_eq!(verdict == Some(Verdict::Match), expected, "checking {text} under {source}");
        }
    }
}

#[test]
fn what_pydantic_and_zod_emit_compiles_and_takes_their_values() {
    let vocabulary = json_vocabulary();
    for (name, source, value) in library_cases() {
        let flexible = schema(&with_flexible_whitespace(&source), &vocabulary);
        let grammar = flexible.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(accepts(&grammar, &vocabulary, &format!("{value:#}")), "{name}: {value}");
    }
}

#[test]
fn numbers_keep_their_bounds_exactly_and_as_doubles() {
    language(
        r#"{"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}"#,
        "0.5 | 0.500 | 0.001 | 5e-1 | 1e-07 | 4.9E-300",
        "0 | 0.0 | -0 | 0.50000000000000000001 | 5.1e-1 | 1e-400 | 1e0 | 00.1 | .1",
    );
    language(
        r#"{"type": "number", "exclusiveMaximum": 1, "minimum": -2.5}"#,
        "0.9999999999999999 | -2.5 | 0",
        "1 | 0.99999999999999999 | -2.51 | -3",
    );
    language(
        r#"{"enum": [1234567890123456789, 2.0]}"#,
        "1234567890123456789 | 2 | 2.0",
        "1234567890123456768",
    );
    language(
        r#"{"type": "integer", "minimum": -9223372036854775808, "maximum": 9223372036854775807}"#,
        "9223372036854775807 | -9223372036854775808 | 0",
        "9223372036854775808 | -9223372036854775809 | 1.5",
    );
    language(
        r#"{"type": "number", "minimum": 1e-300, "maximum": 1.7976931348623157e308}"#,
        "1e-300 | 1.7976931348623157e308 | 6.022e+23 | 12.5",
        "0 | 9e-301 | 1.8e308",
    );
    language(r#"{"type": "number"}"#, "-0 | 12e3 | 0.5E-2 | 1e308", "2e308 | 1e999 | 1. | 01");
    language(r#"{"type": "number", "multipleOf": 0.05}"#, "19.95 | -3 | 0.10 | 0", "19.99 | 0.051");
    language(
        r#"{"allOf": [{"multipleOf": 86400}, {"multipleOf": 7}]}"#,
        "604800 | 0",
        "86400 | 60480",
    );
    language(r#"{"enum": [1e23, 2e23], "minimum": 100000000000000000000000}"#, "2e23", "1e23");
    language(r#"{"minimum": 1, "exclusiveMinimum": true}"#, "1.5", "1");
}

#[test]
fn formats_take_only_what_exists() {
    language(
        r#"{"format": "date"}"#,
        r#""2024-02-29" | "2000-02-29" | "2023-12-31""#,
        r#""2023-02-29" | "1900-02-29" | "2023-04-31" | "0000-01-01""#,
    );
    language(
        r#"{"format": "time"}"#,
        r#""23:59:59Z" | "08:00:00.25-05:00""#,
        r#""12:00:60Z" | "24:00:00Z""#,
    );
    language(
        r#"{"format": "date-time"}"#,
        r#""2024-02-29T00:00:00Z""#,
        r#""2023-02-29T00:00:00Z""#,
    );
    language(
        r#"{"format": "ipv6"}"#,
        r#""::" | "1:2:3:4:5:6:7::" | "::ffff:192.0.2.1" | "1:2:3:4:5:6:7:8""#,
        r#""1::2::3" | "1:2:3:4::5:6:7:8" | "1:2:3:4:5:6:7""#,
    );
    let name = |labels| format!("\"{}a\"", "abc.".repeat(labels));
    language(r#"{"format": "hostname"}"#, &name(63), &name(64));
    let unknown = schema(r#"{"format": "colour"}"#, &json_vocabulary()).unwrap();
    assert_eq!(unknown.warnings(), ["line 1, column 12: the format \"colour\" is not enforced"]);
}

#[test]
fn patterns_are_read_as_ecmascript_reads_them() {
    for (pattern, good, bad) in [
        (r"b\d", "ab1c", "b٣"),
        (r"^\w\s.$", "a\u{a0}😀", "é x | a \\r"),
        (
            "^.+@.{1,40}$",
            &*format!("a@{0}@{0}", "b".repeat(40)),
            &*format!("a@@{}", "b".repeat(41)),
        ),
        ("^(?!x)[a-z]+$", "ax", "xa"),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-1.5 | .5", "-. | + | 1.2.3"),
        (r"^[\w-.[&&]+{$", "a-.[&{", "/{"),
        (r"^[^]\uD83D\uDE00\cJ\/$", "\\\"😀\\n/", "😀\\n/"),
        ("(?i)^(?P<word>ab)[[:digit:]]$", "Ab1", "Ab"),
    ] {
        let quoted = |texts: &str| format!("\"{}\"", texts.replace(" | ", "\" | \""));
        language(&json!({"pattern": pattern}).to_string(), &quoted(good), &quoted(bad));
    }
}

#[test]
fn lengths_count_characters_and_leave_room_for_a_pattern_to_end() {
    language(
        r#"{"minLength": 2, "maxLength": 3.0}"#,
        r#""é\n" | "\ud83d\ude00ab""#,
        r#""é" | "abcd" | "a\ud83d""#,
    );
    let vocabulary = json_vocabulary();
    let source = r#"{"type": "string", "pattern": "^[a-z]+@bc$", "maxLength": 1000000}"#;
    let grammar = schema(source, &vocabulary).unwrap();
    let [early, late] = [50, 500].map(|count| {
        let mut matcher = after(&grammar, &vocabulary, &format!("\"{}", "a".repeat(count)));
        allowed(&matcher.mask(matcher.committed()).unwrap())
    });
    assert_eq!(early, late);
    let grammar = schema(&source.replace("1000000", "100"), &vocabulary).unwrap();
    for (count, forced) in [(96, ""), (97, "@bc\"")] {
        let mut matcher = after(&grammar, &vocabulary, &format!("\"{}", "a".repeat(count)));
        assert_eq!(matcher.forced_bytes(matcher.committed(), 9), forced.as_bytes());
        let two = vocabulary.find(b"ab").unwrap();
        assert!(!matcher.mask(matcher.committed()).unwrap().allows(two));
    }
}

#[test]
fn in_free_text_a_mask_allows_exactly_the_tokens_that_can_be_read() {
    let long = "a".repeat(300);
    let vocabulary =
        bytes_and(&["ab", "año", "😀😀", "abcd", "ab\"", "a\\n", "a\n", "a\",", &long]);
    for source in [
        r#"{"maxLength": 4}"#,
        r#"{"minLength": 3}"#,
        r#"{"minLength": 2, "maxLength": 302}"#,
        r#"{"anyOf": [{"maxLength": 2}, {"minLength": 3, "maxLength": 5}]}"#,
        r#"{"anyOf": [{"maxLength": 2}, {"const": "aaabcd"}]}"#,
        r#"{"pattern": "^aa[^b]"}"#,
    ] {
        let mut matcher = after(&schema(source, &vocabulary).unwrap(), &vocabulary, "\"");
        for count in 0..6 {
            let mask = matcher.mask(matcher.committed()).unwrap();
            for token in FIRST_TEXT..vocabulary.size() as TokenId {
                let read = matcher.advance(matcher.committed(), token);
                assert_eq!(
                    read.is_ok(),
                    mask.allows(token),
                    "{token} after {count} under {source}"
                );
            }
            if matcher.commit(vocabulary.find(b"a").unwrap()).is_err() {
                break;
            }
        }
    }
}

#[test]
fn keys_have_one_spelling_and_come_once() {
    language(
        r#"{"type": "object", "properties": {"año": {"type": "integer"}}}"#,
        r#"{"año": 1, "añ": "x"} | {"años": "x"}"#,
        r#"{"a\u00f1o": "x"} | {"año": "x"} | {"año": 1, "año": 1}"#,
    );
    language(
        r#"{"type": "object", "minProperties": 2}"#,
        r#"{"a": 1, "ab": 2} | {"a": {"a": 1}, "b": {"a": "\"a\", "}} | {"a": [{"b": 1}, {"b": 1}], "b": 2}"#,
        r#"{"a": 1, "a": 2} | {"a": 1} | {"a": 1, "b": {}, "a": 2} | {"a": {"b": 1, "b": 1}, "c": 1}"#,
    );
    language(
        r#"{"properties": {"a": {}, "b": {}, "c": {}}, "additionalProperties": false, "minProperties": 2, "maxProperties": 2}"#,
        r#"{"a": 1, "c": 1} | {"b": 1, "c": 1}"#,
        r#"{"c": 1} | {"a": 1, "b": 1, "c": 1}"#,
    );
}

#[test]
fn a_set_takes_its_items_in_any_order_and_ends_when_they_run_out() {
    let source = r#"{"items": {"enum": ["a", "ab", 1, 10]}, "uniqueItems": true}"#;
    language(source, r#"[10, "ab", 1, "a"] | []"#, r#"[1, 1] | ["a", "a"] | [10, 1, 10]"#);
    language(
        r#"{"uniqueItems": true}"#,
        "[1, 1.5, true]",
        r#"[1, 1.0] | ["a", "\u0061"] | [0, -0]"#,
    );
    let vocabulary = json_vocabulary();
    let grammar = schema(source, &vocabulary).unwrap();
    for (text, next) in [(r#"[10, "ab", "a", 1"#, "]"), (r#"["a", "a"#, "b"), ("[1, 1", "0")] {
        let mut matcher = after(&grammar, &vocabulary, text);
        assert_eq!(
            allowed(&matcher.mask(matcher.committed()).unwrap()),
            tokenize(&vocabulary, next)
        );
    }
}

#[test]
fn one_of_writes_the_tag_that_tells_its_options_apart() {
    let option =
        |tag| json!({"type": "object", "properties": {"kind": {"const": tag, "default": tag}}});
    language(
        &json!({"oneOf": [option("cat"), option("dog")]}).to_string(),
        r#"{"kind": "dog"}"#,
        "{}",
    );
    language(r#"{"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}"#, "1 | 3", "2");
}

#[test]
fn references_resolve_and_a_branch_that_never_ends_is_cut() {
    language(
        r##"{"$id": "https://example.org/a/root", "prefixItems": [{"$ref": "#/$defs/a~1b%20c"}, {"$ref": "#n"}, {"$ref": "inner"}],
            "$defs": {"a/b c": {"const": 1}, "n": {"$anchor": "n", "const": 2},
                      "i": {"$id": "inner", "$ref": "#/$defs/n", "$defs": {"n": {"const": 3}}}}}"##,
        "[1, 2, 3]",
        "[1, 2, 2]",
    );
    let endless = r##"{"anyOf": [{"type": "null"}, {"$ref": "#/$defs/a"}],
        "$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/a"}, "minItems": 1}}}"##;
    let mut matcher = schema(endless, &json_vocabulary()).unwrap().matcher();
    assert_eq!(matcher.forced_bytes(matcher.committed(), 9), b"null");
}

#[test]
fn white_space_is_one_space_after_a_separator_unless_the_schema_chooses() {
    let vocabulary = json_vocabulary();
    let compact = r#"{"species":"oak","note":"é\n","rings":[1,12]}"#;
    let spaced = compact.replace(':', ": ").replace(',', ", ");
    let indented = format!("{:#}", serde_json::from_str::<Value>(compact).unwrap());
    let flexible = with_flexible_whitespace(TREE);
    for (source, expected) in [
        (TREE, [false, true, false]),
        (&flexible.replace("flexible", "compact"), [true, false, false]),
        (&flexible, [true, true, true]),
    ] {
        let grammar = schema(source, &vocabulary).unwrap();
        assert_eq!(
            [compact, &spaced, &indented].map(|it| accepts(&grammar, &vocabulary, it)),
            expected
        );
    }
    let grammar = schema(&flexible, &vocabulary).unwrap();
    let indent = |count| format!("[\r\n{}", " ".repeat(count));
    for (from, to, expected) in [
        ("[", &*indent(64), true),
        ("é", r"\u00E9\/", true),
        (":", " :\t", true),
        ("[", &*indent(65), false),
        ("[", "[\n\n", false),
        ("[", "[  ", false),
        ("é", "<filename>", false),
    ] {
        assert_eq!(accepts(&grammar, &vocabulary, &compact.replace(from, to)), expected, "{to}");
    }
    for source in ["true", "\u{feff} { }\n", r#"{"const": [{"a": []}], "x-whitespace": "compact"}"#]
    {
        let grammar = schema(&with_flexible_whitespace(source), &vocabulary).unwrap();
        assert!(accepts(&grammar, &vocabulary, "[ {\"a\" : [ ]\n} ]"), "{source}");
    }
}

#[test]
fn two_thousand_optional_properties_run() {
    let vocabulary = json_vocabulary();
    let properties: serde_json::Map<_, _> =
        (0..2000).map(|n| (format!("property{n}"), json!({"type": "integer"}))).collect();
    let grammar = schema(&json!({"properties": properties}).to_string(), &vocabulary).unwrap();
    let text = r#"{"property0": 1, "property12": 2, "property1999": 3, "property2000": null}"#;
    assert!(accepts(&grammar, &vocabulary, text));
    assert!(!accepts(&grammar, &vocabulary, r#"{"property1999": null}"#));
}

#[test]
fn eviction_and_exploration_change_no_mask() {
    let vocabulary = json_vocabulary();
    let roomy = schema(TREE, &vocabulary).unwrap();
    let (mut evictions, mut finished) = (0, 0);
    for seed in 0..16 {
        let mut random = Random(seed);
        let busy = Arc::new(Gbnf::cramped(TREE, &vocabulary, 6000).unwrap());
        let (mut explorer, mut alone) =
            (Matcher(GbnfWalker::new(Arc::clone(&busy))), roomy.matcher());
        let mut tokens = Vec::new();
        while tokens.len() < 100 {
            for (path, mask) in explore(&mut explorer, &mut random, 3) {
                let mut straight = roomy.matcher();
                tokens.iter().chain(&path).for_each(|&token| straight.commit(token).unwrap());
                assert_eq!(mask, straight.mask(State::COMMITTED).unwrap());
            }
            let mask = alone.mask(alone.committed()).unwrap();
            assert_eq!(explorer.mask(explorer.committed()).unwrap(), mask);
            let Some(token) = random.token(&mask) else { break };
            alone.commit(token).and(explorer.commit(token)).unwrap();
            tokens.push(token);
        }
        finished += usize::from(alone.is_complete(alone.committed()));
        evictions += busy.evictions();
    }
    assert!(evictions > 16 && finished > 0, "{evictions} {finished}");
}
