//! `logit_bias`, `min_tokens` and `stop_token_ids`.

use super::*;
use crate::support::server::{generate, proto, request as grpc_request};
use crate::support::{arg, queuellm, succeeds, temp_dir};

const BASE: &str =
    r#"{"prompt": "Once", "max_tokens": 12, "temperature": 0, "return_token_ids": true}"#;

fn choice(address: &str, more: Value) -> Value {
    post(address, COMPLETIONS, &with(BASE.parse().unwrap(), more)).json(200)["choices"][0].clone()
}

fn ids(choice: &Value) -> Vec<u32> {
    serde_json::from_value(choice["token_ids"].clone()).unwrap()
}

#[test]
fn a_bias_is_added_to_the_models_own_logits() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let first = |more| choice(&address, with(json!({"max_tokens": 1, "logprobs": 0}), more));
    let score = |choice: &Value| choice["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    let (best, forced) = (first(json!({})), first(json!({"logit_bias": {"77": 100}})));
    assert!(ids(&forced) == [77] && ids(&best) != [77]);
    let gap = score(&best) - score(&forced);
    assert_eq!(ids(&first(json!({"logit_bias": {"77": gap + 0.01}}))), [77]);
    assert_eq!(ids(&first(json!({"logit_bias": {"77": gap - 0.01}}))), ids(&best));
    let banned = first(json!({"logit_bias": {ids(&best)[0].to_string(): -100}}));
    assert_ne!(ids(&banned), ids(&best));
}

#[test]
fn no_ending_comes_before_min_tokens() {
    let (_server, address) = http_server(&model("llama"), &[]);
    let digits = json!({"grammar": "root ::= [0-9]+", "ignore_eos": true});
    let free = choice(&address, digits.clone());
    let (tokens, text) = (ids(&free), free["text"].as_str().unwrap());
    let at = (1..).find(|&at| !tokens[..at].contains(&tokens[at])).unwrap();
    let stopped = choice(&address, with(digits, json!({"stop_token_ids": [tokens[at]]})));
    assert_eq!((&ids(&stopped)[..], &stopped["text"]), (&tokens[..=at], &json!(text[..at])));
    assert_eq!(
        (&stopped["finish_reason"], &stopped["grammar_complete"]),
        (&json!("stop"), &json!(true))
    );

    // The grammar leaves one ending, which is an end token.
    let end = ids(&choice(&address, json!({"grammar": r#"root ::= "1""#, "min_tokens": 9})))[1];
    for eager in [
        json!({"logit_bias": {end.to_string(): 100}}),
        json!({"logit_bias": {"77": 100}, "stop_token_ids": [77]}),
    ] {
        assert_eq!(ids(&choice(&address, eager.clone())).len(), 1);
        let deferred = choice(&address, with(eager, json!({"min_tokens": 5})));
        assert_eq!((ids(&deferred).len(), &deferred["finish_reason"]), (6, &json!("stop")));
    }
    let ones =
        json!({"grammar": r#"root ::= "1"+"#, "ignore_eos": true, "stop": "1", "min_tokens": 3});
    assert_eq!(choice(&address, ones)["text"], "111");
    for (more, words) in [
        (json!({"min_tokens": 13}), "at most max_tokens, which is 12"),
        (json!({"logit_bias": {"448": 1}}), "below 448"),
        (json!({"stop_token_ids": [448]}), "below 448"),
    ] {
        let reply = post(&address, COMPLETIONS, &with(BASE.parse().unwrap(), more));
        assert_error(reply, 400, "invalid_value", words);
    }
}

#[tokio::test]
async fn the_answer_is_the_same_with_drafts_from_a_journal_and_in_a_batch() {
    let target = model("llama");
    let (_plain, address) = http_server(&target, &["--no-speculation"]);
    let steering = json!({
        "logit_bias": {"90": 2.5, "77": 100, "300": -3}, "stop_token_ids": [77], "min_tokens": 30,
        "max_tokens": 40, "temperature": 0.9, "seed": 3, "logprobs": 0,
    });
    let expected = choice(&address, steering.clone());
    assert_eq!(ids(&expected).len(), 31);

    let drafting = Server::start(&target, &["--draft", &target, "--draft-nodes=24"]);
    let sampling = proto::Sampling { temperature: Some(0.9), seed: Some(3), ..Default::default() };
    let request = proto::GenerateRequest {
        logit_bias: [(90, 2.5), (77, 100.0), (300, -3.0)].into(),
        stop_token_ids: vec![77],
        min_tokens: 30,
        sampling: Some(sampling),
        ignore_eos: false,
        durable: true,
        request_id: "steered".into(),
        ..grpc_request("Once", 40)
    };
    for is_repeat in [false, true] {
        let answer = generate(&drafting.client().await, request.clone()).await.unwrap();
        let scores = Vec::from_iter(answer.logprobs.iter().map(|it| f64::from(it.logprob)));
        assert_eq!((answer.token_ids, answer.accepted.attached), (ids(&expected), is_repeat));
        assert_eq!(json!(scores), expected["logprobs"]["token_logprobs"]);
        assert!(answer.finished.stats.unwrap().accepted_tokens > 15);
    }

    let folder = temp_dir();
    let [input, output] = ["in.jsonl", "out.jsonl"].map(|name| folder.path().join(name));
    let body = with(BASE.parse().unwrap(), steering);
    std::fs::write(&input, json!({"custom_id": "a", "url": COMPLETIONS, "body": body}).to_string())
        .unwrap();
    succeeds(queuellm().args(["batch", "--model", &target, "-i", arg(&input), "-o", arg(&output)]));
    assert_eq!(crate::support::read_json(&output)["response"]["body"]["choices"][0], expected);
}
