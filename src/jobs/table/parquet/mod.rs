//! Parquet, through the parquet crate's own columns, with no Arrow.
//!
//! A file's pages may each take megabytes, and a row needs a page of every column. So the file is first
//! copied, one column at a time, into small pages. Rows are read from that [`Copy`], and so are the
//! input's columns of a Parquet output, which thus keep their types whatever those are.

mod copy;
mod values;
mod writer;

use std::panic::{AssertUnwindSafe, catch_unwind};

use parquet::errors::ParquetError;
use parquet::file::reader::FileReader;

pub use self::copy::Copy;
pub use self::writer::{Writer, memory_bytes};
use super::{Cell, Origin, Table};
use queuellm_base::error::{Error, Result, bad_input};

pub fn read(origin: &Origin<'_>) -> Result<Table> {
    // The crate asserts some of what a file must be.
    let read = catch_unwind(AssertUnwindSafe(|| read_rows(origin)));
    read.unwrap_or_else(|_| Err(bad_input!("cannot read {}: it is damaged", origin.name)))
}

fn read_rows(origin: &Origin<'_>) -> Result<Table> {
    let (copy, mut table) = (Copy::of(origin)?, Table::new(origin.folder));
    let fields = copy.fields();
    for field in fields {
        table.add_column(field.name().to_owned())?;
    }
    let rows = copy.reader.get_row_iter(None).map_err(unreadable(origin))?.with_batch_size(1);
    for row in rows {
        let values = row.map_err(unreadable(origin))?.into_columns().into_iter().zip(fields);
        let cells = Vec::from_iter(values.map(|((_, value), field)| values::cell(&value, field)));
        if cells.iter().map(|cell| cell.text().len()).sum::<usize>() > origin.row_limit {
            let (row, name) = (table.rows + 1, origin.name);
            return Err(bad_input!("row {row} of {name} {}", origin.too_long()));
        }
        table.push(&cells, Cell::kind)?;
    }
    table.parquet = Some(copy);
    Ok(table)
}

fn unreadable(origin: &Origin<'_>) -> impl Fn(ParquetError) -> Error {
    move |error| {
        let cause = match error {
            ParquetError::General(cause) => cause,
            other => other.to_string(),
        };
        // It can quote a whole value.
        bad_input!("cannot read {}: {cause:.400}", origin.name)
    }
}
