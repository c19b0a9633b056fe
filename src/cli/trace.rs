//! The root span and the metrics of a run, or of a line of a batch. Neither holds any text.

use std::time::{Duration, Instant};

use opentelemetry::{Array, Value};
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use queuellm_engine::{Finished, ModelInfo, Prompt, Request};
use queuellm_telemetry as telemetry;
use queuellm_telemetry::metrics::{RequestMetrics, RequestRecord};

pub struct Trace {
    span: Span,
    metrics: RequestMetrics,
    operation: &'static str,
    started: Instant,
    time_to_first_token: Option<Duration>,
}

impl Trace {
    /// Gives the request the span that its passes go under.
    pub fn begin(name: &str, model: &ModelInfo, request: &mut Request) -> Self {
        let operation = match request.prompt {
            Prompt::Chat(_) => "chat",
            Prompt::Raw(_) | Prompt::Tokens(_) => "text_completion",
        };
        let span = tracing::info_span!(
            target: telemetry::TRACE_TARGET,
            "request",
            otel.name = name,
            gen_ai.operation.name = operation,
            gen_ai.provider.name = "queuellm",
            gen_ai.request.model = model.name,
            gen_ai.request.max_tokens = request.params.max_tokens.map(i64::from),
            gen_ai.request.temperature = request.params.sampling.temperature,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.cache_read.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            "error.type" = Empty,
            otel.status_code = Empty,
        );
        telemetry::adopt_parent_from_environment(&span);
        request.span = span.clone();
        let metrics = RequestMetrics::new(&model.name);
        Self { span, metrics, operation, started: Instant::now(), time_to_first_token: None }
    }

    pub fn note_output(&mut self) {
        self.time_to_first_token.get_or_insert_with(|| self.started.elapsed());
    }

    /// The error is the type of the failure.
    pub fn end(self, outcome: Result<&Finished, &'static str>) {
        let (input_tokens, output_tokens, error) = match outcome {
            Ok(finished) => {
                self.span.record("gen_ai.usage.input_tokens", finished.prompt_tokens as i64);
                self.span
                    .record("gen_ai.usage.cache_read.input_tokens", finished.cached_tokens as i64);
                self.span.record("gen_ai.usage.output_tokens", finished.output_tokens as i64);
                let reasons = Value::Array(Array::String(vec![finished.reason.name().into()]));
                self.span.set_attribute("gen_ai.response.finish_reasons", reasons);
                (finished.prompt_tokens, finished.output_tokens, None)
            }
            Err(error) => (0, 0, Some(error)),
        };
        if let Some(error) = error {
            self.span.record("error.type", error).record("otel.status_code", "error");
        }
        self.metrics.record(&RequestRecord {
            operation: self.operation,
            duration: self.started.elapsed(),
            time_to_first_token: self.time_to_first_token,
            input_tokens,
            output_tokens,
            error,
        });
    }
}
