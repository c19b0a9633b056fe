//! Files named on the command line, where `-` is standard input.

use std::path::Path;

use crate::config::files;
use crate::error::Result;
use crate::grammar::Format;

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// Reads UTF-8 or UTF-16 of at most `limit` bytes, without its byte order mark.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    if is_stdin(path) {
        files::read_text_from(std::io::stdin().lock(), "standard input", limit)
    } else {
        files::read_text(path, limit)
    }
}

pub fn read_grammar(path: &Path) -> Result<(Format, String)> {
    let source = read_text(path, files::MAX_GRAMMAR_FILE_BYTES)?;
    Ok((files::grammar_format(path, &source), source))
}
