//! Models that say what a test tells them to: each token decides the next.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{copy_model, edit_json, read_json};

const HIDDEN: usize = 32;
const VOCAB: usize = 448;

/// `thinker` with this chat template and these thinking marks. In each chain, a token is followed
/// by the next; any other is followed by `z`. Tokens are spelled as in `tokenizer.json`.
pub fn scripted_model(template: &str, marks: [&str; 2], chains: &[&[&str]]) -> TempDir {
    let folder = copy_model("thinker");
    let file = |name: &str| folder.path().join(name);
    edit_json(&file("tokenizer_config.json"), |config| config["chat_template"] = json!(template));
    edit_json(&file("tokenizer.json"), |tokenizer| {
        tokenizer["added_tokens"][3]["content"] = json!(marks[0]);
        tokenizer["added_tokens"][4]["content"] = json!(marks[1]);
    });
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
    for (direction, pair) in (1..).zip(chains.iter().flat_map(|chain| chain.windows(2))) {
        embedding[id(pair[0]) * HIDDEN..][..HIDDEN].swap(0, direction);
        head[id(pair[1]) * HIDDEN + direction] = 10.0;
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
