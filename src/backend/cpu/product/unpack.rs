//! Turns blocks of every quantised type into one form, with a row of weights in each lane.
//!
//! In that form a weight is `scale * (code - zero) + offset`, with a scale and an offset for each
//! group of 16 or 32 columns. [`blocks`](crate::backend::blocks) has the same layouts in scalar code.

use std::cell::Cell;

use crate::backend::blocks::IQ4_LEVELS;
use crate::backend::cpu::simd::{Simd, prefetch};
use crate::backend::cpu::storage::Plain;
use crate::checkpoint::WeightType;

/// Columns that are unpacked at a time.
pub const PANEL: usize = 256;

/// What the unpacked form of a type is like.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Scheme {
    /// Columns in a stored block. Activations get one scale for as many.
    pub block: usize,
    pub group: usize,
    /// The code that stands for zero, or none if codes are signed. It centres the wider codes,
    /// which keeps a group within the limit of [`Simd::dot`].
    pub zero: Option<u8>,
    pub offsets: bool,
}

impl Scheme {
    pub fn of(ty: WeightType) -> Option<Self> {
        use WeightType::*;
        let (group, zero, offsets) = match ty {
            F32 | F16 | BF16 => return None,
            Q4_0 => (32, Some(8), false),
            Q5_0 => (32, Some(16), false),
            Q4_1 | Q4_K => (32, Some(0), true),
            Q5_1 | Q5_K => (32, Some(16), true),
            Q2_K => (16, Some(0), true),
            Q3_K => (16, Some(4), false),
            Q6_K => (16, Some(32), false),
            Q8_0 | IQ4_NL | IQ4_XS => (32, None, false),
        };
        Some(Self { block: ty.block().0, group, zero, offsets })
    }
}

/// [`PANEL`] columns of `S::LANES` rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Panel<S: Simd> {
    /// Four columns in each word.
    pub codes: [S::Words; PANEL / 4],
    pub scales: [S::Floats; PANEL / 16],
    pub offsets: [S::Floats; PANEL / 16],
}

// SAFETY: arrays of vectors that are all of one size.
unsafe impl<S: Simd> Plain for Panel<S> {}

/// Prefetches a stretch of memory in small steps, at several places at once.
#[derive(Clone, Copy)]
pub struct Ahead {
    next: *const u8,
    apart: usize,
    pace: usize,
}

impl Ahead {
    /// Covers `bytes` from `start` in so many steps.
    pub fn new<S: Simd>(start: *const u8, bytes: usize, steps: usize) -> Self {
        let apart = bytes / (S::LANES / 4);
        Self { next: start, apart, pace: apart.div_ceil(steps) }
    }

    /// As many cache lines as one transposed read takes, so it can keep up with unpacking.
    #[inline(always)]
    pub fn step<S: Simd>(self) -> Self {
        for place in 0..S::LANES / 4 {
            prefetch(self.next.wrapping_add(place * self.apart));
        }
        Self { next: self.next.wrapping_add(self.pace), ..self }
    }
}

/// How many transposed reads a block takes, each of which is a step of [`Ahead`].
pub fn reads(ty: WeightType) -> usize {
    ty.block().1.div_ceil(16) + usize::from(ty == WeightType::Q3_K)
}

/// The same block of `S::LANES` rows.
#[derive(Clone, Copy)]
struct Block<'a, S> {
    s: S,
    first: *const u8,
    bytes: usize,
    stride: usize,
    ahead: &'a Cell<Ahead>,
}

