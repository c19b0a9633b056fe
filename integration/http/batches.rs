//! `/v1/batches`.

use std::path::Path;

use super::files::{get, id_of, upload};
use super::*;
use crate::support::{arg, long_model, succeeds, temp_dir};

fn create(address: &str, bodies: &[Value], headers: &[&str]) -> Value {
    let line = |(index, body): (usize, &Value)| {
        let urls = [("prompt", COMPLETIONS), ("input", "/v1/responses")];
        let url = urls.iter().find(|(key, _)| !body[key].is_null()).map_or(CHAT, |(_, url)| url);
        format!("{}\n", json!({"custom_id": index.to_string(), "url": url, "body": body}))
    };
    let text = String::from_iter(bodies.iter().enumerate().map(line));
    create_from(address, &upload(address, text.as_bytes()).json(200)["id"], headers).json(200)
}

fn create_from(address: &str, file_id: &Value, headers: &[&str]) -> Reply {
    let body = json!({"input_file_id": file_id, "endpoint": CHAT, "completion_window": "24h"});
    request(address, "POST /v1/batches", headers, body.to_string().as_bytes())
}

async fn until(address: &str, batch: &Value, is_reached: impl Fn(&Value) -> bool) -> Value {
    let now = || get(address, &format!("/v1/batches/{}", id_of(batch))).json(200);
    eventually("the batch gets there", async || Some(now()).filter(&is_reached)).await
}

async fn until_status(address: &str, batch: &Value, status: &str) -> Value {
    until(address, batch, |now| now["status"] == status).await
}

fn cancel(address: &str, batch: &Value) -> Reply {
    request(address, &format!("POST /v1/batches/{}/cancel", id_of(batch)), &[], b"")
}

/// In the order of the input.
fn records(address: &str, file_id: &Value) -> Vec<Value> {
    let text = get(address, &format!("/v1/files/{}/content", file_id.as_str().unwrap())).text();
    let mut records = Vec::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
    records.sort_by_key(|record| record["queuellm"]["line"].as_u64());
    records
}

fn server_in(state: &Path, model: &Path) -> Command {
    Server::command(arg(model), &["--state-dir", arg(state), "--model-name=tiny"])
}

fn start(mut command: Command) -> (Server, String) {
    command.args(["--threads=1", "--http=127.0.0.1:0"]);
    let mut server = Server::start_command(command);
    let address = server.http_address();
    (server, address)
}

#[tokio::test]
#[ignore = "needs python3 with openai"]
async fn the_official_client_gets_every_answer_once_although_the_server_is_killed() {
    let (state, model) = (temp_dir(), long_model());
    let client = |step, address: &str| {
        let url = format!("http://{address}/v1");
        succeeds(Command::new("python3").args(["integration/http/batch_client.py", step, &url]));
    };
    let (server, address, first) = occupied(server_in(state.path(), model.path())).await;
    client("upload", &address);
    until_requests(&server, 1, 2).await;
    // At the lowest priority its turn comes after a few lines, and it then keeps the only slot.
    let _second = send(&address, "POST /v1/completions", &[], &endless(json!({"priority": -100})));
    until_requests(&server, 1, 3).await;
    drop(first);
    let batch = &get(&address, "/v1/batches").json(200)["data"][0];
    let midway = until(&address, batch, |now| now["request_counts"]["completed"] != 0).await;
    assert!(midway["request_counts"]["completed"].as_u64().unwrap() < 8, "{midway}");
    drop(server);

    let (_server, address) = start(server_in(state.path(), model.path()));
    client("download", &address);
}

#[tokio::test]
async fn a_batch_outlasts_a_drain_and_another_model_and_a_cancelled_one_keeps_its_answers() {
    let (state, long) = (temp_dir(), long_model());
    let (mut server, address) = start(server_in(state.path(), long.path()));
    let endless = serde_json::from_slice(&endless(json!({}))).unwrap();
    let batch = create(&address, &[chat("Hello", json!({})), endless], &["idempotency-key: a"]);
    let before = until(&address, &batch, |now| now["request_counts"]["completed"] == 1).await;
    let again = |key| create_from(&address, &batch["input_file_id"], &[key]);
    assert_eq!(again("idempotency-key: a").json(200), before);
    let other = upload(&address, b"").json(200);
    assert_error(
        create_from(&address, &other["id"], &["idempotency-key: a"]),
        409,
        "conflict",
        "differs",
    );

    // A short batch does not wait for a long one.
    let short = create(&address, &[chat("Hi", json!({}))], &[]);
    let short = until_status(&address, &short, "completed").await;
    assert_error(cancel(&address, &short), 409, "conflict", "completed");
    assert!(short["error_file_id"].is_null());
    server.stop().await;

    let (other_server, address) = start(server_in(state.path(), Path::new(&model("mistral"))));
    let own = create(&address, &[json!({"prompt": "a", "max_tokens": 1})], &[]);
    until_status(&address, &own, "completed").await;
    let left = until_status(&address, &batch, "in_progress").await;
    assert_eq!(
        (&left["request_counts"], &left["queuellm"]["crashes"]),
        (&before["request_counts"], &json!(0))
    );
    drop(other_server);

    let (server, address) = start(server_in(state.path(), long.path()));
    until_requests(&server, 1, 0).await;
    assert_eq!(cancel(&address, &batch).json(200)["status"], "cancelling");
    let cancelled = until_status(&address, &batch, "cancelled").await;
    until_requests(&server, 0, 0).await;
    assert_eq!(cancelled["request_counts"], json!({"total": 2, "completed": 1, "failed": 0}));
    assert_eq!(records(&address, &cancelled["output_file_id"]).len(), 1);
    let folder = state.path().join("batches").join(id_of(&batch));
    eventually("its folder is removed", async || (!folder.exists()).then_some(())).await;
}

