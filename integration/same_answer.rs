//! The first promise: tokens and log-probabilities keep their bits however the work is scheduled.

use serde_json::Value;

use crate::support::server::{Answer, Server, chat, generate, proto};
use crate::support::{arg, fixture, model, random_deepseek, random_model, run_json, temp_dir};
use crate::weights::random_quantised_models;

/// Repeats itself, so that n-gram drafts have something to find.
const PROMPT: &str = "the sky is blue and the sea is blue and the sky is wide and the sea is";

const GREEDY: &[&str] = &["--temperature", "0"];
const SEEDED: &[&str] = &["--temperature", "0.8", "--seed", "11"];
const SHAPED: &[&str] = &[
    "--temperature=1.1",
    "--seed=5",
    "--top-k=40",
    "--top-p=0.9",
    "--min-p=0.02",
    "--repetition-penalty=1.3",
    "--presence-penalty=0.4",
    "--frequency-penalty=0.2",
];

/// A model of each family that has layers of its own kind.
pub const VARIED: &[&str] = &[
    "granite.gguf",
    "granitemoe",
    "smollm3",
    "mixtral.gguf",
    "qwen2_windows",
    "gpt_oss",
    "gpt_oss-mxfp4",
    "gemma3.gguf",
    "gemma4",
    "deepseek_v4",
    "deepseek_v4-fp8.gguf",
    "deepseek_v41",
    "mimo_v2_flash.gguf",
    "glm4_moe.gguf",
    "glm4_moe_lite",
    "minimax_m2",
    "kimi_k25",
    "qwen3_next",
    "qwen3_5.gguf",
    "kimi_linear",
    "kimi_k3",
    "qwen4_exp",
    "qwen4_moe",
    "deepseek_v32",
    "glm_moe_dsa.gguf",
    "glm5_next",
];

/// The answer without its statistics, and the statistics.
fn run(model: &str, args: &[&[&str]]) -> (Value, Value) {
    let mut answer = run_json(model, &[&args.concat()[..], &["--top-logprobs=3", PROMPT]].concat());
    let fields = answer.as_object_mut().unwrap();
    fields.remove("seed");
    let stats = fields.remove("stats").unwrap();
    (answer, stats)
}

fn count(stats: &Value, name: &str) -> u64 {
    stats[name].as_u64().unwrap()
}

#[test]
fn as_the_released_binary_gave_it() {
    let recorded = std::fs::read_to_string(fixture("stored/answers-23c0586.jsonl")).unwrap();
    let lines = Vec::from_iter(recorded.lines().map(|line| line.parse::<Value>().unwrap()));
    let options = lines[0]["options"].as_array().unwrap();
    let options = Vec::from_iter(options.iter().filter_map(Value::as_str));
    let floats = |list: &Value| serde_json::from_value::<Vec<f32>>(list.clone()).unwrap();
    assert!(lines.len() > 20);
    for then in &lines[1..] {
        let name = then["model"].as_str().unwrap();
        let now = run_json(&model(name), &options);
        for key in ["fingerprint", "numerics_id", "token_ids"] {
            assert_eq!(now[key], then[key], "{name}");
        }
        for key in ["logprobs", "prompt_logprobs"] {
            assert_eq!(floats(&now[key]), floats(&then[key]), "{name}");
        }
    }
}

#[test]
fn across_budgets_io_modes_and_read_ahead() {
    let folder = random_model(48 << 20);
    let (model, request) = (arg(folder.path()), &["--max-tokens=4", "--raw", "--ignore-eos"][..]);
    let (resident, stats) = run(model, &[request, SEEDED, &["--memory=1GiB"]]);
    assert_eq!(count(&stats, "decode_bytes_read"), 0);
    let smallest = crate::budget::smallest_budget(model, &[request, &["Hi"]].concat());
    let [tight, roomier] = [2, 16].map(|spare| format!("--memory={}MiB", smallest + spare));
    for schedule in [
        &[&*tight][..],
        &[&roomier, "--io=buffered"],
        &[&tight, "--read-ahead=1KiB", "--max-read-rate=2GB/s", "--prefill-chunk=9"],
    ] {
        let (streamed, stats) = run(model, &[request, SEEDED, schedule]);
        assert!(count(&stats, "decode_bytes_read") > 10 << 20, "{schedule:?} did not stream");
        assert_eq!(streamed, resident, "{schedule:?}");
    }
}

