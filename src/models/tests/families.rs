//! The settings that each family adds to Llama's.

use std::fs;

use serde_json::json;
use tempfile::NamedTempFile;

use super::config::{assert_close, changed, with_key};
use super::{fixture, open, refusal, with_json};
use crate::config::Scaling;
use crate::{ModelConfig, ModelSpec};
use queuellm_backend::AttentionShape;
use queuellm_formats::{Checkpoint, Contents, Fields, RopePairing};

#[test]
fn a_gguf_agrees_with_the_folder_it_was_converted_from() {
    let reordered = ["granite", "granitemoe", "mixtral", "smollm3"];
    let others = ["qwen2", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "deepseek_v3_older"];
    for name in reordered.into_iter().chain(others) {
        let folder = open(&fixture(name.trim_end_matches("_older")));
        let gguf = open(&fixture(&format!("{name}.gguf")));
        let ModelConfig { attention_scale, ref rope, .. } = gguf.config;
        assert_close(&[attention_scale], &[folder.config.attention_scale]);
        assert_eq!(rope.table(), folder.config.rope.table(), "{name}");
        assert_eq!(rope.pairing != folder.config.rope.pairing, reordered.contains(&name), "{name}");
        assert_eq!(gguf.routers(), folder.routers(), "{name}");
        assert_eq!(gguf.has_tied_head(), folder.has_tied_head(), "{name}");
        let shapes = |spec: &ModelSpec| {
            Vec::from_iter(spec.trace.attention().map(|it| AttentionShape { scale: 1.0, ..it }))
        };
        assert_eq!(shapes(&gguf), shapes(&folder), "{name}");
        let expected = ModelConfig {
            attention_scale,
            rope: rope.clone(),
            may_tie_head: true,
            ..folder.config
        };
        assert_eq!(gguf.config, expected, "{name}");
    }
}

#[test]
fn experts_are_predicted_from_the_layer_before_if_it_has_experts_too() {
    for (name, expected) in [("deepseek_v3", [None, Some(12)]), ("mixtral", [None, Some(4)])] {
        let spec = open(&fixture(name));
        // The last vector to be loaded is the last layer's norm before its experts.
        assert_eq!(expected[1], Some(spec.parts.vectors.len() - 1), "{name}");
        let norms = spec.trace.predicted_through.iter().map(|&input| Some(input?.norm?.weight.0));
        assert_eq!(Vec::from_iter(norms), expected, "{name}");
    }
}

#[test]
fn a_gguf_that_does_not_name_its_scoring_shows_it_by_its_bias() {
    let file = without_key("deepseek_v3.gguf", "deepseek2.expert_gating_func");
    assert_eq!(open(file.path()).routers(), open(&fixture("deepseek_v3.gguf")).routers());
}

/// The figures are what transformers derives from the same settings.
#[test]
fn yarn_as_deepseek_v3_sets_it() {
    let rope = json!({
        "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
        "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0,
    });
    let config = changed("deepseek_v3", json!({"rope_theta": 10000, "rope_scaling": rope})).config;
    let table = config.rope.table();
    assert_close(
        &[5, 6, 11, 12].map(|pair| table.frequencies[pair]),
        &[5.623413e-02, 2.7218176e-02, 2.921459e-04, 2.5e-05],
    );
    assert_close(&[config.attention_scale], &[0.28249416]);
    assert_eq!((table.magnitude, config.context), (1.0, 163_840));
}

#[test]
fn yarn_takes_a_stated_magnitude() {
    let magnitude = |key: &str, value: f64| {
        let rope = json!({"rope_type": "yarn", "factor": 4, key: value});
        changed("qwen3", json!({"rope_scaling": rope})).config.rope.table().magnitude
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
        changed("qwen2", changes).windows()
    };
    assert_eq!([window(false, 0), window(true, 2)], [[None; 2]; 2]);
    assert_eq!([window(true, 1), window(true, 0)], [[None, Some(9)], [Some(9); 2]]);
    assert_eq!(open(&fixture("qwen2_windows")).windows(), [Some(19), None, Some(19)]);
}

