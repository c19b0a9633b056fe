//! The metrics in Prometheus's text format, under the names that an OpenTelemetry collector gives them.

use std::fmt::{Display, Write};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::{AggregatedMetrics, Metric, MetricData, ResourceMetrics};
use opentelemetry_sdk::metrics::reader::MetricReader;
use opentelemetry_sdk::metrics::{InstrumentKind, ManualReader, Pipeline, Temporality};

use queuellm_base::error::{Result, failed};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The meter provider owns its readers, so it gets a second handle to this one.
#[derive(Debug, Clone)]
pub(crate) struct Reader(Arc<ManualReader>);

impl Reader {
    pub(crate) fn shared() -> Self {
        static READER: OnceLock<Reader> = OnceLock::new();
        READER.get_or_init(|| Self(Arc::new(ManualReader::builder().build()))).clone()
    }
}

impl MetricReader for Reader {
    fn register_pipeline(&self, pipeline: Weak<Pipeline>) {
        self.0.register_pipeline(pipeline);
    }

    fn collect(&self, metrics: &mut ResourceMetrics) -> OTelSdkResult {
        self.0.collect(metrics)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self, kind: InstrumentKind) -> Temporality {
        self.0.temporality(kind)
    }
}

/// Every instrument as it stands. It needs [`crate::Telemetry::start_with_scraping`].
pub fn scrape() -> Result<String> {
    let (mut all, mut text) = (ResourceMetrics::default(), String::new());
    Reader::shared()
        .collect(&mut all)
        .map_err(|error| failed!("cannot read the metrics: {error}"))?;
    for metric in all.scope_metrics().flat_map(|scope| scope.metrics()) {
        // Writing to a string cannot fail.
        let _ = match metric.data() {
            AggregatedMetrics::F64(data) => write_family(&mut text, metric, data),
            AggregatedMetrics::U64(data) => write_family(&mut text, metric, data),
            AggregatedMetrics::I64(data) => write_family(&mut text, metric, data),
        };
    }
    text.shrink_to_fit();
    Ok(text)
}

fn write_family<T: Copy + Display>(
    out: &mut String,
    metric: &Metric,
    data: &MetricData<T>,
) -> std::fmt::Result {
    let (kind, suffix) = match data {
        MetricData::Sum(sum) if sum.is_monotonic() => ("counter", "_total"),
        MetricData::Sum(_) | MetricData::Gauge(_) => ("gauge", ""),
        MetricData::Histogram(_) => ("histogram", ""),
        // The text format has no such type, and no instrument here is one.
        MetricData::ExponentialHistogram(_) => return Ok(()),
    };
    let name = name_of(metric.name(), metric.unit()) + suffix;
    writeln!(out, "# HELP {name} {}\n# TYPE {name} {kind}", metric.description())?;
    let mut sample = |suffix: &str, labels: &[String], value: &dyn Display| match labels {
        [] => writeln!(out, "{name}{suffix} {value}"),
        _ => writeln!(out, "{name}{suffix}{{{}}} {value}", labels.join(",")),
    };
    match data {
        MetricData::Gauge(gauge) => {
            gauge.data_points().try_for_each(|it| sample("", &labels(it.attributes()), &it.value()))
        }
        MetricData::Sum(sum) => {
            sum.data_points().try_for_each(|it| sample("", &labels(it.attributes()), &it.value()))
        }
        MetricData::Histogram(histogram) => histogram.data_points().try_for_each(|point| {
            let (labels, mut total) = (labels(point.attributes()), 0);
            let bounds = point.bounds().map(|bound| bound.to_string()).chain(["+Inf".into()]);
            for (bound, count) in bounds.zip(point.bucket_counts()) {
                total += count;
                sample("_bucket", &[&labels[..], &[label("le", &bound)]].concat(), &total)?;
            }
            sample("_sum", &labels, &point.sum())?;
            sample("_count", &labels, &point.count())
        }),
        MetricData::ExponentialHistogram(_) => Ok(()),
    }
}

fn name_of(name: &str, unit: &str) -> String {
    let suffix = match unit {
        "s" => "_seconds",
        "By" => "_bytes",
        "By/s" => "_bytes_per_second",
        "1" => "_ratio",
        // A unit in braces is only a comment.
        _ => "",
    };
    name.replace('.', "_") + suffix
}

fn labels<'a>(attributes: impl Iterator<Item = &'a KeyValue>) -> Vec<String> {
    attributes.map(|it| label(it.key.as_str(), &it.value.as_str())).collect()
}

fn label(key: &str, value: &str) -> String {
    let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("{}=\"{value}\"", key.replace('.', "_"))
}
