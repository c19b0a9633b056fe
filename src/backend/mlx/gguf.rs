//! Unpacks GGUF's blocks on the device, as `blocks::decode` does on the host.
//!
//! Every type is `code * scale + bias` in groups. With a byte for each code, groups of 32 are MLX's
//! own 8-bit format, exactly. MLX has no groups of 16, so those types become floats.

use std::ops::Range;

use mlx_rs::{Array, Dtype};

use super::buffer::Buffer;
use super::ops::{Ops, join};
use super::weights::Weights;
use crate::blocks::IQ4_LEVELS;
use crate::mlx::error::Result;
use queuellm_formats::WeightType;

/// Times a byte, it is that byte in each of a word's four.
const EACH_BYTE: u32 = 0x0101_0101;
/// What makes a signed byte unsigned.
const SIGN: u8 = 0x80;

/// The most that [`unpack`] allocates.
pub fn bytes_for_a_weight(ty: WeightType) -> usize {
    use WeightType::*;
    match ty {
        Q2_K | Q3_K | Q6_K => 20,
        Q5_0 | Q5_1 | Q5_K => 8,
        _ => 5,
    }
}

/// Whole `rows`, which lie at `bytes` in the buffer.
pub fn unpack(
    ty: WeightType,
    buffer: &Buffer,
    bytes: Range<usize>,
    rows: usize,
) -> Result<Weights> {
    let blocks = Blocks::new(buffer, bytes, ty.block().1)?;
    let [codes, scales, biases] = blocks.decode(ty)?;
    let groups = scales.size() / rows;
    let cols = blocks.count / rows * ty.block().0;
    if cols / groups == 32 {
        let (codes, shape) = (codes.shaped(&[rows, cols / 4])?, [rows, groups]);
        let factors = [scales.shaped(&shape)?, biases.shaped(&shape)?];
        return Ok(Weights::Affine { codes, factors, group: 32, bits: 8 });
    }
    let codes = codes.view_dtype(Dtype::Uint8)?.shaped(&[rows, groups, cols / groups])?.floats()?;
    let shape = [rows, groups, 1];
    let values = codes.multiply(scales.shaped(&shape)?)?.add(biases.shaped(&shape)?)?;
    values.shaped(&[rows, cols]).map(Weights::Dense)
}

/// A row for each block. Small integers come four to a word, which quarters the device's work.
struct Blocks {
    count: usize,
    bytes: Array,
    /// The same, in the widest type of which a block is a multiple.
    words: Array,
    word_bytes: usize,
}

impl Blocks {
    fn new(buffer: &Buffer, bytes: Range<usize>, size: usize) -> Result<Self> {
        let (word, word_bytes) =
            if size.is_multiple_of(4) { (Dtype::Uint32, 4) } else { (Dtype::Uint16, 2) };
        let count = bytes.len() / size;
        let words = buffer.view(bytes, word)?.shaped(&[count, size / word_bytes])?;
        Ok(Self { count, bytes: words.view_dtype(Dtype::Uint8)?, words, word_bytes })
    }

    /// The codes, and each group's scale and bias.
    fn decode(&self, ty: WeightType) -> Result<[Array; 3]> {
        use WeightType::*;
        let nibbles = |at: usize| self.fields(at..at + 16, 4, 16);
        let five_bits = |at: usize| self.fields(at..at + 4, 1, 1)?.above(4, &nibbles(at + 4)?);
        match ty {
            Q4_0 => centred(nibbles(2)?, 8, self.half(0)?),
            Q4_1 => Ok([nibbles(4)?, self.half(0)?, self.half(2)?]),
            Q5_0 => centred(five_bits(2)?, 16, self.half(0)?),
            Q5_1 => Ok([five_bits(4)?, self.half(0)?, self.half(2)?]),
            Q8_0 => {
                let codes = self.words.cut(1, 1..17)?.xor(u32::from(SIGN) * EACH_BYTE)?;
                centred(codes.view_dtype(Dtype::Uint32)?, SIGN, self.half(0)?)
            }
            Q2_K => {
                let factors = self.fields(0..16, 4, 16)?;
                self.with_minimums(self.fields(16..80, 2, 32)?, &factors, 80)
            }
            Q3_K => {
                let scales = self.fields(104..108, 2, 4)?.above(4, &self.fields(96..104, 4, 8)?)?;
                let codes = self.fields(0..32, 1, 32)?.above(2, &self.fields(32..96, 2, 32)?)?;
                centred(codes, 4, self.signed_scales(&scales, 108)?)
            }
            Q4_K => self.with_minimums(self.fields(16..144, 4, 32)?, &self.six_bit_factors()?, 0),
            Q5_K => {
                let codes = self.fields(16..48, 1, 32)?.above(4, &self.fields(48..176, 4, 32)?)?;
                self.with_minimums(codes, &self.six_bit_factors()?, 0)
            }
            Q6_K => {
                let codes = self.fields(128..192, 2, 32)?.above(4, &self.fields(0..128, 4, 64)?)?;
                let scales = self.bytes.view_dtype(Dtype::Int8)?.cut(1, 192..208)?.floats()?;
                centred(codes, 32, scales.multiply(self.half(208)?)?)
            }
            IQ4_NL => centred(levels(&nibbles(2)?)?, SIGN, self.half(0)?),
            IQ4_XS => {
                let scales = self.fields(2..4, 2, 1)?.above(4, &self.fields(4..8, 4, 1)?)?;
                let codes = levels(&self.fields(8..136, 4, 16)?)?;
                centred(codes, SIGN, self.signed_scales(&scales, 0)?)
            }
            _ => panic!("{ty:?} has no blocks, or has a decoder"),
        }
    }

