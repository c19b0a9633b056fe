//! The HTTP door: OpenAI's API, through the same access, limits and queue as gRPC.

mod body;
mod completion;
mod reply;
mod wait;

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::{ORIGIN, RETRY_AFTER};
use hyper::{HeaderMap, Method, Request};
use serde_json::{Value, json};
use tonic::Status;

use self::body::Upload;
use self::reply::{Holdings, Response, api_error};
use self::wait::Wait;
use super::call::{Call, Route};
use super::connections::Peer;
use super::proto;
use super::state::State;
use super::wire::Control;
use queuellm_base::show::excerpt;
use queuellm_openai::{ApiError, Endpoint, Kind, names_model, unix_time};

const MODELS: &str = "/v1/models";

#[derive(Clone, Copy)]
enum Resource {
    /// Open to all, so that a probe needs no secret.
    Health,
    Models,
    Model,
    Completions(Endpoint),
}

impl Resource {
    fn of_path(path: &str) -> Option<Self> {
        match path.strip_prefix(MODELS) {
            Some("") => Some(Self::Models),
            Some(rest) if rest.starts_with('/') => Some(Self::Model),
            _ if path == "/health" => Some(Self::Health),
            _ => Endpoint::of_path(path).map(Self::Completions),
        }
    }

    fn route(self) -> (&'static str, &'static str) {
        match self {
            Self::Health => ("GET", "/health"),
            Self::Models => ("GET", MODELS),
            Self::Model => ("GET", "/v1/models/{model}"),
            Self::Completions(endpoint) => ("POST", endpoint.path()),
        }
    }
}

pub struct Door {
    state: Arc<State>,
    opened: u64,
}

impl Door {
    pub fn new(state: &Arc<State>) -> Self {
        Self { state: Arc::clone(state), opened: unix_time() }
    }

    /// `refusal` is set on a connection beyond the limits, where only health checks are answered.
    pub async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: Peer,
        wire: Control,
        refusal: Option<Status>,
    ) -> Response {
        let (head, body) = request.into_parts();
        let mut upload = Upload::new(body, &head.headers);
        let wait = Wait::new(head.version, &head.headers, wire);
        let path = head.uri.path();
        let mut response = match Resource::of_path(path.strip_suffix('/').unwrap_or(path)) {
            None => {
                let known = "/v1/chat/completions, /v1/completions, /v1/models and /health";
                let message = format!("there is no {:?} here, only {known}", excerpt(path));
                reply::error(&ApiError::new(Kind::NotFound, message).coded("unknown_url"))
            }
            Some(resource) if !allows(resource, &head.method) => {
                reply::wrong_method(resource.route())
            }
            Some(Resource::Health) => self.health(),
            Some(resource) => {
                let (method, path) = resource.route();
                let call = Arc::new(Call::begin(Route::Http { method, path }, &head.headers, peer));
                // Boxed, or each future that wraps it would hold a copy.
                let handling =
                    Box::pin(self.handle(resource, &head, &mut upload, &call, &wait, refusal));
                wait.keep_alive(handling).await.unwrap_or_else(|error| {
                    reply::note_failure(&call, &error);
                    reply::error(&error)
                })
            }
        };
        if matches!(response.status().as_u16(), 429 | 503) {
            response.headers_mut().insert(RETRY_AFTER, self.state.retry_after().as_secs().into());
        }
        wait.conclude(&mut response);
        upload.discard_rest(&mut response).await;
        response
    }

    async fn handle(
        self: &Arc<Self>,
        resource: Resource,
        head: &hyper::http::request::Parts,
        upload: &mut Upload,
        call: &Arc<Call>,
        wait: &Wait,
        refusal: Option<Status>,
    ) -> Result<Response, ApiError> {
        let work = self.state.work_guard();
        self.check_access(&head.headers)?;
        refusal.map_or(Ok(()), Err).map_err(api_error)?;
        let place = self.state.await_place().await.map_err(api_error)?;
        let loaded = self.state.accepting().map_err(api_error)?;
        let name = self.state.settings.model_name.as_ref().unwrap_or(&loaded.engine.info().name);
        let card = json!({
            "id": name,
            "object": "model",
            "created": self.opened,
            "owned_by": "queuellm",
            "max_model_len": loaded.engine.info().context,
        });
        let found: Value = match resource {
            Resource::Completions(endpoint) => {
                let holdings = Holdings { _place: place, _work: work, call: Arc::clone(call) };
                let name = name.clone();
                return completion::answer(self, endpoint, upload, loaded, name, holdings, wait)
                    .await;
            }
            Resource::Model => {
                let asked =
                    percent_decoded(head.uri.path()[MODELS.len() + 1..].trim_end_matches('/'));
                check_model(&asked, name)?;
                card
            }
            Resource::Models | Resource::Health => json!({"object": "list", "data": [card]}),
        };
        call.end_with(tonic::Code::Ok);
        call.note_http_status(200);
        Ok(reply::json(200, &found))
    }

    fn check_access(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        // Any page that a browser shows may post to loopback, and only a browser says where from.
        if self.state.access.is_open() && headers.contains_key(ORIGIN) {
            let message = "a request from a web page needs a server with a token (--token-file)";
            return Err(ApiError::new(Kind::Forbidden, message));
        }
        self.state.access.check(headers).map_err(api_error)
    }

    fn health(&self) -> Response {
        let state = self.state.health();
        let status = if state == proto::State::Ready { 200 } else { 503 };
        reply::json(status, &json!({"state": state.as_str_name()}))
    }
}

fn allows(resource: Resource, method: &Method) -> bool {
    resource.route().0 == if method == Method::HEAD { "GET" } else { method.as_str() }
}

fn check_model(asked: &str, name: &str) -> Result<(), ApiError> {
    if names_model(asked, name) {
        return Ok(());
    }
    let message = format!("there is no model {:?} here, only {name:?}", excerpt(asked));
    Err(ApiError::new(Kind::NotFound, message).coded("model_not_found").about("model"))
}

fn percent_decoded(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(part[2..].bytes())),
            None => bytes.extend("%".bytes().chain(part.bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
