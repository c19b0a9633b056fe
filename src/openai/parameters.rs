//! Every parameter of a request's body: honoured, accepted where it asks for nothing, or refused.

use super::fields::{Field, Object};
use super::request::{CompletionRequest, MAX_CHOICES};
use super::{Api, ApiError, Endpoint, GrammarChoice, prompts, tools};
use queuellm_engine::{
    MAX_BIASES, MAX_STOP_TOKENS, MAX_STOPS, Params, Prompt, Request, SamplingOptions,
};
use queuellm_text::date::{self, A_DATE, Date};
use queuellm_text::{Message, TokenId};

type Result<T> = std::result::Result<T, ApiError>;

/// These say how OpenAI bills, files, caches or speeds up a request. None can change an answer.
const INERT: [&str; 6] = [
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
];

impl CompletionRequest {
    /// The most memory that [`CompletionRequest::parse`] takes beside a body of this size. Token ids take most.
    pub fn parsing_bytes(body_bytes: u64) -> u64 {
        8 * body_bytes + 4096
    }

    /// Makes every check that needs no model.
    pub fn parse(endpoint: Endpoint, body: &str) -> Result<Self> {
        Api::Completions(endpoint).parse(body)
    }

    pub(crate) fn read(endpoint: Endpoint, mut body: Object<'_>) -> Result<Self> {
        let mut completion = Self::read_shared(endpoint, &mut body)?;
        match endpoint {
            Endpoint::Chat => completion.read_chat(&mut body)?,
            Endpoint::Completion => completion.read_completion(&mut body)?,
            Endpoint::Rank => completion.read_rank(&mut body)?,
        }
        completion.finish(body)
    }

    /// Takes the parameters that every API has.
    pub(crate) fn read_shared(endpoint: Endpoint, body: &mut Object<'_>) -> Result<Self> {
        let n = body.get("n", |n| n.integer(1, MAX_CHOICES as i128))?.unwrap_or(1) as usize;
        let mut request = shared_request(endpoint, body)?;
        let seed = body.get("seed", |seed| seed.integer(i64::MIN.into(), u64::MAX.into()))?;
        // To llama.cpp and vLLM, -1 asks for a random seed.
        let wants_random_seed = seed == Some(-1);
        request.params.sampling.seed = seed.filter(|_| !wants_random_seed).map(|seed| seed as u64);
        let completion = Self {
            api: Api::Completions(endpoint),
            endpoint,
            prompts: Vec::new(),
            n,
            wants_random_seed,
            model: body.get("model", Field::string)?.filter(|name| !name.is_empty()),
            grammar_parameter: Some("structured_outputs").filter(|name| body.has(name)),
            grammar: GrammarChoice::read(body, &mut request.params.chat.format_description)?,
            request,
            thinking_budget: body.get("thinking_budget", Field::count)?,
            echo: false,
            returns_reasoning: false,
            echoed: Vec::new(),
            token_ids: body.flag("return_token_ids")?,
            stream: body.flag("stream")?,
            stream_usage: body.get("stream_options", wants_usage)?.unwrap_or(false),
        };
        for name in INERT {
            body.take(name);
        }
        Ok(completion)
    }

    /// Refuses any parameter that is left, and makes the engine's checks.
    pub(crate) fn finish(self, body: Object<'_>) -> Result<Self> {
        body.finish()?;
        self.request.check_options().map_err(|refusal| self.explain(refusal))?;
        Ok(self)
    }

    pub(crate) fn read_template_options(&mut self, body: &mut Object<'_>) -> Result<()> {
        let params = &mut self.request.params;
        let chat = &mut params.chat;
        chat.continue_final_message = body.get("continue_final_message", Field::boolean)?;
        chat.add_generation_prompt = body.get("add_generation_prompt", Field::boolean)?;
        params.date = body.get("date", day)?;
        body.get("chat_template_kwargs", |variables| tools::template_variables(variables, chat))?;
        Ok(())
    }

