//! Accepts connections and speaks HTTP/2 on them, within fixed buffers.
//!
//! This drives hyper itself because tonic's server cannot bound a stream's send buffer, close a
//! connection that never speaks, or report a missed deadline as anything but CANCELLED.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::gate::Gate;
use super::listener::{Listener, Socket};
use super::state::State;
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

/// Serves until `until` ends, and then closes every connection.
pub async fn serve<T>(
    listener: Listener,
    state: &Arc<State>,
    gate: Gate,
    until: impl Future<Output = T>,
) -> T {
    let limit = state.settings.max_connections.get() as usize;
    let (gate, closing) = (Arc::new(gate), watch::Sender::new(()));
    let mut until = pin!(until);
    let mut open = JoinSet::new();
    let mut accepted = 0;
    let mut quiet_until = Instant::now();
    let outcome = loop {
        let problem = tokio::select! {
            biased;
            outcome = &mut until => break outcome,
            Some(ended) = open.join_next() => ended.ok().and_then(Result::err),
            next = listener.accept() => match next {
                Ok(_) if open.len() >= limit => {
                    Some(format!("server.max_connections is {limit}, and that many are open"))
                }
                Ok((socket, address)) => {
                    accepted += 1;
                    let peer = Peer { number: accepted, address };
                    let (state, gate) = (Arc::clone(state), Arc::clone(&gate));
                    open.spawn(converse(socket, peer, state, gate, closing.subscribe()));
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
    drop((listener, closing));
    let _ = timeout(FAREWELL, open.join_all()).await;
    outcome
}

/// Serves one connection to its end. The error says why it was refused.
async fn converse(
    socket: Box<dyn Socket>,
    peer: Peer,
    state: Arc<State>,
    gate: Arc<Gate>,
    mut closing: watch::Receiver<()>,
) -> Result<(), String> {
    let memory = state.allowance.reserve(CONNECTION_BYTES, "its buffers").await;
    let _memory = memory.map_err(|refusal| refusal.message().to_owned())?;
    let called = AtomicBool::new(false);
    let service = service_fn(|request| {
        called.store(true, Relaxed);
        let answer = Arc::clone(&gate).answer(request, peer);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        // A client that cancels all its calls at once is not an attack.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE)
        .serve_connection(TokioIo::new(socket), service);
    let mut connection = pin!(connection);
    let unused_for = async |time| {
        sleep(time).await;
        if called.load(Relaxed) {
            std::future::pending().await
        }
    };

    tokio::select! {
        _ = &mut connection => return Ok(()),
        _ = closing.changed() => {}
        () = unused_for(FIRST_CALL_WITHIN) => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = unused_for(FAREWELL) => {}
    }
    Ok(())
}
