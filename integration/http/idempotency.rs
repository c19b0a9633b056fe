//! `Idempotency-Key`.

use super::*;
use crate::support::server::proto;
use crate::support::{arg, long_model, temp_dir};

fn keyed(address: &str, key: &str, body: &Value) -> Reply {
    let path = if body["prompt"].is_null() { CHAT } else { COMPLETIONS };
    let header = format!("Idempotency-Key: {key}");
    request(address, &format!("POST {path}"), &[&header], body.to_string().as_bytes())
}

#[tokio::test]
async fn a_retry_gets_the_first_answer_and_costs_no_pass() {
    let (server, address) = http_server(&model("thinker"), &[]);
    let client = server.client().await;
    let shared = json!({"n": 2, "temperature": 1.5, "max_tokens": 12, "return_token_ids": true});
    let scored = json!({"prompt": ["a b", [9, 8]], "echo": true, "logprobs": 2});
    let constrained = chat("Hello", json!({"grammar": "root ::= [a-z]+", "thinking_budget": 3}));
    for (key, path, body) in [("a", COMPLETIONS, scored), ("b", CHAT, constrained)] {
        let body = with(body, shared.clone());
        let reply = keyed(&address, key, &body);
        assert!(!reply.head.contains("idempotent-replayed"));
        let (first, passes) = (reply.json(200), health(&client).await.passes);
        let retry = keyed(&address, &format!("\"{key}\""), &body);
        assert!(retry.head.contains("idempotent-replayed: true"));
        assert_eq!(with(retry.json(200), json!({"created": first["created"]})), first);
        let chunks = keyed(&address, key, &with(body.clone(), json!({"stream": true}))).events();
        assert!(chunks.iter().all(|chunk| chunk["id"] == first["id"]));
        assert!(health(&client).await.passes <= passes + 1);

        let seeded = with(body, json!({"seed": first["seed"]}));
        assert_eq!(post(&address, path, &seeded).json(200)["choices"], first["choices"]);
        let different = keyed(&address, key, &seeded);
        assert!(different.head.contains("x-should-retry: false"));
        assert_error(different, 409, "conflict", "Idempotency-Key belongs to a different request");
    }
    let private = chat("Hello", json!({"store": false}));
    assert_error(keyed(&address, "c", &private), 400, "invalid_value", "may not be stored");
    keyed(&address, "stainless-python-retry-1", &private).json(200);
    assert_error(keyed(&address, &"k".repeat(129), &private), 400, "invalid_value", "128 bytes");
}

#[tokio::test]
async fn the_request_outlives_its_connection_and_the_server() {
    let (state, long) = (temp_dir(), long_model());
    let start = || http_server(arg(long.path()), &["--state-dir", arg(state.path())]);
    let more = json!({"stream": true, "temperature": 1, "return_token_ids": true});
    let body: Value = serde_json::from_slice(&endless(more)).unwrap();
    let tokens = |address: &str, count: usize| {
        let (mut reply, mut text) = (keyed(address, "story", &body), String::new());
        loop {
            text += &reply.chunk().unwrap();
            let data = text.split("\n\n").filter_map(|event| event.strip_prefix("data: "));
            let chunks = data.filter_map(|chunk| chunk.parse::<Value>().ok());
            let ids =
                chunks.flat_map(|it| it["choices"][0]["token_ids"].as_array().unwrap().clone());
            let ids = Vec::from_iter(ids.take(count));
            if ids.len() == count {
                return ids;
            }
        }
    };
    let (server, address) = start();
    let before = tokens(&address, 10);
    let client = server.client().await;
    let passes = health(&client).await.passes;
    eventually("it goes on", async || (health(&client).await.passes > passes + 20).then_some(()))
        .await;
    drop(server);

    let (server, address) = start();
    until_requests(&server, 1, 0).await;
    assert_eq!(tokens(&address, 60)[..10], before);
    let cancel = proto::CancelRequest { request_id: "story".into(), ..Default::default() };
    assert!(server.client().await.cancel(cancel).await.unwrap().into_inner().was_unfinished);
    let whole = with(body.clone(), json!({"stream": false}));
    assert_error(keyed(&address, "story", &whole), 400, "invalid_value", "Cancel");
}
