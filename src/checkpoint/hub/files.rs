//! Which of a repository's files make up a model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::checkpoint::fields::read_json;
use crate::checkpoint::safetensors::{CONFIG, INDEX};
use crate::error::Result;

/// Either will do. The first is preferred.
pub const TOKENIZERS: [&str; 2] = ["tokenizer.json", "tokenizer.model"];
const WEIGHTS: &str = "model.safetensors";
const MAX_INDEX_BYTES: u64 = 32 << 20;

pub fn is_safetensors_model(paths: &[&str]) -> bool {
    paths.contains(&CONFIG) && (paths.contains(&WEIGHTS) || paths.contains(&INDEX))
}

/// The weights of a safetensors model. If `paths` has an index, it must be in `snapshot`.
pub fn safetensors_weights(snapshot: &Path, paths: &[&str]) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if paths.contains(&WEIGHTS) {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let index: Index = read_json(&snapshot.join(INDEX), MAX_INDEX_BYTES)?;
    Ok(index.weight_map.into_values().collect())
}

/// One GGUF model: a file, or the shards of one.
pub struct Quant<'a> {
    /// What follows the colon in an id.
    pub label: &'a str,
    pub shards: Vec<&'a str>,
    /// The path, without shard numbers or extension.
    stem: &'a str,
}

/// The GGUF models whose every shard is among `paths`.
pub fn quants<'a>(paths: &[&'a str]) -> Vec<Quant<'a>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &path in paths {
        // Vision projectors and importance matrices are GGUF files too.
        let is_companion =
            path.contains("mmproj") || path.contains("imatrix") && type_in(path).is_none();
        if let Some(stem) = path.strip_suffix(".gguf").filter(|_| !is_companion) {
            groups.entry(without_shard(stem).unwrap_or((stem, 1))).or_default().push(path);
        }
    }
    groups.retain(|&(_, count), shards| shards.len() == count);
    let stems: Vec<_> = groups.keys().map(|&(stem, _)| stem).collect();
    let describe = |((stem, _), mut shards): ((&'a str, usize), Vec<&'a str>)| {
        shards.sort_unstable();
        let is_unique =
            |ty: &&str| stems.iter().filter(|other| type_in(other) == Some(ty)).count() == 1;
        Quant { label: type_in(stem).filter(is_unique).unwrap_or(stem), shards, stem }
    };
    groups.into_iter().map(describe).collect()
}

/// The one that `wanted` names, by type or by file name. With no name, the only one.
pub fn choose<'q, 'a>(quants: &'q [Quant<'a>], wanted: Option<&str>) -> Option<&'q Quant<'a>> {
    let only = |accept: &dyn Fn(&Quant) -> bool| {
        let mut accepted = quants.iter().filter(|quant| accept(quant));
        accepted.next().filter(|_| accepted.next().is_none())
    };
    let Some(wanted) = wanted else { return only(&|_| true) };
    let ending = wanted.to_lowercase();
    let ends_with_it = |quant: &Quant| {
        let stem = quant.stem.to_lowercase();
        stem.strip_suffix(&ending).is_some_and(|start| start.ends_with(['-', '.', '_', '/']))
    };
    only(&|quant| {
        [quant.label, quant.stem, quant.shards[0]]
            .iter()
            .any(|name| name.eq_ignore_ascii_case(wanted))
    })
    .or_else(|| only(&ends_with_it))
}

/// `name-00002-of-00003` is one of three shards of `name`.
fn without_shard(stem: &str) -> Option<(&str, usize)> {
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (name, number) = rest.rsplit_once('-')?;
    number.parse::<usize>().ok().and(Some((name, count.parse().ok()?)))
}

/// The last part of a name that reads as a weight type, such as `Q4_K_M` or `bf16`.
fn type_in(name: &str) -> Option<&str> {
    name.rsplit(['-', '.', '/']).find(|part| {
        let letters = part.find(|letter: char| letter.is_ascii_digit()).map(|digit| &part[..digit]);
        let families = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP"];
        letters.is_some_and(|letters| {
            families.iter().any(|family| family.eq_ignore_ascii_case(letters))
        })
    })
}

#[test]
fn a_quantisation_is_chosen_by_type_or_name() {
    let quants = quants(&[
        "README.md",
        "m.imatrix.gguf",
        "mmproj-F16.gguf",
        "m-bf16.gguf",
        "m.Q4_K.gguf",
        "m-UD-Q4_K_XL.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "m-Q6_K-00001-of-00002.gguf",
        "a-Q2_K.gguf",
        "b-Q2_K.gguf",
    ]);
    let labels: Vec<_> = quants.iter().map(|quant| quant.label).collect();
    assert_eq!(labels, ["Q8_0", "a-Q2_K", "b-Q2_K", "Q4_K_XL", "bf16", "Q4_K"]);
    let first = |wanted| choose(&quants, wanted).map(|quant| quant.shards[0]);
    assert_eq!(first(Some("q8_0")), Some("Q8_0/m-Q8_0-00001-of-00002.gguf"));
    assert_eq!(first(Some("Q4_K")), Some("m.Q4_K.gguf"));
    assert_eq!(first(Some("UD-Q4_K_XL")), Some("m-UD-Q4_K_XL.gguf"));
    assert_eq!(first(Some("b-Q2_K.gguf")), Some("b-Q2_K.gguf"));
    for unclear in [None, Some("F16"), Some("Q2_K"), Some("Q6_K")] {
        assert_eq!(first(unclear), None);
    }
}
