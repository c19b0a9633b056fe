//! `queuellm serve --http`, as its callers see it.

mod answers;
mod conversations;
mod defaults;
mod grammar_load;
mod leaks;
mod limits;
mod tools;

use serde_json::{Value, json};

use crate::support::http::{CHAT, COMPLETIONS, Reply, post, request, send};
use crate::support::model;
use crate::support::server::Server;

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
