//! Any `tokenizer.json`, as the `tokenizers` crate reads it. That takes several times the memory
//! of [`super::json`], which is tried first.

use serde::Deserialize;
use tokenizers::{
    Decoder, DecoderWrapper, Encoding, Model, ModelWrapper, NormalizedString, Normalizer,
    NormalizerWrapper, PostProcessor, PostProcessorWrapper, PreTokenizerWrapper, Token,
};

use super::{Encoder, Options, TokenizerSpec, Usage, id_limit};
use crate::TokenId;
use crate::added::{AddedToken, AddedTokens};
use crate::pipeline::{Pipeline, guarded};
use crate::vocabulary::{Alphabet, Vocabulary};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::Bytes;
use queuellm_base::show::quoted;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
    model: ModelWrapper,
}

/// What the crate reads and does not show.
#[derive(Deserialize)]
struct Hidden {
    model: Unknown,
}

#[derive(Deserialize)]
struct Unknown {
    unk_id: Option<TokenId>,
    unk_token: Option<String>,
}

/// The peak of loading, for each byte of the file. BERT's, T5's and XLM-R's take 32 to 41.
const LOADING_BYTES: u64 = 56;

pub fn definition(json: &str, options: &Options) -> Result<TokenizerSpec> {
    // Indentation costs nothing, and may be most of a file.
    let needed =
        LOADING_BYTES * json.bytes().filter(|byte| !byte.is_ascii_whitespace()).count() as u64;
    if needed > options.free_bytes {
        let needed = Bytes(needed.next_multiple_of(1 << 20));
        return Err(bad_input!("loading it takes up to {needed} beside the rest; raise --memory"));
    }
    guarded(|| read(json, &options.controls))
}

fn read(json: &str, controls: &[&str]) -> tokenizers::Result<TokenizerSpec> {
    let malformed = |error| format!("it is malformed or of an unsupported kind: {error}");
    let File { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, mut model } =
        serde_json::from_str(json).map_err(malformed)?;
    let Unknown { unk_id, unk_token } = serde_json::from_str::<Hidden>(json)?.model;
    // A cache would grow outside the budget, and dropout is for training.
    model.resize_cache(0);
    if let ModelWrapper::BPE(model) = &mut model {
        model.dropout = None;
    }

    let decoder = TokenDecoder::new(decoder)?;
    let mut vocabulary = Vocabulary::new(Alphabet::SentencePiece, id_limit(json));
    let mut spellings = Vec::from_iter(model.get_vocab());
    spellings.sort_unstable_by(|a, b| (a.1, &a.0).cmp(&(b.1, &b.0)));
    let mut adds_leading_space = false;
    for (spelling, id) in &spellings {
        let text = decoder.within_text(spelling)?;
        if let Some(word) = text.strip_prefix(' ').filter(|word| !word.is_empty()) {
            adds_leading_space = adds_leading_space || decoder.decode(&[spelling])? == word;
        }
        vocabulary.define_decoded(*id, spelling, &text)?;
    }
    drop(spellings);

    let (mut added, mut normalized_tokens) = (Vec::new(), Vec::new());
    for mut token in added_tokens {
        if token.is_control() || controls.contains(&token.content.as_str()) {
            vocabulary.define_added(token.id, &token.content, true)?;
            added.push(token);
            continue;
        }
        let list = match normalizer.as_ref().filter(|_| token.normalized) {
            Some(normalizer) => {
                let mut content = NormalizedString::from(token.content);
                normalizer.normalize(&mut content)?;
                token.content = content.get().into();
                &mut normalized_tokens
            }
            None => &mut added,
        };
        // A byte-level decoder takes an added token's accented letters for bytes.
        let text = decoder.within_text(&token.content)?;
        let text = if text.contains('\u{fffd}') { &token.content } else { &text };
        vocabulary.define_decoded(token.id, &token.content, text)?;
        list.push(token);
    }
    vocabulary.index();

    let pipeline = Pipeline {
        normalizer,
        normalized_tokens: AddedTokens::new(normalized_tokens),
        pre_tokenizer,
        unknown: unk_id.or(unk_token.and_then(|token| model.token_to_id(&token))),
        model,
        adds_leading_space,
    };
    let bos = post_processor.as_ref().map(leading_token).transpose()?.flatten();
    let usage = Usage { bos, ..Usage::default() };
    Ok(TokenizerSpec { vocabulary, added, encoder: Encoder::Pipeline(Box::new(pipeline)), usage })
}

/// The token that the post-processor puts before a text.
fn leading_token(processor: &PostProcessorWrapper) -> tokenizers::Result<Option<TokenId>> {
    let text = Encoding::from_tokens(vec![Token::new(TokenId::MAX, "a".into(), (0, 1))], 0);
    let processed = processor.process(text, None, true)?;
    Ok(processed.get_ids().first().copied().filter(|&id| id != TokenId::MAX))
}

/// Grammars and streaming need each token's own text, and a decoder works on lists of tokens.
struct TokenDecoder {
    decoder: Option<DecoderWrapper>,
    /// What [`Self::AFTER`] adds to the tokens before it.
    ending: String,
}

impl TokenDecoder {
    const BEFORE: &str = "甲";
    const AFTER: &str = "乙";

    fn new(decoder: Option<DecoderWrapper>) -> tokenizers::Result<Self> {
        let mut this = Self { decoder, ending: String::new() };
        let pair = this.decode(&[Self::BEFORE, Self::AFTER])?;
        this.ending = pair.strip_prefix(Self::BEFORE).unwrap_or(&pair).into();
        if this.decode(&[Self::BEFORE; 2])?.matches(Self::BEFORE).count() != 2 {
            return Err("a decoder that drops repeated tokens is not supported".into());
        }
        Ok(this)
    }

    fn decode(&self, tokens: &[&str]) -> tokenizers::Result<String> {
        match &self.decoder {
            Some(decoder) => decoder.decode(tokens.iter().map(|&token| token.into()).collect()),
            None => Ok(tokens.join(" ")),
        }
    }

    /// The text that a token adds between two others.
    fn within_text(&self, spelling: &str) -> tokenizers::Result<String> {
        let text = self.decode(&[Self::BEFORE, spelling, Self::AFTER])?;
        let own = text.strip_prefix(Self::BEFORE).and_then(|rest| rest.strip_suffix(&self.ending));
        let problem = || format!("the text of {} depends on its neighbours", quoted(spelling));
        Ok(own.ok_or_else(problem)?.into())
    }
}
