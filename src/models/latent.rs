//! DeepSeek's multi-head latent attention, in its absorbed form.
//!
//! A head's key is `K c` and its value `V c`, for one latent `c` that all heads share. Since
//! `q · K c = Kᵀ q · c`, the queries are taken to the latent instead, attend over the cached latents
//! themselves, and `V` is applied once to what they gather. The rotated part of the key, which all
//! heads share too, follows the latent in the cache.

use super::load::Loader;
use super::{Device, Workspace};
use queuellm_backend::{Backend, HeadPart, HeadProduct};
use queuellm_base::error::Result;
use queuellm_cache::Attending;
use queuellm_formats::{LatentConfig, ModelConfig};
use queuellm_io::Matrix;

/// These two norms do not follow the config.
const NORM_EPS: f32 = 1e-6;

pub struct LatentAttention<Vector> {
    sizes: LatentConfig,
    /// `q_a_proj`, or `q_proj` where queries have no bottleneck.
    q_first: Matrix,
    kv_a_proj: Matrix,
    kv_a_layernorm: Vector,
    /// `q_a_layernorm` and `q_b_proj`.
    q_second: Option<(Vector, Matrix)>,
    /// The matrix that holds every head's `K`, and the one that holds every `V`.
    keys: Matrix,
    values: Matrix,
    o_proj: Matrix,
}

/// What takes each head's query to the latent, and what takes its result back from there.
fn head_products(sizes: LatentConfig) -> [HeadProduct; 2] {
    let LatentConfig { rank, plain, rotary, value, split, .. } = sizes;
    let ([q_plain, _], [k_latent, _]) =
        (HeadPart::split(plain, rotary), HeadPart::split(rank, rotary));
    let (latent, output) = (HeadPart::whole(rank), HeadPart::whole(value));
    let [key_rows, value_rows] =
        if split { [latent, output] } else { HeadPart::split(plain, value) };
    [
        HeadProduct { from: q_plain, weights: key_rows, to: k_latent, transposed: !split },
        HeadProduct { from: latent, weights: value_rows, to: output, transposed: false },
    ]
}

impl<Vector> LatentAttention<Vector> {
    pub fn load(
        config: &ModelConfig,
        sizes: LatentConfig,
        module: &str,
        loader: &mut Loader<'_, Vector>,
    ) -> Result<Self> {
        let ModelConfig { hidden, heads, head_dim, .. } = *config;
        let LatentConfig { query_rank, rank, plain, rotary, value, split } = sizes;
        let name = |part: &str| format!("{module}.{part}.weight");
        let q_first = match query_rank {
            Some(query_rank) => loader.matrix(&name("q_a_proj"), query_rank, hidden)?,
            None => loader.matrix(&name("q_proj"), heads * head_dim, hidden)?,
        };
        let kv_a_proj = loader.matrix(&name("kv_a_proj_with_mqa"), rank + rotary, hidden)?;
        let kv_a_layernorm = loader.vector(&name("kv_a_layernorm"), rank)?;
        let q_second = match query_rank {
            Some(query_rank) => Some((
                loader.vector(&name("q_a_layernorm"), query_rank)?,
                loader.matrix(&name("q_b_proj"), heads * head_dim, query_rank)?,
            )),
            None => None,
        };
        // `K` and `V` alternate in `kv_b_proj`, too finely to be read apart, and attention comes
        // between their uses. So a pass goes through it twice, and nothing has to hold it.
        let whole = ("kv_b_proj", plain + value, rank);
        let halves = [("embed_q", rank, plain), ("unembed_out", value, rank)];
        let [keys, values] = if split { halves } else { [whole; 2] }
            .map(|(part, rows, cols)| loader.matrix(&name(part), heads * rows, cols));
        let (keys, values) = (keys?, values?);
        loader.by_heads.extend([keys, values].into_iter().zip(head_products(sizes)));
        let o_proj = loader.matrix(&name("o_proj"), hidden, heads * value)?;
        Ok(Self { sizes, q_first, kv_a_proj, kv_a_layernorm, q_second, keys, values, o_proj })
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
        let Workspace { narrow: x, wide, keys: k, values: part, carry, angles, operand, .. } = work;
        let [q, spare] = wide;
        let LatentConfig { rank, plain, rotary, .. } = self.sizes;
        let [_, q_rotary] = HeadPart::split(plain, rotary);
        let [k_latent, k_rotary] = HeadPart::split(rank, rotary);
        let (latent, rotated) = (HeadPart::whole(rank), HeadPart::whole(rotary));
        let [absorb, expand] = head_products(self.sizes);

        device.project(x, operand, [(self.q_first, q), (self.kv_a_proj, k)])?;
        backend.copy_heads(k, k_latent, latent, part);
        backend.rms_norm(part, &self.kv_a_layernorm, NORM_EPS, spare);
        backend.copy_heads(spare, latent, k_latent, k);
        backend.copy_heads(k, k_rotary, rotated, part);
        backend.rope(part, angles, config.rope_pairing);
        backend.copy_heads(part, rotated, k_rotary, k);

        if let Some((q_a_layernorm, q_b_proj)) = &self.q_second {
            backend.rms_norm(q, q_a_layernorm, NORM_EPS, spare);
            device.project(spare, operand, [(*q_b_proj, q)])?;
        }
        let absorbed = spare;
        backend.copy_heads(q, q_rotary, rotated, part);
        backend.rope(part, angles, config.rope_pairing);
        backend.copy_heads(part, rotated, k_rotary, absorbed);
        device.project_heads(q, self.keys, absorb, absorbed)?;

        let gathered = q;
        caches.attend([absorbed, k, k], carry, gathered)?;
        let attended = absorbed;
        device.project_heads(gathered, self.values, expand, attended)?;
        device.project(attended, operand, [(self.o_proj, x)])
    }
}
