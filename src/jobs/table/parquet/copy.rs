//! A copy of a Parquet file in small pages, and the copying of columns.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes as Buffer;
use parquet::basic::{Compression, ConvertedType};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::column::writer::ColumnWriterImpl;
use parquet::data_type::{ByteArray, DataType, FixedLenByteArray};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::TypePtr;

use super::unreadable;
use crate::batch::storage::scratch_file;
use crate::table::Origin;
use queuellm_base::error;
use queuellm_base::memory::Bytes;

pub const PAGE_BYTES: usize = 64 << 10;
/// Shares of the budget: for one page of the input, for its footer, which grows as it is parsed, and
/// for a page of each column of the copy.
const PAGE_SHARE: u64 = 8;
const FOOTER_SHARE: u64 = 32;
const ROW_SHARE: u64 = 32;

/// It has one row group.
pub struct Copy {
    pub(super) reader: SerializedFileReader<File>,
}

/// A dictionary would keep a column's pages in memory until its end.
pub fn properties(page_bytes: usize, metadata: Option<Vec<KeyValue>>) -> Arc<WriterProperties> {
    let builder = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_data_page_size_limit(page_bytes)
        .set_key_value_metadata(metadata);
    Arc::new(builder.build())
}

impl Copy {
    pub fn of(origin: &Origin<'_>) -> error::Result<Self> {
        let source = open(origin).map_err(unreadable(origin))?;
        let schema = source.metadata().file_metadata().schema_descr();
        let names = schema.root_schema().get_fields().iter().map(|field| field.name());
        (origin.check_names)(&Vec::from_iter(names))?;
        let file = scratch_file(origin.folder)?;
        let reader = fill(&file, &source, origin).and_then(|()| SerializedFileReader::new(file));
        Ok(Self { reader: reader.map_err(unreadable(origin))? })
    }

    pub fn fields(&self) -> &[TypePtr] {
        self.reader.metadata().file_metadata().schema().get_fields()
    }

    /// The columns as they are stored: a struct has one for each of its members.
    pub fn leaves(&self) -> usize {
        self.reader.metadata().file_metadata().schema_descr().num_columns()
    }

    /// pandas keeps its index and its time zones here.
    pub fn metadata(&self) -> Option<Vec<KeyValue>> {
        self.reader.metadata().file_metadata().key_value_metadata().cloned()
    }

    /// Writes these rows of a leaf, which must be in order.
    pub fn write_leaf(
        &self,
        leaf: usize,
        rows: &mut dyn Iterator<Item = Result<u64>>,
        to: &mut SerializedColumnWriter<'_>,
    ) -> Result<()> {
        copy_rows(self.reader.get_row_group(0)?.get_column_reader(leaf)?, rows, to, PAGE_BYTES)
    }
}

fn open(origin: &Origin<'_>) -> Result<SerializedFileReader<Bounded>> {
    let (file, mut end) = (origin.file.try_clone()?, [0; 4]);
    file.read_exact_at(&mut end, file.len().saturating_sub(4))?;
    if end != *b"PAR1" {
        return Err(ParquetError::General("it does not end as Parquet does; is it whole?".into()));
    }
    file.read_exact_at(&mut end, file.len().saturating_sub(8))?;
    let footer = u32::from_le_bytes(end).into();
    check_size("its footer", footer, FOOTER_SHARE, origin.budget, "larger row groups")?;
    let source = SerializedFileReader::new(Bounded { file, budget: origin.budget })?;
    for column in source.metadata().row_groups().iter().flat_map(|group| group.columns()) {
        let lacking = match column.compression() {
            _ if column.column_descr().converted_type() == ConvertedType::INTERVAL => {
                "holds intervals; save it as text or as a number"
            }
            Compression::BROTLI(_) | Compression::LZO => {
                "is compressed with Brotli or LZO; save it with snappy, zstd, gzip or lz4"
            }
            Compression::ZSTD(_) if !cfg!(feature = "zstd") => {
                "is compressed with zstd, and this build lacks the feature `zstd`"
            }
            _ => continue,
        };
        return Err(ParquetError::General(format!("column {} {lacking}", column.column_path())));
    }
    Ok(source)
}

fn fill(file: &File, source: &SerializedFileReader<Bounded>, origin: &Origin<'_>) -> Result<()> {
    let about = source.metadata().file_metadata();
    let leaves = about.schema_descr().num_columns();
    let page_bytes = PAGE_BYTES.min(1 + (origin.budget / ROW_SHARE) as usize / leaves.max(1));
    // Arrow's own schema would lack the columns that are added.
    let kept =
        about.key_value_metadata().into_iter().flatten().filter(|it| it.key != "ARROW:schema");
    let properties = properties(page_bytes, Some(kept.cloned().collect()));
    let schema = about.schema_descr().root_schema_ptr();
    let mut writer = SerializedFileWriter::new(file, schema, properties)?;
    let mut group = writer.next_row_group()?;
    for leaf in 0..leaves {
        let Some(mut column) = group.next_column()? else { break };
        let mut left = origin.most_rows;
        for (index, about) in source.metadata().row_groups().iter().enumerate() {
            let rows = left.min(about.num_rows() as u64);
            left -= rows;
            let from = source.get_row_group(index)?.get_column_reader(leaf)?;
            copy_rows(from, &mut (0..rows).map(Ok), &mut column, page_bytes)?;
        }
        column.close()?;
    }
    group.close()?;
    writer.close().map(drop)
}

