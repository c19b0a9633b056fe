//! A model's tokenizer: text and conversations to token ids, and ids to bytes.

use std::sync::{Arc, OnceLock};

use super::added::AddedTokens;
use super::bpe::Scratch;
use super::calls::{CallFormat, Candidates};
use super::format::{ChatFormat, ChatFormats, ReasoningSyntax};
use super::output::Reasoning;
use super::pipeline::Pipeline;
use super::source::{self, Encoder, Options, TokenizerSpec};
use super::template::Template;
use super::vocabulary::{Alphabet, Kind, Vocabulary};
use super::words::{Space, spaces_after_text};
use super::{ChatOptions, Message, TokenId, chat};
use queuellm_base::error::{Result, bad_input};
use queuellm_base::memory::{Bytes, KIB, MIB};
use queuellm_base::show;
use queuellm_formats::TextSource;

const MAX_TEXT_BYTES: u64 = 256 * MIB;
/// Merging holds a whole word, at many times its size.
const MAX_WORD_BYTES: u64 = MIB;

pub struct Tokenizer {
    vocabulary: Vocabulary,
    added: AddedTokens,
    encoder: Encoder,
    /// The token that every text starts with, if the model wants one.
    bos: Option<TokenId>,
    end_tokens: Vec<TokenId>,
    reasoning: Option<Reasoning>,
    reasoning_format: Option<&'static ChatFormat>,
    /// A missing or broken template matters only to a conversation.
    template: Result<Template>,
    call_candidates: Candidates,
    /// Found when it is first needed, since that takes trials of the template.
    call_format: OnceLock<Arc<CallFormat>>,
}

impl Tokenizer {
    /// Knows no chat format but [`ChatFormat::COMMON`].
    pub fn load(source: TextSource) -> Result<Self> {
        Self::load_within(source, &ChatFormats::default(), u64::MAX)
    }

    /// Refuses a file of the general pipeline that would take more than `free_bytes` to load.
    pub fn load_within(source: TextSource, formats: &ChatFormats, free_bytes: u64) -> Result<Self> {
        let TokenizerSpec { vocabulary, mut added, mut encoder, usage } =
            source::definition(&source, &Options { free_bytes, controls: formats.controls() })?;
        let tags = formats.tags();
        added.iter_mut().for_each(|it| it.is_reasoning_tag = tags.contains(&it.content.as_str()));
        let added = AddedTokens::new(added);
        let conventions = formats.identify(&added, usage.template.as_deref());

        let ids = 0..vocabulary.size() as TokenId;
        let known_ends = conventions.end_tokens.iter().filter_map(|spelling| added.get(spelling));
        let mut end_tokens = usage.end_tokens;
        end_tokens.extend(known_ends.filter(|token| token.is_control()).map(|token| token.id));
        end_tokens.retain(|id| ids.contains(id));
        if let Some(ReasoningSyntax::Channels(channels)) =
            conventions.reasoning.map(|it| it.reasoning)
        {
            // The end of a message is not the end of the turn.
            end_tokens.retain(|&id| vocabulary.bytes(id) != channels.end.as_bytes());
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        if let Some(bos) = usage.bos.filter(|id| !ids.contains(id)) {
            return Err(bad_input!("the tokenizer's BOS token, {bos}, is not in its vocabulary"));
        }
        match &mut encoder {
            Encoder::Bpe(words, bpe) => {
                if vocabulary.alphabet() == Alphabet::SentencePiece && !bpe.whole_words {
                    let pieces = ids.filter(|&id| vocabulary.kind(id) == Kind::Piece);
                    let before_spaces = pieces
                        .map(|id| vocabulary.bytes(id))
                        .flat_map(|bytes| spaces_after_text(bytes).map(|at| bytes[at - 1]));
                    words.bytes_before_spaces = Some(before_spaces.collect());
                }
            }
            // A rare character in a message must not end its turn.
            Encoder::Pipeline(pipeline) => {
                pipeline.unknown.take_if(|id| end_tokens.contains(id) || usage.bos == Some(*id));
            }
        }
        let template = match usage.template.as_deref().or(conventions.fallback_template) {
            Some(template) => Template::compile(template, usage.template_tokens),
            None => Err(bad_input!("the model has no chat template; {}", Template::RAW_MODE_HINT)),
        };
        let mut tokenizer = Self {
            vocabulary,
            added,
            encoder,
            bos: usage.bos,
            end_tokens,
            reasoning: None,
            reasoning_format: conventions.reasoning.filter(|_| conventions.is_reasoning_model),
            template,
            call_candidates: conventions.calls,
            call_format: OnceLock::new(),
        };
        let reasoning = conventions.reasoning.map(|it| Reasoning::new(it.reasoning, &tokenizer));
        tokenizer.reasoning = reasoning.transpose()?;
        Ok(tokenizer)
    }

    /// Checks that a draft model's ids stand for the same text as this model's. Either may have
    /// more ids than the other, and control tokens may differ: such a guess is merely wrong.
    pub fn check_draft(&self, source: TextSource, free_bytes: u64) -> Result<()> {
        let (own, draft) = (&self.vocabulary, source::vocabulary(&source, free_bytes)?);
        let differs = |&id: &TokenId| {
            !own.is_control(id) && !draft.is_control(id) && own.bytes(id) != draft.bytes(id)
        };
        let Some(id) = (0..own.size().min(draft.size()) as TokenId).find(differs) else {
            return Ok(());
        };
        Err(bad_input!(
            "the draft model has another tokenizer: token {id} is {} there and {} in the model",
            show::quoted(&String::from_utf8_lossy(draft.bytes(id))),
            show::quoted(&String::from_utf8_lossy(own.bytes(id))),
        ))
    }

    /// The pre-tokenizer that is used in place of what the model's files say.
    pub fn correction(&self) -> Option<&'static str> {
        let Encoder::Bpe(words, _) = &self.encoder else { return None };
        words.correction
    }

