//! Files named on the command line, where `-` is standard input.

use std::path::Path;

use queuellm_base::disk::text;
use queuellm_base::error::Result;
use queuellm_grammar::{Format, file};

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// Reads UTF-8 or UTF-16 of at most `limit` bytes, without its byte order mark.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    if is_stdin(path) {
        text::read_text_from(std::io::stdin().lock(), "standard input", limit)
    } else {
        text::read_text(path, limit)
    }
}

pub fn read_grammar(path: &Path) -> Result<(Format, String)> {
    let source = read_text(path, file::MAX_BYTES)?;
    Ok((file::format(path, &source), source))
}
