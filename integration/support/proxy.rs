//! A proxy on loopback that speaks HTTP's CONNECT and SOCKS5. Every host is this machine to it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

/// What it demands, as it stands in a URL.
const CREDENTIALS: &str = "me:p%40ss";

pub struct MockProxy {
    address: SocketAddr,
    hosts: Arc<Mutex<Vec<String>>>,
}

impl MockProxy {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), hosts: Arc::default() };
        let hosts = Arc::clone(&proxy.hosts);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let hosts = Arc::clone(&hosts);
                std::thread::spawn(move || relay(&client, &hosts));
            }
        });
        proxy
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{CREDENTIALS}@{}", self.address)
    }

    /// The host of each connection that it has carried.
    pub fn hosts(&self) -> Vec<String> {
        self.hosts.lock().clone()
    }
}

fn relay(mut client: &TcpStream, hosts: &Mutex<Vec<String>>) -> Option<()> {
    let (host, port, granted): (_, _, &[u8]) = match read(client, 1)?[0] {
        5 => {
            socks5(client).map(|(host, port)| (host, port, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0][..]))?
        }
        _ => connect(client).map(|(host, port)| (host, port, &b"HTTP/1.1 200 OK\r\n\r\n"[..]))?,
    };
    let server = TcpStream::connect(("127.0.0.1", port)).ok()?;
    hosts.lock().push(host);
    client.write_all(granted).ok()?;
    std::thread::scope(|scope| {
        for (mut from, mut to) in [(client, &server), (&server, client)] {
            scope.spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
        }
    });
    Some(())
}

/// RFC 1928 with RFC 1929's password, after the first byte.
fn socks5(mut client: &TcpStream) -> Option<(String, u16)> {
    let counted = |client| read(client, read(client, 1)?[0].into());
    counted(client).filter(|methods| methods.contains(&2))?;
    client.write_all(&[5, 2]).ok()?;
    read(client, 1)?;
    let is_right = [counted(client)?, counted(client)?] == [&b"me"[..], b"p@ss"];
    client.write_all(&[1, u8::from(!is_right)]).ok().filter(|()| is_right)?;
    let host = match read(client, 4)?[3] {
        1 => read(client, 4)?.iter().map(u8::to_string).collect::<Vec<_>>().join("."),
        _ => String::from_utf8(counted(client)?).ok()?,
    };
    Some((host, u16::from_be_bytes(read(client, 2)?.try_into().ok()?)))
}

fn connect(client: &TcpStream) -> Option<(String, u16)> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.extend(read(client, 1)?);
    }
    let head = String::from_utf8(head).ok().filter(|head| head.contains("Basic bWU6cEBzcw=="))?;
    let (host, port) = head.split(' ').nth(1)?.rsplit_once(':')?;
    Some((host.into(), port.parse().ok()?))
}

fn read(mut stream: &TcpStream, count: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).ok().map(|()| bytes)
}
