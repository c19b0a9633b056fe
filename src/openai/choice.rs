//! One choice of an answer: what has come from the engine and is not written yet, and its JSON.

use std::borrow::Cow;
use std::iter::once;
use std::sync::LazyLock;

use super::logprobs::{self, Entry};
use super::{Endpoint, Json, Order};
use queuellm_engine::{Delta, Event, Failure, Finished, Prompt, RequestHandle, Scored, Step};
use queuellm_text::{TextStream, TokenId, Tokenizer};

/// The request handle has reserved the memory for all of this.
pub struct Choice {
    pub handle: RequestHandle,
    pub finished: Option<Finished>,
    pub output_tokens: usize,
    /// Its role has been written ahead of its first news, which is still to write.
    pub is_behind: bool,
    unwritten: Delta,
    prompt_scores: Vec<Scored>,
    /// Nothing has been written yet, so the role or the prompt comes first.
    opens: bool,
    /// The characters of the output's tokens that have been written, and those that come before its
    /// text: its thinking, and the white space after that.
    written_width: usize,
    reasoning_width: usize,
}

/// Where a choice stands in its answer.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub index: usize,
    pub order: &'a Order,
    pub tokenizer: &'a Tokenizer,
}

impl Choice {
    pub fn new(handle: RequestHandle) -> Self {
        Self {
            handle,
            finished: None,
            output_tokens: 0,
            is_behind: false,
            unwritten: Delta::default(),
            prompt_scores: Vec::new(),
            opens: true,
            written_width: 0,
            reasoning_width: 0,
        }
    }

    /// True if there is now something to write.
    pub fn absorb(&mut self, event: Event) -> Result<bool, Failure> {
        match event {
            Event::PromptScores { scores, .. } => {
                self.prompt_scores.extend(scores);
                return Ok(false);
            }
            Event::Delta(delta) => {
                self.output_tokens += delta.tokens.len();
                self.reasoning_width += delta.reasoning.chars().count() + delta.trimmed;
                self.unwritten.extend(delta);
            }
            Event::Finished(finished) => {
                // The other choices may need the memory that this one did not use.
                self.handle.keep_output(self.memory_bytes());
                self.finished = Some(finished);
            }
            Event::Failed(failure) => return Err(failure),
        }
        Ok(true)
    }

    /// Its prompt's scores and its output, as far as they are not written.
    pub fn held(&self) -> (&[Scored], &Delta) {
        (&self.prompt_scores, &self.unwritten)
    }

    fn memory_bytes(&self) -> u64 {
        let Delta { tokens, text, reasoning, logprobs, steps, .. } = &self.unwritten;
        let scores = [logprobs, &self.prompt_scores].map(|scores| {
            let top = scores.first().map_or(0, |scored| 16 + size_of_val(&scored.top[..]));
            scores.capacity() * (size_of::<Scored>() + top)
        });
        let texts = text.capacity() + reasoning.capacity();
        let steps = steps.capacity() * size_of::<Step>();
        (tokens.capacity() * size_of::<TokenId>() + steps + texts + scores[0] + scores[1]) as u64
    }

    /// Forgets what [`Choice::json`] has given.
    pub fn mark_written(&mut self, order: &Order, tokenizer: &Tokenizer) {
        self.is_behind = self.writes_role_alone(order);
        if self.is_behind {
            self.opens = false;
            return;
        }
        let written = std::mem::take(&mut self.unwritten).tokens;
        self.written_width += written.iter().map(|&id| output_width(id, tokenizer)).sum::<usize>();
        (self.opens, self.prompt_scores) = (false, Vec::new());
    }

    /// The official client counts twice the log-probabilities of the chunk that opens a choice.
    fn writes_role_alone(&self, order: &Order) -> bool {
        self.opens && order.stream && order.endpoint == Endpoint::Chat
    }

