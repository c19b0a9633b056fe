//! Products with quantised weights.
//!
//! Weights are unpacked a row to a lane, so nothing is summed across lanes. A few rows of
//! activations meet each group while it is still in registers. For more, a panel of weights is
//! stored once and meets them all. Either way [`Scheme`] does the same arithmetic in the same order.

use std::ops::Range;

use super::operand::Strip;
use super::scheme::{Factors, PANEL, Scheme};
use super::unpack::{Ahead, Sink, Source, unpack};
use super::{Product, Split};
use crate::backend::cpu::pool::Pool;
use crate::backend::cpu::simd::{MAX_LANES, Simd, with_count};
use crate::backend::cpu::storage::{Plain, Storage};
use crate::checkpoint::WeightType;

/// Vectors of weights in a block.
const WIDE: usize = 2;
/// Rows of activations that share the unpacking of a panel.
const BLOCK_ROWS: usize = 192;
/// The most bytes that a panel's columns take in a row.
const PANEL_BYTES: usize = WeightType::Q8_0.row_bytes(PANEL);

type Totals<S> = [<S as Simd>::Floats; WIDE];

/// The routines of one weight type.
#[allow(clippy::type_complexity, reason = "they are the signatures of the functions below")]
struct Kernels<S: Simd> {
    few: fn(S, Source, &[Strip], &mut [Totals<S>], usize, &mut Ahead),
    store: fn(S, Source, &mut Panel<S>, &mut Ahead),
    tile: fn(S, &[Panel<S>; WIDE], usize, &[Strip], &mut [Totals<S>], &mut Ahead),
}

impl<S: Simd> Kernels<S> {
    fn of(ty: WeightType) -> Self {
        // Once unpacked, a type may be like another in all but its zero, and share its tiles.
        macro_rules! table {
            ($($ty:ident like $like:ident),*) => {
                match ty {
                    $(WeightType::$ty => Self {
                        few: few::<S, { WeightType::$ty as usize }>,
                        store: store::<S, { WeightType::$ty as usize }>,
                        tile: tile::<S, { WeightType::$like as usize }>,
                    },)*
                    WeightType::F32 | WeightType::F16 | WeightType::BF16 => unreachable!(),
                }
            };
        }
        table!(
            Q4_0 like Q4_0, Q5_0 like Q4_0, Q4_1 like Q4_1, Q5_1 like Q4_1, Q8_0 like Q8_0,
            IQ4_NL like Q8_0, Q2_K like Q2_K, Q3_K like Q6_K, Q6_K like Q6_K, Q4_K like Q4_K,
            Q5_K like Q4_K, IQ4_XS like IQ4_XS
        )
    }
}

/// Rows of activations in a tile.
const fn tile_rows<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 6 } else { 4 }
}

/// The most rows of activations for which storing a panel does not pay.
const fn few_rows<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 4 } else { 2 }
}

pub(super) fn run<S: Simd>(s: S, pool: &Pool, product: &Product) {
    let kernels = Kernels::of(product.ty);
    product.each_block(pool, BLOCK_ROWS, WIDE * S::LANES, |rows, weights, scratch| {
        block(s, &kernels, product, rows, weights, scratch);
    });
}

