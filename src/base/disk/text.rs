//! Text files as editors and shells save them: UTF-8 or UTF-16, with or without a byte order mark.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Result, bad_input};
use crate::memory::Bytes;

/// Reads a file of at most `limit` bytes.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    let file = File::open(path).map_err(|error| bad_input!("cannot read {path:?}: {error}"))?;
    read_text_from(file, &format!("{path:?}"), limit)
}

/// Reads at most `limit` bytes from what messages call `name`.
pub fn read_text_from(source: impl Read, name: &str, limit: usize) -> Result<String> {
    let mut bytes = Vec::new();
    source
        .take((limit as u64).saturating_add(1))
        .read_to_end(&mut bytes)
        .map_err(|error| bad_input!("cannot read {name}: {error}"))?;
    if bytes.len() > limit {
        return Err(bad_input!("{name} is larger than the limit of {}", Bytes(limit as u64)));
    }
    decode(bytes).map_err(|problem| bad_input!("{name} {problem}; save it as UTF-8"))
}

#[derive(Clone, Copy)]
pub enum Encoding {
    Utf8,
    /// With the function that puts a unit's bytes together.
    Utf16(fn([u8; 2]) -> u16),
}

impl Encoding {
    /// Tells it from a file's first four bytes, and gives the length of its byte order mark.
    pub fn of(start: &[u8]) -> Result<(Self, usize), &'static str> {
        let (little, big) = (Self::Utf16(u16::from_le_bytes), Self::Utf16(u16::from_be_bytes));
        Ok(match start {
            [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => return Err("is UTF-32"),
            [0xFF, 0xFE, ..] => (little, 2),
            [0xFE, 0xFF, ..] => (big, 2),
            // With no mark, UTF-16 shows in the zero halves of its first two characters.
            [1..=0x7F, 0, 1..=0xFF, 0, ..] => (little, 0),
            [0, 1..=0x7F, 0, 1..=0xFF, ..] => (big, 0),
            [0xEF, 0xBB, 0xBF, ..] => (Self::Utf8, 3),
            _ => (Self::Utf8, 0),
        })
    }
}

/// The error says what the bytes are instead.
pub fn decode(mut bytes: Vec<u8>) -> Result<String, String> {
    match Encoding::of(&bytes)? {
        (Encoding::Utf16(unit), mark) => return decode_utf16(&bytes[mark..], unit),
        (Encoding::Utf8, mark) => drop(bytes.drain(..mark)),
    }
    String::from_utf8(bytes).map_err(|error| {
        let (good, bad) = error.as_bytes().split_at(error.utf8_error().valid_up_to());
        let line = 1 + good.iter().filter(|&&byte| byte == b'\n').count();
        format!("is not UTF-8 text (byte {:#04x} on line {line})", bad[0])
    })
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, []) = bytes.as_chunks() else {
        return Err("is UTF-16 that ends in the middle of a character".into());
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .map_err(|_| "is UTF-16 with half of a surrogate pair".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        let text = "root ::= \"é🦀\"\r\n";
        for marked in [text.to_owned(), format!("\u{feff}{text}")] {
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
        assert!(decode(vec![0xFF, 0xFE, b'a']).is_err());
        assert!(decode(vec![0xFF, 0xFE, 0x00, 0xD8]).is_err());
    }

    #[test]
    fn an_endless_source_stops_at_the_limit() {
        let error = read_text_from(std::io::repeat(b'a'), "it", 1024).unwrap_err();
        assert_eq!(error.to_string(), "it is larger than the limit of 1KiB");
        assert_eq!(read_text_from(&b"1234"[..], "it", 4).unwrap(), "1234");
    }
}
