//! Metrics, named by the GenAI semantic conventions where those have a name.
//!
//! Instruments made before [`super::Telemetry::start`], or that nothing exports or scrapes, do nothing.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::metrics::{AsyncInstrument, Counter, Histogram, Meter};
use opentelemetry::{KeyValue, global};

/// From 10 ms to a day. The conventions' own buckets end at 82 s, which one pass can take.
const SECONDS: [f64; 24] = [
    0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92, 150.0,
    300.0, 600.0, 1200.0, 1800.0, 3600.0, 7200.0, 14400.0, 28800.0, 86400.0,
];
const TOKENS: [f64; 11] =
    [1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0, 65536.0, 262_144.0, 1_048_576.0];

fn meter() -> Meter {
    global::meter(super::SCOPE)
}

/// A request that has ended, well or badly.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RequestFigures {
    /// `chat` or `text_completion`.
    pub operation: &'static str,
    pub duration: Duration,
    pub time_to_first_token: Option<Duration>,
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// The name of the kind of failure.
    pub error: Option<&'static str>,
}

#[derive(Clone)]
pub struct RequestMetrics {
    pub(crate) model: Arc<str>,
    duration: Histogram<f64>,
    time_to_first_token: Histogram<f64>,
    time_per_output_token: Histogram<f64>,
    token_usage: Histogram<u64>,
}

impl RequestMetrics {
    pub fn new(model: &str) -> Self {
        let meter = meter();
        let seconds = |name, description| {
            let histogram = meter.f64_histogram(name).with_description(description);
            histogram.with_unit("s").with_boundaries(SECONDS.to_vec()).build()
        };
        Self {
            model: model.into(),
            duration: seconds("gen_ai.server.request.duration", "From arrival to the last token"),
            time_to_first_token: seconds(
                "gen_ai.server.time_to_first_token",
                "From arrival to the first token, the queue included",
            ),
            time_per_output_token: seconds(
                "gen_ai.server.time_per_output_token",
                "A request's mean time for each token after the first",
            ),
            token_usage: (meter.u64_histogram("gen_ai.client.token.usage"))
                .with_description("Tokens in a request's prompt and in its output")
                .with_unit("{token}")
                .with_boundaries(TOKENS.to_vec())
                .build(),
        }
    }

    pub(crate) fn record(&self, request: &RequestFigures) {
        let labels = |extra: Option<KeyValue>| -> Vec<KeyValue> {
            let common = [
                KeyValue::new("gen_ai.operation.name", request.operation),
                KeyValue::new("gen_ai.provider.name", super::SCOPE),
                KeyValue::new("gen_ai.request.model", self.model.clone()),
            ];
            common.into_iter().chain(extra).collect()
        };
        let error = request.error.map(|error| KeyValue::new("error.type", error));
        self.duration.record(request.duration.as_secs_f64(), &labels(error));
        if let (Some(first), None) = (request.time_to_first_token, request.error) {
            self.time_to_first_token.record(first.as_secs_f64(), &labels(None));
            if request.output_tokens > 1 {
                let rest = request.duration.saturating_sub(first).as_secs_f64();
                let each = rest / (request.output_tokens - 1) as f64;
                self.time_per_output_token.record(each, &labels(None));
            }
        }
        // A refused request used no tokens, and would only drag the distributions down.
        if request.input_tokens > 0 {
            for (kind, count) in
                [("input", request.input_tokens), ("output", request.output_tokens)]
            {
                let kind = KeyValue::new("gen_ai.token.type", kind);
                self.token_usage.record(count as u64, &labels(Some(kind)));
            }
        }
    }
}

/// Counts the calls that the server refuses or fails.
pub struct RefusalCounter(Counter<u64>);

impl Default for RefusalCounter {
    fn default() -> Self {
        let meter = meter();
        let counter = meter.u64_counter("queuellm.refusals").with_unit("{call}");
        Self(counter.with_description("Calls that were refused or failed").build())
    }
}

impl RefusalCounter {
    pub fn add(&self, status: &'static str, code: Option<&'static str>) {
        let code = code.map(|code| KeyValue::new("queuellm.error.code", code));
        self.0
            .add(1, &Vec::from_iter(code.into_iter().chain([KeyValue::new("error.type", status)])));
    }
}

