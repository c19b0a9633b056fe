//! The vector operations that the kernels are written in, once for every instruction set.
//!
//! A value of a type that implements [`Simd`] proves that the CPU has its instructions. They are
//! only fast when inlined into [`Simd::enter`], so whatever uses them is `#[inline(always)]` and
//! loops with `for`: a closure handed to an iterator might be compiled without the instructions.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod pairs;
mod portable;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use pairs::BytePairs;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {
    avx2::Avx2,
    avx512::{Avx512, Bf16Pairs},
};

use super::storage::{Plain, as_bytes};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;
/// What to keep of a byte of e4m3, sign-extended and shifted left by 7, to have an f16.
const E4M3_IN_F16: i16 = 0xbf80_u16 as i16;
/// Bytes in a cache line.
pub const LINE: usize = 64;

/// The range of the weight bytes that [`Simd::dot`] is given, which decides how it may sum them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Codes {
    /// Below 128, and a run's length times the greatest `|weight - zero|` is at most 512.
    Small,
    /// Below 128.
    Large,
    /// An i8 plus [`Simd::SIGNED_ZERO`].
    Signed,
}

pub trait Simd: Copy + Send + Sync {
    /// `LANES` of f32, laid out as an array.
    type Floats: Plain;
    /// `LANES` of 32 bits, each an integer or four bytes, laid out as an array.
    type Words: Plain;

    const LANES: usize;
    /// Whether there are 32 vector registers, not 16. Tiles are sized to fill them.
    const MANY_REGISTERS: bool;
    /// What [`Simd::dot`] wants added to weights that span the whole of an i8.
    const SIGNED_ZERO: u8;

    /// Runs `kernel`, an `#[inline(always)]` closure, as a function that has the instructions.
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// Has `a` computed before any later read begins. In long straight code the compiler would
    /// otherwise do all the reads first, and spill them.
    #[inline(always)]
    fn settle(self, _a: Self::Floats) {}

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The sum of each vector's lanes. All four are added in the same order.
    fn sums(self, vectors: [Self::Floats; 4]) -> [f32; 4];
    fn greatest(self, a: Self::Floats) -> f32;

    fn splat_word(self, value: u32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn mul_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, a: Self::Words, bits: usize) -> Self::Words;
    /// Shifts zeros in.
    fn shift_right(self, a: Self::Words, bits: usize) -> Self::Words;
    /// Replaces every byte, which is below 16, by its entry in `table`.
    fn look_up(self, table: [i8; 16], bytes: Self::Words) -> Self::Words;
    /// Looks every byte up. Each vector gives one of first bytes, and one of second bytes.
    #[inline(always)]
    fn look_up_pairs(self, table: &BytePairs, bytes: [Self::Words; 4]) -> [[Self::Words; 2]; 4] {
        let mut found = [[bytes[0]; 2]; 4];
        for i in 0..4 {
            let mut planes = [[0; 4 * MAX_LANES]; 2];
            for (at, &byte) in as_bytes(&bytes[i..=i]).iter().enumerate() {
                [planes[0][at], planes[1][at]] = table.pairs[usize::from(byte)];
            }
            found[i] = [self.load_words(&planes[0]), self.load_words(&planes[1])];
        }
        found
    }
    /// The bits of each lane's entry. The table's length is a power of two, and an index is taken
    /// modulo that.
    #[inline(always)]
    fn gather(self, table: &[[u8; 4]], indices: Self::Words) -> Self::Words {
        gather_by_loads(self, table, indices)
    }
    /// The bits of `a` that `mask` has, and the others of `b`.
    #[inline(always)]
    fn select(self, mask: u32, a: Self::Words, b: Self::Words) -> Self::Words {
        self.or(self.and(a, self.splat_word(mask)), self.and(b, self.splat_word(!mask)))
    }
    /// Converts signed integers.
    fn to_floats(self, a: Self::Words) -> Self::Floats;
    /// Converts the f16 in the low half of every word, and the one in the high half.
    fn split_f16(self, a: Self::Words) -> [Self::Floats; 2];
    fn to_bits(self, a: Self::Floats) -> Self::Words;
    fn with_bits(self, a: Self::Words) -> Self::Floats;

