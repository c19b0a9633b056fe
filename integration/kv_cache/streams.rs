//! Qwen4 and Kimi K3, whose residuals have several streams, when their caches outgrow memory.

use super::spill::tight_server;
use super::*;
use crate::support::{copy_model, peak_rss, write_random_weights};
use crate::weights::Safetensors;

/// A fixture with random weights, some other settings, and the shapes of attention that those imply.
fn resized(name: &str, settings: &Value, layers: &[usize], shapes: &[(&str, &[usize])]) -> TempDir {
    let (folder, mut tensors) = (copy_model(name), Vec::new());
    edit_json(&folder.path().join("config.json"), |config| {
        let config = config["text_config"].as_object_mut().unwrap();
        config.extend(settings.as_object().unwrap().clone());
        config.insert("max_position_embeddings".into(), json!(16_384));
    });
    Safetensors::edit(folder.path(), |file| {
        for (name, entry) in file.header.iter().filter(|(_, entry)| entry["dtype"] == "F16") {
            let is_in =
                |part| layers.iter().any(|it| name.contains(&format!(".{it}.self_attn.{part}")));
            let shape = match shapes.iter().find(|(part, _)| is_in(part)) {
                Some((_, shape)) => shape.to_vec(),
                None => serde_json::from_value(entry["shape"].clone()).unwrap(),
            };
            tensors.push((name.clone(), shape));
        }
    });
    write_random_weights(folder.path(), &tensors);
    folder
}

/// Each has 4 KiB of KV for a token.
fn wide_models() -> [TempDir; 2] {
    let qwen4 = json!({"num_attention_heads": 2, "head_dim": 512, "indexer_head_dim": 128});
    let grouped: [(&str, &[usize]); 9] = [
        ("q_proj", &[2048, 32]),
        ("k_proj", &[1024, 32]),
        ("v_proj", &[1024, 32]),
        ("o_proj", &[32, 1024]),
        ("q_norm", &[512]),
        ("k_norm", &[512]),
        ("indexer.index_qk_proj", &[6 * 128, 32]),
        ("indexer.q_layernorm", &[128]),
        ("indexer.k_layernorm", &[128]),
    ];
    let k3 = json!({"num_attention_heads": 1, "num_key_value_heads": 1, "kv_lora_rank": 1014});
    let latent: [(&str, &[usize]); 6] = [
        ("q_b_proj", &[16, 20]),
        ("kv_a_proj", &[1024, 32]),
        ("kv_a_layernorm", &[1014]),
        ("kv_b_proj", &[20, 1014]),
        ("g_proj", &[14, 32]),
        ("o_proj", &[32, 14]),
    ];
    [resized("qwen4_moe", &qwen4, &[1], &grouped), resized("kimi_k3", &k3, &[2, 4], &latent)]
}

#[tokio::test]
async fn spilled_kv_gives_the_same_bits_within_the_budget() {
    for folder in wide_models() {
        let model = arg(folder.path());
        let requests = [proto::GenerateRequest { max_tokens: Some(20), ..after(0..1100) }];
        let (command, budget) = tight_server(model, 3, &["--draft-nodes=6"]);
        let server = Server::start_command(command);
        let answer = together(&server, &requests).await.remove(0).unwrap();
        assert_same(&answer, &alone(model, &requests).await[0]);
        assert_ne!(answer.finished.stats.unwrap().kv_bytes_read, 0);
        assert!(peak_rss(server.pid()).unwrap() <= budget);
    }
}

#[tokio::test]
async fn preempted_requests_go_on_with_their_states_and_ngrams() {
    let [qwen4, _] = wide_models();
    super::selected::compare_preempted(qwen4, 2).await;
}
