//! `plan` against what the engine then does. Only `benches/plan.py` compares speeds.

use std::process::Command;

use serde_json::Value;

use crate::budget::smallest_budget;
use crate::support::{
    arg, json_of, model, queuellm, random_deepseek, random_model, refusal, run_json,
};

const MIB: f64 = (1 << 20) as f64;

fn command(model: &str, args: &[&str]) -> Command {
    let mut command = queuellm();
    command.args(["plan", "--model", model]).args(args);
    command
}

fn plan(model: &str, args: &[&str]) -> Value {
    json_of(&command(model, args).arg("--json").output().unwrap())
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, share: f64) {
    assert!((actual - expected).abs() <= share * expected, "{actual} is not {expected}");
}

#[test]
fn memory_and_reads_are_those_of_a_run() {
    let request = [
        "--no-speculation",
        "--max-tokens=6",
        "--temperature=2",
        "--seed=1",
        "--ignore-eos",
        "--raw",
        "a",
    ];
    // Bands that readers have not got round to replacing are used again. In so small a model, a
    // whole ring of them would let timing decide the bytes read.
    let small_ring = "--read-ahead=4MiB";
    for (folder, spare, share, ring) in
        [(random_model(100 << 20), 28, 0.1, &[small_ring][..]), (random_deepseek(), 2, 0.3, &[])]
    {
        let model = arg(folder.path());
        let smallest = smallest_budget(model, &request);
        let memory = &format!("--memory={}MiB", smallest + spare);
        let plan =
            plan(model, &[&[memory, "--prompt-tokens=1", "--output-tokens=6"], ring].concat());
        assert!(
            (number(&plan["smallest_budget_bytes"]) / MIB - smallest as f64).abs() <= 1.0,
            "{plan}"
        );
        let parts = plan["alone"]["memory"].as_object().unwrap().values();
        assert_eq!(parts.map(number).sum::<f64>(), (smallest + spare) as f64 * MIB);

        let stats = &run_json(model, &[&request[..], &[memory], ring].concat())["stats"];
        assert_eq!(plan["job"]["passes"], stats["passes"]);
        let read = number(&stats["decode_bytes_read"]) / number(&stats["decode_passes"]);
        assert_near(number(&plan["alone"]["read_bytes_per_token"]), read, share);
    }
}

#[test]
fn a_slow_disk_sets_a_jobs_time_and_spilled_kv_is_read_too() {
    let folder = random_model(40 << 20);
    let model = arg(folder.path());
    let memory = &format!("--memory={}MiB", smallest_budget(model, &["a"]) + 16);
    let job = |args: &[&str]| plan(model, &[&[memory, "--max-read-rate=10kB/s"], args].concat());

    let short = job(&["--requests=20", "--max-batch=8", "--prompt-tokens=2", "--output-tokens=10"]);
    assert_eq!([&short["together"]["requests"], &short["job"]["passes"]], [8, 3 * 10]);
    assert_near(number(&short["job"]["seconds"]), number(&short["job"]["read_bytes"]) / 1e4, 0.01);
    let speedup = ["together", "alone"].map(|key| number(&short[key]["output_tokens_per_second"]));
    assert_near(speedup[0] / speedup[1], 8.0, 0.1);

    let long = job(&["--requests=2", "--prompt-tokens=4000", "--output-tokens=90"]);
    let (together, kv_bytes) = (&long["together"], number(&long["kv_bytes_per_token"]));
    let spilled = number(&together["spilled_bytes"]);
    assert!(together["requests"] == 2 && spilled > 10.0 * MIB, "{long}");
    assert_near(spilled + number(&together["memory"]["kv"]), 2.0 * 4045.0 * kv_bytes, 0.02);
    let weights = number(&long["weight_bytes"]);
    assert_near(2.0 * number(&together["read_bytes_per_token"]), weights + spilled, 0.03);
}

#[test]
fn a_draft_earns_its_memory_on_a_slow_disk_unless_it_displaces_a_resident_model() {
    let folder = random_model(20 << 20);
    let (target, small) = (arg(folder.path()), model("draft"));
    let job =
        ["--max-read-rate=10kB/s", "--read-ahead=4MiB", "--prompt-tokens=8", "--output-tokens=200"];
    let plan = |more: &[&str]| plan(target, &[&job[..], more].concat());
    let roomy = plan(&["--memory=1GiB"]);
    assert!(roomy["draft"].is_null());
    let needed = number(&roomy["smallest_budget_bytes"]) / MIB;

    // Rows cost nothing beside such reads, so a tree's tokens are the whole gain.
    let tight = &format!("--memory={}MiB", needed + 8.0);
    let chained = plan(&[tight, "--draft", &small, "--draft-nodes=2"]);
    let (alone, plain) = (&chained["draft"]["alone"], plan(&[tight]));
    assert_eq!(alone["earns_its_memory"], true, "{chained}");
    let speeds = [&alone["plain_tokens_per_second"], &plain["alone"]["output_tokens_per_second"]];
    assert_near(number(speeds[0]), number(speeds[1]), 0.25);
    assert_near(number(&alone["by_agreement"][2]["tokens_per_pass"]), 1.0 + 0.9 + 0.81, 1e-9);
    assert_near(number(&alone["by_agreement"][2]["speedup"]), 2.71, 0.25);

    // As its own draft it takes the memory that held all of it.
    let enough = &format!("--memory={}MiB", needed + 26.0);
    let output = command(target, &job).args([enough, "--draft", target]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("does not earn its memory: it would not pay however"), "{text}");
}

#[test]
fn a_draft_head_is_weighed_too() {
    let draft = &plan(&model("deepseek_v3_head"), &["--memory=1GiB"])["draft"];
    assert_eq!(draft["kind"], "head");
    let speedups = draft["alone"]["by_agreement"].as_array().unwrap().iter();
    let speedups = Vec::from_iter(speedups.map(|outcome| number(&outcome["speedup"])));
    assert!(speedups.is_sorted() && speedups[0] >= 1.0, "{draft}");
    assert!(number(&draft["together"]["memory_bytes"]) > number(&draft["alone"]["memory_bytes"]));
}

#[test]
fn the_text_has_every_part() {
    let args = ["--requests=1000", "--prompt-tokens=30", "--output-tokens=0", "--memory=1GiB"];
    let output = command(&model("deepseek-mlx"), &args).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    for part in [
        "already here",
        "smallest budget",
        "1 at a time",
        "pinned weights",
        "30000",
        "time     about",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
    assert!(!text.contains("NaN") && !text.contains("inf"), "{text}");
}

#[test]
fn what_could_not_run_is_refused() {
    for (args, cause) in [
        (&["--memory=1MiB"][..], "the smallest that works is"),
        (&["--prompt-tokens=4000", "--output-tokens=97"], "4097, but the model's context is 4096"),
        (&["--requests=5"], "--prompt-tokens"),
        (&["--requests=0", "--prompt-tokens=1", "--output-tokens=1"], "--requests"),
    ] {
        let message = refusal(&mut command(&model("llama"), args));
        assert!(message.contains(cause), "{message}");
    }
}
