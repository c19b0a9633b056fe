//! The meaning of every weight type, a value at a time. The kernels are tested against this.

use half::{bf16, f16};

use super::IQ4_LEVELS;
use crate::checkpoint::{FP8_BLOCK, Float, WeightType};

/// Fills `out` with the values of one row of any type, given its codes, scales and biases.
pub fn dequantize_parts(ty: WeightType, [codes, scales, biases]: [&[u8]; 3], out: &mut [f32]) {
    assert!(
        codes.len() == ty.row_bytes(out.len()) && scales.len() == ty.factor_row_bytes(out.len())
    );
    match ty {
        WeightType::FP8(float) => {
            let blocks = out.chunks_mut(FP8_BLOCK).zip(codes.chunks(FP8_BLOCK));
            for ((out, codes), scale) in blocks.zip(factors(float, scales)) {
                out.iter_mut().zip(codes).for_each(|(out, &code)| *out = e4m3(code) * scale);
            }
        }
        WeightType::Affine { bits, factors: float, .. } => {
            let (values, bytes) = ty.block();
            let groups = out.chunks_mut(values).zip(codes.chunks(bytes));
            let pairs = factors(float, scales).zip(factors(float, biases));
            for ((out, codes), (scale, bias)) in groups.zip(pairs) {
                affine(bits.into(), codes, out, |code| f32::from(code) * scale + bias);
            }
        }
        _ => dequantize(ty, codes, out),
    }
}

/// Latent attention decodes its heads' weights here on every pass, so the usual widths have loops
/// that the compiler vectorises.
#[inline(always)]
fn affine(bits: usize, codes: &[u8], out: &mut [f32], value: impl Fn(u8) -> f32) {
    match bits {
        8 => out.iter_mut().zip(codes).for_each(|(out, &code)| *out = value(code)),
        4 => each(codes, out, |b: &[u8; 16]| {
            let mut nibbles = [[0; 2]; 16];
            nibbles.iter_mut().zip(b).for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4]);
            values::<32>(|i| value(nibbles.as_flattened()[i]))
        }),
        // Eight codes fill whole bytes.
        _ => {
            for (out, codes) in out.as_chunks_mut::<8>().0.iter_mut().zip(codes.chunks(bits)) {
                let packed = codes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
                *out = values(|i| value((packed >> (i * bits) & ((1 << bits) - 1)) as u8));
            }
        }
    }
}

fn factors(float: Float, bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.chunks_exact(float.bytes()).map(move |b| match float {
        Float::F32 => f32::from_le_bytes([b[0], b[1], b[2], b[3]]),
        Float::F16 => half(b),
        Float::BF16 => bf16::from_le_bytes([b[0], b[1]]).to_f32(),
    })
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
    use WeightType::*;
    assert!(out.len().is_multiple_of(ty.block().0) && bytes.len() == ty.row_bytes(out.len()));
    match ty {
        F32 => each(bytes, out, |b: &[u8; 4]| [f32::from_le_bytes(*b)]),
        F16 => each(bytes, out, |b: &[u8; 2]| [half(b)]),
        BF16 => each(bytes, out, |b: &[u8; 2]| [bf16::from_le_bytes(*b).to_f32()]),
        Q4_0 => each(bytes, out, q4_0),
        Q4_1 => each(bytes, out, q4_1),
        Q5_0 => each(bytes, out, q5_0),
        Q5_1 => each(bytes, out, q5_1),
        Q8_0 => each(bytes, out, q8_0),
        Q2_K => each(bytes, out, q2_k),
        Q3_K => each(bytes, out, q3_k),
        Q4_K => each(bytes, out, q4_k),
        Q5_K => each(bytes, out, q5_k),
        Q6_K => each(bytes, out, q6_k),
        IQ4_NL => each(bytes, out, iq4_nl),
        IQ4_XS => each(bytes, out, iq4_xs),
        FP8(_) | Affine { .. } => panic!("{ty:?} needs its scales"),
    }
}

fn each<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    out: &mut [f32],
    decode: impl Fn(&[u8; BYTES]) -> [f32; VALUES],
) {
    for (block, values) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *values = decode(block);
    }
}

fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Field `i` of `BITS` bits, where each run of `RUN` bytes gives all of its lowest fields first.
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], i: usize) -> u8 {
    let (layer, per_byte) = (i / RUN, 8 / BITS);
    (bytes[layer / per_byte * RUN + i % RUN] >> (layer % per_byte * BITS)) & ((1 << BITS) - 1)
}