fn copy_rows(
    from: ColumnReader,
    rows: &mut dyn Iterator<Item = Result<u64>>,
    to: &mut SerializedColumnWriter<'_>,
    batch_bytes: usize,
) -> Result<()> {
    let job = (rows, batch_bytes);
    match from {
        ColumnReader::BoolColumnReader(from) => copy_typed(from, to.typed(), job, |_| 0),
        ColumnReader::Int32ColumnReader(from) => copy_typed(from, to.typed(), job, |_| 0),
        ColumnReader::Int64ColumnReader(from) => copy_typed(from, to.typed(), job, |_| 0),
        ColumnReader::Int96ColumnReader(from) => copy_typed(from, to.typed(), job, |_| 0),
        ColumnReader::FloatColumnReader(from) => copy_typed(from, to.typed(), job, |_| 0),
        ColumnReader::DoubleColumnReader(from) => copy_typed(from, to.typed(), job, |_| 0),
        ColumnReader::ByteArrayColumnReader(from) => {
            copy_typed(from, to.typed(), job, ByteArray::len)
        }
        ColumnReader::FixedLenByteArrayColumnReader(from) => {
            copy_typed(from, to.typed(), job, |value: &FixedLenByteArray| value.len())
        }
    }
}

/// `heap_bytes` gives what a value holds beside itself.
fn copy_typed<T: DataType>(
    mut from: ColumnReaderImpl<T>,
    to: &mut ColumnWriterImpl<'_, T>,
    (rows, batch_bytes): (&mut dyn Iterator<Item = Result<u64>>, usize),
    heap_bytes: fn(&T::T) -> usize,
) -> Result<()> {
    let (mut values, mut definitions, mut repetitions) = (Vec::new(), Vec::new(), Vec::new());
    let (mut next, mut held) = (0, 0);
    loop {
        let row = rows.next().transpose()?;
        // A value keeps its page in memory, so none is held while pages are skipped.
        if held > 0 && (row != Some(next) || held >= batch_bytes) {
            let [definition_levels, repetition_levels] = [&definitions, &repetitions]
                .map(|it: &Vec<i16>| (!it.is_empty()).then_some(&it[..]));
            to.write_batch(&values, definition_levels, repetition_levels)?;
            values.clear();
            definitions.clear();
            repetitions.clear();
            held = 0;
        }
        let Some(row) = row else { return Ok(()) };
        from.skip_records((row - next) as usize)?;
        let (records, count, levels) =
            from.read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
        if records == 0 {
            return Err(ParquetError::General("a column has fewer rows than the file".into()));
        }
        held += levels * (size_of::<T::T>() + 4);
        held += values[values.len() - count..].iter().map(heap_bytes).sum::<usize>();
        next = row + 1;
    }
}

fn check_size(what: &str, bytes: u64, share: u64, budget: u64, remedy: &str) -> Result<()> {
    if bytes <= budget / share {
        return Ok(());
    }
    let needed = (bytes * share).div_ceil(1 << 20);
    Err(ParquetError::General(format!(
        "{what} takes {}, which needs a --memory of {needed}MiB; or save it with {remedy}",
        Bytes(bytes)
    )))
}

/// Refuses a page that would break the budget, before the crate allocates it.
struct Bounded {
    file: File,
    budget: u64,
}

impl Length for Bounded {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for Bounded {
    type T = BufReader<File>;

    /// The crate reads each page's header through this.
    fn get_read(&self, start: u64) -> Result<Self::T> {
        let mut header = [0; 18];
        let length = self.file.read_at(&mut header, start)?;
        let bytes = page_bytes(&header[..length]).unwrap_or(0);
        check_size("one of its pages", bytes, PAGE_SHARE, self.budget, "smaller pages")?;
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Buffer> {
        self.file.get_bytes(start, length)
    }
}

/// A page's sizes, unpacked and packed, together. They are its header's second and third fields, each
/// of which Thrift writes as the byte 0x15 and a zigzag varint.
fn page_bytes(header: &[u8]) -> Option<u64> {
    let mut bytes = header.iter();
    let mut field = || {
        bytes.next().filter(|&&tag| tag == 0x15)?;
        let mut value = 0;
        for (shift, byte) in (0..35).step_by(7).zip(&mut bytes) {
            value |= u64::from(byte & 0x7F) << shift;
            if byte & 0x80 == 0 {
                return Some(value >> 1);
            }
        }
        None
    };
    field()?;
    Some(field()? + field()?)
}
