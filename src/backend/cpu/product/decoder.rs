//! Unpacks any type by following its [`Decoder`](queuellm_formats::decoder::Decoder), with a row of weights in each lane.
//!
//! The decoder is read as the code runs, so one routine serves every type that has no unpacker of
//! its own. Each look at the decoder serves a whole vector of rows.

use super::Product;
use super::factors::{FactorRun, GROUPS};
use super::panel::Panel;
use super::scheme::{LEVEL_ZERO, PANEL, Scheme};
use super::unpack::Prefetcher;
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::storage::{Plain, as_bytes};
use queuellm_formats::WeightType;
use queuellm_formats::decoder::{Field, LOW_HALVES, PARITY_SUMMER, SIGN_BITS, SIGN_SPREADER};

/// The most bytes that a decoder's type has in a panel of one row.
const PANEL_BYTES: usize = PANEL;

/// Where [`store`] puts a panel's transposed bytes, and the numbers that it reads from them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scratch<S: Simd> {
    words: [[S::Words; 4]; PANEL_BYTES / 16],
    numbers: [S::Words; PANEL / 4],
}

// SAFETY: nothing but vectors, which are all of one size.
unsafe impl<S: Simd> Plain for Scratch<S> {}

/// How many steps of [`Prefetcher`] [`store`] takes in `cols` columns.
pub fn steps_in(ty: WeightType, cols: usize) -> usize {
    let steps = |cols| ty.row_bytes(cols).div_ceil(16);
    cols / PANEL * steps(PANEL) + steps(cols % PANEL)
}

/// Unpacks panel `index` of the rows from `first` on. Lanes beyond the band's end hold anything.
pub(super) fn store<S: Simd>(
    s: S,
    product: &Product,
    first: usize,
    index: usize,
    panel: &mut Panel<S>,
    Scratch { words, numbers }: &mut Scratch<S>,
    ahead: &mut Prefetcher,
) {
    let Product { x, ty, weights, row_bytes, .. } = *product;
    let cols = PANEL.min(x.cols - index * PANEL);
    let (bytes, padded) = (ty.row_bytes(cols), &mut None);
    let mut rows = &weights[first * row_bytes + index * ty.row_bytes(PANEL)..];
    let mut stride = row_bytes;
    if rows.len() < (S::LANES - 1) * stride + bytes.next_multiple_of(16) {
        let padded = padded.insert([[0; PANEL_BYTES]; MAX_LANES]);
        for (padded, row) in padded.iter_mut().zip(rows.chunks(stride)) {
            padded[..bytes].copy_from_slice(&row[..bytes]);
        }
        (rows, stride) = (padded.as_flattened(), PANEL_BYTES);
    }
    s.enter(
        #[inline(always)]
        || {
            for (at, words) in words[..bytes.div_ceil(16)].iter_mut().enumerate() {
                ahead.step::<S>();
                // SAFETY: every lane has its bytes up to a multiple of 16, as was checked above.
                *words = unsafe { s.transpose_16(rows.as_ptr().add(16 * at), stride) };
            }
            let mut apart = [[s.splat(1.0); GROUPS]; PANEL / 16 / GROUPS];
            let mut apart_shift = PANEL.ilog2();
            if let Some(grid) = ty.scale_grid() {
                let start = (index * PANEL) >> grid.col_shift;
                for i in 0..grid.across(cols).div_ceil(GROUPS) {
                    let run = FactorRun::new::<S>(product, grid.float, first, start + i * GROUPS);
                    apart[i] = run.read(s, product.factors[0]);
                }
                apart_shift = grid.col_shift.into();
            }
            let apart = (apart.as_flattened(), apart_shift);
            unpack(s, product, words.as_flattened(), numbers, cols, apart, panel);
        },
    );
}

