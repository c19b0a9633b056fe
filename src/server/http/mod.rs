//! The HTTP front end: OpenAI's API, through the same access, limits and queue as gRPC.

mod body;
mod completion;
mod form;
mod hosted;
mod idempotency;
mod metrics;
mod reply;
mod tokens;
mod wait;

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::Request;
use axum::routing::future::RouteFuture;
use axum::routing::{delete, get, post};
use axum::{Extension, Router};
use hyper::HeaderMap;
use hyper::body::Incoming;
use hyper::header::{ORIGIN, RETRY_AFTER};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tonic::codegen::Service;

use self::body::Upload;
use self::hosted::Operation;
pub use self::hosted::admission;
use self::reply::{CallGuard, Response};
use self::wait::Wait;
use super::call::{self, Call, Route};
use super::connections::Peer;
use super::socket::SocketControl;
use super::state::{Lifecycle, Loaded, State};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::show::excerpt;
use queuellm_config::ServerSettings;
use queuellm_engine::ModelInfo;
use queuellm_openai::{Api, names_model, unix_time};

const MODELS: &str = "/v1/models";

#[derive(Clone, Copy)]
enum Resource {
    /// Open to all, so that a probe needs no secret.
    Health,
    Metrics,
    Models,
    Model,
    Completions(Api),
    Tokens(tokens::Operation),
    Hosted(Operation),
}

impl Resource {
    fn all() -> impl Iterator<Item = Self> {
        [Self::Health, Self::Metrics, Self::Models, Self::Model]
            .into_iter()
            .chain(Api::ALL.map(Self::Completions))
            .chain(tokens::Operation::ALL.map(Self::Tokens))
            .chain(Operation::ALL.map(Self::Hosted))
    }

    /// Those of all the resources at its path.
    fn methods(self) -> Vec<&'static str> {
        let routes = Self::all().map(Self::route).filter(|(_, path)| *path == self.route().1);
        routes.map(|(method, _)| method).collect()
    }

    fn route(self) -> (&'static str, &'static str) {
        match self {
            Self::Health => ("GET", "/health"),
            Self::Metrics => ("GET", "/metrics"),
            Self::Models => ("GET", MODELS),
            Self::Model => ("GET", "/v1/models/{model}"),
            Self::Completions(api) => ("POST", api.path()),
            Self::Tokens(operation) => ("POST", operation.path()),
            Self::Hosted(operation) => operation.route(),
        }
    }
}

/// What the router makes of a request's method and path.
#[derive(Clone, Copy)]
enum Routed {
    To(Resource),
    WrongMethod(Resource),
    Nowhere,
}

fn router() -> Router {
    let handler = |routed| {
        move |Extension((front_end, client)): Extension<(Arc<FrontEnd>, Client)>, request| {
            front_end.answer(routed, request, client)
        }
    };
    let mut router = Router::new().fallback(handler(Routed::Nowhere));
    for resource in Resource::all() {
        let ((method, path), answer) = (resource.route(), handler(Routed::To(resource)));
        let mut methods = match method {
            "GET" => get(answer),
            "DELETE" => delete(answer),
            _ => post(answer),
        };
        // A path may have only one fallback.
        if resource.methods()[0] == method {
            methods = methods.fallback(handler(Routed::WrongMethod(resource)));
        }
        router = match resource {
            // A model's name may have slashes.
            Resource::Model => router.route("/v1/models/{*model}", methods),
            _ => router.route(path, methods.clone()).route(&format!("{path}/"), methods),
        };
    }
    router
}

#[derive(Clone)]
struct Client {
    peer: Peer,
    control: SocketControl,
    refusal: Option<ApiError>,
}

pub struct FrontEnd {
    state: Arc<State>,
    router: Router,
    opened: u64,
}

impl FrontEnd {
    pub fn new(state: &Arc<State>) -> Self {
        Self { state: Arc::clone(state), router: router().with_state(()), opened: unix_time() }
    }

    /// `refusal` is set on a connection beyond the limits, where only health checks are answered.
    pub fn route(
        self: &Arc<Self>,
        mut request: Request<Incoming>,
        peer: Peer,
        control: SocketControl,
        refusal: Option<ApiError>,
    ) -> RouteFuture<Infallible> {
        request.extensions_mut().insert((Arc::clone(self), Client { peer, control, refusal }));
        self.router.clone().call(request)
    }

