//! `queuellm serve --http`, as its callers see it.

mod agent_apis;
mod answers;
mod batches;
mod chat_formats;
pub mod conversations;
mod crowds;
mod defaults;
mod files;
mod grammar_load;
mod idempotency;
mod leaks;
mod limits;
mod steering;
mod structured;
mod tokens;
mod tools;
mod waits;

use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::http::{CHAT, COMPLETIONS, Reply, post, request, send};
use crate::support::model;
use crate::support::server::{Server, eventually, health};

/// A server, and the address of its HTTP door.
fn http_server(model: &str, args: &[&str]) -> (Server, String) {
    let mut server = Server::start(model, &[&["--threads=1", "--http=127.0.0.1:0"], args].concat());
    let address = server.http_address();
    (server, address)
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn chat(content: &str, more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": content}], "max_tokens": 8}), more)
}

fn schema_format(schema: Value) -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})
}

#[track_caller]
fn assert_error(reply: Reply, status: u16, code: &str, words: &str) {
    let error = &reply.json(status)["error"];
    assert_eq!(error["code"], code, "{error}");
    assert!(error["message"].as_str().unwrap().contains(words), "{error}");
}

/// Far more work than a test waits for.
fn endless(more: Value) -> Vec<u8> {
    let body = json!({"prompt": "Once", "max_tokens": 200_000, "ignore_eos": true});
    with(body, more).to_string().into_bytes()
}

async fn until_requests(server: &Server, running: u32, queued: u32) {
    let client = server.client().await;
    eventually(&format!("{running} run and {queued} wait"), async || {
        let now = health(&client).await;
        ((now.running_requests, now.queue_depth) == (running, queued)).then_some(())
    })
    .await;
}

/// A server with one batch slot, its HTTP address, and the request that holds the slot.
async fn occupied(mut command: Command) -> (Server, String, TcpStream) {
    command.args(["--threads=1", "--http=127.0.0.1:0", "--max-batch=1", "--no-speculation"]);
    let mut server = Server::start_command(command);
    let address = server.http_address();
    let holder = send(&address, "POST /v1/completions", &[], &endless(json!({})));
    until_requests(&server, 1, 0).await;
    (server, address, holder)
}
