//! Places in a text, as an editor counts them.

use std::fmt;

/// Both count from 1. Columns count characters; LF, CRLF and CR each end a line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Location {
    pub line: usize,
    pub column: usize,
}

impl Location {
    pub fn of(text: &str, offset: usize) -> Self {
        let before = &text[..text.floor_char_boundary(offset)];
        let breaks = before.bytes().filter(|byte| matches!(byte, b'\n' | b'\r')).count();
        let line_start = before.rfind(['\n', '\r']).map_or(0, |at| at + 1);
        Self {
            line: 1 + breaks - before.matches("\r\n").count(),
            column: 1 + before[line_start..].chars().count(),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_ending_counts_once_and_columns_count_characters() {
        let text = "a\r\nb\rc\n東京x";
        assert_eq!(Location::of(text, 0), Location { line: 1, column: 1 });
        assert_eq!(Location::of(text, text.len() - 1), Location { line: 4, column: 3 });
    }
}
