use std::fs;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{copy, fixture, open, refusal, with_json};
use crate::config::RopeConfig;
use crate::{ModelConfig, ModelSpec};
use queuellm_formats::{RopePairing, SamplingDefaults};

pub fn changed(name: &str, changes: Value) -> ModelSpec {
    open(with_json(name, "config.json", changes).path())
}

/// `mistral.gguf` with one more key. `kind` is GGUF's id for the value's type.
fn gguf_with(key: &str, kind: u32, value: &[u8]) -> NamedTempFile {
    with_key("mistral.gguf", key, kind, value)
}

pub fn with_key(name: &str, key: &str, kind: u32, value: &[u8]) -> NamedTempFile {
    let pair = |key: &str, kind: u32, value: &[u8]| {
        [&(key.len() as u64).to_le_bytes(), key.as_bytes(), &kind.to_le_bytes(), value].concat()
    };
    let mut added = pair(key, kind, value);
    // A second pair keeps the tensors aligned.
    let padding = (added.len() + 14).next_multiple_of(32) - added.len() - 13;
    added.extend(pair(&"x".repeat(padding), 0, &[0]));

    let mut bytes = fs::read(fixture(name)).unwrap();
    bytes[16] += 2;
    bytes.splice(24..24, added);
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

pub fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((found / expected - 1.0).abs() < 5e-7, "{found} is not {expected}");
    }
}

#[test]
fn reads_a_transformers_5_config() {
    let config = open(&fixture("mistral")).config;
    let expected = ModelConfig {
        layers: 2,
        hidden: 64,
        feed_forward: 160,
        heads: 4,
        kv_heads: 1,
        head_dim: 24,
        vocab: 448,
        context: 4096,
        norm_eps: 1e-5,
        windows: vec![Some(19); 2],
        rope: RopeConfig::unscaled(24, 1e6, RopePairing::Halves),
        attention_scale: 24f32.sqrt().recip(),
        may_tie_head: false,
        correction: None,
    };
    assert_eq!(config, expected);
    assert_eq!(config.rope.table().frequencies[6], 1e-3);
}

#[test]
fn a_gguf_agrees_with_the_folder_it_was_converted_from() {
    for name in ["llama3", "mistral"] {
        let (folder, gguf) = (open(&fixture(name)), open(&fixture(&format!("{name}.gguf"))));
        // Here llama.cpp's converter computed the Llama-3 scaling.
        assert_close(&folder.frequencies(), &gguf.frequencies());
        assert_eq!(gguf.config.rope.pairing, RopePairing::Adjacent);
        assert_eq!(gguf.has_tied_head(), folder.has_tied_head());
        let expected = ModelConfig {
            rope: gguf.config.rope.clone(),
            windows: vec![None; 2],
            may_tie_head: true,
            ..folder.config
        };
        assert_eq!(gguf.config, expected);
        assert_eq!(gguf.checkpoint.sampling, folder.checkpoint.sampling);
    }
}

