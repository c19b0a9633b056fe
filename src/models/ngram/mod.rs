//! N-gram tables. The rows that a pass needs depend only on its tokens, so they are asked for before
//! its first layer, and waited for by the layer that uses them.

mod hash;

use std::ops::Range;
use std::sync::Arc;

pub use self::hash::NgramHash;
use super::Batch;
use queuellm_backend::blocks;
use queuellm_base::error::{Result, bad_input};
use queuellm_formats::{FileOffset, Tensor};
use queuellm_io::{Extent, LoadStats, Table, TableRows, WeightFiles};

/// A table as a checkpoint holds it.
#[derive(Clone)]
pub struct StoredTable {
    /// They are equally wide, and every head's range lies within their rows.
    pub shards: Vec<Tensor>,
    pub hash: NgramHash,
    /// Where the file has the multipliers, the heads' starts and their sizes, as 64-bit integers. Those
    /// then replace the ones in `hash`.
    pub constants: [Option<FileOffset>; 3],
}

impl StoredTable {
    /// The values that a token gets: each head's row in turn.
    pub fn width(&self) -> usize {
        self.hash.heads.len() * self.shards[0].cols
    }

    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.bytes()).sum()
    }

    /// The memory of a [`Lookup`], for each row of a pass.
    pub fn lookup_bytes(&self) -> usize {
        self.hash.heads.len() * (Table::requested_row_bytes(&self.shards) + size_of::<usize>())
    }

    pub fn open(&self, files: &Arc<WeightFiles>) -> Result<NgramTable> {
        let read = |place: Option<FileOffset>, derived: Vec<i64>| match place {
            None => Ok(derived),
            Some(FileOffset { file, offset }) => files
                .read_now(Extent { file, offset, len: 8 * derived.len() }, |bytes| {
                    bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect()
                }),
        };
        let ([multipliers, starts, sizes], heads) = (self.constants, self.hash.heads.iter());
        let multipliers = read(multipliers, self.hash.multipliers.clone())?;
        let starts = read(starts, heads.clone().map(|head| head.start as i64).collect())?;
        let sizes = read(sizes, heads.map(|head| head.len() as i64).collect())?;
        let rows = self.shards.iter().map(|shard| shard.rows).sum();
        let heads = NgramHash::ranges(&starts, &sizes, rows).ok_or_else(|| {
            bad_input!("the model's n-gram heads do not lie within the {rows} rows of their table")
        })?;
        Ok(NgramTable {
            hash: NgramHash { multipliers, heads, ..self.hash.clone() },
            width: self.width(),
            table: Table::open(&self.shards, files)?,
        })
    }
}

pub struct NgramTable {
    hash: NgramHash,
    pub width: usize,
    table: Arc<Table>,
}

impl NgramTable {
    /// Starts reading what a batch needs. A row of the table that is needed twice is read once.
    pub fn request(&self, batch: &Batch) -> Result<Lookup> {
        let heads = self.hash.heads.len();
        let mut places = Vec::with_capacity(batch.tokens.len() * heads);
        for (sequence, segment) in batch.segments.iter().enumerate() {
            for row in segment.rows.clone() {
                places.extend(self.hash.rows(batch.tokens[row], batch.ancestors(sequence, row)));
            }
        }
        let mut distinct = places.clone();
        distinct.sort_unstable();
        distinct.dedup();
        places.iter_mut().for_each(|it| *it = distinct.partition_point(|other| other < it));
        Ok(Lookup { places, heads, width: self.width, rows: self.table.request(distinct)? })
    }
}

/// One table's rows for a pass.
pub struct Lookup {
    /// For each head of each row of the pass, its row's place among `rows`.
    places: Vec<usize>,
    heads: usize,
    width: usize,
    rows: TableRows,
}

impl Lookup {
    /// Fills `out` with the values of some rows of the pass, once they have been read.
    pub fn fill(&self, rows: Range<usize>, out: &mut Vec<f32>) -> Result<LoadStats> {
        let reads = self.rows.wait()?;
        out.resize(rows.len() * self.width, 0.0);
        let places = &self.places[rows.start * self.heads..rows.end * self.heads];
        for (&place, out) in places.iter().zip(out.chunks_mut(self.width / self.heads)) {
            self.rows.visit(place, |shard, parts| {
                blocks::dequantize_parts(shard.ty, parts, shard.factors.multiplier, out);
            });
        }
        Ok(reads)
    }

    /// Goes on with only these rows of the pass, which ascend.
    pub fn keep_rows(&mut self, rows: &[usize]) {
        for (to, from) in rows.iter().enumerate() {
            self.places.copy_within(from * self.heads..(from + 1) * self.heads, to * self.heads);
        }
        self.places.truncate(rows.len() * self.heads);
    }
}
