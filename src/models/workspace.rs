//! The activations of a pass, and what they cost.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::dry_run::Trace;
use super::layers::Experts;
use super::loader::Parts;
use super::mixture::{EARLY_EXPERTS, EARLY_ROWS, ExpertRows};
use super::ngram::{Lookup, StoredTable};
use super::pass::{BUFFERS, Buffer, EXPERT, LOGITS, RESIDUAL};
use super::tiles::{HeldBands, Tiling, all_rows};
use queuellm_backend::{Backend, SOFTMAX_STATE};
use queuellm_base::error::Result;
use queuellm_base::memory::Region;
use queuellm_cache::{SparseScratch, SparseSizes};

const BATCH_ROW_BYTES: usize = 128;

/// How many rows a pass may have, and how many of them may want logits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Capacity {
    pub rows: usize,
    pub logit_rows: usize,
}

impl Capacity {
    /// The least capacity that holds both.
    pub fn union(self, other: Self) -> Self {
        Self { rows: self.rows.max(other.rows), logit_rows: self.logit_rows.max(other.logit_rows) }
    }

    /// With `count` more rows that want logits.
    pub fn plus(self, count: usize) -> Self {
        Self { rows: self.rows + count, logit_rows: self.logit_rows + count }
    }
}

/// The values in one row of each activation, as a dry run found them.
#[derive(Debug, Clone, Copy)]
pub struct Widths {
    buffers: [usize; BUFFERS],
    /// Of the buffers that a pass in tiles holds for all its rows.
    of_all_rows: [usize; BUFFERS],
    /// Of those that a group of routed experts fills, and the most experts that a row chooses.
    routed: [usize; BUFFERS],
    used: usize,
    pub(crate) tiling: Tiling,
    /// The widest input to any product.
    operand: usize,
    softmax: usize,
    sparse: SparseSizes,
    /// The widest table of rotary angles, and how many tables there are.
    angles: usize,
    rope_tables: usize,
    /// On the host: a router's choices, and its scores.
    routes: usize,
    scores: usize,
    /// On the host too: the widest row of n-gram values, and what all tables' rows take as stored.
    ngrams: usize,
    lookups: usize,
}

impl Widths {
    pub(crate) fn of(trace: &Trace, parts: &Parts, tiling: Tiling) -> Self {
        /// An expert's id and weight, in lists that grow by doubling.
        const ROUTE_VALUES: usize = 8;
        let routes = |experts: &Rc<Experts>| {
            (experts.config.used + usize::from(experts.shared_gate.is_some())) * ROUTE_VALUES
        };
        let routers = || parts.mixtures.iter().map(|experts| experts.config);
        Self {
            buffers: trace.widest,
            of_all_rows: trace.widest_of_all_rows,
            routed: trace.widest_routed,
            used: routers().map(|router| router.used).fold(0, usize::max),
            tiling,
            operand: trace.operand,
            softmax: trace.attention().map(|shape| shape.heads * SOFTMAX_STATE).fold(0, usize::max),
            sparse: trace.sparse,
            angles: parts.ropes.iter().map(|rope| rope.dims).fold(0, usize::max),
            rope_tables: parts.ropes.len(),
            routes: parts.mixtures.iter().map(routes).fold(0, usize::max),
            scores: routers().map(|router| router.count).fold(0, usize::max),
            ngrams: parts.tables.iter().map(StoredTable::width).fold(0, usize::max),
            lookups: parts.tables.iter().map(|table| table.lookup_bytes().div_ceil(4)).sum(),
        }
    }

    /// The memory of a [`Workspace`], with the batch that describes its rows.
    pub fn workspace_bytes(self, backend: &impl Backend, capacity: Capacity) -> u64 {
        self.bytes_in(backend, capacity, self.tile(backend, capacity))
    }

