//! The input's lines, however the file was saved.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::storage::{Part, scratch_file};
use crate::cli::input::is_stdin;
use queuellm_base::disk::text::Encoding;
use queuellm_base::error::{Result, bad_input, failed};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Ctrl-Z, with which `copy` on Windows ends a file.
const END_MARK: u8 = 0x1A;
/// Stands for what UTF-16 has broken. It is no part of any UTF-8.
const BROKEN: u8 = 0xFF;

/// A file that can be read more than once.
pub struct Input {
    pub name: String,
    /// A longer line is cut here.
    pub line_limit: usize,
    file: File,
    /// The text, as far as it went when the file was opened.
    range: Range<u64>,
    encoding: Encoding,
    /// For a regular file: its path, and the digest of what it held when it was opened.
    original: Option<(PathBuf, u64)>,
    /// The lines that the first whole reading gave, as every later one must.
    count: OnceCell<u64>,
}

/// A line that is not blank, in UTF-8 if it is text at all.
pub struct Line {
    pub number: u64,
    pub bytes: Vec<u8>,
    pub is_cut: bool,
}

impl Input {
    /// A pipe is first copied to a scratch file in `folder`.
    pub fn open(path: &Path, line_limit: usize, folder: &Path) -> Result<Self> {
        let name = if is_stdin(path) { "standard input".to_owned() } else { format!("{path:?}") };
        let unreadable = |error| bad_input!("cannot read {name}: {error}");
        let copy = |source: &mut dyn Read| {
            let mut file = scratch_file(folder)?;
            io::copy(source, &mut file).map(|_| file).map_err(unreadable)
        };
        let (file, is_regular) = if is_stdin(path) {
            (copy(&mut io::stdin().lock())?, false)
        } else {
            let mut file = File::open(path).map_err(unreadable)?;
            let is_regular = file.metadata().map_err(unreadable)?.is_file();
            (if is_regular { file } else { copy(&mut file)? }, is_regular)
        };
        let length = file.metadata().map_err(unreadable)?.len();
        let mut start = Vec::new();
        Part(&file, 0..length.min(4)).read_to_end(&mut start).map_err(unreadable)?;
        if let [0x1F, 0x8B, ..] | [b'P', b'K', 3, 4] | [0x28, 0xB5, 0x2F, 0xFD] = start[..] {
            return Err(bad_input!("{name} is compressed: unpack it, or pipe it to --input -"));
        }
        let (encoding, mark) = Encoding::of(&start)
            .map_err(|problem| bad_input!("{name} {problem}; save it as UTF-8"))?;
        let digest = is_regular.then(|| Part(&file, 0..length).digest()).transpose();
        let original = digest.map_err(unreadable)?.map(|digest| (path.to_owned(), digest));
        let (range, count) = (mark as u64..length, OnceCell::new());
        Ok(Self { name, line_limit, file, range, encoding, original, count })
    }

    /// Fails if the path now holds other text, which may have lines that were not answered. A file
    /// that has gone has none.
    pub fn check_unchanged(&self) -> Result<()> {
        let Some((path, digest)) = &self.original else { return Ok(()) };
        let Some(found) = fs::metadata(path).ok().filter(fs::Metadata::is_file) else {
            return Ok(());
        };
        let now = File::open(path).and_then(|file| Part(&file, 0..found.len()).digest());
        if now.is_ok_and(|now| now != *digest) {
            return Err(failed!(
                "{} changed while the batch ran, and the output answers it as it was before; \
                 run the command again to answer new lines",
                self.name
            ));
        }
        Ok(())
    }

    pub fn lines(&self) -> Lines<'_> {
        let bytes = Part(&self.file, self.range.clone());
        let text: Box<dyn Read> = match self.encoding {
            Encoding::Utf8 => Box::new(bytes),
            Encoding::Utf16(unit) => {
                Box::new(FromUtf16 { bytes, unit, decoded: Cursor::default() })
            }
        };
        Lines { input: self, text: BufReader::with_capacity(64 << 10, text), number: 0, given: 0 }
    }
}

pub struct Lines<'a> {
    input: &'a Input,
    text: BufReader<Box<dyn Read + 'a>>,
    number: u64,
    given: u64,
}

