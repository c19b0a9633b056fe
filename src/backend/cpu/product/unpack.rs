//! Reads blocks of the tuned types as groups of codes, with a row of weights in each lane.
//!
//! [`blocks`](crate::blocks) has the same layouts in scalar code.

use super::codebook::{self, IQ2_XXS_PAIRS, IQ3_XXS_PAIRS};
use super::factors::{PanelFactors, e8m0};
use super::scheme::{FP4_ZERO, Factors, Order, PANEL, TYPES};
use crate::blocks::IQ4_LEVELS;
use crate::cpu::simd::{Simd, prefetch};
use queuellm_formats::WeightType;

/// A `for` that is sure to be unrolled, so that its shifts and indices are constants.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}

/// Takes a panel's groups, in order. A word of codes is four columns.
pub trait Sink<S: Simd> {
    fn take(&mut self, s: S, group: usize, codes: &[S::Words], factors: Factors<S>);
}

/// Prefetches a stretch of memory in small steps, at several places at once.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    next: *const u8,
    apart: usize,
    advance: usize,
}

impl Prefetcher {
    /// Covers `bytes` from `start` in so many steps.
    pub fn new<S: Simd>(start: *const u8, bytes: usize, steps: usize) -> Self {
        let apart = bytes / (S::LANES / 4);
        Self { next: start, apart, advance: apart.div_ceil(steps) }
    }

    /// How many steps [`unpack`] takes in `cols` columns: one for each 16 bytes that it reads.
    pub fn steps_in(ty: WeightType, cols: usize) -> usize {
        match ty {
            WeightType::Affine { bits: 4, .. } | WeightType::FP4(_) | WeightType::INT4(_) => {
                cols / 32
            }
            WeightType::Affine { .. } => cols / 16,
            WeightType::Q3_K => cols / PANEL * 8,
            _ => cols / ty.block().0 * ty.block().1.div_ceil(16),
        }
    }

    #[inline(always)]
    pub fn step<S: Simd>(&mut self) {
        for stream in 0..S::LANES / 4 {
            prefetch(self.next.wrapping_add(stream * self.apart));
        }
        self.next = self.next.wrapping_add(self.advance);
    }
}

/// The first `cols` columns, at most a panel, of `S::LANES` rows that begin every `stride` bytes.
#[derive(Clone, Copy)]
pub struct StoredPanel<'a, S: Simd> {
    pub rows: &'a [u8],
    pub stride: usize,
    pub cols: usize,
    pub factors: PanelFactors<'a, S>,
}

/// `TYPE` is an index into [`TYPES`].
#[inline(always)]
pub fn unpack<S: Simd, const TYPE: usize>(
    s: S,
    StoredPanel { rows, stride, cols, factors }: StoredPanel<S>,
    ahead: &mut Prefetcher,
    sink: &mut impl Sink<S>,
) {
    use WeightType::*;
    let (values, bytes) = const {
        // Two groups of FP4 are read at a time.
        if matches!(TYPES[TYPE], FP4(_)) { (64, 32) } else { TYPES[TYPE].block() }
    };
    let blocks = if values == PANEL { 1 } else { cols.min(PANEL).div_ceil(values) };
    assert!((S::LANES - 1) * stride + blocks * bytes <= rows.len());
    let mut block = Block { s, first: rows.as_ptr(), bytes, stride, ahead: *ahead, sink };
    for index in 0..blocks {
        // Conditions that are `const` keep the other types' code out of even an unoptimised build.
        macro_rules! by_type {
            ($($ty:pat => $body:expr,)*) => {$(
                if const { matches!(TYPES[TYPE], $ty) } { $body }
            )*};
        }
        by_type! {
            Q4_0 => block.q4_0(index),
            Q4_1 => block.q4_1(index),
            Q5_0 => block.q5_0(index),
            Q5_1 => block.q5_1(index),
            Q8_0 => block.q8_0(index),
            Q2_K => block.q2_k(),
            Q3_K => block.q3_k(),
            Q4_K => block.q4_k(),
            Q5_K => block.q5_k(),
            Q6_K => block.q6_k(),
            IQ4_NL => block.iq4_nl(index),
            IQ4_XS => block.iq4_xs(),
            IQ2_XXS => block.iq2_xxs(),
            IQ3_XXS => block.iq3_xxs(),
            MXFP4 => block.mxfp4(index),
            FP4(_) => block.neighbours::<true>(2 * index, cols / 32, factors),
            Affine { bits: 4, .. } => block.neighbours::<false>(2 * index, cols / 32, factors),
            Affine { bits: 8, .. } => block.affine_8(index, factors.of(index)),
        }
        block.first = block.first.wrapping_add(bytes);
    }
    *ahead = block.ahead;
}

