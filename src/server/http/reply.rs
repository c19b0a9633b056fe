//! Responses: small ones whole, and others through a channel.

use std::io;
use std::sync::Arc;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use crate::call::{Call, Client, REQUEST_ID};
use crate::names::random_id;
use crate::refusals;
use crate::state::CallPermit;
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_openai::{Api, Json, http_status};

pub const JSON: &str = "application/json";
pub const EVENTS: &str = "text/event-stream";

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;
/// An error breaks the connection off.
pub type BodySender = mpsc::Sender<io::Result<String>>;

/// What a call keeps until its last byte has been sent, or its client has gone.
pub struct CallGuard {
    pub call: Arc<Call>,
    pub _permit: CallPermit,
    pub _work: watch::Receiver<()>,
}

pub fn json(status: u16, value: &Value) -> Response {
    let body = Full::new(Bytes::from(format!("{value}\n"))).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or_default();
    set(&mut response, CONTENT_TYPE, JSON);
    response
}

/// The body is in the form that `api` has for errors.
pub fn error(api: Api, error: &ApiError) -> Response {
    let mut response = json(http_status(error.kind), &api.error_body(error));
    if error.kind == Kind::Unauthenticated {
        set(&mut response, WWW_AUTHENTICATE, "Bearer");
    }
    // The official clients would retry a 409, and none of ours passes.
    if error.kind == Kind::Conflict {
        set(&mut response, "x-should-retry", "false");
    }
    response
}

/// A whole text, which keeps `held` until its last byte has been sent.
pub fn holding(content_type: &'static str, text: String, held: impl Send + 'static) -> Response {
    struct Owner<T>(String, T);
    impl<T> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    let body = Full::new(Bytes::from_owner(Owner(text, held))).map_err(|never| match never {});
    let mut response = Response::new(body.boxed_unsync());
    set(&mut response, CONTENT_TYPE, content_type);
    response
}

/// Logs the refusal of a request that no handler gets, and which so has no [`Call`].
pub fn unrouted(api: Api, route: &str, client: &Client, refusal: &ApiError) -> Response {
    refusals::log(route, client, refusal);
    let mut response = error(api, refusal);
    client.stamp(response.headers_mut());
    response
}

pub fn wrong_method(api: Api, methods: &[&str], path: &str, client: &Client) -> Response {
    let refusal = Kind::WrongMethod.error(format!("{path} takes {}", methods.join(" or ")));
    let mut response = unrouted(api, path, client, &refusal);
    response.headers_mut().extend(methods.join(", ").parse().ok().map(|it| (ALLOW, it)));
    response
}

/// A response whose body is whatever goes into the outlet.
pub fn streamed<T: Into<Bytes> + Send + 'static>(
    content_type: &'static str,
    id: &str,
    guard: CallGuard,
) -> (mpsc::Sender<io::Result<T>>, Response) {
    guard.call.note_http_status(200);
    let (sender, blocks) = mpsc::channel(1);
    let frames = ReceiverStream::new(blocks).map(move |block: io::Result<T>| {
        let _held = &guard;
        block.map(|text| Frame::data(text.into()))
    });
    let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
    set(&mut response, CONTENT_TYPE, content_type);
    set(&mut response, CACHE_CONTROL, "no-store");
    // A proxy that buffered would hold back the tokens, and the signs of life.
    set(&mut response, "x-accel-buffering", "no");
    if let Ok(id) = id.parse() {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    (sender, response)
}

/// JSON of any size. What it is made of is `held`, with its memory, until the client has it or has gone.
pub fn held_json<T: Send + Sync + 'static>(
    guard: CallGuard,
    held: T,
    render: for<'a> fn(&'a T) -> Json<'a>,
) -> Response {
    guard.call.end_with(Ok(()));
    let (sender, response) = streamed(JSON, &random_id(), guard);
    tokio::spawn(async move {
        for block in render(&held).between("", "\n").blocks() {
            if sender.send(Ok(block)).await.is_err() {
                break;
            }
        }
    });
    response
}

fn set(response: &mut Response, name: impl hyper::header::IntoHeaderName, value: &'static str) {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
}

/// For a refusal that is sent in place of a response.
pub fn note_failure(call: &Call, error: &ApiError) {
    call.refuse(error);
    call.note_http_status(http_status(error.kind));
}
