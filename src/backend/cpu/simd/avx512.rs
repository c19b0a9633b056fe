//! AVX-512 F, BW, VL, DQ and VNNI: Cascade Lake, Zen 4 and later.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Avx2, BytePairs, Codes, E4M3_IN_F16, Simd, intrinsics};
use crate::cpu::storage::Plain;

#[derive(Debug, Clone, Copy)]
pub struct Avx512(Avx2);

// SAFETY: a vector of numbers.
unsafe impl Plain for __m512 {}
// SAFETY: a vector of numbers.
unsafe impl Plain for __m512i {}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }

    /// 16 bytes from each of four places.
    ///
    /// # Safety
    /// Those bytes, `stride` apart, are readable.
    #[inline(always)]
    unsafe fn read_quarters(self, first: *const u8, stride: usize) -> __m512i {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let all = _mm512_castsi128_si512(_mm_loadu_si128(first.cast()));
            let all = _mm512_inserti32x4::<1>(all, _mm_loadu_si128(first.add(stride).cast()));
            let all = _mm512_inserti32x4::<2>(all, _mm_loadu_si128(first.add(2 * stride).cast()));
            _mm512_inserti32x4::<3>(all, _mm_loadu_si128(first.add(3 * stride).cast()))
        }
    }

    /// 32 bytes from each of two places.
    ///
    /// # Safety
    /// Those bytes, `stride` apart, are readable.
    #[inline(always)]
    unsafe fn read_halves(self, first: *const u8, stride: usize) -> __m512i {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let low = _mm512_castsi256_si512(_mm256_loadu_si256(first.cast()));
            _mm512_inserti64x4::<1>(low, _mm256_loadu_si256(first.add(stride).cast()))
        }
    }

    /// The pair for the low byte of every 16 bits.
    #[inline(always)]
    fn look_up_halves(self, table: &BytePairs, halves: __m512i) -> __m512i {
        let mut quarters = [halves; 4];
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            for i in 0..4 {
                let bytes = table.pairs[64 * i..].as_flattened();
                let (low, high) = (self.load_words(bytes), self.load_words(&bytes[64..]));
                quarters[i] = _mm512_permutex2var_epi16(low, halves, high);
            }
            let is_odd = _mm512_test_epi16_mask(halves, _mm512_set1_epi16(64));
            let is_upper = _mm512_test_epi16_mask(halves, _mm512_set1_epi16(128));
            let lower = _mm512_mask_blend_epi16(is_odd, quarters[0], quarters[1]);
            let upper = _mm512_mask_blend_epi16(is_odd, quarters[2], quarters[3]);
            _mm512_mask_blend_epi16(is_upper, lower, upper)
        }
    }

    intrinsics! {
        fn transpose_quarters(a: __m512i, b: __m512i, c: __m512i, d: __m512i) -> [__m512i; 4] {
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                _mm512_unpacklo_epi64(ab_low, cd_low),
                _mm512_unpackhi_epi64(ab_low, cd_low),
                _mm512_unpacklo_epi64(ab_high, cd_high),
                _mm512_unpackhi_epi64(ab_high, cd_high),
            ]
        }
        fn add_halves(a: __m512) -> __m256 {
            _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a))
        }
    }
}

impl Simd for Avx512 {
    type Floats = __m512;
    type Words = __m512i;

