//! Text files as editors and shells save them: UTF-8 or UTF-16, with or without a byte order mark.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, UTF_8, UTF_16BE, UTF_16LE};

use crate::error::{Result, bad_input};
use crate::memory::Bytes;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Reads a file of at most `limit` bytes.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    let file = File::open(path).map_err(|error| bad_input!("cannot read {path:?}: {error}"))?;
    read_text_from(file, &format!("{path:?}"), limit)
}

/// Reads at most `limit` bytes from what messages call `name`.
pub fn read_text_from(source: impl Read, name: &str, limit: usize) -> Result<String> {
    let unreadable = |error| bad_input!("cannot read {name}: {error}");
    let mut source = source.take((limit as u64).saturating_add(1));
    let text = decode_all(&mut source).map_err(unreadable)?;
    if source.limit() == 0 {
        return Err(bad_input!("{name} is larger than the limit of {}", Bytes(limit as u64)));
    }
    text.map_err(|problem| bad_input!("{name} {problem}; save it as UTF-8"))
}

/// The error says what the bytes are instead.
pub fn decode(bytes: Vec<u8>) -> Result<String, String> {
    decode_all(&bytes[..]).map_err(|error| error.to_string())?
}

fn decode_all(mut source: impl Read) -> io::Result<Result<String, String>> {
    let (mut start, mut bytes) = (Vec::new(), Vec::new());
    source.by_ref().take(4).read_to_end(&mut start)?;
    let encoding = match Encoding::of(&start) {
        Ok(encoding) => encoding,
        Err(problem) => return Ok(Err(problem.into())),
    };
    encoding.to_utf8(start.chain(source)).read_to_end(&mut bytes)?;
    if bytes.starts_with(BYTE_ORDER_MARK) {
        bytes.drain(..BYTE_ORDER_MARK.len());
    }
    Ok(String::from_utf8(bytes).map_err(|error| {
        let (good, bad) = error.as_bytes().split_at(error.utf8_error().valid_up_to());
        let line = 1 + good.iter().filter(|&&byte| byte == b'\n').count();
        match encoding.is_utf16() {
            true => format!("is UTF-16 with a broken character on line {line}"),
            false => format!("is not UTF-8 text (byte {:#04x} on line {line})", bad[0]),
        }
    }))
}

#[derive(Clone, Copy)]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Default for Encoding {
    fn default() -> Self {
        Self(UTF_8)
    }
}

impl Encoding {
    /// Tells it from a file's first four bytes.
    pub fn of(start: &[u8]) -> Result<Self, &'static str> {
        Ok(Self(match start {
            [0xFF, 0xFE, 0, 0] | [0, 0, 0xFE, 0xFF] => return Err("is UTF-32"),
            // With no mark, UTF-16 shows in the zero halves of its first two characters.
            [1..=0x7F, 0, 1..=0xFF, 0] => UTF_16LE,
            [0, 1..=0x7F, 0, 1..=0xFF] => UTF_16BE,
            _ => encoding_rs::Encoding::for_bom(start).map_or(UTF_8, |(marked, _)| marked),
        }))
    }

    /// By one of the names that browsers know, such as `windows-1252` or `shift_jis`.
    pub fn named(label: &str) -> Option<Self> {
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).map(Self)
    }

    pub fn is_utf8(self) -> bool {
        self.0 == UTF_8
    }

    pub fn is_utf16(self) -> bool {
        self.0 == UTF_16LE || self.0 == UTF_16BE
    }

    /// The result is UTF-8 only where the source is whole, and keeps its byte order mark.
    pub fn to_utf8<'a>(self, source: impl Read + 'a) -> Box<dyn BufRead + 'a> {
        let source = BufReader::with_capacity(64 << 10, source);
        if self.is_utf8() {
            return Box::new(source);
        }
        let decoder = Some(self.0.new_decoder_without_bom_handling());
        Box::new(BufReader::new(Transcoder { source, decoder, decoded: VecDeque::new() }))
    }
}

/// Writes a byte that UTF-8 never has for a broken character. `encoding_rs_io` writes U+FFFD,
/// which a good file may hold too.
struct Transcoder<R> {
    source: R,
    decoder: Option<Decoder>,
    decoded: VecDeque<u8>,
}

impl<R: BufRead> Read for Transcoder<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        while let Some(decoder) = self.decoder.as_mut().filter(|_| self.decoded.is_empty()) {
            let (input, mut block) = (self.source.fill_buf()?, [0; 1024]);
            let is_last = input.is_empty();
            let (result, read, written) =
                decoder.decode_to_utf8_without_replacement(input, &mut block, is_last);
            self.source.consume(read);
            self.decoded.extend(&block[..written]);
            match result {
                DecoderResult::Malformed(..) => self.decoded.push_back(0xFF),
                DecoderResult::InputEmpty if is_last => self.decoder = None,
                _ => {}
            }
        }
        self.decoded.read(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let rule = &*"root ::= \"é🦀\u{fffd}\"\r\n".repeat(5_000);
        for (mark, text) in [("", rule), ("\u{feff}", rule), ("\u{feff}", "a"), ("\u{feff}", "")] {
            let marked = format!("{mark}{text}");
            let little = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [little, big, marked.into_bytes()] {
                assert_eq!(decode(bytes).unwrap(), text);
            }
        }
    }

    #[test]
    fn other_encodings_are_refused_with_the_place() {
        let error = read_text_from(&b"one\ncaf\xe9"[..], "it", 100).unwrap_err().to_string();
        assert_eq!(error, "it is not UTF-8 text (byte 0xe9 on line 2); save it as UTF-8");
        assert!(decode(b"\xef\xbb\xbfcaf\xe9".into()).unwrap_err().contains("byte 0xe9"));
        assert_eq!(decode(b"\xff\xfe\0\0a\0\0\0".into()).unwrap_err(), "is UTF-32");
        for rest in [&b"a"[..], b"\0\xd8", b"\0\xd8a\0", b"\0\xdca\0"] {
            let error = decode([b"\xff\xfe\n\0", rest].concat()).unwrap_err();
            assert_eq!(error, "is UTF-16 with a broken character on line 2");
        }
    }

    #[test]
    fn an_endless_source_stops_at_the_limit() {
        let error = read_text_from(std::io::repeat(b'a'), "it", 1024).unwrap_err();
        assert_eq!(error.to_string(), "it is larger than the limit of 1KiB");
        assert_eq!(read_text_from(&b"1234"[..], "it", 4).unwrap(), "1234");
    }
}
