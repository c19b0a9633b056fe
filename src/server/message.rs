//! Receives a call's one message, reserving its memory before it arrives.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;

use super::allowance::SMALL_BYTES;
use super::call::Method;
use super::connections::WINDOW_BYTES;
use super::state::State;
use queuellm_base::memory::{Bytes, MIB, Reservation};

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
/// A stalled upload holds memory. It gets this long, and a second more for each MiB.
const UPLOAD_TIME: Duration = Duration::from_secs(10);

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
) -> Result<(Body, MessageMemory), Status> {
    let mut buffer = Vec::new();
    let length = loop {
        if let Some(&[_, length @ ..]) = buffer.first_chunk::<PREFIX_BYTES>() {
            break u64::from(u32::from_be_bytes(length));
        }
        match in_time(UPLOAD_TIME, next_data(&mut body)).await? {
            Some(data) => buffer.extend_from_slice(&data),
            None => return Err(not_one_message()),
        }
    };
    let limit = state.settings.max_message_bytes();
    if length > limit {
        return Err(Status::resource_exhausted(format!(
            "the message is {length} bytes, and the limit is {} (server.max_message_mib)",
            Bytes(limit)
        )));
    }

    // A large message may wait for memory, and meanwhile its sender fills the window.
    let unread = if 2 * length > SMALL_BYTES { WINDOW_BYTES.into() } else { 0 };
    let _window = state.allowance.reserve(unread, "the message").await?;
    // Two copies live at once: this and tonic's, and then tonic's and the decoded one.
    let copies = state.allowance.reserve(2 * length, "the message").await?;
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
    let lists = state.allowance.reserve(lists, "the lists in the message").await?;
    Ok((
        Body::new(Full::new(hyper::body::Bytes::from(buffer))),
        MessageMemory { _parts: Arc::new([copies, lists]) },
    ))
}

pub fn upload_time(bytes: u64) -> Duration {
    UPLOAD_TIME + Duration::from_secs(bytes / MIB)
}

pub async fn next_data<B>(body: &mut B) -> Result<Option<B::Data>, Status>
where
    B: hyper::body::Body<Error: std::error::Error> + Unpin,
{
    let frame = body.frame().await.transpose();
    let frame = frame.map_err(|error| Status::cancelled(error.to_string()))?;
    Ok(frame.and_then(|frame| frame.into_data().ok()))
}

pub async fn in_time<T>(
    time: Duration,
    upload: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    timeout(time, upload).await.map_err(|_| {
        let seconds = time.as_secs();
        Status::deadline_exceeded(format!("the message did not arrive within {seconds} s"))
    })?
}

fn not_one_message() -> Status {
    Status::invalid_argument("the call must carry exactly one whole message")
}