#[test]
fn across_budgets_with_experts_and_latent_attention() {
    let folder = random_deepseek();
    let (model, request) = (arg(folder.path()), &["--max-tokens=8", "--raw", "--ignore-eos"][..]);
    let (resident, _) = run(model, &[request, SEEDED, &["--memory=1GiB"]]);
    // The last two have some experts cached, which are computed while earlier ones are read.
    for schedule in [
        &["--memory=72MiB", "--prefill-chunk=9"][..],
        &["--memory=88MiB", "--read-ahead=1KiB", "--io=buffered", "--draft-nodes=3"],
        &["--memory=96MiB", "--read-ahead=12MiB", "--max-read-rate=300MB/s", "--prefill-chunk=2"],
    ] {
        let (streamed, stats) = run(model, &[request, SEEDED, schedule]);
        assert!(count(&stats, "decode_bytes_read") > 1 << 20, "{schedule:?}: {stats}");
        assert_eq!(streamed, resident, "{schedule:?}");
    }
}

#[test]
fn across_budgets_with_scales_apart_from_their_codes() {
    for folder in random_quantised_models(24 << 20) {
        let (model, request) =
            (arg(folder.path()), &["--max-tokens=3", "--raw", "--ignore-eos"][..]);
        let (resident, _) = run(model, &[request, SEEDED, &["--memory=1GiB"]]);
        let smallest = crate::budget::smallest_budget(model, &[request, &[PROMPT]].concat());
        let memory = &format!("--memory={}MiB", smallest + 2);
        let (streamed, stats) = run(model, &[request, SEEDED, &[memory, "--prefill-chunk=3"]]);
        assert!(count(&stats, "decode_bytes_read") > 10 << 20, "{stats}");
        assert_eq!(streamed, resident);
    }
}

#[test]
fn across_threads_and_prefill_chunks() {
    let request = &["--max-tokens=12", "--ignore-eos", "--prompt-logprobs"][..];
    let routed = ["qwen3_moe", "deepseek_v2.gguf", "deepseek_v3", "deepseek_q8.gguf"];
    let dense = ["llama", "llama3", "mistral.gguf", "quantised.gguf"];
    let scaled = ["llama-fp8", "llama-mlx", "deepseek-fp8", "deepseek-mlx"];
    let scaled = scaled.into_iter().chain(crate::answers::LOW_BIT);
    for name in dense.into_iter().chain(routed).chain(scaled).chain(VARIED.iter().copied()) {
        let (whole, _) = run(&model(name), &[request, SEEDED, &["--threads=1"]]);
        for schedule in [["--threads=2", "--prefill-chunk=1"], ["--threads=5", "--prefill-chunk=7"]]
        {
            let (answer, _) = run(&model(name), &[request, SEEDED, &schedule]);
            assert_eq!(answer, whole, "{name} with {schedule:?}");
        }
    }
}

#[test]
fn with_keys_and_values_at_eight_bits() {
    let (request, q8) = (&["--max-tokens=30", "--ignore-eos"][..], &["--kv-type=q8"][..]);
    let plain = compare_drafts("llama", &[SEEDED, request, q8]);
    let chunked = &["--threads=3", "--prefill-chunk=7"];
    assert_eq!(run(&model("llama"), &[SEEDED, request, q8, chunked]).0, plain);

    let (exact, _) = run(&model("llama"), &[SEEDED, request]);
    assert!(plain["numerics_id"].as_str().unwrap().contains("-kvq8-"), "{plain}");
    assert_ne!(plain["logprobs"], exact["logprobs"]);
}

