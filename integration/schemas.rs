//! JSON Schemas in the real binary: what compiling them takes, and what is generated under them.

use std::fs;

use serde_json::{Map, Value, json};

use crate::support::http::post;
use crate::support::process::{output_and_peak_rss, peak_rss};
use crate::support::server::Server;
use crate::support::{arg, model, run_command, run_json, stderr_of, temp_dir};

const BUDGET: u64 = 96 << 20;

/// Small schemas that multiply out, and whether each compiles within the budget.
fn multiplying() -> [(Value, bool); 4] {
    let definitions = (1..=10).map(|level| {
        let earlier = json!({"$ref": format!("#/$defs/d{}", level - 1), "minProperties": 0});
        let properties = json!({"a": earlier, "b": earlier, "c": earlier, "d": earlier});
        (format!("d{level}"), json!({"type": "object", "properties": properties}))
    });
    let definitions: Map<_, _> =
        definitions.chain([("d0".into(), json!({"type": "string"}))]).collect();
    let either = |n| json!({"anyOf": [{"minLength": n}, {"maxLength": 100 + n}]});
    [
        (json!({"$defs": definitions, "$ref": "#/$defs/d10"}), true),
        (json!({"allOf": (0..40).map(either).collect::<Vec<_>>()}), false),
        (json!({"pattern": "((a{1000}){1000}){1000}"}), false),
        (json!({"pattern": "^a*$", "minLength": 1_000_000}), false),
    ]
}

#[test]
fn a_schema_that_multiplies_out_stays_within_the_budget_of_a_run() {
    let folder = temp_dir();
    let file = folder.path().join("schema.json");
    for (schema, compiles) in multiplying() {
        fs::write(&file, schema.to_string()).unwrap();
        let args = ["--grammar", arg(&file), &format!("--memory={BUDGET}"), "--max-tokens=8", "hi"];
        let (output, peak) = output_and_peak_rss(&mut run_command(&model("llama"), &args));
        let message = stderr_of(&output);
        assert_eq!(output.status.code(), Some(if compiles { 0 } else { 2 }), "{message}");
        let causes = ["too complex", "the grammar stopped compiling"];
        assert!(compiles || causes.iter().any(|cause| message.contains(cause)), "{message}");
        assert!(peak <= BUDGET, "{peak} bytes for {schema}");
    }
}

#[test]
fn a_schema_that_multiplies_out_stays_within_the_budget_of_a_server() {
    let mut server =
        Server::start(&model("llama"), &["--http=127.0.0.1:0", &format!("--memory={BUDGET}")]);
    let address = server.http_address();
    for (schema, compiles) in multiplying().into_iter().chain([(json!({"type": "null"}), true)]) {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        let body = json!({"prompt": "hi", "max_tokens": 8, "response_format": format});
        let reply = post(&address, "/v1/completions", &body).text();
        assert_eq!(reply.contains("\"choices\""), compiles, "{reply}");
        let peak = peak_rss(server.pid()).unwrap();
        assert!(peak <= BUDGET, "{peak} bytes for {schema}");
    }
}

#[test]
fn a_model_of_random_weights_repeats_no_key_and_no_item_with_or_without_a_draft() {
    let folder = temp_dir();
    let file = folder.path().join("schema.json");
    let set = json!({"type": "array", "items": {"enum": [1, 10, "a"]}, "uniqueItems": true, "minItems": 3});
    let names = json!({"pattern": "^a{1,3}$"});
    let schema = json!({"type": "object", "propertyNames": names, "additionalProperties": set, "minProperties": 3});
    fs::write(&file, schema.to_string()).unwrap();
    for seed in 0..3 {
        let args = ["--grammar", arg(&file), "--temperature=1", &format!("--seed={seed}"), "hi"];
        let answer = run_json(&model("llama"), &args);
        let drafted =
            run_json(&model("llama"), &[&["--draft", &model("draft")], &args[..]].concat());
        assert_eq!(answer["text"], drafted["text"]);
        let text = answer["text"].as_str().unwrap();
        for part in ["\"a\": ", "\"aa\": ", "\"aaa\": "] {
            assert_eq!(text.matches(part).count(), 1, "{text}");
        }
        for set in serde_json::from_str::<Map<_, _>>(text).unwrap().values() {
            let mut items: Vec<_> = set.as_array().unwrap().iter().map(Value::to_string).collect();
            items.sort();
            assert_eq!(items, ["\"a\"", "1", "10"], "{text}");
        }
    }
}
