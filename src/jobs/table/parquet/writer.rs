//! Writes Parquet. A row group is stored a column at a time, so its rows wait in a scratch file.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use parquet::basic::{LogicalType, Repetition, Type as Physical};
use parquet::column::writer::ColumnWriterImpl;
use parquet::data_type::{BoolType, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::{Type, TypePtr};

use super::copy::{Copy, PAGE_BYTES, properties};
use crate::batch::spool::Spool;
use crate::table::cell::load_length;
use crate::table::{Cell, Column, Kind, Table};
use queuellm_base::memory::{KIB, MIB};

/// Rows are gathered in blocks of this size, and a row group has this many blocks.
const BLOCK_BYTES: usize = 128 << 10;
const GROUP_BLOCKS: usize = 512;
/// Values are handed to the crate this many at a time.
const BATCH: usize = 256;

/// Blocks, pages and the footer, which has an entry for each column of each row group.
pub fn memory_bytes(table: &Table, columns: u64) -> u64 {
    let groups = 2 + (table.bytes() + KIB * table.rows) / (BLOCK_BYTES * GROUP_BLOCKS) as u64;
    let leaves = table.parquet.as_ref().map_or(0, Copy::leaves) as u64;
    3 * MIB / 2 + 4 * table.longest_row + groups * (columns + leaves) * KIB
}

pub struct Writer<'a> {
    file: SerializedFileWriter<&'a File>,
    /// Gives the first columns, of which only the row's place is staged.
    source: Option<&'a Copy>,
    /// Of the other columns.
    kinds: Vec<Kind>,
    /// The block that is being gathered: the rows' places, and then each of the other columns.
    parts: Vec<Vec<u8>>,
    gathered: usize,
    /// Earlier blocks, with each part after its length, and where each block's next unread part is.
    staged: Spool,
    blocks: Vec<u64>,
}

impl<'a> Writer<'a> {
    /// `columns` are the table's and then the added ones.
    pub fn new(file: &'a File, table: &'a Table, columns: &[Column]) -> io::Result<Self> {
        let source = table.parquet.as_ref();
        let mut fields = source.map_or_else(Vec::new, |copy| copy.fields().to_vec());
        let own = &columns[fields.len()..];
        fields.extend(own.iter().map(field).collect::<Result<Vec<_>>>()?);
        let schema = Arc::new(Type::group_type_builder("schema").with_fields(fields).build()?);
        let properties = properties(PAGE_BYTES, source.and_then(Copy::metadata));
        Ok(Self {
            file: SerializedFileWriter::new(file, schema, properties)?,
            source,
            kinds: own.iter().map(|column| column.kind).collect(),
            parts: vec![Vec::new(); 1 + own.len()],
            gathered: 0,
            staged: Spool::new(&table.cells.folder),
            blocks: Vec::new(),
        })
    }

    pub fn push(&mut self, place: u64, row: &[Cell]) -> io::Result<()> {
        let (place, own) = (Cell::number(place), &row[row.len() - self.kinds.len()..]);
        for (cell, part) in std::iter::once(&place).chain(own).zip(&mut self.parts) {
            let before = part.len();
            cell.store(part);
            self.gathered += part.len() - before;
        }
        if self.gathered >= BLOCK_BYTES {
            self.end_block()?;
        }
        if self.blocks.len() == GROUP_BLOCKS {
            self.end_group()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        if self.gathered > 0 {
            self.end_block()?;
        }
        if !self.blocks.is_empty() {
            self.end_group()?;
        }
        Ok(self.file.close().map(drop)?)
    }

    fn end_block(&mut self) -> io::Result<()> {
        self.blocks.push(self.staged.end());
        self.gathered = 0;
        for part in self.parts.iter_mut().map(std::mem::take) {
            let length = (part.len() as u32).to_le_bytes();
            let stored = self.staged.append(&length).and_then(|()| self.staged.append(&part));
            stored.map_err(io::Error::other)?;
        }
        Ok(())
    }

    fn end_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        let lacking = || ParquetError::General("the schema lacks a column".into());
        for (copy, leaf) in self.source.iter().flat_map(|it| (0..it.leaves()).map(move |n| (it, n)))
        {
            let (mut column, mut blocks) =
                (group.next_column()?.ok_or_else(lacking)?, self.blocks.clone());
            let places = next_part(&self.staged, &mut blocks);
            let mut rows = places.map(|place| {
                place?.text().parse().map_err(|error| ParquetError::External(Box::new(error)))
            });
            copy.write_leaf(leaf, &mut rows, &mut column)?;
            column.close()?;
        }
        next_part(&self.staged, &mut self.blocks).try_for_each(|place| place.map(drop))?;
        for &kind in &self.kinds {
            let mut column = group.next_column()?.ok_or_else(lacking)?;
            write_cells(&mut next_part(&self.staged, &mut self.blocks), kind, &mut column)?;
            column.close()?;
        }
        self.blocks.clear();
        self.staged = Spool::new(&self.staged.folder);
        group.close().map(drop)
    }
}

