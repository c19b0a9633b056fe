//! DeepSeek-V4.1's n-gram layers, which it calls Engram: their settings, their hashes and their tensors.

use std::ops::Range;
use std::sync::Arc;

use super::{layer_list, numpy_random};
use crate::config::{MAX_WIDTH, ModelConfig};
use crate::layers::WEIGHTED_ADDITION;
use crate::loader::{Loader, Name};
use crate::ngram::{NgramHash, StoredTable};
use crate::pass::{INDEX, INTERMEDIATE, KEYS, Layer, RESIDUAL, VALUES};
use queuellm_backend::{Activation, Weighing};
use queuellm_base::error::Result;
use queuellm_formats::metadata::Value;
use queuellm_formats::{Fields, Format, TextSource};

const TABLE: Name = ["engram.embed.weight", ""];
/// A GGUF has the rows of all tables in one tensor, outside the layers.
const GGUF_TABLES: Name = ["", "per_layer_token_embd.weight"];
/// A key for each stream, and then the value.
const PROJECTION: Name = ["engram.wkv.weight", "engram_kv.weight"];
/// A stream and its key are weighted value by value. A GGUF has the product of both weights.
const QUERY_WEIGHTS: Name = ["engram.q_weight", "engram_gate.weight"];
const KEY_WEIGHTS: Name = ["engram.k_weight", ""];
const GGUF_CLASSES: &str = "deepseek41.engram.token_map";
const CLASS_COUNT: &str = "engram_compressed_vocab_size";

pub struct Engrams {
    layers: Vec<usize>,
    /// The longest n-gram.
    tokens: usize,
    head_dim: usize,
    /// Stands for the tokens before a sequence's start.
    filler: u32,
    /// Each head's rows, table after table, as if the tables were one.
    heads: Vec<Range<usize>>,
    /// Those of each table in turn. A folder implies them.
    multipliers: Option<Vec<i64>>,
    /// How many classes of tokens a folder says there are.
    classes: Option<usize>,
}

impl Engrams {
    /// The keys are those of the layers, the longest n-gram, the heads of each length, their width and
    /// the filler. It returns the number of all tables' heads, which it leaves to the caller.
    fn read(
        fields: &Fields,
        config: &ModelConfig,
        keys: [&str; 5],
    ) -> Result<Option<(Self, usize)>> {
        let layers = layer_list(fields, keys[0], config.layers)?;
        match layers.len() {
            0 => return Ok(None),
            1..=NgramHash::MOST_TABLES => {}
            _ => {
                let why = format!("but at most {} layers may have a table", NgramHash::MOST_TABLES);
                return Err(fields.refuse(keys[0], &why));
            }
        }
        let tokens = fields.required_count(keys[1], NgramHash::MOST_TOKENS)?;
        if tokens < 2 {
            return Err(fields.refuse(keys[1], "but an n-gram has at least 2 tokens"));
        }
        let heads =
            (tokens - 1) * fields.required_count(keys[2], NgramHash::MOST_HEADS / (tokens - 1))?;
        let head_dim = fields.required_count(keys[3], MAX_WIDTH / heads)?;
        let filler =
            fields.whole(keys[4], config.vocab - 1)?.ok_or_else(|| fields.missing(keys[4]))?;
        let (all_heads, filler) = (layers.len() * heads, filler as u32);
        let (heads, multipliers, classes) = Default::default();
        Ok(Some((
            Self { layers, tokens, head_dim, filler, heads, multipliers, classes },
            all_heads,
        )))
    }

    pub fn from_transformers(fields: &Fields, config: &ModelConfig) -> Result<Option<Self>> {
        let keys = [
            "engram_layer_ids",
            "engram_max_ngram_size",
            "engram_n_heads",
            "engram_head_dim",
            "engram_pad_token_id",
        ];
        let Some((common, heads)) = Self::read(fields, config, keys)? else { return Ok(None) };
        let least_rows = fields.required_count("engram_vocab_size", NgramHash::MOST_HEAD_ROWS)?;
        Ok(Some(Self {
            heads: NgramHash::prime_ranges(least_rows, 0).take(heads).collect(),
            classes: fields.count(CLASS_COUNT, config.vocab)?,
            ..common
        }))
    }

    pub fn from_gguf(fields: &Fields, config: &ModelConfig) -> Result<Option<Self>> {
        let keys = [
            "ple.layers",
            "ple.ngram_size",
            "ple.heads_per_ngram",
            "embedding_length_per_layer_input",
            "engram.pad_token_id",
        ];
        let Some((common, heads)) = Self::read(fields, config, keys)? else { return Ok(None) };
        // It is too long for a setting, and is read with the tables.
        fields.accept(&["engram.token_map"]);
        let (multipliers, heads) =
            NgramHash::listed(fields, common.layers.len() * common.tokens, heads)?;
        Ok(Some(Self { heads, multipliers: Some(multipliers), ..common }))
    }

