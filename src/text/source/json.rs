//! Hugging Face's `tokenizer.json`. Its vocabulary and merges are visited where they lie in the file.
//!
//! Its truncation and padding settings are for training, and are not read.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Definition, Usage, define_added, published, word_rules};
use crate::TokenId;
use crate::added::AddedToken;
use crate::bpe::{Bpe, MergeList};
use crate::vocabulary::{Alphabet, Vocabulary};
use crate::words::{GPT2_WORDS, Space, Words};
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::show::quoted;

#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    normalizer: Option<Normalizer>,
    pre_tokenizer: Option<PreTokenizer>,
    post_processor: Option<PostProcessor>,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(rename = "type")]
    ty: Option<String>,
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    unk_token: Option<String>,
    ignore_merges: Option<bool>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Normalizer {
    Sequence {
        normalizers: Vec<Normalizer>,
    },
    #[serde(rename = "NFC")]
    Nfc,
    Prepend {
        prepend: String,
    },
    Replace {
        pattern: Pattern,
        content: String,
    },
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum PreTokenizer {
    Sequence { pretokenizers: Vec<PreTokenizer> },
    Split { pattern: Pattern, behavior: String, invert: bool },
    Digits { individual_digits: bool },
    ByteLevel { add_prefix_space: bool, use_regex: Option<bool> },
    Metaspace(Metaspace),
}

#[derive(Deserialize)]
struct Metaspace {
    replacement: char,
    prepend_scheme: Option<String>,
    add_prefix_space: Option<bool>,
    split: Option<bool>,
}

#[derive(Deserialize)]
enum Pattern {
    String(String),
    Regex(String),
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum PostProcessor {
    Sequence {
        processors: Vec<PostProcessor>,
    },
    TemplateProcessing {
        single: Vec<TemplatePiece>,
        special_tokens: HashMap<String, TemplateToken>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
enum TemplatePiece {
    SpecialToken { id: String },
    Sequence {},
}

#[derive(Deserialize)]
struct TemplateToken {
    ids: Vec<TokenId>,
}

pub fn vocabulary(json: &str) -> Result<Vocabulary> {
    let (file, mut vocabulary, _) = read_tokens(json)?;
    define_added(&mut vocabulary, &file.added_tokens)?;
    Ok(vocabulary)
}

pub fn definition(json: &str) -> Result<Definition> {
    let (File { added_tokens: added, post_processor, model, .. }, mut vocabulary, steps) =
        read_tokens(json)?;
    let Steps { mut words, mut patterns, .. } = steps;
    // transformers' converter gave Mistral's vocabulary Llama 3's pattern, as in Mistral Small 3.1.
    if let [(pattern, _)] = &mut patterns[..]
        && pattern == word_rules::LLAMA3
        && published::TEKKEN.matches(&vocabulary)
    {
        *pattern = word_rules::TEKKEN.into();
        words.correction = Some(published::TEKKEN.pre_tokenizer);
    }
    patterns.iter().try_for_each(|(pattern, keep_gaps)| words.add_rule(pattern, *keep_gaps))?;

    vocabulary.index();
    let list = model.merges.ok_or_else(|| bad_input!("the model has no merges"))?;
    let count = Vec::<IgnoredAny>::deserialize(list).map_err(malformed)?.len();
    let mut merges = MergeList::new(&vocabulary, count);
    list.deserialize_seq(MergesVisitor(&mut merges)).map_err(malformed)?;
    let bpe = Bpe {
        ranks: merges.finish(),
        whole_words: model.ignore_merges.unwrap_or(false),
        unknown: model.unk_token.and_then(|token| vocabulary.spelled(&token, &mut Vec::new())),
    };
    define_added(&mut vocabulary, &added)?;
    let usage = Usage { bos: post_processor.as_ref().and_then(leading_token), ..Usage::default() };
    Ok(Definition { vocabulary, added, words, bpe, usage })
}

fn read_tokens(json: &str) -> Result<(File<'_>, Vocabulary, Steps)> {
    let file: File = serde_json::from_str(json).map_err(malformed)?;
    let model = &file.model;
    if let Some(ty) = model.ty.as_ref().filter(|ty| *ty != "BPE") {
        return Err(bad_input!("its model is {}, and only BPE is supported", quoted(ty)));
    }
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    if affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
        return Err(unsupported("BPE with word prefixes or suffixes"));
    }
    let mut steps = Steps::default();
    file.normalizer.iter().try_for_each(|step| steps.add_normalizer(step))?;
    file.pre_tokenizer.iter().try_for_each(|step| steps.add_pre_tokenizer(step))?;
    let alphabet = steps
        .alphabet
        .ok_or_else(|| unsupported("BPE that is neither byte-level nor SentencePiece"))?;
    // No entry of a large vocabulary is shorter than eight bytes.
    let mut vocabulary = Vocabulary::new(alphabet, json.len() / 8 + (1 << 18));
    model.vocab.deserialize_map(VocabVisitor(&mut vocabulary)).map_err(malformed)?;
    Ok((file, vocabulary, steps))
}

fn malformed(error: serde_json::Error) -> Error {
    bad_input!("it is malformed or of an unsupported kind: {error}")
}

fn unsupported(what: &str) -> Error {
    bad_input!("{what} is not supported")
}

/// The normalizer and the pre-tokenizer, in the terms of [`Words`].
#[derive(Default)]
struct Steps {
    alphabet: Option<Alphabet>,
    words: Words,
    /// The arguments of [`Words::add_rule`].
    patterns: Vec<(String, bool)>,
}

impl Steps {
    fn add_normalizer(&mut self, step: &Normalizer) -> Result<()> {
        match step {
            Normalizer::Sequence { normalizers } => {
                normalizers.iter().try_for_each(|step| self.add_normalizer(step))?;
            }
            Normalizer::Nfc => self.words.nfc = true,
            Normalizer::Prepend { prepend } if prepend == "▁" => {
                self.add_space(Space::Always, Space::Always)
            }
            Normalizer::Replace { pattern: Pattern::String(old), content }
                if old == " " && content == "▁" =>
            {
                self.alphabet = Some(Alphabet::SentencePiece);
            }
            _ => return Err(unsupported("a normalizer that adds or replaces anything but spaces")),
        }
        Ok(())
    }

    fn add_pre_tokenizer(&mut self, step: &PreTokenizer) -> Result<()> {
        match step {
            PreTokenizer::Sequence { pretokenizers } => {
                pretokenizers.iter().try_for_each(|step| self.add_pre_tokenizer(step))?;
            }
            // Such a step would see the alphabet's letters, where ours see the text.
            _ if self.alphabet.is_some() => {
                return Err(unsupported("a pre-tokenizer after the step that respells the text"));
            }
            PreTokenizer::Split { pattern, behavior, invert } => {
                let keep_gaps = match (behavior.as_str(), invert) {
                    ("Isolated", _) => true,
                    ("Removed", true) => false,
                    _ => return Err(unsupported(&format!("splitting as {}", quoted(behavior)))),
                };
                let pattern = match pattern {
                    Pattern::String(text) => regex_syntax::escape(text),
                    Pattern::Regex(pattern) => pattern.clone(),
                };
                self.patterns.push((pattern, keep_gaps));
            }
            PreTokenizer::Digits { individual_digits } => {
                let pattern = if *individual_digits { r"\p{N}" } else { r"\p{N}+" };
                self.patterns.push((pattern.into(), true));
            }
            PreTokenizer::ByteLevel { add_prefix_space, use_regex } => {
                if *add_prefix_space {
                    self.check_first("ByteLevel with add_prefix_space")?;
                    self.add_space(Space::IfMissing, Space::IfMissing);
                }
                self.patterns.extend(use_regex.unwrap_or(true).then(|| (GPT2_WORDS.into(), true)));
                self.alphabet = Some(Alphabet::ByteLevel);
            }
            PreTokenizer::Metaspace(step) => self.add_metaspace(step)?,
        }
        Ok(())
    }

    fn add_metaspace(&mut self, step: &Metaspace) -> Result<()> {
        self.check_first("Metaspace")?;
        if step.replacement != '▁' {
            return Err(unsupported("Metaspace with a replacement other than ▁"));
        }
        match (step.prepend_scheme.as_deref(), step.add_prefix_space) {
            (Some("never"), _) | (_, Some(false)) => {}
            (Some("first"), _) => self.add_space(Space::IfMissing, Space::Never),
            _ => self.add_space(Space::IfMissing, Space::IfMissing),
        }
        self.patterns.extend(step.split.unwrap_or(true).then(|| (" [^ ]*".into(), true)));
        self.alphabet = Some(Alphabet::SentencePiece);
        Ok(())
    }

    fn add_space(&mut self, at_start: Space, after_token: Space) {
        (self.words.space_at_start, self.words.space_after_token) = (at_start, after_token);
    }

    /// A later step would put its space before every word.
    fn check_first(&self, step: &str) -> Result<()> {
        if self.patterns.is_empty() {
            return Ok(());
        }
        Err(unsupported(&format!("{step} after another pre-tokenizer")))
    }
}

fn leading_token(processor: &PostProcessor) -> Option<TokenId> {
    match processor {
        PostProcessor::Sequence { processors } => processors.iter().find_map(leading_token),
        PostProcessor::TemplateProcessing { single, special_tokens } => match single.first()? {
            TemplatePiece::SpecialToken { id } => special_tokens.get(id)?.ids.first().copied(),
            TemplatePiece::Sequence {} => None,
        },
        PostProcessor::Other => None,
    }
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct VocabVisitor<'a>(&'a mut Vocabulary);

impl<'de> Visitor<'de> for VocabVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((Text(spelling), id)) = map.next_entry()? {
            self.0.define(id, &spelling).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

struct MergesVisitor<'a, 'v>(&'a mut MergeList<'v>);

impl<'de> Visitor<'de> for MergesVisitor<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(merge) = list.next_element::<&RawValue>()? {
            // Newer files write a pair, and older ones a string with a space in it.
            let pushed = if merge.get().starts_with('[') {
                Deserialize::deserialize(merge)
                    .map(|(Text(left), Text(right))| self.0.push(&left, &right))
            } else {
                Text::deserialize(merge).map(|Text(line)| self.0.push_line(&line))
            };
            pushed.map_err(de::Error::custom)?.map_err(de::Error::custom)?;
        }
        Ok(())
    }
}