    /// The f16 at one place of each block.
    fn half(&self, at: usize) -> Result<Array> {
        self.words.view_dtype(Dtype::Float16)?.cut(1, at / 2..at / 2 + 1)?.floats()
    }

    /// Fields of `bits`, where each run of `run` bytes gives all of its lowest fields first.
    fn fields(&self, at: Range<usize>, bits: u32, run: usize) -> Result<Array> {
        let (source, unit) = match run.is_multiple_of(self.word_bytes) {
            true => (&self.words, self.word_bytes),
            false => (&self.bytes, 1),
        };
        let runs = source.cut(1, at.start / unit..at.end / unit)?;
        let runs = runs.shaped(&[self.count, at.len() / run, run / unit])?;
        let counts = Vec::from_iter((0..8).step_by(bits as usize));
        let fields = runs.shifted_down(&counts)?.and(((1 << bits) - 1) * EACH_BYTE)?;
        let fields = fields.shaped(&[self.count, counts.len() * at.len() / unit])?;
        Ok(fields.view_dtype(Dtype::Uint32)?)
    }

    /// Q4_K's and Q5_K's eight scales, and then their eight minimums.
    fn six_bit_factors(&self) -> Result<Array> {
        let (whole, count) = (self.words.cut(1, 1..3)?, self.count);
        let tops = whole.shifted_down(&[6])?.and(3 * EACH_BYTE)?.shaped(&[count, 2])?;
        let split = tops.above(4, &self.fields(12..16, 4, 4)?)?;
        join(&[whole.and(63 * EACH_BYTE)?.expand_dims(2)?, split.expand_dims(2)?], 2)
    }

    /// `factors` are the scales and then the minimums, whose own two factors lie `at` in the block.
    fn with_minimums(&self, codes: Array, factors: &Array, at: usize) -> Result<[Array; 3]> {
        let factors = factors.view_dtype(Dtype::Uint8)?.floats()?;
        let groups = factors.size() / self.count / 2;
        let factors = factors.shaped(&[self.count, 2 * groups])?;
        let scales = factors.cut(1, 0..groups)?.multiply(self.half(at)?)?;
        let biases =
            factors.cut(1, groups..2 * groups)?.multiply(self.half(at + 2)?.negative()?)?;
        Ok([codes, scales, biases])
    }

    /// Six-bit scales from -32 up, times the factor that lies `at` in the block.
    fn signed_scales(&self, scales: &Array, at: usize) -> Result<Array> {
        let scales = scales.view_dtype(Dtype::Uint8)?.floats()?;
        Ok(scales.subtract(Array::from_f32(32.0))?.multiply(self.half(at)?)?)
    }
}

/// For codes of which `zero` stands for nothing.
fn centred(codes: Array, zero: u8, scales: Array) -> Result<[Array; 3]> {
    let biases = scales.multiply(Array::from_f32(-f32::from(zero)))?;
    Ok([codes, scales, biases])
}

fn levels(codes: &Array) -> Result<Array> {
    let levels = Array::from_slice(&IQ4_LEVELS.map(|level| level as u8 ^ SIGN), &[16]);
    Ok(levels.take(codes.view_dtype(Dtype::Uint8)?)?.view_dtype(Dtype::Uint32)?)
}