#[test]
fn granite_without_rope_is_refused() {
    let gguf = with_key("granite.gguf", "granite.rope.scaling.finetuned", 7, &[0]);
    assert!(refusal(gguf.path()).contains("`granite.rope.scaling.finetuned` is false"));
}

#[test]
fn settings_that_change_the_model_are_applied() {
    let chunks = json!({"dual_chunk_attention_config": {"chunk_size": 256, "local_size": 8}});
    assert_eq!(changed("qwen2", chunks).config.context, 256);
    let halves = changed("deepseek_v3", json!({"rope_interleave": false})).config;
    assert_eq!(halves.rope.pairing, RopePairing::Halves);
    assert_eq!(changed("deepseek_v2", json!({"topk_method": "greedy"})).routers()[0].groups, 1);
    assert_eq!(changed("mixtral", json!({"sliding_window": 9})).windows(), [Some(9); 2]);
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
        ["qwen2_windows", {"layer_types": ["sliding_attention"]}, "has 3 layers"],
        ["qwen2_windows", {"layer_types": ["full_attention", "linear_attention", "full_attention"]}, "`layer_types`"],
        ["qwen2_windows", {"use_sliding_window": false}, "`layer_types`"],
        ["mistral", {"use_sliding_window": false}, "`use_sliding_window`"],
        ["mixtral", {"num_experts_per_tok": 8}, "8 experts out of 7"],
        ["mixtral", {"residual_multiplier": 0.5}, "`residual_multiplier`"],
        ["granite", {"num_local_experts": 4}, "`num_local_experts`"],
        ["granite", {"mlp_bias": true}, "`mlp_bias`"],
        ["granite", {"logits_scaling": 0}, "`logits_scaling`"],
        ["granitemoe", {"architectures": ["GraniteMoeSharedForCausalLM"]}, "`architectures`"],
        ["smollm3", {"no_rope_layers": [1, 0]}, "has 5 layers"],
        ["smollm3", {"no_rope_layers": "all"}, "`no_rope_layers`"],
        ["smollm3", {"use_sliding_window": true, "sliding_window": 9}, "`sliding_window`"],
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
        ["deepseek_v3", {"n_routed_experts": 4096, "num_hidden_layers": 4096}, "the limit is 174762"],
    ]);
    assert_refused(&cases);
}

fn assert_refused(cases: &serde_json::Value) {
    for case in cases.as_array().unwrap() {
        let [name, cause] = [0, 2].map(|at| case[at].as_str().unwrap());
        let message = refusal(with_json(name, "config.json", case[1].clone()).path());
        assert!(message.contains("config.json") && message.contains(cause), "{case}: {message}");
    }
}

