//! Drafts from a checkpoint's own head. The *reciters* have been trained, with their heads, on one text.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::budget::smallest_budget;
use crate::support::server::{Answer, Server, generate, proto, request};
use crate::support::{
    arg, copy_model, edit_json, fixture, json_of, model, output_and_peak_rss, queuellm,
    random_deepseek, random_deepseek_with, read_json, refusal, run_command, run_json, temp_dir,
};
use crate::weights::Safetensors;

const PROMPT: &str = "A quick";
const RECITE: &[&str] =
    &["--raw", "--temperature=0", "--top-logprobs=2", "--max-tokens=80", PROMPT];

/// An answer without its statistics, and the statistics.
fn split(mut answer: Value) -> (Value, Value) {
    let fields = answer.as_object_mut().unwrap();
    fields.remove("seed");
    let stats = fields.remove("stats").unwrap();
    (answer, stats)
}

fn run(model: &str, args: &[&[&str]]) -> (Value, Value) {
    split(run_json(model, &args.concat()))
}

/// Also checks that the peak resident set stays within so many MiB.
fn run_within(budget: u64, model: &str, args: &[&[&str]]) -> (Value, Value) {
    let mut command = run_command(model, &args.concat());
    let (output, peak) = output_and_peak_rss(command.arg(format!("--memory={budget}MiB")));
    assert!(peak <= budget << 20, "{peak} bytes in {budget} MiB with {args:?}");
    split(json_of(&output))
}

fn count(stats: &Value, name: &str) -> u64 {
    stats[name].as_u64().unwrap()
}

/// The prompt's pass is counted too.
fn tokens_per_pass((answer, stats): &(Value, Value)) -> f64 {
    answer["token_ids"].as_array().unwrap().len() as f64 / count(stats, "passes") as f64
}

pub fn text_tokens() -> Vec<u32> {
    serde_json::from_value(read_json(&fixture("reciter.json"))["tokens"].clone()).unwrap()
}

fn plan(model: &str, args: &[&str]) -> Value {
    json_of(&queuellm().args(["plan", "--json", "--model", model]).args(args).output().unwrap())
}

#[test]
fn a_head_makes_several_tokens_a_pass_with_the_same_bits() {
    let (text, head) = (read_json(&fixture("reciter.json")), model("mtp-reciter.gguf"));
    for (name, draft) in [("reciter", &[][..]), ("reciter.gguf", &["--draft", &head])] {
        let plain = run(&model(name), &[RECITE, draft, &["--no-speculation"]]);
        let recited = format!("{PROMPT}{}", plain.0["text"].as_str().unwrap());
        assert!(text["text"].as_str().unwrap().starts_with(&recited), "{recited}");
        assert_eq!(tokens_per_pass(&plain), 1.0);
        // With more than one node, the head goes on from its own states.
        for (schedule, least) in [
            (&["--draft-nodes=1"][..], 1.9),
            (&["--draft-nodes=1", "--prefill-chunk=1", "--threads=3"], 1.7),
            (&["--draft-nodes=6"], 2.7),
            (&[], 1.0),
        ] {
            let drafted = run(&model(name), &[RECITE, draft, schedule]);
            println!("{name} with {schedule:?}: {:.2} a pass", tokens_per_pass(&drafted));
            assert_eq!(drafted.0, plain.0, "{name} with {schedule:?}");
            assert!(tokens_per_pass(&drafted) >= least, "{name}, {schedule:?}: {}", drafted.1);
        }
    }
    let headless = run(&model("reciter.gguf"), &[RECITE, &["--draft-nodes=6"]]);
    assert!(tokens_per_pass(&headless) < 1.2, "n-grams alone: {}", headless.1);
}

/// Layers of zeros, and zeros in its first feed-forward, make it 24 MiB and leave it knowing its text.
pub fn large_reciter() -> TempDir {
    const ADDED: usize = 15;
    const WIDTH: usize = 8192;
    let folder = copy_model("reciter");
    edit_json(&folder.path().join("config.json"), |config| {
        config["intermediate_size"] = json!(WIDTH);
        config["first_k_dense_replace"] = json!(ADDED + 1);
        config["num_hidden_layers"] = json!(ADDED + 2);
    });
    Safetensors::edit(folder.path(), |file| {
        for (part, shape) in [("gate", [WIDTH, 32]), ("up", [WIDTH, 32]), ("down", [32, WIDTH])] {
            file.pad(&format!("model.layers.0.mlp.{part}_proj.weight"), shape);
        }
        for (name, entry) in std::mem::take(&mut file.header) {
            let within = name.strip_prefix("model.layers.").and_then(|it| it.split_once('.'));
            let Some((layer, rest)) = within else {
                file.header.insert(name, entry);
                continue;
            };
            let in_layer = |layer: usize| format!("model.layers.{layer}.{rest}");
            if layer == "0" {
                (0..ADDED).for_each(|added| file.add_zeros_like(&in_layer(added), &entry));
            }
            file.header.insert(in_layer(ADDED + layer.parse::<usize>().unwrap()), entry);
        }
    });
    folder
}

