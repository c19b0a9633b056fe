//! The meaning of every weight type, in plain loops. The kernels are tested against this.
#![allow(clippy::needless_range_loop, reason = "loops of fixed length become vectors")]

use std::hint::black_box;

use half::f16;

use super::{DECODED_COLS, IQ4_LEVELS, decoded};
use queuellm_formats::{E8M0, Float, UE4M3, WeightType};

/// Fills `out` with the values of one row of any type, given its codes, scales and biases, and its
/// matrix's [multiplier](queuellm_formats::Factors::multiplier).
pub fn dequantize_parts(ty: WeightType, parts: [&[u8]; 3], multiplier: f32, out: &mut [f32]) {
    let Some(decoder) = ty.decoder() else { return dequantize_inline(ty, parts, out) };
    for (index, out) in out.chunks_mut(DECODED_COLS).enumerate() {
        let (codes, scales) = decoded(ty, parts, multiplier, index * DECODED_COLS, out.len());
        for (col, (out, code)) in out.iter_mut().zip(codes).enumerate() {
            *out = scales[col / 16] * f32::from(decoder.levels[usize::from(code)]);
        }
    }
}

/// The same for a type that has no decoder. It is compiled into its caller, so that its loops get
/// the caller's vector instructions.
#[inline(always)]
pub fn dequantize_inline(ty: WeightType, [codes, scales, biases]: [&[u8]; 3], out: &mut [f32]) {
    assert!(
        codes.len() == ty.row_bytes(out.len()) && scales.len() == ty.factor_row_bytes(out.len())
    );
    match ty {
        WeightType::FP8(grid) => {
            let blocks = out.chunks_mut(grid.cols()).zip(codes.chunks(grid.cols()));
            for ((out, codes), scale) in blocks.zip(factors(grid.float, scales)) {
                out.iter_mut().zip(codes).for_each(|(out, &code)| *out = e4m3(code) * scale);
            }
        }
        WeightType::Affine { bits, factors: float, .. } => {
            let (bits, (values, bytes)) = (usize::from(bits), ty.block());
            let groups = out.chunks_mut(values).zip(codes.chunks(bytes));
            let pairs = factors(float, scales).zip(factors(float, biases));
            for ((out, codes), (scale, bias)) in groups.zip(pairs) {
                affine(bits, codes, scale, bias, out);
            }
        }
        _ => dequantize_blocks(ty, codes, out),
    }
}

/// One group. Eight codes fill whole bytes, from the lowest bit up.
#[inline(always)]
fn affine(bits: usize, codes: &[u8], scale: f32, bias: f32, out: &mut [f32]) {
    match bits {
        4 => {
            for (pairs, out) in codes.as_chunks::<16>().0.iter().zip(out.chunks_exact_mut(32)) {
                let mut spread = [[0; 2]; 16];
                for i in 0..16 {
                    let pair = u16::from(pairs[i]);
                    spread[i] = ((pair | pair << 4) & 0x0f0f).to_le_bytes();
                }
                scaled::<32>(black_box(spread).as_flattened(), 0, scale, bias, out);
            }
        }
        8 => {
            for (&codes, out) in codes.as_chunks::<32>().0.iter().zip(out.chunks_exact_mut(32)) {
                for i in 0..32 {
                    out[i] = f32::from(codes[i]) * scale + bias;
                }
            }
        }
        _ => {
            for (out, codes) in out.as_chunks_mut::<8>().0.iter_mut().zip(codes.chunks(bits)) {
                let packed = codes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                let code = |i| (packed >> (i * bits) & ((1 << bits) - 1)) as u8;
                *out = std::array::from_fn(|i| f32::from(code(i)) * scale + bias);
            }
        }
    }
}

/// The scales or the biases of a row.
pub fn factors(float: Float, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks_exact(float.bytes()).map(move |bytes| factor(float, bytes, 0))
}

/// One of them.
#[inline(always)]
pub fn factor(float: Float, bytes: &[u8], index: usize) -> f32 {
    match float {
        Float::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
        Float::F16 => half(&bytes[2 * index..]),
        Float::BF16 => brain(&bytes[2 * index..]),
        Float::E8M0 => E8M0[usize::from(bytes[index])],
        Float::UE4M3 => UE4M3[usize::from(bytes[index])],
    }
}

/// A sign, four bits of exponent with a bias of 7, and three of fraction. There is no infinity.
#[inline(always)]
fn e4m3(code: u8) -> f32 {
    let (sign, rest) = (u32::from(code & 0x80) << 24, i32::from(code & 0x7f));
    let normal = f32::from_bits(((rest << 20) + ((127 - 7) << 23)) as u32);
    let finite = if rest < 8 { rest as f32 / 512.0 } else { normal };
    f32::from_bits(if rest == 0x7f { f32::NAN } else { finite }.to_bits() | sign)
}

