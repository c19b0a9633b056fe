//! What spans, metrics and logs say about a request, whichever front end it came through.
//!
//! Names follow the GenAI semantic conventions. No text of a prompt or an answer is recorded.

use std::sync::Arc;
use std::time::Instant;

use opentelemetry::trace::Status;
use opentelemetry::{Array, Value};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::metrics::{RequestFigures, RequestMetrics};
use super::{SCOPE, TRACE_TARGET, adopt_parent_from_environment};
use queuellm_base::api_error::{ApiError, Kind};

/// How a call or a request ended.
pub type Outcome = Result<(), Kind>;

pub fn outcome_name(outcome: Outcome) -> &'static str {
    outcome.map_or_else(Kind::name, |()| "OK")
}

/// Marks a span as failed. The message stays out of the trace, since it can quote the caller's text.
pub fn mark_failed(span: &Span, kind: Kind) {
    span.set_attribute("error.type", kind.name());
    span.set_status(Status::error(kind.name()));
}

/// Where a request came from.
#[derive(Clone, Default)]
pub struct Origin {
    /// The RPC, the HTTP route or the command. Empty for a request that was resumed.
    pub route: Arc<str>,
    /// The `x-request-id` that its caller sent.
    pub request_id: Option<Arc<str>>,
}

impl Origin {
    pub fn has_id(&self, id: &str) -> bool {
        self.request_id.as_deref() == Some(id)
    }
}

/// When a request arrived, and the span that its passes go under.
#[derive(Clone)]
pub struct Arrival {
    pub span: Span,
    pub origin: Origin,
    at: Instant,
    pub deadline: Option<Instant>,
    /// A call sets its own span's status. A command shows its own errors, so they are not logged.
    is_call: bool,
}

impl Arrival {
    /// For a call to the server.
    pub fn of_call(span: Span, origin: Origin, deadline: Option<Instant>) -> Self {
        Self { span, origin, at: Instant::now(), deadline, is_call: true }
    }

    /// For `run` or a line of a batch. It gets a span with this name, under `TRACEPARENT` if that is set.
    pub fn of_command(name: &str) -> Self {
        let span = tracing::info_span!(target: TRACE_TARGET, "request", otel.name = name);
        adopt_parent_from_environment(&span);
        let origin = Origin { route: name.into(), request_id: None };
        Self { span, origin, at: Instant::now(), deadline: None, is_call: false }
    }

    /// The outcome of what is dropped before it has ended: its deadline passed, or its caller left.
    pub fn abandoned(&self) -> Outcome {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        Err(if is_late { Kind::TimedOut } else { Kind::Cancelled })
    }
}

/// A durable request's passes go under a span of its own, since its call may end long before it does.
pub fn durable_span(id: &str, call: Option<&Span>) -> Span {
    let span = tracing::info_span!(parent: None, "durable request");
    if let Some(call) = call {
        // This fails only while nothing is exported.
        let _ = span.set_parent(call.context());
    }
    span.set_attribute("gen_ai.response.id", id.to_owned());
    span
}

/// What a request asks for.
pub struct RequestInfo<'a> {
    pub id: &'a str,
    pub is_chat: bool,
    pub caller: &'a str,
    pub priority: i32,
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

/// What the engine has made of one of its prompts.
pub struct Accepted<'a> {
    pub seed: u64,
    pub max_tokens: u32,
    pub prompt_tokens: usize,
    pub grammar_id: Option<&'a str>,
}

/// How its answer finished.
pub struct Completed {
    /// One for each choice.
    pub finish_reasons: Vec<&'static str>,
    pub reasoning_tokens: usize,
    pub cached_tokens: usize,
    pub queue_seconds: f64,
    pub grammar_complete: Option<bool>,
}

/// Follows one request, and reports it when dropped, however it ended.
pub struct RequestObserver {
    id: String,
    arrival: Arrival,
    metrics: RequestMetrics,
    figures: RequestFigures,
    was_accepted: bool,
    is_stream: bool,
    outcome: Option<Outcome>,
}

impl RequestObserver {
    pub fn begin(metrics: &RequestMetrics, arrival: Arrival, request: &RequestInfo<'_>) -> Self {
        let operation = if request.is_chat { "chat" } else { "text_completion" };
        let span = &arrival.span;
        span.set_attribute("gen_ai.operation.name", operation);
        span.set_attribute("gen_ai.provider.name", SCOPE);
        span.set_attribute("gen_ai.request.model", metrics.model.clone());
        span.set_attribute("gen_ai.response.model", metrics.model.clone());
        span.set_attribute("gen_ai.response.id", request.id.to_owned());
        span.set_attribute("queuellm.priority", i64::from(request.priority));
        if !request.caller.is_empty() {
            span.set_attribute("queuellm.caller", request.caller.to_owned());
        }
        for (key, value) in [
            ("gen_ai.request.temperature", request.temperature),
            ("gen_ai.request.top_p", request.top_p),
            ("gen_ai.request.presence_penalty", request.presence_penalty),
            ("gen_ai.request.frequency_penalty", request.frequency_penalty),
        ] {
            // By way of its digits, or 0.7 would become 0.699999988079071.
            if let Some(value) = value.and_then(|value| value.to_string().parse::<f64>().ok()) {
                span.set_attribute(key, value);
            }
        }
        if let Some(top_k) = request.top_k {
            span.set_attribute("gen_ai.request.top_k", i64::from(top_k));
        }
        Self {
            id: request.id.to_owned(),
            arrival,
            metrics: metrics.clone(),
            figures: RequestFigures { operation, ..RequestFigures::default() },
            was_accepted: false,
            is_stream: false,
            outcome: None,
        }
    }

