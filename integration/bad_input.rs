//! A bad model, prompt or budget gets exit status 2 and one line that names the cause.

use std::fs::{self, OpenOptions};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{arg, copy_model, edit_json, model, run_command, stderr_of, temp_dir};
use crate::weights::{Safetensors, patched_gguf};

const SHARD: &str = "model-00002-of-00003.safetensors";
const GGUF_SHARDS: [&str; 3] =
    ["llama3-00001-of-00003.gguf", "llama3-00002-of-00003.gguf", "llama3-00003-of-00003.gguf"];
const INDEX: &str = "model.safetensors.index.json";
const UP: &str = "model.layers.1.mlp.up_proj.weight";

#[track_caller]
fn assert_run_refused(model: &str, args: &[&str], causes: &[&str]) {
    let output = run_command(model, args).output().unwrap();
    let message = stderr_of(&output);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(output.stdout.is_empty());
    assert_eq!(message.lines().count(), 1, "{message}");
    for cause in causes {
        assert!(message.contains(cause), "{cause:?} is not in: {message}");
    }
}

#[track_caller]
fn assert_refused(model: impl AsRef<Path>, causes: &[&str]) {
    assert_run_refused(arg(model.as_ref()), &["--max-tokens=1", "Hello"], causes);
}

fn with_file(model: &str, name: &str, content: impl AsRef<[u8]>) -> TempDir {
    let folder = copy_model(model);
    fs::write(folder.path().join(name), content).unwrap();
    folder
}

fn without_file(model: &str, name: &str) -> TempDir {
    let folder = copy_model(model);
    fs::remove_file(folder.path().join(name)).unwrap();
    folder
}

fn with_setting(key: &str, value: Value) -> TempDir {
    let folder = copy_model("llama");
    edit_json(&folder.path().join("config.json"), |config| config[key] = value);
    folder
}

fn with_weights(edit: impl FnOnce(&mut Safetensors)) -> TempDir {
    let folder = copy_model("llama");
    Safetensors::edit(folder.path(), edit);
    folder
}

fn joined(model_name: &str, files: &[&str]) -> Vec<u8> {
    files
        .iter()
        .flat_map(|file| fs::read(model(&format!("{model_name}/{file}"))).unwrap())
        .collect()
}

#[test]
fn a_missing_file() {
    let empty = temp_dir();
    assert_refused(empty.path().join("absent.gguf"), &["absent.gguf"]);
    assert_refused(&empty, &["no .safetensors or .gguf"]);
    assert_refused(without_file("llama", "config.json"), &["config.json", "missing"]);
    assert_refused(without_file("llama", "tokenizer.json"), &["tokenizer.json"]);
}

#[test]
fn a_missing_shard() {
    let folder = without_file("llama3", SHARD);
    assert_refused(&folder, &[SHARD, "missing"]);
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_refused(&folder, &[SHARD, "missing"]);
    for shard in GGUF_SHARDS {
        assert_refused(without_file("split", shard), &[shard, "missing"]);
    }
}

#[test]
fn a_truncated_shard() {
    for (name, shard) in [("llama3", SHARD), ("split", GGUF_SHARDS[2])] {
        let folder = copy_model(name);
        let file = OpenOptions::new().write(true).open(folder.path().join(shard)).unwrap();
        for (len, cause) in [(60_000, "truncated"), (100, "truncated"), (0, "empty")] {
            file.set_len(len).unwrap();
            assert_refused(&folder, &[shard, cause]);
        }
    }
}

#[test]
fn a_shard_in_the_wrong_place() {
    let first = joined("split", &GGUF_SHARDS[..1]);
    assert_refused(with_file("split", GGUF_SHARDS[1], &first), &[GGUF_SHARDS[1], "says 1 of 3"]);
    let folder = with_file("split", "renamed.gguf", &first);
    assert_refused(folder.path().join("renamed.gguf"), &["renamed.gguf", "shard 1 of 3"]);

    let first = joined("llama3", &["model-00001-of-00003.safetensors"]);
    assert_refused(with_file("llama3", SHARD, first), &[SHARD, "duplicate"]);
}

