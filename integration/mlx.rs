//! The MLX backend through the real binary: on Metal, or on Linux in its emulator.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::answers::{FLOAT_TOLERANCE, Greedy, QUANTISED_TOLERANCE, Reference};
use crate::budget::smallest_budget;
use crate::support::server::{Answer, Server, chat, generate, proto};
use crate::support::{
    Shape, arg, fixture, json_of, model, output_and_peak_rss, queuellm, random_deepseek,
    random_model, random_model_of, read_json, run_command, run_json, stderr_of, temp_dir,
};
use crate::weights::random_quantised_models;

const MIB: u64 = 1 << 20;
const MLX: &str = "--backend=mlx";
const PROMPT: &str = "the sky is blue and the sea is blue and the sky is";
const SEEDED: [&str; 6] =
    [MLX, "--raw", "--ignore-eos", "--temperature=0.8", "--seed=11", "--top-logprobs=3"];

/// The answer without its statistics, and the statistics.
fn split(mut answer: Value) -> (Value, Value) {
    let stats = answer.as_object_mut().unwrap().remove("stats").unwrap();
    (answer, stats)
}

/// What a budget sets aside on Linux for code that never runs. A leak could hide in it.
static UNTOUCHED: LazyLock<u64> = LazyLock::new(|| {
    /// What the backend and the engine allow themselves, and hardly use for so small a model.
    const ALLOWANCES: u64 = 20 * MIB;
    let (tiny, args) = (model("llama"), [MLX, "--max-tokens=2", "hi"]);
    let (_, peak) = output_and_peak_rss(&mut run_command(&tiny, &args));
    let unused = (smallest_budget(&tiny, &args) * MIB).saturating_sub(peak + ALLOWANCES);
    if cfg!(target_os = "linux") { unused } else { 0 }
});

/// As [`split`], in a budget that has `spare` MiB more than the smallest, which must hold.
fn run_within(model: &str, spare: u64, args: &[&str]) -> (Value, Value) {
    let budget = smallest_budget(model, args) + spare;
    let mut command = run_command(model, args);
    let (output, peak) = output_and_peak_rss(command.arg(format!("--memory={budget}MiB")));
    assert!(peak + *UNTOUCHED <= budget * MIB, "{peak} bytes in {budget} MiB with {args:?}");
    split(json_of(&output))
}

fn is_positive(stats: &Value, name: &str) -> bool {
    stats[name].as_u64().unwrap() > 0
}

#[test]
#[cfg_attr(not(mlx), ignore = "needs MLX: run .ci/mlx")]
fn every_fixture_matches_transformers_with_a_draft_in_the_smallest_budget() {
    let files = fs::read_dir(fixture("reference")).unwrap().map(|file| file.unwrap().path());
    let cases = files.filter(|path| path.extension().unwrap() == "logits");
    let mut checked = 0;
    for path in cases {
        let Reference { model, greedy } =
            serde_json::from_value(read_json(&path.with_extension("json"))).unwrap();
        // That reference was made before its weights were quantised.
        let is_rough = model.ends_with("deepseek_q8.gguf");
        let (path, expected) = (fixture(&model), &greedy[0]);
        let request = expected.request();
        let mut args = vec![MLX, "--draft", arg(&path), "--draft-nodes=6"];
        args.extend(request.iter().map(String::as_str));
        let (answer, stats) = run_within(arg(&path), 0, &args);
        expected.check(answer, if is_rough { QUANTISED_TOLERANCE } else { FLOAT_TOLERANCE });
        assert!(is_positive(&stats, "accepted_tokens"), "{model}: {stats}");
        checked += 1;
    }
    assert!(checked > 10);
}

#[test]
#[cfg_attr(not(mlx), ignore = "needs MLX: run .ci/mlx")]
fn streaming_with_a_draft_keeps_the_answer_and_the_budget() {
    let [fp8, affine, fp4] = random_quantised_models(6 * MIB);
    let (dense, experts) = (random_model(10 * MIB), random_deepseek());
    for (folder, draft) in [
        (dense, "draft"),
        (fp8, "draft"),
        (affine, "draft"),
        (fp4, "draft"),
        (experts, "deepseek_v3"),
    ] {
        let (target, draft) = (arg(folder.path()), model(draft));
        let request = [&SEEDED[..], &["--max-tokens=3", "the sky"]].concat();
        let resident = split(run_json(target, &[&request[..], &["--no-speculation"]].concat())).0;
        let schedule = ["--draft", &draft, "--draft-nodes=3", "--prefill-chunk=3"];
        let (answer, stats) = run_within(target, 0, &[&request[..], &schedule].concat());
        assert_eq!(answer, resident);
        assert!(stats["decode_bytes_read"].as_u64().unwrap() > 4 * MIB, "{stats}");
        assert!(is_positive(&stats, "drafted_tokens"), "{stats}");
    }
}

