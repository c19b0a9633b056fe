//! AVX2 with FMA and F16C: Haswell, Zen and later.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{BytePairs, Codes, E4M3_IN_F16, Simd, gather_by_loads, intrinsics};
use crate::cpu::storage::Plain;

#[derive(Debug, Clone, Copy)]
pub struct Avx2(());

// SAFETY: a vector of numbers.
unsafe impl Plain for __m256 {}
// SAFETY: a vector of numbers.
unsafe impl Plain for __m256i {}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    intrinsics! {
        fn add_pairs(a: __m256i) -> __m256i { _mm256_madd_epi16(a, _mm256_set1_epi16(1)) }
        fn interleave_sums(a: __m256, b: __m256) -> __m256 {
            _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b))
        }
    }
}

/// Hides a sum from the compiler, which would regroup the additions until the registers spill.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {} */", inout(ymm_reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}

impl Simd for Avx2 {
    type Floats = __m256;
    type Words = __m256i;

    const LANES: usize = 8;
    const MANY_REGISTERS: bool = false;
    const SIGNED_ZERO: u8 = 0;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn settle(self, a: __m256) {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn barrier(a: __m256) {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", in(ymm_reg) a, options(nostack, preserves_flags)) }
        }
        // SAFETY: `self` proves that the CPU has the register.
        unsafe { barrier(a) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn greatest(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn splat_word(value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn mul_words(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn shift_left(a: __m256i, bits: usize) -> __m256i {
            _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(a: __m256i, bits: usize) -> __m256i {
            _mm256_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn look_up(table: [i8; 16], bytes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(transmute::<[[i8; 16]; 2], __m256i>([table; 2]), bytes)
        }
        fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn split_f16(a: __m256i) -> [__m256; 2] {
            let low = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
            let packed = _mm256_packus_epi32(low, _mm256_srli_epi32::<16>(a));
            let both = _mm256_permute4x64_epi64::<0b11_01_10_00>(packed);
            let (low, high) = (_mm256_castsi256_si128(both), _mm256_extracti128_si256::<1>(both));
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }
        fn to_bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }
        fn with_bits(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [__m256; 4]) -> [f32; 4] {
        let all = self.interleave_sums(self.interleave_sums(a, c), self.interleave_sums(b, d));
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all));
            transmute::<__m128, [f32; 4]>(four)
        }
    }

    #[inline(always)]
    fn gather(self, table: &[[u8; 4]], indices: __m256i) -> __m256i {
        if table.len() == 8 || table.len() == 16 {
            let (low, high) = (table.as_flattened(), table[table.len() - 8..].as_flattened());
            // SAFETY: `self` proves that the CPU has the instructions.
            return self.to_bits(unsafe {
                let low = _mm256_permutevar8x32_ps(self.with_bits(self.load_words(low)), indices);
                let high = _mm256_permutevar8x32_ps(self.with_bits(self.load_words(high)), indices);
                _mm256_blendv_ps(low, high, self.with_bits(self.shift_left(indices, 28)))
            });
        }
        // The gather instruction is slower than this on many of these CPUs.
        gather_by_loads(self, table, indices)
    }

    /// A shuffle looks up 16 entries, and gives zero for a negative index. So as an index is lowered
    /// by 16 at a time, it collects the differences between runs of 16 entries, up to its own run.
    #[inline(always)]
    fn look_up_pairs(self, table: &BytePairs, bytes: [__m256i; 4]) -> [[__m256i; 2]; 4] {
        let mut found = [[bytes[0]; 2]; 4];
        for first in [0, 2] {
            // Otherwise the compiler copies the table to the stack, at twice the size.
            let differences = &std::hint::black_box(table).differences;
            let mut sums = [[self.splat_word(0); 4]; 2];
            let low = self.splat_word(0x7f7f_7f7f);
            let mut indices = [self.and(bytes[first], low), self.and(bytes[first + 1], low)];
            // SAFETY: each load is of a whole run, and `self` proves that the CPU has the instructions.
            unsafe {
                for runs in differences {
                    for part in 0..4 {
                        let run = _mm_loadu_si128(runs[part].as_ptr().cast());
                        for i in 0..2 {
                            let run = _mm256_broadcastsi128_si256(run);
                            let entries = _mm256_shuffle_epi8(run, indices[i]);
                            sums[i][part] = opaque(self.xor(sums[i][part], entries));
                        }
                    }
                    for index in &mut indices {
                        *index = opaque(_mm256_sub_epi8(*index, _mm256_set1_epi8(16)));
                    }
                }
                for i in 0..2 {
                    let ([a, b, c, d], is_upper) = (sums[i], bytes[first + i]);
                    found[first + i] =
                        [_mm256_blendv_epi8(a, c, is_upper), _mm256_blendv_epi8(b, d, is_upper)];
                }
            }
        }
        found
    }

    /// A run of small codes is two i16 in each lane. They may wrap on the way, since the end fits.
    #[inline(always)]
    fn dot(self, run: __m256i, w: __m256i, x: __m256i, codes: Codes) -> __m256i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            opaque(match codes {
                Codes::Small => _mm256_add_epi16(run, _mm256_maddubs_epi16(w, x)),
                Codes::Large => _mm256_add_epi32(run, self.add_pairs(_mm256_maddubs_epi16(w, x))),
                Codes::Signed => {
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
                    _mm256_add_epi32(run, self.add_pairs(pairs))
                }
            })
        }
    }

    #[inline(always)]
    fn sum_pairs(self, x: &[i8]) -> [i32; 2] {
        // SAFETY: every load is of a whole chunk, and `self` proves that the CPU has the instructions.
        let both = unsafe {
            let mut pairs = _mm_setzero_si128();
            for bytes in x.as_chunks::<16>().0 {
                let bytes = _mm_loadu_si128(bytes.as_ptr().cast());
                pairs = _mm_add_epi16(pairs, _mm_maddubs_epi16(_mm_set1_epi8(1), bytes));
            }
            let pairs = _mm_add_epi16(pairs, _mm_srli_si128::<8>(pairs));
            _mm_cvtsi128_si32(_mm_add_epi16(pairs, _mm_srli_si128::<4>(pairs)))
        };
        [i32::from(both as i16), both >> 16]
    }

    #[inline(always)]
    fn dot_start(self, [low, high]: [i32; 2], zero: u8, codes: Codes) -> u32 {
        let factor = -i32::from(zero);
        match codes {
            Codes::Small => ((high * factor) << 16 | (low * factor) & 0xffff) as u32,
            _ => ((low + high) * factor) as u32,
        }
    }

    #[inline(always)]
    fn dot_end(self, run: __m256i, codes: Codes) -> __m256 {
        self.to_floats(if matches!(codes, Codes::Small) { self.add_pairs(run) } else { run })
    }

    #[inline(always)]
    unsafe fn transpose_16(self, first: *const u8, stride: usize) -> [__m256i; 4] {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let a = _mm256_loadu2_m128i(first.add(4 * stride).cast(), first.cast());
            let b = _mm256_loadu2_m128i(first.add(5 * stride).cast(), first.add(stride).cast());
            let c = _mm256_loadu2_m128i(first.add(6 * stride).cast(), first.add(2 * stride).cast());
            let d = _mm256_loadu2_m128i(first.add(7 * stride).cast(), first.add(3 * stride).cast());
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                _mm256_unpacklo_epi64(ab_low, cd_low),
                _mm256_unpackhi_epi64(ab_low, cd_low),
                _mm256_unpacklo_epi64(ab_high, cd_high),
                _mm256_unpackhi_epi64(ab_high, cd_high),
            ]
        }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u8) -> __m256 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u8) -> __m256 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        let words = unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())) };
        self.with_bits(self.shift_left(words, 16))
    }

    #[inline(always)]
    unsafe fn read_e4m3(self, from: *const u8) -> __m256 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(E4M3_IN_F16)))
        }
    }

    #[inline(always)]
    fn store_low_halves(self, a: __m256i, out: &mut [u16]) {
        let out = out[..Self::LANES].as_mut_ptr().cast();
        // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
        unsafe {
            let low = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
            let upper = _mm256_extracti128_si256::<1>(low);
            _mm_storeu_si128(out, _mm_packus_epi32(_mm256_castsi256_si128(low), upper));
        }
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8]) -> __m256 {
        let from = from[..Self::LANES].as_ptr().cast();
        // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
        self.to_floats(unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(from)) })
    }

    #[inline(always)]
    fn store_f16(self, a: __m256, out: &mut [u16]) {
        let out = out[..Self::LANES].as_mut_ptr().cast();
        // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
        unsafe { _mm_storeu_si128(out, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
    }
}
