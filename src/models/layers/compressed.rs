//! Attention over compressed KV, as DeepSeek-V4 has it.
//!
//! One vector is a token's key and its value, for every head. A row attends to those of its window,
//! and to *entries*, each of which pools a run of earlier tokens: to all, or to those that an indexer
//! selects. The last values of a head rotate, so the result is rotated back by the row's position.

use crate::config::RopeConfig;
use crate::loader::{Loader, Name};
use crate::pass::{
    Buffer, INDEX, INTERMEDIATE, KEYS, Norm, Pass, Pooling, Rope, Sparse, VALUES, Vector, Weight,
};
use queuellm_backend::{AttentionShape, HeadPart};
use queuellm_base::error::Result;
use queuellm_cache::{Candidates, Selector};

pub(super) const ENTRIES: Buffer = INDEX[0];
pub(super) const INDEX_KEYS: Buffer = INDEX[1];
const HEAD_WEIGHTS: Buffer = INDEX[2];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CompressedConfig {
    pub query_rank: usize,
    /// Each group of heads has its own projection to `output_rank` values.
    pub output_groups: usize,
    pub output_rank: usize,
    pub index_heads: usize,
    pub index_dim: usize,
    /// How many entries an indexer selects.
    pub keep: usize,
}

/// How a layer makes its entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Compression {
    /// The tokens in a pool.
    pub pool: usize,
    /// It has an indexer, and then each pool also takes in the one before.
    pub is_indexed: bool,
}

pub struct CompressorNames {
    pub values: Name<'static>,
    pub gates: Name<'static>,
    pub bias: Name<'static>,
    pub norm: Name<'static>,
}

pub struct CompressedNames {
    pub q_a_proj: Name<'static>,
    pub q_a_norm: Name<'static>,
    pub q_b_proj: Name<'static>,
    pub kv_proj: Name<'static>,
    pub kv_norm: Name<'static>,
    pub sinks: Name<'static>,
    pub o_a_proj: Name<'static>,
    pub o_b_proj: Name<'static>,
    pub compressor: CompressorNames,
    pub index_compressor: CompressorNames,
    pub index_queries: Name<'static>,
    pub index_weights: Name<'static>,
}

/// Rotates the last values of each head.
#[derive(Clone, Copy)]
pub(super) struct TrailingRope {
    rope: Rope,
    part: HeadPart,
}

impl TrailingRope {
    pub fn load(loader: &mut Loader, config: &RopeConfig, head_dim: usize) -> Self {
        let [_, part] = HeadPart::split(head_dim - config.dims, config.dims);
        Self { rope: loader.rope(config, config.dims), part }
    }

    /// For entries, which have the position of their pool's first token.
    pub fn of_pools(self, loader: &mut Loader, pool: usize) -> Self {
        Self { rope: loader.lagged(self.rope, pool - 1), ..self }
    }

    /// It overwrites [`VALUES`].
    pub fn apply(self, pass: &mut dyn Pass, x: Buffer) {
        let whole = HeadPart::whole(self.part.len);
        pass.copy_heads(x, self.part, whole, VALUES);
        pass.rope(VALUES, self.rope);
        pass.copy_heads(VALUES, whole, self.part, x);
    }
}

/// Makes a normalised vector of each pool.
struct Compressor {
    values: Weight,
    gates: Weight,
    pooling: Pooling,
    norm: Norm,
    rope: TrailingRope,
}

impl Compressor {
    fn load(
        loader: &mut Loader,
        names: &CompressorNames,
        (width, rope): (usize, &RopeConfig),
        Compression { pool, is_indexed: overlaps }: Compression,
    ) -> Result<Self> {
        let shape = [if overlaps { 2 * width } else { width }, loader.config.hidden];
        let bias = Some(loader.stacked_vectors(names.bias, [pool, shape[0]])?);
        Ok(Self {
            values: loader.matrix(names.values, &shape)?,
            gates: loader.matrix(names.gates, &shape)?,
            pooling: Pooling { tokens: pool, overlaps, bias },
            norm: loader.norm(names.norm, width)?,
            rope: TrailingRope::load(loader, rope, width).of_pools(loader, pool),
        })
    }

