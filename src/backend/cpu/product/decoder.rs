//! Unpacks any type by following its [`Decoder`], with a row of weights in each lane.
//!
//! The decoder is read as the code runs, so one routine serves every type that has no unpacker of
//! its own. Each look at the decoder serves a whole vector of rows.

use super::Product;
use super::factors::{FactorRun, GROUPS};
use super::panel::Panel;
use super::scheme::{Factors, LEVEL_ZERO, PANEL, Scheme};
use super::unpack::Ahead;
use crate::cpu::simd::{MAX_LANES, Simd};
use crate::cpu::storage::as_bytes;
use queuellm_formats::WeightType;
use queuellm_formats::decoder::{
    Decoder, Field, LOW_HALVES, PARITY_SUMMER, SIGN_BITS, SIGN_SPREADER,
};

/// The most bytes that a decoder's type has in a panel of one row.
const PANEL_BYTES: usize = PANEL;

/// How many steps of [`Ahead`] [`store`] takes in `cols` columns.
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
    ahead: &mut Ahead,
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
            let mut words = [[s.splat_word(0); 4]; PANEL_BYTES / 16];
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
            unpack(s, product, words.as_flattened(), cols, apart, panel);
        },
    );
}

/// `apart` is the panel's scales that lie apart, and the shift from a column to its scale.
#[inline(always)]
fn unpack<S: Simd>(
    s: S,
    product: &Product,
    words: &[S::Words],
    cols: usize,
    (apart, apart_shift): (&[S::Floats], u32),
    panel: &mut Panel<S>,
) {
    let (decoder, (values, bytes)) = (product.ty.decoder().expect("a decoder"), product.ty.block());
    let (group_cols, mut levels) = (Scheme::of(product.ty).group, decoder.levels);
    for level in &mut levels {
        *level += LEVEL_ZERO as i8;
    }
    let group_scales = as_bytes(decoder.group_scales).as_chunks().0;
    let (mut group, mut block) = (0, Block { s, decoder, words, first_bit: 0 });
    while group * group_cols < cols {
        let mut common = s.splat(decoder.unit * product.multiplier);
        if !decoder.block_scale.is_empty() {
            common = s.mul(common, s.split_f16(block.read_all(decoder.block_scale, 0))[0]);
        }
        let mut col = 0;
        while col < values {
            let mut scale = s.mul(common, apart[(group * group_cols) >> apart_shift]);
            if decoder.group.is_present() {
                let index = block.read(decoder.group, col >> decoder.group_cols.trailing_zeros());
                scale = s.mul(scale, s.with_bits(s.gather(group_scales, index)));
            }
            let factors = Factors { scale, offset: s.splat(0.0) };
            let out = panel.group(group, group_cols / 4, factors).as_chunks_mut().0;
            for (eight, out) in out.iter_mut().enumerate() {
                let [first, second] = block.codes(col / 8 + eight);
                *out = [s.look_up(levels, first), s.look_up(levels, second)];
            }
            (group, col) = (group + 1, col + group_cols);
        }
        block.first_bit += 8 * bytes;
    }
}

/// The same block of `S::LANES` rows, within a panel's transposed words.
struct Block<'a, S: Simd> {
    s: S,
    decoder: &'a Decoder,
    words: &'a [S::Words],
    first_bit: usize,
}

impl<S: Simd> Block<'_, S> {
    /// The bits that `mask` has, of the `width` from bit `start` on.
    #[inline(always)]
    fn bits(&self, start: u16, width: usize, mask: u32) -> S::Words {
        let (s, bit) = (self.s, self.first_bit + usize::from(start));
        let mut bits = s.shift_right(self.words[bit / 32], bit % 32);
        if bit % 32 + width > 32 {
            bits = s.or(bits, s.shift_left(self.words[bit / 32 + 1], 32 - bit % 32));
        }
        s.and(bits, s.splat_word(mask))
    }

    #[inline(always)]
    fn read(&self, field: Field, index: usize) -> S::Words {
        self.bits(field.starts[index], field.width, (1 << field.width) - 1)
    }

    #[inline(always)]
    fn read_all(&self, parts: &[Field], index: usize) -> S::Words {
        let (s, mut number, mut width) = (self.s, self.read(parts[0], index), parts[0].width);
        for &part in &parts[1..] {
            number = s.or(number, s.shift_left(self.read(part, index), width));
            width += part.width;
        }
        number
    }

    #[inline(always)]
    fn entry(&self, index: usize) -> S::Words {
        let codebook = as_bytes(self.decoder.codebook).as_chunks().0;
        self.s.gather(codebook, self.read_all(self.decoder.index, index))
    }

    /// The codes of eight columns, a byte each, in the order of the type's [`Scheme`].
    #[inline(always)]
    fn codes(&self, eight: usize) -> [S::Words; 2] {
        let Self { s, decoder, .. } = *self;
        let mut codes = match decoder.index_cols {
            8 => self.entry(eight),
            4 => s.or(self.entry(2 * eight), s.shift_left(self.entry(2 * eight + 1), 4)),
            _ => {
                let starts = &decoder.index[0].starts[8 * eight..][..8];
                let second = starts[if decoder.packs_neighbours() { 1 } else { 4 }];
                return [self.bits(starts[0], 28, LOW_HALVES), self.bits(second, 28, LOW_HALVES)];
            }
        };
        if decoder.signs.is_present() {
            // As in `Decoder::sign_bits`.
            let signs = self.read(decoder.signs, eight);
            let spread = s.mul_words(s.and(signs, s.splat_word(0x7f)), s.splat_word(SIGN_SPREADER));
            let seven = s.and(spread, s.splat_word(SIGN_BITS));
            let eighth = match decoder.signs.width {
                7 => s.mul_words(seven, s.splat_word(PARITY_SUMMER)),
                _ => s.shift_left(signs, 24),
            };
            codes = s.or(s.or(codes, seven), s.and(eighth, s.splat_word(1 << 31)));
        }
        let low = s.splat_word(LOW_HALVES);
        [s.and(codes, low), s.and(s.shift_right(codes, 4), low)]
    }
}
