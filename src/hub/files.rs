//! Which of a repository's files make up a model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use queuellm_base::error::Result;
use queuellm_base::model_name::without_shard;
use queuellm_formats::fields::read_json;
use queuellm_formats::locate::{gguf_model_stem, is_draft_head, type_in};
use queuellm_formats::safetensors::{CONFIG, INDEX, Index, MAX_INDEX_BYTES, SINGLE};

/// Any one will do. The first is preferred.
pub const TOKENIZERS: [&str; 3] = ["tokenizer.json", "tokenizer.model", "tiktoken.model"];
/// A safetensors model runs without these, but wrongly if its repository has them.
pub const OPTIONAL: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

pub fn is_safetensors_model(paths: &[&str]) -> bool {
    paths.contains(&CONFIG) && (paths.contains(&SINGLE) || paths.contains(&INDEX))
}

/// The weights of a safetensors model. If `paths` has an index, it must be in `snapshot`.
pub fn safetensors_weights(snapshot: &Path, paths: &[&str]) -> Result<BTreeSet<String>> {
    if paths.contains(&SINGLE) {
        return Ok([SINGLE.to_owned()].into());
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
    /// The same model is also there in fewer files.
    is_copy: bool,
}

/// The GGUF models whose every shard is among `paths`.
pub fn quants<'a>(paths: &[&'a str]) -> Vec<Quant<'a>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &path in paths {
        if let Some(stem) = gguf_model_stem(path) {
            groups.entry(without_shard(stem).unwrap_or((stem, 1))).or_default().push(path);
        }
    }
    groups.retain(|&(_, count), shards| shards.len() == count);
    let keys: Vec<_> = groups.keys().copied().collect();
    let is_copy = |&(stem, count): &(&str, usize)| {
        keys.iter().any(|&(other, fewer)| fewer < count && is_same_model(other, stem))
    };
    let stems: Vec<_> = keys.iter().filter(|key| !is_copy(key)).map(|&(stem, _)| stem).collect();
    let describe = |(key, mut shards): ((&'a str, usize), Vec<&'a str>)| {
        shards.sort_unstable();
        let is_unique =
            |ty: &&str| stems.iter().filter(|other| type_in(other) == Some(ty)).count() == 1;
        let (stem, is_copy) = (key.0, is_copy(&key));
        Quant { label: type_in(stem).filter(is_unique).unwrap_or(stem), shards, stem, is_copy }
    };
    groups.into_iter().map(describe).collect()
}

/// Shards have the name of the whole file, and lie beside it or in a folder beside it.
fn is_same_model(whole: &str, split: &str) -> bool {
    let (whole, split) = (Path::new(whole), Path::new(split));
    whole.file_name() == split.file_name() && whole.parent().is_some_and(|it| split.starts_with(it))
}

/// Each model once, however many forms it is published in.
pub fn distinct<'q, 'a>(quants: &'q [Quant<'a>]) -> impl Iterator<Item = &'q Quant<'a>> {
    quants.iter().filter(|quant| !quant.is_copy)
}

/// The one that `wanted` names, by type or by file name. With no name, the only one.
pub fn choose<'q, 'a>(quants: &'q [Quant<'a>], wanted: Option<&str>) -> Option<&'q Quant<'a>> {
    let only = |accept: &dyn Fn(&Quant) -> bool| {
        // A draft head is meant only if no model answers to the name.
        let has_model = quants.iter().any(|quant| accept(quant) && !is_draft_head(quant.stem));
        let accepted = || {
            quants.iter().filter(|quant| accept(quant) && is_draft_head(quant.stem) != has_model)
        };
        let has_original = accepted().any(|quant| !quant.is_copy);
        let mut best = accepted().filter(|quant| quant.is_copy != has_original);
        best.next().filter(|_| best.next().is_none())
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

#[test]
fn a_model_that_is_both_whole_and_split_is_one_choice() {
    let quants = quants(&[
        "m-q4_k_m-00001-of-00002.gguf",
        "m-q4_k_m-00002-of-00002.gguf",
        "m-q4_k_m.gguf",
        "Q8_0/m-q8_0-00001-of-00002.gguf",
        "Q8_0/m-q8_0-00002-of-00002.gguf",
        "m-q8_0.gguf",
        "base/m-q2_k.gguf",
        "chat/m-q2_k-00001-of-00002.gguf",
        "chat/m-q2_k-00002-of-00002.gguf",
    ]);
    let labels: Vec<_> = distinct(&quants).map(|quant| quant.label).collect();
    assert_eq!(labels, ["base/m-q2_k", "chat/m-q2_k", "q4_k_m", "q8_0"]);
    let first = |wanted| choose(&quants, Some(wanted)).map(|quant| quant.shards[0]);
    assert_eq!(first("Q4_K_M"), Some("m-q4_k_m.gguf"));
    assert_eq!(first("Q8_0"), Some("m-q8_0.gguf"));
    assert_eq!(first("m-q4_k_m-00001-of-00002.gguf"), Some("m-q4_k_m-00001-of-00002.gguf"));
    assert_eq!(first("Q2_K"), None);
}

#[test]
fn a_draft_head_is_chosen_only_by_its_own_name() {
    let quants = quants(&["m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf"]);
    let first = |wanted| choose(&quants, wanted).map(|quant| quant.shards[0]);
    assert_eq!([first(None), first(Some("Q8_0"))], [Some("m-Q8_0.gguf"); 2]);
    assert_eq!(first(Some("mtp-m-Q8_0")), Some("MTP/mtp-m-Q8_0.gguf"));
}
