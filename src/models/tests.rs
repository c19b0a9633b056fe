//! Every position's logits against transformers, for each fixture and each instruction set.

#[path = "../../integration/gpu/mod.rs"]
mod gpu;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use super::*;
use queuellm_backend::KvType;
use queuellm_backend::cpu::{Cpu, Isa};
use queuellm_base::memory::Ledger;
use queuellm_cache::OpenPages;
use queuellm_formats::Checkpoint;
use queuellm_io::{IoChoice, Streamer, StreamerSettings, WeightFiles};

/// The logits after each token, with `chunk` tokens in a pass. One at a time, the weights are
/// streamed with no memory to spare.
fn logits_of<B: Backend>(
    backend: &B,
    blueprint: Blueprint<B>,
    tokens: &[u32],
    chunk: usize,
) -> Vec<f32> {
    let files = WeightFiles::open(&blueprint.checkpoint.files, IoChoice::Auto, None).unwrap();
    let (files, ledger) = (Arc::new(files), Ledger::new(0));
    let streamer = (chunk == 1).then(|| {
        let allocator = backend.buffer_allocator();
        let settings = StreamerSettings { allocator, read_ahead: None, device: None };
        Streamer::start(blueprint.plan.clone(), files.clone(), ledger, settings).unwrap()
    });
    let model = match streamer.clone() {
        Some(streamer) => blueprint.build(&files, streamer).unwrap(),
        None => blueprint.build(&files, blueprint.load_resident(&files).unwrap()).unwrap(),
    };
    let capacity = Capacity::default().plus(chunk);
    let mut work = Workspace::new(&**model.backend(), model.widths, capacity).unwrap();
    let mut kv = OpenPages::new(Rc::clone(model.backend()), model.kv);
    kv.grow(tokens.len()).unwrap();
    let mut logits = Vec::new();
    for tokens in tokens.chunks(chunk) {
        let mut batch = Batch::default();
        batch.begin_sequence(kv.len());
        tokens.iter().for_each(|&token| batch.push_token(token, true));
        model.begin(&batch, &mut work).unwrap();
        for layer in 0..model.config.layers {
            let pages = [(&batch.segments[0], &mut kv)];
            let mut caches = Attending::new(&**model.backend(), model.kv, layer, pages);
            model.layer(layer, &mut caches, &mut work).unwrap();
        }
        kv.commit(tokens.len());
        logits.extend(model.logits(&batch, &mut work).unwrap());
    }
    if let Some(streamer) = streamer {
        assert!(files.bytes_read() > tokens.len() as u64 * blueprint.plan.cycle_bytes() / 4);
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

/// Compares the model that a reference was made from, or another `form` of it.
fn check_on<B: Backend>(backend: &Rc<B>, name: &str, form: Option<&str>, tolerance: f32) {
    let read =
        |suffix| std::fs::read(fixtures().join(format!("reference/{name}.{suffix}"))).unwrap();
    let case: serde_json::Value = serde_json::from_slice(&read("json")).unwrap();
    let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
    let expected: Vec<_> =
        read("logits").as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let vocab = expected.len() / tokens.len();

    let model =
        form.map_or(case["model"].as_str().unwrap().into(), |form| format!("models/{form}"));
    let what = format!("{model} on {}", backend.numerics_id(KvType::F16));
    let open = || {
        let (checkpoint, _) = Checkpoint::open(&fixtures().join(&model)).unwrap();
        Blueprint::exact(Rc::clone(backend), checkpoint, KvType::F16).unwrap()
    };
    let actual = logits_of(&**backend, open(), &tokens, tokens.len());
    assert_eq!(actual.len(), expected.len());
    for (position, (actual, expected)) in
        actual.chunks(vocab).zip(expected.chunks(vocab)).enumerate()
    {
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
        let error = squares(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
        let relative = (error / squares(&mut expected.iter().copied())).sqrt();
        assert!(relative < tolerance, "{what} at position {position}: {relative}");
    }
    assert!(actual == logits_of(&**backend, open(), &tokens, 1), "{what}: one row at a time");
}

fn check_every_fixture(backend: impl Backend, tolerance: f32) {
    let backend = &Rc::new(backend);
    let files = std::fs::read_dir(fixtures().join("reference")).unwrap();
    let files = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> =
        files.filter_map(|file| Some(file.strip_suffix(".logits")?.to_owned())).collect();
    assert!(names.len() > 10);
    for name in &names {
        // That reference was made before its weights were quantised.
        check_on(
            backend,
            name,
            None,
            if name == "deepseek_q8.gguf" { QUANTIZED } else { tolerance },
        );
    }
    check_on(backend, "deepseek_v3", Some("deepseek_v3.gguf"), tolerance);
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
