//! The tokenizer inside a GGUF header.

use super::{
    Encoder, TokenizerSpec, Usage, define_added, define_typed, pre_tokenizers, published,
    token_type,
};
use crate::TokenId;
use crate::added::AddedToken;
use crate::bpe::{Bpe, MergeList, Ranks};
use crate::vocabulary::{Alphabet, Vocabulary};
use crate::words::{Space, Words};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::show::quoted;
use queuellm_formats::metadata::{Metadata, Value};

pub fn definition(metadata: &Metadata) -> Result<TokenizerSpec> {
    read(Keys(metadata)).map_err(|error| bad_input!("the GGUF file's tokenizer: {error}"))
}

pub fn vocabulary(metadata: &Metadata) -> Result<Vocabulary> {
    let (mut vocabulary, added) =
        tokens(Keys(metadata)).map_err(|error| bad_input!("the GGUF file's tokenizer: {error}"))?;
    define_added(&mut vocabulary, &added)?;
    Ok(vocabulary)
}

/// The kinds of tokenizer, which `tokenizer.ggml.model` names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ModelKind {
    ByteLevel,
    SentencePiece,
    /// SentencePiece's alphabet with a list of merges.
    Gemma4,
}

fn model_kind(keys: Keys) -> Result<ModelKind> {
    match keys.text("model")? {
        Some("gpt2") => Ok(ModelKind::ByteLevel),
        Some("llama") => Ok(ModelKind::SentencePiece),
        Some("gemma4") => Ok(ModelKind::Gemma4),
        Some(other) => Err(bad_input!(
            "type {} is not supported (these are: gpt2, llama, gemma4)",
            quoted(other)
        )),
        None => Err(bad_input!("tokenizer.ggml.model is missing")),
    }
}

fn tokens(keys: Keys) -> Result<(Vocabulary, Vec<AddedToken>)> {
    let alphabet = match model_kind(keys)? {
        ModelKind::ByteLevel => Alphabet::ByteLevel,
        ModelKind::SentencePiece | ModelKind::Gemma4 => Alphabet::SentencePiece,
    };
    let spellings = keys.texts("tokens")?;
    let types = match keys.get("token_type") {
        None => &[][..],
        Some(Value::Ints(types)) if types.len() == spellings.len() => types,
        Some(_) => {
            return Err(bad_input!("tokenizer.ggml.token_type needs an integer for each token"));
        }
    };
    let types = types.iter().copied().chain(std::iter::repeat(token_type::NORMAL));
    let mut vocabulary = Vocabulary::new(alphabet, spellings.len());
    let added = define_typed(&mut vocabulary, spellings.iter().map(AsRef::as_ref).zip(types))?;
    Ok((vocabulary, added))
}

fn read(keys: Keys) -> Result<TokenizerSpec> {
    let (mut vocabulary, added) = tokens(keys)?;
    vocabulary.index();
    let mut words = Words::default();
    let (kind, flagged) = (model_kind(keys)?, keys.flag("add_bos_token"));
    let (bpe, adds_bos) = match kind {
        ModelKind::ByteLevel => byte_level(keys, &vocabulary, &mut words)
            .map(|(bpe, usual)| (bpe, flagged.unwrap_or(usual)))?,
        ModelKind::SentencePiece => {
            (sentencepiece(keys, &vocabulary, &mut words)?, flagged.unwrap_or(true))
        }
        // Some files wrongly say that they take no BOS, which llama.cpp overrules too.
        ModelKind::Gemma4 => {
            let unknown = keys.id("unknown").filter(|&id| (id as usize) < vocabulary.size());
            (Bpe { ranks: merges(keys, &vocabulary)?, whole_words: false, unknown }, true)
        }
    };
    define_added(&mut vocabulary, &added)?;

    // SentencePiece has customary ids, which old files leave out.
    let customary = |id| (kind == ModelKind::SentencePiece).then_some(id);
    let (bos, eos) = (keys.id("bos").or(customary(1)), keys.id("eos").or(customary(2)));
    let variables = [
        ("bos_token", bos),
        ("eos_token", eos),
        ("unk_token", keys.id("unknown")),
        ("pad_token", keys.id("padding")),
    ];
    let spell = |id| String::from_utf8_lossy(vocabulary.bytes(id)).into_owned();
    let usage = Usage {
        bos: bos.filter(|_| adds_bos),
        end_tokens: [eos, keys.id("eot"), keys.id("eom")].into_iter().flatten().collect(),
        template: match keys.0.get("tokenizer.chat_template") {
            Some(Value::Text(template)) => Some(template.clone()),
            _ => None,
        },
        template_tokens: variables
            .into_iter()
            .filter_map(|(name, id)| Some((name, spell(id?))))
            .collect(),
    };
    Ok(TokenizerSpec { vocabulary, added, encoder: Encoder::Bpe(words, bpe), usage })
}

