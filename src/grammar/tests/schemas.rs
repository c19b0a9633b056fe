//! JSON Schema behind the same interface.

use serde_json::{Value, json};

use super::properties::explore;
use super::*;
use crate::grammar::State;
use crate::grammar::schema::{Schema, SchemaWalker};

const TREE: &str = r#"{
  "type": "object",
  "properties": {
    "species": {"enum": ["oak", "olive", "Götterbaum"]},
    "note": {"type": "string", "maxLength": 6},
    "rings": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 99}, "maxItems": 3}
  },
  "required": ["species", "note", "rings"],
  "additionalProperties": false
}"#;

fn vocabulary() -> Arc<Vocabulary> {
    bytes_and(&[
        "{\"", "\":", "\",", "\":\"", "species", "oak", "note", "ab", "12", "]}", "  ", "ö",
    ])
}

fn schema(source: &str, vocabulary: &Arc<Vocabulary>) -> Result<Arc<Grammar>, GrammarError> {
    Grammar::compile(Format::JsonSchema, source, vocabulary, &Ledger::new(GIB))
}

#[test]
fn a_schema_is_enforced_and_whitespace_is_bounded() {
    let vocabulary = vocabulary();
    let grammar = schema(TREE, &vocabulary).unwrap();
    let good = r#"{"species":"oak","note":"é\n","rings":[1,99]}"#;
    let indented = format!("{:#}", serde_json::from_str::<Value>(good).unwrap());
    for text in [good, &indented, &good.replace(':', ": "), &good.replace("é", "\\u00e9")] {
        assert!(accepts(&grammar, &vocabulary, text), "{text}");
    }
    let padding = format!("[\n{}", " ".repeat(65));
    for (from, to) in [
        ("oak", "elm"),
        ("99", "100"),
        ("}", ""),
        ("[", "[\n\n"),
        ("[", &padding),
        ("é", "<filename>"),
    ] {
        assert!(!accepts(&grammar, &vocabulary, &good.replace(from, to)), "{to}");
    }
    let mut matcher = after(&grammar, &vocabulary, r#"{"species":"ol"#);
    assert_eq!(matcher.forced_bytes(matcher.committed(), 99), b"ive\"");
    let mut matcher = after(&grammar, &vocabulary, good);
    assert_eq!(allowed(&matcher.mask(matcher.committed()).unwrap()), [END]);
}

#[test]
fn a_walk_that_takes_any_allowed_token_gives_a_valid_value() {
    let vocabulary = vocabulary();
    let grammar = schema(TREE, &vocabulary).unwrap();
    for seed in 0..20 {
        let (mut random, mut matcher) = (Random(seed), grammar.matcher());
        let mut text = Vec::new();
        while let Some(token) = random.token(&matcher.mask(matcher.committed()).unwrap()) {
            matcher.commit(token).unwrap();
            text.extend(vocabulary.spelling(token));
        }
        let value: Value = serde_json::from_slice(&text).unwrap();
        assert!(["oak", "olive", "Götterbaum"].contains(&value["species"].as_str().unwrap()));
        assert!(value["note"].as_str().unwrap().chars().count() <= 6);
        assert!(value["rings"].as_array().unwrap().len() <= 3);
    }
}

#[test]
fn eviction_and_exploration_change_no_mask_and_no_error() {
    let vocabulary = vocabulary();
    let roomy = schema(TREE, &vocabulary).unwrap();
    let (mut evictions, mut failures, mut finished) = (0, 0, 0);
    for seed in 0..16 {
        let mut random = Random(seed);
        let [busy, quiet] =
            [(); 2].map(|()| Arc::new(Schema::cramped(TREE, &vocabulary, 1000 + 200 * seed)));
        let [mut explorer, mut alone] =
            [&busy, &quiet].map(|schema| Matcher(Box::new(SchemaWalker::new(Arc::clone(schema)))));
        let mut tokens = Vec::new();
        loop {
            for (path, mask) in explore(&mut explorer, &mut random, 3) {
                let mut straight = roomy.matcher();
                tokens.iter().chain(&path).for_each(|&token| straight.commit(token).unwrap());
                assert_eq!(mask, straight.mask(State::COMMITTED).unwrap());
            }
            let mask = alone.mask(alone.committed());
            assert_eq!(explorer.mask(explorer.committed()), mask);
            failures += usize::from(mask.is_err());
            let Some(token) = mask.ok().and_then(|mask| random.token(&mask)) else { break };
            let committed = alone.commit(token);
            assert_eq!(explorer.commit(token), committed);
            if committed.is_err() {
                break;
            }
            tokens.push(token);
        }
        finished += usize::from(alone.is_complete(alone.committed()));
        evictions += busy.evictions();
    }
    assert!(evictions > 16 && failures > 0 && finished > 0, "{evictions} {failures} {finished}");
}

#[test]
fn bad_schemas_are_refused_with_place_and_cause() {
    let vocabulary = vocabulary();
    let nested = |depth| format!("{}{{}}{}", r#"{"items":"#.repeat(depth), "}".repeat(depth));
    for (source, expected) in [
        ("{\n \"é\": 1,}", "line 2, column 9: invalid JSON: trailing comma"),
        (
            "{\"type\": \"array\",\n \"uniqueItems\": true}",
            "line 2, column 2: unsupported keywords",
        ),
        (r#"{"type": "string", "format": "colour"}"#, "line 1, column 30: Unknown format"),
        (r#"{"x-guidance": {"lenient": true}}"#, "is not supported"),
        (r#"{"type": "integer", "minimum": 2, "maximum": 1}"#, "matches nothing"),
        (r##"{"$ref": "#"}"##, "matches nothing"),
        (r##"{"type": "array", "items": {"$ref": "#"}, "minItems": 1}"##, "matches nothing"),
        ("false", "matches nothing"),
        ("[]", "a schema is a JSON object"),
        (r#"{"maxItems": 1e12}"#, "line 1, column 2: \"maxItems\" is beyond the limit"),
        (&json!({"required": vec!["a"; 2001]}).to_string(), "limit of 2000 members"),
        (&json!({"pattern": "a".repeat(20_000)}).to_string(), "limit of 16384 bytes"),
        (&json!({"allOf": vec![json!({"pattern": "a.b"}); 7]}).to_string(), "limit of 6 patterns"),
        (&nested(110), "limit of 100 levels"),
        (&nested(10_000), "limit of 100 levels"),
        (&" ".repeat(2 << 20), "limit of 1MiB"),
    ] {
        let message = refusal(schema(source, &vocabulary));
        assert!(message.contains(expected), "{expected}: {message}");
    }
}
