//! A table too large for bands, of which a pass reads a few scattered rows through the disk queues.
//! Nothing here grows with the table.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::copies::Route;
use super::queue::MOST_READS;
use super::{
    Extent, LoadStats, Priority, READER_STACK_BYTES, ReadRequest, ReaderThreads, WeightFiles,
};
use queuellm_base::disk::ALIGNMENT;
use queuellm_base::error::{Error, Result};
use queuellm_base::memory::Region;
use queuellm_formats::Tensor;

/// A table's rows are those of its shards, one after another.
pub struct Table {
    shards: Vec<Shard>,
    /// The most that a row of any shard takes, with its scales and biases.
    row_bytes: usize,
    files: Arc<WeightFiles>,
    _threads: ReaderThreads,
}

struct Shard {
    first_row: usize,
    tensor: Tensor,
    /// The scales and the biases, if all rows share them. That spares each row a read.
    factors: Option<[Vec<u8>; 2]>,
}

/// Where a row's codes, scales and biases lie. One that its type lacks is empty.
fn extents(tensor: Tensor, row: usize) -> [Extent; 3] {
    let parts = tensor.slice(row..row + 1).parts();
    parts.map(|(place, len)| Extent { file: place.file, offset: place.offset, len })
}

impl Table {
    pub fn row_bytes(shards: &[Tensor]) -> usize {
        shards.iter().map(|shard| shard.slice(0..1).bytes() as usize).fold(0, usize::max)
    }

    /// The memory of an open table, without the rows that have been asked for.
    pub fn fixed_bytes(shards: &[Tensor]) -> u64 {
        let row_bytes = Self::row_bytes(shards);
        let reader = READER_STACK_BYTES as u64 + Region::footprint(buffer_len(row_bytes));
        MOST_READS as u64 * reader + (shards.len() * (size_of::<Shard>() + row_bytes)) as u64
    }

    /// The memory that each row of a request takes.
    pub fn requested_row_bytes(shards: &[Tensor]) -> usize {
        Self::row_bytes(shards) + size_of::<usize>()
    }

    pub fn open(tensors: &[Tensor], files: &Arc<WeightFiles>) -> Result<Arc<Self>> {
        let (mut shards, mut first_row) = (Vec::with_capacity(tensors.len()), 0);
        for &tensor in tensors {
            let [_, scales, biases] = extents(tensor, 0);
            let read = |extent: Extent| match extent.len {
                0 => Ok(Vec::new()),
                _ => files.read_now(extent, <[u8]>::to_vec),
            };
            let is_shared = scales.len == tensor.parts()[1].1;
            let factors = if is_shared { Some([read(scales)?, read(biases)?]) } else { None };
            shards.push(Shard { first_row, tensor, factors });
            first_row += tensor.rows;
        }
        let _threads = files.queues().add_threads(MOST_READS)?;
        let (row_bytes, files) = (Self::row_bytes(tensors), Arc::clone(files));
        Ok(Arc::new(Self { shards, row_bytes, files, _threads }))
    }

    /// Starts reading these rows, in this order.
    pub fn request(self: &Arc<Self>, rows: Vec<usize>) -> Result<TableRows> {
        let bytes = Some(Region::new(rows.len().max(1) * self.row_bytes)?);
        let state =
            State { bytes, started: 0, finished: 0, error: None, stats: LoadStats::default() };
        let request =
            Request { table: Arc::clone(self), rows, state: state.into(), done: Condvar::new() };
        let rows = TableRows(Arc::new(request));
        for _ in 0..MOST_READS.min(rows.0.rows.len()) {
            rows.0.read_next(Region::new(buffer_len(self.row_bytes))?);
        }
        Ok(rows)
    }

    /// A row's shard, and the parts of it that must be read.
    fn locate(&self, row: usize) -> (&Shard, [Extent; 3]) {
        let shard = &self.shards[self.shards.partition_point(|shard| shard.first_row <= row) - 1];
        let mut extents = extents(shard.tensor, row - shard.first_row);
        if shard.factors.is_some() {
            (extents[1].len, extents[2].len) = (0, 0);
        }
        (shard, extents)
    }
}

/// Holds any part of a row, wherever in a block it begins.
fn buffer_len(row_bytes: usize) -> usize {
    row_bytes.next_multiple_of(ALIGNMENT) + ALIGNMENT
}

struct Request {
    table: Arc<Table>,
    rows: Vec<usize>,
    state: Mutex<State>,
    done: Condvar,
}

struct State {
    /// Each row's parts, one after another. Unset once nobody wants them.
    bytes: Option<Region>,
    /// How many rows' reads have been queued, and how many have succeeded.
    started: usize,
    finished: usize,
    error: Option<Error>,
    stats: LoadStats,
}

impl Request {
    /// Each read queues the next, so that a large request neither fills the queue nor holds up a band.
    fn read_next(self: &Arc<Self>, mut buffer: Region) {
        let mut state = self.state.lock();
        if state.started == self.rows.len() || state.bytes.is_none() || state.error.is_some() {
            return;
        }
        let index = state.started;
        state.started += 1;
        drop(state);

        let (files, (_, extents)) = (&self.table.files, self.table.locate(self.rows[index]));
        let present = move || extents.into_iter().filter(|extent| extent.len > 0);
        let bytes = present().map(Extent::buffer_len).sum();
        let Route { copy, disk } = files.route(extents[0].file, bytes);
        let (reader, follower) = (Arc::clone(self), Arc::clone(self));
        let read = move || {
            let mut place = index * reader.table.row_bytes;
            for extent in present() {
                reader.table.files.read_from(copy, extent, &mut buffer, true)?;
                if let Some(bytes) = &mut reader.state.lock().bytes {
                    bytes[place..][..extent.len]
                        .copy_from_slice(&buffer[extent.start()..][..extent.len]);
                }
                place += extent.len;
            }
            Ok(buffer)
        };
        let request = ReadRequest { disk, priority: Priority::Needed, bytes };
        files.queues().submit(request, read, move |outcome: Result<Region>, time| {
            let mut state = follower.state.lock();
            state.stats.count(bytes, Some(time));
            state.stats.table_bytes += bytes as u64;
            state.finished += usize::from(outcome.is_ok());
            let buffer = outcome.map_err(|error| state.error = Some(error));
            if buffer.is_err() || state.finished == follower.rows.len() {
                follower.done.notify_one();
            }
            drop(state);
            buffer.into_iter().for_each(|buffer| follower.read_next(buffer));
        });
    }
}