impl<S: Simd> Block<'_, S> {
    /// The 16 bytes from `at` on.
    #[inline(always)]
    fn words(self, at: usize) -> [S::Words; 4] {
        assert!(at + 16 <= self.bytes);
        self.ahead.set(self.ahead.get().step::<S>());
        // SAFETY: the bytes are within the block, and `Panel::unpack` checked that every row has it.
        unsafe { self.s.read_transposed(self.first.add(at), self.stride) }
    }

    /// In every byte, `width` bits from bit `from`, moved to bit `to`.
    #[inline(always)]
    fn bits(self, bytes: S::Words, from: usize, width: usize, to: usize) -> S::Words {
        let s = self.s;
        let moved = if from < to {
            s.shift_left(bytes, to - from)
        } else {
            s.shift_right(bytes, from - to)
        };
        s.and(moved, s.splat_word((((1 << width) - 1) << to) * 0x0101_0101))
    }

    /// Byte `index` of every word, as a number.
    #[inline(always)]
    fn byte(self, bytes: S::Words, index: usize) -> S::Floats {
        let s = self.s;
        s.to_floats(s.and(s.shift_right(bytes, 8 * index), s.splat_word(0xff)))
    }

    /// 32 codes from the 16 bytes at `at`: the low nibbles, then the high ones.
    #[inline(always)]
    fn nibbles(self, at: usize) -> [S::Words; 8] {
        let words = self.words(at);
        let mut codes = [words[0]; 8];
        for i in 0..4 {
            (codes[i], codes[4 + i]) = (self.bits(words[i], 0, 4, 0), self.bits(words[i], 4, 4, 0));
        }
        codes
    }

    /// The same, with bit `i` of `fifths` on top of code `i`.
    #[inline(always)]
    fn five_bits(self, at: usize, fifths: S::Words) -> [S::Words; 8] {
        let (s, mut codes) = (self.s, self.nibbles(at));
        for i in 0..8 {
            let four = s.and(s.shift_right(fifths, 4 * i), s.splat_word(15));
            // The product has bit `j` of the four at bit 4 of byte `j`.
            let spread = s.mul_words(four, s.splat_word(0x0204_0810));
            codes[i] = s.or(codes[i], self.bits(spread, 4, 1, 4));
        }
        codes
    }

    /// The levels that the nibbles at `at` stand for.
    #[inline(always)]
    fn levels(self, at: usize) -> [S::Words; 8] {
        let mut codes = self.nibbles(at);
        for code in &mut codes {
            *code = self.signed(self.s.look_up(IQ4_LEVELS, *code));
        }
        codes
    }

    #[inline(always)]
    fn signed(self, bytes: S::Words) -> S::Words {
        self.s.xor(bytes, self.s.splat_word(u32::from(S::SIGNED_ZERO) * 0x0101_0101))
    }
}