    const LANES: usize = 16;
    const MANY_REGISTERS: bool = true;
    const SIGNED_ZERO: u8 = 128;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn settle(self, a: __m512) {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn barrier(a: __m512) {
            // SAFETY: there is no instruction.
            unsafe { asm!("/* {} */", in(zmm_reg) a, options(nostack, preserves_flags)) }
        }
        // SAFETY: `self` proves that the CPU has the register.
        unsafe { barrier(a) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn greatest(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }

        fn splat_word(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn mul_words(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i {
            _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(a: __m512i, bits: usize) -> __m512i {
            _mm512_srl_epi32(a, _mm_cvtsi32_si128(bits as i32))
        }
        fn look_up(table: [i8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(transmute::<[[i8; 16]; 4], __m512i>([table; 4]), bytes)
        }
        fn to_floats(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn split_f16(a: __m512i) -> [__m512; 2] {
            let high = _mm512_srli_epi32::<16>(a);
            [_mm512_cvtph_ps(_mm512_cvtepi32_epi16(a)), _mm512_cvtph_ps(_mm512_cvtepi32_epi16(high))]
        }
        fn to_bits(a: __m512) -> __m512i { _mm512_castps_si512(a) }
        fn with_bits(a: __m512i) -> __m512 { _mm512_castsi512_ps(a) }
    }

    #[inline(always)]
    fn sums(self, [a, b, c, d]: [__m512; 4]) -> [f32; 4] {
        let (a, b) = (self.add_halves(a), self.add_halves(b));
        self.0.sums([a, b, self.add_halves(c), self.add_halves(d)])
    }

    #[inline(always)]
    fn sum_pairs(self, x: &[i8]) -> [i32; 2] {
        self.0.sum_pairs(x)
    }

    #[inline(always)]
    fn look_up_pairs(self, table: &BytePairs, bytes: [__m512i; 4]) -> [[__m512i; 2]; 4] {
        let mut found = [[bytes[0]; 2]; 4];
        for i in 0..4 {
            let even = self.look_up_halves(table, bytes[i]);
            let odd = self.look_up_halves(table, self.shift_right(bytes[i], 8));
            found[i] = [
                self.select(0x00ff_00ff, even, self.shift_left(odd, 8)),
                self.select(0x00ff_00ff, self.shift_right(even, 8), odd),
            ];
        }
        found
    }

    #[inline(always)]
    fn gather(self, table: &[[u8; 4]], indices: __m512i) -> __m512i {
        assert!(!table.is_empty());
        if table.len() == 8 || table.len() == 16 {
            let (low, high) = (table.as_flattened(), table[table.len() - 8..].as_flattened());
            // SAFETY: `self` proves that the CPU has the instructions.
            return unsafe {
                let low = _mm512_castsi256_si512(self.0.load_words(low));
                _mm512_permutexvar_epi32(
                    indices,
                    _mm512_inserti64x4::<1>(low, self.0.load_words(high)),
                )
            };
        }
        let indices = self.and(indices, self.splat_word((table.len() - 1) as u32 & u32::MAX >> 1));
        // SAFETY: no index is past the last, and `self` proves that the CPU has the instruction.
        unsafe { _mm512_i32gather_epi32::<4>(indices, table.as_ptr().cast()) }
    }

    #[inline(always)]
    fn dot(self, run: __m512i, w: __m512i, x: __m512i, _codes: Codes) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm512_dpbusd_epi32(run, w, x) }
    }

    #[inline(always)]
    unsafe fn transpose_16(self, first: *const u8, stride: usize) -> [__m512i; 4] {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let a = self.read_quarters(first, 4 * stride);
            let b = self.read_quarters(first.add(stride), 4 * stride);
            let c = self.read_quarters(first.add(2 * stride), 4 * stride);
            let d = self.read_quarters(first.add(3 * stride), 4 * stride);
            self.transpose_quarters(a, b, c, d)
        }
    }

    #[inline(always)]
    unsafe fn transpose_32(self, first: *const u8, stride: usize) -> [__m512i; 8] {
        let (mut low, mut high) = ([self.splat_word(0); 4], [self.splat_word(0); 4]);
        for i in 0..4 {
            // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
            unsafe {
                let a = self.read_halves(first.add(i * stride), 4 * stride);
                let b = self.read_halves(first.add((8 + i) * stride), 4 * stride);
                low[i] = _mm512_shuffle_i32x4::<0b10_00_10_00>(a, b);
                high[i] = _mm512_shuffle_i32x4::<0b11_01_11_01>(a, b);
            }
        }
        let [a, b, c, d] = self.transpose_quarters(low[0], low[1], low[2], low[3]);
        let [e, f, g, h] = self.transpose_quarters(high[0], high[1], high[2], high[3]);
        [a, b, c, d, e, f, g, h]
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u8) -> __m512 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u8) -> __m512 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        let words = unsafe { _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())) };
        self.with_bits(self.shift_left(words, 16))
    }

    #[inline(always)]
    unsafe fn read_e4m3(self, from: *const u8) -> __m512 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let shifted =
                _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(E4M3_IN_F16)))
        }
    }

    #[inline(always)]
    fn store_low_halves(self, a: __m512i, out: &mut [u16]) {
        let out = out[..Self::LANES].as_mut_ptr().cast();
        // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
        unsafe { _mm256_storeu_si256(out, _mm512_cvtepi32_epi16(a)) }
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8]) -> __m512 {
        let from = from[..Self::LANES].as_ptr().cast();
        // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
        self.to_floats(unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(from)) })
    }

    #[inline(always)]
    fn store_f16(self, a: __m512, out: &mut [u16]) {
        let out = out[..Self::LANES].as_mut_ptr().cast();
        // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
        unsafe { _mm256_storeu_si256(out, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)) }
    }
}

