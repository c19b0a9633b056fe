//! KV that outgrows memory, and prompts that are paid for once.

mod compressed;
mod prefixes;
mod recurrent;
mod selected;
mod spill;
mod streams;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::spill::tight_server;
use crate::support::server::{Answer, Server, generate, health, proto, request};
use crate::support::{Shape, arg, edit_json, random_model_of, temp_dir};

/// Few weights and wide heads: 8 KiB of KV for each token, so that a short prompt outgrows memory.
pub fn kv_heavy_model() -> TempDir {
    let shape =
        Shape { layers: 2, hidden: 32, feed_forward: 32, heads: 4, kv_heads: 4, head_dim: 256 };
    random_model_of(shape)
}

/// Text of about `tokens` tokens that does not repeat itself.
fn text(seed: u64, tokens: usize) -> String {
    let digit = |index: u64| (index * index * 31 + index * seed * 7 + seed) % 97 % 10;
    (0..tokens as u64).map(|index| digit(index).to_string()).collect()
}

/// A greedy request for three tokens after exactly these tokens.
fn after(token_ids: impl IntoIterator<Item = u32>) -> proto::GenerateRequest {
    let token_ids = token_ids.into_iter().map(|token| 10 + token % 400).collect();
    proto::GenerateRequest { prompt: None, token_ids, ..request("", 3) }
}

fn files_in(state: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(state.join("kv")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// Sends them all before it reads any.
async fn together(
    server: &Server,
    requests: &[proto::GenerateRequest],
) -> Vec<Result<Answer, tonic::Status>> {
    let (mut client, mut calls, mut answers) = (server.client().await, Vec::new(), Vec::new());
    for request in requests {
        calls.push(client.generate(request.clone()).await.unwrap().into_inner());
    }
    for call in calls {
        answers.push(Answer::read(call).await);
    }
    answers
}

/// What each gets alone, with everything in memory and nothing shared.
async fn alone(model: &str, requests: &[proto::GenerateRequest]) -> Vec<Answer> {
    let server = Server::start(model, &["--no-prefix-reuse", "--no-speculation", "--max-batch=1"]);
    let answers: Vec<_> = together(&server, requests).await.into_iter().flatten().collect();
    assert!(answers.iter().all(|answer| answer.finished.cached_tokens == 0));
    answers
}

fn assert_same(answer: &Answer, expected: &Answer) {
    assert_eq!(answer.bits(), expected.bits());
    assert_eq!(answer.prompt_logprobs, expected.prompt_logprobs);
}
