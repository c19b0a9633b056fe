//! What the tests share: the binary, the fixtures, scratch folders and a large random model.

pub mod collector;
pub mod http;
pub mod process;
#[cfg(feature = "hub")]
pub mod proxy;
pub mod scripted;
pub mod server;
#[cfg(target_os = "linux")]
pub mod syncs;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub use process::{output_and_peak_rss, peak_rss, signal, terminate};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_queuellm");

/// A path under `integration/fixtures`.
pub fn fixture(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("integration/fixtures").join(relative)
}

/// A path under `integration/data`.
pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("integration/data").join(name)
}

/// A tiny model, such as `llama` or `mistral.gguf`, as a value for `--model`.
pub fn model(name: &str) -> String {
    arg(&fixture("models").join(name)).to_owned()
}

pub fn arg(path: &Path) -> &str {
    path.to_str().expect("test paths are UTF-8")
}

/// A scratch folder on a real disk: `/tmp` is often memory, where direct I/O means nothing.
pub fn temp_dir() -> TempDir {
    fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A copy of a model folder, for a test to change.
pub fn copy_model(name: &str) -> TempDir {
    let copy = temp_dir();
    for entry in fs::read_dir(model(name)).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

/// `llama` with room for requests that run until they are ended from outside.
pub fn long_model() -> TempDir {
    let folder = copy_model("llama");
    edit_json(&folder.path().join("config.json"), |config| {
        config["max_position_embeddings"] = json!(1 << 20);
    });
    folder
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = read_json(path);
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// The binary, shielded from the developer's own settings and state.
pub fn queuellm() -> Command {
    let mut command = Command::new(BINARY);
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("QUEUELLM_") || text.starts_with("OTEL_") || text == "RUST_LOG" {
            command.env_remove(name);
        }
    }
    // Tests are of the CPU unless they say otherwise.
    command.env("CUDA_VISIBLE_DEVICES", "");
    if cfg!(target_os = "macos") {
        command.env("QUEUELLM_BACKEND", "cpu");
    }
    command.env("XDG_STATE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("state"));
    command
}

/// `queuellm run --json --model MODEL ARGS`.
pub fn run_command(model: &str, args: &[&str]) -> Command {
    let mut command = queuellm();
    command.args(["run", "--json", "--model", model]).args(args);
    command
}

/// What [`run_command`] prints. The run must succeed.
pub fn run_json(model: &str, args: &[&str]) -> Value {
    json_of(&run_command(model, args).output().unwrap())
}

pub fn json_of(output: &Output) -> Value {
    assert!(output.status.success(), "{}: {}", output.status, stderr_of(output));
    serde_json::from_slice(&output.stdout).expect("stdout is one JSON object")
}

/// What a command says as it exits with status 2, which it must.
pub fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = stderr_of(&output);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert_eq!(output.stdout, b"");
    message
}

/// Runs a tool in the checkout.
pub fn succeeds(command: &mut Command) {
    let output = command.current_dir(env!("CARGO_MANIFEST_DIR")).output().expect("it is on PATH");
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{stdout}{}", stderr_of(&output));
}

pub fn stderr_of(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The sizes of a Llama.
#[derive(Clone, Copy)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub feed_forward: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// A random BF16 Llama of at least `bytes`, in layers of 10.5 MiB.
pub fn random_model(bytes: u64) -> TempDir {
    let layers = bytes.div_ceil(21 << 19) as usize;
    random_model_of(Shape {
        layers,
        hidden: 512,
        feed_forward: 3072,
        heads: 8,
        kv_heads: 4,
        head_dim: 64,
    })
}

/// A random BF16 Llama, with `llama`'s tokenizer.
pub fn random_model_of(shape: Shape) -> TempDir {
    let Shape { layers, hidden, feed_forward, heads, kv_heads, head_dim } = shape;
    let layer: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[hidden]),
        ("self_attn.q_proj", &[heads * head_dim, hidden]),
        ("self_attn.k_proj", &[kv_heads * head_dim, hidden]),
        ("self_attn.v_proj", &[kv_heads * head_dim, hidden]),
        ("self_attn.o_proj", &[hidden, heads * head_dim]),
        ("post_attention_layernorm", &[hidden]),
        ("mlp.gate_proj", &[feed_forward, hidden]),
        ("mlp.up_proj", &[feed_forward, hidden]),
        ("mlp.down_proj", &[hidden, feed_forward]),
    ];

    let folder = copy_model("llama");
    let config = folder.path().join("config.json");
    edit_json(&config, |config| {
        config["num_hidden_layers"] = json!(layers);
        config["hidden_size"] = json!(hidden);
        config["intermediate_size"] = json!(feed_forward);
        config["head_dim"] = json!(head_dim);
        config["num_attention_heads"] = json!(heads);
        config["num_key_value_heads"] = json!(kv_heads);
    });
    let table = [read_json(&config)["vocab_size"].as_u64().unwrap() as usize, hidden];

    let mut tensors = vec![("model.embed_tokens".to_owned(), &table[..])];
    for index in 0..layers {
        tensors.extend(layer.map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape)));
    }
    tensors.extend([("model.norm".to_owned(), &table[1..]), ("lm_head".to_owned(), &table)]);
    let named = tensors.into_iter().map(|(name, shape)| (name + ".weight", shape.to_vec()));
    write_random_weights(folder.path(), &named.collect::<Vec<_>>());
    folder
}

