//! One line of the input, as a request or as an error.

use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::input::Line;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::Bytes;
use queuellm_base::show::excerpt;
use queuellm_engine::{DEFAULT_MAX_TOKENS, Params, Prompt};
use queuellm_openai::{
    Api, CompletionRequest, Endpoint, GrammarChoice, MAX_CHOICES, Object, names_model,
};
use queuellm_text::Message;

const MAX_ID_BYTES: usize = 512;
/// In a line that was made from a row, this member says why the row is no request.
pub const PROBLEM: &str = "problem";

/// The first half of a SHA-256.
pub type Hash = [u8; 16];

pub fn hash(parts: &[&[u8]]) -> Hash {
    let whole = parts.iter().fold(Sha256::new(), |hash, part| hash.chain_update(part)).finalize();
    std::array::from_fn(|index| whole[index])
}

/// What the command line and the settings decide for every line.
#[derive(Default)]
pub struct Defaults {
    pub model: String,
    pub max_tokens: Option<u32>,
    pub grammar_id: Option<String>,
    pub thinking_budget: Option<u32>,
    pub seed: u64,
    /// The batch runs in a server, so a line may have `grammar_name`.
    pub has_loaded_grammars: bool,
    /// For what a line leaves unset.
    pub params: Params,
    pub system: Option<String>,
    pub samples: Option<usize>,
    /// The lines were made from a table's rows.
    pub are_rows: bool,
}

/// What a record says about its line.
pub struct LineId {
    pub line: u64,
    pub is_row: bool,
    pub custom_id: Option<String>,
    /// The line spells its id as a number, and so does its record.
    pub has_numeric_id: bool,
    /// The members that OpenAI's format lacks, which the record repeats.
    pub extras: Vec<(String, Box<RawValue>)>,
    /// Of the request, or of the text where that is no request.
    pub hash: Hash,
    /// What 0.1 made of the same line, for the records and journals that it wrote.
    pub older_hash: Hash,
    /// Of the request without its `max_tokens`, and that limit.
    pub unlimited_hash: Hash,
    pub limit: u32,
}

impl LineId {
    /// What a message calls the line.
    pub fn place(&self) -> String {
        match (self.line, &self.custom_id) {
            (row, _) if self.is_row => format!("row {row}"),
            (line, Some(id)) => format!("line {line} ({:?})", excerpt(id)),
            (line, None) => format!("line {line}"),
        }
    }

    pub fn extra_bytes(&self) -> u64 {
        self.extras.iter().map(|(name, value)| (name.len() + value.get().len() + 96) as u64).sum()
    }
}

pub struct ParsedLine {
    pub line_id: LineId,
    pub completion: Result<CompletionRequest, ApiError>,
}

impl Defaults {
    /// The options that `batch` shares with `run`. `body` is the line's text of the request.
    fn apply_options(
        &self,
        completion: &mut CompletionRequest,
        body: &str,
    ) -> Result<(), ApiError> {
        let (own, given) = (&mut completion.request.params, &self.params);
        for prompt in &mut completion.prompts {
            let Prompt::Chat(messages) = prompt else { continue };
            own.chat.thinking = own.chat.thinking.or(given.chat.thinking);
            if let Some(text) = &self.system
                && messages.iter().all(|message| message.role != "system")
            {
                messages.insert(0, Message::new("system", text));
            }
        }
        if completion.endpoint == Endpoint::Rank
            || *given == Params::default() && self.samples.is_none()
        {
            return Ok(());
        }
        // A line that says `"n": 1` or `"stop": []` has set it.
        let body = Object::parse(body, "the body")?;
        let lacks = |name| !body.has(name);
        own.max_tokens = own.max_tokens.or(given.max_tokens);
        own.sampling = own.sampling.or(&given.sampling);
        own.plain_masking |= given.plain_masking && lacks("plain_masking");
        own.ignore_eos |= given.ignore_eos && lacks("ignore_eos");
        if own.stop.is_empty() && lacks("stop") {
            own.stop.clone_from(&given.stop);
        }
        let takes_samples = lacks("n") && completion.api != Api::Responses;
        completion.n = self.samples.filter(|_| takes_samples).unwrap_or(completion.n);
        if completion.choices() > MAX_CHOICES {
            let problem = format_args!("times --samples must be at most {MAX_CHOICES} prompts");
            return Err(ApiError::invalid("prompt", problem));
        }
        Ok(())
    }

    /// Fills in what the line leaves open. Gives the hash, the older hash and the unlimited hash of the
    /// result, and its limit.
    fn complete(
        &self,
        completion: &mut CompletionRequest,
        custom_id: &str,
    ) -> Result<([Hash; 3], u32), ApiError> {
        let grammar_id = match &completion.grammar {
            Some(GrammarChoice::Loaded { .. }) if !self.has_loaded_grammars => {
                let problem = "needs a server: give grammar, response_format or --grammar";
                return Err(ApiError::invalid("grammar_name", problem));
            }
            Some(own) => Some(own.key()),
            None => {
                completion.thinking_budget = completion.thinking_budget.or(self.thinking_budget);
                self.grammar_id.clone()
            }
        };
        let request = &mut completion.request;
        // Fifty-three bits survive any JSON reader.
        let mixed = u128::from_be_bytes(hash(&[&self.seed.to_le_bytes(), custom_id.as_bytes()]));
        request.params.sampling.seed.get_or_insert((mixed >> (128 - 53)) as u64);
        // As one caller's, lines keep the order that they are submitted in.
        request.caller.clear();
        let (limit, is_chat) =
            (request.params.max_tokens.or(self.max_tokens), completion.endpoint == Endpoint::Chat);
        let hash_of = |completion: &CompletionRequest, default: u32| {
            hash(&[
                &completion.hash(grammar_id.as_deref()),
                &limit.unwrap_or(default).to_le_bytes(),
            ])
        };
        let default = if is_chat { u32::MAX } else { DEFAULT_MAX_TOKENS };
        let own = hash_of(completion, default);
        let max_tokens = completion.request.params.max_tokens.take();
        let unlimited = hash(&[&completion.hash(grammar_id.as_deref())]);
        completion.request.params.max_tokens = max_tokens;

        // 0.1 limited chats too, took -1 for a seed like any other, and ignored the description.
        let (request, seed) = (completion.request.clone(), completion.request.params.sampling.seed);
        completion.request.params.sampling.seed =
            if completion.wants_random_seed { Some(u64::MAX) } else { seed };
        completion.request.params.chat.format_description = None;
        // It always masked, and so had no option for that.
        completion.request.params.plain_masking = false;
        let older = hash_of(completion, DEFAULT_MAX_TOKENS);
        completion.request = request;
        Ok(([own, older, unlimited], limit.unwrap_or(default)))
    }
}

