//! One line of the input, as a request or as an error.

use sha2::{Digest, Sha256};

use super::input::Line;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::Bytes;
use queuellm_base::show::excerpt;
use queuellm_engine::DEFAULT_MAX_TOKENS;
use queuellm_openai::{Api, CompletionRequest, Endpoint, GrammarChoice, Object, names_model};

const MAX_ID_BYTES: usize = 512;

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
}

/// What a record says about its line.
pub struct LineId {
    pub line: u64,
    pub custom_id: Option<String>,
    /// Of the request, or of the text where that is no request.
    pub hash: Hash,
    /// What 0.1 made of the same line, for the records and journals that it wrote.
    pub older_hash: Hash,
}

pub struct ParsedLine {
    pub line_id: LineId,
    pub completion: Result<CompletionRequest, ApiError>,
}

impl Defaults {
    /// Fills in what the line leaves open, and gives the hash and the older hash of the result.
    fn complete(
        &self,
        completion: &mut CompletionRequest,
        custom_id: &str,
    ) -> Result<[Hash; 2], ApiError> {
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
        let own = hash_of(completion, if is_chat { u32::MAX } else { DEFAULT_MAX_TOKENS });

        // 0.1 limited chats too, took -1 for a seed like any other, and ignored the description.
        let (request, seed) = (completion.request.clone(), completion.request.params.sampling.seed);
        completion.request.params.sampling.seed =
            if completion.wants_random_seed { Some(u64::MAX) } else { seed };
        completion.request.params.chat.format_description = None;
        let older = hash_of(completion, DEFAULT_MAX_TOKENS);
        completion.request = request;
        Ok([own, older])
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
        let custom_id = members.require("custom_id").and_then(|field| match field.string()? {
            id if (1..=MAX_ID_BYTES).contains(&id.len()) => Ok(id),
            _ => Err(field.must_be(format_args!("a string of 1 to {MAX_ID_BYTES} bytes"))),
        });
        let read = self.check_text(line, text).and(syntax).and(custom_id.clone()).and_then(|id| {
            let mut completion = request_of(members)?;
            self.check_model(completion.model.as_deref())?;
            Ok((self.defaults.complete(&mut completion, &id)?, completion))
        });
        let of_text = |_| [hash(&[line.bytes.trim_ascii()]); 2];
        let [hash, older_hash] = read.as_ref().map_or_else(of_text, |read| read.0);
        let line_id = LineId { line: line.number, custom_id: custom_id.ok(), hash, older_hash };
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

fn request_of(mut members: Object<'_>) -> Result<CompletionRequest, ApiError> {
    members.only("method", &[r#""POST""#, r#""post""#])?;
    let api = Api::of_batch_url(&members.require("url")?)?;
    let body = members.require("body")?;
    members.finish()?;
    let completion = api.parse(body.text())?;
    if completion.stream {
        return Err(ApiError::invalid("stream", "is not supported in a batch")
            .coded("unsupported_parameter"));
    }
    Ok(completion)
}
