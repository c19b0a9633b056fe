//! vLLM's `/tokenize` and `/detokenize`.

use std::borrow::Cow;

use super::fields::{Field, Object};
use super::{ApiError, CompletionRequest, Endpoint, Json, logprobs};
use queuellm_engine::{Engine, Prompt};
use queuellm_text::{TextStream, TokenId, Tokenizer};

type Result<T> = std::result::Result<T, ApiError>;

/// The body of a completion or of a chat, of which only the prompt is wanted.
pub struct Tokenize {
    pub completion: CompletionRequest,
    adds_bos: bool,
    pub with_spellings: bool,
}

impl Tokenize {
    pub fn of(completion: CompletionRequest) -> Self {
        Self { completion, adds_bos: true, with_spellings: false }
    }

    pub fn parse(body: &str) -> Result<Self> {
        let mut body = Object::parse(body, "the body")?;
        let adds_bos = body.get("add_special_tokens", Field::boolean)?.unwrap_or(true);
        let with_spellings = body.flag("return_token_strs")?;
        let endpoint = if body.has("messages") { Endpoint::Chat } else { Endpoint::Completion };
        let completion = CompletionRequest::read(endpoint, body)?;
        match completion.prompts[..] {
            [Prompt::Raw(_) | Prompt::Chat(_)] => Ok(Self { completion, adds_bos, with_spellings }),
            _ => Err(ApiError::invalid("prompt", "must be a string")),
        }
    }

    /// Those that the model would be given, even if they are more than its context holds.
    pub fn tokens(&self, engine: &Engine) -> Result<Vec<TokenId>> {
        let (completion, tokenizer) = (&self.completion, engine.tokenizer());
        let tokens = engine.prompt_tokens(completion.request_for(0));
        let mut tokens = tokens.map_err(|refusal| completion.explain(refusal))?;
        if let (Prompt::Raw(text), Some(bos), false) =
            (&completion.prompts[0], tokenizer.bos(), self.adds_bos)
            && tokens.first() == Some(&bos)
            && !text.as_bytes().starts_with(tokenizer.token_bytes(bos))
        {
            tokens.remove(0);
        }
        Ok(tokens)
    }

    pub fn response<'a>(&self, tokens: &'a [TokenId], engine: &'a Engine) -> Json<'a> {
        let spell = |&token: &TokenId| Json::of(logprobs::spelling(token, engine.tokenizer()));
        let spellings = self.with_spellings.then(|| Json::list(tokens.iter().map(spell)));
        Json::object(vec![
            ("count", Json::of(tokens.len())),
            ("max_model_len", Json::of(engine.info().context)),
            ("tokens", Json::list(tokens.iter().map(Json::of))),
            ("token_strs", spellings.unwrap_or(Json::of(()))),
        ])
    }
}

pub struct Detokenize {
    pub model: Option<String>,
    tokens: Vec<TokenId>,
}

impl Detokenize {
    pub fn parse(body: &str) -> Result<Self> {
        let mut body = Object::parse(body, "the body")?;
        let model = body.get("model", Field::string)?.filter(|name| !name.is_empty());
        let list = body.require("tokens")?;
        let tokens =
            serde_json::from_str(list.text()).map_err(|_| list.must_be("a list of token ids"))?;
        body.finish().map(|()| Self { model, tokens })
    }

    pub fn check(&self, tokenizer: &Tokenizer) -> Result<()> {
        let size = tokenizer.vocab_size();
        let Some(at) = self.tokens.iter().position(|&token| token as usize >= size) else {
            return Ok(());
        };
        let problem = format!("must be below {size}, but has {} at index {at}", self.tokens[at]);
        Err(ApiError::invalid("tokens", problem))
    }

    pub fn response<'a>(&'a self, tokenizer: &'a Tokenizer) -> Json<'a> {
        let parts = spelled(&self.tokens, tokenizer).enumerate().map(|(at, part)| {
            // The space that SentencePiece puts before a text is no part of it.
            let is_added = at == 0 && tokenizer.adds_leading_space() && part.starts_with(' ');
            if is_added { part[1..].to_owned().into() } else { part }
        });
        Json::object(vec![("prompt", Json::concatenation(parts))])
    }
}

/// The text of tokens, in whole characters, with control tokens spelled out.
pub fn spelled<'a>(
    tokens: &'a [TokenId],
    tokenizer: &'a Tokenizer,
) -> impl Iterator<Item = Cow<'a, str>> + Send + 'a {
    let mut stream = TextStream::new(&[]);
    tokens.iter().map(Some).chain([None]).map(move |token| {
        let mut text = String::new();
        match token {
            Some(&token) => _ = stream.push(tokenizer.token_bytes(token), &mut text),
            None => stream.finish(&mut text),
        }
        text.into()
    })
}