#[test]
fn linear_scaling_divides_every_frequency() {
    let plain = open(&fixture("mistral")).frequencies();
    let expected: Vec<f32> = plain.iter().map(|frequency| frequency / 4.0).collect();
    for changes in [
        json!({"rope_scaling": {"type": "linear", "factor": 4}}),
        json!({"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6}}),
    ] {
        assert_eq!(changed("mistral", changes).frequencies(), expected);
    }
    let gguf = gguf_with("llama.rope.scaling.factor", 6, &4f32.to_le_bytes());
    assert_eq!(open(gguf.path()).frequencies(), expected);
}

#[test]
fn a_window_counts_only_when_it_is_shorter_than_the_context() {
    assert_eq!(changed("mistral", json!({"sliding_window": null})).windows(), [None; 2]);
    assert_eq!(changed("mistral", json!({"sliding_window": 4096})).windows(), [None; 2]);
    let gguf = gguf_with("llama.attention.sliding_window", 4, &7u32.to_le_bytes());
    assert_eq!(open(gguf.path()).windows(), [Some(7); 2]);
}

#[test]
fn settings_that_change_nothing_are_accepted() {
    let harmless = json!({
        "rope_scaling": null, "rope_interleaved": false, "partial_rotary_factor": 1.0,
        "pretraining_tp": 2, "quantization_config": null, "unsloth_fixed": true,
        "layer_types": ["full_attention", "full_attention", "full_attention"],
        "sliding_window": 8, "use_sliding_window": false,
    });
    assert_eq!(changed("llama", harmless).config, open(&fixture("llama")).config);
}

#[test]
fn a_refused_setting_is_named() {
    let cases = json!([
        ["mlp_bias", true],
        ["num_local_experts", 8],
        ["rope_interleaved", true],
        ["final_logit_softcapping", 30.0],
        ["residual_multiplier", 0.22],
        ["is_causal", false],
        ["quantization", {"bits": 4}],
        ["sliding_window", 8],
        ["layer_types", ["full_attention", "sliding_attention", "full_attention"]],
        ["architectures", ["LlamaForSequenceClassification"]],
        ["rope_scaling", {"type": "dynamic", "factor": 2}],
        ["rope_scaling", {"factor": 2}],
        ["rope_scaling", {"rope_type": "llama3", "factor": 8}],
        ["rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}],
        ["rope_parameters", {"full_attention": {"rope_theta": 10}}],
        ["rope_theta", 0],
        ["rms_norm_eps", "small"],
        ["num_attention_heads", 0],
        ["hidden_size", 64.5],
        ["vocab_size", null],
        ["max_position_embeddings", -1],
    ]);
    for case in cases.as_array().unwrap() {
        let key = case[0].as_str().unwrap();
        let message = refusal(with_json("llama", "config.json", json!({key: case[1]})).path());
        assert!(message.contains(&format!("config.json: `{key}")), "{case}: {message}");
    }
    for key in [
        "llama.expert_used_count",
        "llama.rope.scaling.yarn_log_multiplier",
        "llama.attention.scale",
        "llama.rope.scaling.type",
    ] {
        let message = refusal(gguf_with(key, 4, &8u32.to_le_bytes()).path());
        assert!(message.contains(&format!("`{key}` is 8")), "{message}");
    }
}

#[test]
fn settings_that_contradict_each_other_are_refused() {
    for (changes, cause) in [
        (json!({"num_key_value_heads": 3}), "shared evenly"),
        (json!({"head_dim": 15}), "head size is 15"),
        (json!({"rope_scaling": {"type": "linear", "factor": 1e-38}}), "infinite angle"),
    ] {
        let message = refusal(with_json("llama", "config.json", changes).path());
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn reads_sampling_defaults() {
    let sampling = |changes| {
        open(with_json("llama", "generation_config.json", changes).path()).checkpoint.sampling
    };
    assert_eq!(sampling(json!({})), SamplingDefaults::default());
    assert_eq!(sampling(json!({"do_sample": true})).temperature, Some(1.0));
    assert_eq!(sampling(json!({"do_sample": false, "temperature": 0.7})).temperature, Some(0.0));
    let all = json!({
        "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1
    });
    let expected = SamplingDefaults {
        temperature: Some(0.7),
        top_k: Some(20),
        top_p: Some(0.8),
        min_p: Some(0.05),
        repetition_penalty: Some(1.1),
    };
    assert_eq!(sampling(all), expected);
    let bad = with_json("llama", "generation_config.json", json!({"top_p": 7}));
    assert!(refusal(bad.path()).contains("generation_config.json: `top_p` is 7"));
    let bad = with_json("llama", "generation_config.json", json!({"repetition_penalty": 0.05}));
    assert!(refusal(bad.path()).contains("from 0.1 to 10"));
}

#[test]
fn a_folders_model_is_told_from_its_companions() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture("qwen2.gguf"), folder.path().join("m-Q4_K_M-imatrix.gguf")).unwrap();
    for companion in ["imatrix_m.gguf", "mmproj-F16.gguf"] {
        fs::write(folder.path().join(companion), "").unwrap();
    }
    assert_eq!(open(folder.path()).config, open(&fixture("qwen2.gguf")).config);
}

#[test]
fn a_config_saved_by_a_windows_editor_is_read() {
    let folder = copy("llama");
    let path = folder.path().join("config.json");
    let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    for bytes in [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        fs::write(&path, bytes).unwrap();
        assert_eq!(open(folder.path()).config, open(&fixture("llama")).config);
    }
}
