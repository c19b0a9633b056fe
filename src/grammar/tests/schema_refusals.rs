//! Schemas that are wrong, cannot be enforced, or are beyond a limit.

use serde_json::json;

use super::*;
use crate::check;

#[test]
fn bad_schemas_are_refused_with_place_and_cause_by_check_and_by_compile() {
    let vocabulary = bytes_and(&[]);
    let nested = |depth| format!("{}{{}}{}", r#"{"items":"#.repeat(depth), "}".repeat(depth));
    let chain: Vec<_> =
        (1..200).map(|n| json!({"$ref": format!("#/a/{n}")})).chain([json!({})]).collect();
    for (source, expected) in [
        ("{\n \"é\": 1,}", "line 2, column 9: invalid JSON: trailing comma"),
        ("{\n \"title\": \"\\ud800\"}", "line 2, column 18: invalid JSON"),
        ("", "line 1, column 1: invalid JSON"),
        ("[]", "a schema is a JSON object"),
        (
            "{\"title\": \"if\",\n \"if\": {}}",
            "line 2, column 2: the keyword \"if\" is not supported",
        ),
        (r#"{"type": "text"}"#, "column 10: \"type\" must be"),
        (r#"{"maxLength": 1.5}"#, "\"maxLength\" must be a whole number"),
        (r#"{"multipleOf": 0}"#, "\"multipleOf\" must be above 0"),
        (r#"{"maximum": 1e999}"#, "column 13: a number is beyond the range"),
        (r#"{"x-whitespace": "none"}"#, "must be compact, spaced or flexible"),
        (r#"{"pattern": "(?<!x)a"}"#, "column 13: the pattern is refused: lookbehind"),
        (r#"{"pattern": "(a)\\1"}"#, "backreferences"),
        (r#"{"pattern": "\\bx"}"#, "word boundaries"),
        (r#"{"pattern": "(a"}"#, "unclosed group"),
        (
            r#"{"$ref": "https://example.org/a"}"#,
            "column 10: \"$ref\" https://example.org/a is not in",
        ),
        (r##"{"$ref": "#"}"##, "leads back to this schema"),
        (
            r#"{"oneOf": [{"type": "integer"}, {"type": "number"}]}"#,
            "column 2: the options of \"oneOf\"",
        ),
        (
            r#"{"uniqueItems": true, "items": {"type": "object"}}"#,
            "\"uniqueItems\" is not supported over",
        ),
        (
            r#"{"uniqueItems": true, "items": {"type": "boolean"}, "minItems": 3}"#,
            "needs 3 different values",
        ),
        (r#"{"type": "integer", "minimum": 1.2, "maximum": 1.8}"#, "matches nothing"),
        (
            r#"{"type": "object", "propertyNames": {"enum": ["a"]}, "minProperties": 2}"#,
            "matches nothing",
        ),
        (
            r#"{"type": "object", "required": ["a"], "properties": {"a": false}}"#,
            "column 59: the schema matches nothing: no value fits \"a\"",
        ),
        (r##"{"type": "array", "items": {"$ref": "#"}, "minItems": 1}"##, "matches nothing"),
        ("false", "matches nothing"),
        (r#"{"maxItems": 1e12}"#, "line 1, column 2: \"maxItems\" is beyond the limit"),
        (&json!({"required": vec!["a"; 2001]}).to_string(), "limit of 2000 members"),
        (&json!({"pattern": "a".repeat(20_000)}).to_string(), "limit of 16384 bytes"),
        (&json!({"$ref": "#/a/0", "a": chain}).to_string(), "nest beyond the limit of 100"),
        (&nested(110), "limit of 100 levels"),
        (&nested(10_000), "limit of 100 levels"),
        (&" ".repeat(2 << 20), "limit of 1MiB"),
    ] {
        let message = refusal(schema(source, &vocabulary));
        assert!(message.contains(expected), "{expected}: {message}");
        let checked = check(Format::JsonSchema, source, None).map(drop);
        assert_eq!(checked, Err(GrammarError::Invalid(message)));
    }
}

#[test]
fn too_many_keys_or_levels_fail_one_request() {
    let vocabulary = bytes_and(&[]);
    let grammar = schema("{}", &vocabulary).unwrap();
    let keys: String = (0..10_000).map(|n| format!("\"{n:05}\": 0, ")).collect();
    for (text, at_least, cause) in [
        (format!("{{{keys}"), 3000 * 12, "told apart"),
        ("[".repeat(5000), 300, "nests too deeply"),
    ] {
        let mut matcher = grammar.matcher();
        let mut tokens = tokenize(&vocabulary, &text).into_iter().enumerate();
        let (at, error) =
            tokens.find_map(|(at, it)| Some((at, matcher.commit(it).err()?))).unwrap();
        assert!(at > at_least && error.to_string().contains(cause), "{at}: {error}");
    }
}
