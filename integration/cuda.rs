//! The CUDA backend through the real binary: on the test driver, or with `TEST_REAL_GPU=1` on a GPU.
#![cfg(target_os = "linux")]

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tonic::Code;

use crate::gpu;
use crate::support::server::{Answer, Server, chat, generate, health, proto};
use crate::support::{
    Shape, arg, json_of, model, output_and_peak_rss, queuellm, random_deepseek, random_model,
    random_model_of, refusal, run_command, stderr_of, temp_dir,
};

const MIB: u64 = 1 << 20;
const PROMPT: &str = "the sky is blue and the sea is blue and the sky is";
const SEEDED: [&str; 5] =
    ["--raw", "--ignore-eos", "--temperature=0.8", "--seed=11", "--top-logprobs=3"];

fn emulated(mut command: Command) -> Command {
    command.env_remove("CUDA_VISIBLE_DEVICES").env("LD_LIBRARY_PATH", gpu::test_driver());
    command
}

fn with_gpu(mut command: Command) -> Command {
    command.env_remove("CUDA_VISIBLE_DEVICES").arg("--backend=cuda");
    if gpu::is_real() { command } else { emulated(command) }
}

/// One request, under different schedules.
struct Job<'a> {
    model: &'a str,
    request: &'a [&'a str],
}

impl Job<'_> {
    fn command(&self, schedule: &[&str]) -> Command {
        with_gpu(run_command(self.model, &[&SEEDED, schedule, self.request].concat()))
    }

    /// The answer without its statistics, and the statistics.
    fn run(&self, schedule: &[&str]) -> (Value, Value) {
        split(json_of(&self.command(schedule).output().unwrap()))
    }

    /// The MiB that a refusal recommends for a budget.
    fn smallest(&self, flag: &str, schedule: &[&str]) -> u64 {
        let message = refusal(self.command(schedule).arg(format!("{flag}=1MiB")));
        let named = message.split("that works is ").nth(1).expect(&message);
        named.trim().strip_suffix("MiB").unwrap().parse().unwrap()
    }

    /// Checks the answer and both budgets, and returns what a pass of decoding read, in MiB.
    fn read_within(&self, memory: u64, gpu_memory: u64, expected: &Value) -> u64 {
        /// Of the backend's own memory, what bands as small as these leave unused.
        const UNUSED: u64 = 175;
        let budgets = [format!("--memory={memory}MiB"), format!("--gpu-memory={gpu_memory}MiB")];
        let (folder, mut command) = (temp_dir(), self.command(&[&budgets[0], &budgets[1]]));
        let report = folder.path().join("peak");
        let (output, peak) = output_and_peak_rss(command.env("TEST_GPU_PEAK", &report));
        let (answer, stats) = split(json_of(&output));
        assert_eq!(&answer, expected, "{budgets:?}");
        // The test driver's memory is part of the process.
        let on_device =
            if gpu::is_real() { 0 } else { fs::read_to_string(report).unwrap().parse().unwrap() };
        assert!(on_device <= (gpu_memory - UNUSED) * MIB, "{on_device} on the device, {budgets:?}");
        assert!(peak - on_device <= memory * MIB, "{peak} with {on_device} there, {budgets:?}");
        count(&stats, "decode_bytes_read") / count(&stats, "decode_passes") / MIB
    }
}

fn split(mut answer: Value) -> (Value, Value) {
    let stats = answer.as_object_mut().unwrap().remove("stats").unwrap();
    (answer, stats)
}

fn count(stats: &Value, name: &str) -> u64 {
    stats[name].as_u64().unwrap()
}

fn short_run(args: &[&str]) -> Command {
    run_command(
        &model("llama"),
        &[&SEEDED, args, &["--max-tokens=3", "--log-level=info", PROMPT]].concat(),
    )
}

/// The answer, and the log.
fn outcome(command: &mut Command) -> (Value, String) {
    let output = command.output().unwrap();
    (split(json_of(&output)).0, stderr_of(&output))
}