/// A random BF16 DeepSeek-V3 of about 60 MiB, with the real one's latent and heads, but fewer of them.
pub fn random_deepseek() -> TempDir {
    random_deepseek_with(false)
}

/// A draft head adds 27 MiB.
pub fn random_deepseek_with(draft_head: bool) -> TempDir {
    let folder = copy_model("deepseek_v3");
    let changes = json!({
        "hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 1024,
        "num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 96,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    });
    edit_json(&folder.path().join("config.json"), |config| {
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    let mut tensors = Vec::new();
    let mut add = |name: String, shape: &[usize]| tensors.push((name, shape.to_vec()));
    add("model.embed_tokens.weight".into(), &[448, 256]);
    add("model.norm.weight".into(), &[256]);
    add("lm_head.weight".into(), &[448, 256]);
    for layer in 0..3 + usize::from(draft_head) {
        let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
        if layer == 3 {
            ["enorm", "hnorm", "shared_head.norm"].iter().for_each(|it| add(name(it), &[256]));
            add(name("eh_proj"), &[256, 512]);
        }
        add(name("input_layernorm"), &[256]);
        add(name("self_attn.q_a_proj"), &[96, 256]);
        add(name("self_attn.q_a_layernorm"), &[96]);
        add(name("self_attn.q_b_proj"), &[20 * 192, 96]);
        add(name("self_attn.kv_a_proj_with_mqa"), &[576, 256]);
        add(name("self_attn.kv_a_layernorm"), &[512]);
        add(name("self_attn.kv_b_proj"), &[20 * 256, 512]);
        add(name("self_attn.o_proj"), &[256, 20 * 128]);
        add(name("post_attention_layernorm"), &[256]);
        let (mut modules, mut width) = (vec!["mlp".to_owned()], 512);
        if layer > 0 {
            add(name("mlp.gate"), &[12, 256]);
            add(format!("model.layers.{layer}.mlp.gate.e_score_correction_bias"), &[12]);
            let routed = (0..12).map(|id| format!("mlp.experts.{id}"));
            (modules, width) = (routed.chain(["mlp.shared_experts".into()]).collect(), 1024);
        }
        for module in modules {
            add(name(&format!("{module}.gate_proj")), &[width, 256]);
            add(name(&format!("{module}.up_proj")), &[width, 256]);
            add(name(&format!("{module}.down_proj")), &[256, width]);
        }
    }
    write_random_weights(folder.path(), &tensors);
    folder
}

fn bf16_bytes(shape: &[usize]) -> usize {
    2 * shape.iter().product::<usize>()
}

/// Vectors are ones.
pub fn write_random_weights(folder: &Path, tensors: &[(String, Vec<usize>)]) {
    let mut header = json!({});
    let mut end = 0;
    for (name, shape) in tensors {
        let range = [end, end + bf16_bytes(shape)];
        header[name] = json!({"dtype": "BF16", "shape": shape, "data_offsets": range});
        end = range[1];
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = BufWriter::new(File::create(folder.join("model.safetensors")).unwrap());
    file.write_all(&(header.len() as u64).to_le_bytes()).unwrap();
    file.write_all(&header).unwrap();
    let noise = bf16_noise();
    let mut cursor = 0;
    for (_, shape) in tensors {
        if let [length] = &shape[..] {
            file.write_all(&half::bf16::ONE.to_le_bytes().repeat(*length)).unwrap();
            continue;
        }
        let mut left = bf16_bytes(shape);
        while left > 0 {
            let count = left.min(noise.len() - cursor);
            file.write_all(&noise[cursor..][..count]).unwrap();
            cursor = (cursor + count) % noise.len();
            left -= count;
        }
    }
    queuellm_base::disk::sync_all(&file.into_inner().unwrap()).unwrap();
}

/// Small weights. Their count is prime, so that repeating them makes no two bands alike.
fn bf16_noise() -> Vec<u8> {
    let mut state = 1u64;
    let weights = (0..262_147).map(|_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        half::bf16::from_f32(((state >> 40) as f32 / (1 << 24) as f32 - 0.5) * 0.15)
    });
    weights.flat_map(half::bf16::to_le_bytes).collect()
}
