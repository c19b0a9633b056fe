//! Accepts connections at both doors, and speaks HTTP/2 or HTTP/1.1 on them within fixed buffers.
//!
//! This drives hyper itself because tonic's server cannot bound a stream's send buffer, close a
//! connection that never speaks, or report a missed deadline as anything but CANCELLED.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::gate::Gate;
use super::listener::{Accepted, Listener, Socket};
use super::state::State;
use super::{authority, http};
use crate::memory::KIB;

/// HTTP/2's initial window, never raised: what a connection may send before any of it is read. A
/// call that may leave data unread reserves this much.
pub const WINDOW_BYTES: u32 = 65_535;
/// Frame buffers and header tables.
const CONNECTION_BYTES: u64 = 48 * KIB;
const SEND_BUFFER_BYTES: usize = 1024;
const MAX_HEADER_BYTES: u32 = 8192;
const MAX_STREAMS: u32 = 1024;
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Keepalive starts after the handshake, so it does not notice a peer that never speaks.
const FIRST_CALL_WITHIN: Duration = Duration::from_secs(30);
/// How long a connection has to take its last bytes and close.
const FAREWELL: Duration = Duration::from_secs(1);
const WARN_EVERY: Duration = Duration::from_secs(10);

/// The other end of a connection.
#[derive(Debug, Clone, Copy)]
pub struct Peer {
    /// Counts connections from the start.
    pub number: u64,
    pub address: Option<SocketAddr>,
}

#[derive(Clone)]
pub enum Door {
    Grpc(Arc<Gate>),
    Http(Arc<http::Door>),
}

/// Serves until `until` ends, and then closes every connection.
pub async fn serve<T>(
    doors: Vec<(Listener, Door)>,
    state: &Arc<State>,
    until: impl Future<Output = T>,
) -> T {
    let limit = state.settings.max_connections.get() as usize;
    let closing = watch::Sender::new(());
    let mut until = pin!(until);
    let mut open = JoinSet::new();
    let mut accepted = 0;
    let mut quiet_until = Instant::now();
    let outcome = loop {
        let problem = tokio::select! {
            biased;
            outcome = &mut until => break outcome,
            Some(ended) = open.join_next() => ended.ok().and_then(Result::err),
            (next, door) = accept(&doors, accepted as usize) => match next {
                Ok(_) if open.len() >= limit => {
                    Some(format!("server.max_connections is {limit}, and that many are open"))
                }
                Ok((socket, address)) => {
                    accepted += 1;
                    let peer = Peer { number: accepted, address };
                    open.spawn(converse(socket, peer, Arc::clone(state), door, closing.subscribe()));
                    None
                }
                Err(error) => {
                    // Out of descriptors, most likely. Trying again at once would spin.
                    sleep(Duration::from_millis(50)).await;
                    Some(error.to_string())
                }
            },
        };
        if let Some(problem) = problem.filter(|_| Instant::now() >= quiet_until) {
            tracing::warn!("refused a connection: {problem}");
            quiet_until = Instant::now() + WARN_EVERY;
        }
    };
    drop((doors, closing));
    let _ = timeout(FAREWELL, open.join_all()).await;
    outcome
}

/// The doors take turns at being asked first, so that a flood at one does not shut the other.
async fn accept(doors: &[(Listener, Door)], turn: usize) -> (io::Result<Accepted>, Door) {
    poll_fn(|context| {
        for (listener, door) in doors.iter().cycle().skip(turn % doors.len()).take(doors.len()) {
            if let Poll::Ready(accepted) = listener.poll_accept(context) {
                return Poll::Ready((accepted, door.clone()));
            }
        }
        Poll::Pending
    })
    .await
}

/// Serves one connection to its end. The error says why it was refused.
async fn converse(
    socket: Box<dyn Socket>,
    peer: Peer,
    state: Arc<State>,
    door: Door,
    closing: watch::Receiver<()>,
) -> Result<(), String> {
    let memory = state.allowance.reserve(CONNECTION_BYTES, "its buffers").await;
    let _memory = memory.map_err(|refusal| refusal.message().to_owned())?;
    let is_unix_grpc = peer.address.is_none() && matches!(door, Door::Grpc(_));
    let socket = if is_unix_grpc { authority::accept_any(socket) } else { socket };
    let (socket, called) = (TokioIo::new(socket), AtomicBool::new(false));
    match door {
        Door::Grpc(gate) => {
            let service = service_fn(|request| {
                called.store(true, Relaxed);
                let answer = Arc::clone(&gate).answer(request, peer);
                async { Ok::<_, Infallible>(answer.await) }
            });
            let connection = http2_builder().serve_connection(socket, service);
            attend(connection, |open| open.graceful_shutdown(), &called, closing).await;
        }
        Door::Http(door) => {
            let service = service_fn(|request| {
                called.store(true, Relaxed);
                let answer = Arc::clone(&door).answer(request, peer);
                async { Ok::<_, Infallible>(answer.await) }
            });
            let connection = http1_builder().serve_connection(socket, service);
            attend(connection, |open| open.graceful_shutdown(), &called, closing).await;
        }
    }
    Ok(())
}

fn http1_builder() -> http1::Builder {
    let mut builder = http1::Builder::new();
    // The time for a request's headers also ends a connection that is idle between requests.
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(FIRST_CALL_WITHIN)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    builder
}

fn http2_builder() -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        // A client that cancels all its calls at once is not an attack.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    builder
}

/// Drives a connection until it ends, and asks it to if the server closes or it makes no call.
async fn attend<C: Future>(
    connection: C,
    shut_down: impl FnOnce(Pin<&mut C>),
    called: &AtomicBool,
    mut closing: watch::Receiver<()>,
) {
    let mut connection = pin!(connection);
    let unused_for = async |time| {
        sleep(time).await;
        if called.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = &mut connection => return,
        _ = closing.changed() => {}
        () = unused_for(FIRST_CALL_WITHIN) => {}
    }
    shut_down(connection.as_mut());
    tokio::select! {
        _ = connection => {}
        () = unused_for(FAREWELL) => {}
    }
}
