//! Turns a request into a job: every field checked, every default resolved, the prompt tokenized.

use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::queue::PRIORITIES;
use super::sampling::Sampler;
use super::{Constraint, Limits, Past, Prompt, Refusal, Request, SamplingOptions};
use crate::checkpoint::SamplingDefaults;
use crate::text::{TokenId, Tokenizer};

pub const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
pub const MAX_MESSAGES: usize = 4096;
const MAX_TOP_LOGPROBS: u32 = 64;
/// Room for a template's own text, such as a default system prompt, and for what it adds to a turn.
const TEMPLATE_BYTES: usize = 2048;
const TURN_BYTES: usize = 64;

/// A request that the worker can run without further checks.
pub struct Job {
    pub prompt: Arc<[TokenId]>,
    pub max_tokens: usize,
    pub sampler: Sampler,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub logprobs: bool,
    pub top_logprobs: usize,
    pub prompt_logprobs: bool,
    pub keep_prefix: bool,
    pub constraint: Option<Constraint>,
    pub durable: bool,
    pub past: Option<Past>,
    /// The output starts a text of its own, rather than continuing the prompt's.
    pub is_reply: bool,
    /// The prompt ends inside a thinking block.
    pub thinking: bool,
    pub span: tracing::Span,
}

impl Job {
    /// The entries in each of its prompt's scores: none, or the token's own and then the likeliest.
    pub fn score_width(&self) -> usize {
        usize::from(self.prompt_logprobs) * (1 + self.top_logprobs)
    }

    pub fn describe(&self) -> String {
        format!("{} prompt tokens with up to {} to generate", self.prompt.len(), self.max_tokens)
    }
}

/// A request that has passed every check that needs no tokenizing.
pub struct Checked(Request);

pub struct Intake {
    pub tokenizer: Tokenizer,
    pub limits: Limits,
    pub defaults: SamplingDefaults,
    pub context: usize,
    pub vocab: usize,
}

impl Intake {
    pub fn check(&self, request: Request) -> Result<Checked, Refusal> {
        request.check_options()?;
        let (field, bytes) = (request.prompt.field(), request.prompt.text_bytes());
        let limit = self.limits.max_prompt_bytes;
        if bytes > limit {
            return Err(invalid(field, format!("must be at most {limit} bytes, but is {bytes}")));
        }
        match &request.prompt {
            Prompt::Raw(_) => {}
            Prompt::Chat(messages) => count_within(field, messages.len(), 1..=MAX_MESSAGES)?,
            Prompt::Tokens(tokens) => {
                self.max_tokens(field, tokens.len(), request.max_tokens)?;
                if let Some(at) = tokens.iter().position(|&token| token as usize >= self.vocab) {
                    let (vocab, token) = (self.vocab, tokens[at]);
                    let problem = format!("must be below {vocab}, but has {token} at index {at}");
                    return Err(invalid(field, problem));
                }
            }
        }
        let budget = request.constraint.as_ref().map_or(0, |lock| lock.thinking_budget);
        if budget > 0 && self.tokenizer.thinking_marks().is_none() {
            let problem = format!("must be 0 for a model with no thinking tokens, but is {budget}");
            return Err(invalid("thinking_budget", problem));
        }
        if request.constraint.is_some() && request.thinking.is_some_and(|on| on != (budget > 0)) {
            let problem =
                format!("must agree with the grammar's thinking budget, which is {budget}");
            return Err(invalid("thinking", problem));
        }
        Ok(Checked(request))
    }

    /// The memory that [`Intake::tokenize`] takes while it runs.
    pub fn working_bytes(&self, Checked(request): &Checked) -> u64 {
        let text_bytes = request.prompt.text_bytes();
        match &request.prompt {
            Prompt::Raw(_) => self.tokenizer.encoding_bytes(text_bytes),
            Prompt::Chat(messages) => self
                .tokenizer
                .encoding_bytes(text_bytes + TEMPLATE_BYTES + TURN_BYTES * messages.len()),
            Prompt::Tokens(tokens) => 2 * size_of_val(&tokens[..]) as u64,
        }
    }

