//! The settings that GGUF's `deepseek2` adds, as old and new converters write them.

use super::config::plain_experts;
use crate::config::{MAX_EXPERTS, MAX_HEAD_DIM, MAX_LAYERS, MAX_WIDTH};
use crate::fields::Fields;
use crate::stored::Inventory;
use crate::{ExpertsConfig, LatentConfig, Scoring};
use queuellm_base::error::Result;

pub const KEYS: [&str; 13] = [
    "attention.key_length_mla",
    "attention.kv_lora_rank",
    "attention.q_lora_rank",
    "attention.value_length_mla",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_count",
    "expert_weights_norm",
    "expert_weights_scale",
    "leading_dense_block_count",
    "nextn_predict_layers",
    "rope.scaling.yarn_log_multiplier",
];

/// Most files in use are older than the keys for groups. These are the groups, and how many are
/// used, of DeepSeek's models with so many layers and experts: V2 and V2.5, then V3 and R1.
const PUBLISHED_GROUPS: [([usize; 2], [usize; 2]); 2] = [([60, 160], [8, 3]), ([61, 256], [8, 4])];

pub fn latent(fields: &Fields) -> Result<LatentConfig> {
    // In newer files the plain keys give the latent's sizes, and a head's have keys of their own.
    let [head_key, value_key] = match fields.whole("attention.key_length_mla", MAX_HEAD_DIM)? {
        None | Some(0) => ["attention.key_length", "attention.value_length"],
        Some(_) => ["attention.key_length_mla", "attention.value_length_mla"],
    };
    let head = fields.required_count(head_key, MAX_HEAD_DIM)?;
    let rotary = fields.required_count("rope.dimension_count", MAX_HEAD_DIM)?;
    if head <= rotary {
        return Err(fields.refuse(head_key, &format!("but must exceed the {rotary} rotary values")));
    }
    Ok(LatentConfig {
        query_rank: fields.whole("attention.q_lora_rank", MAX_WIDTH)?.filter(|&rank| rank > 0),
        rank: fields.required_count("attention.kv_lora_rank", MAX_HEAD_DIM)?,
        plain: head - rotary,
        rotary,
        value: fields.required_count(value_key, MAX_HEAD_DIM)?,
        split: false,
    })
}

pub fn experts(fields: &Fields, layers: usize, inventory: &Inventory) -> Result<ExpertsConfig> {
    let plain = plain_experts(fields, layers)?;
    let dense = fields.whole("leading_dense_block_count", MAX_LAYERS)?.unwrap_or(0);
    let has_bias = || inventory.tensors.contains_key(&format!("blk.{dense}.exp_probs_b.bias"));
    let scoring = match fields.whole("expert_gating_func", u32::MAX as usize)? {
        Some(2) => Scoring::Sigmoid,
        None | Some(0) if has_bias() => Scoring::Sigmoid,
        None | Some(0 | 1) => Scoring::Softmax,
        Some(_) => {
            let why = "but only 1 (softmax) and 2 (sigmoid) are supported";
            return Err(fields.refuse("expert_gating_func", why));
        }
    };
    let published = PUBLISHED_GROUPS.iter().find(|(shape, _)| *shape == [layers, plain.count]);
    let [groups, groups_used] = match fields.whole("expert_group_count", MAX_EXPERTS)? {
        None | Some(0) => published.map_or([1, 1], |&(_, groups)| groups),
        Some(1) => [1, 1],
        Some(groups) => [groups, fields.required_count("expert_group_used_count", MAX_EXPERTS)?],
    };
    Ok(ExpertsConfig {
        layers: (0..layers).map(|layer| layer >= dense).collect(),
        shared_width: plain.width * fields.whole("expert_shared_count", MAX_EXPERTS)?.unwrap_or(0),
        scoring,
        groups,
        groups_used,
        normalise: fields.flag("expert_weights_norm")?.unwrap_or(false),
        scale: fields.positive("expert_weights_scale")?.unwrap_or(1.0),
        ..plain
    })
}

#[test]
fn an_older_file_of_a_published_shape_gets_its_groups() {
    let groups = |layers, count: usize, stated: Option<usize>| {
        let keys = serde_json::json!({
            "expert_count": count, "expert_used_count": 6, "expert_feed_forward_length": 8,
            "expert_group_count": stated,
        });
        let fields = Fields::new("model.gguf".as_ref(), "", keys.as_object().unwrap());
        let config = experts(&fields, layers, &Inventory::default()).unwrap();
        [config.groups, config.groups_used]
    };
    assert_eq!([groups(61, 256, None), groups(60, 160, None)], [[8, 4], [8, 3]]);
    assert_eq!([groups(27, 64, None), groups(61, 256, Some(1))], [[1, 1]; 2]);
}