    /// How many of a pass's rows go through a layer together, and through the head. Tiles save
    /// activations, but the weights that they share must be held, so a narrow pass is left whole.
    fn tile(self, backend: &impl Backend, capacity: Capacity) -> Capacity {
        let Tiling { rows, logit_rows, .. } = self.tiling;
        if capacity.rows <= rows && capacity.logit_rows <= logit_rows {
            return capacity;
        }
        let tiles = [capacity.rows, rows.min(capacity.rows)].into_iter().flat_map(|rows| {
            let choices = [capacity.logit_rows, logit_rows.min(capacity.logit_rows)];
            choices.map(|logit_rows| Capacity { rows, logit_rows: logit_rows.min(rows) })
        });
        tiles.min_by_key(|&tile| self.bytes_in(backend, capacity, tile)).unwrap_or(capacity)
    }

    /// The most rows that several experts take together.
    fn group_rows<B: Backend>(self, tile: Capacity) -> usize {
        match B::GROUP_ROWS {
            0 => 0,
            most => (self.used * tile.rows).min(most.max(tile.rows)),
        }
    }

    fn bytes_in<B: Backend>(self, backend: &B, capacity: Capacity, tile: Capacity) -> u64 {
        let group_rows = self.group_rows::<B>(tile);
        let others = [
            self.softmax * tile.rows,
            (self.routes + self.lookups) * capacity.rows,
            self.staging() * tile.rows,
        ];
        let angles = self.angle_values(capacity, tile).flatten();
        let values = self.buffer_values(capacity, tile, group_rows).chain(others).chain(angles);
        values.filter(|&values| values > 0).map(|values| backend.rows_bytes(values)).sum::<u64>()
            + backend.operand_bytes(tile.rows.max(group_rows), self.operand)
            + self.sparse.scratch_bytes(backend, tile.rows)
            + self.sparse.list_bytes(tile.rows, capacity.rows)
            + (capacity.rows * BATCH_ROW_BYTES) as u64
            + self.tiling.held_bytes(capacity, tile)
    }

    /// What the host needs beside a workspace on a device: embeddings on their way there, and logits
    /// and routers' scores on their way back, in buffers that grow by doubling.
    pub fn host_bytes(self, backend: &impl Backend, capacity: Capacity) -> u64 {
        let (Self { routes, scores, .. }, tile) = (self, self.tile(backend, capacity));
        let values = [self.staging(), 2 * scores, 2 * scores].map(|width| width * tile.rows);
        let others =
            [(routes + self.lookups) * capacity.rows, self.buffers[LOGITS.0] * tile.logit_rows];
        values.into_iter().chain(others).map(|values| Region::footprint(4 * values)).sum::<u64>()
            + self.sparse.list_bytes(tile.rows, capacity.rows)
            + self.sparse.download_bytes(tile.rows)
            + (capacity.rows * BATCH_ROW_BYTES) as u64
            + self.tiling.held_bytes(capacity, tile)
    }

    /// The size of each of [`Workspace::buffers`].
    fn buffer_values(
        self,
        capacity: Capacity,
        tile: Capacity,
        group_rows: usize,
    ) -> impl Iterator<Item = usize> {
        let mut named: [usize; BUFFERS] = std::array::from_fn(|at| {
            (self.buffers[at] * tile.rows).max(self.routed[at] * group_rows)
        });
        named[LOGITS.0] = self.buffers[LOGITS.0] * tile.logit_rows;
        let early = self.buffers[EXPERT.0] * tile.rows.min(EARLY_ROWS);
        let of_all_rows = self.of_all_rows.map(|width| width * capacity.rows);
        let of_all_rows = of_all_rows.into_iter().filter(move |_| tile.rows < capacity.rows);
        named.into_iter().chain([early; EARLY_EXPERTS]).chain(of_all_rows)
    }

    /// For each table of rotary angles, the size of a tile's and, if that is not all, of every row's.
    fn angle_values(self, capacity: Capacity, tile: Capacity) -> impl Iterator<Item = [usize; 2]> {
        let rows = [tile.rows, if tile.rows < capacity.rows { capacity.rows } else { 0 }];
        std::iter::repeat_n(rows.map(|rows| rows * self.angles), self.rope_tables)
    }

