//! The input's lines, however the file was saved.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use super::storage::{Part, scratch_file};
use queuellm_base::disk::text::{BYTE_ORDER_MARK, Encoding};
use queuellm_base::error::{Result, bad_input, failed};

/// Ctrl-Z, with which `copy` on Windows ends a file.
const END_MARK: u8 = 0x1A;

/// A file that can be read more than once.
pub struct Input {
    pub name: String,
    /// A longer line is cut here.
    pub line_limit: usize,
    file: File,
    /// How far the text went when the file was opened.
    length: u64,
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
    /// With no path, it reads standard input. A pipe is first copied to a scratch file in `folder`.
    pub fn open(path: Option<&Path>, line_limit: usize, folder: &Path) -> Result<Self> {
        let name = path.map_or_else(|| "standard input".to_owned(), |path| format!("{path:?}"));
        let unreadable = |error| bad_input!("cannot read {name}: {error}");
        let copy = |source: &mut dyn Read| {
            let mut file = scratch_file(folder)?;
            io::copy(source, &mut file).map(|_| file).map_err(unreadable)
        };
        let (file, regular_path) = match path {
            None => (copy(&mut io::stdin().lock())?, None),
            Some(path) => {
                let mut file = File::open(path).map_err(unreadable)?;
                let is_regular = file.metadata().map_err(unreadable)?.is_file();
                if is_regular { (file, Some(path)) } else { (copy(&mut file)?, None) }
            }
        };
        let length = file.metadata().map_err(unreadable)?.len();
        let mut start = Vec::new();
        Part(&file, 0..length.min(4)).read_to_end(&mut start).map_err(unreadable)?;
        let extension = path.and_then(Path::extension).unwrap_or_default().to_ascii_lowercase();
        if ["xlsx", "xlsm", "xls", "ods", "numbers"].iter().any(|known| extension == *known) {
            return Err(bad_input!("{name} is a workbook: save its sheet as CSV"));
        }
        if let [0x1F, 0x8B, ..] | [b'P', b'K', 3, 4] | [0x28, 0xB5, 0x2F, 0xFD] = start[..] {
            return Err(bad_input!("{name} is compressed: unpack it, or pipe it to --input -"));
        }
        let encoding = Encoding::of(&start)
            .map_err(|problem| bad_input!("{name} {problem}; save it as UTF-8"))?;
        let digest = regular_path.map(|_| Part(&file, 0..length).digest()).transpose();
        let original = regular_path.map(Path::to_owned).zip(digest.map_err(unreadable)?);
        // A tool that knows no UTF-16 adds a last newline of one byte.
        let mut odd = Vec::new();
        Part(&file, length & !1..length).read_to_end(&mut odd).map_err(unreadable)?;
        let length = length - u64::from(encoding.is_utf16() && odd == b"\n");
        Ok(Self { name, line_limit, file, length, encoding, original, count: OnceCell::new() })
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

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// For text that does not show its encoding.
    pub fn assume(&mut self, encoding: Encoding) {
        let is_marked = self.text().fill_buf().is_ok_and(|it| it.starts_with(BYTE_ORDER_MARK));
        if !is_marked {
            self.encoding = encoding;
        }
    }

    /// The lines in `file`, which were made from this input. It is still the one that must not change.
    pub fn with_lines(self, file: File, length: u64) -> Self {
        Self { file, length, encoding: Encoding::default(), count: OnceCell::new(), ..self }
    }

    pub fn text(&self) -> Box<dyn BufRead + '_> {
        self.encoding.to_utf8(Part(&self.file, 0..self.length))
    }

    pub fn lines(&self) -> Lines<'_> {
        Lines { input: self, text: self.text(), number: 0, given: 0 }
    }
}

pub struct Lines<'a> {
    input: &'a Input,
    text: Box<dyn BufRead + 'a>,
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
            let copied = length.min(self.input.line_limit - line.bytes.len());
            line.bytes.extend_from_slice(&buffer[..copied]);
            line.is_cut |= copied < length;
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

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(bytes: &[u8], limit: usize) -> Vec<(u64, String, bool)> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("in");
        std::fs::write(&path, bytes).unwrap();
        let input = Input::open(Some(&path), limit, folder.path()).unwrap();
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
    fn broken_utf16_spoils_only_its_own_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"\xff\xfea\0\n\0b\0\0\xd8\n\0c\0\n").unwrap();
        let input = Input::open(Some(file.path()), 9, &std::env::temp_dir()).unwrap();
        let texts = input.lines().map(|line| String::from_utf8(line.unwrap().bytes).ok());
        assert_eq!(Vec::from_iter(texts), [Some("a".into()), None, Some("c".into())]);
    }

    #[test]
    fn a_line_that_is_blanked_between_two_readings_is_an_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "a\nb\n").unwrap();
        let input = Input::open(Some(file.path()), 9, &std::env::temp_dir()).unwrap();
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
