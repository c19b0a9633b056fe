//! The odd forms in which models reach people's disks. Each gives the usual answer, bit for bit.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{arg, copy_model, edit_json, model, run_json, temp_dir};
use crate::weights::Safetensors;

fn assert_answers_as(path: &Path, original: &str) {
    let answer = |model: &str| -> [Value; 3] {
        let output = run_json(model, &["--temperature=0", "--max-tokens=4", "Hello"]);
        ["prompt_token_ids", "token_ids", "logprobs"].map(|key| output[key].clone())
    };
    assert_eq!(answer(arg(path)), answer(&model(original)));
}

#[test]
fn shards_with_no_index() {
    let folder = copy_model("llama3");
    fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    assert_answers_as(folder.path(), "llama3");
}

#[test]
fn one_file_beside_a_stale_index() {
    let folder = copy_model("llama");
    let index = "model.safetensors.index.json";
    fs::copy(Path::new(&model("llama3")).join(index), folder.path().join(index)).unwrap();
    assert_answers_as(folder.path(), "llama");
}

#[test]
fn data_that_is_only_two_byte_aligned() {
    for name in ["llama", "mistral"] {
        let folder = copy_model(name);
        Safetensors::edit(folder.path(), |_| {});
        assert_answers_as(folder.path(), name);
    }
}

#[test]
fn macos_attribute_files_beside_every_file() {
    for name in ["llama3", "split"] {
        let folder = copy_model(name);
        fs::remove_file(folder.path().join("model.safetensors.index.json")).ok();
        for entry in fs::read_dir(model(name)).unwrap() {
            let twin = format!("._{}", entry.as_ref().unwrap().file_name().display());
            fs::write(folder.path().join(twin), b"\0\x05\x16\x07\0\x02\0\0Mac OS X").unwrap();
        }
        assert_answers_as(folder.path(), name);
    }
}

#[test]
fn an_ollama_blob_with_no_extension() {
    let folder = temp_dir();
    let blob = folder.path().join(format!("sha256-{}", "0f".repeat(32)));
    fs::copy(model("llama3.gguf"), &blob).unwrap();
    assert_answers_as(&blob, "llama3.gguf");
}

#[test]
fn any_shard_of_a_split_gguf() {
    assert_answers_as(Path::new(&model("split/llama3-00002-of-00003.gguf")), "llama3.gguf");
}

#[test]
fn a_folder_of_links_as_in_the_hub_cache() {
    let folder = temp_dir();
    for entry in fs::read_dir(model("llama3")).unwrap().map(Result::unwrap) {
        symlink(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    assert_answers_as(folder.path(), "llama3");
}

#[test]
fn a_language_model_inside_a_multimodal_one() {
    let namings: [fn(&str) -> String; 2] = [
        |name| name.replace("model.", "model.language_model."),
        |name| format!("language_model.{name}"),
    ];
    for naming in namings {
        let folder = copy_model("llama");
        edit_json(&folder.path().join("config.json"), |config| {
            *config = json!({"model_type": "llava", "text_config": config, "vision_config": {}});
        });
        Safetensors::edit(folder.path(), |file| {
            file.rename(naming);
            file.add("model.vision_tower.layers.0.input_layernorm.weight", 8);
        });
        assert_answers_as(folder.path(), "llama");
    }
}

#[test]
fn an_old_checkpoint_that_stores_its_rope_frequencies() {
    let folder = copy_model("llama");
    let name = "model.layers.0.self_attn.rotary_emb.inv_freq";
    Safetensors::edit(folder.path(), |file| file.add(name, 8));
    assert_answers_as(folder.path(), "llama");
}

#[test]
fn a_sentencepiece_model_with_no_tokenizer_json() {
    let folder = copy_model("mistral");
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    assert_answers_as(folder.path(), "mistral");
}
