//! A rerun goes on from what the output holds, and never mixes two experiments.

use std::process::Stdio;
use std::time::{Duration, Instant};

use super::*;
use crate::support::process::limit_file_size;
use crate::support::server::PATIENCE;
use crate::support::{copy_model, long_model, refusal};

#[test]
fn a_run_that_is_killed_goes_on_to_the_same_results() {
    let body = |n: u32| json!({"prompt": n.to_string(), "max_tokens": 8, "temperature": 1});
    let input = String::from_iter((0..60).map(|n| line(&n.to_string(), body(n))));
    let (clean, batch) = (Batch::new(&input), Batch::new(&input));
    clean.run(&[], 0);
    for lines in [1, 20] {
        let mut child =
            batch.command(&["-q", "--max-batch=1"]).stdout(Stdio::null()).spawn().unwrap();
        wait_for_lines(&batch, lines);
        child.kill().unwrap();
        child.wait().unwrap();
    }
    let before = batch.text();
    let summary = batch.run(&[], 0);
    assert!(summary["answered_before"].as_u64().unwrap() >= 20);
    assert!(batch.text().starts_with(&before[..before.rfind('\n').unwrap()]));
    assert_eq!(batch.results(), clean.results());
}

#[test]
fn a_half_finished_line_goes_on_from_its_last_token() {
    let folder = long_model();
    let body = json!({
        "prompt": "Once", "max_tokens": 1200, "temperature": 1, "ignore_eos": true, "n": 2,
        "echo": true, "logprobs": 1, "grammar": "root ::= [a-z ]+",
    });
    let [mut clean, mut batch] = [(); 2].map(|()| Batch::new(line("long", body.clone())));
    (clean.model, batch.model) = (arg(folder.path()).into(), arg(folder.path()).into());
    let state = temp_dir();
    let args = ["--no-speculation", "--checkpoint-seconds=0", "--state-dir", arg(state.path())];
    let whole = clean.run(&args[..1], 0)["passes"].as_u64().unwrap();

    let mut child =
        batch.command(&args).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let checkpoints = || fs::read_dir(state.path().join("kv")).map_or(0, Iterator::count);
    let start = Instant::now();
    while checkpoints() < 6 {
        assert!(start.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(1));
    }
    let journals = batch.output.with_added_extension("queuellm-journals");
    while batch.journalled().into_iter().filter(|&tokens| tokens > 64).count() < 2 {
        assert!(start.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();

    let passes = batch.run(&args, 0)["passes"].as_u64().unwrap();
    assert!(passes + 32 < whole, "{passes} of {whole} passes");
    assert!(batch.results() == clean.results());
    assert!(!journals.exists());
}

pub fn wait_for_lines(batch: &Batch, lines: usize) {
    let start = Instant::now();
    while fs::read(&batch.output).unwrap_or_default().iter().filter(|&&b| b == b'\n').count()
        < lines
    {
        assert!(start.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The unit tests cut at every byte.
#[test]
fn an_output_that_is_cut_anywhere_is_made_whole() {
    let batch = Batch::new(sample() + "not a request\n");
    batch.run(&[], 1);
    let (whole, results) = (batch.text(), batch.results());
    let crab = whole.find('🦀').unwrap() + 2;
    for (end, zeros) in
        [(0, 0), (5, 0), (crab, 0), (whole.len() - 2, 0), (whole.len() - 1, 0), (crab, 999)]
    {
        fs::write(&batch.output, [&whole.as_bytes()[..end], &vec![0; zeros]].concat()).unwrap();
        batch.run(&[], 1);
        assert_eq!(batch.results(), results, "cut at {end}");
    }
    let finished = batch.text();
    assert_eq!(batch.run(&[], 1)["passes"], 0);
    assert_eq!(batch.text(), finished);
}

#[test]
fn lines_that_are_mended_or_added_are_answered_and_the_rest_stay() {
    let too_long = line("long", json!({"prompt": "a", "max_tokens": 9999}));
    let batch = Batch::new([short("a"), "{\n".into(), too_long, short("a")].concat());
    assert_eq!(batch.run(&[], 1)["errors"], 3);
    let answer = batch.text().lines().find(|line| line.contains("choices")).unwrap().to_owned();
    fs::write(&batch.input, ["new", "long", "a", "b"].map(short).concat()).unwrap();
    let summary = batch.run(&[], 0);
    assert_eq!([&summary["answered"], &summary["answered_before"]], [3, 1]);
    assert!(batch.text().starts_with(&answer) && batch.results().len() == 4);
    assert_eq!(fs::read_dir(batch.folder.path()).unwrap().count(), 2);
}

#[test]
fn a_rerun_that_would_mix_experiments_is_refused() {
    let mut batch = Batch::new(short("a") + &short("b"));
    batch.run(&[], 0);
    let (input, whole) = (short("a") + &short("b") + &short("c"), batch.text());
    let refused = |batch: &Batch, input: &str, output: &str, args: &[&str], words: &str| {
        fs::write(&batch.input, input).unwrap();
        fs::write(&batch.output, output).unwrap();
        let message = refusal(&mut batch.command(args));
        assert!(message.contains(words), "{message}");
        assert_eq!(batch.text(), output);
    };
    let changed = "for another request than line";
    refused(&batch, &input.replace(":2", ":3"), &whole, &[], changed);
    refused(&batch, &input, &whole, &["--seed=9"], changed);
    refused(&batch, &input, &whole, &["--grammar=config/terms.gbnf"], changed);
    refused(&batch, &short("a"), &whole, &[], "answers \"b\", which is not in");
    refused(&batch, &input, &whole.repeat(2), &[], "as line 1 does");
    refused(&batch, &input, "my notes", &[], "line 1 of");
    refused(&batch, &input, r#"{"id": "batch_req_1", "custom_id": "a"}"#, &[], "is not a record");
    refused(&batch, &input, &whole.replacen("\"error\"", "", 1), &[], "is damaged");
    refused(&batch, &input, &whole.replace("\"version\":1", "\"version\":2"), &[], "version 2");
    let elsewhere = whole.replace("\"numerics_id\":\"", "\"numerics_id\":\"other ");
    refused(&batch, &input, &elsewhere, &[], "--mix-numerics");
    assert_eq!(batch.run(&["--mix-numerics"], 0)["answered"], 1);

    let moved = copy_model("llama");
    batch.model = arg(moved.path()).into();
    assert_eq!(batch.run(&[], 0)["answered_before"], 3);
    batch.model = model("mistral");
    refused(&batch, &input, &whole, &["--mix-numerics"], "is from another model");
}

#[test]
fn a_full_disk_stops_the_run_and_loses_nothing() {
    let (clean, batch) = (Batch::new(sample()), Batch::new(sample()));
    clean.run(&[], 0);
    let mut limited = batch.command(&[]);
    // The output takes over 3000 bytes.
    limit_file_size(&mut limited, 1024);
    let output = limited.output().unwrap();
    assert!(stderr_of(&output).contains("cannot write to"), "{}", stderr_of(&output));
    assert_eq!(output.status.code(), Some(1));
    assert_ne!(batch.run(&[], 0)["answered"], 0);
    assert_eq!(batch.results(), clean.results());
}

#[test]
fn two_runs_never_write_one_output() {
    let folder = long_model();
    let endless = line("z", json!({"prompt": "z", "max_tokens": 200_000, "ignore_eos": true}));
    let batch = Batch { model: arg(folder.path()).into(), ..Batch::new(short("a") + &endless) };
    let mut first = batch.command(&["-q"]).spawn().unwrap();
    wait_for_lines(&batch, 1);
    let second = batch.command(&[]).output().unwrap();
    first.kill().unwrap();
    first.wait().unwrap();
    assert!(stderr_of(&second).contains("another `queuellm batch` is writing it"));
    assert_eq!((second.status.code(), batch.records().len()), (Some(2), 1));
}

/// Version 1, which every later QueueLLM must still go on from.
#[test]
fn an_output_of_version_1_is_recognised() {
    let batch = Batch::new(sample());
    fs::copy(data("batch-output-1.jsonl"), &batch.output).unwrap();
    let summary = batch.run(&["--mix-numerics"], 0);
    assert_eq!([&summary["answered"], &summary["answered_before"]], [1, 3]);
}
