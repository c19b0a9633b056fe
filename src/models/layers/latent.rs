//! Multi-head latent attention, in its absorbed form.
//!
//! A head's key is `K c` and its value `V c`, for one latent `c` that all heads share. Since
//! `q · K c = Kᵀ q · c`, the queries are taken to the latent instead, attend over the cached latents
//! themselves, and `V` is applied once to what they gather. The rotated part of the key, which all
//! heads share too, follows the latent in the cache.

use super::Indexer;
use crate::config::{MAX_HEAD_DIM, ModelConfig};
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, KEYS, Norm, Pass, Rope, Sparse, VALUES, Weight};
use queuellm_backend::{Activation, AttentionShape, HeadPart, HeadProduct};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LatentConfig {
    /// The width of the bottleneck that queries pass through, if they do.
    pub query_rank: Option<usize>,
    /// The width of the cached vector.
    pub rank: usize,
    /// How many of a head's values are not rotated, and how many after those are.
    pub plain: usize,
    pub rotary: usize,
    /// The width of one head's value.
    pub value: usize,
    /// Of the norms of the latent and of the queries' bottleneck.
    pub norm_eps: f32,
    /// Without it, the "rotary" values are only a part of the key that all heads share.
    pub has_rope: bool,
}

impl LatentConfig {
    /// Checks the sizes, and gives a model's config the heads that they imply.
    pub fn apply(self, fields: &Fields, config: &mut ModelConfig) -> Result<()> {
        let Self { rank, plain, rotary, .. } = self;
        if !rotary.is_multiple_of(2) || !rank.is_multiple_of(2) || rank + rotary > MAX_HEAD_DIM {
            return Err(fields.problem(format_args!(
                "the latent has {rank} values and {rotary} rotary ones, but these must be even \
                 numbers whose sum is at most {MAX_HEAD_DIM}"
            )));
        }
        (config.kv_heads, config.head_dim, config.rope.dims) = (1, plain + rotary, rotary);
        config.attention_scale = config.rope.scaling.latent_attention_scale(config.head_dim);
        Ok(())
    }
}

pub struct LatentNames {
    /// For queries with no bottleneck.
    pub q_proj: Name<'static>,
    pub q_a_proj: Name<'static>,
    pub q_a_norm: Name<'static>,
    pub q_b_proj: Name<'static>,
    pub kv_a_proj: Name<'static>,
    pub kv_a_norm: Name<'static>,
    /// Every head's `K` and `V`.
    pub kv_b_proj: Name<'static>,
    /// The same as two tensors, of which the keys' is transposed.
    pub kv_b_halves: [Name<'static>; 2],
    pub o_proj: Name<'static>,
}

pub struct LatentAttention {
    sizes: LatentConfig,
    shape: AttentionShape,
    rope: Option<Rope>,
    /// `q_a_proj`, or `q_proj` where queries have no bottleneck.
    q_first: Weight,
    /// `q_a_norm` and `q_b_proj`.
    q_second: Option<(Norm, Weight)>,
    kv_a_proj: Weight,
    kv_a_norm: Norm,
    /// What takes each head's query to the latent, and what takes its result back from there.
    absorb: (Weight, HeadProduct),
    expand: (Weight, HeadProduct),
    /// A projection of the input, whose sigmoid multiplies the heads' results.
    pub output_gate: Option<Weight>,
    o_proj: Weight,
    /// What it attends to, unless that is every token, and the indexer that selects it, unless an earlier
    /// layer's has. An indexer needs a bottleneck of queries.
    pub sparse: Option<Sparse>,
    pub indexer: Option<Indexer>,
}

impl LatentAttention {
    pub fn load(
        loader: &mut Loader,
        names: &LatentNames,
        sizes: LatentConfig,
        layer: usize,
    ) -> Result<Self> {
        let config = loader.config;
        let ModelConfig { hidden, heads, head_dim, .. } = *config;
        let LatentConfig { rank, rotary, value, norm_eps: eps, .. } = sizes;
        let (q_first, q_second) = match sizes.query_rank {
            None => (loader.matrix(names.q_proj, &[heads * head_dim, hidden])?, None),
            Some(query_rank) => {
                let q_a_proj = loader.matrix(names.q_a_proj, &[query_rank, hidden])?;
                let norm = Norm { weight: loader.vector(names.q_a_norm, query_rank)?, eps };
                let q_b_proj = loader.matrix(names.q_b_proj, &[heads * head_dim, query_rank])?;
                (q_a_proj, Some((norm, q_b_proj)))
            }
        };
        let kv_a_proj = loader.matrix(names.kv_a_proj, &[rank + rotary, hidden])?;
        let kv_a_norm = Norm { weight: loader.vector(names.kv_a_norm, rank)?, eps };
        let [absorb, expand] = head_products(loader, names, sizes)?;
        let o_proj = loader.matrix(names.o_proj, &[hidden, heads * value])?;
        let (rope, usual) = (
            sizes.has_rope.then(|| loader.rope(&config.rope, rotary)),
            config.attention_shape(layer),
        );
        let shape = AttentionShape { head_dim: rank + rotary, latent: Some(rank), ..usual };
        Ok(Self {
            sizes,
            shape,
            rope,
            q_first,
            q_second,
            kv_a_proj,
            kv_a_norm,
            absorb,
            expand,
            output_gate: None,
            o_proj,
            sparse: None,
            indexer: None,
        })
    }

