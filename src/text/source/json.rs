//! Hugging Face's `tokenizer.json`. Its vocabulary and merges are visited where they lie in the file.
//!
//! Its truncation and padding settings are for training, and are not read. A file with a model or a
//! step that is not known here goes to [`general`].

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{
    Encoder, Options, TokenizerSpec, Usage, define_added, general, id_limit, pre_tokenizers,
    published,
};
use crate::TokenId;
use crate::added::AddedToken;
use crate::bpe::{Bpe, MergeList};
use crate::vocabulary::{Alphabet, Vocabulary};
use crate::words::{GPT2_WORDS, Space, Words};
use queuellm_base::error::{Error, Result, bad_input};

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

pub fn vocabulary(json: &str, options: &Options) -> Result<Vocabulary> {
    let Some((file, alphabet, _)) = covered(json) else {
        return Ok(general::definition(json, options)?.vocabulary);
    };
    let mut vocabulary = read_tokens(json, &file.model, alphabet)?;
    define_added(&mut vocabulary, &file.added_tokens)?;
    Ok(vocabulary)
}

pub fn definition(json: &str, options: &Options) -> Result<TokenizerSpec> {
    let Some((file, alphabet, steps)) = covered(json) else {
        return general::definition(json, options);
    };
    let File { added_tokens: added, post_processor, model, .. } = file;
    let mut vocabulary = read_tokens(json, &model, alphabet)?;
    let Steps { mut words, mut patterns, .. } = steps;
    // transformers' converter gave Mistral's vocabulary Llama 3's pattern, as in Mistral Small 3.1.
    if let [(pattern, _)] = &mut patterns[..]
        && pattern == pre_tokenizers::LLAMA3
        && published::TEKKEN.matches(&vocabulary)
    {
        *pattern = pre_tokenizers::TEKKEN.into();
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
    Ok(TokenizerSpec { vocabulary, added, encoder: Encoder::Bpe(words, bpe), usage })
}

/// The file, if it is byte-level or SentencePiece-style BPE with steps that [`Words`] has.
fn covered(json: &str) -> Option<(File<'_>, Alphabet, Steps)> {
    let file: File = serde_json::from_str(json).ok()?;
    let model = &file.model;
    let is_bpe = model.ty.as_ref().map_or(model.merges.is_some(), |ty| ty == "BPE");
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    if !is_bpe || affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
        return None;
    }
    let mut steps = Steps::default();
    file.normalizer.iter().try_for_each(|step| steps.add_normalizer(step))?;
    file.pre_tokenizer.iter().try_for_each(|step| steps.add_pre_tokenizer(step))?;
    Some((file, steps.alphabet?, steps))
}

fn read_tokens(json: &str, model: &Model, alphabet: Alphabet) -> Result<Vocabulary> {
    let mut vocabulary = Vocabulary::new(alphabet, id_limit(json));
    model.vocab.deserialize_map(VocabVisitor(&mut vocabulary)).map_err(malformed)?;
    Ok(vocabulary)
}

fn malformed(error: serde_json::Error) -> Error {
    bad_input!("it is malformed: {error}")
}

/// The normalizer and the pre-tokenizer, in the terms of [`Words`]. Adding a step that has no
/// such terms gives `None`.
#[derive(Default)]
struct Steps {
    alphabet: Option<Alphabet>,
    words: Words,
    /// The arguments of [`Words::add_rule`].
    patterns: Vec<(String, bool)>,
}

impl Steps {
    fn add_normalizer(&mut self, step: &Normalizer) -> Option<()> {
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
            _ => return None,
        }
        Some(())
    }

    fn add_pre_tokenizer(&mut self, step: &PreTokenizer) -> Option<()> {
        match step {
            PreTokenizer::Sequence { pretokenizers } => {
                pretokenizers.iter().try_for_each(|step| self.add_pre_tokenizer(step))?;
            }
            // Gemma splits at spaces after its normaliser has replaced them all.
            PreTokenizer::Split { pattern: Pattern::String(text), invert: false, .. }
                if text == " " && self.alphabet == Some(Alphabet::SentencePiece) => {}
            // Such a step would see the alphabet's letters, where ours see the text.
            _ if self.alphabet.is_some() => return None,
            PreTokenizer::Split { pattern, behavior, invert } => {
                let keep_gaps = match (behavior.as_str(), invert) {
                    ("Isolated", _) => true,
                    ("Removed", true) => false,
                    _ => return None,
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
                    self.check_first()?;
                    self.add_space(Space::IfMissing, Space::IfMissing);
                }
                self.patterns.extend(use_regex.unwrap_or(true).then(|| (GPT2_WORDS.into(), true)));
                self.alphabet = Some(Alphabet::ByteLevel);
            }
            PreTokenizer::Metaspace(step) => self.add_metaspace(step)?,
        }
        Some(())
    }

    fn add_metaspace(&mut self, step: &Metaspace) -> Option<()> {
        self.check_first()?;
        if step.replacement != '▁' {
            return None;
        }
        match (step.prepend_scheme.as_deref(), step.add_prefix_space) {
            (Some("never"), _) | (_, Some(false)) => {}
            (Some("first"), _) => self.add_space(Space::IfMissing, Space::Never),
            _ => self.add_space(Space::IfMissing, Space::IfMissing),
        }
        self.patterns.extend(step.split.unwrap_or(true).then(|| (" [^ ]*".into(), true)));
        self.alphabet = Some(Alphabet::SentencePiece);
        Some(())
    }

    fn add_space(&mut self, at_start: Space, after_token: Space) {
        (self.words.space_at_start, self.words.space_after_token) = (at_start, after_token);
    }

    /// A later step would put its space before every word.
    fn check_first(&self) -> Option<()> {
        self.patterns.is_empty().then_some(())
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