/// Also says whether such models start a text with BOS.
fn byte_level(keys: Keys, vocabulary: &Vocabulary, words: &mut Words) -> Result<(Bpe, bool)> {
    let named = keys.text("pre")?;
    // A converter writes `default` when it has not looked.
    let inferred =
        published::recognise(vocabulary).filter(|_| matches!(named, None | Some("default")));
    words.correction = inferred.map(|known| known.pre_tokenizer).filter(|&name| name != "gpt-2");
    let name = inferred.map(|known| known.pre_tokenizer).or(named).ok_or_else(|| {
        bad_input!(
            "tokenizer.ggml.pre is missing and the vocabulary is not a known one, so its \
             pre-tokenizer is unknown; convert the model again, or name it with \
             `gguf-new-metadata --pre-tokenizer`"
        )
    })?;
    let rules = pre_tokenizers::named(name)?;
    words.nfc = rules.nfc;
    rules.patterns.iter().try_for_each(|pattern| words.add_rule(pattern, true))?;
    let ranks = if rules.merges_by_id { Ranks::Ids } else { merges(keys, vocabulary)? };
    let bpe = Bpe { ranks, whole_words: rules.whole_words, unknown: None };
    Ok((bpe, inferred.map_or(rules.adds_bos, |known| known.adds_bos)))
}

fn merges(keys: Keys, vocabulary: &Vocabulary) -> Result<Ranks> {
    let lines = keys.texts("merges")?;
    let mut merges = MergeList::new(vocabulary, lines.len());
    lines.iter().try_for_each(|line| merges.push_line(line))?;
    Ok(merges.finish())
}

fn sentencepiece(keys: Keys, vocabulary: &Vocabulary, words: &mut Words) -> Result<Bpe> {
    if keys.flag("add_space_prefix").unwrap_or(true) {
        // Templates such as Mistral's write the space after a control token themselves.
        (words.space_at_start, words.space_after_token) = (Space::Always, Space::IfMissing);
    }
    let ranks = match keys.get("scores") {
        Some(Value::Floats(scores)) if scores.len() == vocabulary.size() => {
            Ranks::from_scores(scores)
        }
        _ => return Err(bad_input!("tokenizer.ggml.scores needs a number for each token")),
    };
    let unknown = keys.id("unknown").filter(|&id| (id as usize) < vocabulary.size());
    Ok(Bpe { ranks, whole_words: false, unknown: unknown.or(Some(0)) })
}

/// The values under `tokenizer.ggml`.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Metadata);

impl<'a> Keys<'a> {
    fn get(self, name: &str) -> Option<&'a Value> {
        self.0.get(&format!("tokenizer.ggml.{name}"))
    }

    fn text(self, name: &str) -> Result<Option<&'a str>> {
        match self.get(name) {
            None => Ok(None),
            Some(Value::Text(text)) => Ok(Some(text)),
            Some(_) => Err(bad_input!("tokenizer.ggml.{name} is not a string")),
        }
    }

    fn texts(self, name: &str) -> Result<&'a [String]> {
        match self.get(name) {
            Some(Value::Texts(texts)) => Ok(texts),
            _ => Err(bad_input!("tokenizer.ggml.{name} is missing, or not a list of strings")),
        }
    }

    fn flag(self, name: &str) -> Option<bool> {
        if let Value::Bool(flag) = self.get(name)? { Some(*flag) } else { None }
    }

    /// Writers say "none" with -1, signed or not.
    fn id(self, role: &str) -> Option<TokenId> {
        let Value::Int(id) = self.get(&format!("{role}_token_id"))? else { return None };
        TokenId::try_from(*id).ok().filter(|&id| id != TokenId::MAX)
    }
}
