//! vLLM's `structured_outputs`.

use std::collections::BTreeSet;

use super::*;

fn texts(address: &str, options: Value) -> BTreeSet<String> {
    let more = json!({"n": 24, "seed": 1, "temperature": 50, "max_tokens": 60});
    let body = with(chat("Hello", more), json!({"structured_outputs": options}));
    let answer = post(address, CHAT, &body).json(200);
    let text = |choice: &Value| {
        assert_eq!(choice["grammar_complete"], true, "{choice}");
        choice["message"]["content"].as_str().unwrap().to_owned()
    };
    answer["choices"].as_array().unwrap().iter().map(text).collect()
}

#[test]
fn each_kind_allows_its_own_texts_and_no_others() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let schema = json!({"enum": [1, true]});
    for (options, allowed) in [
        (json!({"choice": ["a\"\\\n", "é [b]"]}), &["a\"\\\n", "é [b]"][..]),
        (json!({"regex": r"^(?!2)[1-3]é?$|\]\\"}), &["1", "3", "1é", "3é", "]\\"]),
        (json!({"regex": "(?i)x{2}"}), &["xx", "xX", "Xx", "XX"]),
        (json!({"json": schema}), &["1", "true"]),
        (json!({"json": schema.to_string()}), &["1", "true"]),
        (json!({"grammar": r#"root ::= [12] "!""#}), &["1!", "2!"]),
    ] {
        let texts = texts(&address, options);
        assert!(
            texts.len() > 1 && texts.iter().all(|it| allowed.contains(&it.as_str())),
            "{texts:?}"
        );
    }
    for (options, code, words) in [
        (json!({"regex": "a)|(b"}), "invalid_grammar", "structured_outputs: "),
        (json!({"regex": r"(a)\1"}), "invalid_grammar", "backreferences"),
        (json!({"regex": "a^b"}), "invalid_grammar", "matches nothing"),
        (json!({"regex": "a".repeat(20_000)}), "invalid_grammar", "16384"),
        (json!({"json": {"if": {}}}), "invalid_grammar", "structured_outputs: "),
        (json!({"choice": []}), "invalid_value", "at least 1 string"),
        (json!({"choice": ["a"], "regex": "a"}), "invalid_value", "exactly one of"),
        (json!({"structural_tag": "{}"}), "unsupported_parameter", "structural_tag"),
    ] {
        let reply = post(&address, CHAT, &chat("Hello", json!({"structured_outputs": options})));
        assert_error(reply, 400, code, words);
    }
}
