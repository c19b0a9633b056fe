//! Whatever happens to a header, opening gives tensors that lie in the file or a one-line refusal.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, TestRunner};
use tempfile::NamedTempFile;

use super::{copy, fixture, open, refusal};
use crate::ModelSpec;
use queuellm_base::error::Error;

fn first_tensor(model: &Path) -> usize {
    open(model).tensors().map(|tensor| tensor.offset as usize).min().unwrap()
}

/// Overwrites a few places in the first `span` bytes of `file`, many times over.
fn survives_mutation(model: &Path, file: &Path, span: usize) {
    let original = fs::read(file).unwrap();
    let writer = OpenOptions::new().write(true).open(file).unwrap();
    let extremes = vec![0, 1, 1 << 20, 1 << 31, u32::MAX.into(), 1 << 62, u64::MAX - 31, u64::MAX];
    let patch = prop_oneof![
        any::<u8>().prop_map(|byte| vec![byte]),
        (b'0'..=b'9').prop_map(|digit| vec![digit]),
        select(extremes).prop_map(|number: u64| number.to_le_bytes().to_vec()),
    ];
    let patches = prop::collection::vec((any::<Index>(), patch), 1..3);

    let config = Config { cases: 600, failure_persistence: None, ..Config::default() };
    let random = proptest::test_runner::TestRng::deterministic_rng(config.rng_algorithm);
    let outcome = TestRunner::new_with_rng(config, random).run(&patches, |patches| {
        writer.write_all_at(&original[..span], 0).unwrap();
        for (place, bytes) in patches {
            writer.write_all_at(&bytes, place.index(span - 8) as u64).unwrap();
        }
        match ModelSpec::open(model) {
            Ok((spec, _)) => {
                for tensor in spec.tensors() {
                    for (place, size) in tensor.parts() {
                        let len = fs::metadata(&spec.checkpoint.files[place.file]).unwrap().len();
                        prop_assert!(size == 0 || place.offset + size as u64 <= len);
                    }
                }
            }
            Err(Error::Input(message)) => {
                prop_assert!(!message.contains(char::is_control) && message.len() < 2000);
            }
            Err(other) => prop_assert!(false, "not reported as bad input: {other}"),
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_mutated_gguf_header_never_panics() {
    let file = NamedTempFile::new().unwrap();
    fs::copy(fixture("llama3.gguf"), &file).unwrap();
    survives_mutation(file.path(), file.path(), first_tensor(file.path()));

    // A later shard has no tokenizer, so here every mutation lands in the table of tensors.
    let folder = copy("split");
    let shard = folder.path().join("llama3-00002-of-00003.gguf");
    survives_mutation(&shard, &shard, 600);
}

#[test]
fn a_mutated_safetensors_header_or_config_never_panics() {
    let folder = copy("draft");
    let model = folder.path();
    survives_mutation(model, &model.join("model.safetensors"), first_tensor(model));

    let folder = copy("llama3");
    let config = folder.path().join("config.json");
    survives_mutation(folder.path(), &config, fs::read(&config).unwrap().len());
}

#[test]
fn mutated_settings_of_experts_and_latent_attention_never_panic() {
    let folder = copy("deepseek_v3");
    let config = folder.path().join("config.json");
    survives_mutation(folder.path(), &config, fs::read(&config).unwrap().len());

    let gguf = NamedTempFile::new().unwrap();
    fs::copy(fixture("deepseek_v3.gguf"), &gguf).unwrap();
    // The model's settings come before the tokenizer.
    survives_mutation(gguf.path(), gguf.path(), 1800);
}

#[test]
fn mutated_factors_windows_and_lists_of_layers_never_panic() {
    for name in ["granitemoe", "qwen2_windows", "smollm3"] {
        let folder = copy(name);
        let config = folder.path().join("config.json");
        survives_mutation(folder.path(), &config, fs::read(&config).unwrap().len());
    }
}

#[test]
fn mutated_settings_of_layers_that_differ_never_panic() {
    let attending = ["gpt_oss", "gemma3", "gemma4", "glm4_moe", "minimax_m2", "mimo_v2_flash"];
    survive_mutated_settings(attending.into_iter().chain([
        "qwen3_next",
        "qwen3_5_moe",
        "kimi_linear",
        "kimi_k3",
        "qwen4_exp",
    ]));
}

#[test]
fn mutated_settings_of_indexers_never_panic() {
    survive_mutated_settings(["deepseek_v32", "glm_moe_dsa", "glm5_next"]);
}

fn survive_mutated_settings(names: impl IntoIterator<Item = &'static str>) {
    for name in names {
        let folder = copy(name);
        let config = folder.path().join("config.json");
        survives_mutation(folder.path(), &config, fs::read(&config).unwrap().len());

        let gguf = NamedTempFile::new().unwrap();
        fs::copy(fixture(&format!("{name}.gguf")), &gguf).unwrap();
        survives_mutation(gguf.path(), gguf.path(), 1500);
    }
}

#[test]
fn mutated_settings_of_compressed_attention_never_panic() {
    for name in ["deepseek_v4", "deepseek_v4.saved", "deepseek_v41"] {
        let folder = copy(name);
        let config = folder.path().join("config.json");
        survives_mutation(folder.path(), &config, fs::read(&config).unwrap().len());
    }
    for (name, bytes) in [("deepseek_v4.gguf", 2200), ("deepseek_v41.gguf", 3400)] {
        let gguf = NamedTempFile::new().unwrap();
        fs::copy(fixture(name), &gguf).unwrap();
        survives_mutation(gguf.path(), gguf.path(), bytes);
    }
}

#[test]
fn a_mutated_header_of_codes_and_factors_never_panics() {
    for (name, file) in [("llama-mlx", "model"), ("llama-fp8", "model-00002-of-00002")] {
        let folder = copy(name);
        let path = folder.path().join(format!("{file}.safetensors"));
        let length = u64::from_le_bytes(*fs::read(&path).unwrap().first_chunk().unwrap());
        survives_mutation(folder.path(), &path, 8 + length as usize);
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let (gguf, folder) = (NamedTempFile::new().unwrap(), copy("draft"));
    fs::copy(fixture("llama3.gguf"), &gguf).unwrap();
    for path in [gguf.path(), &folder.path().join("model.safetensors")] {
        let file = OpenOptions::new().write(true).open(path).unwrap();
        let mut len = file.metadata().unwrap().len() - 1;
        while len >= 4 {
            file.set_len(len).unwrap();
            assert!(refusal(path).contains("is truncated"), "at {len}: {}", refusal(path));
            len = len * 9 / 10;
        }
    }
}
