//! The tensors that a config implies, and the check that a checkpoint has exactly those.

use std::collections::HashMap;
use std::path::Path;

use super::file::{excerpt, problem};
use super::stored::{Inventory, StoredTensor};
use super::{ExpertsConfig, LatentConfig, ModelConfig, Scoring, Tensor, WeightType};
use queuellm_base::error::Result;

/// One tensor's name in each format.
#[derive(Clone, Copy)]
pub struct Names<'a> {
    pub transformers: &'a str,
    pub gguf: &'a str,
}

pub const EMBEDDING: Names =
    Names { transformers: "model.embed_tokens.weight", gguf: "token_embd.weight" };
pub const HEAD: Names = Names { transformers: "lm_head.weight", gguf: "output.weight" };
const NORM: Names = Names { transformers: "model.norm.weight", gguf: "output_norm.weight" };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Transformers,
    Gguf,
}

impl Format {
    fn pick(self, names: Names<'_>) -> &str {
        if self == Self::Gguf { names.gguf } else { names.transformers }
    }

    /// The full name of one of a layer's tensors.
    fn in_layer(self, layer: usize, transformers: &str, gguf: &str) -> String {
        match self {
            Self::Transformers => format!("model.layers.{layer}.{transformers}"),
            Self::Gguf => format!("blk.{layer}.{gguf}"),
        }
    }
}

/// A model's tensors by transformers' names, whatever its files call them.
#[derive(Default)]
pub struct Index {
    pub single: HashMap<String, Tensor>,
    /// One projection of all of a layer's routed experts.
    pub experts: HashMap<String, Vec<Tensor>>,
}

/// Empties the inventory into an index, and notes in `config` how `kv_b_proj` is stored.
/// A tensor left over is an error: the model would run without it, and be wrong.
pub fn index(
    model: &Path,
    config: &mut ModelConfig,
    inventory: &mut Inventory,
    format: Format,
) -> Result<Index> {
    let mut indexer = Indexer { model, inventory, format, layer: 0, index: Index::default() };
    if let Some(latent) = &mut config.latent {
        latent.split = !indexer.has("self_attn.kv_b_proj.weight", "attn_kv_b.weight")
            && (format == Format::Gguf || indexer.has("self_attn.embed_q.weight", ""));
    }
    let ModelConfig { hidden, vocab, layers, .. } = *config;
    indexer.add(EMBEDDING, &[vocab, hidden])?;
    indexer.add(NORM, &[hidden])?;
    if !config.tied_head {
        indexer.add(HEAD, &[vocab, hidden])?;
    }
    for layer in 0..layers {
        indexer.layer = layer;
        indexer.add_layer(config)?;
    }
    indexer.layer = layers;
    indexer.drop_prediction_layers();
    let index = indexer.index;
    match inventory.tensors.values().next() {
        None => Ok(index),
        Some((file, extra)) => Err(problem!(
            &inventory.files[*file],
            "tensor `{}` is not supported: a model of {layers} layers with this config has no use \
             for it",
            excerpt(&extra.name)
        )),
    }
}

struct Indexer<'a> {
    model: &'a Path,
    inventory: &'a mut Inventory,
    format: Format,
    layer: usize,
    index: Index,
}

