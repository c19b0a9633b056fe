//! Products with quantised weights.
//!
//! A panel of weights is unpacked once, a row to a lane, and then meets every row of activations.
//! A group's dot product is an exact integer, and the groups are scaled and added in column order,
//! so there are no sums across lanes, and one row takes the same path as a thousand.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::operand::{Form, Strip};
use super::unpack::{PANEL, Panel, Scheme};
use super::{Product, Split};
use crate::backend::cpu::pool::Pool;
use crate::backend::cpu::simd::{LINE, MAX_LANES, Simd, prefetch, with_count};
use crate::checkpoint::WeightType;

/// Vectors of weights in a tile.
const WIDE: usize = 2;
/// Rows of activations that share the unpacking of a panel.
const BLOCK_ROWS: usize = 192;
/// The most bytes that a panel's columns take in a row.
const PANEL_BYTES: usize = WeightType::Q8_0.row_bytes(PANEL);

/// Rows of activations in a tile.
const fn tile_rows<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 6 } else { 4 }
}

pub(super) fn run<S: Simd>(s: S, pool: &Pool, product: &Product) {
    let Form::Int8(scheme) = product.x.form else { unreachable!("the weights are quantised") };
    let block = match (scheme.block, scheme.group, scheme.zero) {
        (32, _, Some(_)) => block::<S, 32, 32, false>,
        (32, _, None) => block::<S, 32, 32, true>,
        (_, 32, Some(_)) => block::<S, PANEL, 32, false>,
        (_, 32, None) => block::<S, PANEL, 32, true>,
        _ => block::<S, PANEL, 16, false>,
    };
    product.each_block(pool, BLOCK_ROWS, WIDE * S::LANES, &|rows, weights| {
        block(s, product, scheme, rows, weights);
    });
}

fn block<S: Simd, const BLOCK: usize, const GROUP: usize, const SIGNED: bool>(
    s: S,
    product: &Product,
    scheme: Scheme,
    rows: Range<usize>,
    weights: Range<usize>,
) {
    let mut totals = [const { MaybeUninit::uninit() }; BLOCK_ROWS];
    let totals = &mut totals[..rows.len()];
    totals.fill(MaybeUninit::<[S::Floats; WIDE]>::zeroed());
    // SAFETY: vectors are arrays of numbers, for which zero bits are valid.
    let totals = unsafe { totals.assume_init_mut() };
    let mut panels = [Panel::zeroed(); WIDE];
    let tiles = Split::new(0..rows.len(), tile_rows::<S>());
    let mut ahead = Ahead::new(product, &weights, tiles.parts * PANEL / GROUP);

    for (index, start) in (0..product.x.cols).step_by(PANEL).enumerate() {
        let cols = start..product.x.cols.min(start + PANEL);
        for (panel, first) in panels.iter_mut().zip(weights.clone().step_by(S::LANES)) {
            unpack(s, product, first..weights.end.min(first + S::LANES), &cols, panel);
        }
        let strips = product.x.strips(index, rows.clone());
        let pass = Pass { panels: &panels, groups: cols.len() / GROUP, offsets: scheme.offsets };
        for tile in 0..tiles.parts {
            let (strips, totals) = (&strips[tiles.part(tile)], &mut totals[tiles.part(tile)]);
            with_count!(
                ROWS = strips.len(),
                tile_rows::<S>(),
                s.enter(
                    #[inline(always)]
                    || pass.tile::<BLOCK, GROUP, SIGNED, ROWS>(s, strips, totals, &mut ahead)
                )
            );
        }
    }
    s.enter(
        #[inline(always)]
        || {
            for (row, totals) in rows.zip(totals) {
                // SAFETY: this is the block's own part.
                let out = unsafe { product.out(row, weights.clone()) };
                for (out, total) in out.chunks_mut(S::LANES).zip(totals) {
                    s.store_some(*total, out);
                }
            }
        },
    );
}

