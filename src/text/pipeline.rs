//! Encodes with the `tokenizers` crate's normaliser, pre-tokenizer and model, for a tokenizer that
//! [`crate::bpe`] does not cover. It is given only the text between control tokens.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokenizers::normalizer::Range;
use tokenizers::{
    Model, ModelWrapper, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential,
    OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
};

use super::TokenId;
use super::added::AddedTokens;
use super::vocabulary::{Kind, Vocabulary};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::MIB;
use queuellm_base::show::{excerpt, quoted};

/// A text's growth under the normaliser is measured this many bytes at a time.
const TRIAL_BYTES: usize = 1024;
/// A fragment is spelled with tokens of at most this many bytes.
const LONGEST_PIECE: usize = 48;

pub struct Pipeline {
    pub normalizer: Option<NormalizerWrapper>,
    /// The added tokens that are looked for in normalised text, as that spells them.
    pub normalized_tokens: AddedTokens,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub model: ModelWrapper,
    /// The one control token that text may become, though not by spelling it.
    pub unknown: Option<TokenId>,
    /// The decoder drops a space from the start of a text.
    pub adds_leading_space: bool,
}

/// Runs the `tokenizers` crate's code, which panics on some malformed files.
pub fn guarded<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|error| bad_input!("{error}")),
        Err(_) => Err(bad_input!("the tokenizers library failed on it")),
    }
}

impl Pipeline {
    /// The crate keeps several allocations for each word and each token, and either may be as short
    /// as a character.
    pub fn encoding_bytes(text_bytes: u64) -> u64 {
        text_bytes.saturating_mul(768).saturating_add(2 * MIB)
    }

    /// Appends the tokens of a stretch of text. `is_first` says that nothing comes before it.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        is_first: bool,
        tokens: &mut Vec<TokenId>,
    ) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        guarded(|| {
            let normalized = self.normalize(text, is_first)?;
            let (text, mut done) = (normalized.get(), 0);
            loop {
                let found = self.normalized_tokens.find(text, done, |_| false);
                let end = found.as_ref().map_or(text.len(), |(_, span)| span.start);
                if done < end {
                    let part = normalized.slice(Range::Normalized(done..end));
                    self.encode_words(vocabulary, part.ok_or("a character is cut")?, tokens)?;
                }
                let Some((id, span)) = found else { return Ok(()) };
                tokens.push(id);
                done = span.end;
            }
        })
        .map_err(|error| bad_input!("the text cannot be tokenized: {error}"))
    }

    /// Text that continues other text. If the usual tokens add a space or change a letter, the
    /// longest tokens that spell the text exactly take their place, where the vocabulary has such.
    pub fn respell(vocabulary: &Vocabulary, text: &str, usual: Vec<TokenId>) -> Vec<TokenId> {
        if usual.iter().flat_map(|&id| vocabulary.bytes(id)).eq(text.as_bytes()) {
            return usual;
        }
        let (mut rest, mut exact) = (text.as_bytes(), Vec::new());
        while let [first, ..] = *rest {
            let mut lengths = (1..=rest.len().min(LONGEST_PIECE)).rev();
            let longest = lengths.find_map(|length| vocabulary.piece(&rest[..length]));
            let Some(id) = longest.or(vocabulary.byte_token(first)) else { return usual };
            exact.push(id);
            rest = &rest[vocabulary.bytes(id).len()..];
        }
        exact
    }

    fn normalize(&self, text: &str, is_first: bool) -> tokenizers::Result<NormalizedString> {
        // Metaspace tells the start of a text by its offset.
        let mut normalized = match is_first {
            true => NormalizedString::from(text),
            false => NormalizedString::from([" ", text].concat())
                .slice(Range::Original(1..))
                .ok_or("a character is cut")?,
        };
        if let Some(normalizer) = &self.normalizer {
            check_growth(normalizer, text)?;
            normalizer.normalize(&mut normalized)?;
        }
        Ok(normalized)
    }

    fn encode_words(
        &self,
        vocabulary: &Vocabulary,
        text: NormalizedString,
        tokens: &mut Vec<TokenId>,
    ) -> tokenizers::Result<()> {
        let mut words = PreTokenizedString::from(text);
        self.pre_tokenizer.iter().try_for_each(|step| step.pre_tokenize(&mut words))?;
        let words = words.get_splits(OffsetReferential::Normalized, OffsetType::None);
        words.iter().try_for_each(|(word, ..)| self.encode_word(vocabulary, word, tokens))
    }

    /// A model's own vocabulary may hold control tokens, as Unigram's does. A word that would
    /// become one is cut inside each such spelling, and encoded in parts.
    fn encode_word(
        &self,
        vocabulary: &Vocabulary,
        word: &str,
        tokens: &mut Vec<TokenId>,
    ) -> tokenizers::Result<()> {
        let ids = Vec::from_iter(self.model.tokenize(word)?.iter().map(|token| token.id));
        let spelling = |id| str::from_utf8(vocabulary.bytes(id)).unwrap_or_default();
        let mut controls = ids.iter().copied().filter(|&id| vocabulary.kind(id) == Kind::Control);
        let spells_unknown = self.unknown.is_some_and(|id| word.contains(spelling(id)));
        let Some(control) = controls.find(|&id| Some(id) != self.unknown || spells_unknown) else {
            tokens.extend(ids);
            return Ok(());
        };
        drop(ids);
        let spelled = word.match_indices(spelling(control));
        let mut cuts = Vec::from_iter(spelled.map(|(at, _)| word.ceil_char_boundary(at + 1)));
        cuts.retain(|&cut| cut < word.len());
        if cuts.is_empty() {
            let last = word.floor_char_boundary(word.len().saturating_sub(1));
            match word.ceil_char_boundary(word.len() / 2).min(last) {
                0 => return Err(format!("only a control token stands for {}", quoted(word)).into()),
                middle => cuts.push(middle),
            }
        }
        let mut done = 0;
        cuts.into_iter().chain([word.len()]).try_for_each(|cut| {
            self.encode_word(vocabulary, &word[std::mem::replace(&mut done, cut)..cut], tokens)
        })
    }
}

/// NFKC makes 18 characters of one. [`Pipeline::encoding_bytes`] allows for about one to a byte.
fn check_growth(normalizer: &NormalizerWrapper, text: &str) -> tokenizers::Result<()> {
    let limit = text.len() + text.len() / 64 + TRIAL_BYTES;
    let (mut rest, mut characters) = (text, 0);
    while !rest.is_empty() {
        let (piece, later) = rest.split_at(rest.floor_char_boundary(TRIAL_BYTES));
        let mut normalized = NormalizedString::from(piece);
        normalizer.normalize(&mut normalized)?;
        (rest, characters) = (later, characters + normalized.get().chars().count());
        if characters > limit {
            let text = excerpt(text);
            return Err(format!("normalising {text:?} gives more than {limit} characters").into());
        }
    }
    Ok(())
}
