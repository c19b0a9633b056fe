//! Multi-head and grouped-query attention.

use crate::config::{ModelConfig, RopeConfig};
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, KEYS, Norm, Pass, Rope, Sparse, VALUES, Vector, Weight};
use queuellm_backend::{Activation, AttentionShape, HeadPart};
use queuellm_base::error::Result;

pub struct AttentionConfig<'a> {
    /// The projections of the queries, the keys, the values and the output.
    pub names: [Name<'a>; 4],
    /// The first three as one tensor, which is used if the file has it.
    pub fused: Option<Name<'a>>,
    pub shape: AttentionShape,
    pub rope: Option<&'a RopeConfig>,
    /// Which of the projections have a bias, named as they are but for `.bias`.
    pub biases: [bool; 4],
    /// Normalise each head of the queries and of the keys, before they are rotated.
    pub head_norms: Option<[Name<'a>; 2]>,
    /// Those norms take all of the heads together instead.
    pub norms_span_heads: bool,
    pub values: Values,
    /// A score for each head, which joins its softmax and has no value.
    pub sinks: Option<Name<'a>>,
    /// The queries' projection follows each head with a gate, whose sigmoid multiplies its result.
    pub is_gated: bool,
}

/// How a layer makes its values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Values {
    Plain,
    /// Each head is normalised, with no weights.
    Normalised,
    /// The same, from the keys' projection. The layer has none for values.
    NormalisedKeys,
    /// A head has so many values, and at most as many as a key. The cache holds them at a key's width.
    Shorter(usize),
}

impl<'a> AttentionConfig<'a> {
    /// A layer as the model's config describes it, with RoPE and with no biases or norms.
    pub fn plain(config: &'a ModelConfig, layer: usize, names: [Name<'a>; 4]) -> Self {
        Self {
            names,
            fused: None,
            shape: config.attention_shape(layer),
            rope: Some(&config.rope),
            biases: [false; 4],
            head_norms: None,
            norms_span_heads: false,
            values: Values::Plain,
            sinks: None,
            is_gated: false,
        }
    }
}

pub struct Attention {
    shape: AttentionShape,
    /// The projections of the queries, the keys and, if there is one, the values.
    inputs: Vec<Linear>,
    o_proj: Linear,
    head_norms: Option<[Norm; 2]>,
    value_norm: Option<Norm>,
    value_dim: usize,
    rope: Option<Rope>,
    sinks: Option<Vector>,
    is_gated: bool,
}

impl Attention {
    pub fn load(loader: &mut Loader, config: AttentionConfig) -> Result<Self> {
        let AttentionConfig { names, shape, biases, values, is_gated, .. } = config;
        let AttentionShape { heads, kv_heads, head_dim, .. } = shape;
        let value_dim = if let Values::Shorter(dim) = values { dim } else { head_dim };
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let rows = [if is_gated { 2 * queries } else { queries }, keys, kv_heads * value_dim];
        let rows = &rows[..if values == Values::NormalisedKeys { 2 } else { 3 }];
        let inputs = load_inputs(loader, &config, rows)?;
        let o_proj = loader.matrix(names[3], &[loader.config.hidden, heads * value_dim])?;
        let o_proj = Linear::load(loader, o_proj, names[3], loader.config.hidden, biases[3])?;
        let [q_len, k_len] = if config.norms_span_heads { [queries, keys] } else { [head_dim; 2] };
        Ok(Self {
            shape,
            inputs,
            o_proj,
            head_norms: match config.head_norms {
                Some([q, k]) => Some([loader.norm(q, q_len)?, loader.norm(k, k_len)?]),
                None => None,
            },
            value_norm: matches!(values, Values::Normalised | Values::NormalisedKeys)
                .then(|| loader.unweighted_norm(head_dim)),
            value_dim,
            rope: config.rope.map(|rope| loader.rope(rope, head_dim)),
            sinks: config.sinks.map(|name| loader.vector(name, heads)).transpose()?,
            is_gated,
        })
    }

    /// Replaces `x` with the result.
    pub fn forward(&self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        self.forward_to(pass, x, None)
    }

