//! Streamed text, and a progress line that keeps out of its way.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use unicode_width::UnicodeWidthChar;

use crate::cli::output::{note, printable, write_results, write_stderr};
use queuellm_base::error::Result;

/// Text that flows faster than this is progress enough.
const TERMINAL_PATIENCE: Duration = Duration::from_millis(300);
const LOG_PATIENCE: Duration = Duration::from_secs(10);

const ERASE_BELOW: &str = "\x1b[J";
/// Down and up, which scrolls if this is the last line, then save the cursor and go to the next.
const VISIT_NEXT_LINE: &str = "\x1bD\x1bM\x1b7\x1bD\r";
const LINE_UP: &str = "\x1bM";
const RETURN: &str = "\x1b8";
const DIM: &str = "\x1b[2m";
const PLAIN: &str = "\x1b[0m";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Channel {
    Answer,
    Reasoning,
}

pub struct Screen {
    stdout_is_terminal: bool,
    stderr_is_terminal: bool,
    /// Stderr understands cursor movements.
    animated: bool,
    /// The channel that has left a line unfinished.
    open_line: Option<Channel>,
    /// Where text has left the cursor. It equals the width while a wrap is pending.
    column: usize,
    /// Drawing progress has wrapped a full line, which the text's own newline must not do again.
    wrapped_early: bool,
    /// The progress line on show, if not empty.
    shown: String,
    last_news: Instant,
}

impl Screen {
    pub fn new() -> Self {
        let stderr_is_terminal = io::stderr().is_terminal();
        Self {
            stdout_is_terminal: io::stdout().is_terminal(),
            stderr_is_terminal,
            animated: stderr_is_terminal && std::env::var_os("TERM").is_none_or(|t| t != "dumb"),
            open_line: None,
            column: 0,
            wrapped_early: false,
            shown: String::new(),
            last_news: Instant::now(),
        }
    }

    /// False once the reader of stdout has gone. A pipe or a file gets the text byte for byte.
    pub fn answer(&mut self, text: &str) -> Result<bool> {
        if text.is_empty() {
            return Ok(true);
        }
        let safe = printable(text);
        self.make_way(Channel::Answer, &safe);
        let text = if self.stdout_is_terminal { &safe } else { text };
        write_results(|stdout| stdout.write_all(text.as_bytes()))
    }

    pub fn reasoning(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        let safe = printable(text);
        self.make_way(Channel::Reasoning, &safe);
        write_stderr(&if self.animated { format!("{DIM}{safe}{PLAIN}") } else { safe.into() });
    }

    /// Writes a line to stderr, in place of the progress line.
    pub fn note(&mut self, line: &str) {
        self.end_line();
        note(line);
    }

    /// True if nothing has come for a while.
    pub fn wants_progress(&self) -> bool {
        self.last_news.elapsed() >= if self.animated { TERMINAL_PATIENCE } else { LOG_PATIENCE }
    }

    pub fn progress(&mut self, line: &str) {
        if self.animated {
            return self.draw(line);
        }
        if self.open_line == Some(Channel::Reasoning) {
            self.end_line();
        }
        // A plain line cannot be taken back, so it stays out of an answer on the same screen.
        if self.open_line.is_none() || !(self.stdout_is_terminal && self.stderr_is_terminal) {
            note(line);
        }
        self.last_news = Instant::now();
    }

    /// Ends the answer's last line wherever stdout goes, so that more results can follow it.
    pub fn end_answer_line(&mut self) -> Result<()> {
        if self.open_line == Some(Channel::Answer) {
            self.answer("\n")?;
        }
        Ok(())
    }

    /// Leaves the cursor at the start of a clean line, adding nothing to a pipe or a file.
    fn end_line(&mut self) {
        self.erase();
        match self.open_line.take() {
            Some(Channel::Answer) if self.stdout_is_terminal => {
                drop(write_results(|stdout| stdout.write_all(b"\n")));
            }
            Some(Channel::Answer) if !self.stderr_is_terminal => {}
            Some(_) => write_stderr("\n"),
            None => {}
        }
        (self.column, self.wrapped_early) = (0, false);
    }

    fn make_way(&mut self, channel: Channel, text: &str) {
        self.erase();
        if self.open_line.is_some_and(|open| open != channel) {
            self.end_line();
        }
        if std::mem::take(&mut self.wrapped_early) && text.starts_with('\n') {
            write_stderr(LINE_UP);
        }
        self.open_line = (!text.ends_with('\n')).then_some(channel);
        if self.animated {
            self.column = column_after(self.column, text, terminal_width());
        }
        self.last_news = Instant::now();
    }

    fn draw(&mut self, line: &str) {
        if line == self.shown {
            return;
        }
        let width = terminal_width();
        let fitting: String = line.chars().take(width.saturating_sub(1)).collect();
        // Moving the cursor forgets a pending wrap, so a space makes it happen first.
        let wrap = if self.column >= width { " \x08" } else { "" };
        self.wrapped_early |= self.column >= width && self.stdout_is_terminal;
        self.column %= width;
        write_stderr(&match self.open_line {
            None => format!("{DIM}{fitting}{PLAIN}{ERASE_BELOW}\r"),
            Some(_) => format!("{wrap}{VISIT_NEXT_LINE}{DIM}{fitting}{PLAIN}{ERASE_BELOW}{RETURN}"),
        });
        line.clone_into(&mut self.shown);
    }

    fn erase(&mut self) {
        if !self.shown.is_empty() {
            write_stderr(ERASE_BELOW);
            self.shown.clear();
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.end_line();
    }
}

fn terminal_width() -> usize {
    usize::from(console::Term::stderr().size().1).max(1)
}

fn column_after(column: usize, text: &str, width: usize) -> usize {
    text.chars().fold(column, |column, c| match (c, c.width().unwrap_or(0)) {
        ('\n', _) => 0,
        ('\t', _) => ((column / 8 + 1) * 8).min(width - 1).max(column),
        (_, cells) if column + cells > width => cells,
        (_, cells) => column + cells,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_column_follows_wraps_tabs_and_wide_characters() {
        assert_eq!(column_after(7, "abc", 10), 10);
        assert_eq!(column_after(10, "a", 10), 1);
        assert_eq!(column_after(9, "語", 10), 2);
        assert_eq!(column_after(3, "x\ne\u{301}\t", 10), 8);
        assert_eq!(column_after(8, "\t", 10), 9);
    }
}
