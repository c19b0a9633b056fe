//! Products with quantised weights.
//!
//! Weights are unpacked a row to a lane, so nothing is summed across lanes. A few rows of
//! activations meet each group while it is still in registers. For more, a panel of weights is
//! stored once and meets them all. Either way [`Scheme`] does the same arithmetic in the same order.

use std::ops::Range;

use super::factors::Table;
use super::panel::{Kernels, Panel, TILE_VECTORS, Unpackers, few_rows, tile_rows};
use super::scheme::{PANEL, Scheme};
use super::unpack::{Prefetcher, StoredPanel};
use super::{Product, Split, affine, decoder};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::storage::{Plain, Storage};
use queuellm_formats::WeightType;

/// Rows of activations that share the unpacking of a panel.
const BLOCK_ROWS: usize = 192;
/// The most bytes that a panel's columns take in a row.
const PANEL_BYTES: usize = WeightType::Q8_0.row_bytes(PANEL);

/// The start of a thread's scratch memory, when it stores panels.
#[derive(Clone, Copy)]
#[repr(C)]
struct Unpacking<S: Simd> {
    panels: [Panel<S>; TILE_VECTORS],
    scratch: decoder::Scratch<S>,
}

// SAFETY: nothing but vectors, which are all of one size.
unsafe impl<S: Simd> Plain for Unpacking<S> {}

struct Blocks<'a, S: Simd> {
    s: S,
    product: &'a Product<'a>,
    kernels: Kernels<S>,
    panel_bytes: usize,
    /// The steps of [`Prefetcher`] in unpacking one vector of rows, and in multiplying one tile.
    unpack_steps: usize,
    tile_steps: usize,
}

pub(super) fn run<S: Simd>(s: S, pool: &Pool, product: &Product) {
    let Product { ty, x, .. } = *product;
    let scheme = Scheme::of(ty);
    let kernels = Kernels::of(ty);
    let unpackers = kernels.unpackers;
    let blocks = Blocks {
        s,
        product,
        kernels,
        panel_bytes: ty.row_bytes(PANEL),
        unpack_steps: match unpackers {
            Some(_) => Prefetcher::steps_in(ty, x.cols),
            None => decoder::steps_in(ty, x.cols),
        },
        tile_steps: x.cols / scheme.group,
    };
    if let Some(unpackers) = unpackers.filter(|_| x.rows <= few_rows::<S>()) {
        product.each_block(pool, x.rows, S::LANES, |rows, weights, scratch| {
            blocks.few(unpackers, rows, weights, scratch);
        });
    } else {
        product.each_block(pool, BLOCK_ROWS, TILE_VECTORS * S::LANES, |rows, weights, scratch| {
            blocks.many(rows, weights, scratch);
        });
    }
}

impl<S: Simd> Blocks<'_, S> {
    fn few(
        &self,
        unpackers: Unpackers<S>,
        rows: Range<usize>,
        weights: Range<usize>,
        scratch: &mut Storage,
    ) {
        let (s, x) = (self.s, self.product.x);
        let totals = scratch.get_mut(0..rows.len());
        totals.fill([s.splat(0.0)]);
        let ahead = &mut self.ahead(&weights, self.unpack_steps);
        let table = &mut Table::new(s);
        for index in 0..x.cols.div_ceil(PANEL) {
            self.with_stored(weights.start, index, table, |stored| {
                (unpackers.few)(s, stored, x.strips(index, rows.clone()), totals, ahead);
            });
        }
        self.write(rows, weights, totals);
    }

    fn many(&self, rows: Range<usize>, weights: Range<usize>, scratch: &mut Storage) {
        let (s, x) = (self.s, self.product.x);
        let (Unpacking { panels, scratch }, totals) = scratch.split::<Unpacking<S>, _>(rows.len());
        totals.fill([s.splat(0.0); TILE_VECTORS]);
        let tiles = Split::new(0..rows.len(), tile_rows::<S>());
        let steps = TILE_VECTORS * self.unpack_steps + tiles.parts * self.tile_steps;
        let ahead = &mut self.ahead(&weights, steps);
        let mut tables = [Table::new(s); TILE_VECTORS];
        for index in 0..x.cols.div_ceil(PANEL) {
            let vectors = panels.iter_mut().zip(&mut tables);
            for ((panel, table), first) in vectors.zip(weights.clone().step_by(S::LANES)) {
                match self.kernels.unpackers {
                    Some(Unpackers { store, .. }) => {
                        self.with_stored(first, index, table, |stored| {
                            store(s, stored, panel, ahead)
                        });
                    }
                    None => decoder::store(s, self.product, first, index, panel, scratch, ahead),
                }
            }
            let (cols, strips) = (PANEL.min(x.cols - index * PANEL), x.strips(index, rows.clone()));
            for tile in (0..tiles.parts).map(|tile| tiles.part(tile)) {
                (self.kernels.tile)(
                    s,
                    panels,
                    cols,
                    &strips[tile.clone()],
                    &mut totals[tile],
                    ahead,
                );
            }
        }
        self.write(rows, weights, totals);
    }

    /// Has the next block's weights arrive evenly through this block's `steps`.
    fn ahead(&self, block: &Range<usize>, steps: usize) -> Prefetcher {
        let Product { weights, row_bytes, .. } = *self.product;
        Prefetcher::new::<S>(
            weights[block.end * row_bytes..].as_ptr(),
            block.len() * row_bytes,
            steps,
        )
    }

    /// Hands `read` a panel of the rows from `first` on, with zeros in lanes beyond the band's end.
    #[inline(always)]
    fn with_stored(
        &self,
        first: usize,
        index: usize,
        table: &mut Table<S>,
        read: impl FnOnce(StoredPanel<S>),
    ) {
        let Product { x, ty, weights, row_bytes, weight_rows, .. } = *self.product;
        let cols = PANEL.min(x.cols - index * PANEL);
        let rows = &weights[first * row_bytes + index * self.panel_bytes..];
        let factors = table.panel(self.s, self.product, first, index);
        // Kernels read pairs of 4-bit groups, which may be one more than the last row has.
        let is_whole = first + S::LANES + usize::from(!cols.is_multiple_of(64)) <= weight_rows;
        if is_whole && !affine::is_odd(ty) {
            return read(StoredPanel { rows, stride: row_bytes, cols, factors });
        }
        let (mut padded, bytes) = ([[0; PANEL_BYTES]; MAX_LANES], ty.row_bytes(cols));
        for (padded, row) in padded.iter_mut().zip(rows.chunks(row_bytes)) {
            match affine::is_odd(ty) {
                true => affine::widen(ty, &row[..bytes], padded),
                false => padded[..bytes].copy_from_slice(&row[..bytes]),
            }
        }
        read(StoredPanel { rows: padded.as_flattened(), stride: PANEL_BYTES, cols, factors });
    }

    fn write<const VECTORS: usize>(
        &self,
        rows: Range<usize>,
        weights: Range<usize>,
        totals: &[[S::Floats; VECTORS]],
    ) {
        self.s.enter(
            #[inline(always)]
            || {
                for (row, totals) in rows.zip(totals) {
                    // SAFETY: this is the block's own part.
                    let out = unsafe { self.product.out(row, weights.clone()) };
                    for (out, total) in out.chunks_mut(S::LANES).zip(totals) {
                        self.s.store_some(*total, out);
                    }
                }
            },
        );
    }
}
