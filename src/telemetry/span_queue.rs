//! The queue of finished spans, bounded in bytes. When it fills, detail goes first.
//!
//! The SDK's queue counts spans, whose size grows with their links, and it would as soon drop a
//! request's own span as one of the thousands beneath it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use opentelemetry::trace::Link;
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Span, SpanData, SpanExporter, SpanProcessor,
};

use queuellm_net::variable;

const CAPACITY_BYTES: usize = 4 << 20;
/// No span counts for less, so the SDK's queue has a slot for each that is let in.
const LEAST_SPAN_BYTES: usize = 1 << 10;
const BATCH_SPANS: usize = 128;

#[derive(Debug)]
pub struct SpanQueue {
    batches: BatchSpanProcessor,
    queued_bytes: Arc<AtomicUsize>,
    has_dropped: AtomicBool,
}

impl SpanQueue {
    pub fn new(exporter: impl SpanExporter + 'static) -> Self {
        let mut config = BatchConfigBuilder::default()
            .with_max_queue_size(CAPACITY_BYTES / LEAST_SPAN_BYTES)
            .with_max_export_batch_size(BATCH_SPANS);
        if variable("OTEL_BSP_SCHEDULE_DELAY").is_none() {
            config = config.with_scheduled_delay(Duration::from_secs(1));
        }
        let queued_bytes = Arc::default();
        let exporter = Releasing { exporter, queued_bytes: Arc::clone(&queued_bytes) };
        let batches = BatchSpanProcessor::new(exporter, config.build());
        Self { batches, queued_bytes, has_dropped: AtomicBool::new(false) }
    }
}

impl SpanProcessor for SpanQueue {
    fn on_start(&self, _: &mut Span, _: &Context) {}

    fn on_end(&self, span: SpanData) {
        if !span.span_context.is_sampled() {
            return;
        }
        let limit = match &*span.name {
            "layer.load" | "layer.compute" => CAPACITY_BYTES / 4 * 3,
            "pass" | "draft" | "verify" => CAPACITY_BYTES / 8 * 7,
            _ => CAPACITY_BYTES,
        };
        let bytes = span_bytes(&span);
        if self.queued_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes <= limit {
            return self.batches.on_end(span);
        }
        self.queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
        if !self.has_dropped.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "spans come faster than the collector takes them, so some are dropped; \
                 a higher layer_span_every makes fewer"
            );
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.batches.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.batches.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.batches.set_resource(resource);
    }
}

/// Frees a batch's bytes of the queue's limit once it has been sent or lost.
#[derive(Debug)]
struct Releasing<E> {
    exporter: E,
    queued_bytes: Arc<AtomicUsize>,
}

impl<E: SpanExporter> SpanExporter for Releasing<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let bytes = batch.iter().map(span_bytes).sum();
        let outcome = self.exporter.export(batch).await;
        self.queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}

fn span_bytes(span: &SpanData) -> usize {
    let text = span.attributes.iter().map(|attribute| match &attribute.value {
        Value::String(text) => text.as_str().len(),
        _ => 0,
    });
    let lists = span.attributes.capacity() * size_of::<KeyValue>()
        + span.links.links.capacity() * size_of::<Link>();
    (lists + text.sum::<usize>()).max(LEAST_SPAN_BYTES)
}

#[cfg(test)]
mod tests {
    use opentelemetry::trace::{Tracer, TracerProvider};
    use opentelemetry_sdk::trace::SdkTracerProvider;
    use parking_lot::Mutex;

    use super::*;

    /// Keeps the names of spans. It hangs for as long as a test holds its lock.
    #[derive(Debug, Clone, Default)]
    struct Names(Arc<Mutex<Vec<String>>>);

    impl SpanExporter for Names {
        async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
            self.0.lock().extend(batch.into_iter().map(|span| span.name.into_owned()));
            Ok(())
        }
    }

    #[test]
    fn a_hanging_collector_loses_layers_before_requests() {
        let names = Names::default();
        let queue = SpanQueue::new(names.clone());
        let queued_bytes = Arc::clone(&queue.queued_bytes);
        let provider = SdkTracerProvider::builder().with_span_processor(queue).build();
        let tracer = provider.tracer("test");

        let hang = names.0.lock();
        (0..10_000).for_each(|_| drop(tracer.start("layer.load")));
        (0..10_000).for_each(|_| drop(tracer.start("pass")));
        drop(tracer.start("run"));
        drop(hang);
        provider.shutdown_with_timeout(Duration::from_secs(60)).unwrap();

        let count = |name| names.0.lock().iter().filter(|known| *known == name).count();
        assert_eq!(["layer.load", "pass", "run"].map(count), [3072, 512, 1]);
        assert_eq!(queued_bytes.load(Ordering::Relaxed), 0);
    }
}