impl Lines<'_> {
    /// LF, CRLF or CR ends a line. JSON has none of them inside a string.
    fn read(&mut self) -> io::Result<Option<Line>> {
        if self.text.fill_buf()?.is_empty() {
            return Ok(None);
        }
        self.number += 1;
        let mut line = Line { number: self.number, bytes: Vec::new(), is_cut: false };
        loop {
            let buffer = self.text.fill_buf()?;
            let length = buffer.iter().take_while(|byte| !matches!(byte, b'\n' | b'\r')).count();
            let kept = length.min(self.input.line_limit - line.bytes.len());
            line.bytes.extend_from_slice(&buffer[..kept]);
            line.is_cut |= kept < length;
            let ending = buffer.get(length).copied();
            self.text.consume(length + usize::from(ending.is_some()));
            if ending == Some(b'\r') && self.text.fill_buf()?.first() == Some(&b'\n') {
                self.text.consume(1);
            }
            if ending.is_some() || length == 0 {
                // Files that were joined have a mark in the middle.
                if line.bytes.starts_with(BYTE_ORDER_MARK) {
                    line.bytes.drain(..BYTE_ORDER_MARK.len());
                }
                line.bytes.pop_if(|last| *last == END_MARK);
                return Ok(Some(line));
            }
        }
    }
}

impl Iterator for Lines<'_> {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Result<Line>> {
        let Input { name, count, .. } = self.input;
        loop {
            match self.read() {
                Ok(Some(line)) if !line.is_cut && line.bytes.trim_ascii().is_empty() => {}
                Ok(Some(line)) => {
                    self.given += 1;
                    return Some(Ok(line));
                }
                Ok(None) if *count.get_or_init(|| self.given) == self.given => return None,
                Ok(None) => return Some(Err(failed!("{name} changed while it was read"))),
                Err(error) => return Some(Err(failed!("cannot read {name}: {error}"))),
            }
        }
    }
}

struct FromUtf16<'a> {
    bytes: Part<'a>,
    unit: fn([u8; 2]) -> u16,
    decoded: Cursor<Vec<u8>>,
}

impl FromUtf16<'_> {
    fn decode_more(&mut self) -> io::Result<Vec<u8>> {
        const BLOCK_BYTES: usize = 16 << 10;
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        (&mut self.bytes).take(BLOCK_BYTES as u64).read_to_end(&mut block)?;
        // The first half of a pair waits for the next block.
        let last =
            block.last_chunk().filter(|_| block.len() == BLOCK_BYTES).copied().map(self.unit);
        if let Some(0xD800..0xDC00) = last {
            block.truncate(BLOCK_BYTES - 2);
            self.bytes.1.start -= 2;
        }
        let (pairs, odd) = block.as_chunks();
        let mut text = Vec::new();
        for letter in char::decode_utf16(pairs.iter().copied().map(self.unit)) {
            match letter {
                Ok(letter) => text.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
                Err(_) => text.push(BROKEN),
            }
        }
        // A tool that knows no UTF-16 adds a last newline of one byte.
        text.extend(odd.iter().map(|&byte| if byte == b'\n' { byte } else { BROKEN }));
        Ok(text)
    }
}

impl Read for FromUtf16<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.fill_buf()?.is_empty() {
            self.decoded = Cursor::new(self.decode_more()?);
        }
        self.decoded.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(bytes: &[u8], limit: usize) -> Vec<(u64, String, bool)> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("in");
        std::fs::write(&path, bytes).unwrap();
        let input = Input::open(&path, limit, folder.path()).unwrap();
        let plain = |line: Line| (line.number, String::from_utf8(line.bytes).unwrap(), line.is_cut);
        input.lines().map(Result::unwrap).map(plain).collect()
    }

    #[test]
    fn lines_keep_their_numbers_and_a_long_one_is_cut() {
        let lines = lines_of("a\r\n\r\n \t\nb\rlong line\n\u{feff}c\n\u{1a}".as_bytes(), 4);
        let expected = [(1, "a", false), (4, "b", false), (5, "long", true), (6, "c", false)];
        assert_eq!(lines, expected.map(|(number, text, cut)| (number, text.to_owned(), cut)));
    }

    #[test]
    fn a_line_that_is_blanked_between_two_readings_is_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "a\nb\n").unwrap();
        let input = Input::open(file.path(), 9, &std::env::temp_dir()).unwrap();
        assert_eq!(input.lines().map(Result::unwrap).count(), 2);
        fs::write(&file, "a\n \n").unwrap();
        let error = input.lines().find_map(Result::err).unwrap();
        assert!(error.to_string().ends_with("changed while it was read"), "{error}");
    }

    #[test]
    fn characters_and_line_endings_survive_the_edges_of_buffers() {
        for shift in 0..6 {
            let text = format!("{{ {}\r\n{}", "x".repeat(shift), "🦀\r\n".repeat(12_000));
            let little = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
            let big = Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
            for bytes in [text.as_bytes(), &little, &big] {
                let expected = (1..).zip(text.lines()).map(|(n, line)| (n, line.to_owned(), false));
                assert!(lines_of(bytes, 100).into_iter().eq(expected));
            }
        }
    }
}
