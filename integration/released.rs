//! Files that the binary of 23c0586 wrote are opened, and work goes on from them to its answers.

use std::fs;
use std::path::Path;
use std::process::Command;

use prost::Message;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::server::{Answer, Client, Server, constrain, eventually, generate, proto};
use crate::support::{arg, fixture, model, queuellm, run_json, stderr_of, succeeds, temp_dir};

/// As `record_state.py` has them. The portable kernels give the same bits on every CPU.
const OPTIONS: [&str; 2] = ["--cpu-kernels=portable", "--no-speculation"];

fn copy_of(part: &str) -> TempDir {
    let (copy, files) = (temp_dir(), fixture("stored/23c0586").join(part).join("."));
    succeeds(Command::new("cp").arg("-R").arg(files).arg(copy.path()));
    copy
}

fn lines_of(path: &Path) -> Vec<Value> {
    fs::read_to_string(path).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

fn list<T: DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn kept_prefixes_are_reused_with_the_same_answer() {
    let cases = lines_of(&fixture("stored/23c0586/prefixes/answers.jsonl"));
    assert_eq!(cases.len(), 12);
    for then in cases {
        let (state, name) = (copy_of("prefixes"), then["model"].as_str().unwrap());
        let options = list::<String>(&then["options"]);
        let mut args = vec!["--state-dir", arg(state.path())];
        args.extend(options.iter().map(String::as_str));
        let now = run_json(&model(name), &args);
        assert!(then["cached_tokens"].as_u64() >= Some(50));
        assert_eq!(now["stats"]["cached_tokens"], then["cached_tokens"], "{name} {options:?}");
        assert_eq!(now["token_ids"], then["token_ids"], "{name} {options:?}");
        for key in ["logprobs", "prompt_logprobs"] {
            assert_eq!(list::<f32>(&now[key]), list::<f32>(&then[key]), "{name} {options:?}");
        }
    }
}

fn server_in(state: &TempDir) -> Server {
    Server::start(&model("llama"), &[&OPTIONS[..], &["--state-dir", arg(state.path())]].concat())
}

fn request_of(call: &Value) -> proto::GenerateRequest {
    Message::decode(&list::<u8>(&call["protobuf"])[..]).unwrap()
}

/// Sends it under the recorded call's grammar, and expects the recorded answer.
async fn repeat(client: &Client, call: &Value, request: proto::GenerateRequest) -> Answer {
    let [grammar, grammar_id, text] =
        ["grammar", "grammar_id", "text"].map(|key| call[key].as_str().unwrap().to_owned());
    let answer = if grammar.is_empty() {
        generate(client, request).await.unwrap()
    } else {
        let request = Some(request);
        let request =
            proto::ConstrainRequest { grammar, grammar_id, request, ..Default::default() };
        constrain(client, request).await.unwrap()
    };
    let logprobs = list(&call["logprobs"]).into_iter().map(f32::to_bits).collect();
    assert_eq!(answer.bits(), (list(&call["token_ids"]), logprobs, text));
    answer
}

#[tokio::test]
async fn durable_requests_are_recognised_and_resumed() {
    let state = copy_of("server");
    // So the two that have a grammar must use the copies beside their journals.
    fs::remove_dir_all(state.path().join("grammars")).unwrap();
    let server = server_in(&state);
    let (client, calls) = (server.client().await, lines_of(&state.path().join("answers.jsonl")));
    assert_eq!(calls.len(), 5);
    for (index, call) in calls.iter().enumerate() {
        let Answer { accepted, finished, .. } = repeat(&client, call, request_of(call)).await;
        assert!(accepted.attached && accepted.earlier_numerics.is_empty(), "{accepted:?}");
        // The first had ended. The others were interrupted, and compute only their tails.
        let passes = finished.stats.unwrap().passes;
        assert_eq!(passes < u64::from(finished.output_tokens), index > 0, "{passes}");
    }
}

#[tokio::test]
async fn stored_grammars_constrain_new_requests() {
    let state = copy_of("server");
    fs::remove_dir_all(state.path().join("requests")).unwrap();
    let server = server_in(&state);
    let (client, calls) = (server.client().await, lines_of(&state.path().join("answers.jsonl")));
    let listed = client.clone().list_grammars(proto::ListGrammarsRequest {}).await.unwrap();
    let proto::ListGrammarsResponse { grammars, problems } = listed.into_inner();
    let ids = Vec::from_iter(grammars.iter().map(|grammar| Value::from(&*grammar.grammar_id)));
    let [.., words, flags] = &calls[..] else { panic!() };
    assert_eq!(ids, [flags, words].map(|call| call["grammar_id"].clone()), "{problems:?}");

    let mut request = proto::GenerateRequest { durable: false, ..request_of(words) };
    request.sampling.as_mut().unwrap().seed = words["seed"].as_u64();
    repeat(&client, words, request).await;
}

fn batch_command(folder: &TempDir) -> Command {
    let mut command = queuellm();
    command.args(["batch", "--json", "--model", &model("llama")]).args(OPTIONS);
    command.arg("--input").arg(folder.path().join("in.jsonl"));
    command.arg("--output").arg(folder.path().join("out.jsonl"));
    command
}

#[test]
fn an_interrupted_batch_keeps_its_answers_and_goes_on_from_its_journals() {
    finish_batch(&copy_of("batch"));
}

#[tokio::test]
async fn a_batchs_journals_are_whole_once_they_have_moved_into_its_log() {
    let folder = copy_of("batch");
    // At this rate the first pass outlasts the test.
    let mut command = batch_command(&folder);
    let mut child = command.args(["--quiet", "--max-read-rate=10kB/s"]).spawn().unwrap();
    let names = || {
        let entries = fs::read_dir(folder.path().join("out.jsonl.queuellm-journals")).unwrap();
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()))
    };
    eventually("only the log is left", async || (names() == ["lines.log"]).then_some(())).await;
    child.kill().unwrap();
    child.wait().unwrap();
    finish_batch(&folder);
}

fn finish_batch(folder: &TempDir) {
    let [output, whole] = ["out.jsonl", "whole.jsonl"].map(|name| folder.path().join(name));
    let (before, whole) = (lines_of(&output), lines_of(&whole));
    let run = batch_command(folder).output().unwrap();
    assert_eq!(run.status.code(), Some(1), "one line is bad: {}", stderr_of(&run));

    let summary: Value = serde_json::from_slice(&run.stdout).unwrap();
    assert_eq!(["answered_before", "answered", "errors"].map(|key| &summary[key]), [11, 1, 1]);
    assert!(summary["passes"].as_u64() < Some(320), "the journals have 100 of 400: {summary}");
    let mut after = lines_of(&output);
    let (last, expected) = (after.pop().unwrap(), whole.last().unwrap());
    assert!(after == before);
    assert_eq!(last["custom_id"], expected["custom_id"]);
    assert_eq!(last["response"]["body"]["choices"], expected["response"]["body"]["choices"]);
    assert!(!output.with_added_extension("queuellm-journals").exists());
}
