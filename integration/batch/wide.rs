//! Jobs with hundreds and thousands of lines under way at once.

use std::process::Stdio;

use super::*;
use crate::support::server::eventually;
use crate::support::{fixture, json_of};

/// The first pass reads the model, so on a disk this slow it is worth filling.
const WIDE: [&str; 3] = ["--max-batch=4096", "--no-speculation", "--max-read-rate=1MB/s"];

fn sampled(lines: u32, tokens: u32) -> Batch {
    let body = |n: u32| {
        json!({
            "prompt": [n % 400, n / 400], "max_tokens": tokens, "ignore_eos": true, "temperature": 1,
            "logprobs": 0,
        })
    };
    Batch::new(String::from_iter((0..lines).map(|n| line(&n.to_string(), body(n)))))
}

#[test]
fn the_first_pass_finds_thousands_of_lines_in_the_queue() {
    let summary = sampled(2000, 1).run(&WIDE, 0);
    assert_eq!([&summary["widest_pass"], &summary["answered"]], [2000, 2000]);
}

#[tokio::test]
async fn a_wide_batch_that_is_killed_goes_on_from_every_journal() {
    const LINES: usize = 300;
    const TOKENS: usize = 32;
    let [clean, batch] = [(); 2].map(|()| sampled(LINES as u32, TOKENS as u32));
    // The slowest kernels leave the most time for the kill.
    let args = [&WIDE[..], &["--cpu-kernels=portable"]].concat();
    clean.run(&args, 0);
    let mut saved = 0;
    for _ in 0..2 {
        let mut child =
            batch.command(&args).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let size = || fs::metadata(batch.log()).map_or(0, |found| found.len() as usize);
        // An opening takes under 1000 bytes, and a token under 100.
        let wanted = size().max(1000 * LINES) + 3 * 100 * LINES;
        eventually("the log has grown", async || (size() > wanted).then_some(())).await;
        child.kill().unwrap();
        child.wait().unwrap();
        // What a power cut can leave.
        let log = fs::OpenOptions::new().write(true).open(batch.log()).unwrap();
        log.set_len(size() as u64 - 9).and_then(|()| log.set_len(size() as u64 + 99)).unwrap();
        let journalled = batch.journalled();
        let least = journalled.iter().copied().min().unwrap();
        assert!(journalled.len() == LINES && least > saved, "{journalled:?}");
        saved = least;
    }
    let passes = batch.run(&args, 0)["passes"].as_u64().unwrap() as usize;
    assert!(passes < TOKENS, "{passes} passes after {saved} tokens");
    assert!(batch.results() == clean.results());
    assert_eq!(fs::read_dir(batch.folder.path()).unwrap().count(), 2);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs strace"]
fn syncs_do_not_grow_with_the_lines() {
    let batch = sampled(1000, 3);
    let (mut command, syncs) = crate::support::syncs::counted(&batch.command(&WIDE));
    let seconds = json_of(&command.output().unwrap())["seconds"].as_f64().unwrap() as usize;
    // The output and the log each have at most one a second, beside those that create them.
    let syncs = syncs.count();
    assert!((2..=8 + 2 * seconds).contains(&syncs), "{syncs} in {seconds} s");
}

#[test]
fn a_log_that_cannot_be_used_fails_no_line() {
    let clean = sampled(20, 4);
    clean.run(&[], 0);
    let logs = [None, Some("queuellm-log 2\nfrom a later release"), Some("queuellm-log 1\n")];
    for (log, stays) in logs.into_iter().zip([false, true, false]) {
        let batch = sampled(20, 4);
        let folder = batch.log().parent().unwrap().to_owned();
        match log {
            Some(text) => fs::create_dir(folder).and_then(|()| fs::write(batch.log(), text)),
            None => fs::write(folder, "not a folder"),
        }
        .unwrap();
        let output = batch.command(&[]).output().unwrap();
        assert_eq!(stderr_of(&output).matches("answered from its start").count(), 1, "{log:?}");
        assert!(output.status.success() && batch.results() == clean.results());
        assert_eq!(fs::read_to_string(batch.log()).ok().as_deref(), log.filter(|_| stays));
    }
}

#[test]
fn lines_with_one_prefix_run_together_however_far_apart_they_stand() {
    const LINES: u32 = 2400;
    // Three documents of 32 tokens after an instruction of 32, and then a question.
    let body = |n: u32| {
        let prompt = [vec![5; 32], vec![6 + n % 3; 32], vec![n % 400, n / 400]].concat();
        json!({"prompt": prompt, "max_tokens": 1})
    };
    let batch = Batch::new(String::from_iter((0..LINES).map(|n| line(&n.to_string(), body(n)))));
    batch.run(&["--max-batch=1", "--prefix-quota=0"], 0);
    let document =
        |record: &Value| record["custom_id"].as_str().unwrap().parse::<u32>().unwrap() % 3;
    let mut documents = Vec::from_iter(batch.records().iter().map(document));
    documents.dedup();
    assert_eq!(documents.len(), 3);

    for (args, shared) in [(&[][..], LINES * 64 - 4 * 32), (&["--no-prefix-reuse"], 0)] {
        let mut plan = queuellm();
        plan.args(["plan", "--json", "--model", &batch.model, "--input", arg(&batch.input)]);
        assert_eq!(json_of(&plan.args(args).output().unwrap())["job"]["shared_tokens"], shared);
    }
}

#[test]
fn a_prefix_is_computed_once_wherever_its_lines_stand() {
    const LINES: u64 = 200;
    // Five documents of 64 tokens in turn, each with a question of two.
    let body = |n: u64| {
        let prompt = [vec![5 + n % 5; 64], vec![20 + n, 7]].concat();
        json!({"prompt": prompt, "max_tokens": 1, "n": 1 + n % 2})
    };
    let batch = Batch::new(String::from_iter((0..LINES).map(|n| line(&n.to_string(), body(n)))));
    let summary = batch.run(&["--prefix-quota=0"], 0);
    let [all, cached] = ["prompt_tokens", "cached_tokens"].map(|it| summary[it].as_u64().unwrap());
    assert_eq!(all, LINES * 66);
    assert!((5 * 64..=5 * 64 + 2 * LINES).contains(&(all - cached)), "{summary}");
}

#[test]
fn plan_says_how_wide_a_job_runs_and_how_much_it_writes() {
    let prompt = Vec::from_iter(100..130);
    let chat = json!([{"role": "user", "content": "Why is the sky blue?"}]);
    for mut body in [
        json!({"prompt": prompt}),
        json!({"prompt": prompt, "n": 2, "return_token_ids": true}),
        json!({"prompt": prompt, "echo": true, "logprobs": 3}),
        json!({"messages": chat, "logprobs": true, "top_logprobs": 2}),
    ] {
        (body["max_tokens"], body["ignore_eos"]) = (12.into(), true.into());
        let batch =
            Batch::new(String::from_iter((0..24).map(|n| line(&n.to_string(), body.clone()))));
        // A second name keeps the log once the batch has removed it.
        let kept_log = batch.folder.path().join("log");
        fs::write(&kept_log, fs::read(fixture("stored/v1.log")).unwrap()).unwrap();
        fs::create_dir(batch.log().parent().unwrap()).unwrap();
        fs::hard_link(&kept_log, batch.log()).unwrap();
        let args = ["--max-batch=20", "--no-speculation", "--date=2026-01-31"];
        let summary = batch.run(&args, 0);

        let mut plan = queuellm();
        plan.args(["plan", "--model", &batch.model, "--input", arg(&batch.input)]).args(args);
        if body["n"] == 2 {
            let text = String::from_utf8(plan.output().unwrap().stdout).unwrap();
            assert!(
                text.contains("width    up to 20 ") && text.contains(" of journals, "),
                "{text}"
            );
        }
        let plan = json_of(&plan.arg("--json").output().unwrap());
        assert_eq!([&plan["job"]["width"], &summary["widest_pass"]], [20, 20]);
        let files = &plan["batch_files"];
        let [output, log] = ["output_bytes", "log_bytes"].map(|it| files[it].as_f64().unwrap());
        let size = |path| fs::metadata(path).unwrap().len() as f64;
        assert!((0.85..1.15).contains(&(output / size(&batch.output))), "{files} for {body}");
        // Passes that are quicker than the runner share an entry, so the log may be smaller.
        assert!((0.85 * size(&kept_log)..3.0 * output).contains(&log), "{files} for {body}");
        let sizes = files.as_object().unwrap().values().map(|bytes| bytes.as_u64().unwrap());
        assert_eq!(plan["job"]["written_bytes"], sizes.sum::<u64>());
    }
}
