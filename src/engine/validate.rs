//! Turns a request into a job: every field checked, every default resolved, the prompt tokenized.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::conversation::{self, Encoded};
use super::lookahead::{SearchCosts, Task};
use super::queue::PRIORITIES;
use super::sampling::Sampler;
use super::{Constraint, Limits, OutputRules, Params, Prompt, Refusal, Replay, Request, defaults};
use queuellm_formats::SamplingDefaults;
use queuellm_text::date::{self, Date};
use queuellm_text::{Message, TokenId, Tokenizer};

/// `max_tokens` for a plain completion that gives none: a base model may never end its text.
pub const DEFAULT_MAX_TOKENS: u32 = 512;
/// How far ahead memory is reserved for an answer with no limit.
pub const RESERVED_TOKENS: usize = 512;
pub const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
pub const MAX_MESSAGES: usize = 4096;
const MAX_TOP_LOGPROBS: u32 = 64;
/// An allowance for a template's own text, such as a default system prompt, and for what it adds to a turn.
const TEMPLATE_BYTES: usize = 2048;
const TURN_BYTES: usize = 64;
/// For each value in a schema or in arguments: the markup and indentation that a template adds, and
/// the trees that hold it for the template and for its `tojson`.
const VALUE_TEXT_BYTES: usize = 24;
const VALUE_TREE_BYTES: usize = 768;
/// What a token may add to a call beside its own text: punctuation, an id, and a share of a new piece.
const CALL_TOKEN_BYTES: usize = 64;

/// A request that the worker can run without further checks.
pub struct Job {
    pub prompt: Arc<[TokenId]>,
    /// With every default resolved. `max_tokens` and `sampler` repeat parts of it as passes need them.
    pub params: Params,
    pub max_tokens: usize,
    /// Its limit is only the context's, so it may be expected to end long before.
    pub is_open_ended: bool,
    /// The output that it has memory for: all, or as much as an open-ended answer will soon have.
    pub reserved_tokens: usize,
    pub sampler: Sampler,
    pub keep_prefix: bool,
    pub is_private: bool,
    pub constraint: Option<Constraint>,
    /// The source of a grammar of tool calls, until that has taken the place of `constraint`.
    pub call_grammar: Option<String>,
    /// The most that a token adds to its output, if that may have calls.
    pub call_token_bytes: usize,
    pub durable: bool,
    pub replay: Option<Replay>,
    pub rules: OutputRules,
    /// Taken when its search begins.
    pub task: Option<Task>,
    pub search: SearchCosts,
    pub span: tracing::Span,
}

impl Job {
    pub fn top_logprobs(&self) -> usize {
        self.params.top_logprobs as usize
    }

    /// The entries in each of its prompt's scores: none, or the token's own and then the likeliest.
    pub fn score_width(&self) -> usize {
        usize::from(self.params.prompt_logprobs) * (1 + self.top_logprobs())
    }

    pub fn describe(&self) -> String {
        let (prompt, output) = (self.prompt.len(), self.reserved_tokens);
        match self.is_open_ended {
            true => format!("{prompt} prompt tokens with the first {output} of an answer"),
            false => format!("{prompt} prompt tokens with up to {output} to generate"),
        }
    }
}

/// A request that has passed every check that needs no tokenizing.
pub struct Checked(Request);

pub struct InputProcessor {
    pub tokenizer: Tokenizer,
    pub limits: Limits,
    pub defaults: SamplingDefaults,
    pub date: Option<Date>,
    pub context: usize,
    pub vocab: usize,
}

