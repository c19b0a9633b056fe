use std::process::Command;

use tonic::Code;

use super::*;
use crate::budget::smallest_budget;
use crate::support::process::limit_file_size;
use crate::support::server::{eventually, next_event};
use crate::support::{json_of, output_and_peak_rss, peak_rss, refusal, run_command, stderr_of};

pub(super) const MIB: u64 = 1 << 20;

/// The answer without its statistics, the statistics, and the peak resident set.
pub(super) fn run(model: &str, args: &[&[&str]]) -> (Value, Value, u64) {
    let (output, peak) = output_and_peak_rss(&mut run_command(model, &args.concat()));
    let mut answer = json_of(&output);
    let stats = answer.as_object_mut().unwrap().remove("stats").unwrap();
    (answer, stats, peak)
}

#[test]
fn spilled_kv_gives_the_same_bits_within_the_budget() {
    let (folder, state, prompt) = (kv_heavy_model(), temp_dir(), text(1, 1300));
    let model = arg(folder.path());
    let request = ["--seed=3", "--temperature=0.7", "--max-tokens=40", "--ignore-eos", &prompt];
    let request = [&request[..], &["--prompt-logprobs", "--state-dir", arg(state.path())]].concat();
    let (resident, stats, _) = run(model, &[&request]);
    assert_eq!(stats["kv_bytes_read"], 0);
    for (spare, schedule) in [
        (0, &["--io=buffered", "--no-speculation"][..]),
        (5, &["--draft", model, "--draft-nodes=40"]),
        (8, &["--draft", model, "--draft-nodes=40", "--keep-prefix"]),
        (2, &["--threads=3"]),
    ] {
        let budget = smallest_budget(model, &[&request, schedule].concat()) + spare;
        let (answer, stats, peak) =
            run(model, &[&request, schedule, &[&format!("--memory={budget}MiB")]]);
        assert_eq!(answer, resident, "{schedule:?}");
        assert!(peak <= budget * MIB, "{peak} bytes in {budget} MiB with {schedule:?}");
        assert!(stats["kv_bytes_read"].as_u64().unwrap() > 20 * MIB, "{schedule:?}: {stats}");
        // The draft sees only a window, and the last run reads the kept prefix where it lies.
        assert!(spare != 8 || stats["drafted_tokens"] != 0, "{stats}");
        assert_eq!(stats["cached_tokens"].as_u64().unwrap() > 1200, spare == 2);
    }
    assert_eq!(files_in(state.path()).len(), 1);
}

#[test]
fn kv_spills_to_a_folder_of_its_own() {
    let (folder, state, scratch, prompt) = (kv_heavy_model(), temp_dir(), temp_dir(), text(1, 900));
    fs::write(scratch.path().join("theirs.tmp"), "").unwrap();
    let model = arg(folder.path());
    let places = ["--state-dir", arg(state.path()), "--spill-dir", arg(scratch.path())];
    let request =
        [&["--seed=3", "--max-tokens=4", "--no-prefix-reuse", &prompt][..], &places].concat();
    let budget = smallest_budget(model, &request);
    let (answer, stats, peak) = run(model, &[&request, &[&format!("--memory={budget}MiB")]]);
    assert_eq!(answer, run(model, &[&request]).0);
    assert!(peak <= budget * MIB && stats["kv_bytes_read"] != 0, "{peak} bytes, {stats}");
    assert!(!state.path().join("kv").exists());
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 2);
}

#[test]
fn kv_at_eight_bits_spills_to_the_same_bits_within_the_budget() {
    let (folder, prompt) = (kv_heavy_model(), text(1, 900));
    let model = arg(folder.path());
    let request = ["--kv-type=q8", "--seed=3", "--max-tokens=8", "--ignore-eos", &prompt];
    let budget = smallest_budget(model, &request);
    let (answer, stats, peak) = run(model, &[&request, &[&format!("--memory={budget}MiB")]]);
    assert_eq!(answer, run(model, &[&request]).0);
    assert!(peak <= budget * MIB && stats["kv_bytes_read"] != 0, "{peak} bytes, {stats}");
}