    /// One more than the highest id.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.size()
    }

    /// Raw text, in which control tokens count as such, with exactly one BOS if the model uses one.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<TokenId>> {
        self.encode_prompt(text, &self.added, |_| true)
    }

    /// A conversation through the model's template. Content stays text.
    pub fn encode_chat(
        &self,
        messages: &[Message],
        mut options: ChatOptions<'_>,
    ) -> Result<Vec<TokenId>> {
        let template = self.template.as_ref().map_err(Clone::clone)?;
        let uses_tools = !options.tools.is_empty() || messages.iter().any(Message::uses_tools);
        let calls = uses_tools.then(|| self.call_format()).transpose()?.map(Arc::as_ref);
        let added = calls.map_or(&self.added, |format| &format.added);
        let format = self.reasoning_format.unwrap_or(&ChatFormat::COMMON);
        options.effort = options.effort.map(|asked| format.effort(asked));
        let chat::Rendered { text, quoted } =
            chat::render(template, added, calls, messages, options)?;
        self.encode_prompt(&text, added, |at| quoted.binary_search(&(at as u32)).is_err())
    }

    /// How the model calls tools. It fails only for a model that cannot chat.
    pub fn call_format(&self) -> Result<&Arc<CallFormat>> {
        let template = self.template.as_ref().map_err(Clone::clone)?;
        let find = || Arc::new(CallFormat::new(self, template, &self.added, &self.call_candidates));
        Ok(self.call_format.get_or_init(find))
    }

    /// Text that continues other text: no BOS, no added space, no control tokens.
    pub fn encode_fragment(&self, text: &str) -> Result<Vec<TokenId>> {
        let tokens = self.encode(text, true, &self.added, |_| false)?;
        Ok(match self.encoder {
            Encoder::Bpe(..) => tokens,
            Encoder::Pipeline(_) => Pipeline::respell(&self.vocabulary, text, tokens),
        })
    }

    fn encode_prompt(
        &self,
        text: &str,
        added: &AddedTokens,
        may_control: impl Fn(usize) -> bool,
    ) -> Result<Vec<TokenId>> {
        let mut tokens = self.encode(text, false, added, may_control)?;
        if let Some(bos) = self.bos {
            let spelled = tokens.iter().take_while(|&&id| id == bos).count();
            tokens.splice(..spelled, [bos]);
        }
        tokens.shrink_to_fit();
        Ok(tokens)
    }

    fn encode(
        &self,
        text: &str,
        is_fragment: bool,
        added: &AddedTokens,
        may_control: impl Fn(usize) -> bool,
    ) -> Result<Vec<TokenId>> {
        if text.len() as u64 > MAX_TEXT_BYTES {
            return Err(bad_input!("the text is longer than {}", Bytes(MAX_TEXT_BYTES)));
        }
        let (mut tokens, mut scratch, mut done) = (Vec::new(), Scratch::default(), 0);
        loop {
            let found = added.find(text, done, &may_control);
            let stretch = &text[done..found.as_ref().map_or(text.len(), |(_, span)| span.start)];
            match &self.encoder {
                Encoder::Bpe(words, bpe) => {
                    let space = match done {
                        _ if is_fragment => Space::Never,
                        0 => words.space_at_start,
                        _ => words.space_after_token,
                    };
                    words.split(stretch, self.vocabulary.alphabet(), space, &mut |word| {
                        if word.len() as u64 > MAX_WORD_BYTES {
                            let limit = Bytes(MAX_WORD_BYTES);
                            return Err(bad_input!(
                                "the text has an unbroken run of more than {limit}"
                            ));
                        }
                        bpe.encode(&self.vocabulary, word, &mut scratch, &mut tokens);
                        Ok(())
                    })?;
                }
                Encoder::Pipeline(pipeline) => {
                    let is_first = done == 0 && !is_fragment;
                    pipeline.encode(&self.vocabulary, stretch, is_first, &mut tokens)?;
                }
            }
            let Some((id, span)) = found else { return Ok(tokens) };
            tokens.push(id);
            done = span.end;
        }
    }

    /// An upper bound on the memory that encoding this much text takes while it runs.
    /// For a conversation, count each turn's markup too. `benches/text.rs` checks the figures.
    pub fn encoding_bytes(&self, text_bytes: usize) -> u64 {
        let text = text_bytes as u64;
        let Encoder::Bpe(words, _) = &self.encoder else { return Pipeline::encoding_bytes(text) };
        // NFC can treble a text, and keeps offsets for each byte of the result.
        let (per_byte, per_word_byte) = if words.nfc { (112, 32) } else { (24, 32) };
        let word = text.min(MAX_WORD_BYTES);
        text.saturating_mul(per_byte).saturating_add(word * per_word_byte + 512 * KIB)
    }

    /// The bytes that a token stands for; a control token's spelling; nothing for an unknown id.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// True for special tokens, reasoning tags, and ids that the tokenizer does not have.
    pub fn is_control(&self, token: TokenId) -> bool {
        self.vocabulary.is_control(token)
    }

    /// The token that every prompt starts with, if the model wants one.
    pub fn bos(&self) -> Option<TokenId> {
        self.bos
    }

    /// Every token that ends a text or a turn.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// The control tokens that a text spells.
    pub fn controls_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = TokenId> {
        self.added.controls_in(text)
    }

    pub(crate) fn added_id(&self, spelling: &str) -> Result<TokenId> {
        let token = self.added.get(spelling).map(|token| token.id);
        token.ok_or_else(|| bad_input!("the tokenizer has no token {}", show::quoted(spelling)))
    }

    /// How output is divided, if the vocabulary has tokens for reasoning.
    pub fn reasoning(&self) -> Option<&Reasoning> {
        self.reasoning.as_ref()
    }

    /// Unset for a model whose template knows nothing of reasoning.
    pub fn reasoning_format(&self) -> Option<&'static ChatFormat> {
        self.reasoning_format
    }

    /// Whether the chat template reads [`ChatOptions::thinking`].
    pub fn has_thinking_switch(&self) -> bool {
        self.template.as_ref().is_ok_and(|template| template.has_thinking_switch)
    }

    /// Whether the chat template reads [`ChatOptions::date`].
    pub fn shows_date(&self) -> bool {
        self.template.as_ref().is_ok_and(|template| template.shows_date)
    }

    /// SentencePiece puts a space before a text, which is not part of a reply.
    pub fn adds_leading_space(&self) -> bool {
        match &self.encoder {
            Encoder::Bpe(words, _) => words.space_at_start != Space::Never,
            Encoder::Pipeline(pipeline) => pipeline.adds_leading_space,
        }
    }
}
