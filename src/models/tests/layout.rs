use std::fs;

use serde_json::json;

use super::{copy, fixture, open, refusal, with_json};
use crate::ModelSpec;
use queuellm_formats::{Tensor, WeightType};

/// The matrices of a Llama's pass: seven for each layer, and then the head.
fn matrix(spec: &ModelSpec, turn: usize) -> Tensor {
    spec.parts.matrices[spec.trace.cycle[turn].0.0]
}

fn second_down_projection(spec: &ModelSpec) -> Vec<u8> {
    let tensor = matrix(spec, 13);
    assert_eq!([tensor.rows, tensor.cols], [64, 160]);
    let file = fs::read(&spec.checkpoint.files[tensor.file]).unwrap();
    file[tensor.offset as usize..][..tensor.bytes() as usize].to_vec()
}

#[test]
fn every_form_of_a_model_leads_to_the_same_bytes() {
    let expected = second_down_projection(&open(&fixture("llama3")));
    for form in [
        "llama3/config.json",
        "llama3/model-00002-of-00003.safetensors",
        "llama3.gguf",
        "split",
        "split/llama3-00001-of-00003.gguf",
        "split/llama3-00003-of-00003.gguf",
    ] {
        let spec = open(&fixture(form));
        assert!(spec.has_tied_head(), "{form}");
        assert!(second_down_projection(&spec) == expected, "{form}");
    }
}

#[test]
fn quantised_tensors_keep_their_own_types() {
    let spec = open(&fixture("quantised.gguf"));
    let [up, down, head] = [5, 6, 7].map(|turn| matrix(&spec, turn).ty);
    assert_eq!([up, down, head], [WeightType::IQ4_XS, WeightType::Q2_K, WeightType::Q8_0]);
    assert_eq!(spec.parts.vectors[0].tensor.unwrap().ty, WeightType::F32);
}

#[test]
fn a_stored_head_is_used_and_an_absent_one_must_be_tied() {
    let stored = with_json("llama", "config.json", json!({"tie_word_embeddings": true}));
    assert!(!open(stored.path()).has_tied_head());
    let absent = with_json("llama3", "config.json", json!({"tie_word_embeddings": false}));
    assert!(refusal(absent.path()).ends_with("tensor `lm_head.weight` is missing"));
}

#[test]
fn the_fingerprint_follows_content_and_not_place() {
    let original = open(&fixture("llama"));
    assert_eq!(open(copy("llama").path()).checkpoint.fingerprint, original.checkpoint.fingerprint);
    assert_eq!(
        open(&fixture("split/llama3-00002-of-00003.gguf")).checkpoint.fingerprint,
        open(&fixture("split")).checkpoint.fingerprint
    );

    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        let changed = with_json("llama", file, json!({"note": 1}));
        assert_ne!(
            open(changed.path()).checkpoint.fingerprint,
            original.checkpoint.fingerprint,
            "{file}"
        );
    }
    let tuned = copy("llama");
    let weights = tuned.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    for tensor in original.tensors() {
        let middle = tensor.offset as usize + tensor.rows * tensor.ty.row_bytes(tensor.cols) / 2;
        bytes[middle] ^= 1;
        fs::write(&weights, &bytes).unwrap();
        assert_ne!(open(tuned.path()).checkpoint.fingerprint, original.checkpoint.fingerprint);
        bytes[middle] ^= 1;
    }
}