impl Indexer<'_> {
    fn add_layer(&mut self, config: &ModelConfig) -> Result<()> {
        self.weight("input_layernorm", "attn_norm", &[config.hidden])?;
        match config.latent {
            Some(latent) => self.add_latent_attention(config, latent)?,
            None => self.add_attention(config)?,
        }
        self.weight("post_attention_layernorm", "ffn_norm", &[config.hidden])?;
        match config.experts_in(self.layer) {
            Some(experts) => self.add_experts(config.hidden, experts),
            None => self.add_feed_forward("mlp", "", config.hidden, config.feed_forward),
        }
    }

    fn add_attention(&mut self, config: &ModelConfig) -> Result<()> {
        let ModelConfig { hidden, head_dim, qkv_bias, output_bias, .. } = *config;
        let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
        for (name, gguf, shape, has_bias) in [
            ("self_attn.q_proj", "attn_q", [queries, hidden], qkv_bias),
            ("self_attn.k_proj", "attn_k", [keys, hidden], qkv_bias),
            ("self_attn.v_proj", "attn_v", [keys, hidden], qkv_bias),
            ("self_attn.o_proj", "attn_output", [hidden, queries], output_bias),
        ] {
            self.weight(name, gguf, &shape)?;
            if has_bias {
                self.add_own(&format!("{name}.bias"), &format!("{gguf}.bias"), &shape[..1])?;
            }
        }
        if config.head_norms {
            self.weight("self_attn.q_norm", "attn_q_norm", &[head_dim])?;
            self.weight("self_attn.k_norm", "attn_k_norm", &[head_dim])?;
        }
        Ok(())
    }

    fn add_latent_attention(&mut self, config: &ModelConfig, latent: LatentConfig) -> Result<()> {
        let ModelConfig { hidden, heads, head_dim, .. } = *config;
        let LatentConfig { rank, plain, rotary, value, .. } = latent;
        if let Some(query_rank) = latent.query_rank {
            self.weight("self_attn.q_a_proj", "attn_q_a", &[query_rank, hidden])?;
            self.weight("self_attn.q_a_layernorm", "attn_q_a_norm", &[query_rank])?;
            self.weight("self_attn.q_b_proj", "attn_q_b", &[heads * head_dim, query_rank])?;
        } else {
            self.weight("self_attn.q_proj", "attn_q", &[heads * head_dim, hidden])?;
        }
        self.weight("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", &[rank + rotary, hidden])?;
        self.weight("self_attn.kv_a_layernorm", "attn_kv_a_norm", &[rank])?;
        // transformers has no names for the halves, so these are MLX's.
        let halves = [
            ("self_attn.embed_q", "attn_k_b", [heads, rank, plain]),
            ("self_attn.unembed_out", "attn_v_b", [heads, value, rank]),
        ];
        if !latent.split {
            self.weight("self_attn.kv_b_proj", "attn_kv_b", &[heads * (plain + value), rank])?;
        }
        for (name, gguf, shape) in halves {
            if latent.split {
                self.weight(name, gguf, &shape)?;
            } else {
                // Some files have the halves as well as the whole.
                let half = self.format.in_layer(self.layer, name, gguf) + ".weight";
                self.inventory.tensors.remove(&half);
            }
        }
        self.weight("self_attn.o_proj", "attn_output", &[hidden, heads * value])
    }

    fn add_feed_forward(
        &mut self,
        module: &str,
        suffix: &str,
        hidden: usize,
        width: usize,
    ) -> Result<()> {
        projections(hidden, width).into_iter().try_for_each(|(part, shape)| {
            self.weight(&format!("{module}.{part}_proj"), &format!("ffn_{part}{suffix}"), &shape)
        })
    }

    fn add_experts(&mut self, hidden: usize, experts: &ExpertsConfig) -> Result<()> {
        let ExpertsConfig { count, width, shared_width, .. } = *experts;
        self.weight("mlp.gate", "ffn_gate_inp", &[count, hidden])?;
        if experts.scoring == Scoring::Sigmoid {
            self.add_own("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", &[count])?;
        }
        if shared_width > 0 {
            self.add_feed_forward("mlp.shared_experts", "_shexp", hidden, shared_width)?;
        }
        let parts = self.take_routed(hidden, count, width)?;
        for ((part, _), tensors) in projections(hidden, width).into_iter().zip(parts) {
            let name = format!("model.layers.{}.mlp.experts.{part}_proj", self.layer);
            self.index.experts.insert(name, tensors);
        }
        Ok(())
    }

    /// Every expert's gate, up and down projection. Files hold a tensor for each, or stack them,
    /// and a stack may hold each expert's gate and up together.
    fn take_routed(
        &mut self,
        hidden: usize,
        count: usize,
        width: usize,
    ) -> Result<Vec<Vec<Tensor>>> {
        let (format, layer) = (self.format, self.layer);
        let unstack = |stack: Tensor, first: usize, rows: usize| {
            let starts = (first..stack.rows).step_by(stack.rows / count);
            starts.map(|start| stack.slice(start..start + rows)).collect::<Vec<_>>()
        };
        let fused = ["mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"];
        if self.has(fused[0], fused[1]) {
            let down = format.in_layer(layer, "mlp.experts.down_proj", "ffn_down_exps.weight");
            let both = format.in_layer(layer, fused[0], fused[1]);
            let both = self.take(&both, &[count, 2 * width, hidden])?;
            let down = self.take(&down, &[count, hidden, width])?;
            let (gate, up) = (unstack(both, 0, width), unstack(both, width, width));
            return Ok(vec![gate, up, unstack(down, 0, hidden)]);
        }
        let stacked = format == Format::Gguf || self.has("mlp.switch_mlp.gate_proj.weight", "");
        let parts = projections(hidden, width).into_iter().map(|(part, [rows, cols])| {
            if stacked {
                let mlx = format!("mlp.switch_mlp.{part}_proj.weight");
                let name = format.in_layer(layer, &mlx, &format!("ffn_{part}_exps.weight"));
                return Ok(unstack(self.take(&name, &[count, rows, cols])?, 0, rows));
            }
            let name = |id| format!("model.layers.{layer}.mlp.experts.{id}.{part}_proj.weight");
            (0..count).map(|id| self.take(&name(id), &[rows, cols])).collect()
        });
        parts.collect()
    }

    /// DeepSeek ends with a layer that guesses a second token, which generation does not need.
    fn drop_prediction_layers(&mut self) {
        while self.has("enorm.weight", "nextn.enorm.weight") {
            let prefix = self.format.in_layer(self.layer, "", "");
            self.inventory.tensors.retain(|name, _| !name.starts_with(&prefix));
            self.layer += 1;
        }
    }

    fn has(&self, transformers: &str, gguf: &str) -> bool {
        self.inventory.tensors.contains_key(&self.format.in_layer(self.layer, transformers, gguf))
    }

    fn weight(&mut self, module: &str, gguf: &str, shape: &[usize]) -> Result<()> {
        self.add_own(&format!("{module}.weight"), &format!("{gguf}.weight"), shape)
    }

    /// Adds a tensor of the current layer.
    fn add_own(&mut self, transformers: &str, gguf: &str, shape: &[usize]) -> Result<()> {
        let [transformers, gguf] = &[Format::Transformers, Format::Gguf]
            .map(|format| format.in_layer(self.layer, transformers, gguf));
        self.add(Names { transformers, gguf }, shape)
    }

    fn add(&mut self, names: Names, shape: &[usize]) -> Result<()> {
        let tensor = self.take(self.format.pick(names), shape)?;
        self.index.single.insert(names.transformers.to_owned(), tensor);
        Ok(())
    }

    /// All dimensions but the last become rows.
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Some((file, stored)) = self.inventory.tensors.remove(name) else {
            return Err(problem!(self.model, "tensor `{name}` is missing"));
        };
        let ty = check(&self.inventory.files[file], &stored, shape)?;
        let cols = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / cols;
        Ok(Tensor { file, offset: stored.bytes.start, ty, rows, cols, factors: stored.factors })
    }
}

fn projections(hidden: usize, width: usize) -> [(&'static str, [usize; 2]); 3] {
    [("gate", [width, hidden]), ("up", [width, hidden]), ("down", [hidden, width])]
}

fn check(path: &Path, tensor: &StoredTensor, shape: &[usize]) -> Result<WeightType> {
    let name = excerpt(&tensor.name);
    let ty = tensor.ty.as_ref().map_err(|ty| {
        problem!(
            path,
            "tensor `{name}` has type {}, which is not supported; the supported types are F32, F16 \
             and BF16; FP8 and MLX's affine, if config.json declares them; and in GGUF also {}",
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
