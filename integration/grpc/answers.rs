//! What Generate answers.

use serde_json::Value;
use tokio::task::JoinSet;

use super::llama_server;
use crate::support::server::{Answer, chat, generate, health, proto, request};
use crate::support::{model, run_json};

const PROMPTS: [&str; 4] = ["Hello", "The sky is blue because", "Où est 東京?", "def merge(a, b):"];

fn bits_of_run(run: &Value) -> (Vec<u32>, Vec<u32>, String) {
    let logprobs: Vec<f32> = serde_json::from_value(run["logprobs"].clone()).unwrap();
    (
        serde_json::from_value(run["token_ids"].clone()).unwrap(),
        logprobs.into_iter().map(f32::to_bits).collect(),
        run["text"].as_str().unwrap().to_owned(),
    )
}

/// Raw or chat, greedy or seeded, of different lengths: as a request and as `run` answers it.
fn case(index: usize) -> (proto::GenerateRequest, Value) {
    let (prompt, length) = (PROMPTS[index % 4], 10 + index as u32);
    let mut flags = format!("--threads 1 --logprobs --ignore-eos --max-tokens {length}");
    let mut request = if index & 4 == 0 {
        chat(prompt, length)
    } else {
        flags += " --raw";
        request(prompt, length)
    };
    if index & 8 == 0 {
        flags += " --temperature 0";
    } else {
        flags += &format!(" --temperature 0.9 --top-p 0.95 --top-k 40 --min-p 0.01 --seed {index}");
        request.sampling = Some(proto::Sampling {
            temperature: Some(0.9),
            top_p: Some(0.95),
            top_k: Some(40),
            min_p: Some(0.01),
            seed: Some(index as u64),
            ..Default::default()
        });
    }
    let args: Vec<_> = flags.split(' ').chain([prompt]).collect();
    (request, run_json(&model("llama"), &args))
}

#[tokio::test]
async fn answers_are_those_of_run_alone_and_sixteen_at_once() {
    let server = llama_server(&[]);
    let client = server.client().await;
    let cases: Vec<_> = (0..16).map(case).collect();
    for (request, run) in &cases {
        assert_eq!(generate(&client, request.clone()).await.unwrap().bits(), bits_of_run(run));
    }
    let mut together = JoinSet::new();
    for (request, run) in cases {
        let client = server.client().await;
        together.spawn(async move {
            assert_eq!(generate(&client, request).await.unwrap().bits(), bits_of_run(&run));
        });
    }
    together.join_all().await;
}

#[tokio::test]
async fn token_ids_answer_as_the_text_that_they_stand_for() {
    let server = llama_server(&[]);
    let (_, run) = case(0);
    let token_ids = serde_json::from_value(run["prompt_token_ids"].clone()).unwrap();
    let by_ids = proto::GenerateRequest { prompt: None, token_ids, ..request("", 10) };
    assert_eq!(generate(&server.client().await, by_ids).await.unwrap().bits(), bits_of_run(&run));
}

#[tokio::test]
async fn accepted_says_what_it_takes_to_repeat_a_request() {
    let server = llama_server(&[]);
    let client = server.client().await;
    let sampled = |seed, request_id: &str| proto::GenerateRequest {
        sampling: Some(proto::Sampling { temperature: Some(1.5), seed, ..Default::default() }),
        request_id: request_id.to_owned(),
        ..request("Hello", 16)
    };
    let first = generate(&client, sampled(None, "")).await.unwrap();
    let again = generate(&client, sampled(first.accepted.seed, "mine")).await.unwrap();
    assert_eq!(first.bits(), again.bits());
    assert_eq!((first.accepted.request_id.len(), &*again.accepted.request_id), (32, "mine"));
    assert_eq!(first.accepted.model_fingerprint, health(&client).await.model_fingerprint);
    assert_eq!(first.finished.reason(), proto::FinishReason::Length);
    assert_eq!(first.finished.grammar_complete, None);
    assert!(first.finished.stats.unwrap().passes > 0);

    let unlimited = proto::GenerateRequest { max_tokens: None, ..request("Hello", 0) };
    let mut stream = super::open(&client, unlimited).await;
    let Some(super::Event::Accepted(accepted)) = stream.message().await.unwrap().unwrap().event
    else {
        panic!("the first event is not `accepted`");
    };
    assert_eq!(accepted.max_tokens, 512);
}

#[tokio::test]
async fn stop_strings_and_penalties_reach_the_engine() {
    let server = llama_server(&[]);
    let client = server.client().await;
    let plain = request("The sky is blue because", 48);
    let free = generate(&client, plain.clone()).await.unwrap();

    let stop = free.text.chars().skip(8).find(char::is_ascii_alphabetic).unwrap();
    let stopping = proto::GenerateRequest { stop: vec![stop.into()], ..plain.clone() };
    let stopped = generate(&client, stopping).await.unwrap();
    assert_eq!(stopped.text, free.text.split(stop).next().unwrap());
    assert_eq!(stopped.finished.reason(), proto::FinishReason::Stop);

    let greedy = plain.sampling.unwrap();
    for sampling in [
        proto::Sampling { repetition_penalty: Some(2.0), ..greedy },
        proto::Sampling { presence_penalty: Some(2.0), ..greedy },
        proto::Sampling { frequency_penalty: Some(2.0), ..greedy },
    ] {
        let penalised = proto::GenerateRequest { sampling: Some(sampling), ..plain.clone() };
        assert_ne!(generate(&client, penalised).await.unwrap().token_ids, free.token_ids);
    }
}

#[tokio::test]
async fn scoring_a_text_gives_the_log_probabilities_that_generated_it() {
    let server = llama_server(&[]);
    let client = server.client().await;
    let from_ids = |ids: &[u32], max_tokens| proto::GenerateRequest {
        prompt: None,
        token_ids: ids.to_vec(),
        top_logprobs: 3,
        ..request("", max_tokens)
    };
    let prompt = [286, 265, 425];
    let Answer { token_ids, logprobs, .. } =
        generate(&client, from_ids(&prompt, 30)).await.unwrap();
    for score in &logprobs {
        assert_eq!((score.top.len(), score.top[0].token_id), (3, score.token_id));
        assert!(score.top.is_sorted_by(|a, b| a.logprob >= b.logprob));
    }

    let whole = [&prompt[..], &token_ids].concat();
    let scoring = proto::GenerateRequest { prompt_logprobs: true, ..from_ids(&whole, 0) };
    let scored = generate(&client, scoring).await.unwrap();
    assert_eq!((scored.token_ids.len(), scored.finished.prompt_tokens), (0, 33));
    assert_eq!(scored.prompt_logprobs[prompt.len() - 1..], logprobs);
}
