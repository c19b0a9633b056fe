//! Mirrors, a disk for spilled KV, remembered expert popularity, and `doctor --model`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::budget::smallest_budget;
use crate::support::server::{Answer, Server, eventually, generate, health, request};
use crate::support::{
    arg, copy_model, json_of, model, output_and_peak_rss, queuellm, random_deepseek, random_model,
    refusal, run_command, run_json, temp_dir,
};

const WEIGHTS: &str = "model.safetensors";
const REQUEST: [&str; 5] = ["--seed=3", "--temperature=1", "--max-tokens=12", "--ignore-eos", "Hi"];

fn copy_of(folder: &Path) -> TempDir {
    let copy = temp_dir();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

/// Flips a bit so far from the end of a file, as a worn disk would: the date stays.
fn flip(path: &Path, from_end: u64) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (before, mut byte) = (file.metadata().unwrap(), [0]);
    file.read_exact_at(&mut byte, before.len() - from_end).unwrap();
    file.write_all_at(&[byte[0] ^ 1], before.len() - from_end).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

fn without_stats(mut answer: Value) -> Value {
    answer.as_object_mut().unwrap().remove("stats");
    answer
}

#[test]
fn mirrors_give_the_same_bits_within_the_budget() {
    for folder in [random_model(40 << 20), random_deepseek()] {
        let (model, copies) = (arg(folder.path()), [0; 2].map(|_| copy_of(folder.path())));
        let mirrors = ["--mirror", arg(copies[0].path()), "--mirror", arg(copies[1].path())];
        let options = [&REQUEST[..], &mirrors, &["--max-read-rate=2GB/s"]].concat();
        let budget = smallest_budget(model, &options);
        let mut command = run_command(model, &options);
        let (output, peak) = output_and_peak_rss(command.arg(format!("--memory={budget}MiB")));
        let answer = json_of(&output);
        assert!(peak <= budget << 20 && answer["stats"]["decode_bytes_read"] != 0, "{peak}");
        assert_eq!(without_stats(answer), without_stats(run_json(model, &REQUEST)));
    }
}

#[test]
fn a_mirror_of_another_model_or_a_missing_folder_is_refused() {
    let (llama, tuned) = (model("llama"), copy_model("llama"));
    flip(&tuned.path().join(WEIGHTS), 1);
    let refused = |options: &[&str]| refusal(run_command(&llama, options).arg("Hi"));
    assert!(refused(&["--mirror", arg(tuned.path())]).contains("is not a copy of the model"));
    assert!(refused(&["--mirror", "/no/such"]).contains("cannot use the mirror \"/no/such\""));
    assert!(refused(&["--mirror", &llama].repeat(8)).contains("the most is 7"));
    assert!(refused(&["--spill-dir", "/no/such"]).contains("not a folder"));
    let mut command = run_command(&llama, &["Hi"]);
    assert!(
        refusal(command.env("QUEUELLM_MIRROR", format!("{llama}:/gone"))).contains("\"/gone\"")
    );
}

#[tokio::test]
async fn a_copy_that_is_lost_in_mid_request_fails_nothing() {
    let folder = random_model(40 << 20);
    let long = request("Hi", 30);
    let mut expected = None;
    for lost in [None, Some(0), Some(1)] {
        let copies = [0; 2].map(|_| copy_of(folder.path()));
        let (model, mirror) = (arg(copies[0].path()), ["--mirror", arg(copies[1].path())]);
        let memory =
            format!("--memory={}MiB", smallest_budget(model, &[mirror[0], mirror[1], "Hi"]) + 24);
        let options = [&mirror[..], &[&memory, "--no-speculation", "--max-read-rate=1GB/s"]];
        let server = Server::start(model, &options.concat());
        let mut client = server.client().await;
        let stream = client.generate(long.clone()).await.unwrap().into_inner();
        eventually("a pass", async || (health(&client).await.passes > 0).then_some(())).await;
        if let Some(lost) = lost {
            File::create(copies[lost].path().join(WEIGHTS)).unwrap();
        }
        let answer = Answer::read(stream).await.unwrap();
        assert_eq!(*expected.get_or_insert_with(|| answer.bits()), answer.bits());
        assert!(health(&client).await.fault.is_empty());
        let is_logged = async || server.log().contains("is dropped").then_some(());
        if lost.is_some() {
            eventually("the warning", is_logged).await;
        }
    }
}

#[tokio::test]
async fn a_restart_begins_with_the_popular_experts_and_plan_counts_on_them() {
    let (folder, state) = (random_deepseek(), temp_dir());
    let (model, state) = (arg(folder.path()), ["--state-dir", arg(state.path())]);
    let memory = format!("--memory={}MiB", smallest_budget(model, &["Hi"]) + 40);
    let plan = || {
        let mut command = queuellm();
        command
            .args(["plan", "--json", "--read-ahead=4MiB", "--model", model, &memory])
            .args(state);
        let plan = json_of(&command.output().unwrap());
        (plan["knows_routing"] == true, plan["alone"]["read_bytes_per_token"].as_u64().unwrap())
    };
    let mut answers = Vec::new();
    let even = plan();
    for is_warm in [false, true] {
        let mut server = Server::start(model, &state);
        let client = server.client().await;
        if is_warm {
            let has_read = async || (health(&client).await.bytes_read > 55 << 20).then_some(());
            eventually("the experts", has_read).await;
        }
        answers.push(generate(&client, request("Hi", 60)).await.unwrap());
        server.stop().await;
    }
    let [cold, warm] = [0, 1].map(|index| answers[index].finished.stats.unwrap());
    assert_eq!(answers[0].bits(), answers[1].bits());
    assert!(warm.decode_missed_bytes < cold.decode_missed_bytes, "{warm:?} after {cold:?}");
    assert!(warm.decode_expert_bytes > 0);
    let known = plan();
    assert!(!even.0 && known.0 && known.1 < even.1, "{known:?} after {even:?}");
}

#[test]
fn plan_reports_each_copy() {
    let (llama, mirror) = (model("llama"), copy_model("llama"));
    let mut command = queuellm();
    command.args(["plan", "--json", "--model", &llama, "--mirror", arg(mirror.path())]);
    let disks = json_of(&command.output().unwrap())["disks"].take();
    assert_eq!(disks[1]["path"], arg(&mirror.path().join(WEIGHTS)));
    assert!(disks[0]["read_rate"].as_f64() > Some(0.0) && disks[2].is_null(), "{disks}");
}

fn doctor(model: &Path, state: &TempDir) -> Command {
    let mut command = queuellm();
    command.args(["doctor", "--model", arg(model), "--state-dir", arg(state.path())]);
    command
}

/// The rows that failed, which the exit status must agree with, and the whole table.
fn findings(command: &mut Command) -> (Vec<String>, String) {
    let output = command.output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let failed = Vec::from_iter(table.lines().filter(|row| row.contains("FAILED")).map(Into::into));
    assert_eq!(output.status.code(), Some(i32::from(!failed.is_empty())), "{table}");
    (failed, table)
}

#[test]
fn doctor_finds_a_flipped_bit_by_the_hashes_that_it_recorded() {
    // The last byte is part of the fingerprint, and the other is not.
    for from_end in [1, 3001] {
        let (folder, mirror, state) = (copy_model("llama"), copy_model("llama"), temp_dir());
        let check =
            || findings(doctor(folder.path(), &state).args(["--mirror", arg(mirror.path())]));
        let (failed, table) = check();
        assert!(failed.is_empty() && table.contains("no hash to compare with"), "{table}");
        assert_eq!(table.matches("| read rate").count(), 2);
        assert!(check().1.contains("has the recorded hash"));
        for copy in [&folder, &mirror].map(|it| it.path().join(WEIGHTS)) {
            flip(&copy, from_end);
            // A second look must not take the damage for the truth.
            for (failed, table) in [check(), check()] {
                // A mirror whose fingerprint has changed is no longer a copy, and has no record of its own.
                let (cause, named) = match from_end == 1 && copy.starts_with(mirror.path()) {
                    true => ("differs from the first copy", mirror.path()),
                    false => ("damaged", &*copy),
                };
                let blamed = Vec::from_iter(failed.iter().filter(|row| row.contains(cause)));
                assert!(blamed.len() == 1 && blamed[0].contains(arg(named)), "{table}");
            }
            flip(&copy, from_end);
        }
        assert!(check().0.is_empty());
    }
}

#[test]
fn doctor_records_nothing_while_copies_differ_and_goes_on_past_a_broken_one() {
    let ([folder, mirror, cut], state) = (["llama"; 3].map(copy_model), temp_dir());
    let with = |mirror: &TempDir| {
        findings(doctor(folder.path(), &state).args(["--mirror", arg(mirror.path())]))
    };
    flip(&folder.path().join(WEIGHTS), 3001);
    let (failed, table) = with(&mirror);
    assert!(failed.len() == 1 && failed[0].contains("which of the two"), "{table}");
    File::options().write(true).open(cut.path().join(WEIGHTS)).unwrap().set_len(9000).unwrap();
    let (failed, table) = with(&cut);
    assert!(failed.len() == 1 && table.contains("no hash to compare with"), "{table}");
    assert!(!state.path().join("hashes").exists());
}

#[test]
fn doctor_checks_downloads_against_the_hashes_that_they_were_published_with() {
    let (cache, local, state) = (temp_dir(), copy_model("llama"), temp_dir());
    let snapshot = cache.path().join("snapshots/main");
    let notes = local.path().join(".cache/huggingface/download");
    [&snapshot, &cache.path().join("blobs"), &notes]
        .iter()
        .for_each(|it| fs::create_dir_all(it).unwrap());
    for entry in fs::read_dir(model("llama")).unwrap().map(Result::unwrap) {
        let hash = match entry.file_name() == WEIGHTS {
            true => queuellm_base::show::hex(&Sha256::digest(fs::read(entry.path()).unwrap())),
            false => {
                let git = Command::new("git")
                    .args(["hash-object", "--no-filters"])
                    .arg(entry.path())
                    .output();
                String::from_utf8(git.unwrap().stdout).unwrap().trim().to_owned()
            }
        };
        fs::copy(entry.path(), cache.path().join("blobs").join(&hash)).unwrap();
        symlink(format!("../../blobs/{hash}"), snapshot.join(entry.file_name())).unwrap();
        let note = notes.join(entry.file_name()).with_added_extension("metadata");
        fs::write(note, format!("commit\n{hash}\n9999999999.5\n")).unwrap();
    }
    for folder in [&*snapshot, local.path()] {
        flip(&folder.join(WEIGHTS), 3001);
        let (failed, table) = findings(&mut doctor(folder, &state));
        assert!(failed.len() == 1 && failed[0].contains("the published hash"), "{table}");
        flip(&folder.join(WEIGHTS), 3001);
        let (failed, table) = findings(&mut doctor(folder, &state));
        assert!(
            failed.is_empty() && table.matches("has the published hash").count() > 2,
            "{table}"
        );
    }
}
