//! Reads CSV and TSV as spreadsheets and data frames save them.

use std::cmp::Reverse;
use std::io::{self, BufRead, ErrorKind, Read};

use csv::{ByteRecord, ErrorKind as CsvError, ReaderBuilder};

use super::{Cell, Kind, Origin, Table};
use queuellm_base::disk::text::BYTE_ORDER_MARK;
use queuellm_base::error::{Error, Result, bad_input};
use queuellm_base::show::quoted;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// For a file of one column, whose commas are text. UTF-8 never has this byte.
const NO_SEPARATOR: u8 = 0xFE;
/// The header is looked for in this many rows.
const MOST_TITLE_ROWS: usize = 20;

#[derive(Clone, Copy)]
struct Dialect {
    separator: u8,
    has_quotes: bool,
    /// Spaces after a separator are layout.
    is_spaced: bool,
}

enum Fault {
    /// A cell begins with a quote, and does not end with one.
    Quote(Error),
    Other(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub fn read(origin: &Origin<'_>) -> Result<Table> {
    let (dialect, header) = find_header(origin)?;
    let outcome = match read_as(origin, dialect, header) {
        // Many programs write TSV with no quoting at all.
        Err(Fault::Quote(_)) if matches!(dialect.separator, b'\t' | NO_SEPARATOR) => {
            read_as(origin, Dialect { has_quotes: false, ..dialect }, header)
        }
        outcome => outcome,
    };
    outcome.map_err(|(Fault::Quote(error) | Fault::Other(error))| error)
}

/// The first row that has the columns that are asked for, under whichever separator gives it the most.
fn find_header(origin: &Origin<'_>) -> Result<(Dialect, usize)> {
    let dialects =
        SEPARATORS.map(|it| Dialect { separator: it, has_quotes: true, is_spaced: true });
    let check =
        |names: &[String]| (origin.check_names)(&Vec::from_iter(names.iter().map(String::as_str)));
    let found = dialects.into_iter().filter_map(|dialect| {
        let rows = records(origin, dialect).take(MOST_TITLE_ROWS).map_while(Result::ok);
        let mut widest_above = 0;
        // A title has fewer cells than the header. A row that has as many was the header.
        let is_header = |(_, row): &(usize, ByteRecord)| {
            let names = names_in(row);
            let filled =
                names.iter().filter(|it| !it.is_empty() && !it.starts_with("sep=")).count();
            let is_widest = filled > widest_above;
            widest_above = widest_above.max(filled);
            is_widest && check(&names).is_ok()
        };
        let (place, header) = rows.enumerate().find(is_header)?;
        Some((dialect, place, header.len()))
    });
    let Some((dialect, place, width)) = found.min_by_key(|&(_, at, width)| (at, Reverse(width)))
    else {
        let firsts = dialects.into_iter().filter_map(|dialect| records(origin, dialect).next());
        return match firsts.min_by_key(|row| Reverse(row.as_ref().map_or(0, ByteRecord::len))) {
            Some(Err(Fault::Quote(error) | Fault::Other(error))) => Err(error),
            Some(Ok(row)) => {
                cells_in(&row, origin, "the header")?;
                check(&names_in(&row)).map(|()| (dialects[0], 0))
            }
            None => Ok((dialects[0], 0)),
        };
    };
    let plain = Dialect { is_spaced: false, ..dialect };
    if width == 1 {
        return Ok((Dialect { separator: NO_SEPARATOR, ..plain }, place));
    }
    let header = records(origin, plain).nth(place).and_then(Result::ok).unwrap_or_default();
    let mut later = header.iter().skip(1).filter(|name| !name.is_empty()).peekable();
    let is_spaced = later.peek().is_some() && later.all(|name| name.starts_with(b" "));
    Ok((Dialect { is_spaced, ..dialect }, place))
}

fn names_in(row: &ByteRecord) -> Vec<String> {
    row.iter().map(|name| String::from_utf8_lossy(name).trim().to_owned()).collect()
}

fn read_as(origin: &Origin<'_>, dialect: Dialect, header: usize) -> Result<Table, Fault> {
    let (mut table, mut rows) = (Table::new(origin.folder), records(origin, dialect));
    for above in rows.by_ref().take(header) {
        let text = names_in(&above?).join(" ");
        if !text.starts_with("sep=") {
            let text = quoted(text.trim());
            table.notes.push(format!("{text} is above the header, and is left out"));
        }
    }
    let Some(names) = rows.next().transpose()? else { return Ok(table) };
    for name in cells_in(&names, origin, "the header")? {
        table.add_column(name.text().trim().to_owned())?;
    }
    let width = table.columns.len();
    for row in rows.take(origin.most_rows.try_into().unwrap_or(usize::MAX)) {
        let place = format!("row {}", table.rows + 1);
        let mut cells = cells_in(&row?, origin, &place)?;
        if let Some(extra) = cells.iter().skip(width).find(|cell| !cell.is_blank()) {
            return Err(Fault::Other(bad_input!(
                "{place} of {} has more cells than the header's {width}, from {} on; put a cell \
                 that holds {:?} in double quotes",
                origin.name,
                quoted(extra.text()),
                char::from(dialect.separator),
            )));
        }
        cells.truncate(width);
        table.push(&cells, |cell| match cell {
            Cell::Null => Kind::Empty,
            cell => Kind::of_text(cell.text()),
        })?;
    }
    // A spreadsheet saves the empty columns that were once used.
    while table.columns.pop_if(|last| last.name.is_empty() && last.kind == Kind::Empty).is_some() {}
    table.wants_mark = (origin.text)().fill_buf().is_ok_and(|it| it.starts_with(BYTE_ORDER_MARK));
    Ok(table)
}

fn cells_in(row: &ByteRecord, origin: &Origin<'_>, place: &str) -> Result<Vec<Cell>> {
    let cell = |bytes: &[u8]| match str::from_utf8(bytes) {
        Ok("") => Ok(Cell::Null),
        Ok(text) => Ok(Cell::Text(text.to_owned())),
        Err(_) => Err(bad_input!(
            "{place} of {} is not UTF-8 text: {}; save it as \"CSV UTF-8\", or give its --encoding, \
             such as windows-1252",
            origin.name,
            quoted(&String::from_utf8_lossy(bytes))
        )),
    };
    row.iter().map(cell).collect()
}

/// The rows that are not blank.
fn records<'a>(
    origin: &'a Origin<'_>,
    dialect: Dialect,
) -> impl Iterator<Item = Result<ByteRecord, Fault>> + 'a {
    let mut text = (origin.text)();
    if text.fill_buf().is_ok_and(|start| start.starts_with(BYTE_ORDER_MARK)) {
        text.consume(BYTE_ORDER_MARK.len());
    }
    let syntax = Syntax {
        dialect,
        state: State::RowStart,
        previous: 0,
        line: 1,
        row_line: 1,
        row_bytes: 0,
        row_limit: origin.row_limit,
        too_long: origin.too_long(),
    };
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(dialect.separator);
    let reader =
        builder.quoting(dialect.has_quotes).from_reader(Checked { text, syntax, fault: None });
    // `copy` on Windows ends a file with Ctrl-Z.
    let is_blank = |row: &ByteRecord| match row.as_slice() {
        // That is `""`, which pandas writes for a missing value in a table of one column.
        [] if row.len() == 1 => false,
        text => matches!(text.trim_ascii(), [] | [0x1A]),
    };
    let rows = reader.into_byte_records().filter(move |row| !row.as_ref().is_ok_and(is_blank));
    rows.map(|row| {
        row.map_err(|error| {
            let described = bad_input!("cannot read {}: {error}", origin.name);
            match error.kind() {
                CsvError::Io(cause) if cause.kind() == ErrorKind::InvalidData => {
                    Fault::Quote(described)
                }
                _ => Fault::Other(described),
            }
        })
    })
}