#[test]
fn a_streamed_model_uses_its_head_unasked() {
    let folder = large_reciter();
    let (model, request) = (arg(folder.path()), &[&RECITE[..3], &["-n20", PROMPT]].concat()[..]);
    let (plain, _) = run(model, &[request, &["--no-speculation"]]);
    let budget = smallest_budget(model, request) + 12;
    let drafted = run_within(budget, model, &[request, &["--max-read-rate=20MB/s"]]);
    println!("{:.2} a pass", tokens_per_pass(&drafted));
    assert_eq!(drafted.0, plain);
    assert!(tokens_per_pass(&drafted) >= 1.7, "{}", drafted.1);
}

#[test]
fn a_head_streams_within_the_budget_and_never_raises_the_smallest() {
    let (folder, headless) = (random_deepseek_with(true), random_deepseek());
    let (model, headless) = (arg(folder.path()), arg(headless.path()));
    let request = &["--raw", "--ignore-eos", "--temperature=1", "--seed=3", "-n5", "one two"][..];
    let smallest = smallest_budget(headless, request);
    // The measured heap varies a little, and may round to the next MiB.
    assert!(smallest_budget(model, request) <= smallest + 1);

    let (plain, stats) = run(model, &[request, &["--no-speculation"]]);
    let (_, without) = run(headless, &[request, &["--no-speculation"]]);
    let more = count(&stats, "bytes_read").saturating_sub(count(&without, "bytes_read"));
    assert!(more < 6 << 20, "the head's 8 MiB of dense weights were read: {stats} {without}");
    for (spare, is_used) in [(0, false), (64, true), (200, true)] {
        let (answer, stats) =
            run_within(smallest + spare, model, &[request, &["--draft-nodes=12"]]);
        assert_eq!(answer, plain, "with {spare} MiB");
        assert_eq!(count(&stats, "drafted_tokens") >= 12, is_used, "with {spare} MiB: {stats}");
    }
}

#[test]
fn plan_says_whether_the_head_is_used() {
    let head = |model: &str, args: &[&str]| plan(model, args)["draft_head"].clone();
    let reciter = model("reciter");
    let used = &head(&reciter, &[])["used"];
    assert!((20_000..40_000).contains(&count(used, "weight_bytes")), "{used}");

    let tight = format!("--memory={}MiB", smallest_budget(&reciter, &["hi"]) + 1);
    for (model, args, expected) in [
        (&reciter, &[&tight[..]][..], "more of --memory"),
        (&reciter, &["--no-speculation"], "speculation is off"),
        (&model("deepseek_v3"), &[], "hnorm.weight` is missing"),
    ] {
        let unused = head(model, args);
        assert!(unused["unused"]["reason"].as_str().unwrap().contains(expected), "{unused}");
    }
    assert_eq!(head(&model("reciter.gguf"), &[]), Value::Null);
}

#[test]
fn every_familys_head_keeps_the_bits() {
    let request =
        &["--temperature=0.9", "--seed=2", "--top-logprobs=2", "--ignore-eos", "-n36", "hi"];
    let references = fs::read_dir(fixture("reference")).unwrap();
    let names = references.map(|file| file.unwrap().file_name().into_string().unwrap());
    for name in names.filter_map(|file| Some(file.strip_suffix(".head")?.to_owned())) {
        let (plain, _) = run(&model(&name), &[request, &["--no-speculation"]]);
        let budget = smallest_budget(&model(&name), request) + 16;
        let (answer, stats) = run_within(budget, &model(&name), &[request, &["--draft-nodes=9"]]);
        assert_eq!(answer, plain, "{name}");
        assert!(count(&stats, "drafted_tokens") > 6 * count(&stats, "passes"), "{name}: {stats}");
    }
}

#[test]
fn a_head_in_its_own_file_is_refused_only_where_it_does_not_belong() {
    let head = model("mtp-reciter.gguf");
    let message = refusal(&mut run_command(&head, &["hi"]));
    assert!(message.contains("holds only a draft head; give it as --draft"), "{message}");
    for other in ["reciter", "qwen3_5.gguf", "qwen3_next.gguf"] {
        let message = refusal(&mut run_command(&model(other), &["--draft", &head, "hi"]));
        assert!(message.contains("head of a qwen35 GGUF with 2 layers"), "{message}");
    }

    let folder = temp_dir();
    for name in ["reciter.gguf", "mtp-reciter.gguf"] {
        fs::copy(model(name), folder.path().join(name)).unwrap();
    }
    assert_eq!(run(arg(folder.path()), &[RECITE]).0, run(&model("reciter.gguf"), &[RECITE]).0);
}

/// A greedy request for 12 tokens after the first so many of the text.
fn reciting(known: usize) -> proto::GenerateRequest {
    let token_ids = text_tokens()[..known].to_vec();
    proto::GenerateRequest { prompt: None, token_ids, ..request("", 12) }
}

fn passes(answer: &Answer) -> u64 {
    answer.finished.stats.as_ref().unwrap().decode_passes
}

#[tokio::test]
async fn a_head_drafts_after_a_prefix_that_was_reused() {
    let head = model("mtp-reciter.gguf");
    for (name, draft) in [("reciter", &[][..]), ("reciter.gguf", &["--draft", &head])] {
        let server = Server::start(&model(name), &[draft, &["--draft-nodes=1"]].concat());
        let client = server.client().await;
        let first = generate(&client, reciting(74)).await.unwrap();
        let again = generate(&client, reciting(74)).await.unwrap();
        assert!(again.finished.cached_tokens >= 64 && again.bits() == first.bits(), "{name}");
        assert!(passes(&first) == 6 && passes(&again) <= 7, "{name}: {:?}", again.finished);
    }
}
