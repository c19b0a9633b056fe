//! A whole engine on a disk that fails. `integration/grpc/faults.rs` has what needs no such disk.

mod draft_head;
mod health;
mod stored;
mod sweep;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::*;
use queuellm_base::memory::{GIB, Reservation};

/// Only there to turn a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

/// Tokens, each with the bits of its log-probability.
type Bits = Vec<(u32, u32)>;

/// What a caller was sent, and how that ended.
struct Outcome {
    bits: Bits,
    end: Result<Finished, Failure>,
}

/// A copy of a fixture, so that no other test's reads are under its folder.
fn copy_model(name: &str) -> TempDir {
    let models = queuellm_base::in_checkout("integration/fixtures/models");
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(models.join(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

fn settings(model: &Path) -> EngineSettings {
    EngineSettings {
        model: model.to_owned(),
        no_speculation: true,
        // The tests share one process, so the budget is large, and `leave` narrows it.
        memory: Some(64 * GIB),
        backend: BackendChoice::Cpu,
        threads: Some(1),
        kv: KvSettings { no_prefix_reuse: true, ..KvSettings::default() },
        limits: Limits { max_batch: 1, ..Limits::default() },
        ..EngineSettings::default()
    }
}

/// Takes all of the budget but `bytes`.
fn leave(engine: &Engine, bytes: u64) -> Reservation {
    engine.ledger().reserve(engine.ledger().available() - bytes).unwrap()
}

fn request(prompt_tokens: u32, max_tokens: u32) -> Request {
    let prompt = (0..prompt_tokens).map(|index| 10 + index * 7 % 200).collect();
    let max_tokens = Some(max_tokens);
    let params = Params { max_tokens, ignore_eos: true, logprobs: true, ..Params::default() };
    Request { params, ..Request::new(Prompt::Tokens(prompt)) }
}

fn read(handle: RequestHandle) -> Outcome {
    let mut bits = Vec::new();
    loop {
        match handle.wait(PATIENCE).expect("an event comes") {
            Event::Delta(delta) => {
                bits.extend(delta.logprobs.iter().map(|it| (it.token, it.logprob.to_bits())));
            }
            Event::PromptScores { .. } => {}
            Event::Finished(finished) => return Outcome { bits, end: Ok(finished) },
            Event::Failed(failure) => return Outcome { bits, end: Err(failure) },
        }
    }
}

fn ask(engine: &Engine, request: &Request) -> Outcome {
    read(engine.submit(request.clone()).unwrap())
}

/// The answer on a sound disk, with everything in memory.
fn expected(model: &Path, request: &Request) -> Bits {
    let Outcome { bits, end } = ask(&Engine::start(settings(model)).unwrap(), request);
    assert_eq!(end.unwrap().output_tokens, bits.len());
    bits
}

#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}
