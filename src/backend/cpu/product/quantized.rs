//! Products with quantised weights.
//!
//! A panel of weights is unpacked once, a row to a lane, and then meets every row of activations.
//! A group's dot product is an exact integer, and the groups are scaled and added in column order,
//! so there are no sums across lanes, and one row takes the same path as a thousand.

use std::ops::Range;

use super::operand::{Form, Strip};
use super::unpack::{Ahead, PANEL, Panel, Scheme, reads};
use super::{Product, Split};
use crate::backend::cpu::pool::Pool;
use crate::backend::cpu::simd::{MAX_LANES, Simd, with_count};
use crate::backend::cpu::storage::Storage;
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
    product.each_block(pool, BLOCK_ROWS, WIDE * S::LANES, |rows, weights, scratch| {
        block(s, product, scheme, rows, weights, scratch);
    });
}

fn block<S: Simd, const BLOCK: usize, const GROUP: usize, const SIGNED: bool>(
    s: S,
    product: &Product,
    scheme: Scheme,
    rows: Range<usize>,
    weights: Range<usize>,
    scratch: &mut Storage,
) {
    let Product { ty, row_bytes, x, .. } = *product;
    let (panels, totals) = scratch.split::<[Panel<S>; WIDE], [S::Floats; WIDE]>(rows.len());
    totals.as_flattened_mut().fill(s.splat(0.0));
    let tiles = Split::new(0..rows.len(), tile_rows::<S>());
    // The next block's weights arrive at an even pace through this block's work.
    let steps = WIDE * x.cols / BLOCK * reads(ty) + tiles.parts * x.cols / GROUP;
    let next = product.weights[weights.end * row_bytes..].as_ptr();
    let mut ahead = Ahead::new::<S>(next, weights.len() * row_bytes, steps);

    let block_bytes = ty.block().1;
    for (index, start) in (0..x.cols).step_by(PANEL).enumerate() {
        let cols = PANEL.min(x.cols - start);
        for (panel, first) in panels.iter_mut().zip(weights.clone().step_by(S::LANES)) {
            let rows = &product.weights[first * row_bytes + start / BLOCK * block_bytes..];
            if first + S::LANES <= weights.end {
                panel.unpack(s, ty, rows, row_bytes, cols, &mut ahead);
            } else {
                let padded = pad(rows, row_bytes, cols / BLOCK * block_bytes);
                panel.unpack(s, ty, padded.as_flattened(), PANEL_BYTES, cols, &mut ahead);
            }
        }
        let strips = x.strips(index, rows.clone());
        let pass = Pass { panels, groups: cols / GROUP, offsets: scheme.offsets };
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

/// The first `bytes` of a band's last rows, and zeros for the lanes that are left over.
#[cold]
fn pad(rows: &[u8], row_bytes: usize, bytes: usize) -> [[u8; PANEL_BYTES]; MAX_LANES] {
    let mut padded = [[0; PANEL_BYTES]; MAX_LANES];
    for (padded, row) in padded.iter_mut().zip(rows.chunks(row_bytes)) {
        padded[..bytes].copy_from_slice(&row[..bytes]);
    }
    padded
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
            fetch = fetch.step::<S>();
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
