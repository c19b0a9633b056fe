//! Describes the engine's requests to the request observer.

use super::{Engine, Finished, Prompt, Request, RequestLabel, ResolvedParams};
use queuellm_grammar::Format;
use queuellm_telemetry::observer::{Accepted, Arrival, Completed, RequestInfo, RequestObserver};

/// The server refuses a longer name, but a line of a batch may have one.
const CALLER_BYTES: usize = 128;

impl Engine {
    /// Begins to observe a request, lists it, and puts its passes under the arrival's span.
    pub fn observe(&self, id: &str, request: &mut Request, arrival: Arrival) -> RequestObserver {
        request.span = arrival.span.clone();
        let label = RequestLabel {
            id: id.to_owned(),
            origin: arrival.origin.clone(),
            caller: request.caller[..request.caller.floor_char_boundary(CALLER_BYTES)].to_owned(),
            priority: request.priority,
            is_durable: false,
            is_private: request.is_private,
        };
        request.tracked = Some(self.track(label, 0));
        let sampling = &request.params.sampling;
        let info = RequestInfo {
            id,
            is_chat: matches!(request.prompt, Prompt::Chat(_)),
            caller: &request.caller,
            priority: request.priority,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            top_k: sampling.top_k,
            presence_penalty: sampling.presence_penalty,
            frequency_penalty: sampling.frequency_penalty,
        };
        let observer = RequestObserver::begin(&self.metrics, arrival, &info);
        if request.constraint.as_ref().is_some_and(|it| it.grammar.format() == Format::JsonSchema) {
            observer.asks_for_json();
        }
        observer
    }
}

impl ResolvedParams {
    /// For [`RequestObserver::accepted`].
    pub fn accepted<'a>(&self, prompt_tokens: usize, grammar_id: Option<&'a str>) -> Accepted<'a> {
        Accepted { seed: self.seed(), max_tokens: self.max_tokens(), prompt_tokens, grammar_id }
    }
}

impl From<&Finished> for Completed {
    fn from(finished: &Finished) -> Self {
        Self {
            finish_reasons: vec![finished.reason.name()],
            reasoning_tokens: finished.reasoning_tokens,
            cached_tokens: finished.cached_tokens,
            queue_seconds: finished.stats.queue_seconds,
            grammar_complete: finished.grammar.map(|grammar| grammar.complete),
        }
    }
}