    pub fn tokenize(&self, Checked(request): Checked) -> Result<Job, Refusal> {
        let field = request.prompt.field();
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let unreadable = |cause| invalid(field, format!("cannot be tokenized: {cause}"));
        let budgeted = request.constraint.as_ref().map(|lock| lock.thinking_budget > 0);
        // Under a grammar the budget is the switch, for a model that can think.
        let switch =
            request.thinking.or(budgeted.filter(|_| self.tokenizer.thinking_marks().is_some()));
        let mut prompt = match request.prompt {
            Prompt::Raw(text) => self.tokenizer.encode_raw(&text).map_err(unreadable)?,
            Prompt::Chat(messages) => {
                self.tokenizer.encode_chat(&messages, switch).map_err(unreadable)?
            }
            Prompt::Tokens(tokens) => tokens,
        };
        if prompt.is_empty() {
            return Err(invalid(field, "must have at least 1 token, but is empty".into()));
        }
        // A template with no switch may open a thought anyway, but none is forced on a model.
        let forced = budgeted.or(switch.filter(|&on| !on));
        let (is_reply, thinking) = match &request.past {
            Some(past) => (past.is_reply, past.opens_thinking),
            None => (is_chat, self.settle_thinking(&mut prompt, forced).map_err(unreadable)?),
        };
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= self.vocab) {
            let problem =
                format!("has token {token}, but the model has only {} tokens", self.vocab);
            return Err(invalid(field, problem));
        }
        let job = Job {
            max_tokens: self.max_tokens(field, prompt.len(), request.max_tokens)?,
            prompt: prompt.into(),
            sampler: self.sampler(&request.sampling),
            stop: request.stop,
            ignore_eos: request.ignore_eos,
            logprobs: request.logprobs || request.top_logprobs > 0,
            top_logprobs: self.vocab.min(request.top_logprobs as usize),
            prompt_logprobs: request.prompt_logprobs,
            keep_prefix: request.keep_prefix,
            constraint: request.constraint,
            durable: request.durable,
            past: request.past,
            is_reply,
            thinking,
            span: request.span,
        };
        if job.past.as_ref().is_some_and(|past| !past.fits(&job, self.vocab)) {
            return Err(invalid(field, "has a journal that this model cannot have written".into()));
        }
        Ok(job)
    }

    /// Says whether the output begins as thinking. If that is `forced`,
    /// the prompt gets the mark that makes it so.
    fn settle_thinking(
        &self,
        prompt: &mut Vec<TokenId>,
        forced: Option<bool>,
    ) -> crate::error::Result<bool> {
        let Some(marks) = self.tokenizer.thinking_marks() else { return Ok(false) };
        let is_blank = |token| self.tokenizer.token_bytes(token).trim_ascii().is_empty();
        let opened = prompt.iter().rfind(|&&token| !is_blank(token)) == Some(&marks.open);
        let wanted = forced.unwrap_or(opened);
        if wanted != opened {
            let (mark, gap) = if wanted { (marks.open, "\n") } else { (marks.close, "\n\n") };
            prompt.push(mark);
            prompt.extend(self.tokenizer.encode_fragment(gap)?);
        }
        Ok(wanted)
    }

    fn max_tokens(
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
        let room = context - prompt;
        match asked {
            None => Ok(room.min(self.limits.default_max_tokens as usize)),
            Some(asked) if asked as usize <= room => Ok(asked as usize),
            Some(asked) => Err(invalid(
                "max_tokens",
                format!(
                    "must be at most {room}, which is what a prompt of {prompt} tokens leaves of \
                     the context of {context}, but is {asked}"
                ),
            )),
        }
    }

    fn sampler(&self, options: &SamplingOptions) -> Sampler {
        let model = &self.defaults;
        // Fifty-three bits survive any JSON reader.
        let random_seed = || RandomState::new().hash_one(()) >> 11;
        Sampler {
            temperature: options.temperature.or(model.temperature).unwrap_or(0.0),
            top_k: options.top_k.or(model.top_k).unwrap_or(0) as usize,
            top_p: options.top_p.or(model.top_p).unwrap_or(1.0),
            min_p: options.min_p.or(model.min_p).unwrap_or(0.0),
            repetition_penalty: options
                .repetition_penalty
                .or(model.repetition_penalty)
                .unwrap_or(1.0),
            presence_penalty: options.presence_penalty.unwrap_or(0.0),
            frequency_penalty: options.frequency_penalty.unwrap_or(0.0),
            seed: options.seed.unwrap_or_else(random_seed),
        }
    }
}

impl Request {
    /// The checks that need no model, so that a mistake is found before a download.
    pub fn check_options(&self) -> Result<(), Refusal> {
        if self.thinking.is_some() && !matches!(self.prompt, Prompt::Chat(_)) {
            return Err(invalid("thinking", "applies only to a conversation".into()));
        }
        let sampling = &self.sampling;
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
        within("top_logprobs", Some(self.top_logprobs), 0..=MAX_TOP_LOGPROBS)?;
        within("priority", Some(self.priority), PRIORITIES)?;
        count_within("stop", self.stop.len(), 0..=MAX_STOPS)?;
        match self.stop.iter().map(String::len).find(|len| !(1..=MAX_STOP_BYTES).contains(len)) {
            Some(len) => Err(invalid(
                "stop",
                format!("must be strings of 1 to {MAX_STOP_BYTES} bytes, but one has {len}"),
            )),
            None => Ok(()),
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

    fn text_bytes(&self) -> usize {
        match self {
            Self::Raw(text) => text.len(),
            Self::Chat(messages) => messages.iter().map(|m| m.role.len() + m.content.len()).sum(),
            Self::Tokens(_) => 0,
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
