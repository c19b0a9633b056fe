//! Receives a request's body, reserving its memory before it arrives.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use http_body_util::BodyDataStream;
use hyper::HeaderMap;
use hyper::header::{CONNECTION, CONTENT_ENCODING, EXPECT, HeaderValue};
use tokio_stream::{Stream, StreamExt};

use super::reply::Response;
use crate::state::State;
use crate::upload::{in_time, next_data, upload_time};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::{Bytes, Reservation};
use queuellm_openai::CompletionRequest;

/// How long the rest of a refused body may take to arrive.
const LINGER: Duration = Duration::from_secs(2);

pub struct Upload {
    body: Body,
    is_compressed: bool,
    /// The client sends the body only when we ask for it, which reading does.
    waits_to_send: bool,
    is_over: bool,
}

impl Upload {
    pub fn new(body: Body, headers: &HeaderMap) -> Self {
        Self {
            is_compressed: headers.get(CONTENT_ENCODING).is_some_and(|name| name != "identity"),
            waits_to_send: headers.contains_key(EXPECT),
            is_over: body.is_end_stream(),
            body,
        }
    }

    /// The body's length, if the client has said it.
    pub fn announced(&self) -> Result<Option<u64>, ApiError> {
        if self.is_compressed {
            return Err(Kind::Invalid.error("the body must not be compressed"));
        }
        Ok(self.body.size_hint().exact())
    }

    /// For a caller that keeps its own limits.
    pub fn chunks(&mut self) -> impl Stream<Item = Result<hyper::body::Bytes, ApiError>> + Send {
        self.waits_to_send = false;
        BodyDataStream::new(&mut self.body).map(|it| it.map_err(|lost| Kind::Cancelled.error(lost)))
    }

    /// Reads a body of JSON on another thread. The memory covers what `parse` makes of it.
    pub async fn parse<T: Send + 'static>(
        &mut self,
        state: &State,
        parse: impl FnOnce(&str) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Reservation), ApiError> {
        let (body, body_memory) = self.receive(state).await?;
        let parsing = CompletionRequest::parsing_bytes(body.len() as u64);
        let needed = parsing + body_memory.bytes();
        if state.engine().is_some_and(|engine| needed > engine.ledger().limit()) {
            let message =
                format!("reading the body takes {}, beyond the memory budget", Bytes(needed));
            return Err(Kind::TooLarge.error(message));
        }
        let parsing = state.server_memory.reserve(parsing, "reading the body").await?;
        let parse = move || {
            let text = str::from_utf8(&body).map_err(|error| {
                let message = format!("the body is not UTF-8 at byte {}", error.valid_up_to() + 1);
                Kind::Invalid.error(message).coded("invalid_encoding")
            })?;
            let parsed = parse(text.trim_start_matches('\u{feff}'))?;
            drop((body, body_memory));
            Ok((parsed, parsing))
        };
        state.tokenizing.run(parse).await?
    }

    async fn receive(&mut self, state: &State) -> Result<(Vec<u8>, Reservation), ApiError> {
        let announced = self.announced()?;
        let limit = state.settings.max_message_bytes();
        let too_large = || {
            let limit = Bytes(limit);
            let message =
                format!("the body is beyond the limit of {limit} (server.max_message_mib)");
            Kind::TooLarge.error(message)
        };
        let length = announced.unwrap_or(0);
        if length > limit {
            return Err(too_large());
        }
        let mut memory = state.server_memory.reserve(length, "the body").await?;
        let mut buffer = Vec::with_capacity(length as usize);
        self.waits_to_send = false;
        let arrived = in_time(upload_time(announced.unwrap_or(limit)), async {
            while let Some(data) = next_data(&mut self.body).await? {
                let total = (buffer.len() + data.len()) as u64;
                if total > limit {
                    return Ok(false);
                }
                if total > memory.bytes() {
                    let capacity = limit.min(2 * total);
                    let larger = state.server_memory.reserve(capacity, "the body").await?;
                    buffer.reserve_exact(capacity as usize - buffer.len());
                    memory = larger;
                }
                buffer.extend_from_slice(&data);
            }
            Ok(true)
        });
        self.is_over = arrived.await?;
        if self.is_over { Ok((buffer, memory)) } else { Err(too_large()) }
    }

    /// Closing on a client that is still sending resets its connection, and loses it the response.
    pub async fn discard_rest(mut self, response: &mut Response) {
        let discard = async {
            while next_data(&mut self.body).await?.is_some() {}
            Ok(())
        };
        if !self.is_over && (self.waits_to_send || in_time(LINGER, discard).await.is_err()) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
    }
}