/// The cells of the next part of each block, past which it moves `blocks`.
fn next_part<'a>(staged: &'a Spool, blocks: &'a mut [u64]) -> impl Iterator<Item = Result<Cell>> {
    let (mut blocks, mut part) = (blocks.iter_mut(), io::Cursor::new(Vec::new()));
    let mut next = move || {
        while part.position() == part.get_ref().len() as u64 {
            let Some(start) = blocks.next() else { return Ok(None) };
            let mut source = staged.read(*start..staged.end());
            part = io::Cursor::new(vec![0; load_length(&mut source)?]);
            source.read_exact(part.get_mut())?;
            *start += 4 + part.get_ref().len() as u64;
        }
        Ok(Some(Cell::load(&mut part)?))
    };
    std::iter::from_fn(move || next().transpose())
}

fn field(column: &Column) -> Result<TypePtr> {
    let (physical, logical) = match column.kind {
        Kind::Bool => (Physical::BOOLEAN, None),
        Kind::Integer => (Physical::INT64, None),
        Kind::Float => (Physical::DOUBLE, None),
        Kind::Empty | Kind::Text => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
    };
    let builder = Type::primitive_type_builder(&column.name, physical).with_logical_type(logical);
    builder.with_repetition(Repetition::OPTIONAL).build().map(Arc::new)
}

fn write_cells(
    cells: &mut dyn Iterator<Item = Result<Cell>>,
    kind: Kind,
    to: &mut SerializedColumnWriter<'_>,
) -> Result<()> {
    match kind {
        Kind::Bool => write_typed::<BoolType>(cells, to.typed(), |text| {
            text.to_ascii_lowercase().parse().ok()
        }),
        Kind::Integer => write_typed::<Int64Type>(cells, to.typed(), |text| text.parse().ok()),
        Kind::Float => write_typed::<DoubleType>(cells, to.typed(), |text| text.parse().ok()),
        Kind::Empty | Kind::Text => {
            write_typed::<ByteArrayType>(cells, to.typed(), |text| Some(text.into()))
        }
    }
}

fn write_typed<T: DataType>(
    cells: &mut dyn Iterator<Item = Result<Cell>>,
    to: &mut ColumnWriterImpl<'_, T>,
    parse: fn(&str) -> Option<T::T>,
) -> Result<()> {
    let (mut values, mut levels, mut held) = (Vec::new(), Vec::new(), 0);
    let mut cells = cells.peekable();
    while let Some(cell) = cells.next().transpose()? {
        let value = if cell == Cell::Null { None } else { parse(cell.text()) };
        levels.push(i16::from(value.is_some()));
        values.extend(value);
        held += cell.text().len();
        if levels.len() == BATCH || held >= PAGE_BYTES || cells.peek().is_none() {
            to.write_batch(&values, Some(&levels), None)?;
            values.clear();
            levels.clear();
            held = 0;
        }
    }
    Ok(())
}