fn block<S: Simd>(
    s: S,
    kernels: &Kernels<S>,
    product: &Product,
    rows: Range<usize>,
    weights: Range<usize>,
    scratch: &mut Storage,
) {
    let Product { ty, row_bytes, x, .. } = *product;
    let (scheme, panel_bytes) = (Scheme::of(ty), ty.row_bytes(PANEL));
    let (panels, totals) = scratch.split::<[Panel<S>; WIDE], Totals<S>>(rows.len());
    totals.fill([s.splat(0.0); WIDE]);
    let tiles = (rows.len() > few_rows::<S>()).then(|| Split::new(0..rows.len(), tile_rows::<S>()));

    // The next block's weights arrive at an even pace through this block's work.
    let steps = WIDE * x.cols / scheme.block * Ahead::steps_in(ty)
        + tiles.as_ref().map_or(0, |tiles| tiles.parts * x.cols / scheme.group);
    let next = product.weights[weights.end * row_bytes..].as_ptr();
    let ahead = &mut Ahead::new::<S>(next, weights.len() * row_bytes, steps);

    let with_source = |vector: usize, index: usize, read: &mut dyn FnMut(Source)| {
        let (first, cols) = (weights.start + vector * S::LANES, PANEL.min(x.cols - index * PANEL));
        let rows = &product.weights[first * row_bytes + index * panel_bytes..];
        if first + S::LANES <= weights.end {
            return read(Source { rows, stride: row_bytes, cols });
        }
        let padded = pad(rows, row_bytes, ty.row_bytes(cols));
        read(Source { rows: padded.as_flattened(), stride: PANEL_BYTES, cols });
    };
    let (vectors, indices) = (0..weights.len().div_ceil(S::LANES), 0..x.cols.div_ceil(PANEL));
    if let Some(tiles) = tiles {
        for index in indices {
            for vector in vectors.clone() {
                let panel = &mut panels[vector];
                with_source(vector, index, &mut |source| (kernels.store)(s, source, panel, ahead));
            }
            let (cols, strips) = (x.cols - index * PANEL, x.strips(index, rows.clone()));
            for rows in (0..tiles.parts).map(|tile| tiles.part(tile)) {
                (kernels.tile)(s, panels, cols, &strips[rows.clone()], &mut totals[rows], ahead);
            }
        }
    } else {
        for vector in vectors {
            for index in indices.clone() {
                let strips = x.strips(index, rows.clone());
                with_source(vector, index, &mut |source| {
                    (kernels.few)(s, source, strips, totals, vector, ahead)
                });
            }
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

/// Multiplies groups as they are unpacked.
struct Few<'a, S: Simd, const TYPE: usize, const ROWS: usize> {
    strips: &'a [Strip],
    sums: [S::Floats; ROWS],
}

impl<S: Simd, const TYPE: usize, const ROWS: usize> Sink<S> for Few<'_, S, TYPE, ROWS> {
    #[inline(always)]
    fn take(&mut self, s: S, group: usize, codes: &[S::Words], factors: Factors<S>) {
        let scheme = const { Scheme::of(WeightType::ALL[TYPE]) };
        let mut runs = [s.splat_word(0); ROWS];
        for row in 0..ROWS {
            runs[row] = s.splat_word(self.strips[row].starts[group]);
        }
        for step in 0..scheme.group / 4 {
            for row in 0..ROWS {
                let x = s.splat_word(self.strips[row].word(group * (scheme.group / 4) + step));
                runs[row] = s.dot(runs[row], codes[step], x, scheme.zero.is_none());
            }
        }
        for row in 0..ROWS {
            let x = &self.strips[row];
            self.sums[row] = scheme.add_group(s, self.sums[row], runs[row], &factors, x, group);
            s.settle(self.sums[row]);
        }
    }
}

/// Adds the source's panel to one vector of each row's totals.
fn few<S: Simd, const TYPE: usize>(
    s: S,
    source: Source,
    strips: &[Strip],
    totals: &mut [Totals<S>],
    vector: usize,
    ahead: &mut Ahead,
) {
    with_count!(
        ROWS = strips.len(),
        few_rows::<S>(),
        s.enter(
            #[inline(always)]
            || {
                let scheme = const { Scheme::of(WeightType::ALL[TYPE]) };
                let (strips, totals) = (&strips[..ROWS], &mut totals[..ROWS]);
                let mut few = Few::<S, TYPE, ROWS> { strips, sums: [s.splat(0.0); ROWS] };
                unpack::<S, TYPE>(s, source, ahead, &mut few);
                for row in 0..ROWS {
                    let total = &mut totals[row][vector];
                    *total = scheme.add_panel(s, *total, few.sums[row], &strips[row]);
                }
            }
        )
    );
}

/// [`PANEL`] unpacked columns of `S::LANES` rows.
#[derive(Clone, Copy)]
#[repr(C)]
struct Panel<S: Simd> {
    codes: [S::Words; PANEL / 4],
    factors: [Factors<S>; PANEL / 16],
}

// SAFETY: nothing but vectors, which are all of one size.
unsafe impl<S: Simd> Plain for Panel<S> {}

impl<S: Simd> Sink<S> for Panel<S> {
    #[inline(always)]
    fn take(&mut self, _: S, group: usize, codes: &[S::Words], factors: Factors<S>) {
        for (i, &word) in codes.iter().enumerate() {
            self.codes[group * codes.len() + i] = word;
        }
        self.factors[group] = factors;
    }
}

fn store<S: Simd, const TYPE: usize>(
    s: S,
    source: Source,
    panel: &mut Panel<S>,
    ahead: &mut Ahead,
) {
    s.enter(
        #[inline(always)]
        || unpack::<S, TYPE>(s, source, ahead, panel),
    );
}

/// Adds the first `cols` columns of stored panels to the totals of a tile of activations.
fn tile<S: Simd, const TYPE: usize>(
    s: S,
    panels: &[Panel<S>; WIDE],
    cols: usize,
    strips: &[Strip],
    totals: &mut [Totals<S>],
    ahead: &mut Ahead,
) {
    with_count!(
        ROWS = strips.len(),
        tile_rows::<S>(),
        s.enter(
            #[inline(always)]
            || {
                let scheme = const { Scheme::of(WeightType::ALL[TYPE]) };
                let (strips, totals) = (&strips[..ROWS], &mut totals[..ROWS]);
                let (mut sums, mut fetch) = ([[s.splat(0.0); WIDE]; ROWS], *ahead);
                for group in 0..cols.min(PANEL) / scheme.group {
                    fetch.step::<S>();
                    add_group::<S, ROWS>(s, scheme, panels, strips, group, &mut sums);
                }
                *ahead = fetch;
                for row in 0..ROWS {
                    for i in 0..WIDE {
                        totals[row][i] =
                            scheme.add_panel(s, totals[row][i], sums[row][i], &strips[row]);
                    }
                }
            }
        )
    );
}

#[inline(always)]
fn add_group<S: Simd, const ROWS: usize>(
    s: S,
    scheme: Scheme,
    panels: &[Panel<S>; WIDE],
    strips: &[Strip],
    group: usize,
    sums: &mut [Totals<S>; ROWS],
) {
    let mut runs = [[s.splat_word(0); WIDE]; ROWS];
    for row in 0..ROWS {
        runs[row] = [s.splat_word(strips[row].starts[group]); WIDE];
    }
    for step in 0..scheme.group / 4 {
        let word = group * (scheme.group / 4) + step;
        for row in 0..ROWS {
            let x = s.splat_word(strips[row].word(word));
            for i in 0..WIDE {
                runs[row][i] = s.dot(runs[row][i], panels[i].codes[word], x, scheme.zero.is_none());
            }
        }
    }
    for row in 0..ROWS {
        for i in 0..WIDE {
            let factors = &panels[i].factors[group];
            sums[row][i] =
                scheme.add_group(s, sums[row][i], runs[row][i], factors, &strips[row], group);
        }
    }
}
