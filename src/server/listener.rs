//! The listening socket.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, Join};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixSocket, UnixStream};

use queuellm_config::Address;

/// The system lowers it to its own limit.
const BACKLOG: u32 = 32_767;

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {
    /// Whether closing it, even by a crash, is an error for the peer and not a plain end.
    fn reset_on_close(&self, _resets: bool) {}
}

impl Socket for TcpStream {
    #[allow(deprecated, reason = "only a time above zero can block")]
    fn reset_on_close(&self, resets: bool) {
        let _ = self.set_linger(resets.then_some(Duration::ZERO));
    }
}

impl Socket for UnixStream {}

impl<R: AsyncRead + Send + Unpin, W: AsyncWrite + Send + Unpin> Socket for Join<R, W> {}

/// A connection, with the peer's address if it has one.
pub type Accepted = (Box<dyn Socket>, Option<SocketAddr>);

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

impl Listener {
    pub async fn bind(address: &Address) -> io::Result<Self> {
        match address {
            Address::Tcp(address) => {
                let socket = match address {
                    SocketAddr::V4(_) => TcpSocket::new_v4()?,
                    SocketAddr::V6(_) => TcpSocket::new_v6()?,
                };
                socket.set_reuseaddr(true)?;
                socket.bind(*address)?;
                Ok(Self::Tcp(socket.listen(BACKLOG)?))
            }
            Address::Unix(path) => {
                remove_stale_socket(path).await?;
                let socket = UnixSocket::new_stream()?;
                socket.bind(path)?;
                let file = SocketFile { inode: fs::metadata(path)?.ino(), path: path.clone() };
                // Nobody can connect before `listen`, so the wider mode is never of use.
                fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
                Ok(Self::Unix(socket.listen(BACKLOG)?, file))
            }
        }
    }

    /// The address with the port that the system chose.
    pub fn address(&self) -> io::Result<Address> {
        match self {
            Self::Tcp(listener) => listener.local_addr().map(Address::Tcp),
            Self::Unix(_, file) => Ok(Address::Unix(file.path.clone())),
        }
    }

    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<Accepted>> {
        Poll::Ready(Ok(match self {
            Self::Tcp(listener) => {
                let (socket, peer) = ready!(listener.poll_accept(context))?;
                // It fails only if the peer has already gone, which the first read will show.
                let _ = socket.set_nodelay(true);
                (Box::new(socket), Some(peer))
            }
            Self::Unix(listener, _) => (Box::new(ready!(listener.poll_accept(context))?.0), None),
        }))
    }
}

/// Removes a socket that a killed server left behind, and nothing else.
async fn remove_stale_socket(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
        Ok(found) if !found.file_type().is_socket() => {
            Err(io::Error::other("a file that is not a socket is in the way"))
        }
        Ok(_) => match UnixStream::connect(path).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
            Err(error) => Err(error),
            Ok(_) => Err(io::Error::other("another server is listening there")),
        },
    }
}

/// Removes the socket's file on drop, unless another has taken its place.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
