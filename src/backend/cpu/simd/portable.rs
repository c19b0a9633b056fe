//! Plain Rust on four lanes. It never fuses a multiply and an add, so it has the same bits anywhere.

use std::array::from_fn;

use half::f16;

use super::{Codes, E4M3_IN_F16, Simd};

#[derive(Debug, Clone, Copy)]
pub struct Portable;

type Floats = [f32; 4];
type Words = [u32; 4];

/// Defines methods whose every lane is an expression in the same lane of their arguments.
macro_rules! lanewise {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) -> $out {
            let lane = |$($arg: <$ty as IntoIterator>::Item),*| $body;
            [lane($($arg[0]),*), lane($($arg[1]),*), lane($($arg[2]),*), lane($($arg[3]),*)]
        }
    )*};
}

impl Simd for Portable {
    type Floats = Floats;
    type Words = Words;

    const LANES: usize = 4;
    const MANY_REGISTERS: bool = false;
    const SIGNED_ZERO: u8 = 0;

    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    lanewise! {
        fn add(a: Floats, b: Floats) -> Floats { a + b }
        fn sub(a: Floats, b: Floats) -> Floats { a - b }
        fn mul(a: Floats, b: Floats) -> Floats { a * b }
        fn div(a: Floats, b: Floats) -> Floats { a / b }
        fn max(a: Floats, b: Floats) -> Floats { if a > b { a } else { b } }
        fn min(a: Floats, b: Floats) -> Floats { if a < b { a } else { b } }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { a * b + c }
        fn and(a: Words, b: Words) -> Words { a & b }
        fn or(a: Words, b: Words) -> Words { a | b }
        fn xor(a: Words, b: Words) -> Words { a ^ b }
        fn mul_words(a: Words, b: Words) -> Words { a.wrapping_mul(b) }
        fn to_floats(a: Words) -> Floats { a as i32 as f32 }
        fn to_bits(a: Floats) -> Words { a.to_bits() }
        fn with_bits(a: Words) -> Floats { f32::from_bits(a) }
    }

    #[inline]
    fn splat(self, value: f32) -> Floats {
        [value; 4]
    }

    #[inline]
    fn sums(self, vectors: [Floats; 4]) -> [f32; 4] {
        vectors.map(|[a, b, c, d]| (a + c) + (b + d))
    }

    #[inline]
    fn greatest(self, [a, b, c, d]: Floats) -> f32 {
        a.max(c).max(b.max(d))
    }

    #[inline]
    fn splat_word(self, value: u32) -> Words {
        [value; 4]
    }

    #[inline]
    fn shift_left(self, a: Words, bits: usize) -> Words {
        a.map(|word| word << bits)
    }

    #[inline]
    fn shift_right(self, a: Words, bits: usize) -> Words {
        a.map(|word| word >> bits)
    }

    #[inline]
    fn look_up(self, table: [i8; 16], bytes: Words) -> Words {
        let entry = |byte: u8| table[usize::from(byte & 15)] as u8;
        bytes.map(|word| u32::from_le_bytes(word.to_le_bytes().map(entry)))
    }

    #[inline]
    fn split_f16(self, a: Words) -> [Floats; 2] {
        [0, 16].map(|bits| a.map(|word| f16::from_bits((word >> bits) as u16).to_f32()))
    }

    #[inline]
    fn sum_pairs(self, x: &[i8]) -> [i32; 2] {
        let pair = |word: &[i8], at: usize| i32::from(word[at]) + i32::from(word[at + 1]);
        [0, 2].map(|at| x.chunks_exact(4).map(|word| pair(word, at)).sum())
    }

    #[inline]
    fn dot(self, run: Words, w: Words, x: Words, _codes: Codes) -> Words {
        from_fn(|i| {
            let term = |bits: u32| (w[i] >> bits) as i8 as i32 * (x[i] >> bits) as i8 as i32;
            run[i].wrapping_add_signed(term(0) + term(8) + term(16) + term(24))
        })
    }

    #[inline]
    unsafe fn transpose_16(self, first: *const u8, stride: usize) -> [Words; 4] {
        // SAFETY: the caller vouches for the bytes.
        let word = |i, j| unsafe { first.add(i * stride).cast::<u32>().add(j).read_unaligned() };
        from_fn(|j| from_fn(|i| word(i, j)))
    }

    #[inline]
    unsafe fn read_f16(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the bytes.
        unsafe { from.cast::<[f16; 4]>().read_unaligned() }.map(f16::to_f32)
    }

    #[inline]
    unsafe fn read_bf16(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the bytes.
        let halves = unsafe { from.cast::<[u16; 4]>().read_unaligned() };
        halves.map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline]
    unsafe fn read_e4m3(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the bytes.
        let codes = unsafe { from.cast::<[i8; 4]>().read() };
        codes.map(|code| f16::from_bits((i16::from(code) << 7 & E4M3_IN_F16) as u16).to_f32())
    }

    #[inline]
    fn store_low_halves(self, a: Words, out: &mut [u16]) {
        out[..4].copy_from_slice(&a.map(|word| word as u16));
    }

    #[inline]
    fn load_i8(self, from: &[u8]) -> Floats {
        from_fn(|i| f32::from(from[i] as i8))
    }

    #[inline]
    fn store_f16(self, a: Floats, out: &mut [u16]) {
        out[..4].copy_from_slice(&a.map(|value| f16::from_f32(value).to_bits()));
    }
}