/// The csv crate accepts any text, so a stray quote would silently join rows, up to the whole file.
/// This passes the text on to it, and stops at such a quote.
struct Checked<R> {
    text: R,
    syntax: Syntax,
    /// Given once the text before it has been read.
    fault: Option<io::Error>,
}

impl<R: BufRead> Read for Checked<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled == 0 && !output.is_empty() {
            self.fault.take().map_or(Ok(()), Err)?;
            let input = self.text.fill_buf()?;
            if input.is_empty() {
                let is_open = self.syntax.state == State::Quoted;
                return if is_open { Err(self.syntax.stray_quote()) } else { Ok(0) };
            }
            let count = input.len().min(output.len());
            self.fault = (input[..count].iter())
                .try_for_each(|&byte| {
                    output[filled] = byte;
                    self.syntax.keeps(byte).map(|is_kept| filled += usize::from(is_kept))
                })
                .err();
            self.text.consume(count);
        }
        Ok(filled)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    RowStart,
    CellStart,
    Plain,
    Quoted,
    /// After a quote inside quotes, which either ends the cell or is doubled.
    Quote,
    Closed,
}

struct Syntax {
    dialect: Dialect,
    state: State,
    previous: u8,
    line: u64,
    /// The line on which the current row began, and its length so far.
    row_line: u64,
    row_bytes: usize,
    row_limit: usize,
    too_long: String,
}

impl Syntax {
    /// False for a space that is only layout.
    fn keeps(&mut self, byte: u8) -> io::Result<bool> {
        if self.state == State::RowStart {
            (self.row_line, self.row_bytes) = (self.line, 0);
        }
        self.line += u64::from(byte == b'\r' || byte == b'\n' && self.previous != b'\r');
        (self.previous, self.row_bytes) = (byte, self.row_bytes + 1);
        if self.row_bytes > self.row_limit {
            let hint = if self.state == State::Quoted { "; is a quote not closed?" } else { "" };
            let (line, problem) = (self.row_line, &self.too_long);
            return Err(io::Error::other(format!("the row on line {line} {problem}{hint}")));
        }
        let Dialect { separator, has_quotes, is_spaced } = self.dialect;
        self.state = match (self.state, byte) {
            (State::Quoted, b'"') => State::Quote,
            (State::Quoted, _) | (State::Quote, b'"') => State::Quoted,
            (_, b'\n' | b'\r') => State::RowStart,
            _ if byte == separator => State::CellStart,
            (State::RowStart | State::CellStart, b'"') if has_quotes => State::Quoted,
            (State::CellStart, b' ') if is_spaced => return Ok(false),
            (State::Quote | State::Closed, b' ') => State::Closed,
            (State::Quote | State::Closed, _) => return Err(self.stray_quote()),
            _ => State::Plain,
        };
        Ok(self.state != State::Closed)
    }

    fn stray_quote(&self) -> io::Error {
        let problem = format!(
            "a cell of the row on line {} begins with a quote, and does not end with one; put the \
             whole cell in quotes, and double each quote inside it",
            self.row_line
        );
        io::Error::new(ErrorKind::InvalidData, problem)
    }
}
