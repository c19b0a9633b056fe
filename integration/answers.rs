//! Greedy answers from the real binary, against transformers' in f32.

use std::fs;

use serde::Deserialize;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::support::server::proto::GenerateRequest;
use crate::support::server::{Server, chat, generate};
use crate::support::{arg, data, fixture, queuellm, read_json, run_json, succeeds};

#[derive(Deserialize)]
pub struct Reference {
    pub model: String,
    pub greedy: Vec<Greedy>,
}

#[derive(Deserialize)]
pub struct Greedy {
    raw: bool,
    prompt: String,
    prompt_token_ids: Vec<u32>,
    token_ids: Vec<u32>,
    logprobs: Vec<f64>,
    /// How far each token's log-probability is above the runner-up's.
    margins: Vec<f64>,
}

#[derive(Deserialize)]
struct Answer {
    prompt_token_ids: Vec<u32>,
    token_ids: Vec<u32>,
    logprobs: Vec<f64>,
}

fn greedy_request(prompt: &str, raw: bool, tokens: usize) -> Vec<String> {
    let tokens = format!("--max-tokens={tokens}");
    let args = ["--temperature=0", "--ignore-eos", &tokens, prompt];
    args.into_iter().chain(raw.then_some("--raw")).map(String::from).collect()
}

fn answer_to(model: &str, request: &[String]) -> Value {
    run_json(model, &Vec::from_iter(request.iter().map(String::as_str)))
}

impl Greedy {
    pub fn request(&self) -> Vec<String> {
        greedy_request(&self.prompt, self.raw, self.token_ids.len())
    }

    /// Log-probabilities agree within `tolerance`, and tokens part only where that allows them to.
    /// Returns how many tokens agree.
    pub fn check(&self, answer: Value, tolerance: f64) -> usize {
        let Self { prompt, prompt_token_ids, token_ids, logprobs, margins, .. } = self;
        let answer: Answer = serde_json::from_value(answer).unwrap();
        assert_eq!(&answer.prompt_token_ids, prompt_token_ids, "{prompt:?}");
        assert_eq!(answer.token_ids.len(), token_ids.len());
        for i in 0..token_ids.len() {
            let error = (answer.logprobs[i] - logprobs[i]).abs();
            assert!(error <= tolerance, "{prompt:?}: token {i} is off by {error}");
            if answer.token_ids[i] != token_ids[i] {
                assert!(margins[i] <= 2.0 * tolerance, "{prompt:?}: parts at token {i}");
                return i;
            }
        }
        token_ids.len()
    }
}

fn matches_transformers(name: &str, tolerance: f64) {
    matches_in_form(name, "", tolerance);
}

/// The same for the file whose name is the model's and then `suffix`.
fn matches_in_form(name: &str, suffix: &str, tolerance: f64) {
    let reference = read_json(&fixture(&format!("reference/{name}.json")));
    let Reference { model, greedy: cases } = serde_json::from_value(reference).unwrap();
    let model = model + suffix;
    for expected in cases {
        expected.check(answer_to(arg(&fixture(&model)), &expected.request()), tolerance);
    }
}

/// The cache rounds keys and values to 16 bits.
pub const FLOAT_TOLERANCE: f64 = 0.01;
/// Beside BF16 weights, CPUs that multiply bf16 directly round activations to it too.
const BF16_TOLERANCE: f64 = 0.05;
/// Beside quantised weights, activations are rounded to 8 bits.
pub const QUANTISED_TOLERANCE: f64 = 0.2;

#[test]
fn llama_in_f32() {
    matches_transformers("llama", FLOAT_TOLERANCE);
}

#[test]
fn llama3_in_bf16_shards() {
    matches_transformers("llama3", BF16_TOLERANCE);
}

#[test]
fn mistral_past_its_sliding_window() {
    matches_transformers("mistral", FLOAT_TOLERANCE);
}

#[test]
fn a_reasoning_model() {
    matches_transformers("thinker", FLOAT_TOLERANCE);
}

#[test]
fn llama3_as_gguf_whole_and_split() {
    matches_transformers("llama3.gguf", BF16_TOLERANCE);
    matches_transformers("split", BF16_TOLERANCE);
}

#[test]
fn mistral_as_gguf_with_sentencepiece() {
    matches_transformers("mistral.gguf", FLOAT_TOLERANCE);
}

#[test]
fn a_gguf_of_mixed_quantised_types() {
    matches_transformers("quantised.gguf", QUANTISED_TOLERANCE);
}

/// Between them they have the IQ1 to IQ3 types, FP4 and INT4 in every spelling, and FP8's other scales.
pub const LOW_BIT: [&str; 5] = [
    "codebooks.gguf",
    "llama-microscaled",
    "llama-compressed",
    "llama-mlx-floats",
    "gpt_oss-mxfp4",
];

#[test]
fn low_bit_types() {
    for name in LOW_BIT {
        matches_transformers(name, QUANTISED_TOLERANCE);
    }
}

