//! Tokenizers whose files omit their pre-tokenizer, or have a wrong one.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use super::{pre_tokenizers, published};
use crate::{TokenId, Tokenizer};
use queuellm_base::error::Result;
use queuellm_formats::metadata::Value;
use queuellm_formats::{Checkpoint, TextSource};

const TEXT: &str = "'The' other,\n\nShe'll 12345 WheThe";

fn fixture(name: &str) -> PathBuf {
    queuellm_base::in_checkout("integration/fixtures/models").join(name)
}

/// `llama3.gguf`, with these tokens added and this name for its pre-tokenizer.
fn gguf(tokens: &[(TokenId, &str)], pre: Option<&str>) -> Result<Tokenizer> {
    let TextSource::Gguf(mut metadata) = Checkpoint::open(&fixture("llama3.gguf"))?.1 else {
        panic!("it is a GGUF file")
    };
    for key in ["pre", "add_bos_token"] {
        metadata.remove(&format!("tokenizer.ggml.{key}"));
    }
    metadata.extend(pre.map(|name| ("tokenizer.ggml.pre".into(), Value::Text(name.into()))));
    for &(id, text) in tokens {
        let id = id as usize;
        if let Some(Value::Texts(spellings)) = metadata.get_mut("tokenizer.ggml.tokens") {
            spellings.resize(id, String::new());
            spellings.push(text.replace(' ', "Ġ"));
        }
        if let Some(Value::Ints(types)) = metadata.get_mut("tokenizer.ggml.token_type") {
            types.resize(id + 1, 1);
        }
    }
    Tokenizer::load(TextSource::Gguf(metadata))
}

#[test]
fn a_known_vocabulary_supplies_its_pre_tokenizer_and_bos() {
    let llama3 = [(15998, " brush"), (63998, "Suit"), (127988, " paramet")];
    let expected = Tokenizer::load(TextSource::Folder(fixture("llama3"))).unwrap().encode_raw(TEXT);
    for pre in [None, Some("default")] {
        let tokenizer = gguf(&llama3, pre).unwrap();
        assert_eq!(tokenizer.encode_raw(TEXT), expected);
        assert_eq!(tokenizer.correction(), Some("llama-bpe"));
    }
    let named = gguf(&llama3, Some("gpt-2")).unwrap();
    assert_ne!(named.encode_raw(TEXT), expected);
    assert_eq!(named.correction(), None);

    let error = gguf(&llama3[..2], None).err().unwrap().to_string();
    assert!(error.contains("tokenizer.ggml.pre is missing"), "{error}");
    assert_eq!(gguf(&[], Some("default")).unwrap().encode_raw(TEXT), named.encode_raw(TEXT));
}

#[test]
fn every_known_vocabulary_has_rules() {
    for known in published::ALL {
        let tokenizer = gguf(&known.landmarks, None).unwrap();
        let is_corrected = known.pre_tokenizer != "gpt-2";
        assert_eq!(tokenizer.correction(), is_corrected.then_some(known.pre_tokenizer));
    }
}

#[test]
fn mistrals_vocabulary_gets_its_own_pattern_in_place_of_llamas() {
    let folder = tempfile::tempdir().unwrap();
    let (source, path) = (fixture("llama3/tokenizer.json"), folder.path().join("tokenizer.json"));
    let mut file: serde_json::Value = serde_json::from_slice(&fs::read(source).unwrap()).unwrap();
    for (id, text) in published::TEKKEN.landmarks {
        file["model"]["vocab"][text.replace(' ', "Ġ")] = json!(id);
    }
    let mut with_pattern = |pattern: &str| {
        file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = json!(pattern);
        fs::write(&path, file.to_string()).unwrap();
        let ours = Tokenizer::load(TextSource::Folder(folder.path().into())).unwrap();
        let as_written = tokenizers::Tokenizer::from_file(&path).unwrap().encode(TEXT, false);
        let tokens = ours.encode_raw(TEXT).unwrap()[1..].to_vec();
        (tokens, ours.correction(), as_written.unwrap().get_ids().to_vec())
    };
    let (_, correction, right) = with_pattern(pre_tokenizers::TEKKEN);
    assert_eq!(correction, None);
    let (tokens, correction, wrong) = with_pattern(pre_tokenizers::LLAMA3);
    assert_ne!(wrong, right);
    assert_eq!((tokens, correction), (right, Some("tekken")));
}
