//! Models that say what a test tells them to: each token decides the next.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{copy_model, edit_json, read_json};

const HIDDEN: usize = 32;
const VOCAB: usize = 448;

/// `thinker` with this chat template and these added tokens, of which the first two replace its
/// reasoning tags. In each chain, a token is followed by the next; any other is followed by `z`. Of
/// a token's successors the first wins narrowly, so a presence penalty lets the second take its turn.
/// Tokens are spelled as in `tokenizer.json`.
pub fn scripted_model<const N: usize>(
    template: &str,
    added: [&str; N],
    chains: &[&[&str]],
) -> TempDir {
    let folder = copy_model("thinker");
    let file = |name: &str| folder.path().join(name);
    edit_json(&file("tokenizer_config.json"), |config| config["chat_template"] = json!(template));
    edit_json(&file("tokenizer.json"), |tokenizer| {
        tokenizer["added_tokens"][3]["content"] = json!(added[0]);
        tokenizer["added_tokens"][4]["content"] = json!(added[1]);
    });
    add_tokens(folder.path(), &added[2..]);
    let tokenizer = read_json(&file("tokenizer.json"));
    let id = |spelling: &str| {
        let added = tokenizer["added_tokens"].as_array().unwrap();
        let added = added.iter().find(|token| token["content"] == spelling);
        let id = added.map_or(&tokenizer["model"]["vocab"][spelling], |token| &token["id"]);
        id.as_u64().expect(spelling) as usize
    };

    // The layer adds nothing, so the head sees the embedding, which is one of 32 directions.
    let (mut embedding, mut head) = (vec![0f32; VOCAB * HIDDEN], vec![0f32; VOCAB * HIDDEN]);
    embedding.chunks_mut(HIDDEN).for_each(|row| row[0] = 1.0);
    head[id("z") * HIDDEN] = 10.0;
    let mut directions = HashMap::new();
    for (index, pair) in (1..).zip(chains.iter().flat_map(|chain| chain.windows(2))) {
        let direction = *directions.entry(pair[0]).or_insert(index);
        embedding[id(pair[0]) * HIDDEN] = 0.0;
        embedding[id(pair[0]) * HIDDEN + direction] = 1.0;
        head[id(pair[1]) * HIDDEN + direction] = if direction == index { 10.0 } else { 9.9 };
    }
    let mut bytes = fs::read(file("model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    bytes[start..].fill(0);
    let norm = vec![1f32; HIDDEN];
    for (name, values) in
        [("model.embed_tokens", embedding), ("model.norm", norm), ("lm_head", head)]
    {
        let at =
            start + header[format!("{name}.weight")]["data_offsets"][0].as_u64().unwrap() as usize;
        let data = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        bytes[at..][..data.len()].copy_from_slice(&data);
    }
    fs::write(file("model.safetensors"), bytes).unwrap();
    folder
}

/// Turns some late tokens of a fixture's vocabulary into these added tokens. Words are not special.
pub fn add_tokens(folder: &Path, spellings: &[&str]) {
    edit_json(&folder.join("tokenizer.json"), |tokenizer| {
        let tokens = (VOCAB - 2 - spellings.len()..).zip(spellings).map(|(id, content)| {
            json!({"id": id, "content": content, "special": !content.starts_with(char::is_alphabetic)})
        });
        tokenizer["added_tokens"].as_array_mut().unwrap().extend(tokens);
    });
}
