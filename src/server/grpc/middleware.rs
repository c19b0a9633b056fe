//! What every gRPC call passes through before its handler: access, limits, memory and the deadline.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::{Body as HttpBody, Bytes, Frame, Incoming};
use hyper::service::Service;
use hyper::{Request, Response};
use hyper_util::service::TowerToHyperService;
use tokio::sync::watch;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;

use super::health::StandardHealth;
use super::method::{Method, parse_timeout};
use super::pacing::UnreservedCall;
use super::proto::inference_service_server::{InferenceServiceServer, SERVICE_NAME};
use super::service::Inference;
use super::{message, proto, status};
use crate::call::{Call, Client, Route};
use crate::capacity::CALL_BYTES;
use crate::connections::Peer;
use crate::refusals;
use crate::state::{CallPermit, State};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::error::{Result, failed};
use queuellm_base::memory::KIB;

/// Open to all, so that a probe needs no secret.
const OPEN_PATHS: &str = "/grpc.health.v1.Health/";
/// Reflection's replies are whole files, and it stops reading while its client does.
const REFLECTION_BYTES: u64 = 256 * KIB;
/// For health checks and reflection, whose messages hold one name.
const SMALL_MESSAGE_BYTES: usize = 4096;

pub struct Middleware {
    state: Arc<State>,
    routes: TowerToHyperService<Routes>,
}

impl Middleware {
    pub fn new(state: &Arc<State>) -> Result<Self> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let broken = |error| failed!("cannot start reflection: {error}");
        let (v1, v1alpha) = (reflection().build_v1(), reflection().build_v1alpha());
        let health = HealthServer::new(StandardHealth(Arc::clone(state)));
        // `message::receive` has applied the limit by the time that this decodes.
        let inference = InferenceServiceServer::new(Inference::new(Arc::clone(state)));
        let routes = Routes::new(inference.max_decoding_message_size(usize::MAX))
            .add_service(health.max_decoding_message_size(SMALL_MESSAGE_BYTES))
            .add_service(v1.map_err(broken)?.max_decoding_message_size(SMALL_MESSAGE_BYTES))
            .add_service(v1alpha.map_err(broken)?.max_decoding_message_size(SMALL_MESSAGE_BYTES));
        Ok(Self { state: Arc::clone(state), routes: TowerToHyperService::new(routes.prepare()) })
    }

    /// The calls that a new connection may have open.
    pub fn most_streams(&self) -> u32 {
        let capacity = self.state.loaded().map_or(&self.state.starting, |it| &it.capacity);
        capacity.streams.try_into().unwrap_or(u32::MAX)
    }

    /// `refusal` is set on a connection beyond the limits, where only health checks are answered.
    pub async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: Peer,
        refusal: Option<ApiError>,
        unreserved: UnreservedCall,
    ) -> Response<Reply> {
        let method = Method::of_path(request.uri().path());
        let call = method.map(|method| {
            let route = Route::Rpc { service: SERVICE_NAME, method: format!("{method:?}") };
            let timeout = request.headers().get("grpc-timeout");
            let timeout = timeout.and_then(|value| parse_timeout(value.to_str().ok()?));
            Arc::new(Call::begin(route, request.headers(), peer, timeout))
        });
        // Health checks, reflection and unknown methods have no span.
        let other = call.is_none().then(|| Client::of(request.headers(), peer));
        let work =
            method.filter(|&method| method != Method::Health).map(|_| self.state.work_guard());
        // Boxed, or each future that wraps it would hold a copy.
        let handling =
            Box::pin(self.handle(request, method.zip(call.as_ref()), refusal, unreserved));
        let handled = match &call {
            Some(call) => call.before_deadline(handling).await,
            None => handling.await,
        };
        let (mut response, permit) = match handled {
            Ok((response, permit)) => (response, Some(permit)),
            Err(error) => (status::of(error).into_http(), None),
        };
        let status = response.extensions_mut().remove();
        let status = status.or_else(|| Status::from_header_map(response.headers()));
        if let Some(call) = &call {
            note_status(call, status);
            call.client.stamp(response.headers_mut());
        } else if let Some(client) = other {
            if let Some(mut error) = status.as_ref().and_then(status::error_of) {
                if error.kind == Kind::Unimplemented && error.message.is_empty() {
                    error.message = "there is no such method".into();
                }
                refusals::log("", &client, &error);
            }
            client.stamp(response.headers_mut());
        }
        response.map(|body| Reply { body, call, _permit: permit, _work: work })
    }

    async fn handle(
        &self,
        request: Request<Incoming>,
        call: Option<(Method, &Arc<Call>)>,
        refusal: Option<ApiError>,
        unreserved: UnreservedCall,
    ) -> Result<(Response<Body>, CallPermit), ApiError> {
        let is_probe = request.uri().path().starts_with(OPEN_PATHS);
        if !is_probe {
            self.state.access.check(request.headers())?;
        }
        let bytes = if is_probe || call.is_some() { CALL_BYTES } else { REFLECTION_BYTES };
        let is_check = request.uri().path().strip_prefix(OPEN_PATHS) == Some("Check")
            || matches!(call, Some((Method::Health, _)));
        let permit = match refusal {
            Some(refusal) => Err(refusal),
            None => self.state.try_permit(bytes).await,
        };
        let permit = match permit {
            Err(refusal) if is_check => self.state.permit_for_health().ok_or(refusal)?,
            permit => permit?,
        };
        let (mut head, body) = request.into_parts();
        let body = match call {
            Some((method, call)) => {
                let receiving = message::receive(body, method, &self.state);
                let (body, memory) = unreserved.receive(receiving).await?;
                head.extensions.insert(Arc::clone(call));
                head.extensions.insert(memory);
                body
            }
            None => {
                drop(unreserved);
                Body::new(body)
            }
        };
        let Ok(response) = self.routes.call(Request::from_parts(head, body)).await;
        Ok((response, permit))
    }
}

/// A response body that keeps its call's holdings until it has been sent, or its client has gone.
pub struct Reply {
    body: Body,
    call: Option<Arc<Call>>,
    _permit: Option<CallPermit>,
    _work: Option<watch::Receiver<()>>,
}

impl HttpBody for Reply {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(Ok(frame)) = &frame
            && let Some((call, trailers)) = self.call.as_ref().zip(frame.trailers_ref())
        {
            note_status(call, Status::from_header_map(trailers));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

fn note_status(call: &Call, status: Option<Status>) {
    match status.as_ref().map(status::error_of) {
        Some(Some(error)) => call.refuse(&error),
        Some(None) => call.end_with(Ok(())),
        None => {}
    }
}
