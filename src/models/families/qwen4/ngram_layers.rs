//! Qwen4's n-gram layers, which its configs call PLE: their settings, their hashes and their tensors.

use std::ops::Range;

use serde_json::Value;

use crate::config::{MAX_WIDTH, ModelConfig};
use crate::layers::{Convolution, NgramMemory, NgramNames, StreamNorm};
use crate::loader::{Loader, Name};
use crate::ngram::{NgramHash, StoredTable};
use crate::pass::{INTERMEDIATE, KEYS, Layer, RESIDUAL, VALUES};
use queuellm_backend::{ConvolutionShape, DeltaShape};
use queuellm_base::error::Result;
use queuellm_formats::{Fields, Format, Tensor};

const MAX_TABLES: usize = NgramHash::MOST_TABLES;

const NAMES: NgramNames = NgramNames {
    keys: ["ple.key_proj.weight", "ple_key.weight"],
    value: ["ple.value_proj.weight", "ple_value.weight"],
    key_norm: ["ple.norm_key.weight", "ple_norm_key.weight"],
    query_norm: ["ple.norm_query.weight", "ple_norm_query.weight"],
};
const CONVOLUTION_NORM: Name = ["ple.norm_conv.weight", "ple_norm_conv.weight"];
const CONVOLUTION: Name = ["ple.conv1d.weight", "ple_conv1d.weight"];
const TABLE: &str = "ple.ple_embedding.ngram_embedding";
/// A GGUF has one table, outside the layers.
const GGUF_TABLE: Name = ["", "per_layer_token_embd.weight"];
/// What comes before a shard's number as published, in mlx-vlm's folders and in mlx-lm's.
const SHARD_STEMS: [&str; 3] = ["shard_", "shards.", ""];
const CONSTANTS: [&str; 3] =
    ["layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"];

pub struct NgramLayers {
    /// Those that have a table, ascending.
    layers: Vec<usize>,
    /// The longest n-gram. It is also the convolution's dilation.
    tokens: usize,
    heads: usize,
    head_dim: usize,
    taps: usize,
    /// The end token. An n-gram does not reach back past it.
    filler: u32,
    constants: Constants,
}

enum Constants {
    /// The multipliers, and each head's rows.
    Listed(Vec<i64>, Vec<Range<usize>>),
    /// The heads' sizes are the primes from `least_rows` on, table after table.
    Derived { seed: u64, least_rows: usize },
}

/// The longest n-gram, and the heads of all lengths together.
fn heads(fields: &Fields, keys: [&str; 2], defaults: [Option<usize>; 2]) -> Result<[usize; 2]> {
    let size = |at: usize, max| {
        fields.count(keys[at], max)?.or(defaults[at]).ok_or_else(|| fields.missing(keys[at]))
    };
    let tokens = size(0, NgramHash::MOST_TOKENS)?;
    if tokens < 2 {
        return Err(fields.refuse(keys[0], "but an n-gram has at least 2 tokens"));
    }
    Ok([tokens, (tokens - 1) * size(1, NgramHash::MOST_HEADS / (tokens - 1))?])
}

/// The layers in a list that counts from `first`.
fn layers(fields: &Fields, key: &str, first: usize, count: usize) -> Result<Vec<usize>> {
    let wanted =
        format!("a list of at most {MAX_TABLES} layers, from {first} to {}", first + count - 1);
    let mut listed = fields.list::<usize>(key, &wanted)?.unwrap_or_default();
    listed.sort_unstable();
    listed.dedup();
    if listed.len() > MAX_TABLES || !listed.iter().all(|it| (first..first + count).contains(it)) {
        return Err(fields.refuse(key, &format!("but must be {wanted}")));
    }
    Ok(listed.iter().map(|layer| layer - first).collect())
}

/// A token, or the first of a list.
fn end_token(fields: &Fields, key: &str) -> Result<u32> {
    let stated = fields.get(key).ok_or_else(|| fields.missing(key))?;
    let token = stated.get(0).unwrap_or(stated).as_u64().and_then(|id| id.try_into().ok());
    token.ok_or_else(|| fields.refuse(key, "but the n-gram layers need a token"))
}