#[test]
fn a_windowed_layer_beside_full_ones_reads_only_its_window() {
    let shape =
        Shape { layers: 2, hidden: 32, feed_forward: 32, heads: 4, kv_heads: 4, head_dim: 256 };
    let (folder, prompt) = (random_model_of(shape), text(1, 900));
    // Qwen3 is a Llama with these, and may have a window in some layers.
    crate::weights::Safetensors::edit(folder.path(), |file| {
        for (layer, norm) in [(0, "q"), (0, "k"), (1, "q"), (1, "k")] {
            let name = format!("model.layers.{layer}.self_attn.{norm}_norm.weight");
            file.add_values(&name, &[0.5; 256]);
        }
    });
    let model = arg(folder.path());
    let request = ["--seed=3", "--max-tokens=12", "--ignore-eos", "--no-speculation", &prompt];
    let [full, mixed] = [2, 1].map(|full_layers| {
        edit_json(&folder.path().join("config.json"), |config| {
            config["model_type"] = json!("qwen3");
            config["architectures"] = json!(["Qwen3ForCausalLM"]);
            config["use_sliding_window"] = json!(true);
            config["sliding_window"] = json!(40);
            config["max_window_layers"] = json!(full_layers);
        });
        let budget = smallest_budget(model, &request);
        let (answer, stats, peak) = run(model, &[&request, &[&format!("--memory={budget}MiB")]]);
        assert_eq!(answer, run(model, &[&request]).0);
        assert!(peak <= budget * MIB, "{peak} bytes in {budget} MiB");
        stats["kv_bytes_read"].as_u64().unwrap()
    });
    assert!(mixed > full / 4 && mixed < full * 4 / 5, "{mixed} bytes against {full}");
}

#[test]
fn peak_memory_is_flat_in_the_context() {
    let shape =
        Shape { layers: 1, hidden: 32, feed_forward: 32, heads: 2, kv_heads: 2, head_dim: 256 };
    let folder = random_model_of(shape);
    // The window makes the work linear.
    edit_json(&folder.path().join("config.json"), |config| {
        config["max_position_embeddings"] = json!(200_000);
        config["model_type"] = json!("mistral");
        config["architectures"] = json!(["MistralForCausalLM"]);
        config["sliding_window"] = json!(40);
    });
    let (model, long, short) = (arg(folder.path()), text(1, 100_000), text(1, 10_000));
    // A prompt that is to be kept leaves all of its KV to be stored.
    let budget = smallest_budget(model, &["--max-tokens=4", "--keep-prefix", &long]) + 4;
    let options = ["--max-tokens=4", "--keep-prefix", &format!("--memory={budget}MiB")];
    let peaks = |options: &[&str]| {
        [&short, &long].map(|prompt| {
            let state = temp_dir();
            run(model, &[options, &["--state-dir", arg(state.path()), prompt]]).2
        })
    };
    let [short, long] = peaks(&options);
    assert!(long <= budget * MIB && long <= short + 2 * MIB, "{long} bytes against {short}");

    // Otherwise its 200 MB need neither memory nor the disk.
    let [short, long] =
        peaks(&["--max-tokens=4", "--memory=1GiB", "--spill-quota=0", "--prefill-chunk=512"]);
    assert!(long <= short + 16 * MIB, "{long} bytes against {short}");
}

#[test]
fn a_request_beyond_memory_and_quota_is_refused_with_both() {
    let (folder, prompt) = (kv_heavy_model(), text(1, 3000));
    let args = ["--max-tokens=1", "--spill-quota=4MiB", &prompt];
    let with_room = smallest_budget(arg(folder.path()), &[args[0], &prompt]);
    let mut command = run_command(arg(folder.path()), &args);
    let message = refusal(command.arg(format!("--memory={with_room}MiB")));
    assert!(message.contains("of KV cache, with a spill quota of 4MiB"), "{message}");
}

/// A server whose KV has about `mebibytes` of memory, at 128 tokens each.
pub fn tight_server(model: &str, mebibytes: u64, args: &[&str]) -> (Command, u64) {
    let mut refused = Server::command(model, &["--memory=1MiB", "--listen=127.0.0.1:0"]);
    let message = stderr_of(&refused.args(args).output().unwrap());
    let named = message.split("the smallest that works is ").nth(1).expect(&message);
    let budget = named.split("MiB").next().unwrap().parse::<u64>().unwrap() + mebibytes;
    let mut command = Server::command(model, args);
    command.arg(format!("--memory={budget}MiB"));
    (command, budget * MIB)
}