    /// Each token's class, and how many classes there are.
    fn classes(&self, loader: &Loader) -> Result<(Arc<[u32]>, usize)> {
        let vocab = loader.config.vocab;
        let classes = match loader.text {
            TextSource::Gguf(metadata) => {
                let class =
                    |&class: &i64| u32::try_from(class).ok().filter(|&it| (it as usize) < vocab);
                let listed = match metadata.get(GGUF_CLASSES) {
                    Some(Value::Ints(list)) if list.len() == vocab => {
                        list.iter().map(class).collect()
                    }
                    _ => None,
                };
                let wanted =
                    format!("`{GGUF_CLASSES}` must be {vocab} whole numbers below {vocab}");
                listed.ok_or_else(|| loader.problem(wanted))?
            }
            folder => queuellm_text::token_classes(folder, vocab)?,
        };
        let count = classes.iter().max().map_or(0, |&last| last as usize + 1);
        match self.classes.filter(|&stated| stated != count) {
            Some(stated) => Err(loader.problem(format_args!(
                "`{CLASS_COUNT}` is {stated}, but the tokenizer has {count} classes of tokens, so it \
                 is not the one that the n-gram tables were made for"
            ))),
            None => Ok((classes.into(), count)),
        }
    }

    /// Each table, with its layer.
    pub fn tables(&self, loader: &mut Loader) -> Result<Vec<(usize, StoredTable)>> {
        let (classes, class_count) = self.classes(loader)?;
        let mut joined = None;
        if loader.format == Format::Gguf {
            let needed = self.heads.iter().map(|head| head.end).fold(0, usize::max);
            let stated = loader.shape(GGUF_TABLES).first().map_or(0, |&rows| rows as usize);
            joined = Some(loader.tensor(GGUF_TABLES, &[stated.max(needed), self.head_dim])?);
        }
        let heads = self.heads.chunks(self.heads.len() / self.layers.len());
        let tables = self.layers.iter().zip(heads).enumerate().map(|(index, (&layer, heads))| {
            let start = heads.iter().map(|head| head.start).fold(usize::MAX, usize::min);
            let end = heads.iter().map(|head| head.end).fold(0, usize::max);
            let rows = match joined {
                Some(joined) => joined.slice(start..end),
                None => {
                    loader.in_layer(layer, |it| it.tensor(TABLE, &[end - start, self.head_dim]))?
                }
            };
            let hash = NgramHash {
                multipliers: match &self.multipliers {
                    Some(listed) => listed[index * self.tokens..][..self.tokens].to_vec(),
                    None => odd_multipliers(layer, class_count).take(self.tokens).collect(),
                },
                heads: heads.iter().map(|head| head.start - start..head.end - start).collect(),
                filler: self.filler,
                filler_hides_earlier: false,
                classes: Some(Arc::clone(&classes)),
            };
            Ok((layer, StoredTable { shards: vec![rows], hash, constants: [None; 3] }))
        });
        tables.collect()
    }
}

/// Small enough that no product with a class overflows.
fn odd_multipliers(layer: usize, classes: usize) -> impl Iterator<Item = i64> {
    let halves = i64::MAX as u64 / classes as u64 / 2;
    numpy_random::integers(10_007 * layer as u32, halves).map(|half| 2 * half as i64 + 1)
}

/// Gives each stream as much of the recalled value as it agrees with its key. It leaves
/// [`crate::pass::STREAM_WEIGHTS`] alone, since the next block reads by those.
pub fn load(loader: &mut Loader, table: StoredTable, streams: usize) -> Result<Layer> {
    let hidden = loader.config.hidden;
    let both = loader.tensor(PROJECTION, &[(streams + 1) * hidden, table.width()])?;
    let parts = [0..streams * hidden, streams * hidden..both.rows];
    let [keys, value] = parts.map(|rows| loader.weight(both.slice(rows)));
    let mut weights = vec![loader.joined_vectors(QUERY_WEIGHTS, [streams, hidden])?];
    if loader.is_named(KEY_WEIGHTS) {
        weights.push(loader.joined_vectors(KEY_WEIGHTS, [streams, hidden])?);
    }
    loader.scale(weights[0], (hidden as f32).sqrt().recip());
    let (table, norm) = (loader.ngrams(table), loader.unweighted_norm(hidden));
    Ok(Box::new(move |pass| {
        let ([terms, normed_keys], shares) = (INTERMEDIATE, INDEX[2]);
        pass.look_up(table, KEYS)?;
        pass.project(KEYS, &[(keys, terms), (value, VALUES)])?;
        pass.norm(terms, norm, normed_keys);
        pass.norm(RESIDUAL, norm, terms);
        pass.gate(terms, Activation::Identity, Some(normed_keys));
        weights.iter().for_each(|&weights| pass.multiply(terms, weights));
        pass.weigh_streams(terms, streams, Weighing::SigmoidOfRoot, shares);
        pass.add_to_streams(RESIDUAL, VALUES, shares, WEIGHTED_ADDITION);
        Ok(())
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The multipliers are NumPy's, and the sizes those of the published tables.
    #[test]
    fn the_published_settings_give_the_published_constants() {
        let multipliers = |layer| Vec::from_iter(odd_multipliers(layer, 99_092).take(4));
        assert_eq!(
            multipliers(1),
            [76_632_096_046_245, 4_839_876_093_313, 35_959_672_319_349, 73_987_337_458_391]
        );
        assert_eq!(
            multipliers(14),
            [67_716_810_739_261, 51_510_806_800_915, 30_921_347_202_721, 82_619_226_485_591]
        );
        let heads = Vec::from_iter(NgramHash::prime_ranges(16_000_000, 0).take(48));
        assert_eq!([heads[23].end, heads[47].end - heads[24].start], [384_006_168, 384_016_682]);
    }
}