/// Fills `out` with the values of `bytes`, which holds exactly as many, in whole blocks.
pub fn dequantize(ty: WeightType, bytes: &[u8], out: &mut [f32]) {
    dequantize_parts(ty, [bytes, &[], &[]], 1.0, out);
}

#[inline(always)]
fn dequantize_blocks(ty: WeightType, bytes: &[u8], out: &mut [f32]) {
    use WeightType::*;
    assert!(out.len().is_multiple_of(ty.block().0));
    /// A loop of its own for each type: a closure might not be compiled into the caller.
    macro_rules! each {
        ($decode:expr) => {
            for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                $decode(block, out);
            }
        };
    }
    match ty {
        F32 => each!(|b: &[u8; 4], out: &mut [f32; 1]| *out = [f32::from_le_bytes(*b)]),
        F16 => each!(|b: &[u8; 2], out: &mut [f32; 1]| *out = [half(b)]),
        BF16 => each!(|b: &[u8; 2], out: &mut [f32; 1]| *out = [brain(b)]),
        Q4_0 => each!(q4_0),
        Q4_1 => each!(q4_1),
        Q5_0 => each!(q5_0),
        Q5_1 => each!(q5_1),
        Q8_0 => each!(q8_0),
        Q2_K => each!(q2_k),
        Q3_K => each!(q3_k),
        Q4_K => each!(q4_k),
        Q5_K => each!(q5_k),
        Q6_K => each!(q6_k),
        IQ4_NL => each!(iq4_nl),
        IQ4_XS => each!(iq4_xs),
        _ => panic!("{ty:?} has scales apart, or a decoder"),
    }
}

#[inline(always)]
fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

#[inline(always)]
fn brain(bytes: &[u8]) -> f32 {
    f32::from_le_bytes([0, 0, bytes[0], bytes[1]])
}

/// `N` fields of `BITS` bits, where each run of `RUN` bytes gives all of its lowest fields first.
#[inline(always)]
fn fields<const BITS: usize, const RUN: usize, const N: usize>(bytes: &[u8]) -> [u8; N] {
    let (mut fields, per_byte) = ([0; N], 8 / BITS);
    for layer in 0..N / RUN {
        let run = &bytes[layer / per_byte * RUN..][..RUN];
        for i in 0..RUN {
            fields[layer * RUN + i] = run[i] >> (layer % per_byte * BITS) & ((1 << BITS) - 1);
        }
    }
    fields
}

/// Puts `high` above the `BITS` of `low`.
#[inline(always)]
fn joined<const BITS: usize, const N: usize>(high: [u8; N], mut low: [u8; N]) -> [u8; N] {
    for i in 0..N {
        low[i] |= high[i] << BITS;
    }
    low
}

/// Adding this changes no bit, not even a zero's sign.
const NO_OFFSET: f32 = -0.0;

/// Each value is `scale * (code - zero) + offset`, where the difference is a signed byte.
#[inline(always)]
fn scaled<const N: usize>(codes: &[u8], zero: u8, scale: f32, offset: f32, out: &mut [f32]) {
    // A copy cannot overlap `out`, which the compiler must know to use vectors.
    let (codes, out): ([u8; N], _) = (codes[..N].try_into().expect("N codes"), &mut out[..N]);
    for i in 0..N {
        out[i] = scale * f32::from(codes[i].wrapping_sub(zero) as i8) + offset;
    }
}

/// Passing a small block's codes through memory keeps the compiler from taking them one at a time.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; 32] {
    black_box(fields::<4, 16, 32>(bytes))
}

#[inline(always)]
fn q4_0(b: &[u8; 18], out: &mut [f32; 32]) {
    scaled::<32>(&nibbles(&b[2..]), 8, half(b), NO_OFFSET, out);
}

#[inline(always)]
fn q4_1(b: &[u8; 20], out: &mut [f32; 32]) {
    scaled::<32>(&nibbles(&b[4..]), 0, half(b), half(&b[2..]), out);
}

/// Four bytes of fifth bits, then the nibbles.
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; 32] {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let mut fifths = [0; 32];
    for i in 0..4 {
        // Each of eight copies keeps its own bit, which the sum then carries to the top.
        let own_bits = (u64::from(bytes[i]) * ONES) & 0x8040_2010_0804_0201;
        fifths[8 * i..][..8].copy_from_slice(&((own_bits + 0x7f * ONES) >> 7 & ONES).to_le_bytes());
    }
    black_box(joined::<4, 32>(black_box(fifths), nibbles(&bytes[4..])))
}