fn values<const N: usize>(value: impl Fn(usize) -> f32) -> [f32; N] {
    std::array::from_fn(value)
}

fn q4_0(b: &[u8; 18]) -> [f32; 32] {
    let d = half(b);
    values(|i| d * (f32::from(field::<4, 16>(&b[2..], i)) - 8.0))
}

fn q4_1(b: &[u8; 20]) -> [f32; 32] {
    let (d, min) = (half(b), half(&b[2..]));
    values(|i| d * f32::from(field::<4, 16>(&b[4..], i)) + min)
}

/// Four bytes of fifth bits, then the nibbles.
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    f32::from(field::<1, 1>(bytes, i) << 4 | field::<4, 16>(&bytes[4..], i))
}

fn q5_0(b: &[u8; 22]) -> [f32; 32] {
    let d = half(b);
    values(|i| d * (five_bits(&b[2..], i) - 16.0))
}

fn q5_1(b: &[u8; 24]) -> [f32; 32] {
    let (d, min) = (half(b), half(&b[2..]));
    values(|i| d * five_bits(&b[4..], i) + min)
}

fn q8_0(b: &[u8; 34]) -> [f32; 32] {
    let d = half(b);
    values(|i| d * f32::from(b[2 + i] as i8))
}

fn q2_k(b: &[u8; 84]) -> [f32; 256] {
    let (d, d_min) = (half(&b[80..]), half(&b[82..]));
    values(|i| {
        let (scale, min) = (f32::from(b[i / 16] & 15), f32::from(b[i / 16] >> 4));
        d * scale * f32::from(field::<2, 32>(&b[16..], i)) - d_min * min
    })
}

fn q3_k(b: &[u8; 110]) -> [f32; 256] {
    let d = half(&b[108..]);
    values(|i| {
        let scale = field::<2, 4>(&b[104..], i / 16) << 4 | field::<4, 8>(&b[96..], i / 16);
        let code = field::<1, 32>(b, i) << 2 | field::<2, 32>(&b[32..], i);
        d * (f32::from(scale) - 32.0) * (f32::from(code) - 4.0)
    })
}

/// Q4_K and Q5_K open alike: two f16 factors, then eight 6-bit scales and minimums in 12 bytes.
fn with_minimums(b: &[u8], code: impl Fn(usize) -> u8) -> [f32; 256] {
    let (d, d_min) = (half(b), half(&b[2..]));
    values(|i| {
        let at = 4 + i / 32 % 4;
        let (scale, min) = if i < 128 {
            (b[at] & 63, b[at + 4] & 63)
        } else {
            (b[at] >> 6 << 4 | b[at + 8] & 15, b[at + 4] >> 6 << 4 | b[at + 8] >> 4)
        };
        d * f32::from(scale) * f32::from(code(i)) - d_min * f32::from(min)
    })
}

fn q4_k(b: &[u8; 144]) -> [f32; 256] {
    with_minimums(b, |i| field::<4, 32>(&b[16..], i))
}

fn q5_k(b: &[u8; 176]) -> [f32; 256] {
    with_minimums(b, |i| field::<1, 32>(&b[16..], i) << 4 | field::<4, 32>(&b[48..], i))
}

fn q6_k(b: &[u8; 210]) -> [f32; 256] {
    let d = half(&b[208..]);
    values(|i| {
        let code = field::<2, 32>(&b[128..], i) << 4 | field::<4, 64>(b, i);
        d * f32::from(b[192 + i / 16] as i8) * (f32::from(code) - 32.0)
    })
}

fn level(nibbles: &[u8], i: usize) -> f32 {
    f32::from(IQ4_LEVELS[usize::from(field::<4, 16>(nibbles, i))])
}

fn iq4_nl(b: &[u8; 18]) -> [f32; 32] {
    let d = half(b);
    values(|i| d * level(&b[2..], i))
}

fn iq4_xs(b: &[u8; 136]) -> [f32; 256] {
    let d = half(b);
    values(|i| {
        let scale = field::<2, 1>(&b[2..], i / 32) << 4 | field::<4, 1>(&b[4..], i / 32);
        d * (f32::from(scale) - 32.0) * level(&b[8..], i)
    })
}
