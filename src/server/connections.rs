//! Accepts connections at both front ends, and speaks HTTP/2 or HTTP/1.1 on them within fixed buffers.
//!
//! This drives hyper itself because tonic's server cannot bound a stream's send buffer, close a
//! connection that never speaks, or report a missed deadline as anything but CANCELLED.

use std::convert::Infallible;
use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;

use hyper::HeaderMap;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::admission::{Admission, AdmissionQueue};
use super::call::Client;
use super::grpc::pacing::Pacer;
use super::grpc::{Middleware, authority};
use super::http;
use super::listener::{Accepted, Listener};
use super::refusals;
use super::socket::ServerSocket;
use super::state::State;
use queuellm_base::api_error::{ApiError, Kind};

/// HTTP/2's initial window, never raised: what a connection may send before any of it is read. A
/// call that may leave data unread reserves this much.
pub const WINDOW_BYTES: u32 = 65_535;
const SEND_BUFFER_BYTES: usize = 1024;
const MAX_HEADER_BYTES: u32 = 8192;
/// More cancelled calls than one read of the socket can hold.
const MAX_EARLY_RESETS: usize = 1024;
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Keepalive starts after the handshake, so it does not notice a peer that never speaks.
const FIRST_CALL_WITHIN: Duration = Duration::from_secs(30);
/// How long a connection has to take its last bytes and close.
const CLOSE_TIME: Duration = Duration::from_secs(1);
/// A connection beyond the limits is closed after this long, to let the next be told why.
const REFUSED_LIFE: Duration = Duration::from_secs(5);
const WARN_EVERY: Duration = Duration::from_secs(10);

/// The other end of a connection.
#[derive(Debug, Clone, Copy)]
pub struct Peer {
    /// Counts connections from the start.
    pub number: u64,
    pub address: Option<SocketAddr>,
}

#[derive(Clone)]
pub enum FrontEnd {
    Grpc(Arc<Middleware>),
    Http(Arc<http::FrontEnd>),
}