    pub(crate) fn read_chat(&mut self, body: &mut Object<'_>) -> Result<()> {
        self.prompts = vec![prompts::conversation(&body.require("messages")?)?];
        let params = &mut self.request.params;
        let newer = body.get("max_completion_tokens", Field::count)?;
        if params.max_tokens.zip(newer).is_some_and(|(older, newer)| older != newer) {
            return Err(ApiError::invalid("max_tokens", "differs from max_completion_tokens"));
        }
        params.max_tokens = newer.or(params.max_tokens);
        params.logprobs = body.flag("logprobs")?;
        params.top_logprobs = body.get("top_logprobs", Field::count)?.unwrap_or(0);
        if params.top_logprobs > 0 && !params.logprobs {
            return Err(ApiError::invalid("top_logprobs", "needs logprobs to be true"));
        }
        self.read_template_options(body)?;
        let chat = &mut self.request.params.chat;
        chat.reasoning_effort = body.get("reasoning_effort", Field::string)?;
        // Stored hashes have this effort as the switch.
        if chat.reasoning_effort.take_if(|effort| effort == "none").is_some()
            && chat.thinking.replace(false) == Some(true)
        {
            return Err(ApiError::invalid("reasoning_effort", "contradicts chat_template_kwargs"));
        }
        tools::read(body, chat)?;
        // Clients send a reply back as they got it. Without tools or variables, templates have no use
        // for its reasoning, and stored hashes do not cover it.
        if chat.tools.is_empty()
            && chat.template_variables.is_empty()
            && let [Prompt::Chat(messages)] = &mut self.prompts[..]
            && !messages.iter().any(Message::uses_tools)
        {
            messages.iter_mut().for_each(|message| message.reasoning = None);
        }
        body.only("modalities", &[r#"["text"]"#])?;
        body.only("verbosity", &[r#""medium""#])
    }

    fn read_completion(&mut self, body: &mut Object<'_>) -> Result<()> {
        self.prompts = prompts::plain(&body.require("prompt")?)?;
        if self.choices() > MAX_CHOICES {
            let asked = self.choices();
            let problem =
                format!("times the prompts must be at most {MAX_CHOICES}, but is {asked}");
            return Err(ApiError::invalid("n", problem));
        }
        self.echo = body.flag("echo")?;
        if let Some(top) = body.get("logprobs", Field::count)? {
            let params = &mut self.request.params;
            (params.logprobs, params.top_logprobs) = (true, top);
            params.prompt_logprobs = self.echo;
        }
        body.only("best_of", &[&self.n.to_string()])?;
        body.only("suffix", &[r#""""#])
    }
}

/// What both endpoints have in common. The prompt is filled in for each choice.
fn shared_request(endpoint: Endpoint, body: &mut Object<'_>) -> Result<Request> {
    let top_k = |top_k: &Field<'_>| top_k.integer(-1, u32::MAX.into());
    let priority = |priority: &Field<'_>| priority.integer(i32::MIN.into(), i32::MAX.into());
    let stop = |stop: &Field<'_>| match stop.is_list() {
        true => stop.list(MAX_STOPS, Field::string),
        false => stop.string().map(|only| vec![only]),
    };
    let params = Params {
        max_tokens: body.get("max_tokens", Field::count)?,
        sampling: SamplingOptions {
            temperature: body.get("temperature", Field::number)?,
            // Some servers turn it off with -1.
            top_k: body.get("top_k", top_k)?.map(|top_k| top_k.max(0) as u32),
            top_p: body.get("top_p", Field::number)?,
            min_p: body.get("min_p", Field::number)?,
            repetition_penalty: body.get("repetition_penalty", Field::number)?,
            presence_penalty: body.get("presence_penalty", Field::number)?,
            frequency_penalty: body.get("frequency_penalty", Field::number)?,
            ..SamplingOptions::default()
        },
        stop: body.get("stop", stop)?.unwrap_or_default(),
        ignore_eos: body.flag("ignore_eos")?,
        plain_masking: body.flag("plain_masking")?,
        stop_token_ids: (body
            .get("stop_token_ids", |ids| ids.list(MAX_STOP_TOKENS, Field::count))?)
        .unwrap_or_default(),
        min_tokens: body.get("min_tokens", Field::count)?.unwrap_or(0),
        logit_bias: body.get("logit_bias", biases)?.unwrap_or_default(),
        ..Params::default()
    };
    Ok(Request {
        params,
        keep_prefix: body.flag("keep_prefix")?,
        is_private: body.get("store", Field::boolean)? == Some(false),
        priority: body.get("priority", priority)?.unwrap_or(0) as i32,
        caller: body.get("user", Field::string)?.unwrap_or_default(),
        ..Request::new(match endpoint {
            Endpoint::Chat | Endpoint::Rank => Prompt::Chat(Vec::new()),
            Endpoint::Completion => Prompt::Tokens(Vec::new()),
        })
    })
}

fn biases(field: &Field<'_>) -> Result<Vec<(TokenId, f32)>> {
    let mut biases = field.map(MAX_BIASES, |key, bias| {
        // With one spelling for each id, no token has two biases.
        let token = key.parse().ok().filter(|token: &TokenId| token.to_string() == key);
        Ok((token.ok_or_else(|| field.must_be("keyed by token ids"))?, bias.number()?))
    })?;
    biases.sort_unstable_by_key(|&(token, _)| token);
    Ok(biases)
}

fn day(field: &Field<'_>) -> Result<Date> {
    date::parse(&field.string()?).ok_or_else(|| field.must_be(A_DATE))
}

fn wants_usage(options: &Field<'_>) -> Result<bool> {
    let mut options = options.object()?;
    let wanted = options.flag("include_usage")?;
    options.flag("include_obfuscation")?;
    options.finish()?;
    Ok(wanted)
}
