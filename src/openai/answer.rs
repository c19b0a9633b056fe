//! A completion request in progress: submits its choices, gathers their events, and writes the response.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::SystemTime;

use serde_json::json;

use super::choice::{Choice, ChoiceContext};
use super::contexts::Contexts;
use super::items::{Members, Reply};
use super::{Api, ApiError, CompletionRequest, Endpoint, Json, messages, rank, responses};
use queuellm_engine::{Engine, Finished, GrammarSource, Request, RequestHandle};
use queuellm_grammar::Format;
use queuellm_telemetry::observer::{Arrival, Completed, RequestObserver};

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// Dropping it cancels its requests.
pub struct Answer {
    pub completion: CompletionRequest,
    id: String,
    /// What the response calls the model.
    model: String,
    pub(crate) created: u64,
    /// Those that have been submitted.
    choices: Vec<Choice>,
    contexts: Contexts,
    /// The choice whose events are looked for first, so that each gets its turn.
    turn: usize,
    observer: RequestObserver,
}

impl Answer {
    pub fn new(
        mut completion: CompletionRequest,
        id: &str,
        model: &str,
        engine: &Engine,
        arrival: Arrival,
    ) -> Self {
        let prefix = completion.api.id_prefix();
        let (id, choices) = (format!("{prefix}{id}"), Vec::with_capacity(completion.choices()));
        let mut observer = engine.observe(&id, &mut completion.request, arrival);
        observer.asks_for(completion.n, completion.stream);
        Self {
            completion,
            id,
            model: model.to_owned(),
            created: unix_time(),
            choices,
            contexts: Contexts::default(),
            turn: 0,
            observer,
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Gives the choices that are still to be submitted their grammar, or none.
    pub fn constrain(&mut self, grammar: Option<Arc<GrammarSource>>) {
        if grammar.as_ref().is_some_and(|grammar| grammar.format() == Format::JsonSchema) {
            self.observer.asks_for_json();
        }
        self.completion.constrain(grammar);
    }

    /// Those that have been submitted.
    pub fn choices(&self) -> &[Choice] {
        &self.choices
    }

    pub fn is_submitted(&self) -> bool {
        self.choices.len() == self.completion.choices()
    }

    /// Tokenizes and queues the next choice, on the calling thread.
    pub fn submit_next(&mut self, engine: &Engine) -> Result<&RequestHandle, ApiError> {
        self.check()?;
        match self.contexts.submit(&self.completion, self.choices.len(), engine) {
            Some(handle) => Ok(self.add_choice(handle)),
            None => self.submit_next_as(self.completion.request_for(self.choices.len()), engine),
        }
    }

    /// The same, with `request` in place of the choice's own, as when it is resumed from a journal.
    pub fn submit_next_as(
        &mut self,
        request: Request,
        engine: &Engine,
    ) -> Result<&RequestHandle, ApiError> {
        self.check()?;
        let handle = engine.submit(request).map_err(|refusal| self.completion.explain(refusal))?;
        Ok(self.add_choice(handle))
    }

    /// Refuses what is wrong only once it is known whether there is a grammar.
    pub fn check(&self) -> Result<(), ApiError> {
        if self.completion.request.constraint.is_none() && self.completion.thinking_budget > Some(0)
        {
            return Err(ApiError::invalid(
                "thinking_budget",
                "needs a grammar or a response_format",
            ));
        }
        Ok(())
    }

    /// Takes the next choice, which the caller has submitted.
    pub fn add_choice(&mut self, handle: RequestHandle) -> &RequestHandle {
        let index = self.choices.len();
        if index == 0 {
            self.completion.request.params.sampling.seed = Some(handle.seed());
        }
        // Choices that are submitted on either side of midnight get one prompt.
        let date = &mut self.completion.request.params.date;
        *date = date.or(handle.resolved().params.date);
        if index.is_multiple_of(self.completion.n) {
            let grammar_id = self.completion.request.constraint.as_ref().map(|it| it.grammar.id());
            let prompt_tokens = handle.prompt_tokens().len();
            self.observer.accepted(&handle.resolved().accepted(prompt_tokens, grammar_id));
        }
        self.choices.push(Choice::new(handle));
        &self.choices[index].handle
    }

    /// Cancels every choice, so that they can be submitted again.
    pub fn restart(&mut self) {
        self.choices.clear();
        self.contexts.give_up();
        self.constrain(None);
        self.observer.restart();
    }

    /// Tells the observer how it ended. An answer that is dropped without this was cancelled.
    pub fn end(&mut self, outcome: Result<(), &ApiError>) {
        match outcome {
            Ok(()) => {
                let Some(total) = self.total() else { return };
                let finish_reasons = self.finished().map(|end| end.reason.name()).collect();
                self.observer.completed(Completed { finish_reasons, ..(&total).into() });
            }
            Err(error) => self.observer.failed(error),
        }
    }

    /// The choices that are in the engine, each with the tokens that it has given.
    pub fn under_way(&self) -> impl Iterator<Item = (&RequestHandle, usize)> {
        let live = self.choices.iter().filter(|choice| choice.finished.is_none());
        live.map(|choice| (&choice.handle, choice.output_tokens))
    }

    pub fn finished(&self) -> impl Iterator<Item = &Finished> {
        self.choices.iter().filter_map(|choice| choice.finished.as_ref())
    }

    pub fn output_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.output_tokens).sum()
    }

