//! Qwen3.5 and 3.6, dense and sparse: Qwen3-Next with a matrix for each input of a recurrent layer,
//! wrapped beside a vision tower.

use super::qwen3_next::{self, Hybrid};
use super::{Architecture, Definition, Family, ModelType, qwen2};
use crate::config::gguf::{self, Gguf};
use crate::config::transformers::{self, Defaults};
use crate::layers::Field::{Betas, Decays, Keys, OutputGate, Queries, Values};
use crate::layers::Projection;
use queuellm_base::error::Result;
use queuellm_formats::{Fields, RopePairing};

pub(super) const FAMILY: Family = Family {
    model_types: &[
        ModelType { name: "qwen3_5", classes: DENSE, read: |it| read_transformers(it, false) },
        ModelType { name: "qwen3_5_text", classes: DENSE, read: |it| read_transformers(it, false) },
        ModelType { name: "qwen3_5_moe", classes: SPARSE, read: |it| read_transformers(it, true) },
        ModelType {
            name: "qwen3_5_moe_text",
            classes: SPARSE,
            read: |it| read_transformers(it, true),
        },
    ],
    architectures: &[
        Architecture { name: "qwen35", marker: None, read: |it| read_gguf(it, false) },
        Architecture { name: "qwen35moe", marker: None, read: |it| read_gguf(it, true) },
    ],
    chat: &[qwen2::CHATML],
};
const DENSE: &[&str] = &["Qwen3_5", "Qwen3_5Text"];
const SPARSE: &[&str] = &["Qwen3_5Moe", "Qwen3_5MoeText"];

/// Newer GGUFs join them in pairs.
pub const PROJECTIONS: [Projection; 6] = [
    Projection::of(["linear_attn.in_proj_qkv.weight", "attn_qkv.weight"], &[Queries, Keys, Values]),
    Projection::of(["linear_attn.in_proj_z.weight", "attn_gate.weight"], &[OutputGate]),
    Projection::of(["linear_attn.in_proj_a.weight", "ssm_alpha.weight"], &[Decays]),
    Projection::of(["linear_attn.in_proj_b.weight", "ssm_beta.weight"], &[Betas]),
    Projection::of(["", "attn_qkv_gate.weight"], &[Queries, Keys, Values, OutputGate]),
    Projection::of(["", "ssm_beta_alpha.weight"], &[Betas, Decays]),
];

fn read_transformers(fields: &Fields, has_experts: bool) -> Result<Definition> {
    let defaults = match has_experts {
        true => Defaults { has_dense_layers: false, ..qwen3_next::DEFAULTS },
        false => Defaults { kv_heads: Some(4), ..qwen3_next::DEFAULTS },
    };
    let config = transformers::read(fields, &defaults)?;
    let mut hybrid = Hybrid::from_transformers(fields, config.layers, has_experts)?;
    hybrid.projections = &PROJECTIONS;
    hybrid.define(fields, config)
}

fn read_gguf(gguf: &mut Gguf, has_experts: bool) -> Result<Definition> {
    let config = gguf::read(gguf, RopePairing::Halves)?;
    // These share the pairs among an image's axes, which are all equal for text.
    gguf.fields.accept(&["rope.dimension_sections"]);
    let mut hybrid = Hybrid::from_gguf(gguf, config.layers, has_experts)?;
    // The converter reorders the value heads.
    (hybrid.projections, hybrid.shape.tiled_keys) = (&PROJECTIONS, true);
    hybrid.define(&gguf.fields, config)
}
