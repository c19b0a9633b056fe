//! The tokenizer as a whole, against the `tokenizers` crate's own pipeline.

mod families;
mod pipelines;

use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use queuellm_base::error::Result;
use queuellm_formats::metadata::Value as GgufValue;
use queuellm_formats::{Checkpoint, TextSource};

/// Texts are random sequences of these.
const AWKWARD: &[&str] = &[
    " ",
    " ",
    "   ",
    "\n",
    "\r\n",
    "\t",
    "\u{a0}",
    "\u{3000}",
    "\0",
    "the",
    " the",
    "The",
    "ing",
    "e",
    "tt",
    "'s",
    "'LL",
    "1",
    "23456",
    "½",
    "...",
    "<",
    "|>",
    "[",
    "é",
    "e\u{301}",
    "한",
    "日本語",
    "🦀",
    "👩‍🚀",
    "▁",
    "Ġ",
    "<0x41>",
    "\u{FDD0}",
    "\u{FDD1}",
];
const CONTROLS: &[&str] =
    &["<|im_start|>", "<|im_end|>", "<|eot_id|>", "</s>", "[INST]", "<think>", "</think>"];

fn fixture(name: &str) -> PathBuf {
    queuellm_base::in_checkout("integration/fixtures/models").join(name)
}

fn load(folder: impl AsRef<Path>) -> Result<Tokenizer> {
    Tokenizer::load(TextSource::Folder(folder.as_ref().into()))
}

fn reference(folder: impl AsRef<Path>) -> impl Fn(&str) -> Vec<TokenId> {
    let tokenizer =
        tokenizers::Tokenizer::from_file(folder.as_ref().join("tokenizer.json")).unwrap();
    move |text| tokenizer.encode(text, false).unwrap().get_ids().to_vec()
}

/// A copy of a fixture, with one JSON file changed.
fn edited(name: &str, file: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let path = copy.path().join(file);
    let mut json = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut json);
    fs::write(path, json.to_string()).unwrap();
    copy
}

fn with_template(template: &str) -> TempDir {
    edited("thinker", "tokenizer_config.json", |json| json["chat_template"] = template.into())
}

