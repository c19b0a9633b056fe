//! What traces, metrics and logs say about a request, by the GenAI semantic conventions. None of
//! it is text of the prompt or the answer.

use std::sync::Arc;

use opentelemetry::{Array, Value};
use tonic::Code;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::call::Call;
use super::state::Loaded;
use super::status;
use queuellm_engine::{Finished, Prompt, Request, ResolvedParams};
use queuellm_telemetry::metrics::{RequestMetrics, RequestRecord};

/// Reports to the metrics when it is dropped, however the request ended.
pub struct Record {
    id: String,
    call: Arc<Call>,
    metrics: RequestMetrics,
    figures: RequestRecord,
}

impl Record {
    pub fn begin(id: &str, request: &Request, call: &Arc<Call>, loaded: &Loaded) -> Self {
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let operation = if is_chat { "chat" } else { "text_completion" };
        let (span, sampling) = (&call.span, &request.params.sampling);
        span.set_attribute("gen_ai.operation.name", operation);
        span.set_attribute("gen_ai.provider.name", "queuellm");
        span.set_attribute("gen_ai.request.model", loaded.engine.info().name.clone());
        span.set_attribute("gen_ai.response.id", id.to_owned());
        span.set_attribute("queuellm.caller", request.caller.clone());
        span.set_attribute("queuellm.priority", i64::from(request.priority));
        for (key, value) in [
            ("gen_ai.request.temperature", sampling.temperature.map(f64::from)),
            ("gen_ai.request.top_p", sampling.top_p.map(f64::from)),
            ("gen_ai.request.top_k", sampling.top_k.map(f64::from)),
            ("gen_ai.request.presence_penalty", sampling.presence_penalty.map(f64::from)),
            ("gen_ai.request.frequency_penalty", sampling.frequency_penalty.map(f64::from)),
        ] {
            if let Some(value) = value {
                span.set_attribute(key, value);
            }
        }
        let figures = RequestRecord {
            operation,
            duration: call.arrived.elapsed(),
            time_to_first_token: None,
            input_tokens: 0,
            output_tokens: 0,
            error: None,
        };
        Self { id: id.to_owned(), call: Arc::clone(call), metrics: loaded.metrics.clone(), figures }
    }

    pub fn constrained_by(&self, grammar_id: &str) {
        self.call.span.set_attribute("queuellm.grammar.id", grammar_id.to_owned());
    }

    /// Once for each prompt of the call.
    pub fn accepted(&mut self, params: &ResolvedParams, prompt_tokens: usize) {
        if self.figures.input_tokens == 0 {
            // Attributes have no unsigned type, so the seed keeps its bits.
            self.call.span.set_attribute("gen_ai.request.seed", params.seed().cast_signed());
            self.call
                .span
                .set_attribute("gen_ai.request.max_tokens", i64::from(params.max_tokens()));
        }
        self.figures.input_tokens += prompt_tokens;
    }

    pub fn output(&mut self, tokens: usize) {
        if tokens > 0 {
            self.figures.time_to_first_token.get_or_insert_with(|| self.call.arrived.elapsed());
            self.figures.output_tokens += tokens;
        }
    }

    pub fn finished(&self, finished: &Finished) {
        let reasons = Value::Array(Array::String(vec![finished.reason.name().into()]));
        self.call.span.set_attribute("gen_ai.response.finish_reasons", reasons);
        self.call.span.set_attribute("queuellm.queue_seconds", finished.stats.queue_seconds);
        let cached = finished.cached_tokens as i64;
        self.call.span.set_attribute("gen_ai.usage.cache_read.input_tokens", cached);
        if let Some(grammar) = finished.grammar {
            self.call.span.set_attribute("queuellm.grammar.complete", grammar.complete);
        }
    }

    /// For a failure that is the engine's own.
    pub fn failed(&self, cause: &str) {
        tracing::warn!(request_id = ?self.id, ?cause, "a request failed");
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (code, figures) = (self.call.outcome(), &mut self.figures);
        figures.duration = self.call.arrived.elapsed();
        figures.error = (code != Code::Ok).then(|| status::name(code));
        self.metrics.record(figures);
        self.call.span.set_attribute("gen_ai.usage.input_tokens", figures.input_tokens as i64);
        self.call.span.set_attribute("gen_ai.usage.output_tokens", figures.output_tokens as i64);
        tracing::debug!(
            request_id = ?self.id,
            status = status::name(code),
            input_tokens = figures.input_tokens,
            output_tokens = figures.output_tokens,
            seconds = figures.duration.as_secs_f64(),
            "request ended"
        );
    }
}