impl NgramLayers {
    pub fn from_transformers(fields: &Fields, config: &ModelConfig) -> Result<Option<Self>> {
        let layers = layers(fields, "ple_layer_ids", 1, config.layers)?;
        if layers.is_empty() {
            return Ok(None);
        }
        let [tokens, heads] = heads(fields, ["ngram_size", "heads_per_ngram"], [Some(3), Some(8)])?;
        let width = fields.count("ple_embed_dim", MAX_WIDTH)?.unwrap_or(config.hidden);
        if !width.is_multiple_of(heads) {
            return Err(fields
                .problem(format_args!("{heads} n-gram heads cannot share {width} values evenly")));
        }
        let seed = fields.get("seed").map_or(Some(1234), Value::as_i64);
        Ok(Some(Self {
            layers,
            tokens,
            heads,
            head_dim: width / heads,
            taps: fields.count("ple_conv_kernel_size", MAX_WIDTH)?.unwrap_or(4),
            filler: end_token(fields, "eos_token_id")?,
            constants: Constants::Derived {
                seed: seed.ok_or_else(|| fields.refuse("seed", "but must be a whole number"))?
                    as u64,
                least_rows: fields
                    .count("ngram_vocab_size_base", NgramHash::MOST_HEAD_ROWS)?
                    .unwrap_or(20_000_000),
            },
        }))
    }

    pub fn from_gguf(fields: &Fields, config: &ModelConfig) -> Result<Option<Self>> {
        let layers = layers(fields, "ple.layers", 0, config.layers)?;
        match layers.len() {
            0 => return Ok(None),
            1 => {}
            _ => return Err(fields.refuse("ple.layers", "but a GGUF has only one n-gram table")),
        }
        fields.accept(&["ple.image_token_id"]);
        let [tokens, heads] = heads(fields, ["ple.ngram_size", "ple.heads_per_ngram"], [None; 2])?;
        let (multipliers, ranges) = NgramHash::listed(fields, tokens, heads)?;
        Ok(Some(Self {
            layers,
            tokens,
            heads,
            head_dim: fields
                .required_count("embedding_length_per_layer_input", MAX_WIDTH / heads)?,
            taps: fields.required_count("ple.conv_kernel", MAX_WIDTH)?,
            filler: end_token(fields, "ple.eos_token_id")?,
            constants: Constants::Listed(multipliers, ranges),
        }))
    }

    fn convolution(&self, channels: usize) -> ConvolutionShape {
        ConvolutionShape { channels, taps: self.taps, dilation: self.tokens }
    }

    /// For a residual of so many values, and recurrent layers of this shape.
    pub fn check(&self, fields: &Fields, residual: usize, page: DeltaShape) -> Result<()> {
        Convolution::check(fields, self.convolution(residual), page)
    }

    /// What a layer adds to the residual before anything else, if it has a table.
    pub fn load(
        &self,
        loader: &mut Loader,
        layer: usize,
        streams: usize,
        page: DeltaShape,
    ) -> Result<Option<Layer>> {
        let Ok(table) = self.layers.binary_search(&layer) else { return Ok(None) };
        let table = self.table(loader, table)?;
        let memory = NgramMemory::load(loader, &NAMES, table, streams)?;
        let norm = StreamNorm::load(loader, CONVOLUTION_NORM, streams, 1.0)?;
        let shape = self.convolution(streams * loader.config.hidden);
        let convolution = Convolution::load(loader, CONVOLUTION, shape, page)?;
        Ok(Some(Box::new(move |pass| {
            let (recalled, convolved) = (memory.forward(pass)?, INTERMEDIATE[1]);
            norm.forward(pass, recalled, convolved);
            convolution.forward(pass, convolved, [KEYS, VALUES]);
            pass.add(recalled, convolved);
            pass.add(RESIDUAL, recalled);
            Ok(())
        })))
    }

