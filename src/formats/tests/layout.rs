use std::fs;

use serde_json::json;

use super::{copy, fixture, open, refusal, with_json};
use crate::{Checkpoint, WeightType};

const DOWN: &str = "model.layers.1.mlp.down_proj.weight";

fn bytes_of(checkpoint: &Checkpoint, name: &str, rows: usize, cols: usize) -> Vec<u8> {
    let tensor = checkpoint.tensor(name, rows, cols).unwrap();
    let file = fs::read(&checkpoint.files[tensor.file]).unwrap();
    file[tensor.offset as usize..][..rows * tensor.ty.row_bytes(cols)].to_vec()
}

#[test]
fn every_form_of_a_model_leads_to_the_same_bytes() {
    let expected = bytes_of(&open(&fixture("llama3")), DOWN, 64, 160);
    for form in [
        "llama3/config.json",
        "llama3/model-00002-of-00003.safetensors",
        "llama3.gguf",
        "split",
        "split/llama3-00001-of-00003.gguf",
        "split/llama3-00003-of-00003.gguf",
    ] {
        let checkpoint = open(&fixture(form));
        assert!(checkpoint.config.tied_head, "{form}");
        assert!(bytes_of(&checkpoint, DOWN, 64, 160) == expected, "{form}");
    }
}

#[test]
fn quantised_tensors_keep_their_own_types() {
    let checkpoint = open(&fixture("quantised.gguf"));
    let ty = |name, rows, cols| checkpoint.tensor(name, rows, cols).unwrap().ty;
    assert_eq!(ty("lm_head.weight", 448, 256), WeightType::Q8_0);
    assert_eq!(ty("model.layers.0.mlp.up_proj.weight", 512, 256), WeightType::IQ4_XS);
    assert_eq!(ty("model.layers.0.mlp.down_proj.weight", 256, 512), WeightType::Q2_K);
    assert_eq!(ty("model.norm.weight", 1, 256), WeightType::F32);
    assert!(checkpoint.tensor("model.norm.weight", 256, 1).is_err());
}

#[test]
fn a_stored_head_is_used_and_an_absent_one_must_be_tied() {
    let stored = with_json("llama", "config.json", json!({"tie_word_embeddings": true}));
    assert!(!open(stored.path()).config.tied_head);
    let absent = with_json("llama3", "config.json", json!({"tie_word_embeddings": false}));
    assert!(refusal(absent.path()).ends_with("tensor `lm_head.weight` is missing"));
}

#[test]
fn the_fingerprint_follows_content_and_not_place() {
    let original = open(&fixture("llama"));
    assert_eq!(open(copy("llama").path()).fingerprint, original.fingerprint);
    assert_eq!(
        open(&fixture("split/llama3-00002-of-00003.gguf")).fingerprint,
        open(&fixture("split")).fingerprint
    );

    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        let changed = with_json("llama", file, json!({"note": 1}));
        assert_ne!(open(changed.path()).fingerprint, original.fingerprint, "{file}");
    }
    let tuned = copy("llama");
    let weights = tuned.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    for tensor in original.tensors.single.values() {
        let middle = tensor.offset as usize + tensor.rows * tensor.ty.row_bytes(tensor.cols) / 2;
        bytes[middle] ^= 1;
        fs::write(&weights, &bytes).unwrap();
        assert_ne!(open(tuned.path()).fingerprint, original.fingerprint);
        bytes[middle] ^= 1;
    }
}