    /// For a front end whose callers choose these. The conventions leave out the usual values.
    pub fn asks_for(&mut self, choices: usize, is_stream: bool) {
        if choices != 1 {
            self.arrival.span.set_attribute("gen_ai.request.choice.count", choices as i64);
        }
        if is_stream {
            self.arrival.span.set_attribute("gen_ai.request.stream", true);
        }
        self.is_stream = is_stream;
    }

    pub fn asks_for_json(&self) {
        self.arrival.span.set_attribute("gen_ai.output.type", "json");
    }

    /// Call it once for each prompt. The span gets the first one's seed, limit and grammar.
    pub fn accepted(&mut self, prompt: &Accepted<'_>) {
        let span = &self.arrival.span;
        if !std::mem::replace(&mut self.was_accepted, true) {
            // Attributes have no unsigned type, so the seed keeps its bits.
            span.set_attribute("gen_ai.request.seed", prompt.seed.cast_signed());
            span.set_attribute("gen_ai.request.max_tokens", i64::from(prompt.max_tokens));
            if let Some(id) = prompt.grammar_id {
                span.set_attribute("queuellm.grammar.id", id.to_owned());
            }
        }
        self.figures.input_tokens += prompt.prompt_tokens;
    }

    pub fn output(&mut self, tokens: usize) {
        if tokens > 0 {
            self.figures.time_to_first_token.get_or_insert_with(|| self.arrival.at.elapsed());
            self.figures.output_tokens += tokens;
        }
    }

    /// Forgets the tokens so far, for a request that is about to be submitted again.
    pub fn restart(&mut self) {
        (self.figures.input_tokens, self.figures.output_tokens) = (0, 0);
    }

    pub fn completed(&mut self, end: impl Into<Completed>) {
        let (end, span) = (end.into(), &self.arrival.span);
        let reasons = end.finish_reasons.into_iter().map(Into::into).collect();
        span.set_attribute("gen_ai.response.finish_reasons", Value::Array(Array::String(reasons)));
        if end.reasoning_tokens > 0 {
            span.set_attribute("gen_ai.usage.reasoning.output_tokens", end.reasoning_tokens as i64);
        }
        span.set_attribute("gen_ai.usage.cache_read.input_tokens", end.cached_tokens as i64);
        span.set_attribute("queuellm.queue_seconds", end.queue_seconds);
        if let Some(complete) = end.grammar_complete {
            span.set_attribute("queuellm.grammar.complete", complete);
        }
        self.outcome.get_or_insert(Ok(()));
    }

    pub fn failed(&mut self, error: &ApiError) {
        if self.arrival.is_call && error.kind.is_fault() {
            let x_request_id = self.arrival.origin.request_id.as_deref();
            tracing::warn!(request_id = ?self.id, x_request_id, cause = ?error.message, "a request failed");
        }
        self.outcome.get_or_insert(Err(error.kind));
    }
}

impl Drop for RequestObserver {
    fn drop(&mut self) {
        let Self { id, arrival, metrics, figures, outcome, is_stream, .. } = self;
        let outcome = outcome.unwrap_or_else(|| arrival.abandoned());
        figures.duration = arrival.at.elapsed();
        figures.error = outcome.err().map(Kind::name);
        metrics.record(figures);
        arrival.span.set_attribute("gen_ai.usage.input_tokens", figures.input_tokens as i64);
        arrival.span.set_attribute("gen_ai.usage.output_tokens", figures.output_tokens as i64);
        if let Some(first) = figures.time_to_first_token.filter(|_| *is_stream) {
            arrival.span.set_attribute("gen_ai.response.time_to_first_chunk", first.as_secs_f64());
        }
        if let (Err(kind), false) = (outcome, arrival.is_call) {
            mark_failed(&arrival.span, kind);
        }
        tracing::debug!(
            request_id = ?id,
            x_request_id = arrival.origin.request_id.as_deref(),
            status = outcome_name(outcome),
            input_tokens = figures.input_tokens,
            output_tokens = figures.output_tokens,
            seconds = figures.duration.as_secs_f64(),
            "request ended"
        );
    }
}