#[test]
fn shards_joined_with_cat() {
    let folder = with_file("split", "whole.gguf", joined("split", &GGUF_SHARDS));
    assert_refused(folder.path().join("whole.gguf"), &["whole.gguf", "joined with `cat`"]);

    let shards = joined("llama3", &["model-00001-of-00003.safetensors", SHARD]);
    let folder = with_file("llama3", "model.safetensors", shards);
    assert_refused(&folder, &["model.safetensors", "joined with `cat`"]);
}

#[test]
fn what_a_failed_download_leaves() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0f\nsize 87224\n";
    for file in [SHARD, "config.json", "tokenizer.json"] {
        assert_refused(with_file("llama3", file, pointer), &[file, "Git LFS pointer"]);
    }
    for (content, cause) in [(pointer, "Git LFS pointer"), ("<!DOCTYPE html>\n<p>", "web page")] {
        let folder = with_file("split", GGUF_SHARDS[0], content);
        assert_refused(folder.path().join(GGUF_SHARDS[0]), &[GGUF_SHARDS[0], cause]);
    }
}

#[test]
fn files_that_are_no_model() {
    let folder = without_file("llama", "model.safetensors");
    fs::write(folder.path().join("pytorch_model.bin"), b"PK\x03\x04").unwrap();
    assert_refused(&folder, &["PyTorch pickles", "safetensors"]);
    assert_refused(folder.path().join("tokenizer.json"), &["not a GGUF file"]);

    let pipe = folder.path().join("pipe.gguf");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert_refused(&pipe, &["pipe.gguf", "not a regular file"]);

    assert_refused(with_file("llama", "adapter_config.json", "{}"), &["adapter"]);
    assert_refused(model(""), &["name one file", "deepseek_q8.gguf, deepseek_v2.gguf"]);
}

#[test]
fn a_pipe_or_an_endless_device_in_place_of_any_file() {
    let names =
        ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
    for name in names.into_iter().chain(["chat_template.jinja", INDEX, SHARD]) {
        let folder = with_file("llama3", name, "");
        let path = folder.path().join(name);
        fs::remove_file(&path).unwrap();
        assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
        assert_refused(&folder, &[name, "not a regular file"]);
        fs::remove_file(&path).unwrap();
        std::os::unix::fs::symlink("/dev/zero", &path).unwrap();
        assert_refused(&folder, &[name, "not a regular file"]);
    }
}

#[test]
fn a_template_that_would_never_end() {
    let twice = "{% set a, b = [a, a], [b, b] %}".repeat(99) + "{{ a == b }}";
    assert_refused(
        with_file("llama", "chat_template.jinja", twice),
        &["template", "too much work"],
    );
    let chain = format!("{{{{ {}1 }}}}", "a+".repeat(100_000));
    assert_refused(with_file("llama", "chat_template.jinja", chain), &["template", "1024 words"]);
}