    /// Replaces `x` with the result.
    pub fn forward(&self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        // There are no values, so their buffer holds the part of each head that is being worked on.
        let ([q, spare], part) = (INTERMEDIATE, VALUES);
        let LatentConfig { rank, plain, rotary, .. } = self.sizes;
        let [_, q_rotary] = HeadPart::split(plain, rotary);
        let [k_latent, k_rotary] = HeadPart::split(rank, rotary);
        let (latent, rotated) = (HeadPart::whole(rank), HeadPart::whole(rotary));

        pass.project(x, &[(self.q_first, q), (self.kv_a_proj, KEYS)])?;
        pass.copy_heads(KEYS, k_latent, latent, part);
        pass.norm(part, self.kv_a_norm, spare);
        pass.copy_heads(spare, latent, k_latent, KEYS);
        if let Some(rope) = self.rope {
            pass.copy_heads(KEYS, k_rotary, rotated, part);
            pass.rope(part, rope);
            pass.copy_heads(part, rotated, k_rotary, KEYS);
        }

        if let Some((q_a_norm, q_b_proj)) = self.q_second {
            pass.norm(q, q_a_norm, spare);
            if let Some(indexer) = &self.indexer {
                indexer.select(pass, [x, spare], part)?;
            }
            pass.project(spare, &[(q_b_proj, q)])?;
        }
        let absorbed = spare;
        if rotary > 0 {
            pass.copy_heads(q, q_rotary, rotated, part);
            self.rope.into_iter().for_each(|rope| pass.rope(part, rope));
            pass.copy_heads(part, rotated, k_rotary, absorbed);
        }
        pass.project_heads(q, self.absorb.0, self.absorb.1, absorbed)?;

        let gathered = q;
        pass.attend_to(self.shape, self.sparse, [absorbed, KEYS, KEYS], None, gathered)?;
        let attended = absorbed;
        pass.project_heads(gathered, self.expand.0, self.expand.1, attended)?;
        if let Some(gate) = self.output_gate {
            pass.project(x, &[(gate, gathered)])?;
            pass.gate(gathered, Activation::Sigmoid, None);
            pass.gate(attended, Activation::Identity, Some(gathered));
        }
        pass.project(attended, &[(self.o_proj, x)])
    }
}

/// The products by every head's `K` and by every head's `V`.
fn head_products(
    loader: &mut Loader,
    names: &LatentNames,
    LatentConfig { rank, plain, rotary, value, .. }: LatentConfig,
) -> Result<[(Weight, HeadProduct); 2]> {
    let (heads, [k_name, v_name]) = (loader.config.heads, names.kv_b_halves);
    let (latent, output) = (HeadPart::whole(rank), HeadPart::whole(value));
    let is_split =
        !loader.has(names.kv_b_proj) && (loader.format == Format::Gguf || loader.has(k_name));
    let (keys, values, [key_rows, value_rows]) = if is_split {
        let keys = loader.matrix(k_name, &[heads, rank, plain])?;
        (keys, loader.matrix(v_name, &[heads, value, rank])?, [latent, output])
    } else {
        // Some files have the halves as well as the whole.
        loader.discard(k_name);
        loader.discard(v_name);
        // `K` and `V` alternate too finely to be read apart, and attention comes between their
        // uses. So a pass goes through the tensor twice, and nothing has to hold it.
        let whole = loader.tensor(names.kv_b_proj, &[heads * (plain + value), rank])?;
        (loader.weight(whole), loader.weight(whole), HeadPart::split(plain, value))
    };
    let ([from, _], [to, _]) = (HeadPart::split(plain, rotary), HeadPart::split(rank, rotary));
    Ok([
        (keys, HeadProduct { from, weights: key_rows, to, transposed: !is_split }),
        (values, HeadProduct { from: latent, weights: value_rows, to: output, transposed: false }),
    ])
}
