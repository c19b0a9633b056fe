//! One call at either front end, from its headers to its last byte: deadline, span and outcome.

use std::time::Duration;

use hyper::HeaderMap;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::Status as SpanStatus;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Code, Status};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::connections::Peer;
use super::proto::inference_service_server::SERVICE_NAME;
use super::{requests, status};
use queuellm_engine::Request;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Generate,
    Constrain,
    Cancel,
    LoadGrammar,
    ListGrammars,
    RemoveGrammar,
    Health,
}

impl Method {
    /// The method of InferenceService that an HTTP path names.
    pub fn of_path(path: &str) -> Option<Self> {
        Some(match path.strip_prefix('/')?.strip_prefix(SERVICE_NAME)? {
            "/Generate" => Self::Generate,
            "/Constrain" => Self::Constrain,
            "/Cancel" => Self::Cancel,
            "/LoadGrammar" => Self::LoadGrammar,
            "/ListGrammars" => Self::ListGrammars,
            "/RemoveGrammar" => Self::RemoveGrammar,
            "/Health" => Self::Health,
            _ => return None,
        })
    }

    /// What this method's message takes when decoded, beyond its size on the wire.
    pub fn list_bytes(self, message: &[u8]) -> u64 {
        match self {
            Self::Generate => requests::generate_list_bytes(message),
            Self::Constrain => requests::constrain_list_bytes(message),
            _ => 0,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Route {
    Rpc(Method),
    Http { method: &'static str, path: &'static str },
}

/// The span gets its status when the last holder lets go.
pub struct Call {
    route: Route,
    peer: Peer,
    pub span: Span,
    pub arrived: Instant,
    deadline: Option<Instant>,
    outcome: Mutex<Option<Code>>,
}

impl Call {
    pub fn begin(route: Route, headers: &HeaderMap, peer: Peer) -> Self {
        let name = match route {
            Route::Rpc(method) => format!("{SERVICE_NAME}/{method:?}"),
            Route::Http { method, path } => format!("{method} {path}"),
        };
        let span = tracing::info_span!(parent: None, "rpc", otel.name = name, otel.kind = "server");
        if !span.is_disabled() {
            // It fails only where there is no exporter to care.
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
        let arrived = Instant::now();
        let timeout = Headers(headers).get("grpc-timeout").and_then(parse_timeout);
        let timeout = timeout.filter(|_| matches!(route, Route::Rpc(_)));
        let deadline = timeout.and_then(|timeout| arrived.checked_add(timeout));
        Self { route, peer, span, arrived, deadline, outcome: Mutex::new(None) }
    }

    /// Puts a request under this call's span. One that names no caller is its connection's.
    pub fn adopt(&self, request: &mut Request) {
        request.span = self.span.clone();
        if request.caller.is_empty() {
            request.caller = format!("connection {}", self.peer.number);
        }
    }

    pub fn note_http_status(&self, status: u16) {
        self.span.set_attribute("http.response.status_code", i64::from(status));
    }

    /// Drops `work` when the caller's deadline passes.
    pub async fn before_deadline<T>(
        &self,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let Some(deadline) = self.deadline else { return work.await };
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(deadline) => {
                Err(Status::deadline_exceeded("the caller's deadline passed"))
            }
            result = work => result,
        }
    }

    pub fn end_with(&self, code: Code) {
        self.outcome.lock().get_or_insert(code);
    }

    /// How the call ended. With no status sent, the caller left.
    pub fn outcome(&self) -> Code {
        let late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.outcome.lock().unwrap_or(if late { Code::DeadlineExceeded } else { Code::Cancelled })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let code = self.outcome();
        let name = status::name(code);
        let method = match self.route {
            Route::Rpc(method) => {
                self.span.set_attribute("rpc.response.status_code", name);
                format!("{method:?}")
            }
            Route::Http { method, path } => format!("{method} {path}"),
        };
        // The message stays out of the trace, since it can quote the caller's text.
        if status::is_server_error(code) {
            self.span.set_attribute("error.type", name);
            self.span.set_status(SpanStatus::error(name));
        }
        tracing::debug!(%method, connection = self.peer.number, status = name, "call ended");
    }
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

/// A `grpc-timeout` header: up to eight digits and a unit.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_parse_in_every_unit() {
        let nanoseconds = |text| parse_timeout(text).map(|timeout| timeout.as_nanos());
        let parsed = ["2n", "2u", "2m", "2S", "2M", "99999999H"].map(nanoseconds);
        let second = 1_000_000_000;
        let expected = [2, 2000, 2_000_000, 2 * second, 120 * second, 99_999_999 * 3600 * second];
        assert_eq!(parsed, expected.map(Some));
        assert_eq!(["", "S", "2", "2s", "-2S", "2é"].map(nanoseconds), [None; 6]);
    }

    /// A method that is missing here would skip the limits on messages.
    #[test]
    fn every_method_of_the_service_is_known() {
        let source = include_str!("../../proto/queuellm/v1/inference.proto");
        let names =
            source.lines().filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next());
        let known = |name| Method::of_path(&format!("/{SERVICE_NAME}/{name}"));
        let names: Vec<_> = names.collect();
        assert!(names.contains(&"Generate"));
        for name in names {
            assert_eq!(known(name).map(|method| format!("{method:?}")).as_deref(), Some(name));
        }
    }
}