    pub fn json<'a>(&'a self, place: Place<'a>) -> Json<'a> {
        let Place { index, order, tokenizer } = place;
        static NOTHING: LazyLock<Delta> = LazyLock::new(Delta::default);
        let is_role = self.writes_role_alone(order);
        let Delta { tokens, text, reasoning, logprobs, .. } =
            if is_role { &NOTHING } else { &self.unwritten };
        let thinking =
            (!reasoning.is_empty()).then(|| ("reasoning_content", Json::string(reasoning)));
        let mut members = vec![("index", Json::of(index))];
        match order.endpoint {
            Endpoint::Chat => {
                let role = self.opens.then(|| ("role", Json::of("assistant")));
                let message = role.into_iter().chain([("content", Json::string(text))]);
                let key = if order.stream { "delta" } else { "message" };
                members.push((key, Json::object(message.chain(thinking).collect())));
            }
            Endpoint::Completion => {
                let parts = self.echoed_text(place).chain(once(text.into()));
                members.push(("text", Json::concatenation(parts)));
                members.extend(thinking);
            }
        }
        let scores = match order.endpoint {
            _ if is_role || !order.request.params.logprobs => Json::of(()),
            Endpoint::Chat => logprobs::of_chat(logprobs, tokenizer),
            Endpoint::Completion => logprobs::of_completion(self.entries(place), tokenizer),
        };
        let finished = self.finished.as_ref().filter(|_| !is_role);
        members.push(("logprobs", scores));
        members.push(("finish_reason", Json::of(finished.map(|end| end.reason.name()))));
        let outcome = finished.and_then(|end| end.grammar);
        // An echoed prompt is part of the text, and the grammar has not held it.
        let is_match = outcome.map(|outcome| outcome.complete && !order.echo);
        members.extend(is_match.map(|is_match| ("grammar_complete", Json::of(is_match))));
        if order.token_ids {
            let ids = |ids: &'a [TokenId]| Json::list(ids.iter().map(Json::of));
            members
                .extend(self.opens.then(|| ("prompt_token_ids", ids(self.handle.prompt_tokens()))));
            members.push(("token_ids", ids(tokens)));
        }
        Json::object(members)
    }

    /// The prompt, if it is to be written now: as it was given, or as its tokens spell it.
    fn echoed_text<'a>(
        &self,
        place: Place<'a>,
    ) -> Box<dyn Iterator<Item = Cow<'a, str>> + Send + 'a> {
        match &place.order.prompts[place.index / place.order.n] {
            Prompt::Raw(text) if place.order.echo && self.opens => Box::new(once(text.into())),
            Prompt::Tokens(tokens) if place.order.echo && self.opens => {
                let mut stream = TextStream::new(&[]);
                Box::new(tokens.iter().map(Some).chain([None]).map(move |token| {
                    let mut text = String::new();
                    match token {
                        Some(&token) => {
                            _ = stream.push(place.tokenizer.token_bytes(token), &mut text)
                        }
                        None => stream.finish(&mut text),
                    }
                    text.into()
                }))
            }
            _ => Box::new(std::iter::empty()),
        }
    }

    /// The scored tokens of a plain completion, with their places counted from the prompt's start.
    fn entries<'a>(
        &'a self,
        place: Place<'a>,
    ) -> impl Iterator<Item = Entry<'a>> + Clone + Send + 'a {
        let Place { index, order, tokenizer } = place;
        let prompt = self.handle.prompt_tokens();
        let spelled: usize = prompt.iter().map(|&token| width(token, tokenizer)).sum();
        let shown = match &order.prompts[index / order.n] {
            Prompt::Raw(text) => text.chars().count(),
            _ => spelled,
        };
        // What the tokenizer adds to a text, a BOS and a space, is at its start. So is thinking.
        let added = spelled.saturating_sub(shown);
        let scores = once(None).chain(self.prompt_scores.iter().map(Some));
        let echoed = if self.opens && order.echo { prompt } else { &[] }.iter().zip(scores);
        let echoed = echoed.scan(0, move |reached: &mut usize, (&token, scored)| {
            let offset = reached.saturating_sub(added);
            *reached += width(token, tokenizer);
            Some(Entry { token, scored, offset })
        });
        let output =
            self.unwritten.logprobs.iter().scan(self.written_width, move |reached, scored| {
                let offset = shown + reached.saturating_sub(self.reasoning_width);
                *reached += output_width(scored.token, tokenizer);
                Some(Entry { token: scored.token, scored: Some(scored), offset })
            });
        echoed.chain(output)
    }
}

/// The characters that begin in a token.
fn width(token: TokenId, tokenizer: &Tokenizer) -> usize {
    tokenizer.token_bytes(token).iter().filter(|&byte| byte & 0xC0 != 0x80).count()
}

fn output_width(token: TokenId, tokenizer: &Tokenizer) -> usize {
    if tokenizer.is_control(token) { 0 } else { width(token, tokenizer) }
}