#[tokio::test]
async fn a_batch_that_keeps_killing_the_server_fails_with_its_answers() {
    let (state, long) = (temp_dir(), long_model());
    let (server, address) = start(server_in(state.path(), long.path()));
    let endless = serde_json::from_slice(&endless(json!({}))).unwrap();
    let batch = create(&address, &[chat("Hello", json!({})), endless], &[]);
    let running = until(&address, &batch, |now| now["request_counts"]["completed"] == 1).await;
    assert_eq!(running["queuellm"]["crashes"], 1);
    drop(server);
    let path = state.path().join(format!("batches/{}.json", id_of(&batch)));
    crate::support::edit_json(&path, |batch| batch["queuellm"]["crashes"] = json!(5));
    let (_server, address) = start(server_in(state.path(), long.path()));
    let failed = until_status(&address, &batch, "failed").await;
    assert!(failed["errors"]["data"][0]["message"].as_str().unwrap().contains("died 5 times"));
    assert_eq!(records(&address, &failed["output_file_id"]).len(), 1);
}

#[tokio::test]
async fn lines_meet_the_servers_policy_and_a_bad_file_fails_its_batch() {
    let flags = ["--require-grammar", "--preload-grammar=terms=config/terms.gbnf"];
    let (_server, address) = http_server(&model("llama"), &flags);
    let named = chat("Hello", json!({"grammar_name": "terms", "seed": 1, "top_p": 0.9}));
    let bodies = [
        named.clone(),
        chat("Hello", json!({})),
        chat("Hello", json!({"grammar_name": "terms", "logprobs": true, "top_logprobs": 1})),
        chat("Hello", json!({"grammar_name": "none"})),
        with(named.clone(), json!({"model": "gpt-4o"})),
        with(named.clone(), json!({"messages": null, "input": "Hello"})),
    ];
    let batch = until_status(&address, &create(&address, &bodies, &[]), "completed").await;
    let answers = records(&address, &batch["output_file_id"]);
    assert_eq!(
        answers[0]["response"]["body"]["choices"],
        post(&address, CHAT, &named).json(200)["choices"]
    );
    let [completion, response] = [0, 1].map(|line| &answers[line]["response"]["body"]);
    assert_eq!(
        response["output"][0]["content"][0]["text"],
        completion["choices"][0]["message"]["content"]
    );
    assert_eq!(
        batch["usage"]["total_tokens"],
        2 * response["usage"]["total_tokens"].as_u64().unwrap()
    );
    let errors = records(&address, &batch["error_file_id"]);
    let codes = Vec::from_iter(errors.iter().map(|record| record["error"]["code"].clone()));
    assert_eq!(
        codes,
        ["grammar_required", "grammar_required", "grammar_not_found", "model_not_found"]
    );

    let line = json!({"custom_id": "\u{a0a}", "url": CHAT, "body": named});
    let wide =
        Vec::from_iter(format!("\u{feff}{line}\r\n").encode_utf16().flat_map(u16::to_le_bytes));
    let saved = create_from(&address, &upload(&address, &wide).json(200)["id"], &[]).json(200);
    let saved =
        records(&address, &until_status(&address, &saved, "completed").await["output_file_id"]);
    assert_eq!(saved[0]["response"]["body"]["choices"], answers[0]["response"]["body"]["choices"]);

    let compressed = upload(&address, b"\x1f\x8b\x08\x00").json(200);
    let failed = create_from(&address, &compressed["id"], &[]).json(200);
    let failed = until_status(&address, &failed, "failed").await;
    let message = failed["errors"]["data"][0]["message"].as_str().unwrap();
    assert!(message.starts_with(&format!("{} is compressed", id_of(&compressed))), "{message}");
    assert_error(create_from(&address, &json!("file-0"), &[]), 404, "not_found", "no file");
    assert_error(
        create_from(&address, &batch["output_file_id"], &[]),
        400,
        "invalid_value",
        "purpose",
    );
}

#[tokio::test]
async fn lines_wait_for_a_full_queue_and_come_back_when_they_are_displaced() {
    let long = long_model();
    let (server, address, holder) =
        occupied(Server::command(arg(long.path()), &["--queue-depth=4"])).await;
    let bodies = Vec::from_iter((0..5).map(|seed| chat("Hello", json!({"seed": seed}))));
    let displaced = create(&address, &bodies, &[]);
    until_requests(&server, 1, 2).await;
    // Two callers fill the queue, and the third takes the place of a line. A stream's status comes
    // after 5 s, so they have all been queued by then.
    let body = br#"{"prompt": "a", "max_tokens": 1, "stream": true}"#;
    let others =
        [(); 3].map(|()| send(&address, "POST /v1/completions", &[], body)).map(Reply::read);
    let refused = create(&address, &bodies, &[]);
    until_status(&address, &refused, "in_progress").await;
    drop(holder);
    others.into_iter().for_each(|reply| drop(reply.events()));
    for batch in [displaced, refused] {
        let batch = until_status(&address, &batch, "completed").await;
        assert_eq!(batch["request_counts"], json!({"total": 5, "completed": 5, "failed": 0}));
    }
}