impl InputProcessor {
    pub fn check(&self, mut request: Request) -> Result<Checked, Refusal> {
        request.check_options()?;
        if request.rank.is_some() {
            request.reduce_to_prompt(&self.tokenizer);
        }
        request.check_calls(&self.tokenizer)?;
        request.resolve_effort(&self.tokenizer);
        request.params.check_named_tokens(self.vocab)?;
        let (field, bytes) = (request.prompt.field(), request.text_bytes());
        let limit = self.limits.max_prompt_bytes;
        if bytes > limit {
            return Err(invalid(field, format!("must be at most {limit} bytes, but is {bytes}")));
        }
        match &request.prompt {
            Prompt::Raw(_) => {}
            Prompt::Chat(messages) => count_within(field, messages.len(), 1..=MAX_MESSAGES)?,
            Prompt::Tokens(tokens) => {
                self.context_left(field, tokens.len(), request.params.max_tokens)?;
                if let Some(at) = tokens.iter().position(|&token| token as usize >= self.vocab) {
                    let (vocab, token) = (self.vocab, tokens[at]);
                    let problem = format!("must be below {vocab}, but has {token} at index {at}");
                    return Err(invalid(field, problem));
                }
            }
        }
        let budget = request.constraint.as_ref().map_or(0, |constraint| constraint.thinking_budget);
        if budget > 0 && self.tokenizer.reasoning().is_none() {
            let problem = format!("must be 0 for a model with no thinking tokens, but is {budget}");
            return Err(invalid("thinking_budget", problem));
        }
        if request.constraint.is_some()
            && request.params.chat.thinking.is_some_and(|on| on != (budget > 0))
        {
            let problem =
                format!("must agree with the grammar's thinking budget, which is {budget}");
            return Err(invalid("thinking", problem));
        }
        Ok(Checked(request))
    }

    /// The memory that [`InputProcessor::tokenize`] takes while it runs.
    pub fn working_bytes(&self, Checked(request): &Checked) -> u64 {
        let text_bytes = request.text_bytes();
        match &request.prompt {
            Prompt::Raw(_) => self.tokenizer.encoding_bytes(text_bytes),
            Prompt::Chat(messages) => {
                let values = request.json_values();
                let markup =
                    TEMPLATE_BYTES + TURN_BYTES * messages.len() + VALUE_TEXT_BYTES * values;
                self.tokenizer.encoding_bytes(text_bytes + markup)
                    + (VALUE_TREE_BYTES * values) as u64
            }
            Prompt::Tokens(tokens) => {
                let tools: usize = request.params.chat.texts().map(String::len).sum();
                2 * (size_of_val(&tokens[..]) + tools) as u64
            }
        }
    }

    /// The prompt's tokens alone, however many they are.
    pub fn prompt_tokens(&self, Checked(request): Checked) -> Result<Vec<TokenId>, Refusal> {
        let Request { prompt, params, constraint, .. } = request;
        let date = params.date.or(self.date).unwrap_or_else(date::today);
        Ok(self.encode(prompt, &params, constraint.as_ref(), (date, false))?.tokens)
    }

    fn encode(
        &self,
        prompt: Prompt,
        params: &Params,
        constraint: Option<&Constraint>,
        (date, is_replay): (Date, bool),
    ) -> Result<Encoded, Refusal> {
        let (tokenizer, field) = (&self.tokenizer, prompt.field());
        let encoded = match prompt {
            Prompt::Tokens(tokens) if is_replay => {
                Ok(Encoded { tokens, is_reply: false, thinking: false })
            }
            Prompt::Tokens(tokens) => conversation::plain(tokenizer, tokens, constraint),
            Prompt::Raw(text) => (tokenizer.encode_raw(&text))
                .and_then(|tokens| conversation::plain(tokenizer, tokens, constraint)),
            Prompt::Chat(messages) => {
                conversation::encode_chat(tokenizer, messages, (&params.chat, date), constraint)
            }
        };
        encoded.map_err(|cause| invalid(field, format!("cannot be tokenized: {cause}")))
    }

