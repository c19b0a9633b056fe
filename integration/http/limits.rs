//! The token, the grammar policy, the queue and the budget, which the two doors share.

use std::thread;

use super::*;
use crate::support::server::{eventually, health, request as grpc_request};
use crate::support::{arg, long_model, peak_rss, refusal, temp_dir};

#[test]
fn the_door_is_shut_by_default_and_needs_a_token_beyond_loopback() {
    assert!(!Server::start(&model("llama"), &[]).log().contains("HTTP"));
    let message = refusal(&mut Server::command(&model("llama"), &["--http=0.0.0.0:0"]));
    assert!(message.contains("0.0.0.0:0 is beyond loopback"), "{message}");
}

#[test]
fn all_but_health_needs_the_token() {
    let folder = temp_dir();
    let token = folder.path().join("token");
    std::fs::write(&token, "secret\n").unwrap();
    let (_server, address) = http_server(&model("llama"), &["--token-file", arg(&token)]);
    let body = chat("Hello", json!({})).to_string();
    for start in ["POST /v1/chat/completions", "GET /v1/models", "GET /v1/models/llama"] {
        let call = |headers: &[&str]| request(&address, start, headers, body.as_bytes());
        assert_error(call(&[]), 401, "invalid_api_key", "Bearer");
        assert_error(call(&["authorization: Bearer wrong"]), 401, "invalid_api_key", "wrong");
        call(&["authorization: Bearer secret", "origin: app://chat"]).json(200);
    }
    assert_eq!(request(&address, "GET /health", &[], b"").json(200)["state"], "STATE_READY");
}

