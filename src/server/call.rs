//! One call at either front end, from its headers to its last byte: deadline, span and outcome.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hyper::HeaderMap;
use hyper::header::USER_AGENT;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::{Array, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use parking_lot::Mutex;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::connections::Peer;
use super::names::{MAX_NAME_BYTES, random_id};
use super::refusals;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::show::excerpt;
use queuellm_engine::Request;
use queuellm_telemetry::observer::{Arrival, Origin, Outcome, mark_failed, outcome_name};

/// How often a caller that gets no tokens is told that its request is still alive.
pub const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub const REQUEST_ID: &str = "x-request-id";

/// Who made a call.
pub struct Client {
    pub peer: Peer,
    /// The call's `x-request-id`: the caller's own, or else a new one.
    pub id: Arc<str>,
    has_own_id: bool,
    pub user_agent: Option<String>,
}

impl Client {
    pub fn of(headers: &HeaderMap, peer: Peer) -> Self {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        // A proxy may have set it, so one that is unfit for logs is no reason to refuse the call.
        let own = text(REQUEST_ID).filter(|id| (1..=MAX_NAME_BYTES).contains(&id.len()));
        let own = own.filter(|id| !id.contains('\t'));
        Self {
            peer,
            id: own.map_or_else(|| random_id().into(), Arc::from),
            has_own_id: own.is_some(),
            user_agent: text(USER_AGENT.as_str()).map(excerpt),
        }
    }

    /// Gives a response its `x-request-id`. Only the caller's own replaces an answer's id.
    pub fn stamp(&self, headers: &mut HeaderMap) {
        if let Ok(id) = self.id.parse()
            && (self.has_own_id || !headers.contains_key(REQUEST_ID))
        {
            headers.insert(REQUEST_ID, id);
        }
    }
}

pub enum Route {
    Rpc { service: &'static str, method: String },
    Http { method: &'static str, path: &'static str },
}

/// The span gets its status when the last holder drops the call.
pub struct Call {
    route: Route,
    pub client: Client,
    pub arrival: Arrival,
    outcome: Mutex<Option<Outcome>>,
    has_logged_refusal: AtomicBool,
}

impl Call {
    pub fn begin(route: Route, headers: &HeaderMap, peer: Peer, timeout: Option<Duration>) -> Self {
        let name = match &route {
            Route::Rpc { service, method } => format!("{service}/{method}"),
            Route::Http { method, path } => format!("{method} {path}"),
        };
        let client = Client::of(headers, peer);
        let origin = Origin {
            route: name.rsplit_once("Service/").map_or(&*name, |(_, method)| method).into(),
            request_id: client.has_own_id.then(|| Arc::clone(&client.id)),
        };
        let span = tracing::info_span!(parent: None, "rpc", otel.name = name, otel.kind = "server");
        if !span.is_disabled() {
            // This fails only while nothing is exported.
            let _ = span.set_parent(TraceContextPropagator::new().extract(&Headers(headers)));
            let header = if let Route::Http { method, path } = route {
                span.set_attribute("http.request.method", method);
                span.set_attribute("http.route", path);
                span.set_attribute("url.scheme", "http");
                if !path.contains('{') {
                    span.set_attribute("url.path", path);
                }
                "http.request.header.x-request-id"
            } else {
                span.set_attribute("rpc.system.name", "grpc");
                span.set_attribute("rpc.method", name);
                "rpc.request.metadata.x-request-id"
            };
            if let Some(id) = &origin.request_id {
                span.set_attribute(
                    header,
                    Value::Array(Array::String(vec![Arc::clone(id).into()])),
                );
            }
            if let Some(agent) = &client.user_agent {
                span.set_attribute("user_agent.original", agent.clone());
            }
            if let Some(address) = peer.address {
                span.set_attribute("network.peer.address", address.ip().to_string());
                span.set_attribute("network.peer.port", i64::from(address.port()));
            }
        }
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let arrival = Arrival::of_call(span, origin, deadline);
        Self { route, client, arrival, outcome: Mutex::new(None), has_logged_refusal: false.into() }
    }

    /// A request that names no caller is its connection's.
    pub fn name_caller(&self, request: &mut Request) {
        if request.caller.is_empty() {
            request.caller = format!("connection {}", self.client.peer.number);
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

    /// Ends the call with an error, and logs why, unless that has been done or the call was cancelled.
    pub fn refuse(&self, error: &ApiError) {
        self.end_with(Err(error.kind));
        if error.kind != Kind::Cancelled && !self.has_logged_refusal.swap(true, Relaxed) {
            refusals::log(&self.arrival.origin.route, &self.client, error);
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
        if let Err(kind) = outcome {
            // A failure that was given no reason is still logged.
            self.refuse(&kind.error(""));
        }
        let (span, name) = (&self.arrival.span, outcome_name(outcome));
        if let Route::Rpc { .. } = self.route {
            span.set_attribute("rpc.response.status_code", name);
        }
        if let Some(kind) = outcome.err().filter(|&kind| is_server_error(kind)) {
            mark_failed(span, kind);
        }
        let (method, Client { peer, id, .. }) = (&self.arrival.origin.route, &self.client);
        let x_request_id = &**id;
        tracing::debug!(%method, connection = peer.number, x_request_id, status = name, "call ended");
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