#[test]
fn a_refused_setting_of_a_windowed_or_sparse_family_is_named() {
    assert_refused(&json!([
        ["gpt_oss", {"rope_scaling": null}, "`rope_scaling` is missing"],
        ["gpt_oss", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"],
        ["gpt_oss", {"intermediate_size": 100_000}, "from 1 to 8192"],
        ["gemma3", {"attn_logit_softcapping": 50}, "`text_config.attn_logit_softcapping`"],
        ["gemma3", {"use_bidirectional_attention": true}, "only causal"],
        ["gemma3", {"hidden_activation": "gelu"}, "gelu_pytorch_tanh"],
        ["gemma4", {"hidden_size_per_layer_input": 256}, "E2B"],
        ["gemma4", {"num_kv_shared_layers": 2}, "share a cache"],
        ["gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention`"],
        ["gemma4", {"num_global_key_value_heads": 3}, "shared evenly"],
        ["gemma4", {"global_head_dim": 7}, "head size is 7"],
        ["gemma4_dense", {"per_layer_config": {"2": {"head_dim": 4}}}, "no such layer"],
        ["gemma4_dense", {"per_layer_config": {"1": {"sliding_window": 4}}}, "only in their heads"],
        ["glm4_moe", {"partial_rotary_factor": 0.25}, "3 values of a head rotate"],
        ["glm4_moe_lite", {"mlp_layer_types": ["dense", "sparse", "hash"]}, "`mlp_layer_types`"],
        ["minimax_m2", {"attn_type_list": [1, 0]}, "lightning attention"],
        ["minimax_m2", {"qk_norm_type": "per_head"}, "`qk_norm_type`"],
        ["minimax_m2", {"rotary_dim": 14}, "from 2 to 12"],
        ["minimax_m2", {"partial_rotary_factor": 0.34}, "makes it 4"],
        ["mimo_v2_flash", {"swa_head_dim": 16}, "`swa_head_dim`"],
        ["mimo_v2_flash", {"v_head_dim": 20, "swa_v_head_dim": 20}, "no more than a key's 18"],
        ["mimo_v2_flash", {"hybrid_layer_pattern": [1]}, "has 3 layers"],
        ["mimo_v2_flash", {"swa_num_key_value_heads": 3}, "shared evenly"],
    ]));
}

#[test]
fn a_refused_setting_of_a_hybrid_family_is_named() {
    assert_refused(&json!([
        ["qwen3_next", {"linear_num_key_heads": 4}, "cannot share 4 key heads"],
        ["qwen3_next", {"linear_key_head_dim": 512}, "from 1 to 256"],
        ["qwen3_next", {"linear_conv_kernel_dim": 1}, "from 2 to 8"],
        ["qwen3_next", {"full_attention_interval": 1}, "no layer is recurrent"],
        ["qwen3_5", {"attn_output_gate": false}, "always has the gate"],
        ["qwen3_5", {"layer_types": ["linear_attention", "mamba", "full_attention"]}, "layer_types`"],
        ["qwen4", {"layer_types": ["linear_attention", "mamba", "full_attention"]}, "layer_types`"],
        ["qwen4", {"hc_count": 9}, "from 1 to 8"],
        ["qwen4", {"indexer_kv_heads": 2}, "only 1"],
        ["qwen4", {"indexer_budget": 18}, "not whole pools of 4"],
        ["qwen4", {"indexer_head_dim": 4}, "the indexer's has 4"],
        ["qwen4_exp", {"ple_layer_ids": [0]}, "layers, from 1 to 3"],
        ["qwen4_exp", {"ngram_size": 1}, "at least 2 tokens"],
        ["qwen4_exp", {"ple_embed_dim": 126}, "cannot share 126 values"],
        ["qwen4_exp", {"ple_conv_kernel_size": 30}, "looks back 87 tokens"],
        ["qwen4_exp", {"eos_token_id": []}, "need a token"],
        ["kimi_linear", {"mla_use_nope": false}, "no RoPE"],
        ["kimi_k3", {"attn_res_block_size": null}, "attn_res_block_size` is missing"],
        ["kimi_k3", {"attn_res_block_size": 1, "num_hidden_layers": 64}, "at most 63 blocks"],
        ["kimi_k3", {"routed_expert_hidden_size": null}, "hidden_size` is missing"],
        ["kimi_k3", {"linear_attn_config": {"kda_layers": [], "gate_lower_bound": 1}}, "below 0"],
        ["kimi_linear", {"attn_res_block_size": 2}, "Kimi K3"],
        ["kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5}}, "Kimi K3"],
        ["kimi_linear", {"linear_attn_config": null}, "`linear_attn_config` is missing"],
    ]));
}

#[test]
fn a_refused_setting_of_a_family_with_an_indexer_is_named() {
    assert_refused(&json!([
        ["deepseek_v32", {"q_lora_rank": null}, "which the indexer needs"],
        ["deepseek_v32", {"index_head_dim": 8}, "8 values, but 10 of them rotate"],
        ["deepseek_v32", {"index_topk": 0}, "`index_topk`"],
        ["deepseek_v32", {"layer_types": ["full_attention", "linear_attention", "full_attention"]}, "`layer_types`"],
        ["glm_moe_dsa", {"indexer_types": ["shared", "full", "full", "full"]}, "layer 0 shares"],
        ["glm_moe_dsa", {"indexer_types": null, "index_topk_pattern": "FSF"}, "each of 4 layers"],
        ["glm5_next", {"indexer_types": ["full", "shared", "full", "full"]}, "layer 1 shares"],
        ["glm5_next", {"index_topk": 25}, "not whole pools of 3"],
        ["glm5_next", {"index_kpool_always_select_tail": false}, "index_kpool_always_select_tail`"],
        ["glm5_next", {"qk_rope_head_dim": 4}, "no RoPE"],
        ["glm5_next", {"hc_mult": 17}, "hc_mult`"],
    ]));
}

#[test]
fn a_gguf_of_glm_5_that_lists_no_indexers_shows_them_by_its_tensors() {
    let caches = |path: &std::path::Path| open(path).trace.caches.clone();
    let unlisted = without_key("glm_moe_dsa.gguf", "glm-dsa.attention.indexer.types");
    assert_eq!(caches(unlisted.path()), caches(&fixture("glm_moe_dsa.gguf")));
    // Four layers attend, and two of them have an indexer.
    assert_eq!(caches(unlisted.path()).len(), 6);
}

/// A copy of a GGUF in which this key has another architecture's name, and so is absent.
fn without_key(name: &str, key: &str) -> NamedTempFile {
    let mut bytes = fs::read(fixture(name)).unwrap();
    let at = bytes.windows(key.len()).position(|window| window == key.as_bytes()).unwrap();
    bytes[at] = b'x';
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

#[test]
fn an_older_gguf_of_gpt_oss_blends_yarn_between_pairs_too() {
    let older = without_key("gpt_oss.gguf", "gpt-oss.rope.scaling.yarn_truncate");
    assert_eq!(open(older.path()).frequencies(), open(&fixture("gpt_oss")).frequencies());
}

/// The config of a GGUF with `changes` laid over its architecture's keys.
fn gguf_config(name: &str, architecture: &str, changes: serde_json::Value) -> ModelConfig {
    let path = fixture(name);
    let (_, Contents { settings, mut tensors, .. }) =
        Checkpoint::read(&path, crate::check_settings).unwrap();
    let section = |key: &str| (key.to_owned(), settings.fields().get(key).unwrap().clone());
    let mut object =
        serde_json::Map::from_iter(["general", "tokenizer.ggml", architecture].map(section));
    let keys = object[architecture].as_object_mut().unwrap();
    keys.extend(changes.as_object().unwrap().clone());
    keys.retain(|_, value| !value.is_null());
    crate::families::from_gguf(&Fields::new(&path, "", &object), &mut tensors).unwrap().config
}

#[test]
fn a_gguf_of_a_published_shape_gets_what_it_cannot_say() {
    let scale = |layers: usize| {
        gguf_config("gemma3.gguf", "gemma3", json!({"block_count": layers})).attention_scale
    };
    assert_close(&[scale(48), scale(62)], &[14f32.sqrt().recip(), 0.25]);

    let beta_fast = |experts: usize, stated: Option<f32>| {
        let keys = json!({
            "block_count": 61, "expert_count": experts, "rope.scaling.yarn_beta_fast": stated,
        });
        match gguf_config("kimi_k25.gguf", "deepseek2", keys).rope.scaling {
            Scaling::Yarn(yarn) => yarn.fast,
            other => panic!("{other:?}"),
        }
    };
    let found = [beta_fast(384, None), beta_fast(384, Some(32.0)), beta_fast(256, None)];
    assert_eq!(found, [1.0, 32.0, 32.0]);
}