#[test]
#[cfg_attr(not(mlx), ignore = "needs MLX: run .ci/mlx")]
fn trees_chunks_and_spilled_kv_change_no_bit() {
    let shape =
        Shape { layers: 2, hidden: 32, feed_forward: 32, heads: 8, kv_heads: 8, head_dim: 128 };
    let (folder, prompt) = (random_model_of(shape), [PROMPT; 14].join(" "));
    let target = arg(folder.path());
    let request = [&SEEDED[..], &["--max-tokens=10", "--no-prefix-reuse", &prompt]].concat();
    let with = |schedule: &[&'static str]| [&request[..], schedule].concat();
    let (expected, _) = split(run_json(target, &with(&["--no-speculation"])));

    let trees = with(&["--draft-nodes=12", "--prefill-chunk=50"]);
    let (answer, stats) = split(run_json(target, &[&trees[..], &["--draft", target]].concat()));
    assert!(answer == expected && is_positive(&stats, "accepted_tokens"), "{answer}, {stats}");

    let (answer, stats) = run_within(target, 0, &with(&["--draft-nodes=3"]));
    assert!(answer == expected && is_positive(&stats, "kv_bytes_read"), "{answer}, {stats}");
}

#[test]
#[cfg_attr(not(mlx), ignore = "needs MLX: run .ci/mlx")]
fn a_wide_pass_stays_within_the_budget() {
    let shape =
        Shape { layers: 2, hidden: 32, feed_forward: 8192, heads: 2, kv_heads: 2, head_dim: 16 };
    let (folder, prompt) = (random_model_of(shape), [PROMPT; 14].join(" "));
    let args = [MLX, "--raw", "--max-tokens=1", "--prompt-logprobs", &prompt];
    let (answer, stats) = run_within(arg(folder.path()), 64, &args);
    let rows = answer["prompt_token_ids"].as_array().unwrap().len() as u64;
    assert!(rows / stats["passes"].as_u64().unwrap() > 60, "{rows} rows, {stats}");
}

#[tokio::test]
#[cfg_attr(not(mlx), ignore = "needs MLX: run .ci/mlx")]
async fn neighbours_in_a_batch_change_no_bit() {
    let experts = model("qwen3_moe");
    let server = Server::start_command(Server::command(
        &experts,
        &[MLX, "--draft", &experts, "--kv-type=q8"],
    ));
    let client = server.client().await;
    let requests = [1, 5, 2].map(|words: u64| proto::GenerateRequest {
        sampling: Some(proto::Sampling { seed: Some(words), ..Default::default() }),
        ..chat(&PROMPT[..9 * words as usize], 8)
    });
    let mut streams = Vec::new();
    for request in requests.clone() {
        streams.push(client.clone().generate(request).await.unwrap().into_inner());
    }
    let mut together = Vec::new();
    for stream in streams {
        together.push(Answer::read(stream).await.unwrap());
    }
    for (request, together) in requests.into_iter().zip(together) {
        assert_eq!(generate(&client, request).await.unwrap().bits(), together.bits());
    }
}

#[test]
#[cfg_attr(not(mlx), ignore = "needs MLX: run .ci/mlx")]
fn auto_takes_metal_but_not_its_emulator() {
    let id = |backend| {
        let answer = run_json(&model("llama"), &[backend, "--max-tokens=1", "hi"]);
        answer["numerics_id"].as_str().unwrap().to_owned()
    };
    let (asked, chosen) = (id(MLX), id("--backend=auto"));
    assert!(asked.starts_with("mlx-"), "{asked}");
    assert_eq!(chosen == asked, cfg!(target_os = "macos"), "{chosen}");
}

#[test]
#[cfg_attr(not(mlx), ignore = "needs MLX: run .ci/mlx")]
fn doctor_and_plan_run_on_it() {
    let folder = temp_dir();
    let (here, llama) = (arg(folder.path()), model("deepseek-mlx"));
    for (args, expected) in [
        (&["doctor", "--size=1MiB", "--dir", here][..], "same bits"),
        (&["plan", "--model", &llama], "mlx"),
    ] {
        let output = queuellm().args(args).arg(MLX).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{report}{}", stderr_of(&output));
        assert!(report.contains(expected), "{report}");
    }
}

#[test]
#[ignore = "needs MLX, python3 with mlx-lm, and a 260 MB download: run .ci/mlx slow"]
fn smollm2_quantised_by_mlx_lm_gives_its_greedy_tokens() {
    const PROMPTS: [&str; 2] = ["The capital of France is", "def fibonacci(n):"];
    let folder = temp_dir();
    let quantised = folder.path().join("model");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("integration/mlx_lm_greedy.py");
    let mut command = Command::new("python3");
    command.arg(script).arg("HuggingFaceTB/SmolLM2-135M-Instruct").arg(&quantised).arg("12");
    let cases = json_of(&command.args(PROMPTS).output().unwrap());
    let cases: [Greedy; 2] = serde_json::from_value(cases).unwrap();
    for expected in cases {
        let request = expected.request();
        let args = Vec::from_iter(request.iter().map(String::as_str).chain([MLX]));
        let (answer, stats) = run_within(arg(&quantised), 8, &args);
        assert!(is_positive(&stats, "decode_bytes_read"), "{stats}");
        println!("{}", answer["text"]);
        println!("{} tokens agree", expected.check(answer, FLOAT_TOLERANCE));
    }
}
