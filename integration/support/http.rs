//! A plain HTTP/1.1 client, which shows exactly what the server sent.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::server::PATIENCE;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";

/// A response whose body has not been read yet. Dropping it closes the connection.
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    socket: BufReader<TcpStream>,
}

/// Sends a request, and does not wait. `start` is the method and the path.
pub fn send(address: &str, start: &str, headers: &[&str], body: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut head = format!("{start} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n");
    if !headers.iter().any(|line| line.starts_with("transfer-") || line.starts_with("content-len"))
    {
        head += &format!("content-length: {}\r\n", body.len());
    }
    headers.iter().for_each(|line| head += &format!("{line}\r\n"));
    socket.write_all(&[head.as_bytes(), b"\r\n", body].concat()).unwrap();
    socket
}

pub fn request(address: &str, start: &str, headers: &[&str], body: &[u8]) -> Reply {
    Reply::read(send(address, start, headers, body))
}

pub fn post(address: &str, path: &str, body: &Value) -> Reply {
    request(address, &format!("POST {path}"), &[], body.to_string().as_bytes())
}

impl Reply {
    pub fn read(socket: TcpStream) -> Self {
        Self::read_from(BufReader::new(socket))
    }

    fn read_from(mut socket: BufReader<TcpStream>) -> Self {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(socket.read_line(&mut head).unwrap(), 0, "the response ends at {head:?}");
        }
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), socket }
    }

    /// The seconds in a header that must be there.
    pub fn retry_after(&self) -> u32 {
        let value = self.head.lines().find_map(|line| line.strip_prefix("retry-after: "));
        value.expect(&self.head).parse().unwrap()
    }

    /// The response that follows this interim one.
    pub fn next(self) -> Self {
        Self::read_from(self.socket)
    }

    /// The next piece of a chunked body: empty at its end, and `None` if it is broken off.
    pub fn chunk(&mut self) -> Option<String> {
        let mut size = String::new();
        self.socket.read_line(&mut size).ok()?;
        let size = usize::from_str_radix(size.trim(), 16).ok()?;
        let mut bytes = vec![0; size + 2];
        self.socket.read_exact(&mut bytes).ok()?;
        bytes.truncate(size);
        Some(String::from_utf8(bytes).unwrap())
    }

    pub fn text(mut self) -> String {
        let mut text = String::new();
        if !self.head.contains("transfer-encoding: chunked") {
            self.socket.read_to_string(&mut text).unwrap();
            return text;
        }
        loop {
            match self.chunk().expect("the body is whole") {
                end if end.is_empty() => return text,
                chunk => text += &chunk,
            }
        }
    }

    /// The body of a response that must have this status.
    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        let (own, text) = (self.status, self.text());
        assert_eq!(own, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The chunks of a stream that must end well.
    pub fn events(self) -> Vec<Value> {
        assert!(self.head.contains("content-type: text/event-stream"), "{}", self.text());
        let text = self.text();
        let events = text.strip_suffix("data: [DONE]\n\n").expect(&text).split_terminator("\n\n");
        let data = events.filter(|event| !event.starts_with(':'));
        data.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
            .collect()
    }
}