/// Compares a request without speculation against every kind of draft. A model is its own perfect
/// draft, and `draft`, which is random, is a useless one.
fn compare_drafts(name: &str, request: &[&[&str]]) -> Value {
    let (target, useless) = (model(name), model("draft"));
    let with = |schedule: &[&str]| run(&target, &[&request.concat(), schedule]);
    let (plain, plain_stats) = with(&["--no-speculation"]);
    assert_eq!(count(&plain_stats, "drafted_tokens"), 0);

    let (answer, stats) = with(&["--draft", &target, "--draft-nodes=40"]);
    assert_eq!(answer, plain, "{name} as its own draft, {request:?}");
    assert!(2 * count(&stats, "decode_passes") < count(&plain_stats, "decode_passes"), "{stats}");

    let mut others = vec![vec![], vec!["--draft-nodes=5"], vec!["--draft", &target]];
    if name == "llama" {
        others.push(vec!["--draft", &useless, "--draft-nodes=9"]);
    }
    for schedule in others {
        assert_eq!(with(&schedule).0, plain, "{name} with {schedule:?}, {request:?}");
    }
    plain
}

#[test]
fn with_and_without_speculation() {
    for sampling in [GREEDY, SEEDED, SHAPED] {
        compare_drafts("llama", &[sampling, &["--max-tokens=45", "--ignore-eos"]]);
    }
}

#[test]
fn with_speculation_through_a_sliding_window() {
    compare_drafts("mistral", &[SEEDED, &["--max-tokens=30", "--ignore-eos"]]);
}

#[test]
fn with_speculation_through_experts_and_latent_attention() {
    for name in ["qwen3_moe.gguf", "deepseek_v3"] {
        compare_drafts(name, &[SEEDED, &["--max-tokens=30", "--ignore-eos"]]);
    }
}

#[test]
fn with_speculation_through_scaled_residuals_and_layers_that_differ() {
    for name in VARIED {
        compare_drafts(name, &[SEEDED, &["--max-tokens=30", "--ignore-eos"]]);
    }
}

#[test]
fn with_speculation_up_to_a_stop_string() {
    let request = &["--max-tokens=40", "--ignore-eos"][..];
    let (free, _) = run(&model("llama"), &[GREEDY, request]);
    let text = free["text"].as_str().unwrap();
    let words = text.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| word.len() > 1);
    let stop = words.max_by_key(|word| text.find(word)).unwrap();
    let stopped = compare_drafts("llama", &[GREEDY, request, &["--stop", stop]]);
    assert_eq!(stopped["text"], text[..text.find(stop).unwrap()]);
}

#[test]
fn with_speculation_under_a_grammar_and_up_to_its_end() {
    let folder = temp_dir();
    let [gbnf, schema] = ["terms.gbnf", "record.json"].map(|name| folder.path().join(name));
    let terms = r#"root ::= term (", " term){4} "."
        term ::= "the blue sky" | "the blue sea" | "café au lait" | [0-9]{3}"#;
    std::fs::write(&gbnf, terms).unwrap();
    let record = r#"{"type": "object", "required": ["colour", "size"], "additionalProperties": false,
        "properties": {"colour": {"enum": ["blue", "red"]}, "size": {"type": "boolean"}}}"#;
    std::fs::write(&schema, record).unwrap();
    for (name, grammar, more) in [
        ("llama", &gbnf, GREEDY),
        ("llama", &gbnf, SHAPED),
        ("llama", &schema, SEEDED),
        ("thinker", &gbnf, &["--thinking-budget=6", "--temperature=0"]),
    ] {
        let answer =
            compare_drafts(name, &[more, &["--grammar", arg(grammar), "--max-tokens=200"]]);
        assert_eq!(answer["finish_reason"], "stop");
    }
}