    fn forward(&self, pass: &mut dyn Pass, x: Buffer, out: Buffer) -> Result<()> {
        pass.project(x, &[(self.values, KEYS), (self.gates, VALUES)])?;
        pass.pool(self.pooling, KEYS, Some(VALUES), INTERMEDIATE[0])?;
        pass.norm(INTERMEDIATE[0], self.norm, out);
        self.rope.apply(pass, out);
        Ok(())
    }
}

/// An indexer without its keys.
pub(super) struct IndexQueries {
    selector: Selector,
    queries: Weight,
    head_weights: Weight,
    rope: TrailingRope,
}

impl IndexQueries {
    pub fn load(
        loader: &mut Loader,
        names: &CompressedNames,
        (config, rope): (CompressedConfig, &RopeConfig),
        pool: usize,
    ) -> Result<Self> {
        let CompressedConfig { query_rank, index_heads: heads, index_dim, keep, .. } = config;
        Ok(Self {
            selector: Selector { heads, pool, keep },
            queries: loader.matrix(names.index_queries, &[heads * index_dim, query_rank])?,
            head_weights: loader.matrix(names.index_weights, &[heads, loader.config.hidden])?,
            rope: TrailingRope::load(loader, rope, index_dim),
        })
    }

    pub fn select(
        &self,
        pass: &mut dyn Pass,
        [x, latent]: [Buffer; 2],
        keys: Option<Buffer>,
        candidates: Candidates,
    ) -> Result<()> {
        pass.project(x, &[(self.head_weights, HEAD_WEIGHTS)])?;
        pass.project(latent, &[(self.queries, INTERMEDIATE[0])])?;
        self.rope.apply(pass, INTERMEDIATE[0]);
        pass.select_among((self.selector, candidates), INTERMEDIATE[0], keys, Some(HEAD_WEIGHTS))
    }
}

/// Makes and selects the entries that a layer attends to beside its window.
pub trait EntrySource {
    /// `latent` is what the layer's queries are made from. It and `x` must be left as they are.
    fn forward(&self, pass: &mut dyn Pass, x: Buffer, latent: Buffer) -> Result<Sparse>;
}

/// Entries that a layer makes for itself alone.
pub struct OwnEntries {
    compressor: Compressor,
    /// What makes an indexer's keys, and the rest of it.
    indexer: Option<(Compressor, IndexQueries)>,
}

impl OwnEntries {
    pub fn load(
        loader: &mut Loader,
        names: &CompressedNames,
        (config, rope): (CompressedConfig, &RopeConfig),
        compression: Compression,
    ) -> Result<Self> {
        let (width, key_width) = ((loader.config.head_dim, rope), (config.index_dim, rope));
        let compressor = Compressor::load(loader, &names.compressor, width, compression)?;
        let indexer = compression.is_indexed.then(|| -> Result<_> {
            let keys = Compressor::load(loader, &names.index_compressor, key_width, compression)?;
            Ok((keys, IndexQueries::load(loader, names, (config, rope), compression.pool)?))
        });
        Ok(Self { compressor, indexer: indexer.transpose()? })
    }
}

impl EntrySource for OwnEntries {
    fn forward(&self, pass: &mut dyn Pass, x: Buffer, latent: Buffer) -> Result<Sparse> {
        self.compressor.forward(pass, x, ENTRIES)?;
        if let Some((keys, queries)) = &self.indexer {
            keys.forward(pass, x, INDEX_KEYS)?;
            queries.select(pass, [x, latent], Some(INDEX_KEYS), Candidates::All)?;
        }
        let (pool, is_selected) = (self.compressor.pooling.tokens, self.indexer.is_some());
        Ok(Sparse::Compressed { entries: ENTRIES, pool, is_selected })
    }
}