    /// The index of a choice that has something to write, or `None` once all have been submitted and finished.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<usize>, ApiError>> {
        self.contexts.poll(context);
        let count = self.choices.len();
        for index in (0..count).map(|step| (self.turn + step) % count) {
            let choice = &mut self.choices[index];
            if choice.has_pending_output {
                return Poll::Ready(Ok(Some(index)));
            }
            while choice.finished.is_none()
                && let Poll::Ready(event) = choice.handle.poll(context)
            {
                let before = choice.output_tokens;
                if choice.absorb(event).map_err(|failure| self.completion.explain(failure))? {
                    self.observer.output(choice.output_tokens - before);
                    self.turn = index + 1;
                    return Poll::Ready(Ok(Some(index)));
                }
            }
        }
        let is_over = self.finished().count() == self.completion.choices();
        if is_over { Poll::Ready(Ok(None)) } else { Poll::Pending }
    }

    /// The first choice's ending, with the counts of all. A prompt counts once for its `n` choices.
    pub fn total(&self) -> Option<Finished> {
        let firsts = || self.finished().step_by(self.completion.n);
        Some(Finished {
            prompt_tokens: firsts().map(|end| end.prompt_tokens).sum(),
            cached_tokens: firsts().map(|end| end.cached_tokens).sum(),
            output_tokens: self.output_tokens(),
            reasoning_tokens: self.finished().map(|end| end.reasoning_tokens).sum(),
            ..self.finished().next()?.clone()
        })
    }

    /// The response, once all choices have finished.
    pub fn whole<'a>(&'a self, engine: &'a Engine) -> Json<'a> {
        match self.completion.api {
            Api::Completions(_) => self.envelope(engine, 0..self.choices.len(), true),
            Api::Responses => responses::whole(Reply::of(self, engine)),
            Api::Messages => messages::whole(Reply::of(self, engine)),
        }
    }

    /// A choice's unwritten output, as a chunk of a stream. [`Answer::mark_written`] must follow.
    pub fn chunk<'a>(&'a self, engine: &'a Engine, index: usize) -> Json<'a> {
        self.envelope(engine, index..index + 1, false)
    }

    pub fn mark_written(&mut self, engine: &Engine, index: usize) {
        self.choices[index].mark_written(&self.completion, engine.tokenizer());
    }

    /// The last chunk of a stream that asked for it.
    pub fn usage_chunk<'a>(&'a self, engine: &'a Engine) -> Json<'a> {
        self.envelope(engine, 0..0, true)
    }

    /// The members that say what it takes to repeat the answer.
    pub(crate) fn provenance<'a>(&self, engine: &Engine) -> Members<'a> {
        let (completion, info) = (&self.completion, engine.info());
        let mut members = vec![
            ("model", Json::of(&self.model)),
            ("system_fingerprint", Json::of(format!("{}:{}", info.fingerprint, info.numerics_id))),
            ("seed", Json::of(completion.request.params.sampling.seed)),
        ];
        let date = self.choices.first().and_then(|choice| choice.handle.resolved().params.date);
        members.extend(date.map(|date| ("date", Json::of(date))));
        let constraint = completion.request.constraint.as_ref();
        members
            .extend(constraint.map(|constraint| ("grammar_id", Json::of(constraint.grammar.id()))));
        members
    }

    fn envelope<'a>(
        &'a self,
        engine: &'a Engine,
        choices: std::ops::Range<usize>,
        with_usage: bool,
    ) -> Json<'a> {
        let (completion, tokenizer) = (&self.completion, engine.tokenizer());
        let object = match completion.endpoint {
            Endpoint::Chat if completion.stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Completion => "text_completion",
            Endpoint::Rank => "ranking",
        };
        let choice = move |index: usize| {
            self.choices[index].json(ChoiceContext { index, completion, tokenizer })
        };
        let mut members = vec![
            ("id", Json::of(&self.id)),
            ("object", Json::of(object)),
            ("created", Json::of(self.created)),
        ];
        members.extend(self.provenance(engine));
        match self.finished().find_map(|finished| finished.ranking.as_deref()) {
            Some(ranking) => {
                members.retain(|(name, _)| *name != "seed");
                members.extend(rank::members(ranking));
            }
            None => members.push(("choices", Json::list(choices.map(choice)))),
        }
        let total = with_usage.then(|| self.total()).flatten();
        members.extend(total.map(|total| ("usage", usage(&total))));
        Json::object(members)
    }
}

fn usage<'a>(total: &Finished) -> Json<'a> {
    Json::of(json!({
        "prompt_tokens": total.prompt_tokens,
        "completion_tokens": total.output_tokens,
        "total_tokens": total.prompt_tokens + total.output_tokens,
        "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
    }))
}
