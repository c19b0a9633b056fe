//! A socket with what hyper's server lacks: a look at the first byte, interim responses, and an end
//! that an HTTP/1.0 client cannot take for the end of a body.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::listener::Socket;

pub struct ServerSocket {
    socket: Box<dyn Socket>,
    peeked: Option<u8>,
    control: SocketControl,
    /// The rest of an interim response that has been written in part.
    interim: &'static [u8],
    resets: bool,
}

/// Lets a request handler act on its connection. The handler runs in the connection's own task, where
/// hyper flushes after each poll of it, so nothing has to be woken.
#[derive(Clone, Default)]
pub struct SocketControl(Arc<Mutex<Pending>>);

#[derive(Default)]
struct Pending {
    interim: &'static [u8],
    resets: bool,
}

impl SocketControl {
    /// Only for a handler that has not yet given its response.
    pub fn send_interim(&self, response: &'static str) {
        self.0.lock().interim = response.as_bytes();
    }

    /// From the next write on, any end but an orderly one resets the connection.
    pub fn reset_unless_finished(&self) {
        self.0.lock().resets = true;
    }
}

impl ServerSocket {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self {
            socket,
            peeked: None,
            control: SocketControl::default(),
            interim: &[],
            resets: false,
        }
    }

    pub fn control(&self) -> SocketControl {
        self.control.clone()
    }

    /// For a connection whose first byte has not been looked at.
    pub fn into_socket(self) -> Box<dyn Socket> {
        self.socket
    }

    /// The first byte, which the next read still gives.
    pub async fn peek(&mut self) -> Option<u8> {
        self.peeked = self.socket.read_u8().await.ok();
        self.peeked
    }

    fn poll_finish_interim(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.interim.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(context, self.interim))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => self.interim = &self.interim[count..],
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for ServerSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Some(byte) = self.peeked.take_if(|_| buffer.remaining() > 0) else {
            return Pin::new(&mut self.socket).poll_read(context, buffer);
        };
        buffer.put_slice(&[byte]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ServerSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        // These bytes may be the final response, which no interim one may follow.
        if std::mem::take(&mut *this.control.0.lock()).resets {
            this.resets = true;
            this.socket.reset_on_close(true);
        }
        ready!(this.poll_finish_interim(context))?;
        Pin::new(&mut this.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    /// hyper flushes only when it has written all that it holds, so this is between two responses.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.interim.is_empty() {
            this.interim = std::mem::take(&mut this.control.0.lock().interim);
        }
        ready!(this.poll_finish_interim(context))?;
        Pin::new(&mut this.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.resets) {
            self.socket.reset_on_close(false);
        }
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
