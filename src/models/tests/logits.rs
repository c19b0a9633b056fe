//! Every position's logits against transformers, for each fixture and each instruction set.

#[path = "../../../integration/gpu/mod.rs"]
mod gpu;

mod compressed;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use half::f16;
use serde_json::json;

use super::{copy, open, with_json};
use crate::tiles::Tiling;
use crate::{Batch, Capacity, ModelBuilder, Workspace};
use queuellm_backend::cpu::{Cpu, Isa};
use queuellm_backend::{Backend, KvType};
use queuellm_base::memory::Ledger;
use queuellm_cache::{LayerCaches, OpenPages, Slots, Tile};
use queuellm_io::{IoChoice, Streamer, StreamerSettings, WeightFiles};

/// They hold no memory, so any pass that is wider takes them.
const SMALL_TILES: Tiling = Tiling { rows: 7, logit_rows: 3, layer_bytes: 0, head_bytes: 0 };

/// The logits after each token, with `chunk` tokens in a pass. One at a time, the weights are
/// streamed with no memory to spare. So they are in tiles, if those are [`SMALL_TILES`].
fn logits_of<B: Backend>(
    backend: &B,
    builder: ModelBuilder<B>,
    tokens: &[u32],
    chunk: usize,
) -> Vec<f32> {
    let files = WeightFiles::open(&builder.checkpoint.files, IoChoice::Auto, None).unwrap();
    let (files, ledger) = (Arc::new(files), Ledger::new(0));
    let streamer = (chunk == 1 || builder.widths.tiling.rows == SMALL_TILES.rows).then(|| {
        let allocator = backend.buffer_allocator();
        let settings = StreamerSettings { allocator, read_ahead: None, device: None };
        Streamer::start(builder.plan.clone(), files.clone(), ledger, settings).unwrap()
    });
    let model = match streamer.clone() {
        Some(streamer) => builder.build(&files, streamer).unwrap(),
        None => builder.build(&files, builder.load_resident(&files).unwrap()).unwrap(),
    };
    let capacity = Capacity::default().plus(chunk);
    let mut work = Workspace::new(&**model.backend(), model.widths, capacity).unwrap();
    let mut kv = OpenPages::new(Rc::clone(model.backend()), model.kv.clone());
    kv.grow(Slots::plain(tokens.len())).unwrap();
    let mut logits = Vec::new();
    for new in tokens.chunks(chunk) {
        let mut batch = Batch::default();
        batch.begin_sequence(kv.len());
        batch.recall(&tokens[..kv.len()], &[]);
        new.iter().for_each(|&token| batch.push_token(token, true));
        model.begin(&batch, &mut work).unwrap();
        streamer.iter().for_each(|streamer| _ = streamer.take_stats());
        let tiles = work.tile_rows().map(|rows| Tile::all(&batch.segments, rows));
        for layer in 0..model.config.layers {
            let mut caches = match &tiles {
                Some(tiles) => {
                    LayerCaches::in_tiles(backend, &model.kv, layer, (tiles, &mut []), [&mut kv])
                }
                None => {
                    LayerCaches::new(backend, &model.kv, layer, [(&batch.segments[0], &mut kv)])
                }
            };
            model.layer(layer, &mut caches, &mut work).unwrap();
        }
        kv.commit(new.len());
        let take = |_, tile: &[f32]| {
            logits.extend(tile);
            Ok(())
        };
        model.each_logits(&batch, &mut work, take).unwrap();
    }
    if let Some(streamer) = streamer {
        let passes = tokens.len().div_ceil(chunk) as u64;
        assert!(files.bytes_read() > passes * builder.plan.cycle_bytes() / 4);
        if chunk > 1 {
            assert!(work.tile_rows().is_some() && work.logit_rows() < chunk);
            let stats = streamer.take_stats();
            let visited =
                stats.read_bytes + stats.resident_bytes - stats.wasted_bytes - stats.table_bytes;
            assert!(visited <= builder.plan.total_bytes(), "a band was visited twice");
        }
        streamer.close();
    }
    logits
}