    pub fn tokenize(&self, Checked(request): Checked) -> Result<Job, Refusal> {
        let (tokenizer, constraint) = (&self.tokenizer, request.constraint.as_ref());
        let (field, is_chat) = (request.prompt.field(), matches!(request.prompt, Prompt::Chat(_)));
        let date = request.params.date.or(self.date).unwrap_or_else(date::today);
        let encoded = self.encode(
            request.prompt,
            &request.params,
            constraint,
            (date, request.replay.is_some()),
        )?;
        let chat = &request.params.chat;
        let switch = conversation::thinking_switch(tokenizer, chat, constraint);
        let has_call_grammar = chat.has_call_grammar(constraint);
        let reply_start = has_call_grammar
            .then(|| conversation::reply_start(tokenizer, &encoded, switch, constraint));
        let Encoded { tokens: prompt, is_reply, thinking } = encoded;
        if prompt.is_empty() {
            return Err(invalid(field, "must have at least 1 token, but is empty".into()));
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= self.vocab) {
            let problem =
                format!("has token {token}, but the model has only {} tokens", self.vocab);
            return Err(invalid(field, problem));
        }
        let default = self.limits.default_max_tokens.or((!is_chat).then_some(DEFAULT_MAX_TOKENS));
        let limit =
            request.params.max_tokens.or(default.map(|it| it.max(request.params.min_tokens)));
        let left = self.context_left(field, prompt.len(), request.params.max_tokens)?;
        let max_tokens = limit.map_or(left, |limit| left.min(limit as usize));
        let (is_open_ended, rules, date) = match &request.replay {
            Some(replay) => (replay.is_open_ended, replay.rules.clone(), request.params.date),
            None => {
                let goes_past_ends = request.params.ignore_eos && constraint.is_none();
                let stop_controls = self.stop_controls(&request.params.stop, goes_past_ends);
                let rules = OutputRules {
                    reply_start,
                    weighs_terms: !request.params.plain_masking
                        && constraint.is_some_and(|rule| rule.grammar.format().has_terms()),
                    ..OutputRules::new(is_reply, thinking, stop_controls)
                };
                (limit.is_none(), rules, (is_chat && tokenizer.shows_date()).then_some(date))
            }
        };
        // A durable request that is resumed has no tools, and brings the grammar that was made of them.
        let start = rules.reply_start.filter(|_| has_call_grammar);
        let call_grammar = start.map(|start| chat.call_grammar(start, constraint));
        let format = rules.reply_start.and_then(|_| tokenizer.call_format().ok());
        let ahead = request.replay.as_ref().map_or(0, Replay::tokens) + RESERVED_TOKENS;
        let asked = request.params;
        let advice = tokenizer.reasoning_format().map(|format| format.sampling(switch));
        let params = Params {
            max_tokens: Some(max_tokens as u32),
            min_tokens: asked.min_tokens.min(max_tokens as u32),
            sampling: defaults::sampling(&asked.sampling, &self.defaults, advice),
            logprobs: asked.logprobs || asked.top_logprobs > 0,
            top_logprobs: asked.top_logprobs.min(self.vocab as u32),
            date,
            chat: Default::default(),
            ..asked
        };
        let search =
            rules.weighs_terms.then(|| SearchCosts::of_terms(params.top_logprobs as usize));
        let search =
            request.branches.as_ref().map(|it| it.costs(params.top_logprobs as usize)).or(search);
        let job = Job {
            prompt: prompt.into(),
            max_tokens,
            is_open_ended,
            reserved_tokens: if is_open_ended { max_tokens.min(ahead) } else { max_tokens },
            sampler: defaults::sampler(&params.sampling),
            params,
            keep_prefix: request.keep_prefix,
            is_private: request.is_private,
            constraint: request.constraint,
            call_grammar,
            call_token_bytes: format.map_or(0, |it| it.longest_token_bytes + CALL_TOKEN_BYTES),
            durable: request.durable,
            replay: request.replay,
            rules,
            task: request.branches.map(Task::Branches),
            search: search.unwrap_or_default(),
            span: request.span,
        };
        if job.replay.as_ref().is_some_and(|replay| !replay.fits(&job, self.vocab)) {
            return Err(invalid(field, "has a journal that this model cannot have written".into()));
        }
        Ok(job)
    }

    /// The control tokens that stop strings spell, but for those that end the answer anyway.
    fn stop_controls(&self, stop: &[String], goes_past_ends: bool) -> Vec<TokenId> {
        let spelled = stop.iter().flat_map(|stop| self.tokenizer.controls_in(stop));
        let ends = self.tokenizer.end_tokens();
        let mut tokens = Vec::from_iter(spelled.filter(|id| goes_past_ends || !ends.contains(id)));
        tokens.sort_unstable();
        tokens.dedup();
        tokens
    }

    /// What a prompt leaves of the context, which must hold the tokens that are `asked` for.
    fn context_left(
        &self,
        field: &'static str,
        prompt: usize,
        asked: Option<u32>,
    ) -> Result<usize, Refusal> {
        let context = self.context;
        let longest = if asked == Some(0) { context } else { context - 1 };
        if prompt > longest {
            let problem = format!(
                "must be at most {longest} tokens, for a context of {context}, but is {prompt}"
            );
            return Err(invalid(field, problem));
        }
        let left = context - prompt;
        match asked.filter(|&asked| asked as usize > left) {
            None => Ok(left),
            Some(asked) => Err(invalid(
                "max_tokens",
                format!(
                    "must be at most {left}, which is what a prompt of {prompt} tokens leaves of \
                     the context of {context}, but is {asked}"
                ),
            )),
        }
    }
}

