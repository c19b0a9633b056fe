//! The indexer of DeepSeek's sparse attention. It keeps one small key for each token, or for each pool of
//! tokens, scores those with heads of its own, and leaves attention only the best.

use crate::config::{MAX_HEAD_DIM, ModelConfig, RopeConfig};
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INDEX, Norm, Pass, Pooling, Rope, Vector, Weight};
use queuellm_base::error::Result;
use queuellm_cache::Selector;
use queuellm_formats::{Fields, RopePairing};

/// That of the keys' layer norm, which never follows the config.
const NORM_EPS: f32 = 1e-6;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct IndexerConfig {
    pub heads: usize,
    pub head_dim: usize,
    /// How many tokens are selected, beside those of a pool that has not ended.
    pub tokens: usize,
    /// How many tokens make one key, if keys are pooled.
    pub pool: Option<usize>,
    /// How the first values of a head rotate, if they do. They turn by attention's angles.
    pub pairing: Option<RopePairing>,
}

impl IndexerConfig {
    pub const MAX_POOL: usize = 256;

    pub fn selector(self) -> Selector {
        let pool = self.pool.unwrap_or(1);
        Selector { heads: self.heads, pool, keep: self.tokens / pool }
    }

    /// Checks the sizes against each other and the model's. `fields` gave them.
    pub fn check(self, fields: &Fields, config: &ModelConfig) -> Result<()> {
        let (Self { head_dim, tokens, .. }, pool) = (self, self.selector().pool);
        let rotary = if self.pairing.is_some() { config.rope.dims } else { 0 };
        if !(rotary..=MAX_HEAD_DIM).contains(&head_dim) {
            let what = format_args!(
                "the indexer's heads have {head_dim} values, but {rotary} of them rotate"
            );
            return Err(fields.problem(what));
        }
        if !tokens.is_multiple_of(pool) {
            let what = format_args!(
                "the indexer selects {tokens} tokens, which are not whole pools of {pool}"
            );
            return Err(fields.problem(what));
        }
        Ok(())
    }
}

pub struct IndexerNames {
    /// From attention's bottleneck of queries.
    pub queries: Name<'static>,
    pub key: Name<'static>,
    /// The weight and the bias of the key's layer norm.
    pub key_norm: [Name<'static>; 2],
    pub head_weights: Name<'static>,
    /// The projection of a pool's gates, and their bias for each of its tokens.
    pub gates: [Name<'static>; 2],
}

pub struct Indexer {
    selector: Selector,
    queries: Weight,
    key: Weight,
    key_norm: (Norm, Vector),
    head_weights: Weight,
    rope: Option<Rope>,
    pooling: Option<(Weight, Pooling)>,
}

impl Indexer {
    pub fn load(
        loader: &mut Loader,
        names: &IndexerNames,
        config: IndexerConfig,
        query_rank: usize,
    ) -> Result<Self> {
        let (IndexerConfig { heads, head_dim, .. }, hidden) = (config, loader.config.hidden);
        let ([weight, bias], [gates, gate_bias]) = (names.key_norm, names.gates);
        let pooling = config.pool.map(|tokens| -> Result<_> {
            let bias = Some(loader.stacked_vectors(gate_bias, [tokens, head_dim])?);
            Ok((
                loader.matrix(gates, &[head_dim, hidden])?,
                Pooling { tokens, overlaps: false, bias },
            ))
        });
        let rope =
            config.pairing.map(|pairing| RopeConfig { pairing, ..loader.config.rope.clone() });
        Ok(Self {
            selector: config.selector(),
            queries: loader.matrix(names.queries, &[heads * head_dim, query_rank])?,
            key: loader.matrix(names.key, &[head_dim, hidden])?,
            key_norm: (
                Norm { weight: loader.vector(weight, head_dim)?, eps: NORM_EPS },
                loader.vector(bias, head_dim)?,
            ),
            head_weights: loader.matrix(names.head_weights, &[heads, hidden])?,
            rope: rope.map(|rope| loader.rope(&rope, head_dim)),
            pooling: pooling.transpose()?,
        })
    }

    /// `x` is attention's input, and `bottleneck` that of its queries. It overwrites `spare`.
    pub fn select(
        &self,
        pass: &mut dyn Pass,
        [x, bottleneck]: [Buffer; 2],
        spare: Buffer,
    ) -> Result<()> {
        let [q, mut keys, weights] = INDEX;
        pass.project(x, &[(self.key, spare), (self.head_weights, weights)])?;
        pass.center(spare);
        pass.norm(spare, self.key_norm.0, keys);
        pass.add_bias(keys, self.key_norm.1);
        if let Some((gates, pooling)) = self.pooling {
            pass.project(x, &[(gates, q)])?;
            pass.pool(pooling, keys, Some(q), spare)?;
            keys = spare;
        }
        pass.project(bottleneck, &[(self.queries, q)])?;
        if let Some(rope) = self.rope {
            pass.rope(q, rope);
            pass.rope(keys, rope);
        }
        pass.select(self.selector, q, keys, Some(weights))
    }
}