/// An engine's state at one moment.
#[derive(Debug, Clone, Copy)]
pub struct EngineReading {
    pub is_ready: bool,
    pub queued: u64,
    pub running: u64,
    pub durable: u64,
    pub queue_wait: Duration,
    pub memory_budget: u64,
    pub memory_resident: u64,
    pub memory_reserved: u64,
    pub pinned_bytes: u64,
    pub kv_resident_bytes: u64,
    pub kv_spilled_bytes: u64,
    pub read_rate: u64,
    pub compute_share: f64,
    pub passes: u64,
    pub bytes_read: u64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
}

/// A name, a unit, a description, and the figure.
type Instrument<T> = (&'static str, &'static str, &'static str, fn(EngineReading) -> T);
type Read = dyn Fn() -> Option<EngineReading> + Send + Sync;

#[rustfmt::skip]
const GAUGES: [Instrument<u64>; 11] = [
    ("queuellm.ready", "", "1 while the server is healthy and takes requests", |now| now.is_ready.into()),
    ("queuellm.requests.queued", "{request}", "Requests that wait for a place in a pass", |now| now.queued),
    ("queuellm.requests.running", "{request}", "Requests that have a place in passes", |now| now.running),
    ("queuellm.requests.durable", "{request}", "Durable requests that are unfinished", |now| now.durable),
    ("queuellm.memory.budget", "By", "The limit on the resident set", |now| now.memory_budget),
    ("queuellm.memory.resident", "By", "The resident set", |now| now.memory_resident),
    ("queuellm.memory.reserved", "By", "The part of the budget that is reserved", |now| now.memory_reserved),
    ("queuellm.memory.pinned", "By", "Weights that are kept in memory", |now| now.pinned_bytes),
    ("queuellm.kv.resident", "By", "KV in memory", |now| now.kv_resident_bytes),
    ("queuellm.kv.spilled", "By", "KV in the spill file", |now| now.kv_spilled_bytes),
    ("queuellm.disk.read_rate", "By/s", "The disk's rate while it reads", |now| now.read_rate),
];
#[rustfmt::skip]
const FRACTIONAL_GAUGES: [Instrument<f64>; 2] = [
    ("queuellm.queue.wait", "s", "How long the next request in the queue has waited", |now| now.queue_wait.as_secs_f64()),
    ("queuellm.compute.utilization", "1", "The share of recent passes that did not wait for the disk", |now| now.compute_share),
];
#[rustfmt::skip]
const COUNTERS: [Instrument<u64>; 4] = [
    ("queuellm.passes", "{pass}", "Passes over the weights", |now| now.passes),
    ("queuellm.disk.read", "By", "Weights and KV that were read", |now| now.bytes_read),
    ("queuellm.tokens.prompt", "{token}", "Prompt tokens that were computed", |now| now.prompt_tokens),
    ("queuellm.tokens.output", "{token}", "Tokens that were generated", |now| now.output_tokens),
];

/// Calls `read` at each export for the rest of the process, so it should hold its engine weakly.
pub fn observe_engine(read: impl Fn() -> Option<EngineReading> + Send + Sync + 'static) {
    let (meter, read): (_, Arc<Read>) = (meter(), Arc::new(read));
    macro_rules! register {
        ($instruments:expr, $kind:ident) => {
            for (name, unit, description, pick) in $instruments {
                let instrument = meter.$kind(name).with_unit(unit).with_description(description);
                instrument.with_callback(reporter(Arc::clone(&read), pick)).build();
            }
        };
    }
    register!(GAUGES, u64_observable_gauge);
    register!(FRACTIONAL_GAUGES, f64_observable_gauge);
    register!(COUNTERS, u64_observable_counter);
}

fn reporter<T: 'static>(
    read: Arc<Read>,
    pick: fn(EngineReading) -> T,
) -> impl Fn(&dyn AsyncInstrument<T>) + Send + Sync + 'static {
    move |instrument| read().into_iter().for_each(|now| instrument.observe(pick(now), &[]))
}