/// `apart` is the panel's scales that lie apart, and the shift from a column to its scale.
#[inline(always)]
fn unpack<S: Simd>(
    s: S,
    product: &Product,
    words: &[S::Words],
    numbers: &mut [S::Words],
    cols: usize,
    (apart, apart_shift): (&[S::Floats], u32),
    panel: &mut Panel<S>,
) {
    let (decoder, (values, bytes)) = (product.ty.decoder().expect("a decoder"), product.ty.block());
    let blocks = Blocks { s, words, count: cols / values, bits: 8 * bytes };
    // Each step is a loop of its own over the whole panel, so that no loop asks what the type has.

    let mut scales = [s.splat(decoder.unit * product.multiplier); PANEL / 32];
    if !decoder.block_scale.is_empty() {
        for (scale, &half) in scales.iter_mut().zip(blocks.read(decoder.block_scale, numbers)) {
            *scale = s.mul(*scale, s.split_f16(half)[0]);
        }
    }
    let group_cols = Scheme::of(product.ty).group;
    let factors = &mut panel.factors[..cols / group_cols];
    for (factors, col) in factors.iter_mut().zip((0..).step_by(group_cols)) {
        factors.scale = s.mul(scales[col >> values.trailing_zeros()], apart[col >> apart_shift]);
    }
    if decoder.group.is_present() {
        let table = as_bytes(decoder.group_scales).as_chunks().0;
        let indices = blocks.read(&[decoder.group], numbers);
        assert!(indices.len() == factors.len());
        for (factors, &index) in factors.iter_mut().zip(indices) {
            factors.scale = s.mul(factors.scale, s.with_bits(s.gather(table, index)));
        }
    }

    let mut levels = decoder.levels;
    for level in &mut levels {
        *level += LEVEL_ZERO as i8;
    }
    let eights = panel.codes[..cols / 4].as_chunks_mut::<2>().0;
    if decoder.index_cols == 1 {
        // Four codes lie in four bytes in a row. The type's `Scheme` knows which columns they are.
        let starts = decoder.index[0].starts.as_chunks::<8>().0;
        let second = if decoder.packs_neighbours() { 1 } else { 4 };
        for (block, eights) in eights.chunks_exact_mut(starts.len()).enumerate() {
            for (eight, starts) in eights.iter_mut().zip(starts) {
                let four = |column: usize| block * blocks.bits + usize::from(starts[column]);
                eight[0] = s.look_up(levels, blocks.bits(four(0), 28, LOW_HALVES));
                eight[1] = s.look_up(levels, blocks.bits(four(second), 28, LOW_HALVES));
            }
        }
        return;
    }
    // Until the last step, each eight columns have their codes in the first of their two words.
    let codebook = as_bytes(decoder.codebook).as_chunks().0;
    let indices = blocks.read(decoder.index, numbers);
    if decoder.index_cols == 8 {
        for ([codes, _], &index) in eights.iter_mut().zip(indices) {
            *codes = s.gather(codebook, index);
        }
    } else {
        for ([codes, _], &[low, high]) in eights.iter_mut().zip(indices.as_chunks().0) {
            *codes = s.or(s.gather(codebook, low), s.shift_left(s.gather(codebook, high), 4));
        }
    }
    if decoder.signs.is_present() {
        let has_parity = decoder.signs.width == 7;
        for ([codes, _], &signs) in eights.iter_mut().zip(blocks.read(&[decoder.signs], numbers)) {
            // As in `Decoder::sign_bits`.
            let spread = s.mul_words(s.and(signs, s.splat_word(0x7f)), s.splat_word(SIGN_SPREADER));
            let seven = s.and(spread, s.splat_word(SIGN_BITS));
            let eighth = match has_parity {
                true => s.mul_words(seven, s.splat_word(PARITY_SUMMER)),
                false => s.shift_left(signs, 24),
            };
            *codes = s.or(s.or(*codes, seven), s.and(eighth, s.splat_word(1 << 31)));
        }
    }
    let low = s.splat_word(LOW_HALVES);
    for [first, second] in eights {
        *second = s.look_up(levels, s.and(s.shift_right(*first, 4), low));
        *first = s.look_up(levels, s.and(*first, low));
    }
}

/// A panel's blocks, as transposed words.
struct Blocks<'a, S: Simd> {
    s: S,
    words: &'a [S::Words],
    count: usize,
    /// The size of each.
    bits: usize,
}

impl<S: Simd> Blocks<'_, S> {
    /// The bits that `mask` has, of the `width` from bit `start` on.
    #[inline(always)]
    fn bits(&self, start: usize, width: usize, mask: u32) -> S::Words {
        let s = self.s;
        let mut bits = s.shift_right(self.words[start / 32], start % 32);
        if start % 32 + width > 32 {
            bits = s.or(bits, s.shift_left(self.words[start / 32 + 1], 32 - start % 32));
        }
        s.and(bits, s.splat_word(mask))
    }

    /// All the numbers that some fields make up together, block after block.
    #[inline(always)]
    fn read<'a>(&self, parts: &[Field], out: &'a mut [S::Words]) -> &'a [S::Words] {
        let (s, each, mut shift) = (self.s, parts[0].starts.len(), 0);
        let out = &mut out[..self.count * each];
        for &Field { width, starts } in parts {
            for block in 0..self.count {
                for (out, &start) in out[block * each..].iter_mut().zip(starts) {
                    let start = block * self.bits + usize::from(start);
                    let bits = self.bits(start, width, (1 << width) - 1);
                    *out = if shift == 0 { bits } else { s.or(*out, s.shift_left(bits, shift)) };
                }
            }
            shift += width;
        }
        out
    }
}