#[test]
fn with_a_tokenizer_of_the_general_pipeline() {
    let folder = crate::support::copy_model("llama");
    let (target, grammar) = (arg(folder.path()), folder.path().join("terms.gbnf"));
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        let from = fixture(&format!("tokenizers/unigram-bytes/{name}"));
        std::fs::copy(from, folder.path().join(name)).unwrap();
    }
    // Forced text is drafted in tokens that the pipeline chooses.
    std::fs::write(&grammar, r#"root ::= ("the 🦀 weights, " | "café " [0-9]{2}){3}"#).unwrap();
    for request in [&["--max-tokens=30", "--ignore-eos"][..], &["--grammar", arg(&grammar)]] {
        let (plain, _) = run(target, &[SEEDED, request, &["--no-speculation", "--threads=1"]]);
        let (drafted, stats) =
            run(target, &[SEEDED, request, &["--draft", target, "--draft-nodes=20"]]);
        assert!(count(&stats, "accepted_tokens") > 0, "{stats}");
        assert_eq!(drafted, plain);
        assert_eq!(run(target, &[SEEDED, request, &["--threads=3", "--prefill-chunk=5"]]).0, plain);
    }
}

#[test]
fn drafts_that_need_no_model_save_passes() {
    let folder = temp_dir();
    let grammar = folder.path().join("refrain.gbnf");
    // Single digits leave the model no other way to spell the text.
    let refrain = ["--grammar", arg(&grammar), "--draft-nodes=16"];
    for source in [r#"root ::= "31415926535897932384626433""#, r#"root ::= ("1234" [56]){12}"#] {
        std::fs::write(&grammar, source).unwrap();
        let (answer, stats) = run(&model("llama"), &[GREEDY, &refrain]);
        let tokens = answer["token_ids"].as_array().unwrap().len() as u64;
        assert!(2 * count(&stats, "passes") < tokens, "{source}: {stats}");
    }
}

#[tokio::test]
async fn in_a_batch_with_speculation() {
    compare_batched("llama").await;
}

#[tokio::test]
async fn in_a_batch_with_experts_and_latent_attention() {
    compare_batched("deepseek_v3").await;
}

#[tokio::test]
async fn in_a_batch_with_scaled_residuals_and_with_windows() {
    compare_batched("granitemoe").await;
    compare_batched("qwen2_windows").await;
}

#[tokio::test]
async fn in_a_batch_with_recurrent_state() {
    compare_batched("qwen3_5_moe").await;
}

#[tokio::test]
async fn in_a_batch_with_compressed_kv() {
    compare_batched("deepseek_v4").await;
    compare_batched("deepseek_v41.gguf").await;
}

#[tokio::test]
async fn in_a_batch_with_indexers() {
    compare_batched("glm_moe_dsa").await;
    compare_batched("glm5_next").await;
}

#[tokio::test]
async fn in_a_batch_with_ngrams_and_with_attention_over_residuals() {
    compare_batched("qwen4_exp").await;
    compare_batched("kimi_k3").await;
}

async fn compare_batched(name: &str) {
    let request = |index: u64| {
        let temperature = Some(if index.is_multiple_of(2) { 0.0 } else { 0.9 });
        let sampling =
            Some(proto::Sampling { temperature, seed: Some(index), ..Default::default() });
        let request = chat(&PROMPT[..9 * (index as usize + 1)], 10 + 5 * index as u32);
        proto::GenerateRequest { sampling, ..request }
    };
    let target = model(name);
    let plain = Server::start(&target, &["--no-speculation"]);
    let drafting = Server::start(&target, &["--draft", &target, "--draft-nodes=48"]);
    let (alone, shared) = (plain.client().await, drafting.client().await);
    let mut calls = Vec::new();
    for index in 0..6 {
        calls.push(shared.clone().generate(request(index)).await.unwrap().into_inner());
    }
    for (index, call) in (0..).zip(calls) {
        let answer = Answer::read(call).await.unwrap();
        assert_eq!(answer.bits(), generate(&alone, request(index)).await.unwrap().bits());
        assert!(answer.finished.stats.unwrap().accepted_tokens > 0);
    }
}
