//! NEON, which every 64-bit Arm has, with or without the dot-product instructions of Armv8.2.
//!
//! Those only speed up sums of integers, so both kinds give the same bits.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{BytePairs, Codes, E4M3_IN_F16, Simd, intrinsics};
use crate::cpu::storage::Plain;

/// `SDOT` is whether it multiplies bytes with that instruction.
#[derive(Debug, Clone, Copy)]
pub struct Neon<const SDOT: bool>(());

// SAFETY: a vector of numbers.
unsafe impl Plain for float32x4_t {}
// SAFETY: a vector of numbers.
unsafe impl Plain for uint32x4_t {}

impl<const SDOT: bool> Neon<SDOT> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon")
            && (!SDOT || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Self(()))
    }

    // The intrinsics that reinterpret f16 would need an extension, which converting it does not.
    intrinsics! {
        fn widen_f16(bits: uint16x4_t) -> float32x4_t {
            vcvt_f32_f16(transmute::<uint16x4_t, float16x4_t>(bits))
        }
        fn round_to_f16(a: float32x4_t) -> [u16; 4] {
            transmute::<float16x4_t, [u16; 4]>(vcvt_f16_f32(a))
        }
        fn widen_i8(bytes: [u8; 4]) -> int16x4_t {
            vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(u32::from_le_bytes(bytes)))))
        }
    }
}

/// The intrinsic is not stable. With `x` as an element, its load needs no copying across lanes.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut run: uint32x4_t, w: uint32x4_t, x: uint32x4_t) -> uint32x4_t {
    let x = vgetq_lane_f32::<0>(vreinterpretq_f32_u32(x));
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {run:v}.4s, {w:v}.16b, {x:v}.4b[0]",
            run = inout(vreg) run, w = in(vreg) w, x = in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    run
}

impl<const SDOT: bool> Simd for Neon<SDOT> {
    type Floats = float32x4_t;
    type Words = uint32x4_t;

