//! Writes some of a table's rows, with more columns after its own.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use super::{Cell, Column, Format, Table, parquet, unique_name};
use queuellm_base::disk::text::BYTE_ORDER_MARK;
use queuellm_base::memory::KIB;

pub struct Writer<'a> {
    columns: Vec<Column>,
    rows: u64,
    sink: Sink<'a>,
}

enum Sink<'a> {
    Delimited(Box<csv::Writer<&'a File>>),
    Json { file: BufWriter<&'a File>, is_array: bool },
    Parquet(Box<parquet::Writer<'a>>),
}

impl<'a> Writer<'a> {
    /// The most memory that writing takes, beside the cells of the added columns.
    pub fn memory_bytes(format: Format, table: &Table, added: &[Column]) -> u64 {
        let columns = (table.columns.len() + added.len()) as u64;
        let own = if format == Format::Parquet { parquet::memory_bytes(table, columns) } else { 0 };
        64 * KIB + 6 * table.longest_row + columns * KIB / 2 + own
    }

    pub fn new(
        format: Format,
        mut file: &'a File,
        table: &'a Table,
        added: &[Column],
    ) -> io::Result<Self> {
        let mut columns = [&table.columns[..], added].concat();
        if !matches!(format, Format::Csv | Format::Tsv) {
            name_each_once(&mut columns);
        }
        let sink = match format {
            Format::Csv | Format::Tsv => {
                file.write_all(if table.wants_mark { BYTE_ORDER_MARK } else { b"" })?;
                let separator = if format == Format::Csv { b',' } else { b'\t' };
                let mut builder = csv::WriterBuilder::new();
                // This has cells with a semicolon quoted. A spreadsheet may split there too, and so find a formula.
                builder.delimiter(separator).comment(Some(b';'));
                let mut writer = builder.from_writer(file);
                write_texts(&mut writer, columns.iter().map(|column| column.name.as_str()))?;
                Sink::Delimited(Box::new(writer))
            }
            Format::Json | Format::JsonLines => {
                Sink::Json { file: BufWriter::new(file), is_array: format == Format::Json }
            }
            Format::Parquet => {
                Sink::Parquet(Box::new(parquet::Writer::new(file, table, &columns)?))
            }
        };
        Ok(Self { columns, rows: 0, sink })
    }

    /// `place` is the row's index in the table. Rows come in order, each with a cell for every column.
    pub fn push(&mut self, place: u64, row: Vec<Cell>) -> io::Result<()> {
        self.rows += 1;
        match &mut self.sink {
            Sink::Delimited(writer) => write_texts(writer, row.iter().map(Cell::text)),
            Sink::Json { file, is_array } => {
                if *is_array {
                    file.write_all(if self.rows == 1 { b"[\n" } else { b",\n" })?;
                }
                for (index, (cell, column)) in row.into_iter().zip(&self.columns).enumerate() {
                    file.write_all(if index == 0 { b"{" } else { b"," })?;
                    serde_json::to_writer(&mut *file, &column.name)?;
                    write!(file, ":{}", cell.typed(column.kind).to_json())?;
                }
                file.write_all(if *is_array { b"}" } else { b"}\n" })
            }
            Sink::Parquet(writer) => writer.push(place, &row),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self.sink {
            Sink::Delimited(mut writer) => writer.flush(),
            Sink::Json { mut file, is_array } => {
                if is_array {
                    file.write_all(if self.rows == 0 { b"[]\n" } else { b"\n]\n" })?;
                }
                file.flush()
            }
            Sink::Parquet(writer) => writer.finish(),
        }
    }
}

/// A header of CSV may leave a name out, as pandas does for its index, or repeat one.
fn name_each_once(columns: &mut [Column]) {
    let mut taken = HashSet::<_>::from_iter(columns.iter().map(|column| column.name.clone()));
    let mut seen = HashSet::from([String::new()]);
    for (number, Column { name, .. }) in (1..).zip(columns) {
        if !seen.insert(name.clone()) {
            let wanted = if name.is_empty() { format!("column_{number}") } else { name.clone() };
            *name = unique_name(&wanted, |it| taken.contains(it));
            taken.insert(name.clone());
        }
    }
}

fn write_texts<'t>(
    writer: &mut csv::Writer<&File>,
    texts: impl Iterator<Item = &'t str>,
) -> io::Result<()> {
    let written = texts.map(formula_safe).try_for_each(|text| writer.write_field(&*text));
    written.and_then(|()| writer.write_record(None::<&[u8]>)).map_err(|error| {
        // The kind tells a closed pipe from a failure.
        match error.kind() {
            csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
            _ => io::Error::other(error),
        }
    })
}

/// An apostrophe keeps a spreadsheet from running a cell as a formula. A number needs none, however
/// its country writes it.
fn formula_safe(text: &str) -> Cow<'_, str> {
    let is_amount = |rest: &str| {
        let is_part = |c: char| c.is_ascii_digit() || ".,% \u{a0}\u{202f}$£€¥₹₩₽".contains(c);
        let has_digit = rest.contains(|c: char| c.is_ascii_digit());
        has_digit && (rest.chars().all(is_part) || text.parse::<f64>().is_ok())
    };
    match text.trim_start_matches(['\t', '\r', '\n']).starts_with(['=', '+', '-', '@']) {
        true if !text.strip_prefix(['+', '-']).is_some_and(is_amount) => format!("'{text}").into(),
        _ => text.into(),
    }
}

#[test]
fn formulas_become_text_and_numbers_stay_numbers() {
    for text in ["=1+1", "+A1", "- a list", "@SUM(A1)", "-1-2", "\t=1", "-", "-inf", "--1", "=1"] {
        assert_eq!(formula_safe(text), format!("'{text}"));
    }
    for text in ["-3", "+4.5", "-1e-7", "-1.234,5", "-5%", "-$5.00", "-5,00 €", "a=b", "", "'=1"]
    {
        assert_eq!(formula_safe(text), text);
    }
}