impl Request {
    /// The checks that need no model, so that a mistake is found before a download.
    pub fn check_options(&self) -> Result<(), Refusal> {
        let chat = &self.params.chat;
        let switches = [
            ("thinking", chat.thinking.is_some()),
            ("continue_final_message", chat.continue_final_message.is_some()),
            ("add_generation_prompt", chat.add_generation_prompt.is_some()),
            ("tools", !chat.tools.is_empty()),
            ("reasoning_effort", chat.reasoning_effort.is_some()),
            ("chat_template_kwargs", !chat.template_variables.is_empty()),
        ];
        if let Some((field, _)) = switches.iter().find(|(_, is_set)| *is_set)
            && !matches!(self.prompt, Prompt::Chat(_))
            && self.replay.is_none()
        {
            return Err(invalid(field, "applies only to a conversation".into()));
        }
        if (chat.continue_final_message, chat.add_generation_prompt) == (Some(true), Some(true)) {
            let problem = "cannot be true together with add_generation_prompt";
            return Err(invalid("continue_final_message", problem.into()));
        }
        if self.keep_prefix && self.is_private {
            return Err(invalid("keep_prefix", "cannot be true while store is false".into()));
        }
        chat.check_tools()?;
        self.params.check_steering()?;
        self.rank.as_ref().map_or(Ok(()), |rank| rank.check(&self.params))?;
        let sampling = &self.params.sampling;
        within("sampling.temperature", sampling.temperature, SamplingDefaults::TEMPERATURES)?;
        within("sampling.top_p", sampling.top_p, 0.0..=1.0)?;
        within("sampling.min_p", sampling.min_p, 0.0..=1.0)?;
        within(
            "sampling.repetition_penalty",
            sampling.repetition_penalty,
            SamplingDefaults::PENALTIES,
        )?;
        within("sampling.presence_penalty", sampling.presence_penalty, -2.0..=2.0)?;
        within("sampling.frequency_penalty", sampling.frequency_penalty, -2.0..=2.0)?;
        within("top_logprobs", Some(self.params.top_logprobs), 0..=MAX_TOP_LOGPROBS)?;
        within("priority", Some(self.priority), PRIORITIES)?;
        count_within("stop", self.params.stop.len(), 0..=MAX_STOPS)?;
        match self
            .params
            .stop
            .iter()
            .map(String::len)
            .find(|len| !(1..=MAX_STOP_BYTES).contains(len))
        {
            Some(len) => Err(invalid(
                "stop",
                format!("must be strings of 1 to {MAX_STOP_BYTES} bytes, but one has {len}"),
            )),
            None => Ok(()),
        }
    }

    fn text_bytes(&self) -> usize {
        match &self.prompt {
            Prompt::Raw(text) => text.len(),
            Prompt::Chat(messages) => {
                let texts =
                    messages.iter().flat_map(Message::texts).chain(self.params.chat.texts());
                let own: usize = texts.map(String::len).sum();
                own + conversation::description_bytes(&self.params.chat, self.constraint.as_ref())
            }
            Prompt::Tokens(_) => 0,
        }
    }
}

impl Prompt {
    fn field(&self) -> &'static str {
        match self {
            Self::Raw(_) => "prompt",
            Self::Chat(_) => "messages",
            Self::Tokens(_) => "token_ids",
        }
    }
}

fn invalid(field: &'static str, problem: String) -> Refusal {
    Refusal::Invalid { field, problem }
}

fn within<T: PartialOrd + Display>(
    field: &'static str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), Refusal> {
    let (low, high) = (range.start(), range.end());
    match value.filter(|value| !range.contains(value)) {
        Some(value) => Err(invalid(field, format!("must be from {low} to {high}, but is {value}"))),
        None => Ok(()),
    }
}

fn count_within(
    field: &'static str,
    count: usize,
    range: RangeInclusive<usize>,
) -> Result<(), Refusal> {
    if range.contains(&count) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    Err(invalid(field, format!("must have from {low} to {high} entries, but has {count}")))
}
