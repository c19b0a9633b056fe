//! Grouped-query attention: Llama's and Mistral's, with Qwen2's biases and Qwen3's norms of heads.

use super::load::Loader;
use super::{Device, Workspace};
use queuellm_backend::Backend;
use queuellm_base::error::Result;
use queuellm_cache::Attending;
use queuellm_formats::ModelConfig;
use queuellm_io::Matrix;

pub struct GroupedAttention<Vector> {
    q_proj: Linear<Vector>,
    k_proj: Linear<Vector>,
    v_proj: Linear<Vector>,
    o_proj: Linear<Vector>,
    /// Of the queries, and of the keys.
    head_norms: Option<[Vector; 2]>,
}

struct Linear<Vector> {
    weight: Matrix,
    bias: Option<Vector>,
}

impl<Vector> GroupedAttention<Vector> {
    pub fn load(
        config: &ModelConfig,
        module: &str,
        loader: &mut Loader<'_, Vector>,
    ) -> Result<Self> {
        let ModelConfig { hidden, head_dim, qkv_bias, output_bias, .. } = *config;
        let (queries, kv) = (config.heads * head_dim, config.kv_heads * head_dim);
        let mut norm = |name: &str| loader.vector(&format!("{module}.{name}.weight"), head_dim);
        let head_norms =
            if config.head_norms { Some([norm("q_norm")?, norm("k_norm")?]) } else { None };
        let mut linear = |name: &str, rows, cols, has_bias: bool| -> Result<_> {
            let weight = loader.matrix(&format!("{module}.{name}.weight"), rows, cols)?;
            let bias = has_bias.then(|| loader.vector(&format!("{module}.{name}.bias"), rows));
            Ok(Linear { weight, bias: bias.transpose()? })
        };
        Ok(Self {
            q_proj: linear("q_proj", queries, hidden, qkv_bias)?,
            k_proj: linear("k_proj", kv, hidden, qkv_bias)?,
            v_proj: linear("v_proj", kv, hidden, qkv_bias)?,
            o_proj: linear("o_proj", hidden, queries, output_bias)?,
            head_norms,
        })
    }

    /// Replaces `work.narrow` with the result.
    pub fn forward<B: Backend<Rows = Vector>>(
        &self,
        config: &ModelConfig,
        device: &Device<B>,
        caches: &mut Attending<'_, B>,
        work: &mut Workspace<B>,
    ) -> Result<()> {
        let backend = &*device.backend;
        let Workspace { narrow: x, wide, keys: k, values: v, carry, angles, operand, .. } = work;
        let [q, spare] = wide;

        let raw_k = if self.head_norms.is_some() { &mut *spare } else { &mut *k };
        let (q_proj, k_proj, v_proj) = (&self.q_proj, &self.k_proj, &self.v_proj);
        device.project(
            x,
            operand,
            [(q_proj.weight, q), (k_proj.weight, raw_k), (v_proj.weight, v)],
        )?;
        q_proj.add_bias(backend, q);
        k_proj.add_bias(backend, raw_k);
        v_proj.add_bias(backend, v);
        if let Some([q_norm, k_norm]) = &self.head_norms {
            backend.rms_norm(spare, k_norm, config.norm_eps, k);
            backend.rms_norm(q, q_norm, config.norm_eps, spare);
            std::mem::swap(q, spare);
        }
        backend.rope(q, angles, config.rope_pairing);
        backend.rope(k, angles, config.rope_pairing);

        let attended = spare;
        caches.attend([q, k, v], carry, attended)?;
        device.project(attended, operand, [(self.o_proj.weight, x)])?;
        self.o_proj.add_bias(backend, x);
        Ok(())
    }
}

impl<Vector> Linear<Vector> {
    fn add_bias(&self, backend: &impl Backend<Rows = Vector>, x: &mut Vector) {
        if let Some(bias) = &self.bias {
            backend.add(x, bias);
        }
    }
}
