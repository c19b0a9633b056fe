//! What a request's body asks for.

use std::cmp::Ordering;
use std::sync::Arc;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::choice::Choice;
use super::{ApiError, GrammarChoice};
use queuellm_engine::{Engine, GrammarSource, Prompt, Refusal, Request};
use queuellm_text::Message;

/// In one request: `n` for each prompt.
pub const MAX_CHOICES: usize = 128;
/// What an allocation costs beyond its contents, with the handle on it.
const ALLOCATION_BYTES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completion,
}

impl Endpoint {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completion => "/v1/completions",
        }
    }

    pub fn of_path(path: &str) -> Option<Self> {
        [Self::Chat, Self::Completion].into_iter().find(|known| known.path() == path)
    }
}

pub struct Order {
    pub endpoint: Endpoint,
    /// At least one.
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    /// What the choices' requests share: all but the prompt, the constraint and the seed's offset.
    pub request: Request,
    pub model: Option<String>,
    pub grammar: Option<GrammarChoice>,
    pub thinking_budget: Option<u32>,
    /// The body says `"seed": -1`, which asks for one to be drawn.
    pub draws_seed: bool,
    pub echo: bool,
    pub token_ids: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

impl Order {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    /// The request for one choice. A prompt's choices have consecutive seeds.
    pub fn request_for(&self, choice: usize) -> Request {
        let prompt = self.prompts[choice / self.n].clone();
        let mut request = Request { prompt, ..self.request.clone() };
        let seed = &mut request.sampling.seed;
        *seed = seed.map(|seed| seed.wrapping_add((choice % self.n) as u64));
        request
    }

    /// The grammar that comes with the request, if one does.
    pub fn own_grammar(&self, engine: &Engine) -> Result<Option<Arc<GrammarSource>>, ApiError> {
        let Some(GrammarChoice::Source(format, text)) = &self.grammar else { return Ok(None) };
        engine.grammar_source(*format, text).map(Some).map_err(|refusal| self.explain(refusal))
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
            GrammarChoice::Source(_, source) => source.capacity(),
            GrammarChoice::Loaded { name, id } => name.len() + id.len(),
        });
        let names = self
            .request
            .stop
            .iter()
            .chain(&self.model)
            .chain([&self.request.caller])
            .chain(&self.request.chat.format_description);
        let parts = self.prompts.iter().map(prompt).chain(grammar).chain(names.map(String::len));
        let held: usize = parts.map(|bytes| bytes + ALLOCATION_BYTES).sum();
        (size_of::<Self>() + held + self.choices() * size_of::<Choice>()) as u64
    }

    /// A refusal in the words of this endpoint.
    pub fn explain(&self, refusal: Refusal) -> ApiError {
        ApiError::of_refusal(refusal, |field| self.parameter(field))
    }

    /// What this endpoint calls one of the engine's fields.
    pub fn parameter(&self, field: &'static str) -> &'static str {
        match field {
            "token_ids" => "prompt",
            "thinking" => "chat_template_kwargs.enable_thinking",
            "top_logprobs" if self.endpoint == Endpoint::Completion => "logprobs",
            _ => field.trim_start_matches("sampling."),
        }
    }

    /// An order in which those that begin alike are neighbours.
    pub fn compare_prompts(&self, other: &Self) -> Ordering {
        fn turn(message: &Message) -> (&str, &str) {
            (&message.role, &message.content)
        }
        let rank = |prompt: &Prompt| match prompt {
            Prompt::Raw(_) => 0,
            Prompt::Chat(_) => 1,
            Prompt::Tokens(_) => 2,
        };
        match (&self.prompts[0], &other.prompts[0]) {
            (Prompt::Raw(own), Prompt::Raw(other)) => own.cmp(other),
            (Prompt::Tokens(own), Prompt::Tokens(other)) => own.cmp(other),
            (Prompt::Chat(own), Prompt::Chat(other)) => {
                own.iter().map(turn).cmp(other.iter().map(turn))
            }
            (own, other) => rank(own).cmp(&rank(other)),
        }
    }

    /// Covers all that decides the answer, however the body was spelled. Batch outputs store it, so
    /// a new parameter must leave it as it is wherever that is not given.
    pub fn hash(&self, grammar_id: Option<&str>) -> [u8; 32] {
        let (request, sampling) = (&self.request, &self.request.sampling);
        let mut settings = json!({
            "url": self.endpoint.path(),
            "n": self.n,
            "max_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "seed": sampling.seed,
            "stop": request.stop,
            "ignore_eos": request.ignore_eos,
            "logprobs": request.logprobs.then_some(request.top_logprobs),
            "echo": self.echo,
            "return_token_ids": self.token_ids,
            "grammar_id": grammar_id,
            "thinking": request.chat.thinking,
            "thinking_budget": self.thinking_budget,
            "continue_final_message": request.chat.continue_final_message,
            "add_generation_prompt": request.chat.add_generation_prompt,
            "date": request.chat.date,
            "format_description": request.chat.format_description,
        });
        if let Some(members) = settings.as_object_mut() {
            members.retain(|_, value| !value.is_null());
        }
        let mut hash = Sha256::new().chain_update(settings.to_string());
        let mut add = |tag: &str, bytes: &[u8]| {
            hash.update(format!("{tag} {}\n", bytes.len()));
            hash.update(bytes);
        };
        for prompt in &self.prompts {
            match prompt {
                Prompt::Raw(text) => add("text", text.as_bytes()),
                Prompt::Chat(turns) => {
                    for Message { role, content, name } in turns {
                        add(role, content.as_bytes());
                        name.iter().for_each(|name| add("name", name.as_bytes()));
                    }
                }
                Prompt::Tokens(tokens) => {
                    add("tokens", &Vec::from_iter(tokens.iter().flat_map(|id| id.to_le_bytes())));
                }
            }
        }
        hash.finalize().into()
    }
}
