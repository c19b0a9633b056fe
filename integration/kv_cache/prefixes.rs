use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::support::{copy_model, json_of, model, run_command, run_json};

/// 2,000 shared tokens, and 25 of its own.
fn question(number: u32) -> proto::GenerateRequest {
    after((0..2000).chain([number; 25]))
}

fn scored(top_logprobs: u32, request: proto::GenerateRequest) -> proto::GenerateRequest {
    proto::GenerateRequest { prompt_logprobs: true, top_logprobs, ..request }
}

#[tokio::test]
async fn a_shared_prefix_is_computed_once_and_outlives_the_server() {
    let (llama, state) = (model("llama"), temp_dir());
    let start = || Server::start(&llama, &["--state-dir", arg(state.path())]);
    let requests =
        [scored(3, question(1)), scored(2, question(2)), question(3), scored(3, question(4))];
    let expected = alone(&llama, &requests).await;
    let ask = async |server: &Server, index: usize| {
        let answer = generate(&server.client().await, requests[index].clone()).await.unwrap();
        assert_same(&answer, &expected[index]);
        answer.finished.cached_tokens
    };

    let server = start();
    assert_eq!(ask(&server, 0).await, 0);
    assert!(files_in(state.path()).is_empty(), "it has not been reused");
    // The last shared row gives the score of the first token that differs.
    assert_eq!(ask(&server, 1).await, 1999);
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(&state.path().join("kv")), mode(&files_in(state.path())[0])], [0o700, 0o600]);
    drop(server);
    assert_eq!(ask(&start(), 2).await, 2000);
    assert_eq!(ask(&start(), 3).await, 1999);
}

#[tokio::test]
async fn scores_that_a_prefix_lacks_are_computed_and_then_kept() {
    let (llama, state) = (model("llama"), temp_dir());
    let marked = |request| proto::GenerateRequest { keep_prefix: true, ..request };
    let prompt = after(0..200);
    let requests = [
        marked(prompt.clone()),
        marked(scored(1, prompt.clone())),
        scored(0, prompt.clone()),
        scored(2, prompt),
    ];
    let expected = alone(&llama, &requests).await;
    for ((request, expected), cached) in requests.into_iter().zip(expected).zip([0, 0, 199, 0]) {
        let server = Server::start(&llama, &["--state-dir", arg(state.path())]);
        let answer = generate(&server.client().await, request).await.unwrap();
        assert_same(&answer, &expected);
        assert_eq!(answer.finished.cached_tokens, cached);
    }
}

#[tokio::test]
async fn requests_that_arrive_together_share_their_prefix() {
    let llama = model("llama");
    let requests: Vec<_> = (1..5).map(|number| after((0..640).chain([number; 9]))).collect();
    let server = Server::start(&llama, &["--prefill-chunk=16"]);
    let (answers, expected) = (together(&server, &requests).await, alone(&llama, &requests).await);
    let answers: Vec<_> = answers.into_iter().map(Result::unwrap).collect();
    answers.iter().zip(&expected).for_each(|(answer, expected)| assert_same(answer, expected));
    let cached: u32 = answers.iter().map(|answer| answer.finished.cached_tokens).sum();
    assert!(cached > 3 * (640 - 256), "{cached}");
}

#[tokio::test]
async fn a_chat_computes_only_its_new_turn() {
    let llama = model("llama");
    let server =
        Server::start(&llama, &["--draft", &llama, "--draft-nodes=20", "--prefix-quota=0"]);
    let client = server.client().await;
    let mut request = proto::GenerateRequest { max_tokens: Some(50), ..after(0..70) };
    let mut computed = 0;
    for _ in 0..3 {
        let answer = generate(&client, request.clone()).await.unwrap();
        assert_same(&answer, &alone(&llama, &[request.clone()]).await[0]);
        assert_eq!(answer.finished.cached_tokens as usize, computed);
        computed = request.token_ids.len() + answer.token_ids.len() - 1;
        request.token_ids.extend(answer.token_ids.iter().chain(&[20, 21, 22]));
    }
    assert!(health(&client).await.kv_resident_bytes > 0);
    assert!(files_in(&server.state_dir()).is_empty());
}

fn without_stats(mut answer: Value) -> (Value, u64) {
    let stats = answer.as_object_mut().unwrap().remove("stats").unwrap();
    (answer, stats["cached_tokens"].as_u64().unwrap())
}

#[test]
fn a_damaged_or_foreign_file_is_never_used() {
    let (llama, other, state) = (model("llama"), copy_model("llama"), temp_dir());
    edit_json(&other.path().join("config.json"), |config| config["rms_norm_eps"] = json!(0.1));
    let prompt = text(1, 300);
    let run = |model: &str, more: &[&str]| {
        let args =
            ["--state-dir", arg(state.path()), "--keep-prefix", "--seed=1", "--max-tokens=4"];
        without_stats(run_json(model, &[&args, more, &[&prompt]].concat()))
    };
    assert_eq!(run(arg(other.path()), &[]).1, 0);
    let foreign = files_in(state.path()).remove(0);
    let (expected, cached) = run(&llama, &[]);
    assert_eq!(cached, 0, "another model's pages");
    let own = files_in(state.path()).into_iter().find(|path| *path != foreign).unwrap();
    let whole = fs::read(&own).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for bytes in [flipped, whole[..whole.len() - 9].to_vec(), fs::read(foreign).unwrap(), vec![]] {
        fs::write(&own, bytes).unwrap();
        assert_eq!(run(&llama, &[]), (expected.clone(), 0));
        assert!(fs::read(&own).unwrap() == whole, "it is kept afresh");
    }
    let all_but_one = expected["prompt_token_ids"].as_array().unwrap().len() as u64 - 1;
    assert_eq!(run(&llama, &[]), (expected, all_but_one));
    for other_terms in ["--kv-type=q8", "--no-prefix-reuse", "--prefix-quota=0"] {
        assert_eq!(run(&llama, &[other_terms]).1, 0, "{other_terms}");
    }
}

#[test]
fn processes_share_a_state_directory_within_its_quota() {
    let (llama, state) = (model("llama"), temp_dir());
    let crashed = state.path().join("kv/1-0.tmp");
    fs::create_dir(state.path().join("kv")).unwrap();
    fs::write(&crashed, "left by a crash").unwrap();
    let command = |seed: u64, more: &[&str]| {
        let prompt = text(1, 200) + &text(seed % 3 + 2, 300);
        let mut command =
            run_command(&llama, &["--seed=1", "--max-tokens=4", "--threads=1", &prompt]);
        command.args(["--state-dir", arg(state.path()), "--keep-prefix"]).args(more);
        command
    };
    let run = |seed, more| without_stats(json_of(&command(seed, more).output().unwrap()));
    let expected = [0, 1, 2].map(|seed| run(seed, &["--no-prefix-reuse"]).0);
    assert!(!crashed.exists());
    let worker = |first: u64| {
        let runs = (first..first + 4).map(|seed| (seed, run(seed, &["--prefix-quota=400KiB"])));
        let cached = runs.map(|(seed, (answer, cached))| {
            assert_eq!(answer, expected[seed as usize % 3]);
            cached
        });
        cached.sum::<u64>()
    };
    let cached = std::thread::scope(|scope| {
        [0, 1, 1].map(|first| scope.spawn(move || worker(first))).map(|one| one.join().unwrap())
    });
    assert!(cached.iter().sum::<u64>() > 1000, "{cached:?}");
    let sizes = files_in(state.path()).into_iter().map(|path| path.metadata().unwrap().len());
    assert!((1..=400 << 10).contains(&sizes.sum::<u64>()));
}
