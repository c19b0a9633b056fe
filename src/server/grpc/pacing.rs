//! Reads a connection no faster than its calls get their memory and take their messages.
//!
//! A client may open thousands of calls at once. Those that are not read stay in the system's buffers.
//! Otherwise they would take memory that nothing has reserved, and h2 closes a connection on which about
//! 130 short messages lie unread.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::listener::Socket;

const MOST_UNRESERVED: usize = 32;
/// A few dozen short messages. The calls get a turn after each read.
const READ_BYTES: usize = 1024;

/// Counts one connection's calls that have neither memory nor a refusal, or have bytes to take.
#[derive(Clone, Default)]
pub struct Pacer(Arc<Mutex<Backlog>>);

#[derive(Default)]
struct Backlog {
    calls: usize,
    reader: Option<Waker>,
    /// hyper hands over one call each time that a read is pending. So after a read or a call, the next
    /// read must be pending, or calls would be read faster than they are counted.
    must_yield: bool,
}

/// One of those calls, until it is dropped.
pub struct UnreservedCall(Pacer);

impl Pacer {
    pub fn add_call(&self) -> UnreservedCall {
        let mut backlog = self.0.lock();
        (backlog.calls, backlog.must_yield) = (backlog.calls + 1, true);
        UnreservedCall(self.clone())
    }

    pub fn pace(&self, socket: Box<dyn Socket>) -> PacedSocket {
        PacedSocket { socket, pacer: self.clone() }
    }
}

impl UnreservedCall {
    /// Runs `receiving`, and counts the call from each time that this is woken until it has run. A call
    /// that waits for its message must not count, or the socket would never be read.
    pub async fn receive<T>(self, receiving: impl Future<Output = T>) -> T {
        let (pacer, mut receiving) = (self.0.clone(), pin!(receiving));
        let counted = Arc::new(Mutex::new(Some(self)));
        poll_fn(|context| {
            let _until_polled = counted.lock().take();
            let (pacer, task) = (pacer.clone(), context.waker().clone());
            let waker = Arc::new(CountingWaker { pacer, counted: Arc::downgrade(&counted), task });
            receiving.as_mut().poll(&mut Context::from_waker(&waker.into()))
        })
        .await
    }
}

struct CountingWaker {
    pacer: Pacer,
    counted: Weak<Mutex<Option<UnreservedCall>>>,
    task: Waker,
}

impl Wake for CountingWaker {
    fn wake(self: Arc<Self>) {
        if let Some(counted) = self.counted.upgrade() {
            counted.lock().get_or_insert_with(|| self.pacer.add_call());
        }
        self.task.wake_by_ref();
    }
}

impl Drop for UnreservedCall {
    fn drop(&mut self) {
        let mut backlog = self.0.0.lock();
        backlog.calls -= 1;
        if backlog.calls < MOST_UNRESERVED {
            backlog.reader.take().into_iter().for_each(Waker::wake);
        }
    }
}

pub struct PacedSocket {
    socket: Box<dyn Socket>,
    pacer: Pacer,
}

impl AsyncRead for PacedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        {
            let mut backlog = self.pacer.0.lock();
            if std::mem::take(&mut backlog.must_yield) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            if backlog.calls >= MOST_UNRESERVED {
                backlog.reader = Some(context.waker().clone());
                return Poll::Pending;
            }
        }
        let mut part =
            ReadBuf::new(buffer.initialize_unfilled_to(READ_BYTES.min(buffer.remaining())));
        ready!(Pin::new(&mut self.socket).poll_read(context, &mut part))?;
        let count = part.filled().len();
        buffer.advance(count);
        self.pacer.0.lock().must_yield = true;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for PacedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;

    #[tokio::test]
    async fn reading_waits_until_a_call_has_its_memory() {
        let ((mut client, socket), pacer) = (UnixStream::pair().unwrap(), Pacer::default());
        let mut paced = pacer.pace(Box::new(socket));
        client.write_all(b"ab").await.unwrap();
        assert_eq!(paced.read_u8().await.unwrap(), b'a');
        let mut calls = Vec::from_iter((0..MOST_UNRESERVED).map(|_| pacer.add_call()));
        let reading = tokio::spawn(async move { paced.read_u8().await.unwrap() });
        while pacer.0.lock().reader.is_none() {
            assert!(!reading.is_finished());
            tokio::task::yield_now().await;
        }
        calls.pop();
        assert_eq!(reading.await.unwrap(), b'b');
    }

    #[test]
    fn a_call_counts_from_the_arrival_of_its_message_until_it_has_taken_that() {
        let (pacer, (sender, message)) = (Pacer::default(), tokio::sync::oneshot::channel());
        let (mut call, count) = (pin!(pacer.add_call().receive(message)), || pacer.0.lock().calls);
        let mut poll = || call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
        assert_eq!((count(), poll(), count()), (1, false, 0));
        sender.send(()).unwrap();
        assert_eq!((count(), poll(), count()), (1, true, 0));
    }
}