/// Reads the lines of one file: in order, until it knows their `model`.
pub struct Reader<'a> {
    defaults: &'a Defaults,
    line_limit: usize,
    /// What the first line that names a model calls it.
    pub model: Option<String>,
}

impl<'a> Reader<'a> {
    pub fn new(defaults: &'a Defaults, line_limit: usize) -> Self {
        Self { defaults, line_limit, model: None }
    }

    pub fn read(&mut self, line: &Line) -> ParsedLine {
        // Whatever is wrong further on, the record should name the line's custom_id.
        let text = line.bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let (mut members, syntax) = Object::salvage(text, "the line");
        let mut has_numeric_id = false;
        let custom_id = members.require("custom_id").and_then(|field| {
            let number = field.integer(i64::MIN.into(), u64::MAX.into());
            has_numeric_id = number.is_ok();
            match number.map(|number| number.to_string()).or_else(|_| field.string()) {
                Ok(id) if (1..=MAX_ID_BYTES).contains(&id.len()) => Ok(id),
                _ => Err(field.must_be(format_args!(
                    "a whole number, or a string of 1 to {MAX_ID_BYTES} bytes"
                ))),
            }
        });
        let read = self.check_text(line, text).and(syntax).and(custom_id.clone()).and_then(|id| {
            if let Some(problem) = self.defaults.are_rows.then(|| members.take(PROBLEM)).flatten() {
                return Err(Kind::Invalid.error(problem.string()?));
            }
            let (mut completion, body) = request_of(&mut members)?;
            self.check_model(completion.model.as_deref())?;
            self.defaults.apply_options(&mut completion, body)?;
            Ok((self.defaults.complete(&mut completion, &id)?, completion))
        });
        let of_text = |_| ([hash(&[line.bytes.trim_ascii()]); 3], 0);
        let ([hash, older_hash, unlimited_hash], limit) =
            read.as_ref().map_or_else(of_text, |read| read.0);
        let extras = members.into_rest().into_iter().filter(|(name, _)| !is_request_member(name));
        let line_id = LineId {
            line: line.number,
            is_row: self.defaults.are_rows,
            custom_id: custom_id.ok(),
            has_numeric_id,
            extras: extras.map(|(name, value)| (name, value.to_owned())).collect(),
            hash,
            older_hash,
            unlimited_hash,
            limit,
        };
        ParsedLine { line_id, completion: read.map(|(_, completion)| completion) }
    }

    fn check_text(&self, line: &Line, valid: &str) -> Result<(), ApiError> {
        if line.is_cut {
            let limit = Bytes(self.line_limit as u64);
            let rule = "16MiB, or a 64th of --memory if that is less";
            let message = format!("the line is longer than the limit of {limit} ({rule})");
            return Err(Kind::TooLarge.error(message));
        }
        let Some(byte) = line.bytes.get(valid.len()) else { return Ok(()) };
        let place = valid.len() + 1;
        let message =
            format!("the line is not text (byte {place} is {byte:#04x}); save it as UTF-8");
        Err(Kind::Invalid.error(message).coded("invalid_encoding"))
    }

    /// A file is written for one model, and `--model` stands in for that one.
    fn check_model(&mut self, named: Option<&str>) -> Result<(), ApiError> {
        let Some(named) = named else { return Ok(()) };
        let is_ours = names_model(named, &self.defaults.model);
        let named = if is_ours { self.defaults.model.clone() } else { excerpt(named) };
        let first = self.model.get_or_insert_with(|| named.clone());
        if is_ours || *first == named {
            return Ok(());
        }
        let problem =
            format!("is {named:?}, but the file is for {first:?}, as an earlier line says");
        Err(ApiError::invalid("model", problem).coded("model_not_found"))
    }
}

fn is_request_member(name: &str) -> bool {
    ["method", "url", "body"].contains(&name)
}

/// With the text of its body.
fn request_of<'a>(members: &mut Object<'a>) -> Result<(CompletionRequest, &'a str), ApiError> {
    members.only("method", &[r#""POST""#, r#""post""#])?;
    let named = members.get("url", Api::of_batch_url)?;
    let body = members.require("body")?.text();
    let completion = named.unwrap_or_else(|| api_of(body)).parse(body)?;
    if completion.stream {
        return Err(ApiError::invalid("stream", "is not supported in a batch")
            .coded("unsupported_parameter"));
    }
    Ok((completion, body))
}

/// For a line with no `url`.
fn api_of(body: &str) -> Api {
    match Object::salvage(body, "the body").0 {
        body if body.has("input") => Api::Responses,
        body if body.has("candidates") => Api::Completions(Endpoint::Rank),
        body if body.has("prompt") => Api::Completions(Endpoint::Completion),
        _ => Api::Completions(Endpoint::Chat),
    }
}
