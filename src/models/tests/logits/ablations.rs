//! A fixture that lacks one of its features must be far from its reference, or matching it shows nothing.

use half::f16;
use serde_json::json;

use super::compare::{FLOAT, worst_error};
use crate::tests::{copy, with_json};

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

pub fn assert_each_change_is_far(cases: &serde_json::Value) {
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

pub fn assert_far(errors: impl Iterator<Item = (String, f32)>) {
    let near = Vec::from_iter(errors.filter(|&(_, error)| error.is_nan() || error <= 5.0 * FLOAT));
    assert!(near.is_empty(), "{near:#?}");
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
pub fn with_constant(name: &str, ending: &str, value: f32) -> tempfile::TempDir {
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
pub fn assert_each_constant_is_far(cases: &[(&str, f32, &str)]) {
    assert_far(cases.iter().flat_map(|&(name, value, endings)| {
        endings.split(' ').map(move |ending| {
            let error = worst_error(name, with_constant(name, ending, value).path());
            (format!("{name} {ending}"), error)
        })
    }));
}
