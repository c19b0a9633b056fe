//! Passes of hundreds and thousands of requests: each gets the bits that it gets alone, within the budget.

use super::*;
use crate::same_answer::VARIED;
use crate::support::process::limit_file_size;
use crate::support::{
    Shape, json_of, output_and_peak_rss, random_deepseek, random_model_of, refusal,
};

const MIB: u64 = 1 << 20;

/// So many tokens, which differ from seed to seed.
fn tokens(seed: usize, count: usize) -> Vec<usize> {
    (0..count).map(|at| 10 + (seed / 97usize.pow(at as u32 % 3) + at * at / 5) % 97).collect()
}

fn request(id: usize, prompt: Vec<usize>, max_tokens: usize) -> String {
    let body = json!({
        "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 2,
        "seed": id, "temperature": 0.8, "echo": id.is_multiple_of(7),
    });
    line(&id.to_string(), body)
}

fn batch_of(model: &str, lines: impl Iterator<Item = String>) -> Batch {
    Batch { model: model.into(), ..Batch::new(String::from_iter(lines)) }
}

/// Compares every so many lines with what they get in passes of their own.
#[track_caller]
fn assert_as_alone(batch: &Batch, step: usize) {
    let input = fs::read_to_string(&batch.input).unwrap();
    let some = batch_of(&batch.model, input.split_inclusive('\n').step_by(step).map(str::to_owned));
    some.run(&["--max-batch=1", "--no-speculation", "--no-prefix-reuse"], 0);
    let together = batch.results();
    assert_eq!(together.len(), input.lines().count());
    for (id, alone) in some.results() {
        assert!(alone["error"].is_null() && together[&id] == alone, "line {id} of {}", batch.model);
    }
}

/// The summary of a run that must keep to so many MiB.
#[track_caller]
pub fn run_within(mebibytes: u64, command: &mut Command) -> Value {
    let (output, peak) = output_and_peak_rss(command.arg(format!("--memory={mebibytes}MiB")));
    assert!(peak <= mebibytes * MIB, "{peak} bytes in {mebibytes} MiB");
    json_of(&output)
}

pub fn passes(summary: &Value) -> u64 {
    summary["passes"].as_u64().unwrap()
}

#[test]
fn sixteen_thousand_requests_share_a_pass() {
    let batch = batch_of(&model("mixtral"), (0..16_384).map(|id| request(id, tokens(id, 3), 2)));
    let options = ["--max-batch=16384", "--prefill-chunk=65536", "--no-speculation"];
    assert_eq!(passes(&run_within(2048, &mut batch.command(&options))), 2);
    assert_as_alone(&batch, 31);
}

/// Tiles cut through prompts and draft trees, and a third of the lines share a prefix.
#[test]
fn every_family_gives_the_same_bits_in_tiles() {
    for name in VARIED.iter().chain(&["llama", "deepseek_v3"]) {
        let prompt = |id: usize| match id % 3 {
            0 => [tokens(1, 66), tokens(id, 1 + id % 5)].concat(),
            _ => tokens(id, 2 + id % 4).repeat(3),
        };
        let batch = batch_of(&model(name), (0..600).map(|id| request(id, prompt(id), 2 + id % 5)));
        let options = ["--max-batch=600", "--prefill-chunk=4000", "--draft-nodes=300"];
        assert!(passes(&run_within(512, &mut batch.command(&options))) < 20, "{name}");
        assert_as_alone(&batch, 13);
    }
}

#[test]
fn a_streamed_mixture_runs_wide_with_no_flag_and_reads_each_weight_once_a_pass() {
    let folder = random_deepseek();
    let weights = fs::metadata(folder.path().join("model.safetensors")).unwrap().len();
    let batch = batch_of(arg(folder.path()), (0..300).map(|id| request(id, tokens(id, 3), 3)));
    let summary = run_within(160, &mut batch.command(&["--max-read-rate=10MB/s"]));
    assert!(passes(&summary) < 10, "64 at a time take 15: {summary}");
    assert!(summary["bytes_read"].as_u64().unwrap() < (passes(&summary) + 1) * weights);
    assert_as_alone(&batch, 23);
}

#[test]
fn a_wide_batch_spills_and_a_full_disk_narrows_it_but_fails_nothing() {
    let folder = random_deepseek();
    // Each ends with three pages, of 108 KiB.
    let new = || batch_of(arg(folder.path()), (0..56).map(|id| request(id, tokens(id, 3), 66)));
    let message = refusal(&mut new().command(&["--memory=1MiB"]));
    let named = message.split("the smallest that works is ").nth(1).expect(&message);
    let budget = named.split("MiB").next().unwrap().parse::<u64>().unwrap() + 19;
    let options = ["--no-speculation", "--log-level=debug"];

    let run = |most_bytes: u64| {
        let batch = new();
        let mut command = batch.command(&options);
        limit_file_size(command.arg(format!("--memory={budget}MiB")), most_bytes);
        let (output, peak) = output_and_peak_rss(&mut command);
        assert!(peak <= budget * MIB && json_of(&output)["errors"] == 0, "{peak}");
        let log = stderr_of(&output);
        (batch, ["cannot spill the KV cache", "is preempted"].map(|it| log.contains(it)))
    };
    let ((roomy, with_room), (full, without)) = (run(1 << 40), run(4 * MIB));
    assert_eq!([with_room, without], [[false; 2], [true; 2]]);
    assert!(full.results() == roomy.results());
    assert_as_alone(&roomy, 17);
}

/// As an evaluation's few-shot prompts do.
#[test]
fn scored_prompts_wait_for_their_shared_prefix_only_once() {
    for name in ["llama", "gpt_oss", "qwen3_next"] {
        let prompt = |id| [tokens(1, 290), tokens(id, 4)].concat();
        let batch = batch_of(&model(name), (0..60).map(|id| request(7 * id, prompt(id), 1)));
        let summary = batch.run(&["--prefill-chunk=4000"], 0);
        assert!(passes(&summary) <= 3, "{name}: {summary}");
        assert!(summary["cached_tokens"].as_u64().unwrap() >= 59 * 256, "{name}: {summary}");
        assert_as_alone(&batch, 19);
    }
}

/// 256 KiB of KV in a page.
fn model_with_large_pages() -> TempDir {
    random_model_of(Shape {
        layers: 2,
        hidden: 64,
        feed_forward: 64,
        heads: 4,
        kv_heads: 4,
        head_dim: 256,
    })
}

#[test]
fn a_prefix_is_computed_and_held_once_however_many_share_it() {
    let folder = model_with_large_pages();
    let lines = (0..200).map(|id| request(7 * id + 1, [tokens(0, 640), tokens(id, 3)].concat(), 3));
    let batch = batch_of(arg(folder.path()), lines);
    // Apart, their prefixes would take 1,000 MiB.
    let summary = run_within(192, &mut batch.command(&["--spill-quota=0"]));
    assert!(summary["cached_tokens"].as_u64().unwrap() >= 199 * 640, "{summary}");
    assert!(passes(&summary) < 12, "{summary}");
    assert_as_alone(&batch, 41);
}