    /// Adds to each lane's running dot product its four weight bytes times the four i8 that `x` has
    /// in every lane.
    ///
    /// A run begins with [`Simd::dot_start`] and ends with [`Simd::dot_end`]; between them its form
    /// is private. It is exact.
    fn dot(self, run: Self::Words, w: Self::Words, x: Self::Words, codes: Codes) -> Self::Words;

    /// Of 16 or 32 bytes, the sum of every word's first two, and of every word's last two.
    fn sum_pairs(self, x: &[i8]) -> [i32; 2];

    /// The word that takes `zero` off every weight of a run, given [`Simd::sum_pairs`] of its `x`.
    #[inline(always)]
    fn dot_start(self, [low, high]: [i32; 2], zero: u8, _codes: Codes) -> u32 {
        ((low + high) * -i32::from(zero)) as u32
    }

    #[inline(always)]
    fn dot_end(self, run: Self::Words, _codes: Codes) -> Self::Floats {
        self.to_floats(run)
    }

    /// Lane `i` of vector `j` is word `j` of the 16 bytes at `first + i * stride`.
    ///
    /// # Safety
    /// Those bytes are readable.
    unsafe fn transpose_16(self, first: *const u8, stride: usize) -> [Self::Words; 4];

    /// The same for 32 bytes.
    ///
    /// # Safety
    /// Those bytes are readable.
    #[inline(always)]
    unsafe fn transpose_32(self, first: *const u8, stride: usize) -> [Self::Words; 8] {
        // SAFETY: the caller vouches for the bytes.
        let ([a, b, c, d], [e, f, g, h]) =
            unsafe { (self.transpose_16(first, stride), self.transpose_16(first.add(16), stride)) };
        [a, b, c, d, e, f, g, h]
    }

    /// # Safety
    /// `2 * LANES` bytes are readable.
    unsafe fn read_f16(self, from: *const u8) -> Self::Floats;
    /// # Safety
    /// `2 * LANES` bytes are readable.
    unsafe fn read_bf16(self, from: *const u8) -> Self::Floats;
    /// Bytes of e4m3, each as a 256th of its value: that is what its bits mean in an f16. The code
    /// for NaN, which no quantiser writes, stands for 480.
    ///
    /// # Safety
    /// `LANES` bytes are readable.
    unsafe fn read_e4m3(self, from: *const u8) -> Self::Floats;
    /// Rounds to the nearest f16, and fills the first `LANES` of `out`.
    fn store_f16(self, a: Self::Floats, out: &mut [u16]);
    /// Fills the first `LANES` of `out` with the low half of every word.
    fn store_low_halves(self, a: Self::Words, out: &mut [u16]);
    /// Converts the first `LANES` bytes, which are signed.
    fn load_i8(self, from: &[u8]) -> Self::Floats;

    /// Converts the first `LANES` of f16.
    #[inline(always)]
    fn load_f16(self, from: &[u8]) -> Self::Floats {
        // SAFETY: slicing checks the length.
        unsafe { self.read_f16(from[..2 * Self::LANES].as_ptr()) }
    }