    fn table(&self, loader: &mut Loader, index: usize) -> Result<StoredTable> {
        let (shards, hash) = (self.shards(loader)?, self.hash(index, loader.config.vocab));
        let rows: usize = shards.iter().map(|shard| shard.rows).sum();
        let needed = hash.heads.iter().map(|head| head.end).fold(0, usize::max);
        if rows < needed {
            return Err(loader.problem(format_args!(
                "an n-gram table has {rows} rows, but the model's config implies {needed}"
            )));
        }
        // transformers prefers what a folder holds to what its config implies.
        let mut constants = [None; 3];
        for (at, len) in [self.tokens, self.heads, self.heads].into_iter().enumerate() {
            constants[at] =
                loader.long_integers([&format!("ple.ple_embedding.{}", CONSTANTS[at]), ""], len)?;
        }
        Ok(StoredTable { shards, hash, constants })
    }

    fn shards(&self, loader: &mut Loader) -> Result<Vec<Tensor>> {
        let take = |loader: &mut Loader, name: Name| {
            let rows = loader
                .shape(name)
                .first()
                .map_or(1, |&rows| rows.clamp(1, NgramHash::MOST_ROWS as u64));
            loader.tensor(name, &[rows as usize, self.head_dim])
        };
        if loader.format == Format::Gguf {
            return Ok(vec![loader.outside_layers(|loader| take(loader, GGUF_TABLE))?]);
        }
        let name = |stem: &str, number: usize| format!("{TABLE}.{stem}{number}.weight");
        let Some(stem) = SHARD_STEMS.into_iter().find(|stem| loader.has([&name(stem, 0), ""]))
        else {
            return Ok(vec![take(loader, [&format!("{TABLE}.weight"), ""])?]);
        };
        if stem == SHARD_STEMS[1] {
            // Some converters leave the scale of an FP8 table that they have requantised.
            loader.discard([&format!("{TABLE}.weight_scale"), ""]);
        }
        let mut shards = Vec::new();
        while loader.has([&name(stem, shards.len()), ""]) {
            shards.push(take(loader, [&name(stem, shards.len()), ""])?);
        }
        Ok(shards)
    }

    fn hash(&self, table: usize, vocab: usize) -> NgramHash {
        let (multipliers, heads) = match self.constants {
            Constants::Listed(ref multipliers, ref heads) => (multipliers.clone(), heads.clone()),
            Constants::Derived { seed, least_rows } => {
                let heads =
                    NgramHash::prime_ranges(least_rows, table * self.heads).take(self.heads);
                let seed = seed.wrapping_add(10_007 * table as u64);
                (odd_multipliers(seed, vocab).take(self.tokens).collect(), heads.collect())
            }
        };
        NgramHash {
            multipliers,
            heads,
            filler: self.filler,
            filler_hides_earlier: true,
            classes: None,
        }
    }
}

/// From SplitMix64, and small enough that no product with a token overflows.
fn odd_multipliers(seed: u64, vocab: usize) -> impl Iterator<Item = i64> {
    let halves = (i64::MAX as u64 / vocab as u64 / 2).max(1);
    (2..).map(move |step: u64| {
        let state = seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (2 * ((mixed ^ mixed >> 31) % halves) + 1) as i64
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These are what transformers derives for Flash-Next.
    #[test]
    fn the_published_settings_give_the_published_constants() {
        let constants = Constants::Derived { seed: 1234, least_rows: 20_000_000 };
        let (layers, filler) = (vec![1], 248_044);
        let ngrams =
            NgramLayers { layers, tokens: 3, heads: 16, head_dim: 160, taps: 4, filler, constants };
        let NgramHash { multipliers, heads, .. } = ngrams.hash(0, 248_320);
        assert_eq!(multipliers, [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]);
        assert_eq!(
            [heads[0].clone(), heads[15].clone()],
            [0..20_000_003, 300_001_275..320_001_446]
        );
    }
}
