//! Every position's logits against transformers, for each fixture and each instruction set.

#[path = "../../../integration/gpu/mod.rs"]
mod gpu;

mod ablations;
mod compare;
mod compressed;

use std::rc::Rc;
use std::sync::Arc;

use serde_json::json;

use self::ablations::with_constant;
use self::compare::*;
use super::{open, with_json};
use crate::ModelBuilder;
use queuellm_backend::cpu::Cpu;
use queuellm_backend::{Backend, KvType};
use queuellm_io::{IoChoice, WeightFiles};

fn check_every_fixture(backend: impl Backend, tolerance: f32) {
    let backend = &Rc::new(backend);
    let files = std::fs::read_dir(fixtures().join("reference")).unwrap();
    let files = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> =
        files.filter_map(|file| Some(file.strip_suffix(".logits")?.to_owned())).collect();
    assert!(names.len() > 10);
    super::draft_head::check_every_head(backend, tolerance);
    for name in &names {
        // That reference was made before its weights were quantised.
        check_on(
            backend,
            name,
            None,
            if name == "deepseek_q8.gguf" { QUANTIZED } else { tolerance },
        );
    }
    for name in ["deepseek_v3", "granite", "granitemoe", "mixtral", "smollm3", "qwen3_5", "gpt_oss"]
    {
        check_on(backend, name, Some(&format!("{name}.gguf")), tolerance);
    }
}

#[test]
#[ignore = "needs g++ or a GPU"]
fn every_fixture_on_cuda() {
    /// Weights and activations are rounded to f16, whatever their type.
    const HALVES: f32 = 0.008;
    gpu::load_driver();
    check_every_fixture(queuellm_backend::cuda::Cuda::open(None).unwrap(), HALVES);
}

#[test]
#[cfg(mlx)]
fn every_fixture_on_mlx() {
    check_every_fixture(queuellm_backend::mlx::Mlx::open().unwrap(), FLOAT);
}

#[test]
fn llama_with_grouped_queries_and_an_untied_head() {
    check("llama", FLOAT);
}

#[test]
fn llama_3_with_scaled_rope_and_a_tied_head() {
    check("llama3", BF16);
    check("llama3.gguf", BF16);
}

#[test]
fn mistral_with_a_sliding_window() {
    check("mistral", FLOAT);
    check("mistral.gguf", FLOAT);
}

#[test]
fn a_split_gguf() {
    check("split", BF16);
}

#[test]
fn a_gguf_of_mixed_quantized_types() {
    check("quantised.gguf", QUANTIZED);
}

#[test]
fn fp8_with_partial_blocks_and_scales_in_another_shard() {
    check("llama-fp8", BF16);
}

#[test]
fn mlx_with_every_width_and_a_quantised_embedding() {
    check("llama-mlx", QUANTIZED);
}

#[test]
fn codebooks_and_four_bit_floats_in_a_gguf() {
    check("codebooks.gguf", QUANTIZED);
}

#[test]
fn every_spelling_of_fp4_int4_and_microscaled_fp8() {
    for name in ["llama-microscaled", "llama-compressed", "llama-mlx-floats"] {
        check(name, QUANTIZED);
    }
}

#[test]
fn qwen2_with_biases_and_yarn() {
    check_forms("qwen2", &["qwen2.gguf"], FLOAT);
}

#[test]
fn qwen3_with_normalised_heads() {
    check_forms("qwen3", &["qwen3.gguf"], FLOAT);
}

#[test]
fn qwen3_with_experts() {
    check_forms("qwen3_moe", &["qwen3_moe.gguf"], FLOAT);
}

#[test]
fn deepseek_v2_with_no_query_rank() {
    check_forms("deepseek_v2", &["deepseek_v2.gguf"], FLOAT);
}

#[test]
fn deepseek_v3_in_both_layouts() {
    check_forms("deepseek_v3", &["deepseek_v3.gguf", "deepseek_v3_older.gguf"], FLOAT);
}

#[test]
fn deepseek_with_quantized_heads_and_experts() {
    check("deepseek_q8.gguf", QUANTIZED);
}

#[test]
fn deepseek_in_fp8_and_in_mlx_layout() {
    check("deepseek-fp8", BF16);
    check("deepseek-mlx", QUANTIZED);
}

#[test]
fn granite_dense_and_with_experts() {
    check_forms("granite", &["granite.gguf"], FLOAT);
    check_forms("granitemoe", &["granitemoe.gguf"], FLOAT);
}

#[test]
fn smollm3_with_a_layer_that_has_no_rope() {
    check_forms("smollm3", &["smollm3.gguf"], FLOAT);
}

#[test]
fn a_gguf_of_smollm3_follows_its_list_of_layers_or_else_the_interval() {
    let (cpu, reference) = (Rc::new(Cpu::new(1, None).unwrap()), Reference::read("smollm3"));
    let original = std::fs::read(fixtures().join("models/smollm3.gguf")).unwrap();
    let key = b"smollm3.attention.rope_pattern";
    let at = original.windows(key.len()).position(|window| window == key).unwrap();
    // After the key come two types and a count, and then a byte for each layer.
    let fourth_layer = at + key.len() + 16 + 3;
    for (place, byte, is_same) in [(at, b'x', true), (fourth_layer, 1, false)] {
        let (mut bytes, file) = (original.clone(), tempfile::NamedTempFile::new().unwrap());
        bytes[place] = byte;
        std::fs::write(&file, bytes).unwrap();
        let errors = reference.errors(&reference.run(&cpu, file.path(), reference.tokens.len()));
        assert_eq!(errors.iter().all(|&error| error < FLOAT), is_same);
    }
}

