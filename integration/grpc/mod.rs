//! `queuellm serve`, as its callers see it.

mod access;
mod answers;
mod durable;
mod faults;
mod floods;
mod grammars;
mod invalid;
mod lifecycle;
mod queue;
mod tools;

use std::fmt::Debug;

use serde_json::json;
use tempfile::TempDir;
use tonic::{Code, Status, Streaming};

use crate::support::server::proto::generate_response::Event;
use crate::support::server::proto::load_grammar_request::Source;
use crate::support::server::{Client, Server, eventually, health, next_event, proto, request};
use crate::support::{long_model, model};

const MIB: u64 = 1 << 20;

type Stream = Streaming<proto::GenerateResponse>;

fn llama_server(args: &[&str]) -> Server {
    Server::start(&model("llama"), &[&["--threads", "1"], args].concat())
}

/// Far more work than a test waits for: it runs until it is ended from outside.
fn endless() -> proto::GenerateRequest {
    proto::GenerateRequest { logprobs: false, ..request("Once", 200_000) }
}

/// Returns once the request has been accepted.
async fn open(client: &Client, request: proto::GenerateRequest) -> Stream {
    client.clone().generate(request).await.unwrap().into_inner()
}

async fn first_delta(stream: &mut Stream) {
    while !matches!(next_event(stream).await.unwrap().unwrap(), Event::Delta(_)) {}
}

/// The status that ends a stream which must not finish.
async fn failure_of(stream: &mut Stream) -> Status {
    loop {
        match next_event(stream).await {
            Ok(Some(Event::Finished(_)) | None) => panic!("the request finished"),
            Ok(Some(_)) => {}
            Err(status) => return status,
        }
    }
}

async fn until_idle(client: &Client) -> proto::HealthResponse {
    let idle = |now: &proto::HealthResponse| now.queue_depth + now.running_requests == 0;
    eventually("no request is left", async || Some(health(client).await).filter(idle)).await
}

async fn load_gbnf(
    client: &Client,
    name: &str,
    gbnf: &str,
) -> Result<proto::LoadGrammarResponse, Status> {
    let source = Some(Source::Gbnf(gbnf.to_owned()));
    let request = proto::LoadGrammarRequest { name: name.to_owned(), source, distinct: false };
    Ok(client.clone().load_grammar(request).await?.into_inner())
}

/// A list of `count` different terms of about 25 bytes.
fn term_list(count: usize) -> String {
    let term =
        |index: usize| format!("\"term {:x} of {index}\"", index.wrapping_mul(2_654_435_761));
    let terms: Vec<_> = (0..count).map(term).collect();
    format!("root ::= term (\", \" term)* \".\"\nterm ::= {}\n", terms.join(" | "))
}

#[track_caller]
fn assert_refused(result: Result<impl Debug, Status>, code: Code, words: &[&str]) {
    let status = result.expect_err(&format!("expected {code:?} with {words:?}"));
    assert_eq!(status.code(), code, "{status}");
    for word in words {
        assert!(status.message().contains(word), "{word:?} is not in {:?}", status.message());
    }
}
