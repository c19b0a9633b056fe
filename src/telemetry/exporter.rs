//! OTLP exporters that find the collector's protocol, and say once when it stops answering.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry_otlp::{
    ExporterBuildError, MetricExporter, RetryPolicy, SpanExporter, WithExportConfig,
    WithTonicConfig,
};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::SpanData;
use opentelemetry_sdk::{Resource, trace};

use super::destination::{Destination, Protocol};
use queuellm_base::error::{Result, bad_input};

#[derive(Debug)]
pub struct Exporter<Route> {
    signal: &'static str,
    routes: Vec<Route>,
    /// What the warning of a failure adds.
    hint: String,
    /// The first route that worked.
    proven: OnceLock<usize>,
    failing: AtomicBool,
}

/// The builders of the two signals have the same methods, but no trait in common.
macro_rules! exporter {
    ($signal:literal, $builder:expr, $destination:expr) => {{
        let destination: Destination = $destination;
        let timeout = destination.timeout;
        // Backing off would hold up the queue, and the exit, for a collector that is down.
        let routes = destination.routes.iter().map(|(protocol, url)| match protocol {
            Protocol::Grpc => ($builder.with_tonic().with_timeout(timeout))
                .with_channel(super::grpc::channel(url, &destination)?)
                .with_retry_policy(RetryPolicy::disabled())
                .build()
                .map_err(misconfigured),
            #[cfg(feature = "hub")]
            Protocol::Http => {
                use opentelemetry_otlp::{Protocol::HttpBinary, WithHttpConfig};
                ($builder.with_http().with_endpoint(url).with_timeout(timeout))
                    .with_protocol(HttpBinary)
                    .with_http_client(super::http::Client::new(&destination)?)
                    .with_retry_policy(RetryPolicy::disabled())
                    .build()
                    .map_err(misconfigured)
            }
            #[cfg(not(feature = "hub"))]
            Protocol::Http => Err(bad_input!("OTLP over HTTP needs the cargo feature `hub`")),
        });
        Exporter::new($signal, routes.collect(), &destination)
    }};
}

/// Call it in the tokio runtime that is to carry the connection.
pub fn for_spans(destination: Destination) -> Result<Exporter<SpanExporter>> {
    exporter!("traces", SpanExporter::builder(), destination)
}

/// Call it in the tokio runtime that is to carry the connection.
pub fn for_metrics(destination: Destination) -> Result<Exporter<MetricExporter>> {
    exporter!("metrics", MetricExporter::builder(), destination)
}

fn misconfigured(error: ExporterBuildError) -> queuellm_base::error::Error {
    bad_input!("{error}")
}

impl<Route> Exporter<Route> {
    /// Fails only if no route could be set up.
    fn new(
        signal: &'static str,
        routes: Vec<Result<Route>>,
        destination: &Destination,
    ) -> Result<Self> {
        if let Some(Err(error)) = routes.first().filter(|_| routes.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        let mut hint = String::new();
        if let Some(proxy) = &destination.proxy {
            hint += &format!(" through the proxy in {}", proxy.variable);
        }
        if destination.is_tls_implied {
            hint += "; an endpoint with no scheme gets TLS, and http:// turns that off";
        }
        let routes = routes.into_iter().flatten().collect();
        Ok(Self { signal, routes, hint, proven: OnceLock::new(), failing: AtomicBool::new(false) })
    }

    async fn send<'a, Sent: Future<Output = OTelSdkResult>>(
        &'a self,
        by: impl Fn(&'a Route) -> Sent,
    ) -> OTelSdkResult {
        let attempts = match self.proven.get() {
            None => (0..self.routes.len()).collect(),
            Some(&route) if self.failing.load(Ordering::Relaxed) => vec![route],
            // The connection may only have gone stale.
            Some(&route) => vec![route, route],
        };
        let mut outcome = Ok(());
        for index in attempts {
            match by(&self.routes[index]).await {
                Ok(()) => {
                    self.proven.get_or_init(|| index);
                    outcome = Ok(());
                    break;
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        let Self { signal, hint, .. } = self;
        match (&outcome, self.failing.swap(outcome.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => {
                tracing::warn!(%error, "the collector is not taking {signal}{hint}")
            }
            (Ok(()), true) => tracing::info!("the collector is taking {signal} again"),
            _ => {}
        }
        outcome
    }
}

impl trace::SpanExporter for Exporter<SpanExporter> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.send(|route| route.export(batch.clone())).await
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.routes.iter_mut().for_each(|route| route.set_resource(resource));
    }
}

impl PushMetricExporter for Exporter<MetricExporter> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.send(|route| route.export(metrics)).await
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        self.routes.first().map(MetricExporter::temporality).unwrap_or_default()
    }
}