/// Proof that the CPU also multiplies pairs of bf16, at twice the rate of f32.
#[derive(Debug, Clone, Copy)]
pub struct Bf16Pairs(Avx512);

impl Bf16Pairs {
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    pub fn base(self) -> Avx512 {
        self.0
    }

    /// As [`Simd::enter`].
    #[inline(always)]
    pub fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512bf16")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { enabled(kernel) }
    }

    /// What [`Bf16Pairs::read_e4m3`] adds to a code's bits to have the bf16 nearest to its value
    /// times `scale`: a table for subnormal codes, and one for the others. Rounding does not depend
    /// on the exponent, so each has an entry for every fraction.
    #[inline(always)]
    pub fn e4m3_tables(self, scale: f32) -> [__m512i; 2] {
        // SAFETY: any bits are valid integers, and `self` proves that the CPU has the instructions.
        unsafe {
            // The first 16 codes are evenly spaced.
            let codes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let values = _mm512_mul_ps(_mm512_cvtepi32_ps(codes), _mm512_set1_ps(1.0 / 512.0));
            let rounded = _mm512_cvtneps_pbh(_mm512_mul_ps(values, _mm512_set1_ps(scale)));
            let own_bits = _mm512_cvtepi32_epi16(_mm512_slli_epi32::<4>(codes));
            let both = _mm256_sub_epi16(transmute::<__m256bh, __m256i>(rounded), own_bits);
            let normal = _mm512_broadcast_i32x4(_mm256_extracti128_si256::<1>(both));
            [_mm512_zextsi256_si512(both), normal]
        }
    }

    /// 32 bytes of e4m3, scaled and rounded to bf16.
    ///
    /// # Safety
    /// The bytes are readable.
    #[inline(always)]
    pub unsafe fn read_e4m3(self, from: *const u8, [subnormal, normal]: [__m512i; 2]) -> __m512 {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let codes = _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast()));
            let is_subnormal = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78));
            let entries = _mm512_permutexvar_epi16(codes, normal);
            let entries = _mm512_mask_permutexvar_epi16(entries, is_subnormal, codes, subnormal);
            let in_place = _mm512_set1_epi16(0x87f0_u16 as i16);
            let own_bits = _mm512_and_si512(_mm512_slli_epi16::<4>(codes), in_place);
            _mm512_castsi512_ps(_mm512_add_epi16(own_bits, entries))
        }
    }

    /// Adds to each lane of `sum` the products of the two bf16 in that lane of `a` and of `b`.
    #[inline(always)]
    pub fn dot(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: any bits are valid bf16, and `self` proves that the CPU has the instruction.
        unsafe {
            _mm512_dpbf16_ps(
                sum,
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            )
        }
    }
}