/// `tolerance` bounds each position's error, relative to the size of its logits.
fn check(name: &str, tolerance: f32) {
    check_forms(name, &[], tolerance);
}

fn fixtures() -> PathBuf {
    queuellm_base::in_checkout("integration/fixtures")
}

/// `others` are more files that hold the same weights.
fn check_forms(name: &str, others: &[&str], tolerance: f32) {
    let others = others.iter().map(|&other| (Some(other), None));
    for (form, isa) in Isa::ALL.map(|isa| (None, Some(isa))).into_iter().chain(others) {
        if let Ok(cpu) = Cpu::new(1, isa) {
            check_on(&Rc::new(cpu), name, form, tolerance);
        }
    }
}

struct Reference {
    /// Under `fixtures()`.
    model: String,
    tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl Reference {
    fn read(name: &str) -> Self {
        let read =
            |suffix| std::fs::read(fixtures().join(format!("reference/{name}.{suffix}"))).unwrap();
        let case: serde_json::Value = serde_json::from_slice(&read("json")).unwrap();
        Self {
            model: case["model"].as_str().unwrap().into(),
            tokens: serde_json::from_value(case["tokens"].clone()).unwrap(),
            logits: read("logits").as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        }
    }

    /// What a model makes of the same tokens.
    fn run<B: Backend>(&self, backend: &Rc<B>, model: &Path, chunk: usize) -> Vec<f32> {
        let builder = ModelBuilder::exact(Rc::clone(backend), open(model), KvType::F16);
        logits_of(&**backend, builder, &self.tokens, chunk)
    }

    /// At each position, relative to the size of its logits.
    fn errors(&self, actual: &[f32]) -> Vec<f32> {
        assert_eq!(actual.len(), self.logits.len());
        let vocab = actual.len() / self.tokens.len();
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
        let relative = |(actual, expected): (&[f32], &[f32])| {
            let error = squares(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
            (error / squares(&mut expected.iter().copied())).sqrt()
        };
        actual.chunks(vocab).zip(self.logits.chunks(vocab)).map(relative).collect()
    }
}

/// Compares the model that a reference was made from, or another `form` of it.
fn check_on<B: Backend>(backend: &Rc<B>, name: &str, form: Option<&str>, tolerance: f32) {
    let reference = Reference::read(name);
    let model = form.map_or(reference.model.clone(), |form| format!("models/{form}"));
    let what = format!("{model} on {}", backend.numerics_id(KvType::F16));
    let run = |chunk| reference.run(backend, &fixtures().join(&model), chunk);
    let actual = run(reference.tokens.len());
    for (position, error) in reference.errors(&actual).into_iter().enumerate() {
        assert!(error < tolerance, "{what} at position {position}: {error}");
    }
    assert!(actual == run(1), "{what}: one row at a time");
    let mut builder =
        ModelBuilder::exact(Rc::clone(backend), open(&fixtures().join(&model)), KvType::F16);
    builder.widths.tiling = SMALL_TILES;
    let tokens = &reference.tokens;
    assert!(actual == logits_of(&**backend, builder, tokens, tokens.len()), "{what}: in tiles");
}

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

/// Keys and values are rounded to 16 bits.
const FLOAT: f32 = 0.004;
/// Activations may be rounded to BF16 too.
const BF16: f32 = 0.03;
/// Activations are rounded to 8 bits.
const QUANTIZED: f32 = 0.08;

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

#[test]
fn qwen4_without_one_of_its_features_is_far_from_its_reference() {
    assert_each_change_is_far(&json!([
        ["qwen4_exp", {"indexer_budget": 2048}],
        ["qwen4_exp", {"indexer_budget": 20}],
        ["qwen4_exp", {"indexer_compress_ratio": 2}],
        ["qwen4_exp", {"output_gate_type": "silu"}],
        ["qwen4_exp", {"eos_token_id": 3}],
        ["qwen4_exp.mlx-lm", {"seed": 1235}],
        ["qwen4_moe", {"output_gate_type": "sigmoid"}],
        ["qwen4", {"indexer_budget": 2048}],
    ]));
    assert_each_constant_is_far(&[
        ("qwen4", 0.0, "q_layernorm.weight k_layernorm.weight mixer.hc_norm.weight"),
        ("qwen4", 0.0, "attn_hyper_connection.hc_norm.weight block_inject_weight.weight"),
        ("qwen4", 0.0, "connection.input_mix_weight_up.weight mixer.input_mix_weight_down.weight"),
        ("qwen4_moe", 0.0, "norm_key.weight norm_query.weight norm_conv.weight ple.conv1d.weight"),
        ("qwen4_moe", 0.0, "0.ple.key_proj.weight 2.ple.value_proj.weight shard_2.weight"),
    ]);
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
fn kimi_k3_without_one_of_its_features_is_far_from_its_reference() {
    let no_floor = json!({"kda_layers": [1, 2, 4], "num_heads": 4, "head_dim": 10});
    assert_each_change_is_far(&json!([
        ["kimi_k3", {"attn_res_block_size": 3}],
        ["kimi_k3", {"activation_situ_beta": 1000}],
        ["kimi_k3", {"activation_situ_linear_beta": null}],
        ["kimi_k3", {"linear_attn_config": no_floor}],
        ["kimi_k3", {"num_experts_per_token": 3}],
    ]));
    assert_each_constant_is_far(&[
        (
            "kimi_k3",
            0.0,
            "self_attention_res_proj.weight mlp_res_proj.weight output_attn_res_proj.weight",
        ),
        ("kimi_k3", 0.0, "A_log dt_bias 2.self_attn.g_proj.weight 3.self_attn.g_proj.weight"),
        ("kimi_k3", 0.0, "e_score_correction_bias shared_experts.down_proj.weight"),
        ("kimi_k3", 1.0, "res_norm.weight routed_expert_norm.weight"),
    ]);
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

#[test]
fn a_fixture_without_one_of_its_features_is_far_from_its_reference() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let cases = json!([
        ["granite", {"embedding_multiplier": 1}],
        ["granite", {"attention_multiplier": 8f32.sqrt().recip()}],
        ["granite", {"residual_multiplier": 1}],
        ["granite", {"logits_scaling": 1}],
        ["granitemoe", {"residual_multiplier": 1}],
        ["granitemoe", {"num_experts_per_tok": 2}],
        ["mixtral", {"num_experts_per_tok": 2}],
        ["smollm3", {"no_rope_layers": [1, 1, 1, 1, 1]}],
        ["smollm3", {"no_rope_layers": [1, 1, 1, 0, 0]}],
        ["smollm3", {"no_rope_layers": null, "no_rope_layer_interval": 5}],
        ["qwen2_windows", {"layer_types": [sliding, sliding, sliding]}],
        ["qwen2_windows", {"layer_types": [sliding, full, full]}],
        ["qwen2_windows", {"sliding_window": 20}],
    ]);
    assert_each_change_is_far(&cases);
}

fn assert_each_change_is_far(cases: &serde_json::Value) {
    let distance = |case: &serde_json::Value| {
        let name = case[0].as_str().unwrap();
        let reference = name.split_once('.').map_or(name, |(reference, _form)| reference);
        (
            case.to_string(),
            worst_error(reference, with_json(name, "config.json", case[1].clone()).path()),
        )
    };
    assert_far(cases.as_array().unwrap().iter().map(distance));
}

fn assert_far(errors: impl Iterator<Item = (String, f32)>) {
    let near = Vec::from_iter(errors.filter(|&(_, error)| error.is_nan() || error <= 5.0 * FLOAT));
    assert!(near.is_empty(), "{near:#?}");
}

/// How far a model is from the reference of this name, at its worst position.
fn worst_error(name: &str, model: &Path) -> f32 {
    let (cpu, reference) = (Rc::new(Cpu::new(1, None).unwrap()), Reference::read(name));
    let actual = reference.run(&cpu, model, reference.tokens.len());
    reference.errors(&actual).into_iter().fold(0.0, f32::max)
}

#[test]
fn a_windowed_or_sparse_fixture_without_one_of_its_settings_is_far_from_its_reference() {
    let (full, sliding) = ("full_attention", "sliding_attention");
    let truncated = json!({
        "rope_type": "yarn", "factor": 128, "original_max_position_embeddings": 32, "beta_fast": 4,
    });
    let ropes = |fraction: f64, theta: f64| {
        let own = json!({"rope_type": "proportional", "partial_rotary_factor": fraction, "rope_theta": 3000});
        json!({"rope_parameters": {full: own, sliding: {"rope_theta": theta}}})
    };
    assert_each_change_is_far(&json!([
        ["gpt_oss", {"sliding_window": 20}],
        ["gpt_oss", {"layer_types": [sliding, sliding, sliding]}],
        ["gpt_oss", {"swiglu_limit": 1000}],
        ["gpt_oss", {"rope_scaling": truncated}],
        ["gemma3", {"sliding_window": 20}],
        ["gemma3", {"sliding_window_pattern": 7}],
        ["gemma3", {"rope_local_base_freq": 3000}],
        ["gemma3", {"rope_scaling": null}],
        ["gemma3", {"query_pre_attn_scalar": 16}],
        ["gemma3", {"final_logit_softcapping": null}],
        ["gemma4", {"sliding_window": 20}],
        ["gemma4", ropes(1.0, 50.0)],
        ["gemma4", ropes(0.25, 3000.0)],
        ["gemma4", {"top_k_experts": 3}],
        ["gemma4", {"final_logit_softcapping": null}],
        ["glm4_moe", {"partial_rotary_factor": 1}],
        ["glm4_moe", {"routed_scaling_factor": 1}],
        ["glm4_moe", {"norm_topk_prob": false}],
        ["glm4_moe_lite", {"rope_interleave": false}],
        ["glm4_moe_lite", {"routed_scaling_factor": 1}],
        ["minimax_m2", {"rotary_dim": null}],
        ["mimo_v2_flash", {"sliding_window": 20}],
        ["mimo_v2_flash", {"swa_rope_theta": 3000}],
        ["mimo_v2_flash", {"partial_rotary_factor": 1}],
        ["mimo_v2_flash", {"attention_value_scale": null}],
        ["kimi_k25", {"rope_scaling": null}],
        ["kimi_k25", {"routed_scaling_factor": 1}],
        ["qwen3_next", {"partial_rotary_factor": 1}],
        ["qwen3_next", {"norm_topk_prob": false}],
        ["kimi_linear", {"routed_scaling_factor": 1}],
        ["kimi_linear", {"moe_renormalize": false}],
    ]));
}

#[test]
fn a_fixture_with_an_indexer_is_far_from_its_reference_without_one_of_its_features() {
    let unbounded =
        json!({"num_heads": 4, "head_dim": 9, "gate_lower_bound": null, "safe_gate": false});
    assert_each_change_is_far(&json!([
        ["deepseek_v32", {"index_topk": 25}],
        ["deepseek_v32", {"indexer_rope_interleave": true}],
        ["deepseek_v32", {"rope_scaling": null}],
        ["deepseek_v32", {"topk_group": 4}],
        ["glm_moe_dsa", {"index_topk": 23}],
        ["glm_moe_dsa", {"indexer_rope_interleave": false}],
        ["glm_moe_dsa", {"indexer_types": ["full", "shared", "shared", "shared"]}],
        ["glm_moe_dsa", {"routed_scaling_factor": 1}],
        ["glm5_next", {"index_topk": 27}],
        ["glm5_next", {"swiglu_limit": 1000}],
        ["glm5_next", {"hc_sinkhorn_iters": 1}],
        ["glm5_next", {"hc_eps": 0.1}],
        ["glm5_next", {"linear_attn_config": unbounded}],
    ]));
    let cases = [
        ("deepseek_v32", 0.0, "indexer.k_norm.bias e_score_correction_bias"),
        ("deepseek_v32", 1.0, "indexer.k_norm.weight weights_proj.weight"),
        ("glm_moe_dsa", 0.0, "indexer.k_norm.bias e_score_correction_bias"),
        ("glm5_next", 0.0, "compress_ape compress_gate indexer.k_norm.bias A_log dt_bias"),
        ("glm5_next", 0.0, "hc_attn_base hc_attn_scale hc_ffn_base hc_ffn_scale"),
    ];
    assert_each_constant_is_far(&cases);
}

/// A copy of an F16 fixture in which the tensors whose names end so hold only `value`.
fn with_constant(name: &str, ending: &str, value: f32) -> tempfile::TempDir {
    let folder = copy(name);
    let path = folder.path().join("model.safetensors");
    let mut bytes = std::fs::read(&path).unwrap();
    let header_end = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let (header, data) = bytes.split_at_mut(header_end);
    let header: serde_json::Map<_, _> = serde_json::from_slice(&header[8..]).unwrap();
    for (_, tensor) in header.iter().filter(|(name, _)| name.ends_with(ending)) {
        let [start, end] = [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap() as usize);
        match tensor["dtype"].as_str().unwrap() {
            "F16" => data[start..end].as_chunks_mut().0.fill(f16::from_f32(value).to_le_bytes()),
            _ => data[start..end].as_chunks_mut().0.fill(value.to_le_bytes()),
        }
    }
    std::fs::write(path, bytes).unwrap();
    folder
}

/// So a family that loaded one of these, and did not apply it, would fail its comparison.
#[test]
fn a_fixture_with_a_norm_or_bias_that_does_nothing_is_far_from_its_reference() {
    let (bias, heads) = ("e_score_correction_bias", "q_norm.weight k_norm.weight");
    let sandwich = "post_attention_layernorm.weight post_feedforward_layernorm.weight";
    let cases = [
        ("gpt_oss", -1000.0, "sinks"),
        ("gpt_oss", 0.0, "q_proj.bias k_proj.bias v_proj.bias o_proj.bias"),
        ("gpt_oss", 0.0, "router.bias gate_up_proj_bias down_proj_bias"),
        ("gemma3", 0.0, heads),
        ("gemma3", 0.0, sandwich),
        ("gemma4", 1.0, heads),
        ("gemma4", 1.0, sandwich),
        ("gemma4", 1.0, "layer_scalar router.scale per_expert_scale layernorm_1.weight"),
        ("gemma4", 1.0, "pre_feedforward_layernorm_2.weight post_feedforward_layernorm_2.weight"),
        ("glm4_moe", 1.0, heads),
        ("glm4_moe", 0.0, "q_proj.bias shared_experts.down_proj.weight"),
        ("glm4_moe", 0.0, bias),
        ("glm4_moe_lite", 0.0, bias),
        ("minimax_m2", 1.0, heads),
        ("minimax_m2", 0.0, bias),
        ("mimo_v2_flash", -1000.0, "attention_sink_bias"),
        ("mimo_v2_flash", 0.0, bias),
        ("kimi_k25", 0.0, bias),
        ("qwen3_next", 0.0, "A_log dt_bias q_norm.weight k_norm.weight shared_expert_gate.weight"),
        ("qwen3_next", 1.0, "linear_attn.norm.weight conv1d.weight"),
        ("qwen3_5", 0.0, "in_proj_a.weight in_proj_b.weight input_layernorm.weight"),
        (
            "kimi_linear",
            0.0,
            "A_log dt_bias f_b_proj.weight g_b_proj.weight self_attn.b_proj.weight",
        ),
        ("kimi_linear", 1.0, "o_norm.weight q_conv1d.weight k_conv1d.weight v_conv1d.weight"),
        ("kimi_linear", 0.0, bias),
    ];
    assert_each_constant_is_far(&cases);
}

/// A case is a fixture, a value, and the endings of the tensors that get the value in turn.
fn assert_each_constant_is_far(cases: &[(&str, f32, &str)]) {
    assert_far(cases.iter().flat_map(|&(name, value, endings)| {
        endings.split(' ').map(move |ending| {
            let error = worst_error(name, with_constant(name, ending, value).path());
            (format!("{name} {ending}"), error)
        })
    }));
}