    const LANES: usize = 4;
    const MANY_REGISTERS: bool = true;
    const SIGNED_ZERO: u8 = 0;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "dotprod")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[inline(never)]
        fn plain<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        if const { SDOT } { unsafe { enabled(kernel) } } else { plain(kernel) }
    }

    #[inline(always)]
    fn settle(self, a: float32x4_t) {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {:v} */", in(vreg) a, options(nostack, preserves_flags)) }
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        // Neither of Arm's own maxima gives `b` for a NaN on both sides.
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcgtq_f32(a, b), a, b) }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vbslq_f32(vcltq_f32(a, b), a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }
        fn sums(vectors: [float32x4_t; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            transmute::<float32x4_t, [f32; 4]>(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)))
        }
        fn greatest(a: float32x4_t) -> f32 { vmaxnmvq_f32(a) }

        fn splat_word(value: u32) -> uint32x4_t { vdupq_n_u32(value) }
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vandq_u32(a, b) }
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vorrq_u32(a, b) }
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { veorq_u32(a, b) }
        fn mul_words(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t { vmulq_u32(a, b) }
        fn shift_left(a: uint32x4_t, bits: usize) -> uint32x4_t {
            vshlq_u32(a, vdupq_n_s32(bits as i32))
        }
        fn shift_right(a: uint32x4_t, bits: usize) -> uint32x4_t {
            vshlq_u32(a, vdupq_n_s32(-(bits as i32)))
        }
        fn look_up(table: [i8; 16], bytes: uint32x4_t) -> uint32x4_t {
            let table = transmute::<[i8; 16], uint8x16_t>(table);
            vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(bytes)))
        }
        fn select(mask: u32, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
            vbslq_u32(vdupq_n_u32(mask), a, b)
        }
        fn to_floats(a: uint32x4_t) -> float32x4_t { vcvtq_f32_s32(vreinterpretq_s32_u32(a)) }
        fn to_bits(a: float32x4_t) -> uint32x4_t { vreinterpretq_u32_f32(a) }
        fn with_bits(a: uint32x4_t) -> float32x4_t { vreinterpretq_f32_u32(a) }
    }

    #[inline(always)]
    fn split_f16(self, a: uint32x4_t) -> [float32x4_t; 2] {
        // SAFETY: `self` proves that the CPU has the instructions.
        let (low, high) = unsafe { (vmovn_u32(a), vshrn_n_u32::<16>(a)) };
        [self.widen_f16(low), self.widen_f16(high)]
    }

    /// A look-up takes 64 entries, and gives zero for an index past them.
    #[inline(always)]
    fn look_up_pairs(self, table: &BytePairs, bytes: [uint32x4_t; 4]) -> [[uint32x4_t; 2]; 4] {
        let mut found = [[self.splat_word(0); 2]; 4];
        for quarter in 0..4 {
            for plane in 0..2 {
                let entries = &table.planes[plane][64 * quarter..][..64];
                // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
                unsafe {
                    let entries = vld1q_u8_x4(entries.as_ptr());
                    for i in 0..4 {
                        let indices =
                            self.xor(bytes[i], self.splat_word(0x4040_4040 * quarter as u32));
                        let some = vqtbl4q_u8(entries, vreinterpretq_u8_u32(indices));
                        found[i][plane] = self.or(found[i][plane], vreinterpretq_u32_u8(some));
                    }
                }
            }
        }
        found
    }

    /// Weights below 128 are signed bytes too. No `x` is -128, so two products fit an i16.
    #[inline(always)]
    fn dot(self, run: uint32x4_t, w: uint32x4_t, x: uint32x4_t, _codes: Codes) -> uint32x4_t {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            if const { SDOT } {
                return sdot(run, w, x);
            }
            let (w, x) = (vreinterpretq_s8_u32(w), vreinterpretq_s8_u32(x));
            let pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
            vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(run), pairs))
        }
    }

    #[inline(always)]
    fn sum_pairs(self, x: &[i8]) -> [i32; 2] {
        // SAFETY: every load is of a whole chunk, and `self` proves that the CPU has the instructions.
        let both = unsafe {
            let mut pairs = vdupq_n_s16(0);
            for bytes in x.as_chunks::<16>().0 {
                pairs = vpadalq_s8(pairs, vld1q_s8(bytes.as_ptr()));
            }
            let four = vaddl_s16(vget_low_s16(pairs), vget_high_s16(pairs));
            vadd_s32(vget_low_s32(four), vget_high_s32(four))
        };
        // SAFETY: a vector is laid out as an array.
        unsafe { transmute::<int32x2_t, [i32; 2]>(both) }
    }

    #[inline(always)]
    unsafe fn transpose_16(self, first: *const u8, stride: usize) -> [uint32x4_t; 4] {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let a = vreinterpretq_u32_u8(vld1q_u8(first));
            let b = vreinterpretq_u32_u8(vld1q_u8(first.add(stride)));
            let c = vreinterpretq_u32_u8(vld1q_u8(first.add(2 * stride)));
            let d = vreinterpretq_u32_u8(vld1q_u8(first.add(3 * stride)));
            let (ac_low, ac_high) = (vzip1q_u32(a, c), vzip2q_u32(a, c));
            let (bd_low, bd_high) = (vzip1q_u32(b, d), vzip2q_u32(b, d));
            [
                vzip1q_u32(ac_low, bd_low),
                vzip2q_u32(ac_low, bd_low),
                vzip1q_u32(ac_high, bd_high),
                vzip2q_u32(ac_high, bd_high),
            ]
        }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u8) -> float32x4_t {
        // SAFETY: the caller vouches for the bytes.
        self.widen_f16(unsafe { from.cast::<uint16x4_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u8) -> float32x4_t {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        self.with_bits(unsafe { vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned()) })
    }

    #[inline(always)]
    unsafe fn read_e4m3(self, from: *const u8) -> float32x4_t {
        // SAFETY: the caller vouches for the bytes, and `self` for the instructions.
        unsafe {
            let shifted = vshl_n_s16::<7>(self.widen_i8(from.cast::<[u8; 4]>().read()));
            self.widen_f16(vreinterpret_u16_s16(vand_s16(shifted, vdup_n_s16(E4M3_IN_F16))))
        }
    }

    #[inline(always)]
    fn store_low_halves(self, a: uint32x4_t, out: &mut [u16]) {
        // SAFETY: slicing checks the length, and `self` proves that the CPU has the instructions.
        unsafe { vst1_u16(out[..Self::LANES].as_mut_ptr(), vmovn_u32(a)) }
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8]) -> float32x4_t {
        let halves = self.widen_i8(from.as_chunks().0[0]);
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { vcvtq_f32_s32(vmovl_s16(halves)) }
    }

    #[inline(always)]
    fn store_f16(self, a: float32x4_t, out: &mut [u16]) {
        out[..Self::LANES].copy_from_slice(&self.round_to_f16(a));
    }
}