impl<S: Simd> Panel<S> {
    /// Unpacks the first `cols` columns of rows that begin every `stride` bytes.
    pub fn unpack(
        &mut self,
        s: S,
        ty: WeightType,
        rows: &[u8],
        stride: usize,
        cols: usize,
        ahead: &mut Ahead,
    ) {
        macro_rules! by_type {
            ($($ty:ident => $unpack:ident),*) => {
                match ty {
                    $(WeightType::$ty => s.enter(#[inline(always)] || {
                        let (values, bytes) = const { WeightType::$ty.block() };
                        let (blocks, fetch) = (cols.min(PANEL) / values, &Cell::new(*ahead));
                        assert!((S::LANES - 1) * stride + blocks * bytes <= rows.len());
                        for index in 0..blocks {
                            let first = rows.as_ptr().wrapping_add(index * bytes);
                            self.$unpack(Block { s, first, bytes, stride, ahead: fetch }, index);
                        }
                        *ahead = fetch.get();
                    }),)*
                    WeightType::F32 | WeightType::F16 | WeightType::BF16 => unreachable!(),
                }
            };
        }
        by_type!(
            Q4_0 => q4_0, Q4_1 => q4_1, Q5_0 => q5_0, Q5_1 => q5_1, Q8_0 => q8_0, Q2_K => q2_k,
            Q3_K => q3_k, Q4_K => q4_k, Q5_K => q5_k, Q6_K => q6_k, IQ4_NL => iq4_nl, IQ4_XS => iq4_xs
        );
    }

    #[inline(always)]
    fn set(&mut self, group: usize, scale: S::Floats, codes: [S::Words; 8]) {
        self.scales[group] = scale;
        self.codes.as_chunks_mut().0[group] = codes;
    }

    #[inline(always)]
    fn q4_0(&mut self, b: Block<S>, index: usize) {
        self.set(index, b.s.split_f16(b.words(0)[0])[0], b.nibbles(2));
    }

    #[inline(always)]
    fn q4_1(&mut self, b: Block<S>, index: usize) {
        let [d, min] = b.s.split_f16(b.words(0)[0]);
        self.set(index, d, b.nibbles(4));
        self.offsets[index] = min;
    }

    #[inline(always)]
    fn q5_0(&mut self, b: Block<S>, index: usize) {
        let (s, head) = (b.s, b.words(0));
        let fifths = s.or(s.shift_right(head[0], 16), s.shift_left(head[1], 16));
        self.set(index, s.split_f16(head[0])[0], b.five_bits(6, fifths));
    }

    #[inline(always)]
    fn q5_1(&mut self, b: Block<S>, index: usize) {
        let (s, head) = (b.s, b.words(0));
        let [d, min] = s.split_f16(head[0]);
        self.set(index, d, b.five_bits(8, head[1]));
        self.offsets[index] = s.mul_add(d, s.splat(16.0), min);
    }

    #[inline(always)]
    fn q8_0(&mut self, b: Block<S>, index: usize) {
        self.scales[index] = b.s.split_f16(b.words(0)[0])[0];
        for half in 0..2 {
            let words = b.words(2 + 16 * half);
            for i in 0..4 {
                self.codes[8 * index + 4 * half + i] = b.signed(words[i]);
            }
        }
    }

    #[inline(always)]
    fn iq4_nl(&mut self, b: Block<S>, index: usize) {
        self.set(index, b.s.split_f16(b.words(0)[0])[0], b.levels(2));
    }

    #[inline(always)]
    fn iq4_xs(&mut self, b: Block<S>, _: usize) {
        let (s, head) = (b.s, b.words(0));
        let d = s.split_f16(head[0])[0];
        for group in 0..8 {
            let low = b.bits(s.shift_right(head[1], 4 * group), 0, 4, 0);
            let high = b.bits(s.shift_right(head[0], 16 + 2 * group), 0, 2, 4);
            let scale = s.sub(b.byte(s.or(low, high), 0), s.splat(32.0));
            self.set(group, s.mul(d, scale), b.levels(8 + 16 * group));
        }
    }

    #[inline(always)]
    fn q2_k(&mut self, b: Block<S>, _: usize) {
        let (s, packed) = (b.s, b.words(0));
        let [d, d_min] = s.split_f16(b.words(68)[3]);
        let d_min = s.sub(s.splat(0.0), d_min);
        for word in 0..4 {
            let (scales, mins) = (b.bits(packed[word], 0, 4, 0), b.bits(packed[word], 4, 4, 0));
            for i in 0..4 {
                self.scales[4 * word + i] = s.mul(d, b.byte(scales, i));
                self.offsets[4 * word + i] = s.mul(d_min, b.byte(mins, i));
            }
        }
        for piece in 0..4 {
            let (words, first) = (b.words(16 + 16 * piece), piece / 2 * 32 + piece % 2 * 4);
            for layer in 0..4 {
                for i in 0..4 {
                    self.codes[first + 8 * layer + i] = b.bits(words[i], 2 * layer, 2, 0);
                }
            }
        }
    }

    #[inline(always)]
    fn q3_k(&mut self, b: Block<S>, _: usize) {
        let (s, packed) = (b.s, b.words(92));
        let d = s.split_f16(b.words(94)[3])[1];
        for word in 0..4 {
            let low = b.bits(packed[1 + word % 2], word / 2 * 4, 4, 0);
            let scales = s.or(low, b.bits(packed[3], 2 * word, 2, 4));
            for i in 0..4 {
                self.scales[4 * word + i] = s.mul(d, s.sub(b.byte(scales, i), s.splat(32.0)));
            }
        }
        for side in 0..2 {
            let mut thirds = b.words(16 * side);
            for half in 0..2 {
                let words = b.words(32 + 32 * half + 16 * side);
                for i in 0..4 {
                    for layer in 0..4 {
                        self.codes[32 * half + 8 * layer + 4 * side + i] =
                            s.or(b.bits(words[i], 2 * layer, 2, 0), b.bits(thirds[i], layer, 1, 2));
                    }
                    thirds[i] = s.shift_right(thirds[i], 4);
                }
            }
        }
    }

    /// The 16 bytes that Q4_K and Q5_K open with.
    #[inline(always)]
    fn scales_and_minimums(&mut self, b: Block<S>) {
        let (s, [factors, scales, mins, rest]) = (b.s, b.words(0));
        let [d, d_min] = s.split_f16(factors);
        let d_min = s.sub(s.splat(0.0), d_min);
        let scales =
            [b.bits(scales, 0, 6, 0), s.or(b.bits(rest, 0, 4, 0), b.bits(scales, 6, 2, 4))];
        let mins = [b.bits(mins, 0, 6, 0), s.or(b.bits(rest, 4, 4, 0), b.bits(mins, 6, 2, 4))];
        for group in 0..8 {
            self.scales[group] = s.mul(d, b.byte(scales[group / 4], group % 4));
            self.offsets[group] = s.mul(d_min, b.byte(mins[group / 4], group % 4));
        }
    }

    #[inline(always)]
    fn q4_k(&mut self, b: Block<S>, _: usize) {
        self.scales_and_minimums(b);
        for piece in 0..8 {
            let (codes, first) = (b.nibbles(16 + 16 * piece), piece / 2 * 16 + piece % 2 * 4);
            for i in 0..4 {
                (self.codes[first + i], self.codes[first + 8 + i]) = (codes[i], codes[4 + i]);
            }
        }
    }

    #[inline(always)]
    fn q5_k(&mut self, b: Block<S>, _: usize) {
        let s = b.s;
        self.scales_and_minimums(b);
        for group in 0..8 {
            self.offsets[group] = s.mul_add(self.scales[group], s.splat(16.0), self.offsets[group]);
        }
        for side in 0..2 {
            let mut fifths = b.words(16 + 16 * side);
            for pair in 0..4 {
                let (codes, first) = (b.nibbles(48 + 32 * pair + 16 * side), 16 * pair + 4 * side);
                for i in 0..4 {
                    self.codes[first + i] = s.or(codes[i], b.bits(fifths[i], 0, 1, 4));
                    self.codes[first + 8 + i] = s.or(codes[4 + i], b.bits(fifths[i], 1, 1, 4));
                    fifths[i] = s.shift_right(fifths[i], 2);
                }
            }
        }
    }

    #[inline(always)]
    fn q6_k(&mut self, b: Block<S>, _: usize) {
        let (s, packed) = (b.s, b.words(192));
        let d = s.split_f16(b.words(194)[3])[1];
        // A signed byte at the top of a word converts to 2^24 times its value.
        let d = s.mul(d, s.splat(1.0 / 16_777_216.0));
        for word in 0..4 {
            for i in 0..4 {
                let top = s.and(s.shift_left(packed[word], 24 - 8 * i), s.splat_word(0xff << 24));
                self.scales[4 * word + i] = s.mul(d, s.to_floats(top));
            }
        }
        for piece in 0..4 {
            let (half, side) = (piece / 2, piece % 2);
            let tops = b.words(128 + 16 * piece);
            for layer in 0..2 {
                let codes = b.nibbles(64 * half + 32 * layer + 16 * side);
                let first = 32 * half + 8 * layer + 4 * side;
                for i in 0..4 {
                    self.codes[first + i] = s.or(codes[i], b.bits(tops[i], 2 * layer, 2, 4));
                    self.codes[first + 16 + i] =
                        s.or(codes[4 + i], b.bits(tops[i], 4 + 2 * layer, 2, 4));
                }
            }
        }
    }
}