/// Serves until `until` ends, and then closes every connection. While `sockets` are open, or the
/// admission queue is full, new connections wait in the system's backlog.
pub async fn serve<T>(
    front_ends: Vec<(Listener, FrontEnd)>,
    state: &Arc<State>,
    sockets: usize,
    until: impl Future<Output = T>,
) -> T {
    let queue = Arc::new(AdmissionQueue::new(state));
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
            (permit, next, front_end) = accept(&front_ends, &queue, accepted as usize), if open.len() < sockets => match next {
                Ok((socket, address)) => {
                    accepted += 1;
                    let peer = Peer { number: accepted, address };
                    let (socket, queue) = (ServerSocket::new(socket), Arc::clone(&queue));
                    open.spawn(receive(socket, peer, (queue, permit), front_end, closing.subscribe()));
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
    drop((front_ends, closing));
    let _ = timeout(CLOSE_TIME, open.join_all()).await;
    outcome
}

/// The front ends take turns at being asked first, so that a flood at one does not shut the other.
async fn accept(
    front_ends: &[(Listener, FrontEnd)],
    queue: &AdmissionQueue,
    turn: usize,
) -> (Option<OwnedSemaphorePermit>, io::Result<Accepted>, FrontEnd) {
    let permit = queue.enter().await;
    let (accepted, front_end) = poll_fn(|context| {
        for (listener, front_end) in
            front_ends.iter().cycle().skip(turn % front_ends.len()).take(front_ends.len())
        {
            if let Poll::Ready(accepted) = listener.poll_accept(context) {
                return Poll::Ready((accepted, front_end.clone()));
            }
        }
        Poll::Pending
    })
    .await;
    (permit, accepted, front_end)
}

/// Takes one connection from its admission to its end. The error says why it was refused.
async fn receive(
    mut socket: ServerSocket,
    peer: Peer,
    (queue, permit): (Arc<AdmissionQueue>, Option<OwnedSemaphorePermit>),
    front_end: FrontEnd,
    closing: watch::Receiver<()>,
) -> Result<(), String> {
    let admission = queue.admit(&mut socket, matches!(front_end, FrontEnd::Http(_))).await;
    drop(permit);
    // The future is boxed, so that a connection that waits for admission takes little memory.
    match admission {
        Admission::Served { _slot, _memory } => {
            Box::pin(serve_connection(socket, peer, front_end, None, closing)).await;
            Ok(())
        }
        Admission::Refused { _slot, refusal } => {
            let serving =
                Box::pin(serve_connection(socket, peer, front_end, Some(&refusal), closing));
            let _ = timeout(REFUSED_LIFE, serving).await;
            Err(refusal.message)
        }
    }
}

/// With a `refusal`, every call but a health check gets that, and the first call ends the connection.
async fn serve_connection(
    socket: ServerSocket,
    peer: Peer,
    front_end: FrontEnd,
    refusal: Option<&ApiError>,
    mut closing: watch::Receiver<()>,
) {
    let (called, refused) = (AtomicBool::new(false), Notify::new());
    let must_end = async {
        tokio::select! {
            _ = closing.changed() => {}
            () = refused.notified() => {}
        }
    };
    match front_end {
        FrontEnd::Grpc(middleware) => {
            let pacer = Pacer::default();
            let service = service_fn(|request| {
                called.store(true, Relaxed);
                refusal.inspect(|_| refused.notify_one());
                let answer = Arc::clone(&middleware).answer(
                    request,
                    peer,
                    refusal.cloned(),
                    pacer.add_call(),
                );
                async { Ok::<_, Infallible>(answer.await) }
            });
            let socket = socket.into_socket();
            let socket =
                if peer.address.is_none() { authority::accept_any(socket) } else { socket };
            let connection = http2_builder(middleware.most_streams())
                .serve_connection(TokioIo::new(pacer.pace(socket)), service);
            let error = drive(connection, |open| open.graceful_shutdown(), &called, must_end).await;
            // A probe that connects and leaves is an error of the socket, and not of the protocol.
            let is_foreign =
                |error: hyper::Error| error.source().is_some_and(|it| !it.is::<io::Error>());
            if !called.load(Relaxed) && error.is_some_and(is_foreign) {
                log_protocol_error(peer, "this address takes gRPC over HTTP/2, without TLS");
            }
        }
        FrontEnd::Http(front_end) => {
            let control = socket.control();
            let service = service_fn(|request| {
                called.store(true, Relaxed);
                front_end.route(request, peer, control.clone(), refusal.cloned())
            });
            let mut builder = http1_builder();
            let connection = builder
                .keep_alive(refusal.is_none())
                .serve_connection(TokioIo::new(socket), service);
            match drive(connection, |open| open.graceful_shutdown(), &called, must_end).await {
                Some(error) if error.is_parse_too_large() => {
                    log_protocol_error(peer, "the request's headers are too large");
                }
                Some(error) if error.is_parse() => {
                    log_protocol_error(peer, "this address takes HTTP/1.1, without TLS");
                }
                _ => {}
            }
        }
    }
}

/// For what hyper refuses before there is a call.
fn log_protocol_error(peer: Peer, reason: &str) {
    let error = Kind::Invalid.error(reason).coded("invalid_protocol");
    refusals::log("", &Client::of(&HeaderMap::new(), peer), &error);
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

fn http2_builder(streams: u32) -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .initial_connection_window_size(WINDOW_BYTES)
        .initial_stream_window_size(WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(streams)
        // A client that cancels all its calls at once is not an attack.
        .max_pending_accept_reset_streams(MAX_EARLY_RESETS)
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    builder
}

/// Drives a connection until it ends, and asks it to after `must_end` or if it makes no call.
async fn drive<C: Future<Output = hyper::Result<()>>>(
    connection: C,
    shut_down: impl FnOnce(Pin<&mut C>),
    called: &AtomicBool,
    must_end: impl Future<Output = ()>,
) -> Option<hyper::Error> {
    let mut connection = pin!(connection);
    let unused_for = async |time| {
        sleep(time).await;
        if called.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        ended = &mut connection => return ended.err(),
        () = must_end => {}
        () = unused_for(FIRST_CALL_WITHIN) => {}
    }
    shut_down(connection.as_mut());
    tokio::select! {
        _ = connection => {}
        () = unused_for(CLOSE_TIME) => {}
    }
    None
}