    /// # Safety
    /// `4 * LANES` bytes are readable.
    #[inline(always)]
    unsafe fn read(self, from: *const u8) -> Self::Floats {
        // SAFETY: the caller vouches for the bytes, and any bits are valid floats.
        unsafe { from.cast::<Self::Floats>().read_unaligned() }
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Floats {
        // SAFETY: slicing checks the length.
        unsafe { self.read(from[..Self::LANES].as_ptr().cast()) }
    }

    #[inline(always)]
    fn load_words(self, from: &[u8]) -> Self::Words {
        // SAFETY: slicing checks the length.
        self.to_bits(unsafe { self.read(from[..4 * Self::LANES].as_ptr()) })
    }

    #[inline(always)]
    fn store(self, a: Self::Floats, out: &mut [f32]) {
        // SAFETY: slicing checks the length.
        unsafe { out[..Self::LANES].as_mut_ptr().cast::<Self::Floats>().write_unaligned(a) }
    }

    /// Loads at most `LANES` values, and zeros after them.
    #[inline(always)]
    fn load_some(self, from: &[f32]) -> Self::Floats {
        if from.len() >= Self::LANES {
            return self.load(from);
        }
        let mut padded = [0.0; MAX_LANES];
        padded[..from.len()].copy_from_slice(from);
        self.load(&padded)
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store_some(self, a: Self::Floats, out: &mut [f32]) {
        if out.len() >= Self::LANES {
            return self.store(a, out);
        }
        let mut padded = [0.0; MAX_LANES];
        self.store(a, &mut padded);
        out.copy_from_slice(&padded[..out.len()]);
    }

    #[inline(always)]
    fn sum(self, a: Self::Floats) -> f32 {
        self.sums([a; 4])[0]
    }

    /// Within 2 ulp from -87 to 88. It is exactly zero from -88 down, and level from 88 up.
    #[inline(always)]
    fn exp(self, x: Self::Floats) -> Self::Floats {
        self.exp_each([x])[0]
    }

    /// The same for several vectors, a step at a time, since each step waits for the one before.
    #[inline(always)]
    fn exp_each<const N: usize>(self, x: [Self::Floats; N]) -> [Self::Floats; N] {
        // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // ln 2 in two parts, the first short enough that its multiples are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
        let (mut rounded, mut rest) = (x, x);
        for i in 0..N {
            let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x[i]));
            rounded[i] = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(ROUNDER));
            let power = self.sub(rounded[i], self.splat(ROUNDER));
            rest[i] = self.mul_add(power, self.splat(-LN_2[0]), x);
            rest[i] = self.mul_add(power, self.splat(-LN_2[1]), rest[i]);
        }
        let mut series = [self.splat(1.0 / 5040.0); N];
        for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            for i in 0..N {
                series[i] = self.mul_add(series[i], rest[i], self.splat(1.0 / factorial));
            }
        }
        for i in 0..N {
            let power = self.with_bits(self.shift_left(self.to_bits(rounded[i]), 23));
            series[i] = self.mul(series[i], power);
        }
        series
    }
}

/// [`Simd::gather`] with a load for each lane.
#[inline(always)]
fn gather_by_loads<S: Simd>(s: S, table: &[[u8; 4]], indices: S::Words) -> S::Words {
    assert!(!table.is_empty());
    let indices = [s.and(indices, s.splat_word((table.len() - 1) as u32))];
    // Reading the indices from memory is cheaper than taking them out of a register.
    let indices = std::hint::black_box(indices.as_ptr()).cast::<u32>();
    let mut entries = [0; MAX_LANES];
    for lane in 0..S::LANES {
        // SAFETY: there is an index for each lane, and none is past the table's last entry.
        entries[lane] =
            u32::from_ne_bytes(unsafe { *table.get_unchecked(*indices.add(lane) as usize) });
    }
    s.load_words(as_bytes(&entries))
}

/// Asks for the cache line at any address, valid or not.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit Arm has the instruction, and it never faults.
    unsafe {
        let address = address.addr();
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Defines methods of [`Simd`] whose bodies are intrinsics that touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $out:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) -> $out {
            // SAFETY: `self` proves that the CPU has the instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Evaluates `$body` with the constant `$name` equal to `$count`, which is from 1 to `$most`.
macro_rules! with_count {
    ($name:ident = $count:expr, $most:expr, $body:expr) => {
        with_count!($name = $count, $most, $body, 1 2 3 4 5 6)
    };
    ($name:ident = $count:expr, $most:expr, $body:expr, $($n:literal)+) => {
        match $count {
            $($n => if const { $n <= $most } {
                const $name: usize = $n;
                $body
            } else {
                unreachable!("the tile has too many rows")
            },)+
            count => unreachable!("no tile has {count} rows"),
        }
    };
}
pub(super) use with_count;
