use serde_json::{Value, json};

use super::*;
use queuellm_base::show::hex;
use queuellm_engine::Prompt;
use queuellm_grammar::Format;

fn parse(endpoint: Endpoint, more: Value) -> Result<CompletionRequest, ApiError> {
    let mut body = match endpoint {
        Endpoint::Chat => json!({"messages": [{"role": "user", "content": "hi"}]}),
        Endpoint::Completion | Endpoint::Rank => json!({"prompt": "hi"}),
    };
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    CompletionRequest::parse(endpoint, &body.to_string())
}

#[test]
fn what_is_not_honoured_is_refused_by_name() {
    use Endpoint::{Chat, Completion};
    let said = |message: Value| json!({"messages": [message]});
    let function = |name| json!({"type": "function", "function": {"name": name}});
    let image = json!({"role": "user", "content": [{"type": "image_url", "image_url": {}}]});
    for (endpoint, more, param, words) in [
        (Chat, json!({"temprature": 1}), "temprature", "did you mean temperature?"),
        (Chat, json!({"tools": [{}]}), "tools[0].function", "is missing"),
        (Chat, json!({"tools": [{"type": "custom"}]}), "tools[0].type", "only as \"function\""),
        (Chat, json!({"tools": [function("a b")]}), "tools", "ASCII letters"),
        (Chat, json!({"tools": [function("f"), function("f")]}), "tools", "two that are named"),
        (Chat, json!({"tool_choice": "required"}), "tool_choice", "there are no tools"),
        (
            Chat,
            json!({"tools": [function("f")], "tool_choice": function("g")}),
            "tool_choice",
            "not in tools",
        ),
        (Chat, json!({"logit_bias": {"05": 1}}), "logit_bias", "keyed by token ids"),
        (Chat, json!({"logit_bias": {"5": -101}}), "logit_bias", "from -100 to 100"),
        (Chat, json!({"logit_bias": {"5": "a"}}), "logit_bias.5", "a number"),
        (Chat, json!({"stop_token_ids": vec![1; 65]}), "stop_token_ids", "at most 64"),
        (Chat, json!({"echo": true}), "echo", "not a supported parameter"),
        (Chat, json!({"top_p": 7}), "top_p", "from 0 to 1, but is 7"),
        (Chat, json!({"top_p": "1"}), "top_p", "a number"),
        (Chat, json!({"temperature": 1e300}), "temperature", "from 0 to 100"),
        (Chat, json!({"n": 0}), "n", "from 1 to 128"),
        (Chat, json!({"max_tokens": 1.5}), "max_tokens", "a whole number"),
        (Chat, json!({"max_tokens": 1, "max_completion_tokens": 2}), "max_tokens", "differs"),
        (Chat, json!({"top_logprobs": 2}), "top_logprobs", "needs logprobs"),
        (Chat, json!({"stop": ["a", 1]}), "stop[1]", "a string"),
        (Chat, json!({"messages": []}), "messages", "at least 1"),
        (Chat, json!({"messages": null}), "messages", "is missing"),
        (Chat, said(json!({"role": "function", "content": ""})), "messages[0].role", "only as"),
        (
            Chat,
            said(json!({"role": "user", "content": "", "name": 1})),
            "messages[0].name",
            "a string",
        ),
        (Chat, json!({"date": "2023-02-29"}), "date", "a date such as"),
        (Chat, json!({"store": false, "keep_prefix": true}), "keep_prefix", "store is false"),
        (
            Chat,
            json!({"continue_final_message": true, "add_generation_prompt": true}),
            "continue_final_message",
            "together",
        ),
        (Chat, said(image), "messages[0].content[0].type", "image_url"),
        (Chat, json!({"response_format": {"type": "xml"}}), "response_format.type", "xml"),
        (
            Chat,
            json!({"chat_template_kwargs": {"messages": []}}),
            "chat_template_kwargs",
            "cannot set",
        ),
        (Chat, json!({"reasoning_effort": "hard"}), "reasoning_effort", "one of none, minimal"),
        (Chat, json!({"grammar_id": "ab"}), "grammar_id", "needs grammar_name"),
        (Completion, json!({"logprobs": 65}), "logprobs", "from 0 to 64"),
        (Completion, json!({"best_of": 3}), "best_of", "only as 1"),
        (Completion, json!({"suffix": "."}), "suffix", "only as"),
        (Completion, json!({"prompt": [1, -2]}), "prompt", "token ids"),
        (Completion, json!({"prompt": ["a", "b"], "n": 65}), "n", "but is 130"),
    ] {
        let error = parse(endpoint, more).err().expect(param);
        assert_eq!((error.kind, error.param.as_deref()), (Kind::Invalid, Some(param)));
        assert!(error.message.contains(words), "{error}");
    }
}