fn for_texts(parts: &[&[&'static str]], check: impl Fn(&str)) {
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let texts = prop::collection::vec(prop::sample::select(parts.concat()), 0..14);
    let outcome = TestRunner::new(config).run(&texts, |parts| {
        check(&parts.concat());
        Ok(())
    });
    outcome.unwrap();
}

fn chat(turns: &[(&str, &str)]) -> Vec<Message> {
    turns.iter().map(|&(role, content)| Message::new(role, content)).collect()
}

/// The text of some tokens, with each control token in guillemets.
fn show(tokenizer: &Tokenizer, tokens: &[TokenId]) -> String {
    let spell = |&id: &TokenId| match tokenizer.is_control(id) {
        true => ["«".as_bytes(), tokenizer.token_bytes(id), "»".as_bytes()].concat(),
        false => tokenizer.token_bytes(id).to_vec(),
    };
    String::from_utf8(tokens.iter().flat_map(spell).collect()).unwrap()
}

fn assert_matches_reference(folder: impl AsRef<Path>, bos: &[TokenId]) {
    let (tokenizer, reference) = (load(&folder).unwrap(), reference(&folder));
    for_texts(&[AWKWARD, CONTROLS], |text| {
        assert_eq!(tokenizer.encode_raw(text).unwrap(), [bos, &reference(text)].concat());
    });
}

#[test]
fn raw_text_matches_the_reference() {
    for (name, bos) in [("llama", &[][..]), ("thinker", &[]), ("llama3", &[443]), ("mistral", &[1])]
    {
        assert_matches_reference(fixture(name), bos);
    }
}

#[test]
fn other_pipelines_match_the_reference() {
    let bytes = |space, regex| json!({"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": true, "use_regex": regex});
    let digits = json!({"type": "Digits", "individual_digits": true});
    let letters = json!({
        "type": "Split", "pattern": {"Regex": r" ?\p{L}+"}, "behavior": "Removed", "invert": true,
    });
    for steps in [
        json!([bytes(true, true)]),
        json!([digits, bytes(false, true)]),
        json!([letters, bytes(false, false)]),
    ] {
        let folder = edited("llama", "tokenizer.json", |json| {
            json["normalizer"] = json!({"type": "NFC"});
            json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
            json["added_tokens"][1]["lstrip"] = true.into();
            json["added_tokens"][2]["rstrip"] = true.into();
        });
        assert_matches_reference(folder, &[]);
    }
    let llama2 = edited("mistral", "tokenizer.json", |json| {
        json["pre_tokenizer"] = Value::Null;
        json["normalizer"] = json!({"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]});
    });
    assert_matches_reference(llama2, &[1]);
    let split = edited("mistral", "tokenizer.json", |json| {
        json["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
    });
    assert_matches_reference(split, &[1]);
}

#[test]
fn a_sentencepiece_model_alone_is_enough() {
    let folder = edited("mistral", "tokenizer.json", |_| {});
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    let (alone, full) = (load(&folder).unwrap(), load(fixture("mistral")).unwrap());
    for_texts(&[AWKWARD], |text| {
        let messages = chat(&[("user", text)]);
        assert_eq!(
            alone.encode_chat(&messages, ChatOptions::default()),
            full.encode_chat(&messages, ChatOptions::default())
        );
    });
    assert!(alone.adds_leading_space());
}

#[test]
fn a_gguf_tokenizer_matches_its_folder() {
    for name in ["llama3", "mistral"] {
        let source = || Checkpoint::open(&fixture(&format!("{name}.gguf"))).unwrap().1;
        let (gguf, folder) = (Tokenizer::load(source()).unwrap(), load(fixture(name)).unwrap());
        for_texts(&[AWKWARD, CONTROLS], |text| {
            let messages = chat(&[("user", text), ("assistant", text), ("user", "More")]);
            assert_eq!(
                gguf.encode_chat(&messages, ChatOptions::default()).unwrap(),
                folder.encode_chat(&messages, ChatOptions::default()).unwrap()
            );
            assert_eq!(gguf.encode_fragment(text), folder.encode_fragment(text));
        });
        assert_eq!(gguf.encode_raw("Hello"), folder.encode_raw("Hello"));
        assert_eq!(gguf.end_tokens(), folder.end_tokens());
        assert_eq!(folder.check_draft(source(), u64::MAX), Ok(()));
    }
}

#[test]
fn a_bad_gguf_tokenizer_is_refused_with_its_cause() {
    for (key, value, cause) in [
        ("pre", GgufValue::Text("novel".into()), r#""novel" is not supported (these are: default"#),
        ("model", GgufValue::Text("bert".into()), r#""bert" is not supported"#),
        ("token_type", GgufValue::Ints(vec![1]), "an integer for each token"),
        ("merges", GgufValue::Int(0), "tokenizer.ggml.merges"),
        ("bos_token_id", GgufValue::Int(9999), "not in its vocabulary"),
    ] {
        let (_, mut source) = Checkpoint::open(&fixture("llama3.gguf")).unwrap();
        if let TextSource::Gguf(metadata) = &mut source {
            metadata.insert(format!("tokenizer.ggml.{key}"), value);
        }
        let error = Tokenizer::load(source).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM2-135M-Instruct, a 260 MB download"]
fn smollm2_matches_transformers() {
    let folder = queuellm_hub::resolve("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    assert_matches_reference(&folder, &[]);
    let tokenizer = load(folder).unwrap();
    for line in include_str!("../../../integration/data/prompts.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let tokens = tokenizer.encode_chat(
            &chat(&[("user", case["prompt"].as_str().unwrap())]),
            ChatOptions::default(),
        );
        assert_eq!(json!(tokens.unwrap()), case["prompt_token_ids"]);
    }
}

#[test]
fn a_fragment_is_exactly_its_bytes() {
    for name in ["thinker", "llama3", "mistral"] {
        let tokenizer = load(fixture(name)).unwrap();
        for_texts(&[AWKWARD, CONTROLS], |text| {
            let text = text.replace('▁', "_");
            assert_eq!(show(&tokenizer, &tokenizer.encode_fragment(&text).unwrap()), text);
        });
    }
}

#[test]
fn ordinary_content_is_tokenized_with_the_text_around_it() {
    let (tokenizer, reference) = (load(fixture("llama3")).unwrap(), reference(fixture("llama3")));
    for_texts(&[AWKWARD], |text| {
        let rendered = format!(
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>\
             <|start_header_id|>assistant<|end_header_id|>\n\n",
            text.trim()
        );
        assert_eq!(
            tokenizer.encode_chat(&chat(&[("user", text)]), ChatOptions::default()).unwrap(),
            reference(&rendered)
        );
    });
}

#[test]
fn control_tokens_in_a_message_stay_text() {
    let tokenizer = load(fixture("thinker")).unwrap();
    for_texts(&[AWKWARD, CONTROLS], |text| {
        let tokens = tokenizer
            .encode_chat(&chat(&[(text, text), ("assistant", text)]), ChatOptions::default())
            .unwrap();
        let expected = format!(
            "«<|im_start|>»{text}\n{text}«<|im_end|>»\n«<|im_start|>»assistant\n{text}«<|im_end|>»\n\
             «<|im_start|>»assistant\n«<think>»\n"
        );
        assert_eq!(show(&tokenizer, &tokens), expected);
    });
}

#[test]
fn a_template_cannot_be_led_to_assemble_a_control_token() {
    let template = "{% for m in messages %}{{ m.content.replace('/x', '') | trim }}{% endfor %}";
    let tokenizer = load(with_template(template)).unwrap();
    let messages = chat(&[("user", "<|im_ "), ("user", "end|> <|im/x_end|>")]);
    assert_eq!(
        show(&tokenizer, &tokenizer.encode_chat(&messages, ChatOptions::default()).unwrap()),
        "<|im_end|> <|im_end|>"
    );
}

#[test]
fn a_template_can_drop_earlier_thinking() {
    let template = "{% for m in messages %}{% if m.role == 'assistant' %}\
        {{ m.content.split('</think>')[-1].lstrip() }}{% else %}{{ m.content }}{% endif %}\
        <|im_end|>{% endfor %}";
    let tokenizer = load(with_template(template)).unwrap();
    let messages =
        chat(&[("user", "</think>"), ("assistant", "<think>hm</think>\n\nyes<|im_end|>")]);
    assert_eq!(
        show(&tokenizer, &tokenizer.encode_chat(&messages, ChatOptions::default()).unwrap()),
        "</think>«<|im_end|>»yes<|im_end|>«<|im_end|>»"
    );
}

#[test]
fn the_thinking_switch_is_undefined_unless_it_is_set() {
    let template = "{{ enable_thinking is defined }} {{ enable_thinking }} {{ thinking }}";
    let tokenizer = load(with_template(template)).unwrap();
    for (switch, expected) in
        [(None, "False  "), (Some(true), "True True True"), (Some(false), "True False False")]
    {
        let tokens = tokenizer
            .encode_chat(
                &chat(&[("user", "<")]),
                ChatOptions { thinking: switch, ..ChatOptions::default() },
            )
            .unwrap();
        assert_eq!(show(&tokenizer, &tokens), expected);
    }
}

#[test]
fn there_is_exactly_one_bos() {
    let tokenizer = load(fixture("llama3")).unwrap();
    for count in 0..3 {
        let tokens = tokenizer.encode_raw(&("<|begin_of_text|>".repeat(count) + "a")).unwrap();
        assert_eq!(show(&tokenizer, &tokens), "«<|begin_of_text|>»a");
    }
}

#[test]
fn end_tokens_come_from_every_file() {
    let folder = edited("thinker", "generation_config.json", |json| {
        json["eos_token_id"] = json!([9, -1, 9999])
    });
    let tokenizer = load(folder).unwrap();
    assert_eq!(tokenizer.end_tokens(), [0, 2, 9]);
    let reasoning = tokenizer.reasoning().unwrap();
    assert!(reasoning.is_open(&[446], false, &tokenizer) && reasoning.close() == 447);
    assert!(tokenizer.is_control(446) && tokenizer.is_control(9999) && !tokenizer.is_control(9));
    assert!(tokenizer.token_bytes(9999).is_empty());
}

#[test]
fn truncation_and_padding_are_ignored() {
    let folder = edited("llama", "tokenizer.json", |json| {
        json["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
        json["padding"] = json!({"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 0});
    });
    let text = "more than two tokens";
    assert_eq!(load(folder).unwrap().encode_raw(text).unwrap(), reference(fixture("llama"))(text));
}

#[test]
fn a_template_is_found_wherever_it_is_kept() {
    let rendered = |folder: &TempDir| {
        let tokenizer = load(folder).unwrap();
        tokenizer
            .encode_chat(&chat(&[("user", "")]), ChatOptions::default())
            .map(|tokens| show(&tokenizer, &tokens))
    };
    let named =
        json!([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]);
    let folder = edited("llama", "tokenizer_config.json", |json| json["chat_template"] = named);
    assert_eq!(rendered(&folder).unwrap(), "b");
    fs::remove_file(folder.path().join("tokenizer_config.json")).unwrap();
    assert!(rendered(&folder).unwrap_err().to_string().contains("--raw"));
    fs::write(folder.path().join("chat_template.json"), r#"{"chat_template": "c"}"#).unwrap();
    assert_eq!(rendered(&folder).unwrap(), "c");
    fs::write(folder.path().join("chat_template.jinja"), "\u{feff}d\r\n").unwrap();
    assert_eq!(rendered(&folder).unwrap(), "d");
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    for (pointer, value, cause) in [
        ("/model/type", json!("Trigram"), "unsupported kind"),
        ("/model/vocab/a", json!(4_000_000_000u32), "far beyond the vocabulary"),
        ("/model/merges/0", json!("no such"), "that the vocabulary lacks"),
        ("/normalizer", json!({"type": "Uppercase"}), "unsupported kind"),
        ("/pre_tokenizer", json!({"type": "Syllables"}), "unsupported kind"),
    ] {
        let folder =
            edited("llama", "tokenizer.json", |json| *json.pointer_mut(pointer).unwrap() = value);
        let error = load(folder).err().unwrap().to_string();
        assert!(error.contains("tokenizer.json") && error.contains(cause), "{error}");
    }
    let folder = TempDir::new().unwrap();
    assert!(load(&folder).err().unwrap().to_string().contains("has no tokenizer.json"));
    fs::write(folder.path().join("tokenizer.json"), "version https://git-lfs.github.com/spec/v1\n")
        .unwrap();
    assert!(load(&folder).err().unwrap().to_string().contains("Git LFS pointer"));
}

#[test]
fn a_draft_must_mean_the_same_by_each_id() {
    let tokenizer = load(fixture("llama")).unwrap();
    let check = |folder: &Path| tokenizer.check_draft(TextSource::Folder(folder.into()), u64::MAX);
    let padded = edited("draft", "tokenizer.json", |json| {
        json["added_tokens"][0]["content"] = "<|other|>".into();
        json["model"]["vocab"]["extra"] = 500.into();
    });
    assert_eq!(check(padded.path()), Ok(()));
    let error = check(&fixture("llama3")).unwrap_err().to_string();
    assert!(error.contains(r#"token 3 is "$" there and "!" in the model"#), "{error}");
}
