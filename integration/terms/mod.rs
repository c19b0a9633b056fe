//! Whole terms under a grammar, rankings, and plain lists of terms.

mod budget;
mod choice;
mod contexts;
mod lists;
mod rank;

use proto::load_grammar_request::Source;
use tonic::Status;

use crate::support::model;
use crate::support::server::{Answer, Client, Server, chat, constrain, generate, proto, request};

/// A model for each kind of cache and of attention.
const FAMILIES: &[&str] = &[
    "llama",
    "mistral",
    "gpt_oss",
    "gemma4",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "deepseek_v41",
    "glm5_next",
    "qwen3_next",
    "kimi_k3",
    "qwen4_exp",
];

/// A search gets one row in each pass.
const ROW_BY_ROW: &[&str] =
    &["--prefill-chunk=1", "--no-speculation", "--no-prefix-reuse", "--threads=1"];

/// So many distinct terms in mixed case, of which many begin others.
fn many_terms(count: usize) -> Vec<String> {
    const PARTS: [&str; 18] = [
        "an", "or", "The", "st", " air", "é", "Not", "ter", "x", " (1)", "qu", "lo", "ge", "-k",
        "im", "de", "ch", "ss",
    ];
    let term = |mut number: usize| {
        let mut term = String::from(["a", "B", "the", "O", "s"][number % 5]);
        number /= 5;
        while number > 0 {
            term += PARTS[(number - 1) % PARTS.len()];
            number = (number - 1) / PARTS.len();
        }
        term
    };
    (0..count).map(term).collect()
}

async fn load(client: &Client, source: Source) -> proto::LoadGrammarResponse {
    let request = proto::LoadGrammarRequest { source: Some(source), ..Default::default() };
    client.clone().load_grammar(request).await.unwrap().into_inner()
}

fn tokens(count: u32) -> proto::GenerateRequest {
    let token_ids = (0..count).map(|index| 10 + index * 7 % 200).collect();
    proto::GenerateRequest { token_ids, ..Default::default() }
}

fn ranking(request: proto::GenerateRequest, candidates: &[impl ToString]) -> proto::RankRequest {
    let candidates = candidates.iter().map(ToString::to_string).collect();
    proto::RankRequest { request: Some(request), candidates, ..Default::default() }
}

async fn rank(client: &Client, request: proto::RankRequest) -> Result<proto::RankResponse, Status> {
    Ok(client.clone().rank(request).await?.into_inner())
}

/// All that must be the same however it was scheduled.
fn outcome(response: &proto::RankResponse) -> (&[proto::RankedCandidate], f64, bool) {
    (&response.ranking, response.unexplored, response.complete)
}

async fn answer(client: &Client, request: proto::GenerateRequest) -> Answer {
    let request = proto::ConstrainRequest { request: Some(request), ..Default::default() };
    constrain(client, request).await.unwrap()
}

/// The scores of some tokens as the end of a prompt, with no tree.
async fn scores_after(client: &Client, prompt: &[u32], tokens: &[u32]) -> Vec<proto::TokenScore> {
    let request = proto::GenerateRequest {
        token_ids: [prompt, tokens].concat(),
        max_tokens: Some(0),
        prompt_logprobs: true,
        top_logprobs: 2,
        ..Default::default()
    };
    generate(client, request).await.unwrap().prompt_logprobs.split_off(prompt.len() - 1)
}
