//! What an operator sees of a server, and does to it.

mod logs;
mod metrics;
mod requests;
mod status;
mod storage;

use std::net::TcpStream;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::support::http::{self, COMPLETIONS};
use crate::support::server::{Server, eventually, proto, request};
use crate::support::{arg, json_of, long_model, model, queuellm, refusal, stderr_of, temp_dir};

const TOKEN: &str = "authorization: Bearer sesame";

/// A server, and its HTTP address.
fn start(mut command: Command) -> (Server, String) {
    command.args(["--threads=1", "--http=127.0.0.1:0", "--no-speculation"]);
    let mut server = Server::start_command(command);
    let address = server.http_address();
    (server, address)
}

fn start_with_token(model: &str, args: &[&str]) -> (Server, String) {
    let mut command = Server::command(model, args);
    command.env("QUEUELLM_SERVER_TOKEN", "sesame");
    start(command)
}

/// `queuellm ARGS`, aimed at the server.
fn command(server: &Server, args: &[&str]) -> Command {
    let mut command = queuellm();
    command.args(args).args(["--server", &server.address]);
    command
}

fn stdout_of(output: &Output) -> String {
    assert!(output.status.success(), "{}", stderr_of(output));
    String::from_utf8(output.stdout.clone()).unwrap()
}

fn text(server: &Server, args: &[&str]) -> String {
    stdout_of(&command(server, args).output().unwrap())
}

fn object(server: &Server, args: &[&str]) -> Value {
    json_of(&command(server, args).arg("--json").output().unwrap())
}

/// It runs until it is ended from outside.
fn endless(id: &str) -> proto::GenerateRequest {
    proto::GenerateRequest { request_id: id.into(), logprobs: false, ..request("Once", 200_000) }
}

fn send_endless(address: &str, headers: &[&str], n: u32) -> TcpStream {
    let body =
        json!({"prompt": "Once", "max_tokens": 200_000, "ignore_eos": true, "user": "web", "n": n});
    // A client that takes interim responses gets the true status, however long it waits.
    let headers = [headers, &["user-agent: curl/8"]].concat();
    http::send(address, &format!("POST {COMPLETIONS}"), &headers, body.to_string().as_bytes())
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in {text}"));
}