#[test]
fn malformed_json() {
    for file in ["config.json", "generation_config.json", INDEX, "tokenizer.json"] {
        assert_refused(with_file("llama3", file, r#"{"cut": "#), &[file]);
    }
    assert_refused(with_file("llama", "config.json", "[".repeat(100_000)), &["malformed JSON"]);
}

#[test]
fn a_malformed_safetensors_header() {
    assert_refused(with_file("llama3", SHARD, [0xff; 64]), &[SHARD, "not a valid safetensors"]);
    assert_refused(with_file("llama3", SHARD, b"\x02\0\0\0\0\0\0\0{]"), &[SHARD, "malformed"]);
    let overflowing = with_weights(|file| file.header[UP]["shape"] = json!([1u64 << 62, 8]));
    assert_refused(overflowing, &[UP, "do not fit its shape"]);
    let overlapping = with_weights(|file| {
        file.header[UP] = file.header["model.layers.0.mlp.up_proj.weight"].clone();
    });
    assert_refused(overlapping, &[UP, "overlap"]);
}

#[test]
fn a_malformed_gguf_header() {
    let huge = u64::MAX.to_le_bytes();
    for (landmark, skip, bytes, cause) in [
        ("GG", 0, &b"ML"[..], "magic number"),
        ("GGUF", 0, &[9], "version 9"),
        ("GGUF", 0, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 4, &huge, "18446744073709551615 tensors"),
        ("GGUF", 12, &huge, "18446744073709551615 keys"),
        ("general.architecture", 4, &huge, "bytes in a string"),
        ("tokenizer.ggml.tokens", 8, &huge, "array items"),
        ("blk.0.attn_q.weight", 4, &huge, "`blk.0.attn_q.weight` has shape"),
        ("llama.block_count", 4, &[0xff; 4], "`llama.block_count` is 4294967295"),
    ] {
        assert_refused(patched_gguf(landmark, skip, bytes), &["model.gguf", cause]);
    }
}

#[test]
fn an_index_that_leads_outside_the_folder() {
    let elsewhere = model(&format!("llama3/{SHARD}"));
    for name in [&elsewhere, "../model.safetensors"] {
        let folder = copy_model("llama3");
        edit_json(&folder.path().join(INDEX), |index| index["weight_map"][UP] = json!(name));
        assert_refused(&folder, &[INDEX, "outside the model's folder"]);
    }
}

#[test]
fn an_unknown_architecture() {
    assert_refused(
        with_setting("model_type", json!("mamba")),
        &["mamba", "llama, mistral, mixtral"],
    );
    assert_refused(patched_gguf("general.architecture", 12, b"mamba"), &["mamba", "are llama"]);
}

#[test]
fn an_unknown_tensor_type() {
    let integers = with_weights(|file| file.header[UP]["dtype"] = json!("I32"));
    assert_refused(integers, &[UP, "I32", "BF16"]);
    for (id, name) in [(34, "TQ1_0"), (99, "number 99"), (200, "number 200 (from ik_llama.cpp")] {
        let folder = patched_gguf("blk.1.ffn_up.weight", 20, &[id]);
        assert_refused(folder, &["blk.1.ffn_up.weight", name, "Q4_K"]);
    }
}

#[test]
fn a_missing_misshapen_or_unexpected_tensor() {
    assert_refused(with_weights(|file| drop(file.header.remove(UP))), &[UP, "missing"]);
    assert_refused(patched_gguf("blk.1.ffn_", 0, b"x"), &["blk.1.ffn_", "missing"]);
    let transposed = with_weights(|file| file.header[UP]["shape"] = json!([64, 160]));
    assert_refused(transposed, &[UP, "[64, 160]", "[160, 64]"]);
    let bias = "model.layers.0.self_attn.q_proj.bias";
    assert_refused(with_weights(|file| file.add(bias, 64)), &[bias, "not supported"]);
    assert_refused(with_setting("num_hidden_layers", json!(2)), &["model.layers.2.", "2 layers"]);
}

#[test]
fn a_name_from_a_file_cannot_forge_a_line() {
    let folder = with_weights(|file| file.add("x\nerror: \x1b[2J", 1));
    assert_refused(folder, &[r"x\nerror: \u{1b}[2J"]);
}

#[test]
fn a_config_feature_that_is_not_implemented() {
    for (key, value, cause) in [
        ("attention_bias", json!(true), "biases"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("rope_scaling", json!({"rope_type": "longrope", "factor": 4}), "longrope"),
        ("quantization_config", json!({"quant_method": "gptq"}), "gptq"),
        ("partial_rotary_factor", json!(0.5), "0.5"),
    ] {
        assert_refused(with_setting(key, value), &["config.json", key, cause]);
    }
}

#[test]
fn absurd_dimensions() {
    for key in ["num_hidden_layers", "hidden_size", "vocab_size", "max_position_embeddings"] {
        assert_refused(with_setting(key, json!(1u64 << 40)), &[key, "1099511627776"]);
    }
}

#[test]
fn a_tokenizer_larger_than_the_embedding() {
    let folder = copy_model("llama");
    edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        let mut extra = added[0].clone();
        (extra["id"], extra["content"]) = (json!(448), json!("<|extra|>"));
        added.push(extra);
    });
    assert_run_refused(arg(folder.path()), &["--raw", "<|extra|>"], &["448"]);
}

#[test]
fn a_prompt_beyond_the_context() {
    let prompt = "7 ".repeat(4200);
    assert_run_refused(&model("llama"), &[&prompt], &["context", "4096"]);
}

#[test]
fn too_small_a_budget() {
    assert_run_refused(&model("llama"), &["--memory=1MiB", "Hello"], &["memory", "MiB"]);
}

#[test]
fn a_draft_with_another_tokenizer() {
    let args = ["--draft", &model("mistral"), "Hello"];
    assert_run_refused(&model("llama"), &args, &["draft", "tokenizer"]);
}
