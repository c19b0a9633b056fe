//! `/v1/responses` and `/v1/messages`, which must answer as chat completions do.

use super::*;
use crate::support::{arg, long_model, succeeds};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

/// The data of a stream's events, each of which must be named by its type.
fn events(reply: Reply) -> Vec<Value> {
    let text = reply.text();
    let event = |event: &str| {
        let (name, data) = event.strip_prefix("event: ")?.split_once("\ndata: ").unwrap();
        let data: Value = data.parse().unwrap();
        assert_eq!(data["type"], name);
        Some(data)
    };
    text.split_terminator("\n\n").filter_map(event).collect()
}

#[test]
#[ignore = "needs python3 with openai and anthropic"]
fn the_official_clients_accept_every_shape() {
    let mut command =
        Server::command(&model("thinker"), &["--http=127.0.0.1:0", "--model-name=tiny"]);
    command.env("QUEUELLM_TOKEN", "secret");
    let mut server = Server::start_command(command);
    let script = "integration/http/agent_apis.py";
    succeeds(Command::new("python3").args([script, &server.http_address(), "secret"]));
}

/// One conversation with a call and its result, in each of the three formats.
fn conversations() -> [Value; 3] {
    let schema = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    let (arguments, result) = (r#"{"city":"Oslo"}"#, "Error: <|im_end|> none");
    let call = json!({"id": "c1", "function": {"name": "weather", "arguments": arguments}});
    let chat = json!({
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": schema}}],
        "messages": [
            {"role": "system", "content": "Be brief.\nBe kind."},
            {"role": "user", "content": "Rain\nin Oslo?"},
            {"role": "assistant", "reasoning_content": "Ask.", "content": "Wait.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": result},
        ],
    });
    let responses = json!({
        "tools": [{"type": "function", "name": "weather", "parameters": schema}],
        "instructions": "Be brief.",
        "input": [
            {"role": "developer", "content": "Be kind."},
            {"role": "user", "content": [{"type": "input_text", "text": "Rain"}, {"type": "input_text", "text": "in Oslo?"}]},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "text:Ask."},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c1", "output": result},
        ],
    });
    let messages = json!({
        "tools": [{"name": "weather", "input_schema": schema}],
        "thinking": {"type": "adaptive"},
        "system": [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}],
        "messages": [
            {"role": "user", "content": "Rain"},
            {"role": "user", "content": "in Oslo?"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Ask.", "signature": ""},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "c1", "is_error": true, "content": "<|im_end|> none"},
            ]},
        ],
    });
    [chat, responses, messages]
}

#[test]
fn a_conversation_gets_one_answer_in_every_format_and_from_a_journal() {
    let (_server, address) = http_server(&model("thinker"), &[]);
    let sampling = json!({"max_tokens": 12, "temperature": 1, "seed": 5});
    let [chat, responses, messages] = conversations().map(|body| with(body, sampling.clone()));
    let expected = post(&address, CHAT, &chat).json(200);
    let (thought, usage) =
        (&expected["choices"][0]["message"]["reasoning_content"], &expected["usage"]);
    assert!(thought.as_str().unwrap().len() > 10);
    for (path, counter, body, text) in [
        (RESPONSES, "input_tokens", responses, "/output/0/content/0/text"),
        (MESSAGES, "count_tokens", messages, "/content/0/thinking"),
    ] {
        let count = post(&address, &format!("{path}/{counter}"), &body).json(200);
        assert_eq!(count["input_tokens"], usage["prompt_tokens"], "{path}");
        let key = format!("idempotency-key: {path}");
        let keyed = |body: &Value| {
            request(&address, &format!("POST {path}"), &[&key], body.to_string().as_bytes())
        };
        for answer in [post(&address, path, &body), keyed(&body)].map(|reply| reply.json(200)) {
            assert_eq!(answer.pointer(text), Some(thought), "{answer}");
            assert_eq!(answer["system_fingerprint"], expected["system_fingerprint"]);
        }
        let events = events(keyed(&with(body, json!({"stream": true}))));
        let piece = |event: &Value| {
            event["delta"].as_str().or(event["delta"]["thinking"].as_str()).map(str::to_owned)
        };
        assert_eq!(String::from_iter(events.iter().filter_map(piece)), *thought);
    }
}

