//! A model that cannot run is refused by its headers, before its weights are downloaded.

use super::*;
use crate::weights::{Safetensors, patched_gguf};

#[track_caller]
fn assert_refused_early(hub: &MockHub, weights: &str, cause: &str) {
    for command in [&["pull", ID][..], &["run", "--model", ID, "Hello"]] {
        let home = Home::new();
        let output = home.command(hub).args(command).output().unwrap();
        assert_refused(&output, 2, cause);
        let message = stderr_of(&output);
        let errors = Vec::from_iter(message.lines().skip_while(|line| !line.starts_with("error")));
        let [line] = errors[..] else { panic!("{message}") };
        assert!(line.contains(cause) && line.contains(ID), "{line}");
        assert!(line.ends_with("the weights were not downloaded"), "{line}");
        assert!(!home.repository().join("blobs").join(hub.hash(weights)).exists());
    }
    // Each command reads one range, and a GGUF's few RoPE divisors.
    assert!(hub.bytes_asked(weights) < 2 * HEADER_BYTES + 1024);
}

#[test]
fn a_gguf_is_checked_as_if_it_were_here() {
    const TQ1_0: [u8; 4] = 34u32.to_le_bytes();
    for (landmark, skip, bytes, cause) in [
        ("GGUF", 0, &[3][..], None),
        ("llama.block_count", 4, &[9], Some("owner/model/model.gguf: tensor `blk.")),
        ("llama.rope.", 0, b"x", Some("a setting that is not supported")),
        ("tokenizer.ggml.pre", 12, b"novel", Some("pre-tokenizer \"novel-bpe\"")),
        ("tokenizer.ggml.pr", 0, b"x", Some("tokenizer.ggml.pre is missing")),
        // Its rank and two sizes come before its type.
        ("blk.0.ffn_up.weight", 20, &TQ1_0, Some("TQ1_0")),
    ] {
        let hub = MockHub::start();
        let mut file =
            fs::read(patched_gguf(landmark, skip, bytes).path().join("model.gguf")).unwrap();
        file.resize(4 * HEADER_BYTES, 0);
        hub.put("model.gguf", file);
        match cause {
            Some(cause) => assert_refused_early(&hub, "model.gguf", cause),
            None => assert!(pulled(&Home::new().pull(&hub, ID)).is_file()),
        }
    }
}

#[test]
fn a_later_shard_is_checked_too() {
    let (hub, home) = (gguf_hub(), Home::new());
    let shard = |number| format!("Q8_0/tiny-Q8_0-0000{number}-of-00003.gguf");
    hub.put(&shard(3), read_model("split/llama3-00002-of-00003.gguf"));
    assert_refused(&home.pull(&hub, "owner/model:Q8_0"), 2, "should be shard 3 of 3");
    assert!(!home.repository().join("blobs").join(hub.hash(&shard(1))).exists());
}

#[test]
fn a_folder_is_checked_as_if_it_were_here() {
    let folder = support::copy_model("llama");
    Safetensors::edit(folder.path(), |file| file.add("model.extra.weight", 4));
    let hub = hub_with("llama");
    hub.put(WEIGHTS, fs::read(folder.path().join(WEIGHTS)).unwrap());
    assert_refused_early(&hub, WEIGHTS, "model.extra.weight");

    for (file, key, value, cause) in [
        ("config.json", "/num_hidden_layers", json!(99), "is missing"),
        ("config.json", "/model_type", json!("mamba"), "mamba"),
        ("config.json", "/hidden_act", json!("mish"), "mish"),
        ("tokenizer.json", "/model/type", json!("Trigram"), "unsupported kind"),
    ] {
        let mut settings = support::read_json(&folder.path().join(file));
        *settings.pointer_mut(key).unwrap() = value;
        let hub = hub_with("llama");
        hub.put(file, settings.to_string().into());
        assert_refused_early(&hub, WEIGHTS, cause);
    }
}

#[test]
fn a_missing_quantisation_or_tokenizer_is_named() {
    let hub = hub_with("llama");
    let mut config = support::read_json(&Path::new(&support::model("llama")).join("config.json"));
    config["quantization_config"] = json!({"quant_method": "exl3"});
    hub.put("config.json", config.to_string().into());
    assert_refused_early(&hub, WEIGHTS, "exl3");

    let hub = hub_with("llama");
    hub.remove("tokenizer.json");
    assert_refused_early(&hub, WEIGHTS, "has no tokenizer that can be read");
    hub.put("tiktoken.model", b"IQ== 0\n".to_vec());
    assert_refused_early(&hub, WEIGHTS, "tokenizer_class");
}

#[test]
fn a_tiktoken_model_is_downloaded_and_is_part_of_the_fingerprint() {
    let ranks =
        fs::read_to_string(support::fixture("tokenizers/byte-level/tiktoken.model")).unwrap();
    let answer_with = |tokens: usize| {
        let (hub, home) = (hub_with("llama"), Home::new());
        hub.remove("tokenizer.json");
        hub.put("tiktoken.model", Vec::from_iter(ranks.lines().take(tokens)).join("\n").into());
        let config = json!({"tokenizer_class": "TikTokenTokenizer"});
        hub.put("tokenizer_config.json", config.to_string().into());
        support::run_json(support::arg(&pulled(&home.pull(&hub, ID))), &["--raw", "-n1", "URL"])
    };
    let (bytes, merged) = (answer_with(256), answer_with(400));
    assert_eq!(bytes["prompt_token_ids"], json!([52, 49, 43]));
    assert_ne!(merged["prompt_token_ids"], bytes["prompt_token_ids"]);
    assert_ne!(merged["fingerprint"], bytes["fingerprint"]);
}

#[test]
fn a_download_does_not_depend_on_a_temporary_folder() {
    let (hub, home) = (hub_with("llama"), Home::new());
    let output = home.pull_with(&hub, ID, &[("TMPDIR", support::arg(&home.0.path().join("none")))]);
    assert_has_weights(&output);
    assert!(stderr_of(&output).contains("the headers go unchecked"));
}

#[test]
fn a_draft_head_is_downloaded_as_a_draft_and_not_as_a_model() {
    let (hub, head) = (MockHub::start(), format!("{ID}:mtp-tiny-F16"));
    hub.put("tiny-F16.gguf", read_model("reciter.gguf"));
    hub.put("mtp-tiny-F16.gguf", read_model("mtp-reciter.gguf"));
    assert!(pulled(&Home::new().pull(&hub, &head)).ends_with("mtp-tiny-F16.gguf"));

    let output = |args: &[&[&str]]| Home::new().command(&hub).args(args.concat()).output().unwrap();
    let both = ["--json", "--model", ID, "--draft", &head];
    let plan = support::json_of(&output(&[&["plan"], &both]));
    assert!(plan["draft_head"]["used"].is_object(), "{plan}");
    let request = ["--raw", "--temperature=0", "-n9", "--draft-nodes=1", "A quick"];
    let answer = support::json_of(&output(&[&["run"], &both, &request]));
    assert_eq!(answer["stats"]["accepted_tokens"], 4, "{answer}");
    assert_refused(&output(&[&["run", "--model", &head, "hi"]]), 2, "holds only a draft head");
}