    async fn answer(self: Arc<Self>, routed: Routed, request: Request, client: Client) -> Response {
        let Client { peer, control, refusal } = client;
        let (head, body) = request.into_parts();
        let mut upload = Upload::new(body, &head.headers);
        let wait = Wait::new(head.version, &head.headers, control);
        let path = head.uri.path();
        let api = if is_anthropic(&head) { Api::Messages } else { Api::default() };
        let mut response = match routed {
            Routed::Nowhere => {
                let known = "/v1/chat/completions, /v1/completions, /v1/rank, /v1/responses, /v1/messages, /tokenize, /detokenize, /v1/files, /v1/batches, /v1/models, /metrics and /health";
                let message = format!("there is no {:?} here, only {known}", excerpt(path));
                let refusal = Kind::NotFound.error(message).coded("unknown_url");
                reply::unrouted(
                    api,
                    &start_of(path),
                    &call::Client::of(&head.headers, peer),
                    &refusal,
                )
            }
            Routed::WrongMethod(resource) => {
                let client = call::Client::of(&head.headers, peer);
                reply::wrong_method(api, &resource.methods(), resource.route().1, &client)
            }
            Routed::To(Resource::Health) => self.health(),
            Routed::To(resource) => {
                let (method, path) = resource.route();
                let call =
                    Arc::new(Call::begin(Route::Http { method, path }, &head.headers, peer, None));
                // Boxed, or each future that wraps it would hold a copy.
                let handling =
                    Box::pin(self.handle(resource, &head, &mut upload, &call, &wait, refusal));
                let mut response = wait.keep_alive(handling).await.unwrap_or_else(|error| {
                    reply::note_failure(&call, &error);
                    reply::error(api, &error)
                });
                call.client.stamp(response.headers_mut());
                response
            }
        };
        if matches!(response.status().as_u16(), 429 | 503) {
            response.headers_mut().insert(RETRY_AFTER, self.state.retry_after().as_secs().into());
        }
        wait.close_if_needed(&mut response);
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
        refusal: Option<ApiError>,
    ) -> Result<Response, ApiError> {
        let work = self.state.work_guard();
        self.check_access(&head.headers)?;
        refusal.map_or(Ok(()), Err)?;
        let permit = self.state.await_permit().await?;
        let guard = CallGuard { _permit: permit, _work: work, call: Arc::clone(call) };
        if let Resource::Metrics = resource {
            return metrics::answer(&self.state, guard).await;
        }
        let loaded = self.state.accepting()?;
        let name = &loaded.engine.info().name;
        let mut card = json!({
            "id": name,
            "object": "model",
            "created": self.opened,
            "owned_by": "queuellm",
            "max_model_len": loaded.engine.info().context,
        });
        if is_anthropic(head) {
            add_anthropic_members(&mut card);
        }
        let found: Value = match resource {
            Resource::Completions(api) => {
                let (name, request) = (name.clone(), (&head.headers, upload));
                return completion::answer(self, api, request, loaded, name, guard, wait).await;
            }
            Resource::Tokens(operation) => {
                return Box::pin(tokens::answer(operation, upload, &self.state, loaded, guard))
                    .await;
            }
            Resource::Hosted(operation) => {
                let (state, hosted) = (&*self.state, &loaded.hosted);
                // Boxed, so that a request for completions does not hold room for it.
                return Box::pin(hosted::answer(operation, (head, upload), state, hosted, guard))
                    .await;
            }
            Resource::Model => {
                // axum's `Path` would answer bytes that are not UTF-8 with an error of its own.
                let asked = head.uri.path()[MODELS.len() + 1..].trim_end_matches('/');
                check_model(
                    &percent_decode_str(asked).decode_utf8_lossy(),
                    &self.state.settings,
                    &loaded,
                )?;
                card
            }
            Resource::Models | Resource::Health | Resource::Metrics => {
                json!({"object": "list", "data": [card], "has_more": false})
            }
        };
        call.end_with(Ok(()));
        call.note_http_status(200);
        Ok(reply::json(200, &found))
    }

    fn check_access(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        // Any page that a browser shows may post to loopback, and only a browser says where from.
        if self.state.access.is_open() && headers.contains_key(ORIGIN) {
            let message = "a request from a web page needs a server with a token (--token-file)";
            return Err(Kind::Forbidden.error(message));
        }
        self.state.access.check(headers)
    }

    fn health(&self) -> Response {
        let state = self.state.health();
        let status = if state == Lifecycle::Ready { 200 } else { 503 };
        reply::json(status, &json!({"state": state.name()}))
    }
}

fn is_anthropic(head: &hyper::http::request::Parts) -> bool {
    head.uri.path().starts_with(Api::Messages.path())
        || head.headers.contains_key("anthropic-version")
}

fn add_anthropic_members(card: &mut Value) {
    card["type"] = json!("model");
    card["display_name"] = card["id"].clone();
    card["max_input_tokens"] = card["max_model_len"].clone();
    card["lifecycle"] = json!("active");
    // That API's value for a release date that is not known.
    card["created_at"] = json!("1970-01-01T00:00:00Z");
}

/// What the log shows of an unknown path: enough to tell which API the client wanted. Later parts, and
/// any that are not plain words, may be the caller's ids or text.
fn start_of(path: &str) -> String {
    let is_word = |part: &&str| {
        part.len() <= 24 && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    path.split('/').take(4).take_while(is_word).collect::<Vec<_>>().join("/")
}

/// Without `--model-name`, a request may also name the model as `--model` did.
fn check_model(asked: &str, settings: &ServerSettings, loaded: &Loaded) -> Result<(), ApiError> {
    let ModelInfo { name, source, .. } = loaded.engine.info();
    if names_model(asked, name) || settings.model_name.is_none() && names_model(asked, source) {
        return Ok(());
    }
    let message = format!("there is no model {:?} here, only {name:?}", excerpt(asked));
    Err(Kind::NotFound.error(message).coded("model_not_found").about("model"))
}
