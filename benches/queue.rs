//! What sharing passes gains: the decode rate of sixteen concurrent requests against one alone.
//!
//! `cargo bench --bench queue -- [MODEL [MEMORY [READ_RATE [TOKENS]]]]`. It fails unless every
//! request, greedy or seeded, gets bit for bit what it gets alone.

#[allow(dead_code, unused_imports)]
#[path = "../integration"]
mod integration {
    pub mod support;
}

use std::time::Instant;

use serde_json::Value;
use tokio::task::JoinSet;

use integration::support;
use support::server::{Answer, Server, chat, generate, proto};

const DEFAULTS: [&str; 4] = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "1GiB", "1GB/s", "32"];

/// Each of the eight shared prompts, greedy and then seeded.
fn requests(tokens: u32) -> Vec<proto::GenerateRequest> {
    let lines = std::fs::read_to_string(support::data("prompts.jsonl")).unwrap();
    let greedy = lines.lines().map(|line| {
        chat(serde_json::from_str::<Value>(line).unwrap()["prompt"].as_str().unwrap(), tokens)
    });
    let seeded = greedy.clone().zip(1..).map(|(request, seed)| {
        let sampling =
            proto::Sampling { temperature: Some(0.8), seed: Some(seed), ..Default::default() };
        proto::GenerateRequest { sampling: Some(sampling), ..request }
    });
    greedy.chain(seeded).collect()
}

/// Tokens a second, counting all but the first of each request.
struct Rates {
    /// From the earliest first token to the last token, which includes late starters' prefill.
    overall: f64,
    /// Each request's own, from its `stats`, added up.
    summed: f64,
}

/// Sends the requests at once, each on its own connection.
async fn measure(server: &Server, requests: &[proto::GenerateRequest]) -> (Vec<Answer>, Rates) {
    let (start, mut calls) = (Instant::now(), JoinSet::new());
    for (index, request) in requests.iter().cloned().enumerate() {
        let client = server.client().await;
        calls.spawn(async move {
            let answer = generate(&client, request).await.unwrap();
            (index, answer, start.elapsed().as_secs_f64())
        });
    }
    let mut ended = calls.join_all().await;
    ended.sort_by_key(|&(index, ..)| index);

    let (mut tokens, mut first, mut last, mut summed) = (0.0, f64::MAX, 0.0_f64, 0.0);
    for (_, answer, end) in &ended {
        let decoded = f64::from(answer.finished.output_tokens - 1);
        let seconds = answer.finished.stats.unwrap().decode_seconds;
        tokens += decoded;
        summed += decoded / seconds;
        (first, last) = (first.min(end - seconds), last.max(*end));
    }
    let overall = tokens / (last - first);
    println!(
        "{:>2} at once: {overall:.3} tokens/s overall, {summed:.3} summed; \
         first token after {first:.1} s, last after {last:.1} s",
        requests.len()
    );
    (ended.into_iter().map(|(_, answer, _)| answer).collect(), Rates { overall, summed })
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut given = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let [model, memory, rate, tokens] = DEFAULTS.map(|usual| given.next().unwrap_or(usual.into()));
    let requests = requests(tokens.parse().expect("TOKENS is a number"));
    println!("{model}, {memory}, reads capped at {rate}, {tokens} tokens each, no speculation");

    let limits = ["--no-speculation", "--memory", &memory, "--max-read-rate", &rate];
    let server = Server::start(&model, &limits);
    let (alone, one) = measure(&server, &requests[..1]).await;
    let (together, many) = measure(&server, &requests).await;
    let (overall, summed) = (many.overall / one.overall, many.summed / one.summed);
    println!("gain: {overall:.1} times overall, {summed:.1} times summed");
    if let Some(peak) = support::peak_rss(server.pid()) {
        println!("peak resident set: {} MiB", peak >> 20);
    }
    assert_eq!(together[0].bits(), alone[0].bits());
    drop(server);

    // The limits change no answer, and without them sixteen runs in a row take far less time.
    let server = Server::start(&model, &["--no-speculation"]);
    let client = server.client().await;
    for (request, shared) in requests.into_iter().zip(together) {
        assert_eq!(generate(&client, request).await.unwrap().bits(), shared.bits());
    }
    println!("every answer is bit for bit the one that it gets alone");
}