/// Rows that have been asked for. Dropping them frees their memory, and ends their reading.
pub struct TableRows(Arc<Request>);

impl TableRows {
    /// Waits for all of the rows. Returns what they have cost since the last call.
    pub fn wait(&self) -> Result<LoadStats> {
        let (mut state, began) = (self.0.state.lock(), Instant::now());
        while state.finished < self.0.rows.len() {
            if let Some(error) = &state.error {
                return Err(error.clone());
            }
            self.0.done.wait(&mut state);
            state.stats.stall = began.elapsed();
        }
        Ok(std::mem::take(&mut state.stats))
    }

    /// After [`TableRows::wait`], calls `visit` with the shard of the request's row at `index`, and
    /// with that row's codes, scales and biases.
    pub fn visit(&self, index: usize, visit: impl FnOnce(Tensor, [&[u8]; 3])) {
        let (Request { table, rows, .. }, state) = (&*self.0, self.0.state.lock());
        assert_eq!(state.finished, rows.len(), "the rows are still being read");
        let (shard, [codes, scales, biases]) = table.locate(rows[index]);
        let bytes =
            &state.bytes.as_ref().expect("they are held until dropped")[index * table.row_bytes..];
        let (codes, rest) = bytes.split_at(codes.len);
        let [scales, biases] = match &shard.factors {
            Some(shared) => shared.each_ref().map(Vec::as_slice),
            None => [&rest[..scales.len], &rest[scales.len..][..biases.len]],
        };
        visit(shard.tensor, [codes, scales, biases]);
    }
}

impl Drop for TableRows {
    fn drop(&mut self) {
        self.0.state.lock().bytes = None;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::IoChoice;
    use queuellm_formats::{Factors, FileOffset, Float, ScaleGrid, WeightType};

    const COLS: usize = 160;
    /// Three shards of so many rows make a table of 200 GB.
    const ROWS: usize = 300_000_000;

    /// Halves; codes with scales and biases for each row; and codes with one scale for all.
    fn shards() -> [Tensor; 3] {
        let whole = ScaleGrid::new(Float::BF16, ScaleGrid::WHOLE, ScaleGrid::WHOLE);
        let affine = WeightType::Affine { bits: 4, group: 32, factors: Float::F16 };
        let mut end = 13;
        [WeightType::F16, affine, WeightType::FP8(whole)].map(|ty| {
            let [offset, scales, biases] = ty.part_bytes(0, ROWS, COLS).map(|len| {
                end += len as u64;
                FileOffset { file: 0, offset: end - len as u64 }
            });
            let factors = Factors { scales, biases, ..Factors::default() };
            Tensor { file: 0, offset: offset.offset, ty, rows: ROWS, cols: COLS, factors }
        })
    }

    /// What the file holds at each place that the test fills.
    fn content(Extent { offset, len, .. }: Extent) -> Vec<u8> {
        (offset..).take(len).map(|at| (at % 251) as u8).collect()
    }

    #[test]
    fn scattered_rows_of_a_huge_table_take_a_block_or_two_for_each_part() {
        let rows =
            Vec::from_iter((0..3 * ROWS).step_by(ROWS / 20).chain([ROWS - 1, 3 * ROWS - 1, 12]));
        let extents = |row: usize| extents(shards()[row / ROWS], row % ROWS);
        let file = tempfile::NamedTempFile::new().unwrap();
        for extent in rows.iter().flat_map(|&row| extents(row)) {
            file.as_file().write_all_at(&content(extent), extent.offset).unwrap();
        }
        let files =
            Arc::new(WeightFiles::open(&[file.path().into()], IoChoice::Auto, None).unwrap());
        let table = Table::open(&shards(), &files).unwrap();
        assert!(Table::fixed_bytes(&shards()) < 2 << 20);

        let (before, read) = (files.bytes_read(), table.request(rows.clone()).unwrap());
        let bytes = read.wait().unwrap().read_bytes;
        assert_eq!(bytes, files.bytes_read() - before);
        // Twenty or so rows of each shard, which need one read, three and one.
        assert!((100..120).contains(&(bytes / ALIGNMENT as u64)), "{bytes}");
        for (index, &row) in rows.iter().enumerate() {
            read.visit(index, |shard, parts| {
                assert_eq!(shard, shards()[row / ROWS]);
                assert_eq!(parts.map(<[u8]>::to_vec), extents(row).map(content), "row {row}");
            });
        }
        assert_eq!(read.wait().unwrap().read_bytes, 0);

        drop(table.request(rows.clone()).unwrap());
        file.as_file().set_len(1 << 20).unwrap();
        let error = table.request(rows).unwrap().wait().unwrap_err();
        assert!(matches!(error, Error::Storage(_)) && files.fault().is_some(), "{error}");
    }
}
