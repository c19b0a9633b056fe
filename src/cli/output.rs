//! Writing to stdout and stderr. Unlike `println!`, nothing here panics when the reader has gone.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use queuellm_base::error::{Result, failed};
use queuellm_base::show::one_line;

/// Writes results to stdout. False if its reader has gone, as `head` does, which is no failure.
pub fn write_results(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<bool> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(failed!("cannot write to standard output: {error}")),
    }
}

/// Writes a report to stdout: as one JSON object, or with `as_text`.
pub fn write_report<Report: Serialize>(
    report: &Report,
    is_json: bool,
    as_text: fn(&Report, &mut dyn Write) -> io::Result<()>,
) -> Result<bool> {
    write_results(|out| {
        if !is_json {
            return as_text(report, out);
        }
        serde_json::to_writer(&mut *out, report)?;
        writeln!(out)
    })
}

/// Writes a line of results to stdout.
pub fn print_line(line: impl Display) -> Result<()> {
    write_results(|stdout| writeln!(stdout, "{line}")).map(drop)
}

/// Writes a line to stderr.
pub fn note(line: impl Display) {
    write_stderr(&format!("{}\n", printable(&line.to_string())));
}

pub fn write_stderr(text: &str) {
    // There is nowhere left to report this failure.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Spells out the control characters with which text could command a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let commands = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    if !text.contains(commands) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\r' => {}
            c if commands(c) => safe.extend(c.escape_default()),
            c => safe.push(c),
        }
    }
    safe.into()
}

/// Two significant digits, or all of the whole ones.
pub fn figure(value: f64) -> String {
    let digits = if value == 0.0 { 0.0 } else { 1.0 - value.log10().floor() };
    format!("{value:.*}", digits.clamp(0.0, 9.0) as usize)
}

/// Writes rows of cells in columns. The first row is the heading.
pub fn write_table<const N: usize>(out: &mut dyn Write, rows: &[[String; N]]) -> io::Result<()> {
    let cell = |row: &[String; N], column: usize| one_line(&row[column], usize::MAX);
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| cell(row, column).width()).max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let padded = (0..N).map(|column| {
            let text = cell(row, column);
            format!("{text}{:1$}", "", widths[column] + 2 - text.width())
        });
        writeln!(out, "{}", padded.collect::<String>().trim_end())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_command_a_terminal() {
        assert_eq!(printable("a\x1b[2J\u{9b}\x07b\r\n"), "a\\u{1b}[2J\\u{9b}\\u{7}b\n");
        assert_eq!(printable("é\t🦀\n"), "é\t🦀\n");
    }
}
