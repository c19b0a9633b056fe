//! The clients and tools that people use.

use std::fs::{self, File};
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tonic_reflection::pb::{v1, v1alpha};

use super::*;
use crate::support::{json_of, run_json, stderr_of, succeeds, temp_dir};

const SERVICE: &str = "queuellm.v1.InferenceService";

#[tokio::test]
async fn both_versions_of_reflection_list_the_services() {
    let server = llama_server(&[]);
    macro_rules! check {
        ($version:ident) => {
            use $version::server_reflection_client::ServerReflectionClient;
            use $version::server_reflection_request::MessageRequest;
            use $version::server_reflection_response::MessageResponse;
            let asking = tokio_stream::once($version::ServerReflectionRequest {
                host: String::new(),
                message_request: Some(MessageRequest::ListServices(String::new())),
            });
            let mut client = ServerReflectionClient::new(server.channel().await);
            let mut replies = client.server_reflection_info(asking).await.unwrap().into_inner();
            let reply = replies.message().await.unwrap().unwrap().message_response;
            let Some(MessageResponse::ListServicesResponse(list)) = reply else {
                panic!("{reply:?}");
            };
            for name in [SERVICE, "grpc.health.v1.Health"] {
                assert!(list.service.iter().any(|service| service.name == name), "{list:?}");
            }
        };
    }
    {
        check!(v1);
    }
    {
        check!(v1alpha);
    }
}

/// The request goes in through stdin, as a large grammar has to.
fn grpcurl(server: &Server, method: &str, request: &Value) -> Output {
    let folder = temp_dir();
    let input = folder.path().join("request.json");
    fs::write(&input, request.to_string()).unwrap();
    let mut command = Command::new("grpcurl");
    command.args(["-plaintext", "-d", "@", &server.address, method]);
    command.stdin(Stdio::from(File::open(input).unwrap())).output().expect("grpcurl is on PATH")
}

fn events_of(output: &Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", stderr_of(output));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

fn text_of(events: &[Value]) -> String {
    events.iter().filter_map(|event| event["delta"]["text"].as_str()).collect()
}

#[test]
#[ignore = "needs grpcurl"]
fn grpcurl_drives_every_call_by_reflection() {
    let server = llama_server(&[]);
    let call = |method, request| grpcurl(&server, &format!("{SERVICE}/{method}"), &request);
    let standard = grpcurl(&server, "grpc.health.v1.Health/Check", &json!({}));
    assert_eq!(json_of(&standard)["status"], "SERVING");
    assert_eq!(json_of(&call("Health", json!({})))["state"], "STATE_READY");

    let request = json!({
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": 64,
        "sampling": {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "seed": 7},
        "stop": ["never"],
        "ignore_eos": false,
        "request_id": "first",
        "durable": false,
        "resume_from": 0,
    });
    let events = events_of(&call("Generate", request.clone()));
    let flags =
        "--max-tokens 64 --temperature 0.8 --top-p 0.9 --top-k 40 --min-p 0.01 --seed 7 Hello";
    let run = run_json(&model("llama"), &flags.split(' ').collect::<Vec<_>>());
    assert_eq!(text_of(&events), run["text"]);
    assert_eq!(events[0]["accepted"]["requestId"], "first");

    let constrained = json!({"grammar": "terms", "request": request});
    assert!(stderr_of(&call("Constrain", constrained.clone())).contains("FailedPrecondition"));
    let terms = json!({"name": "terms", "gbnf": term_list(100_000)});
    let id = json_of(&call("LoadGrammar", terms))["grammarId"].clone();
    assert_eq!(json_of(&call("ListGrammars", json!({})))["grammars"][0]["grammarId"], id);
    let events = events_of(&call("Constrain", constrained));
    assert!(text_of(&events).starts_with("term "));
    assert!(events.last().unwrap()["finished"]["grammarComplete"].is_boolean());
    assert_eq!(json_of(&call("RemoveGrammar", json!({}))), json!({}));

    let refusal = stderr_of(&call("Generate", json!({"prompt": "a", "sampling": {"top_p": 7}})));
    assert!(refusal.contains("InvalidArgument") && refusal.contains("sampling.top_p"), "{refusal}");
}

#[test]
#[ignore = "needs buf"]
fn the_proto_is_clean_under_buf() {
    succeeds(Command::new("buf").arg("lint"));
    succeeds(Command::new("buf").args(["format", "--diff", "--exit-code"]));
}

#[test]
#[ignore = "needs python3 with grpcio-tools"]
fn a_python_stage_pushes_its_vocabulary_and_gets_only_its_terms() {
    let folder = tempfile::tempdir().unwrap();
    for address in ["127.0.0.1:0".into(), format!("unix:{}/q.sock", folder.path().display())] {
        let server = llama_server(&["--listen", &address]);
        let stage = "integration/grpc/upstream_stage.py";
        succeeds(Command::new("python3").args([stage, &server.address]));
    }
}
