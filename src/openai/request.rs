//! What a request's body asks for.

use std::sync::Arc;

use serde::Serialize;

use super::choice::Choice;
use super::{Api, ApiError, GrammarChoice};
use queuellm_engine::{Constraint, Engine, GrammarSource, INVALID_GRAMMAR, Prompt, Request};
use queuellm_grammar::Format;
use queuellm_text::Message;

/// In one request: `n` for each prompt.
pub const MAX_CHOICES: usize = 128;
/// What an allocation costs beyond its contents, with the handle on it.
const ALLOCATION_BYTES: usize = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Endpoint {
    #[default]
    Chat,
    Completion,
    Rank,
}

impl Endpoint {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completion => "/v1/completions",
            Self::Rank => "/v1/rank",
        }
    }
}

/// The members that serialise are part of [`CompletionRequest::hash`]. Those that are skipped do not change the
/// answer, or are hashed in a form of their own.
#[derive(Default, Serialize)]
pub struct CompletionRequest {
    #[serde(skip)]
    pub api: Api,
    /// That of `api`, or the one that it is another form of.
    #[serde(skip)]
    pub endpoint: Endpoint,
    /// At least one.
    #[serde(skip)]
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    /// What the choices' requests share: all but the prompt, the constraint and the seed's offset.
    #[serde(skip)]
    pub request: Request,
    #[serde(skip)]
    pub model: Option<String>,
    #[serde(skip)]
    pub grammar: Option<GrammarChoice>,
    /// Where the body has its grammar, if not in `grammar` or `response_format`.
    #[serde(skip)]
    pub grammar_parameter: Option<&'static str>,
    pub thinking_budget: Option<u32>,
    /// The body says `"seed": -1`, which asks for a random seed.
    #[serde(skip)]
    pub wants_random_seed: bool,
    pub echo: bool,
    #[serde(rename = "return_token_ids")]
    pub token_ids: bool,
    /// For `/v1/responses`: reasoning has its `encrypted_content`.
    pub returns_reasoning: bool,
    /// For the same: the parameters that the response repeats, as JSON.
    #[serde(skip)]
    pub echoed: Vec<(&'static str, String)>,
    #[serde(skip)]
    pub stream: bool,
    #[serde(skip)]
    pub stream_usage: bool,
}

impl CompletionRequest {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    /// The request for one choice. A prompt's choices have consecutive seeds.
    pub fn request_for(&self, choice: usize) -> Request {
        let prompt = self.prompts[choice / self.n].clone();
        let mut request = Request { prompt, ..self.request.clone() };
        let sampling = &mut request.params.sampling;
        sampling.seed = sampling.seed.map(|seed| seed.wrapping_add((choice % self.n) as u64));
        sampling.has_siblings = self.n > 1;
        request
    }

    /// Gives the choices' requests their grammar, or none.
    pub fn constrain(&mut self, grammar: Option<Arc<GrammarSource>>) {
        let thinking_budget = self.thinking_budget.unwrap_or(0);
        self.request.constraint = grammar.map(|grammar| Constraint { grammar, thinking_budget });
    }

    /// The text of the grammar that comes with the request, if one does.
    pub fn grammar_text(&self) -> Option<(Format, &str)> {
        let Some(GrammarChoice::Source(format, text)) = &self.grammar else { return None };
        Some((*format, text))
    }

    /// The grammar that comes with the request, if one does.
    pub fn own_grammar(&self, engine: &Engine) -> Result<Option<Arc<GrammarSource>>, ApiError> {
        let source = match &self.grammar {
            Some(GrammarChoice::Source(format, text)) => engine.grammar_source(*format, text),
            Some(GrammarChoice::Regex(pattern)) => engine.regex_source(pattern),
            Some(GrammarChoice::Loaded { .. }) | None => return Ok(None),
        };
        source.map(Some).map_err(|refusal| self.explain(refusal))
    }

    /// What this and its answer hold, beside what the engine reserves.
    pub fn memory_bytes(&self) -> u64 {
        let prompt = |prompt: &Prompt| match prompt {
            Prompt::Raw(text) => text.capacity(),
            Prompt::Tokens(tokens) => size_of_val(&tokens[..]),
            Prompt::Chat(messages) => {
                let texts = messages.iter().flat_map(Message::texts);
                texts.map(|text| text.capacity() + ALLOCATION_BYTES).sum()
            }
        };
        let grammar = self.grammar.iter().map(|grammar| match grammar {
            GrammarChoice::Source(_, source) | GrammarChoice::Regex(source) => source.capacity(),
            GrammarChoice::Loaded { name, id } => name.len() + id.len(),
        });
        let names = self
            .request
            .params
            .stop
            .iter()
            .chain(&self.model)
            .chain(self.echoed.iter().map(|(_, value)| value))
            .chain([&self.request.caller])
            .chain(&self.request.params.chat.format_description)
            .chain(self.request.params.chat.texts());
        let candidates = self.request.rank.iter().map(|rank| rank.candidates.bytes() as usize);
        let grammar = grammar.chain(candidates);
        let parts = self.prompts.iter().map(prompt).chain(grammar).chain(names.map(String::len));
        let unwritten: usize = parts.map(|bytes| bytes + ALLOCATION_BYTES).sum();
        (size_of::<Self>()
            + unwritten
            + self.request.params.steering_bytes()
            + self.choices() * size_of::<Choice>()) as u64
    }

    /// An error of the engine's, with the parameter named as this endpoint names it.
    pub fn explain(&self, error: impl Into<ApiError>) -> ApiError {
        let mut error = error.into().rename_param(|field| self.parameter(field).to_owned());
        if let (Some(INVALID_GRAMMAR), Some(param)) = (error.code, &error.param) {
            error.message = format!("{param}: {}", error.message);
        }
        error
    }

    /// What this endpoint calls one of the engine's fields.
    pub fn parameter<'a>(&self, field: &'a str) -> &'a str {
        if let Some(own) = self.api.parameter(field) {
            return own;
        }
        match field {
            "gbnf" => self.grammar_parameter.unwrap_or("grammar"),
            "json_schema" => self.grammar_parameter.unwrap_or("response_format"),
            "token_ids" => "prompt",
            "thinking" => "chat_template_kwargs.enable_thinking",
            "top_logprobs" if self.endpoint == Endpoint::Completion => "logprobs",
            _ => field.trim_start_matches("sampling."),
        }
    }
}
