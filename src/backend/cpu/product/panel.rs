//! The inner loops of a quantised product, each of which deals with one panel of columns.

use super::operand::Strip;
use super::scheme::{Factors, PANEL, Scheme, TYPES};
use super::unpack::{Prefetcher, Sink, StoredPanel, unpack};
use crate::cpu::simd::{LINE, Simd, prefetch, with_count};
use crate::cpu::storage::Plain;
use queuellm_formats::{Float, ScaleGrid, WeightType};

/// Vectors of weights in a tile.
pub const TILE_VECTORS: usize = 2;

type Totals<S> = [<S as Simd>::Floats; TILE_VECTORS];

/// The routines of one weight type. In their code, `TYPE` is its index in [`TYPES`].
#[allow(clippy::type_complexity, reason = "they are the signatures of the functions below")]
pub struct Kernels<S: Simd> {
    /// None for a type that is unpacked by following its decoder.
    pub unpackers: Option<Unpackers<S>>,
    pub tile: fn(S, &[Panel<S>; TILE_VECTORS], usize, &[Strip], &mut [Totals<S>], &mut Prefetcher),
}

#[derive(Clone, Copy)]
#[allow(clippy::type_complexity, reason = "they are the signatures of the functions below")]
pub struct Unpackers<S: Simd> {
    pub few: fn(S, StoredPanel<S>, &[Strip], &mut [[S::Floats; 1]], &mut Prefetcher),
    pub store: fn(S, StoredPanel<S>, &mut Panel<S>, &mut Prefetcher),
}

impl<S: Simd> Kernels<S> {
    pub fn of(ty: WeightType) -> Self {
        use WeightType::*;
        macro_rules! index {
            ($ty:pat) => {{
                let mut index = 0;
                while !matches!(TYPES[index], $ty) {
                    index += 1;
                }
                index
            }};
        }
        // Once unpacked, a type may be like another in all but its zero, and share its tiles.
        macro_rules! table {
            ($($ty:pat => ($unpack:pat, $like:pat),)*) => {
                match ty {
                    $($ty => Self {
                        unpackers: Some(Unpackers {
                            few: few::<S, { index!($unpack) }>,
                            store: store::<S, { index!($unpack) }>,
                        }),
                        tile: tile::<S, { index!($like) }>,
                    },)*
                    _ => Self {
                        unpackers: None,
                        tile: match Scheme::of(ty) {
                            Scheme { block: PANEL, group: 32, .. } => tile::<S, { index!(IQ2_XXS) }>,
                            Scheme { block: PANEL, .. } => tile::<S, { index!(IQ2_XS) }>,
                            Scheme { group: 16, .. } => tile::<S, { index!(NVFP4) }>,
                            _ => tile::<S, { index!(FP4(ScaleGrid { float: Float::F32, .. })) }>,
                        },
                    },
                }
            };
        }
        table! {
            Q4_0 => (Q4_0, Q4_0),
            Q5_0 => (Q5_0, Q4_0),
            Q4_1 => (Q4_1, Q4_1),
            Q5_1 => (Q5_1, Q4_1),
            Q8_0 => (Q8_0, Q8_0),
            IQ4_NL => (IQ4_NL, Q8_0),
            Q2_K => (Q2_K, Q2_K),
            Q3_K => (Q3_K, Q6_K),
            Q6_K => (Q6_K, Q6_K),
            Q4_K => (Q4_K, Q4_K),
            Q5_K => (Q5_K, Q4_K),
            IQ4_XS => (IQ4_XS, IQ4_XS),
            IQ2_XXS => (IQ2_XXS, IQ2_XXS),
            IQ3_XXS => (IQ3_XXS, IQ2_XXS),
            MXFP4 => (MXFP4, Q4_0),
            FP4(ScaleGrid::MX) => (FP4(ScaleGrid::MX), Q4_0),
            Affine { bits: 4, .. } | INT4(_) => (Affine { bits: 4, .. }, Q4_1),
            Affine { .. } => (Affine { bits: 8, .. }, Affine { bits: 8, .. }),
        }
    }
}

/// Rows of activations in a tile.
pub const fn tile_rows<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 6 } else { 4 }
}

/// The most rows of activations for which storing a panel does not pay.
pub const fn few_rows<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 4 } else { 2 }
}

/// Multiplies groups as they are unpacked.
struct Few<'a, S: Simd, const TYPE: usize, const ROWS: usize> {
    strips: &'a [Strip],
    sums: [S::Floats; ROWS],
}

