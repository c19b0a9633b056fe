//! Texts sampled under schemas, judged by Python's jsonschema; and the values that it calls valid.

use std::process::Command;

use serde_json::{Value, json};

use super::*;
use crate::with_flexible_whitespace;

const SAMPLES: usize = 12;
const MAX_TOKENS: usize = 400;

fn oracle(args: &[&str]) -> String {
    let mut command = Command::new("python3");
    command.current_dir(queuellm_base::in_checkout("")).arg("integration/schemas/oracle.py");
    let output = command.args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn judge(cases: &[Value]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, cases.iter().map(|case| format!("{case}\n")).collect::<String>())
        .unwrap();
    oracle(&["judge", file.path().to_str().unwrap()]);
}

/// Leans towards a few tokens, so that keys repeat, bounds are met and the text ends. No mask on the
/// way may be a dead end.
fn sample(grammar: &Grammar, vocabulary: &Vocabulary, random: &mut Random) -> Option<String> {
    let (mut matcher, mut text) = (grammar.matcher(), Vec::new());
    let liked = random
        .pick(&["\"-.z", "\"]},a", "\"]},ab1", "\"]}09.", "\",:a\\u}", "\"]}2-9e"])
        .as_bytes();
    for _ in 0..MAX_TOKENS {
        let mask = matcher.mask(matcher.committed());
        let mask = mask.unwrap_or_else(|error| panic!("{error} after {}", text.escape_ascii()));
        if random.below(16) == 0 {
            for token in FIRST_TEXT..vocabulary.size() as TokenId {
                let read = matcher.advance(matcher.committed(), token);
                assert_eq!(
                    read.is_ok(),
                    mask.allows(token),
                    "{token} after {}",
                    text.escape_ascii()
                );
            }
        }
        let mut tokens = allowed(&mask);
        if mask.allows(END) && (tokens.len() == 1 || random.below(6) == 0) {
            return Some(String::from_utf8(text).unwrap());
        }
        tokens.retain(|&token| token != END);
        let is_liked = |&token: &TokenId| liked.contains(&vocabulary.spelling(token)[0]);
        if random.below(4) > 0 && tokens.iter().any(is_liked) {
            tokens.retain(is_liked);
        }
        let token = random.pick(&tokens);
        matcher.commit(token).unwrap();
        text.extend(vocabulary.spelling(token));
    }
    None
}

fn samples(source: &str, vocabulary: &Arc<Vocabulary>, random: &mut Random) -> Vec<String> {
    let grammar = schema(source, vocabulary).unwrap();
    (0..SAMPLES).filter_map(|_| sample(&grammar, vocabulary, random)).collect()
}

#[test]
#[ignore = "needs python3 with jsonschema"]
fn under_random_schemas_every_text_is_valid_and_ordinary_values_are_reached() {
    let setting = |name, default: &str| std::env::var(name).unwrap_or(default.into());
    let cases = oracle(&["cases", &setting("SCHEMA_SEED", "1"), &setting("SCHEMA_CASES", "400")]);
    let (vocabulary, mut random) = (json_vocabulary(), Random(1));
    let (mut sampled, mut texts, mut reached) = (Vec::new(), 0, 0);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let (source, valid) = (case["schema"].as_str().unwrap(), case["valid"].as_array().unwrap());
        eprintln!("{source}");
        let grammar = match schema(source, &vocabulary) {
            Ok(grammar) => grammar,
            Err(error) => {
                let causes = ["\"oneOf\" do not", "\"uniqueItems\"", "\"minProperties\" counts"];
                let is_named = causes.iter().any(|cause| error.to_string().contains(cause));
                let is_empty = error.to_string().contains("matches nothing") && valid.is_empty();
                assert!(is_named || is_empty, "{error}, but {valid:?}");
                continue;
            }
        };
        for orders in valid.iter().map(|orders| orders.as_array().unwrap()) {
            let is_reached = |text: &Value| accepts(&grammar, &vocabulary, text.as_str().unwrap());
            assert!(orders.iter().any(is_reached), "{} is not reached", orders[0]);
            reached += 1;
        }
        let spaced = match random.below(3) {
            0 => with_flexible_whitespace(source),
            1 => with_flexible_whitespace(source).replace("flexible", "compact"),
            _ => source.into(),
        };
        let found = samples(&spaced, &vocabulary, &mut random);
        texts += found.len();
        sampled.push(json!({"schema": source, "texts": found}));
    }
    judge(&sampled);
    println!("{} schemas, {texts} texts, {reached} values reached", sampled.len());
    let count = cases.lines().count();
    assert!(sampled.len() > count / 2 && texts > 5 * count && reached > 2 * count);
}

#[test]
#[ignore = "needs python3 with jsonschema"]
fn under_the_schemas_of_pydantic_and_zod_every_text_is_valid() {
    let (vocabulary, mut random) = (json_vocabulary(), Random(2));
    // The validator has another version of Unicode, in which other unassigned characters are emoji.
    let cases = super::schemas::library_cases().filter(|case| !case.0.ends_with("emoji"));
    let cases = cases.map(|(name, source, _)| {
        let texts = samples(&source, &vocabulary, &mut random);
        assert!(!texts.is_empty(), "{name}");
        json!({"schema": source, "texts": texts})
    });
    judge(&cases.collect::<Vec<_>>());
}