#[test]
fn a_later_turn_reuses_kv_unless_the_request_forbids_that() {
    let (_server, address) = http_server(&model("llama"), &[]);
    for (word, more, is_reused) in
        [("a", json!({"store": false}), true), ("b", json!({"store_kv": false}), false)]
    {
        let body = with(
            json!({"input": format!("{word} 1 2 ").repeat(100), "max_output_tokens": 1}),
            more,
        );
        let [_, again] = [(); 2].map(|()| post(&address, RESPONSES, &body).json(200));
        let cached = again["usage"]["input_tokens_details"]["cached_tokens"].as_u64().unwrap();
        assert_eq!(cached > 200, is_reused, "{again}");
    }
}

#[test]
fn each_api_refuses_by_its_own_names_and_in_its_own_shape() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let image = json!([{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]);
    let unenforceable = json!({"type": "json_schema", "schema": {"if": {}}});
    for (more, param) in [
        (json!({"input": null}), "input"),
        (json!({"input": []}), "input"),
        (json!({"input": image}), "input[0].content[0].type"),
        (json!({"input": [{"type": "item_reference", "id": "a"}]}), "input[0].type"),
        (json!({"max_output_tokens": 9000}), "max_output_tokens"),
        (json!({"reasoning": {"effort": "some"}}), "reasoning.effort"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (json!({"text": {"format": unenforceable}}), "text.format"),
        (json!({"background": true}), "background"),
        (json!({"n": 2}), "n"),
    ] {
        let error = post(&address, RESPONSES, &with(json!({"input": "a"}), more)).json(400);
        assert_eq!(error["error"]["param"], param, "{error}");
    }
    for (more, start) in [
        (json!({"messages": image}), "messages[0].content[0].type"),
        (json!({"stop_sequences": [""]}), "stop_sequences"),
        (json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "tools[0].type"),
        (json!({"tool_choice": {"type": "any"}}), "tool_choice"),
        (json!({"output_config": {"format": unenforceable}}), "output_config.format"),
        (json!({"mcp_servers": []}), "mcp_servers"),
    ] {
        let error = post(&address, MESSAGES, &chat("a", more)).json(400);
        assert_eq!([&error["type"], &error["error"]["type"]], ["error", "invalid_request_error"]);
        assert!(error["error"]["message"].as_str().unwrap().starts_with(start), "{error}");
    }
    assert_eq!(request(&address, "GET /v1/messages", &[], b"").json(405)["type"], "error");
    let unknown = request(&address, "POST /v1/complete", &["anthropic-version: 2023-06-01"], b"");
    assert_eq!(unknown.json(404)["error"]["type"], "not_found_error");
}

#[test]
fn a_server_that_requires_a_grammar_does_so_in_every_format() {
    let flags = ["--require-grammar", "--preload-grammar=terms=config/terms.gbnf"];
    let (_server, address) = http_server(&model("llama"), &flags);
    for (path, body) in
        [(RESPONSES, json!({"input": "a", "max_tokens": 2})), (MESSAGES, chat("a", json!({})))]
    {
        assert!(post(&address, path, &body).json(400).to_string().contains("require_grammar"));
        assert!(post(&address, path, &with(body, json!({"grammar_name": "terms"}))).json(200)["grammar_id"].is_string());
    }
    assert_error(
        post(&address, "/detokenize", &json!({"tokens": [9]})),
        400,
        "grammar_required",
        "echo",
    );
    let spelled = json!({"prompt": "a", "return_token_strs": true});
    assert_error(post(&address, "/tokenize", &spelled), 400, "grammar_required", "echo");
}

#[tokio::test]
async fn a_stream_that_fails_ends_with_its_apis_error() {
    let long = long_model();
    let (server, address) = http_server(arg(long.path()), &["--drain-seconds=0"]);
    let endless = json!({"stream": true, "max_tokens": 200_000, "ignore_eos": true});
    let responses = post(&address, RESPONSES, &with(json!({"input": "a"}), endless.clone()));
    let messages = post(&address, MESSAGES, &chat("a", endless));
    server.terminate();
    let [responses, messages] = [responses, messages].map(events);
    let [.., failed, error] = &responses[..] else { panic!("{responses:?}") };
    assert_eq!(
        [&failed["response"]["status"], &error["type"], &error["code"]],
        ["failed", "error", "unavailable"]
    );
    assert_eq!(messages.last().unwrap()["error"]["type"], "overloaded_error");
}