/// So many weights that sharing a pass is worth spilling for, and 16 KiB of KV for each token.
fn weighty_model() -> TempDir {
    let shape =
        Shape { layers: 4, hidden: 32, feed_forward: 32, heads: 4, kv_heads: 4, head_dim: 256 };
    random_model_of(Shape { hidden: 512, feed_forward: 2048, ..shape })
}

#[tokio::test]
async fn requests_that_outgrow_memory_and_quota_are_preempted() {
    let folder = weighty_model();
    let model = arg(folder.path());
    let request = |index: u32| proto::GenerateRequest {
        max_tokens: Some(130),
        prompt_logprobs: index == 2,
        ..after(index * 50..index * 50 + 60)
    };
    let requests: Vec<_> = (0..6).map(request).collect();
    let (command, budget) = tight_server(model, 12, &["--spill-quota=2MiB", "--log-level=debug"]);
    let server = Server::start_command(command);
    let answers = together(&server, &requests).await;
    for (answer, expected) in answers.iter().zip(alone(model, &requests).await) {
        assert_same(answer.as_ref().unwrap(), &expected);
    }
    assert!(answers.iter().flatten().any(|one| one.finished.stats.unwrap().kv_bytes_read > 0));
    assert!(server.log().contains("is preempted"));
    assert!(peak_rss(server.pid()).unwrap() <= budget);
}

#[tokio::test]
async fn a_batch_shares_spilled_pages_and_a_cancelled_request_leaves_them() {
    let folder = kv_heavy_model();
    let model = arg(folder.path());
    let request = |tokens, number| proto::GenerateRequest {
        max_tokens: Some(tokens),
        ..after((0..1400).chain([number; 40]))
    };
    let requests = [request(20, 1), request(30, 2), after(5..50)];
    let (command, budget) = tight_server(model, 8, &["--prefix-quota=0"]);
    let server = Server::start_command(command);
    let mut client = server.client().await;
    let mut leaver = client.generate(request(2000, 3)).await.unwrap().into_inner();
    let is_delta = |event| matches!(event, Some(proto::generate_response::Event::Delta(_)));
    while !is_delta(next_event(&mut leaver).await.unwrap()) {}
    assert!(health(&client).await.kv_spilled_bytes > 0);
    let leave = async {
        while !is_delta(next_event(&mut leaver).await.unwrap()) {}
        eventually("they share a pass", async || {
            (health(&client).await.running_requests > 1).then_some(())
        })
        .await;
        drop(leaver);
    };
    let (answers, ()) = tokio::join!(together(&server, &requests), leave);
    for (answer, expected) in answers.iter().zip(alone(model, &requests).await) {
        assert_same(answer.as_ref().unwrap(), &expected);
    }
    assert!(answers[1].as_ref().unwrap().finished.cached_tokens >= 1376);
    assert!(peak_rss(server.pid()).unwrap() <= budget);

    // What is held for later requests gives way to a grammar, with no pass under way.
    let (before, mut terms) = (health(&client).await.kv_resident_bytes, Vec::new());
    while health(&client).await.kv_resident_bytes == before {
        terms.extend((terms.len()..terms.len() + 2000).map(|n| format!("\"term {}\"", n * 7919)));
        let gbnf = format!("root ::= {}", terms.join("|"));
        let source = Some(proto::load_grammar_request::Source::Gbnf(gbnf));
        let request = proto::LoadGrammarRequest { source, ..Default::default() };
        client.load_grammar(request).await.unwrap();
    }
}

#[tokio::test]
async fn a_full_disk_fails_only_the_request_that_needed_it() {
    let folder = kv_heavy_model();
    let model = arg(folder.path());
    let small =
        |first| proto::GenerateRequest { max_tokens: Some(150), ..after(first..first + 40) };
    let requests = [small(1), after(0..3500), small(2), small(3)];
    let (mut command, _) = tight_server(model, 8, &[]);
    limit_file_size(&mut command, 2 << 20);
    let server = Server::start_command(command);

    let mut answers = together(&server, &requests).await;
    let status = answers.remove(1).unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    let cause = format!("cannot spill the KV cache to {}", server.state_dir().join("kv").display());
    assert!(status.message().contains(&cause), "{status}");
    for (answer, expected) in
        answers.iter().zip(alone(model, &[small(1), small(2), small(3)]).await)
    {
        assert_same(answer.as_ref().unwrap(), &expected);
    }
    assert_eq!(health(&server.client().await).await.state(), proto::State::Ready);
    assert!(files_in(&server.state_dir()).is_empty());
}