pub struct CompressedAttention {
    shape: AttentionShape,
    q_a_proj: Weight,
    q_a_norm: Norm,
    q_b_proj: Weight,
    /// Of each head of the queries.
    pub q_norm: Option<Norm>,
    kv_proj: Weight,
    kv_norm: Norm,
    sinks: Vector,
    rope: TrailingRope,
    reverse_rope: TrailingRope,
    /// Without any, a row sees only its window.
    pub entries: Option<Box<dyn EntrySource>>,
    /// A matrix for each group. A product by heads would do, but has no kernels for quantised types.
    o_a_proj: Vec<Weight>,
    output_rank: usize,
    o_b_proj: Weight,
}

impl CompressedAttention {
    pub fn load(
        loader: &mut Loader,
        names: &CompressedNames,
        (config, shape, rope): (CompressedConfig, AttentionShape, &RopeConfig),
    ) -> Result<Self> {
        let CompressedConfig { query_rank, output_groups: groups, output_rank, .. } = config;
        let (AttentionShape { heads, head_dim, .. }, hidden) = (shape, loader.config.hidden);
        let reversed = RopeConfig { divisors: vec![-1.0; rope.dims / 2], ..rope.clone() };

        // MLX gives the groups a dimension of their own.
        let group = heads / groups * head_dim;
        let stack = match loader.shape(names.o_a_proj).len() {
            3 => loader.tensor(names.o_a_proj, &[groups, output_rank, group])?,
            _ => loader.tensor(names.o_a_proj, &[groups * output_rank, group])?,
        };
        let starts = (0..stack.rows).step_by(output_rank);
        Ok(Self {
            shape: AttentionShape { latent: Some(head_dim), ..shape },
            q_a_proj: loader.matrix(names.q_a_proj, &[query_rank, hidden])?,
            q_a_norm: loader.norm(names.q_a_norm, query_rank)?,
            q_b_proj: loader.matrix(names.q_b_proj, &[heads * head_dim, query_rank])?,
            q_norm: None,
            kv_proj: loader.matrix(names.kv_proj, &[head_dim, hidden])?,
            kv_norm: loader.norm(names.kv_norm, head_dim)?,
            sinks: loader.vector(names.sinks, heads)?,
            rope: TrailingRope::load(loader, rope, head_dim),
            reverse_rope: TrailingRope::load(loader, &reversed, head_dim),
            entries: None,
            o_a_proj: starts.map(|at| loader.weight(stack.slice(at..at + output_rank))).collect(),
            output_rank,
            o_b_proj: loader.matrix(names.o_b_proj, &[hidden, groups * output_rank])?,
        })
    }

    /// Replaces `x` with the result.
    pub fn forward(&self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        let [mut spare, mut q] = INTERMEDIATE;
        pass.project(x, &[(self.q_a_proj, spare)])?;
        pass.norm(spare, self.q_a_norm, q);
        let entries = self.entries.as_ref().map(|it| it.forward(pass, x, q)).transpose()?;
        pass.project(q, &[(self.q_b_proj, spare)])?;
        match self.q_norm {
            Some(norm) => pass.norm(spare, norm, q),
            None => (spare, q) = (q, spare),
        }
        self.rope.apply(pass, q);

        pass.project(x, &[(self.kv_proj, VALUES)])?;
        pass.norm(VALUES, self.kv_norm, KEYS);
        self.rope.apply(pass, KEYS);
        pass.attend_to(self.shape, entries, [q, KEYS, KEYS], Some(self.sinks), spare)?;
        self.reverse_rope.apply(pass, spare);
        self.project_groups(pass, spare, q)?;
        pass.project(q, &[(self.o_b_proj, x)])
    }

    fn project_groups(&self, pass: &mut dyn Pass, x: Buffer, out: Buffer) -> Result<()> {
        let groups = self.o_a_proj.len();
        let widths = [self.shape.heads / groups * self.shape.head_dim, self.output_rank];
        for (group, &weight) in self.o_a_proj.iter().enumerate() {
            let [from, to] =
                widths.map(|len| HeadPart { stride: groups * len, start: group * len, len });
            pass.copy_heads(x, from, HeadPart::whole(from.len), VALUES);
            pass.project(VALUES, &[(weight, KEYS)])?;
            pass.copy_heads(KEYS, HeadPart::whole(to.len), to, out);
        }
        Ok(())
    }
}