#[test]
fn mixtral() {
    check_forms("mixtral", &["mixtral.gguf"], FLOAT);
}

#[test]
fn qwen2_with_windowed_and_full_layers() {
    check("qwen2_windows", FLOAT);
}

#[test]
fn gpt_oss_with_experts_interleaved_and_apart() {
    check_forms("gpt_oss", &["gpt_oss.gguf", "gpt_oss.mlx"], FLOAT);
}

#[test]
fn gpt_oss_in_mxfp4() {
    check_forms("gpt_oss-mxfp4", &["gpt_oss-mxfp4.gguf", "gpt_oss-mxfp4.mlx"], QUANTIZED);
}

#[test]
fn gemma3_beside_a_vision_tower() {
    check_forms("gemma3", &["gemma3.gguf"], FLOAT);
}

#[test]
fn gemma4_with_experts_and_without() {
    check_forms("gemma4", &["gemma4.gguf", "gemma4.mlx"], FLOAT);
    check_forms("gemma4_dense", &["gemma4_dense.gguf"], FLOAT);
}

#[test]
fn mimo_with_values_shorter_than_keys() {
    check_forms("mimo_v2_flash", &["mimo_v2_flash.gguf"], FLOAT);
}

#[test]
fn glm_with_ordinary_and_with_latent_attention() {
    check_forms("glm4_moe", &["glm4_moe.gguf"], FLOAT);
    check_forms("glm4_moe_lite", &["glm4_moe_lite.gguf"], FLOAT);
}

#[test]
fn minimax_m2_with_norms_across_heads() {
    check_forms("minimax_m2", &["minimax_m2.gguf", "minimax_m2.mlx"], FLOAT);
}

#[test]
fn qwen_with_gated_delta_net() {
    check_forms("qwen3_next", &["qwen3_next.gguf", "qwen3_next.mlx"], FLOAT);
    check_forms("qwen3_5", &["qwen3_5.gguf"], FLOAT);
    check_forms("qwen3_5_moe", &["qwen3_5_moe.gguf", "qwen3_5_moe.mlx"], FLOAT);
}

#[test]
fn flash_next_with_its_table_in_every_format() {
    check_forms("qwen4_exp", &["qwen4_exp.gguf", "qwen4_exp.mlx", "qwen4_exp.mlx-lm"], FLOAT);
}

#[test]
fn qwen4_with_two_tables_and_dense() {
    check("qwen4_moe", FLOAT);
    check("qwen4", FLOAT);
}

/// As in transformers.
#[test]
fn the_hash_constants_in_a_folder_win_over_those_of_its_config() {
    let reseeded = with_json("qwen4_exp", "config.json", json!({"seed": 1235}));
    assert!(worst_error("qwen4_exp", reseeded.path()) < FLOAT);

    let cpu = Rc::new(Cpu::new(1, None).unwrap());
    for ending in ["ngram_heads_vocab_sizes", "ngram_heads_offsets"] {
        let folder = with_constant("qwen4_exp", ending, -1.0);
        let builder = ModelBuilder::exact(Rc::clone(&cpu), open(folder.path()), KvType::F16);
        let files = Arc::new(WeightFiles::of(&builder.checkpoint, IoChoice::Auto, None).unwrap());
        let error = builder.build(&files, builder.load_resident(&files).unwrap()).err().unwrap();
        assert!(error.to_string().contains("n-gram heads do not lie within"), "{error}");
    }
}

#[test]
fn kimi_linear_with_a_decay_for_each_channel() {
    check_forms("kimi_linear", &["kimi_linear.gguf", "kimi_linear.mlx"], FLOAT);
}

/// These references are llama.cpp's.
#[test]
fn kimi_k3_with_attention_over_residuals_and_latent_experts() {
    check_forms("kimi_k3", &["kimi_k3.gguf", "kimi_k3.mlx"], FLOAT);
    check_forms("kimi_k3-mxfp4", &["kimi_k3-mxfp4.gguf"], QUANTIZED);
}

#[test]
fn deepseek_v32_and_glm_5_with_indexers_that_drop_tokens() {
    check_forms("deepseek_v32", &["deepseek_v32.gguf", "deepseek_v32.mlx"], FLOAT);
    check_forms("glm_moe_dsa", &["glm_moe_dsa.gguf", "glm_moe_dsa.mlx"], FLOAT);
}

#[test]
fn glm_5_flash_with_pooled_keys_and_hyper_connections() {
    check_forms("glm5_next", &["glm5_next.gguf"], FLOAT);
}

#[test]
fn kimi_beside_a_vision_tower() {
    check_forms("kimi_k25", &["kimi_k25.gguf", "kimi_k25.mlx"], FLOAT);
}