#[test]
fn fp8_and_mlx() {
    for family in ["llama", "deepseek"] {
        matches_transformers(&format!("{family}-fp8"), BF16_TOLERANCE);
        matches_transformers(&format!("{family}-mlx"), QUANTISED_TOLERANCE);
    }
}

#[test]
fn granite_mixtral_and_smollm3_as_folders_and_as_gguf() {
    for name in ["granite", "granitemoe", "mixtral", "smollm3"] {
        for suffix in ["", ".gguf"] {
            matches_in_form(name, suffix, FLOAT_TOLERANCE);
        }
    }
    matches_transformers("qwen2_windows", FLOAT_TOLERANCE);
}

#[test]
fn windowed_and_sparse_families_as_folders_and_as_gguf() {
    let windowed = ["gpt_oss", "gemma3", "gemma4", "gemma4_dense", "mimo_v2_flash"];
    for name in windowed.into_iter().chain(["glm4_moe", "glm4_moe_lite", "minimax_m2", "kimi_k25"])
    {
        for suffix in ["", ".gguf"] {
            matches_in_form(name, suffix, FLOAT_TOLERANCE);
        }
    }
}

#[test]
fn hybrid_families_as_folders_and_as_gguf() {
    for name in ["qwen3_next", "qwen3_5", "qwen3_5_moe", "kimi_linear", "kimi_k3", "qwen4_exp"] {
        for suffix in ["", ".gguf"] {
            matches_in_form(name, suffix, FLOAT_TOLERANCE);
        }
    }
    for name in ["qwen4", "qwen4_moe"] {
        matches_transformers(name, FLOAT_TOLERANCE);
    }
}

#[test]
fn deepseek_v4_and_v41_in_each_of_their_forms() {
    for suffix in ["", ".gguf"] {
        matches_in_form("deepseek_v41", suffix, FLOAT_TOLERANCE);
        matches_in_form("deepseek_v41-fp8", suffix, QUANTISED_TOLERANCE);
        matches_in_form("deepseek_v4", suffix, FLOAT_TOLERANCE);
    }
    for suffix in ["", ".gguf", ".mlx"] {
        matches_in_form("deepseek_v4-fp8", suffix, QUANTISED_TOLERANCE);
    }
}

#[test]
fn families_with_an_indexer_as_folders_and_as_gguf() {
    for name in ["deepseek_v32", "glm_moe_dsa", "glm5_next"] {
        for suffix in ["", ".gguf"] {
            matches_in_form(name, suffix, FLOAT_TOLERANCE);
        }
    }
}

#[test]
fn qwen_and_deepseek_as_folders_and_as_gguf() {
    for name in ["qwen2", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3"] {
        for suffix in ["", ".gguf"] {
            matches_in_form(name, suffix, FLOAT_TOLERANCE);
        }
    }
    matches_in_form("deepseek_v3", "_older.gguf", FLOAT_TOLERANCE);
    matches_transformers("deepseek_q8.gguf", QUANTISED_TOLERANCE);
}

#[tokio::test]
#[ignore = "needs HuggingFaceTB/SmolLM2-1.7B-Instruct, a 3.4 GB download"]
async fn smollm2_parts_from_transformers_only_at_near_ties() {
    const MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
    const NEAR_TIE: f32 = 0.05;

    #[derive(Deserialize)]
    struct Case {
        id: String,
        prompt: String,
        prompt_token_ids: Vec<u32>,
        token_ids: Vec<u32>,
    }

    succeeds(queuellm().args(["pull", MODEL]));
    // Together they take an eighth of the passes. One thread leaves the other tests theirs.
    let server = Server::start(MODEL, &["--no-speculation", "--threads=1"]);
    let (client, mut checks) = (server.client().await, JoinSet::new());
    for line in fs::read_to_string(data("prompts.jsonl")).unwrap().lines() {
        let Case { id, prompt, prompt_token_ids, token_ids } = serde_json::from_str(line).unwrap();
        let request = GenerateRequest { top_logprobs: 4, ..chat(&prompt, token_ids.len() as u32) };
        let (client, scored) =
            (client.clone(), GenerateRequest { prompt_logprobs: true, ..request });
        checks.spawn(async move {
            let answer = generate(&client, scored).await.unwrap();
            let later_ids = answer.prompt_logprobs.iter().map(|score| score.token_id);
            assert!(later_ids.eq(prompt_token_ids[1..].iter().copied()), "{id}");
            let Some(i) = (0..token_ids.len()).find(|&i| answer.token_ids[i] != token_ids[i])
            else {
                return println!("{id}: all {} tokens agree", token_ids.len());
            };
            let ours = &answer.logprobs[i];
            let theirs = ours.top.iter().find(|other| other.token_id == token_ids[i]);
            let gap = theirs.map_or(f32::INFINITY, |theirs| ours.logprob - theirs.logprob);
            println!("{id}: parts at token {i}, by {gap:.4}");
            assert!(gap <= NEAR_TIE, "{id}: token {i} is no near-tie");
        });
    }
    checks.join_all().await;
}
