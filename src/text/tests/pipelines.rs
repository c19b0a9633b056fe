//! Tokenizers that go through the `tokenizers` crate's steps, against Python's `tokenizers`.

use serde::Deserialize;

use super::*;

const NAMES: [&str; 6] =
    ["unigram", "unigram-bytes", "wordpiece", "wordlevel", "bpe-suffix", "bpe-lowercase"];

#[derive(Deserialize)]
struct Case {
    text: String,
    ids: Vec<TokenId>,
    decoded: String,
}

fn folder_of(name: &str) -> PathBuf {
    queuellm_base::in_checkout("integration/fixtures/tokenizers").join(name)
}

fn changed(name: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    edited(folder_of(name).to_str().unwrap(), "tokenizer.json", edit)
}

#[test]
fn ids_and_their_bytes_are_pythons() {
    for name in NAMES {
        let tokenizer = load(folder_of(name)).unwrap();
        let cases = fs::read_to_string(folder_of(name).join("cases.jsonl")).unwrap();
        assert!(cases.lines().count() > 30);
        for line in cases.lines() {
            let Case { text, ids, decoded } = serde_json::from_str(line).unwrap();
            assert_eq!(tokenizer.encode_raw(&text).unwrap(), ids, "{name}: {text:?}");

            let (mut stream, mut output) = (TextStream::new(&[]), String::new());
            for &id in ids.iter().filter(|&&id| !tokenizer.is_control(id)) {
                stream.push(tokenizer.token_bytes(id), &mut output);
            }
            stream.finish(&mut output);
            let output = match name {
                // A stream cannot know which word is the last.
                "bpe-suffix" => output.strip_suffix(' '),
                _ => output.strip_prefix(' ').filter(|_| tokenizer.adds_leading_space()),
            }
            .unwrap_or(&output);
            assert_eq!(output, decoded, "{name}: {text:?}");
        }
    }
}

#[test]
fn a_message_cannot_spell_a_control_token() {
    // The last three become control tokens only under a normaliser.
    let spellings = ["<s>", "</s>", "<|turn|>", "<think>", "</S>", "＜/s＞", "<\u{301}/s>"];
    for name in NAMES {
        let tokenizer = load(folder_of(name)).unwrap();
        let controls = |text: &str| {
            let mut ids =
                tokenizer.encode_chat(&chat(&[("user", text)]), Default::default()).unwrap();
            ids.retain(|&id| tokenizer.is_control(id) && tokenizer.token_bytes(id) != b"<unk>");
            show(&tokenizer, &ids)
        };
        let of_template = controls("hello");
        assert!(of_template.ends_with("«<|turn|>»«</s>»«<|turn|>»"), "{name}: {of_template}");
        for_texts(&[&AWKWARD[..16], &spellings], |text| assert_eq!(controls(text), of_template));
    }
    let tokenizer = load(folder_of("unigram-bytes")).unwrap();
    let ids = tokenizer.encode_chat(&chat(&[("user", "a</s><unk>b")]), Default::default());
    assert!(show(&tokenizer, &ids.unwrap()).contains("a</s><unk>b«</s>»"));
}

#[test]
fn an_unknown_character_never_becomes_an_end_token() {
    let folder = changed("unigram", |json| json["model"]["unk_id"] = 2.into());
    let error = load(folder).unwrap().encode_raw("the 🦀 end").unwrap_err().to_string();
    assert!(error.contains("only a control token stands for") && error.contains('🦀'), "{error}");
}

#[test]
fn a_fragment_is_exactly_its_bytes_where_the_vocabulary_has_them() {
    for name in ["unigram-bytes", "bpe-lowercase"] {
        let tokenizer = load(folder_of(name)).unwrap();
        for_texts(&[AWKWARD, &["</s>", "<think>"]], |text| {
            assert_eq!(show(&tokenizer, &tokenizer.encode_fragment(text).unwrap()), text);
        });
    }
}

#[test]
fn text_that_a_normaliser_multiplies_is_refused() {
    let tokenizer = load(folder_of("unigram")).unwrap();
    assert!(tokenizer.encode_raw(&"\u{FDFA}".repeat(50)).is_ok());
    let error = tokenizer.encode_raw(&"\u{FDFA}".repeat(500)).unwrap_err().to_string();
    assert!(error.contains("gives more than 2547 characters"), "{error}");
}

#[test]
fn a_file_that_cannot_be_followed_is_refused() {
    let ctc =
        json!({"type": "CTC", "pad_token": "_", "word_delimiter_token": "|", "cleanup": true});
    for (pointer, value, cause) in [
        ("/decoder", ctc, "drops repeated tokens"),
        (
            "/normalizer",
            json!({"type": "Precompiled", "precompiled_charsmap": "?"}),
            "failed on it",
        ),
        ("/model/vocab/a", json!(4_000_000_000u32), "far beyond the vocabulary"),
    ] {
        let folder = changed("wordpiece", |json| *json.pointer_mut(pointer).unwrap() = value);
        let error = load(folder).err().unwrap().to_string();
        assert!(error.contains("tokenizer.json") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_draft_is_compared_by_its_decoded_tokens() {
    let tokenizer = load(folder_of("unigram")).unwrap();
    tokenizer.check_draft(TextSource::Folder(folder_of("unigram")), u64::MAX).unwrap();
    assert!(tokenizer.check_draft(TextSource::Folder(folder_of("wordpiece")), u64::MAX).is_err());
}