    /// The same, attending only to `sparse` keys if there are any.
    pub fn forward_to(&self, pass: &mut dyn Pass, x: Buffer, sparse: Option<Sparse>) -> Result<()> {
        let (head_dim, value_dim) = (self.shape.head_dim, self.value_dim);
        let [mut q, mut spare] = INTERMEDIATE;
        let [raw_k, free] = if self.head_norms.is_some() { [spare, KEYS] } else { [KEYS, spare] };
        let raw_v = if self.value_norm.is_some() || value_dim < head_dim { free } else { VALUES };
        let inputs = self.inputs.iter().zip([q, raw_k, raw_v]);
        pass.project(x, &Vec::from_iter(inputs.clone().map(|(linear, out)| (linear.weight, out))))?;
        inputs.for_each(|(linear, out)| linear.add_bias(pass, out));

        if let Some(norm) = self.value_norm {
            pass.norm(if self.inputs.len() == 3 { raw_v } else { raw_k }, norm, VALUES);
        } else if value_dim < head_dim {
            // Copies of the value fill the rest of the head: stale numbers would change its rounding.
            for start in (0..head_dim).step_by(value_dim) {
                let len = value_dim.min(head_dim - start);
                let from = HeadPart { stride: value_dim, start: 0, len };
                pass.copy_heads(raw_v, from, HeadPart { stride: head_dim, start, len }, VALUES);
            }
        }
        if let Some([_, k_norm]) = self.head_norms {
            pass.norm(raw_k, k_norm, KEYS);
        }
        if self.is_gated {
            let ([query, gate], head) =
                (HeadPart::split(head_dim, head_dim), HeadPart::whole(head_dim));
            pass.copy_heads(q, gate, head, x);
            pass.copy_heads(q, query, head, spare);
            (q, spare) = (spare, q);
        }
        if let Some([q_norm, _]) = self.head_norms {
            pass.norm(q, q_norm, spare);
            (q, spare) = (spare, q);
        }
        if let Some(rope) = self.rope {
            pass.rope(q, rope);
            pass.rope(KEYS, rope);
        }

        let mut result = spare;
        pass.attend_to(self.shape, sparse, [q, KEYS, VALUES], self.sinks, result)?;
        if self.is_gated {
            pass.gate(x, Activation::Sigmoid, None);
            pass.gate(result, Activation::Identity, Some(x));
        }
        if value_dim < head_dim {
            let [value, _] = HeadPart::split(value_dim, head_dim - value_dim);
            pass.copy_heads(result, value, HeadPart::whole(value_dim), q);
            result = q;
        }
        pass.project(result, &[(self.o_proj.weight, x)])?;
        self.o_proj.add_bias(pass, x);
        Ok(())
    }
}

/// The projections of the queries, the keys and the values, which have so many rows.
fn load_inputs(
    loader: &mut Loader,
    config: &AttentionConfig,
    rows: &[usize],
) -> Result<Vec<Linear>> {
    let hidden = loader.config.hidden;
    let fused = config.fused.filter(|&name| loader.has(name));
    let fused = fused.map(|name| loader.tensor(name, &[rows.iter().sum(), hidden])).transpose()?;
    let load = |at: usize| {
        let (name, start) = (config.names[at], rows[..at].iter().sum());
        let weight = match fused {
            Some(fused) => loader.weight(fused.slice(start..start + rows[at])),
            None => loader.matrix(name, &[rows[at], hidden])?,
        };
        Linear::load(loader, weight, name, rows[at], config.biases[at])
    };
    (0..rows.len()).map(load).collect()
}

#[derive(Clone, Copy)]
struct Linear {
    weight: Weight,
    bias: Option<Vector>,
}

impl Linear {
    /// Gives the matrix of this name its bias, if it has one.
    fn load(
        loader: &mut Loader,
        weight: Weight,
        name: Name,
        rows: usize,
        has_bias: bool,
    ) -> Result<Self> {
        let [transformers, gguf] = &name.map(|name| name.replace(".weight", ".bias"));
        let bias = has_bias.then(|| loader.vector([transformers, gguf], rows));
        Ok(Self { weight, bias: bias.transpose()? })
    }

    fn add_bias(self, pass: &mut dyn Pass, x: Buffer) {
        if let Some(bias) = self.bias {
            pass.add_bias(x, bias);
        }
    }
}
