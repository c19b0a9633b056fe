//! The tokenizers of Qwen3.5, gpt-oss, MiniMax, Kimi and Gemma, against their own libraries' ids.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::*;

#[derive(Deserialize)]
struct Case {
    text: String,
    /// By GGUF's name for the tokenizer.
    ids: BTreeMap<String, Vec<TokenId>>,
}

fn folder_of(name: &str) -> PathBuf {
    queuellm_base::in_checkout("integration/fixtures/tokenizers").join(name)
}

#[track_caller]
fn assert_encodes_as(tokenizer: &Tokenizer, folder: &str, reference: &str, bos: &[TokenId]) {
    let cases = fs::read_to_string(folder_of(folder).join("cases.jsonl")).unwrap();
    assert!(cases.lines().count() > 30);
    for line in cases.lines() {
        let Case { text, ids } = serde_json::from_str(line).unwrap();
        let expected = [bos, &ids[reference]].concat();
        assert_eq!(tokenizer.encode_raw(&text).unwrap(), expected, "{reference}: {text:?}");
    }
}

/// A folder's vocabulary and merges, as the keys of a GGUF.
fn as_gguf(folder: &str, keys: &[(&str, GgufValue)]) -> Tokenizer {
    let file = fs::read(folder_of(folder).join("tokenizer.json")).unwrap();
    let model = serde_json::from_slice::<Value>(&file).unwrap()["model"].take();
    let ids: BTreeMap<String, TokenId> = serde_json::from_value(model["vocab"].clone()).unwrap();
    let mut tokens = Vec::from_iter(ids.keys().cloned());
    tokens.sort_by_key(|token| ids[token]);
    let merges: Vec<[String; 2]> = serde_json::from_value(model["merges"].clone()).unwrap();
    let merges = merges.iter().map(|pair| pair.join(" ")).collect();
    let lists = [("tokens", GgufValue::Texts(tokens)), ("merges", GgufValue::Texts(merges))];
    let all = lists.into_iter().chain(keys.iter().cloned());
    let metadata = all.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect();
    Tokenizer::load(TextSource::Gguf(metadata)).unwrap()
}

fn text(text: &str) -> GgufValue {
    GgufValue::Text(text.into())
}

fn kimi_folder(class: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let name = "tiktoken.model";
    fs::copy(folder_of("byte-level").join(name), folder.path().join(name)).unwrap();
    let config = json!({
        "tokenizer_class": class,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {
            "600": {"content": "[BOS]", "special": true},
            "601": {"content": "[EOS]", "special": true},
            "602": {"content": "<|im_end|>", "special": true},
            "604": {"content": "<think>", "special": false},
        },
    });
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    folder
}

#[test]
fn each_byte_level_pre_tokenizer_of_a_gguf_matches_its_reference() {
    for pre in ["qwen35", "gpt-4o", "minimax-m2", "kimi-k2"] {
        let tokenizer = as_gguf("byte-level", &[("model", text("gpt2")), ("pre", text(pre))]);
        assert_encodes_as(&tokenizer, "byte-level", pre, &[]);
    }
    assert_encodes_as(&load(folder_of("byte-level")).unwrap(), "byte-level", "qwen35", &[]);
}

#[test]
fn a_tiktoken_model_matches_tiktoken() {
    let tokenizer = load(kimi_folder("TikTokenTokenizer")).unwrap();
    assert_encodes_as(&tokenizer, "byte-level", "kimi-k2", &[]);
    let controls = tokenizer.encode_raw("[BOS]<|reserved_token_603|><think>").unwrap();
    assert_eq!(controls, [600, 603, 604]);
    assert_eq!((tokenizer.end_tokens(), tokenizer.vocab_size()), (&[601, 602][..], 856));
}

#[test]
fn a_bad_tiktoken_model_is_refused_with_its_cause() {
    let error = |folder: &TempDir| load(folder).err().unwrap().to_string();
    assert!(error(&kimi_folder("Other")).contains(r#"tokenizer_class is "Other""#));
    for (content, cause) in [
        ("IQ== 0\n!? 1\n", "line 2 is not"),
        ("IQ== 4000000000\n", "far beyond"),
        ("IQ== 0\n", "no token for the byte 0x00"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ] {
        let folder = kimi_folder("TikTokenTokenizer");
        fs::write(folder.path().join("tiktoken.model"), content).unwrap();
        let error = error(&folder);
        assert!(error.contains("tiktoken.model") && error.contains(cause), "{error}");
    }
}

#[test]
fn gemma_matches_transformers_without_the_general_pipeline() {
    // The general pipeline would refuse to load in no memory.
    let source = TextSource::Folder(folder_of("gemma"));
    let folder = Tokenizer::load_within(source, &ChatFormats::default(), 0).unwrap();
    assert_encodes_as(&folder, "gemma", "gemma4", &[]);

    // Some files say that they take no BOS, but the model needs it.
    let bos = [("bos_token_id", GgufValue::Int(2)), ("add_bos_token", GgufValue::Bool(false))];
    let gguf = as_gguf("gemma", &[&bos[..], &[("model", text("gemma4"))]].concat());
    assert_encodes_as(&gguf, "gemma", "gemma4", &[2]);
    assert!(!gguf.adds_leading_space());
}

#[test]
fn a_token_with_a_space_inside_does_not_make_a_text_one_word() {
    let tokenizer = load(folder_of("gemma")).unwrap();
    assert_eq!(tokenizer.encode_raw("> </").unwrap().len(), 1);
    let word = format!(" {}", "x".repeat(1023));
    let each = tokenizer.encode_raw(&word).unwrap().len();
    assert_eq!(tokenizer.encode_raw(&word.repeat(1025)).unwrap().len(), 1025 * each);
}

#[test]
fn a_wrapped_config_names_end_tokens_too() {
    let folder =
        edited("llama", "config.json", |json| json["text_config"] = json!({"eos_token_id": [7]}));
    assert!(load(folder).unwrap().end_tokens().contains(&7));
}
