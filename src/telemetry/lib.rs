//! Logs on stderr, and traces and metrics over OTLP, and metrics for Prometheus.

mod destination;
mod exporter;
mod grpc;
#[cfg(feature = "hub")]
mod http;
mod logs;
pub mod metrics;
pub mod observer;
pub mod prometheus;
mod span_queue;
mod unsupported;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use opentelemetry::trace::{Span as _, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Key, KeyValue, Value, global};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::runtime::Runtime;
use tracing::level_filters::LevelFilter;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Layer, SubscriberExt};

use destination::Destination;
pub use logs::{LogFormat, LogLevel};
use span_queue::SpanQueue;

use queuellm_base::error::{Result, failed};
use queuellm_base::memory::MIB;
use queuellm_net::variable;

/// The service's default name, the instrumentation scope and the GenAI provider.
const SCOPE: &str = "queuellm";
/// The target of the spans that describe the engine's work.
pub const TRACE_TARGET: &str = "queuellm::trace";
/// The longest that a collector can hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// A pass links to each request that it served, and no setting lets it serve more.
const MAX_LINKS: u32 = 4096;

/// The process's logging and export. Dropping it flushes what is queued, so drop the engine first.
pub struct Telemetry {
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
    /// Carries the collector's connections, apart from the server's. It exists only for export.
    runtime: Option<Runtime>,
}

impl Telemetry {
    /// Call it once.
    pub fn start(level: LogLevel, format: LogFormat) -> Result<Self> {
        Self::start_with_scraping(level, format, false)
    }

    /// If `is_scraped`, metrics are also kept for [`prometheus::scrape`], with or without a collector.
    pub fn start_with_scraping(
        level: LogLevel,
        format: LogFormat,
        is_scraped: bool,
    ) -> Result<Self> {
        let mut warnings = unsupported::warnings(variable);
        let traces = or_warn(Destination::find("TRACES", variable), "traces", &mut warnings);
        let metrics = or_warn(Destination::find("METRICS", variable), "metrics", &mut warnings);
        let runtime = (traces.is_some() || metrics.is_some()).then(runtime).transpose()?;
        let entered = runtime.as_ref().map(Runtime::enter);
        let traces = or_warn(traces.map(exporter::for_spans).transpose(), "traces", &mut warnings);
        let metrics =
            or_warn(metrics.map(exporter::for_metrics).transpose(), "metrics", &mut warnings);
        let traces = traces.map(|exporter| {
            SdkTracerProvider::builder()
                .with_resource(resource())
                .with_max_links_per_span(MAX_LINKS)
                .with_span_processor(SpanQueue::new(exporter))
                .build()
        });
        let metrics = (metrics.is_some() || is_scraped).then(|| {
            let mut provider = SdkMeterProvider::builder().with_resource(resource());
            if let Some(exporter) = metrics {
                provider = provider.with_periodic_exporter(exporter);
            }
            if is_scraped {
                provider = provider.with_reader(prometheus::Reader::shared());
            }
            provider.build()
        });
        drop(entered);

        // Only our spans are exported, whatever the log level. Log lines are not: they may quote input.
        let spans = traces.as_ref().map(|provider| {
            let exported = filter_fn(|item| {
                item.is_span() && is_ours(item) && *item.level() <= LevelFilter::INFO
            });
            (tracing_opentelemetry::layer().with_tracer(provider.tracer(SCOPE)))
                .with_location(false)
                .with_target(false)
                .with_threads(false)
                .with_tracked_inactivity(false)
                .with_context_activation(false)
                .with_filter(exported.with_max_level_hint(LevelFilter::INFO))
        });
        let subscriber =
            tracing_subscriber::registry().with(logs::layer(level, format)).with(spans);
        tracing::subscriber::set_global_default(subscriber)
            .map_err(|error| failed!("cannot start logging: {error}"))?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        global::set_text_map_propagator(TraceContextPropagator::new());
        if let Some(provider) = &traces {
            global::set_tracer_provider(provider.clone());
        }
        if let Some(provider) = &metrics {
            global::set_meter_provider(provider.clone());
        }
        Ok(Self { traces, metrics, runtime })
    }

