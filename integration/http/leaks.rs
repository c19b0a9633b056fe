//! Text that a server must not return, or keep.

use std::fs;
use std::time::{Duration, SystemTime};

use tonic::Code;

use super::*;
use crate::support::server::{self, constrain, eventually, proto};
use crate::support::{arg, temp_dir};

const LOCKED: [&str; 2] = ["--require-grammar", "--preload-grammar=terms=config/terms.gbnf"];

#[tokio::test]
async fn only_the_operator_may_allow_text_beside_a_required_grammar() {
    let extras = [("echo", json!(true)), ("thinking_budget", json!(4)), ("logprobs", json!(2))];
    let ask = |address: &str, (name, value): &(&str, Value)| {
        let body = json!({"prompt": "a", "max_tokens": 200, "grammar_name": "terms", *name: value});
        post(address, COMPLETIONS, &body)
    };
    let (server, address) = http_server(&model("thinker"), &LOCKED);
    for extra in &extras {
        assert_error(ask(&address, extra), 400, "grammar_required", "--allow-free-text");
    }
    ask(&address, &("logprobs", json!(0))).json(200);
    let plain = server::request("a", 4);
    for (request, thinking_budget) in [
        (proto::GenerateRequest { prompt_logprobs: true, ..plain.clone() }, 0),
        (proto::GenerateRequest { top_logprobs: 1, durable: true, ..plain.clone() }, 0),
        (plain, 4),
    ] {
        let request = proto::ConstrainRequest {
            request: Some(request),
            thinking_budget,
            ..Default::default()
        };
        let status = constrain(&server.client().await, request).await.unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition, "{status}");
    }

    let allowing = [&LOCKED[..], &["--allow-free-text=echo,top_logprobs"]].concat();
    let (_server, address) = http_server(&model("thinker"), &allowing);
    assert_eq!(extras.each_ref().map(|extra| ask(&address, extra).status), [200, 400, 200]);
    let echoed = &ask(&address, &extras[0]).json(200)["choices"][0];
    assert_eq!(echoed["grammar_complete"], false, "the prompt is in the text");
}

/// Sends 200 tokens that begin with `first`, and says how many were reused.
fn cached(address: &str, first: u32, more: Value) -> u64 {
    let body = json!({"prompt": Vec::from_iter(first..first + 200), "max_tokens": 1});
    let usage = &post(address, COMPLETIONS, &with(body, more)).json(200)["usage"];
    usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// The extensions of the kept files.
fn kept(state: &std::path::Path) -> Vec<String> {
    let paths = fs::read_dir(state.join("kv")).into_iter().flatten().map(|it| it.unwrap().path());
    let mut kinds =
        Vec::from_iter(paths.map(|it| it.extension().unwrap().to_str().unwrap().into()));
    kinds.sort();
    kinds
}

#[test]
fn a_request_that_is_not_to_be_stored_leaves_nothing() {
    let (server, address) = http_server(&model("llama"), &[]);
    let private = || json!({"store": false, "n": 2});
    assert_eq!([private(), private(), json!({})].map(|more| cached(&address, 10, more)), [0; 3]);
    // It may use what others have left, which neither writes that nor drops it.
    assert_eq!([private(), private()].map(|more| cached(&address, 10, more)), [199; 2]);
    assert_eq!(kept(&server.state_dir()), [""; 0]);
    assert_eq!(cached(&address, 10, json!({"store": true})), 199);
    assert_eq!(kept(&server.state_dir()), ["reused"]);
}

#[tokio::test]
async fn what_nobody_asked_to_keep_expires() {
    let (llama, state) = (model("llama"), temp_dir());
    let start =
        |more: &[&str]| http_server(&llama, &[&["--state-dir", arg(state.path())], more].concat());
    let age = |hours: u64| {
        for entry in fs::read_dir(state.path().join("kv")).unwrap() {
            let file = fs::File::open(entry.unwrap().path()).unwrap();
            let used = file.metadata().unwrap().modified().unwrap().min(SystemTime::now());
            file.set_modified(used - Duration::from_secs(hours * 3600)).unwrap();
        }
    };
    let (server, address) = start(&[]);
    assert_eq!([10, 10, 20, 20].map(|first| cached(&address, first, json!({}))), [0, 199, 0, 199]);
    cached(&address, 30, json!({"keep_prefix": true}));
    assert_eq!(kept(state.path()), ["prefix", "reused", "reused"]);
    drop(server);

    // Sharing only a file's start does not renew it, and neither does asking to keep that start.
    age(20);
    let (server, address) = start(&[]);
    assert_eq!(cached(&address, 10, json!({})), 199);
    let start_only = json!({"prompt": Vec::from_iter(20..84), "keep_prefix": true});
    assert_eq!(cached(&address, 20, start_only), 63);
    drop(server);
    age(20);
    let (_server, address) = start(&["--prefix-expiry-seconds=86400"]);
    assert_eq!(kept(state.path()), ["prefix", "prefix", "reused"]);
    assert_eq!([20, 30].map(|first| cached(&address, first, json!({}))), [64, 199]);

    // An idle server removes them too.
    let (_server, address) = start(&["--prefix-expiry-seconds=1"]);
    assert_eq!([40, 40].map(|first| cached(&address, first, json!({}))), [0, 199]);
    eventually("they expire", async || (kept(state.path()) == ["prefix"; 2]).then_some(())).await;
}
