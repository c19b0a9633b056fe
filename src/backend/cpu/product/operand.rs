//! Activations in the forms that the products consume. Every row is converted on its own.

use std::ops::Range;

use super::scheme::{Order, PANEL, Scheme};
use crate::cpu::isa::{Detected, with_simd};
use crate::cpu::pool::Pool;
use crate::cpu::simd::{LINE, Simd};
use crate::cpu::storage::{Plain, Rows, Storage};
use queuellm_base::error::Result;
use queuellm_formats::WeightType;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Rows, with zeros up to a whole cache line.
    F32,
    /// The same, rounded.
    Bf16,
    /// Every row's first [`Strip`], then every row's second, and so on.
    Int8(Scheme),
}

impl Form {
    pub fn of(isa: Detected, ty: WeightType) -> Self {
        match ty {
            WeightType::BF16 | WeightType::FP8(_) if isa.multiplies_bf16() => Self::Bf16,
            WeightType::BF16 | WeightType::F16 | WeightType::F32 | WeightType::FP8(_) => Self::F32,
            _ => Self::Int8(Scheme::of(ty)),
        }
    }
}

/// Up to [`PANEL`] columns of one row, quantised.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Strip {
    codes: [i8; PANEL],
    /// For each group, the word that its dot product begins with.
    pub starts: [u32; PANEL / 16],
    /// For each group, the sum of its values; in steps of the scale if the strip has only one.
    pub sums: [f32; PANEL / 16],
    /// For each block of the weights, what a step of the codes is worth.
    pub scales: [f32; PANEL / 32],
}

// SAFETY: arrays of numbers, whose sizes leave no padding.
unsafe impl Plain for Strip {}

pub struct Operand {
    storage: Storage,
    pub(super) form: Form,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

/// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
fn float_stride(row_bytes: usize) -> usize {
    (row_bytes.div_ceil(LINE) | 1) * LINE
}

impl Operand {
    pub fn new(max_rows: usize, max_cols: usize) -> Result<Self> {
        let storage = Storage::new(max_rows, Self::row_bytes(max_cols))?;
        Ok(Self { storage, form: Form::F32, rows: 0, cols: 0 })
    }

    /// The most that a row takes in any form.
    pub fn row_bytes(cols: usize) -> usize {
        float_stride(4 * cols).max(cols.div_ceil(PANEL) * size_of::<Strip>())
    }

    pub fn prepare(&mut self, isa: Detected, pool: &Pool, x: &Rows, ty: WeightType) {
        assert!(x.cols.is_multiple_of(ty.block().0));
        (self.form, self.rows, self.cols) = (Form::of(isa, ty), x.rows, x.cols);
        let this = &*self;
        pool.run(x.rows, x.rows * x.cols, &|row, _| {
            with_simd!(
                s = isa,
                s.enter(
                    #[inline(always)]
                    // SAFETY: `self` is borrowed exclusively, and each unit has a row of its own.
                    || unsafe { this.fill(s, row, x.row(row)) }
                )
            );
        });
    }

    /// # Safety
    /// Nothing else uses the row meanwhile.
    #[inline(always)]
    unsafe fn fill<S: Simd>(&self, s: S, row: usize, values: &[f32]) {
        match self.form {
            Form::F32 => {
                let stride = self.stride() / 4;
                // SAFETY: this is the caller's row.
                let out = unsafe { self.storage.part::<f32>(row * stride..(row + 1) * stride) };
                out[..values.len()].copy_from_slice(values);
                out[values.len()..].fill(0.0);
            }
            Form::Bf16 => {
                let stride = self.stride() / 2;
                // SAFETY: this is the caller's row.
                let out = unsafe { self.storage.part::<u16>(row * stride..(row + 1) * stride) };
                for (out, &value) in out.iter_mut().zip(values) {
                    *out = round_to_bf16(value);
                }
                out[values.len()..].fill(0);
            }
            Form::Int8(scheme) => {
                for (panel, values) in values.chunks(PANEL).enumerate() {
                    let at = panel * self.rows + row;
                    // SAFETY: this is a strip of the caller's row.
                    let strip = unsafe { &mut self.storage.part::<Strip>(at..at + 1)[0] };
                    match (scheme.block, scheme.group) {
                        (32, 32) => strip.fill::<S, 32, 32>(s, scheme, values),
                        (32, _) => strip.fill::<S, 32, 16>(s, scheme, values),
                        (_, 32) => strip.fill::<S, PANEL, 32>(s, scheme, values),
                        _ => strip.fill::<S, PANEL, 16>(s, scheme, values),
                    }
                }
            }
        }
    }