/// In every byte, `width` bits from bit `from`, moved to bit `to`.
#[inline(always)]
fn bits<S: Simd>(s: S, bytes: S::Words, from: usize, width: usize, to: usize) -> S::Words {
    let moved =
        if from < to { s.shift_left(bytes, to - from) } else { s.shift_right(bytes, from - to) };
    s.and(moved, s.splat_word((((1 << width) - 1) << to) * 0x0101_0101))
}

/// Field `index` of every byte, where fields are `width` bits wide.
#[inline(always)]
fn fields<S: Simd>(s: S, mut words: [S::Words; 8], width: usize, index: usize) -> [S::Words; 8] {
    for word in &mut words {
        *word = bits(s, *word, width * index, width, 0);
    }
    words
}

/// `codes` with field `index` of `tops` put at bit `to`.
#[inline(always)]
fn topped<S: Simd>(
    s: S,
    mut codes: [S::Words; 8],
    to: usize,
    tops: &[S::Words; 8],
    width: usize,
    index: usize,
) -> [S::Words; 8] {
    for i in 0..8 {
        codes[i] = s.or(codes[i], bits(s, tops[i], width * index, width, to));
    }
    codes
}

/// Byte `index` of some words, as a number.
#[inline(always)]
fn byte<S: Simd>(s: S, words: &[S::Words], index: usize) -> S::Floats {
    s.to_floats(s.and(s.shift_right(words[index / 4], index % 4 * 8), s.splat_word(0xff)))
}

/// The same block of `S::LANES` rows, which [`unpack`] has checked that all of them have.
struct Block<'a, S, K> {
    s: S,
    first: *const u8,
    bytes: usize,
    stride: usize,
    ahead: Prefetcher,
    sink: &'a mut K,
}

