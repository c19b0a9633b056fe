//! Receives a call's one message, reserving its memory before it arrives.

use std::sync::Arc;

use http_body_util::Full;
use hyper::body::Incoming;
use tonic::body::Body;

use super::Method;
use crate::connections::WINDOW_BYTES;
use crate::memory::SMALL_BYTES;
use crate::state::State;
use crate::upload::{in_time, next_data, upload_time};
use queuellm_base::api_error::{ApiError, Kind};
use queuellm_base::memory::{Bytes, Reservation};

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;

/// Stands for a decoded message. Its handler keeps this for as long as it keeps the message.
#[derive(Clone)]
pub struct MessageMemory {
    _parts: Arc<[Reservation; 2]>,
}

/// The message, ready for tonic to decode, and the memory that decoding it takes.
pub async fn receive(
    mut body: Incoming,
    method: Method,
    state: &State,
) -> Result<(Body, MessageMemory), ApiError> {
    let mut buffer = Vec::new();
    let length = loop {
        if let Some(&[_, length @ ..]) = buffer.first_chunk::<PREFIX_BYTES>() {
            break u64::from(u32::from_be_bytes(length));
        }
        match in_time(upload_time(0), next_data(&mut body)).await? {
            Some(data) => buffer.extend_from_slice(&data),
            None => return Err(not_one_message()),
        }
    };
    let limit = state.settings.max_message_bytes();
    if length > limit {
        return Err(Kind::TooLarge.error(format!(
            "the message is {length} bytes, and the limit is {} (server.max_message_mib)",
            Bytes(limit)
        )));
    }

    // A large message may wait for memory, and meanwhile its sender fills the window.
    let unread = if 2 * length > SMALL_BYTES { WINDOW_BYTES.into() } else { 0 };
    let _window = state.server_memory.reserve(unread, "the message").await?;
    // Two copies live at once: this and tonic's, and then tonic's and the decoded one.
    let copies = state.server_memory.reserve(2 * length, "the message").await?;
    let total = PREFIX_BYTES + length as usize;
    buffer.reserve_exact(total.saturating_sub(buffer.len()));
    in_time(upload_time(length), async {
        while let Some(data) = next_data(&mut body).await? {
            if buffer.len() + data.len() > total {
                return Err(not_one_message());
            }
            buffer.extend_from_slice(&data);
        }
        if buffer.len() == total { Ok(()) } else { Err(not_one_message()) }
    })
    .await?;

    let lists = method.list_bytes(&buffer[PREFIX_BYTES..]);
    let lists = state.server_memory.reserve(lists, "the lists in the message").await?;
    Ok((
        Body::new(Full::new(hyper::body::Bytes::from(buffer))),
        MessageMemory { _parts: Arc::new([copies, lists]) },
    ))
}

fn not_one_message() -> ApiError {
    Kind::Invalid.error("the call must carry exactly one whole message")
}
