//! One choice of an answer: what has come from the engine and is not written yet, and its JSON.

use std::borrow::Cow;
use std::iter::once;
use std::sync::LazyLock;

use super::logprobs::{self, ScoredToken};
use super::{CompletionRequest, Endpoint, Json, tools};
use queuellm_engine::{
    Delta, Event, Failure, Finished, Prompt, RequestHandle, Scored, Step, ToolCallDelta,
};
use queuellm_text::{TokenId, Tokenizer};

/// The request handle has reserved the memory for all of this.
pub struct Choice {
    pub handle: RequestHandle,
    pub finished: Option<Finished>,
    pub output_tokens: usize,
    /// Its role has been written in a chunk of its own, and its first output has not.
    pub has_pending_output: bool,
    unwritten: Delta,
    prompt_scores: Vec<Scored>,
    /// Nothing has been written yet, so the role or the prompt comes first.
    opens: bool,
    /// The characters of the output's tokens that have been written, and those that come before its
    /// text: its thinking, and the white space after that.
    written_width: usize,
    reasoning_width: usize,
}

/// What a choice needs of its answer in order to write itself.
#[derive(Clone, Copy)]
pub struct ChoiceContext<'a> {
    pub index: usize,
    pub completion: &'a CompletionRequest,
    pub tokenizer: &'a Tokenizer,
}

