//! Entries that layers share, as in DeepSeek-V4.1. A few layers store entries, some more select among
//! the latest that were stored, and the rest attend to the latest selection.

use super::compressed::{
    CompressedConfig, CompressedNames, ENTRIES, EntrySource, INDEX_KEYS, IndexQueries, TrailingRope,
};
use crate::config::RopeConfig;
use crate::loader::{Loader, Name};
use crate::pass::{Buffer, INTERMEDIATE, KEYS, Norm, Pass, Pooling, Sparse, VALUES, Weight};
use queuellm_base::error::Result;
use queuellm_cache::Candidates;

/// What a layer does for itself and for those after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sharing {
    /// The tokens in an entry.
    pub pool: usize,
    pub stores: bool,
    /// Set if it selects, as it must if it stores.
    pub selects: Option<Candidates>,
}

/// Makes entries, and an index key from each.
struct EntryMaker {
    values: Weight,
    /// Unset where a token is an entry by itself.
    pooling: Option<(Pooling, Weight)>,
    norm: Norm,
    rope: TrailingRope,
    keys: Weight,
    key_norm: Norm,
    key_rope: TrailingRope,
}

impl EntryMaker {
    fn load(
        loader: &mut Loader,
        (names, [keys, key_norm]): (&CompressedNames, [Name; 2]),
        (config, rope): (CompressedConfig, &RopeConfig),
        pool: usize,
    ) -> Result<Self> {
        let (names, width) = (&names.compressor, loader.config.head_dim);
        let shape = [width, loader.config.hidden];
        let gates = (pool > 1).then(|| loader.matrix(names.gates, &shape)).transpose()?;
        Ok(Self {
            values: loader.matrix(names.values, &shape)?,
            pooling: gates.map(|it| (Pooling { tokens: pool, overlaps: false, bias: None }, it)),
            norm: loader.norm(names.norm, width)?,
            rope: TrailingRope::load(loader, rope, width).of_pools(loader, pool),
            keys: loader.matrix(keys, &[config.index_dim, width])?,
            key_norm: loader.norm(key_norm, config.index_dim)?,
            key_rope: TrailingRope::load(loader, rope, config.index_dim).of_pools(loader, pool),
        })
    }

    /// Fills [`ENTRIES`] and [`INDEX_KEYS`].
    fn forward(&self, pass: &mut dyn Pass, x: Buffer) -> Result<()> {
        let pooled = INTERMEDIATE[0];
        match self.pooling {
            Some((pooling, gates)) => {
                pass.project(x, &[(self.values, KEYS), (gates, VALUES)])?;
                pass.pool(pooling, KEYS, Some(VALUES), pooled)?;
            }
            None => pass.project(x, &[(self.values, pooled)])?,
        }
        pass.norm(pooled, self.norm, ENTRIES);
        pass.project(ENTRIES, &[(self.keys, KEYS)])?;
        pass.norm(KEYS, self.key_norm, INDEX_KEYS);
        self.key_rope.apply(pass, INDEX_KEYS);
        self.rope.apply(pass, ENTRIES);
        Ok(())
    }
}

pub struct SharedEntries {
    pool: usize,
    maker: Option<EntryMaker>,
    queries: Option<(IndexQueries, Candidates)>,
}

impl SharedEntries {
    /// `key_names` are those of the projection from an entry to its index key, and of that key's norm.
    pub fn load(
        loader: &mut Loader,
        (names, key_names): (&CompressedNames, [Name; 2]),
        sizes: (CompressedConfig, &RopeConfig),
        Sharing { pool, stores, selects }: Sharing,
    ) -> Result<Self> {
        let maker = stores.then(|| EntryMaker::load(loader, (names, key_names), sizes, pool));
        let maker = maker.transpose()?;
        let queries =
            selects.map(|_| IndexQueries::load(loader, names, sizes, pool)).transpose()?;
        Ok(Self { pool, maker, queries: queries.zip(selects) })
    }
}

impl EntrySource for SharedEntries {
    fn forward(&self, pass: &mut dyn Pass, x: Buffer, latent: Buffer) -> Result<Sparse> {
        let Self { pool, ref maker, ref queries } = *self;
        if let Some(maker) = maker {
            maker.forward(pass, x)?;
        }
        if let Some((queries, candidates)) = queries {
            queries.select(pass, [x, latent], maker.as_ref().map(|_| INDEX_KEYS), *candidates)?;
        }
        Ok(match maker {
            Some(_) => Sparse::Compressed { entries: ENTRIES, pool, is_selected: true },
            None => Sparse::Shared { pool },
        })
    }
}
