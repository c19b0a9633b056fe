//! Attention, a block of positions at a time, with a running softmax.
//!
//! A *unit* is one tile of rows against one block. A call to MLX always has the same number of units,
//! of the same shape, so its kernels never change: few tiles take many blocks at once, and many tiles
//! take few. Everything between the calls is a maximum, or works an element at a time.

pub mod page;
mod tile;

use std::cmp::Reverse;
use std::collections::HashMap;

use mlx_rs::ops::select;
use mlx_rs::{Array, Dtype};

use super::ops::{Ops, dims, join};
use super::queue::Queue;
use super::rows::Rows;
use super::{Mlx, Tiling};
use crate::mlx::error::Result;
use crate::{AttentionShape, KvType, PAGE_SLOTS, PageRef, Span};
use page::{Page, slot_words, stored_heads};
use tile::{BLOCK, Tile};

/// A head's greatest score so far, and its sum of weights.
const STATE_VALUES: usize = 2;

/// The shape of every call, for one model.
#[derive(Clone, Copy)]
pub struct Grid {
    shape: AttentionShape,
    /// The rows of a tile, and the queries that they have for one head of keys.
    rows: usize,
    queries: usize,
    /// A power of two.
    units: usize,
    /// What a unit allocates, beside a copy of its pages.
    unit_bytes: usize,
}

/// The softmax so far of some tiles, by tile, head of keys and query.
struct Softmax {
    greatest: Array,
    /// The weighted sums of the values, and last the sum of the weights.
    sums: Array,
}

impl Grid {
    pub fn new(shape: AttentionShape, tiling: Tiling) -> Self {
        let group = shape.heads / shape.kv_heads;
        let rows = (tiling.queries / group).max(1);
        let queries = rows * group;
        let decoding = if shape.kv_type == KvType::Q8 { 6 } else { 3 };
        let slot = decoding * stored_heads(shape) * shape.head_dim.next_multiple_of(32)
            + 2 * shape.latent.unwrap_or(0);
        let query = 6 * BLOCK + 4 * (shape.value_dim() + 1);
        let unit_bytes = 4 * (BLOCK * slot + shape.kv_heads * queries * query);
        let units = 1 << (tiling.step_bytes / unit_bytes).clamp(1, tiling.most_units).ilog2();
        Self { shape, rows, queries, units, unit_bytes }
    }

    /// What a call allocates, beside a copy of its pages.
    pub fn call_bytes(self) -> usize {
        self.units * self.unit_bytes
    }

