//! The tokenizer of a checkpoint folder, which transformers spreads over several files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::Model;

use super::{Encoder, Options, TokenizerSpec, json, sentencepiece, tiktoken};
use crate::TokenId;
use crate::added::AddedToken;
use crate::vocabulary::Vocabulary;
use queuellm_base::disk::text::read_text;
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::Bytes;

const TOKENIZER: &str = "tokenizer.json";
const SENTENCEPIECE: &str = "tokenizer.model";
const TIKTOKEN: &str = "tiktoken.model";
const CONFIG: &str = "tokenizer_config.json";
const MAX_FILE_BYTES: usize = 128 << 20;

/// The fields that matter of any of the small JSON files.
#[derive(Default, Deserialize)]
struct Settings {
    bos_token: Option<Spelling>,
    eos_token: Option<Spelling>,
    unk_token: Option<Spelling>,
    pad_token: Option<Spelling>,
    add_bos_token: Option<bool>,
    eos_token_id: Option<Ids>,
    chat_template: Option<Templates>,
    /// A multimodal model's language model.
    text_config: Option<TextConfig>,
}

#[derive(Deserialize)]
struct TextConfig {
    eos_token_id: Option<Ids>,
}

#[derive(Default, Deserialize)]
struct AddedTokenTable {
    #[serde(default)]
    added_tokens_decoder: BTreeMap<TokenId, AddedToken>,
    tokenizer_class: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token must be a string, or an object with `content`")]
enum Spelling {
    Plain(String),
    Detailed { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id must be an integer or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "chat_template must be a string or a list of named templates")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

pub fn vocabulary(folder: &Path, options: &Options) -> Result<Vocabulary> {
    if folder.join(TOKENIZER).exists() {
        parse(&folder.join(TOKENIZER), |text| json::vocabulary(text, options))
    } else {
        Ok(without_json(folder)?.vocabulary)
    }
}

pub fn definition(folder: &Path, options: &Options) -> Result<TokenizerSpec> {
    let mut definition = if folder.join(TOKENIZER).exists() {
        parse(&folder.join(TOKENIZER), |text| json::definition(text, options))?
    } else {
        without_json(folder)?
    };
    let TokenizerSpec { vocabulary, added, encoder, usage } = &mut definition;
    let config: Settings = optional(folder, CONFIG)?;
    let older: Settings = optional(folder, "special_tokens_map.json")?;
    for (name, spelling) in [
        ("bos_token", config.bos_token.or(older.bos_token)),
        ("eos_token", config.eos_token.or(older.eos_token)),
        ("unk_token", config.unk_token.or(older.unk_token)),
        ("pad_token", config.pad_token.or(older.pad_token)),
    ] {
        if let Some(Spelling::Plain(text) | Spelling::Detailed { content: text }) = spelling {
            usage.template_tokens.push((name, text));
        }
    }
    let id_of = |variable| {
        let (_, spelling) = usage.template_tokens.iter().find(|(name, _)| *name == variable)?;
        let token = added.iter().find(|token| token.content == *spelling);
        token.map(|token| token.id).or_else(|| match &*encoder {
            Encoder::Bpe(..) => vocabulary.spelled(spelling, &mut Vec::new()),
            Encoder::Pipeline(pipeline) => pipeline.model.token_to_id(spelling),
        })
    };
    if config.add_bos_token == Some(true) {
        usage.bos = usage.bos.or(id_of("bos_token"));
    }
    usage.end_tokens.extend(id_of("eos_token"));
    for name in ["config.json", "generation_config.json"] {
        let Settings { eos_token_id, text_config, .. } = optional(folder, name)?;
        for ids in eos_token_id.into_iter().chain(text_config.and_then(|it| it.eos_token_id)) {
            let ids = match ids {
                Ids::One(id) => vec![id],
                Ids::Many(ids) => ids,
            };
            usage.end_tokens.extend(ids.into_iter().filter_map(|id| TokenId::try_from(id).ok()));
        }
    }
    usage.template = template(folder, config.chat_template)?;
    Ok(definition)
}

fn template(folder: &Path, configured: Option<Templates>) -> Result<Option<String>> {
    let own_file = folder.join("chat_template.jinja");
    if own_file.exists() {
        return parse(&own_file, |text| Ok(Some(text.into())));
    }
    let templates = match configured {
        None => optional::<Settings>(folder, "chat_template.json")?.chat_template,
        configured => configured,
    };
    Ok(templates.and_then(|templates| match templates {
        Templates::One(template) => Some(template),
        Templates::Named(all) => Some(all.into_iter().find(|one| one.name == "default")?.template),
    }))
}

fn without_json(folder: &Path) -> Result<TokenizerSpec> {
    let AddedTokenTable { added_tokens_decoder, tokenizer_class } = optional(folder, CONFIG)?;
    let extra = added_tokens_decoder.into_iter().map(|(id, it)| AddedToken { id, ..it }).collect();
    let path = folder.join(SENTENCEPIECE);
    let Ok(file) = fs::metadata(&path) else {
        if folder.join(TIKTOKEN).exists() {
            let read = |text: &str| tiktoken::definition(text, tokenizer_class.as_deref(), extra);
            return parse(&folder.join(TIKTOKEN), read);
        }
        return Err(bad_input!(
            "{folder:?} has no {TOKENIZER}, {SENTENCEPIECE} or {TIKTOKEN}; copy the model's \
             {TOKENIZER} into it"
        ));
    };
    if !file.is_file() || file.len() > MAX_FILE_BYTES as u64 {
        return Err(bad_input!(
            "{path:?} is not a file of at most {}",
            Bytes(MAX_FILE_BYTES as u64)
        ));
    }
    let bytes = fs::read(&path).map_err(|error| bad_input!("cannot read {path:?}: {error}"))?;
    refuse_lfs_pointer(&path, &bytes)?;
    let mut definition = sentencepiece::definition(&bytes, extra)
        .map_err(|error| bad_input!("{path:?}: {error}"))?;
    if optional::<Settings>(folder, CONFIG)?.add_bos_token == Some(false) {
        definition.usage.bos = None;
    }
    Ok(definition)
}

fn optional<T: DeserializeOwned + Default>(folder: &Path, name: &str) -> Result<T> {
    let path = folder.join(name);
    if !path.exists() {
        return Ok(T::default());
    }
    parse(&path, |text| serde_json::from_str(text).map_err(|error| bad_input!("{error}")))
}

fn parse<T>(path: &Path, parser: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    // Opening a named pipe would wait for a writer.
    if !path.is_file() {
        return Err(bad_input!("{path:?} is not a regular file"));
    }
    let text = read_text(path, MAX_FILE_BYTES)?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    parser(&text).map_err(|error| bad_input!("{path:?}: {error}"))
}

fn refuse_lfs_pointer(path: &Path, content: &[u8]) -> Result<()> {
    if content.starts_with(b"version https://git-lfs") {
        return Err(bad_input!("{path:?} is a Git LFS pointer; `git lfs pull` fetches the file"));
    }
    Ok(())
}
