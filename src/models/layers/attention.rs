//! Multi-head and grouped-query attention.

use crate::config::{ModelConfig, RopeConfig};
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, KEYS, Norm, Pass, Rope, VALUES, Vector, Weight};
use queuellm_backend::AttentionShape;
use queuellm_base::error::Result;

pub struct AttentionConfig<'a> {
    /// The projections of the queries, the keys, the values and the output.
    pub names: [Name<'a>; 4],
    pub shape: AttentionShape,
    pub rope: Option<&'a RopeConfig>,
    /// Which of the projections have a bias, named as they are but for `.bias`.
    pub biases: [bool; 4],
    /// Normalise each head of the queries and of the keys, before they are rotated.
    pub head_norms: Option<[Name<'a>; 2]>,
}

impl<'a> AttentionConfig<'a> {
    /// A layer as the model's config describes it, with RoPE and with no biases or norms.
    pub fn plain(config: &'a ModelConfig, layer: usize, names: [Name<'a>; 4]) -> Self {
        let (shape, rope) = (config.attention_shape(layer), Some(&config.rope));
        Self { names, shape, rope, biases: [false; 4], head_norms: None }
    }
}

pub struct Attention {
    shape: AttentionShape,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    head_norms: Option<[Norm; 2]>,
    rope: Option<Rope>,
}

impl Attention {
    pub fn load(loader: &mut Loader, config: AttentionConfig) -> Result<Self> {
        let AttentionConfig { names, shape, biases, .. } = config;
        let (hidden, head_dim) = (loader.config.hidden, shape.head_dim);
        let (queries, kv) = (shape.heads * head_dim, shape.kv_heads * head_dim);
        let mut linear = |at: usize, shape| Linear::load(loader, names[at], shape, biases[at]);
        Ok(Self {
            shape,
            q_proj: linear(0, [queries, hidden])?,
            k_proj: linear(1, [kv, hidden])?,
            v_proj: linear(2, [kv, hidden])?,
            o_proj: linear(3, [hidden, queries])?,
            head_norms: match config.head_norms {
                Some([q, k]) => Some([loader.norm(q, head_dim)?, loader.norm(k, head_dim)?]),
                None => None,
            },
            rope: config.rope.map(|rope| loader.rope(rope)),
        })
    }

    /// Replaces `x` with the result.
    pub fn forward(&self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        let [mut q, mut spare] = INTERMEDIATE;
        let raw_k = if self.head_norms.is_some() { spare } else { KEYS };
        let inputs = [(self.q_proj, q), (self.k_proj, raw_k), (self.v_proj, VALUES)];
        pass.project(x, &inputs.map(|(linear, out)| (linear.weight, out)))?;
        inputs.into_iter().for_each(|(linear, out)| linear.add_bias(pass, out));
        if let Some([q_norm, k_norm]) = self.head_norms {
            pass.norm(raw_k, k_norm, KEYS);
            pass.norm(q, q_norm, spare);
            (q, spare) = (spare, q);
        }
        if let Some(rope) = self.rope {
            pass.rope(q, rope);
            pass.rope(KEYS, rope);
        }
        pass.attend(self.shape, [q, KEYS, VALUES], spare)?;
        pass.project(spare, &[(self.o_proj.weight, x)])?;
        self.o_proj.add_bias(pass, x);
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Linear {
    weight: Weight,
    bias: Option<Vector>,
}

impl Linear {
    fn load(loader: &mut Loader, name: Name, shape: [usize; 2], has_bias: bool) -> Result<Self> {
        let weight = loader.matrix(name, &shape)?;
        let [transformers, gguf] = &name.map(|name| name.replace(".weight", ".bias"));
        let bias = has_bias.then(|| loader.vector([transformers, gguf], shape[0]));
        Ok(Self { weight, bias: bias.transpose()? })
    }

    fn add_bias(self, pass: &mut dyn Pass, x: Buffer) {
        if let Some(bias) = self.bias {
            pass.add_bias(x, bias);
        }
    }
}