impl Choice {
    pub fn new(handle: RequestHandle) -> Self {
        Self {
            handle,
            finished: None,
            output_tokens: 0,
            has_pending_output: false,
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
                let ranking = finished.ranking.as_ref().map_or(0, |it| it.memory_bytes());
                self.handle.keep_output(self.memory_bytes() + ranking);
                self.finished = Some(finished);
            }
            Event::Failed(failure) => return Err(failure),
        }
        Ok(true)
    }

    /// Its prompt's scores and its output, as far as they are not written.
    pub fn unwritten(&self) -> (&[Scored], &Delta) {
        (&self.prompt_scores, &self.unwritten)
    }

    fn memory_bytes(&self) -> u64 {
        let Delta { tokens, text, reasoning, tool_calls, logprobs, steps, .. } = &self.unwritten;
        let scores = [logprobs, &self.prompt_scores].map(|scores| {
            let top = scores.first().map_or(0, |scored| 16 + size_of_val(&scored.top[..]));
            scores.capacity() * (size_of::<Scored>() + top)
        });
        let calls = tool_calls.iter().map(|it| 2 * (size_of::<ToolCallDelta>() + it.text_bytes()));
        let texts = text.capacity() + reasoning.capacity() + calls.sum::<usize>();
        let steps = steps.capacity() * size_of::<Step>();
        (tokens.capacity() * size_of::<TokenId>() + steps + texts + scores[0] + scores[1]) as u64
    }

    /// Forgets what [`Choice::json`] has given.
    pub fn mark_written(&mut self, completion: &CompletionRequest, tokenizer: &Tokenizer) {
        self.has_pending_output = self.writes_role_alone(completion);
        if self.has_pending_output {
            self.opens = false;
            return;
        }
        let written = std::mem::take(&mut self.unwritten).tokens;
        self.written_width += written.iter().map(|&id| output_width(id, tokenizer)).sum::<usize>();
        (self.opens, self.prompt_scores) = (false, Vec::new());
    }

    /// The official client counts twice the log-probabilities of the chunk that opens a choice.
    fn writes_role_alone(&self, completion: &CompletionRequest) -> bool {
        self.opens && completion.stream && completion.endpoint == Endpoint::Chat
    }

    pub fn json<'a>(&'a self, context: ChoiceContext<'a>) -> Json<'a> {
        let ChoiceContext { index, completion, tokenizer } = context;
        static NOTHING: LazyLock<Delta> = LazyLock::new(Delta::default);
        let is_role = self.writes_role_alone(completion);
        let Delta { tokens, text, reasoning, tool_calls, logprobs, .. } =
            if is_role { &NOTHING } else { &self.unwritten };
        let thinking =
            (!reasoning.is_empty()).then(|| ("reasoning_content", Json::string(reasoning)));
        let mut members = vec![("index", Json::of(index))];
        match completion.endpoint {
            Endpoint::Chat => {
                let role = self.opens.then(|| ("role", Json::of("assistant")));
                let has_calls = !tool_calls.is_empty();
                let content =
                    if has_calls && text.is_empty() { Json::of(()) } else { Json::string(text) };
                let calls = tool_calls.iter().map(|call| tools::json(call, completion.stream));
                let calls = has_calls.then(|| ("tool_calls", Json::list(calls)));
                let message = role.into_iter().chain([("content", content)]).chain(calls);
                let key = if completion.stream { "delta" } else { "message" };
                members.push((key, Json::object(message.chain(thinking).collect())));
            }
            Endpoint::Completion | Endpoint::Rank => {
                let parts = self.echoed_text(context).chain(once(text.into()));
                members.push(("text", Json::concatenation(parts)));
                members.extend(thinking);
            }
        }
        let scores = match completion.endpoint {
            _ if is_role || !completion.request.params.logprobs => Json::of(()),
            Endpoint::Chat => logprobs::of_chat(logprobs, tokenizer),
            _ => logprobs::of_completion(self.entries(context), tokenizer),
        };
        let finished = self.finished.as_ref().filter(|_| !is_role);
        members.push(("logprobs", scores));
        members.push(("finish_reason", Json::of(finished.map(|end| end.reason.name()))));
        let outcome = finished.and_then(|end| end.grammar);
        // An echoed prompt is part of the text, and the grammar has not held it.
        let is_match = outcome.map(|outcome| outcome.complete && !completion.echo);
        members.extend(is_match.map(|is_match| ("grammar_complete", Json::of(is_match))));
        if completion.token_ids {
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
        context: ChoiceContext<'a>,
    ) -> Box<dyn Iterator<Item = Cow<'a, str>> + Send + 'a> {
        match &context.completion.prompts[context.index / context.completion.n] {
            Prompt::Raw(text) if context.completion.echo && self.opens => {
                Box::new(once(text.into()))
            }
            Prompt::Tokens(tokens) if context.completion.echo && self.opens => {
                Box::new(super::tokens::spelled(tokens, context.tokenizer))
            }
            _ => Box::new(std::iter::empty()),
        }
    }

    /// The scored tokens of a plain completion, with their places counted from the prompt's start.
    fn entries<'a>(
        &'a self,
        context: ChoiceContext<'a>,
    ) -> impl Iterator<Item = ScoredToken<'a>> + Clone + Send + 'a {
        let ChoiceContext { index, completion, tokenizer } = context;
        let prompt = self.handle.prompt_tokens();
        let spelled: usize = prompt.iter().map(|&token| width(token, tokenizer)).sum();
        let shown = match &completion.prompts[index / completion.n] {
            Prompt::Raw(text) => text.chars().count(),
            _ => spelled,
        };
        // What the tokenizer adds to a text, a BOS and a space, is at its start. So is thinking.
        let added = spelled.saturating_sub(shown);
        let scores = once(None).chain(self.prompt_scores.iter().map(Some));
        let echoed = if self.opens && completion.echo { prompt } else { &[] }.iter().zip(scores);
        let echoed = echoed.scan(0, move |reached: &mut usize, (&token, scored)| {
            let offset = reached.saturating_sub(added);
            *reached += width(token, tokenizer);
            Some(ScoredToken { token, scored, offset })
        });
        let output =
            self.unwritten.logprobs.iter().scan(self.written_width, move |reached, scored| {
                let offset = shown + reached.saturating_sub(self.reasoning_width);
                *reached += output_width(scored.token, tokenizer);
                Some(ScoredToken { token: scored.token, scored: Some(scored), offset })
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
