//! The settings that Qwen and DeepSeek add.

use std::fs;

use serde_json::json;
use tempfile::NamedTempFile;

use super::config::{assert_close, config};
use super::{fixture, open, refusal, with_json};
use crate::{LatentConfig, ModelConfig, RopePairing};

#[test]
fn a_gguf_agrees_with_the_folder_it_was_converted_from() {
    for (name, form, split) in [
        ("qwen2", "", false),
        ("qwen3", "", false),
        ("qwen3_moe", "", false),
        ("deepseek_v2", "", true),
        ("deepseek_v3", "", true),
        ("deepseek_v3", "_older", false),
    ] {
        let folder = open(&fixture(name)).config;
        let gguf = open(&fixture(&format!("{name}{form}.gguf"))).config;
        assert_close(&[gguf.attention_scale], &[folder.attention_scale]);
        let latent = folder.latent.map(|latent| LatentConfig { split, ..latent });
        let expected = ModelConfig { latent, attention_scale: gguf.attention_scale, ..folder };
        assert_eq!(gguf, expected, "{name}{form}");
    }
}

#[test]
fn a_gguf_that_does_not_name_its_scoring_shows_it_by_its_bias() {
    let mut bytes = fs::read(fixture("deepseek_v3.gguf")).unwrap();
    let key = b"deepseek2.expert_gating_func";
    let at = bytes.windows(key.len()).position(|window| window == key).unwrap();
    bytes[at] = b'x';
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    assert_eq!(open(file.path()).config, open(&fixture("deepseek_v3.gguf")).config);
}

/// The figures are what transformers derives from the same settings.
#[test]
fn yarn_as_deepseek_v3_sets_it() {
    let rope = json!({
        "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
        "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0,
    });
    let config = config("deepseek_v3", json!({"rope_theta": 10000, "rope_scaling": rope}));
    assert_close(
        &[5, 6, 11, 12].map(|pair| config.rope_frequencies[pair]),
        &[5.623413e-02, 2.7218176e-02, 2.921459e-04, 2.5e-05],
    );
    assert_close(&[config.attention_scale], &[0.28249416]);
    assert_eq!((config.rope_magnitude, config.context), (1.0, 163_840));
}

#[test]
fn yarn_takes_a_stated_magnitude() {
    let magnitude = |key: &str, value: f64| {
        let rope = json!({"rope_type": "yarn", "factor": 4, key: value});
        config("qwen3", json!({"rope_scaling": rope})).rope_magnitude
    };
    assert_close(
        &[magnitude("attention_factor", 0.5), magnitude("attn_factor", 0.878_248_856)],
        &[0.5, 1.0],
    );
}

#[test]
fn qwen_has_a_window_only_where_it_is_switched_on() {
    let window = |on: bool, first: usize| {
        let changes = json!({
            "sliding_window": 9, "use_sliding_window": on, "max_window_layers": first, "layer_types": null,
        });
        config("qwen2", changes).sliding_window
    };
    assert_eq!([window(false, 0), window(true, 2), window(true, 0)], [None, None, Some(9)]);
}

#[test]
fn settings_that_change_the_model_are_applied() {
    let chunks = json!({"dual_chunk_attention_config": {"chunk_size": 256, "local_size": 8}});
    assert_eq!(config("qwen2", chunks).context, 256);
    let halves = config("deepseek_v3", json!({"rope_interleave": false}));
    assert_eq!(halves.rope_pairing, RopePairing::Halves);
    assert_eq!(config("deepseek_v2", json!({"topk_method": "greedy"})).experts.unwrap().groups, 1);
    // The fixture has experts where these settings want a plain feed-forward.
    for (changes, layer) in
        [(json!({"decoder_sparse_step": 2}), 0), (json!({"mlp_only_layers": [1, 99]}), 1)]
    {
        let message = refusal(with_json("qwen3_moe", "config.json", changes).path());
        assert!(
            message.contains(&format!("layers.{layer}.mlp.gate_proj.weight` is missing")),
            "{message}"
        );
    }
}

#[test]
fn a_refused_setting_is_named() {
    let cases = json!([
        ["qwen2", {"use_mrope": true}, "`use_mrope`"],
        ["qwen2", {"num_experts": 4}, "`num_experts`"],
        ["qwen2", {"architectures": ["Qwen2ForRewardModel"]}, "`architectures`"],
        ["qwen2", {"use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1}, "`max_window_layers`"],
        ["qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "low_freq_factor": 1}}, "low_freq_factor`"],
        ["qwen3", {"rope_interleave": true}, "`rope_interleave`"],
        ["qwen3_moe", {"shared_expert_intermediate_size": 16}, "`shared_expert_intermediate_size`"],
        ["qwen3_moe", {"mlp_only_layers": [-1]}, "`mlp_only_layers`"],
        ["qwen3_moe", {"num_experts_per_tok": 9}, "9 experts out of 8"],
        ["deepseek_v2", {"norm_topk_prob": true}, "`norm_topk_prob`"],
        ["deepseek_v2", {"topk_method": "noaux_tc"}, "`topk_method`"],
        ["deepseek_v2", {"scoring_func": "sigmoid"}, "`scoring_func`"],
        ["deepseek_v3", {"attention_bias": true}, "`attention_bias`"],
        ["deepseek_v3", {"moe_layer_freq": 2}, "`moe_layer_freq`"],
        ["deepseek_v3", {"index_topk": 2048}, "`index_topk`"],
        ["deepseek_v3", {"num_key_value_heads": 2}, "`num_key_value_heads`"],
        ["deepseek_v3", {"n_group": 5}, "5 equal groups"],
        ["deepseek_v3", {"topk_group": 5}, "5 are used"],
        ["deepseek_v3", {"num_experts_per_tok": 7}, "7 experts out of 6"],
        ["deepseek_v3", {"kv_lora_rank": 1024}, "at most 1024"],
        ["deepseek_v3", {"n_routed_experts": 4096, "num_hidden_layers": 4096}, "the limit is 87381"],
    ]);
    for case in cases.as_array().unwrap() {
        let [name, cause] = [0, 2].map(|at| case[at].as_str().unwrap());
        let message = refusal(with_json(name, "config.json", case[1].clone()).path());
        assert!(message.contains("config.json") && message.contains(cause), "{case}: {message}");
    }
}
