//! Caches that cannot go back to any position: recurrent state, and windows.

use super::spill::tight_server;
use super::*;
use crate::support::{copy_model, model, peak_rss, write_random_weights};

const HYBRIDS: [&str; 4] = ["qwen3_5_moe", "kimi_linear.gguf", "qwen4_exp.gguf", "glm5_next.gguf"];

/// Qwen3-Next with few weights, and 2 MiB of state.
fn state_heavy_model() -> TempDir {
    let folder = copy_model("qwen3_next");
    let changes = json!({
        "linear_num_key_heads": 4, "linear_num_value_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "mlp_only_layers": [0, 1, 2],
    });
    edit_json(&folder.path().join("config.json"), |config| {
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    });
    let recurrent: [(&str, &[usize]); 7] = [
        ("linear_attn.in_proj_qkvz.weight", &[5120, 32]),
        ("linear_attn.in_proj_ba.weight", &[32, 32]),
        ("linear_attn.conv1d.weight", &[3072, 1, 4]),
        ("linear_attn.A_log", &[16]),
        ("linear_attn.dt_bias", &[16]),
        ("linear_attn.norm.weight", &[128]),
        ("linear_attn.out_proj.weight", &[32, 2048]),
    ];
    let attention: [(&str, &[usize]); 6] = [
        ("self_attn.q_proj.weight", &[192, 32]),
        ("self_attn.k_proj.weight", &[48, 32]),
        ("self_attn.v_proj.weight", &[48, 32]),
        ("self_attn.o_proj.weight", &[32, 96]),
        ("self_attn.q_norm.weight", &[24]),
        ("self_attn.k_norm.weight", &[24]),
    ];
    let common: [(&str, &[usize]); 5] = [
        ("input_layernorm.weight", &[32]),
        ("post_attention_layernorm.weight", &[32]),
        ("mlp.gate_proj.weight", &[40, 32]),
        ("mlp.up_proj.weight", &[40, 32]),
        ("mlp.down_proj.weight", &[32, 40]),
    ];
    let mut tensors = vec![("model.norm.weight".to_owned(), vec![32])];
    tensors.extend(
        ["model.embed_tokens", "lm_head"].map(|it| (format!("{it}.weight"), vec![448, 32])),
    );
    for (layer, mixer) in [&recurrent[..], &attention, &recurrent].into_iter().enumerate() {
        let named = |(name, shape): &(&str, &[usize])| {
            (format!("model.layers.{layer}.{name}"), shape.to_vec())
        };
        tensors.extend(mixer.iter().chain(&common).map(named));
    }
    write_random_weights(folder.path(), &tensors);
    folder
}

#[tokio::test]
async fn states_hold_to_the_budget_and_are_never_written() {
    let folder = state_heavy_model();
    let model = arg(folder.path());
    let request = |index: u32| proto::GenerateRequest {
        max_tokens: Some(12),
        ..after(index * 30..index * 30 + 75)
    };
    let requests = Vec::from_iter((0..12).map(request));
    // All of their states and snapshots would take 48 MiB.
    let (command, budget) = tight_server(model, 10, &["--draft-nodes=6"]);
    let server = Server::start_command(command);
    let answers = together(&server, &requests).await;
    for (answer, expected) in answers.iter().zip(alone(model, &requests).await) {
        assert_same(answer.as_ref().unwrap(), &expected);
    }
    assert!(peak_rss(server.pid()).unwrap() <= budget);
    assert_eq!(health(&server.client().await).await.kv_spilled_bytes, 0);
    assert!(files_in(&server.state_dir()).is_empty());
}

#[tokio::test]
async fn a_chat_goes_on_from_the_end_of_its_answer_or_of_its_prompt() {
    for model in HYBRIDS.map(model) {
        let server =
            Server::start(&model, &["--draft", &model, "--draft-nodes=20", "--prefix-quota=0"]);
        let client = server.client().await;
        let mut request = proto::GenerateRequest { max_tokens: Some(30), ..after(0..110) };
        let mut requests = Vec::new();
        let mut answers = Vec::new();
        // The second turn has the first one's answer. The third lacks the second one's, and its last tokens.
        for cached in [0, 139, 160] {
            let answer = generate(&client, request.clone()).await.unwrap();
            assert_eq!(answer.finished.cached_tokens, cached, "{model}");
            requests.push(request.clone());
            match cached {
                0 => request.token_ids.extend(&answer.token_ids),
                _ => request.token_ids.truncate(request.token_ids.len() - 3),
            }
            request.token_ids.extend([20 + cached; 40]);
            answers.push(answer);
        }
        answers
            .iter()
            .zip(alone(&model, &requests).await)
            .for_each(|(answer, expected)| assert_same(answer, &expected));
    }
}

#[tokio::test]
async fn requests_that_arrive_together_share_a_state_or_a_window() {
    let cases = [
        (HYBRIDS[0], None),
        (HYBRIDS[1], Some(false)),
        (HYBRIDS[3], None),
        ("gpt_oss", None),
        ("gpt_oss", Some(false)),
    ];
    for (name, store) in cases {
        let request =
            |number| proto::GenerateRequest { store, ..after((0..640).chain([number; 200])) };
        let (model, requests) = (model(name), Vec::from_iter((1..4).map(request)));
        let server = Server::start(&model, &["--prefill-chunk=24"]);
        let answers = Vec::from_iter(together(&server, &requests).await.into_iter().flatten());
        let cached: u32 = answers.iter().map(|answer| answer.finished.cached_tokens).sum();
        assert!(cached >= 640, "{name} {store:?}: {cached}");
        answers
            .iter()
            .zip(alone(&model, &requests).await)
            .for_each(|(answer, expected)| assert_same(answer, &expected));
    }
}

#[tokio::test]
async fn a_kept_prefix_outlives_the_server() {
    let attending = ["gpt_oss", "gemma3", "deepseek_v32"].map(|name| (name, 300));
    for (name, cached) in HYBRIDS.map(|name| (name, 288)).into_iter().chain(attending) {
        let (model, state) = (model(name), temp_dir());
        let kept = proto::GenerateRequest { keep_prefix: true, ..after(0..300) };
        let requests = [kept, after((0..300).chain([7; 20]))];
        for ((request, expected), cached) in
            requests.iter().zip(alone(&model, &requests).await).zip([0, cached])
        {
            let server = Server::start(&model, &["--state-dir", arg(state.path())]);
            let answer = generate(&server.client().await, request.clone()).await.unwrap();
            assert_same(&answer, &expected);
            assert_eq!(answer.finished.cached_tokens, cached, "{name}");
        }
    }
}