impl<S: Simd, K: Sink<S>> Block<'_, S, K> {
    #[inline(always)]
    fn read_16(&mut self, at: usize) -> [S::Words; 4] {
        assert!(at + 16 <= self.bytes);
        self.ahead.step::<S>();
        // SAFETY: the bytes are within the block.
        unsafe { self.s.transpose_16(self.first.add(at), self.stride) }
    }

    #[inline(always)]
    fn read_32(&mut self, at: usize) -> [S::Words; 8] {
        assert!(at + 32 <= self.bytes);
        self.ahead.step::<S>();
        self.ahead.step::<S>();
        // SAFETY: the bytes are within the block.
        unsafe { self.s.transpose_32(self.first.add(at), self.stride) }
    }

    /// The two f16 that the block opens with, and the word after them.
    #[inline(always)]
    fn head(&mut self) -> ([S::Floats; 2], [S::Words; 4]) {
        let words = self.read_16(0);
        (self.s.split_f16(words[0]), words)
    }

    /// 32 codes from the 16 bytes at `at`: the low nibbles, then the high ones.
    #[inline(always)]
    fn nibbles(&mut self, at: usize) -> [S::Words; 8] {
        let words = self.read_16(at);
        let mut codes = [words[0]; 8];
        for i in 0..4 {
            codes[i] = bits(self.s, words[i], 0, 4, 0);
            codes[4 + i] = bits(self.s, words[i], 4, 4, 0);
        }
        codes
    }

    /// The same, with bit `i` of `fifths` on top of code `i`.
    #[inline(always)]
    fn five_bits(&mut self, at: usize, fifths: S::Words) -> [S::Words; 8] {
        let (s, mut codes) = (self.s, self.nibbles(at));
        for i in 0..8 {
            let four = s.and(s.shift_right(fifths, 4 * i), s.splat_word(15));
            // The product has bit `j` of the four at bit 4 of byte `j`.
            let spread = s.mul_words(four, s.splat_word(0x0204_0810));
            codes[i] = s.or(codes[i], bits(s, spread, 4, 1, 4));
        }
        codes
    }

    /// The levels that the nibbles at `at` stand for.
    #[inline(always)]
    fn levels(&mut self, at: usize) -> [S::Words; 8] {
        let (mut table, mut codes) = (IQ4_LEVELS, self.nibbles(at));
        for level in &mut table {
            *level ^= S::SIGNED_ZERO as i8;
        }
        for code in &mut codes {
            *code = self.s.look_up(table, *code);
        }
        codes
    }

    #[inline(always)]
    fn give(&mut self, group: usize, codes: &[S::Words], scale: S::Floats) {
        self.give_offset(group, codes, scale, self.s.splat(0.0));
    }

    #[inline(always)]
    fn give_offset(
        &mut self,
        group: usize,
        codes: &[S::Words],
        scale: S::Floats,
        offset: S::Floats,
    ) {
        self.sink.take(self.s, group, codes, Factors { scale, offset });
    }

    #[inline(always)]
    fn q4_0(&mut self, group: usize) {
        let (([d, _], _), codes) = (self.head(), self.nibbles(2));
        self.give(group, &codes, d);
    }

    #[inline(always)]
    fn q4_1(&mut self, group: usize) {
        let (([d, min], _), codes) = (self.head(), self.nibbles(4));
        self.give_offset(group, &codes, d, min);
    }

    #[inline(always)]
    fn q5_0(&mut self, group: usize) {
        let (s, ([d, _], head)) = (self.s, self.head());
        let codes = self.five_bits(6, s.or(s.shift_right(head[0], 16), s.shift_left(head[1], 16)));
        self.give(group, &codes, d);
    }

    #[inline(always)]
    fn q5_1(&mut self, group: usize) {
        let (s, ([d, min], head)) = (self.s, self.head());
        let codes = self.five_bits(8, head[1]);
        self.give_offset(group, &codes, d, s.mul_add(d, s.splat(16.0), min));
    }

    /// The 32 bytes at `at` as signed codes, where the byte `zero` stands for zero.
    #[inline(always)]
    fn signed(&mut self, at: usize, zero: u8) -> [S::Words; 8] {
        let (s, mut codes) = (self.s, self.read_32(at));
        for code in &mut codes {
            *code = s.xor(*code, s.splat_word(u32::from(S::SIGNED_ZERO ^ zero) * 0x0101_0101));
        }
        codes
    }

    #[inline(always)]
    fn q8_0(&mut self, group: usize) {
        let (([d, _], _), codes) = (self.head(), self.signed(2, 0));
        self.give(group, &codes, d);
    }

    /// Two groups, unless the row ends after the first. Neighbouring columns share a byte.
    #[inline(always)]
    fn neighbours<const IS_FP4: bool>(
        &mut self,
        first: usize,
        groups: usize,
        factors: PanelFactors<S>,
    ) {
        let (s, words) = (self.s, self.read_32(0));
        unrolled!(half in [0, 1] {
            if half == 0 || first + half < groups {
                let Factors { scale, offset } = factors.of(first + half);
                let mut codes = words;
                for i in 0..8 {
                    codes[i] = bits(s, words[4 * half + i / 2], i % 2 * 4, 4, 0);
                }
                if IS_FP4 {
                    self.give_fp4(first + half, codes, scale);
                } else {
                    self.give_offset(first + half, &codes, scale, offset);
                }
            }
        });
    }

    #[inline(always)]
    fn affine_8(&mut self, group: usize, Factors { scale, offset }: Factors<S>) {
        let codes = self.signed(0, 128);
        self.give_offset(group, &codes, scale, offset);
    }

    #[inline(always)]
    fn iq4_nl(&mut self, group: usize) {
        let (([d, _], _), codes) = (self.head(), self.levels(2));
        self.give(group, &codes, d);
    }

    #[inline(always)]
    fn give_fp4(&mut self, group: usize, mut codes: [S::Words; 8], scale: S::Floats) {
        let (levels, unit) = const {
            let decoder = WeightType::MXFP4.decoder().unwrap();
            let (mut levels, mut code) = (decoder.levels, 0);
            while code < 16 {
                levels[code] += FP4_ZERO as i8;
                code += 1;
            }
            (levels, decoder.unit)
        };
        for code in &mut codes {
            *code = self.s.look_up(levels, *code);
        }
        self.give(group, &codes, self.s.mul(scale, self.s.splat(unit)));
    }

    #[inline(always)]
    fn mxfp4(&mut self, group: usize) {
        let (scale, codes) = (e8m0(self.s, self.read_16(0)[0], 0), self.nibbles(1));
        self.give_fp4(group, codes, scale);
    }

    /// The scale of a group of IQ2_XXS or IQ3_XXS, whose word of signs has four bits for it on top.
    #[inline(always)]
    fn odd_multiple(&self, unit: S::Floats, signs: S::Words) -> S::Floats {
        let s = self.s;
        s.mul_add(s.to_floats(s.shift_right(signs, 28)), s.add(unit, unit), unit)
    }

    #[inline(always)]
    fn iq2_xxs(&mut self) {
        let (s, ([d, _], _)) = (self.s, self.head());
        let unit = s.mul(d, s.splat(const { WeightType::IQ2_XXS.decoder().unwrap().unit }));
        for half in 0..2 {
            let words = self.read_32(2 + 32 * half);
            let ranks = s.look_up_pairs(&IQ2_XXS_PAIRS, [words[0], words[2], words[4], words[6]]);
            for i in 0..4 {
                let signs = codebook::signs(s, words[2 * i + 1], Order::Strided);
                let codes = codebook::iq2_xxs(s, ranks[i], signs);
                self.give(4 * half + i, &codes, self.odd_multiple(unit, words[2 * i + 1]));
            }
        }
    }

    #[inline(always)]
    fn iq3_xxs(&mut self) {
        let (s, ([d, _], _)) = (self.s, self.head());
        let unit = s.mul(d, s.splat(const { WeightType::IQ3_XXS.decoder().unwrap().unit }));
        let words = self.read_32(66);
        for pair in 0..4 {
            let mut indices = self.read_16(2 + 16 * pair);
            // A group's eight indices become its even ones and its odd ones.
            for i in [0, 2] {
                let (first, last) = (indices[i], indices[i + 1]);
                indices[i] = s.select(0x00ff_00ff, first, s.shift_left(last, 8));
                indices[i + 1] = s.select(0x00ff_00ff, s.shift_right(first, 8), last);
            }
            let ranks = s.look_up_pairs(&IQ3_XXS_PAIRS, indices);
            for i in 0..2 {
                let word = words[2 * pair + i];
                let signs = codebook::signs(s, word, Order::StridedCrossed);
                let codes = codebook::iq3_xxs(s, [ranks[2 * i], ranks[2 * i + 1]], signs);
                self.give(2 * pair + i, &codes, self.odd_multiple(unit, word));
            }
        }
    }

    #[inline(always)]
    fn iq4_xs(&mut self) {
        let (s, ([d, _], head)) = (self.s, self.head());
        for group in 0..8 {
            let low = bits(s, s.shift_right(head[1], 4 * group), 0, 4, 0);
            let high = bits(s, s.shift_right(head[0], 16 + 2 * group), 0, 2, 4);
            let scale = s.sub(byte(s, &[s.or(low, high)], 0), s.splat(32.0));
            let codes = self.levels(8 + 16 * group);
            self.give(group, &codes, s.mul(d, scale));
        }
    }

    #[inline(always)]
    fn q2_k(&mut self) {
        let (s, packed) = (self.s, self.nibbles(0));
        let [d, d_min] = s.split_f16(self.read_16(68)[3]);
        let d_min = s.sub(s.splat(0.0), d_min);
        unrolled!(half in [0, 1] {
            let words = self.read_32(16 + 32 * half);
            unrolled!(layer in [0, 1, 2, 3] {
                let codes = fields(s, words, 2, layer);
                unrolled!(side in [0, 1] {
                    let group = 8 * half + 2 * layer + side;
                    let scale = s.mul(d, byte(s, &packed, group));
                    let offset = s.mul(d_min, byte(s, &packed, 16 + group));
                    self.give_offset(group, &codes[4 * side..][..4], scale, offset);
                });
            });
        });
    }

    #[inline(always)]
    fn q3_k(&mut self) {
        let (s, packed, thirds) = (self.s, self.read_16(92), self.read_32(0));
        let d = s.split_f16(self.read_16(94)[3])[1];
        let mut scales = packed;
        for i in 0..4 {
            let low = bits(s, packed[1 + i % 2], i / 2 * 4, 4, 0);
            scales[i] = s.or(low, bits(s, packed[3], 2 * i, 2, 4));
        }
        unrolled!(half in [0, 1] {
            let words = self.read_32(32 + 32 * half);
            unrolled!(layer in [0, 1, 2, 3] {
                let codes = topped(s, fields(s, words, 2, layer), 2, &thirds, 1, 4 * half + layer);
                unrolled!(side in [0, 1] {
                    let group = 8 * half + 2 * layer + side;
                    let scale = s.mul(d, s.sub(byte(s, &scales, group), s.splat(32.0)));
                    self.give(group, &codes[4 * side..][..4], scale);
                });
            });
        });
    }

    /// What Q4_K and Q5_K open with: two factors, and 6 bits a group to multiply each of them by.
    #[inline(always)]
    fn scales_and_minimums(&mut self) -> [(S::Floats, [S::Words; 2]); 2] {
        let (s, ([d, d_min], [_, scales, mins, rest])) = (self.s, self.head());
        let last_scales = s.or(bits(s, rest, 0, 4, 0), bits(s, scales, 6, 2, 4));
        let last_mins = s.or(bits(s, rest, 4, 4, 0), bits(s, mins, 6, 2, 4));
        [
            (d, [bits(s, scales, 0, 6, 0), last_scales]),
            (s.sub(s.splat(0.0), d_min), [bits(s, mins, 0, 6, 0), last_mins]),
        ]
    }

    #[inline(always)]
    fn q4_k(&mut self) {
        let (s, [(d, scales), (d_min, mins)]) = (self.s, self.scales_and_minimums());
        unrolled!(pair in [0, 1, 2, 3] {
            let words = self.read_32(16 + 32 * pair);
            unrolled!(layer in [0, 1] {
                let group = 2 * pair + layer;
                let scale = s.mul(d, byte(s, &scales, group));
                let offset = s.mul(d_min, byte(s, &mins, group));
                self.give_offset(group, &fields(s, words, 4, layer), scale, offset);
            });
        });
    }

    #[inline(always)]
    fn q5_k(&mut self) {
        let (s, [(d, scales), (d_min, mins)]) = (self.s, self.scales_and_minimums());
        let fifths = self.read_32(16);
        unrolled!(pair in [0, 1, 2, 3] {
            let words = self.read_32(48 + 32 * pair);
            unrolled!(layer in [0, 1] {
                let group = 2 * pair + layer;
                let codes = topped(s, fields(s, words, 4, layer), 4, &fifths, 1, group);
                let scale = s.mul(d, byte(s, &scales, group));
                let offset = s.mul_add(scale, s.splat(16.0), s.mul(d_min, byte(s, &mins, group)));
                self.give_offset(group, &codes, scale, offset);
            });
        });
    }

    #[inline(always)]
    fn q6_k(&mut self) {
        let (s, scales) = (self.s, self.read_16(192));
        // A signed byte at the top of a word converts to 2^24 times its value.
        let d = s.mul(s.split_f16(self.read_16(194)[3])[1], s.splat(1.0 / 16_777_216.0));
        unrolled!(half in [0, 1] {
            let tops = self.read_32(128 + 32 * half);
            let words = [self.read_32(64 * half), self.read_32(64 * half + 32)];
            unrolled!(layer in [0, 1, 2, 3] {
                let codes = topped(s, fields(s, words[layer % 2], 4, layer / 2), 4, &tops, 2, layer);
                unrolled!(side in [0, 1] {
                    let at = 2 * layer + side;
                    let top = s.shift_left(scales[2 * half + at / 4], 24 - at % 4 * 8);
                    let scale = s.mul(d, s.to_floats(s.and(top, s.splat_word(0xff << 24))));
                    self.give(8 * half + at, &codes[4 * side..][..4], scale);
                });
            });
        });
    }
}