#[test]
fn without_a_gpu_auto_says_why_and_cuda_is_refused() {
    let is_installed = Path::new("/dev/nvidiactl").exists();
    for (hidden, cause) in [(true, "CUDA_VISIBLE_DEVICES is empty"), (false, "is not installed")] {
        let command = |args| {
            let mut command = short_run(args);
            if !hidden {
                command.env_remove("CUDA_VISIBLE_DEVICES");
            }
            command
        };
        if hidden || !is_installed {
            let (_, log) = outcome(&mut command(&[]));
            assert!(log.contains("INFO computing on the CPU") && log.contains(cause), "{log}");
            assert!(refusal(&mut command(&["--backend=cuda"])).contains(cause));
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn auto_takes_the_faster_of_a_sound_gpu_and_the_cpu_and_keeps_to_it() {
    let (state, (on_cpu, _)) = (temp_dir(), outcome(&mut short_run(&["--backend=cpu"])));
    let start = || {
        let mut command = emulated(short_run(&["--memory=1GiB", "--state-dir", arg(state.path())]));
        outcome(command.env("TEST_GPU_CAPABILITY", "75"))
    };
    // Whatever the first start measures, later ones go by what it kept.
    let (_, log) = start();
    assert!(log.contains("checks; this model's commonest matrix took it"), "{log}");
    let kept = gpu::files_in(&state.path().join("timings")).remove(0);

    fs::write(&kept, r#"{"gpu_seconds": 0.002, "cpu_seconds": 0.001}"#).unwrap();
    let (answer, log) = start();
    assert!(log.contains("WARN computing on the CPU, which is faster than Emulated GPU"), "{log}");
    assert!(answer == on_cpu && log.contains("took it 2.00 ms, and the CPU 1.00 ms"), "{log}");

    fs::write(&kept, r#"{"gpu_seconds": 0.001, "cpu_seconds": 0.002}"#).unwrap();
    let (on_turing, log) = start();
    assert!(log.contains("computing on Emulated GPU (sm_75"), "{log}");
    assert!(on_turing != on_cpu && on_turing["token_ids"] == on_cpu["token_ids"]);

    fs::write(&kept, "damaged").unwrap();
    start();
    assert!(fs::read_to_string(kept).unwrap().contains("gpu_seconds"));
}

#[test]
#[ignore = "needs g++"]
fn auto_warns_of_a_gpu_that_is_unfit_and_takes_the_cpu() {
    let (on_cpu, _) = outcome(&mut short_run(&["--backend=cpu"]));
    for (memory, (variable, value), cause) in [
        ("--memory=1GiB", ("TEST_GPU_SKIP", "attend_128"), "reference (attention: "),
        ("--memory=1GiB", ("TEST_GPU_SKIP", "product_32"), "failed its check"),
        ("--memory=1GiB", ("TEST_GPU_SKIP", "product_128"), "failed its check"),
        ("--memory=1GiB", ("TEST_GPU_SKIP", "join_blocks"), "failed its check"),
        ("--memory=1GiB", ("TEST_GPU_BYTES", "200000000"), "has too little memory free"),
        ("--memory=1GiB", ("TEST_GPU_CAPABILITY", "70"), "7.5 is needed"),
        ("--memory=1GiB", ("TEST_GPU_CAPABILITY", "0"), "no CUDA-capable device"),
        ("--memory=512MiB", ("TEST_GPU_CAPABILITY", "86"), "--memory is under 1GiB"),
    ] {
        let (answer, log) = outcome(emulated(short_run(&[memory])).env(variable, value));
        assert!(log.contains("WARN computing on the CPU") && log.contains(cause), "{log}");
        assert_eq!(answer, on_cpu);
    }
}

#[test]
#[ignore = "needs g++"]
fn a_wrong_kernel_counts_against_the_models_that_use_it() {
    let examine = |name: &str| {
        let (state, mut command) = (temp_dir(), emulated(queuellm()));
        command.args([
            "doctor",
            "--json",
            "--model",
            &model(name),
            "--state-dir",
            arg(state.path()),
        ]);
        let output = command.env("TEST_GPU_SKIP", "delta_rule").output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["failures"], output.status.code().unwrap());
        report["checks"].as_array().unwrap().iter().find(|it| it["part"] == "gpu").unwrap().clone()
    };
    assert_eq!(examine("llama")["result"], "ok");
    let finding = examine("qwen3_5");
    assert!(finding["result"] == "failed" && finding["detail"].to_string().contains("Delta"));
}

#[test]
#[ignore = "needs g++"]
fn an_integrated_gpu_shares_the_one_budget() {
    let folder = random_model(30 * MIB);
    let job = Job { model: arg(folder.path()), request: &["--max-tokens=2", "the sky"] };
    let integrated = |options: &[&str]| {
        let mut command = emulated(job.command(options));
        // As on a DGX Spark whose memory is full of cached files.
        command.env("TEST_GPU_INTEGRATED", "1").env("TEST_GPU_BYTES", "100000000");
        command
    };
    let (expected, _) = outcome(&mut emulated(job.command(&[])));
    assert_eq!(outcome(&mut integrated(&["--memory=2GiB"])).0, expected);
    assert!(refusal(&mut integrated(&["--memory=1GiB"])).starts_with("error: 256"));

    let message = refusal(&mut integrated(&["--memory=600MiB", "--gpu-memory=500MiB"]));
    let advice = message.trim().split("that works is ").nth(1).expect(&message);
    let (memory, gpu_memory) = advice.split_once(", with --gpu-memory ").expect(&message);
    let bytes = memory.strip_suffix("MiB").unwrap().parse::<u64>().unwrap() * MIB;
    assert!(gpu_memory == "500MiB" && bytes > (500 + 256) * MIB, "{message}");
    let mut command = integrated(&["--memory", memory, "--gpu-memory", gpu_memory]);
    let (output, peak) = output_and_peak_rss(&mut command);
    assert!(split(json_of(&output)).0 == expected && peak <= bytes, "{peak}");
}

#[test]
#[ignore = "needs g++"]
fn a_gpu_that_is_asked_for_and_cannot_serve_is_an_error() {
    let too_much = refusal(&mut emulated(short_run(&["--backend=cuda", "--gpu-memory=5GiB"])));
    assert!(too_much.contains("--gpu-memory") && too_much.contains("free"), "{too_much}");
    for (variable, value, cause) in [
        ("TEST_GPU_SKIP", "product_32", "failed its check"),
        ("TEST_GPU_TAKEN", "4294967000", "out of memory"),
    ] {
        let output =
            emulated(short_run(&["--backend=cuda"])).env(variable, value).output().unwrap();
        let message = stderr_of(&output);
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{message}");
        assert!(message.contains(cause) && !message.contains("panicked"), "{message}");
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn every_tier_gives_the_same_answer_within_both_budgets() {
    let folder = random_model(30 * MIB);
    let job = Job {
        model: arg(folder.path()),
        request: &["--max-tokens=3", "--no-speculation", "the sky"],
    };
    let (expected, _) = job.run(&[]);
    let (memory, gpu_memory) = (job.smallest("--memory", &[]), job.smallest("--gpu-memory", &[]));
    let read = |more, more_gpu| job.read_within(memory + more, gpu_memory + more_gpu, &expected);
    let (streamed, shared) = (read(0, 0), read(0, 24));
    assert!(streamed > 20 && (5..streamed - 10).contains(&shared), "{streamed}, then {shared}");
    assert_eq!([read(0, 50), read(64, 0)], [0, 0]);

    // The driver has less than it promised, so pins make way.
    if !gpu::is_real() {
        let mut command = job.command(&[]);
        command.env("TEST_GPU_TAKEN", ((4 << 30) - 44 * MIB).to_string());
        assert_eq!(outcome(&mut command).0, expected);
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn experts_give_the_same_answer_wherever_they_are_held() {
    let folder = random_deepseek();
    let job = Job {
        model: arg(folder.path()),
        request: &["--max-tokens=4", "--no-speculation", "the sky is blue"],
    };
    let (expected, stats) = job.run(&[]);
    let (memory, gpu_memory) = (job.smallest("--memory", &[]), job.smallest("--gpu-memory", &[]));
    let read = |more_gpu| job.read_within(memory, gpu_memory + more_gpu, &expected);
    let (streamed, shared) = (read(0), read(56));
    // A token chooses 9 MiB of experts. Less is read only if the dense weights and some of those stay.
    assert!(streamed > 25 && shared < 9, "{streamed}, then {shared}; {stats}");
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn drafts_chunks_and_spilled_kv_change_no_bit() {
    let shape =
        Shape { layers: 2, hidden: 64, feed_forward: 64, heads: 8, kv_heads: 8, head_dim: 128 };
    let (folder, prompt) = (random_model_of(shape), [PROMPT; 12].join(" "));
    let job = Job {
        model: arg(folder.path()),
        request: &["--max-tokens=10", "--no-prefix-reuse", &prompt],
    };
    let (expected, _) = job.run(&["--no-speculation"]);

    let (answer, stats) =
        job.run(&["--draft", job.model, "--draft-nodes=12", "--prefill-chunk=50"]);
    assert!(answer == expected && count(&stats, "accepted_tokens") > 3, "{answer}, {stats}");

    let smallest = format!("--gpu-memory={}MiB", job.smallest("--gpu-memory", &[]));
    let (answer, stats) = job.run(&[&smallest, "--draft-nodes=3"]);
    assert!(answer == expected && count(&stats, "kv_bytes_read") > 0, "{answer}, {stats}");

    let message = refusal(&mut job.command(&[&smallest, "--spill-quota=0"]));
    assert!(message.contains("--gpu-memory"), "{message}");
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn a_draft_head_changes_no_bit() {
    let job = Job { model: &model("reciter"), request: &["--max-tokens=12", "A quick"] };
    let ((expected, _), (answer, stats)) =
        (job.run(&["--no-speculation"]), job.run(&["--draft-nodes=3"]));
    assert!(answer == expected && count(&stats, "accepted_tokens") > 3, "{answer}, {stats}");
}

#[tokio::test]
#[ignore = "needs g++ or a GPU"]
async fn a_batch_gets_its_own_answers_and_a_crash_makes_the_server_unhealthy() {
    let request = |index: u64| {
        let sampling =
            proto::Sampling { temperature: Some(0.9), seed: Some(index), ..Default::default() };
        proto::GenerateRequest {
            sampling: Some(sampling),
            ..chat(&PROMPT[..9 * (index as usize + 1)], 8)
        }
    };
    let (experts, folder) = (model("qwen3_moe"), temp_dir());
    let broken = folder.path().join("broken");
    let mut command = with_gpu(Server::command(&experts, &["--draft", &experts, "--kv-type=q8"]));
    command.env("TEST_GPU_BROKEN", &broken);
    let server = Server::start_command(command);
    let client = server.client().await;
    let mut calls = Vec::new();
    for index in 0..4 {
        calls.push(client.clone().generate(request(index)).await.unwrap().into_inner());
    }
    let mut together = Vec::new();
    for call in calls {
        together.push(Answer::read(call).await.unwrap());
    }
    for (index, answer) in (0..).zip(together) {
        assert_eq!(answer.bits(), generate(&client, request(index)).await.unwrap().bits());
    }
    if gpu::is_real() {
        return;
    }

    fs::write(&broken, "").unwrap();
    for _ in 0..2 {
        let Err(status) = generate(&client, request(0)).await else { panic!("it answered") };
        assert!(
            status.code() == Code::Internal && status.message().contains("launch failure"),
            "{status}"
        );
        let now = health(&client).await;
        assert!(
            now.state() == proto::State::Unhealthy && now.fault.contains("the GPU failed"),
            "{now:?}"
        );
    }
}