fn unpack<S: Simd>(
    s: S,
    product: &Product,
    weights: Range<usize>,
    cols: &Range<usize>,
    panel: &mut Panel<S>,
) {
    let Product { ty, row_bytes, .. } = *product;
    let rows = &product.weights[weights.start * row_bytes + ty.row_bytes(cols.start)..];
    if weights.len() == S::LANES {
        return panel.unpack(s, ty, rows, row_bytes, cols.len());
    }
    // The band ends before the lanes do.
    let (mut padded, bytes) = ([[0; PANEL_BYTES]; MAX_LANES], ty.row_bytes(cols.len()));
    for (padded, row) in padded.iter_mut().zip(rows.chunks(row_bytes)) {
        padded[..bytes].copy_from_slice(&row[..bytes]);
    }
    panel.unpack(s, ty, padded.as_flattened(), PANEL_BYTES, cols.len());
}

/// Fetches the next block's weights in address order, at an even pace through this block's work.
#[derive(Clone, Copy)]
struct Ahead {
    next: *const u8,
    bytes_each_step: usize,
}

impl Ahead {
    fn new(product: &Product, weights: &Range<usize>, steps_each_panel: usize) -> Self {
        let bytes = weights.len() * product.ty.row_bytes(PANEL);
        Self {
            next: product.weights[weights.end * product.row_bytes..].as_ptr(),
            bytes_each_step: bytes.div_ceil(steps_each_panel),
        }
    }

    #[inline(always)]
    fn step(&mut self) {
        let mut at = 0;
        while at < self.bytes_each_step {
            prefetch(self.next.wrapping_add(at));
            at += LINE;
        }
        self.next = self.next.wrapping_add(self.bytes_each_step);
    }
}

/// Unpacked weights, ready for any number of tiles of activations.
struct Pass<'a, S: Simd> {
    panels: &'a [Panel<S>; WIDE],
    groups: usize,
    offsets: bool,
}

impl<S: Simd> Pass<'_, S> {
    #[inline(always)]
    fn tile<const BLOCK: usize, const GROUP: usize, const SIGNED: bool, const ROWS: usize>(
        &self,
        s: S,
        strips: &[Strip],
        totals: &mut [[S::Floats; WIDE]],
        ahead: &mut Ahead,
    ) {
        let (strips, totals, panels) = (&strips[..ROWS], &mut totals[..ROWS], self.panels);
        let groups = self.groups.min(PANEL / GROUP);
        let mut sums = [[s.splat(0.0); WIDE]; ROWS];
        let mut fetch = *ahead;
        for group in 0..groups {
            fetch.step();
            let mut runs = [[s.splat_word(0); WIDE]; ROWS];
            for row in 0..ROWS {
                runs[row] = [s.splat_word(strips[row].starts[group]); WIDE];
            }
            for word in group * GROUP / 4..(group + 1) * GROUP / 4 {
                for row in 0..ROWS {
                    let [a, b, c, d] = strips[row].codes.as_chunks().0[word];
                    let x = s.splat_word(u32::from_le_bytes([a as u8, b as u8, c as u8, d as u8]));
                    for i in 0..WIDE {
                        runs[row][i] = s.dot::<SIGNED>(runs[row][i], panels[i].codes[word], x);
                    }
                }
            }
            for row in 0..ROWS {
                for i in 0..WIDE {
                    let mut scale = panels[i].scales[group];
                    if BLOCK < PANEL {
                        scale = s.mul(scale, s.splat(strips[row].scales[group]));
                    }
                    sums[row][i] =
                        s.mul_add(s.dot_end::<SIGNED>(runs[row][i]), scale, sums[row][i]);
                }
            }
        }
        *ahead = fetch;
        if self.offsets {
            for group in 0..groups {
                for row in 0..ROWS {
                    let x = s.splat(strips[row].sums[group]);
                    for i in 0..WIDE {
                        sums[row][i] = s.mul_add(panels[i].offsets[group], x, sums[row][i]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            let scale = s.splat(if BLOCK < PANEL { 1.0 } else { strips[row].scales[0] });
            for i in 0..WIDE {
                totals[row][i] = s.mul_add(sums[row][i], scale, totals[row][i]);
            }
        }
    }
}