    fn staging(self) -> usize {
        self.buffers[RESIDUAL.0].max(self.buffers[EXPERT.0]).max(self.angles).max(self.ngrams)
    }
}

pub struct Workspace<B: Backend> {
    /// The named buffers; then those for the results of experts computed before their turn; and then,
    /// if layers go in tiles, [`all_rows`] of the named ones.
    pub(crate) buffers: Vec<RefCell<B::Rows>>,
    pub(crate) capacity: Capacity,
    /// The most rows that go through a layer together, and through the head.
    pub(crate) tile_capacity: Capacity,
    /// The most that several experts take together.
    pub(crate) group_rows: usize,
    /// How many rows the pass has, and the named buffers.
    pub(crate) pass_rows: usize,
    pub(crate) rows: usize,
    /// Which of the pass's rows those are.
    pub(crate) tile: Range<usize>,
    /// The token of each of the pass's rows.
    pub(crate) tokens: Vec<u32>,
    /// The layer that is running, and what its router has made of the tiles so far.
    pub(crate) layer: usize,
    pub(crate) routes: Vec<ExpertRows>,
    pub(crate) held: HeldBands<B>,
    /// Attention's state between the spans of a context.
    pub(crate) softmax: B::Rows,
    pub(crate) sparse: SparseScratch<B>,
    /// For each table of rotary angles, those of each row's position.
    pub(crate) angles: Vec<B::Rows>,
    pub(crate) angles_of_all_rows: Vec<B::Rows>,
    pub(crate) operand: B::Operand,
    /// For each n-gram table, the rows that the pass needs.
    pub(crate) lookups: Vec<Lookup>,
    /// Host values on their way to the device.
    pub(crate) staging: Vec<f32>,
}

impl<B: Backend> Workspace<B> {
    pub fn new(backend: &B, widths: Widths, capacity: Capacity) -> Result<Self> {
        let tile = widths.tile(backend, capacity);
        let group_rows = widths.group_rows::<B>(tile);
        let buffers =
            widths.buffer_values(capacity, tile, group_rows).map(|values| backend.new_rows(values));
        let angles = |which: usize| -> Result<_> {
            let sizes = widths.angle_values(capacity, tile).map(|values| values[which]);
            sizes.map(|values| backend.new_rows(values)).collect()
        };
        Ok(Self {
            buffers: buffers.map(|rows| rows.map(RefCell::new)).collect::<Result<_>>()?,
            capacity,
            tile_capacity: tile,
            group_rows,
            pass_rows: 0,
            rows: 0,
            tile: 0..0,
            tokens: Vec::new(),
            layer: 0,
            routes: Vec::new(),
            held: HeldBands::default(),
            softmax: backend.new_rows(widths.softmax * tile.rows)?,
            sparse: SparseScratch::new(backend, widths.sparse, tile.rows)?,
            angles: angles(0)?,
            angles_of_all_rows: angles(1)?,
            operand: backend.new_operand(tile.rows.max(group_rows), widths.operand)?,
            lookups: Vec::new(),
            staging: Vec::with_capacity(widths.staging() * tile.rows),
        })
    }

    /// The most rows in a tile, if layers go in tiles.
    pub fn tile_rows(&self) -> Option<usize> {
        (self.tile_capacity.rows < self.capacity.rows).then_some(self.tile_capacity.rows)
    }

    /// The most rows whose logits it holds at once.
    pub fn logit_rows(&self) -> usize {
        self.tile_capacity.logit_rows
    }

    /// Where the residual of every row is between layers.
    pub(crate) fn residual(&self) -> Buffer {
        self.between_layers(RESIDUAL)
    }

    /// The same for any buffer that lasts from layer to layer.
    pub(crate) fn between_layers(&self, buffer: Buffer) -> Buffer {
        if self.tile_rows().is_some() { all_rows(buffer) } else { buffer }
    }
}