    /// The most memory that export can take. It belongs in the engine's `caller_bytes`.
    pub fn memory_bytes(&self) -> u64 {
        // The span queue with the copies of a batch in flight; and the client's code and buffers.
        u64::from(self.traces.is_some()) * 9 * MIB + u64::from(self.runtime.is_some()) * 3 * MIB
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        // The flushes run side by side, on threads that are abandoned if the collector hangs.
        let (flushing, all_flushed) = mpsc::channel::<()>();
        let flush = |shut_down: Box<dyn FnOnce() + Send>| {
            let flushing = flushing.clone();
            drop(std::thread::Builder::new().spawn(move || {
                shut_down();
                drop(flushing);
            }));
        };
        if let Some(provider) = self.traces.take() {
            flush(Box::new(move || drop(provider.shutdown())));
        }
        if let Some(provider) = self.metrics.take() {
            flush(Box::new(move || drop(provider.shutdown())));
        }
        drop(flushing);
        if all_flushed.recv_timeout(FLUSH_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::warn!("the collector did not take the last traces and metrics in time");
            // Stopping it would only fail the exports under way, with more warnings.
            std::mem::forget(self.runtime.take());
        }
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Puts a new span under the one that a calling script names in `TRACEPARENT`, if any.
fn adopt_parent_from_environment(span: &tracing::Span) {
    let carrier: HashMap<_, _> = (["traceparent", "tracestate"].into_iter())
        .filter_map(|name| Some((name.to_owned(), variable(&name.to_uppercase())?)))
        .collect();
    // This fails only while nothing is exported.
    let _ = span.set_parent(global::get_text_map_propagator(|reader| reader.extract(&carrier)));
}

/// Records work that is already over, as a child of the current span.
pub fn record_span(
    name: &'static str,
    times: Range<Instant>,
    attributes: impl FnOnce() -> Vec<(&'static str, Value)>,
) {
    let parent = tracing::Span::current().context();
    if !parent.span().span_context().is_sampled() {
        return;
    }
    let (now, wall_clock) = (Instant::now(), SystemTime::now());
    let [start, end] = [times.start, times.end].map(|time| wall_clock - (now - time));
    let attributes = attributes().into_iter().map(|(key, value)| KeyValue::new(key, value));
    let tracer = global::tracer(SCOPE);
    let span = tracer.span_builder(name).with_start_time(start).with_attributes(attributes);
    span.start_with_context(&tracer, &parent).end_with_timestamp(end);
}

/// Telemetry that cannot be set up does not stop the program.
fn or_warn<T>(outcome: Result<Option<T>>, signal: &str, warnings: &mut Vec<String>) -> Option<T> {
    outcome
        .inspect_err(|error| warnings.push(format!("{signal} are not exported: {error}")))
        .ok()?
}

fn runtime() -> Result<Runtime> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(1).max_blocking_threads(2).thread_name("otlp").enable_all();
    builder.build().map_err(|error| failed!("cannot start exporting telemetry: {error}"))
}

/// `OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES`, over our own name and version.
fn resource() -> Resource {
    let detected = Resource::builder().build();
    let mut resource = Resource::builder();
    for (key, ours) in [("service.name", SCOPE), ("service.version", env!("CARGO_PKG_VERSION"))] {
        let given = detected.get(&Key::new(key));
        if given.is_none_or(|value| value.as_str().starts_with("unknown_service")) {
            resource = resource.with_attribute(KeyValue::new(key, ours));
        }
    }
    resource.build()
}

fn is_ours(item: &tracing::Metadata<'_>) -> bool {
    item.target().starts_with("queuellm")
}