#[inline(always)]
fn q5_0(b: &[u8; 22], out: &mut [f32; 32]) {
    scaled::<32>(&five_bits(&b[2..]), 16, half(b), NO_OFFSET, out);
}

#[inline(always)]
fn q5_1(b: &[u8; 24], out: &mut [f32; 32]) {
    scaled::<32>(&five_bits(&b[4..]), 0, half(b), half(&b[2..]), out);
}

#[inline(always)]
fn q8_0(b: &[u8; 34], out: &mut [f32; 32]) {
    scaled::<32>(&b[2..], 0, half(b), NO_OFFSET, out);
}

#[inline(always)]
fn q2_k(b: &[u8; 84], out: &mut [f32; 256]) {
    let (d, d_min, codes) = (half(&b[80..]), half(&b[82..]), fields::<2, 32, 256>(&b[16..]));
    for group in 0..16 {
        let (scale, min) = (d * f32::from(b[group] & 15), d_min * f32::from(b[group] >> 4));
        scaled::<16>(&codes[16 * group..], 0, scale, -min, &mut out[16 * group..]);
    }
}

#[inline(always)]
fn q3_k(b: &[u8; 110], out: &mut [f32; 256]) {
    let d = half(&b[108..]);
    let scales = joined::<4, 16>(fields::<2, 4, 16>(&b[104..]), fields::<4, 8, 16>(&b[96..]));
    let codes = joined::<2, 256>(fields::<1, 32, 256>(b), fields::<2, 32, 256>(&b[32..]));
    for (group, scale) in scales.into_iter().enumerate() {
        let scale = d * (f32::from(scale) - 32.0);
        scaled::<16>(&codes[16 * group..], 4, scale, NO_OFFSET, &mut out[16 * group..]);
    }
}

/// Q4_K and Q5_K open alike: two f16 factors, then eight 6-bit scales and minimums in 12 bytes.
#[inline(always)]
fn with_minimums(b: &[u8], codes: [u8; 256], out: &mut [f32; 256]) {
    let (d, d_min) = (half(b), half(&b[2..]));
    for group in 0..8 {
        let at = 4 + group % 4;
        let (scale, min) = if group < 4 {
            (b[at] & 63, b[at + 4] & 63)
        } else {
            (b[at] >> 6 << 4 | b[at + 8] & 15, b[at + 4] >> 6 << 4 | b[at + 8] >> 4)
        };
        let (scale, min) = (d * f32::from(scale), d_min * f32::from(min));
        scaled::<32>(&codes[32 * group..], 0, scale, -min, &mut out[32 * group..]);
    }
}

#[inline(always)]
fn q4_k(b: &[u8; 144], out: &mut [f32; 256]) {
    with_minimums(b, fields::<4, 32, 256>(&b[16..]), out);
}

#[inline(always)]
fn q5_k(b: &[u8; 176], out: &mut [f32; 256]) {
    with_minimums(
        b,
        joined::<4, 256>(fields::<1, 32, 256>(&b[16..]), fields::<4, 32, 256>(&b[48..])),
        out,
    );
}

#[inline(always)]
fn q6_k(b: &[u8; 210], out: &mut [f32; 256]) {
    let d = half(&b[208..]);
    let codes = joined::<4, 256>(fields::<2, 32, 256>(&b[128..]), fields::<4, 64, 256>(b));
    for group in 0..16 {
        let scale = d * f32::from(b[192 + group] as i8);
        scaled::<16>(&codes[16 * group..], 32, scale, NO_OFFSET, &mut out[16 * group..]);
    }
}

#[inline(always)]
fn levels(bytes: &[u8]) -> [u8; 32] {
    let mut codes = nibbles(bytes);
    for code in &mut codes {
        *code = IQ4_LEVELS[usize::from(*code & 15)] as u8;
    }
    codes
}

#[inline(always)]
fn iq4_nl(b: &[u8; 18], out: &mut [f32; 32]) {
    scaled::<32>(&levels(&b[2..]), 0, half(b), NO_OFFSET, out);
}

#[inline(always)]
fn iq4_xs(b: &[u8; 136], out: &mut [f32; 256]) {
    let d = half(b);
    let scales = joined::<4, 8>(fields::<2, 1, 8>(&b[2..]), fields::<4, 1, 8>(&b[4..]));
    for (group, scale) in scales.into_iter().enumerate() {
        let scale = d * (f32::from(scale) - 32.0);
        scaled::<32>(&levels(&b[8 + 16 * group..]), 0, scale, NO_OFFSET, &mut out[32 * group..]);
    }
}