#[test]
fn broken_json_is_refused_with_its_place() {
    let deep = format!(r#"{{"prompt": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    for (body, words) in [
        (r#"{"prompt": "a",}"#, "trailing comma at byte 16"),
        (r#"{"prompt": "a", "prompt": "b"}"#, r#""prompt" is repeated"#),
        (r#"{"prompt": "a"} {}"#, "trailing characters"),
        (r#"{"prompt": "\ud800"}"#, "surrogate"),
        (r#"{"prompt": "é", "top_p": NaN}"#, r#"at "NaN}""#),
        ("[]", "must be a JSON object"),
        (&deep, "token ids"),
    ] {
        let error = CompletionRequest::parse(Endpoint::Completion, body).err().unwrap();
        assert!(error.message.contains(words) && error.message.len() < 200, "{error}");
    }
}

#[test]
fn choices_go_prompt_by_prompt_with_consecutive_seeds() {
    let completion =
        parse(Endpoint::Completion, json!({"prompt": ["a", [7]], "n": 2, "seed": u64::MAX}));
    let completion = completion.unwrap();
    let seeds =
        [0, 1, 2, 3].map(|choice| completion.request_for(choice).params.sampling.seed.unwrap());
    assert_eq!(seeds, [u64::MAX, 0, u64::MAX, 0]);
    assert!(matches!(completion.request_for(1).prompt, Prompt::Raw(text) if text == "a"));
    assert!(matches!(completion.request_for(2).prompt, Prompt::Tokens(tokens) if tokens == [7]));
}

#[test]
fn a_schema_keeps_its_order_and_its_strings() {
    let body = r#"{"prompt": "a", "response_format": {"type": "json_schema", "json_schema":
        {"name": "x", "schema": {"properties": {"z \" \\": { }, "a": true}}}}}"#;
    let source = r#"{"properties":{"z \" \\":{},"a":true}}"#;
    let grammar = CompletionRequest::parse(Endpoint::Completion, body).unwrap().grammar;
    assert_eq!(grammar, Some(GrammarChoice::Source(Format::JsonSchema, source.into())));
}

/// Outputs on users' disks hold this hash, so its value may never change.
#[test]
fn the_hash_follows_the_meaning_and_not_the_spelling() {
    let hash = |more| hex(&parse(Endpoint::Chat, more).unwrap().hash(None));
    let plain = hash(json!({"max_tokens": 16, "temperature": 1}));
    assert_eq!(plain, "7f7dbf45261bec8082ee7e84efe01c8d32c1e7482cbba2ef1dabdac598722d53");
    let parts = json!([{"content": [{"type": "text", "text": "hi"}], "role": "user"}]);
    let respelled = json!({
        "temperature": 1.0, "max_completion_tokens": 16.0, "n": 1, "stop": null, "tools": [],
        "model": "any", "user": "me", "keep_prefix": true, "messages": parts, "seed": -1,
        "metadata": {"run": "7"}, "store": true, "prompt_cache_key": "k", "service_tier": "flex",
        "safety_identifier": "s", "logit_bias": {}, "prompt_cache_retention": "24h",
        "tool_choice": "none", "parallel_tool_calls": false,
    });
    assert_eq!(hash(respelled), plain);

    let changes = json!({
        "n": 2, "max_tokens": 2, "temperature": 1, "top_k": 1, "top_p": 1, "min_p": 1, "seed": 1,
        "repetition_penalty": 1, "presence_penalty": 1, "frequency_penalty": 1, "stop": "a",
        "logit_bias": {"5": 1}, "min_tokens": 1, "stop_token_ids": [5],
        "ignore_eos": true, "logprobs": true, "return_token_ids": true, "thinking_budget": 1,
        "messages": [{"role": "system", "content": "hi"}], "reasoning_effort": "none",
        "chat_template_kwargs": {"enable_thinking": true}, "date": "2026-01-31",
        "continue_final_message": true, "add_generation_prompt": true,
        "tools": [{"function": {"name": "f"}}],
    });
    let changes = changes.as_object().unwrap();
    let mut hashes: Vec<_> = changes.iter().map(|(key, value)| hash(json!({key: value}))).collect();
    hashes.push(hash(json!({})));
    assert_eq!(std::collections::BTreeSet::from_iter(hashes).len(), changes.len() + 1);
}

#[test]
fn json_comes_in_small_blocks_that_add_up() {
    let text = "é\"\n\u{1}🦀".repeat(5000);
    let numbers = Json::list((0..3000).map(Json::of));
    let json =
        Json::object(vec![("a\"", Json::string(&text)), ("b", numbers), ("c", Json::string(""))]);
    let blocks: Vec<_> = json.blocks().collect();
    assert!(blocks.iter().all(|block| block.len() < 8192));
    let expected = json!({"a\"": text, "b": Vec::from_iter(0..3000), "c": ""});
    assert_eq!(blocks.concat(), expected.to_string());
}

#[test]
fn a_model_answers_to_its_whole_name_and_to_the_last_part() {
    assert!(names_model("owner/Name", "owner/Name") && names_model("name", "owner/Name"));
    assert!(names_model("tiny", "/models/tiny.gguf") && names_model("tiny", "models/tiny/"));
    assert!(!names_model("other/Name", "owner/Name") && !names_model("gpt-4o", "tiny"));
}
