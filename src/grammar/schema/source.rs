//! Reading a schema, holding it to its limits, and saying where in it a fault lies.

use serde_json::{Value, json};

use crate::grammar::GrammarError;
use crate::grammar::location::Location;
use crate::memory::MIB;
use crate::show::one_line;

pub const MAX_SOURCE_BYTES: u64 = MIB;
const MAX_NESTING: usize = 100;
const MAX_MEMBERS: usize = 2000;
/// Of all patterns together.
pub const MAX_PATTERN_BYTES: usize = 16_384;
/// On one string. The cost of intersecting them is exponential in their number.
const MAX_JOINT_PATTERNS: usize = 6;
const MAX_COUNT: u64 = 1_000_000;
const COUNTS: [&str; 6] =
    ["minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"];

/// Enough for compact and for indented JSON, and too little to pad with.
const WHITESPACE: &str = r"[ \t]|\r?\n[ \t]{0,64}";

/// The key under which llguidance takes its options. Some would let keywords go unenforced.
const OPTIONS_KEY: &str = "x-guidance";

/// The schema as llguidance is to see it.
pub fn parse(source: &str) -> Result<Value, GrammarError> {
    let mut members =
        match serde_json::from_str(source).map_err(|error| malformed(source, &error))? {
            Value::Object(members) => members,
            Value::Bool(true) => serde_json::Map::new(),
            Value::Bool(false) => return Err(refusal(source, "the schema matches nothing")),
            _ => return Err(refusal(source, "a schema is a JSON object")),
        };
    if members.contains_key(OPTIONS_KEY) {
        return Err(refusal(source, &format!("the keyword \"{OPTIONS_KEY}\" is not supported")));
    }
    let options = json!({
        "whitespace_pattern": WHITESPACE,
        "json_allow_general_unicode_escapes": true,
    });
    members.insert(OPTIONS_KEY.into(), options);
    let schema = Value::Object(members);
    check_limits(&schema).map_err(|cause| refusal(source, &cause))?;
    Ok(schema)
}

/// The largest `minLength` or `maxLength`, found without parsing, which needs memory reserved.
pub fn longest_bound(source: &str) -> usize {
    let bound = |after_key: &str| {
        let value = after_key.trim_start().strip_prefix(':')?.trim_start();
        value.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
    };
    source.split("Length\"").skip(1).filter_map(bound).max().unwrap_or(0)
}

fn check_limits(schema: &Value) -> Result<(), String> {
    let mut waiting = vec![("", schema, 0)];
    let mut pattern_bytes = 0;
    while let Some((key, value, depth)) = waiting.pop() {
        pattern_bytes += match (key, value) {
            ("pattern", Value::String(pattern)) => pattern.len(),
            ("patternProperties", Value::Object(members)) => members.keys().map(String::len).sum(),
            _ => 0,
        };
        let problem = match value {
            _ if depth > MAX_NESTING => format!("nests beyond the limit of {MAX_NESTING} levels"),
            Value::Object(members) if members.len() > MAX_MEMBERS => {
                format!("has more than the limit of {MAX_MEMBERS} members")
            }
            Value::Array(items) if items.len() > MAX_MEMBERS && key != "enum" => {
                format!("has more than the limit of {MAX_MEMBERS} members")
            }
            _ if pattern_bytes > MAX_PATTERN_BYTES => {
                format!("takes all patterns together beyond the limit of {MAX_PATTERN_BYTES} bytes")
            }
            Value::Array(parts)
                if key == "allOf" && joint_patterns(schema, parts) > MAX_JOINT_PATTERNS =>
            {
                format!("puts more than the limit of {MAX_JOINT_PATTERNS} patterns on one string")
            }
            Value::Number(count)
                if COUNTS.contains(&key) && count.as_f64() > Some(MAX_COUNT as f64) =>
            {
                format!("is beyond the limit of {MAX_COUNT}")
            }
            Value::Object(members) => {
                waiting.extend(members.iter().map(|(key, value)| (key.as_str(), value, depth + 1)));
                continue;
            }
            Value::Array(items) => {
                waiting.extend(items.iter().map(|value| (key, value, depth + 1)));
                continue;
            }
            _ => continue,
        };
        return Err(format!("\"{}\" {problem}", one_line(key, 64)));
    }
    Ok(())
}

/// How many patterns the parts of an `allOf` have, looking through references and nested lists.
fn joint_patterns(root: &Value, parts: &[Value]) -> usize {
    const MAX_VISITS: usize = 256;
    let mut reached: Vec<_> = parts.iter().take(MAX_VISITS).collect();
    let mut visited = 0;
    while let Some(&part) = reached.get(visited) {
        let target = part["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let nested = part["allOf"].as_array().into_iter().flatten();
        reached.extend(nested.chain(target).take(MAX_VISITS - reached.len()));
        visited += 1;
    }
    reached.iter().filter(|part| part["pattern"].is_string()).count()
}

fn malformed(source: &str, error: &serde_json::Error) -> GrammarError {
    // serde_json counts columns in bytes, and appends the place to its message.
    let lines_before = source.split_inclusive('\n').take(error.line().saturating_sub(1));
    let offset = lines_before.map(str::len).sum::<usize>() + error.column().saturating_sub(1);
    let message = error.to_string();
    let cause = match message.split(" at line ").next().unwrap_or_default() {
        "recursion limit exceeded" => format!("it nests beyond the limit of {MAX_NESTING} levels"),
        cause => format!("invalid JSON: {cause}"),
    };
    GrammarError::Invalid(format!("{}: {cause}", Location::of(source, offset)))
}

/// llguidance reports no places, so this points at the first string that the cause mentions.
pub fn refusal(source: &str, cause: &str) -> GrammarError {
    let cause = cause.lines().next().unwrap_or_default();
    // The advice that follows names options that cannot be set here.
    let cause = cause.split(". Enable ").next().unwrap_or_default();
    let cause = cause.replace("Unimplemented keys", "unsupported keywords");
    let cause = cause.replace("Unsatisfiable schema", "the schema matches nothing");
    let quoted = cause.split(['"', '\'']).skip(1).step_by(2);
    let words = cause.split(' ');
    let mut names = quoted.chain(words.clone().take(1)).chain(words.rev().take(1)).take(8);
    let offset = names.find_map(|name| source.find(&format!("\"{name}\""))).unwrap_or(0);
    GrammarError::Invalid(format!("{}: {}", Location::of(source, offset), one_line(&cause, 300)))
}
