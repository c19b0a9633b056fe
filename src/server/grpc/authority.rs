//! Lets in the gRPC clients that send a Unix socket's path as their `:authority`.
//!
//! Python, C++ and Java do, and `h2` resets every such call as malformed. The server has no use for
//! the value, so its punctuation is overwritten on the way in. No length changes, so the two ends'
//! header tables stay in step.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf, ReadHalf};

use crate::listener::Socket;

const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
const PRIORITY_BYTES: usize = 5;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
const NAME: &[u8] = b":authority";
const NAME_INDEX: usize = 1;

pub fn accept_any(socket: Box<dyn Socket>) -> Box<dyn Socket> {
    let (source, sink) = tokio::io::split(socket);
    Box::new(tokio::io::join(Mender { source, frames: Frames::new() }, sink))
}

struct Mender {
    source: ReadHalf<Box<dyn Socket>>,
    frames: Frames,
}

impl AsyncRead for Mender {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.source).poll_read(context, buffer))?;
        buffer.filled_mut()[before..].iter_mut().for_each(|byte| self.frames.see(byte));
        Poll::Ready(Ok(()))
    }
}

/// Finds the header blocks among HTTP/2's frames (RFC 9113). Judging them is left to `h2`.
#[derive(Default)]
struct Frames {
    head: Vec<u8>,
    awaits_padding: bool,
    /// The bytes of this frame that are still to come: before its block, in it, and after it.
    before: usize,
    block: usize,
    after: usize,
    fields: Fields,
}

impl Frames {
    fn new() -> Self {
        Self { before: PREFACE_BYTES, ..Self::default() }
    }

    fn see(&mut self, byte: &mut u8) {
        if std::mem::take(&mut self.awaits_padding) {
            self.after = self.block.min(usize::from(*byte));
            self.block -= self.after;
        } else if self.before > 0 {
            self.before -= 1;
        } else if self.block > 0 {
            self.block -= 1;
            self.fields.see(byte);
        } else if self.after > 0 {
            self.after -= 1;
        } else {
            self.head.push(*byte);
            if self.head.len() == FRAME_HEAD_BYTES {
                self.begin_frame();
            }
        }
    }

    fn begin_frame(&mut self) {
        let len = self.head[..3].iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
        let (kind, flags) = (self.head[3], self.head[4]);
        self.head.clear();
        self.awaits_padding = kind == HEADERS && flags & PADDED != 0 && len > 0;
        let rest = len - usize::from(self.awaits_padding);
        self.before = match kind {
            HEADERS if flags & PRIORITY != 0 => rest.min(PRIORITY_BYTES),
            HEADERS | CONTINUATION => 0,
            _ => rest,
        };
        self.block = rest - self.before;
    }
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Part {
    #[default]
    Index,
    Name,
    Value,
}

/// Finds the value of `:authority` among HPACK's fields (RFC 7541), unless it is Huffman-coded.
#[derive(Default)]
struct Fields {
    part: Part,
    /// Each part opens with an integer, whose first byte also holds flags.
    first: u8,
    integer: usize,
    /// Set while the integer goes on.
    shift: Option<u32>,
    text_left: usize,
    is_authority: bool,
}

impl Fields {
    fn see(&mut self, byte: &mut u8) {
        if self.text_left > 0 {
            self.see_text(byte);
        } else if self.completes_integer(*byte) {
            self.use_integer();
        }
    }

    fn completes_integer(&mut self, byte: u8) -> bool {
        self.shift = if let Some(shift) = self.shift {
            self.integer = self.integer.saturating_add(usize::from(byte & 0x7f) << shift);
            (byte & 0x80 != 0).then_some((shift + 7).min(28))
        } else {
            let mask = match (self.part, byte) {
                (Part::Index, 0x40..0x80) => 0x3f,
                (Part::Index, 0x20..0x40) => 0x1f,
                (Part::Index, ..0x20) => 0x0f,
                _ => 0x7f,
            };
            (self.first, self.integer) = (byte, usize::from(byte & mask));
            (byte & mask == mask).then_some(0)
        };
        self.shift.is_none()
    }

    fn use_integer(&mut self) {
        match (self.part, self.first) {
            // A field from the tables, or their new size.
            (Part::Index, 0x20..0x40 | 0x80..) => {}
            (Part::Index, _) => {
                self.part = if self.integer == 0 { Part::Name } else { Part::Value };
                self.is_authority = self.integer <= NAME_INDEX;
            }
            (part, first) => {
                let is_plain = first & 0x80 == 0;
                self.is_authority &=
                    is_plain && (part == Part::Value || self.integer == NAME.len());
                self.text_left = self.integer;
                self.end_text_if_done();
            }
        }
    }

    fn see_text(&mut self, byte: &mut u8) {
        if self.is_authority && self.part == Part::Name {
            self.is_authority = *byte == NAME[NAME.len() - self.text_left];
        } else if self.is_authority && !byte.is_ascii_alphanumeric() {
            *byte = b'-';
        }
        self.text_left -= 1;
        self.end_text_if_done();
    }

    fn end_text_if_done(&mut self) {
        if self.text_left == 0 {
            self.part = if self.part == Part::Name { Part::Value } else { Part::Index };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    fn mended(mut bytes: Vec<u8>) -> Vec<u8> {
        let mut frames = Frames::new();
        bytes.iter_mut().for_each(|byte| frames.see(byte));
        bytes
    }

    /// A client's bytes, with `authority` wherever it is one, and a path in many places where it is not.
    fn serving(authority: &[u8; 6]) -> Vec<u8> {
        let by_name = [b"\x40\x0a:authority\x06", &authority[..]].concat();
        let by_index = [b"\x01\x06", &authority[..]].concat();
        let long = [&b"\x41\x7f\x83\x01"[..], &authority.repeat(43)].concat();
        let decoy = b"\x41\x02/%";
        let others = [
            &b"\x3f\xe1\x1f\x83\xff\x01"[..],
            b"\x44\x04/a/b",
            b"\x00\x0a:authoritz\x02/%",
            b"\x10\x00\x00",
            b"\x0f\x00\x04\x41\x02/%",
            b"\x41\x82/%",
        ]
        .concat();
        let padded = [b"\x04\x00", &decoy[..], &others, &by_index, &by_name[..15], decoy].concat();
        [
            &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
            &frame(0, 0, &decoy.repeat(100)),
            &frame(HEADERS, PADDED | PRIORITY, &padded),
            &frame(CONTINUATION, 4, &by_name[15..]),
            &frame(4, 1, b""),
            &frame(HEADERS, 4, &[long, others, by_name].concat()),
        ]
        .concat()
    }

    #[test]
    fn the_authority_is_mended_in_each_of_its_forms_and_nothing_else_is_touched() {
        assert_eq!(mended(serving(b"/a%2F:")), serving(b"-a-2F-"));
    }

    #[test]
    fn damaged_frames_lose_only_punctuation() {
        let whole = serving(b"/a%2F:");
        for at in 0..whole.len() {
            for byte in [0, 1, 0x7f, 0xff] {
                let mut damaged = whole.clone();
                damaged[at..(at + 1 + at % 12).min(whole.len())].fill(byte);
                for (old, new) in damaged.iter().zip(mended(damaged.clone())) {
                    assert!(new == *old || new == b'-' && !old.is_ascii_alphanumeric());
                }
            }
        }
    }
}