impl<S: Simd, const TYPE: usize, const ROWS: usize> Sink<S> for Few<'_, S, TYPE, ROWS> {
    #[inline(always)]
    fn take(&mut self, s: S, group: usize, codes: &[S::Words], factors: Factors<S>) {
        let scheme = const { Scheme::of(TYPES[TYPE]) };
        let mut runs = [s.splat_word(0); ROWS];
        for row in 0..ROWS {
            runs[row] = s.splat_word(self.strips[row].starts[group]);
        }
        for step in 0..scheme.group / 4 {
            for row in 0..ROWS {
                let x = s.splat_word(self.strips[row].word(group * (scheme.group / 4) + step));
                runs[row] = s.dot(runs[row], codes[step], x, scheme.codes);
            }
        }
        for row in 0..ROWS {
            let x = &self.strips[row];
            self.sums[row] = scheme.add_group(s, self.sums[row], runs[row], &factors, x, group);
            s.settle(self.sums[row]);
        }
    }
}

/// Adds a panel to each row's total.
fn few<S: Simd, const TYPE: usize>(
    s: S,
    stored: StoredPanel<S>,
    strips: &[Strip],
    totals: &mut [[S::Floats; 1]],
    ahead: &mut Prefetcher,
) {
    with_count!(
        ROWS = strips.len(),
        few_rows::<S>(),
        s.enter(
            #[inline(always)]
            || {
                let scheme = const { Scheme::of(TYPES[TYPE]) };
                let (strips, totals) = (&strips[..ROWS], &mut totals[..ROWS]);
                let mut few = Few::<S, TYPE, ROWS> { strips, sums: [s.splat(0.0); ROWS] };
                unpack::<S, TYPE>(s, stored, ahead, &mut few);
                for row in 0..ROWS {
                    let [total] = &mut totals[row];
                    *total = scheme.add_panel(s, *total, few.sums[row], &strips[row]);
                }
            }
        )
    );
}

/// [`PANEL`] unpacked columns of `S::LANES` rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Panel<S: Simd> {
    pub codes: [S::Words; PANEL / 4],
    pub factors: [Factors<S>; PANEL / 16],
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
    stored: StoredPanel<S>,
    panel: &mut Panel<S>,
    ahead: &mut Prefetcher,
) {
    s.enter(
        #[inline(always)]
        || unpack::<S, TYPE>(s, stored, ahead, panel),
    );
}

/// Adds the first `cols` columns of stored panels to the totals of a tile of activations.
fn tile<S: Simd, const TYPE: usize>(
    s: S,
    panels: &[Panel<S>; TILE_VECTORS],
    cols: usize,
    strips: &[Strip],
    totals: &mut [Totals<S>],
    ahead: &mut Prefetcher,
) {
    with_count!(
        ROWS = strips.len(),
        tile_rows::<S>(),
        s.enter(
            #[inline(always)]
            || {
                let scheme = const { Scheme::of(TYPES[TYPE]) };
                let (strips, totals) = (&strips[..ROWS], &mut totals[..ROWS]);
                let (mut sums, mut fetch) = ([[s.splat(0.0); TILE_VECTORS]; ROWS], *ahead);
                for group in 0..cols.min(PANEL) / scheme.group {
                    fetch.step::<S>();
                    // The activations of a wide matrix outgrow the second-level cache.
                    let share = size_of_val(strips) / (PANEL / scheme.group);
                    let later = strips.as_ptr().wrapping_add(2 * ROWS).cast::<u8>();
                    for line in 0..share.div_ceil(LINE) {
                        prefetch(later.wrapping_add(group * share + line * LINE));
                    }
                    add_group::<S, ROWS>(s, scheme, panels, strips, group, &mut sums);
                }
                *ahead = fetch;
                for row in 0..ROWS {
                    for i in 0..TILE_VECTORS {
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
    panels: &[Panel<S>; TILE_VECTORS],
    strips: &[Strip],
    group: usize,
    sums: &mut [Totals<S>; ROWS],
) {
    let mut runs = [[s.splat_word(0); TILE_VECTORS]; ROWS];
    for row in 0..ROWS {
        runs[row] = [s.splat_word(strips[row].starts[group]); TILE_VECTORS];
    }
    for step in 0..scheme.group / 4 {
        let word = group * (scheme.group / 4) + step;
        for row in 0..ROWS {
            let x = s.splat_word(strips[row].word(word));
            for i in 0..TILE_VECTORS {
                runs[row][i] = s.dot(runs[row][i], panels[i].codes[word], x, scheme.codes);
            }
        }
    }
    for row in 0..ROWS {
        for i in 0..TILE_VECTORS {
            let factors = &panels[i].factors[group];
            sums[row][i] =
                scheme.add_group(s, sums[row][i], runs[row][i], factors, &strips[row], group);
        }
    }
}