    pub fn attend(
        self,
        queue: &mut Queue,
        q: &Rows,
        sinks: Option<&Rows>,
        spans: &[Span<'_, Mlx>],
        [state, out]: [&mut Rows; 2],
    ) -> Result<()> {
        let shape = self.shape;
        spans.iter().for_each(|span| span.check(shape));
        state.begin(queue, [q.rows, shape.heads * STATE_VALUES], 0)?;
        out.begin(queue, [q.rows, shape.heads * shape.value_dim()], 0)?;
        for mut round in tile::divide(spans, shape.window, self.rows) {
            // Tiles that go together should finish together.
            round.sort_by_key(|tile| Reverse(tile.blocks.len()));
            let mut rest = &round[..];
            while !rest.is_empty() {
                let tiles;
                (tiles, rest) = rest.split_at(1 << rest.len().min(self.units).ilog2());
                self.attend_tiles(queue, q, sinks, spans, tiles, [state, out])?;
            }
        }
        Ok(())
    }

    fn attend_tiles(
        self,
        queue: &mut Queue,
        q: &Rows,
        sinks: Option<&Rows>,
        spans: &[Span<'_, Mlx>],
        tiles: &[Tile],
        [state, out]: [&mut Rows; 2],
    ) -> Result<()> {
        let (abreast, dim) = (self.units / tiles.len(), self.shape.value_dim());
        let head_bytes = 4 * self.rows * self.shape.heads;
        let state_bytes = tiles.len() * head_bytes * (dim + STATE_VALUES);
        queue.reserve(2 * self.units * head_bytes * self.shape.head_dim + 4 * state_bytes)?;
        // A tile that is not full repeats its first row, which then sees nothing.
        let rows = tiles
            .iter()
            .flat_map(|tile| (0..self.rows).map(|at| tile.rows.get(at).unwrap_or(&tile.rows[0]).0));
        let rows = Vec::from_iter(rows);
        let flags = |flag: fn(&Tile) -> bool| {
            Array::from_iter(tiles.iter().map(flag), &dims(&[tiles.len(), 1, 1, 1]))
        };
        let (opens, zero) = (flags(|tile| tile.opens), Array::from_f32(0.0));
        let (queries, so_far) =
            (self.gather(q, &rows.repeat(abreast))?, self.gather(state, &rows)?);
        let sums = join(&[self.gather(out, &rows)?, so_far.cut(3, 1..2)?], 3)?;
        // A sink is a first score, with a weight of one and no value.
        let first_score = match sinks {
            Some(sinks) => self.gather(sinks, &vec![0; rows.len()])?,
            None => Array::from_f32(f32::MIN),
        };
        let first_sums = (0..=dim).map(|at| f32::from(at == dim && sinks.is_some()));
        let first_sums = Array::from_iter(first_sums, &dims(&[dim + 1]));
        let mut softmax = Softmax {
            greatest: select(&opens, first_score, so_far.cut(3, 0..1)?)?,
            sums: queue.compute(select(&opens, first_sums, sums)?),
        };

        let longest = tiles[0].blocks.len();
        for done in (0..longest).step_by(abreast) {
            let (pages, slots, is_seen) = self.locate(spans, tiles, done)?;
            queue.reserve(self.call_bytes() + pages.len() * Page::len(self.shape))?;
            let kv = page::decode(self.shape, &join(&pages, 0)?.pick(&slots)?, slots.len())?;
            let blocks = abreast.min(longest - done);
            let Softmax { greatest, sums } =
                self.advance(softmax, &queries, &kv, is_seen, blocks)?;
            softmax = Softmax { greatest: queue.compute(greatest), sums: queue.compute(sums) };
        }

        queue.reserve(out.bytes() + state.bytes() + 6 * state_bytes)?;
        let (sums, totals) = (softmax.sums.cut(3, 0..dim)?, softmax.sums.cut(3, dim..dim + 1)?);
        // An unseen slot may have changed the sign of a zero, which adding zero undoes.
        let sums = select(flags(|tile| tile.closes), sums.divide(&totals)?.add(zero)?, sums)?;
        self.scatter(queue, tiles, &sums, out)?;
        self.scatter(queue, tiles, &join(&[softmax.greatest, totals], 3)?, state)
    }

    /// Whole tiles of rows, by tile, head of keys, query and dimension.
    fn gather(self, x: &Rows, rows: &[usize]) -> Result<Array> {
        let AttentionShape { heads, kv_heads, .. } = self.shape;
        let tiles = rows.len() / self.rows;
        let by_row =
            x.values.pick(rows)?.shaped(&[tiles, self.rows, kv_heads, x.cols / kv_heads])?;
        let by_head = by_row.swap_axes(1, 2)?.contiguous()?;
        by_head.shaped(&[tiles, kv_heads, self.queries, x.cols / heads])
    }

    /// Undoes [`Grid::gather`], for the rows that are real.
    fn scatter(
        self,
        queue: &mut Queue,
        tiles: &[Tile],
        values: &Array,
        x: &mut Rows,
    ) -> Result<()> {
        let kv_heads = self.shape.kv_heads;
        let by_head = values.shaped(&[tiles.len(), kv_heads, self.rows, x.cols / kv_heads])?;
        let by_row = by_head.swap_axes(1, 2)?.shaped(&[tiles.len() * self.rows, x.cols])?;
        let real = tiles.iter().enumerate().flat_map(|(index, tile)| {
            (index * self.rows..).zip(tile.rows.iter().map(|&(row, _)| row))
        });
        let (places, rows): (Vec<_>, Vec<_>) = real.unzip();
        x.set(queue, x.values.put(&rows, &by_row.pick(&places)?)?)
    }

    /// For the call that follows `done` blocks of each tile: the pages that it reads, where among
    /// them each unit's positions are, and which of those each row sees.
    fn locate(
        self,
        spans: &[Span<'_, Mlx>],
        tiles: &[Tile],
        done: usize,
    ) -> Result<(Vec<Array>, Vec<usize>, Array)> {
        // A position that no row sees gets the zeros of the first page.
        let (mut pages, mut places) = (vec![Page::new(Page::len(self.shape))?.0], HashMap::new());
        let mut slots = vec![0; self.units * BLOCK];
        let mut is_seen = vec![false; self.units * self.rows * BLOCK];
        for (unit, slots) in slots.chunks_mut(BLOCK).enumerate() {
            let tile = &tiles[unit % tiles.len()];
            let Some(block) = tile.blocks.clone().nth(done + unit / tiles.len()) else { continue };
            let (span, positions) = (&spans[tile.span], block * BLOCK..(block + 1) * BLOCK);
            for (position, place) in positions.clone().zip(slots) {
                let Some(slot) = tile.slot(position) else { continue };
                let page = slot / PAGE_SLOTS - span.first_page;
                let index = *places.entry((tile.span, page)).or_insert(pages.len());
                if index == pages.len() {
                    pages.push(self.words(span.pages[page])?);
                }
                *place = index * PAGE_SLOTS + slot % PAGE_SLOTS;
            }
            let masks = is_seen[unit * self.rows * BLOCK..].chunks_mut(BLOCK);
            for ((_, seen), mask) in tile.rows.iter().zip(masks) {
                mask.iter_mut().zip(positions.clone()).for_each(|(m, at)| *m = seen.contains(&at));
            }
        }
        let shape = dims(&[self.units, 1, self.rows, 1, BLOCK]);
        Ok((pages, slots, Array::from_slice(&is_seen, &shape)))
    }

    fn words(self, page: PageRef<'_, Mlx>) -> Result<Array> {
        match page {
            PageRef::Held(page) => Ok(page.0.clone()),
            PageRef::Read { buffer, start } => {
                let words = buffer.view(start..start + Page::len(self.shape), Dtype::Uint16)?;
                words.shaped(&[PAGE_SLOTS, slot_words(self.shape)])
            }
        }
    }

    /// Takes each tile's softmax through its next `blocks`, whose slots are `kv`.
    fn advance(
        self,
        Softmax { greatest, mut sums }: Softmax,
        queries: &Array,
        kv: &Array,
        is_seen: Array,
        blocks: usize,
    ) -> Result<Softmax> {
        let Self { shape, units, rows, .. } = self;
        let (kv_heads, tiles) = (shape.kv_heads, greatest.size() / shape.heads / rows);
        let abreast = units / tiles;
        let by_unit = |width| [units, kv_heads, self.queries, width];
        let by_block = |width| [abreast, tiles, kv_heads, self.queries, width];

        let kv =
            kv.shaped(&[units, BLOCK, stored_heads(shape), shape.head_dim])?.swap_axes(1, 2)?;
        let keys = kv.cut(1, 0..kv_heads)?;
        let values = match shape.latent {
            None => kv.cut(1, kv_heads..2 * kv_heads)?,
            Some(dim) => {
                let values = keys.cut(3, 0..dim)?;
                select(values.is_nan()?, Array::from_f32(0.0), values)?
            }
        };
        let scores =
            queries.matmul(keys.swap_axes(2, 3)?)?.multiply(Array::from_f32(shape.scale))?;
        let scores = scores.shaped(&[units, kv_heads, rows, self.queries / rows, BLOCK])?;
        let scores = select(is_seen, scores, Array::from_f32(f32::NEG_INFINITY))?;
        let scores = scores.shaped(&by_block(BLOCK))?;

        let running = join(&[greatest.expand_dims(0)?, scores.max_axis(4, true)?], 0)?;
        let running = running.cummax(0, false, true)?;
        let (before, after) = (running.cut(0, 0..abreast)?, running.cut(0, 1..abreast + 1)?);
        // Exactly one, so that a block which a row does not see changes nothing.
        let decays = before.subtract(&after)?.exp()?;
        let decays = select(before.eq(&after)?, Array::from_f32(1.0), decays)?;
        let weights = scores.subtract(&after)?.exp()?.shaped(&by_unit(BLOCK))?;
        let parts = join(&[weights.matmul(values)?, weights.sum_axis(3, true)?], 3)?;
        let parts = parts.shaped(&by_block(shape.value_dim() + 1))?;
        for block in 0..blocks {
            let [decay, part] = [&decays, &parts].map(|all| all.cut(0, block..block + 1));
            sums = sums.multiply(decay?)?.add(part?)?;
        }
        let by_tile = |width| [tiles, kv_heads, self.queries, width];
        Ok(Softmax {
            greatest: after.cut(0, abreast - 1..abreast)?.shaped(&by_tile(1))?,
            sums: sums.shaped(&by_tile(shape.value_dim() + 1))?,
        })
    }
}
