//! Describes the engine's requests to the request observer.

use super::{Engine, Finished, Prompt, Request, ResolvedParams};
use queuellm_telemetry::observer::{Accepted, Arrival, Completed, RequestInfo, RequestObserver};

impl Engine {
    /// Begins to observe a request, and puts its passes under the arrival's span.
    pub fn observe(&self, id: &str, request: &mut Request, arrival: Arrival) -> RequestObserver {
        request.span = arrival.span.clone();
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
        RequestObserver::begin(&self.metrics, arrival, &info)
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
            finish_reason: finished.reason.name(),
            cached_tokens: finished.cached_tokens,
            queue_seconds: finished.stats.queue_seconds,
            grammar_complete: finished.grammar.map(|grammar| grammar.complete),
        }
    }
}
