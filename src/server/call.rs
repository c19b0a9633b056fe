//! One call at either front end, from its headers to its last byte: deadline, span and outcome.

use std::time::{Duration, Instant};

use hyper::HeaderMap;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use parking_lot::Mutex;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::connections::Peer;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_engine::Request;
use queuellm_telemetry::observer::{Arrival, Outcome, mark_failed, outcome_name};

/// How often a caller that gets no tokens is told that its request is still alive.
pub const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub enum Route {
    Rpc { service: &'static str, method: String },
    Http { method: &'static str, path: &'static str },
}

/// The span gets its status when the last holder drops the call.
pub struct Call {
    route: Route,
    peer: Peer,
    pub arrival: Arrival,
    outcome: Mutex<Option<Outcome>>,
}

impl Call {
    pub fn begin(route: Route, headers: &HeaderMap, peer: Peer, timeout: Option<Duration>) -> Self {
        let name = match &route {
            Route::Rpc { service, method } => format!("{service}/{method}"),
            Route::Http { method, path } => format!("{method} {path}"),
        };
        let span = tracing::info_span!(parent: None, "rpc", otel.name = name, otel.kind = "server");
        if !span.is_disabled() {
            // This fails only while nothing is exported.
            let _ = span.set_parent(TraceContextPropagator::new().extract(&Headers(headers)));
            if let Route::Http { method, path } = route {
                span.set_attribute("http.request.method", method);
                span.set_attribute("http.route", path);
            } else {
                span.set_attribute("rpc.system.name", "grpc");
                span.set_attribute("rpc.method", name);
            }
            if let Some(address) = peer.address {
                span.set_attribute("network.peer.address", address.ip().to_string());
                span.set_attribute("network.peer.port", i64::from(address.port()));
            }
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { route, peer, arrival: Arrival::of_call(span, deadline), outcome: Mutex::new(None) }
    }

    /// A request that names no caller is its connection's.
    pub fn name_caller(&self, request: &mut Request) {
        if request.caller.is_empty() {
            request.caller = format!("connection {}", self.peer.number);
        }
    }

    pub fn note_http_status(&self, status: u16) {
        self.arrival.span.set_attribute("http.response.status_code", i64::from(status));
    }

    /// Drops `work` when the caller's deadline passes.
    pub async fn before_deadline<T>(
        &self,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let Some(deadline) = self.arrival.deadline else { return work.await };
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(deadline.into()) => {
                Err(Kind::TimedOut.error("the caller's deadline passed"))
            }
            result = work => result,
        }
    }

    /// The first outcome counts.
    pub fn end_with(&self, outcome: Outcome) {
        self.outcome.lock().get_or_insert(outcome);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let outcome = self.outcome.get_mut().unwrap_or_else(|| self.arrival.abandoned());
        let (span, name) = (&self.arrival.span, outcome_name(outcome));
        let method = match &self.route {
            Route::Rpc { method, .. } => {
                span.set_attribute("rpc.response.status_code", name);
                method.clone()
            }
            Route::Http { method, path } => format!("{method} {path}"),
        };
        if let Some(kind) = outcome.err().filter(|&kind| is_server_error(kind)) {
            mark_failed(span, kind);
        }
        tracing::debug!(%method, connection = self.peer.number, status = name, "call ended");
    }
}

/// The failures for which the semantic conventions mark a server's span as an error.
fn is_server_error(kind: Kind) -> bool {
    kind.is_fault() || matches!(kind, Kind::TimedOut | Kind::Unimplemented | Kind::Unavailable)
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|key| key.as_str()).collect()
    }
}
