//! Tables as CSV, TSV, Parquet and JSON, read and written a row at a time. Nothing here knows a request.
//!
//! A file is read once, into a [`Table`] whose rows lie in a scratch file. That checks all of it, and
//! finds the columns and their types before anything is written.

mod cell;
mod delimited;
mod json;
mod parquet;
mod writer;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

pub use self::cell::{Cell, Kind};
pub use self::json::members;
pub use self::writer::Writer;
use crate::batch::spool::Spool;
use queuellm_base::error::{Result, bad_input, failed};
use queuellm_base::memory::Bytes;

/// As in Excel.
const MAX_COLUMNS: usize = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Csv,
    Tsv,
    Parquet,
    /// One array of objects.
    Json,
    JsonLines,
}

impl Format {
    pub fn of_extension(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "csv" => Self::Csv,
            "tsv" | "tab" => Self::Tsv,
            "parquet" | "pq" => Self::Parquet,
            "json" => Self::Json,
            "jsonl" | "ndjson" => Self::JsonLines,
            _ => return None,
        })
    }

    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::JsonLines)
    }
}

#[derive(Debug, Clone)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
}

/// A file that is to be read as a table.
pub struct Origin<'a> {
    /// What messages call it.
    pub name: &'a str,
    pub format: Format,
    pub file: &'a File,
    /// Gives its text from the start, as UTF-8.
    pub text: &'a dyn Fn() -> Box<dyn BufRead + 'a>,
    /// Accepts the names of the columns, or says what they lack. It also finds a header below a title.
    pub check_names: &'a dyn Fn(&[&str]) -> Result<()>,
    /// Later rows are not read.
    pub most_rows: u64,
    pub row_limit: usize,
    pub budget: u64,
    /// For scratch files.
    pub folder: &'a Path,
}

impl Origin<'_> {
    fn too_long(&self) -> String {
        let limit = Bytes(self.row_limit as u64);
        format!(
            "is longer than the limit of {limit} (16MiB, or a 64th of --memory if that is less)"
        )
    }
}

pub struct Table {
    pub columns: Vec<Column>,
    pub rows: u64,
    /// How the file was understood, where that is not plain.
    pub notes: Vec<String>,
    /// CSV that is written from it begins with a byte order mark, which tells Excel that it is UTF-8.
    pub wants_mark: bool,
    longest_row: u64,
    cells: Spool,
    /// Finds a column for [`Table::push_named`].
    places: HashMap<String, usize>,
    /// A Parquet file's own values, which are written to Parquet with their types.
    parquet: Option<parquet::Copy>,
}

impl Table {
    pub fn new(folder: &Path) -> Self {
        Self {
            columns: Vec::new(),
            rows: 0,
            notes: Vec::new(),
            wants_mark: false,
            longest_row: 0,
            cells: Spool::new(folder),
            places: HashMap::new(),
            parquet: None,
        }
    }

    pub fn read(origin: &Origin<'_>) -> Result<Self> {
        match origin.format {
            Format::Csv | Format::Tsv => delimited::read(origin),
            Format::Json | Format::JsonLines => json::read(origin),
            Format::Parquet => parquet::read(origin),
        }
    }

    pub fn names(&self) -> Vec<&str> {
        self.columns.iter().map(|column| column.name.as_str()).collect()
    }

    /// About the size of its text.
    pub fn bytes(&self) -> u64 {
        self.cells.end()
    }

    fn add_column(&mut self, name: String) -> Result<usize> {
        if self.columns.len() == MAX_COLUMNS {
            return Err(bad_input!("the table has more than {MAX_COLUMNS} columns"));
        }
        self.columns.push(Column { name, kind: Kind::Empty });
        Ok(self.columns.len() - 1)
    }

    /// `kind_of` gives a cell's type. A short row has nothing in its last columns.
    fn push(&mut self, row: &[Cell], kind_of: fn(&Cell) -> Kind) -> Result<()> {
        let mut bytes = (row.len() as u32).to_le_bytes().to_vec();
        for (cell, column) in row.iter().zip(&mut self.columns) {
            column.kind = column.kind.and(kind_of(cell));
            cell.store(&mut bytes);
        }
        self.rows += 1;
        self.longest_row = self.longest_row.max(bytes.len() as u64);
        self.cells.append(&bytes)
    }

    /// A name that is new becomes the last column.
    pub fn push_named(&mut self, cells: Vec<(String, Cell)>) -> Result<()> {
        let mut row = Vec::new();
        for (name, cell) in cells {
            let place = match self.places.get(&name) {
                Some(&place) => place,
                None => {
                    let place = self.add_column(name.clone())?;
                    *self.places.entry(name).or_insert(place)
                }
            };
            row.resize(row.len().max(place + 1), Cell::Null);
            row[place] = cell;
        }
        self.push(&row, Cell::kind)
    }

    /// Each has a cell for every column.
    pub fn rows(&self) -> impl Iterator<Item = Result<Vec<Cell>>> {
        let mut source = BufReader::new(self.cells.read(0..self.cells.end()));
        (0..self.rows).map(move |_| {
            let cells = cell::load_length(&mut source)
                .and_then(|count| (0..count).map(|_| Cell::load(&mut source)).collect());
            let mut cells: Vec<_> =
                cells.map_err(|error| failed!("cannot read the copy of the input: {error}"))?;
            cells.resize(self.columns.len(), Cell::Null);
            Ok(cells)
        })
    }
}

/// `name`, or else the first of `name_2`, `name_3` and so on that is not taken.
pub fn unique_name(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{name}_{number}"));
    std::iter::once(name.to_owned()).chain(numbered).find(|it| !is_taken(it)).unwrap_or_default()
}