#[test]
fn bad_requests_get_errors_that_name_the_cause() {
    let (_server, address) =
        http_server(&model("llama"), &["--queue-depth=4", "--model-name=a/b c"]);
    for (more, status, code, words) in [
        (json!({"model": "gpt-4o"}), 404, "model_not_found", r#"only "a/b c""#),
        (json!({"max_tokens": 5000}), 400, "context_length_exceeded", "context of 4096"),
        (json!({"tools": [{"type": "web"}]}), 400, "unsupported_parameter", "tools"),
        (json!({"n": 5}), 400, "invalid_value", "queue_depth"),
        (json!({"grammar": "root ::= x"}), 400, "invalid_grammar", "line 1"),
        (json!({"grammar_name": "none"}), 400, "grammar_not_found", "none"),
        (json!({"thinking_budget": 4}), 400, "invalid_value", "needs a grammar"),
        (json!({"user": "a\nb", "stream": true}), 400, "invalid_value", "user"),
    ] {
        assert_error(post(&address, CHAT, &chat("Hello", more)), status, code, words);
    }
    let raw =
        |headers: &[&str], body: &[u8]| request(&address, "POST /v1/completions", headers, body);
    assert_error(
        raw(&[], b"{\"prompt\": [448]}"),
        400,
        "invalid_value",
        "prompt must be below 448",
    );
    assert_error(raw(&[], b"{\"prompt\":"), 400, "invalid_json", "EOF");
    assert_error(raw(&[], b"{\"prompt\": \"\xe9\"}"), 400, "invalid_encoding", "byte 13");
    assert_error(raw(&["content-encoding: gzip"], b"{}"), 400, "invalid_value", "compressed");
    assert_error(raw(&["origin: https://page.test"], b"{}"), 403, "forbidden", "web page");
    let mut large = vec![b' '; 17 << 20];
    assert_error(raw(&[], &large), 413, "request_too_large", "16MiB");
    large.splice(..0, *b"1100000\r\n");
    large.extend(b"\r\n0\r\n\r\n");
    assert_error(raw(&["transfer-encoding: chunked"], &large), 413, "request_too_large", "16MiB");
    let pieces = b"9\r\n{\"prompt\"\r\n15\r\n:\"a\", \"max_tokens\":1}\r\n0\r\n\r\n";
    assert_eq!(raw(&["transfer-encoding: chunked"], pieces).json(200)["model"], "a/b c");

    let get = |path: &str| request(&address, &format!("GET {path}"), &[], b"");
    assert_error(get("/v1/embeddings"), 404, "unknown_url", "/v1/completions");
    assert_error(get(CHAT), 405, "method_not_allowed", "POST");
    assert_eq!(get("/v1/models/a%2Fb%20c").json(200), get("/v1/models").json(200)["data"][0]);
    assert_eq!(get("/v1/models/a%2Fb%20c/").json(200)["id"], "a/b c");
    let ids = post(&address, COMPLETIONS, &json!({"prompt": vec![7; 4097]}));
    assert_error(ids, 400, "context_length_exceeded", "context of 4096");
}

#[test]
fn a_path_may_end_in_one_slash_and_takes_one_method() {
    let (_server, address) = http_server(&model("llama"), &["--model-name=a/b"]);
    let ask = |start: &str| request(&address, start, &[], b"");
    for path in ["/health", "/health/", "/v1/models", "/v1/models/?a=b", "/v1/models/a/b"] {
        let length = format!("content-length: {}\r\n", ask(&format!("GET {path}")).text().len());
        let reply = ask(&format!("HEAD {path}"));
        assert!(reply.status == 200 && reply.head.contains(&length), "{}", reply.head);
        assert_eq!(reply.text(), "");
        let reply = ask(&format!("POST {path}"));
        assert!(reply.head.contains("allow: get\r\n"), "{}", reply.head);
        assert_error(reply, 405, "method_not_allowed", "takes GET");
    }
    assert_error(ask("POST /v1/completions/"), 400, "invalid_json", "must be a JSON object");
    assert_error(ask("GET /health//"), 404, "unknown_url", "/health//");
    assert_error(ask("GET /v1/models/%ff%2"), 404, "model_not_found", "\u{fffd}%2");
}

#[test]
fn a_server_that_requires_a_grammar_takes_only_a_loaded_one() {
    let flags = ["--require-grammar", "--preload-grammar=terms=config/terms.gbnf"];
    let (_server, address) = http_server(&model("llama"), &flags);
    let ask = |more| post(&address, CHAT, &chat("Hello", more));
    let any_object = json!({"response_format": {"type": "json_object"}});
    for free in [json!({}), json!({"grammar": "root ::= .*"}), any_object] {
        assert_error(ask(free), 400, "grammar_required", "require_grammar");
    }
    let answer = ask(json!({"grammar_name": "terms", "max_tokens": 600})).json(200);
    assert_eq!(answer["choices"][0]["grammar_complete"], true);
    ask(json!({"grammar_name": "terms", "grammar_id": answer["grammar_id"]})).json(200);
    let insisting = ask(json!({"grammar_name": "terms", "grammar_id": "other"}));
    assert_error(insisting, 400, "grammar_not_found", "has the id");
}

#[tokio::test]
async fn both_doors_fill_one_queue_and_leaving_frees_it() {
    let folder = long_model();
    let (server, address) = http_server(arg(folder.path()), &["--max-batch=1", "--queue-depth=1"]);
    let start = "POST /v1/completions";
    let streaming = request(&address, start, &[], &endless(json!({"stream": true})));
    until_requests(&server, 1, 0).await;
    let waiting = send(&address, start, &[], &endless(json!({})));
    until_requests(&server, 1, 1).await;
    assert_error(post(&address, CHAT, &chat("a", json!({}))), 429, "no_room", "queue is full");
    let refused = server.client().await.generate(grpc_request("a", 1)).await.unwrap_err();
    assert!(refused.message().contains("queue is full"), "{refused}");
    drop(waiting);
    until_requests(&server, 1, 0).await;
    drop(streaming);
    until_requests(&server, 0, 0).await;
}

#[tokio::test]
async fn both_doors_count_against_one_limit_of_connections() {
    let mut command = Server::command(&model("llama"), &["--http=127.0.0.1:0"]);
    command.env("QUEUELLM_MAX_CONNECTIONS", "1");
    let mut server = Server::start_command(command);
    let client = server.client().await;
    health(&client).await;
    let address = server.http_address();
    assert_eq!(request(&address, "GET /health", &[], b"").json(200)["state"], "STATE_READY");
    let refused = post(&address, CHAT, &chat("a", json!({})));
    assert!(refused.retry_after() >= 5);
    assert_error(refused, 429, "no_room", "server.max_connections is 1");
    let is_logged = async || server.log().contains("max_connections is 1").then_some(());
    eventually("the refusal is logged", is_logged).await;
}

#[tokio::test]
async fn long_waits_show_signs_of_life_and_a_late_failure_is_no_success() {
    let folder = long_model();
    let flags = ["--max-batch=1", "--drain-seconds=1", "--no-speculation"];
    let (mut server, address) = http_server(arg(folder.path()), &flags);
    let open = |body: &[u8]| send(&address, "POST /v1/completions", &[], body);
    let first = open(&endless(json!({})));
    until_requests(&server, 1, 0).await;
    let second = open(&endless(json!({"stream": true})));
    until_requests(&server, 1, 1).await;
    let third = open(br#"{"prompt": "a", "max_tokens": 1}"#);
    let [mut whole, mut stream, mut patient] = [first, second, third].map(Reply::read);
    assert_eq!(stream.chunk().unwrap(), ": queued, in place 1\n\n");
    assert_eq!([whole.chunk().unwrap(), patient.chunk().unwrap()], ["\n", "\n"]);

    let blocking = open(&endless(json!({})));
    until_requests(&server, 1, 3).await;
    drop((whole, stream));
    assert_eq!(patient.json(200)["usage"]["completion_tokens"], 1);

    let mut whole = Reply::read(blocking);
    let stream = Reply::read(open(&endless(json!({"stream": true}))));
    server.terminate();
    server.wait_for_log("draining");
    let draining = request(&address, "GET /health", &[], b"");
    assert!(draining.retry_after() >= 5);
    assert_eq!(draining.json(503)["state"], "STATE_DRAINING");
    let rest =
        String::from_iter(std::iter::from_fn(|| whole.chunk().inspect(|c| assert_ne!(c, ""))));
    assert_eq!(serde_json::from_str::<Value>(&rest).unwrap()["error"]["code"], "unavailable");
    let text = stream.text();
    assert!(text.contains(r#"data: {"error":"#) && !text.contains("[DONE]"), "{text}");
    assert_eq!(server.exit_status().await.code(), Some(0));
}

#[tokio::test]
async fn large_bodies_and_large_answers_stay_within_the_budget() {
    let (server, address) = http_server(&model("llama"), &["--memory=96MiB"]);
    let reserved = health(&server.client().await).await.memory_reserved_bytes;
    let scored =
        json!({"prompt": vec![7; 600], "n": 2, "max_tokens": 0, "echo": true, "logprobs": 64});
    let scored = scored.to_string();
    let ids = format!(r#"{{"prompt": [{}0]}}"#, "0,".repeat(500_000));
    let nested = format!(r#"{{"prompt": "a", "logit_bias": [{}0]}}"#, "[],".repeat(300_000));
    let huge = " ".repeat(15 << 20);
    let open = |body: &str| send(&address, "POST /v1/completions", &[], body.as_bytes());
    // Each of these answers is over a megabyte, and none is read until the end.
    let stalled = Vec::from_iter((0..3).map(|_| Reply::read(open(&scored))));
    thread::scope(|scope| {
        for body in [&ids, &nested, &huge].repeat(3) {
            scope.spawn(|| {
                let reply = Reply::read(open(body));
                assert!([400, 413, 429].contains(&reply.status), "{}", reply.text());
            });
        }
    });
    assert_error(Reply::read(open(&huge)), 413, "request_too_large", "beyond the memory budget");
    assert!(stalled.into_iter().all(|reply| reply.text().len() > 1 << 20));
    assert!(peak_rss(server.pid()).unwrap() <= 96 << 20);
    let client = server.client().await;
    let is_back = async || (health(&client).await.memory_reserved_bytes <= reserved).then_some(());
    eventually("all memory is given back", is_back).await;
}
