//! Compressed KV: entries, a window and unfinished pools must all survive whatever the scheduler does.

use super::spill::{run, tight_server};
use super::*;
use crate::budget::smallest_budget;
use crate::support::{copy_model, model, peak_rss, write_random_weights};
use crate::weights::Safetensors;

const MIB: u64 = 1 << 20;
const MODELS: [&str; 2] = ["deepseek_v4", "deepseek_v41.gguf"];
const HEAD: usize = 512;
/// Of the model below, for each token: entries and index keys, and what its windows hold.
const LASTING_BYTES: u64 = 2 * (HEAD as u64 + 14) * 2 / 4;
const PASSING_BYTES: u64 = 2 * (3 + 2 * 4 + 2) * HEAD as u64;

/// DeepSeek-V4 with one head of the true width, and few weights.
fn kv_heavy_model() -> TempDir {
    let (folder, ratios) = (copy_model("deepseek_v4"), [4, 128, 4]);
    let changes = json!({
        "num_hidden_layers": 3, "compress_ratios": ratios, "num_hash_layers": 0, "head_dim": HEAD,
        "num_attention_heads": 1, "o_groups": 1, "sliding_window": 128, "n_routed_experts": 3,
        "moe_intermediate_size": 10,
    });
    edit_json(&folder.path().join("config.json"), |config| {
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    let mut tensors = Vec::new();
    let mut add = |name: String, shape: &[usize]| tensors.push((name, shape.to_vec()));
    let mut connections = vec![("hc_head".to_owned(), 3, 1)];
    for (layer, ratio) in ratios.into_iter().enumerate() {
        let own: [(&str, &[usize]); 14] = [
            ("attn_norm.weight", &[32]),
            ("attn.wq_a.weight", &[18, 32]),
            ("attn.q_norm.weight", &[18]),
            ("attn.wq_b.weight", &[HEAD, 18]),
            ("attn.wkv.weight", &[HEAD, 32]),
            ("attn.kv_norm.weight", &[HEAD]),
            ("attn.attn_sink", &[1]),
            ("attn.wo_a.weight", &[7, HEAD]),
            ("attn.wo_b.weight", &[32, 7]),
            ("ffn_norm.weight", &[32]),
            ("ffn.gate.weight", &[3, 32]),
            ("ffn.gate.bias", &[3]),
            ("attn.indexer.wq_b.weight", &[98, 18]),
            ("attn.indexer.weights_proj.weight", &[7, 32]),
        ];
        let has = |name: &str| ratio == 4 || !name.contains("indexer");
        for (name, shape) in own.into_iter().filter(|(name, _)| has(name)) {
            add(format!("layers.{layer}.{name}"), shape);
        }
        let compressors = [("compressor", HEAD), ("indexer.compressor", 14)];
        for (name, width) in compressors.into_iter().filter(|(name, _)| has(name)) {
            let inputs = if ratio == 4 { 2 * width } else { width };
            let name = format!("layers.{layer}.attn.{name}");
            add(format!("{name}.wkv.weight"), &[inputs, 32]);
            add(format!("{name}.wgate.weight"), &[inputs, 32]);
            add(format!("{name}.ape"), &[ratio, inputs]);
            add(format!("{name}.norm.weight"), &[width]);
        }
        let (up, down) = ([10, 32], [32, 10]);
        for expert in ["shared_experts", "experts.0", "experts.1", "experts.2"] {
            for (part, shape) in [("w1", up), ("w2", down), ("w3", up)] {
                add(format!("layers.{layer}.ffn.{expert}.{part}.weight"), &shape);
            }
        }
        connections.extend(["attn", "ffn"].map(|it| (format!("layers.{layer}.hc_{it}"), 15, 3)));
    }
    for (name, weights, scales) in connections {
        add(format!("{name}_fn"), &[weights, 96]);
        add(format!("{name}_base"), &[weights]);
        add(format!("{name}_scale"), &[scales]);
    }
    add("norm.weight".into(), &[32]);
    ["embed", "head"].into_iter().for_each(|it| add(format!("{it}.weight"), &[448, 32]));
    write_random_weights(folder.path(), &tensors);
    folder
}

/// DeepSeek-V4.1 with one head of the true width.
fn kv_heavy_v41() -> TempDir {
    let (folder, mut tensors) = (copy_model("deepseek_v41"), Vec::new());
    edit_json(&folder.path().join("config.json"), |config| {
        for (key, value) in [("head_dim", HEAD), ("num_attention_heads", 1), ("o_groups", 1)] {
            config["text_config"][key] = json!(value);
        }
    });
    let shapes: [(&str, &[usize]); 10] = [
        ("attn.wq_b", &[HEAD, 18]),
        ("attn.wkv", &[HEAD, 32]),
        ("kv_norm", &[HEAD]),
        ("attn_sink", &[1]),
        ("wo_a", &[7, HEAD]),
        ("wo_b", &[32, 7]),
        ("compressor.wkv", &[HEAD, 32]),
        ("compressor.wgate", &[HEAD, 32]),
        ("compressor.norm", &[HEAD]),
        ("indexer.wk", &[14, HEAD]),
    ];
    Safetensors::edit(folder.path(), |file| {
        for (name, entry) in file.header.iter().filter(|(name, _)| *name != "__metadata__") {
            let own = serde_json::from_value(entry["shape"].clone()).unwrap();
            let wide = shapes.iter().find(|(part, _)| name.contains(part));
            tensors.push((name.clone(), wide.map_or(own, |(_, shape)| shape.to_vec())));
        }
    });
    write_random_weights(folder.path(), &tensors);
    folder
}

#[test]
fn spilled_entries_and_pools_give_the_same_bits_within_the_budget() {
    compare_spilled(&kv_heavy_model());
}

#[test]
fn spilled_entries_that_layers_share_give_the_same_bits_within_the_budget() {
    compare_spilled(&kv_heavy_v41());
}

fn compare_spilled(folder: &TempDir) {
    // The answer closes a pool of 128.
    let (model, prompt) = (arg(folder.path()), text(1, 500));
    let request = ["--seed=3", "--max-tokens=24", "--ignore-eos", "--raw", &prompt];
    let (resident, stats, _) = run(model, &[&request, &["--no-speculation"]]);
    assert_eq!(stats["kv_bytes_read"], 0);
    for schedule in [&["--no-speculation"][..], &["--draft", model, "--draft-nodes=12"]] {
        let budget = smallest_budget(model, &[&request, schedule].concat());
        let (answer, stats, peak) =
            run(model, &[&request, schedule, &[&format!("--memory={budget}MiB")]]);
        assert_eq!(answer, resident, "{schedule:?}");
        assert!(peak <= budget * MIB, "{peak} bytes in {budget} MiB with {schedule:?}");
        assert_ne!(stats["kv_bytes_read"], 0, "{schedule:?}");
    }
}

#[tokio::test]
async fn a_long_prompt_leaves_little_but_its_entries_in_memory_and_on_the_disk() {
    const TOKENS: u32 = 2000;
    let (folder, state) = (kv_heavy_model(), temp_dir());
    let options = ["--state-dir", arg(state.path()), "--spill-quota=0", "--prefill-chunk=64"];
    // The windows of all its tokens would not fit.
    const { assert!(TOKENS as u64 * PASSING_BYTES > 24 * MIB) };
    let (command, budget) = tight_server(arg(folder.path()), 12, &options);
    let server = Server::start_command(command);
    let request = proto::GenerateRequest { keep_prefix: true, ..after(0..TOKENS) };
    let first = generate(&server.client().await, request.clone()).await.unwrap();
    assert!(peak_rss(server.pid()).unwrap() <= budget);
    drop(server);

    // Pages are padded to whole sectors, and the windows at the prompt's end are there too.
    let kept: u64 = files_in(state.path()).iter().map(|it| fs::metadata(it).unwrap().len()).sum();
    assert!(kept < 2 * u64::from(TOKENS) * LASTING_BYTES + 256 * PASSING_BYTES, "{kept}");
    let server = Server::start(arg(folder.path()), &options);
    let again = generate(&server.client().await, request).await.unwrap();
    assert_eq!(again.finished.cached_tokens, TOKENS - 1);
    assert_same(&again, &first);
}

#[test]
fn draft_trees_close_pools_as_plain_tokens_do() {
    for model in MODELS.map(model) {
        // Many branches close the pool that ends at position 127, and each closes those of four.
        let prompt = text(2, 118);
        let request = ["--seed=5", "--temperature=1.5", "--max-tokens=24", "--ignore-eos", "--raw"];
        let (plain, plain_stats, _) = run(&model, &[&request, &["--no-speculation", &prompt]]);
        let drafting = ["--draft", &model, "--draft-nodes=40", "--prefill-chunk=13", &prompt];
        let (drafted, stats, _) = run(&model, &[&request, &drafting]);
        assert_eq!(drafted, plain, "{model}");
        let passes = [&stats, &plain_stats].map(|stats| stats["decode_passes"].as_u64().unwrap());
        assert!(2 * passes[0] < passes[1], "{model}: {stats}");
    }
}

#[tokio::test]
async fn a_chat_goes_on_from_within_a_pool() {
    for model in MODELS.map(model) {
        let server = Server::start(&model, &["--prefix-quota=0"]);
        let client = server.client().await;
        let mut request = proto::GenerateRequest { max_tokens: Some(9), ..after(0..115) };
        let (mut requests, mut answers) = (Vec::new(), Vec::new());
        // The second turn has the first one's answer. The third lacks the second one's, and its last tokens.
        for cached in [0, 123, 261] {
            let answer = generate(&client, request.clone()).await.unwrap();
            assert_eq!(answer.finished.cached_tokens, cached, "{model}");
            requests.push(request.clone());
            match cached {
                0 => request.token_ids.extend(&answer.token_ids),
                _ => request.token_ids.truncate(request.token_ids.len() - 3),
            }
            request.token_ids.extend((0..140).map(|token| 20 + (token + cached) % 300));
            answers.push(answer);
        }
        for (answer, expected) in answers.iter().zip(alone(&model, &requests).await) {
            assert_same(answer, &expected);
        }
    }
}

#[tokio::test]
async fn a_kept_prefix_resumes_its_pools_in_another_process() {
    for model in MODELS.map(model) {
        let state = temp_dir();
        let kept = proto::GenerateRequest { keep_prefix: true, ..after(0..250) };
        let requests = [kept, after((0..250).chain([7; 20])), after((0..245).chain([9; 20]))];
        for ((request, expected), cached) in
            requests.iter().zip(alone(&model, &requests).await).zip([0, 250, 245])
        {
            let server = Server::start(&model, &["--state-dir", arg(state.path())]);
            let answer = generate(&server.client().await, request.clone()).await.unwrap();
            assert_same(&answer, &expected);
            assert_eq!(answer.finished.cached_tokens, cached, "{model}");
        }
    }
}
