//! The tensors of the Llama family, and the check that a checkpoint has exactly those.

use std::collections::HashMap;
use std::path::Path;

use super::file::{excerpt, problem};
use super::stored::{Inventory, StoredTensor};
use super::{ModelConfig, Tensor, WeightType};
use crate::error::Result;

/// One tensor's name in each format.
pub struct Names<T> {
    pub transformers: T,
    pub gguf: T,
}

pub const EMBEDDING: Names<&str> =
    Names { transformers: "model.embed_tokens.weight", gguf: "token_embd.weight" };
pub const HEAD: Names<&str> = Names { transformers: "lm_head.weight", gguf: "output.weight" };
const NORM: Names<&str> = Names { transformers: "model.norm.weight", gguf: "output_norm.weight" };

fn expected(config: &ModelConfig) -> Vec<(Names<String>, Vec<usize>)> {
    let ModelConfig { hidden, feed_forward, vocab, .. } = *config;
    let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
    let layer: [(&str, &str, &[usize]); 9] = [
        ("input_layernorm", "attn_norm", &[hidden]),
        ("self_attn.q_proj", "attn_q", &[queries, hidden]),
        ("self_attn.k_proj", "attn_k", &[keys, hidden]),
        ("self_attn.v_proj", "attn_v", &[keys, hidden]),
        ("self_attn.o_proj", "attn_output", &[hidden, queries]),
        ("post_attention_layernorm", "ffn_norm", &[hidden]),
        ("mlp.gate_proj", "ffn_gate", &[feed_forward, hidden]),
        ("mlp.up_proj", "ffn_up", &[feed_forward, hidden]),
        ("mlp.down_proj", "ffn_down", &[hidden, feed_forward]),
    ];
    let owned = |names: Names<&str>| Names {
        transformers: names.transformers.to_owned(),
        gguf: names.gguf.to_owned(),
    };

    let mut tensors = vec![(owned(EMBEDDING), vec![vocab, hidden]), (owned(NORM), vec![hidden])];
    if !config.tied_head {
        tensors.push((owned(HEAD), vec![vocab, hidden]));
    }
    for index in 0..config.layers {
        tensors.extend(layer.map(|(transformers, gguf, shape)| {
            let transformers = format!("model.layers.{index}.{transformers}.weight");
            (Names { transformers, gguf: format!("blk.{index}.{gguf}.weight") }, shape.to_vec())
        }));
    }
    tensors
}

/// Indexes the inventory by transformers' names. `key` picks the name that the inventory uses.
/// A tensor left over is an error: the model would run without it, and be wrong.
pub fn index(
    model: &Path,
    config: &ModelConfig,
    inventory: &mut Inventory,
    key: fn(&Names<String>) -> &String,
) -> Result<HashMap<String, Tensor>> {
    let mut tensors = HashMap::new();
    for (names, shape) in expected(config) {
        let Some((file, stored)) = inventory.tensors.remove(key(&names)) else {
            return Err(problem!(model, "tensor `{}` is missing", key(&names)));
        };
        let ty = check(&inventory.files[file], &stored, &shape)?;
        let cols = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / cols;
        let tensor =
            Tensor { file, offset: stored.bytes.start, ty, rows, cols, factors: stored.factors };
        tensors.insert(names.transformers, tensor);
    }
    match inventory.tensors.values().next() {
        None => Ok(tensors),
        Some((file, extra)) => Err(problem!(
            &inventory.files[*file],
            "tensor `{}` is not supported: a Llama or Mistral model of {} layers has no use for it",
            excerpt(&extra.name),
            config.layers
        )),
    }
}

fn check(path: &Path, tensor: &StoredTensor, shape: &[usize]) -> Result<WeightType> {
    let name = excerpt(&tensor.name);
    let ty = tensor.ty.as_ref().map_err(|ty| {
        problem!(
            path,
            "tensor `{name}` has type {}, which is not supported; the supported types are F32, F16 \
             and BF16, and in GGUF also {}",
            excerpt(ty),
            quantised_types()
        )
    })?;
    if !tensor.shape.iter().copied().eq(shape.iter().map(|&length| length as u64)) {
        let found = excerpt(&format!("{:?}", tensor.shape));
        return Err(problem!(
            path,
            "tensor `{name}` has shape {found}, but the model's config implies {shape:?}"
        ));
    }
    Ok(*ty)
}

fn quantised_types() -> String {
    let quantised = WeightType::ALL.iter().filter(|ty| ty.block().0 > 1);
    quantised.map(|ty| format!("{ty:?}")).collect::<Vec<_>>().join(", ")
}