    /// Bytes from one row of floats to the next.
    #[inline(always)]
    pub(super) fn stride(&self) -> usize {
        float_stride(self.cols * if self.form == Form::Bf16 { 2 } else { 4 })
    }

    #[inline(always)]
    pub(super) fn floats(&self, rows: Range<usize>) -> &[u8] {
        self.storage.get(rows.start * self.stride()..rows.end * self.stride())
    }

    #[inline(always)]
    pub(super) fn strips(&self, panel: usize, rows: Range<usize>) -> &[Strip] {
        self.storage.get(panel * self.rows + rows.start..panel * self.rows + rows.end)
    }
}

#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    if value.is_nan() { 0x7fc0 } else { nearest_even as u16 }
}

impl Strip {
    /// The codes of columns `4 * index` and the next three.
    #[inline(always)]
    pub fn word(&self, index: usize) -> u32 {
        let [a, b, c, d] = self.codes.as_chunks().0[index];
        u32::from_le_bytes([a as u8, b as u8, c as u8, d as u8])
    }

    /// Plain loops of fixed length, which the compiler vectorises.
    #[inline(always)]
    fn fill<S: Simd, const BLOCK: usize, const GROUP: usize>(
        &mut self,
        s: S,
        scheme: Scheme,
        values: &[f32],
    ) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let zero = scheme.zero.unwrap_or(S::SIGNED_ZERO);
        for (block, values) in values.as_chunks::<BLOCK>().0.iter().enumerate() {
            // As an integer, a NaN is the greatest magnitude, so it reaches the scale.
            let mut greatest = 0;
            for value in values {
                greatest = greatest.max(value.abs().to_bits());
            }
            let scale = f32::from_bits(greatest) / 127.0;
            let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
            self.scales[block] = scale;
            // A copy cannot overlap `values`, which the compiler must know to use vectors.
            let mut codes = [0; BLOCK];
            for i in 0..BLOCK {
                codes[i] = (values[i] * inverse + ROUNDER).to_bits() as i8;
            }
            self.codes.as_chunks_mut().0[block] = codes;
        }
        match scheme.order {
            Order::Natural => {}
            Order::EvenOdd => {
                for eight in self.codes.as_chunks_mut::<8>().0 {
                    let mut word = u64::from_le_bytes(eight.map(i8::cast_unsigned));
                    // The middle bytes of each half change places, and then the middle pairs.
                    for (mask, distance) in [(0xff00_0000_ff00, 8), (0xffff_0000, 16)] {
                        let differing = (word ^ word >> distance) & mask;
                        word ^= differing | differing << distance;
                    }
                    *eight = word.to_le_bytes().map(u8::cast_signed);
                }
            }
            Order::Strided | Order::StridedCrossed => {
                let [_, second, third, _] = scheme.order.eights();
                for group in self.codes.as_chunks_mut::<32>().0 {
                    let eights: &[[i8; 8]] = group.as_chunks().0;
                    let [a, b, c, d] = [eights[0], eights[second], eights[third], eights[3]];
                    for (i, four) in group.as_chunks_mut().0.iter_mut().enumerate() {
                        *four = [a[i], b[i], c[i], d[i]];
                    }
                }
            }
        }
        let groups = &self.codes.as_chunks::<GROUP>().0[..values.len() / GROUP];
        for (group, codes) in groups.iter().enumerate() {
            let pairs = s.sum_pairs(codes);
            self.starts[group] = s.dot_start(pairs, zero, scheme.codes);
            if scheme.offsets {
                let sum = pairs[0] + pairs[1];
                self.sums[group] =
                    sum as f32 * if BLOCK == PANEL { 1.0 } else { self.scales[group] };
            }
        }
    }
}
